"""Notes on stages that have no effect."""

import pytest
from plans import compile_spec

RING, LARGE_RING = ("chain(4)", "spins(1/2, sz=0)"), ("chain(40)", "spins(1/2, sz=0)")


@pytest.mark.parametrize(
    ("spec", "description", "ineffective_stages"),
    [
        ("translate(step=4)", RING, ["translate(step=4)"]),
        ("spinflip(1, axis=z) |> translate", LARGE_RING, ["spinflip(1, axis=z)"]),
        ("group(space(G)) |> translate", LARGE_RING, ["translate"]),
        ("translate |> group(space(G))", LARGE_RING, []),
        ("translate |> group(point(G))", ("chain(5)", "fermions(1)"), ["group(point(G))"]),
        ("keep(sum(s) == 0)", RING, ["keep(sum(s) == 0)"]),
        ("keep(sum(s) == 0)", LARGE_RING, ["keep(sum(s) == 0)"]),
        ("translate(k=pi) |> novac", ("chain(4)", "qubits"), ["novac"]),
        ("translate |> novac", ("chain(10)", "qubits"), []),
        ("novac", ("chain(40)", "qubits"), []),
        ("marshall |> translate |> spinflip(1)", ("chain(8)", "spins(1/2, sz=0)"), []),
    ],
)
def test_ineffective_stage_gets_a_note(spec, description, ineffective_stages):
    notes = compile_spec(spec, *description).notes
    assert [note.span.text for note in notes if "has no effect" in note.message] == ineffective_stages
