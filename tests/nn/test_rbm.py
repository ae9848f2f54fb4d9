"""The fast and the incremental RBM against NetKet's own evaluation."""

import functools

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

from projdsl.execution import ExecutionConfig, use_execution_config
from projdsl.nn import incremental_rbm, rbm
from projdsl.nn.networks import bind_bare_network, bind_incremental_network
from projdsl.nn.protocols import Changes, ImageChanges

MODE_COUNT, BATCH_SIZE, NEIGHBOR_COUNT = 6, 7, 5
MODELS = {
    "plain": nk.models.RBM(alpha=6.2),
    "symmetric": nk.models.RBMSymm(nk.graph.Chain(MODE_COUNT).translation_group(), alpha=2),
    "unbiased": nk.models.RBM(alpha=0.2, use_hidden_bias=False, use_visible_bias=False),
}
# The model, then the dtypes of the kernel, the hidden bias, the visible bias and the configurations.
CASES = [
    ("plain", "float32", "float32", "float32", "int8"),
    ("plain", "complex64", "complex64", "complex64", "int8"),
    ("plain", "complex128", "complex128", "complex128", "int8"),
    ("symmetric", "float64", "float64", "complex128", "int8"),
    ("symmetric", "float32", "complex64", "float32", "float64"),
    ("unbiased", "complex128", None, None, "int8"),
]
SCALES = [1e-4, 0.3, 3, 100]


def create_variables(case, scale, rng):
    name, *dtypes, _ = case
    dtypes = dict(zip(("kernel", "bias", "visible_bias"), dtypes, strict=True))

    def draw_leaf(path, leaf):
        real, imaginary = scale * rng.normal(size=(2, *leaf.shape))
        dtype = np.dtype(dtypes[path[-1].key])
        return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    shapes = jax.eval_shape(MODELS[name].init, jax.random.key(0), np.ones((1, MODE_COUNT)))
    return jax.tree.map_with_path(draw_leaf, shapes)


def draw_configurations(case, rng):
    return rng.choice([-2, -1, 0, 1, 2], (BATCH_SIZE, MODE_COUNT)).astype(case[-1])


def draw_changes(rng, deltas, slot_count=2):
    modes = rng.permuted(np.tile(np.arange(MODE_COUNT), (BATCH_SIZE, NEIGHBOR_COUNT, 1)), axis=2)
    modes = modes[..., :slot_count].astype(np.int32)
    return Changes(modes, rng.choice(deltas, modes.shape).astype(np.float32))


def apply_changes(x, changes):
    return x[:, None] + (changes.deltas[..., None] * np.eye(MODE_COUNT)[changes.modes]).sum(axis=2)


def widen_precision(tree):
    return jax.tree.map(lambda leaf: leaf.astype(np.result_type(leaf, float)), tree)


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute_value_and_gradient(name, is_fast, variables, x):
    def apply_model(variables):
        model = MODELS[name]
        return bind_bare_network(model, variables)(x).to_log() if is_fast else model.apply(variables, x)

    value, pullback = jax.vjp(apply_model, variables)
    return value, pullback(jnp.full_like(value, 1 + 0.5j if jnp.iscomplexobj(value) else 1))


@functools.partial(jax.jit, static_argnums=0)
def compute_reference(name, variables, x):
    return MODELS[name].apply(widen_precision(variables), x.reshape(-1, MODE_COUNT)).reshape(x.shape[:-1])


@functools.partial(jax.jit, static_argnums=0)
def evaluate_after_move(name, variables, x, move, changes):
    network = bind_incremental_network(MODELS[name], variables)
    return network.evaluate_changes(network.update_cache(network.create_cache(x), move), changes).to_log()


def assert_logs_close(actual, expected, tolerance):
    assert abs(np.exp(actual - expected) - 1).max() < tolerance * max(10, abs(expected).max())


def assert_neighbors_match(case, variables, rng, deltas):
    x, move, changes = draw_configurations(case, rng), draw_changes(rng, deltas), draw_changes(rng, deltas)
    actual = evaluate_after_move(
        case[0], variables, x, jax.tree.map(lambda array: array[:, 0], move), changes
    )
    expected = compute_reference(case[0], variables, apply_changes(apply_changes(x, move)[:, 0], changes))
    assert actual.dtype == np.result_type(x, *jax.tree.leaves(variables))
    assert_logs_close(actual, expected, 100 * np.finfo(actual.dtype).eps)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_fast_rbm_matches_netket_in_value_gradient_and_dtype(case, monkeypatch):
    rng = np.random.default_rng(0)
    for scale in SCALES:
        variables, x = create_variables(case, scale, rng), draw_configurations(case, rng)
        expected, expected_gradient = compute_value_and_gradient(case[0], False, variables, x)
        with monkeypatch.context() as patch:
            patch.setattr(type(MODELS[case[0]]), "apply", lambda *_: pytest.fail("the fast path did not run"))
            actual, gradient = compute_value_and_gradient(case[0], True, variables, x)
        tolerance = 100 * max(np.finfo(leaf.dtype).eps for leaf in jax.tree.leaves(variables))
        assert actual.dtype == expected.dtype
        assert_logs_close(actual, expected, tolerance)
        for leaf, expected_leaf in zip(*map(jax.tree.leaves, (gradient, expected_gradient)), strict=True):
            assert leaf.dtype == expected_leaf.dtype
            assert abs(leaf - expected_leaf).max() < 100 * tolerance * max(1, abs(expected_leaf).max())


@pytest.mark.parametrize("case", CASES[1:3], ids=str)
def test_product_of_many_small_factors_does_not_underflow(case):
    rng = np.random.default_rng(1)
    variables, x = create_variables(case, 1e-4, rng), draw_configurations(case, rng)
    variables["params"]["Dense"]["bias"] += 0.5j * np.pi
    actual, _ = compute_value_and_gradient(case[0], True, variables, x)
    np.testing.assert_allclose(actual.real, compute_reference(case[0], variables, x).real, atol=0.02)


def test_gradient_of_amplitude_is_correct_where_a_cosh_vanishes():
    case, rng = CASES[2], np.random.default_rng(2)
    variables, x = create_variables(case, 0.3, rng), np.zeros((1, MODE_COUNT), np.int8)
    bias = variables["params"]["Dense"]["bias"]
    bias[0] = 0.5j * np.pi
    value, (gradient,) = compute_value_and_gradient(case[0], True, variables, x)
    actual = np.exp(value[0]) * gradient["params"]["Dense"]["bias"][0] / (1 + 0.5j)
    np.testing.assert_allclose(actual, 1j * np.cosh(bias[1:]).prod(), rtol=1e-10)


@pytest.mark.parametrize("case", CASES[:4], ids=str)
def test_incremental_rbm_matches_netket_for_any_deltas_and_scale(case):
    rng = np.random.default_rng(3)
    for scale in SCALES:
        for deltas in ([-2, 0, 2], [-4, -1, 0, 1, 3], [-0.5, 0, 5, 40]):
            assert_neighbors_match(case, create_variables(case, scale, rng), rng, deltas)


@pytest.mark.parametrize("slot_count", [2, 3])
def test_kernel_evaluates_neighbors_of_a_zero_without_the_fallback(slot_count, monkeypatch):
    case, rng = CASES[2], np.random.default_rng(4)
    variables, x = create_variables(case, 0.3, rng), np.zeros((BATCH_SIZE, MODE_COUNT), np.int8)
    variables["params"]["Dense"]["bias"][:3] = 0.5j * np.pi
    evaluate_activations = rbm.evaluate_activations
    monkeypatch.setattr(
        rbm, "evaluate_activations", lambda values: evaluate_activations(values).times(jnp.array(np.nan))
    )

    @jax.jit
    def evaluate_neighbors(variables, changes):
        network = incremental_rbm.bind_incremental_rbm(MODELS[case[0]], variables)
        return network.evaluate_changes(network.create_cache(x), changes).to_log()

    changes = draw_changes(rng, [-4, -2, -1, 1, 2, 3], slot_count)
    expected = compute_reference(case[0], variables, apply_changes(x, changes))
    assert_logs_close(evaluate_neighbors(variables, changes), expected, 1e-13)


@pytest.mark.parametrize("scale", [0.3, 3])
def test_incremental_rbm_matches_netket_without_cpu_kernels(scale):
    rng = np.random.default_rng(5)
    with use_execution_config(ExecutionConfig.for_accelerator()):
        assert_neighbors_match(CASES[2], create_variables(CASES[2], scale, rng), rng, [-4, 0, 1])


@pytest.mark.parametrize("case", CASES[:4], ids=str)
def test_weighted_sum_over_changes_of_images_matches_netket(case):
    rng, term_count = np.random.default_rng(7), 3

    @jax.jit
    def sum_changes(variables, images, changes, weights):
        network = incremental_rbm.bind_incremental_rbm(MODELS[case[0]], variables)
        return network.sum_changes(network.create_cache(images), changes, weights).to_log()

    for scale in SCALES:  # the large ones leave the kernel's range
        variables, changes = create_variables(case, scale, rng), draw_changes(rng, [-2, 0, 1])
        x = draw_configurations(case, rng)
        sources = rng.permuted(np.tile(np.arange(MODE_COUNT), (BATCH_SIZE, term_count, 1)), axis=2)
        signs = rng.choice(np.int32([-1, 1]), sources.shape)
        images = np.take_along_axis(signs * x[:, None], sources, 2).astype(x.dtype)
        changed = signs[:, :, None] * apply_changes(x, changes)[:, None]
        neighbors = np.take_along_axis(changed, sources[:, :, None], 3).reshape(
            -1, NEIGHBOR_COUNT, MODE_COUNT
        )
        logs = np.asarray(compute_reference(case[0], variables, neighbors))
        weights, largest = rng.normal(size=logs.shape), logs.real.max(axis=1, keepdims=True)
        actual = sum_changes(
            variables,
            images.reshape(-1, MODE_COUNT),
            ImageChanges(changes, sources.argsort(axis=2).astype(np.int32), signs),
            weights.reshape(BATCH_SIZE, term_count, -1),
        )
        tolerance = 10 * np.finfo(actual.dtype).eps * max(10, abs(logs).max())
        np.testing.assert_allclose(
            np.exp(np.ravel(actual) - largest[:, 0]),
            (weights * np.exp(logs - largest)).sum(axis=1),
            atol=tolerance,
        )


def test_unsupported_rbm_has_no_fast_path():
    variables = create_variables(CASES[0], 0.3, np.random.default_rng(6))
    half_precision = jax.tree.map(lambda leaf: leaf.astype(np.float16), variables)
    for model, values in ((nk.models.RBM(activation=jnp.tanh), variables), (MODELS["plain"], half_precision)):
        assert rbm.bind_rbm_network(model, values) is None
        assert incremental_rbm.bind_incremental_rbm(model, values) is None
