"""Mean-field candidates and their energies, against dense vectors."""

import jax
import numpy as np
import pytest

import projdsl
from projdsl.config.schema import RunConfig
from projdsl.language import build_system
from projdsl.models import JastrowSlater
from projdsl.models.couplings import estimate_couplings
from projdsl.models.gutzwiller_state import GutzwillerState
from projdsl.models.mean_field_candidates import list_candidates
from projdsl.runs.mean_field import create_mean_field_variables
from projdsl.runs.problem import Problem


def compute_dense_state(hilbert, variables):
    params = jax.tree.map(np.asarray, variables["params"])
    n = np.asarray(hilbert.all_states())
    x = 2.0 * n - 1
    psi = np.exp(-(x @ params["jastrow"] * x).sum(1) / 2).astype(complex)
    for spin, count in enumerate(hilbert.n_fermions_per_spin):
        sites = np.nonzero(n.reshape(len(n), -1, hilbert.n_orbitals)[:, spin])[1].reshape(len(n), count)
        psi *= np.linalg.det(params["orbitals"][spin, 0, :, :count][sites])
    return psi


def project_on_momentum(hilbert, psi, momentum):
    """Sum the translations of a ring. A particle that crosses the boundary passes the others of its spin."""
    n = np.asarray(hilbert.all_states()).reshape(hilbert.n_states, -1, hilbert.n_orbitals)
    signs = (-1.0) ** (n[:, :, -1] @ (np.array(hilbert.n_fermions_per_spin) - 1))
    images = np.asarray(hilbert.states_to_numbers(np.roll(n, 1, axis=2).reshape(len(n), -1)))
    total = np.zeros_like(psi)
    for _ in range(hilbert.n_orbitals):
        total, psi = total + psi, np.exp(1j * momentum) * signs * psi[..., images]
    return total


def compute_energy(system, psi):
    return (np.vdot(psi, system.hamiltonian.to_sparse() @ psi) / np.vdot(psi, psi)).real


def compile_sector(system, spec):
    return projdsl.compile(spec, hilbert=system.hilbert, G=system.graph).plan.final_subspace.sector


@pytest.mark.parametrize(
    ("space", "hamiltonian", "period"),
    [
        ("fermions(3, 2)", "hubbard(U=6, V=1)", 6),
        ("fermions(3, 2)", "hubbard(U=6, V=1)", 2),
        ("fermions(3)", "tv(V=2)", 6),
    ],
)
@pytest.mark.slow
def test_sampled_energies_match_dense_vectors(space, hamiltonian, period):
    system = build_system("chain(6)", space, hamiltonian)
    couplings = estimate_couplings(system.hamiltonian)
    potentials = np.tile(
        np.random.default_rng(0).normal(0, 1.5, (len(couplings.counts), 1, period)), 6 // period
    )
    orbitals = np.linalg.eigh(couplings.hopping + potentials * np.eye(6))[1][..., :3]
    state = GutzwillerState(couplings, orbitals)
    jastrow = state.strength * couplings.interaction / 4
    psi = compute_dense_state(system.hilbert, {"params": {"orbitals": orbitals[:, None], "jastrow": jastrow}})
    mean, error = state.measure_energy(4096)
    assert mean == pytest.approx(compute_energy(system, psi), abs=4 * error) and error < 0.1
    for winding in range(4):
        momentum = winding * np.pi / 3
        mean, error = state.measure_projected_energy(
            compile_sector(system, f"translate(k={momentum!r})"), 2**15, 4096
        )
        projected = project_on_momentum(system.hilbert, psi, momentum)
        if np.linalg.norm(projected) < 1e-6 * np.linalg.norm(psi):
            assert mean == np.inf
        else:
            assert (
                mean == pytest.approx(compute_energy(system, projected), abs=4 * error + 1e-4) and error < 0.2
            )


@pytest.mark.parametrize(
    ("hamiltonian", "is_exact"),
    [("hubbard(U=3, V=1, twist=0.3) + chemical(mu=1)", True), ("tj(J=0.4)", False)],
)
def test_couplings_report_whether_they_describe_the_hamiltonian(hamiltonian, is_exact):
    assert (
        estimate_couplings(build_system("chain(6)", "fermions(2, 2)", hamiltonian).hamiltonian).is_exact
        == is_exact
    )


def test_candidates_include_stripes_of_both_directions_and_twisted_seas():
    system = build_system("square(6, 4)", "fermions(10, 10)", "hubbard(U=10)")
    candidates = list_candidates(estimate_couplings(system.hamiltonian), system.geometry, 8)
    wave_vectors = set()
    for description, orbitals in candidates:
        np.testing.assert_allclose(orbitals.mT @ orbitals - np.eye(10), 0, atol=1e-9)
        spectrum = abs(np.fft.rfft2((orbitals**2).sum((0, 2)).reshape(6, 4) - 20 / 24))
        if "stripes" in description and spectrum.max() > 0.5:
            wave_vectors.add(np.unravel_index(spectrum[:4].argmax(), (4, 3)))
    assert {(1, 0), (2, 0), (0, 1)} <= wave_vectors
    assert any("twist" in candidate.description for candidate in candidates)


def create_start(hamiltonian, train):
    system = {"lattice": "chain(6)", "hilbert": "fermions(2, 2)", "hamiltonian": hamiltonian}
    problem, notes = Problem(RunConfig.model_validate({"system": system, "train": train})), []
    variables = create_mean_field_variables(problem, 0, problem.build_model(0), 0, notes)
    return problem.system, compute_dense_state(problem.system.hilbert, variables), notes


def test_start_is_chosen_for_the_first_projected_descendant():
    train = [
        {"model": "jastrow_slater"},
        {"start_from": "another_run", "model": "jastrow_slater", "projector": "translate(k=pi)"},
        {"start_from": 1},
        {"projector": "translate(k=2*pi/3)"},
    ]
    system, psi, (note,) = create_start("hubbard(U=4)", train)
    energy = compute_energy(system, project_on_momentum(system.hilbert, psi, 2 * np.pi / 3))
    mean, error = map(float, note.removesuffix(".").split("phase 4: ")[1].split(" ± "))
    assert energy == pytest.approx(mean, abs=4 * error)
    projector = project_on_momentum(system.hilbert, np.eye(len(psi)) + 0j, 2 * np.pi / 3).T / 6
    exact_energy = np.linalg.eigvalsh(projector @ system.hamiltonian.to_dense())[0]
    assert energy == pytest.approx(exact_energy, rel=0.05)


def test_start_falls_back_to_hartree_fock_for_an_exchange_interaction():
    system, psi, notes = create_start("tj(J=0.4)", [{"model": "jastrow_slater"}])
    variables = projdsl.models.mean_field_start(JastrowSlater(system.hilbert), system.hamiltonian)
    np.testing.assert_array_equal(psi, compute_dense_state(system.hilbert, variables))
    assert not notes
