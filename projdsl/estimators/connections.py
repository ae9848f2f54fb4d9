"""The rows of an operator at a batch of samples, restricted to the support of a state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import netket as nk
from jaxtyping import Array, Bool, Inexact, Real

from projdsl.nn.tiles import get_tile_rows, map_in_tiles
from projdsl.plan.subspace import Subspace

_MASK_TILE_SCALE = 8


class Connections(NamedTuple):
    """The matrix elements ⟨σ|O|σ′⟩ that contribute to local values.

    Attributes:
        samples: The configurations σ.
        diagonal: ⟨σ|O|σ⟩.
        neighbors: The configurations σ′, padded.
        elements: ⟨σ|O|σ′⟩ where `is_needed`, and 0 elsewhere.
        is_needed: Whether σ′ differs from σ, has a non-zero element, and can have a non-zero amplitude.
    """

    samples: Real[Array, "batch mode"]
    diagonal: Inexact[Array, " batch"]
    neighbors: Real[Array, "batch neighbor mode"]
    elements: Inexact[Array, "batch neighbor"]
    is_needed: Bool[Array, "batch neighbor"]


def is_traceable(operator: nk.operator.AbstractOperator) -> bool:
    """Return whether `operator` is a pytree whose rows have a fixed width, so that `jit` accepts it."""
    try:
        # The first access builds and stores the operator's tables, which must not be tracers.
        with jax.ensure_compile_time_eval():
            return (
                isinstance(operator, nk.operator.DiscreteJaxOperator) and operator.max_conn_size is not None
            )
    except NotImplementedError:
        return False


def filter_connections(
    subspace: Subspace,
    samples: Real[Array, "batch mode"],
    neighbors: Real[Array, "batch neighbor mode"],
    elements: Inexact[Array, "batch neighbor"],
) -> Connections:
    """Separate the diagonal of `get_conn_padded`'s result, and drop neighbors outside `subspace`."""
    space = subspace.space
    neighbors = neighbors.astype(samples.dtype)
    is_diagonal = (neighbors == samples[:, None]).all(axis=-1)

    def is_in_support(x: Array) -> Array:
        levels = space.to_levels(x)
        is_kept = space.contains(levels)
        for mask in subspace.masks:
            is_kept &= mask.is_satisfied(levels)
        return is_kept

    is_needed = (elements != 0) & ~is_diagonal
    if subspace.masks or space.constrained:
        rows, tile_size = neighbors.reshape(-1, space.size), _MASK_TILE_SCALE * get_tile_rows(space.size)
        is_needed &= map_in_tiles(is_in_support, rows, tile_size).reshape(elements.shape)
    diagonal = jnp.where(is_diagonal, elements, 0).sum(axis=1)
    return Connections(samples, diagonal, neighbors, jnp.where(is_needed, elements, 0), is_needed)
