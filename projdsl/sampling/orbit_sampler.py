"""The NetKet sampler that runs the transitions of `projdsl.sampling.transitions`."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
from jaxtyping import Array, Float, Int, PRNGKeyArray
from netket.jax.sharding import shard_along_axis
from netket.utils import struct

from projdsl.execution import get_execution_config, limit_chunk_size
from projdsl.nn import wrappers
from projdsl.nn.probes import find_valid_starts
from projdsl.nn.threads import is_tracing, jit_loop, map_in_threads
from projdsl.nn.variables import Variables
from projdsl.sampling.jumps import JumpRule
from projdsl.sampling.moves import Configurations, SparseRule
from projdsl.sampling.proposals import BoundRule
from projdsl.sampling.random_bits import Stream, create_stream
from projdsl.sampling.schedule import Block, compute_schedule, run_schedule
from projdsl.sampling.transitions import Target
from projdsl.symmetry.space import Space

_BLOCK_LENGTH = 16
"""Samples per call of the compiled loop, so that one compilation serves every chain length."""
_PRIOR_ORBIT_COUNTS = (2.4, 4.0)
_MIN_REMEMBERED_MOVES = 1024
"""The acceptance averages at least this many earlier moves, so that no single chain affects its schedule."""
_MIN_CHAINS_PER_GROUP = 8
_CHAINS_PER_GROUP = 128
_MAX_GROUP_COUNT = 16
_MIN_PASSES_TO_SPLIT = 2**10
_MODEL_INDEPENDENT_RULES = (
    nk.sampler.rules.LocalRule,
    nk.sampler.rules.ExchangeRule,
    nk.sampler.rules.FermionHopRule,
)
_PER_CHAIN_FIELDS = ("σ", "log_prob", "n_accepted_proc")


class OrbitSamplerState(nk.sampler.MetropolisSamplerState):
    """A Metropolis sampler state with the statistics that determine the schedule of moves."""

    orbit_counts: Float[Array, " 2"] = struct.field(serialize=False)
    """The numbers of recent orbit moves that changed a chain, and that were attempted."""

    def __init__(
        self, σ: Configurations, rng: PRNGKeyArray, rule_state: Any, log_prob: Array | None = None
    ) -> None:
        self.orbit_counts = jnp.array(_PRIOR_ORBIT_COUNTS)
        super().__init__(σ, rng, rule_state, log_prob)

    @property
    def orbit_acceptance(self) -> Float[Array, ""]:
        """The fraction of recent orbit moves that changed a chain."""
        return self.orbit_counts[0] / self.orbit_counts[1]


class OrbitSampler(nk.sampler.MetropolisSampler):
    """A Metropolis sampler for projected models that runs its rule on the unprojected network.

    It takes the arguments of `netket.sampler.MetropolisSampler` and samples the same distribution. Between
    calls it adapts the number of orbit moves to their acceptance, and uses direct moves if those cost less.
    """

    @classmethod
    def around(cls, sampler: nk.sampler.MetropolisSampler) -> "OrbitSampler":
        """Return an orbit sampler with the rule and the settings of the Metropolis sampler `sampler`."""
        return convert_sampler(sampler, cls)

    def _init_state(self, machine: nn.Module, parameters: Variables, key: PRNGKeyArray) -> OrbitSamplerState:
        # These rules ignore the model, so one compilation serves all models.
        rule = self.rule.rule if isinstance(self.rule, JumpRule) else self.rule
        if isinstance(rule, SparseRule) or type(rule) in _MODEL_INDEPENDENT_RULES:
            machine, parameters = None, {}
        return self._create_state(machine, parameters, key)

    @functools.partial(jax.jit, static_argnums=1)
    def _create_state(
        self, machine: nn.Module, parameters: Variables, key: PRNGKeyArray
    ) -> OrbitSamplerState:
        key, rule_key, start_key = jax.random.split(key, 3)
        σ = shard_along_axis(jnp.zeros((self.n_batches, self.hilbert.size), self.dtype), axis=0)
        state = OrbitSamplerState(σ, key, self.rule.init_state(self, machine, parameters, rule_key))
        return self._draw_starts(machine, parameters, state, start_key)

    def _draw_starts(
        self, machine: nn.Module, parameters: Variables, state: OrbitSamplerState, key: PRNGKeyArray
    ) -> OrbitSamplerState:
        σ = self.rule.random_state(self, machine, parameters, state, key)
        return state.replace(σ=shard_along_axis(σ, axis=0))

    @functools.partial(jax.jit, static_argnums=1)
    def _reset(
        self, machine: nn.Module, parameters: Variables, state: OrbitSamplerState
    ) -> OrbitSamplerState:
        if self.reset_chains:
            rng, key = jax.random.split(state.rng)
            state = self._draw_starts(machine, parameters, state.replace(rng=rng), key)
        return state.replace(
            rule_state=self.rule.reset(self, machine, parameters, state),
            n_steps_proc=jnp.zeros_like(state.n_steps_proc),
            n_accepted_proc=jnp.zeros_like(state.n_accepted_proc),
        )

    def _sample_next(
        self, machine: nn.Module, parameters: Variables, state: OrbitSamplerState
    ) -> tuple[OrbitSamplerState, tuple[Configurations, Float[Array, " chain"]]]:
        state = self._sample_chain(machine, parameters, state, 1)[1]
        return state, (state.σ, state.log_prob)

    def _sample_chain(
        self,
        machine: nn.Module,
        parameters: Variables,
        state: OrbitSamplerState,
        chain_length: int,
        return_log_probabilities: bool = False,
    ) -> tuple[Array | Block, OrbitSamplerState]:
        if chain_length == 0:
            block = state.σ[:, None][:, :0], state.log_prob[:, None][:, :0]
            return (block if return_log_probabilities else block[0]), state
        group_count = self._count_groups(machine, state)
        sampler = self.replace(n_chains=self.n_chains // group_count)
        # Under a transformation, each call would add a copy of the loop to the caller's program.
        block_length = chain_length if is_tracing() else _BLOCK_LENGTH

        def sample_group(
            start_point: tuple[OrbitSamplerState, Stream],
        ) -> tuple[OrbitSamplerState, list[Block]]:
            (group, stream), blocks = start_point, []
            for start in range(0, chain_length, block_length):
                count = min(block_length, chain_length - start)
                group, stream, block = _sample_block(
                    sampler, machine, block_length, parameters, group, stream, state.orbit_counts, count
                )
                blocks.append(block)
            return group, blocks

        with limit_chunk_size(self.chunk_size):
            results = map_in_threads(sample_group, _split_state(state, group_count))
        state, block = _merge_groups(state, results, chain_length)
        return (block if return_log_probabilities else block[0]), state

    def _count_groups(self, machine: nn.Module, state: OrbitSamplerState) -> int:
        """Return the number of groups of chains to run concurrently. It is independent of the core count."""
        has_rule_state = bool(jax.tree.leaves(state.rule_state))
        if (
            has_rule_state
            or is_tracing()
            or jax.device_count() > 1
            or not get_execution_config().use_cpu_kernels
        ):
            return 1
        count = min(self.n_chains // _CHAINS_PER_GROUP, _MAX_GROUP_COUNT)
        pass_count = self.n_chains * (wrappers.count_passes(machine) + self.sweep_size)
        if self.n_chains >= 2 * _MIN_CHAINS_PER_GROUP and pass_count >= _MIN_PASSES_TO_SPLIT:
            count = max(count, 2)
        return math.gcd(self.n_chains, 1 << max(count.bit_length() - 1, 0))


@functools.partial(jit_loop, static_argnums=(1, 2))
def _sample_block(
    sampler: OrbitSampler,
    model: nn.Module,
    block_length: int,
    variables: Variables,
    state: OrbitSamplerState,
    stream: Stream,
    earlier_counts: Float[Array, " 2"],
    sample_count: Int[Array, ""] | int,
) -> tuple[OrbitSamplerState, Stream, Block]:
    """Draw `sample_count` samples into a block of `block_length`, on the schedule of `earlier_counts`."""
    plan = wrappers.get_plan(model, Space.from_hilbert(sampler.hilbert))
    with jax.ensure_compile_time_eval():
        starts = find_valid_starts(plan, sampler.n_batches, state.σ.dtype)
    target = Target.from_model(model, variables, sampler.machine_pow)
    rule = BoundRule(sampler, model, variables, state)
    schedule = compute_schedule(target, sampler.sweep_size, earlier_counts[0] / earlier_counts[1])
    sector = plan.final_subspace.sector
    end = run_schedule(
        target, rule, schedule, sector, jnp.asarray(starts), stream, sample_count, block_length
    )
    last_sample = {"σ": end.block[0][:, sample_count - 1], "log_prob": end.chains.log_prob}
    state = state.replace(orbit_counts=end.orbit_counts, **last_sample, **end.chains.history._asdict())
    return state, end.stream, end.block


@functools.partial(jax.jit, static_argnums=1)
def _split_state(state: OrbitSamplerState, group_count: int) -> list[tuple[OrbitSamplerState, Stream]]:
    """Return a state with zero orbit counts, and a random stream, for each group of chains."""
    rng, *keys = jax.random.split(state.rng, group_count + 1)
    parts = {name: jnp.split(getattr(state, name), group_count) for name in _PER_CHAIN_FIELDS}
    state = state.replace(rng=rng, orbit_counts=jnp.zeros_like(state.orbit_counts))
    return [
        (
            state.replace(
                n_steps_proc=state.n_steps_proc * (index == 0), **{name: parts[name][index] for name in parts}
            ),
            create_stream(key),
        )
        for index, key in enumerate(keys)
    ]


@functools.partial(jax.jit, static_argnums=2)
def _merge_groups(
    earlier: OrbitSamplerState, results: list[tuple[OrbitSamplerState, list[Block]]], chain_length: int
) -> tuple[OrbitSamplerState, Block]:
    """Join the groups' states and the first `chain_length` samples of their blocks."""

    def concatenate(trees: Any, axis: int) -> Any:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)

    groups = [group for group, _ in results]
    samples, log_probs = concatenate([concatenate(blocks, 1) for _, blocks in results], 0)
    decay = jnp.minimum(1, max(_MIN_REMEMBERED_MOVES, 2 * len(samples)) / earlier.orbit_counts[1])
    state = groups[0].replace(
        n_steps_proc=sum(group.n_steps_proc for group in groups),
        orbit_counts=decay * earlier.orbit_counts + sum(group.orbit_counts for group in groups),
        **{name: concatenate([getattr(group, name) for group in groups], 0) for name in _PER_CHAIN_FIELDS},
    )
    return state, (samples[:, :chain_length], log_probs[:, :chain_length])


def convert_sampler[S: nk.sampler.MetropolisSampler](
    sampler: nk.sampler.MetropolisSampler, sampler_class: type[S]
) -> S:
    """Return a Metropolis sampler of `sampler_class` with the rule and the settings of `sampler`."""
    settings = ("sweep_size", "reset_chains", "n_chains", "chunk_size", "machine_pow", "dtype")
    return sampler_class(sampler.hilbert, sampler.rule, **{name: getattr(sampler, name) for name in settings})
