"""The projector onto a total spin, as a sum over the arrangements of the unpaired spins."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from projdsl.errors import LimitError
from projdsl.nn.amplitude import Amplitude, Network, compute_weighted_sum
from projdsl.nn.transforms import Configurations, NetworkStep, StepContext
from projdsl.plan.steps import Outcome
from projdsl.plan.subspace import Subspace
from projdsl.steps.neighbour_sums import evaluate_neighbours, map_in_neighbour_tiles, remove_symmetry_zeros
from projdsl.steps.spin_operator import SpinSquared, compute_site_order_signs, split_spin_levels
from projdsl.steps.spin_projector import (
    SpinRestriction,
    compute_projector_row,
    count_max_unpaired,
    count_spins,
    format_spin,
)
from projdsl.symmetry.space import Space

MAX_PASSES = 50_000
_ROUNDING_ULPS = 4


@dataclass(frozen=True, eq=False, repr=False)
class TotalSpin(NetworkStep):
    """Projects onto total spin `twice_spin`/2. `space` holds spins 1/2 or spinful fermions, at fixed Sz."""

    space: Space
    twice_spin: int

    symbol, definition = "S", "projects on the eigenvalue S(S+1) of S², as a sum over arrangements of spins"
    can_annihilate = deduplicates_inputs = True

    @property
    def passes(self) -> int:
        unpaired_count = count_max_unpaired(self.space)
        return math.comb(unpaired_count, self._count_up_spins(unpaired_count))

    def _count_up_spins(self, unpaired_count: int) -> int:
        up_count, down_count = count_spins(self.space)
        return (unpaired_count + up_count - down_count) // 2

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        restriction = SpinRestriction(self.twice_spin, SpinSquared(self.space))
        cause = restriction.find_conflict(subspace)
        for other in subspace.restrictions:
            if isinstance(other, SpinRestriction) and other.operator.frame is not None:
                cause = f"The phase after {other.name} has rotated S²."
        if cause:
            return Outcome(Subspace.from_space(self.space).add_restriction(restriction), True, cause)
        return Outcome(subspace.add_restriction(restriction))

    def describe(self) -> str:
        return f"total spin {format_spin(self.twice_spin)}, in at most {self.passes:,} terms"

    def check_total_passes(self, total_passes: int) -> None:
        if total_passes > MAX_PASSES:
            raise LimitError(
                f"with {self.text}, one amplitude costs {total_passes:,} network passes, and the limit is"
                f" {MAX_PASSES:,}",
                self.span,
                f"It sums over up to {self.passes:,} arrangements of the unpaired spins.",
                "Train H + λS² instead, with spin_penalty, in the space with Sz = S.",
            )

    @cached_property
    def _tables(
        self,
    ) -> tuple[Bool[np.ndarray, "count term spin"], Bool[np.ndarray, "count term"], np.ndarray]:
        """For each number of unpaired spins: the padded arrangements, their mask, and the projector row."""
        max_count = count_max_unpaired(self.space)
        arrangements = np.zeros((max_count + 1, self.passes, max(1, max_count)), bool)
        is_term = np.zeros((max_count + 1, self.passes), bool)
        for count in range(max_count, self.twice_spin - 1, -2) if self.space.fermionic else [max_count]:
            up_positions = np.array(
                list(itertools.combinations(range(count), self._count_up_spins(count))), int
            )
            arrangements[count, np.arange(len(up_positions))[:, None], up_positions] = True
            is_term[count, : len(up_positions)] = True
        rows = [compute_projector_row(self.space, self.twice_spin, count) for count in range(max_count + 1)]
        return arrangements, is_term, np.array(rows)

    def transform_amplitudes(self, inner: Network, x: Configurations, context: StepContext) -> Amplitude:
        if self.space.fermionic:
            result = map_in_neighbour_tiles(
                lambda rows: self._project_fermions(inner, rows, context), x, context
            )
            return remove_symmetry_zeros(result, x, context)
        # Every configuration of spins has the same arrangements, so they are evaluated once for the batch.
        arrangements, _, rows = self._tables
        arrangements = arrangements[-1].astype(np.int32)
        is_needed = jnp.ones((1, self.passes), bool)
        configurations = jnp.asarray(self.space.to_values(arrangements), x.dtype)[None]
        terms = evaluate_neighbours(inner, configurations, is_needed, context)

        def project_tile(x: Configurations) -> Amplitude:
            is_down = 1 - self.space.to_levels(x)
            distances = jnp.matmul(
                is_down.astype("float32"), arrangements.T.astype("float32"), precision="highest"
            )
            return _sum_terms(terms, jnp.asarray(rows[-1])[distances.astype("int32")])

        return remove_symmetry_zeros(map_in_neighbour_tiles(project_tile, x, context), x, context)

    def _project_fermions(self, inner: Network, x: Configurations, context: StepContext) -> Amplitude:
        space, levels = self.space, self.space.to_levels(x)
        arrangements, is_term, rows = map(jnp.asarray, self._tables)
        is_up, is_down = split_spin_levels(space, levels)
        is_unpaired = is_up + is_down
        counts, ranks = is_unpaired.sum(axis=1), jnp.maximum(is_unpaired.cumsum(axis=1) - 1, 0)
        becomes_up = jnp.take_along_axis(arrangements[counts], ranks[:, None], axis=2) * is_unpaired[:, None]
        changes = becomes_up - is_up[:, None]
        neighbours = levels[:, None] + jnp.concatenate([-changes, changes], axis=2)
        signs = compute_site_order_signs(space, neighbours) * compute_site_order_signs(space, levels)[:, None]
        coefficients = signs * rows[counts[:, None], (changes > 0).sum(axis=2)] * is_term[counts]
        terms = evaluate_neighbours(
            inner, space.to_values(neighbours).astype(x.dtype), coefficients != 0, context
        )
        return _sum_terms(terms, coefficients)


def _sum_terms(terms: Amplitude, coefficients: Float[Array, "batch term"]) -> Amplitude:
    """Return Σ coefficients · terms, with an exact zero where the terms cancel to rounding error."""
    terms = jax.tree.map(lambda part: jnp.broadcast_to(part, coefficients.shape), terms)
    total = compute_weighted_sum(terms, coefficients, positive=False)
    magnitudes = Amplitude(terms.log.real, None if terms.factor is None else abs(terms.factor))
    scale = jax.lax.stop_gradient(compute_weighted_sum(magnitudes, abs(coefficients), positive=False).factor)
    assert total.factor is not None and scale is not None
    is_significant = ~(abs(total.factor) <= _ROUNDING_ULPS * jnp.finfo(scale.dtype).eps * scale)
    return jax.tree.map(lambda part: part[:, 0], total.where(is_significant))
