"""Optional interfaces through which any Flax model opts in to the fast paths."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int, PyTree, Real

from projdsl.nn.amplitude import Amplitude

type SignedAmplitudes = tuple[Real[Array, "*batch"], Inexact[Array, "*batch"]]
"""log |ψ| and ψ/|ψ|."""


class Changes(NamedTuple):
    """Sparse differences between configurations: entry `modes[..., k]` increases by `deltas[..., k]`.

    Slots with a zero delta are padding, at any position and with any valid mode index. The other slots
    of one change have distinct modes, in any order. A changed configuration is in the Hilbert space.
    """

    modes: Int[Array, "*batch slot"]
    deltas: Real[Array, "*batch slot"]


class ImageChanges(NamedTuple):
    """The `changes` of configurations x, and the maps by which they become changes of their images t·x.

    A change of mode i by δ changes mode `permutations[..., i]` of an image by `signs[..., i]` · δ.
    """

    changes: Changes
    permutations: Int[Array, "batch term mode"]
    signs: Int[Array, "batch term mode"]

    def expand(self) -> Changes:
        """Return the changes `[batch · term, neighbor, slot]` of the images."""
        modes, deltas = self.changes
        indices, shape = modes.reshape(len(modes), 1, -1), (-1, *modes.shape[1:])
        images, signs = (jnp.take_along_axis(table, indices, 2) for table in (self.permutations, self.signs))
        return Changes(images.reshape(shape), (signs * deltas.reshape(indices.shape)).reshape(shape))


class SignedModel(Protocol):
    """A model that returns the sign apart from the modulus, so that real states use real arithmetic."""

    def signed(self, x: Real[Array, "batch mode"]) -> SignedAmplitudes:
        """Return log |ψ(x)| and ψ(x)/|ψ(x)|, for the same ψ as `__call__`."""
        ...


class IncrementalModel(Protocol):
    """A model that evaluates the neighbors of a configuration faster than unrelated configurations."""

    @property
    def max_changed_modes(self) -> int:
        """The largest number of slots in a change that the model accepts."""
        ...

    def create_cache(self, x: Real[Array, "batch mode"]) -> PyTree[Array]:
        """Return the intermediate results at `x` that the other two methods read, in any layout."""
        ...

    def evaluate_changes(self, cache: PyTree[Array], changes: Changes) -> SignedAmplitudes:
        """Return the amplitudes `[batch, neighbor]` after each of the changes `[batch, neighbor, slot]`.

        They are amplitudes, not ratios, and must also be correct where ψ vanishes at the cached `x`.
        """
        ...

    def update_cache(self, cache: PyTree[Array], changes: Changes) -> PyTree[Array]:
        """Return the cache after the changes `[batch, slot]`. A rejected move has only zero deltas."""
        ...


class IncrementalNetwork(NamedTuple):
    """An `IncrementalModel` bound to its variables.

    The optional `sum_changes(cache, changes, weights)` returns the sums `[batch, term]` of the amplitudes
    after `changes`, with `weights` `[batch, term, neighbor]`. The cache is that of the flattened images.
    """

    max_changed_modes: int
    create_cache: Callable[[Array], PyTree[Array]]
    evaluate_changes: Callable[[PyTree[Array], Changes], Amplitude]
    update_cache: Callable[[PyTree[Array], Changes], PyTree[Array]]
    sum_changes: Callable[[PyTree[Array], ImageChanges, Array], Amplitude] | None = None


def apply_changes(x: Real[Array, "*batch mode"], changes: Changes) -> Real[Array, "*batch mode"]:
    """Apply sparse changes to configurations.

    Args:
        x: The configurations.
        changes: The changes, whose batch axes broadcast against those of `x`.

    Returns:
        The changed configurations, with the dtype of `x`.
    """
    modes = jnp.arange(x.shape[-1], dtype=jnp.int32)
    for slot in range(changes.modes.shape[-1]):
        # A mode's difference may not fit in a narrow integer type, although its new value does.
        changed = (x + changes.deltas[..., slot, None]).astype(x.dtype)
        x = jnp.where(modes == changes.modes[..., slot, None], changed, x)
    return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, (*changes.modes.shape[:-1], 1)))


def find_changes(
    old: Real[Array, "*batch mode"], new: Real[Array, "*batch mode"], slot_count: int
) -> Changes:
    """Find the sparse differences between configurations.

    Args:
        old: The configurations before the changes.
        new: The configurations after them. The batch axes broadcast against those of `old`.
        slot_count: The number of slots. Further differences are omitted.

    Returns:
        The changes, in order of increasing mode.
    """
    mode_count = new.shape[-1]
    deltas = new.astype(jnp.float32) - old.astype(jnp.float32)
    candidates = jnp.where(deltas != 0, jnp.arange(mode_count, dtype=jnp.int32), mode_count)
    slots = [candidates.min(axis=-1)]
    for _ in range(slot_count - 1):
        slots.append(jnp.where(candidates > slots[-1][..., None], candidates, mode_count).min(axis=-1))
    modes = jnp.stack(slots, axis=-1)
    is_used = modes < mode_count
    modes = jnp.where(is_used, modes, 0)
    return Changes(modes, jnp.where(is_used, jnp.take_along_axis(deltas, modes, axis=-1), 0))
