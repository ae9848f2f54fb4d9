"""Tilted clusters, named momenta and twisted boundaries."""

import math
import pickle

import netket as nk
import numpy as np
import oracle
import pytest
from plans import assert_matrix, build_plan_matrix, compile_spec, get_compile_error, get_system
from symmetry_oracle import build_translation_projector

import projdsl
from projdsl.exact import sectors
from projdsl.language import System, evaluate_expression
from projdsl.language.sectors import list_sector_specs
from projdsl.symmetry.pointgroups import format_point_group

pytestmark = pytest.mark.slow

# For each cluster: the site count, the coordination number and the point group.
CLUSTERS = {
    "square(cell=[[2, 2], [-2, 2]])": (8, 4, "C4v"),
    "square(cell=[[3, 1], [-1, 3]])": (10, 4, "C4"),
    "square(cell=[[4, 2], [-2, 4]])": (20, 4, "C4"),
    "square(cell=[[4, 4], [-4, 4]])": (32, 4, "C4v"),
    "square(cell=[[1, 4], [4, 2]])": (14, 4, "C2"),
    "triangular(cell=[[2, 2], [-2, 4]])": (12, 6, "C6v"),
    "triangular(cell=[[4, 1], [-1, 5]])": (21, 6, "C6"),
    "honeycomb(cell=[[2, 1], [-1, 3]])": (14, 3, "C6"),
    "kagome(cell=[[2, 0], [0, 2]])": (12, 4, "C6v"),
    "kagome(cell=[[3, 0], [0, 3]])": (27, 4, "C6v"),
}


@pytest.mark.parametrize("lattice", CLUSTERS)
def test_sector_dimensions_sum_to_the_space_dimension(lattice):
    site_count, degree, point_group = CLUSTERS[lattice]
    built = get_system(lattice, f"spins(1/2, sz={site_count % 2}/2)")
    assert built.graph.n_nodes == site_count and set(map(len, built.graph.adjacency_list())) == {degree}
    assert format_point_group(built.geometry.bond_operations.point_group) == point_group
    rows = sectors(hilbert=built.hilbert, G=built.graph, progress=False)
    assert sum(row.dimension * row.degeneracy for row in rows) == math.comb(site_count, site_count // 2)
    assert any("space(G)" in row.spec for row in rows) and not any("irrep" in row.spec for row in rows)


def assert_spectra_partition(built):
    """Assert that the levels of all sectors together are the dense spectrum, and return the sectors."""
    rows = sectors(built.hamiltonian, G=built.graph, n=built.hilbert.n_states, progress=False)
    energies = np.concatenate([np.tile(row.energies, row.degeneracy) for row in rows])
    np.testing.assert_allclose(np.sort(energies), np.linalg.eigvalsh(built.hamiltonian.to_dense()), atol=1e-8)
    return rows


@pytest.mark.parametrize("lattice", [name for name, (site_count, *_) in CLUSTERS.items() if site_count <= 12])
def test_sector_spectra_partition_the_dense_spectrum(lattice):
    rows = assert_spectra_partition(get_system(lattice, "spins(1/2, sz=0)", "heisenberg"))
    assert all(row.momentum is not None for row in rows)


@pytest.mark.parametrize("family", ["square", "triangular", "honeycomb", "kagome"])
def test_diagonal_cell_has_the_bonds_of_the_netket_lattice(family):
    tilted, regular = (
        get_system(f"{family}({size}, neighbors=3)").graph for size in ("cell=[[5, 0], [0, 4]]", "5, 4")
    )
    np.testing.assert_allclose(tilted.positions, regular.positions, atol=1e-12)
    assert sorted(tilted.edges(return_color=True)) == sorted(regular.edges(return_color=True))
    assert pickle.loads(pickle.dumps(tilted)).edges() == tilted.edges()


def test_labels_at_the_k_point_of_a_tilted_cluster():
    description = ("triangular(cell=[[2, 2], [-2, 4]])", "fermions(2)")
    built = get_system(*description)
    doublet = oracle.build_point_projector(
        built.hilbert, built.graph, oracle.list_planar_group(3), lambda x, y: x, lambda x, y: y
    )
    basis = [[1, 0], [0.5, 0.75**0.5]]
    expected = doublet @ build_translation_projector(built.hilbert, built.graph, basis, [4 * np.pi / 3, 0])
    assert_matrix(compile_spec("group(space(G), k=K, chars=E)", *description), expected)


def test_translate_notes_a_cell_that_is_not_primitive():
    lattice = nk.graph.Lattice([[2.0]], [3], site_offsets=[[0.0], [1.0]])
    options = {"hilbert": nk.hilbert.Qubit(6), "G": lattice}
    pipeline = projdsl.compile("translate", **options)
    assert pipeline.passes == 3 and "not primitive" in str(pipeline.notes[0])
    assert not compile_spec("translate", "honeycomb(2)").notes


@pytest.mark.parametrize(
    ("lattice", "name", "expected"),
    [
        ("chain(4)", "X", [1]),
        ("square(4)", "Γ", [0, 0]),
        ("square(4, 6)", "Y", [0, 1]),
        ("square(cell=[[3, 1], [-1, 3]])", "X", [1, 0]),
        ("square(cell=[[3, 1], [-1, 3]])", "M", [1, 1]),
        ("cube(3)", "M", [1, 1, 0]),
        ("kagome(2)", "M", [1, 3**-0.5]),
        ("honeycomb(cell=[[2, 1], [-1, 3]])", "K", [4 / 3, 0]),
    ],
)
def test_named_momentum_has_its_cartesian_value(lattice, name, expected):
    actual = evaluate_expression(name, "momentum", get_system(lattice))
    np.testing.assert_allclose(actual, np.pi * np.array(expected), atol=1e-12)


def test_bound_name_shadows_a_named_momentum():
    assert (
        compile_spec("translate(k=X)", "chain(4)", X=np.pi / 2).plan
        == compile_spec("translate(k=pi/2)", "chain(4)").plan
    )


@pytest.mark.parametrize(
    ("description", "spec"),
    [
        (("chain(4)", "bosons(n_max=2)", "hubbard(U=3, twist=pi)"), "translate(k=pi/4, twist=pi)"),
        (("square(3)", "fermions(2)", "tv(V=1, twist=(0.7, 0))"), "chars=odd, twist=(0.7, 0))"),
        (
            ("square(cell=[[3, 1], [-1, 3]])", "fermions(2)", "tv(V=1, twist=(pi, pi))"),
            "m=1, twist=(pi, pi))",
        ),
    ],
)
def test_twisted_sector_spectra_partition_the_dense_spectrum(description, spec):
    assert any(row.spec.endswith(spec) for row in assert_spectra_partition(get_system(*description)))


def test_twisted_sectors_omit_a_mirror_that_the_hamiltonian_breaks():
    built = get_system("chain(6)", "fermions(3)", "tv(twist=pi)")
    triples = [[(site + step) % 6 for step in (0, 1, 3)] for site in range(6)]
    terms = [tuple((site, dagger) for site in triple for dagger in (1, 0)) for triple in triples]
    chiral = built.hamiltonian + nk.operator.FermionOperator2nd(built.hilbert, terms, [1.0] * 6)
    for hamiltonian, degeneracies in ((built.hamiltonian, [2] * 3), (chiral, [1] * 6)):
        specs = list_sector_specs(System(built.graph, built.hilbert, hamiltonian))
        assert [spec.degeneracy for spec in specs] == degeneracies


def test_twist_on_a_tilted_cluster_shifts_the_band():
    built = get_system("square(cell=[[3, 1], [-1, 3]])", "fermions(1)", "tv(twist=(0.5, 0.2))")
    k = np.linalg.solve([[3, 1], [-1, 3]], [0.5, 0.2])
    pipeline = projdsl.compile(
        "translate(k=q, twist=(0.5, 0.2))", hamiltonian=built.hamiltonian, G=built.graph, q=k
    )
    assert np.trace(build_plan_matrix(pipeline) @ built.hamiltonian.to_dense()) == pytest.approx(
        -2 * np.cos(k).sum()
    )


def test_point_group_inherits_the_twist_of_an_earlier_stage():
    description = ("square(4)", "fermions(2)")
    combined = compile_spec("group(space(G), k=M, chars=B1, twist=(pi, pi))", *description)
    staged = compile_spec("translate(k=M, twist=(pi, pi)) |> group(C4v, chars=B1)", *description)
    assert_matrix(staged, build_plan_matrix(combined))
    assert (
        "comes before the twist"
        in get_compile_error("group(C4v) |> translate(twist=(pi, pi))", *description).message
    )


def test_twist_reduces_the_point_group_with_a_note():
    pipeline = compile_spec("group(point(G), twist=(pi, 0))", "square(4)", "fermions(2)")
    assert pipeline.passes == 4 and "reduced to C2v" in str(pipeline.notes[0])


def test_antiperiodic_mirror_label_is_the_parity_of_the_wave_function():
    ring = ("chain(6)", "fermions(1)")
    positions = oracle.list_states(get_system(*ring).hilbert).argmax(axis=1)
    for label, wave in (("even", np.cos(np.pi * positions / 6)), ("odd", np.sin(np.pi * positions / 6))):
        projector = build_plan_matrix(compile_spec(f"group(point(G), chars={label}, twist=pi)", *ring))
        np.testing.assert_allclose(projector @ wave, wave, atol=1e-12)


def test_nonsymmorphic_error_suggests_only_accepted_labels():
    diamond = nk.graph.Diamond([2, 2, 2])
    options = {"G": diamond, "hilbert": nk.hilbert.Spin(1 / 2, 16, total_sz=0)}
    error = get_compile_error("group(space(G), k=(2*pi, 0, 0), chars=A1)", **options)
    assert (
        "nonsymmorphic" in error.message and "A1g" not in str(error) and "irrep(0) to irrep(3)" in str(error)
    )
