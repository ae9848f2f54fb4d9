"""A double-precision tanh with half the dependent operations of XLA's, and the same accuracy."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float64

_SATURATION = 20.0
"""From here on, tanh rounds to 1."""
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023


@jax.custom_jvp
def compute_tanh(x: Float64[Array, "*shape"]) -> Float64[Array, "*shape"]:
    """Return tanh(n·ln 2/2 + r), by the addition theorem and a Padé approximant of tanh r."""
    x = jnp.clip(x, -_SATURATION, _SATURATION)
    n = lax.round(x * (2 / math.log(2)), lax.RoundingMethod.TO_NEAREST_EVEN)
    r = x - n * (math.log(2) / 2)
    # The addition leaves the biased exponent of 2ⁿ in the lowest bits.
    biased = lax.bitcast_convert_type(n + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS), "int64")
    power = lax.bitcast_convert_type(biased << _MANTISSA_BITS, x.dtype)
    square = r * r
    numerator = r * (10395 + square * (1260 + 21 * square))
    denominator = 10395 + square * (4725 + square * (210 + square))
    sinh, cosh = power - 1, power + 1
    return (sinh * denominator + cosh * numerator) / (cosh * denominator + sinh * numerator)


compute_tanh.defjvps(lambda tangent, result, _: tangent * (1 - result) * (1 + result))
