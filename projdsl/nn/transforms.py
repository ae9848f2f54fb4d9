"""How each kind of step transforms amplitudes, and the base class for new kinds."""

import functools
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Real

from projdsl.nn import orbits
from projdsl.nn.amplitude import LOG_ZERO, Amplitude, Network
from projdsl.nn.term_tables import convert_turns_to_factors
from projdsl.plan import steps
from projdsl.plan.masks import Condition
from projdsl.plan.plan import CompiledPlan
from projdsl.plan.subspace import Subspace, find_kept_configurations
from projdsl.symmetry.space import Space

type Configurations = Real[Array, "batch mode"]
"""Rows of NetKet's local values."""


@dataclass(frozen=True, eq=False)
class StepContext:
    """The environment in which a step is evaluated.

    Attributes:
        plan: The plan up to and including the step.
        parameters: The step's own parameters, named as by `NetworkStep.initialize_parameters`.
        single_call: Whether the inner network has Flax side effects, as during `init`. It must then be
            called outside any JAX loop.
    """

    plan: CompiledPlan
    parameters: Mapping[str, Array]
    single_call: bool = False

    @property
    def space(self) -> Space:
        """The Hilbert space."""
        return self.plan.written.space

    @property
    def input_subspace(self) -> Subspace:
        """The subspace that the inner network is known to lie in."""
        with jax.ensure_compile_time_eval():
            return self.plan.written.get_input_subspace(self.plan.depth - 1)

    @property
    def output_subspace(self) -> Subspace:
        """The subspace that the step's output is known to lie in."""
        with jax.ensure_compile_time_eval():
            return self.plan.written.final_subspace


@dataclass(frozen=True, eq=False, repr=False)
class NetworkStep(steps.Step):
    """Base class for a step that defines its own evaluation. A subclass is a frozen dataclass."""

    @abstractmethod
    def transform_amplitudes(self, inner: Network, x: Configurations, context: StepContext) -> Amplitude:
        """Return the output amplitudes at `x`, from those that `inner` gives for any configurations."""

    def initialize_parameters(self, subspace: Subspace) -> Mapping[str, ArrayLike]:
        """Return the initial trainable parameters for an input in `subspace`. By default there are none."""
        return {}

    def fit_parameters(self, state: Any, depth: int) -> None:
        """Adapt this step's parameters, `depth` levels down, in the NetKet state that `project` has built."""

    def get_content(self) -> Hashable:
        return tuple(getattr(self, member.name) for member in fields(self) if member.compare)


@functools.singledispatch
def apply_step(step: steps.Step, inner: Network, x: Configurations, context: StepContext) -> Amplitude:
    """Return the amplitudes at `x` of the wave function that `step` makes of `inner`.

    Raises:
        TypeError: If no evaluation is defined for the class of `step`.
    """
    raise TypeError(
        f"no evaluation is defined for the step class {type(step).__name__}: "
        "derive it from projdsl.NetworkStep and implement transform_amplitudes"
    )


@apply_step.register
def _apply_network_step(step: NetworkStep, inner: Network, x: Array, context: StepContext) -> Amplitude:
    return step.transform_amplitudes(inner, x, context)


@apply_step.register
def _apply_identity(
    step: steps.Identity | steps.Assume, inner: Network, x: Array, context: StepContext
) -> Amplitude:
    return inner(x)


def _evaluate_where(
    condition: Condition, fallback_log: float, inner: Network, x: Array, context: StepContext
) -> Amplitude:
    """Return `inner(x)` where `condition` holds, and log ψ = `fallback_log` elsewhere."""
    space = context.space
    is_kept = condition.is_satisfied(space.to_levels(x))
    earlier = [step.condition for step in context.plan.optimised.steps[:-1] if isinstance(step, steps.Mask)]
    with jax.ensure_compile_time_eval():
        kept = find_kept_configurations(space, (*earlier, condition))
    if len(kept):
        # The network may be singular at a removed configuration, which would give a NaN gradient.
        placeholder_configuration = jnp.asarray(space.to_values(kept[len(kept) // 2]), x.dtype)
        x = jnp.where(is_kept[:, None], x, placeholder_configuration)
    return inner(x).where(is_kept, fallback_log)


@apply_step.register
def _apply_mask(step: steps.Mask, inner: Network, x: Array, context: StepContext) -> Amplitude:
    return _evaluate_where(step.condition, LOG_ZERO, inner, x, context)


@apply_step.register
def _apply_override(step: steps.Override, inner: Network, x: Array, context: StepContext) -> Amplitude:
    return _evaluate_where(step.condition, step.value, inner, x, context)


@apply_step.register
def _apply_phase(step: steps.Phase, inner: Network, x: Array, context: StepContext) -> Amplitude:
    phase = step.phase
    turns = phase.compute_turns(context.space.to_levels(x))
    factors = convert_turns_to_factors(turns, real=phase.has_real_angles)
    return inner(x).times(factors[:, 0] * np.real_if_close(np.exp(2j * np.pi * phase.offset[0])))


@apply_step.register
def _apply_average(step: steps.Average, inner: Network, x: Array, context: StepContext) -> Amplitude:
    return orbits.compute_average(step, inner, x, whole=context.single_call)[0]


@apply_step.register
def _apply_canon(step: steps.Canon, inner: Network, x: Array, context: StepContext) -> Amplitude:
    representatives = orbits.find_representatives(step.sector.terms, x)
    amplitude = inner(representatives.configuration)
    if step.sector.terms.positive:
        return amplitude
    is_zero = orbits.is_symmetry_zero(step.sector, context.space.to_levels(x))
    return amplitude.times(representatives.factor).where(~is_zero)


@apply_step.register
def _apply_view(step: steps.View, inner: Network, x: Array, context: StepContext) -> Amplitude:
    return inner(jax.vmap(lambda row: einops.rearrange(row, step.pattern, **dict(step.lengths)))(x))
