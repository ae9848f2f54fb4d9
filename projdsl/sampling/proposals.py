"""A NetKet rule as pure functions of pre-drawn random words."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
from jaxtyping import Array, Bool, Float, Int, PyTree

from projdsl.nn.protocols import Changes, apply_changes, find_changes
from projdsl.nn.variables import Variables
from projdsl.sampling.jumps import update_rule_state
from projdsl.sampling.moves import (
    Configurations,
    LogCorrection,
    SparseRule,
    StepBits,
    convert_to_sparse_rule,
)
from projdsl.sampling.random_bits import convert_to_key
from projdsl.symmetry.space import Space


class RuleHistory(NamedTuple):
    """What each step of the rule updates, named as in NetKet's `MetropolisSamplerState`."""

    rule_state: PyTree[Array]
    n_steps_proc: Int[Array, ""]
    n_accepted_proc: Int[Array, " chain"]


class Proposal(NamedTuple):
    """One step of the rule. An invalid step keeps the old configuration and has a correction of −inf.

    Attributes:
        σ: The proposed configurations.
        changes: Their differences from the old ones, or None if the rule has no `max_changed_modes`.
        log_correction: The correction for an asymmetric rule.
    """

    σ: Configurations
    changes: Changes | None
    log_correction: LogCorrection


@dataclass(frozen=True, eq=False)
class BoundRule:
    """The rule of `sampler`, with the arguments that NetKet passes to its methods."""

    sampler: nk.sampler.MetropolisSampler
    model: nn.Module
    variables: Variables
    state: nk.sampler.MetropolisSamplerState

    @cached_property
    def space(self) -> Space:
        """The Hilbert space."""
        return Space.from_hilbert(self.sampler.hilbert)

    @cached_property
    def _sparse_rule(self) -> SparseRule | None:
        return convert_to_sparse_rule(self.sampler.rule, self.space)

    @property
    def max_changed_modes(self) -> int | None:
        """The largest number of modes that one step changes, if the rule declares it."""
        return getattr(self._sparse_rule or self.sampler.rule, "max_changed_modes", None)

    @property
    def initial_history(self) -> RuleHistory:
        """The history that `state` holds."""
        return RuleHistory(*(getattr(self.state, name) for name in RuleHistory._fields))

    def propose_step(
        self,
        σ: Configurations,
        log_prob: Float[Array, " chain"],
        history: RuleHistory,
        bits: StepBits,
        is_enabled: Bool[Array, ""] | bool = True,
    ) -> Proposal:
        """Propose one step from `σ`. It is invalid outside the Hilbert space or if `is_enabled` is false."""
        changes, is_valid = None, jnp.full(len(σ), is_enabled)
        if self._sparse_rule is not None:
            changes, log_correction = self._sparse_rule.propose_changes(self.space, σ, bits)
            proposal = apply_changes(σ, changes)
        else:
            proposal, log_correction = self.sampler.rule.transition(
                *self._build_arguments(σ, log_prob, history), convert_to_key(bits), σ
            )
            log_correction = jnp.zeros(len(σ)) if log_correction is None else log_correction
            if (slot_count := self.max_changed_modes) is not None:
                changes = find_changes(σ, proposal, slot_count)
                is_valid &= (proposal != σ).sum(axis=1) <= slot_count
        is_valid &= self.space.contains(self.space.to_levels(proposal)) & (log_correction > -jnp.inf)
        return Proposal(
            jnp.where(is_valid[:, None], proposal.astype(σ.dtype), σ),
            None if changes is None else mask_changes(changes, is_valid),
            jnp.where(is_valid, log_correction, -jnp.inf).astype(log_prob.dtype),
        )

    def record_step(
        self,
        σ: Configurations,
        log_prob: Float[Array, " chain"],
        history: RuleHistory,
        is_accepted: Bool[Array, " chain"],
        is_enabled: Bool[Array, ""] | bool = True,
    ) -> RuleHistory:
        """Return `history` after a step from `σ`, or unchanged if `is_enabled` is false."""
        rule_state = update_rule_state(
            self.sampler.rule, *self._build_arguments(σ, log_prob, history), is_accepted
        )
        updated = RuleHistory(
            rule_state, history.n_steps_proc + len(σ), history.n_accepted_proc + is_accepted
        )
        return jax.tree.map(lambda new, old: jnp.where(is_enabled, new, old), updated, history)

    def _build_arguments(
        self, σ: Configurations, log_prob: Float[Array, " chain"], history: RuleHistory
    ) -> tuple[nk.sampler.MetropolisSampler, nn.Module, Variables, nk.sampler.MetropolisSamplerState]:
        state = self.state.replace(σ=σ, log_prob=log_prob, **history._asdict())
        return self.sampler, self.model, self.variables, state


def mask_changes(changes: Changes, is_kept: Bool[Array, " chain"]) -> Changes:
    """Return `changes` with zero deltas for the chains where `is_kept` is false."""
    return Changes(changes.modes, jnp.where(is_kept[:, None], changes.deltas, 0))
