"""Estimators of projected states against dense vectors: zeros of ψ, constrained spaces and `chunk_size`."""

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import netket.experimental as nkx
import numpy as np
import pytest

import projdsl
from projdsl.vqs.netket_internals import get_apply_function, set_samples

NETKET = nk if hasattr(nk, "observable") else nkx  # NetKet 3.21 has these observables in `experimental`
RING = nk.graph.Chain(4)
HILBERT = nk.hilbert.Spin(0.5, 4)
SAMPLE_COUNT = 2**16
MASK_SPEC = "keep(sum(s) == 0)"
ISING = nk.operator.Ising(HILBERT, RING, h=1.0)
# Neither Hermitian nor symmetric, and it changes Sz.
LOWERING = nk.operator.spin.sigmam(HILBERT, 0) + 0.5j * nk.operator.spin.sigmax(HILBERT, 1)
HOPPING = nk.operator.spin.sigmap(HILBERT, 0) @ nk.operator.spin.sigmam(HILBERT, 1)


@pytest.fixture
def create_state(table, random_vector):
    def create_exactly_sampled_state(hilbert=HILBERT):
        network = table(hilbert, random_vector(hilbert))
        return nk.vqs.MCState(nk.sampler.ExactSampler(hilbert), **network, n_samples=SAMPLE_COUNT, seed=0)

    return create_exactly_sampled_state


def compute_expectation(state, matrix):
    psi = np.asarray(state.to_array())
    return np.vdot(psi, matrix @ psi)


def assert_within_error(stats, expected):
    assert abs(stats.mean - expected) < 4 * stats.error_of_mean < 0.15 * max(1, abs(expected))


def create_infidelity_driver(state, target):
    return NETKET.driver.Infidelity_SR(
        target, nk.optimizer.Sgd(0.0), diag_shift=0.1, variational_state=state, use_ntk=False
    )


@pytest.mark.parametrize(
    ("hilbert", "spec", "operator"),
    [
        (HILBERT, MASK_SPEC, LOWERING),
        (HILBERT, "translate(k=pi/2)", HOPPING),
        (nk.hilbert.Qubit(2), "novac", nk.operator.spin.sigmax(nk.hilbert.Qubit(2), 0) + 0.5j),
    ],
    ids=["mask", "symmetry", "vacuum"],
)
def test_squared_includes_zeros_of_state(create_state, hilbert, spec, operator):
    state = projdsl.project(create_state(hilbert), spec, G=RING if hilbert == HILBERT else None)
    matrix, psi = np.asarray(operator.to_dense()), np.asarray(state.to_array())
    expected = np.linalg.norm(matrix @ psi) ** 2
    stats = state.expect(nk.operator.Squared(operator))
    assert_within_error(stats, expected)
    weight_on_zeros = np.linalg.norm((matrix @ psi)[psi == 0]) ** 2
    assert weight_on_zeros > 8 * stats.error_of_mean


def test_squared_gradient_equals_gradient_of_dense_expectation(create_state):
    state = projdsl.project(create_state(), MASK_SPEC)
    matrix = jnp.asarray(LOWERING.to_dense())

    def compute_dense_square(parameters):
        psi = jnp.exp(state.model.apply({"params": parameters}, HILBERT.all_states()))
        return jnp.sum(abs(matrix @ psi) ** 2) / jnp.sum(abs(psi) ** 2)

    expected = jax.jit(jax.grad(compute_dense_square))(state.parameters)["base"]["logs"].conj()
    gradient = state.expect_and_grad(nk.operator.Squared(LOWERING))[1]["base"]["logs"]
    assert np.linalg.norm(gradient - expected) < 0.15 * np.linalg.norm(expected)


def test_variance_includes_zeros_or_raises_for_wrapped_model(create_state):
    state = projdsl.project(create_state(), MASK_SPEC)
    matrix = np.asarray(ISING.to_dense())
    expected = compute_expectation(state, matrix @ matrix) - compute_expectation(state, matrix) ** 2
    variance = NETKET.observable.VarianceObservable(ISING, use_Oloc_squared=True)
    assert_within_error(state.expect(variance), expected)
    plain = nk.vqs.MCState(state.sampler, state.model, variables=state.variables, n_samples=SAMPLE_COUNT)
    with pytest.raises(projdsl.SpecError, match=r"(?s)makes ψ zero.*projdsl.project"):
        plain.expect(variance)


@pytest.mark.parametrize("is_target_projected", [False, True])
def test_infidelity_with_projection_equals_dense_overlap(create_state, is_target_projected):
    bare = create_state()
    projected = projdsl.project(bare, MASK_SPEC)
    expected = 1 - abs(np.vdot(bare.to_array(), projected.to_array())) ** 2
    state, target = (bare, projected) if is_target_projected else (projected, bare)
    assert state.expect(NETKET.observable.InfidelityOperator(target)).mean == pytest.approx(
        expected, abs=0.02
    )
    log = nk.logging.RuntimeLog()
    create_infidelity_driver(state, target).run(1, out=log, show_progress=False)
    assert log["Infidelity"].Mean[0] == pytest.approx(expected, abs=0.02)


def test_infidelity_driver_raises_on_zeros_of_full_sum(table, random_vector):
    bare = nk.vqs.FullSumState(HILBERT, **table(HILBERT, random_vector(HILBERT)))
    with pytest.raises(projdsl.SpecError, match="divides by a zero amplitude"):
        create_infidelity_driver(bare, projdsl.project(bare, MASK_SPEC)).run(1, show_progress=False)


def test_full_sum_sr_step_is_equal_for_wrapped_and_projected_state(table, random_vector):
    projected = projdsl.project(
        nk.vqs.FullSumState(HILBERT, **table(HILBERT, random_vector(HILBERT))), MASK_SPEC
    )
    wrapped = nk.vqs.FullSumState(HILBERT, projected.model, variables=projected.variables)
    initial_energy = projected.expect(ISING).mean.real
    for state in (projected, wrapped):
        driver = nk.driver.VMC_SR(ISING, nk.optimizer.Sgd(0.02), diag_shift=0.1, variational_state=state)
        driver.run(1, show_progress=False)
    assert wrapped.expect(ISING).mean.real < initial_energy
    np.testing.assert_allclose(wrapped.to_array(), projected.to_array(), atol=1e-12)
    assert np.count_nonzero(projected.to_array()) == 6


class Blockade(nk.hilbert.constraint.DiscreteHilbertConstraint):
    def __call__(self, x):
        return (x * jnp.roll(x, 1, axis=-1)).sum(axis=-1) == 0

    def __hash__(self):
        return hash(type(self))

    def __eq__(self, other):
        return isinstance(other, Blockade)


def test_every_estimator_restricts_operator_to_constrained_space(create_state):
    hilbert = nk.hilbert.Fock(n_max=1, N=4, constraint=Blockade())
    flips = sum(nk.operator.spin.sigmax(hilbert, site) for site in range(4))
    basis = np.asarray(hilbert.all_states(), int)
    matrix = 1.0 * (abs(basis[:, None] - basis).sum(axis=-1) == 1)
    state = projdsl.project(create_state(hilbert), "translate(k=0)", G=RING)
    expected = compute_expectation(state, matrix)

    stats = state.expect(flips)
    assert_within_error(stats, expected)
    for same_samples in (
        nk.vqs.expect(state, flips, None),
        state.expect(flips.to_numba_operator()),
        state.expect_and_grad(flips)[0],
    ):
        assert same_samples.mean == pytest.approx(stats.mean)
    assert_within_error(state.expect(nk.operator.Squared(flips)), compute_expectation(state, matrix @ matrix))
    summed = nk.vqs.FullSumState(hilbert, state.model.base, variables=projdsl.unwrap(state).variables)
    assert projdsl.project(summed, "translate(k=0)", G=RING).expect(flips).mean == pytest.approx(expected)


def test_kernel_evaluates_given_variables_and_matches_netket_gradient(create_state):
    state = projdsl.project(create_state(), "translate(k=0)", G=RING)
    plain = nk.vqs.MCState(state.sampler, state.model, variables=state.variables, n_samples=SAMPLE_COUNT)
    set_samples(plain, state.samples)
    assert state.expect(ISING).mean == pytest.approx(plain.expect(ISING).mean)
    gradient, expected = (s.expect_and_grad(ISING)[1]["base"]["logs"] for s in (state, plain))
    np.testing.assert_allclose(gradient, expected, atol=1e-12)

    doubled = jax.tree.map(lambda leaf: 2 * leaf, state.variables)
    x = state.samples.reshape(-1, 4)
    values, expected = (
        nk.vqs.get_local_kernel(s, ISING)(
            get_apply_function(s), doubled, x, nk.vqs.get_local_kernel_arguments(s, ISING)[1]
        )
        for s in (state, plain)
    )
    np.testing.assert_allclose(values, expected)


def test_operator_with_registered_kernel_keeps_it(create_state):
    class ConstantOperator(nk.operator.IsingNumba):
        pass

    @nk.vqs.get_local_kernel.dispatch
    def get_constant_kernel(state: nk.vqs.MCState, operator: ConstantOperator):
        return lambda apply_function, variables, x, rows: jnp.full(len(x), 7.0) + 0 * rows[1].sum()

    state = projdsl.project(create_state(), MASK_SPEC)
    assert state.expect(ConstantOperator(HILBERT, RING, h=1.0)).mean == 7


class BatchRecorder(nn.Module):
    """Appends the number of configurations in each traced call to `BATCH_SIZES`."""

    @nn.compact
    def __call__(self, x):
        BATCH_SIZES.append(len(x))
        return jnp.tanh(nn.Dense(3, param_dtype=float)(x)).sum(axis=-1)


BATCH_SIZES = []


def test_chunk_size_assigned_after_project_bounds_every_network_call():
    sampler = nk.sampler.MetropolisLocal(HILBERT, n_chains=16)
    bare = nk.vqs.MCState(sampler, BatchRecorder(), n_samples=64, seed=0)
    state = projdsl.project(bare, "translate(k=0)", G=RING)
    x = state.samples.reshape(-1, 4)
    expected_logs = state.log_value(x)
    state.chunk_size = 8
    driver = nk.driver.VMC_SR(ISING, nk.optimizer.Sgd(0.0), diag_shift=0.1, variational_state=state)
    BATCH_SIZES.clear()
    np.testing.assert_allclose(state.log_value(x), expected_logs)
    state.expect_and_grad(ISING)
    state.to_array()
    driver.run(1, show_progress=False)
    assert max(BATCH_SIZES) == 8


def test_checkpoints_load_between_projected_and_wrapped_states(table, random_vector):
    sampler = nk.sampler.MetropolisLocal(HILBERT, n_chains=16)
    bare = nk.vqs.MCState(sampler, **table(HILBERT, random_vector(HILBERT)), n_samples=64, seed=0)
    projected = projdsl.project(bare, "translate(k=0)", G=RING)
    wrapped = nk.vqs.MCState(sampler, projected.model, n_samples=64, seed=0)
    for source, target in ((projected, wrapped), (wrapped, projected)):
        restored = flax.serialization.from_bytes(target, flax.serialization.to_bytes(source))
        assert type(restored) is type(target)
        np.testing.assert_array_equal(restored.parameters["base"]["logs"], source.parameters["base"]["logs"])
        np.testing.assert_array_equal(restored.sampler_state.σ, source.sampler_state.σ)
