"""Random pipelines on small systems equal their dense matrices, with the optimiser on and off."""

from functools import cache, reduce

import flax.linen as nn
import jax
import netket as nk
import numpy as np
import oracle
import pytest
from plans import assert_matrix, build_plan_matrix, compile_spec
from symmetry_oracle import draw_element_stage

import projdsl


def build_lattice_stages(hilbert, graph):
    stages = {}
    if graph.ndim == 1:
        for n in range(graph.n_nodes):
            k = 2 * np.pi * n / graph.n_nodes
            stages[f"translate(k={k})"] = oracle.build_momentum_projector(hilbert, graph, k)
        mirror = oracle.build_permutation(hilbert, oracle.compute_site_images(graph, [[-1]]))
        stages["group(point(G), chars=even)"] = oracle.build_eigenspace_projector(mirror, 1)
        stages["group(point(G), chars=odd)"] = oracle.build_eigenspace_projector(mirror, -1)
        return stages
    for spec, rotations, functions in [
        ("C4v", oracle.list_planar_group(4), [lambda x, y: 1 + 0 * x]),
        ("C4v, chars=B2", oracle.list_planar_group(4), [lambda x, y: x * y]),
        ("C4v, chars=E", oracle.list_planar_group(4), [lambda x, y: x, lambda x, y: y]),
        ("C4, m=1", oracle.list_planar_group(4, mirrors=False), [lambda x, y: x + 1j * y]),
        ("Cs, chars=odd", oracle.list_planar_group(1), [lambda x, y: y]),
        ("Cs(axis=pi/4)", oracle.list_planar_group(1, axis=np.pi / 4), [lambda x, y: x + y]),
    ]:
        stages[f"group({spec})"] = oracle.build_point_projector(hilbert, graph, rotations, *functions)
    return stages


def build_involution_stages(name, matrix):
    return {f"{name}({sign})": oracle.build_eigenspace_projector(matrix, sign) for sign in (1, -1)}


def build_element_stages(hilbert, graph):
    """Return stages with partial flips, phases, translation steps and bond predicates on a ring of four."""
    shift, mirror = [1, 2, 3, 0], [0, 3, 2, 1]
    values, translation = oracle.list_states(hilbert), oracle.build_permutation(hilbert, shift)
    stages = {
        "translate(k=pi/2, step=2)": oracle.build_eigenspace_projector(translation @ translation, -1),
        "keep(any(s[bond_i] == s[bond_j]))": oracle.build_mask(hilbert, lambda s: any(s == np.roll(s, 1))),
    }
    if isinstance(hilbert, nk.hilbert.Spin):
        x = [oracle.build_permutation(hilbert, range(4), np.arange(4) == site) for site in range(4)]
        z = [np.diag(values[:, site]) for site in range(4)]
        elements = {f"element({shift}, flip=true)": translation @ oracle.build_spin_flip(hilbert)}
        elements[f"element({mirror}, flip=[0, 2])"] = oracle.build_permutation(hilbert, mirror) @ x[0] @ x[2]
        stages |= {
            "spinflip(-1, sites=[0, 2])": oracle.build_eigenspace_projector(x[0] @ x[2], -1),
            "spinflip(1, sites=[1, 3], axis=z)": oracle.build_eigenspace_projector(z[1] @ z[3], 1),
            "spinflip(1, sites=[0], axis=y)": oracle.build_eigenspace_projector(1j * x[0] @ z[0], 1),
        }
    else:
        elements = {
            f"element({shift}, phases=[0, 0, 0, pi])": oracle.build_permutation(
                hilbert, shift, None, [1, 1, 1, -1]
            )
        }
        elements["element(phases=[0, pi/2, pi, 3*pi/2])"] = np.diag(1j ** (values @ np.arange(4)))
    for text, matrix in elements.items():
        stages |= {
            f"group(generated({text}), eig={sign})": oracle.build_eigenspace_projector(matrix, sign)
            for sign in (1, -1)
        }
    return stages


def build_edge_stages(hilbert, edges):
    elements = oracle.list_edge_automorphisms(edges)
    signed = [oracle.build_permutation(hilbert, *element[1:]) for element in elements]
    return {
        "group(aut(G))": oracle.build_projector(signed),
        "group(aut(G), chars=sign)": oracle.build_projector(
            signed, [oracle.compute_parity(e[0]) for e in elements]
        ),
        "group(aut(G, signed=false))": oracle.build_projector(
            oracle.build_permutation(hilbert, e[1]) for e in elements
        ),
        "gauss(mod=3)": oracle.build_mask(hilbert, lambda s: oracle.obeys_gauss(s, edges, 3)),
        "gauss": oracle.build_mask(hilbert, lambda s: oracle.obeys_gauss(s, edges)),
    }


RING, PLAQUETTE = nk.graph.Chain(4), nk.graph.Grid([2, 2], pbc=False)
SYSTEMS = [
    (nk.hilbert.Spin(1 / 2, 6, total_sz=0), nk.graph.Chain(6)),
    (nk.hilbert.Spin(1, 4), PLAQUETTE),
    (nk.hilbert.Spin(1 / 2, 4), RING),
    (nk.hilbert.Qubit(6), nk.graph.Chain(6)),
    (nk.hilbert.Fock(2, 4), PLAQUETTE),
    (nk.hilbert.SpinOrbitalFermions(4), RING),
    (nk.hilbert.SpinOrbitalFermions(4, s=1 / 2, n_fermions_per_spin=(2, 2)), PLAQUETTE),
    (nk.hilbert.SpinOrbitalFermions(4, s=1 / 2, n_fermions=4), RING),
    (nk.hilbert.HomogeneousHilbert(nk.utils.StaticRange(-1, 1, 3), 4), [(0, 1), (1, 2), (2, 0), (1, 0)]),
    (nk.hilbert.Fock(1, 4, n_particles=1) * nk.hilbert.Spin(1 / 2, 4, total_sz=0), RING),
]


@cache
def build_stages(system_index):
    """Return the dense matrix of each stage, by its text."""
    hilbert, graph = SYSTEMS[system_index]
    stages = (build_edge_stages if isinstance(graph, list) else build_lattice_stages)(hilbert, graph)
    stages["novac"] = oracle.build_mask(hilbert, np.any)
    stages["keep(s[0] <= s[1])"] = oracle.build_mask(hilbert, lambda s: s[0] <= s[1])
    stages["keep(s[0] >= s[1])"] = oracle.build_mask(hilbert, lambda s: s[0] >= s[1])
    stages["keep(sum(abs(s)) != 2)"] = oracle.build_mask(hilbert, lambda s: abs(s).sum() != 2)
    if isinstance(hilbert, nk.hilbert.TensorHilbert):
        return stages | dict([draw_element_stage(np.random.default_rng(0), hilbert)])
    if graph is RING and hilbert.size == 4:
        stages |= build_element_stages(hilbert, graph)
    fermionic = isinstance(hilbert, nk.hilbert.SpinOrbitalFermions)
    if fermionic:
        stages |= build_involution_stages(
            "particlehole", oracle.build_particle_hole(hilbert, oracle.compute_sublattice_signs(graph))
        )
    if hilbert.size == 8 if fermionic else not isinstance(hilbert, nk.hilbert.Fock):
        stages |= build_involution_stages("spinflip", oracle.build_spin_flip(hilbert))
    if isinstance(hilbert, nk.hilbert.Spin | nk.hilbert.Qubit):
        stages["marshall"] = stages["(marshall)"] = oracle.build_marshall_sign(
            hilbert, oracle.compute_sublattice_signs(graph)
        )
    return stages


def generate_pipelines(system_index, seed):
    """Yield indefinitely a random spec, the matrix of each of its stages, and their product."""
    rng, stages = np.random.default_rng([system_index, seed]), build_stages(system_index)
    while True:
        chosen = rng.choice(list(stages), rng.integers(2, 6)).tolist()
        matrices = [stages[text] for text in chosen]
        yield " |> ".join(chosen), matrices, reduce(lambda before, after: after @ before, matrices)


def is_consistent_order(matrices):
    """Return whether each projector commutes with the range before it, and the final range is not zero."""
    projector = np.eye(len(matrices[0]))
    for matrix in matrices:
        if np.allclose(matrix @ matrix, matrix) and not np.allclose(matrix @ projector, projector @ matrix):
            return False
        projector = matrix @ projector @ matrix.conj().T
    return abs(projector).max() > 1e-9


@pytest.mark.parametrize("system_index", range(len(SYSTEMS)))
def test_plans_equal_their_matrices(system_index):
    options = dict(zip(("hilbert", "G"), SYSTEMS[system_index], strict=True))
    accepted_count = 0
    for _, (spec, matrices, product) in zip(range(80), generate_pipelines(system_index, 0), strict=False):
        try:
            pipeline = projdsl.compile(spec, **options)
        except projdsl.SpecError as error:
            if is_consistent_order(matrices):
                # Commutation is decided for the symmetries themselves, so a few states may commute by chance.
                assert any(word in error.message for word in ("undoes", "refills", "breaks")), spec
        else:
            accepted_count += 1
            assert_matrix(pipeline, product)
            np.testing.assert_allclose(
                product @ product.conj().T @ product, product, atol=1e-10, err_msg=spec
            )
            continue
        try:
            unchecked = projdsl.compile(spec, strict=False, **options)
        except projdsl.SpecError:
            assert abs(product).max() < 1e-10, spec
        else:
            np.testing.assert_allclose(
                build_plan_matrix(unchecked.optimised), product, atol=1e-10, err_msg=spec
            )
    assert accepted_count >= 8


def test_optimiser_keeps_jointly_symmetric_mask_inside_average():
    spec = "keep(s[0] > 0) |> assume(group(generated([0, 1, 3, 2])))"
    spec += " |> keep(s[1] > 0) |> group(generated([1, 0, 2, 3]))"
    pipeline = compile_spec(spec, "chain(4)")
    np.testing.assert_allclose(build_plan_matrix(pipeline.optimised), build_plan_matrix(pipeline.plan))


def test_coset_sum_equals_full_sum_on_assumed_sector():
    lattice = ("chain(6)", "fermions(2, 2)")
    pipeline = compile_spec(
        "assume(translate(k=pi)) |> group(space(G), k=pi, chars=odd) |> spinflip(-1)", *lattice
    )
    inside = build_plan_matrix(compile_spec("translate(k=pi)", *lattice))
    assert pipeline.passes == 4
    np.testing.assert_allclose(
        build_plan_matrix(pipeline.optimised) @ inside, build_plan_matrix(pipeline.plan) @ inside, atol=1e-12
    )


class Table(nn.Module):
    """One free amplitude for each configuration."""

    hilbert: nk.hilbert.DiscreteHilbert

    @nn.compact
    def __call__(self, x):
        table = self.param("table", nn.initializers.zeros, (self.hilbert.n_states,), complex)
        return table[(x[..., None, :] == oracle.list_states(self.hilbert)).all(axis=-1).argmax(axis=-1)]


@pytest.mark.parametrize("case", range(len(SYSTEMS)))
def test_wrapped_models_equal_their_matrices(case):
    system_index = case % len(SYSTEMS)
    hilbert, graph = SYSTEMS[system_index]
    spec, matrices, product = next(
        (spec, matrices, product)
        for spec, matrices, product in generate_pipelines(system_index, 1 + case)
        if len(matrices) > 2 and "s[0]" not in spec and compiles_without_error(spec, hilbert, graph)
    )
    table = np.random.default_rng(case).normal(size=(hilbert.n_states, 2)) @ [1, 1j]
    parameters = reduce(lambda tree, _: {"base": tree}, matrices, {"table": table})
    for optimise in (True, False):
        model = projdsl.wrap(Table(hilbert), spec, hilbert=hilbert, G=graph, optimise=optimise, warn=False)
        shapes = jax.eval_shape(model.init, jax.random.key(0), hilbert.all_states()[:1])["params"]
        assert jax.tree.structure(shapes) == jax.tree.structure(parameters)
        logs = np.asarray(jax.jit(model.apply)({"params": parameters}, hilbert.all_states()))
        np.testing.assert_allclose(np.exp(logs), product @ np.exp(table), atol=1e-10, err_msg=spec)


def compiles_without_error(spec, hilbert, graph):
    try:
        projdsl.compile(spec, hilbert=hilbert, G=graph)
    except projdsl.SpecError:
        return False
    return True
