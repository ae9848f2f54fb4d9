"""Importance samples that reach the configurations at which an amplitude is about to change sign.

Samples of |ψ|² omit the configurations near a node, but their share of the gradient, ∂ψ* Hψ, does not
vanish there. Without it, an optimisation that has to change signs stops where an amplitude reaches zero.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Real
from netket.vqs import MCState

from projdsl.execution import limit_chunk_size
from projdsl.symmetry.space import Space
from projdsl.vqs.netket_internals import set_samples

_MAX_LOG_RATIO = 10.0  # excludes exact zeros, and amplitudes that are rounding error

type Samples = Real[Array, "chain sample mode"]


def blur_samples(state: MCState, probability: float, seed: int) -> Float[Array, " sample"]:
    """Swap two random sites in some of the current samples of a state, without reading from the device.

    For a given pair of sites the swap T is an involution, so a sample x has the density
    (1 − q) |ψ(x)|² + q |ψ(Tx)|², and its weight needs one more amplitude.

    Args:
        state: The state, whose samples are replaced until its next reset. Its chains are not changed.
        probability: The probability q of each swap, below 1.
        seed: Selects the sites and the samples.

    Returns:
        Weights that sum to 1, under which the new samples represent |ψ|².
    """
    samples = state.samples
    original, swapped, uniforms = _propose_swaps(Space.from_hilbert(state.hilbert), samples, seed)
    with limit_chunk_size(state.chunk_size):
        logs, swapped_logs = state.log_value(original), state.log_value(swapped)
    blurred, weights = _select_samples(samples, swapped, logs, swapped_logs, uniforms, probability)
    set_samples(state, blurred)
    return weights


@functools.partial(jax.jit, static_argnums=0)
def _propose_swaps(space: Space, samples: Samples, seed: int) -> tuple[Array, Array, Float[Array, " row"]]:
    """Swap two sites with different contents, unless that leaves `space`. The reverse is as probable.

    Returns:
        The samples as rows, the swapped rows, and a uniform random number for each row.
    """
    rows = samples.reshape(-1, space.size)
    blocks = rows.reshape(len(rows), -1, space.n_sites)
    numbers = jax.random.uniform(jax.random.key(seed), (3, len(rows), 1, space.n_sites), "float32")

    def select_site(scores: Array) -> tuple[Array, Array]:
        is_selected = jnp.arange(space.n_sites) == scores.argmax(axis=-1, keepdims=True)
        return is_selected, (blocks * is_selected).sum(axis=-1, keepdims=True, dtype=blocks.dtype)

    is_first, first = select_site(numbers[0])
    is_second, second = select_site(numbers[1] + (blocks != first).any(axis=1, keepdims=True))
    swapped = jnp.where(is_first, second, jnp.where(is_second, first, blocks)).reshape(rows.shape)
    is_inside = space.contains(space.to_levels(swapped))
    return rows, jnp.where(is_inside[:, None], swapped, rows), numbers[2, :, 0, 0]


@jax.jit
def _select_samples(
    samples: Samples,
    swapped: Real[Array, "row mode"],
    logs: Inexact[Array, " row"],
    swapped_logs: Inexact[Array, " row"],
    uniforms: Float[Array, " row"],
    probability: float,
) -> tuple[Samples, Float[Array, " row"]]:
    log_ratios = (swapped_logs.real - logs.real).astype(float)
    is_allowed = jnp.abs(log_ratios) < _MAX_LOG_RATIO  # symmetric under the swap
    is_swapped = is_allowed & (uniforms < probability)
    partner_log_ratios = jnp.where(is_swapped, -log_ratios, jnp.where(is_allowed, log_ratios, 0))
    weights = 1 / (1 - probability + probability * jnp.exp(2 * partner_log_ratios))
    blurred = jnp.where(is_swapped.reshape(*samples.shape[:-1], 1), swapped.reshape(samples.shape), samples)
    return blurred, weights / weights.sum()
