"""Pfaffians against determinants and congruences, and the Pfaffian model against dense matrices."""

import dataclasses

import jax
import netket as nk
import numpy as np
import pytest

import projdsl
from projdsl.execution import get_execution_config, use_execution_config
from projdsl.language import build_system, evaluate_expression
from projdsl.models import mean_field_start
from projdsl.models.initialization import perturb_variables
from projdsl.nn.pfaffian import slogpf

BACKENDS = [
    ("float64", True),
    ("complex128", False),
    pytest.param("float32", True, marks=pytest.mark.slow),
    pytest.param("float32", False, marks=pytest.mark.slow),
    pytest.param("complex64", True, marks=pytest.mark.slow),
]


def select_backend(use_cpu_kernels):
    return use_execution_config(dataclasses.replace(get_execution_config(), use_cpu_kernels=use_cpu_kernels))


def draw_matrices(shape, dtype, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return real + 1j * imaginary if np.dtype(dtype).kind == "c" else real


def compute_pfaffian(a):
    sign, logabs = slogpf(a)
    return sign * jax.numpy.exp(logabs)


def expand_cofactors(a):
    """Return ∂Pf/∂a_ij for a 6×6 matrix whose entries a_ij and a_ji count as independent."""
    cofactors = np.zeros_like(a)
    for i, j in zip(*np.triu_indices(6, 1), strict=True):
        m = np.delete(np.delete(a, [i, j], 0), [i, j], 1)
        cofactors[i, j] = (-1) ** (i + j + 1) * (m[0, 1] * m[2, 3] - m[0, 2] * m[1, 3] + m[0, 3] * m[1, 2])
    return (cofactors - cofactors.T) / 2


@pytest.mark.parametrize(("dtype", "use_cpu_kernels"), BACKENDS)
@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 30])
def test_pfaffian_of_a_congruence_is_the_determinant(size, dtype, use_cpu_kernels):
    b = np.linalg.qr(draw_matrices((11, size, size), dtype)).Q * 1e3
    b *= np.random.default_rng(1).choice([-1, 1, 2], (11, size, 1))
    a = (b @ np.kron(np.eye(size // 2), [[0, 1], [-1, 0]]) @ b.mT).astype(dtype)
    with select_backend(use_cpu_kernels):
        sign, logabs = jax.jit(slogpf)(a)
    expected, tolerance = np.linalg.slogdet(b), 300 * np.finfo(dtype).eps
    assert sign.dtype == dtype
    np.testing.assert_allclose(sign, expected.sign, atol=tolerance)
    np.testing.assert_allclose(logabs, expected.logabsdet, rtol=tolerance)


@pytest.mark.parametrize(("dtype", "use_cpu_kernels"), BACKENDS)
def test_gradient_is_the_cofactor_matrix_at_every_rank(dtype, use_cpu_kernels):
    b = draw_matrices((20, 6, 6), dtype)
    b[1, 0] = b[2, 3] = b[3, :2] = b[4, :4] = b[5] = 0
    b[6, 1], b[7, 5], b[8:14, :, 4:], b[14, :, 2:] = b[6, 0], b[7, 2], 0, 0
    b[15:, 0] = b[15:, 1] - b[15:, 2]
    a = b @ np.kron(np.eye(3), [[0, 1], [-1, 0]]) @ b.mT
    with select_backend(use_cpu_kernels):
        gradients = jax.jit(jax.vmap(jax.grad(lambda a: compute_pfaffian(a).real)))(a.astype(dtype))
    expected = np.array([expand_cofactors(matrix) for matrix in a])
    np.testing.assert_allclose(gradients, expected, atol=100 * np.finfo(dtype).eps * abs(expected).max())


def test_second_derivative_matches_finite_differences():
    a, direction = (matrix - matrix.T for matrix in draw_matrices((2, 6, 6), float))
    actual = jax.jit(lambda: jax.jvp(jax.grad(compute_pfaffian), (a,), (direction,))[1])()
    # The cofactors are quadratic, so a central difference is exact.
    np.testing.assert_allclose(
        actual, (expand_cofactors(a + direction) - expand_cofactors(a - direction)) / 2
    )


@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (4,)])
def test_odd_and_rectangular_matrices_are_rejected(shape):
    with pytest.raises(ValueError, match="even n"):
        slogpf(np.zeros(shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "hamiltonian", "text"),
    [("fermions(3, 2)", "hubbard(U=4)", "pfaffian"), ("fermions(2, 2)", "tj(J=1)", "pfaffian(complex=true)")],
)
def test_projected_local_energies_match_the_dense_matrix(space, hamiltonian, text):
    system = build_system("chain(7)", space, hamiltonian)
    hilbert, H, model = system.hilbert, system.hamiltonian, evaluate_expression(text, "model", system)
    variables = perturb_variables(mean_field_start(model, H), 0.5, seed=0)
    sampler = nk.sampler.MetropolisFermionHop(hilbert, graph=system.graph, n_chains=16)
    bare = nk.vqs.MCState(sampler, model, variables=variables, n_samples=16, sampler_seed=0)
    state = projdsl.project(bare, "translate(k=2*pi/7)", G=system.graph)
    psi = np.asarray(state.to_array())
    indices = np.asarray(hilbert.states_to_numbers(state.samples))
    expected = (H.to_dense() @ psi)[indices] / psi[indices]
    np.testing.assert_allclose(state.local_estimators(H).data, expected, rtol=2e-3, atol=2e-3)
