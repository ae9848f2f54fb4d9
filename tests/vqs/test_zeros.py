"""Chains and full sums near the zeros of a projected state. At k = π/2 both Néel states are zeros."""

import netket as nk
import numpy as np
import pytest

import projdsl

RING = nk.graph.Chain(4)
BALANCED, FREE = nk.hilbert.Spin(0.5, 4, total_sz=0), nk.hilbert.Spin(0.5, 4)
SPEC = "translate(k=pi/2)"


@pytest.fixture
def create_state(table, random_vector):
    def create_table_state(sampler):
        network = table(sampler.hilbert, random_vector(sampler.hilbert))
        return nk.vqs.MCState(sampler, **network, n_samples=8192, seed=0)

    return create_table_state


class BalancedExchange(nk.sampler.rules.ExchangeRule):
    def random_state(self, sampler, machine, params, state, key):
        return BALANCED.random_state(key, sampler.n_batches, dtype=sampler.dtype)


@pytest.mark.parametrize("uses_orbit_sampler", [True, False])
def test_chains_restarted_from_zeros_keep_constraint_of_rule(create_state, uses_orbit_sampler):
    sampler = nk.sampler.MetropolisSampler(FREE, BalancedExchange(graph=RING), n_chains=64, reset_chains=True)
    state = projdsl.project(create_state(sampler), SPEC, G=RING)
    if not uses_orbit_sampler:
        state.sampler = sampler
    samples = np.asarray(state.sample(n_discard_per_chain=0)).reshape(-1, 4)
    assert not samples.sum(axis=1).any()
    assert (samples[:, 0] != samples[:, 2]).all()


def test_assigned_resetting_sampler_starts_inside_mask(create_state):
    state = projdsl.project(
        create_state(nk.sampler.MetropolisExchange(FREE, graph=RING)), "keep(sum(s) == 0)"
    )
    state.sampler = nk.sampler.MetropolisExchange(FREE, graph=RING, reset_chains=True)
    assert not np.asarray(state.sample()).sum(axis=-1).any()


def test_full_summation_after_override_equals_direct_evaluation(table, random_vector):
    hilbert = nk.hilbert.Spin(1, 4)
    bare = nk.vqs.FullSumState(hilbert, **table(hilbert, random_vector(hilbert)))
    state = projdsl.project(bare, "translate(k=0) |> novac(-5) |> keep(s[0] >= 0)", G=RING)
    basis = hilbert.all_states()
    np.testing.assert_allclose(state.log_value(basis), state.model.apply(state.variables, basis), atol=1e-9)
