"""Products of hyperbolic cosines over the first axis, in operations that XLA vectorizes.

XLA computes a complex logarithm, a sine or a cosine one number at a time. A product needs at most one
logarithm for many factors, and polynomials run in vector registers.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float

type _Rows = Float[Array, "unit batch"]
type _Arrays = tuple[Array, ...]

_PI_HIGH_BITS = 201 / 64  # has 8 significant bits, so its small multiples are exact
_TAYLOR_TERM_COUNTS = {32: 7, 64: 11}  # by bit width, to reach the rounding error at π/2
_PREFERRED_FAN_INS = (6, 5, 4, 3, 7, 8, 2)


def compute_cos_sin(angle: Float[Array, "*shape"]) -> tuple[Array, Array]:
    """Return the cosine and sine of `angle`. Like the exact cosine of a float, the cosine is never zero."""
    info = jnp.finfo(angle.dtype)
    half_turns = jnp.floor(angle * (1 / np.pi) + 0.5)
    reduced = angle - half_turns * _PI_HIGH_BITS - half_turns * (np.pi - _PI_HIGH_BITS)
    # Above 1/eps the angle has no significant digit, and the reduction can leave the series' range.
    reduced = jnp.where(abs(reduced) > 2, 0, reduced)
    sign = 1 - 2 * (half_turns - 2 * jnp.floor(half_turns / 2))
    square, cos, sin = reduced * reduced, jnp.zeros_like(angle), jnp.zeros_like(angle)
    for n in reversed(range(_TAYLOR_TERM_COUNTS[info.bits])):
        cos = cos * square + (-1) ** n / math.factorial(2 * n)
        sin = sin * square + (-1) ** n / math.factorial(2 * n + 1)
    return sign * (cos + jnp.where(cos == 0, info.eps / 4, 0)), sign * reduced * sin


def _reduce_rows_once(
    arrays: _Arrays,
    combine: Callable[[_Arrays, _Arrays], _Arrays],
    identity: tuple[int, ...],
    max_fan_in: int,
) -> _Arrays:
    """Combine up to `max_fan_in` rows into each output row. XLA's own reduction over axis 0 is slow."""
    row_count = len(arrays[0])
    divisors = (n for n in _PREFERRED_FAN_INS if n <= max_fan_in and row_count % n == 0)
    fan_in = next(divisors, min(row_count, max_fan_in, 4))
    size = -(-row_count // fan_in)
    padding = ((0, size * fan_in - row_count), (0, 0))
    arrays = tuple(jnp.pad(a, padding, constant_values=v) for a, v in zip(arrays, identity, strict=True))
    result = tuple(a[:size] for a in arrays)
    for start in range(size, size * fan_in, size):
        result = combine(result, tuple(a[start : start + size] for a in arrays))
    return result


def sum_rows(rows: _Rows) -> Float[Array, " batch"]:
    """Return `rows.sum(axis=0)`."""
    while len(rows) > 1:
        (rows,) = _reduce_rows_once((rows,), lambda a, b: (a[0] + b[0],), (0,), max(_PREFERRED_FAN_INS))
    return rows[0]


@jax.custom_jvp
def sum_log_cosh(theta: _Rows) -> Float[Array, " batch"]:
    """Return Σ log cosh(`theta`) over the first axis, for real `theta`."""
    factors = 0.5 + 0.5 * jnp.exp(-2 * abs(theta))
    # Each factor is at least 1/2, so this many cannot underflow.
    max_fan_in = jnp.finfo(theta.dtype).maxexp // 2
    while len(factors) > 1 and max_fan_in > 1:
        (products,) = _reduce_rows_once((factors,), lambda a, b: (a[0] * b[0],), (1,), max_fan_in)
        factors, max_fan_in = products, max_fan_in // -(-len(factors) // len(products))
    return sum_rows(abs(theta)) + sum_rows(jnp.log(factors))


sum_log_cosh.defjvps(lambda tangent, _, theta: (jnp.tanh(theta) * tangent).sum(axis=0))


def _multiply_complex(a: _Arrays, b: _Arrays) -> tuple[Array, Array]:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def split_exponent(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Return e·log 2, x/2ᵉ and y/2ᵉ, where e is the binary exponent of max(|x|, |y|)."""
    info = jnp.finfo(x.dtype)
    bias = info.maxexp - 1
    exponent = lax.bitcast_convert_type(jnp.maximum(abs(x), abs(y)), f"int{info.bits}") >> info.nmant
    scale = lax.bitcast_convert_type((2 * bias - exponent) << info.nmant, x.dtype)
    return (exponent.astype("int32") - bias).astype(x.dtype) * math.log(2), x * scale, y * scale


def _compute_scaled_cosh_sinh(real: _Rows, imaginary: _Rows) -> _Arrays:
    """Return cosh and sinh of `real`, both divided by exp |real|, and cos and sin of `imaginary`."""
    # With the barrier every use reads the same rounded values, which matters where a factor nearly vanishes.
    decay, cos, sin = lax.optimization_barrier((0.5 * jnp.exp(-2 * abs(real)), *compute_cos_sin(imaginary)))
    return 0.5 + decay, jnp.where(real < 0, decay - 0.5, 0.5 - decay), cos, sin


def _multiply_factors(real: _Rows, cosh: _Rows, sinh: _Rows, cos: _Rows, sin: _Rows) -> tuple[Array, Array]:
    # A factor is no smaller than about eps, so a product of this many cannot underflow.
    info = jnp.finfo(real.dtype)
    max_fan_in = info.maxexp // (info.nmant + 4)
    log, x, y = sum_rows(abs(real)), cosh * cos, sinh * sin
    while len(x) > 1:
        products = lax.optimization_barrier(_reduce_rows_once((x, y), _multiply_complex, (1, 0), max_fan_in))
        log_scales, x, y = split_exponent(*products)
        log += sum_rows(log_scales)
    return log, lax.complex(x[0], y[0])


@jax.custom_jvp
def multiply_cosh(real: _Rows, imaginary: _Rows) -> tuple[Float[Array, " batch"], Complex[Array, " batch"]]:
    """Return `(log, factor)` with Π cosh(`real` + i·`imaginary`) = factor · exp(log), over the first axis."""
    return _multiply_factors(real, *_compute_scaled_cosh_sinh(real, imaginary))


@multiply_cosh.defjvp
def _differentiate_cosh_product(
    primals: _Arrays, tangents: _Arrays
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    cosh, sinh, cos, sin = _compute_scaled_cosh_sinh(*primals)
    log, factor = multiply_cosh(*primals)
    inverse_norm = 1 / ((cosh * cos) ** 2 + (sinh * sin) ** 2)
    tanh = cosh * sinh * inverse_norm, cos * sin * (cosh**2 - sinh**2) * inverse_norm
    log_tangent, phase_tangent = (part.sum(axis=0) for part in _multiply_complex(tanh, tangents))
    return (log, factor), (log_tangent, factor * lax.complex(jnp.zeros_like(log), phase_tangent))
