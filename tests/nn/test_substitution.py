"""Users' determinants after substitution, against what they replace."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import oracle
import pytest
from jax import lax

import projdsl
from projdsl.execution import get_execution_config
from projdsl.nn.networks import bind_bare_network
from projdsl.nn.substitution import substitute_kernels


def substitute(function):
    return lambda a: substitute_kernels(lambda: function(a))


def assert_uses_only_the_kernel(function, a):
    text = str(jax.make_jaxpr(function)(a))
    if get_execution_config().use_cpu_kernels:
        assert "projdsl_factorize_matrices" in text
        assert "= lu " not in text
    else:  # an accelerator's method may contain an LU factorization of its own
        assert "name=call_with_batching" in text


def compute_determinant(a):
    sign, logabs = jnp.linalg.slogdet(a)
    return sign * jnp.exp(logabs)


@jax.custom_jvp
def compute_with_custom_jvp(a):
    return compute_determinant(a)


compute_with_custom_jvp.defjvp(lambda a, da: (compute_determinant(*a), da[0].sum((1, 2))))


@jax.custom_vjp
def compute_with_custom_vjp(a):
    return compute_determinant(a)


compute_with_custom_vjp.defvjp(
    lambda a: (compute_determinant(a), a),
    lambda a, cotangent: (cotangent[:, None, None] * jnp.ones_like(a),),
)

CONTEXTS = {
    "plain": compute_determinant,
    "det": jnp.linalg.det,
    "jit": jax.jit(compute_determinant),
    "checkpoint": jax.checkpoint(compute_determinant),
    "map": lambda a: lax.map(compute_determinant, a),
    "scan": lambda a: lax.scan(lambda carry, m: (carry, jax.checkpoint(compute_determinant)(m)), 0, a)[1],
    "cond": lambda a: lax.cond(a[0, 0, 0] < 9, compute_determinant, lambda a: a[:, 0, 0], a),
    "fori_loop": lambda a: lax.fori_loop(0, 2, lambda _, y: y + compute_determinant(a) / 2, 0 * a[:, 0, 0]),
}


@pytest.mark.parametrize("function", CONTEXTS.values(), ids=CONTEXTS)
def test_values_and_singular_gradients_are_correct_in_every_context(function):
    a = np.random.default_rng(0).normal(size=(2, 4, 4))
    a[1, 2] = 0

    def compute_total(a):
        values = substitute(function)(a)
        return values.sum(), values

    differentiate = jax.grad(compute_total, has_aux=True)
    assert_uses_only_the_kernel(differentiate, a)
    gradient, values = jax.jit(differentiate)(a)
    # A determinant is linear in each entry, so a finite difference is exact.
    expected = (
        np.linalg.det(a[:, None, None] + np.eye(16).reshape(4, 4, 4, 4)) - np.linalg.det(a)[:, None, None]
    )
    np.testing.assert_allclose(values, np.linalg.det(a), atol=1e-12)
    np.testing.assert_allclose(gradient, expected, atol=1e-12)


@pytest.mark.parametrize("function", [compute_with_custom_jvp, compute_with_custom_vjp], ids=["jvp", "vjp"])
def test_custom_derivative_rules_are_kept(function):
    a = np.random.default_rng(0).normal(size=(2, 4, 4))
    assert_uses_only_the_kernel(substitute(function), a)
    actual, expected = (
        jax.value_and_grad(lambda a, f=f: f(a).sum()) for f in (substitute(function), function)
    )
    assert_uses_only_the_kernel(actual, a)
    for left, right in zip(jax.jit(actual)(a), jax.jit(expected)(a), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-12)


def test_derivatives_inside_the_network_keep_their_values():
    a = np.random.default_rng(0).normal(size=(4, 4))

    def compute_gradients(a):
        return jax.grad(jnp.linalg.det)(a) + jax.grad(compute_determinant)(a)

    expected = 2 * np.linalg.det(a) * np.linalg.inv(a).T
    np.testing.assert_allclose(jax.jit(substitute(compute_gradients))(a), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e-25), ("float64", 1e-200), ("complex64", 1e25), ("complex128", 1e-50)]
)
def test_badly_scaled_rows_match_jax(dtype, scale):
    a = (np.diag([1] + [scale] * 7) @ (np.eye(8) + 0.1)).astype(dtype)
    assert_uses_only_the_kernel(substitute(jnp.linalg.slogdet), a)
    sign, logabs = jax.jit(substitute(jnp.linalg.slogdet))(a)
    assert (sign.dtype, logabs.dtype) == (a.dtype, a.real.dtype)
    np.testing.assert_allclose(
        [sign, logabs], [1, 7 * np.log(scale) + np.log(1.8)], rtol=10 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("n", [2, 3, 4])
def test_substitution_respects_the_axes_of_nested_vmaps(n):
    a = np.random.default_rng(0).normal(size=(n, n, n, n))
    axes = list(itertools.product([0, 1, 3], [0, 1, 2]))

    def compute_both(matrix):
        return jnp.linalg.det(matrix), compute_determinant(matrix)

    def compute_all(a):
        return [jax.vmap(jax.vmap(compute_both, inner), outer)(a) for outer, inner in axes]

    if n == 4:
        assert_uses_only_the_kernel(substitute(compute_all), a)
    for (outer, inner), actual in zip(axes, jax.jit(substitute(compute_all))(a), strict=True):
        expected = np.linalg.det(np.moveaxis(np.moveaxis(a, outer, 0), inner + 1, 1))
        np.testing.assert_allclose(actual, [expected, expected])


class UserBackflow(nn.Module):
    @nn.compact
    def __call__(self, n):
        orbitals = self.param("orbitals", lambda _: jnp.eye(4, 2) + jnp.eye(4, 2, -2))
        shift = nn.Dense(8, kernel_init=nn.initializers.zeros, param_dtype=float)(n).reshape(-1, 4, 2)

        def compute_slogdet(n, shift):
            return jnp.linalg.slogdet((orbitals + shift)[jnp.nonzero(n, size=2)[0]])

        sign, logabs = jax.vmap(compute_slogdet)(n, shift)
        return logabs + jnp.log(sign + 0j)


def test_projected_gradient_is_correct_where_one_term_is_singular():
    graph, hilbert = nk.graph.Chain(4, pbc=False), nk.hilbert.SpinOrbitalFermions(4, n_fermions=2)
    swap = [0, 2, 1, 3]
    basis, network = np.asarray(hilbert.all_states()), UserBackflow()
    parameters = jax.jit(network.init)(jax.random.key(0), basis)["params"]
    model = projdsl.wrap(network, "group(generated(p), eig=[1])", hilbert=hilbert, G=graph, p=swap)
    projector = oracle.build_eigenspace_projector(oracle.build_permutation(hilbert, swap), 1)
    row = basis.tolist().index([1, 1, 0, 0])

    def compute_dense_log(orbitals):
        a = orbitals[np.nonzero(basis)[1].reshape(-1, 2)]
        return jnp.log(abs(projector @ (a[:, 0, 0] * a[:, 1, 1] - a[:, 0, 1] * a[:, 1, 0]))[row])

    gradient = jax.jit(jax.grad(lambda p: model.apply({"params": {"base": p}}, basis[row]).real))(parameters)
    expected = jax.jit(jax.grad(compute_dense_log))(parameters["orbitals"])
    np.testing.assert_allclose(gradient["orbitals"], expected, atol=1e-9)


@pytest.mark.cpu_only
def test_substituted_tanh_matches_numpy_with_its_derivative():
    magnitudes = np.append(np.geomspace(1e-300, 1e3, 2000), np.linspace(0, 25, 2000))
    x = np.concatenate([magnitudes, -magnitudes, [np.inf, -np.inf, np.nan]])

    def apply_tanh(x):
        return substitute_kernels(lambda: jnp.tanh(x))

    assert "= tanh " in str(jax.make_jaxpr(jnp.tanh)(x)) and "= tanh " not in str(
        jax.make_jaxpr(apply_tanh)(x)
    )
    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(apply_tanh)))(x)
    np.testing.assert_allclose(values, np.tanh(x), rtol=1e-15)
    np.testing.assert_allclose(derivatives, 1 - np.tanh(x) ** 2, atol=2e-15)


def test_signed_method_has_the_right_gradient_at_a_singular_term():
    class TwoDeterminants(nn.Module):
        def signed(self, x):
            total = compute_determinant(self.get_variable("params", "matrices")).sum()
            return jnp.full(len(x), jnp.log(abs(total))), jnp.full(len(x), jnp.sign(total))

    def compute_log_modulus(matrices):
        network = bind_bare_network(TwoDeterminants(), {"params": {"matrices": matrices}})
        return network(jnp.ones((1, 2))).modulus()[0]

    matrices = np.array([np.eye(4), np.diag([1.0, 2.0, 3.0, 0.0])])
    expected = [np.eye(4), np.diag([0, 0, 0, 6])]
    np.testing.assert_allclose(jax.grad(compute_log_modulus)(matrices), expected, atol=1e-10)
