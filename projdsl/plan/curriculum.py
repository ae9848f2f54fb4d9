"""Chains of subgroups, under which training can start at a fraction of the cost of the whole group."""

import numpy as np
from jaxtyping import Bool, Int

from projdsl.plan.plan import Plan
from projdsl.plan.steps import Average
from projdsl.symmetry.group import Group
from projdsl.symmetry.sector import Sector

_MIN_INDEX = 8
"""A subgroup must be this many times smaller than the next group, to repay its compilation."""
_MIN_TOTAL_PASSES = 512
"""Under a smaller group, the fixed costs of a step cancel what a subgroup saves."""
_MIN_PASSES = 12
"""With fewer terms the linear solve dominates a step, so a smaller subgroup would save little."""
_MAX_CANDIDATE_COUNT = 24
"""The elements are in the order of their word length, so these are the generators and short products."""
_MAX_START_COUNT = 6


def derive_curriculum(optimised: Plan) -> list[Plan]:
    """Return plans that project on a chain of subgroups, smallest first, with the restricted characters.

    Args:
        optimised: An optimised plan.

    Returns:
        Plans with the parameter tree of `optimised`, whose ranges contain its range. The list is empty unless
        `optimised` is one full group sum with a one-dimensional character, and any masks and phases.
    """
    averages = [step for step in optimised.steps if isinstance(step, Average)]
    if len(averages) != 1 or not all(step.is_reorderable for step in optimised.steps):
        return []
    if not optimised.defines_sector or not averages[0].sector.one_dimensional or averages[0].input_sector:
        return []
    if optimised.passes < _MIN_TOTAL_PASSES:
        return []
    plans: list[Plan] = []
    average = averages[0]
    while average.passes >= _MIN_INDEX * _MIN_PASSES:
        sector = _restrict_to_subgroup(average.sector)
        average = Average(sector, f"a subgroup of {averages[0].group_name}", average.irrep, text=average.text)
        if average.passes < _MIN_PASSES:
            break
        steps = tuple(average if step is averages[0] else step for step in optimised.steps)
        plans.insert(0, Plan(optimised.space, steps))
    return plans


def _restrict_to_subgroup(sector: Sector) -> Sector:
    """Return `sector` on the largest subgroup of index at least `_MIN_INDEX` that a greedy search finds."""
    group = sector.group
    candidates = np.arange(1, min(len(group), _MAX_CANDIDATE_COUNT))
    orderings = (np.roll(candidates, -start) for start in range(min(len(group.generators), _MAX_START_COUNT)))
    is_member = max((_generate_greedily(group, ordering) for ordering in orderings), key=np.count_nonzero)
    return Sector.from_characters(group.elements[is_member], sector.weights[is_member].conj() * len(group))


def _generate_greedily(
    group: Group, candidates: Int[np.ndarray, " candidate"]
) -> Bool[np.ndarray, " element"]:
    """Return the members of the subgroup that takes in each of `candidates` while its index allows."""
    generators = group.scalar_elements[0].tolist()
    is_member = np.arange(len(group)) == 0
    for candidate in candidates.tolist():
        if not is_member[candidate]:
            extended = [*generators, candidate]
            is_generated = group.decompose_cosets(extended, np.ones(len(extended)))[0] == 0
            if is_generated.sum() * _MIN_INDEX <= len(group):
                generators, is_member = extended, is_generated
    return is_member
