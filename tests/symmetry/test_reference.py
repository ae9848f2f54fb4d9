"""Dimensions against an independent table, and completeness of the sector listing."""

import json
from pathlib import Path

import netket as nk
import numpy as np
import pytest
from plans import build_plan_matrix, compile_spec, get_compile_error, get_system

import projdsl
from projdsl.language import System
from projdsl.language.sectors import build_character_table, list_labels, list_sector_specs
from projdsl.plan.checks import EmptySector

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "sectors.json").read_text())


@pytest.mark.parametrize("entry", REFERENCE, ids=lambda entry: f"{entry['lattice'][:24]} {entry['hilbert']}")
def test_dimensions_match_reference_table(entry):
    for sector in entry["sectors"]:
        assert (
            compile_spec(sector["spec"], entry["lattice"], entry["hilbert"]).dimension == sector["dimension"]
        )


def sum_sector_dimensions(built):
    total = 0
    for sector in list_sector_specs(built):
        try:
            pipeline = projdsl.compile(sector.spec, hilbert=built.hilbert, G=built.graph)
        except EmptySector:
            continue
        assert pipeline.dimension > 0
        total += pipeline.dimension * sector.degeneracy
    return total


@pytest.mark.parametrize(
    ("lattice", "hilbert"),
    [
        ("chain(2)", "spins(1)"),
        ("chain(5)", "spins(3/2)"),
        ("chain(6)", "fermions(3, 3)"),
        ("chain(8)", "fermions(4)"),
        ("chain(7, pbc=false)", "bosons(3)"),
        ("square(2)", "fermions(2, 2)"),
        ("square(3)", "bosons(4, n_max=2)"),
        ("square(4)", "spins(1/2, sz=0)"),
        ("square(6)", "fermions(2)"),
        ("square(3, pbc=false)", "qubits"),
        ("square(4, 2)", "fermions(2, 1)"),
        ("square(3, 4)", "spins(1/2)"),
        ("square(4, 3, pbc=[true, false])", "fermions(2, 2)"),
        ("triangular(3)", "fermions(2, 2)"),
        ("triangular(4)", "spins(1/2, sz=1)"),
        ("triangular(6)", "bosons(2)"),
        ("triangular(3, 4)", "fermions(3)"),
        ("triangular(3, pbc=false)", "spins(1/2)"),
        ("triangular(4, 3, pbc=[true, false])", "fermions(3)"),
        ("honeycomb(2)", "fermions(2, 2)"),
        ("honeycomb(3)", "spins(1/2, sz=0)"),
        ("honeycomb(2, 3)", "fermions(4)"),
        ("honeycomb(2, pbc=false)", "spins(1/2)"),
        ("kagome(2)", "spins(1/2, sz=0)"),
        ("kagome(3)", "fermions(3)"),
        ("kagome(2, 3)", "fermions(2, 1)"),
        ("cube(2, pbc=false)", "fermions(2, 2)"),
        ("cube(3)", "fermions(4)"),
        ("cube(3, 3, 2, pbc=[true, true, false])", "fermions(3)"),
        ("complete(4)", "charges(1)"),
    ],
)
def test_sector_dimensions_sum_to_space_dimension(lattice, hilbert):
    built = get_system(lattice, hilbert)
    assert (
        any(word in sector.spec for sector in list_sector_specs(built) for word in ("space(G)", "aut(G)"))
        or len(built.geometry.bond_operations) == 1
    )
    assert sum_sector_dimensions(built) == built.hilbert.n_states


def build_zigzag_chain(offset):
    """Return a chain with two sites in each cell. A non-zero `offset` gives it a glide symmetry."""
    return nk.graph.Lattice(
        [[1, 0], [0, 5]], [4, 1], pbc=[True, False], site_offsets=[[0, -offset], [0.5, offset]]
    )


@pytest.mark.parametrize(
    "lattice",
    [lambda: build_zigzag_chain(0.2), lambda: build_zigzag_chain(0), lambda: nk.graph.Diamond([2, 2, 2])],
    ids=["glide", "cell that is not primitive", "diamond"],
)
def test_sector_dimensions_sum_with_fractional_translations(lattice):
    graph = lattice()
    hilbert = nk.hilbert.SpinOrbitalFermions(graph.n_nodes, n_fermions=3)
    assert sum_sector_dimensions(System(graph, hilbert)) == hilbert.n_states


def test_nonsymmorphic_zone_boundary_requires_numbered_irreps():
    options = {"G": build_zigzag_chain(0.2), "hilbert": nk.hilbert.Spin(1 / 2, 8, total_sz=0)}
    error = get_compile_error("group(space(G), k=(pi, 0))", **options)
    assert "nonsymmorphic" in error.message and "chars=irrep(0)" in str(error)
    for spec in ("group(space(G), k=(pi, 0), chars=irrep(0))", "group(space(G), k=(pi/2, 0), chars=odd)"):
        projector = build_plan_matrix(projdsl.compile(spec, **options))
        np.testing.assert_allclose(projector @ projector, projector, atol=1e-12)
        assert np.trace(projector).real > 0.5


def test_c4v_character_table_has_standard_entries():
    table = build_character_table("C4v", get_system("square(4)"))
    assert table.labels == ["A1", "A2", "B1", "B2", "E"]
    b1 = dict(zip(table.classes, table.rows[2], strict=True))
    assert b1["2 like the turn by 90°"] == -1 and b1["2 like the mirror at 0°"] == 1
    assert {"E1", "E2", "B1", "even"} <= set(list_labels(get_system("triangular(6)")))
