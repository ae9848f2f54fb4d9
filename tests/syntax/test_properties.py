import ast
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from projdsl import parse
from projdsl.errors import ParseError
from projdsl.syntax import nodes, unparse

property_settings = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def build_nodes(kind, *members):
    return st.builds(kind, st.none(), *members)


def build_tuples(items, min_size=0):
    return st.lists(items, min_size=min_size, max_size=3).map(tuple)


names = build_nodes(nodes.Name, st.sampled_from(["s", "pi", "G", "andy", "lets", "j", "e3", "χ"]))
reals = st.floats(min_value=0, allow_infinity=False).map(abs)
leaves = st.one_of(
    names,
    build_nodes(nodes.Number, st.integers(0, 10**30) | reals | reals.map(lambda x: complex(0, x))),
    build_nodes(nodes.String, st.text("a #'|>;(", max_size=4)),
)


def build_inner_nodes(inner):
    bound = st.none() | inner
    keywords = st.lists(build_nodes(nodes.Keyword, names, inner), max_size=2, unique_by=lambda k: k.name).map(
        tuple
    )
    operators = ["+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", "and", "or"]
    return st.one_of(
        build_nodes(nodes.Binary, st.sampled_from(operators), inner, inner),
        build_nodes(nodes.Unary, st.sampled_from(["-", "+", "not"]), inner),
        build_nodes(nodes.Call, names, build_tuples(inner), keywords),
        build_nodes(nodes.List, build_tuples(inner)) | build_nodes(nodes.Tuple, build_tuples(inner)),
        build_nodes(nodes.Index, inner, inner | build_nodes(nodes.Slice, bound, bound, bound)),
        build_nodes(nodes.Pipe, build_tuples(inner, min_size=2)),
    )


trees = st.recursive(leaves, build_inner_nodes, max_leaves=10)


@property_settings
@given(trees)
def test_unparse_then_parse_returns_equal_tree(tree):
    assert parse(unparse(tree)).body == tree


@property_settings
@given(st.lists(trees, min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_formatting_keeps_meaning_and_comments_and_is_idempotent(statements, random):
    *values, body = map(unparse, statements)
    plain = "".join(f"let x = {value}; " for value in values) + body
    comments = []

    def insert_random_comment(match):
        if match[0].startswith('"') or random.random() < 0.5:
            return match[0]
        added = [f'# {len(comments) + n} |> "' for n in range(random.randint(1, 2))]
        comments.extend(added)
        return match[0] + random.choice(["", "\n"]) + "\n".join(added) + "\n"

    commented = re.sub(r'"[^"]*"|^|\|>|[,;(]|$', insert_random_comment, plain)
    formatted = str(parse(commented))
    assert parse(formatted) == parse(plain)
    assert [comment.text for comment in parse(formatted).comments] == comments
    assert str(parse(formatted)) == formatted


def add_parentheses(tree):
    match tree:
        case nodes.Binary():
            return f"({add_parentheses(tree.left)} {tree.operator} {add_parentheses(tree.right)})"
        case nodes.Unary():
            return f"({tree.operator} {add_parentheses(tree.operand)})"
    return tree.name


@property_settings
@given(
    st.lists(st.tuples(st.sampled_from(["+", "-", "*", "/", "//", "%", "**"]), st.sampled_from(["", "-"])))
)
def test_operator_precedence_matches_python(links):
    text = "not -a" + "".join(f" {operator} {sign}b" for operator, sign in links[:20]) + " < c and d or e"
    assert ast.dump(ast.parse(add_parentheses(parse(text).body))) == ast.dump(ast.parse(text))


fragments = st.sampled_from(
    [
        *"()[],;:=|><+-*/%#\n\r \"'.@^&!\\{π−“²٣\ud800",
        "|>",
        "let ",
        " not ",
        " and ",
        "f(",
        "k",
        "1",
        "1e",
        "2j",
    ]
)


@settings(property_settings, max_examples=1000)
@given(st.lists(fragments, max_size=12).map("".join) | st.text(max_size=20))
def test_arbitrary_text_parses_or_raises_parse_error(text):
    try:
        spec = parse(text)
    except ParseError as error:
        assert str(error).startswith(error.message)
        assert error.span is None or 0 <= error.span.start <= error.span.end <= len(text)
    else:
        assert parse(str(spec)) == spec
