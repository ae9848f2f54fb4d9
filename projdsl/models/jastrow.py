"""The Jastrow factor exp(-½ xᵀ v x), with x = 2n - 1, and its change under sparse updates."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Inexact, Real

from projdsl.nn.determinant import SignedLog, multiply_matrices
from projdsl.nn.protocols import Changes, SignedAmplitudes

type Couplings = Inexact[Array, "mode mode"]


class JastrowCache(NamedTuple):
    """The exponent at a configuration, and its derivative with respect to the occupations n."""

    exponent: Inexact[Array, " batch"]
    gradient: Inexact[Array, "batch mode"]


def compute_exponent(couplings: Couplings, x: Real[Array, "batch mode"]) -> Inexact[Array, " batch"]:
    """Return -½ xᵀ v x."""
    return -0.5 * (x * multiply_matrices(x, couplings)).sum(-1)


def create_jastrow_cache(couplings: Couplings, x: Real[Array, "batch mode"]) -> JastrowCache:
    """Return the exponent and its gradient at `x`."""
    gradient = -multiply_matrices(x, couplings + couplings.T)
    return JastrowCache(0.25 * (x * gradient).sum(-1), gradient)


def compute_changed_exponents(
    couplings: Couplings, cache: JastrowCache, changes: Changes
) -> Inexact[Array, "batch neighbor"]:
    """Update the exponent for sparse changes.

    Args:
        couplings: v.
        cache: The exponent and its gradient before the changes.
        changes: The changes, as `[batch, neighbor, slot]`.

    Returns:
        The exponent after each change.
    """
    modes = jnp.unstack(changes.modes, axis=-1)
    deltas = jnp.unstack(changes.deltas.astype(couplings.real.dtype), axis=-1)
    exponent = cache.exponent[:, None]
    for mode, delta in zip(modes, deltas, strict=True):
        slope = jnp.take_along_axis(cache.gradient, mode, axis=1, mode="clip")
        for other_mode, other_delta in zip(modes, deltas, strict=True):
            slope -= 2 * other_delta * jnp.take(couplings, mode * len(couplings) + other_mode, mode="clip")
        exponent += delta * slope
    return exponent


def apply_jastrow_factor(determinant: SignedLog, exponent: Array) -> SignedAmplitudes:
    """Return the amplitudes `determinant * exp(exponent)`."""
    sign = determinant.sign * jnp.exp(1j * exponent.imag) if jnp.iscomplexobj(exponent) else determinant.sign
    return determinant.logabsdet + exponent.real, sign
