"""Selection and validation of the sampler and the rule for a projected state."""

from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jaxtyping import Array, Inexact, PRNGKeyArray, Real
from netket.utils import struct

from projdsl.errors import SamplingError
from projdsl.nn.amplitude import Amplitude
from projdsl.nn.probes import convert_to_inputs, estimate_support, find_valid_starts
from projdsl.nn.variables import Variables
from projdsl.plan.masks import GaussLaw
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Mask
from projdsl.plan.subspace import Subspace
from projdsl.sampling.connectivity import TRIAL_COUNT, RuleProbe
from projdsl.sampling.jumps import JumpRule, RuleWrapper
from projdsl.sampling.moves import Configurations, LevelRule, SparseRule
from projdsl.sampling.orbit_sampler import OrbitSampler

_MASK_PROBE_COUNT = 64
_MAX_AUTOREGRESSIVE_CHAIN_COUNT = 256


class LoopRule(nk.sampler.rules.MetropolisRule):
    """Adds one unit of flow around a cycle of the graph, which preserves the Gauss law."""

    law: GaussLaw = struct.field(pytree_node=False)

    def __init__(self, law: GaussLaw) -> None:
        self.law = law

    def transition(
        self, sampler: Any, machine: Any, params: Any, state: Any, key: PRNGKeyArray, σ: Configurations
    ) -> tuple[Configurations, None]:
        space = self.law.space
        levels = self.law.move(space.to_levels(σ), jax.random.uniform(key, (len(σ), 3)))
        return space.to_values(levels).astype(σ.dtype), None

    def __repr__(self) -> str:
        return "LoopRule()"


class ValidStarts(RuleWrapper):
    """Another rule, whose chains start on non-zero amplitudes whenever they are reset."""

    starts: Real[Array, "configuration mode"]

    def __init__(
        self, rule: nk.sampler.rules.MetropolisRule, starts: Real[Array, "configuration mode"]
    ) -> None:
        self.rule, self.starts = rule, starts

    def random_state(
        self, sampler: Any, machine: Any, params: Any, state: Any, key: PRNGKeyArray
    ) -> Configurations:
        σ = self.rule.random_state(sampler, machine, params, state, key)
        return replace_zero_amplitude_chains(σ, machine.apply(params, σ), self.starts)


@jax.jit
def replace_zero_amplitude_chains(
    σ: Configurations, log_psi: Inexact[Array, " chain"], starts: Real[Array, "configuration mode"]
) -> Configurations:
    """Replace each configuration of zero amplitude by another chain's, or by one of `starts` if all are zero.

    Copying another chain preserves any constraint that the rule imposes on its starts.
    """
    is_nonzero, indices = Amplitude(log_psi).is_nonzero, jnp.arange(len(σ))
    copies = σ[jnp.argsort(~is_nonzero)[indices % jnp.maximum(is_nonzero.sum(), 1)]]
    replacements = jnp.where(is_nonzero.any(), copies, starts[indices % len(starts)].astype(σ.dtype))
    return jnp.where(is_nonzero[:, None], σ, replacements)


def _get_plain_rule(sampler: nk.sampler.MetropolisSampler) -> nk.sampler.rules.MetropolisRule:
    return sampler.rule.rule if isinstance(sampler.rule, ValidStarts) else sampler.rule


def add_valid_starts(sampler: nk.sampler.Sampler, plan: Plan) -> nk.sampler.Sampler:
    """Return `sampler` with a `ValidStarts` rule if it resets its chains and cannot leave a zero itself."""
    if not _is_jax_metropolis(sampler) or not sampler.reset_chains or isinstance(sampler, OrbitSampler):
        return sampler
    rule = _get_plain_rule(sampler)
    return sampler.replace(rule=ValidStarts(rule, jnp.asarray(find_valid_starts(plan))))


def is_autoregressive(sampler: nk.sampler.Sampler) -> bool:
    """Return whether `sampler` draws from the model's conditional probabilities."""
    return isinstance(sampler, nk.sampler.ARDirectSampler)


def _is_jax_metropolis(sampler: nk.sampler.Sampler) -> bool:
    return isinstance(sampler, nk.sampler.MetropolisSampler) and not isinstance(
        sampler, nk.sampler.MetropolisSamplerNumpy
    )


def _get_base_rule(rule: nk.sampler.rules.MetropolisRule) -> nk.sampler.rules.MetropolisRule:
    return _get_base_rule(rule.rule) if isinstance(rule, RuleWrapper) else rule


def _has_own_subspace(rule: nk.sampler.rules.MetropolisRule) -> bool:
    """Return whether `rule` chooses its starts, which is how a rule restricts itself to part of a space."""
    return type(rule).random_state is not nk.sampler.rules.MetropolisRule.random_state


def select_sampler(
    sampler: nk.sampler.Sampler, model: nn.Module, variables: Variables, plan: Plan, n_samples: int
) -> nk.sampler.Sampler:
    """Return a sampler with the settings of `sampler`, whose chains reach the whole support of `model`.

    Args:
        sampler: The sampler of the bare network.
        model: The projected model, or a bare one with an empty `plan`.
        variables: The variables of `model`.
        plan: The plan of `model`, as written.
        n_samples: The state's sample count, which the number of new chains must divide.

    Raises:
        SamplingError: If the user's rule can never move under a mask or the space's constraint.
    """
    if is_autoregressive(sampler):
        chain_count = max(n for n in range(1, _MAX_AUTOREGRESSIVE_CHAIN_COUNT + 1) if n_samples % n == 0)
        settings = {"n_chains": chain_count, "machine_pow": sampler.machine_pow, "dtype": sampler.dtype}
        sampler = OrbitSampler(sampler.hilbert, LevelRule.for_space(plan.space), **settings)
    if type(sampler) is nk.sampler.MetropolisSampler:
        sampler = OrbitSampler.around(sampler)
    if not _is_jax_metropolis(sampler):
        return sampler
    subspace = _find_masked_subspace(model, variables, plan)
    probe = RuleProbe(sampler.replace(rule=_get_base_rule(sampler.rule)), model, variables, subspace)
    law = next((mask for mask in subspace.masks if isinstance(mask, GaussLaw)), None)
    if law is not None and not law.is_satisfied(probe.trial_moves[1]).all():
        probe = RuleProbe(sampler.replace(rule=LoopRule(law)), model, variables, subspace)
    rule = probe.sampler.rule
    # The library's own rules are only a first choice, which jumps may complete.
    if not isinstance(rule, SparseRule):
        _check_can_move(probe, plan)
    if not _requires_jumps(probe, plan):
        return probe.sampler
    is_restricted = _has_own_subspace(rule)
    level_rule = None if is_restricted or law is not None else LevelRule.for_space(plan.space)
    allowed = None if is_restricted else probe.allowed_configurations
    table = None if allowed is None else jnp.asarray(convert_to_inputs(plan.space, allowed))
    return sampler.replace(rule=JumpRule(rule, subspace.masks, level_rule, table))


def _requires_jumps(probe: RuleProbe, plan: Plan) -> bool:
    if any(step.restricts_chains for step in plan.steps) or probe.leaves_space:
        return True
    return not _has_own_subspace(probe.sampler.rule) and _describe_disconnection(probe) is not None


def _describe_disconnection(probe: RuleProbe) -> str | None:
    """Return the evidence that the rule does not connect the support, or None if there is none."""
    count = probe.count_components(with_symmetries=isinstance(probe.sampler, OrbitSampler))
    if count is not None:
        return f"Its trial moves leave {count:,} disconnected sets of configurations." if count > 1 else None
    if probe.has_extra_conservation_law:
        return "Its trial moves conserve a sum over modes that the Hilbert space and the masks do not fix."
    return None


def _find_masked_subspace(model: nn.Module, variables: Variables, plan: Plan) -> Subspace:
    """Return the subspace with every mask that the state obeys. Masks inside an opaque step are probed."""
    estimated, known = estimate_support(plan), plan.final_subspace
    if estimated.masks == known.masks:
        return known
    probes = plan.space.sample_uniform(np.random.default_rng(0), _MASK_PROBE_COUNT)
    removed = convert_to_inputs(plan.space, probes[~estimated.satisfies_masks(probes)])
    is_violated = len(removed) and Amplitude(model.apply(variables, removed)).is_nonzero.any()
    return known if is_violated else replace(known, masks=estimated.masks)


def check_can_sample(sampler: nk.sampler.Sampler, model: nn.Module, variables: Variables, plan: Plan) -> None:
    """Check that `sampler`, as it is, can sample `model`. Connectivity is proved if the space can be listed.

    Raises:
        SamplingError: If the sampler is autoregressive, or its rule can never move, leaves the Hilbert space
            or does not connect the configurations of non-zero amplitude.
    """
    if is_autoregressive(sampler):
        raise SamplingError(
            "an autoregressive sampler cannot sample a projected state",
            None,
            "Projection invalidates the conditional probabilities. Use a Metropolis sampler.",
        )
    if not isinstance(sampler, nk.sampler.MetropolisSampler):
        return
    rule = _get_plain_rule(sampler)
    if isinstance(rule, JumpRule):
        return
    probe = RuleProbe(
        sampler.replace(rule=rule), model, variables, _find_masked_subspace(model, variables, plan)
    )
    _check_can_move(probe, plan)
    advice = "Pass a state with a plain MetropolisSampler to project, which adds the missing moves."
    name = type(rule).__name__
    if probe.leaves_space and not isinstance(sampler, OrbitSampler):
        raise SamplingError(f"{name} proposes configurations outside the Hilbert space", None, advice)
    if not _has_own_subspace(rule) and (evidence := _describe_disconnection(probe)):
        raise SamplingError(
            f"{name} cannot reach every configuration of non-zero amplitude", None, evidence, advice
        )


def _check_can_move(probe: RuleProbe, plan: Plan) -> None:
    if probe.can_move:
        return
    space, proposals = plan.space, probe.trial_moves[1]
    is_inside = probe.is_move & space.contains(proposals)
    steps = [step for step in plan.steps if isinstance(step, Mask) and step.condition in probe.subspace.masks]
    advice = "Use a rule that preserves the condition, such as " + (
        "that of MetropolisFermionHop." if space.fermionic else "MetropolisExchange for a fixed sum."
    )
    if steps and is_inside.any():
        step = min(steps, key=lambda step: step.condition.is_satisfied(proposals[is_inside]).sum())
        cause, span = f" under {step.text}", step.span
        if isinstance(step.condition, GaussLaw):
            advice = "Pass a MetropolisLocal state to project, which then moves charge around cycles."
    elif probe.is_move.any():
        cause, span = f" in a Hilbert space with {space.describe_constraint()}", None
    else:
        cause, span, advice = "", None, ""
    raise SamplingError(
        f"{type(probe.sampler.rule).__name__} can never move{cause}",
        span,
        f"None of {TRIAL_COUNT:,} trial moves led from an allowed configuration to a different one.",
        advice,
    )
