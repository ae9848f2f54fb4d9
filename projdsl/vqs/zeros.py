"""The exact zeros of a projected state, which samples of |ψ|² never visit and some estimators require."""

import enum

import netket as nk

from projdsl.nn.wrappers import Wrapper
from projdsl.plan.hamiltonian import find_noncommuting_symmetry
from projdsl.plan.masks import NotVacuum
from projdsl.plan.plan import Plan
from projdsl.vqs.netket_internals import get_module
from projdsl.vqs.operators import Operator


class ReachedZeros(enum.Enum):
    """The zeros of ψ at which Aψ may be non-zero, for an operator A."""

    NONE = enum.auto()
    VACUUM = enum.auto()
    ANY = enum.auto()


def _find_first_step_with_zeros(plan: Plan) -> int | None:
    subspaces = (outcome.subspace for outcome in plan.trace)
    has_zeros = (subspace.masks or not subspace.sector.terms.positive for subspace in subspaces)
    return next((index for index, found in enumerate(has_zeros) if found), None)


def get_plan_with_zeros(state: nk.vqs.VariationalState) -> Plan | None:
    """Return the plan of the model of any `state`, or None if no stage can make an amplitude zero."""
    model = get_module(state)
    if isinstance(model, Wrapper) and _find_first_step_with_zeros(model.plan.written) is not None:
        return model.plan.written
    return None


def classify_reached_zeros(state: nk.vqs.VariationalState, operator: Operator) -> ReachedZeros:
    """Return the smallest class that is known to contain the zeros of `state` that `operator` reaches."""
    plan = get_plan_with_zeros(state)
    if plan is None:
        return ReachedZeros.NONE
    start = _find_first_step_with_zeros(plan)
    if plan.has_undone_step or any(step.is_opaque for step in plan.steps[start:]):
        return ReachedZeros.ANY
    subspace = plan.final_subspace
    if not all(isinstance(mask, NotVacuum) for mask in subspace.masks):
        return ReachedZeros.ANY
    if not subspace.sector.terms.positive:
        noncommuting_index = find_noncommuting_symmetry(
            operator, subspace.sector.generators, subspace.kept_configurations, subspace.satisfies_masks
        )
        if noncommuting_index is not None:
            return ReachedZeros.ANY
    return ReachedZeros.VACUUM if subspace.masks and plan.space.vacuum is not None else ReachedZeros.NONE
