"""The update from the matrix X Xᵀ, which has a row for each sample."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from projdsl.drivers.linear_system import (
    Regularization,
    SolverSpec,
    WeightedBatch,
    call_solver,
    center_rows,
    compute_residuals,
    get_weights,
    multiply_by_transpose,
    multiply_matrices,
)
from projdsl.estimators.jacobian import JacobianBlock, JacobianSpec, compute_jacobian
from projdsl.execution import get_execution_config
from projdsl.nn.tiles import split_evenly
from projdsl.nn.variables import Variables

_CHUNK_ENTRIES = 2**21
_MIN_CHUNK_COLUMNS = 2**10


def solve_over_samples(
    jacobian_spec: JacobianSpec,
    solver_spec: SolverSpec,
    variables: Variables,
    batch: WeightedBatch,
    regularization: Regularization,
    previous_update: Array,
) -> tuple[Array, PyTree]:
    """Return δ = μ δ′ + D²Xᵀ (X D²Xᵀ + λ)⁻¹ (e − μ X δ′), with one range of columns in memory."""
    compute_blocks = functools.partial(
        compute_jacobian, jacobian_spec, variables, batch.samples, batch.offsets
    )
    starts = range(0, len(previous_update), jacobian_spec.column_count or len(previous_update))
    energies, weights, scales = batch.local_energies, batch.weights, regularization.scales
    products = None
    blocks: list[JacobianBlock] = []
    for start in starts:
        blocks.clear()
        blocks += compute_blocks(start)
        products = jax.block_until_ready(
            _accumulate_gram(solver_spec, products, blocks, energies, weights, previous_update, scales, start)
        )
    coefficients, info = _solve_gram(solver_spec, products, energies, weights, regularization)
    parts = [_combine_rows(blocks, coefficients)]
    for start in reversed(starts[:-1]):
        jax.block_until_ready(parts)
        blocks.clear()
        parts.insert(0, _combine_rows(compute_blocks(start), coefficients))
    return _add_momentum(parts, regularization, previous_update), info


@functools.partial(jax.jit, static_argnums=0)
def _accumulate_gram(
    spec: SolverSpec,
    products: tuple[Array, Array] | None,
    blocks: list[JacobianBlock],
    energies: Array,
    weights: Array | None,
    previous_update: Array,
    scales: Array | None,
    first_column: Array,
) -> tuple[Array, Array]:
    """Add the columns in `blocks` to X D²Xᵀ and X δ_previous. X exists only in cache-sized chunks."""
    sample_count, (_, component_count, width) = energies.size, blocks[0].shape
    row_count, dtype = sample_count * component_count, spec.dtype or blocks[0].dtype
    weights = get_weights(weights, sample_count)
    previous, scales = jax.tree.map(
        lambda vector: lax.dynamic_slice_in_dim(jnp.pad(vector, (0, width)), first_column, width).astype(
            dtype
        ),
        (previous_update, scales),
    )
    config = get_execution_config()
    chunk_entries = _CHUNK_ENTRIES if config.free_bytes is None else config.limit_entries(row_count * width)
    chunk_count, size = split_evenly(width, max(_MIN_CHUNK_COLUMNS, chunk_entries // row_count))

    def add_chunk(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(index * size, width - size)
        rows = jnp.concatenate([lax.dynamic_slice_in_dim(block, start, size, axis=2) for block in blocks])
        is_new = start + jnp.arange(size) >= index * size
        chunk, _ = center_rows(jnp.where(is_new, rows[:sample_count], 0).astype(dtype), weights)
        projection = multiply_matrices(chunk, lax.dynamic_slice_in_dim(previous, start, size))
        if scales is not None:
            chunk *= lax.dynamic_slice_in_dim(scales, start, size)
        return sums[0] + multiply_by_transpose(chunk), sums[1] + projection

    zeros = jnp.zeros((row_count, row_count), dtype), jnp.zeros(row_count, dtype)
    return lax.fori_loop(0, chunk_count, add_chunk, products or zeros)


@functools.partial(jax.jit, static_argnums=0)
def _solve_gram(
    spec: SolverSpec,
    products: tuple[Array, Array],
    energies: Array,
    weights: Array | None,
    regularization: Regularization,
) -> tuple[Float[Array, "sample component"], PyTree]:
    """Return the coefficients of the uncentered Jacobian's rows in δ − μ δ_previous."""
    gram, projection = products
    residuals = compute_residuals(energies, weights, len(gram) // energies.size)
    shift = regularization.compute_shift(jnp.trace(gram), len(gram))
    gram += jnp.asarray(regularization.proj_reg / len(gram), gram.dtype)
    vector = residuals - regularization.momentum * projection
    solution, info = call_solver(spec.linear_solver, gram, shift, vector)
    weights = get_weights(weights, energies.size)[:, None]
    coefficients = jnp.sqrt(weights) * solution.reshape(energies.size, -1)
    return coefficients - weights * coefficients.sum(axis=0), info


@jax.jit
def _combine_rows(blocks: list[JacobianBlock], coefficients: Array) -> Float[Array, " column"]:
    padding = ((0, len(blocks) * len(blocks[0]) - len(coefficients)), (0, 0))
    parts = jnp.pad(coefficients.astype(blocks[0].dtype), padding).reshape(len(blocks), -1)
    summands = (
        multiply_matrices(part, lax.collapse(block, 0, 2)) for part, block in zip(parts, blocks, strict=True)
    )
    return functools.reduce(jnp.add, summands)


@jax.jit
def _add_momentum(parts: list[Array], regularization: Regularization, previous_update: Array) -> Array:
    change = jnp.concatenate(parts)[: len(previous_update)]
    if regularization.scales is not None:
        change *= regularization.scales**2
    return (change + regularization.momentum * previous_update).astype(previous_update.dtype)
