"""Tiled evaluation of batched functions, which bounds memory and keeps intermediates in cache."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from projdsl.execution import get_execution_config


def get_tile_rows(mode_count: int) -> int:
    """Return the number of configurations of `mode_count` modes to pass to a network in one call."""
    return get_execution_config().get_tile_rows(mode_count)


def get_shard_count() -> int:
    """Return the number of devices that a batch is sharded over, which is 1 inside `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in mesh.axis_names if axis not in mesh.manual_axes)


def split_evenly(count: int, max_size: int) -> tuple[int, int]:
    """Return a tile count, and a tile size of at most `max_size`, that cover `count` with little padding."""
    minimum = -(-count // max_size)
    tile_count = next((n for n in range(minimum, minimum * 3 // 2 + 1) if count % n == 0), minimum)
    return tile_count, -(-count // tile_count)


def map_in_tiles(
    function: Callable[[PyTree[Array]], PyTree[Array]], rows: PyTree[Array], max_size: int
) -> PyTree[Array]:
    """Compute `function(rows)` in a loop whose iterations are rematerialised for gradients.

    Args:
        function: Maps each row, along the first axis of every array, independently of the others.
        rows: The inputs.
        max_size: The maximum number of rows in one call on one device.

    Returns:
        The outputs for all rows.
    """
    row_count = len(jax.tree.leaves(rows)[0])
    shard_count = get_shard_count() if row_count % get_shard_count() == 0 else 1
    shard_size = row_count // shard_count
    if shard_size <= max_size:
        return function(rows)
    tile_count, size = split_evenly(shard_size, max_size)

    # Every tile takes rows from every device, so the loop never gathers a sharded batch.
    def split_into_tiles(x: Array) -> Array:
        row_shape = x.shape[1:]
        x = x.reshape(shard_count, shard_size, *row_shape)
        if tile_count * size > shard_size:
            x = jnp.concatenate([x, x[:, : tile_count * size - shard_size]], axis=1)
        return lax.collapse(x.reshape(shard_count, tile_count, size, *row_shape).swapaxes(0, 1), 1, 3)

    def join_tiles(y: Array) -> Array:
        y = lax.collapse(y.reshape(tile_count, shard_count, size, *y.shape[2:]).swapaxes(0, 1), 1, 3)
        return lax.collapse(y[:, :shard_size], 0, 2)

    tiles = jax.tree.map(split_into_tiles, rows)
    return jax.tree.map(join_tiles, lax.map(jax.checkpoint(function, prevent_cse=False), tiles))


@jax.jit
def replicate_array(arrays: PyTree[Array]) -> PyTree[Array]:
    """Return a copy of `arrays` on every device, which every process can read."""
    if jax.sharding.get_abstract_mesh().empty:
        return arrays
    return lax.with_sharding_constraint(arrays, jax.sharding.PartitionSpec())
