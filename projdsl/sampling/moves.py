"""Rules that change at most two modes, as deterministic functions of random words.

A sampler can draw the words for many moves in one call, and pass sparse changes to an incremental model.
"""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Real, UInt32

from projdsl.execution import get_execution_config
from projdsl.nn.kernels.ffi import Buffer, call_kernel, compile_kernel
from projdsl.nn.protocols import Changes, apply_changes
from projdsl.sampling.random_bits import convert_to_index, convert_to_uniform
from projdsl.symmetry.space import Space

type Configurations = Real[Array, "chain mode"]
type LogCorrection = Float[Array, " chain"]
"""log q(σ | σ′) − log q(σ′ | σ) for the proposal distribution q. A value of −inf rejects the proposal."""
type StepBits = UInt32[Array, "chain word"]
"""The random input of one step."""

STEP_WORD_COUNT = 3
_MAX_REDRAW_SPAN = 16
"""With a wider range of levels, a move changes a level by one instead of redrawing it."""
_MAX_PARTNER_COUNT = 256


def draw_weighted_index(
    weights: Real[Array, "chain option"], bits: UInt32[Array, " chain"]
) -> Int[Array, " chain"]:
    """Draw an option for each chain in proportion to `weights`, or 0 where all weights are zero."""
    cumulative = jnp.cumsum(weights, axis=1, dtype=jnp.float32)
    threshold = (1 - convert_to_uniform(bits[:, None])) * cumulative[:, -1:]
    return (cumulative < threshold).sum(axis=1, dtype=jnp.int32)


class SparseRule(nk.sampler.rules.MetropolisRule):
    """A stateless rule whose proposal is a function of `STEP_WORD_COUNT` random words per chain."""

    max_changed_modes = 2

    @abc.abstractmethod
    def propose_changes(
        self, space: Space, σ: Configurations, bits: StepBits
    ) -> tuple[Changes, LogCorrection]:
        """Return the change that is proposed for each chain, and its log-probability correction."""

    def transition(
        self, sampler: Any, machine: Any, params: Any, state: Any, key: PRNGKeyArray, σ: Configurations
    ) -> tuple[Configurations, LogCorrection]:
        bits = jax.random.bits(key, (len(σ), STEP_WORD_COUNT), jnp.uint32)
        changes, log_correction = self.propose_changes(Space.from_hilbert(sampler.hilbert), σ, bits)
        return apply_changes(σ, changes), log_correction

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class PairExchangeRule(SparseRule):
    """Exchanges the values of a pair of modes at which they differ, as NetKet's `ExchangeRule` does."""

    pairs: Int[Array, "pair 2"]
    weights: Float[Array, " pair"] | None
    """The relative probability of each pair, or None for equal probabilities."""

    def __init__(self, pairs: Int[Array, "pair 2"], weights: Float[Array, " pair"] | None = None) -> None:
        self.pairs, self.weights = pairs, weights

    def _compute_pair_weights(self, σ: Configurations) -> Float[Array, "chain pair"]:
        is_different = σ[:, self.pairs[:, 0]] != σ[:, self.pairs[:, 1]]
        return jnp.where(is_different, 1 if self.weights is None else self.weights, 0).astype(jnp.float32)

    def propose_changes(
        self, space: Space, σ: Configurations, bits: StepBits
    ) -> tuple[Changes, LogCorrection]:
        if self.weights is None and get_execution_config().use_cpu_kernels:
            modes, deltas, log_correction = call_kernel(
                _propose_exchanges,
                [σ, bits],
                [self.pairs.astype(jnp.uint32)],
                outputs=[Buffer((2,), np.int32), Buffer((2,), np.float32), Buffer((), np.float32)],
                scratch=[Buffer((len(self.pairs),), np.uint32), Buffer((space.size,), σ.dtype)],
            )
            return Changes(modes, deltas), log_correction
        weights = self._compute_pair_weights(σ)
        modes = self.pairs[draw_weighted_index(weights, bits[:, 0])].astype(jnp.int32)
        values = jnp.take_along_axis(σ, modes, axis=1).astype(jnp.float32)
        changes = Changes(modes, values[:, ::-1] - values)
        total = weights.sum(axis=1)
        reverse_total = self._compute_pair_weights(apply_changes(σ, changes)).sum(axis=1)
        return changes, jnp.where(total > 0, jnp.log(total / reverse_total), 0)


@compile_kernel
def _propose_exchanges(
    σ: np.ndarray,
    bits: np.ndarray,
    pairs: np.ndarray,
    modes: np.ndarray,
    deltas: np.ndarray,
    log_correction: np.ndarray,
    candidates: np.ndarray,
    proposal: np.ndarray,
) -> None:
    """Fill `modes`, `deltas` and `log_correction` for equal weights. The last two arrays are scratch."""
    for chain in range(len(σ)):
        for mode in range(len(proposal)):
            proposal[mode] = σ[chain, mode]
        count = reverse_count = 0
        for index in range(len(pairs)):
            candidates[np.uint64(count)] = index
            count += proposal[pairs[index, 0]] != proposal[pairs[index, 1]]
        chosen = candidates[(count * np.int64(bits[chain, 0])) >> 32]
        first, second = pairs[chosen, 0], pairs[chosen, 1]
        proposal[first], proposal[second] = proposal[second], proposal[first]
        for index in range(len(pairs)):
            reverse_count += proposal[pairs[index, 0]] != proposal[pairs[index, 1]]
        delta = np.float32(proposal[first]) - np.float32(proposal[second])
        modes[chain, 0], modes[chain, 1] = first, second
        deltas[chain, 0], deltas[chain, 1] = delta, -delta
        log_correction[chain] = np.log(count / reverse_count) if count else 0.0


class LevelRule(SparseRule):
    """Redraws the level of one mode, and compensates at a partner mode where their sum is fixed.

    The proposal is symmetric. With `partners` that link the modes of each block of fixed sum, it connects
    every space that has no other constraint.
    """

    partners: Int[ArrayLike, "mode partner"]
    """The candidate partners of each mode. A mode that is its own partner changes alone."""

    def __init__(self, partners: Int[ArrayLike, "mode partner"]) -> None:
        self.partners = partners

    @classmethod
    def for_space(cls, space: Space, pairs: Int[np.ndarray, "pair 2"] | None = None) -> "LevelRule":
        """Return the rule with partners along `pairs`, or by default at any distance within each block."""
        partners = [[mode] for mode in range(space.size)]
        for start, stop, _ in space.blocks:
            size = stop - start
            offsets = np.linspace(1, max(size - 1, 1), min(max(size - 1, 1), _MAX_PARTNER_COUNT)).astype(int)
            for index in range(size):
                partners[start + index] = list(start + (index + offsets) % size)
        if pairs is not None:
            directed = np.concatenate([pairs, pairs[:, ::-1]])
            for mode in np.unique(pairs):
                partners[mode] = list(directed[directed[:, 0] == mode, 1])
        width = max(map(len, partners))
        return cls(jnp.asarray(np.array([np.resize(row, width) for row in partners]), jnp.int32))

    def propose_changes(
        self, space: Space, σ: Configurations, bits: StepBits
    ) -> tuple[Changes, LogCorrection]:
        def select_modes(values: ArrayLike, dtype: DTypeLike) -> Array:
            return jnp.asarray(np.broadcast_to(values, space.size), dtype)[modes]

        mode = convert_to_index(bits[:, 0], space.size)
        partner = jnp.asarray(self.partners)[mode, convert_to_index(bits[:, 1], np.shape(self.partners)[1])]
        modes, is_pair = jnp.stack([mode, partner], axis=1), mode != partner
        level, partner_level = jnp.take_along_axis(space.to_levels(σ), modes, axis=1).T
        top, partner_top = select_modes(space.top, jnp.int32).T
        lowest = jnp.where(is_pair, jnp.maximum(0, level + partner_level - partner_top), 0)
        highest = jnp.where(is_pair, jnp.minimum(top, level + partner_level), top)
        span = highest - lowest
        redrawn = lowest + (level - lowest + 1 + convert_to_index(bits[:, 2], span)) % (span + 1)
        stepped = jnp.clip(level + 2 * convert_to_index(bits[:, 2], 2) - 1, lowest, highest)
        delta = jnp.where(span > _MAX_REDRAW_SPAN, stepped, redrawn) - level
        deltas = jnp.stack([delta, -delta * is_pair], axis=1) * select_modes(space.value_step, jnp.float32)
        return Changes(modes, deltas.astype(jnp.float32)), jnp.zeros(len(σ), jnp.float32)


def convert_to_sparse_rule(rule: nk.sampler.rules.MetropolisRule, space: Space) -> SparseRule | None:
    """Return a `SparseRule` with the same proposal distribution as `rule`, or None if there is none."""
    if isinstance(rule, SparseRule):
        return rule
    transition = type(rule).transition
    if transition is nk.sampler.rules.ExchangeRule.transition:
        return PairExchangeRule(rule.clusters, rule.probabilities)
    # A constrained space may define its own `flip_state`, which NetKet's local rule calls.
    is_plain = not space.blocks and not space.opaque_constraint and np.max(space.top) <= _MAX_REDRAW_SPAN
    if transition is nk.sampler.rules.LocalRule.transition and is_plain:
        return LevelRule(np.arange(space.size, dtype=np.int32)[:, None])
    return None
