"""Peaked fermionic models under several stages: amplitudes, local values and samples against dense values."""

import os
import subprocess
import sys
from typing import NamedTuple

import jax
import netket as nk
import numpy as np
import oracle
import pytest
from exact.matrices import build_dense_matrix, find_state_indices
from marks import needs_fresh_process
from steps.spin_oracle import build_spin_projectors

import projdsl
from projdsl.estimators.local_values import estimate_local_values
from projdsl.models import JastrowPfaffian, SlaterBackflow
from projdsl.runs.blurring import blur_samples
from projdsl.sampling.orbit_sampler import OrbitSampler

pytestmark = pytest.mark.slow

SITE_COUNT, CHAIN_COUNT, SAMPLE_COUNT = 6, 512, 4096
GRAPH = nk.graph.Chain(SITE_COUNT)
JASTROW_SCALE, PARAMETER_SCALE = 0.12, 0.7
LAYER_NORM_EPSILON = 1e-5
MAX_Z_SCORE = 4.5
DRAWN_TERM_COUNT, REPETITION_COUNT = 3, 4
MIN_DRAW_COUNT = 200
BURN_IN_BATCH_COUNT = 4


class Case(NamedTuple):
    """A projected state, and its normalized dense vector in the order of `hilbert.all_states()`."""

    state: nk.vqs.MCState
    hamiltonian: nk.operator.DiscreteOperator
    psi: np.ndarray


def evaluate_pfaffian(parameters, n):
    pairs = parameters["pair_matrix"]
    modes = [*np.flatnonzero(n), *range(len(n), len(pairs))]
    return oracle.expand_pfaffian((pairs - pairs.T)[np.ix_(modes, modes)])


def evaluate_backflow(parameters, n):
    layers, terms = parameters["backflow"], 1
    for spin, occupations in enumerate(n.reshape(2, -1)):
        z = layers["kernel_0"][spin] @ (2 * n - 1) + layers["bias_0"][spin]
        for kernel, bias in zip(layers["residual_kernel"][spin], layers["residual_bias"][spin], strict=True):
            hidden = z.clip(0)
            z = z + kernel @ (hidden - hidden.mean()) / np.sqrt(hidden.var() + LAYER_NORM_EPSILON) + bias
        orbitals = parameters["orbitals"][spin] + layers["output"][spin] @ z.clip(0)
        terms = terms * np.linalg.det(orbitals[:, occupations == 1, : occupations.sum()])
    return terms.sum()


def create_case(model, evaluate_model, spec):
    """Project `model` with random parameters. The result's `psi` is that of the bare network."""
    hilbert, rng = model.hilbert, np.random.default_rng(0)
    states = oracle.list_states(hilbert)
    shapes = jax.eval_shape(model.init, jax.random.key(0), states[:1])["params"]
    parameters = jax.tree.map(lambda leaf: rng.normal(0, PARAMETER_SCALE, leaf.shape), shapes)
    parameters["jastrow"] = rng.normal(0, JASTROW_SCALE, shapes["jastrow"].shape)
    x = 2 * states - 1
    psi = np.exp(-(x @ parameters["jastrow"] * x).sum(1) / 2) * [
        evaluate_model(parameters, n) for n in states
    ]

    hamiltonian = nk.operator.FermiHubbardJax(hilbert, graph=GRAPH, U=4.0)
    sampler = nk.sampler.MetropolisFermionHop(hilbert, graph=GRAPH, n_chains=CHAIN_COUNT)
    bare = nk.vqs.MCState(
        sampler, model, variables={"params": parameters}, n_samples=SAMPLE_COUNT, sampler_seed=0
    )
    return Case(projdsl.project(bare, spec, G=GRAPH, hamiltonian=hamiltonian), hamiltonian, psi)


def create_hilbert(*counts):
    return nk.hilbert.SpinOrbitalFermions(SITE_COUNT, s=1 / 2, n_fermions_per_spin=counts)


def count_double_occupancies(hilbert):
    return oracle.list_states(hilbert).reshape(-1, 2, SITE_COUNT).prod(1).sum(1)


def label_pair_orbits():
    """Number the unordered pairs of modes by their orbits under translations and the spin flip."""
    spins, sites = np.divmod(np.arange(2 * SITE_COUNT), SITE_COUNT)
    images = np.array(
        [(spins ^ flip) * SITE_COUNT + (sites + a) % SITE_COUNT for flip in (0, 1) for a in range(SITE_COUNT)]
    )
    first_pairs = (images[:, :, None] * len(sites) + images[:, None]).min(0)
    return np.unique(np.minimum(first_pairs, first_pairs.T), return_inverse=True)[1]


def create_backflow_case():
    hilbert = create_hilbert(2, 2)
    model = SlaterBackflow(hilbert, width=5, determinants=2, param_dtype=float, residual_depth=2)
    spec = "translate(k=pi/3) |> spinflip(-1) |> gutzwiller(1.5) |> jastrow"
    state, hamiltonian, psi = create_case(model, evaluate_backflow, spec)
    orbits, n = label_pair_orbits(), oracle.list_states(hilbert)
    v = np.random.default_rng(1).normal(0, 3 * JASTROW_SCALE, orbits.max() + 1)
    state.parameters = {**state.parameters, "v": v}
    for _ in range(BURN_IN_BATCH_COUNT):  # `project` equilibrated the chains at v = 0
        state.sample()
    psi = oracle.build_momentum_projector(hilbert, GRAPH, np.pi / 3) @ psi
    psi = oracle.build_eigenspace_projector(oracle.build_spin_flip(hilbert), -1) @ psi
    psi *= np.exp((n @ v[orbits] * n).sum(1) - 1.5 * count_double_occupancies(hilbert))
    return Case(state, hamiltonian, psi / np.linalg.norm(psi))


def create_pfaffian_case():
    hilbert = create_hilbert(2, 2)
    spec = "total_spin(1) |> translate(k=2*pi/3) |> gutzwiller(1.5)"
    state, hamiltonian, psi = create_case(JastrowPfaffian(hilbert, float), evaluate_pfaffian, spec)
    psi = build_spin_projectors(hilbert)[1] @ psi
    psi = oracle.build_momentum_projector(hilbert, GRAPH, 2 * np.pi / 3) @ psi
    psi *= np.exp(-1.5 * count_double_occupancies(hilbert))
    return Case(state, hamiltonian, psi / np.linalg.norm(psi))


def find_sample_indices(state):
    return find_state_indices(state.hilbert, np.asarray(state.samples).reshape(-1, state.hilbert.size))


def compute_z_score(values, expected, weights=1.0):
    """Return the deviation of the weighted mean from `expected`, in standard errors between the chains."""
    chain_sums = (weights * (values - expected)).real.reshape(CHAIN_COUNT, -1).sum(1)
    return abs(chain_sums.sum()) / (chain_sums.std() * np.sqrt(CHAIN_COUNT))


def assert_sampled_terms_are_unbiased(case, local_values, energy):
    """Check the mean of the estimates at each frequent configuration against its dense local value."""
    state, indices = case.state, find_sample_indices(case.state)
    arguments = (state.model, state.space, state.variables, state.samples, case.hamiltonian)
    estimates = [
        estimate_local_values(*arguments, term_count=DRAWN_TERM_COUNT, key=key, reference=energy).values
        for key in jax.random.split(jax.random.key(0), REPETITION_COUNT)
    ]
    errors = np.array(estimates) - local_values[indices]
    frequent_indices = np.flatnonzero(np.bincount(indices) * REPETITION_COUNT >= MIN_DRAW_COUNT)
    assert len(frequent_indices) >= SITE_COUNT
    assert errors.std() > 0.1
    for index in frequent_indices:
        draws = errors[:, indices == index]
        assert abs(draws.mean()) < MAX_Z_SCORE * draws.std() / np.sqrt(draws.size) + 1e-9


def assert_matches_dense_values(case):
    """Check the chains, the blurred samples, the amplitudes and both kinds of local values."""
    state, hamiltonian, psi = case
    probabilities, product = abs(psi) ** 2, build_dense_matrix(hamiltonian) @ psi
    energy, local_values = np.vdot(psi, product).real, product / np.where(psi == 0, 1, psi)
    # The mean of |ψ| detects a distribution that is too flat or too peaked, which the energy can miss.
    observables = [local_values, np.sqrt(probabilities)]
    assert np.sort(probabilities)[-len(psi) // 5 :].sum() > 0.8

    assert isinstance(state.sampler, OrbitSampler)
    assert len(state.samples.sharding.device_set) == jax.device_count()
    indices = find_sample_indices(state)
    for values in observables:
        assert compute_z_score(values[indices], probabilities @ values) < MAX_Z_SCORE
    assert state.expect(hamiltonian).mean == pytest.approx(local_values[indices].mean(), rel=1e-8)

    weights = np.asarray(blur_samples(state, 0.25, seed=0))
    indices = find_sample_indices(state)
    for values in observables:
        assert compute_z_score(values[indices], probabilities @ values, weights) < MAX_Z_SCORE
    assert compute_z_score(observables[1][indices], probabilities @ observables[1]) > 2 * MAX_Z_SCORE

    # Blurred samples include configurations whose amplitudes are far below those of their neighbors.
    ratios = np.exp(np.ravel(state.log_value(state.samples.reshape(SAMPLE_COUNT, -1)))) / psi[indices]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-8)
    actual = np.ravel(state.local_estimators(hamiltonian).data)
    np.testing.assert_allclose(actual, local_values[indices], rtol=1e-7, atol=1e-9)
    assert_sampled_terms_are_unbiased(case, local_values, energy)


def test_pfaffian_under_total_spin_matches_dense_values():
    assert_matches_dense_values(create_pfaffian_case())


@needs_fresh_process
def test_residual_backflow_on_two_devices_matches_dense_values():
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    result = subprocess.run(
        [sys.executable, __file__], env=os.environ | environment, capture_output=True, text=True, timeout=500
    )
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    assert jax.device_count() == 2
    assert_matches_dense_values(create_backflow_case())
