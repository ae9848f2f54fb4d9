"""Detection of a projector that leaves only rounding errors of a state."""

import numpy as np
from jaxtyping import Real

from projdsl.errors import ModelError
from projdsl.nn import wrappers
from projdsl.nn.amplitude import is_log_zero
from projdsl.nn.probes import compute_sum_and_terms, convert_to_inputs, estimate_support
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Average
from projdsl.vqs.netket_internals import Variables

_ROUNDING_MULTIPLE = 16
"""A sum below this many rounding errors of its terms counts as zero."""
_PROBE_COUNT = 32
_MAX_SAMPLE_PROBES = 8
_ADVICE = "Choose a sector that contains it, or break its symmetry by adding noise to the parameters."

type Configurations = Real[np.ndarray, "batch mode"]


class AnnihilatedState(ModelError):
    """The state has no component in the sector."""


def check_not_annihilated(
    model: wrappers.Wrapper, variables: Variables, samples: Configurations | None
) -> None:
    """Check that no stage of `model` reduces the state to rounding errors.

    Args:
        model: The projected model.
        variables: Its variables.
        samples: Samples of the unprojected state, which supplement the seeded probes, or None.

    Raises:
        AnnihilatedState: If a sum is within rounding of zero on all probes.
    """
    plan = model.plan.written
    x = _select_probes(plan, samples)
    _check_averages(model, variables, x)
    # Such a step returns exact zeros in place of rounding errors.
    steps = [step for step in plan.steps if step.can_annihilate]
    if steps and is_log_zero(model.apply(variables, x)).all():
        names = " or ".join(step.text for step in steps)
        detail = "The amplitude is zero at every probe: the state lies in other sectors."
        raise AnnihilatedState(f"{names} annihilates this state", steps[-1].span, detail, _ADVICE)


def _check_averages(model: wrappers.Wrapper, variables: Variables, x: Configurations) -> None:
    plan = model.plan.written
    for wrapper, base_variables in wrappers.iterate_levels(model, variables):
        step = wrapper.step
        if not isinstance(step, Average):
            continue
        weight, rounding_error = _estimate_weight(step, wrapper, base_variables, x)
        if weight**0.5 < _ROUNDING_MULTIPLE * rounding_error:
            # A fused step has no span: point at the last written stage that it contains.
            sources = (s for s in reversed(plan.steps) if s.span and s.text and step.text.endswith(s.text))
            raise AnnihilatedState(
                f"{step.text} annihilates this state",
                next(sources, step).span,
                f"The surviving weight is {weight:.1e}, a rounding error: the state lies in other sectors.",
                _ADVICE,
            )


def _select_probes(plan: Plan, samples: Configurations | None) -> Configurations:
    """Return configurations at which the plan forces no zero, starting with those among `samples`."""
    space, subspace = plan.space, estimate_support(plan)
    levels = subspace.support_probes[: _PROBE_COUNT - _MAX_SAMPLE_PROBES]
    if samples is not None:
        sampled = space.to_levels(samples.reshape(-1, space.size)[:_MAX_SAMPLE_PROBES])
        sampled = sampled[subspace.satisfies_masks(sampled)]
        if len(sampled):
            levels = np.concatenate([sampled[subspace.sector.compute_diagonal(sampled) > 0], levels])
    return convert_to_inputs(space, levels, _PROBE_COUNT)


def _estimate_weight(
    step: Average, wrapper: wrappers.Wrapper, base_variables: Variables, x: Configurations
) -> tuple[float, float]:
    """Return Σ|Pψ|² relative to the mean squared term on `x`, and the relative rounding error of a term.

    The weight is NaN if the network returns NaN, so that no comparison with it holds.
    """
    if not step.passes:
        return 0.0, 1.0
    log_sums, log_terms = map(np.asarray, compute_sum_and_terms(step, wrapper.base, base_variables, x))
    log_scale = log_terms.max()
    if is_log_zero(log_scale):
        return 0.0, 1.0
    squared_sum = np.exp(2 * (log_sums.real - log_scale)).sum()
    squared_terms = np.exp(2 * (log_terms - log_scale)).mean(axis=1).sum()
    return squared_sum / squared_terms, np.finfo(log_terms.dtype).eps * (1 + abs(log_scale))
