"""`projdsl.VMC_SR` against NetKet's driver, and its linear algebra against dense least squares."""

import copy
import dataclasses

import jax
import netket as nk
import numpy as np
import optax
import pytest

import projdsl
from projdsl.drivers import natural_gradient, parameter_space, sample_space, updates
from projdsl.drivers.linear_system import Regularization, SolverSpec, WeightedBatch
from projdsl.drivers.natural_gradient import solve_update
from projdsl.drivers.vmc_sr import VMC_SR
from projdsl.estimators.jacobian import JacobianSpec
from projdsl.execution import get_execution_config, use_execution_config

GRAPH = nk.graph.Chain(8)
HILBERT = nk.hilbert.Spin(1 / 2, GRAPH.n_nodes)
HAMILTONIAN = nk.operator.IsingJax(HILBERT, GRAPH, h=0.7)


def create_rbm(dtype):
    return nk.models.RBM(alpha=0.5, param_dtype=dtype, kernel_init=jax.nn.initializers.normal(0.4))


def assert_same_training(state, hamiltonian, **options):
    results = []
    for driver_class in (VMC_SR, nk.driver.VMC_SR):
        settings = {"diag_shift": optax.linear_schedule(0.1, 0.01, 2), "momentum": 0.6, **options}
        driver = driver_class(hamiltonian, optax.sgd(0.05), variational_state=copy.copy(state), **settings)
        (log,) = driver.run(3, out=nk.logging.RuntimeLog(), show_progress=False)
        results.append((driver.state.parameters, log["Energy"].Mean, log["Energy"].Variance))
    assert abs(np.diff(results[1][1])).min() > 1e-3
    jax.tree.map(lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-8), *results)


def test_sampled_training_matches_netket():
    state = nk.vqs.MCState(
        nk.sampler.ExactSampler(HILBERT), create_rbm(complex), n_samples=33, seed=0, sampler_seed=1
    )
    state = projdsl.project(state, "translate(k=pi/2)", G=GRAPH)
    assert_same_training(state, HAMILTONIAN, use_ntk=True, on_the_fly=False, proj_reg=0.5)


def test_full_summation_matches_netket_with_one_row_per_orbit(monkeypatch):
    row_counts = []

    def record_row_count(jacobian_spec, solver_spec, variables, batch, *arguments):
        row_counts.append(len(batch.samples))
        return solve_update(jacobian_spec, solver_spec, variables, batch, *arguments)

    monkeypatch.setattr(updates, "solve_update", record_row_count)
    state = nk.vqs.FullSumState(HILBERT, create_rbm(float), seed=0)
    state = projdsl.project(state, "translate(k=pi/2) |> keep(sum(s) == 0)", G=GRAPH)
    asymmetric = nk.operator.Heisenberg(HILBERT, GRAPH) + nk.operator.spin.sigmaz(
        HILBERT, 0
    ) @ nk.operator.spin.sigmaz(HILBERT, 2)
    assert_same_training(state, asymmetric.to_jax_operator())
    # Of the 10 necklaces with four up spins, the Néel state has no component at this momentum.
    assert row_counts == [9, 9, 9]


@pytest.mark.parametrize("use_ntk", [True, False])
def test_update_minimizes_least_squares_when_jacobian_exceeds_memory_limit(use_ntk, monkeypatch):
    rng, model, sample_count = np.random.default_rng(0), create_rbm(float), 131
    samples = rng.choice([-1.0, 1.0], (sample_count, HILBERT.size))
    variables = model.init(jax.random.key(0), samples)
    dense = variables["params"]["Dense"]
    tanh = np.tanh(samples @ dense["kernel"] + dense["bias"])
    jacobian = np.hstack([tanh, (samples[:, :, None] * tanh[:, None]).reshape(sample_count, -1), samples])
    weights, energies = rng.dirichlet(np.ones(sample_count)), rng.normal(size=sample_count)
    previous, shift, momentum = rng.normal(size=jacobian.shape[1]), 0.01, 0.8
    rows = np.sqrt(weights)[:, None] * (jacobian - weights @ jacobian)
    scales, relative_shift = rng.uniform(0.3, 3, len(previous)), 0.1
    penalties = np.sqrt(shift + relative_shift * np.sum((rows * scales) ** 2) / sample_count) / scales
    matrix = np.vstack([rows, np.diag(penalties)])
    vector = np.hstack(
        [2 * np.sqrt(weights) * (energies - weights @ energies), penalties * momentum * previous]
    )

    block_sizes, compute_jacobian = [], sample_space.compute_jacobian

    def record_block_sizes(*arguments):
        blocks = compute_jacobian(*arguments)
        block_sizes.append(sum(block.nbytes for block in blocks))
        return blocks

    monkeypatch.setattr(sample_space if use_ntk else parameter_space, "compute_jacobian", record_block_sizes)
    monkeypatch.setattr(natural_gradient, "MAX_JACOBIAN_BYTES", jacobian.nbytes * 2 // 5)
    monkeypatch.setattr(sample_space, "_CHUNK_ENTRIES", 4 * sample_count)
    monkeypatch.setattr(sample_space, "_MIN_CHUNK_COLUMNS", 1)
    specs = JacobianSpec(model, include_phase=False), SolverSpec(nk.optimizer.solver.cholesky, use_ntk)
    batch = WeightedBatch(samples, energies, weights)
    regularization = Regularization(shift, momentum, relative_shift=relative_shift, scales=scales)
    config = get_execution_config()
    if config.free_bytes:
        config = dataclasses.replace(config, free_bytes=4 * natural_gradient.MAX_JACOBIAN_BYTES)
    with use_execution_config(config):
        update, _ = solve_update(*specs, variables, batch, regularization, previous)
    np.testing.assert_allclose(update, np.linalg.lstsq(matrix, vector)[0], atol=1e-9)
    assert max(block_sizes) <= natural_gradient.MAX_JACOBIAN_BYTES


def test_proj_reg_over_parameters_is_rejected():
    state = nk.vqs.FullSumState(HILBERT, create_rbm(float), seed=0)
    with pytest.raises(ValueError, match="use_ntk=True"):
        VMC_SR(HAMILTONIAN, optax.sgd(0.1), variational_state=state, diag_shift=0.1, proj_reg=1.0)
