"""Shared evaluation for steps that sum the inner network over many configurations for each one."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Bool, Real

from projdsl.nn import orbits
from projdsl.nn.amplitude import Amplitude, Network
from projdsl.nn.distinct import evaluate_distinct
from projdsl.nn.tiles import map_in_tiles
from projdsl.nn.transforms import Configurations, StepContext

_MAX_TILE_ENTRIES = 2**24
_MIN_ASSUMED_PASSES = 4
"""Neighbours repeat so often that the search for duplicates pays off even for a single-pass network."""


def map_in_neighbour_tiles(
    function: Callable[[Configurations], Amplitude], x: Configurations, context: StepContext
) -> Amplitude:
    """Return `function(x)`, in the largest tiles whose neighbours fit in `_MAX_TILE_ENTRIES` entries."""
    if context.single_call:
        return function(x)
    entries_per_row = context.plan.optimised.steps[-1].passes * context.space.size
    return map_in_tiles(function, x, max(1, _MAX_TILE_ENTRIES // entries_per_row))


def evaluate_neighbours(
    inner: Network,
    neighbours: Real[Array, "batch term mode"],
    is_needed: Bool[Array, "batch term"],
    context: StepContext,
) -> Amplitude:
    """Return `inner` at the needed `neighbours`, from one evaluation for each orbit, and zero elsewhere.

    Args:
        inner: The network beneath the step.
        neighbours: The connected configurations of each row of a batch.
        is_needed: Which of `neighbours` have a non-zero coefficient.
        context: The plan up to the step.

    Returns:
        The amplitudes, with the shape of `is_needed`.
    """
    rows = neighbours.reshape(-1, context.space.size)
    if context.single_call:
        amplitudes = inner(rows)
    else:
        inner_plan = context.plan.truncate(context.plan.depth - 1).optimised
        amplitudes = evaluate_distinct(
            inner,
            rows,
            is_needed.ravel(),
            context.input_subspace,
            max(_MIN_ASSUMED_PASSES, inner_plan.passes),
            differentiable=True,
            network_deduplicates=inner_plan.deduplicates_inputs,
        )
    return jax.tree.map(lambda part: part.reshape(is_needed.shape), amplitudes).where(is_needed)


def remove_symmetry_zeros(amplitude: Amplitude, x: Configurations, context: StepContext) -> Amplitude:
    """Return `amplitude` with exact zeros where the step's sector vanishes, in place of rounding error."""
    sector = context.output_subspace.sector
    return amplitude.where(~orbits.is_symmetry_zero(sector, context.space.to_levels(x)))
