"""Batched determinants and inverses, with derivatives that stay correct at singular matrices.

On a CPU, a Numba kernel eliminates one matrix per SIMD lane. `accelerator_determinant` serves the others.
Both first scale the rows and the columns by powers of two, and replace a zero pivot by eps^1.5. The
logarithm is then finite and determinant times inverse is the adjugate, so that a sum of determinants
has the correct gradient where one of them vanishes.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Inexact, Real

from projdsl.execution import get_execution_config
from projdsl.nn.accelerator_determinant import factorize_on_accelerator
from projdsl.nn.kernels import elimination, simd
from projdsl.nn.kernels.ffi import Buffer, call_kernel

type Matrices = Inexact[Array, "*batch size size"]


class SignedLog(NamedTuple):
    """A determinant as `sign * exp(logabsdet)`, with `abs(sign) == 1`."""

    sign: Inexact[Array, "*batch"]
    logabsdet: Real[Array, "*batch"]


def slogdet(a: ArrayLike) -> SignedLog:
    """Compute `jnp.linalg.slogdet`, except that a singular matrix has a negligible nonzero determinant.

    Args:
        a: Matrices of shape `[..., n, n]`. Integers and half precision are promoted.

    Returns:
        The signs and the logarithms of the moduli, each of shape `[...]`.

    Raises:
        ValueError: If the last two axes of `a` are not square.
    """
    a = jnp.asarray(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"slogdet needs square matrices, of shape [..., n, n], not {a.shape}")
    a = a.astype(jnp.promote_types(jnp.result_type(a, 1.0), jnp.float32))
    if a.size == 0:
        return SignedLog(jnp.ones(a.shape[:-2], a.dtype), jnp.zeros(a.shape[:-2], a.real.dtype))
    return _compute_slogdet(a)


def multiply_matrices(left: ArrayLike, right: ArrayLike) -> Array:
    """Return `left @ right` at full precision. A GPU's default rounds the factors to 10 bits."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def convert_to_signed_log(mantissa: Array, exponent: Array) -> SignedLog:
    """Convert a kernel's determinant, `mantissa * 2**exponent`."""
    modulus = jnp.abs(mantissa)
    return SignedLog(mantissa / modulus, jnp.log(modulus) + math.log(2) * exponent)


def compute_slogdet_tangent(determinant: SignedLog, log_tangent: Array) -> SignedLog:
    """Return the tangent of `determinant`, given the tangent of its complex logarithm."""
    sign = determinant.sign
    sign_tangent = 1j * log_tangent.imag * sign if jnp.iscomplexobj(sign) else jnp.zeros_like(sign)
    return SignedLog(sign_tangent, log_tangent.real)


@jax.custom_jvp
def _compute_slogdet(a: Matrices) -> SignedLog:
    return _factorize(a, needs_inverse=False)[0]


@_compute_slogdet.defjvp
def _differentiate_slogdet(
    primals: tuple[Matrices], tangents: tuple[Matrices]
) -> tuple[SignedLog, SignedLog]:
    determinant, inverse = invert_matrices(*primals)
    return determinant, compute_slogdet_tangent(determinant, (inverse.mT * tangents[0]).sum((-2, -1)))


@jax.custom_jvp
def invert_matrices(a: Matrices) -> tuple[SignedLog, Matrices]:
    """Return the determinants and the inverses of the non-empty floating-point matrices `a`.

    Near a singular matrix one pivot is rounding error. Both results come from one elimination, so that
    it cancels in their product.
    """
    return _factorize(a, needs_inverse=True)


@invert_matrices.defjvp
def _differentiate_inverse(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[tuple, tuple]:
    determinant, inverse = invert_matrices(*primals)
    relative = multiply_matrices(inverse, tangents[0])
    determinant_tangent = compute_slogdet_tangent(determinant, jnp.trace(relative, axis1=-2, axis2=-1))
    return (determinant, inverse), (determinant_tangent, -multiply_matrices(relative, inverse))


def _factorize(a: Matrices, *, needs_inverse: bool) -> tuple[SignedLog, Matrices]:
    if not get_execution_config().use_cpu_kernels:
        sign, logabsdet, inverse = factorize_on_accelerator(a, needs_inverse=needs_inverse)
        return SignedLog(sign, logabsdet), inverse
    *batch, size, _ = a.shape
    inverse_rows = size if needs_inverse else 0
    mantissa, exponent, inverse = call_kernel(
        elimination.factorize_matrices,
        [a.reshape(-1, size, size)],
        outputs=[
            Buffer((), a.dtype),
            Buffer((), np.finfo(a.dtype).dtype),
            Buffer((inverse_rows, size), a.dtype),
        ],
        scratch=[
            simd.create_vector_buffer(size * (size + inverse_rows + elimination.SPARE_COLUMNS), a.dtype)
        ],
    )
    determinant = convert_to_signed_log(mantissa.reshape(batch), exponent.reshape(batch))
    return determinant, inverse.reshape(*batch, inverse_rows, size)
