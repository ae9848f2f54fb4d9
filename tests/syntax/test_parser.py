import copy
import pickle
import subprocess
import sys

import pytest
from marks import needs_fresh_process

from projdsl import parse
from projdsl.errors import ParseError
from projdsl.syntax import nodes, unparse
from projdsl.syntax.builder import MAX_DEPTH
from projdsl.syntax.parser import MAX_LENGTH

CANONICAL_SPECS = [
    "novac(-1e30) |> group(aut(G), chars=B1)",
    "translate(k=0) |> group(C4v, chars=B1) |> spinflip(-1)",
    "group(space(G), k=(pi, pi), chars=A1)",
    "group(generated([1, 2, 3, 0]), eig=[1j])",
    'view("(c e) -> e c", c=3) |> gauss(mod=3) |> novac |> group(aut(G))',
    "let sector = translate(k=0) |> spinflip(-1); keep(all(n_up * n_dn == 0)) |> sector",
    "keep(not sum(s[::2]) % 2 == 1 or s[-1] // 2 >= s[1:3][0]**2)",
    "f((), (1,), [], 'say \"no\"', -2*pi/3, 1e-5, 0.5 + 0.25j)",
    "(a |> b) |> c",
    "andy |> letter |> nothing |> origin",
]


@pytest.mark.parametrize("text", CANONICAL_SPECS)
def test_canonical_text_is_unchanged_by_formatting(text):
    assert str(parse(text)) == text


@pytest.mark.parametrize(
    ("text", "standard"),
    [
        ("translate( k = (π,−π/2,) )", "translate(k=(pi, -pi/2))"),
        ("aut(G, signed=False,) |> gauss(mod=None)", "aut(G, signed=false) |> gauss(mod=none)"),
        ("a |>\n  b\n  |> c;", "a |> b |> c"),
        ("let a = x\r\n  |> y\r\nlet k = (0,\r\n 1)\r\n\r\na", "let a = x |> y; let k = (0, 1); a"),
        ("let a = x\n(a)", "let a = x; a"),
        ("let a = 1 +\n 2\n  * 3\nf(a)", "let a = 1 + 2*3; f(a)"),
        ("\ufeffa\u00a0|>\u200b\tb", "a |> b"),
        (
            "f(1_000, 007, .5, 2., 1E+3, 1e−3, 2J, 'a # b')",
            'f(1000, 7, 0.5, 2.0, 1000.0, 0.001, 2j, "a # b")',
        ),
        ("((a)) |> f(((1 + 2)) * (3), (a * b) + c)", "a |> f((1 + 2)*3, a * b + c)"),
    ],
)
def test_alternative_spelling_parses_to_equal_tree(text, standard):
    assert str(parse(text)) == standard
    assert parse(text) == parse(standard)


def test_formatting_keeps_comments_attached_to_stages():
    text = "# top\nlet a=x|> # why x\n y;a|>\n# before\nf(1, # inside\n 2) # after\n# end"
    assert str(parse(text)).splitlines() == [
        "# top",
        "let a = x  # why x",
        "    |> y",
        "a",
        "# before",
        "# inside",
        "|> f(1, 2)  # after",
        "# end",
    ]


def test_long_spec_is_formatted_with_one_stage_per_line():
    lines = str(parse(" |> ".join(["translate(k=(pi, pi))"] * 5))).splitlines()
    assert lines == ["translate(k=(pi, pi))"] + ["|> translate(k=(pi, pi))"] * 4


def test_spans_cover_the_text_of_each_node():
    body = parse("a |>\n f((1 + 2) * 3, k=s[1:])").body
    call = body.stages[1]
    assert [node.span.text for node in call.iterate_children()] == ["f", "(1 + 2) * 3", "k=s[1:]"]
    assert (call.span.line, call.span.column) == (2, 2)
    assert call.keywords[0].value.index == nodes.Slice(None, nodes.Number(None, 1), None, None)


@pytest.mark.parametrize(
    ("text", "underlined", "hint"),
    [
        ("translate(k=2pi/3)", "2pi", "k=2*pi/3"),
        ("keep(all(0<s<2))", "0<s<2", "0 < s and s < 2"),
        ("a @ b", "@", "a |> b"),
        ("keep(sum(s)=0)", "=", "sum(s) == 0"),
        ("a | b", "|", "a |> b"),
        ("a -> b", "->", "a |> b"),
        ("a, b", ",", "a |> b"),
        ("a\nb", "b", "a |> b"),
        ("a andy", "andy", "|> is missing"),
        ("a; b", ";", "joined with |>"),
        ("a |>", "|>", "a stage must follow"),
        ("|> a", "|>", "starts with a stage"),
        ("keep(s^2 == 1)", "^", "s**2 == 1"),
        ("keep(a && b)", "&&", "a and b"),
        ("keep(a || b)", "||", "a or b"),
        ("keep(!a)", "!", "not a"),
        ("keep(s ≤ 1)", "≤", "s <= 1"),
        ("view(“a b”)", "“", "straight quotes"),
        ('view("a b)', '"', "never closed"),
        ("group(aut(G), chars=B1", "(", "never closed"),
        ("f([1, 2)", ")", "cannot close the [ at line 1, column 3"),
        ("f(1))", ")", "closes nothing"),
        ("f([1 2])", "2", "1, 2"),
        ("f(k=1, k=2)", "k=2", "given twice"),
        ("f(k=pi, 0)", "0", "k=(pi, 0)"),
        ("f(k: 1)", ":", "k=1"),
        ("f(eig=[1i])", "1i", "1j"),
        ("f(k=np.pi)", ".", "no modules or attributes"),
        ("f(1e999)", "1e999", "too large"),
        ("f(\x00)", "\x00", "U+0000"),
        ("let a = x", "x", "nothing follows"),
        ("let a x; a", "x", "let name = value"),
        ("let pi = 3; a", "pi", "constant"),
    ],
)
def test_syntax_error_reports_span_and_suggestion(text, underlined, hint):
    with pytest.raises(ParseError) as caught:
        parse(text)
    assert caught.value.span.text == underlined
    assert hint in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (" # only a comment\n", "empty"),
        (None, "not NoneType"),
        ("a" * (MAX_LENGTH + 1), "limit is 1,000,000"),
        ("9" * 5000, "more than 100 digits"),
        ("(" * 400_000, "nested"),
        ("[" * 101 + "]" * 101, "nested"),
        ("-" * 400_000 + "1", "nested"),
        ("1+" * 400_000 + "1", "nested"),
        ("2**" * 300_000 + "1", "nested"),
        ("s" + "[0]" * 300_000, "nested"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_input_over_limit_raises_parse_error(text, cause):
    with pytest.raises(ParseError, match=cause):
        parse(text)


@pytest.mark.parametrize(("opener", "closer"), [("f(1, ", ")"), ("[0, ", "]"), ("1 - (", ")"), ("s[", "]")])
def test_tree_at_max_depth_stays_within_recursion_limit(opener, closer):
    spec = parse(opener * (MAX_DEPTH - 1) + "x" + closer * (MAX_DEPTH - 1))
    assert parse(str(spec)) == pickle.loads(pickle.dumps(spec)) == copy.copy(spec)


def test_list_length_does_not_count_as_depth():
    rows = [list(range(100))] * 100
    assert unparse(parse(f"perms({rows})").body) == f"perms({rows})"


@needs_fresh_process
def test_parsing_imports_neither_jax_nor_netket():
    program = "import sys, projdsl; projdsl.parse('a'); print({'jax', 'netket', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
