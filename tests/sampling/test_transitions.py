"""Each transition alone: it preserves the exact distribution of a peaked state, and it moves the chains."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import oracle
import pytest

import projdsl
from projdsl.execution import get_execution_config, use_execution_config
from projdsl.sampling import transitions
from projdsl.sampling.moves import LevelRule, PairExchangeRule
from projdsl.sampling.orbit_sampler import OrbitSamplerState
from projdsl.sampling.proposals import BoundRule
from projdsl.sampling.random_bits import create_stream

CHAIN_COUNT = 16384
GRAPH, HILBERT = nk.graph.Chain(8), nk.hilbert.Spin(0.5, 8, total_sz=0)


@pytest.fixture
def system(table, peaked_vector):
    psi = peaked_vector(HILBERT)
    network = table(HILBERT, psi)
    return SimpleNamespace(
        model=projdsl.wrap(network["model"], "translate(k=pi/4)", hilbert=HILBERT, G=GRAPH),
        variables={"params": {"base": jax.tree.map(jnp.asarray, network["variables"]["params"])}},
        psi=oracle.build_momentum_projector(HILBERT, GRAPH, np.pi / 4) @ psi,
    )


def bind_rule(system, σ):
    sampler = nk.sampler.MetropolisExchange(HILBERT, graph=GRAPH, n_chains=len(σ))
    return BoundRule(sampler, system.model, system.variables, OrbitSamplerState(σ, jax.random.key(0), None))


def test_initial_chains_are_unevaluated_and_inside_the_space(system):
    σ = jnp.stack([HILBERT.all_states()[5], jnp.ones(8, jnp.int8)])
    starts = HILBERT.all_states()[:2]
    target = transitions.Target.from_model(system.model, system.variables, 2)
    chains = transitions.initialize_chains(target, bind_rule(system, σ), starts)
    np.testing.assert_array_equal(chains.σ, [σ[0], starts[1]])
    assert transitions.is_zero(chains.log_prob).all()


@pytest.mark.parametrize("kind", ["direct", "orbit"])
def test_move_preserves_a_peaked_distribution(system, distribution, kind):
    @jax.jit
    def run_moves(σ, power):
        rule, target = (
            bind_rule(system, σ),
            transitions.Target.from_model(system.model, system.variables, power),
        )

        def make_move(index, carry):
            stream, chains = carry
            stream, bits = transitions.draw_move_bits(stream, len(σ))
            if kind == "direct":
                move = transitions.propose_direct_move(rule, chains, bits)
            else:
                move = transitions.propose_orbit_move(target, rule, chains, bits, 3)
            move = jax.lax.cond(index > 0, lambda: move, lambda: transitions.propose_forced_move(chains, σ))
            return stream, transitions.apply_move(target, rule, chains, move, bits)[0]

        initial = create_stream(jax.random.key(0)), transitions.initialize_chains(target, rule, σ)
        return jax.lax.fori_loop(0, 12, make_move, initial)[1]

    orbit_labels = (abs(oracle.build_momentum_projector(HILBERT, GRAPH)) > 1e-9).argmax(axis=1)
    for power in (2.0, 1.0):
        exact = distribution(HILBERT, system.psi, power)
        σ = exact.draw_samples(CHAIN_COUNT)
        chains = run_moves(σ, power)
        indices = exact.assert_matches(chains.σ)[:, 0]
        np.testing.assert_allclose(chains.log_prob, power * np.log(abs(system.psi[indices])), atol=1e-9)
        assert (orbit_labels[indices] != orbit_labels[exact.get_indices(σ)]).mean() > 0.2


@pytest.mark.parametrize("implementation", ["kernel", "jax", "weighted"])
def test_exchange_proposals_have_netkets_probabilities_and_corrections(implementation):
    pairs = np.array(GRAPH.edges())
    weights = np.arange(1.0, 9) if implementation == "weighted" else np.ones(8)
    rule = PairExchangeRule(
        jnp.asarray(pairs), jnp.asarray(weights) if implementation == "weighted" else None
    )
    σ = np.tile(np.array([1, 1, -1, 1, -1, -1, -1, 1], np.int8), (CHAIN_COUNT, 1))
    sampler = nk.sampler.MetropolisSampler(HILBERT, rule)
    with use_execution_config(replace(get_execution_config(), use_cpu_kernels=implementation == "kernel")):
        propose = jax.jit(lambda σ: rule.transition(sampler, None, None, None, jax.random.key(0), σ))
        proposals, corrections = map(np.asarray, propose(σ))

    def compute_weights(x):
        return weights * (x[:, pairs[:, 0]] != x[:, pairs[:, 1]])

    totals = compute_weights(σ).sum(axis=1)
    frequencies = (proposals != σ)[:, pairs].all(axis=2).mean(axis=0)
    np.testing.assert_allclose(frequencies, compute_weights(σ)[0] / totals[0], atol=0.015)
    np.testing.assert_allclose(
        corrections, np.log(totals / compute_weights(proposals).sum(axis=1)), atol=1e-6
    )


@pytest.mark.parametrize(
    "hilbert",
    [nk.hilbert.Spin(1, 3), nk.hilbert.Fock(2, 3, n_particles=4), nk.hilbert.Fock(20, 2, n_particles=20)],
    ids=["spin_one", "bosons", "wide_range"],
)
def test_level_rule_is_symmetric_and_stays_in_the_space(distribution, hilbert):
    rule = LevelRule.for_space(projdsl.symmetry.space.Space.from_hilbert(hilbert))
    sampler, uniform = (
        nk.sampler.MetropolisSampler(hilbert, rule),
        distribution(hilbert, np.ones(hilbert.n_states)),
    )
    origins = np.repeat(np.arange(hilbert.n_states), 2048)
    propose = jax.jit(lambda σ: rule.transition(sampler, None, None, None, jax.random.key(0), σ)[0])
    counts = np.zeros((hilbert.n_states,) * 2)
    np.add.at(counts, (origins, uniform.get_indices(propose(hilbert.all_states()[origins]))), 1)
    assert np.trace(counts) < 0.5 * counts.sum()
    assert (abs(counts - counts.T) <= 4.5 * np.sqrt(counts + counts.T)).all()
