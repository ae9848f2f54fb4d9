"""The weight of a state in a sector."""

import jax
import jax.numpy as jnp
import netket as nk

from projdsl.errors import EstimatorError, PlanError
from projdsl.estimators.full_summation import SummingApply
from projdsl.execution import limit_chunk_size
from projdsl.nn import wrappers
from projdsl.nn.tiles import map_in_tiles
from projdsl.nn.variables import nest_variables
from projdsl.plan.plan import CompiledPlan, Plan
from projdsl.plan.steps import Average, Mask, Phase, Step
from projdsl.plan.subspace import Subspace
from projdsl.steps.spin_projector import SpinRestriction
from projdsl.steps.total_spin import TotalSpin
from projdsl.vqs.projection import get_model


def _list_projector_steps(subspace: Subspace) -> list[Step]:
    """Commuting orthogonal projectors whose product has the range `subspace`."""
    steps: list[Step] = [Average(subspace.sector, "", ""), *map(Mask, subspace.masks)]
    for restriction in subspace.restrictions:
        if not isinstance(restriction, SpinRestriction):
            advice = "Leave this stage out."
            raise PlanError(f"{restriction.name} has no linear projector, so it has no weight", None, advice)
        projector = TotalSpin(subspace.space, restriction.twice_spin, text=restriction.name)
        frame = restriction.operator.frame
        steps += [projector] if frame is None else [Phase(frame.invert_phase()), projector, Phase(frame)]
    return steps


def compute_sector_weight(state: nk.vqs.VariationalState, subspace: Subspace) -> nk.stats.Stats:
    """Compute ⟨ψ|P|ψ⟩/⟨ψ|ψ⟩ as the mean of (Pψ)(σ)/ψ(σ) over |ψ|², whose variance is at most 1/4.

    Args:
        state: A Monte Carlo state, or a `FullSumState`, for which the result is exact.
        subspace: The range of the projector P.

    Returns:
        The weight with its statistical error.

    Raises:
        EstimatorError: If the sampler of `state` does not sample |ψ|².
        PlanError: If `subspace` is not a complex linear space.
        LimitError: If a projector onto a total spin needs too many network passes.
    """
    is_sampled = hasattr(state, "sampler")
    if is_sampled and state.sampler.machine_pow != 2:
        raise EstimatorError(
            f"weight needs samples of |ψ|², and the sampler has machine_pow={state.sampler.machine_pow}"
        )
    space = subspace.space
    plan = Plan(space, tuple(_list_projector_steps(subspace)))
    for step in plan.steps:
        step.check_total_passes(plan.passes * getattr(state, "passes", 1))
    projected = wrappers.build_model(get_model(state), CompiledPlan(plan, plan))
    variables = nest_variables(state.variables, len(plan.steps))
    x = state.samples.reshape(-1, space.size) if is_sampled else state.hilbert.all_states()
    apply_projected = projected.apply if is_sampled else jax.jit(SummingApply(projected, space))
    with limit_chunk_size(state.chunk_size):
        logs = map_in_tiles(state.log_value, x, state.chunk_size or len(x))
        projected_logs = apply_projected(variables, x)
    if is_sampled:
        return nk.stats.statistics(jnp.exp(projected_logs - logs).real.reshape(state.samples.shape[:-1]))
    weight = jnp.exp(jax.nn.logsumexp(2 * projected_logs.real) - jax.nn.logsumexp(2 * logs.real))
    return nk.stats.Stats(mean=weight, error_of_mean=0.0, variance=weight * (1 - weight))
