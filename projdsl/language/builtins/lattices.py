"""The built-in lattices and graphs, for commands and run files."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from projdsl.language.context import Context
from projdsl.language.registry import register
from projdsl.symmetry.graphs import Multigraph
from projdsl.symmetry.space import MAX_MODES
from projdsl.symmetry.tilted import build_tilted_lattice

if TYPE_CHECKING:
    from netket.graph import Lattice

MAX_SITES = 4096
MAX_NEIGHBOR_ORDER = 8
MAX_CELL_ENTRY = 256
MAX_COMPLETE_VERTICES = 200
_SITES_PER_CELL = {"Grid": 1, "Triangular": 1, "Honeycomb": 2, "Kagome": 3}

Boundaries = bool | Sequence[bool]
Cell = Sequence[Sequence[int]]


def _require_size(context: Context, family: str, lengths: Sequence[int], neighbors: int) -> None:
    if min(lengths) < 1 or not 2 <= _SITES_PER_CELL[family] * math.prod(lengths) <= MAX_SITES:
        raise context.make_error(f"a lattice must have positive lengths and from 2 to {MAX_SITES:,} sites")
    if not 1 <= neighbors <= MAX_NEIGHBOR_ORDER:
        raise context.make_error(f"neighbors must be from 1 to {MAX_NEIGHBOR_ORDER}", argument="neighbors")


def _build_lattice(
    context: Context, family: str, lengths: list[int | None], pbc: Boundaries, neighbors: int
) -> "Lattice":
    """Call the constructor `family` of `netket.graph`. A length of None repeats the first."""
    import netket as nk

    if lengths[0] is None:
        raise context.make_error(f"{context.name} needs length or cell", f"For example: {context.name}(4)")
    extent = [lengths[0] if length is None else length for length in lengths]
    _require_size(context, family, extent, neighbors)
    if not isinstance(pbc, bool) and len(pbc) != len(extent):
        raise context.make_error(f"pbc takes true, false or {len(extent)} of them", argument="pbc")
    try:
        return getattr(nk.graph, family)(extent, pbc=pbc, max_neighbor_order=neighbors)
    except (ValueError, RuntimeError, IndexError) as error:
        hint = "Try a larger one, or pbc=false."
        raise context.make_error("NetKet cannot build this lattice", str(error), hint) from None


def _build_planar_lattice(
    context: Context,
    family: str,
    lengths: list[int | None],
    cell: Cell | None,
    pbc: Boundaries,
    neighbors: int,
) -> "Lattice":
    """Build a two-dimensional lattice from either `lengths` or the periods `cell`."""
    import netket as nk

    if cell is None:
        return _build_lattice(context, family, lengths, pbc, neighbors)
    if lengths != [None, None]:
        raise context.make_error("give lengths or cell, not both", argument="cell")
    if pbc not in (True, [True, True]):
        raise context.make_error("cell gives a torus, so pbc must be true", argument="pbc")
    if [len(row) for row in cell] != [2, 2] or max(abs(n) for row in cell for n in row) > MAX_CELL_ENTRY:
        raise context.make_error(
            f"cell must be two rows of two integers from -{MAX_CELL_ENTRY} to {MAX_CELL_ENTRY}",
            "Each row is a period, in the lattice's basis vectors: cell=[[3, 1], [-1, 3]].",
            argument="cell",
        )
    cell_count = abs(cell[0][0] * cell[1][1] - cell[0][1] * cell[1][0])
    if not cell_count:
        raise context.make_error("the rows of cell are linearly dependent", argument="cell")
    _require_size(context, family, [cell_count], neighbors)
    template = getattr(nk.graph, family)([3, 3])
    try:
        return build_tilted_lattice(template.basis_vectors, template.site_offsets, np.array(cell), neighbors)
    except ValueError as error:
        raise context.make_error("the periods in cell are too short", str(error), argument="cell") from None


@register("lattice", example="square(4, neighbors=2)")
def square(
    context: Context,
    length: int | None = None,
    width: int | None = None,
    *,
    cell: Cell | None = None,
    pbc: Boundaries = True,
    neighbors: int = 1,
) -> "Lattice":
    """A square or rectangular lattice. `neighbors=2` adds second neighbours, as edges of another colour.

    `cell` replaces the lengths and gives a tilted torus: each row is a period, in the basis vectors.
    """
    return _build_planar_lattice(context, "Grid", [length, width], cell, pbc, neighbors)


@register("lattice", example="chain(8)")
def chain(context: Context, length: int, *, pbc: Boundaries = True, neighbors: int = 1) -> "Lattice":
    """A ring, or with `pbc=false` an open chain."""
    return _build_lattice(context, "Grid", [length], pbc, neighbors)


@register("lattice", example="cube(3)")
def cube(
    context: Context,
    length: int,
    width: int | None = None,
    height: int | None = None,
    *,
    pbc: Boundaries = True,
    neighbors: int = 1,
) -> "Lattice":
    """A simple cubic lattice."""
    return _build_lattice(context, "Grid", [length, width, height], pbc, neighbors)


@register("lattice", example="triangular(cell=[[2, 2], [-2, 4]])")
def triangular(
    context: Context,
    length: int | None = None,
    width: int | None = None,
    *,
    cell: Cell | None = None,
    pbc: Boundaries = True,
    neighbors: int = 1,
) -> "Lattice":
    """A triangular lattice, with the basis vectors (1, 0) and (1/2, √3/2). `cell` is as for `square`."""
    return _build_planar_lattice(context, "Triangular", [length, width], cell, pbc, neighbors)


@register("lattice", example="honeycomb(2)")
def honeycomb(
    context: Context,
    length: int | None = None,
    width: int | None = None,
    *,
    cell: Cell | None = None,
    pbc: Boundaries = True,
    neighbors: int = 1,
) -> "Lattice":
    """A honeycomb lattice: two sites in each cell of `triangular`, and the origin at a hexagon's centre."""
    return _build_planar_lattice(context, "Honeycomb", [length, width], cell, pbc, neighbors)


@register("lattice", example="kagome(2)")
def kagome(
    context: Context,
    length: int | None = None,
    width: int | None = None,
    *,
    cell: Cell | None = None,
    pbc: Boundaries = True,
    neighbors: int = 1,
) -> "Lattice":
    """A kagome lattice: three sites in each cell of `triangular`, and the origin at a hexagon's centre."""
    return _build_planar_lattice(context, "Kagome", [length, width], cell, pbc, neighbors)


@register("lattice", example="graph([[0, 1], [0, 1, 1]])")
def graph(context: Context, edges: Sequence[Sequence[int]]) -> Multigraph:
    """An oriented multigraph, from its edges [u, v] or [u, v, key]."""
    if len(edges) > MAX_MODES:
        raise context.make_error(f"a graph may have at most {MAX_MODES:,} edges")
    return Multigraph.from_graph(edges)


@register("lattice", example="complete(5)")
def complete(context: Context, n: int) -> Multigraph:
    """The complete graph, with each edge from its lower vertex to its higher one."""
    if not 2 <= n <= MAX_COMPLETE_VERTICES:
        message = f"a complete graph must have from 2 to {MAX_COMPLETE_VERTICES} vertices"
        raise context.make_error(message, argument="n")
    return Multigraph.from_graph(list(itertools.combinations(range(n), 2)))
