"""Proposals that cross regions of zero amplitude, mixed into another rule with detailed balance."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Real
from netket.utils import struct

from projdsl.nn.protocols import apply_changes
from projdsl.plan.masks import Condition
from projdsl.sampling.moves import (
    STEP_WORD_COUNT,
    Configurations,
    LevelRule,
    LogCorrection,
    StepBits,
    convert_to_sparse_rule,
)
from projdsl.sampling.random_bits import (
    Stream,
    convert_to_index,
    convert_to_key,
    convert_to_uniform,
    create_stream,
    draw_bits,
)
from projdsl.symmetry.space import Space

type _Path = tuple[Configurations, LogCorrection]
type _Step = Callable[[StepBits, Configurations], tuple[Configurations, LogCorrection | None]]

# Relative probabilities of the kinds of proposal.
_SINGLE_STEP_WEIGHT = 0.55
_REPEATED_STEP_WEIGHT = 0.1
_LEVEL_CHANGE_WEIGHT = 0.12
_SITE_EXCHANGE_WEIGHT = 0.15
_GLOBAL_FLIP_WEIGHT = 0.02
_TABLE_WEIGHT = 0.06


def is_allowed(space: Space, masks: tuple[Condition, ...], σ: Configurations) -> Bool[Array, " chain"]:
    """Return whether each configuration is in `space` and satisfies all `masks`."""
    levels = space.to_levels(σ)
    result = space.contains(levels)
    for mask in masks:
        result &= mask.is_satisfied(levels)
    return result


def update_rule_state(
    rule: nk.sampler.rules.MetropolisRule,
    sampler: Any,
    machine: Any,
    params: Any,
    state: Any,
    accepted: Array,
) -> Any:
    """Call `rule.update_rule_state`. NetKet 3.21 has no such method, and keeps `state.rule_state`."""
    if not hasattr(rule, "update_rule_state"):
        return state.rule_state
    return rule.update_rule_state(sampler, machine, params, state, accepted)


class RuleWrapper(nk.sampler.rules.MetropolisRule):
    """Delegates every method to `rule`, whose `rule_state` it shares."""

    rule: nk.sampler.rules.MetropolisRule

    def init_state(self, *args: Any) -> Any:
        return self.rule.init_state(*args)

    def reset(self, *args: Any) -> Any:
        return self.rule.reset(*args)

    def update_rule_state(self, sampler: Any, machine: Any, params: Any, state: Any, accepted: Array) -> Any:
        return update_rule_state(self.rule, sampler, machine, params, state, accepted)

    def random_state(self, *args: Any) -> Configurations:
        return self.rule.random_state(*args)

    def transition(self, *args: Any) -> tuple[Configurations, LogCorrection | None]:
        return self.rule.transition(*args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.rule!r})"


class JumpRule(RuleWrapper):
    """Mixes `rule` with proposals that can cross masked regions, and rejects proposals outside the space.

    The kind of proposal and its number of steps are drawn independently of the configurations, so the
    mixture satisfies detailed balance because each kind does.
    """

    level_rule: LevelRule | None
    """The generic move of the space, or None to propose only what repeated steps of `rule` reach."""
    table: Real[Array, "configuration mode"] | None
    """Every configuration that satisfies `masks`, or None. Uniform draws from it connect them all."""
    masks: tuple[Condition, ...] = struct.field(pytree_node=False)

    def __init__(
        self,
        rule: nk.sampler.rules.MetropolisRule,
        masks: tuple[Condition, ...],
        level_rule: LevelRule | None,
        table: Real[Array, "configuration mode"] | None,
    ) -> None:
        self.rule, self.masks, self.level_rule, self.table = rule, masks, level_rule, table

    def transition(
        self, sampler: Any, machine: Any, params: Any, state: Any, key: PRNGKeyArray, σ: Configurations
    ) -> _Path:
        space, stream = Space.from_hilbert(sampler.hilbert), create_stream(key)
        kind_uniform, count_uniform = convert_to_uniform(stream[:2])
        # P(step_count ≥ k) = 1/k: gaps of any width are crossed, at a mean cost of about log(size) steps.
        step_count = jnp.minimum(1 / (1 - count_uniform), 2 * space.size).astype(jnp.int32)

        def apply_rule(rule: nk.sampler.rules.MetropolisRule, bits: StepBits, x: Configurations) -> _Path:
            if (sparse_rule := convert_to_sparse_rule(rule, space)) is None:
                return rule.transition(sampler, machine, params, state.replace(σ=x), convert_to_key(bits), x)
            changes, log_correction = sparse_rule.propose_changes(space, x, bits)
            return apply_changes(x, changes), log_correction

        steps: list[tuple[float, _Step]] = [
            (_SINGLE_STEP_WEIGHT + _REPEATED_STEP_WEIGHT, partial(apply_rule, self.rule))
        ]
        if self.level_rule is not None:
            steps.append((_LEVEL_CHANGE_WEIGHT, partial(apply_rule, self.level_rule)))
            steps.append((_SITE_EXCHANGE_WEIGHT, lambda bits, x: (_exchange_sites(space, bits, x), None)))
        repeatable_count = len(steps)
        if self.level_rule is not None:
            steps.append((_GLOBAL_FLIP_WEIGHT, lambda _, x: (_flip_all_modes(space, x), None)))
        if self.table is not None:
            steps.append((_TABLE_WEIGHT, lambda bits, x: (self._draw_from_table(space, bits, x), None)))
        bounds = np.cumsum([weight for weight, _ in steps])
        position = kind_uniform * bounds[-1]
        kind = (position >= bounds[:-1]).sum()
        is_single = (position < _SINGLE_STEP_WEIGHT) | (kind >= repeatable_count)
        step_count = jnp.where(is_single, 1, step_count + (kind == 0))
        proposal, log_correction = _repeat_step([step for _, step in steps], kind, step_count, stream, σ)
        is_inside = space.contains(space.to_levels(proposal))
        return jnp.where(is_inside[:, None], proposal, σ), jnp.where(is_inside, log_correction, -jnp.inf)

    def _draw_from_table(self, space: Space, bits: StepBits, σ: Configurations) -> Configurations:
        assert self.table is not None
        drawn = self.table[convert_to_index(bits[:, 0], len(self.table))].astype(σ.dtype)
        # The reverse move exists only from a configuration of the table.
        return jnp.where(is_allowed(space, self.masks, σ)[:, None], drawn, σ)


def _repeat_step(
    steps: list[_Step], kind: Int[Array, ""], count: Int[Array, ""], stream: Stream, σ: Configurations
) -> _Path:
    """Apply `steps[kind]` `count` times. The correction of a path is the sum over its steps."""

    def extend_path(step: _Step, bits: StepBits, path: _Path) -> _Path:
        x, log_correction = step(bits, path[0])
        return x, path[1] + (0 if log_correction is None else log_correction.astype(jnp.float32))

    def run_step(_: Int[Array, ""], carry: tuple[Stream, _Path]) -> tuple[Stream, _Path]:
        stream, bits = draw_bits(carry[0], (len(σ), STEP_WORD_COUNT))
        return stream, lax.switch(kind, [partial(extend_path, step) for step in steps], bits, carry[1])

    return lax.fori_loop(0, count, run_step, (stream, (σ, jnp.zeros(len(σ), jnp.float32))))[1]


def _exchange_sites(space: Space, bits: StepBits, σ: Configurations) -> Configurations:
    """Exchange the contents of two random sites, with all their spin states, at any distance."""
    site_count = space.size // space.spin_states
    first, second = convert_to_index(bits.T[:2, :, None], site_count)
    sites = jnp.arange(space.size, dtype=jnp.int32) % site_count
    shifts = (second - first) * ((sites == first).astype(jnp.int32) - (sites == second))
    levels = jnp.take_along_axis(space.to_levels(σ), jnp.arange(space.size) + shifts, axis=1)
    return _convert_if_in_range(space, levels, σ)


def _flip_all_modes(space: Space, σ: Configurations) -> Configurations:
    return σ if space.unbounded else _convert_if_in_range(space, space.top - space.to_levels(σ), σ)


def _convert_if_in_range(space: Space, levels: Int[Array, "chain mode"], σ: Configurations) -> Configurations:
    """Return the values of `levels`, or `σ` for chains with a level above its mode's maximum."""
    is_in_range = (levels <= space.top).all(axis=1, keepdims=True)
    return jnp.where(is_in_range, space.to_values(levels).astype(σ.dtype), σ)
