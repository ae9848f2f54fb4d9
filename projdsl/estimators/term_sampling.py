"""Unbiased estimates of a group sum from a subset of its terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

_UNIFORM_FRACTION = 0.1
"""Added to each relative modulus, in units of their mean: Hψ need not vanish where ψ does."""
_CAP_ITERATIONS = 8


class TermSelection(NamedTuple):
    """Σ_t y_t is estimated by Σ_k y[indices[k]] · inverse_probabilities[k]."""

    indices: Int[Array, "batch draw"]
    inverse_probabilities: Float[Array, "batch draw"]


def select_terms(
    offsets: Float[Array, " batch"], log_moduli: Float[Array, "batch term"], count: int
) -> TermSelection:
    """Draw terms by systematic sampling, with probabilities that grow with their moduli.

    Args:
        offsets: One uniform random number in [0, 1) for each row.
        log_moduli: log |a_t| for each term of each row's sum.
        count: The number of terms to draw for each row, at most the number of terms.

    Returns:
        The drawn terms. Inclusion probabilities are proportional to |a_t| + 0.1 mean|a|, capped at 1.
    """
    moduli = jnp.exp(log_moduli - log_moduli.max(axis=1, keepdims=True)).astype(float)
    scores = moduli + _UNIFORM_FRACTION * moduli.mean(axis=1, keepdims=True)

    def cap_and_rescale(_: int, probabilities: Array) -> Array:
        is_capped = probabilities >= 1
        free_total = jnp.where(is_capped, 0, probabilities).sum(axis=1, keepdims=True)
        scale = (count - is_capped.sum(axis=1, keepdims=True)) / jnp.where(free_total > 0, free_total, 1)
        return jnp.where(is_capped, 1, scale * probabilities)

    # A value that is still above 1 is an expected number of draws, so the estimate stays unbiased.
    probabilities = count * scores / scores.sum(axis=1, keepdims=True)
    probabilities = jax.lax.fori_loop(0, _CAP_ITERATIONS, cap_and_rescale, probabilities)
    positions = offsets[:, None] + jnp.arange(count)
    # In the group's own order, a regular stride could select the elements of one coset only.
    order = np.random.default_rng(0).permutation(log_moduli.shape[1])
    edges = jnp.cumsum(probabilities[:, order], axis=1)[:, :-1]
    ranks = jax.vmap(lambda row, values: jnp.searchsorted(row, values, side="right"))(edges, positions)
    indices = jnp.asarray(order)[ranks]
    return TermSelection(indices, 1 / jnp.take_along_axis(probabilities, indices, axis=1))


def estimate_sum(
    values: Inexact[Array, "batch draw"], selection: TermSelection
) -> tuple[Inexact[Array, " batch"], Float[Array, " batch"]]:
    """Return the estimate of each row's sum from `values` at the drawn terms, and its approximate variance.

    The variance is Hájek's approximation for a sample of fixed size, to which certain terms add nothing.
    """
    scaled = values * selection.inverse_probabilities
    exclusion = jnp.maximum(1 - 1 / selection.inverse_probabilities, 0)
    total = exclusion.sum(axis=1, keepdims=True)
    weights = exclusion / jnp.where(total > 0, total, 1)
    residuals = scaled - (weights * scaled).sum(axis=1, keepdims=True)
    freedom = 1 - (weights**2).sum(axis=1)
    variance = (exclusion * abs(residuals) ** 2).sum(axis=1) / jnp.where(freedom > 0, freedom, 1)
    return scaled.sum(axis=1), variance
