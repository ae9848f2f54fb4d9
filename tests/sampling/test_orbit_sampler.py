"""The sampler's cost in network evaluations, and its contract with NetKet and JAX."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

import projdsl
from projdsl.execution import get_execution_config, use_execution_config
from projdsl.sampling.rules import ValidStarts
from projdsl.sampling.schedule import get_walk_length

GRAPH, HILBERT = nk.graph.Chain(8), nk.hilbert.Spin(0.5, 8)
CHAIN_COUNT, SWEEP_SIZE, TERM_COUNT = 8, 8, 8
FIELDS = np.linspace(-0.6, 0.8, 8)
batch_sizes = []


class CountingModel(nn.Module):
    """log ψ = sin(x · FIELDS). It appends the size of each full evaluation to `batch_sizes`, at run time."""

    def __call__(self, x):
        jax.debug.callback(lambda rows: batch_sizes.append(len(rows)), x)
        return jnp.sin(x @ FIELDS)


class IncrementalCountingModel(CountingModel):
    max_changed_modes: int = 2
    has_cheap_updates: bool = True

    def create_cache(self, x):
        return x @ FIELDS

    def evaluate_changes(self, cache, changes):
        log_modulus = jnp.sin(self.update_cache(cache[:, None], changes))
        return log_modulus, jnp.ones_like(log_modulus)

    def update_cache(self, cache, changes):
        return cache + (jnp.asarray(FIELDS)[changes.modes] * changes.deltas).sum(axis=-1)


class StepCountingRule(nk.sampler.rules.MetropolisRule):
    """Flips each spin with probability 1/4, and counts its steps and their acceptances in `rule_state`."""

    def init_state(self, sampler, machine, params, key):
        return jnp.zeros(2, int)

    def update_rule_state(self, sampler, machine, params, state, accepted):
        return state.rule_state + jnp.array([len(accepted), accepted.sum()])

    def transition(self, sampler, machine, params, state, key, σ):
        return jnp.where(jax.random.bernoulli(key, 0.25, σ.shape), -σ, σ), None


class NarrowRule(StepCountingRule):
    max_changed_modes = 2


def wrap_model(network):
    return projdsl.wrap(network, "translate(k=0)", hilbert=HILBERT, G=GRAPH)


def draw_samples(network, rule=None, chain_length=1, chain_count=CHAIN_COUNT, **settings):
    """Sample on the schedule for an acceptance of 0.9: two orbit moves, and at most one direct move."""
    rule, model = rule or nk.sampler.rules.LocalRule(), wrap_model(network)
    sampler = projdsl.OrbitSampler(HILBERT, rule, n_chains=chain_count, sweep_size=SWEEP_SIZE, **settings)
    state = sampler.init_state(model, {}, 0).replace(orbit_counts=jnp.array([0.9, 1.0]))
    batch_sizes.clear()
    result = jax.block_until_ready(sampler.sample(model, {}, state=state, chain_length=chain_length))
    jax.effects_barrier()
    return result


def test_sample_costs_one_group_sum_per_move_and_one_pass_per_inner_step():
    _, state = draw_samples(CountingModel(), chain_length=16)
    walk_length = get_walk_length(SWEEP_SIZE, TERM_COUNT)
    direct_move_count = state.n_steps // CHAIN_COUNT - 16 * 2 * walk_length
    assert 0 < direct_move_count < 10
    group_sum_count, inner_pass_count = 1 + 16 * 2 + direct_move_count, 16 * 2 * (walk_length + 1)
    assert sum(batch_sizes) == CHAIN_COUNT * (group_sum_count * TERM_COUNT + inner_pass_count)
    assert sum(batch_sizes) < CHAIN_COUNT * 16 * SWEEP_SIZE * TERM_COUNT / 2


@pytest.mark.parametrize(
    ("rule", "is_incremental"),
    [(nk.sampler.rules.LocalRule(), True), (NarrowRule(), True), (StepCountingRule(), False)],
    ids=["sparse", "declared_width", "any_width"],
)
def test_incremental_model_gives_the_same_samples_without_inner_passes(rule, is_incremental):
    expected, _ = draw_samples(CountingModel(), rule, 16)
    actual, _ = draw_samples(IncrementalCountingModel(), rule, 16)
    np.testing.assert_array_equal(actual, expected)
    assert (CHAIN_COUNT not in batch_sizes) == is_incremental


@pytest.mark.skipif(not hasattr(nk.sampler.rules.MetropolisRule, "update_rule_state"), reason="NetKet < 3.24")
def test_rule_state_is_updated_after_every_step():
    _, state = draw_samples(CountingModel(), StepCountingRule(), 16)
    assert state.rule_state.tolist() == [state.n_steps, state.n_accepted]
    assert state.n_steps > state.n_accepted > 0
    wrapper = ValidStarts(StepCountingRule(), state.σ)
    updated = wrapper.update_rule_state(None, None, None, state, jnp.array([True, False]))
    assert (updated - state.rule_state).tolist() == [2, 1]


def test_chunk_size_bounds_every_network_call():
    expected, _ = draw_samples(CountingModel(), chain_length=4)
    assert max(batch_sizes) > CHAIN_COUNT
    np.testing.assert_array_equal(draw_samples(CountingModel(), chain_length=4, chunk_size=4)[0], expected)
    assert max(batch_sizes) <= 4


def test_empty_chain_evaluates_and_moves_nothing():
    samples, state = draw_samples(CountingModel(), chain_length=0)
    assert samples.shape == (CHAIN_COUNT, 0, 8)
    assert not batch_sizes and state.n_steps == 0


@pytest.mark.cpu_only
def test_samples_are_independent_of_the_thread_count():
    results = []
    for thread_count in (1, 2):
        with use_execution_config(replace(get_execution_config(), thread_count=thread_count)):
            results.append(draw_samples(IncrementalCountingModel(), chain_count=64))
    np.testing.assert_array_equal(results[0][0], results[1][0])
    assert max(batch_sizes) == 32 * TERM_COUNT
    assert len(np.unique(results[0][0], axis=0)) > 32


def test_sampling_runs_inside_a_scan():
    model, sampler = wrap_model(CountingModel()), projdsl.OrbitSampler(HILBERT, nk.sampler.rules.LocalRule())

    def draw_batch(state, _):
        (samples, log_probs), state = sampler.sample(model, {}, state=state, return_log_probabilities=True)
        return state, (samples, log_probs)

    _, (samples, log_probs) = jax.lax.scan(draw_batch, sampler.init_state(model, {}, 0), length=2)
    images = np.stack([np.roll(samples, shift, axis=-1) for shift in range(8)])
    np.testing.assert_allclose(log_probs, 2 * np.log(np.exp(np.sin(images @ FIELDS)).mean(axis=0)))
    assert (samples[0] != samples[1]).any()
