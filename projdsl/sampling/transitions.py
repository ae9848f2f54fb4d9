"""Pure Markov transitions that leave |Pψ|^p invariant.

Write (Pψ)(σ) = Σ_t c_t ψ(tσ), and extend the state of a chain by a term t, drawn in proportion to |ψ(tσ)|^p.
In terms of the anchor τ = tσ the joint density is |ψ(τ)|^p w(σ), with w = |Pψ|^p / Σ_t |ψ(tσ)|^p. An orbit
move draws t, walks from τ to τ′ at one network pass per step, draws a uniform t′, and accepts σ′ = t′⁻¹τ′
with probability min(1, w(σ′)/w(σ)). This is exact for every irrep and every power p, provided that t is
redrawn whether or not the previous move was accepted.

Each kind of move is a function that returns a `Move`. Only `apply_move` evaluates the group sum, so a loop
over all kinds compiles it once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from projdsl.execution import get_execution_config
from projdsl.nn import orbits, wrappers
from projdsl.nn.amplitude import LOG_ZERO, Amplitude
from projdsl.nn.protocols import Changes, IncrementalNetwork
from projdsl.nn.variables import Variables
from projdsl.sampling.moves import (
    STEP_WORD_COUNT,
    Configurations,
    LogCorrection,
    StepBits,
    draw_weighted_index,
)
from projdsl.sampling.proposals import BoundRule, RuleHistory, mask_changes
from projdsl.sampling.random_bits import (
    STREAM_WORD_COUNT,
    Stream,
    convert_to_index,
    convert_to_uniform,
    draw_bits,
)
from projdsl.symmetry.sector import Sector, Terms

type LogProbabilities = Float[Array, " chain"]
"""p log |ψ|, or `LOG_ZERO` at a zero."""

_MIN_ORBIT_TERMS = 3
"""With fewer terms and no incremental form, an orbit move saves no network passes."""
_MAX_SEGMENT_LENGTH = 64
"""Steps between two rebuilds of the incremental cache, which bounds its rounding error."""


@dataclass(frozen=True, eq=False)
class Target:
    """The distribution |ψ|^`power` of a factored model."""

    network: wrappers.FactoredNetwork
    power: float

    @classmethod
    def from_model(cls, model: nn.Module, variables: Variables, power: float) -> "Target":
        """Factor `model`, unless its average has too few terms for orbit moves to be cheaper.

        The incremental form is kept only if the bare network sets `has_cheap_updates`. A walk updates the
        cache after each neighbor, so a cache that is rebuilt to serve many neighbors would slow it down.
        """
        network = wrappers.factor_network(model, variables)
        if not getattr(wrappers.split_layers(model)[1], "has_cheap_updates", False):
            network = network._replace(incremental=None)
        term_count = _MIN_ORBIT_TERMS if network.average is None else len(network.average.terms)
        if term_count < _MIN_ORBIT_TERMS and network.incremental is None:
            whole = wrappers.bind_network(model, variables)
            network = wrappers.FactoredNetwork(lambda x: Amplitude(jnp.zeros(len(x))), None, whole, None)
        return cls(network, power)

    @property
    def terms(self) -> Terms | None:
        """The terms of the average, or None if there are no orbit moves."""
        return None if self.network.average is None else self.network.average.terms

    def compute_log_prob(self, σ: Configurations, amplitude: Amplitude) -> LogProbabilities:
        """Return p log |outer(σ) · `amplitude`|. `amplitude` may be NaN where the outer factor is zero."""
        outer = self.network.outer(σ)
        log_prob = self.power * (outer.modulus() + amplitude.modulus())
        return jnp.where(outer.is_nonzero & amplitude.is_nonzero, log_prob, LOG_ZERO).astype(float)


class Chains(NamedTuple):
    """The state of a batch of chains. Without an average, `log_weight` and `term_weights` are None.

    Attributes:
        σ: The configurations.
        log_prob: p log |Pψ(σ)|.
        log_weight: log w(σ).
        term_weights: |ψ(tσ)|^p for each term t, relative to the largest.
        history: The state of the rule and the counts of its steps.
    """

    σ: Configurations
    log_prob: LogProbabilities
    log_weight: Float[Array, " chain"] | None
    term_weights: Float[Array, "chain term"] | None
    history: RuleHistory


class Move(NamedTuple):
    """A proposal for which the group sum has not been evaluated.

    Attributes:
        σ: The proposed configurations.
        log_correction: Added to the log-ratio. −inf rejects the move, and +inf forces it.
        is_direct: Whether it is one step of the rule, judged by |Pψ|^p and not by w.
        is_nontrivial: For an orbit move, whether the walk ended away from its anchor.
        history: The rule's history after the walk.
    """

    σ: Configurations
    log_correction: LogCorrection
    is_direct: Bool[Array, ""]
    is_nontrivial: Bool[Array, " chain"]
    history: RuleHistory


class MoveBits(NamedTuple):
    """The random input of one move of any kind."""

    step: StepBits
    anchor: UInt32[Array, " chain"]
    term: UInt32[Array, " chain"]
    acceptance: UInt32[Array, " chain"]
    image: UInt32[Array, " chain"]
    schedule: UInt32[Array, ""]
    walk_stream: Stream


def draw_move_bits(stream: Stream, chain_count: int) -> tuple[Stream, MoveBits]:
    """Return the advanced stream, and the random input of one move of `chain_count` chains."""
    stream, bits = draw_bits(stream, (chain_count, STEP_WORD_COUNT + 5 + STREAM_WORD_COUNT))
    step, walk_stream = bits[:, :STEP_WORD_COUNT], bits[0, -STREAM_WORD_COUNT:]
    anchor, term, acceptance, image, schedule = bits[:, STEP_WORD_COUNT:-STREAM_WORD_COUNT].T
    return stream, MoveBits(step, anchor, term, acceptance, image, schedule[0], walk_stream)


def is_zero(log_prob: LogProbabilities) -> Bool[Array, " chain"]:
    """Return whether each chain is on a zero amplitude or has not been evaluated."""
    return ~Amplitude(log_prob).is_nonzero


def initialize_chains(target: Target, rule: BoundRule, starts: Configurations) -> Chains:
    """Return unevaluated chains at the rule's configurations, or at `starts` where these are invalid."""
    σ, space = rule.state.σ, rule.space
    σ = jnp.where(space.contains(space.to_levels(σ))[:, None], σ, starts)
    log_prob = jnp.full_like(σ, LOG_ZERO, float, len(σ))
    if target.terms is None:
        return Chains(σ, log_prob, None, None, rule.initial_history)
    term_weights = jnp.zeros((len(σ), len(target.terms)), jnp.float32)
    return Chains(σ, log_prob, log_prob, term_weights, rule.initial_history)


def propose_forced_move(chains: Chains, σ: Configurations) -> Move:
    """Return the move that places the chains at `σ` unconditionally, and so evaluates them there."""
    correction = jnp.full_like(chains.log_prob, jnp.inf)
    return Move(σ, correction, jnp.array(False), jnp.zeros(len(σ), bool), chains.history)


def propose_direct_move(rule: BoundRule, chains: Chains, bits: MoveBits) -> Move:
    """Return one step of the rule, to be accepted by the ratio of |Pψ|^p."""
    proposal = rule.propose_step(chains.σ, chains.log_prob, chains.history, bits.step)
    is_nontrivial = jnp.zeros(len(chains.σ), bool)
    return Move(proposal.σ, proposal.log_correction, jnp.array(True), is_nontrivial, chains.history)


def propose_orbit_move(
    target: Target, rule: BoundRule, chains: Chains, bits: MoveBits, walk_length: int
) -> Move:
    """Return the result of `walk_length` steps on the inner network, from a newly drawn anchor."""
    terms = target.terms
    assert terms is not None and chains.term_weights is not None
    anchor = orbits.apply_chosen_elements(
        terms, chains.σ, draw_weighted_index(chains.term_weights, bits.anchor)
    )
    end = walk_chains(target, rule, anchor, chains.history, bits.walk_stream, walk_length)
    σ = orbits.apply_chosen_elements(terms, end.σ, convert_to_index(bits.term, len(terms)), inverse=True)
    is_nontrivial = (end.σ != anchor).any(axis=1)
    return Move(σ, jnp.zeros_like(chains.log_prob), jnp.array(False), is_nontrivial, end.history)


def apply_move(
    target: Target, rule: BoundRule, chains: Chains, move: Move, bits: MoveBits
) -> tuple[Chains, Bool[Array, " chain"]]:
    """Evaluate the group sum at `move.σ`, and return the new chains and which of them accepted the move."""
    assert target.network.average is not None and chains.log_weight is not None
    total, amplitudes = orbits.compute_average(
        target.network.average, target.network.inner, move.σ, keep_terms=True
    )
    assert amplitudes is not None
    # Without the barriers, XLA compiles and evaluates each logarithm once for every use.
    log_moduli, log_modulus = lax.optimization_barrier((amplitudes.modulus(), total.modulus()))
    largest = log_moduli.max(axis=1)
    term_weights = jnp.exp(target.power * (log_moduli - largest[:, None])).astype(jnp.float32)
    log_prob = target.compute_log_prob(move.σ, Amplitude(log_modulus))
    log_weight = target.power * (log_modulus - largest) - jnp.log(term_weights.sum(axis=1))
    log_ratio = jnp.where(move.is_direct, log_prob - chains.log_prob, log_weight - chains.log_weight)
    is_accepted = _is_accepted(bits.acceptance, log_ratio, move.log_correction, chains.log_prob, log_prob)
    history = rule.record_step(chains.σ, chains.log_prob, move.history, is_accepted, move.is_direct)
    new = move.σ, log_prob, log_weight, term_weights
    selected = jax.tree.map(lambda *pair: _select_chains(is_accepted, *pair), new, chains[:-1])
    return Chains._make([*selected, history]), is_accepted


def draw_images(sector: Sector, σ: Configurations, bits: MoveBits) -> Configurations:
    """Apply a uniformly random element to each chain if `sector` is one-dimensional, which preserves |ψ|."""
    if not sector.one_dimensional or len(sector.terms) == 1:
        return σ
    return orbits.apply_chosen_elements(sector.terms, σ, convert_to_index(bits.image, len(sector.terms)))


def walk_chains(
    target: Target,
    rule: BoundRule,
    σ: Configurations,
    history: RuleHistory,
    stream: Stream,
    length: int,
    is_enabled: Bool[Array, ""] | bool = True,
) -> Chains:
    """Run Metropolis steps on |outer · inner|^p, which is the whole target if there is no average.

    Args:
        target: The distribution.
        rule: The rule that proposes each step.
        σ: The initial configurations.
        history: The rule's history so far.
        stream: The source of random words.
        length: The number of steps.
        is_enabled: If false, the chains are only evaluated.

    Returns:
        The final chains, without weights.
    """
    incremental = _select_incremental_network(target, rule, len(σ))
    segment_count = max(1, -(-length // _MAX_SEGMENT_LENGTH))
    segment_length = -(-length // segment_count)

    def run_segment(segment_index: Int[Array, ""], carry: tuple[Stream, Chains]) -> tuple[Stream, Chains]:
        stream, chains = carry
        stream, bits = draw_bits(stream, (segment_length + 1, len(σ), STEP_WORD_COUNT + 1))

        def run_step(
            index: Int[Array, ""], carry: tuple[Chains, PyTree[Array]]
        ) -> tuple[Chains, PyTree[Array]]:
            return _run_step(target, rule, incremental, *carry, bits[index], index > 0)

        cache = None if incremental is None else incremental.create_cache(chains.σ)
        step_count = jnp.minimum(segment_length, length - segment_index * segment_length) * is_enabled
        return stream, lax.fori_loop(0, step_count + 1, run_step, (chains, cache))[0]

    chains = Chains(σ, jnp.full_like(σ, LOG_ZERO, float, len(σ)), None, None, history)
    return lax.fori_loop(0, jnp.where(is_enabled, segment_count, 1), run_segment, (stream, chains))[1]


def _select_incremental_network(
    target: Target, rule: BoundRule, chain_count: int
) -> IncrementalNetwork | None:
    """Return the incremental form, if it accepts every step of `rule` and its cache respects `chunk_size`."""
    incremental, slot_count = target.network.incremental, rule.max_changed_modes
    if incremental is None or slot_count is None or slot_count > incremental.max_changed_modes:
        return None
    return incremental if chain_count <= (get_execution_config().chunk_size or chain_count) else None


def _run_step(
    target: Target,
    rule: BoundRule,
    incremental: IncrementalNetwork | None,
    chains: Chains,
    cache: PyTree[Array],
    bits: UInt32[Array, "chain word"],
    is_enabled: Bool[Array, ""],
) -> tuple[Chains, PyTree[Array]]:
    """Make one Metropolis step. A disabled step evaluates the chains, with the same copy of the network."""
    σ, changes, log_correction = rule.propose_step(
        chains.σ, chains.log_prob, chains.history, bits[:, :-1], is_enabled
    )
    if incremental is None or changes is None:
        amplitude = target.network.inner(σ)
    else:
        neighbors = incremental.evaluate_changes(cache, Changes(*(part[:, None] for part in changes)))
        amplitude = jax.tree.map(lambda part: part[:, 0], neighbors)
    log_prob = target.compute_log_prob(σ, amplitude)
    log_correction = jnp.where(is_enabled, log_correction, jnp.inf)
    is_accepted = _is_accepted(
        bits[:, -1], log_prob - chains.log_prob, log_correction, chains.log_prob, log_prob
    )
    if incremental is not None and changes is not None:
        cache = incremental.update_cache(cache, mask_changes(changes, is_accepted))
    history = rule.record_step(chains.σ, chains.log_prob, chains.history, is_accepted, is_enabled)
    σ, log_prob = _select_chains(is_accepted, σ, chains.σ), jnp.where(is_accepted, log_prob, chains.log_prob)
    return Chains(σ, log_prob, None, None, history), cache


def _is_accepted(
    bits: UInt32[Array, " chain"],
    log_ratio: Float[Array, " chain"],
    log_correction: LogCorrection,
    old: LogProbabilities,
    new: LogProbabilities,
) -> Bool[Array, " chain"]:
    """Apply the Metropolis test. A chain on a zero accepts any valid move, and no other moves to a zero."""
    threshold = jnp.log(1 - convert_to_uniform(bits))
    is_forced = (log_correction == jnp.inf) | (is_zero(old) & (log_correction > -jnp.inf))
    return lax.optimization_barrier(is_forced | ((threshold <= log_ratio + log_correction) & ~is_zero(new)))


def _select_chains(is_selected: Bool[Array, " chain"], new: Array, old: Array) -> Array:
    return jnp.where(is_selected.reshape(-1, *[1] * (old.ndim - 1)), new.astype(old.dtype), old)
