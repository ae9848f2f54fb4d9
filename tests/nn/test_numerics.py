"""Values and gradients of wrapped models, at zeros and across tiles."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
import oracle
import pytest

import projdsl
from projdsl.execution import limit_chunk_size
from projdsl.nn.variables import nest_variables

KERNEL_INIT = jax.nn.initializers.normal(0.4)


def assert_trees_close(actual, expected, atol=1e-9):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=atol)


@pytest.fixture
def small_tiles():
    """Tiles that divide neither the samples nor the group."""
    with limit_chunk_size(11):
        yield


@pytest.mark.parametrize("pbc", [True, False])
@pytest.mark.parametrize("network", ["rbm", "backflow"])
def test_automorphism_projector_equals_dense_projector_on_4x4(pbc, network):
    graph = nk.graph.Square(4, pbc=pbc)
    if network == "rbm":
        hilbert, model = nk.hilbert.Spin(0.5, 16, total_sz=6), nk.models.RBM(kernel_init=KERNEL_INIT)
    else:
        hilbert = nk.hilbert.SpinOrbitalFermions(16, s=1 / 2, n_fermions_per_spin=(1, 1))
        model = projdsl.models.SlaterBackflow(hilbert, width=4, param_dtype=float)
    bare = nk.vqs.FullSumState(hilbert, model, seed=0)
    state = projdsl.project(bare, "novac(-1e30) |> group(aut(G), chars=B1)", G=graph)
    assert_trees_close(state.parameters["base"]["base"], bare.parameters, 0)
    exact = oracle.build_point_projector(
        hilbert, graph, oracle.list_planar_group(4), lambda x, y: x * x - y * y
    )
    exact = exact @ oracle.build_momentum_projector(hilbert, graph) @ bare.to_array(normalize=False)
    logs = np.asarray(state.model.apply(state.variables, hilbert.all_states()))
    np.testing.assert_allclose(np.exp(logs), exact, atol=1e-10 * abs(exact).max())
    assert (logs[abs(exact) < 1e-13 * abs(exact).max()] == -1e30).all()


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [("translate(k=0)", np.float32), ("spinflip(-1)", np.complex64), ("translate(k=pi/3)", np.complex64)],
)
def test_output_type_follows_the_weights_and_the_network(ring, spec, dtype):
    model = projdsl.wrap(nk.models.RBM(param_dtype=np.float32), spec, hilbert=ring.hilbert, G=ring.graph)
    assert jax.eval_shape(model.init_with_output, jax.random.key(0), ring.basis)[0].dtype == dtype


def test_wrappers_compare_and_hash_by_content(ring):
    first, same, other = (
        projdsl.wrap(nk.models.RBM(), spec, hilbert=ring.hilbert, G=nk.graph.Chain(6))
        for spec in ("translate(k=pi/3)", "translate(k = 2*pi/6)", "translate(k=-pi/3)")
    )
    assert first == same
    assert hash(first) == hash(same)
    assert first != other


def test_tiling_preserves_values_jacobians_and_gradients(ring, small_tiles):
    network = nk.models.RBM(param_dtype=float, kernel_init=KERNEL_INIT)
    parameters = network.init(jax.random.key(0), ring.basis)["params"]
    model = projdsl.wrap(network, ring.spec, hilbert=ring.hilbert, G=ring.graph)
    is_nonzero = abs(np.diag(ring.projector)) > 1e-9

    def compute_expected(p):
        return jnp.log((ring.projector @ jnp.exp(network.apply({"params": p}, ring.basis)))[is_nonzero])

    def apply_model(p, x=ring.basis):
        return model.apply(nest_variables({"params": p}, 2), x)

    np.testing.assert_allclose(
        np.exp(apply_model(parameters))[is_nonzero], np.exp(compute_expected(parameters)), atol=1e-10
    )
    np.testing.assert_allclose(
        jax.vmap(lambda x: apply_model(parameters, x))(ring.basis), apply_model(parameters)
    )
    expected = jax.tree.map(
        lambda j: np.stack([j.real, j.imag], 1), jax.jit(jax.jacfwd(compute_expected))(parameters)
    )
    each = nk.jax.jacobian(
        lambda v, x: apply_model(v["params"], x), parameters, jnp.asarray(ring.basis), mode="complex"
    )
    assert_trees_close(jax.tree.map(lambda j: j[is_nonzero], each), expected)
    assert not any(j[~is_nonzero].any() for j in jax.tree.leaves(each))
    total = jax.jit(jax.grad(lambda p: apply_model(p).imag.sum()))(parameters)
    assert_trees_close(total, jax.tree.map(lambda j: j[:, 1].sum(0), expected))


class SingularAtTheVacuum(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.log(jnp.sqrt(x @ self.param("w", nn.initializers.uniform(1.0), (x.shape[-1],), float)))


@pytest.mark.parametrize("optimise", [True, False])
def test_no_nan_at_the_vacuum_or_at_symmetry_zeros_under_sr(optimise):
    graph, hilbert = nk.graph.Chain(4), nk.hilbert.Qubit(4)
    model = projdsl.wrap(SingularAtTheVacuum(), "novac", hilbert=hilbert, optimise=optimise)
    state = projdsl.project(
        nk.vqs.FullSumState(hilbert, model, seed=0), "translate(k=pi)", G=graph, optimise=optimise
    )
    assert state.probability_distribution()[0] == 0
    hamiltonian = nk.operator.Ising(hilbert, graph, h=1.0)
    before = state.expect(hamiltonian).mean.real
    nk.driver.VMC_SR(hamiltonian, optax.sgd(0.01), variational_state=state, diag_shift=1e-2).run(
        3, show_progress=False
    )
    assert state.expect(hamiltonian).mean.real < before


@pytest.mark.slow
def test_full_summation_equals_the_direct_sum(ring):
    network = nk.models.RBM(param_dtype=complex, kernel_init=KERNEL_INIT)
    state = projdsl.project(nk.vqs.FullSumState(ring.hilbert, network, seed=0), ring.spec, G=ring.graph)
    plain = nk.vqs.FullSumState(ring.hilbert, state.model, variables=state.variables)
    assert_trees_close(state.expect_and_grad(ring.hamiltonian)[1], plain.expect_and_grad(ring.hamiltonian)[1])
    matrices = [nk.optimizer.qgt.QGTJacobianDense(s, holomorphic=False).to_dense() for s in (state, plain)]
    np.testing.assert_allclose(*matrices, atol=1e-9)


@pytest.mark.parametrize("driver", ["VMC", "VMC_SR"])
@pytest.mark.slow
def test_netkets_drivers_reach_the_sector_energy(ring, table, random_vector, driver):
    network = table(ring.hilbert, random_vector(ring.hilbert))
    bare = nk.vqs.MCState(
        ring.sampler, **network, n_samples=256, chunk_size=64 if driver == "VMC" else None, seed=0
    )
    state = projdsl.project(bare, ring.spec, G=ring.graph)
    if driver == "VMC":
        nk.driver.VMC(ring.hamiltonian, optax.adam(0.02), variational_state=state).run(
            150, show_progress=False
        )
    else:
        nk.driver.VMC_SR(ring.hamiltonian, optax.sgd(0.03), variational_state=state, diag_shift=1e-2).run(
            60, show_progress=False
        )
    exact = np.linalg.eigvalsh(
        ring.projector @ (ring.hamiltonian.to_dense() - 99 * np.eye(20)) @ ring.projector
    )
    assert state.expect(ring.hamiltonian).mean.real == pytest.approx(exact[0] + 99, abs=0.05)
