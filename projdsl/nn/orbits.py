"""Sums and searches over the images of configurations, in tiles over configurations and terms."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int, PyTree, Real

from projdsl.nn.amplitude import Amplitude, Network, compute_weighted_sum
from projdsl.nn.term_tables import (
    TermTables,
    build_term_tables,
    compute_coefficients,
    compute_images,
    get_space,
    split_term_tables,
)
from projdsl.nn.tiles import get_tile_rows, map_in_tiles, split_evenly
from projdsl.plan.steps import Average
from projdsl.symmetry.action import Action, apply_permutation
from projdsl.symmetry.sector import Sector, Terms

_SEARCH_TILE_SCALE = 8
"""A search over images runs no network, so its tiles are this much larger."""
_SAMPLES_PER_PARTIAL_TILE = 8


def _get_terms_per_tile(terms: Terms) -> int:
    row_count = get_tile_rows(terms.elements.size)
    if len(terms) <= row_count:
        return len(terms)
    return split_evenly(len(terms), max(1, row_count // _SAMPLES_PER_PARTIAL_TILE))[1]


def get_samples_per_tile(terms: Terms) -> int:
    """Return the number of configurations whose images fill one tile of network inputs."""
    return max(1, get_tile_rows(terms.elements.size) // _get_terms_per_tile(terms))


def get_search_tile_size(terms: Terms) -> int:
    """Return the number of configurations to search at a time for representatives or symmetry zeros."""
    return _SEARCH_TILE_SCALE * get_samples_per_tile(terms)


def map_over_terms(
    terms: Terms, function: Callable[[TermTables], PyTree[Array]], part_size: int | None = None
) -> PyTree[Array]:
    """Apply `function` to `part_size` terms at a time, and concatenate its results along axis 1."""
    tables, part_size = build_term_tables(terms), part_size or _get_terms_per_tile(terms)
    if part_size >= len(terms):
        return function(tables)
    results = lax.map(jax.checkpoint(function, prevent_cse=False), split_term_tables(tables, part_size))
    return jax.tree.map(
        lambda y: y.swapaxes(0, 1).reshape(y.shape[1], -1, *y.shape[3:])[:, : len(terms)], results
    )


def _convert_to_action(terms: Terms, tables: TermTables) -> Action:
    perm, flip = jax.tree.map(lambda table: table.T, (tables.perm, tables.flip))
    return Action(perm, flip, None, 0.0, terms.elements.space)


def _is_diagonal_zero(sector: Sector, is_fixed: Array, coefficients: Array) -> Bool[Array, " batch"]:
    return jnp.where(is_fixed, coefficients.real, 0).sum(axis=1) < sector.zero_threshold


def is_symmetry_zero(sector: Sector, levels: Int[Array, "batch mode"]) -> Bool[Array, " batch"]:
    """Return whether ⟨x|P|x⟩ = 0, where the group sum would give rounding noise with a large gradient."""
    terms = sector.terms
    if terms.positive:
        return jnp.zeros(len(levels), bool)

    def test_tile(levels: Array) -> Array:
        def find_fixed_terms(tables: TermTables) -> tuple[Array, Array]:
            is_fixed = _convert_to_action(terms, tables).is_fixed_point(levels)
            return is_fixed, compute_coefficients(terms, tables, levels)

        return _is_diagonal_zero(sector, *map_over_terms(terms, find_fixed_terms))

    return map_in_tiles(test_tile, levels, get_search_tile_size(terms))


def compute_average(
    step: Average,
    network: Network,
    x: Real[Array, "batch mode"],
    *,
    whole: bool = False,
    keep_terms: bool = False,
) -> tuple[Amplitude, Amplitude | None]:
    """Compute (Pψ)(x) = Σ_t c_t(x) ψ(t·x).

    Args:
        step: The projector P.
        network: The wave function ψ.
        x: The configurations.
        whole: Whether to call `network` once, outside any loop.
        keep_terms: Whether to return ψ(t·x) too.

    Returns:
        The sums `[batch]`, and ψ(t·x) as `[batch, term]`, or None without `keep_terms`.
    """
    terms = step.terms
    space = get_space(terms)
    # A sum over the whole group contains every element that fixes x, so its images reveal the zeros.
    can_find_zeros = step.input_sector is None and not terms.positive

    def sum_tile(x: Array) -> tuple[Amplitude, Amplitude | None]:
        def evaluate_terms(tables: TermTables) -> tuple[Amplitude, Array, Array | None]:
            images = compute_images(terms, tables, x)
            amplitudes = network(images.reshape(-1, space.size))
            return (
                jax.tree.map(lambda y: y.reshape(images.shape[:2]), amplitudes),
                compute_coefficients(terms, tables, space.to_levels(x)),
                _convert_to_action(terms, tables).is_fixed_point(space.to_levels(x))
                if can_find_zeros
                else None,
            )

        amplitudes, coefficients, is_fixed = map_over_terms(
            terms, evaluate_terms, len(terms) if whole else None
        )
        total = jax.tree.map(
            lambda y: y[:, 0], compute_weighted_sum(amplitudes, coefficients, positive=terms.positive)
        )
        if can_find_zeros:
            total = total.where(~_is_diagonal_zero(step.sector, is_fixed, coefficients))
        return total, amplitudes if keep_terms else None

    total, amplitudes = sum_tile(x) if whole else map_in_tiles(sum_tile, x, get_samples_per_tile(terms))
    if not can_find_zeros:
        total = total.where(~is_symmetry_zero(step.sector, space.to_levels(x)))
    return total, amplitudes


def compute_all_coefficients(terms: Terms, x: Real[Array, "batch mode"]) -> Inexact[Array, "batch term"]:
    """Return the coefficient c_t(x) of ψ(t·x) in (Pψ)(x), for each row of `x` and every term."""
    levels = get_space(terms).to_levels(x)
    return map_over_terms(terms, lambda tables: compute_coefficients(terms, tables, levels))


def apply_chosen_elements(
    terms: Terms, x: Real[Array, "batch mode"], chosen: Int[Array, " batch"], *, inverse: bool = False
) -> Real[Array, "batch mode"]:
    """Apply to each row of `x` the element of the term with index `chosen`, or its inverse."""
    elements = terms.elements
    source, flipped = (elements.perm, elements.flip) if inverse else elements.sources
    flipped = None if flipped is None else jnp.asarray(flipped)[chosen]
    apply_to_rows = jax.vmap(apply_permutation, (0, 0, 0, None))
    return apply_to_rows(x, jnp.asarray(source)[chosen], flipped, get_space(terms).value_top)


class Representatives(NamedTuple):
    """For a ψ in a one-dimensional sector, ψ(x) = factor · ψ(configuration)."""

    configuration: Real[Array, "batch mode"]
    factor: Inexact[Array, " batch"]
    code: Float[Array, "batch word"]
    """Integers that are equal exactly where the configurations are."""


def find_representatives(terms: Terms, x: Real[Array, "batch mode"]) -> Representatives:
    """Return the lexicographically first image of each row of `x` under the elements of `terms`."""
    space = get_space(terms)

    def search_tile(x: Array) -> Representatives:
        levels = space.to_levels(x)

        def encode_images(tables: TermTables) -> tuple[Array, Array]:
            codes = _convert_to_action(terms, tables).compute_codes(levels)
            return codes, compute_coefficients(terms, tables, levels)

        codes, coefficients = map_over_terms(terms, encode_images)
        is_minimal, words = jnp.ones(codes.shape[:2], bool), []
        for word in range(codes.shape[2]):
            words.append(jnp.where(is_minimal, codes[..., word], jnp.inf).min(axis=1))
            is_minimal &= codes[..., word] == words[-1][:, None]
        chosen = jnp.where(is_minimal, jnp.arange(len(terms), dtype="int32"), len(terms)).min(axis=1)
        factor = jnp.take_along_axis(coefficients, chosen[:, None], axis=1)[:, 0]
        configuration = apply_chosen_elements(terms, x, chosen)
        return Representatives(configuration, factor / abs(factor), jnp.stack(words, axis=1))

    return map_in_tiles(search_tile, x, get_search_tile_size(terms))
