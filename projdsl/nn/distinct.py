"""Evaluation of a network on the required rows of a batch only, and once for each orbit among them.

All shapes are static and only the trip count of a loop varies, so a change in the data never recompiles.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Real

from projdsl.nn import orbits
from projdsl.nn.amplitude import Amplitude, Network
from projdsl.nn.tiles import get_tile_rows
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.sector import Terms

_MIN_PASSES_TO_DEDUPLICATE = 4
_MIN_TILE_ROWS = 8
_DEDUPLICATING_TILE_ROWS = 4096
_FIBONACCI_MULTIPLIER = np.uint32(0x9E3779B1)


def evaluate_distinct(
    network: Network,
    x: Real[Array, "batch mode"],
    needed: Bool[Array, " batch"],
    subspace: Subspace,
    passes: int,
    *,
    differentiable: bool = False,
    network_deduplicates: bool = False,
) -> Amplitude:
    """Evaluate `network` on the needed rows of `x`, with one evaluation for equivalent rows.

    Args:
        network: A wave function that lies in `subspace`.
        x: The configurations. The network must be finite at row 0, which fills incomplete tiles.
        needed: Which rows to evaluate. The result is arbitrary but finite in the others.
        subspace: Its group defines the equivalence of rows.
        passes: The cost of one amplitude of `network`.
        differentiable: Whether to use a loop that supports reverse-mode differentiation.
        network_deduplicates: Whether `network` shares evaluations within a batch, and so needs large tiles.

    Returns:
        One amplitude for each row of `x`.
    """
    tile_size = max(_MIN_TILE_ROWS, get_tile_rows(subspace.space.size) // passes)
    tile_size = _DEDUPLICATING_TILE_ROWS if network_deduplicates else tile_size
    terms = _select_equivalence_terms(subspace, passes)
    if terms is None:
        return map_where(network, x, needed, tile_size, differentiable=differentiable)
    representatives = map_where(
        functools.partial(orbits.find_representatives, terms), x, needed, orbits.get_search_tile_size(terms)
    )
    owner = _find_equal_rows(representatives.code, needed)
    is_owner = needed & (owner == jnp.arange(len(x)))
    psi = map_where(
        network, representatives.configuration, is_owner, tile_size, differentiable=differentiable
    )
    psi = jax.tree.map(lambda part: part[owner], psi)
    return psi if terms.positive else psi.times(representatives.factor)


def _select_equivalence_terms(subspace: Subspace, passes: int) -> Terms | None:
    """Return the elements under which rows share an evaluation, or None if searching costs too much."""
    if passes < _MIN_PASSES_TO_DEDUPLICATE:
        return None
    is_search_cheap = subspace.sector.one_dimensional and len(subspace.sector.terms) <= 2 * passes
    return (subspace if is_search_cheap else Subspace.from_space(subspace.space)).sector.terms


def pack_indices(
    needed: Bool[Array, " row"], length: int
) -> tuple[Int[Array, " length"], Int[Array, " row"]]:
    """Return the indices of the needed rows, padded with 0 to `length`, and each row's index among them."""
    packed_index = jnp.cumsum(needed, dtype="int32") - 1
    targets = jnp.where(needed, packed_index, length)
    rows = jnp.arange(len(needed), dtype="int32")
    return jnp.zeros(length, "int32").at[targets].set(rows, mode="drop"), packed_index


def map_where(
    function: Callable[[Array], PyTree[Array]],
    x: Array,
    needed: Bool[Array, " batch"],
    tile_size: int,
    *,
    differentiable: bool = False,
) -> PyTree[Array]:
    """Apply `function` to the needed rows of `x`, `tile_size` at a time. Other result rows are arbitrary."""
    tile_size = min(tile_size, len(x))
    max_tile_count = -(-len(x) // tile_size)
    source_rows, packed_index = pack_indices(needed, max_tile_count * tile_size)
    tiles = source_rows.reshape(max_tile_count, tile_size)
    tile_count = jnp.maximum(packed_index[-1], 0) // tile_size + 1
    empty_tile = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, x[:tile_size]))

    def evaluate_tile(index: Array) -> PyTree[Array]:
        # The barrier keeps the work out of the loop's in-place write, where XLA would not vectorise it.
        return lax.optimization_barrier(function(x[tiles[index]]))

    def evaluate_if_needed(index: Array) -> PyTree[Array]:
        return lax.cond(index < tile_count, evaluate_tile, lambda _: empty_tile, index)

    def store_tile(index: Array, results: PyTree[Array]) -> PyTree[Array]:
        return jax.tree.map(lambda result, tile: result.at[index].set(tile), results, evaluate_tile(index))

    if differentiable:
        results = lax.map(jax.checkpoint(evaluate_if_needed, prevent_cse=False), jnp.arange(max_tile_count))
    else:
        empty = jax.tree.map(lambda tile: jnp.zeros((max_tile_count, *tile.shape), tile.dtype), empty_tile)
        results = lax.fori_loop(0, tile_count, store_tile, empty)
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[jnp.maximum(packed_index, 0)], results)


def _find_equal_rows(codes: Float[Array, "row word"], needed: Bool[Array, " row"]) -> Int[Array, " row"]:
    """Return the index of an equal needed row for each row. A hash collision only costs an evaluation."""
    rows, bit_count = jnp.arange(len(codes), dtype="int32"), len(codes).bit_length() + 1
    words = lax.bitcast_convert_type(codes, jnp.uint32).reshape(len(codes), -1)
    odd_multipliers = (np.random.default_rng(0).integers(2**31, size=words.shape[1]) * 2 + 1).astype("uint32")
    hashes = (words ^ (words >> 15)) * odd_multipliers
    hashes = (hashes ^ (hashes >> 13)).sum(axis=1, dtype="uint32") * _FIBONACCI_MULTIPLIER
    slot = (hashes >> (32 - bit_count)).astype("int32")
    table = jnp.full(2**bit_count, len(codes) - 1, "int32")
    owner = table.at[jnp.where(needed, slot, 2**bit_count)].min(rows, mode="drop")[slot]
    return jnp.where((codes[owner] == codes).all(axis=1), owner, rows)
