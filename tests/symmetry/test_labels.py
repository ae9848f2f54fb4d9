"""Labels against the basis functions of their irreps."""

import itertools

import numpy as np
import oracle
import pytest
from plans import assert_matrix, build_plan_matrix, compile_spec, get_system

X, Y = (lambda x, y: x), (lambda x, y: y)
XY, X2_Y2 = (lambda x, y: x * y), (lambda x, y: x**2 - y**2)


@pytest.mark.parametrize(
    ("lattice", "group", "order", "axis", "label", "functions"),
    [
        ("square(3, 4)", "C2v", 2, 0, "B1", [X]),
        ("square(3, 4)", "C2v", 2, 0, "B2", [Y]),
        ("square(3, 4)", "C2v", 2, 0, "A2", [XY]),
        ("square(3)", "C2v(axis=pi/4)", 2, np.pi / 4, "B1", [lambda x, y: x + y]),
        ("square(3)", "C2v(axis=3*pi/4)", 2, np.pi / 4, "B1", [lambda x, y: x + y]),
        ("square(3)", "C4v", 4, 0, "B1", [X2_Y2]),
        ("square(3)", "D4", 4, 0, "B2", [XY]),
        ("square(4, pbc=false)", "point(G)", 4, 0, "A2", [lambda x, y: x * y * (x**2 - y**2)]),
        ("square(4, pbc=false)", "aut(G)", 4, 0, "B1", [X2_Y2]),
        ("square(3)", "Cs(axis=y)", 1, np.pi / 2, "odd", [X]),
        ("square(3)", "Cs, axis=[1, 1]", 1, np.pi / 4, "odd", [lambda x, y: x - y]),
        ("triangular(3)", "C6v", 6, 0, "B1", [lambda x, y: x * (x**2 - 3 * y**2)]),
        ("honeycomb(2)", "C6v", 6, 0, "B2", [lambda x, y: y * (3 * x**2 - y**2)]),
        ("kagome(2)", "C6v", 6, 0, "E1", [X, Y]),
        ("kagome(2)", "C6v", 6, 0, "E2", [XY, X2_Y2]),
        ("triangular(3)", "C3v(axis=pi/2)", 3, np.pi / 2, "A2", [lambda x, y: x * (x**2 - 3 * y**2)]),
    ],
)
def test_planar_labels_match_basis_functions(lattice, group, order, axis, label, functions):
    built = get_system(lattice, "fermions(2)")
    expected = oracle.build_point_projector(
        built.hilbert, built.graph, oracle.list_planar_group(order, axis=axis), *functions
    )
    assert_matrix(compile_spec(f"group({group}, chars={label})", lattice, "fermions(2)"), expected)


def test_angular_momentum_one_preserves_x_plus_iy():
    lattice = ("square(3, pbc=false)", "fermions(1)")
    built = get_system(*lattice)
    x, y = (built.graph.positions - 1)[oracle.list_states(built.hilbert).argmax(axis=1)].T
    for m in (1, -3):
        np.testing.assert_allclose(
            build_plan_matrix(compile_spec(f"group(C4, m={m})", *lattice)) @ (x + 1j * y),
            x + 1j * y,
            atol=1e-12,
        )


OH = [
    np.diag(s) @ np.eye(3)[list(p)]
    for p in itertools.permutations(range(3))
    for s in itertools.product((1, -1), repeat=3)
]
CUBIC_GROUPS = {
    "Oh": OH,
    "O": [r for r in OH if np.linalg.det(r) > 0],
    "Td": [r for r in OH if r.sum(axis=1).prod() > 0],
    "T": [r for r in OH if r.sum(axis=1).prod() > 0 and np.linalg.det(r) > 0],
    "D4h": [r for r in OH if r[2, 2]],
    "C4v": [r for r in OH if r[2, 2] > 0],
    "D2h": [r for r in OH if np.diag(r).all()],
}
VECTOR = [lambda x, y, z: x, lambda x, y, z: y, lambda x, y, z: z]
PRODUCTS = [lambda x, y, z: x * y, lambda x, y, z: y * z, lambda x, y, z: z * x]
SQUARES = [lambda x, y, z: x**2 - y**2, lambda x, y, z: y**2 - z**2]


@pytest.mark.parametrize(
    ("group", "label", "functions"),
    [
        ("Oh", "T1u", VECTOR),
        ("Oh", "T2g", PRODUCTS),
        ("Oh", "Eg", SQUARES),
        ("Oh", "A2u", [lambda x, y, z: x * y * z]),
        ("O", "T1", VECTOR),
        ("Td", "T2", VECTOR),
        ("Td", "E", SQUARES),
        ("T", "T", VECTOR),
        ("D4h", "B1g", SQUARES[:1]),
        ("D4h", "B2g", PRODUCTS[:1]),
        ("D4h", "A2u", VECTOR[2:]),
        ("D4h", "Eu", VECTOR[:2]),
        ("C4v", "B1", SQUARES[:1]),
        ("D2h", "B1u", VECTOR[2:]),
        ("D2h", "B3u", VECTOR[:1]),
    ],
)
def test_cubic_labels_match_basis_functions(group, label, functions):
    lattice = ("cube(2, pbc=false)", "bosons(3)")
    built = get_system(*lattice)
    expected = oracle.build_point_projector(built.hilbert, built.graph, CUBIC_GROUPS[group], *functions)
    assert_matrix(compile_spec(f"group({group}, chars={label})", *lattice), expected)


def test_label_on_automorphisms_extends_or_falls_back_to_space_group():
    torus = ("square(4)", "spins(1/2, sz=0)")
    extended, restricted = (compile_spec(f"group(aut(G), chars={label})", *torus) for label in ("A1", "B1"))
    assert (extended.passes, extended.notes) == (384, ())
    assert restricted.passes == 128 and "space group's projector" in str(restricted.notes[0])


def test_numbered_irreps_are_sorted_by_dimension_with_trivial_first():
    lattice = ("complete(4)", "spins(3/2)")
    pipelines = [compile_spec(f"group(aut(G), chars=irrep({n}))", *lattice) for n in range(5)]
    sectors = [pipeline.plan.steps[0].sector for pipeline in pipelines]
    assert [round(24 * sector.weights[0].real) for sector in sectors] == [1, 1, 4, 9, 9]
    for n, label in enumerate(["trivial", "sign"]):
        assert_matrix(
            pipelines[n], build_plan_matrix(compile_spec(f"group(aut(G), chars={label})", *lattice))
        )
    # Of the two triplets, the one with character +1 on the first class, the transpositions, comes first.
    images = list(itertools.permutations(range(4)))
    matrices = [oracle.build_permutation(get_system(*lattice).hilbert, p) for p in images]
    assert_matrix(
        pipelines[3], oracle.build_projector(matrices, [sum(np.equal(p, range(4))) - 1 for p in images])
    )
