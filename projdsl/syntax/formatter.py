"""Formatting of syntax trees as canonical text."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from projdsl.errors import Span
from projdsl.syntax import nodes

MAX_LINE_WIDTH = 100
"""A longer statement is formatted with one stage on each line."""

_PIPE, _OR, _AND, _NOT, _COMPARE, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(10)
_PRECEDENCES = {
    "or": _OR,
    "and": _AND,
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), _COMPARE),
    **dict.fromkeys(("+", "-"), _SUM),
    **dict.fromkeys(("*", "/", "//", "%"), _PRODUCT),
    "**": _POWER,
}


def unparse(node: nodes.Node) -> str:
    """Return the canonical text of `node`, which parses to an equal node."""
    return _format_spec(node) if isinstance(node, nodes.Spec) else _format_operand(node)


def _format_operand(node: nodes.Node, min_precedence: int = _PIPE) -> str:
    """Format `node` on one line, in parentheses if its precedence is below `min_precedence`."""
    text, precedence = _format_node(node)
    return f"({text})" if precedence < min_precedence else text


def _format_items(items: Iterable[nodes.Node]) -> str:
    return ", ".join([_format_operand(item) for item in items])


def _format_node(node: nodes.Node) -> tuple[str, int]:
    match node:
        case nodes.Number(value=value):
            text = _format_number(value)
            return text, _SIGN if text.startswith("-") else _ATOM
        case nodes.String(value=string):
            return f"'{string}'" if '"' in string else f'"{string}"', _ATOM
        case nodes.Name(name=name):
            return name, _ATOM
        case nodes.List(items=items):
            return f"[{_format_items(items)}]", _ATOM
        case nodes.Tuple(items=items):
            return f"({_format_items(items)}{',' * (len(items) == 1)})", _ATOM
        case nodes.Keyword():
            return f"{node.name.name}={_format_operand(node.value)}", _ATOM
        case nodes.Call():
            return f"{node.function.name}({_format_items((*node.arguments, *node.keywords))})", _ATOM
        case nodes.Slice():
            bounds = (node.start, node.stop, node.step) if node.step else (node.start, node.stop)
            return ":".join(_format_operand(bound) if bound else "" for bound in bounds), _ATOM
        case nodes.Index():
            return f"{_format_operand(node.target, _ATOM)}[{_format_operand(node.index)}]", _ATOM
        case nodes.Unary(operator="not"):
            return f"not {_format_operand(node.operand, _NOT)}", _NOT
        case nodes.Unary():
            return node.operator + _format_operand(node.operand, _SIGN), _SIGN
        case nodes.Binary():
            return _format_binary(node), _PRECEDENCES[node.operator]
        case nodes.Pipe():
            return " |> ".join(_format_operand(stage, _OR) for stage in node.stages), _PIPE
        case nodes.Let():
            return f"let {node.name.name} = {_format_operand(node.value)}", _PIPE
    raise TypeError(f"{type(node).__name__} is not a part of an expression")


def _format_binary(node: nodes.Binary) -> str:
    precedence = _PRECEDENCES[node.operator]
    if precedence == _POWER:
        return f"{_format_operand(node.left, _ATOM)}**{_format_operand(node.right, _SIGN)}"
    left, right = (
        _format_operand(node.left, precedence + (precedence == _COMPARE)),
        _format_operand(node.right, precedence + 1),
    )
    # A constant product has no spaces, as in 2*pi/3 and 1/2.
    space = "" if precedence == _PRODUCT and _is_constant(node) else " "
    return f"{left}{space}{node.operator}{space}{right}"


def _is_constant(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Unary | nodes.Binary):
        return all(map(_is_constant, node.iterate_children()))
    return isinstance(node, nodes.Number) or (isinstance(node, nodes.Name) and node.name == "pi")


def _format_number(value: int | float | complex) -> str:
    if isinstance(value, complex):
        return repr(value) if value.real else _format_number(value.imag).removesuffix(".0") + "j"
    mantissa, _, exponent = repr(value).partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


@dataclass
class _Line:
    """One formatted stage, with its leading comments (`above`) and its trailing comment (`beside`)."""

    span: Span
    text: str
    above: list[str] = field(default_factory=list)
    beside: str = ""


def _split_statement(prefix: str, value: nodes.Node) -> list[_Line]:
    first, *rest = value.stages if isinstance(value, nodes.Pipe) else (value,)
    indent = "    " if prefix else ""
    return [_Line(first.span, prefix + _format_operand(first, _OR))] + [
        _Line(stage.span, f"{indent}|> {_format_operand(stage, _OR)}") for stage in rest
    ]


def _format_spec(spec: nodes.Spec) -> str:
    statements = [_split_statement(f"let {let.name.name} = ", let.value) for let in spec.definitions]
    statements.append(_split_statement("", spec.body))
    below = _attach_comments(spec.comments, [line for lines in statements for line in lines])
    joined = [" ".join(line.text.lstrip() for line in lines) for lines in statements]
    if not spec.comments and len(single_line := "; ".join(joined)) <= MAX_LINE_WIDTH:
        return single_line
    rows = []
    for lines, text in zip(statements, joined, strict=True):
        has_inner_comment = any(line.above for line in lines[1:]) or any(line.beside for line in lines[:-1])
        if len(text) <= MAX_LINE_WIDTH and not has_inner_comment:
            lines = [_Line(lines[0].span, text, lines[0].above, lines[-1].beside)]
        for line in lines:
            indent = "    " * line.text.startswith(" ")
            rows += [indent + comment for comment in line.above]
            rows.append(f"{line.text}  {line.beside}" if line.beside else line.text)
    return "\n".join(rows + below)


def _attach_comments(comments: Iterable[Span], lines: list[_Line]) -> list[str]:
    """Assign each comment to a line, and return the trailing ones. A comment inside a stage goes above it."""
    ends = [line.span.end for line in lines]
    below: list[str] = []
    last_commented = -1
    for comment in comments:
        following, text = bisect_right(ends, comment.start), comment.text.rstrip()
        # Only the first comment after a stage can share its line.
        if following and following != last_commented:
            last_commented, gap = following, comment.source[ends[following - 1] : comment.start]
            inside_next = following < len(lines) and lines[following].span.start < comment.start
            if "\n" not in gap and "\r" not in gap and not inside_next:
                lines[following - 1].beside = text
                continue
        (lines[following].above if following < len(lines) else below).append(text)
    return below
