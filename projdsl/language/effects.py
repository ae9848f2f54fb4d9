"""Detection of stages that leave every state unchanged."""

from collections.abc import Iterator

import numpy as np

from projdsl.errors import Note
from projdsl.plan.plan import Plan
from projdsl.plan.search import find_violations
from projdsl.plan.steps import Mask, Phase, SectorStep, Step
from projdsl.plan.subspace import Subspace, enumerate_small_space

_PROBE_COUNT = 32


def list_no_effect_notes(plan: Plan) -> Iterator[Note]:
    """Yield a note for each projector, mask or phase of `plan` that is the identity on its input."""
    for index, (step, outcome) in enumerate(zip(plan.steps, plan.trace, strict=True)):
        if step.is_identity or outcome.undoes:
            continue
        if (
            cause := _find_no_effect_cause(step, plan.get_input_subspace(index), outcome.subspace)
        ) is not None:
            yield Note(f"{step.text} has no effect: {cause}.", step.span)


def _find_no_effect_cause(step: Step, before: Subspace, after: Subspace) -> str | None:
    """Return why `step`, which maps the subspace `before` to `after`, has no effect, or else None."""
    if isinstance(step, Phase):
        return None if step.phase.has_angles[0] else "its sign is constant on this Hilbert space"
    if isinstance(step, SectorStep):
        if len(step.sector.terms) == 1:
            return "every element acts as a constant on this Hilbert space"
        # Of two nested projectors, the smaller has the smaller weight on the identity.
        weight_before, weight_after = (subspace.sector.terms.weights[0] for subspace in (before, after))
        if np.isclose(weight_before, weight_after, atol=0) or _is_same_small_subspace(before, after):
            return "every state that reaches it is already in its sector"
    if isinstance(step, Mask):
        if step.condition in before.masks or _is_same_small_subspace(before, after):
            return "every state that reaches it already satisfies its condition"
        space = before.space
        is_searchable = enumerate_small_space(space) is None and not space.opaque_constraint
        if is_searchable and not len(find_violations(space, step.condition, np.random.default_rng(0))):
            return "a seeded search found no configuration that it removes"
    return None


def _is_same_small_subspace(outer: Subspace, inner: Subspace) -> bool:
    """Return whether the space can be enumerated, and the nested projectors have equal diagonals."""
    levels = enumerate_small_space(outer.space)
    if levels is None:
        return False
    probes = levels[np.random.default_rng(0).integers(len(levels), size=_PROBE_COUNT)]
    return all(
        np.allclose(
            *(side.sector.compute_diagonal(batch) * side.satisfies_masks(batch) for side in (outer, inner))
        )
        for batch in (probes, levels)
    )
