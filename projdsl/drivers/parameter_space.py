"""The update from the matrix Xᵀ X, which has a row for each parameter."""

import functools
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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
    split_components,
)
from projdsl.estimators.jacobian import JacobianBlock, JacobianSpec, compute_jacobian
from projdsl.nn.tiles import split_evenly
from projdsl.nn.variables import Variables


class _Moments(NamedTuple):
    """The total weight of some samples, their means, and weighted sums of products of their deviations."""

    weight: Float[Array, ""]
    mean: Float[Array, "component column"]
    covariance: Float[Array, "column column"]
    force: Float[Array, " column"]
    mean_residual: Float[Array, " component"]


def solve_over_parameters(
    jacobian_spec: JacobianSpec,
    solver_spec: SolverSpec,
    variables: Variables,
    batch: WeightedBatch,
    regularization: Regularization,
    previous_update: Array,
    max_sample_count: int,
) -> tuple[Array, PyTree]:
    """Return δ, with the Jacobian of at most `max_sample_count` samples in memory."""
    moments = None
    for part in _split_batch(batch, max_sample_count):
        blocks = compute_jacobian(jacobian_spec, variables, part.samples, part.offsets)
        moments = _accumulate_moments(solver_spec, moments, blocks, part.local_energies, part.weights)
    return _solve_covariance(
        solver_spec, moments, batch.local_energies, batch.weights, regularization, previous_update
    )


def _split_batch(batch: WeightedBatch, max_size: int) -> list[WeightedBatch]:
    """Return parts of equal size. Padding has weight zero."""
    sample_count = np.size(batch.local_energies)
    if sample_count <= max_size:
        return [batch]
    part_count, size = split_evenly(sample_count, max_size)
    samples = jnp.reshape(batch.samples, (sample_count, -1))
    energies, weights = jnp.ravel(batch.local_energies), get_weights(batch.weights, sample_count)
    return [
        WeightedBatch(
            samples[indices % sample_count],
            energies[indices % sample_count],
            jnp.where(indices < sample_count, weights[indices % sample_count], 0),
            None if batch.offsets is None else batch.offsets[indices % sample_count],
        )
        for indices in np.arange(part_count * size).reshape(part_count, size)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _accumulate_moments(
    spec: SolverSpec,
    moments: _Moments | None,
    blocks: list[JacobianBlock],
    energies: Array,
    weights: Array | None,
) -> _Moments:
    """Merge the samples of `blocks` into `moments`, by the pairwise update of Chan, Golub and LeVeque."""
    rows = jnp.concatenate(blocks)[: energies.size].astype(spec.dtype or blocks[0].dtype)
    weights = get_weights(weights, energies.size)
    centered, mean = center_rows(rows, weights)
    weight, components = weights.sum(), 2 * split_components(energies, rows.shape[1])
    mean_residual = multiply_matrices(weights, components) / jnp.where(weight > 0, weight, 1)
    residuals = (jnp.sqrt(weights)[:, None] * (components - mean_residual)).astype(rows.dtype)
    new = _Moments(
        weight,
        mean,
        multiply_by_transpose(centered.T),
        multiply_matrices(residuals.ravel(), centered),
        mean_residual,
    )
    if moments is None:
        return new
    total = moments.weight + weight
    fraction = weight / jnp.where(total > 0, total, 1)
    mean_change, residual_change = mean - moments.mean, mean_residual - moments.mean_residual
    scaled_change = (moments.weight * fraction).astype(rows.dtype) * mean_change
    return _Moments(
        total,
        moments.mean + fraction.astype(rows.dtype) * mean_change,
        moments.covariance + new.covariance + multiply_matrices(scaled_change.T, mean_change),
        moments.force + new.force + multiply_matrices(residual_change.astype(rows.dtype), scaled_change),
        moments.mean_residual + fraction * residual_change,
    )


@functools.partial(jax.jit, static_argnums=0)
def _solve_covariance(
    spec: SolverSpec,
    moments: _Moments,
    energies: Array,
    weights: Array | None,
    regularization: Regularization,
    previous_update: Array,
) -> tuple[Array, PyTree]:
    """Return δ = D (D XᵀX D + λ)⁻¹ (D Xᵀe + λ μ D⁻¹δ_previous)."""
    scales = jnp.ones_like(previous_update) if regularization.scales is None else regularization.scales
    matrix, options = scales[:, None] * moments.covariance * scales, {}
    shift = regularization.compute_shift(jnp.trace(matrix), energies.size * len(moments.mean))
    if "dv" in inspect.signature(spec.linear_solver).parameters:  # NetKet's name for e
        options["dv"] = compute_residuals(energies, weights, len(moments.mean))
    vector = scales * moments.force + shift * regularization.momentum * previous_update / scales
    solution, info = call_solver(spec.linear_solver, matrix, shift, vector, **options)
    return (scales * solution).astype(previous_update.dtype), info
