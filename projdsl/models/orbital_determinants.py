"""Determinants of the occupied rows of backflow orbitals, for one spin, with their derivatives."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, Int8

from projdsl.execution import get_execution_config
from projdsl.models.hops import create_hop_table
from projdsl.models.layers import (
    apply_output_layer,
    apply_relu,
    count_preceding_particles,
    select_occupied_rows,
)
from projdsl.nn.determinant import (
    SignedLog,
    compute_slogdet_tangent,
    convert_to_signed_log,
    invert_matrices,
    slogdet,
)
from projdsl.nn.kernels import backflow, backflow_neighbors, simd
from projdsl.nn.kernels.elimination import SPARE_COLUMNS
from projdsl.nn.kernels.ffi import Buffer, call_kernel
from projdsl.nn.protocols import Changes

type Occupations = Int8[Array, "batch site"]
type _Gradients = Inexact[Array, "batch term site orbital"]

# Configurations that share one pass over the weights. Their matrices should stay in the L2 cache.
_MAX_GROUP_BLOCKS = 8
_GROUP_VECTORS = 2**13

_contract = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Backflow(NamedTuple):
    """The orbitals `orbitals[spin] + weights[spin] · relu(preactivations)` of the spin that is evaluated."""

    orbitals: Inexact[Array, "spin term site orbital"]
    weights: Inexact[Array, "spin term site orbital unit"]
    preactivations: Inexact[Array, "batch unit"]


def compute_determinants(spin: int, count: int, occupations: Occupations, inputs: Backflow) -> SignedLog:
    """Compute the determinants of one spin, with derivatives.

    Args:
        spin: The index on the first axis of the orbitals and the weights.
        count: The number of particles, and of orbitals that are used.
        occupations: The occupations of this spin.
        inputs: The orbitals.

    Returns:
        The determinants, as `[batch, term]`.
    """
    if get_execution_config().use_cpu_kernels:
        return _compute_with_kernel(spin, count, occupations, _prepare_inputs(inputs))
    return slogdet(_assemble_matrices(spin, count, occupations, inputs))


def compute_neighbor_determinants(
    spin: int,
    count: int,
    occupations: Occupations,
    inputs: Backflow,
    slopes: Inexact[Array, "mode unit"],
    changes: Changes,
) -> SignedLog:
    """Compute the determinants of one spin after sparse changes, on a CPU and without derivatives.

    Args:
        spin: The index on the first axis of the orbitals and the weights.
        count: The number of particles, and of orbitals that are used.
        occupations: The occupations of this spin before the changes.
        inputs: The orbitals before the changes. The preactivations may instead be those after them, as
            `[batch, neighbor, unit]`, if `slopes` is zero.
        slopes: The derivative of the preactivations with respect to the occupations of all spins.
        changes: The changes, as `[batch, neighbor, slot]`.

    Returns:
        The determinants, as `[batch, neighbor, term]`.
    """
    orbitals, weights, preactivations = _prepare_inputs(inputs)
    dtype, (_, term_count, site_count, _, width) = weights.dtype, weights.shape
    shape = (changes.modes.shape[1], term_count)
    slot_count = changes.modes.shape[-1]
    slot_padding = [(0, 0), (0, 0), (0, slot_count % 2 if slot_count else 2)]
    modes, deltas = (jnp.pad(array, slot_padding) for array in changes)
    modes = jnp.clip(modes.astype(np.int32), 0, len(slopes) - 1)
    block_size = count * (count + SPARE_COLUMNS) + backflow_neighbors.TILE_ENTRIES
    index_count = max(block_size, site_count, width, modes.shape[-1] + 1)
    mantissas, exponents = call_kernel(
        backflow_neighbors.evaluate_neighbors,
        [occupations, lax.collapse(preactivations, 1), modes, deltas.astype(np.float32)],
        [np.array([spin, count], np.int32), orbitals, weights, simd.pad_to_vectors(slopes.astype(dtype))],
        outputs=[Buffer(shape, dtype), Buffer(shape, np.finfo(dtype).dtype)],
        scratch=[
            Buffer((backflow_neighbors.INDEX_ROWS, index_count), np.int32),
            simd.create_vector_buffer(2 * width + block_size, dtype),
        ],
    )
    return convert_to_signed_log(mantissas, exponents)


def _prepare_inputs(inputs: Backflow) -> Backflow:
    """Convert `inputs` to a common dtype, and pad the hidden units to whole vectors."""
    dtype = jnp.result_type(*inputs, np.float32)
    orbitals, weights, preactivations = (array.astype(dtype) for array in inputs)
    return Backflow(orbitals, simd.pad_to_vectors(weights), simd.pad_to_vectors(preactivations))


def _assemble_matrices(spin: int, count: int, occupations: Occupations, inputs: Backflow) -> Array:
    orbitals = inputs.orbitals[spin] + apply_output_layer(inputs.weights[spin], inputs.preactivations)
    return select_occupied_rows(orbitals[..., :count], occupations[:, None], count)


def _run_kernel(
    spin: int, count: int, occupations: Occupations, inputs: Backflow, *, needs_gradients: bool
) -> tuple[SignedLog, _Gradients]:
    orbitals, weights, preactivations = inputs
    dtype, (_, term_count, *matrix_shape, width) = weights.dtype, weights.shape
    block_size = count * (count * (1 + needs_gradients) + SPARE_COLUMNS)
    block_count = max(2, min(_MAX_GROUP_BLOCKS, _GROUP_VECTORS // block_size))
    mantissas, exponents, gradients = call_kernel(
        backflow.evaluate_configurations,
        [occupations, preactivations],
        [np.array([spin, count], np.int32), orbitals, weights],
        outputs=[
            Buffer((term_count,), dtype),
            Buffer((term_count,), np.finfo(dtype).dtype),
            Buffer((term_count * needs_gradients, *matrix_shape), dtype),
        ],
        scratch=[
            Buffer((4, block_count * simd.get_lane_count(dtype) + backflow.TILE_CONFIGURATIONS), np.int32),
            simd.create_vector_buffer(block_count * (width + block_size), dtype),
        ],
    )
    return convert_to_signed_log(mantissas, exponents), gradients


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _compute_with_kernel(spin: int, count: int, occupations: Occupations, inputs: Backflow) -> SignedLog:
    if inputs.weights.size:
        return _run_kernel(spin, count, occupations, inputs, needs_gradients=False)[0]
    # Without hidden units there is one term, whose rows are only copied.
    table = create_hop_table(inputs.orbitals[spin], (count,), occupations[:, None], needs_ratios=False)
    return convert_to_signed_log(table.mantissas, table.exponents)


@_compute_with_kernel.defjvp
def _differentiate_determinants(
    spin: int, count: int, primals: tuple, tangents: tuple
) -> tuple[SignedLog, SignedLog]:
    (occupations, inputs), (_, input_tangents) = primals, tangents
    determinants, gradients = _compute_with_gradients(spin, count, occupations, inputs)
    gradients = lax.collapse(gradients, 2)
    tangent = _contract("btk,tk->bt", gradients, lax.collapse(input_tangents.orbitals[spin], 1))
    if inputs.weights.size:
        hidden, hidden_tangent = jax.jvp(
            apply_relu, (inputs.preactivations,), (input_tangents.preactivations,)
        )
        weights, weight_tangent = (
            lax.collapse(tree.weights[spin], 1, 3) for tree in (inputs, input_tangents)
        )
        # In this order, the transpose is two matrix products with no large intermediate array.
        tangent += (_contract("btk,tku->btu", gradients, weights) * hidden_tangent[:, None]).sum(-1)
        tangent += (_contract("btk,tku->btu", gradients, weight_tangent) * hidden[:, None]).sum(-1)
    return determinants, compute_slogdet_tangent(determinants, tangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _compute_with_gradients(
    spin: int, count: int, occupations: Occupations, inputs: Backflow
) -> tuple[SignedLog, _Gradients]:
    return _run_kernel(spin, count, occupations, inputs, needs_gradients=True)


@_compute_with_gradients.defjvp
def _differentiate_gradients(spin: int, count: int, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Provide the second and higher derivatives, through JAX's own operations."""
    occupations, inputs = primals

    def compute_gradients(inputs: Backflow) -> tuple[SignedLog, _Gradients]:
        determinants, inverses = invert_matrices(_assemble_matrices(spin, count, occupations, inputs))
        ranks = count_preceding_particles(occupations)[:, None, :, None]
        rows = jnp.take_along_axis(inverses.mT, ranks, axis=-2, mode="clip") * occupations[:, None, :, None]
        return determinants, jnp.pad(rows, [(0, 0)] * 3 + [(0, inputs.orbitals.shape[-1] - count)])

    return jax.jvp(compute_gradients, (inputs,), (tangents[1],))
