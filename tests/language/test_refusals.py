"""Invalid specs: the span that each error underlines, and the cause in its message."""

import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest
from plans import compile_spec, get_compile_error, get_system

import projdsl
from projdsl.language import build_system, check_expression

SQUARE = ("square(4)", "spins(1/2, sz=0)")
RING3, RING4 = ("chain(3)",), ("chain(4)",)
K4 = ("complete(4)", "charges(1)")

# The spec, its system, the underlined text, and a substring of the message.
CASES = [
    ("grup(C4v)", SQUARE, "grup", "Did you mean group?"),
    ("group(C4v, char=B1)", SQUARE, "char", "Did you mean chars?"),
    ("group(C4v, chars=b1)", SQUARE, "b1", "Did you mean B1"),
    ("group(C4v, chars=E1)", SQUARE, "E1", "It has A1, A2, B1, B2, E,"),
    ("group(C4v, chars=irrep(5))", SQUARE, "irrep(5)", "irrep(0) to irrep(4)"),
    ("group(spaec(G))", SQUARE, "spaec", "Did you mean space"),
    ("group(translations(G), m=1)", RING4, "1", "has none"),
    ("group(aut(G), k=0, chars=sign)", RING4, "sign", "has no irrep sign"),
    ("C4v", SQUARE, "C4v", "Write group(C4v)."),
    ("group(aut(G), chars=B1)", K4, "B1", "It takes trivial, sign, irrep(n)"),
    (
        "group(space(G), k=(pi, 0), chars=E)",
        SQUARE,
        "E",
        "the little group of k=(pi, 0), C2v, has no irrep E",
    ),
    ("translate(k=2pi/3)", RING3, None, "2*pi"),
    ("keep(all(0<s<2))", RING3, None, "0 < s and s < 2"),
    ("group(C4 @ Cs)", SQUARE, None, "|>"),
    ("keep(sum(s)=0)", RING4, None, "=="),
    ("keep(sz=0)", RING4, "sz=0", "sz == 0"),
    ("novac | translate", RING4, "|", "|>"),
    ("group(generated([1, 2, 0], [1, 1, 0]))", RING3, "[1, 1, 0]", "2 does not"),
    ("group(generated([1, 2, 3]))", RING3, "[1, 2, 3]", "0 does not"),
    ("group(generated([1, 0]))", RING3, "generated([1, 0])", "[1, 0] has length 2, and must have 3"),
    ("group(perms([[0, 1, 2], [1, 2, 0]]))", RING3, None, "Element 1 after element 1 is [2, 0, 1]"),
    ("group(perms([[0, 1, 2], [1, 0, 2], [1, 0, 2]]))", RING3, None, "1 and 2 are the same"),
    ("group(generated([1, 2, 0]), chars=[1, 1, -1])", RING3, "[1, 1, -1]", "1 × 1 is not -1"),
    ("group(generated([1, 2, 0]), chars=[1, 1])", RING3, "[1, 1]", "has 3 elements"),
    ("group(generated([1, 2, 0]), chars=[2, -1, -1])", RING3, "[2, -1, -1]", "matches no irrep"),
    ("group(generated([1, 2, 0]), eig=[-1])", RING3, "[-1]", "p1^3 = 1"),
    ("group(generated([1, 2, 0]), eig=[-0.5 + 0.866j])", RING3, "[-0.5 + 0.866j]", "exp(2j*pi/3)"),
    ("group(generated([1, 2, 0], [1, 0, 2]), eig=[exp(2j*pi/3), 1])", RING3, None, "break a relation"),
    ("translate(k=(pi/3, 0))", SQUARE, "(pi/3, 0)", "The nearest is k=(pi/2, 0)"),
    ("translate(k=pi)", SQUARE, "pi", "k=(pi, 0)"),
    ("translate(k=(0, pi))", ("square(4, pbc=[true, false])",), "(0, pi)", "open direction"),
    ("translate", ("square(4, pbc=false)",), "translate", "It has C4v"),
    ("group(C6v)", SQUARE, "C6v", "Its point group is C4v"),
    ("group(C4v)", ("square(3, 4)",), "C4v", "Its point group is C2v"),
    ("group(C4v, chars=A2)", ("square(2)",), "group(C4v, chars=A2)", "exist here: chars=A1, chars=B1."),
    ("translate(k=pi)", ("chain(4)", "spins(sz=2)"), "translate(k=pi)", "exist here: k=0."),
    ("group(C4, m=1)", ("square(2)",), "group(C4, m=1)", "exist here: m=0, m=2."),
    (
        "group(space(G), k=(pi/2, 0), chars=odd)",
        ("square(4)", "fermions(1)"),
        None,
        "exist here: chars=even.",
    ),
    ("spinflip(1) |> spinflip(-1)", SQUARE, "spinflip(-1)", "contradicts"),
    ("keep(sum(sz) == 1)", SQUARE, "keep(sum(sz) == 1)", "is empty"),
    ("spinflip", ("chain(4)", "spins(1/2, sz=1)"), "spinflip", "total Sz = 1"),
    ("spinflip", ("chain(4)", "fermions(2, 1)"), "spinflip", "2 up and 1 down fermions"),
    ("spinflip", ("chain(4)", "fermions(2)"), "spinflip", "no spin to flip"),
    ("particlehole", ("chain(4)", "fermions(1, 1)"), "particlehole", "half filling"),
    ("marshall", ("triangular(3)",), "marshall", "bipartite"),
    ("translate(k=(pi, 0)) |> group(C4v)", SQUARE, "C4v", "The turn by 90° takes (pi, 0) to (0, pi)"),
    ("group(C4v) |> translate(k=(pi, 0))", SQUARE, "C4v", "group(C2v, chars=A1)"),
    ("keep(sz[0] > 0) |> translate", SQUARE, "translate", "the translation by (0, 1)"),
    ("keep(sum(s[:50]) == 0) |> translate", ("square(10)",), "translate", "the translation by (1, 0)"),
    ("translate |> keep(sz[0] > 0)", SQUARE, "keep(sz[0] > 0)", "breaks the symmetry"),
    ("novac |> spinflip", ("chain(40)", "qubits"), "spinflip", "refills what novac removed"),
    ("gauss(3) |> group(aut(G, signed=false))", K4, "aut(G, signed=false)", "must negate its charge"),
    ("group(Cs) |> group(Cs(axis=pi/4))", SQUARE, "Cs(axis=pi/4)", "mirror at 45° does not commute"),
    ("spinflip |> canon(C4v)", SQUARE, "canon(C4v)", "Put canon first"),
    ("canon(C4v, chars=E)", SQUARE, "E", "one-dimensional"),
    ("translate |> view(4, 4)", SQUARE, "view(4, 4)", "must come first"),
    ("view(3, -1)", SQUARE, "view(3, -1)", "16 values"),
    ("assume(marshall)", SQUARE, "marshall", "assume takes"),
    ("translate(twist=pi)", RING4, "pi", "fermions or bosons"),
    ("group(C4v, twist=(pi, 0))", ("square(4)", "fermions(2)"), "C4v", "preserve it form C2v"),
    ("group(space(G), chars=irrep(0), twist=pi)", ("chain(4)", "fermions(2)"), "irrep(0)", "label or m="),
    ("translate(twist=0.3)", ("chain(4)", "bosons(n_max=1)"), "0.3", "fixed number of particles"),
    ("translate(step=3)", SQUARE, "3", "does not divide the periods"),
    ("translate(step=2)", ("square(cell=[[3, 1], [-1, 3]])",), "2", "the periods are [[3, 1], [-1, 3]]"),
    ("translate(step=[1, 0])", SQUARE, "[1, 0]", "positive integer"),
    ("translate(step=[2, 2])", ("square(4, pbc=[true, false])",), "[2, 2]", "open direction 1"),
    ("translate(k=K)", SQUARE, "K", "named points are Gamma, X, Y, M"),
    ("translate(k=X)", ("square(cell=[[3, 1], [-1, 3]])",), "X", "has no momentum (pi, 0)"),
    ("group(C4v)", ("square(cell=[[3, 1], [-1, 3]])",), "C4v", "Its point group is C4."),
    ("spinflip(sites=[0, 4])", RING4, "[0, 4]", "the sites are 0 to 3"),
    ("spinflip(sites=[1, 1])", RING4, "[1, 1]", "site 1 twice"),
    ("spinflip(sites=[0, 2])", SQUARE, None, "changes the total Sz"),
    ("group(element(flip=true))", ("chain(4)", "bosons(2)"), "element(flip=true)", "no spin to flip"),
    ("group(element([1, 1, 0]))", RING3, "[1, 1, 0]", "2 does not"),
    ("group(element(phases=[1, 2]))", RING3, "[1, 2]", "has length 2, and the Hilbert space has 3 sites"),
    ("group(element([1, 2, 0], phases=[1, 0, 0]))", RING3, None, "order is infinite"),
    ("group(generated(element([1, 0, 2]), element([1, 0, 2], phases=[1, -1, 0])))", RING3, None, "infinite"),
    ("group(element(phases=[pi, 0, 0]), eig=[1])", RING3, "[1]", "p1^2 = -1 on this space"),
    ("group(element(flip=true) * Cs)", RING3, None, "generated(element(...))"),
    ("group(generated([1, 0, 2, 3]))", ("chain(4)", "spins", "heisenberg"), None, "permutation [1, 0, 2, 3]"),
    (
        "group(aut(G))",
        ("complete(10)", "charges(1)"),
        "aut(G)",
        "3,628,800 elements, and the limit is 100,000",
    ),
]


@pytest.mark.parametrize(
    ("spec", "description", "expected_span", "expected_text"), CASES, ids=[case[0] for case in CASES]
)
def test_error_reports_cause_and_span(spec, description, expected_span, expected_text):
    error = get_compile_error(spec, *description)
    assert expected_text in " ".join([error.message, *error.details])
    assert error.span.source == spec and expected_span in (None, error.span.text)


def test_noncommuting_hamiltonian_error_names_generator():
    graph, hilbert = nk.graph.Grid([4, 4], color_edges=True), get_system(*SQUARE).hilbert
    options = {
        "G": graph,
        "hamiltonian": nk.operator.Heisenberg(hilbert, graph, J=[1, 1.001], sign_rule=[False] * 2),
    }
    assert "does not commute with the turn by 90°" in str(
        get_compile_error("translate |> group(C4v)", **options)
    )
    assert projdsl.compile("translate |> group(C2v)", **options).passes == 64
    assert projdsl.compile("group(C4v)", strict=False, **options).passes == 8


def test_commutation_check_detects_impurity_in_dilute_system():
    built = get_system("square(12)", "fermions(1)")
    for site in (5, 77, 130):
        impurity = nk.operator.FermionOperator2nd(built.hilbert, [((site, 1), (site, 0))], [1.0])
        assert "not a symmetry" in get_compile_error("translate", G=built.graph, hamiltonian=impurity).message


def test_masks_need_not_commute_with_the_hamiltonian():
    assert compile_spec("keep(sum(s) == 0) |> translate", "chain(4)", "spins", "ising").dimension == 2


def test_non_strict_mode_accepts_noncommuting_stages():
    pipeline = compile_spec("translate(k=(pi, 0)) |> group(C4v)", *SQUARE, strict=False)
    assert (pipeline.passes, pipeline.dimension) == (128, None)


class ThetaGauss(nk.hilbert.constraint.DiscreteHilbertConstraint):
    """The Gauss law of two vertices that are joined by the edges 0 → 1, 0 → 1 and 1 → 0."""

    def __call__(self, x):
        return jnp.asarray(x) @ jnp.array([1, 1, -1]) == 0

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return isinstance(other, ThetaGauss)


def test_unsigned_automorphisms_leave_a_gauss_constrained_space():
    hilbert = nk.hilbert.HomogeneousHilbert(nk.utils.StaticRange(-1, 1, 3), 3, constraint=ThetaGauss())
    options = {"hilbert": hilbert, "G": [(0, 1), (0, 1), (1, 0)]}
    assert "the constraint ThetaGauss" in str(get_compile_error("group(aut(G, signed=false))", **options))
    assert projdsl.compile("group(aut(G))", **options).dimension == 2


def test_asymmetric_local_values_are_never_negated():
    clock = nk.hilbert.HomogeneousHilbert(nk.utils.StaticRange(0, 1, 3), 3)
    assert "not symmetric about zero" in get_compile_error("spinflip", hilbert=clock).message
    assert projdsl.compile("group(aut(G))", hilbert=clock, G=[(0, 1)] * 3).dimension == 10


def test_missing_or_invalid_system_objects_are_refused():
    hilbert = nk.hilbert.Qubit(4)
    assert "no Hilbert space" in get_compile_error("novac").message
    assert "needs a lattice" in get_compile_error("translate", hilbert=hilbert).message
    assert (
        "has none"
        in get_compile_error("translate", hilbert=hilbert, G=nk.graph.Graph([(0, 1), (2, 3)])).message
    )
    assert "same local states" in str(
        get_compile_error("novac", hilbert=nk.hilbert.Qubit(2) * nk.hilbert.Fock(3))
    )
    assert "Write group(T)" in str(
        get_compile_error("T", hilbert=hilbert, T=nk.graph.Chain(4).translation_group())
    )
    with pytest.raises(TypeError, match="NetKet operator"):
        projdsl.compile("novac", hilbert=hilbert, hamiltonian=np.eye(16))


@pytest.mark.parametrize(
    ("description", "expected_text"),
    [
        (("chain(4)", "spins(1/2, sz=1/2)"), "sz must be from -2 to 2"),
        (("chain(4)", "fermions(5)"), "n must be from 0 to 4"),
        (("chain(4)", "spins", "hubbard(U=8)"), "needs fermions"),
        (("chain(4)", "spins", "heisenberg(J=[1, 0.5])"), "neighbors=2"),
        (("chain(4)", "spins(sz=0)", "ising"), "without a fixed Sz"),
        (("chain(4)", "fermions(2)", "tv(t=0)"), "every coupling"),
        (("square(3)", "fermions(2)", "tv(twist=(1, 2, 3))"), "2 components"),
        (("chain(4, pbc=false)", "fermions(2)", "tv(twist=1)"), "periodic direction"),
        (("square",), "needs length or cell"),
        (("square(4, cell=[[3, 1], [-1, 3]])",), "not both"),
        (("square(cell=[[3, 1], [-1, 3]], pbc=false)",), "pbc must be true"),
        (("square(cell=[[3, 1]])",), "two rows of two integers"),
        (("square(cell=[[2, 1], [4, 2]])",), "linearly dependent"),
        (("square(cell=[[1, 0], [0, 5]])",), "its own neighbour"),
        (("kagome(cell=[[200, 0], [0, 200]])",), "4,096 sites"),
        (("spins",), "is a space, not a lattice"),
    ],
)
def test_invalid_system_expression_reports_cause(description, expected_text):
    with pytest.raises(projdsl.SpecError) as caught:
        build_system(*description)
    assert expected_text in str(caught.value)


def test_check_reports_all_errors_without_system():
    errors = check_expression('grup(C4v) |> spinflip("up") |> group(C4v, chars=Q7) |> keep(sum(z) == 0)')
    assert [error.span.text for error in errors] == ["grup", '"up"', "Q7", "z"]
    assert check_expression("mine(3) |> group(aut(G), chars=c)", bound=("G", "mine", "c")) == []


def test_commutation_is_checked_before_opaque_stage_and_on_reprojection():
    ring, hilbert = nk.graph.Chain(4), nk.hilbert.Spin(1 / 2, 4)
    field = sum(nk.operator.spin.sigmaz(hilbert, i) for i in range(4))
    assert (
        "not a symmetry" in get_compile_error("spinflip |> f", hamiltonian=field, f=lambda base: base).message
    )
    bare = nk.vqs.FullSumState(hilbert, nk.models.RBM(), seed=0)
    with pytest.raises(projdsl.SpecError, match="not a symmetry"):
        projdsl.project(projdsl.project(bare, "translate", G=ring, hamiltonian=field), "spinflip")
    assert "Did you mean hamiltonian=" in str(get_compile_error("spinflip", hilbert=hilbert, H=field))
    assert "Did you mean optimise=" in str(get_compile_error("spinflip", hilbert=hilbert, optimize=False))
