"""Local values through the projector: the operator is applied inside each term of the group sum.

With ψ(σ) = outer(σ) Σ_t c_t(σ) φ(t·σ), the off-diagonal part of (Oψ)(σ) is Σ_t b_t, where

    b_t = Σ_σ′ ⟨σ|O|σ′⟩ outer(σ′) c_t(σ′) φ(t·σ′).

Each t·σ′ differs from t·σ in a few modes, so an incremental model gets all of them from one cache.
The identity holds for any operator. If O commutes with the group, b_t is c_t(σ) (Oφ)(t·σ), and a few
terms estimate the sum. Nothing is divided by φ(t·σ), which may vanish.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Real

from projdsl.estimators.connections import Connections
from projdsl.estimators.term_sampling import estimate_sum, select_terms
from projdsl.execution import get_execution_config
from projdsl.nn import orbits
from projdsl.nn.amplitude import Amplitude
from projdsl.nn.distinct import pack_indices
from projdsl.nn.protocols import ImageChanges, find_changes
from projdsl.nn.term_tables import (
    TermTables,
    build_term_tables,
    compute_coefficient_ratios,
    compute_coefficients,
    compute_images,
    get_mode_maps,
    get_space,
    take_terms,
    transform_changes,
)
from projdsl.nn.tiles import get_tile_rows, map_in_tiles, split_evenly
from projdsl.nn.wrappers import FactoredNetwork
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.sector import Terms
from projdsl.symmetry.space import Space

_BLOCK_SIZE = 16
"""Neighbors of each image that are evaluated in one call."""
_TILES_PER_BLOCK = 4


class TermDraws(NamedTuple):
    """How to sample the group sum of each local value.

    Attributes:
        term_count: The number of terms to draw.
        offsets: One uniform random number for each sample.
        reference: An estimate of the mean local value. It affects the variance only.
    """

    term_count: int
    offsets: Float[Array, " batch"]
    reference: Inexact[Array, ""]


class _Rows(NamedTuple):
    """Samples with the weights ⟨σ|O|σ′⟩ outer(σ′)/outer(σ) of their neighbors, and the scale of φ."""

    samples: Real[Array, "batch mode"]
    neighbors: Real[Array, "batch neighbor mode"]
    weights: Inexact[Array, "batch neighbor"]
    log_scale: Float[Array, " batch"]


def _get_tile_shape(space: Space) -> tuple[int, int]:
    """Return the number of images, and of neighbors of each, to evaluate in one call."""
    config = get_execution_config()
    row_count = config.chunk_size or _TILES_PER_BLOCK * get_tile_rows(space.size)
    row_count = min(row_count, _TILES_PER_BLOCK * get_tile_rows(space.size))
    block_size = min(_BLOCK_SIZE, row_count)
    return row_count // block_size, block_size


def _sum_blocks(
    evaluate_block: Callable[[Array, Array], Amplitude],
    rows: _Rows,
    is_selected: Bool[Array, "batch neighbor"],
    size: int,
) -> Inexact[Array, "batch term"]:
    """Sum `evaluate_block(neighbors, weights)`, `[batch, term, summand]`, over the selected neighbors."""
    length = -(-is_selected.shape[1] // size) * size
    packed = jax.vmap(lambda row: pack_indices(row, length)[0])(is_selected)
    counts = is_selected.sum(axis=1, dtype="int32")

    def sum_block(index: Array) -> Array:
        columns = lax.dynamic_slice_in_dim(packed, index * size, size, axis=1)
        is_used = index * size + jnp.arange(size) < counts[:, None]
        neighbors = jnp.take_along_axis(rows.neighbors, columns[..., None], axis=1)
        weights = jnp.where(is_used, jnp.take_along_axis(rows.weights, columns, axis=1), 0)
        psi = evaluate_block(
            jnp.where(is_used[..., None], neighbors, rows.samples[:, None]), weights[:, None]
        )
        return psi.to_linear(rows.log_scale[:, None, None]).sum(axis=-1)

    zero = jnp.zeros_like(jax.eval_shape(sum_block, 0))
    return lax.fori_loop(0, -(-counts.max() // size), lambda index, total: total + sum_block(index), zero)


def _compute_term_values(
    network: FactoredNetwork, terms: Terms, rows: _Rows, tables: TermTables, table_axis: int | None
) -> Inexact[Array, "batch term"]:
    """Return b_t / (outer(σ) exp(log_scale)). `table_axis` is 0 if each sample has its own `tables`."""
    space, incremental = get_space(terms), network.incremental
    block_size = _get_tile_shape(space)[1]

    def map_over_samples[R](function: Callable[..., R], *arrays: object) -> R:
        return jax.vmap(function, (table_axis, *[0] * len(arrays)))(tables, *arrays)

    get_images = functools.partial(map_over_samples, functools.partial(compute_images, terms))
    get_coefficients = functools.partial(map_over_samples, functools.partial(compute_coefficients, terms))

    def evaluate_directly(neighbors: Array, weights: Array) -> Amplitude:
        images = get_images(neighbors)
        psi = network.inner(images.reshape(-1, space.size)).reshape(images.shape[:-1])
        return jax.tree.map(
            jnp.matrix_transpose, psi.times(get_coefficients(space.to_levels(neighbors)))
        ).times(weights)

    is_needed = rows.weights != 0
    if incremental is None:
        return _sum_blocks(evaluate_directly, rows, is_needed, block_size)

    levels, images = space.to_levels(rows.samples), get_images(rows.samples[:, None])[:, 0]
    cache = incremental.create_cache(images.reshape(-1, space.size))

    def evaluate_incrementally(neighbors: Array, weights: Array) -> Amplitude:
        changes = find_changes(rows.samples[:, None], neighbors, incremental.max_changed_modes)
        ratios = map_over_samples(functools.partial(compute_coefficient_ratios, terms), levels, changes).mT
        if incremental.sum_changes is not None:
            maps = map_over_samples(lambda tables, _: get_mode_maps(tables), levels)
            sums = incremental.sum_changes(cache, ImageChanges(changes, *maps), ratios * weights)
            return sums.reshape((*images.shape[:2], 1))
        image_changes = jax.tree.map(
            lambda y: lax.collapse(y, 0, 2), map_over_samples(transform_changes, changes)
        )
        psi = incremental.evaluate_changes(cache, image_changes).reshape((*images.shape[:2], block_size))
        return psi.times(ratios).times(weights)

    is_small = (rows.neighbors != rows.samples[:, None]).sum(
        axis=-1, dtype="int32"
    ) <= incremental.max_changed_modes
    values = _sum_blocks(evaluate_incrementally, rows, is_needed & is_small, block_size)
    values *= get_coefficients(levels[:, None])[:, 0]
    return values + _sum_blocks(evaluate_directly, rows, is_needed & ~is_small, block_size)


def _compute_weights(network: FactoredNetwork, connections: Connections) -> Inexact[Array, "batch neighbor"]:
    samples, neighbors = connections.samples, connections.neighbors
    rows = jnp.concatenate([samples[:, None], neighbors], axis=1)
    flat_rows = lax.collapse(rows, 0, 2)
    outer = map_in_tiles(network.outer, flat_rows, _TILES_PER_BLOCK * get_tile_rows(samples.shape[1]))
    outer = outer.reshape(rows.shape[:2])
    factors = outer.to_linear(outer.log.real[:, :1])
    return jnp.where(connections.is_needed, connections.elements * factors[:, 1:] / factors[:, :1], 0)


def compute_values_by_term(
    network: FactoredNetwork, space: Space, connections: Connections, draws: TermDraws | None = None
) -> tuple[Inexact[Array, " batch"], Float[Array, " batch"]]:
    """Compute local values term by term.

    Args:
        network: The wave function.
        space: Its Hilbert space.
        connections: The operator's rows at the samples.
        draws: How to sample the terms. By default all of them are summed.

    Returns:
        The local values, and the variance that sampling the terms adds to each.
    """
    samples = connections.samples
    if network.average is None:
        terms, total, image_psi = Subspace.from_space(space).sector.terms, network.inner(samples), None
    else:
        terms = network.average.terms
        total, image_psi = orbits.compute_average(network.average, network.inner, samples, keep_terms=True)
    log_scale = total.log.real
    rows = _Rows(samples, connections.neighbors, _compute_weights(network, connections), log_scale)
    denominator, image_count = total.to_linear(log_scale), _get_tile_shape(space)[0]

    if draws is None or image_psi is None:
        part_size = split_evenly(len(terms), image_count)[1]

        def sum_all_terms(rows: _Rows) -> Array:
            compute_part = functools.partial(_compute_term_values, network, terms, rows, table_axis=None)
            return orbits.map_over_terms(terms, compute_part, part_size).sum(axis=1)

        numerator = map_in_tiles(sum_all_terms, rows, image_count // part_size)
        return connections.diagonal + numerator / denominator, jnp.zeros(len(samples))

    def sum_drawn_terms(tile: tuple[_Rows, Amplitude, Array, Array]) -> tuple[Array, Array]:
        rows, image_psi, offsets, baseline = tile
        summands = image_psi.times(orbits.compute_all_coefficients(terms, rows.samples))
        selection = select_terms(offsets, summands.modulus(), draws.term_count)
        tables = take_terms(build_term_tables(terms), selection.indices)
        drawn = jnp.take_along_axis(summands.to_linear(rows.log_scale[:, None]), selection.indices, axis=1)
        return estimate_sum(
            _compute_term_values(network, terms, rows, tables, 0) - baseline[:, None] * drawn, selection
        )

    # The exact sum of the a_t = c_t φ(t·σ) is known, so they serve as a control variate.
    reference = draws.reference
    tiles = (rows, image_psi, draws.offsets, reference - connections.diagonal)
    residual, variance = map_in_tiles(sum_drawn_terms, tiles, max(1, image_count // draws.term_count))
    return reference + residual / denominator, variance / abs(denominator) ** 2
