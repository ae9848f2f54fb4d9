"""Index bounds, bond indices and tensor-product variables in predicates."""

import numpy as np
import pytest
from plans import compile_spec, get_compile_error


def select_kept(pipeline, values):
    """Return the mask of the pipeline's only step on the configurations `values`."""
    return pipeline.plan.steps[0].condition.is_satisfied(pipeline.plan.space.to_levels(values))


@pytest.mark.parametrize(
    ("predicate", "underlined"),
    [
        ("sum(s[12:20]) == 0", "12:20"),
        ("sum(s[:17]) == 0", ":17"),
        ("sum(s[-20:4]) == 0", "-20:4"),
        ("sum(s[16::-1]) == 0", "16::-1"),
        ("sum(s[3:-18:-1]) == 0", "3:-18:-1"),
        ("sum(s[:8][4:10]) == 0", "4:10"),
        ("sum(s[[0, 1, 2][1:5]]) == 0", "1:5"),
        ("s[16] == 1", "16"),
        ("sum(s[[0, -17]]) == 0", "[0, -17]"),
    ],
)
def test_index_out_of_range_raises(predicate, underlined):
    assert get_compile_error(f"keep({predicate})", "square(4)").span.text == underlined


@pytest.mark.parametrize("index", ["2:4", "-4:1", "3::-1", "3:-5:-2", "1:4:7"])
def test_slice_within_range_selects_as_in_python(index):
    values = np.random.default_rng(0).choice([-1, 1], (40, 4))
    expected = values[:, slice(*(int(bound) if bound else None for bound in index.split(":")))].sum(1) >= 0
    assert (select_kept(compile_spec(f"keep(sum(s[{index}]) >= 0)", "chain(4)"), values) == expected).all()


def test_blockade_on_a_ring_has_lucas_dimension_and_commutes_with_translations():
    blockade = "keep(all(n[bond_i] * n[bond_j] == 0))"
    assert compile_spec(blockade, "chain(8)", "qubits").dimension == 47
    assert compile_spec(blockade, "chain(8, pbc=false)", "qubits").dimension == 55
    assert compile_spec(f"{blockade} |> translate(k=0)", "chain(8)", "qubits").dimension == 8


def test_bond_predicates_on_different_graphs_are_unequal():
    spec = "keep(all(n[bond_i] * n[bond_j] == 0))"
    ring, line = (compile_spec(spec, lattice, "qubits") for lattice in ("chain(4)", "chain(4, pbc=false)"))
    assert ring.plan.steps != line.plan.steps


@pytest.mark.parametrize(
    ("predicate", "system", "message"),
    [
        ("all(s[bond_i] == 0)", ("chain(4)", "fermions(2, 2)"), "This has 8 entries"),
        ("all(s[bond_i] == 0)", ("complete(3)", "charges(1)"), "on the edges"),
        ("all(bond_i == 0)", ("chain(4)",), "only as an index"),
    ],
)
def test_invalid_bond_index_raises(predicate, system, message):
    assert message in str(get_compile_error(f"keep({predicate})", *system))


def test_variables_of_a_tensor_product_refer_to_their_factors():
    pipeline = compile_spec("keep(sum(n) == 1 and sz[0] > 0)", "chain(3)", "bosons(n_max=2) * spins(1/2)")
    values = np.array([[0, 1, 0, 1, -1, -1], [0, 1, 0, -1, 1, 1], [2, 0, 0, 1, 1, -1]])
    assert select_kept(pipeline, values).tolist() == [True, False, False]
