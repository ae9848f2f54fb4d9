"""Nesting, splitting and merging of variable trees, which have one `base` level for each stage."""

from collections.abc import Mapping, Sequence
from typing import Any

BASE = "base"

type Variables = Mapping[str, Any]
"""Flax variables: a tree of arrays for each collection, such as "params"."""


def nest_variables(variables: Variables, depth: int) -> dict[str, Any]:
    """Return `variables` beneath `depth` additional `base` levels."""
    nested = dict(variables)
    for _ in range(depth):
        nested = {collection: {BASE: tree} for collection, tree in nested.items()}
    return nested


def get_base_variables(variables: Variables, depth: int = 1) -> dict[str, Any]:
    """Return the variables `depth` levels down. Collections that end above that level are omitted."""
    base = dict(variables)
    for _ in range(depth):
        base = {name: tree[BASE] for name, tree in base.items() if isinstance(tree, Mapping) and BASE in tree}
    return base


def get_step_parameters(variables: Variables) -> dict[str, Any]:
    """Return the parameters of the outermost level, without those of its `base`."""
    return {name: value for name, value in variables.get("params", {}).items() if name != BASE}


def merge_variables(outer: Variables, inner: Variables, depth: int) -> dict[str, Any]:
    """Return `outer` with its variables `depth` levels down replaced by `inner`, collection by collection."""

    def replace_subtree(tree: Any, subtree: Any, remaining_depth: int) -> Any:
        if remaining_depth == 0:
            return subtree
        return {**tree, BASE: replace_subtree(tree.get(BASE, {}), subtree, remaining_depth - 1)}

    replaced = {name: replace_subtree(outer.get(name, {}), tree, depth) for name, tree in inner.items()}
    return {**outer, **replaced}


def update_step_parameters(variables: Variables, parameters: Mapping[str, Any], depth: int) -> dict[str, Any]:
    """Return `variables` with `parameters` set in the level that lies `depth` levels down."""
    level = get_base_variables(variables, depth).get("params", {})
    return merge_variables(variables, {"params": {**level, **parameters}}, depth)


def count_base_levels(path: Sequence[str], depth: int) -> int:
    """Return the level that owns the array at `path` in a collection: `depth` for the bare network."""
    return next((level for level, key in enumerate(path[:depth]) if key != BASE), min(depth, len(path)))
