"""Amplitudes as a logarithm and a factor, with a finite logarithm for zero."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LOG_ZERO = -1e30
"""log ψ of an exact zero. With −inf, Metropolis ratios and gradients would be NaN there."""

LOG_ZERO_THRESHOLD = -1e15
"""Logarithms up to this value are zeros. The margin allows a custom stage to scale `LOG_ZERO`."""


def is_log_zero[ArrayType: (Array, np.ndarray)](log_psi: ArrayType) -> ArrayType:
    """Return whether each log-amplitude represents zero. NaN does not, so that it propagates."""
    return log_psi.real <= LOG_ZERO_THRESHOLD


class Amplitude(NamedTuple):
    """ψ = factor · exp(log). Keeping a sign apart from the logarithm keeps real states in real arithmetic."""

    log: Array
    factor: Array | None = None

    @property
    def real_dtype(self) -> jnp.dtype:
        return self.log.real.dtype

    @property
    def is_real(self) -> bool:
        return not jnp.iscomplexobj(self.log) and (self.factor is None or not jnp.iscomplexobj(self.factor))

    @property
    def is_nonzero(self) -> Array:
        """Whether each amplitude differs from zero. A NaN does."""
        is_zero = is_log_zero(self.log)
        return ~(is_zero if self.factor is None else is_zero | (self.factor == 0))

    def times(self, factor: Array) -> "Amplitude":
        """Return ψ · `factor`, in the precision of ψ."""
        factor = factor.astype(jnp.result_type(self.real_dtype, 1j if jnp.iscomplexobj(factor) else 1.0))
        return Amplitude(self.log, factor if self.factor is None else self.factor * factor)

    def where(self, keep: Array, log: float = LOG_ZERO) -> "Amplitude":
        """Return ψ where `keep` is true, and the log-amplitude `log` elsewhere."""
        return Amplitude(
            jnp.where(keep, self.log, log), None if self.factor is None else jnp.where(keep, self.factor, 1)
        )

    def reshape(self, shape: tuple[int, ...]) -> "Amplitude":
        """Return the same amplitudes in an array of `shape`."""
        return Amplitude(self.log.reshape(shape), None if self.factor is None else self.factor.reshape(shape))

    def to_linear(self, log_scale: Array) -> Array:
        """Return ψ / exp(`log_scale`), which is 0 at zeros."""
        magnitude = jnp.exp(self.log - log_scale)
        return magnitude if self.factor is None else magnitude * self.factor

    def modulus(self) -> Array:
        """Return log |ψ|, which is `LOG_ZERO` at zeros."""
        safe = self.where(self.is_nonzero)
        return safe.log.real if safe.factor is None else safe.log.real + jnp.log(jnp.abs(safe.factor))

    def phase(self) -> Array:
        """Return arg ψ, which is 0 at zeros."""
        safe = self.where(self.is_nonzero)
        if safe.factor is None:
            return safe.log.imag
        if jnp.iscomplexobj(safe.factor):
            return safe.log.imag + jnp.angle(safe.factor / lax.stop_gradient(jnp.abs(safe.factor)))
        return safe.log.imag + jnp.where(safe.factor < 0, jnp.pi, 0).astype(self.real_dtype)

    def to_log(self) -> Array:
        """Return log ψ: complex, at the network's precision, unless ψ is known to be positive."""
        if self.factor is None and self.is_real:
            return self.modulus()
        return lax.complex(self.modulus(), self.phase())


type Network = Callable[[Array], Amplitude]
"""A pure function from a batch of configurations to their amplitudes."""


def compute_weighted_sum(
    terms: Amplitude,
    coefficients: Array,
    *,
    positive: bool,
    largest: Callable[[Array], Array] = lambda x: x.max(axis=-1, keepdims=True),
    total: Callable[[Array], Array] = lambda x: x.sum(axis=-1, keepdims=True),
) -> Amplitude:
    """Compute Σ coefficients · terms without overflow.

    Args:
        terms: The amplitudes.
        coefficients: Their weights.
        positive: Whether all coefficients are positive, so that positive terms need no factor.
        largest: The maximum over the terms of one sum. By default that is the last axis.
        total: The sum over the same terms.

    Returns:
        The sums, by default with a last axis of length 1.
    """
    is_nonzero = ~is_log_zero(terms.log)
    shift = lax.stop_gradient(largest(jnp.where(is_nonzero, terms.log.real, LOG_ZERO)))
    # Both sides are guarded: the gradient of a branch that is not taken can still be NaN.
    scaled = jnp.where(is_nonzero, jnp.exp(jnp.where(is_nonzero, terms.log - shift, 0)), 0)
    factor = terms.times(coefficients).factor
    assert factor is not None
    result = total(scaled * factor)
    if positive and terms.factor is None and terms.is_real:
        return Amplitude(shift + jnp.log(jnp.where(result == 0, 1, result))).where(result != 0)
    return Amplitude(shift, result)
