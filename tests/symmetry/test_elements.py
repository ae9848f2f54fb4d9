"""General elements, spin rotations, translation steps and tensor products, against dense matrices."""

import itertools

import netket as nk
import numpy as np
import oracle
import pytest
import scipy.sparse
import symmetry_oracle
from netket.hilbert import Fock, Qubit, Spin, SpinOrbitalFermions, TensorHilbert
from plans import assert_matrix, build_plan_matrix, compile_spec, get_compile_error, get_system
from symmetry_oracle import build_element, build_spin_rotation, build_translation_projector

import projdsl

CASES = symmetry_oracle.get_cases()
SPACES = {
    "spin 1/2": Spin(1 / 2, 5),
    "spin 1 at fixed Sz": Spin(1, 4, total_sz=0),
    "spin 3/2": Spin(3 / 2, 3),
    "qubits": Qubit(4),
    "bosons": Fock(2, 4, n_particles=3),
    "spinless fermions": SpinOrbitalFermions(5),
    "spinful fermions": SpinOrbitalFermions(3, s=1 / 2, n_fermions=3),
    "bosons and spins": Fock(2, 2) * Spin(1 / 2, 2),
    "spins and fermions": TensorHilbert(Spin(1 / 2, 3), SpinOrbitalFermions(3, s=1 / 2, n_fermions=1)),
    "two fermion factors": TensorHilbert(SpinOrbitalFermions(3), SpinOrbitalFermions(3, n_fermions=2)),
}


@pytest.mark.parametrize("name", CASES)
def test_named_cases_match_dense_projectors(name):
    case = CASES[name]
    assert_matrix(projdsl.compile(case.spec, hilbert=case.hilbert, G=case.graph), case.build_projector())


def test_projected_network_on_a_tensor_product_equals_dense_projection():
    case = CASES["spins and fermions"]
    bare = nk.vqs.FullSumState(case.hilbert, nk.models.LogStateVector(case.hilbert, param_dtype=complex))
    logs = np.random.default_rng(0).normal(size=(case.hilbert.n_states, 2)) @ [1, 1j]
    bare.parameters = {"logstate": logs}
    actual = projdsl.project(bare, case.spec, G=case.graph).to_array(normalize=False)
    np.testing.assert_allclose(actual, case.build_projector() @ np.exp(logs), atol=1e-10)


@pytest.mark.parametrize("name", SPACES)
def test_random_elements_match_dense_eigenspaces(name):
    rng = np.random.default_rng(0)
    for _ in range(8):
        spec, expected = symmetry_oracle.draw_element_stage(rng, SPACES[name])
        assert_matrix(projdsl.compile(spec, hilbert=SPACES[name]), expected)


@pytest.mark.parametrize("name", ["spin 1/2", "spin 3/2", "qubits", "spinful fermions", "spins and fermions"])
def test_spinflip_equals_exponential_of_spin_operator(name):
    for sites, axis in itertools.product(([1], [0, 1, 2]), "xyz"):
        expected = oracle.build_eigenspace_projector(build_spin_rotation(SPACES[name], sites, axis), -1)
        spec = f"spinflip(-1, sites={sites}, axis={axis})"
        assert_matrix(projdsl.compile(spec, hilbert=SPACES[name]), expected)


def test_spinflip_on_one_site_equals_netket_pauli_matrix():
    hilbert = Spin(1 / 2, 2)
    for axis in "xyz":
        (local,) = getattr(nk.operator.spin, f"sigma{axis}")(hilbert, 1, dtype=complex).operators
        pauli = np.kron(np.eye(2), scipy.sparse.csr_array(local).toarray())
        pipeline = projdsl.compile(f"spinflip(1, sites=[1], axis={axis})", hilbert=hilbert)
        assert_matrix(pipeline, (np.eye(4) + pauli) / 2)


def test_anticommuting_spinflips_are_refused():
    assert "undoes" in get_compile_error("spinflip(1) |> spinflip(1, axis=z)", "chain(3)").message


def build_magnetic_translations(particle_count):
    """Return the compile options and the two magnetic translations of a 3×3 torus with flux 1/3."""
    lattice, hilbert = nk.graph.Square(3), Fock(1, 9, n_particles=particle_count)
    along_x, along_y = (oracle.compute_site_images(lattice, shift=shift) for shift in np.eye(2))
    phases = 2 * np.pi / 3 * lattice.positions[:, 1]
    options = {"hilbert": hilbert, "a": along_x, "b": along_y, "flux": phases}
    return options, build_element(hilbert, along_x, phases=phases), build_element(hilbert, along_y)


MAGNETIC_GROUP = "generated(element(a, phases=flux), b)"


def test_magnetic_translations_commute_at_integer_total_flux():
    options, along_x, along_y = build_magnetic_translations(3)
    expected = oracle.build_eigenspace_projector(
        along_x, np.exp(2j * np.pi / 3)
    ) @ oracle.build_eigenspace_projector(along_y, 1)
    assert_matrix(projdsl.compile(f"group({MAGNETIC_GROUP}, eig=[exp(2j*pi/3), 1])", **options), expected)


def test_magnetic_translations_have_one_projective_triplet():
    options, along_x, along_y = build_magnetic_translations(2)
    commutator = np.trace(along_x @ along_y @ np.linalg.inv(along_y @ along_x)) / 36
    assert commutator == pytest.approx(-0.5 - 0.75**0.5 * 1j)
    for selector in ("eig=[1, 1]", "chars=trivial"):
        error = get_compile_error(f"group({MAGNETIC_GROUP}, {selector})", **options)
        assert "commute only up to a phase" in error.message and "p1 p2 = (-0.5-0.866j) p2 p1" in str(error)
        assert "chars=irrep(0), of dimension 3" in str(error)
    assert_matrix(projdsl.compile(f"group({MAGNETIC_GROUP}, chars=irrep(0))", **options), np.eye(36))


def test_projective_irreps_partition_the_spectrum():
    hilbert = Fock(2, 4, n_particles=3)
    lowering = np.diag([1, 2**0.5], 1)
    hop = np.kron(lowering.T, lowering) + np.kron(lowering, lowering.T)
    interaction = np.kron(lowering.T @ lowering, lowering.T @ lowering)
    bonds = [[0, 2], [1, 3], [0, 1], [1, 2], [2, 3], [0, 3]]
    hamiltonian = nk.operator.LocalOperator(hilbert, [hop] * 2 + [interaction] * 4, bonds)
    template = "group(generated([1, 2, 3, 0], element(phases=[0, pi, 0, pi])), chars=irrep({}))"
    energies = [
        projdsl.lowest(hamiltonian, template.format(n), n=16, progress=False).energies for n in (0, 1)
    ]
    np.testing.assert_allclose(
        np.sort(np.concatenate(energies)), np.linalg.eigvalsh(hamiltonian.to_dense()), atol=1e-9
    )


def test_irrational_gauge_phases_of_finite_order_are_accepted():
    hilbert, phases = Fock(2, 3), [0.3, 0.4, -0.7]
    pipeline = projdsl.compile(f"group(element([1, 2, 0], phases={phases}))", hilbert=hilbert)
    assert_matrix(
        pipeline, oracle.build_eigenspace_projector(build_element(hilbert, [1, 2, 0], phases=phases), 1)
    )


def test_product_of_element_group_and_lattice_group():
    hilbert = get_system("chain(4)").hilbert
    expected = oracle.build_eigenspace_projector(
        oracle.build_spin_flip(hilbert), 1
    ) @ oracle.build_momentum_projector(hilbert, nk.graph.Chain(4))
    assert_matrix(
        compile_spec("group(generated(element(flip=true)) * translations(G))", "chain(4)"), expected
    )


def test_translation_step_per_direction():
    built = get_system("square(4)", "fermions(2)")
    expected = build_translation_projector(
        built.hilbert, built.graph, [[2, 0], [0, 1]], [np.pi / 2, -np.pi / 2]
    )
    for stage in ("translate(k=q, step=(2, 1))", "group(translations(G, step=[2, 1]), k=q)"):
        assert_matrix(compile_spec(stage, "square(4)", "fermions(2)", q=(np.pi / 2, -np.pi / 2)), expected)


def test_little_group_uses_the_reciprocal_lattice_of_the_step():
    built, k = get_system("square(4)", "fermions(2)"), [np.pi / 2, np.pi / 2]
    expected = oracle.build_point_projector(
        built.hilbert, built.graph, oracle.list_planar_group(4), lambda x, y: x * y
    )
    expected = expected @ build_translation_projector(built.hilbert, built.graph, 2 * np.eye(2), k)
    spec = "group(translations(G, step=2) * C4v, k=q, chars=B2)"
    assert_matrix(compile_spec(spec, "square(4)", "fermions(2)", q=k), expected)


def test_particlehole_and_marshall_act_on_their_own_tensor_factor():
    spins, fermions = Spin(1 / 2, 3), SpinOrbitalFermions(3)
    options = {"hilbert": TensorHilbert(spins, fermions), "G": nk.graph.Chain(3, pbc=False)}
    particle_hole = np.kron(np.eye(8), oracle.build_particle_hole(fermions, [1, -1, 1]))
    sign = np.kron(oracle.build_marshall_sign(spins, [1, -1, 1]), np.eye(8))
    assert_matrix(
        projdsl.compile("particlehole(-1) |> marshall", **options),
        sign @ oracle.build_eigenspace_projector(particle_hole, -1),
    )


@pytest.mark.parametrize("mirror_eigenvalue", [1, -1])
def test_particlehole_composes_with_a_mirror_on_a_tensor_product(mirror_eigenvalue):
    fermions = SpinOrbitalFermions(3, s=1 / 2, n_fermions=3)
    hilbert = TensorHilbert(Qubit(3), fermions)
    particle_hole = np.kron(np.eye(8), oracle.build_particle_hole(fermions, [1, -1, 1]))
    mirror = build_element(hilbert, [2, 1, 0])
    np.testing.assert_allclose(mirror @ particle_hole, particle_hole @ mirror)
    eigenvalue = np.linalg.eigvals(particle_hole)[0].round()
    expected = oracle.build_eigenspace_projector(
        mirror, mirror_eigenvalue
    ) @ oracle.build_eigenspace_projector(particle_hole, eigenvalue)
    options = {"hilbert": hilbert, "G": nk.graph.Chain(3, pbc=False), "c": eigenvalue, "p": mirror_eigenvalue}
    for spec in (
        "particlehole(c) |> group(generated([2, 1, 0]), eig=[p])",
        "group(generated([2, 1, 0]), eig=[p]) |> particlehole(c)",
    ):
        assert_matrix(projdsl.compile(spec, **options), expected)


def test_mode_permutations_may_exchange_equal_tensor_factors_only():
    exchange = "group(generated([2, 3, 0, 1]), eig=[-1])"
    antisymmetric = build_plan_matrix(
        projdsl.compile(exchange, hilbert=TensorHilbert(Spin(1, 2), Spin(1, 2)))
    )
    np.testing.assert_allclose(
        antisymmetric,
        oracle.build_eigenspace_projector(oracle.build_permutation(Spin(1, 4), [2, 3, 0, 1]), -1),
        atol=1e-12,
    )
    assert "unlike tensor factors" in str(get_compile_error(exchange, hilbert=Fock(2, 2) * Spin(1, 2)))
    unequal = Spin(1, 2, total_sz=0) * Spin(1, 2, total_sz=1)
    assert "total Sz = 0 in factor 0 and total Sz = 1 in factor 1" in str(
        get_compile_error(exchange, hilbert=unequal)
    )
