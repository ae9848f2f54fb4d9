"""The accelerator's code path on any device: tile sizes, out-of-memory retries, precision and host reads."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
import oracle
import plans
import pytest
from jax.extend import core

import projdsl
from projdsl.errors import LimitError
from projdsl.estimators.jacobian import JacobianSpec, compute_jacobian
from projdsl.estimators.local_values import compute_local_values
from projdsl.execution import (
    ExecutionConfig,
    get_execution_config,
    limit_chunk_size,
    retry_with_smaller_tiles,
    use_execution_config,
)
from projdsl.models import SlaterBackflow
from projdsl.nn import footprint, wrappers

MEBIBYTE = 2**20


def simulate_accelerator(free_bytes=2**30):
    return use_execution_config(ExecutionConfig.for_accelerator(free_bytes))


def raise_out_of_memory():
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")


class Perceptron(nn.Module):
    """Raises XLA's out-of-memory error for a batch of more than `max_rows`, except in the footprint probe."""

    width: int = 4
    max_rows: int | None = None

    @nn.compact
    def __call__(self, x):
        if self.max_rows and len(x) > self.max_rows and len(x) != footprint._PROBE_ROW_COUNT:
            raise_out_of_memory()
        return jnp.tanh(nn.Dense(self.width)(x.astype("float32"))).mean(-1)


def create_variables(model, x):
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(leaf.dtype), shapes)


@pytest.mark.parametrize(("width", "free_bytes"), [(64, 16), (2048, 64)])
def test_compiled_program_uses_a_bounded_fraction_of_free_memory(ring, width, free_bytes):
    free_bytes *= MEBIBYTE
    model = projdsl.wrap(Perceptron(width), ring.spec, hilbert=ring.hilbert, G=ring.graph)
    x = np.resize(ring.basis, (2**14, 6))
    with simulate_accelerator(free_bytes):
        variables = create_variables(model, x[:1])
        compiled = jax.jit(model.apply).lower(variables, x).compile()
        unfitted = (
            jax.jit(lambda values, x: wrappers.bind_network(model, values)(x)).lower(variables, x).compile()
        )
        row_count = wrappers.run_within_memory(
            lambda: get_execution_config().get_tile_rows(6), model, variables, x
        )
    for program in (compiled, unfitted):
        assert program.memory_analysis().temp_size_in_bytes < free_bytes / 2
    assert free_bytes / 128 < row_count * width * 4 <= free_bytes / 8


@pytest.mark.slow
def test_training_step_survives_out_of_memory_with_equal_results(ring):
    def compute_update(max_rows):
        model = Perceptron(max_rows=max_rows)
        variables = create_variables(Perceptron(), ring.basis)
        bare = nk.vqs.MCState(ring.sampler, model, variables=variables, n_samples=64, sampler_seed=0)
        with limit_chunk_size(max_rows):
            state = projdsl.project(bare, "translate(k=0)", G=ring.graph)
        driver = projdsl.VMC_SR(ring.hamiltonian, optax.sgd(0.1), variational_state=state, diag_shift=0.1)
        return driver.compute_loss_and_update()

    with simulate_accelerator(4 * MEBIBYTE):
        (stats, update), (expected_stats, expected_update) = compute_update(50), compute_update(None)
    np.testing.assert_allclose(stats.mean, expected_stats.mean, rtol=1e-5)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), update, expected_update)


@pytest.mark.slow
def test_local_values_survive_out_of_memory(ring):
    model = projdsl.wrap(Perceptron(max_rows=200), "translate(k=0)", hilbert=ring.hilbert, G=ring.graph)
    variables = create_variables(Perceptron(), ring.basis)
    psi = oracle.build_momentum_projector(ring.hilbert, ring.graph, 0) @ np.exp(
        Perceptron().apply(variables, ring.basis)
    )
    arguments = (model.plan.written.space, {"params": {"base": variables["params"]}}, ring.basis)
    with simulate_accelerator(MEBIBYTE):
        values = compute_local_values(model, *arguments, ring.hamiltonian)
    np.testing.assert_allclose(values, ring.hamiltonian.to_sparse() @ psi / psi, atol=1e-4)


def test_persistent_out_of_memory_raises_limit_error():
    with simulate_accelerator(), pytest.raises(LimitError, match="out of memory"):
        retry_with_smaller_tiles(raise_out_of_memory, "oversized workload")


def test_retry_remembers_the_size_that_fits_and_passes_other_errors():
    attempts = []

    def allocate_tile():
        attempts.append(get_execution_config().get_tile_rows(8))
        return attempts[-1] if attempts[-1] <= 2**15 else raise_out_of_memory()

    with simulate_accelerator():
        assert [retry_with_smaller_tiles(allocate_tile, "workload") for _ in range(2)] == [2**15] * 2
        assert attempts == [2**19, 2**17, 2**15, 2**15]
        assert retry_with_smaller_tiles(lambda: get_execution_config().shrink_factor, "other workload") == 1
        with pytest.raises(ValueError, match="invalid literal"):
            retry_with_smaller_tiles(lambda: int("x"), "workload")


def iterate_equations(program):
    for equation in program.eqns:
        yield equation
        for value in jax.tree.leaves(equation.params):
            if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
                yield from iterate_equations(value)


def list_precisions(function, *arguments):
    """Return the precision of each floating-point matrix product and convolution in `function`."""
    return [
        equation.params["precision"]
        for equation in iterate_equations(jax.make_jaxpr(function)(*arguments))
        if equation.primitive.name in ("dot_general", "conv_general_dilated")
        and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)
    ]


HUBBARD = ("chain(4)", "fermions(2, 2)", "hubbard(U=4)")
HEISENBERG = ("chain(6)", "spins(1/2, sz=0)", "heisenberg")
FULL_PRECISION = (jax.lax.Precision.HIGHEST,) * 2


@pytest.mark.parametrize(
    ("system", "spec", "create_model"),
    [
        (HUBBARD, "translate(k=pi) |> particlehole(1)", lambda hilbert: SlaterBackflow(hilbert, 4)),
        (HEISENBERG, "jastrow |> translate(k=pi/3)", lambda _: Perceptron()),
        (HEISENBERG, "translate(k=0)", lambda _: nk.models.RBM(param_dtype="complex64")),
        (HEISENBERG, "total_spin(0)", lambda _: Perceptron()),
        (("chain(4)", "spins(1)", "heisenberg"), "gauss", lambda _: Perceptron()),
    ],
)
def test_every_product_has_full_precision(system, spec, create_model):
    system = plans.get_system(*system)
    model = projdsl.wrap(
        create_model(system.hilbert), spec, hilbert=system.hilbert, G=system.graph, warn=False
    )
    x, space = np.asarray(system.hilbert.all_states()[:2]), model.plan.written.space

    def evaluate_all(variables):
        values = compute_local_values(model, space, variables, x, system.hamiltonian)
        return model.apply(variables, x), values, compute_jacobian(JacobianSpec(model), variables, x)

    with simulate_accelerator():
        assert set(list_precisions(evaluate_all, create_variables(model, x))) == {FULL_PRECISION}


def test_explicit_default_precision_applies_to_the_network(ring):
    model = projdsl.wrap(Perceptron(), "translate(k=0)", hilbert=ring.hilbert, G=ring.graph)
    with simulate_accelerator(), jax.default_matmul_precision("tensorfloat32"):
        precisions = list_precisions(model.apply, create_variables(model, ring.basis), ring.basis)
    assert (jax.lax.Precision.HIGH,) * 2 in precisions
