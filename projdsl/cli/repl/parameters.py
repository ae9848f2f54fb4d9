"""Inspection of parameter values: subscript expressions, subtrees and differences."""

import ast
import re
from collections.abc import Mapping

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from projdsl.cli.output import build_table
from projdsl.cli.repl.session import Session
from projdsl.cli.repl.states import build_value_tree, get_variables
from projdsl.cli.tree import ParameterTree, convert_to_double, format_statistics
from projdsl.errors import CommandError, format_suggestion

_MAX_PRINTED_ENTRIES = 200
_MAX_PRINTED_LEAF_ENTRIES = 24
_KEYS_CALL = ".keys()"
_SUBSCRIPT_EXAMPLE = 'For example: params["base"]["Dense"]["kernel"][0, :4]'


def _get_provenance_note(session: Session) -> list[Text]:
    return [] if session.trained else [Text("The parameters are untrained. :load reads a run's.", "dim")]


def render_subtree(session: Session, path: str) -> Group:
    """Render the tree under `path`, which is written `base/Dense`, `base.Dense` or `params["base"]`."""
    tree, keys = build_value_tree(session), re.findall(r"""[^\s/.\[\]"']+""", path)
    return Group(tree.select_subtree(keys) if keys else tree, *_get_provenance_note(session))


def _read_index(node: ast.expr | None) -> object:
    if isinstance(node, ast.Slice):
        return slice(*map(_read_index, (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple):
        return tuple(map(_read_index, node.elts))
    return None if node is None else ast.literal_eval(node)


def _parse_subscripts(text: str) -> list[object]:
    """Return the literal indices of `params[...][...]`. Nothing in `text` is executed."""
    indices: list[object] = []
    try:
        node = ast.parse(text, mode="eval").body
        while isinstance(node, ast.Subscript):
            indices.insert(0, _read_index(node.slice))
            node = node.value
        if isinstance(node, ast.Name):
            return indices
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise CommandError("params takes quoted keys, integers and slices in brackets", None, _SUBSCRIPT_EXAMPLE)


def _select_value(value: object, indices: list[object]) -> object:
    path = "params"
    for index in indices:
        if isinstance(value, Mapping):
            if not isinstance(index, str | int) or index not in value:
                suggestion = format_suggestion(str(index), map(str, value))
                raise CommandError(f"{path} has no key {index!r}", None, suggestion)
            value = value[index]
        else:
            array = value if isinstance(value, list | tuple) else np.asarray(value)
            try:
                value = array[index]  # type: ignore[call-overload]
            except (IndexError, TypeError, ValueError, OverflowError):
                shape = (len(array),) if isinstance(array, list | tuple) else array.shape
                raise CommandError(f"{path} has shape {shape}, and the index is not valid for it") from None
        path += f'["{index}"]' if isinstance(index, str) else "[...]"
    return value


def _render_array(name: str, array: np.ndarray, max_entries: int, width: int) -> Group:
    heading = Text.assemble((name, "bold cyan"), f"  {array.shape} {array.dtype}  ", format_statistics(array))
    values = np.array2string(
        array, width, precision=4, threshold=max_entries, edgeitems=3, suppress_small=False
    )
    return Group(heading, Text(values))


def render_values(session: Session, text: str, width: int) -> Group:
    """Render the arrays that `text`, such as `params["base"]`, selects, in lines of `width` characters."""
    indices = _parse_subscripts(text.removesuffix(_KEYS_CALL))
    value = _select_value(get_variables(session).get("params", {}), indices)
    if text.endswith(_KEYS_CALL):
        if not isinstance(value, Mapping):
            raise CommandError(f"{text.removesuffix(_KEYS_CALL)} is an array, and has no keys")
        return Group(Text(str(list(value))))
    import jax

    parts: list[RenderableType] = []
    for path, array in jax.tree.leaves_with_path(value):
        name = jax.tree_util.keystr(path, simple=True, separator="/") or text
        max_entries = _MAX_PRINTED_LEAF_ENTRIES if path else _MAX_PRINTED_ENTRIES
        parts.append(_render_array(name, np.asarray(array), max_entries, width))
    return Group(*(parts or [Text("There are no parameters here.")]), *_get_provenance_note(session))


def _index_parameters(tree: ParameterTree) -> dict[str, np.ndarray]:
    """Key each parameter array by a name that does not depend on the number of stages."""
    stage_texts, arrays = [text for text, _ in tree.wrappers], {}
    for leaf in tree.leaves:
        name = leaf.name
        if leaf.level < len(stage_texts):
            text = stage_texts[leaf.level]
            repeat_count = stage_texts[leaf.level :].count(text)
            name = f"{text}{f' #{repeat_count}' if repeat_count > 1 else ''}: {name}"
        if leaf.collection == "params" and leaf.values is not None:
            arrays[name] = convert_to_double(leaf.values)
    return arrays


def _format_difference(current: np.ndarray, reference: np.ndarray) -> list[str]:
    distance, norm = np.linalg.norm((current - reference).ravel()), np.linalg.norm(reference.ravel())
    relative = f"{distance / norm:.3g}" if norm else "-" if distance else "0"
    return [f"{distance:.3g}", relative, f"{np.max(abs(current - reference), initial=0):.3g}"]


def render_difference(session: Session, reference: Session) -> Group:
    """Render the norm and the largest entry of the difference of each parameter array from `reference`'s."""
    current, other = (_index_parameters(build_value_tree(item)) for item in (session, reference))
    current_label, other_label = (s.trained.label if s.trained else "untrained" for s in (session, reference))
    shared = [name for name in current if name in other and current[name].shape == other[name].shape]
    parts: list[RenderableType] = [Text(f"Δ = {current_label} − {other_label}", "bold")]
    if shared:
        rows = [[name, *_format_difference(current[name], other[name])] for name in shared]
        totals = (np.concatenate([arrays[name].ravel() for name in shared]) for arrays in (current, other))
        rows.append(["total", *_format_difference(*totals)])
        parts.append(build_table(rows, ["", "‖Δ‖", "relative", "max |Δ|"], numeric=True))
    for name in [name for name in current | other if name not in shared]:
        if name in current and name in other:
            message = f"{name} has shapes {current[name].shape} and {other[name].shape}"
        else:
            message = f"{name} is only in {current_label if name in current else other_label}"
        parts.append(Text(message, "yellow"))
    return Group(*parts)
