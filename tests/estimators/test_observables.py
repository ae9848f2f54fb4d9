"""Built-in observables against sparse operators on the unconstrained space, for random projected vectors."""

import functools
import itertools

import netket as nk
import numpy as np
import pytest
from scipy import sparse

import projdsl
from projdsl.estimators.observables import WaveFunction, sample_observables, sum_observables
from projdsl.language import build_system
from projdsl.language.builtins.observables import build_observable
from projdsl.language.registry import REGISTRY
from projdsl.plan.subspace import Subspace


def build_kronecker_product(factors):
    return functools.reduce(
        lambda left, right: sparse.kron(left, right, "csr"), map(sparse.csr_array, factors)
    )


@functools.cache
def build_annihilators(mode_count):
    """Jordan-Wigner matrices, as a list for spin down and one for spin up."""
    parity, lowering = np.diag([1.0, -1.0]), np.array([[0.0, 1.0], [0.0, 0.0]])
    modes = [
        build_kronecker_product([parity] * mode + [lowering] + [np.eye(2)] * (mode_count - mode - 1))
        for mode in range(mode_count)
    ]
    return modes[: mode_count // 2], modes[mode_count // 2 :]


def apply_spin_operators(system, psi):
    """S^z_i ψ, S^+_i ψ/√2 and S^-_i ψ/√2, concatenated for each site i."""
    space = system.space
    if space.fermionic:
        pairs = zip(*build_annihilators(space.size), strict=True)
        parts = [
            ((u.T @ (u @ psi) - d.T @ (d @ psi)) / 2, u.T @ (d @ psi), d.T @ (u @ psi)) for d, u in pairs
        ]
    else:
        spin, size = space.top / 2, space.top + 1
        m = spin - np.arange(size)
        raising = np.diag(np.sqrt(spin * (spin + 1) - m[1:] * (m[1:] + 1)), 1)
        tensor = psi.reshape((size,) * space.size)
        parts = [
            [
                np.moveaxis(np.tensordot(op, tensor, (1, site)), 0, site).ravel()
                for op in (np.diag(m), raising, raising.T)
            ]
            for site in range(space.size)
        ]
    return np.array([np.concatenate([z, plus / 2**0.5, minus / 2**0.5]) for z, plus, minus in parts])


def apply_d_wave_operators(system, psi):
    """Δ_i ψ, from each site's translates along the nearest-neighbour directions."""
    graph, (down, up) = system.graph, build_annihilators(system.space.size)
    coordinates = graph.basis_coords[:, :-1]
    results = np.zeros((graph.n_nodes, len(psi)), complex)
    for site, shift in itertools.product(
        range(graph.n_nodes), itertools.product((-1, 0, 1), repeat=graph.ndim)
    ):
        vector = np.array(shift) @ graph.basis_vectors
        if np.isclose(vector @ vector, 1):
            other = (coordinates == (coordinates[site] + shift) % graph.extent).all(axis=1).argmax()
            singlet = up[site] @ (down[other] @ psi) - down[site] @ (up[other] @ psi)
            results[site] += (2 * vector[0] ** 2 - 1) * singlet / 2**0.5
    return results


def compute_expected_values(system, psi):
    def compute_gram_matrix(vectors):
        vectors = np.asarray(vectors)[:, np.any(vectors, axis=0)]
        return (vectors.conj() @ vectors.T).real

    spin = compute_gram_matrix(apply_spin_operators(system, psi))
    expected = {"spin_correlations": spin, "total_spin": spin.sum(), "spin_structure_factor": spin}
    if system.space.fermionic:
        pairs = list(zip(*build_annihilators(system.space.size), strict=True))
        charges = np.array([u.T @ (u @ psi) + d.T @ (d @ psi) for d, u in pairs])
        on_site = compute_gram_matrix([u @ (d @ psi) for d, u in pairs])
        expected |= {
            "charge_correlations": compute_gram_matrix(charges),
            "charge_structure_factor": compute_gram_matrix(charges - charges.mean(axis=0)),
            "double_occupancy": on_site.diagonal().mean(),
            "pair_correlations": compute_gram_matrix(apply_d_wave_operators(system, psi)),
            "pair_correlations(wave='s')": on_site,
        }
    return expected


def make_random_state(system, spec):
    """A peaked random vector in the sector of `spec`, on the unconstrained space and as a `WaveFunction`."""
    space, subspace = system.space, Subspace.from_space(system.space)
    if spec:
        subspace = projdsl.compile(spec, hilbert=system.hilbert, G=system.graph).plan.final_subspace
    digits = (space.top + 1) ** np.arange(space.size)[::-1]
    levels = space.list_configurations(10**4)
    levels = levels[subspace.satisfies_masks(levels)]
    bare, psi = np.zeros((2, (space.top + 1) ** space.size), complex)
    bare[levels @ digits] = np.exp(np.random.default_rng(0).normal(size=(len(levels), 2)) @ [1, 2j])
    terms = subspace.sector.terms
    amplitudes = (
        terms.compute_coefficients(levels) * bare[terms.elements.compute_images(levels) @ digits]
    ).sum(1)
    psi[levels @ digits] = amplitudes / np.linalg.norm(amplitudes)
    logs = np.log(np.where(abs(psi) > 1e-12, psi, 1)) - 1e30 * (abs(psi) <= 1e-12)
    return psi, WaveFunction(lambda x: logs[space.to_levels(x) @ digits], subspace, 64)


def draw_samples(system, psi, chain_count, length, seed):
    indices = np.random.default_rng(seed).choice(len(psi), (chain_count, length), p=abs(psi) ** 2)
    levels = np.unravel_index(indices, (system.space.top + 1,) * system.space.size)
    return system.space.to_values(np.stack(levels, axis=-1))


@pytest.mark.parametrize(
    ("lattice", "hilbert", "spec"),
    [
        ("chain(5)", "fermions(3, 2)", None),
        ("chain(6)", "fermions(2, 2)", "keep(all(n_up * n_dn == 0)) |> translate(k=pi/3) |> spinflip(-1)"),
        ("triangular(3)", "fermions(2, 1)", "group(space(G))"),
        ("square(3)", "fermions(1, 1)", "translate(k=0) |> group(C4v, chars=E)"),
        ("chain(8)", "spins(1/2, sz=0)", "marshall |> translate(k=pi/2) |> spinflip(1)"),
        ("chain(4)", "spins(1)", "translate(k=pi)"),
    ],
)
def test_summed_and_sampled_observables_match_sparse_operators(lattice, hilbert, spec):
    system = build_system(lattice, hilbert)
    psi, wave_function = make_random_state(system, spec)
    expected_values = compute_expected_values(system, psi)
    observables = {name: build_observable(name, system) for name in expected_values}
    summed = sum_observables(observables, wave_function)
    sampled = sample_observables(observables, wave_function, draw_samples(system, psi, 300, 8, seed=0))
    for name, expected in expected_values.items():
        if (momenta := observables[name].momenta) is not None:
            offsets = system.graph.positions[:, None] - system.graph.positions
            expected = np.einsum("ij,ijq->q", expected, np.cos(offsets @ momenta.T)) / len(offsets)
        np.testing.assert_allclose(summed[name], expected, atol=1e-10, err_msg=name)
        error = sampled[name].std(axis=0) / np.sqrt(len(sampled[name]))
        assert np.all(abs(sampled[name].mean(axis=0) - expected) <= 5 * error + 1e-10), name


def test_symmetry_reduces_the_error_of_correlations():
    system = build_system("chain(8)", "spins(1/2, sz=0)")
    psi, symmetric = make_random_state(system, "translate(k=pi/2)")
    plain = WaveFunction(symmetric.compute_log_values, Subspace.from_space(system.space), 64)
    observables, samples = (
        {"C": build_observable("spin_correlations", system)},
        draw_samples(system, psi, 64, 8, 0),
    )
    reduced, unreduced = (
        sample_observables(observables, state, samples)["C"] for state in (symmetric, plain)
    )
    np.testing.assert_allclose(reduced[:, 0, 1], reduced[:, 4, 5])
    assert reduced[:, 0, 1].std() < unreduced[:, 0, 1].std() / 2


@pytest.mark.parametrize(("lattice", "count"), [("square(4)", 16), ("honeycomb(3)", 27), ("kagome(3)", 36)])
def test_structure_factor_has_each_distinguishable_momentum_once(lattice, count):
    assert (
        len(build_observable("spin_structure_factor", build_system(lattice, "spins(1/2)")).momenta) == count
    )


def test_plugin_operators_that_leave_the_sector_and_the_space_are_exact():
    system = build_system("chain(6)", "spins(1/2, sz=0)")
    psi, wave_function = make_random_state(system, "translate(k=pi/3)")
    x, raising = np.array([[0.0, 1.0], [1.0, 0.0]]), np.array([[0.0, 1.0], [0.0, 0.0]])
    matrices = [np.kron(x, x), np.kron(raising, raising.T)]
    with REGISTRY.isolate_user_entries():
        operators = [nk.operator.LocalOperator(system.hilbert, matrix, [0, 1]) for matrix in matrices]
        projdsl.language.plugins.observable(lambda system: operators, name="bond")
        values = sum_observables({"bond": build_observable("bond", system)}, wave_function)["bond"]
    expected = [np.vdot(psi, np.kron(matrix, np.eye(16)) @ psi) for matrix in matrices]
    np.testing.assert_allclose(values, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("lattice", "hilbert", "text", "message"),
    [
        ("chain(4)", "spins(1/2)", "double_occupancy", "needs spin-1/2 fermions"),
        ("chain(4)", "bosons(2)", "total_spin", "needs spins or electrons"),
        ("complete(4)", "spins(1/2)", "spin_structure_factor", "needs a lattice with a position"),
        ("chain(4)", "spins(1/2)", "spin_correlation", "spin_correlations"),
    ],
)
def test_inapplicable_observable_is_refused_with_its_cause(lattice, hilbert, text, message):
    with pytest.raises(projdsl.SpecError, match=message):
        build_observable(text, build_system(lattice, hilbert))
