"""Validation of a whole plan: step order, empty sectors and commutation with the Hamiltonian."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from projdsl.errors import PlanError, SpecError
from projdsl.plan.hamiltonian import find_noncommuting_symmetry
from projdsl.plan.invariance import find_mask_breaking_symmetry
from projdsl.plan.masks import GaussLaw
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Canon, Mask, Phase, SectorStep, Step
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.action import Action

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

_STRICT_HINT = "strict=False keeps the stages as written."


class EmptySector(PlanError):
    """The plan's range is zero. `position` is the index of the first step with an empty output."""

    position = 0


type Namer = Callable[[Action], str]
"""Formats a symmetry for a message."""


def check_views(plan: Plan) -> None:
    """Raise `PlanError` if a step that reshapes configurations is not the innermost one."""
    for step in plan.steps[1:]:
        if not step.requires_flat_input:
            raise PlanError(
                "view must come first",
                step.span,
                "It changes what the network sees, and every other stage needs the flat configuration.",
                f"Write {step.text} |> {plan.steps[0].text} |> ...",
            )


def check_order(
    plan: Plan,
    format_symmetry: Namer,
    make_momentum_error: Callable[[Step, Step], SpecError | None],
    start: int,
) -> None:
    """Raise `PlanError` if a step with an index of at least `start` undoes an earlier one."""
    for index, outcome in enumerate(plan.trace):
        if not outcome.undoes or index < start:
            continue
        step, before = plan.steps[index], plan.get_input_subspace(index)
        if outcome.cause or not isinstance(step, Mask | SectorStep):
            raise PlanError(f"{step.text} undoes an earlier stage", step.span, outcome.cause, _STRICT_HINT)
        earlier = _get_steps_after_last_opaque(plan.steps[:index])
        sectors = [s for s in earlier if isinstance(s, SectorStep)]
        if isinstance(step, Mask):
            generators = before.sector.generators
            violating_generator = generators[find_mask_breaking_symmetry(outcome.subspace, generators) or 0]
            raise PlanError(
                f"{step.text} breaks the symmetry that {' |> '.join(s.text for s in sectors)} made",
                step.span,
                "It removes configurations and keeps their images under"
                f" {format_symmetry(violating_generator)}.",
                "Use a condition that is the same on a whole orbit, or a group that keeps it.",
                _STRICT_HINT,
            )
        if (row := find_mask_breaking_symmetry(before, step.sector.generators)) is not None:
            raise _make_broken_mask_error(step, earlier, before, step.sector.generators[row], format_symmetry)
        if isinstance(step, Canon) and before.sector.multiply(step.sector) is not None:
            raise PlanError(
                f"{step.text} undoes {sectors[-1].text}",
                step.span,
                "It picks a representative without regard to symmetries outside its own group.",
                "Put canon first, or give it the whole group.",
                _STRICT_HINT,
            )
        undone = next((s for s in sectors if s.sector.multiply(step.sector) is None), sectors[-1])
        raise make_momentum_error(undone, step) or _make_noncommuting_error(
            undone, step, before, format_symmetry
        )


def _get_steps_after_last_opaque(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    return steps[max((i + 1 for i, step in enumerate(steps) if step.is_opaque), default=0) :]


def _make_broken_mask_error(
    step: SectorStep, earlier: tuple[Step, ...], before: Subspace, element: Action, format_symmetry: Namer
) -> SpecError:
    masks = [s for s in earlier if isinstance(s, Mask)]
    broken_masks = (
        m
        for m in masks
        if find_mask_breaking_symmetry(replace(before, masks=(m.condition,)), element) is not None
    )
    mask = next(broken_masks, masks[-1])
    advice = "Use a group that keeps the condition, or a condition that is the same on a whole orbit."
    if isinstance(mask.condition, GaussLaw) and element.flip is None:
        advice = (
            "An automorphism that reverses an edge must negate its charge: use aut(G) on an oriented graph."
        )
    return PlanError(
        f"{step.text} refills what {mask.text} removed",
        step.group_span or step.span,
        f"Removed and kept configurations change places under {format_symmetry(element)}.",
        advice,
        _STRICT_HINT,
    )


def _make_noncommuting_error(
    undone: SectorStep, step: SectorStep, before: Subspace, format_symmetry: Namer
) -> SpecError:
    cause = "The two projectors do not commute."
    own_generators, earlier_generators = step.sector.generators, before.sector.generators
    for a, b in (
        (own_generators[i], earlier_generators[j])
        for i in range(len(own_generators))
        for j in range(len(earlier_generators))
    ):
        ab, ba = a.compose(b), b.compose(a)
        if ab.keys[0] != ba.keys[0]:
            signs = ", because of their signs" if np.array_equal(ab.perm, ba.perm) else ""
            cause = f"{format_symmetry(a)} does not commute with {format_symmetry(b)}{signs}."
            break
    return PlanError(
        f"{step.text} undoes {undone.text}",
        step.group_span or step.span,
        cause[0].upper() + cause[1:],
        "The result would not be in the first sector. Drop one, or choose sectors that both keep.",
        _STRICT_HINT,
    )


def check_not_empty(plan: Plan) -> None:
    """Raise `EmptySector` at the first step whose output subspace has dimension 0."""
    ends = [i for i, s in enumerate(plan.steps[1:]) if s.is_opaque or plan.trace[i + 1].undoes]
    for end in [*ends, len(plan.steps) - 1]:
        if len(plan.trace[end].subspace.support_probes):
            continue
        index = next(i for i, outcome in enumerate(plan.trace) if not len(outcome.subspace.support_probes))
        step, subspace = plan.steps[index], plan.trace[index].subspace
        if subspace.dimension != 0:
            raise PlanError(
                f"found no configuration that survives {step.text}",
                step.span,
                "The sector is empty, or too small a part of the space for a seeded search to find.",
            )
        if isinstance(step, SectorStep) and step.sector.is_null:
            cause = "Several elements act alike on this system, and their characters cancel."
        elif subspace.sector.is_null:
            cause = "It contradicts the stages before it."
        else:
            cause = "No state of this Hilbert space " + ("is left after it." if index else "lies in it.")
        error = EmptySector(f"the sector of {step.text} is empty", step.span, cause)
        error.position = index
        raise error


def check_commutes(plan: Plan, hamiltonian: "DiscreteOperator", format_symmetry: Namer) -> None:
    """Raise `PlanError` if a group or a restriction does not commute with `hamiltonian` within the masks."""
    for index, step in enumerate(plan.steps):
        if not isinstance(step, SectorStep):
            continue
        linear = list(takewhile(lambda later: not later.is_opaque, plan.steps[index:]))
        generators, reached = step.sector.generators, plan.trace[index + len(linear) - 1].subspace
        for later in linear:
            if isinstance(later, Phase):
                generators = later.phase.compose(generators.compose(later.phase.invert_phase()))
        row = find_noncommuting_symmetry(
            hamiltonian, generators, reached.kept_configurations, reached.satisfies_masks
        )
        if row is not None:
            raise PlanError(
                f"{step.group_name} is not a symmetry of the Hamiltonian",
                step.group_span or step.span,
                f"H does not commute with {format_symmetry(generators[row])},"
                " so it mixes this sector with others.",
                "Use a group that H keeps. strict=False projects all the same.",
            )
    subspace = plan.final_subspace
    for restriction in subspace.restrictions:
        if conflict := restriction.find_hamiltonian_conflict(subspace, hamiltonian):
            span = next(
                (
                    step.span
                    for step in plan.steps
                    if step.text.startswith(restriction.name.partition("(")[0])
                ),
                None,
            )
            raise PlanError(
                f"{restriction.name} is not a symmetry of the Hamiltonian",
                span,
                conflict,
                "strict=False projects all the same.",
            )
