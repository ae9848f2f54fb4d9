"""The sequence of moves that produces a block of samples."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real

from projdsl.sampling import transitions
from projdsl.sampling.moves import Configurations
from projdsl.sampling.proposals import BoundRule
from projdsl.sampling.random_bits import Stream, convert_to_uniform
from projdsl.sampling.transitions import Chains, MoveBits, Target
from projdsl.symmetry.sector import Sector

type Block = tuple[Real[Array, "chain sample mode"], Float[Array, "chain sample"]]
"""Samples and their log-probabilities."""

_MAX_STATIONARY_FRACTION = 0.1
"""The fraction of chains that all the orbit moves of one sample may leave unmoved."""
_MIN_ORBIT_MOVES = 2
_MAX_SWEEPS_PER_WALK = 2
_PASSES_PER_STEP = 4
"""The approximate cost of one step of a walk, in passes of a group sum, which uses larger batches."""
_MIN_ACCEPTANCE, _MAX_ACCEPTANCE = 1e-4, 0.99
_DIRECT_MOVE_PROBABILITY = 0.25
_LOW_ACCEPTANCE = 0.25
"""Below this acceptance of orbit moves, every sample includes a direct move."""
_MAX_RECOVERY_STEPS = 32
"""The number of steps in which a chain may leave a zero by the rule, before it is restarted."""


class Schedule(NamedTuple):
    """The moves of one sample. It is fixed during a call, so the transition kernel is exactly invariant.

    Attributes:
        orbit_move_count: The number of orbit moves.
        direct_move_count: The number of direct moves, when they are included. Without an average, it is
            the number of whole sweeps.
        direct_probability: The probability that a sample includes its direct moves.
    """

    orbit_move_count: Int[Array, ""]
    direct_move_count: Int[Array, ""]
    direct_probability: Float[Array, ""]


def get_walk_length(sweep_size: int, term_count: int) -> int:
    """Return the number of steps on the inner network in one orbit move.

    A walk should cost about as much as the group sum that follows it, until it decorrelates the chain.
    """
    min_length = math.ceil(sweep_size / _MIN_ORBIT_MOVES)
    return max(min_length, min(term_count // _PASSES_PER_STEP, _MAX_SWEEPS_PER_WALK * sweep_size))


def compute_schedule(target: Target, sweep_size: int, acceptance: Float[Array, ""]) -> Schedule:
    """Return the cheaper of two schedules: enough orbit moves for `acceptance`, or a sweep of direct moves.

    Each includes the other kind of move: direct moves reach configurations that have little weight in the
    inner network, and one orbit move keeps the estimate of `acceptance` current.
    """
    if target.terms is None:
        return Schedule(jnp.array(0), jnp.array(1), jnp.array(1.0))
    term_count = len(target.terms)
    log_rejection = jnp.log1p(-jnp.clip(acceptance, _MIN_ACCEPTANCE, _MAX_ACCEPTANCE))
    move_count = jnp.ceil(math.log(_MAX_STATIONARY_FRACTION) / log_rejection).astype(int)
    move_count = jnp.maximum(move_count, _MIN_ORBIT_MOVES)
    # The walks count as the minimum that a sweep requires, since longer ones also decorrelate more.
    orbit_cost = move_count * (term_count + sweep_size / _MIN_ORBIT_MOVES) + term_count
    is_cheaper = orbit_cost < sweep_size * term_count
    return Schedule(
        jnp.where(is_cheaper, move_count, 1),
        jnp.where(is_cheaper, 1, sweep_size),
        jnp.where(is_cheaper & (acceptance >= _LOW_ACCEPTANCE), _DIRECT_MOVE_PROBABILITY, 1.0),
    )


class LoopState(NamedTuple):
    """The state of the sampling loop between two moves.

    Attributes:
        sample_index: The column of `block` that the next move works toward, or −1 during initialization.
        move_index: The number of moves made so far for that sample.
        stream: The source of random words.
        chains: The chains.
        orbit_counts: The numbers of orbit moves that changed a chain, and that were attempted.
        block: The samples so far.
    """

    sample_index: Int[Array, ""]
    move_index: Int[Array, ""]
    stream: Stream
    chains: Chains
    orbit_counts: Float[Array, " 2"]
    block: Block


def run_schedule(
    target: Target,
    rule: BoundRule,
    schedule: Schedule,
    sector: Sector,
    starts: Configurations,
    stream: Stream,
    sample_count: Int[Array, ""] | int,
    block_length: int,
) -> LoopState:
    """Initialize the chains and draw samples, in one loop whose body contains the group sum once.

    Initialization evaluates the chains. Those on a zero then move by the rule, which preserves any
    constraint of its own, and are placed at `starts` if that fails.

    Args:
        target: The distribution.
        rule: The rule, with the sampler state to continue from.
        schedule: The moves of one sample.
        sector: The sector that the state lies in.
        starts: Configurations of non-zero amplitude, one for each chain.
        stream: The source of random words.
        sample_count: The number of samples per chain, at least 1.
        block_length: The number of columns of the block, at least `sample_count`.

    Returns:
        The final state, whose block is valid in its first `sample_count` columns.
    """

    def make_move(state: LoopState) -> LoopState:
        stream, bits = transitions.draw_move_bits(state.stream, len(starts))
        chains, counts = _apply_next_move(target, rule, schedule, state, starts, bits)
        column = jnp.maximum(state.sample_index, 0)
        sample = transitions.draw_images(sector, chains.σ, bits), chains.log_prob
        block = jax.tree.map(
            lambda rows, x: lax.dynamic_update_index_in_dim(rows, x, column, 1), state.block, sample
        )
        is_last = _is_last_move(schedule, state, chains, bits)
        move_index = jnp.where(is_last, 0, state.move_index + 1)
        return LoopState(
            state.sample_index + is_last, move_index, stream, chains, state.orbit_counts + counts, block
        )

    chains = transitions.initialize_chains(target, rule, starts)
    block = jax.tree.map(lambda x: jnp.repeat(x[:, None], block_length, axis=1), (chains.σ, chains.log_prob))
    initial = LoopState(jnp.array(-1), jnp.array(0), stream, chains, rule.state.orbit_counts, block)
    return lax.while_loop(lambda state: state.sample_index < sample_count, make_move, initial)


def _is_last_move(schedule: Schedule, state: LoopState, chains: Chains, bits: MoveBits) -> Bool[Array, ""]:
    """Return whether the move from `state` to `chains` completes the initialization or a sample."""
    is_initialized = ~transitions.is_zero(chains.log_prob).any() | (state.move_index > _MAX_RECOVERY_STEPS)
    direct_moves_made = state.move_index + 1 - schedule.orbit_move_count
    skips_direct_moves = convert_to_uniform(bits.schedule) >= schedule.direct_probability
    is_complete = (direct_moves_made == schedule.direct_move_count) | (
        (direct_moves_made == 0) & skips_direct_moves
    )
    return jnp.where(state.sample_index < 0, is_initialized, is_complete)


def _apply_next_move(
    target: Target,
    rule: BoundRule,
    schedule: Schedule,
    state: LoopState,
    starts: Configurations,
    bits: MoveBits,
) -> tuple[Chains, Float[Array, " 2"]]:
    """Return the chains after the next move, and the increment of the orbit counts."""
    chains, is_initial, sweep_size = state.chains, state.sample_index < 0, rule.sampler.sweep_size
    is_restart = is_initial & (state.move_index > _MAX_RECOVERY_STEPS)
    is_forced = is_restart | (is_initial & (state.move_index == 0))
    σ = jnp.where(is_restart & transitions.is_zero(chains.log_prob)[:, None], starts, chains.σ)
    if target.terms is None:
        chains = transitions.walk_chains(
            target, rule, σ, chains.history, bits.walk_stream, sweep_size, ~is_forced
        )
        return chains, jnp.zeros(2)
    is_orbit_move = ~is_initial & (state.move_index < schedule.orbit_move_count)
    walk_length = get_walk_length(sweep_size, len(target.terms))
    move = lax.switch(
        jnp.where(is_forced, 0, 1 + is_orbit_move),
        [
            lambda: transitions.propose_forced_move(chains, σ),
            lambda: transitions.propose_direct_move(rule, chains, bits),
            lambda: transitions.propose_orbit_move(target, rule, chains, bits, walk_length),
        ],
    )
    moved, is_accepted = transitions.apply_move(target, rule, chains, move, bits)
    return moved, jnp.array([(is_accepted & move.is_nontrivial).sum(), len(σ) * is_orbit_move], float)
