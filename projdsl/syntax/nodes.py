"""The syntax tree. Node equality ignores source spans."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields

from projdsl.errors import Span


@dataclass(frozen=True)
class Node:
    span: Span = field(compare=False, repr=False)

    def iterate_children(self) -> Iterator["Node"]:
        """Yield the direct child nodes, in source order."""
        for member in fields(self):
            value = getattr(self, member.name)
            yield from (v for v in (value if isinstance(value, tuple) else (value,)) if isinstance(v, Node))


@dataclass(frozen=True)
class Number(Node):
    value: int | float | complex


@dataclass(frozen=True)
class String(Node):
    value: str


@dataclass(frozen=True)
class Name(Node):
    """An identifier, including the constants `pi`, `true`, `false` and `none`."""

    name: str


@dataclass(frozen=True)
class List(Node):
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Tuple(Node):
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Keyword(Node):
    name: Name
    value: Node


@dataclass(frozen=True)
class Call(Node):
    function: Name
    arguments: tuple[Node, ...]
    keywords: tuple[Keyword, ...]


@dataclass(frozen=True)
class Slice(Node):
    start: Node | None
    stop: Node | None
    step: Node | None


@dataclass(frozen=True)
class Index(Node):
    target: Node
    index: Node


@dataclass(frozen=True)
class Unary(Node):
    """`operator` is one of `-`, `+` and `not`."""

    operator: str
    operand: Node


@dataclass(frozen=True)
class Binary(Node):
    """`operator` is one of `+ - * / // % **`, `== != < <= > >=`, `and` and `or`."""

    operator: str
    left: Node
    right: Node


@dataclass(frozen=True)
class Pipe(Node):
    stages: tuple[Node, ...]


@dataclass(frozen=True)
class Let(Node):
    name: Name
    value: Node


@dataclass(frozen=True)
class Spec(Node):
    """The root node: the `let` definitions, then one expression."""

    definitions: tuple[Let, ...]
    body: Node
    comments: tuple[Span, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        from projdsl.syntax.formatter import unparse  # A top-level import would be circular.

        return unparse(self)
