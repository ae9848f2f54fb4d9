"""Groups from generators, from NetKet and from graphs."""

import itertools
import math

import netket as nk
import networkx as nx
import numpy as np
import oracle
import pytest
from plans import assert_matrix, build_plan_matrix, compile_spec, get_compile_error, get_system

import projdsl
from projdsl.symmetry.action import Action
from projdsl.symmetry.group import Group
from projdsl.symmetry.order import compute_permutation_group_order

K5 = [(0, 1), (0, 2), (1, 3), (2, 4), (4, 3), (1, 2), (1, 4), (2, 3), (0, 4), (0, 3)]
GRAPHS = {
    "theta": [(0, 1, 0), (0, 1, 1), (0, 1, 2)],
    "antiparallel": [(0, 1), (1, 0), (0, 1, 1)],
    "dumbbell with loops": [(0, 0), (0, 1), (1, 1)],
    "two loops on a vertex": [(0, 0, 0), (0, 0, 1), (0, 1)],
    "triangle with a double edge": [(0, 1), (1, 2), (2, 0), (1, 0)],
    "named vertices": [("a", "b"), ("b", "c"), ("c", "a")],
    "no symmetry": [(0, 0), (0, 1)],
}


def build_charge_space(size):
    return nk.hilbert.HomogeneousHilbert(nk.utils.StaticRange(-1, 1, 3), size)


@pytest.mark.parametrize("edges", [*GRAPHS.values(), K5], ids=[*GRAPHS, "K5"])
def test_automorphisms_match_brute_force(edges):
    automorphisms = projdsl.automorphisms(edges)
    parts = (automorphisms.vertex_permutations, automorphisms.permutations, automorphisms.negated)
    listed = [tuple(map(tuple, element)) for element in zip(*parts, strict=True)]
    assert listed == sorted(oracle.list_edge_automorphisms(edges))


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_projectors_match_dense_matrices(name):
    edges, hilbert = GRAPHS[name], build_charge_space(len(GRAPHS[name]))
    elements = sorted(oracle.list_edge_automorphisms(edges))
    matrices = [oracle.build_permutation(hilbert, images, negated) for _, images, negated in elements]
    signs = [oracle.compute_parity(vertices) for vertices, _, _ in elements]
    for chars in ("sign", signs):
        pipeline = projdsl.compile(f"group(aut(G), chars={chars})", hilbert=hilbert, G=edges)
        assert_matrix(pipeline, oracle.build_projector(matrices, signs))
    for mod in (None, 2, 3):
        law = oracle.build_mask(hilbert, lambda state, mod=mod: oracle.obeys_gauss(state, edges, mod))
        pipeline = projdsl.compile("gauss(q) |> group(aut(G))", hilbert=hilbert, G=edges, q=mod)
        assert_matrix(pipeline, oracle.build_projector(matrices) @ law)


def test_edge_automorphisms_lift_to_copies_without_bound_graph():
    edges, hilbert = GRAPHS["dumbbell with loops"], build_charge_space(6)
    matrices = [
        oracle.build_permutation(hilbert, *element[1:]) for element in oracle.list_edge_automorphisms(edges)
    ]
    pipeline = projdsl.compile("group(A)", hilbert=hilbert, A=projdsl.automorphisms(edges))
    assert_matrix(pipeline, oracle.build_projector(matrices))


def test_only_signed_k5_automorphisms_all_preserve_gauss_law():
    law = projdsl.compile("gauss(mod=3)", hilbert=build_charge_space(10), G=K5).plan
    states = law.space.to_values(law.space.list_configurations(3**10))
    states = states[law.final_subspace.satisfies_masks(law.space.to_levels(states))]
    assert len(states) == 729 and all(oracle.obeys_gauss(state, K5, 3) for state in states)
    allowed = set(map(tuple, states.tolist()))
    for signed, count in (("true", 120), ("false", 2)):
        plan = projdsl.compile(f"group(aut(G, signed={signed}))", hilbert=build_charge_space(10), G=K5).plan
        images = plan.space.to_values(
            plan.steps[0].terms.elements.compute_images(plan.space.to_levels(states))
        )
        assert (
            sum(set(map(tuple, image_states)) == allowed for image_states in images.swapaxes(0, 1).tolist())
            == count
        )


def test_networkx_graphs_have_expected_automorphisms():
    theta = nx.MultiDiGraph(GRAPHS["theta"])
    np.testing.assert_array_equal(projdsl.automorphisms(theta), projdsl.automorphisms(GRAPHS["theta"]))
    assert len(projdsl.automorphisms(nx.petersen_graph())) == 120
    assert np.array(projdsl.automorphisms(nx.Graph([(0, 2), (2, 1)]))).tolist() == [[0, 1, 2], [1, 0, 2]]
    with_isolated_vertex = nx.DiGraph([(0, 1)])
    with_isolated_vertex.add_node(2)
    assert np.array(projdsl.automorphisms(with_isolated_vertex, on="sites")).tolist() == [
        [0, 1, 2],
        [1, 0, 2],
    ]


def test_automorphisms_preserve_edge_colours():
    assert len(projdsl.automorphisms(nk.graph.Graph([(0, 1, 0), (1, 2, 1), (2, 3, 0), (3, 0, 1)]))) == 4
    striped = nk.graph.Grid([3, 3], color_edges=True)
    assert projdsl.compile("group(point(G))", hilbert=nk.hilbert.Qubit(9), G=striped).passes == 4
    assert len(projdsl.automorphisms(get_system("square(4, neighbors=2)").graph)) == 128


def test_edges_of_a_netket_graph_are_not_negated():
    group = projdsl.automorphisms(nk.graph.Chain(4, pbc=False), on="edges")
    assert np.array(group).tolist() == [[0, 1, 2], [2, 1, 0]] and not group.negated.any()


def test_site_count_mismatch_is_refused():
    error = get_compile_error("translate", hilbert=nk.hilbert.Qubit(8), G=nk.graph.Chain(4))
    assert "acts on 4 sites, and the Hilbert space has 8" in error.message


def test_netket_group_is_inverted_for_complex_characters():
    ring, hilbert = nk.graph.Chain(4), nk.hilbert.SpinOrbitalFermions(4, n_fermions=2)
    group = ring.translation_group()
    shifts = np.array([list(sources).index(0) for sources in group.to_array()])
    options = {"hilbert": hilbert, "G": ring, "T": group, "c": np.exp(-0.5j * np.pi * shifts)}
    for spec in ("group(T, chars=c)", "group(T, k=pi/2)", "group(generated([1, 2, 3, 0]), eig=[-1j])"):
        assert_matrix(
            projdsl.compile(spec, **options), oracle.build_momentum_projector(hilbert, ring, np.pi / 2)
        )


def test_netket_group_with_repeated_elements_accepts_labels():
    for lattice in ("square(2)", "square(3)"):
        bound = compile_spec("group(S, chars=B1)", lattice, S=get_system(lattice).graph.space_group())
        assert_matrix(bound, build_plan_matrix(compile_spec("group(space(G), chars=B1)", lattice)))


def test_diamond_point_group_fails_closure_check():
    diamond = nk.graph.Diamond([2, 2, 2])
    error = get_compile_error("group(D)", hilbert=nk.hilbert.Qubit(16), G=diamond, D=diamond.point_group())
    assert "do not form a group" in error.message and "which is not listed" in str(error)


@pytest.mark.parametrize(
    ("spec", "equivalent_spec"),
    [
        (
            "group(translations(G) * C4v, k=(2*pi/3, 0), chars=odd)",
            "group(space(G), k=(2*pi/3, 0), chars=odd)",
        ),
        ("group(Cs * Cs(axis=pi/4), chars=B2)", "group(C4v, chars=B2)"),
        ("group(C4 * Cs, chars=E)", "group(point(G), chars=E)"),
        (
            "group(generated([3, 4, 5, 6, 7, 8, 0, 1, 2]) * generated([1, 2, 0, 4, 5, 3, 7, 8, 6]),"
            " eig=[exp(-2j*pi/3), 1])",
            "translate(k=(2*pi/3, 0))",
        ),
    ],
)
def test_group_product_matches_equivalent_spec(spec, equivalent_spec):
    lattice = ("square(3)", "fermions(3)")
    assert_matrix(compile_spec(spec, *lattice), build_plan_matrix(compile_spec(equivalent_spec, *lattice)))


def test_listed_characters_follow_the_order_of_the_list():
    images, hilbert = [[2, 0, 1], [0, 1, 2], [1, 2, 0]], nk.hilbert.Spin(1, 3)
    characters = np.exp(2j * np.pi / 3 * np.array([2, 0, 1]))
    expected = oracle.build_projector([oracle.build_permutation(hilbert, p) for p in images], characters)
    for group in (f"perms({images})", "array"):
        options = {"hilbert": hilbert, "c": characters, "array": np.array(images)}
        assert_matrix(projdsl.compile(f"group({group}, chars=c)", **options), expected)


def test_generated_accepts_redundant_generators():
    symmetric_group = np.array(list(itertools.permutations(range(6))))
    assert (
        projdsl.compile("group(generated(p))", hilbert=nk.hilbert.Qubit(6), p=symmetric_group).dimension == 7
    )


def build_permutation(size, *cycles):
    images = np.arange(size)
    for cycle in cycles:
        images[list(cycle)] = np.roll(cycle, -1)
    return images


@pytest.mark.parametrize(
    ("generators", "order"),
    [
        ([build_permutation(3)], 1),
        ([build_permutation(12, range(5), range(5, 12))], 35),
        ([build_permutation(12, range(12)), build_permutation(12, (0, 1))], math.factorial(12)),
        ([build_permutation(9, range(9)), build_permutation(9, (0, 1, 2))], math.factorial(9) // 2),
        (
            [build_permutation(11, range(11)), build_permutation(11, (2, 6, 10, 7), (3, 9, 4, 5))],
            7920,
        ),  # Mathieu's M11
        ([build_permutation(40, (i, i + 1)) for i in range(0, 40, 2)], 2**20),
    ],
)
def test_schreier_sims_matches_known_orders(generators, order):
    assert compute_permutation_group_order(np.array(generators), 100_000) == (order, True)


def test_schreier_sims_matches_enumerated_order():
    rng = np.random.default_rng(0)
    for _ in range(30):
        generators = np.array(
            [build_permutation(7, rng.permutation(7)[: rng.integers(2, 5)]) for _ in range(3)]
        )
        assert compute_permutation_group_order(generators, 100_000)[0] == len(
            Group.generate_from_generators(Action.create(generators))
        )


def test_momentum_filters_numbered_irreps_and_preserves_list_order():
    ring = get_system("chain(4)")
    zero_momentum = oracle.build_momentum_projector(ring.hilbert, ring.graph, 0)
    assert_matrix(compile_spec("group(aut(G), k=0, chars=irrep(0))", "chain(4)"), zero_momentum)
    with pytest.raises(projdsl.SpecError, match="empty"):  # odd at k = 0, and not the even state at k = π
        compile_spec("group(aut(G), k=0, chars=irrep(1))", "chain(4)")
    reversed_listing = (
        "group(perms([[0, 1, 2, 3], [3, 0, 1, 2], [2, 3, 0, 1], [1, 2, 3, 0]]), k=pi/2, chars=c)"
    )
    nonzero_momentum = oracle.build_momentum_projector(ring.hilbert, ring.graph, np.pi / 2)
    assert_matrix(compile_spec(reversed_listing, "chain(4)", c=[1, 1j, -1, -1j]), nonzero_momentum)
    assert "that momentum" in get_compile_error(reversed_listing, "chain(4)", c=[1, -1j, -1, 1j]).message


def test_explain_lists_the_numbered_irreps():
    text = compile_spec("group(C4v, chars=irrep(4))", "square(3)").explain()
    assert "irrep(0) d=1 [1, 1]" in text and "irrep(4) d=2" in text
