"""Construction of syntax tree nodes. Lark calls the method named after each grammar rule that it reduces."""

import builtins
import cmath
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from lark import Token, Transformer

from projdsl.errors import ParseError, Span
from projdsl.syntax import nodes
from projdsl.syntax.formatter import unparse

MAX_DEPTH = 100
"""The maximum depth of a syntax tree, which keeps recursive traversals within the recursion limit."""

MAX_DIGITS = 100

SOURCE: ContextVar[str] = ContextVar("source")
"""The text being parsed. The parser is shared, and Lark's tokens do not refer to their source."""

_CANONICAL_SPELLINGS = {"π": "pi", "True": "true", "False": "false", "None": "none", "−": "-"}
_CONSTANTS = ("pi", "true", "false", "none")


class Subtree(NamedTuple):
    """A node, its source range including enclosing parentheses, and its depth."""

    node: Any
    start_pos: int
    end_pos: int
    depth: int


Parts = Sequence[Any]
"""The tokens and subtrees of one rule, in source order."""


def make_depth_error(span: Span) -> ParseError:
    """Return the error for an expression at `span` that exceeds `MAX_DEPTH`."""
    return ParseError(
        f"the expression is nested more than {MAX_DEPTH} levels deep",
        span,
        "Each bracket and each operator in a chain is a level. Write a long sum as sum(s[0:200]).",
    )


def _get_span(parts: Parts) -> Span:
    return Span(SOURCE.get(), parts[0].start_pos, parts[-1].end_pos)


def _get_nodes(parts: Parts) -> tuple[Any, ...]:
    return tuple(part.node for part in parts if isinstance(part, Subtree))


def _build_subtree(parts: Parts, node_type: type[nodes.Node], *members: Any) -> Subtree:
    span = _get_span(parts)
    depth = 1 + max((part.depth for part in parts if isinstance(part, Subtree)), default=0)
    if depth > MAX_DEPTH:
        raise make_depth_error(span)
    return Subtree(node_type(span, *members), span.start, span.end, depth)


def _normalize_token(token: Token) -> str:
    return _CANONICAL_SPELLINGS.get(token, str(token))


def _build_name(token: Token) -> nodes.Name:
    return nodes.Name(_get_span([token]), _normalize_token(token))


class Builder(Transformer):
    def spec(self, parts: Parts) -> nodes.Spec:
        *definitions, body = _get_nodes(parts)
        return nodes.Spec(_get_span(parts), tuple(definitions), body)

    def definition(self, parts: Parts) -> Subtree:
        name = _build_name(parts[1])
        if name.name in _CONSTANTS:
            raise ParseError(f"{name.name} is a constant", name.span, "Choose another name.")
        return _build_subtree(parts[:-1], nodes.Let, name, parts[3].node)

    def pipe(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.Pipe, _get_nodes(parts))

    def binary(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.Binary, _normalize_token(parts[1]), parts[0].node, parts[2].node)

    def comparison(self, parts: Parts) -> Subtree:
        if len(parts) > 3:
            pairs = (unparse(self.binary(parts[i : i + 3]).node) for i in (0, 2))
            raise ParseError(
                "comparisons cannot be chained", _get_span(parts), f"Write {' and '.join(pairs)}"
            )
        return self.binary(parts)

    def unary(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.Unary, _normalize_token(parts[0]), parts[1].node)

    def number(self, parts: Parts) -> Subtree:
        span, text = _get_span(parts), parts[0].replace("−", "-").replace("_", "")
        if len(text) > MAX_DIGITS:
            raise ParseError(f"the number has more than {MAX_DIGITS} digits", span)
        value = int(text) if text.isdigit() else complex(text) if text[-1] in "jJ" else float(text)
        if not cmath.isfinite(value):
            raise ParseError("the number is too large", span, "The largest is about 1.8e308.")
        return Subtree(nodes.Number(span, value), span.start, span.end, 1)

    def string(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.String, parts[0][1:-1])

    def name(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.Name, _normalize_token(parts[0]))

    def keyword(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.Keyword, _build_name(parts[0]), parts[2].node)

    def call(self, parts: Parts) -> Subtree:
        arguments: builtins.list[nodes.Node] = []
        keywords: dict[str, nodes.Keyword] = {}
        for node in _get_nodes(parts):
            if isinstance(node, nodes.Keyword):
                if keywords.setdefault(node.name.name, node) is not node:
                    raise ParseError(f"{node.name.name} is given twice", node.span, "Keep one of the two.")
            elif keywords:
                raise ParseError(
                    "an argument with no name follows a keyword",
                    node.span,
                    "Move it before the keywords, or name it. Several values go in brackets: k=(pi, 0)",
                )
            else:
                arguments.append(node)
        return _build_subtree(
            parts, nodes.Call, _build_name(parts[0]), tuple(arguments), tuple(keywords.values())
        )

    def index(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.Index, *_get_nodes(parts))

    def slice(self, parts: Parts) -> Subtree:
        bounds, index = [None, None, None], 0
        for part in parts:
            if isinstance(part, Subtree):
                bounds[index] = part.node
            else:
                index += 1
        return _build_subtree(parts, nodes.Slice, *bounds)

    def list(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.List, _get_nodes(parts))

    def tuple(self, parts: Parts) -> Subtree:
        return _build_subtree(parts, nodes.Tuple, _get_nodes(parts))

    def parentheses(self, parts: Parts) -> Subtree:
        return parts[1]._replace(start_pos=parts[0].start_pos, end_pos=parts[2].end_pos)
