"""Predicates, `let`, bindings, the registry's examples and the Pipeline object."""

import copy
import json
import pickle

import netket as nk
import numpy as np
import oracle
import pytest
from plans import assert_matrix, build_plan_matrix, compile_spec, get_compile_error, get_system

import projdsl
from projdsl.language import evaluate_expression
from projdsl.language.registry import REGISTRY

SQUARE = ("square(4)", "spins(1/2, sz=0)")


@pytest.mark.parametrize(
    ("hilbert", "predicate", "is_kept"),
    [
        ("spins(1/2)", "sum(sz) == 1", lambda s: s.sum() == 2),
        ("spins(1)", "all(abs(sz) == 1) or not any(s != 0)", lambda s: s.all() or not s.any()),
        ("spins(1/2)", "s[0] * s[-1] < 0 and sum(s[::2]) >= 0", lambda s: s[0] != s[3] and s[0] + s[2] >= 0),
        ("spins(1/2)", "sum(s * [1, -1, 1, -1]) / 4 == 0.5", lambda s: s @ [1, -1, 1, -1] == 2),
        ("spins(1/2)", "sum(0.1 * (s + 1) / 2) == 0.3", lambda s: s.sum() == 2),
        ("qubits", "sum(n) % 2 == 0", lambda s: s.sum() % 2 == 0),
        ("qubits", "all(n * n[[1, 2, 3, 0]] == 0)", lambda s: not (s * np.roll(s, 1)).any()),
        ("bosons(4)", "sum(n**2 > 1) == 2", lambda s: (s > 1).sum() == 2),
        ("fermions(2, 1)", "n_up[0] == 1 and n_dn[1] == 1", lambda s: s[4] and s[1]),
        ("fermions(2, 1)", "all(n < 2) and sz[0] == 1/2", lambda s: s[4] and not (s[:4] * s[4:]).any()),
    ],
)
def test_predicate_matches_dense_mask(hilbert, predicate, is_kept):
    expected = oracle.build_mask(get_system("chain(4)", hilbert).hilbert, is_kept)
    assert_matrix(compile_spec(f"keep({predicate})", "chain(4)", hilbert), expected)


@pytest.mark.parametrize(
    ("predicate", "expected_text"),
    [
        ("s > 0", "Write all(s > 0) or any(s > 0)"),
        ("sum(s)", "sum(s) == 0"),
        ("all(n_up == 0)", "It has s, sz"),
        ("s[4] > 0", "0 to 3"),
        ("all(s[true] > 0)", "0 to 3"),
        ("all(s == [1, 1])", "4 and 2 entries"),
        ("sum(s) == 1j", "real numbers"),
        ("s[s[0]] > 0", "constant indices"),
    ],
)
def test_invalid_predicate_reports_cause(predicate, expected_text):
    assert expected_text in str(get_compile_error(f"keep({predicate})", "chain(4)"))


def test_search_satisfies_rare_predicate_on_large_lattice():
    spec = "keep(all(n_up * n_dn == 0)) |> translate"
    plan = compile_spec(spec, "square(8)", "fermions(30, 30)").plan
    probes = plan.final_subspace.support_probes
    assert len(probes) and not (probes[:, :64] * probes[:, 64:]).any()


def test_steps_differ_by_the_values_of_their_bindings():
    first, second, third = (
        compile_spec("keep(sum(s * w) == 0)", "chain(4)", w=np.array(w))
        for w in ([1, 1, 1, 1], [1, 1, 1, 1], [1, -1, 1, -1])
    )
    assert first == second != third


def test_let_binds_values_and_stages():
    spec = "let q = pi\nlet sector = translate(k=(q, q)) |> spinflip(-1); sector |> group(C4v) # done"
    plain = compile_spec("translate(k=(π, π)) |> spinflip(-1) |> group(C4v)", *SQUARE)
    assert compile_spec(spec, *SQUARE).plan.steps == plain.plan.steps
    assert "defined twice" in get_compile_error("let a = novac; let a = novac; a", *SQUARE).message
    assert "unknown" in get_compile_error("let a = a; a", *SQUARE).message


def test_bound_name_shadows_label():
    bound = compile_spec("group(point(G), chars=even)", "chain(4)", even=[1, -1])
    assert_matrix(bound, build_plan_matrix(compile_spec("group(point(G), chars=odd)", "chain(4)")))


def test_spec_cannot_access_python_objects():
    for spec in ('__import__("os")', 'keep(eval("1") == 1)', "group(G.edges)", "group(G[0])"):
        get_compile_error(spec, *SQUARE)


@pytest.mark.parametrize(
    "entry",
    REGISTRY.list_entries("stage", "group", "label", "momentum", "lattice", "space", "hamiltonian"),
    ids=lambda e: e.name,
)
def test_registry_example_evaluates(entry):
    assert entry.doc
    if entry.kind in ("stage", "group", "label", "momentum"):
        assert compile_spec(entry.example, *entry.example_system).dimension > 0
        return
    value = evaluate_expression(entry.example, entry.kind, get_system(*entry.example_system))
    assert {"lattice": "n_nodes", "space": "local_size", "hamiltonian": "hilbert"}[entry.kind] in dir(value)


def test_builtin_hamiltonians_match_netket():
    ring = get_system("chain(4)", "spins", "heisenberg(J=2)")
    expected = nk.operator.Heisenberg(ring.hilbert, ring.graph, J=2, sign_rule=False)
    np.testing.assert_allclose(ring.hamiltonian.to_dense(), expected.to_dense())
    expected = nk.operator.Ising(ring.hilbert, ring.graph, h=0.7, J=2)
    np.testing.assert_allclose(
        get_system("chain(4)", "spins", "ising(0.7, 2)").hamiltonian.to_dense(), expected.to_dense()
    )


def test_plaquettes_commute_with_gauss_law_and_automorphisms():
    theta = ("graph([[0, 1], [1, 0], [0, 1]])", "charges(1)", "plaquettes")
    projector, h = (
        build_plan_matrix(compile_spec("gauss(3) |> group(aut(G))", *theta)),
        get_system(*theta).hamiltonian.to_dense(),
    )
    np.testing.assert_allclose(projector @ h, h @ projector, atol=1e-12)


def test_pipeline_round_trips_through_pickle_copy_and_str():
    pipeline = compile_spec(
        "translate(k=q)|>group(C4v,chars=B1)|>keep(sum(s)==0)", *SQUARE, q=(0, 0), optimise=False
    )
    assert str(pipeline) == "translate(k=q) |> group(C4v, chars=B1) |> keep(sum(s) == 0)"
    recompiled = compile_spec(str(pipeline), *SQUARE, q=(0, 0), optimise=False)
    for other in (
        pickle.loads(pickle.dumps(pipeline)),
        copy.copy(pipeline),
        copy.deepcopy(pipeline),
        recompiled,
    ):
        assert other == pipeline and hash(other) == hash(pipeline) and not other.optimise
    assert projdsl.compile(pipeline) is pipeline
    assert not projdsl.compile(compile_spec("spinflip", *SQUARE), optimise=False).optimise


def test_explain_reports_notes_characters_and_rewrites():
    pipeline = compile_spec("novac |> group(aut(G), chars=B1)", *SQUARE)
    text, description = pipeline.explain(), json.loads(json.dumps(pipeline.describe()))
    assert "novac has no effect" in text and "χ = -1       the turn by 90°" in text
    assert (description["rewrites"], description["passes"], description["dimension"]) == ([], 128, 130)
    fused = compile_spec("translate |> group(C4v) |> spinflip", *SQUARE).describe()
    assert (fused["operator"], fused["rewrites"]) == ("P3 P2 P1 ψ", ["fuse commuting averages"])


def test_passes_exclude_duplicate_and_zero_weight_terms():
    assert compile_spec("group(space(G))", "square(2)").passes == 8
    assert compile_spec("group(C4v, chars=E)", *SQUARE).passes == 2
    assert compile_spec("translate |> translate", *SQUARE).passes == 16


def test_novac_above_zero_threshold_is_an_override():
    pipeline = compile_spec("novac(-5) |> translate", "chain(4)", "qubits")
    assert pipeline.dimension is None and "overrides" in str(pipeline.notes[0])
    assert compile_spec("novac(-1e4) |> translate", "chain(4)", "qubits").dimension == 5
