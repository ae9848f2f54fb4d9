"""Plans: one step for each stage of a spec, on one Hilbert space."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from projdsl.errors import Note, PlanError
from projdsl.plan.invariance import find_mask_breaking_symmetry
from projdsl.plan.steps import Outcome, SectorStep, Step
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.space import Space


@dataclass(frozen=True)
class Plan:
    """A sequence of steps, innermost first.

    Attributes:
        space: The Hilbert space.
        steps: One step for each stage.
        notes: Decisions of the compiler that the user should know of.
        rewrites: Names of the optimiser's rewrites that changed this plan.
    """

    space: Space
    steps: tuple[Step, ...]
    notes: tuple[Note, ...] = field(default=(), compare=False)
    rewrites: tuple[str, ...] = field(default=(), compare=False)

    @property
    def passes(self) -> int:
        """Network passes for one amplitude."""
        return math.prod(step.passes for step in self.steps)

    @property
    def deduplicates_inputs(self) -> bool:
        """Whether any step shares evaluations among the rows of a batch."""
        return any(step.deduplicates_inputs for step in self.steps)

    @cached_property
    def trace(self) -> tuple[Outcome, ...]:
        """The outcome of each step."""
        return tuple(_trace_subspaces(self.space, self.steps))

    @property
    def has_undone_step(self) -> bool:
        """Whether any step breaks a symmetry or a mask of an earlier one."""
        return any(outcome.undoes for outcome in self.trace)

    @property
    def defines_sector(self) -> bool:
        """Whether `final_subspace` is the range of the whole plan."""
        return not self.has_undone_step and not any(step.is_opaque for step in self.steps)

    @cached_property
    def final_subspace(self) -> Subspace:
        """The subspace that the output is known to lie in, also after opaque or undone steps."""
        return self.get_input_subspace(len(self.steps))

    def get_input_subspace(self, index: int) -> Subspace:
        """Return the subspace that the input of step `index` is known to lie in."""
        return self.trace[index - 1].subspace if index else Subspace.from_space(self.space)

    def require_subspace(self) -> Subspace:
        """Return the range of the whole plan.

        Raises:
            PlanError: If a step is opaque or undoes an earlier one.
        """
        for step, outcome in zip(self.steps, self.trace, strict=True):
            if step.is_opaque:
                raise PlanError(
                    f"{step.text} is not a linear projector, so it defines no sector",
                    step.span,
                    "Exact results need stages with a known effect on the sector. Leave this stage out.",
                )
            if outcome.undoes:
                raise PlanError(f"{step.text} undoes an earlier stage, so there is no sector", step.span)
        return self.final_subspace


@dataclass(frozen=True)
class CompiledPlan:
    """What a projected model computes. Both plans have the same amplitudes and the same number of steps.

    Attributes:
        written: The steps as the spec gives them, which the checks and the parameter tree refer to.
        optimised: The steps that are evaluated.
    """

    written: Plan
    optimised: Plan

    @property
    def depth(self) -> int:
        """The number of `base` levels above the bare network."""
        return len(self.written.steps)

    def truncate(self, depth: int) -> "CompiledPlan":
        """Return the plan of the innermost `depth` levels."""
        if depth == self.depth:
            return self
        return CompiledPlan(
            *(Plan(plan.space, plan.steps[:depth]) for plan in (self.written, self.optimised))
        )


def _trace_subspaces(space: Space, steps: tuple[Step, ...]) -> Iterator[Outcome]:
    whole_space = subspace = Subspace.from_space(space)
    for index, step in enumerate(steps):
        subspace, undoes, cause = step.transform_subspace(subspace)
        # Consecutive masks are one mask, which may be symmetric although its factors are not.
        is_last_mask = step.is_mask and not (index + 1 < len(steps) and steps[index + 1].is_mask)
        if is_last_mask and find_mask_breaking_symmetry(subspace, subspace.sector.generators) is not None:
            subspace, undoes = replace(subspace, sector=whole_space.sector), True
        if is_last_mask or isinstance(step, SectorStep):
            for restriction in subspace.restrictions:
                if conflict := restriction.find_conflict(subspace):
                    remaining = tuple(other for other in subspace.restrictions if other is not restriction)
                    subspace = replace(subspace, restrictions=remaining)
                    undoes, cause = True, f"It breaks {restriction.name}. {conflict}"
        yield Outcome(subspace, undoes, cause)
