"""Batched Pfaffians and inverses of skew-symmetric matrices, with correct derivatives at singular ones.

On a CPU, a Numba kernel eliminates one matrix per SIMD lane. Other devices use fermix or JAX. All
replace a zero pivot by eps^1.5 times the largest entry. The logarithm is then finite, and Pfaffian times
inverse is still the matrix of cofactors.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from projdsl.execution import get_execution_config
from projdsl.nn.accelerator_determinant import can_use_fermix, compute_pfaffians_with_fermix
from projdsl.nn.determinant import (
    Matrices,
    SignedLog,
    compute_slogdet_tangent,
    convert_to_signed_log,
    multiply_matrices,
)
from projdsl.nn.kernels import simd, skew_elimination
from projdsl.nn.kernels.elimination import ZERO_PIVOT_POWER
from projdsl.nn.kernels.ffi import Buffer, call_kernel


def slogpf(a: ArrayLike) -> SignedLog:
    """Compute the Pfaffians of the skew-symmetric parts (a - aᵀ)/2. A zero becomes a negligible value.

    Args:
        a: Matrices of shape `[..., n, n]`, with even n. Integers and half precision are promoted.

    Returns:
        The signs and the logarithms of the moduli, each of shape `[...]`.

    Raises:
        ValueError: If the last two axes of `a` are not square, or their size is odd.
    """
    a = jnp.asarray(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or a.shape[-1] % 2:
        raise ValueError(f"slogpf needs matrices of shape [..., n, n] with even n, not {a.shape}")
    a = a.astype(jnp.promote_types(jnp.result_type(a, 1.0), jnp.float32))
    if a.size == 0:
        return SignedLog(jnp.ones(a.shape[:-2], a.dtype), jnp.zeros(a.shape[:-2], a.real.dtype))
    return _compute_slogpf((a - a.mT) / 2)


@jax.custom_jvp
def _compute_slogpf(a: Matrices) -> SignedLog:
    return _factorize(a, needs_inverse=False)[0]


@_compute_slogpf.defjvp
def _differentiate_slogpf(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[SignedLog, SignedLog]:
    pfaffian, inverse = invert_skew_matrices(*primals)
    return pfaffian, compute_slogdet_tangent(pfaffian, -(inverse * tangents[0]).sum((-2, -1)) / 2)


@jax.custom_jvp
def invert_skew_matrices(a: Matrices) -> tuple[SignedLog, Matrices]:
    """Compute Pfaffians and inverses in one elimination, so that a tiny pivot cancels in their product.

    Args:
        a: Skew-symmetric floating-point matrices of even, nonzero size.

    Returns:
        The Pfaffians and the inverses.
    """
    return _factorize(a, needs_inverse=True)


@invert_skew_matrices.defjvp
def _differentiate_inverse(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[tuple, tuple]:
    pfaffian, inverse = invert_skew_matrices(*primals)
    relative = multiply_matrices(inverse, tangents[0])
    pfaffian_tangent = compute_slogdet_tangent(pfaffian, jnp.trace(relative, axis1=-2, axis2=-1) / 2)
    return (pfaffian, inverse), (pfaffian_tangent, -multiply_matrices(relative, inverse))


def _factorize(a: Matrices, *, needs_inverse: bool) -> tuple[SignedLog, Matrices]:
    """Return the Pfaffians, and the inverses, which are unspecified unless `needs_inverse` is true."""
    if not get_execution_config().use_cpu_kernels:
        if not needs_inverse and can_use_fermix():
            return SignedLog(*compute_pfaffians_with_fermix(a)), a[..., :0, :]
        return _factorize_with_jax(a)
    *batch, size, _ = a.shape
    inverse_rows = size if needs_inverse else 0
    mantissa, exponent, inverse = call_kernel(
        skew_elimination.factorize_skew_matrices,
        [a.reshape(-1, size, size)],
        outputs=[
            Buffer((), a.dtype),
            Buffer((), np.finfo(a.dtype).dtype),
            Buffer((inverse_rows, size), a.dtype),
        ],
        scratch=[
            Buffer((2, size), np.int32),
            simd.create_vector_buffer(size * (size + skew_elimination.SPARE_COLUMNS), a.dtype),
        ],
    )
    pfaffian = convert_to_signed_log(mantissa.reshape(batch), exponent.reshape(batch))
    return pfaffian, inverse.reshape(*batch, inverse_rows, size)


@jax.jit
def _factorize_with_jax(a: Matrices) -> tuple[SignedLog, Matrices]:
    sign, logabs, inverse = jnp.vectorize(_invert_matrix, signature="(n,n)->(),(),(n,n)")(a)
    return SignedLog(sign, logabs), inverse


def _invert_matrix(a: Array) -> tuple[Array, Array, Array]:
    """Apply Gauss-Jordan elimination with complete pivoting, and with masks in place of swaps."""
    size, scale = len(a), jnp.abs(a).max()
    indices = jnp.arange(size, dtype=np.int32)
    is_upper = indices[:, None] < indices
    floor = float(jnp.finfo(a.dtype).eps) ** ZERO_PIVOT_POWER * jnp.where(scale == 0, 1, scale)

    def eliminate_pair(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        a, is_remaining = carry
        magnitudes = jnp.where(is_upper & is_remaining[:, None] & is_remaining, jnp.abs(a), -1)
        first, second = jnp.divmod(lax.argmax(magnitudes.ravel(), 0, np.int32), size)
        is_first, is_second = indices == first, indices == second
        left, right = a[:, first], a[:, second]
        pivot = jnp.where(right[first] == 0, floor, right[first])
        # Only the upper triangle is computed, since rounding would break the antisymmetry.
        updated = a + right[:, None] * (left / pivot) - left[:, None] * (right / pivot)
        left, right = jnp.where(is_first, -1, left) / pivot, -right / pivot
        updated = jnp.where(is_first, right[:, None], jnp.where(is_first[:, None], -right, updated))
        updated = jnp.where(is_second, left[:, None], jnp.where(is_second[:, None], -left, updated))
        updated = jnp.where(is_upper, updated, 0)
        is_odd = (is_remaining & (indices > first) & (indices < second)).sum() % 2 == 1
        return (updated - updated.T, is_remaining & ~is_first & ~is_second), jnp.where(is_odd, -pivot, pivot)

    (inverse, _), pivots = lax.scan(eliminate_pair, (a, jnp.ones_like(a[0], bool)), length=size // 2)
    return jnp.sign(pivots).prod(), jnp.log(jnp.abs(pivots)).sum(), inverse
