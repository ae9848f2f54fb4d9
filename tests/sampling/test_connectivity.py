"""Chains reach the whole support and never leave the space, or the sampler is refused."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import oracle
import pytest

import projdsl
from projdsl.errors import SamplingError
from projdsl.nn.wrappers import get_plan
from projdsl.sampling import connectivity
from projdsl.sampling.defaults import build_default_sampler
from projdsl.sampling.jumps import JumpRule
from projdsl.sampling.rules import check_can_sample, select_sampler
from projdsl.symmetry.space import Space

CHAIN_COUNT = 1024
RING, FREE_SPINS = nk.graph.Chain(4), nk.hilbert.Spin(0.5, 4)


class NoAdjacentOnes(nk.hilbert.constraint.DiscreteHilbertConstraint):
    def __call__(self, x):
        return (x * jnp.roll(x, 1, axis=-1) == 0).all(axis=-1)

    def __hash__(self):
        return hash(type(self))

    def __eq__(self, other):
        return isinstance(other, NoAdjacentOnes)


class RejectingHopRule(nk.sampler.rules.MetropolisRule):
    """Moves one boson, and rejects with −inf a proposal that exceeds the range of occupations."""

    def transition(self, sampler, machine, parameters, state, key, σ):
        source, target = jax.nn.one_hot(jax.random.randint(key, (2, len(σ)), 0, 4), 4, dtype=σ.dtype)
        proposal = σ - source + target
        return proposal, jnp.where(((proposal >= 0) & (proposal <= 2)).all(axis=1), 0.0, -jnp.inf)


def check_bare_sampler(sampler):
    check_can_sample(sampler, nk.models.RBM(), {}, get_plan(None, Space.from_hilbert(sampler.hilbert)))


def sample_from_one_configuration(state, exact, chain_length=16):
    σ = jnp.repeat(exact.draw_samples(1), CHAIN_COUNT, axis=0)
    state.sampler_state = state.sampler_state.replace(σ=σ)
    return state.sample(chain_length=chain_length, n_discard_per_chain=0)


@pytest.fixture
def unlisted_spaces(monkeypatch):
    """Treat every space as too large to list, so that no table of configurations hides a weak move."""
    monkeypatch.setattr(connectivity, "list_space", lambda space: None)


def test_spins_are_reordered_without_double_occupancy(
    projected_state, random_vector, distribution, unlisted_spaces
):
    graph, hilbert = (
        nk.graph.Chain(5, pbc=False),
        nk.hilbert.SpinOrbitalFermions(5, 0.5, n_fermions_per_spin=(2, 2)),
    )
    psi = random_vector(hilbert)
    sampler = nk.sampler.MetropolisFermionHop(hilbert, graph=graph, n_chains=CHAIN_COUNT, sweep_size=20)
    state = projected_state(sampler, psi, "keep(all(n_up * n_dn == 0))")
    occupations = oracle.list_states(hilbert)
    exact = distribution(hilbert, psi * ~(occupations[:, :5] * occupations[:, 5:]).any(axis=1))
    exact.assert_matches(sample_from_one_configuration(state, exact))
    assert state.sampler.rule.table is None


def test_gaps_in_total_sz_are_crossed(projected_state, random_vector, distribution, unlisted_spaces):
    hilbert = nk.hilbert.Spin(0.5, 6)
    psi = random_vector(hilbert)
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=CHAIN_COUNT, sweep_size=48)
    state = projected_state(sampler, psi, "keep(abs(sum(sz)) != 1)")
    exact = distribution(hilbert, psi * (abs(oracle.list_states(hilbert).sum(axis=1)) != 2))
    exact.assert_matches(sample_from_one_configuration(state, exact))


def test_symmetry_zeros_that_block_the_rule_are_crossed(projected_state, random_vector, distribution):
    # At k = π/2, every exchange leads from the orbit of ↑↑↓↓ to a Néel configuration, which is a zero.
    hilbert = nk.hilbert.Spin(0.5, 4, total_sz=0)
    sampler = nk.sampler.MetropolisExchange(hilbert, graph=RING, n_chains=CHAIN_COUNT)
    state = projected_state(sampler, random_vector(hilbert), "canon(translations(G), k=pi/2)", G=RING)
    spins = oracle.list_states(hilbert)
    exact = distribution(hilbert, 1.0 * (spins[:, 0] != spins[:, 2]))
    exact.assert_matches(sample_from_one_configuration(state, exact, 1))
    with pytest.raises(SamplingError, match="4 disconnected sets"):
        state.sampler = sampler


def test_custom_constraint_acts_as_a_mask(projected_state, random_vector, distribution):
    graph = nk.graph.Chain(6)
    hilbert = nk.hilbert.HomogeneousHilbert(nk.utils.StaticRange(0, 1, 2), 6, constraint=NoAdjacentOnes())
    psi, sampler = random_vector(hilbert), nk.sampler.MetropolisLocal(hilbert, n_chains=CHAIN_COUNT)
    state = projected_state(sampler, psi, "translate(k=0)", G=graph)
    exact = distribution(hilbert, oracle.build_momentum_projector(hilbert, graph) @ psi)
    exact.assert_matches(sample_from_one_configuration(state, exact))
    with pytest.raises(SamplingError, match="outside the Hilbert space"):
        state.sampler = sampler


def test_rejected_proposals_are_rejected_from_a_zero(projected_state, random_vector, distribution):
    hilbert = nk.hilbert.Fock(2, 4, n_particles=4)
    psi, sampler = (
        random_vector(hilbert),
        nk.sampler.MetropolisSampler(hilbert, RejectingHopRule(), n_chains=CHAIN_COUNT),
    )
    state = projected_state(sampler, psi, "translate(k=pi/2)", G=RING)
    exact = distribution(hilbert, oracle.build_momentum_projector(hilbert, RING, np.pi / 2) @ psi)
    symmetry_zero = jnp.tile(jnp.array([2, 0, 2, 0], sampler.dtype), (CHAIN_COUNT, 1))
    state.sampler_state = state.sampler_state.replace(σ=symmetry_zero)
    exact.assert_matches(state.sample(chain_length=16, n_discard_per_chain=0))


@pytest.mark.parametrize("kind", ["auto", "long_range"])
@pytest.mark.parametrize(
    "hilbert",
    [
        nk.hilbert.Spin(1, 4, total_sz=0),
        nk.hilbert.Fock(3, 4, n_particles=4),
        nk.hilbert.SpinOrbitalFermions(4, 0.5, n_fermions=3),
        nk.hilbert.Fock(2, 4, n_particles=2) * FREE_SPINS,
    ],
    ids=["spin_one", "bosons", "free_spin_fermions", "tensor"],
)
def test_default_samplers_connect_the_space(hilbert, kind):
    check_bare_sampler(build_default_sampler(hilbert, RING, 16, kind=kind))


@pytest.mark.parametrize("site_count", [4, 24], ids=["listed", "unlisted"])
def test_rule_with_an_extra_conservation_law_is_refused_or_completed(site_count):
    hilbert = nk.hilbert.Spin(1, site_count, total_sz=0)
    sampler = build_default_sampler(hilbert, nk.graph.Chain(site_count), 16, kind="exchange")
    with pytest.raises(SamplingError, match="ExchangeRule cannot reach every configuration"):
        check_bare_sampler(sampler)
    selected = select_sampler(sampler, nk.models.RBM(), {}, get_plan(None, Space.from_hilbert(hilbert)), 16)
    assert isinstance(selected.rule, JumpRule)


def test_rule_that_always_leaves_the_space_is_refused(projected_state, random_vector, ring):
    with pytest.raises(SamplingError, match="LocalRule can never move in a Hilbert space with total Sz = 0"):
        projected_state(
            nk.sampler.MetropolisLocal(ring.hilbert), random_vector(ring.hilbert), ring.spec, G=ring.graph
        )
    with pytest.raises(SamplingError, match="unknown sampler kind 'hop'"):
        build_default_sampler(ring.hilbert, kind="hop")


def test_rule_that_can_never_move_is_refused_also_when_set_later(projected_state, random_vector):
    local, exchange = (
        nk.sampler.MetropolisLocal(FREE_SPINS),
        nk.sampler.MetropolisExchange(FREE_SPINS, graph=RING),
    )
    with pytest.raises(projdsl.SpecError, match=r"(?s)LocalRule can never move.*\^\^\^.*MetropolisExchange"):
        projected_state(local, random_vector(FREE_SPINS), "keep(sum(s) == 0)")
    state = projected_state(exchange, random_vector(FREE_SPINS), "keep(sum(s) == 0)")
    with pytest.raises(projdsl.SpecError, match="can never move"):
        state.sampler = local
    state.sampler = exchange
    assert state.sampler is exchange
    assert not np.asarray(state.sample(n_discard_per_chain=0)).sum(axis=-1).any()


@pytest.mark.parametrize("kind", ["exact", "tempering", "numpy"])
def test_other_sampler_classes_are_kept_and_start_on_nonzero_amplitudes(table, random_vector, kind):
    sampler = {
        "exact": lambda: nk.sampler.ExactSampler(FREE_SPINS),
        "tempering": lambda: nk.sampler.ParallelTemperingLocal(FREE_SPINS, n_replicas=2, reset_chains=True),
        "numpy": lambda: nk.sampler.MetropolisLocalNumpy(FREE_SPINS),
    }[kind]()
    psi = random_vector(FREE_SPINS)
    bare = nk.vqs.MCState(sampler, **table(FREE_SPINS, psi), n_samples=64, n_discard_per_chain=0, seed=0)
    state = projdsl.project(bare, "novac |> keep(abs(sum(s)) < 4) |> translate(k=pi/2)", G=RING)
    assert type(state.sampler) is type(sampler)
    exact = oracle.build_momentum_projector(FREE_SPINS, RING, np.pi / 2) @ psi
    assert (abs(exact[np.asarray(FREE_SPINS.states_to_numbers(state.samples))]) > 1e-9).all()
