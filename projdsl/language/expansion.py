"""Substitution of `let` names, and flattening of pipelines."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

from projdsl.errors import EvaluationError, LimitError
from projdsl.syntax import nodes

MAX_NODES = 500_000
MAX_DEPTH = 150
MAX_STAGES = 64


class _Expansion(NamedTuple):
    """An expanded node, with the node count and depth that it would have without shared subtrees."""

    node: nodes.Node
    size: int
    depth: int


def expand_definitions(spec: nodes.Spec) -> nodes.Node:
    """Return the body of `spec` with each `let` name replaced by its value. Subtrees are shared, not copied.

    Raises:
        EvaluationError: If a name is defined twice, or is called with arguments.
        LimitError: If the result exceeds `MAX_NODES` or `MAX_DEPTH`.
    """
    if not spec.definitions:
        return spec.body
    definitions: dict[str, _Expansion] = {}
    for definition in spec.definitions:
        name = definition.name
        if name.name in definitions:
            raise EvaluationError(f"{name.name} is defined twice", name.span, "Use a new name.")
        definitions[name.name] = _expand_node(definition.value, definitions)
    return _expand_node(spec.body, definitions).node


def _expand_node(node: nodes.Node, definitions: dict[str, _Expansion]) -> _Expansion:
    if isinstance(node, nodes.Name) and node.name in definitions:
        return definitions[node.name]
    size, depth = 1, 0
    changes: dict[str, Any] = {}
    for member in fields(node):
        value = getattr(node, member.name)
        if member.name in ("function", "name") or not isinstance(value, nodes.Node | tuple):
            continue
        is_tuple = isinstance(value, tuple)
        items = value if isinstance(value, tuple) else (value,)
        children = [_expand_node(child, definitions) for child in items]
        size += sum(child.size for child in children)
        depth = max([depth, *(child.depth for child in children)])
        changes[member.name] = tuple(child.node for child in children) if is_tuple else children[0].node
    if size > MAX_NODES or depth >= MAX_DEPTH:
        raise LimitError(
            "the let definitions expand too far",
            node.span,
            f"The limits are {MAX_NODES:,} terms and a nesting of {MAX_DEPTH}.",
        )
    if isinstance(node, nodes.Call) and node.function.name in definitions:
        changes["function"] = definitions[node.function.name].node
        if not isinstance(changes["function"], nodes.Name):
            raise EvaluationError(f"{node.function.name} is a let name and takes no arguments", node.span)
    return _Expansion(replace(node, **changes), size, depth + 1)


def list_stages(node: nodes.Node) -> list[nodes.Node]:
    """Flatten a pipeline to its stages, first to last.

    Raises:
        LimitError: If there are more than `MAX_STAGES`.
    """
    stages, pending = [], [node]
    while pending:
        current = pending.pop()
        if isinstance(current, nodes.Pipe):
            pending.extend(reversed(current.stages))
            continue
        stages.append(current)
        if len(stages) > MAX_STAGES:
            raise LimitError(f"a pipeline may have at most {MAX_STAGES} stages", current.span)
    return stages
