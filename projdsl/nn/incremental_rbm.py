"""Incremental evaluation of NetKet's `RBM` and `RBMSymm`.

With θ = a + iφ, cosh(θ + δ) = cosh(a) · exp(iφ + δ) · (p + m · exp(−2δ)), where p = (1 + tanh a)/2 and
m = exp(−2iφ) (1 − tanh a)/2. The cache holds p and m, and exp(−2δ) is tabulated for each mode, so a
neighbor requires only multiplications. Nothing is divided by cosh θ, which may vanish.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, PyTree

from projdsl.execution import get_execution_config
from projdsl.nn import rbm
from projdsl.nn.amplitude import Amplitude, compute_weighted_sum
from projdsl.nn.cosh_product import compute_cos_sin, split_exponent, sum_log_cosh, sum_rows
from projdsl.nn.kernels import rbm_products, simd
from projdsl.nn.kernels.ffi import Buffer, call_kernel
from projdsl.nn.protocols import Changes, ImageChanges, IncrementalNetwork

_MAX_CHANGED_MODES = 2
"""Flips, exchanges and hops. More slots also work, but callers pad every change to this number."""
_MAX_UNROLLED_VECTORS = 16
_PRECISIONS = (jnp.dtype("float32"), jnp.dtype("float64"))


class _Cache(NamedTuple):
    """The activations, and with a table the coefficients and the logarithm of their prefactor."""

    activations: rbm.Activations
    coefficients: Float[Array, "batch vector part lane"] | None = None
    log_scale: Float[Array, " batch"] | None = None


class _Table(NamedTuple):
    entries: Float[Array, "row vector part lane"]
    log_growth: Float[Array, " row"]


def bind_incremental_rbm(
    module: nn.Module, variables: Mapping[str, PyTree[Array]]
) -> IncrementalNetwork | None:
    """Return the incremental form of an `RBM` or `RBMSymm`, for changes of any size. It has no derivative.

    Args:
        module: Any Flax module.
        variables: The variables of `module`.

    Returns:
        The incremental network, or None where `extract_rbm_weights` is None.
    """
    weights = rbm.extract_rbm_weights(module, variables)
    if weights is None:
        return None
    use_kernel = get_execution_config().use_cpu_kernels
    # Products need the range of double precision, and an accelerator has fast single-precision exponentials.
    use_table = jax.config.jax_enable_x64 and (use_kernel or jnp.finfo(jnp.result_type(*weights)).bits == 64)
    # Double-precision configurations raise the precision of the activations.
    tables = {dtype: _build_table(weights, dtype) for dtype in _PRECISIONS} if use_table else {}

    def build_cache(activations: rbm.Activations) -> _Cache:
        return _Cache(activations, *_compute_coefficients(activations)) if use_table else _Cache(activations)

    def multiply_factors(cache: _Cache, changes: ImageChanges) -> Array:
        table = tables[cache.activations.hidden[0].dtype]
        return (_multiply_unit_factors if use_kernel else _multiply_gathered_factors)(cache, changes, table)

    def evaluate_directly(cache: _Cache, changes: Changes) -> Amplitude:
        amplitudes = rbm.evaluate_activations(_apply_changes(weights, cache.activations, changes))
        return amplitudes.reshape(changes.modes.shape[:2])

    def evaluate_changes(cache: _Cache, changes: Changes) -> Amplitude:
        if not use_table:
            return evaluate_directly(cache, changes)
        modes = jnp.tile(jnp.arange(len(weights.kernel), dtype="int32"), (len(changes.modes), 1, 1))
        products = multiply_factors(cache, ImageChanges(changes, modes, jnp.ones_like(modes)))[:, 0]
        return lax.cond(
            jnp.isnan(products).any(),
            lambda: evaluate_directly(cache, changes),
            lambda: _rescale(products, cache),
        )

    def sum_changes(cache: _Cache, changes: ImageChanges, coefficients: Array) -> Amplitude:
        sums = (multiply_factors(cache, changes) * coefficients).sum(axis=-1).reshape(-1, 1)

        def sum_directly() -> Amplitude:
            terms = evaluate_directly(cache, changes.expand())
            return compute_weighted_sum(terms, lax.collapse(coefficients, 0, 2), positive=False)

        psi = lax.cond(jnp.isnan(sums).any(), sum_directly, lambda: _rescale(sums, cache, is_positive=False))
        return psi.reshape(coefficients.shape[:2])

    return IncrementalNetwork(
        max_changed_modes=_MAX_CHANGED_MODES,
        create_cache=lambda x: build_cache(rbm.compute_activations(weights, x, module.precision)),
        evaluate_changes=evaluate_changes,
        update_cache=lambda cache, changes: build_cache(_apply_changes(weights, cache.activations, changes)),
        sum_changes=sum_changes if use_table else None,
    )


def _apply_changes(
    weights: rbm.RBMWeights, activations: rbm.Activations, changes: Changes
) -> rbm.Activations:
    """Return the activations after each change. A neighbor axis of `changes` is merged into the batch."""
    batch_size, slot_count = len(changes.modes), changes.modes.shape[-1]
    modes, deltas = (array.reshape(batch_size, -1, slot_count) for array in changes)

    def add_columns(values: Array, matrix: Array) -> Array:
        result = values[..., None]
        for slot in range(slot_count):
            columns = matrix.T.at[..., modes[..., slot]].get(mode="promise_in_bounds")
            result += deltas[..., slot].astype(values.dtype) * columns
        return result.reshape(*values.shape[:-1], -1)

    def update_components(parts: tuple[Array, ...], matrix: Array) -> tuple[Array, ...]:
        return tuple(map(add_columns, parts, (matrix.real, matrix.imag)))

    return rbm.Activations(
        update_components(activations.hidden, weights.kernel),
        update_components(activations.visible, weights.visible_bias),
    )


def _pack_units(parts: list[Float[Array, "row unit"]], padding: tuple[int, ...]) -> Array:
    """Return `[row, vector, part, lane]`. Unused lanes of each part hold its entry of `padding`."""
    lane_count = simd.get_lane_count(parts[0].dtype)
    widths = ((0, 0), (0, -parts[0].shape[1] % lane_count))
    padded = (
        jnp.pad(part, widths, constant_values=value) for part, value in zip(parts, padding, strict=False)
    )
    return jnp.stack([part.reshape(len(part), -1, lane_count) for part in padded], axis=2)


def _build_table(weights: rbm.RBMWeights, real_dtype: jnp.dtype) -> _Table:
    """Tabulate exp(−2δ) for each hidden unit, and exp(Σδ) times the visible factor as one more unit."""
    dtype = jnp.result_type(*weights, jnp.float64)
    kernel, visible_bias = weights.kernel.astype(dtype), weights.visible_bias.astype(dtype)
    slopes = jnp.column_stack([-2 * kernel, kernel.sum(axis=1) + visible_bias])
    deltas = jnp.arange(-rbm_products.MAX_DELTA, rbm_products.MAX_DELTA + 1.0)
    exponents = lax.collapse(slopes[:, None] * deltas[:, None], 0, 2)
    parts = [jnp.exp(exponents.real)]
    if jnp.iscomplexobj(exponents):
        parts = [parts[0] * rotation for rotation in compute_cos_sin(exponents.imag)]
    log_growth = _pack_units([jnp.maximum(exponents.real, 0).astype(real_dtype)], (0,)).sum(axis=(1, 2))
    return _Table(_pack_units([part.astype(real_dtype) for part in parts], (1, 0)), log_growth.max(axis=1))


def _compute_coefficients(activations: rbm.Activations) -> tuple[Array, Array]:
    """Return the kernel's p and m. The last unit has p = 0 and m = the overall phase."""
    (real, *imaginary), (visible, *visible_phase) = activations
    decay = lax.optimization_barrier(jnp.exp(-2 * abs(real)))
    larger = 1 / (1 + decay)
    last_unit = ((0, 1), (0, 0))
    p = jnp.pad(jnp.where(real < 0, decay, 1) * larger, last_unit)
    parts = [jnp.pad(jnp.where(real < 0, 1, decay) * larger, last_unit, constant_values=1)]
    if imaginary or visible_phase:
        phases = imaginary[0] if imaginary else jnp.zeros_like(real)
        angles = jnp.vstack([-2 * phases, sum(visible_phase, sum_rows(phases))])
        parts = [parts[0] * rotation for rotation in compute_cos_sin(lax.optimization_barrier(angles))]
    parts = lax.optimization_barrier([p, *parts])
    return _pack_units([part.T for part in parts], (1, 0, 0)), sum_log_cosh(real) + visible


def _multiply_unit_factors(
    cache: _Cache, images: ImageChanges, table: _Table
) -> Inexact[Array, "batch term neighbor"]:
    assert cache.coefficients is not None
    (modes, deltas), batch_shape = images.changes, images.signs.shape[:2]
    dtype = jnp.result_type(table.entries, 1j if table.entries.shape[2] == 2 else 1.0)
    coefficients = cache.coefficients.reshape(*batch_shape, *cache.coefficients.shape[1:])
    (products,) = call_kernel(
        rbm_products.multiply_unit_factors,
        [coefficients, images.permutations, images.signs, modes.astype(jnp.int32), deltas.astype(float)],
        table,
        outputs=[Buffer((batch_shape[1], modes.shape[1]), jnp.result_type(dtype, jnp.float64))],
        scratch=[simd.create_vector_buffer(1, dtype)],
    )
    return products


def _multiply_gathered_factors(
    cache: _Cache, images: ImageChanges, table: _Table
) -> Inexact[Array, "batch term neighbor"]:
    """Compute what `rbm_products.multiply_unit_factors` does, in operations that XLA can fuse."""
    assert cache.coefficients is not None
    changes = images.expand()

    def combine_parts(parts: Array) -> Array:
        return parts[:, :, 0] if parts.shape[2] == 1 else lax.complex(parts[:, :, 0], parts[:, :, 1])

    steps = jnp.clip(changes.deltas, -rbm_products.MAX_DELTA, rbm_products.MAX_DELTA).astype("int32")
    rows = changes.modes * (2 * rbm_products.MAX_DELTA + 1) + steps + rbm_products.MAX_DELTA
    entries = lax.optimization_barrier(combine_parts(table.entries))
    offsets, slopes = cache.coefficients[:, :, 0], combine_parts(cache.coefficients[:, :, 1:])

    def compute_factors(vector: int | slice) -> Array:
        scales = [
            entries[:, vector].at[row].get(mode="promise_in_bounds") for row in jnp.unstack(rows, axis=-1)
        ]
        return offsets[:, None, vector] + functools.reduce(jnp.multiply, scales, slopes[:, None, vector])

    if entries.shape[1] <= _MAX_UNROLLED_VECTORS:
        products = functools.reduce(jnp.multiply, map(compute_factors, range(entries.shape[1])))
    else:
        products = compute_factors(slice(None)).prod(-2)
    growth = jnp.where(steps == changes.deltas, table.log_growth[rows], jnp.inf).sum(-1)
    max_growth, min_product = rbm_products.DOUBLE_LIMITS
    is_large = (abs(products.real) + abs(products.imag) > min_product).all(-1)
    products = jnp.where((growth <= max_growth) & is_large, products.prod(-1), jnp.nan)
    return products.reshape(*images.signs.shape[:2], -1)


def _rescale(
    products: Inexact[Array, "batch neighbor"], cache: _Cache, is_positive: bool = True
) -> Amplitude:
    """Return the amplitudes that the kernel's `products` stand for, in the precision of the activations.

    `is_positive` applies to real products, which then need no factor.
    """
    dtype = cache.activations.hidden[0].dtype
    assert cache.log_scale is not None
    log_scale, is_complex = cache.log_scale[:, None], jnp.iscomplexobj(products)
    if is_positive and not is_complex:
        return Amplitude((log_scale + jnp.log(products)).astype(dtype))
    log, x, y = split_exponent(products.real, products.imag)
    factor = lax.complex(x.astype(dtype), y.astype(dtype)) if is_complex else x.astype(dtype)
    return Amplitude((log_scale + log).astype(dtype), factor)
