"""Determinants, inverses and Pfaffians on accelerators.

They use fermix where it is installed, which itself calls CUDA's LU factorization at the sizes where that is
faster, and otherwise JAX's operations.
Every method takes a flat batch, and returns the signs, the logarithms and the inverses, which may be empty.
"""

import functools
import importlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Inexact

from projdsl.execution import get_execution_config
from projdsl.nn.kernels.elimination import ZERO_PIVOT_POWER
from projdsl.nn.kernels.ffi import BatchFunction, call_with_batching

type _Matrices = Inexact[Array, "batch size size"]
type _Method = Callable[[_Matrices], list[Array]]


def factorize_on_accelerator(a: Inexact[Array, "*batch size size"], *, needs_inverse: bool) -> list[Array]:
    """Return the signs and log-moduli of the determinants, and the inverses or an empty array."""
    if needs_inverse:
        method = _invert_with_fermix if can_use_fermix() else _invert_by_elimination
    else:
        method = _compute_slogdet_with_fermix if can_use_fermix() else _compute_slogdet_with_lu
    return _apply_to_flat_batch(_add_equilibration(method), a)


def compute_pfaffians_with_fermix(a: Inexact[Array, "*batch size size"]) -> list[Array]:
    """Return the signs and log-moduli of the Pfaffians of the skew-symmetric `a`, if `can_use_fermix`."""
    return _apply_to_flat_batch(_compute_slogpf_with_fermix, a)


def can_use_fermix() -> bool:
    """Return whether fermix is enabled. Its kernels cannot run inside a `shard_map` with `check_vma`."""
    return get_execution_config().use_fermix and not _checks_varying_axes()


def _checks_varying_axes() -> bool:
    """Return whether this is inside a `shard_map` with `check_vma`, where an axis index has its own type."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes) and jax.typeof(lax.axis_index(axes[0])) != jax.typeof(lax.full((), 0, np.int32))


def _apply_to_flat_batch(function: BatchFunction, a: Array) -> list[Array]:
    flat = [a.reshape(-1, *a.shape[-2:])]
    # A custom batching rule loses the varying axes of constants.
    results = function(flat, []) if _checks_varying_axes() else call_with_batching(function, flat, [])
    return [result.reshape(a.shape[:-2] + result.shape[1:]) for result in results]


def _find_scale_exponents(a: _Matrices, axis: int) -> Array:
    """Return log2 of the largest entry along `axis`. A zero line takes the smallest other value."""
    largest = jnp.abs(a).max(axis, keepdims=True)
    smallest = jnp.where(largest > 0, largest, jnp.inf).min((-2, -1), keepdims=True)
    largest = jnp.where(largest > 0, largest, jnp.where(smallest < jnp.inf, smallest, 1))
    return jnp.minimum(jnp.frexp(largest)[1] - 1, jnp.finfo(a.dtype).maxexp - 2)


@functools.cache
def _add_equilibration(method: _Method) -> BatchFunction:
    """Return `method` with the rows and then the columns scaled by powers of two."""

    def factorize_scaled(batched: list[Array], _: list[Array]) -> list[Array]:
        (a,) = batched
        one = jnp.ones((), jnp.finfo(a.dtype).dtype)
        row_exponents = _find_scale_exponents(a, -1)
        row_scales = jnp.ldexp(one, -row_exponents)
        column_exponents = _find_scale_exponents(a * row_scales, -2)
        column_scales = jnp.ldexp(one, -column_exponents)
        sign, logabsdet, inverse = method(a * row_scales * column_scales)
        logabsdet += math.log(2) * (row_exponents + column_exponents.mT).sum((-2, -1)).astype(one.dtype)
        return [sign, logabsdet, inverse * column_scales.mT * row_scales.mT if inverse.size else inverse]

    return factorize_scaled


def _replace_zero_results(
    sign: Array, logarithm: Array, pivot_count: int, log_scale: ArrayLike
) -> list[Array]:
    """Replace fermix's exact zeros by the value that `pivot_count` zero pivots give in the other methods."""
    log_floor = ZERO_PIVOT_POWER * math.log(jnp.finfo(sign.dtype).eps) + log_scale
    return [
        jnp.where(sign == 0, 1, sign),
        jnp.where(logarithm == -jnp.inf, pivot_count * log_floor, logarithm),
    ]


def _compute_slogdet_with_fermix(a: _Matrices) -> list[Array]:
    sign, logabsdet = importlib.import_module("fermix").slogdet(a, prec="ieee")
    return [*_replace_zero_results(sign, logabsdet, a.shape[-1], 0.0), a[:, :0]]


def _compute_slogpf_with_fermix(batched: list[Array], _: list[Array]) -> list[Array]:
    (a,) = batched
    sign, logabs = importlib.import_module("fermix").slogpf(a, prec="ieee", skew_symmetrize=False)
    scale = abs(a).max((-2, -1))
    return _replace_zero_results(sign, logabs, a.shape[-1] // 2, jnp.log(jnp.where(scale == 0, 1, scale)))


def _invert_with_fermix(a: _Matrices) -> list[Array]:
    """fermix returns a zero inverse for a singular matrix, so a batch with one is eliminated again."""
    results = list(importlib.import_module("fermix").slogdet(a, prec="ieee", return_inv=True))
    return lax.cond(
        (results[-1] == 0).all((-2, -1)).any(), lambda: _invert_by_elimination(a), lambda: results
    )


def _replace_zero_pivots(pivots: Array) -> Array:
    return jnp.where(pivots == 0, float(jnp.finfo(pivots.dtype).eps) ** ZERO_PIVOT_POWER, pivots)


def _compute_slogdet_with_lu(a: _Matrices) -> list[Array]:
    lu, swaps, _ = lax.linalg.lu(a)
    pivots = _replace_zero_pivots(jnp.diagonal(lu, axis1=-2, axis2=-1))
    sign = jnp.sign(jnp.where(swaps == jnp.arange(a.shape[-1]), pivots, -pivots)).prod(-1)
    return [sign, jnp.log(jnp.abs(pivots)).sum(-1), a[:, :0]]


def _invert_by_elimination(a: _Matrices) -> list[Array]:
    """Run Gauss-Jordan elimination in place. CUDA's batched LU is invalid after an exactly zero pivot."""
    indices = np.arange(a.shape[-1], dtype=np.int32)

    def eliminate_column(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        a, steps, pivots = carry
        column = lax.dynamic_index_in_dim(a, step, -1, keepdims=False)
        chosen = lax.argmax(jnp.where(steps > step, abs(column), -1), column.ndim - 1, np.int32)[..., None]
        pivot = _replace_zero_pivots(jnp.take_along_axis(column, chosen, -1, mode="clip"))
        row = jnp.take_along_axis(a, chosen[..., None], -2, mode="clip")
        row = jnp.where(indices == step, 1, row) / pivot[..., None]
        is_chosen = indices == chosen
        a = jnp.where(is_chosen[..., None], row, jnp.where(indices == step, 0, a) - column[..., None] * row)
        return a, jnp.where(is_chosen, step, steps), jnp.where(is_chosen, pivot, pivots)

    # Rows are never swapped: `steps` records the step at which each one was the pivot row.
    pivots = jnp.zeros_like(a[..., 0])
    initial = a, jnp.full_like(pivots, len(indices), np.int32), pivots
    a, steps, pivots = lax.fori_loop(np.int32(0), np.int32(len(indices)), eliminate_column, initial)
    is_inversion = (steps[..., None] > steps[..., None, :]) & (indices[:, None] < indices)
    sign = jnp.sign(pivots).prod(-1) * (1 - 2 * (is_inversion.sum((-2, -1), np.int32) & 1)).astype(a.dtype)
    pivot_rows = jnp.where(steps[..., None, :] == indices[:, None], indices, 0).sum(-1, np.int32)
    inverse = jnp.take_along_axis(a, pivot_rows[..., None], -2, mode="clip")
    inverse = jnp.take_along_axis(inverse, steps[..., None, :], -1, mode="clip")
    return [sign, jnp.log(abs(pivots)).sum(-1), inverse]
