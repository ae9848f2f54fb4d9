"""Each kind of symmetry, on each kind of space, against dense matrices."""

import itertools

import netket as nk
import numpy as np
import oracle
import pytest
from plans import assert_matrix, build_plan_matrix, compile_spec, get_compile_error, get_system

import projdsl

SPACES = {
    "spin 1/2": nk.hilbert.Spin(1 / 2, 4),
    "spin 1": nk.hilbert.Spin(1, 4, total_sz=0),
    "spin 3/2": nk.hilbert.Spin(3 / 2, 4),
    "qubits": nk.hilbert.Qubit(4),
    "bosons": nk.hilbert.Fock(2, 4),
    "three bosons": nk.hilbert.Fock(N=4, n_particles=3),
    "spinless": nk.hilbert.SpinOrbitalFermions(4),
    "two spinless": nk.hilbert.SpinOrbitalFermions(4, n_fermions=2),
    "spinful": nk.hilbert.SpinOrbitalFermions(4, s=1 / 2),
    "four spinful": nk.hilbert.SpinOrbitalFermions(4, s=1 / 2, n_fermions=4),
    "two and two": nk.hilbert.SpinOrbitalFermions(4, s=1 / 2, n_fermions_per_spin=(2, 2)),
}
FERMIONS = ["spinless", "two spinless", "spinful", "four spinful", "two and two"]
RING, PLAQUETTE = nk.graph.Chain(4), nk.graph.Grid([2, 2], pbc=False)


@pytest.mark.parametrize("name", SPACES)
def test_complex_momentum_and_doublet_match_dense_projectors(name):
    hilbert = SPACES[name]
    pipeline = projdsl.compile("translate(k=pi/2)", hilbert=hilbert, G=RING)
    assert_matrix(pipeline, oracle.build_momentum_projector(hilbert, RING, np.pi / 2))
    doublet = oracle.build_point_projector(
        hilbert, PLAQUETTE, oracle.list_planar_group(4), lambda x, y: x, lambda x, y: y
    )
    assert_matrix(projdsl.compile("group(C4v, chars=E)", hilbert=hilbert, G=PLAQUETTE), doublet)


def test_momentum_projector_preserves_plane_wave():
    built = get_system("chain(6)", "fermions(1)")
    wave = np.exp(1j * np.pi / 3 * oracle.list_states(built.hilbert).argmax(axis=1))
    np.testing.assert_allclose(
        build_plan_matrix(compile_spec("translate(k=pi/3)", "chain(6)", "fermions(1)")) @ wave, wave
    )


@pytest.mark.parametrize("name", [name for name in SPACES if "bosons" not in name and "spinless" not in name])
@pytest.mark.parametrize("sign", [1, -1])
def test_spinflip_matches_dense_eigenspace(name, sign):
    expected = oracle.build_eigenspace_projector(oracle.build_spin_flip(SPACES[name]), sign)
    assert_matrix(projdsl.compile(f"spinflip({sign})", hilbert=SPACES[name]), expected)


@pytest.mark.parametrize("name", ["spin 1/2", "spin 1", "spin 3/2", "qubits"])
def test_marshall_matches_dense_sign(name):
    expected = oracle.build_marshall_sign(SPACES[name], oracle.compute_sublattice_signs(PLAQUETTE))
    assert_matrix(projdsl.compile("marshall", hilbert=SPACES[name], G=PLAQUETTE), expected)


def test_marshall_shifts_momentum_on_six_site_ring():
    ring = ("chain(6)", "spins(1/2, sz=0)")
    pipeline = compile_spec("translate(k=0) |> marshall", *ring)
    matrix = build_plan_matrix(pipeline)
    np.testing.assert_allclose(
        build_plan_matrix(compile_spec("translate(k=pi)", *ring)) @ matrix, matrix, atol=1e-12
    )
    assert "changes sign for the translation by 1" in pipeline.explain()
    assert "empty" in get_compile_error("translate(k=0) |> marshall |> translate(k=0)", *ring).message


@pytest.mark.parametrize(
    ("hilbert", "graph"),
    [
        *((SPACES[name], graph) for name in FERMIONS for graph in (RING, PLAQUETTE)),
        *((nk.hilbert.SpinOrbitalFermions(n), nk.graph.Chain(n, pbc=False)) for n in (2, 3, 5, 6)),
        (nk.hilbert.SpinOrbitalFermions(3, s=1 / 2), nk.graph.Chain(3, pbc=False)),
    ],
)
def test_particlehole_has_the_eigenvalues_of_its_matrix(hilbert, graph):
    matrix = oracle.build_particle_hole(hilbert, oracle.compute_sublattice_signs(graph))
    for eigenvalue in (1, -1, 1j, -1j):
        expected, spec = oracle.build_eigenspace_projector(matrix, eigenvalue), f"particlehole({eigenvalue})"
        if expected.any():
            assert_matrix(projdsl.compile(spec, hilbert=hilbert, G=graph), expected)
        else:
            assert "has no eigenvalue" in get_compile_error(spec, hilbert=hilbert, G=graph).message


def test_particlehole_commutes_with_hubbard_on_the_open_plaquette():
    plaquette = ("square(2, pbc=false)", "fermions(2, 2)", "hubbard(U=8)")
    projector, h = (
        build_plan_matrix(compile_spec("particlehole(1)", *plaquette)),
        get_system(*plaquette).hamiltonian.to_dense(),
    )
    np.testing.assert_allclose(projector @ h, h @ projector, atol=1e-12)


def test_particlehole_anticommutes_with_translation_on_the_spinless_ring():
    hilbert = SPACES["two spinless"]
    c, t = (
        oracle.build_particle_hole(hilbert, [1, -1, 1, -1]),
        oracle.build_permutation(hilbert, [1, 2, 3, 0]),
    )
    np.testing.assert_allclose(c @ t, -t @ c)
    assert "because of their signs" in str(
        get_compile_error("translate |> particlehole(1)", hilbert=hilbert, G=RING)
    )


@pytest.mark.parametrize(
    ("name", "twist", "k"),
    [
        ("two spinless", np.pi, np.pi / 2),
        ("two spinless", 0.7, 0.35 + np.pi),
        ("two and two", 0.3, 0.3 - np.pi / 2),
        ("three bosons", np.pi, np.pi / 4),
        ("three bosons", 1.0, 0.75),
        ("spinless", np.pi, np.pi / 4),
        ("spinful", np.pi, np.pi / 2),
    ],
)
def test_twisted_translation_matches_dense_eigenspace(name, twist, k):
    step = oracle.build_permutation(SPACES[name], [1, 2, 3, 0], factors=[1, 1, 1, np.exp(-1j * twist)])
    pipeline = projdsl.compile("translate(k=q, twist=t)", hilbert=SPACES[name], G=RING, q=k, t=twist)
    assert_matrix(pipeline, oracle.build_eigenspace_projector(step, np.exp(-1j * k)))


@pytest.mark.parametrize(
    ("lattice", "hilbert", "twist", "k"),
    [
        ("chain(5)", "fermions(2, 1)", "0.4", "(1.2 + 2*pi)/5"),
        ("chain(4)", "bosons(2)", "pi", "pi/2"),
        ("square(3)", "fermions(1, 1)", "(pi, 0.6)", "(2*pi/3, 0.4)"),
    ],
)
def test_twisted_hubbard_commutes_with_twisted_translation(lattice, hilbert, twist, k):
    twisted = (lattice, hilbert, f"hubbard(U=4, twist={twist})")
    projector = build_plan_matrix(compile_spec(f"translate(k={k}, twist={twist})", *twisted))
    h = get_system(*twisted).hamiltonian.to_dense()
    np.testing.assert_allclose(projector @ h, h @ projector, atol=1e-10)
    assert "not a symmetry of the Hamiltonian" in get_compile_error("translate", *twisted).message


def test_one_particle_with_a_twist_has_the_band_energy():
    ring = ("chain(5)", "fermions(1)", "tv(twist=0.5)")
    projector = build_plan_matrix(compile_spec("translate(k=0.1, twist=0.5)", *ring))
    assert np.trace(projector @ get_system(*ring).hamiltonian.to_dense()) == pytest.approx(-2 * np.cos(0.1))


def test_little_group_projector_factorises_into_translation_and_point_group():
    lattice = ("square(4)", "fermions(1, 1)")
    built = get_system(*lattice)
    expected = oracle.build_momentum_projector(built.hilbert, built.graph, (np.pi, 0))
    expected = expected @ oracle.build_point_projector(
        built.hilbert, built.graph, oracle.list_planar_group(2), lambda x, y: x
    )
    assert_matrix(compile_spec("group(space(G), k=(pi, 0), chars=B1)", *lattice), expected)
    assert_matrix(compile_spec("translate(k=(pi, 0)) |> group(C2v, chars=B1)", *lattice), expected)


def test_honeycomb_doublet_at_k_point_matches_dense_projector():
    lattice, k = ("honeycomb(3)", "fermions(2)"), (4 * np.pi / 3, 0)
    built = get_system(*lattice)
    doublet = oracle.build_point_projector(
        built.hilbert, built.graph, oracle.list_planar_group(3), lambda x, y: x, lambda x, y: y
    )
    expected = doublet @ oracle.build_momentum_projector(built.hilbert, built.graph, k)
    assert_matrix(compile_spec("group(space(G), k=(4*pi/3, 0), chars=E)", *lattice), expected)


def test_trace_formula_counts_particlehole_sectors():
    hilbert = SPACES["two and two"]
    c, flip = (
        oracle.build_particle_hole(hilbert, oracle.compute_sublattice_signs(RING)),
        oracle.build_spin_flip(hilbert),
    )
    for n, a, b in itertools.product(range(4), (1, -1), (1, -1)):
        expected = oracle.build_momentum_projector(hilbert, RING, n * np.pi / 2)
        expected = (
            oracle.build_eigenspace_projector(c, a) @ oracle.build_eigenspace_projector(flip, b) @ expected
        )
        spec = f"translate(k={n}*pi/2) |> spinflip({b}) |> particlehole({a})"
        if abs(expected).max() > 1e-9:
            assert_matrix(projdsl.compile(spec, hilbert=hilbert, G=RING), expected)
        else:
            assert "is empty" in get_compile_error(spec, hilbert=hilbert, G=RING).message


def test_dimensions_beyond_float_precision_are_exact():
    """The number of binary necklaces of prime length p is (2^p − 2)/p + 2."""
    assert compile_spec("translate", "chain(101)").dimension == (2**101 - 2) // 101 + 2
    assert compile_spec("translate(k=2*pi/101)", "chain(101)").dimension == (2**101 - 2) // 101


def test_empty_sector_is_refused_on_large_lattice():
    assert (
        "is empty"
        in get_compile_error("translate |> group(C4v, chars=B1)", "square(12)", "fermions(1)").message
    )


def test_unbounded_fock_space_has_no_dimension():
    assert projdsl.compile("translate(k=pi)", hilbert=nk.hilbert.Fock(N=4), G=RING).dimension is None
