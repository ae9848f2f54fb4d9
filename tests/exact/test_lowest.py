"""Energies and vectors against published values, closed forms and dense matrices built here."""

import itertools
import json
from functools import cache
from importlib import import_module
from pathlib import Path

import netket as nk
import numpy as np
import pytest
from exact.matrices import DenseOperator, build_dense_matrix, find_state_indices
from symmetry_oracle import get_cases

import projdsl
from projdsl.exact import eigensolver, sectors
from projdsl.language import build_system

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*WARNING. Initializing")

get_system = cache(build_system)
REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "sectors.json").read_text())
HUBBARD_3X3 = ("square(3)", "fermions(2, 2)", "hubbard(U=8)")
RING = ("chain(6)", "fermions(2, 2)", "hubbard(U=8)")


def build_permutation_matrix(hilbert, images, flip=False):
    """Return the dense U of the site permutation `images`, with the fermionic reordering sign."""
    states = np.asarray(hilbert.all_states())
    images = np.concatenate([np.asarray(images) + start for start in range(0, hilbert.size, len(images))])
    targets = np.empty_like(states)
    targets[:, images] = np.where(flip, -states, states)
    signs = np.ones(len(states))
    if isinstance(hilbert, nk.hilbert.SpinOrbitalFermions):
        signs = [(-1) ** sum(a > b for a, b in itertools.combinations(images[s == 1], 2)) for s in states]
    matrix = np.zeros((len(states), len(states)))
    matrix[find_state_indices(hilbert, targets), np.arange(len(states))] = signs
    return matrix


def build_momentum_projector(translation, length, k):
    return sum(np.exp(1j * k * a) * np.linalg.matrix_power(translation, a) for a in range(length)) / length


def assert_lowest_eigenpairs(result, H, projector):
    """Assert that `result` contains the lowest eigenpairs of PHP on the range of `projector`."""
    values, columns = np.linalg.eigh(projector)
    span, matrix = columns[:, values > 0.5], build_dense_matrix(H)
    assert result.dimension == span.shape[1]
    expected = np.linalg.eigvalsh(span.conj().T @ matrix @ span)[: len(result.energies)]
    np.testing.assert_allclose(result.energies, expected, atol=1e-9)
    vectors = np.array([vector.to_array() for vector in result.vectors]).T
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(len(expected)), atol=1e-7)
    np.testing.assert_allclose(projector @ vectors, vectors, atol=1e-9)
    np.testing.assert_allclose(projector @ (matrix @ vectors), vectors * result.energies, atol=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case,
            id=f"{case['lattice']} {case['hilbert']}",
            marks=[pytest.mark.slow] * (case["hilbert"] == "fermions(7, 7)"),
        )
        for case in REFERENCE
        if "hamiltonian" in case
    ],
)
def test_energies_match_reference_table(case):
    system = get_system(case["lattice"], case["hilbert"], case["hamiltonian"])
    for sector in case["sectors"]:
        result = projdsl.lowest(system.hamiltonian, sector["spec"], G=system.graph)
        assert result.dimension == sector["dimension"], sector
        assert result.energies[0] == pytest.approx(sector["energy"], abs=1e-9), sector


@pytest.mark.parametrize("parts", [HUBBARD_3X3, ("triangular(3)", "fermions(2, 1)", "hubbard(U=8)")])
def test_sector_spectra_concatenate_to_dense_spectrum(parts):
    system = get_system(*parts)
    rows = sectors(system.hamiltonian, G=system.graph, n=10_000)
    actual = sorted(energy for row in rows for energy in row.energies * row.degeneracy)
    expected = np.linalg.eigvalsh(build_dense_matrix(system.hamiltonian))
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    assert [row.ground for row in rows] == [bool(row.energies[0] < expected[0] + 1e-8) for row in rows]


@pytest.mark.parametrize("mask", [False, True])
def test_complex_hopping_matches_dense_at_complex_momentum(mask):
    hilbert = get_system(*RING).hilbert
    hops = [((block + (i + 1) % 6, 1), (block + i, 0)) for i in range(6) for block in (0, 6)]
    backwards = [((j, 1), (i, 0)) for (i, _), (j, _) in hops]
    pairs = [((i, 1), (i, 0), (i + 6, 1), (i + 6, 0)) for i in range(6)]
    weights = [np.exp(0.4j)] * 12 + [np.exp(-0.4j)] * 12 + [3] * 6
    H = nk.operator.FermionOperator2nd(hilbert, hops + backwards + pairs, weights)
    projector = build_momentum_projector(
        build_permutation_matrix(hilbert, np.roll(range(6), -1)), 6, np.pi / 3
    )
    states = np.asarray(hilbert.all_states())
    kept = ~(states[:, :6] * states[:, 6:]).any(axis=1) if mask else True
    spec = "keep(all(n_up * n_dn == 0)) |> " * mask + "translate(k=pi/3)"
    assert_lowest_eigenpairs(projdsl.lowest(H, spec, n=5, G=nk.graph.Chain(6)), H, projector * kept)


def test_bose_hubbard_matches_dense():
    graph, hilbert = nk.graph.Chain(5), nk.hilbert.Fock(n_max=3, N=5, n_particles=5)
    H = nk.operator.BoseHubbard(hilbert, graph, U=2.0, V=0.3)
    projector = build_momentum_projector(build_permutation_matrix(hilbert, [1, 2, 3, 4, 0]), 5, 2 * np.pi / 5)
    assert_lowest_eigenpairs(projdsl.lowest(H, "translate(k=2*pi/5)", n=100, G=graph), H, projector)


def test_phase_stage_conjugates_sector():
    system = get_system("chain(6)", "spins(1/2, sz=0)", "heisenberg")
    sign = np.diag(np.asarray(system.hilbert.all_states())[:, ::2].prod(axis=1))
    projector = (
        sign
        @ build_momentum_projector(build_permutation_matrix(system.hilbert, np.roll(range(6), -1)), 6, 0)
        @ sign
    )
    result = projdsl.lowest(system.hamiltonian, "translate(k=0) |> marshall", n=3, G=system.graph)
    assert_lowest_eigenpairs(result, system.hamiltonian, projector)


@pytest.mark.parametrize(
    ("parts", "specs"),
    [
        (("chain(4)", "fermions(2, 2)", "hubbard(U=8)"), ["particlehole(1)", "particlehole(-1)"]),
        (
            ("chain(5)", "fermions(2)", "tv(V=2, twist=0.7)"),
            [f"translate(k=({m}*2*pi + 2*0.7)/5, twist=0.7)" for m in range(5)],
        ),
    ],
)
def test_sectors_with_configuration_dependent_phases_reconstruct_hamiltonian(parts, specs):
    system = get_system(*parts)
    results = [projdsl.lowest(system.hamiltonian, spec, n=100, G=system.graph) for spec in specs]
    energies = np.concatenate([result.energies for result in results])
    vectors = np.array([vector.to_array() for result in results for vector in result.vectors]).T
    np.testing.assert_allclose(
        (vectors * energies) @ vectors.conj().T, build_dense_matrix(system.hamiltonian), atol=1e-9
    )


def test_gauss_law_sector_matches_dense():
    edges = list(itertools.combinations(range(4), 2))
    system = get_system(f"graph({[list(edge) for edge in edges]})", "charges(1)", "plaquettes(g=0.7)")
    average = 0
    for p in itertools.permutations(range(4)):
        images = [edges.index(tuple(sorted((p[u], p[v])))) for u, v in edges]
        average += build_permutation_matrix(system.hilbert, images, flip=[p[u] > p[v] for u, v in edges]) / 24
    incidence = np.array([[(u == vertex) - (v == vertex) for vertex in range(4)] for u, v in edges])
    satisfies_gauss_law = (np.asarray(system.hilbert.all_states()) @ incidence % 3 == 0).all(axis=1)
    result = projdsl.lowest(system.hamiltonian, "gauss(mod=3) |> group(aut(G))", n=10, G=system.graph)
    assert_lowest_eigenpairs(result, system.hamiltonian, average * satisfies_gauss_law)


@pytest.mark.parametrize("spec", ["", "translate(k=pi/3)", "group(perms([[0,1,2,3,4,5], [0,5,4,3,2,1]]))"])
def test_two_dimensional_irrep_and_single_partners_match_dense(spec):
    system = get_system(*RING)
    translation, mirror = (
        build_permutation_matrix(system.hilbert, p) for p in ([1, 2, 3, 4, 5, 0], [0, 5, 4, 3, 2, 1])
    )
    elements = [np.roll(range(6), -a)[::direction].tolist() for direction in (1, -1) for a in range(6)]
    characters = [2, 1, -1, -2, -1, 1] + [0] * 6
    projector = build_momentum_projector(translation, 6, np.pi / 3) + build_momentum_projector(
        translation, 6, -np.pi / 3
    )
    if "translate" in spec:
        projector = build_momentum_projector(translation, 6, np.pi / 3)
    elif spec:
        projector = projector @ (np.eye(len(translation)) + mirror) / 2
    spec = f"group(perms({elements}), chars={characters})" + (f" |> {spec}" if spec else "")
    assert_lowest_eigenpairs(
        projdsl.lowest(system.hamiltonian, spec, n=7, G=system.graph), system.hamiltonian, projector
    )


def test_truncated_keys_give_free_fermion_spectrum():
    system = get_system("chain(70)", "fermions(3)", "tv(V=0)")
    triples = np.array([c for c in itertools.combinations(range(70), 3) if sum(c) % 70 == 0])
    expected = np.sort(-2 * np.cos(2 * np.pi * triples / 70).sum(axis=1))
    result = projdsl.lowest(system.hamiltonian, "translate(k=0)", n=6, G=system.graph)
    assert result.dimension == len(expected)
    np.testing.assert_allclose(result.energies, expected[:6], atol=1e-9)


@pytest.mark.parametrize("n", [2, 9])
def test_lanczos_finds_full_multiplicity(n, monkeypatch):
    monkeypatch.setattr(eigensolver, "_MAX_KRYLOV_BYTES", 50_000)  # so that most vectors are computed twice
    H = get_system(*HUBBARD_3X3).hamiltonian
    result = projdsl.lowest(H, n=n)
    assert result.energies[1] == pytest.approx(result.energies[0])
    assert_lowest_eigenpairs(result, H, np.eye(H.hilbert.n_states))


def test_solver_resolves_gap_far_below_norm():
    H = get_system("chain(6)", "fermions(3, 3)", "hubbard(U=10000)").hamiltonian
    assert_lowest_eigenpairs(projdsl.lowest(H, n=2), H, np.eye(400))


def test_solver_handles_few_distinct_eigenvalues():
    hilbert = nk.hilbert.Spin(1 / 2, 9)
    H = sum(nk.operator.spin.sigmay(hilbert, i) for i in range(9)) + 9
    np.testing.assert_allclose(projdsl.lowest(H, n=11).energies, [0] + [2] * 9 + [4], atol=1e-9)


def test_lowest_accepts_sum_of_packed_operators():
    system = get_system(*RING)
    module = (
        nk.operator
        if hasattr(nk.operator, "FermiHubbardJax")
        else import_module("netket.experimental.operator")
    )
    packed = module.FermiHubbardJax(system.hilbert, system.graph, U=8.0)
    expected = projdsl.lowest(system.hamiltonian, "translate(k=pi)", n=3, G=system.graph).energies
    H = nk.operator.SumOperator(packed, system.hamiltonian)
    actual = projdsl.lowest(H, "translate(k=pi)", n=3, G=system.graph).energies
    np.testing.assert_allclose(actual, 2 * expected, atol=1e-9)


def test_lowest_accepts_compiled_pipeline():
    system = get_system(*RING)
    pipeline = projdsl.compile("translate(k=pi/3)", hilbert=system.hilbert, G=system.graph)
    projector = build_momentum_projector(
        build_permutation_matrix(system.hilbert, np.roll(range(6), -1)), 6, np.pi / 3
    )
    assert_lowest_eigenpairs(projdsl.lowest(system.hamiltonian, pipeline, n=2), system.hamiltonian, projector)


def test_sectors_omits_symmetry_broken_by_mask():
    hilbert = nk.hilbert.Spin(1 / 2, 4)
    rows = projdsl.exact.sectors(hilbert=hilbert, G=nk.graph.Chain(4), within="keep(sum(sz) == 1)")
    assert sum(row.dimension * row.degeneracy for row in rows) == 4


class KetActionHopping:
    """H|j> = amplitudes[0] |j+1> + amplitudes[1] |j-1>, given by its columns, as neuraLQX's operators are."""

    hilbert = nk.hilbert.Fock(1, 4, n_particles=1)
    is_ket_action, dtype, max_conn_size = True, np.complex128, 2

    def __init__(self, amplitudes):
        self.amplitudes = amplitudes

    def get_conn_padded(self, x):
        connected = np.stack([np.roll(x, 1, -1), np.roll(x, -1, -1)], axis=-2)
        return connected, np.broadcast_to(self.amplitudes, connected.shape[:-1])


def test_ket_action_operator_is_read_as_columns():
    result = projdsl.lowest(KetActionHopping(np.exp([0.4j, -0.4j])), "translate(k=pi/2)", G=nk.graph.Chain(4))
    assert result.energies[0] == pytest.approx(2 * np.cos(0.4 - np.pi / 2))
    # Translation by one site has the eigenvalue exp(-ik).
    assert result.vectors[0].expect(KetActionHopping((2 + 1j, 0))) == pytest.approx((2 + 1j) * -1j)


@pytest.mark.parametrize("name", [name for name in get_cases() if name != "tilted cluster"])
def test_general_elements_and_tensor_spaces_match_dense(name):
    case = get_cases()[name]
    projector = case.build_projector()
    noise = np.random.default_rng(0).normal(size=(*projector.shape, 2)) @ [1, 1j]
    H = DenseOperator(case.hilbert, projector @ (noise + noise.conj().T) @ projector)
    pipeline = projdsl.compile(case.spec, hilbert=case.hilbert, G=case.graph)
    # Averaging over the group makes H symmetric also within an irrep of dimension above 1.
    subspace = pipeline.plan.final_subspace
    levels, elements = subspace.space.to_levels(H.states), subspace.sector.group.elements
    images = subspace.space.to_values(elements.compute_images(levels).swapaxes(0, 1))
    average = np.zeros_like(H.matrix)
    for image, phases in zip(images, elements.compute_phases(levels).T, strict=True):
        indices = find_state_indices(case.hilbert, image)
        average += H.matrix[np.ix_(indices, indices)] * np.outer(phases.conj(), phases) / len(elements)
    H.matrix = average
    assert_lowest_eigenpairs(projdsl.lowest(H, pipeline, n=3), H, projector)
