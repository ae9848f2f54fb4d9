"""Rewrites from plan to plan. Each keeps the amplitudes and the number of steps, and so the parameter tree.

A segment of reorderable steps becomes one average next to the network, with the phases and masks outside it,
where they are computed once instead of once for each element.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from projdsl.plan.invariance import find_mask_breaking_symmetry
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Average, Identity, Mask, Phase, Step
from projdsl.symmetry.sector import Sector

type SectorDetector = Callable[[Average], Sector | None]
"""Returns the part of an average's sector that the bare network is in by construction."""


def _find_segments(plan: Plan) -> Iterator[range]:
    """Yield the index ranges of reorderable steps within which all projectors commute."""
    start = 0
    for index, (step, outcome) in enumerate(zip(plan.steps, plan.trace, strict=True)):
        if not step.is_reorderable:
            yield range(start, index)
            start = index + 1
        elif outcome.undoes:
            stop = index
            while step.is_mask and stop > start and plan.steps[stop - 1].is_mask:
                stop -= 1
            yield range(start, stop)
            start = index + 1
        elif isinstance(step, Average) and start:
            # The masks of this segment may be symmetric only together with those before it.
            masks = tuple(other.condition for other in plan.steps[start:index] if isinstance(other, Mask))
            own_masks = replace(outcome.subspace, masks=masks)
            if find_mask_breaking_symmetry(own_masks, step.sector.generators) is not None:
                yield range(start, index)
                start = index
    yield range(start, len(plan.steps))


def _remove_identities(steps: list[Step]) -> list[Step]:
    return [step for step in steps if not step.is_identity]


def _move_averages_inward(steps: list[Step]) -> list[Step]:
    """Move masks and phases outside the averages: P D = D (D⁻¹ P D), and symmetric masks commute."""
    averages: list[Step] = []
    diagonal_steps: list[Step] = []
    for step in steps:
        if not isinstance(step, Average):
            diagonal_steps.append(step)
            continue
        for earlier in reversed(diagonal_steps):
            if isinstance(earlier, Phase):
                step = replace(step, sector=step.sector.conjugate_by(earlier.phase.invert_phase()))
        averages.append(step)
    return averages + diagonal_steps


def _fuse_averages(steps: list[Step]) -> list[Step]:
    """Replace commuting averages by one sum over one group, whose test for zeros is complete."""
    steps = list(steps)
    for index in range(1, len(steps)):
        first, second = steps[index - 1 : index + 1]
        if isinstance(first, Average) and isinstance(second, Average):
            product = first.sector.multiply(second.sector)
            if product is not None:
                name, irrep = f"{first.group_name} × {second.group_name}", f"{first.irrep}, {second.irrep}"
                steps[index - 1] = Identity(text=first.text, span=first.span)
                steps[index] = Average(product, name, irrep, text=f"{first.text} |> {second.text}")
    return steps


def _sum_over_cosets(detect_input_sector: SectorDetector, steps: list[Step]) -> list[Step]:
    """Reduce the first average to one term for each coset of a symmetry that its input already has."""
    index = next((i for i, step in enumerate(steps) if not step.is_identity), None)
    if index is None or not isinstance(average := steps[index], Average):
        return steps
    input_sector = detect_input_sector(average)
    shared = None if input_sector is None else input_sector.restrict_to(average.sector.group)
    if shared is None or len(average.sector.compute_coset_terms(shared)) in (0, average.passes):
        return steps
    return [*steps[:index], replace(average, input_sector=shared), *steps[index + 1 :]]


def optimise_plan(plan: Plan, detect_network_sector: SectorDetector = lambda _: None) -> Plan:
    """Apply every rewrite to each segment of a plan.

    Args:
        plan: The plan as written.
        detect_network_sector: Reports the symmetries of the bare network. By default it has none.

    Returns:
        A plan with the same amplitudes, whose `rewrites` names the rewrites that changed it.
    """

    def detect_input_sector(start: int, average: Average) -> Sector | None:
        if start == 0:
            return detect_network_sector(average)
        return None if plan.steps[start - 1].is_reorderable else plan.get_input_subspace(start).sector

    steps = list(plan.steps)
    has_fired: dict[str, bool] = {}
    for segment in _find_segments(plan):
        rewrites: dict[str, Callable[[list[Step]], list[Step]]] = {
            "move masks and phases outside the averages": _move_averages_inward,
            "fuse commuting averages": _fuse_averages,
            "sum over cosets": partial(_sum_over_cosets, partial(detect_input_sector, segment.start)),
        }
        for name, rewrite in rewrites.items():
            before = steps[segment.start : segment.stop]
            steps[segment.start : segment.stop] = after = rewrite(before)
            has_fired[name] = has_fired.get(name) or _remove_identities(after) != _remove_identities(before)
    return replace(plan, steps=tuple(steps), rewrites=tuple(name for name in has_fired if has_fired[name]))
