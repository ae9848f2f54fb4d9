"""The parameter tree of a state, for a terminal or a notebook."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from projdsl.cli.output import format_count
from projdsl.errors import CommandError, format_suggestion

if TYPE_CHECKING:
    from flax.linen import Module
    from netket.vqs import VariationalState

_INDENT = "   "
_EXPORT_WIDTH = 130


@dataclass(frozen=True)
class Leaf:
    """One array of a variable tree."""

    collection: str
    level: int
    """The number of `base` keys above the array that belong to stages."""
    name: str
    """The remaining keys, joined by slashes."""
    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray | None = field(default=None, compare=False, repr=False)
    """None if only the shape is known, or if the array is not numeric."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def path(self) -> tuple[str, ...]:
        return (self.collection, *["base"] * self.level, *self.name.split("/"))


def convert_to_double(values: np.ndarray) -> np.ndarray:
    """Return `values` as float64 or complex128, in which the norm of a float32 array cannot overflow."""
    return values.astype(complex if np.iscomplexobj(values) else float)


def format_statistics(values: np.ndarray) -> Text:
    """Format the NaN and infinity counts of `values`, and the norm, mean and range of its finite entries."""
    values = convert_to_double(values)
    counts = {"NaN": np.isnan(values).sum(), "inf": (np.isinf(values) & ~np.isnan(values)).sum()}
    parts = [Text(f"{count:,} {name}", "bold red") for name, count in counts.items() if count]
    finite = values[np.isfinite(values)]
    if finite.size == values.size == 1:
        parts.append(Text(f"value {finite[0]:.6g}"))
    elif finite.size:
        label, ordered = ("|z|", abs(finite)) if np.iscomplexobj(finite) else ("range", finite)
        summary = f"norm {np.linalg.norm(finite):.3g}, mean {finite.mean():.2g}"
        parts.append(Text(f"{summary}, {label} [{ordered.min():.2g}, {ordered.max():.2g}]"))
    return Text(", ").join(parts)


@dataclass(frozen=True, repr=False)
class ParameterTree:
    """The stages of a state, outermost first, then its network, with each array at its level."""

    wrappers: tuple[tuple[str, str], ...]
    """The source text and the description of each stage, outermost first."""
    network: str
    leaves: tuple[Leaf, ...]
    first_level: int = 0
    """The outermost level to display."""

    @property
    def n_parameters(self) -> int:
        return sum(leaf.count for leaf in self.leaves if leaf.collection == "params")

    def select_subtree(self, keys: Sequence[str]) -> "ParameterTree":
        """Return the part of the tree under a path.

        Args:
            keys: The path. The collection and the leading `base` keys may be omitted.

        Raises:
            CommandError: If no array is under the path.
        """
        prefix = tuple(keys)
        for start in (0, 1, None):
            paths = {leaf: leaf.path[leaf.level + 1 if start is None else start :] for leaf in self.leaves}
            if leaves := tuple(leaf for leaf, path in paths.items() if path[: len(prefix)] == prefix):
                level = min(leaf.level for leaf in leaves)
                is_level = set(prefix[1:] if start == 0 else prefix) <= {"base"}
                return replace(self, leaves=leaves, first_level=prefix.count("base") if is_level else level)
        known_keys = [key for leaf in self.leaves for key in leaf.path]
        unknown_key = next((key for key in prefix if key not in known_keys), None)
        hint = format_suggestion(unknown_key, known_keys) if unknown_key else ":tree shows every path."
        raise CommandError(f"the tree has no path {'/'.join(prefix)}", None, hint)

    def __rich__(self) -> Group:
        rows: list[Text | Table] = []
        levels = [*self.wrappers, (self.network, "")]
        for level in range(min(self.first_level, len(self.wrappers)), len(levels)):
            (name, description), is_network = levels[level], level == len(self.wrappers)
            indent = _INDENT * (level - self.first_level)
            guide = f"{indent.removeprefix(_INDENT)}└─ base: " if indent else ""
            style = "bold" if is_network else "bold cyan"
            rows.append(Text.assemble((guide, "dim"), (name, style), f"   {description}".rstrip()))
            if leaves := [leaf for leaf in self.leaves if leaf.level == level]:
                rows.append(_build_leaf_table(leaves, indent, is_last=is_network))
        return Group(*rows, Text(self._format_totals(), "dim"))

    def _format_totals(self) -> str:
        other_count = sum(leaf.count for leaf in self.leaves) - self.n_parameters
        kilobytes = sum(leaf.count * leaf.dtype.itemsize for leaf in self.leaves) / 1000
        return (
            format_count(self.n_parameters, "parameter")
            + (f" and {format_count(other_count, 'other value')}" if other_count else "")
            + (f", {kilobytes:.1f} kB" if kilobytes < 999 else f", {kilobytes / 1000:,.1f} MB")
            + ". The network's are at params"
            + '["base"]' * len(self.wrappers)
        )

    def _record_output(self) -> Console:
        console = Console(file=io.StringIO(), record=True, width=_EXPORT_WIDTH, force_jupyter=False)
        console.print(self)
        return console

    def __repr__(self) -> str:
        return "\n".join(line.rstrip() for line in self._record_output().export_text().splitlines())

    def _repr_html_(self) -> str:
        return self._record_output().export_html(
            inline_styles=True, code_format='<pre style="line-height:1.2">{code}</pre>'
        )


def _build_leaf_table(leaves: Sequence[Leaf], indent: str, is_last: bool) -> Table:
    table = Table.grid(padding=(0, 2))
    has_values = any(leaf.values is not None for leaf in leaves)
    for index in range(4 + has_values):
        table.add_column(justify="right" if index == 3 else "left", overflow="fold")
    for leaf in leaves:
        guide = f"{indent}{'└─' if is_last and leaf is leaves[-1] else '├─'} "
        collection = "" if leaf.collection == "params" else f" ({leaf.collection})"
        table.add_row(
            Text.assemble((guide, "dim"), leaf.name, (collection, "dim")),
            Text(str(leaf.shape)),
            Text(str(leaf.dtype), "dim"),
            Text(f"{leaf.count:,}"),
            *([] if leaf.values is None else [format_statistics(leaf.values)]),
        )
    return table


def _iterate_leaves(variables: Mapping[str, Any], depth: int) -> Iterator[Leaf]:
    import jax

    from projdsl.nn.variables import count_base_levels

    for path, array in jax.tree.leaves_with_path(dict(variables)):
        if not hasattr(array, "shape"):
            continue
        collection, *keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
        level = count_base_levels(keys, depth)
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        values = None if is_key or isinstance(array, jax.ShapeDtypeStruct) else np.asarray(array)
        name = "/".join(keys[level:]) or collection
        yield Leaf(collection, level, name, tuple(array.shape), array.dtype, values)


def build_parameter_tree(model: "Module", variables: Mapping[str, Any]) -> ParameterTree:
    """Return the tree of `model`. The leaves of `variables` may be arrays or `jax.ShapeDtypeStruct`s."""
    from projdsl.nn.wrappers import split_layers

    steps, network = split_layers(model)
    wrappers = tuple((step.text, step.describe()) for step in reversed(steps))
    external = getattr(network, "external", None)  # An nnx, Equinox or apply_fun model.
    network_name = type(external.model if external else network).__name__
    return ParameterTree(wrappers, network_name, tuple(_iterate_leaves(variables, len(steps))))


def tree(state: "VariationalState") -> ParameterTree:
    """Describe the variables of a NetKet state.

    Args:
        state: A projected or bare state.

    Returns:
        The `base` levels with their stages, and each array with its shape, norm, mean, range and NaN count.
        Print it, or end a notebook cell with it.

    Raises:
        TypeError: If `state` is not a variational state.
    """
    from projdsl.vqs.projection import get_model

    return build_parameter_tree(get_model(state), state.variables)
