"""The sampled distribution of projected states, compared with the exact |Pψ|^p on every configuration."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import oracle
import pytest
import symmetry_oracle
from plans import get_system

import projdsl
from projdsl.sampling.defaults import build_default_sampler

CHAIN_COUNT = 2048
GRAPH, HILBERT = nk.graph.Chain(8), nk.hilbert.Spin(0.5, 8, total_sz=0)


def assert_is_stationary(state, exact):
    """Start from exact samples, under schedules of few orbit moves, of many, and of direct moves."""
    for seed, acceptance in enumerate([0.9, 0.55, 0.001]):
        σ, counts = exact.draw_samples(CHAIN_COUNT, seed), jnp.array([acceptance, 1.0])
        state.sampler_state = state.sampler_state.replace(σ=σ, orbit_counts=counts)
        samples = state.sample(chain_length=3, n_discard_per_chain=0)
        exact.assert_matches(samples)
        assert (samples[:, -1] != σ).any(axis=1).mean() > 0.3


@pytest.mark.parametrize(("power", "spec"), [(2, "translate(k=pi/4) |> marshall"), (1, "translate(k=pi/4)")])
def test_complex_momentum_is_reached_and_stationary(
    projected_state, random_vector, peaked_vector, distribution, table, power, spec
):
    psi, projector = random_vector(HILBERT), oracle.build_momentum_projector(HILBERT, GRAPH, np.pi / 4)
    sampler = nk.sampler.MetropolisExchange(HILBERT, graph=GRAPH, n_chains=CHAIN_COUNT, machine_pow=power)
    state = projected_state(sampler, psi, spec, G=GRAPH)
    assert isinstance(state.sampler, projdsl.OrbitSampler)
    distribution(HILBERT, projector @ psi, power).assert_matches(state.sample(n_discard_per_chain=0))
    assert state.sampler_state.orbit_acceptance > 0.3

    psi = peaked_vector(HILBERT)
    logs = table(HILBERT, psi)["variables"]["params"]["logs"]
    state.parameters = jax.tree.map(lambda _: jnp.asarray(logs), state.parameters)
    assert_is_stationary(state, distribution(HILBERT, projector @ psi, power))


def test_two_dimensional_irrep_of_fermions_under_a_mask(projected_state, peaked_vector, distribution):
    graph, hilbert = nk.graph.Square(3), nk.hilbert.SpinOrbitalFermions(9, n_fermions=3)
    psi = peaked_vector(hilbert)
    sampler = nk.sampler.MetropolisFermionHop(hilbert, graph=graph, n_chains=CHAIN_COUNT)
    lines = [*np.arange(9).reshape(3, 3), *np.arange(9).reshape(3, 3).T]
    mask = " + ".join(f"n[{i}] * n[{j}] * n[{k}]" for i, j, k in lines)
    state = projected_state(
        sampler, psi, f"translate(k=0) |> group(C4v, chars=E) |> keep({mask} == 0)", G=graph
    )
    doublet = oracle.build_point_projector(
        hilbert, graph, oracle.list_planar_group(4), lambda x, y: x, lambda x, y: y
    )
    is_kept = ~oracle.list_states(hilbert)[:, lines].all(axis=2).any(axis=1)
    exact = distribution(hilbert, is_kept * (doublet @ oracle.build_momentum_projector(hilbert, graph) @ psi))
    assert_is_stationary(state, exact)
    assert state.sampler_state.orbit_counts[1] > CHAIN_COUNT


def test_canon_is_stationary(projected_state, peaked_vector, distribution):
    psi = peaked_vector(HILBERT)
    sampler = nk.sampler.MetropolisExchange(HILBERT, graph=GRAPH, n_chains=CHAIN_COUNT)
    state = projected_state(sampler, psi, "canon(translations(G), k=pi/4)", G=GRAPH)
    assert_is_stationary(state, distribution(HILBERT, np.asarray(state.to_array())))


@pytest.mark.slow
@pytest.mark.parametrize("name", symmetry_oracle.get_cases())
def test_general_elements_and_spaces_are_stationary_under_the_default_sampler(distribution, name):
    case = symmetry_oracle.get_cases()[name]
    sampler = build_default_sampler(case.hilbert, case.graph, CHAIN_COUNT)
    model = nk.models.RBM(kernel_init=jax.nn.initializers.normal(0.4), param_dtype=complex)
    bare = nk.vqs.MCState(
        projdsl.OrbitSampler.around(sampler), model, n_samples=CHAIN_COUNT, seed=0, sampler_seed=0
    )
    state = projdsl.project(bare, case.spec, G=case.graph)
    assert_is_stationary(state, distribution(case.hilbert, case.build_projector() @ bare.to_array()))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["gutzwiller(1)", "conjugation(1)", "lanczos(-0.1)", "total_spin(1)"])
def test_stages_that_are_not_group_sums_are_stationary(projected_state, peaked_vector, distribution, stage):
    system = get_system("chain(4)", "fermions(2, 2)", "hubbard(U=4)")
    sampler = nk.sampler.MetropolisFermionHop(system.hilbert, graph=system.graph, n_chains=CHAIN_COUNT)
    options = {"G": system.graph, "hamiltonian": system.hamiltonian}
    state = projected_state(sampler, peaked_vector(system.hilbert), f"translate(k=0) |> {stage}", **options)
    assert_is_stationary(state, distribution(system.hilbert, np.asarray(state.to_array())))


def test_diagonal_factor_after_the_average_is_stationary(ring, projected_state, peaked_vector, distribution):
    sampler = ring.sampler.replace(n_chains=CHAIN_COUNT)
    state = projected_state(sampler, peaked_vector(ring.hilbert), "translate(k=pi) |> jastrow", G=ring.graph)
    before, rng = np.asarray(state.to_array()), np.random.default_rng(0)
    state.parameters = {
        name: tree if name == "base" else jnp.asarray(rng.normal(0, 0.3, tree.shape), tree.dtype)
        for name, tree in state.parameters.items()
    }
    after = np.asarray(state.to_array())
    assert abs(np.vdot(before, after)) < 0.99
    assert_is_stationary(state, distribution(ring.hilbert, after))


def test_error_bars_are_calibrated_and_unbiased_under_the_adaptive_schedule(
    projected_state, peaked_vector, distribution
):
    psi, seed_count = peaked_vector(HILBERT), 64
    sampler = nk.sampler.MetropolisExchange(HILBERT, graph=GRAPH, n_chains=16)
    state = projected_state(sampler, psi, "translate(k=pi/4)", G=GRAPH)
    exact = distribution(HILBERT, oracle.build_momentum_projector(HILBERT, GRAPH, np.pi / 4) @ psi)
    is_in_top_orbit = exact.probabilities > 0.999 * exact.probabilities.max()
    z_scores, acceptances = [], []
    for seed in range(seed_count):
        # A new sampler state has almost no history, so its schedule depends most on its own chains.
        chains = state.sampler.init_state(state.model, state.variables, seed)
        chains, batches = chains.replace(σ=exact.draw_samples(16, seed)), []
        for _ in range(16):
            batch, chains = state.sampler.sample(state.model, state.variables, state=chains)
            batches.append(np.asarray(batch))
        acceptances.append(chains.orbit_acceptance)
        estimate = nk.stats.statistics(1.0 * is_in_top_orbit[exact.get_indices(np.hstack(batches))])
        z_scores.append((estimate.mean - exact.probabilities @ is_in_top_orbit) / estimate.error_of_mean)
    assert np.std(acceptances) > 0
    assert abs(np.mean(z_scores)) < 4 / np.sqrt(seed_count)
    assert 0.75 < np.std(z_scores) < 1.4


def test_network_concentrated_on_the_vacuum(table, random_vector, distribution):
    graph, hilbert = nk.graph.Chain(6), nk.hilbert.Qubit(6)
    psi = random_vector(hilbert)
    is_vacuum = ~oracle.list_states(hilbert).any(axis=1)
    psi[is_vacuum] = np.exp(200)
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=CHAIN_COUNT)
    bare = nk.vqs.MCState(sampler, **table(hilbert, psi), n_samples=CHAIN_COUNT, seed=0, sampler_seed=0)
    bare.sampler_state = bare.sampler_state.replace(σ=jnp.zeros_like(bare.sampler_state.σ))
    state = projdsl.project(bare, "novac |> translate(k=0)", G=graph)
    exact = distribution(
        hilbert, oracle.build_momentum_projector(hilbert, graph) @ np.where(is_vacuum, 0, psi)
    )
    exact.assert_matches(state.sample(chain_length=2))


def test_network_concentrated_on_orbits_that_the_projector_removes(
    projected_state, random_vector, distribution
):
    projector = oracle.build_momentum_projector(HILBERT, GRAPH, np.pi / 4)
    psi = random_vector(HILBERT) * np.where(abs(np.diag(projector)) < 1e-9, 1e6, 1)
    sampler = nk.sampler.MetropolisExchange(HILBERT, graph=GRAPH, n_chains=CHAIN_COUNT)
    state = projected_state(sampler, psi, "translate(k=pi/4)", G=GRAPH)
    samples = state.sample(chain_length=4, n_discard_per_chain=0)
    indices = distribution(HILBERT, projector @ psi).assert_matches(samples)
    assert state.sampler_state.orbit_acceptance < 0.3
    orbit_labels = (abs(projector) > 1e-9).argmax(axis=1)[indices]
    assert (orbit_labels[:, 1:] != orbit_labels[:, :-1]).mean() > 0.5


def test_gauss_law_reaches_every_invariant_configuration_of_k5(projected_state, random_vector, distribution):
    edges = list(itertools.combinations(range(5), 2))
    hilbert = nk.hilbert.HomogeneousHilbert(nk.utils.StaticRange(-1, 1, 3), 10)
    psi = random_vector(hilbert) ** 0.5
    state = projected_state(
        nk.sampler.MetropolisLocal(hilbert, n_chains=CHAIN_COUNT), psi, "gauss(mod=3)", G=edges
    )
    is_invariant = np.array([oracle.obeys_gauss(s, edges, 3) for s in oracle.list_states(hilbert).tolist()])
    indices = distribution(hilbert, psi * is_invariant).assert_matches(state.sample(chain_length=16))
    assert len(np.unique(indices)) == is_invariant.sum() == 729
    assert isinstance(projdsl.unwrap(state).sampler.rule, nk.sampler.rules.LocalRule)


def test_public_sampler_on_a_wrapped_model_with_resets(ring, table, random_vector, distribution):
    psi = random_vector(ring.hilbert)
    bare = table(ring.hilbert, psi)
    model = projdsl.wrap(bare["model"], ring.spec, hilbert=ring.hilbert, G=ring.graph)
    sampler = projdsl.OrbitSampler(ring.hilbert, ring.sampler.rule, n_chains=CHAIN_COUNT, reset_chains=True)
    variables = {"params": {"base": {"base": bare["variables"]["params"]}}}
    samples, _ = sampler.sample(
        model,
        variables,
        state=sampler.reset(model, variables, sampler.init_state(model, variables, 0)),
        chain_length=17,
    )
    assert samples.shape == (CHAIN_COUNT, 17, 6)
    distribution(ring.hilbert, ring.projector @ psi).assert_matches(samples)


def test_mask_is_detected_through_a_custom_stage_that_keeps_its_zeros(
    projected_state, random_vector, distribution
):
    class FourthRoot(nn.Module):
        base: nn.Module

        def __call__(self, x):
            return self.base(x) / 4

    edges = [(0, 1), (1, 2), (2, 0), (0, 1, 1)]
    hilbert = nk.hilbert.HomogeneousHilbert(nk.utils.StaticRange(-1, 1, 3), 4)
    psi = random_vector(hilbert)
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=CHAIN_COUNT)
    state = projected_state(sampler, psi, "gauss |> root", G=edges, root=FourthRoot)
    is_invariant = [oracle.obeys_gauss(s, edges) for s in oracle.list_states(hilbert)]
    distribution(hilbert, psi**0.25 * is_invariant).assert_matches(state.sample(chain_length=16))


def test_autoregressive_sampler_is_replaced(distribution):
    graph, hilbert = nk.graph.Chain(4), nk.hilbert.Spin(0.5, 4)
    model = nk.models.ARNNDense(hilbert, layers=1, features=2)
    bare = nk.vqs.MCState(nk.sampler.ARDirectSampler(hilbert), model, n_samples=256, seed=0, sampler_seed=0)
    state = projdsl.project(bare, "translate(k=pi)", G=graph)
    assert state.n_samples == 256
    exact = distribution(hilbert, oracle.build_momentum_projector(hilbert, graph, np.pi) @ bare.to_array())
    exact.assert_matches(state.sample(chain_length=16))
    with pytest.raises(projdsl.SpecError, match="autoregressive"):
        state.sampler = bare.sampler
