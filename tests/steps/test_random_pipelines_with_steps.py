"""Random pipelines with the stages that are not group sums equal their dense definitions."""

from functools import cache

import jax
import numpy as np
import oracle
import pytest
from exact.matrices import DenseOperator, build_dense_matrix
from language.test_random_pipelines import Table, build_involution_stages, build_lattice_stages
from plans import get_system
from steps.spin_oracle import build_spin_projectors

import projdsl

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*WARNING. Initializing")

SYSTEMS = [
    ("chain(6)", "spins(1/2, sz=0)", "heisenberg"),
    ("chain(4)", "fermions(2, 2)", "hubbard(U=4)"),
    ("chain(5)", "spins(1/2, sz=-1/2)", "heisenberg"),
    ("chain(4)", "fermions(1, 2)", "hubbard(U=4)"),
]
ALPHA, G = 0.0625, 0.5
STEP_NAMES = ("total_spin", "lanczos", "gutzwiller", "jastrow", "conjugation")


@cache
def get_host_hamiltonian(description):
    """Return H as a NumPy operator, which needs no compilation and which `lanczos` reads by a callback."""
    hamiltonian = get_system(*description).hamiltonian
    return DenseOperator(hamiltonian.hilbert, build_dense_matrix(hamiltonian))


@cache
def build_stages(description):
    """Return the matrix of each stage. For `conjugation` and `jastrow`, which keep the range, it is 1."""
    built = get_system(*description)
    hilbert, identity = built.hilbert, np.eye(built.hilbert.n_states)
    stages = build_lattice_stages(hilbert, built.graph)
    stages |= {f"total_spin({spin})": matrix for spin, matrix in build_spin_projectors(hilbert).items()}
    stages |= dict.fromkeys(["jastrow", "conjugation(1)", "conjugation(-1)"], identity)
    stages[f"lanczos({ALPHA})"] = identity + ALPHA * get_host_hamiltonian(description).matrix
    if description in SYSTEMS[:2]:
        stages |= build_involution_stages("spinflip", oracle.build_spin_flip(hilbert))
    if "fermions" in description[1]:
        double_occupancies = np.prod(np.split(oracle.list_states(hilbert), 2, axis=1), axis=0).sum(axis=1)
        stages[f"gutzwiller({G})"] = np.diag(np.exp(-G * double_occupancies))
        stages["keep(any(n == 1) and sum(n_up * n_dn) < 2)"] = np.diag(1.0 * (double_occupancies < 2))
    if description == SYSTEMS[1]:
        signs = oracle.compute_sublattice_signs(built.graph)
        stages |= build_involution_stages("particlehole", oracle.build_particle_hole(hilbert, signs))
    if description == SYSTEMS[0]:
        stages["marshall"] = oracle.build_marshall_sign(hilbert, oracle.compute_sublattice_signs(built.graph))
    return stages


def generate_stage_lists(description, seed):
    """Yield indefinitely random lists of stages, of which about half are not group sums."""
    rng, texts = np.random.default_rng(seed), list(build_stages(description))
    weights = np.array([1 + 2 * text.startswith(STEP_NAMES[1:4]) for text in texts])
    while True:
        yield rng.choice(texts, rng.integers(2, 6), p=weights / weights.sum()).tolist()


def apply_stages(description, texts, psi):
    """Apply the dense definition of each stage to the columns of `psi`."""
    stages, mask = build_stages(description), np.eye(len(psi))
    for text in texts:
        if text.startswith("conjugation"):
            psi = psi.imag if "-" in text else psi.real
        else:
            mask = stages[text] if text.startswith("keep") else mask
            psi = mask @ stages[text] @ psi
    return psi


def compile_or_none(texts, description, **options):
    built = get_system(*description)
    hamiltonian = get_host_hamiltonian(description) if any("lanczos" in text for text in texts) else None
    try:
        return projdsl.compile(
            " |> ".join(texts), hilbert=built.hilbert, G=built.graph, hamiltonian=hamiltonian, **options
        )
    except projdsl.SpecError:
        return None


@pytest.mark.parametrize("description", SYSTEMS)
def test_dimension_of_accepted_pipeline_is_rank_of_dense_map(description):
    identity, accepted_count = np.eye(get_system(*description).hilbert.n_states), 0
    for _, texts in zip(range(40), generate_stage_lists(description, 0), strict=False):
        if pipeline := compile_or_none(texts, description):
            accepted_count += 1
            image = apply_stages(description, texts, np.hstack([identity, 1j * identity]))
            assert pipeline.dimension == np.linalg.matrix_rank(image, 1e-9), texts
            subspace = pipeline.plan.final_subspace
            levels = subspace.space.to_levels(oracle.list_states(subspace.space.hilbert))
            assert not abs(image[subspace.sector.compute_diagonal(levels) == 0]).max(initial=0) > 1e-9, texts
    assert accepted_count >= 10


@pytest.mark.parametrize(
    ("description", "required"),
    [
        (SYSTEMS[0], ("lanczos", "conjugation(-1)")),
        (SYSTEMS[1], ("total_spin", "jastrow", "particlehole")),
        (SYSTEMS[2], ("total_spin", "jastrow", "translate")),
        (SYSTEMS[3], ("gutzwiller", "keep", "lanczos")),
    ],
)
def test_wrapped_model_equals_dense_map(description, required):
    texts = next(
        texts
        for texts in generate_stage_lists(description, 1)
        if all(any(text.startswith(name) for text in texts) for name in required)
        and sum(text.startswith(("translate", "group", "spinflip", "particlehole")) for text in texts) >= 2
        and compile_or_none(texts, description)
    )
    hilbert, rng = get_system(*description).hilbert, np.random.default_rng(0)
    table = rng.normal(size=(hilbert.n_states, 2)) @ [1, 1j]
    expected = apply_stages(description, texts, np.exp(table))
    for optimise in (True, False):
        pipeline = compile_or_none(texts, description, optimise=optimise)
        apply = jax.jit(pipeline.wrap(Table(hilbert), warn=False).apply)
        for jastrow_scale in (0, 0.3):
            parameters = build_parameters(pipeline.plan, table, jastrow_scale)
            actual = np.exp(np.asarray(apply({"params": parameters}, hilbert.all_states())))
            if not jastrow_scale or "jastrow" not in texts:
                np.testing.assert_allclose(actual, expected, atol=1e-10, err_msg=str(texts))
                continue
            # Any Jastrow parameters change the state, and keep it in the range of the other stages.
            image = apply_stages(description, texts, np.kron([1, 1j], np.eye(len(table))))
            np.testing.assert_allclose(image @ np.linalg.lstsq(image, actual, 1e-9)[0], actual, atol=1e-9)
            assert not np.allclose(actual, expected)


def build_parameters(plan, table, jastrow_scale):
    parameters = {"table": table}
    for index, step in enumerate(plan.steps):
        own = {}
        if step.text.startswith(STEP_NAMES):
            own = dict(step.initialize_parameters(plan.get_input_subspace(index)))
        if "v" in own:
            own["v"] = own["v"] + jastrow_scale * np.random.default_rng(index).normal(size=len(own["v"]))
        parameters = {"base": parameters, **own}
    return parameters
