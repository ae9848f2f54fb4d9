"""Helpers for `jax.distributed`: every process computes, and process 0 writes the files."""

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree


def is_writer() -> bool:
    """Whether this process writes the output directory."""
    return jax.process_index() == 0


def all_reduce_any(*flags: bool) -> list[bool]:
    """The logical OR of each flag over all processes. The call is also a barrier."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


def broadcast_number(value: float) -> float:
    """The writer process's `value`, on every process."""
    return value if jax.process_count() == 1 else float(multihost_utils.broadcast_one_to_all(value))


def copy_to_host(tree: PyTree) -> PyTree:
    """Gather every array of `tree` into a NumPy array. Every process must make the call."""

    def gather_leaf(leaf: jax.Array | np.ndarray) -> np.ndarray:
        if _is_prng_key(leaf):
            leaf = jax.random.key_data(leaf)
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        return np.asarray(leaf)

    return jax.tree.map(gather_leaf, tree)


def restore_array(template: PyTree, values: np.ndarray) -> PyTree:
    """Invert `copy_to_host` for one leaf: `values` with the type and the sharding of `template`."""
    if _is_prng_key(template):
        data = restore_array(jax.random.key_data(template), values)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(template))
    if not isinstance(template, jax.Array):
        return values if isinstance(template, np.ndarray) else values.item()
    if not template.committed:
        return jax.device_put(values)
    return jax.make_array_from_callback(values.shape, template.sharding, values.__getitem__)


def _is_prng_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
