"""The determinant kernels of CPUs and accelerators against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from projdsl.execution import get_execution_config, use_execution_config
from projdsl.nn.accelerator_determinant import can_use_fermix
from projdsl.nn.determinant import invert_matrices, slogdet
from projdsl.nn.pfaffian import slogpf

jax.config.update("jax_enable_x64", True)

DTYPES = ["float32", "float64", "complex64", "complex128"]


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu_only), "accelerator", "fermix"])
def backend(request):
    """Select a backend, and check that `slogdet` calls it."""
    if request.param == "fermix":
        pytest.importorskip("fermix")
    settings = {"use_cpu_kernels": request.param == "cpu", "use_fermix": request.param == "fermix"}
    with use_execution_config(dataclasses.replace(get_execution_config(), **settings)):
        program = str(jax.make_jaxpr(slogdet)(np.eye(2)))
        assert ("projdsl_factorize_matrices" in program) == (request.param == "cpu")
        yield


def draw_matrices(*shape, dtype="float64"):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def compute_determinant(a):
    sign, logabs = slogdet(a)
    return sign * jnp.exp(logabs)


def compute_cofactors(a):
    n = len(a)
    minors = [[np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) for j in range(n)] for i in range(n)]
    return np.array(minors) * (-1) ** np.add.outer(range(n), range(n))


@pytest.mark.parametrize(
    ("n", "dtype"),
    [
        (0, "float64"),
        (1, "float32"),
        (3, "complex128"),
        (4, "complex64"),
        (7, "float32"),
        (9, "complex128"),
        (29, "float64"),
        (128, "float64"),
    ],
)
def test_values_match_numpy(n, dtype):
    a = draw_matrices(2, 20, n, n, dtype=dtype)
    sign, logabs = jax.jit(slogdet)(a)
    expected = np.linalg.slogdet(a.astype(complex))
    tolerance = 3000 * np.finfo(dtype).eps * max(1, n**2 / 100)
    assert (sign.dtype, logabs.dtype) == (a.dtype, a.real.dtype)
    np.testing.assert_allclose(sign, expected.sign, atol=tolerance)
    np.testing.assert_allclose(logabs, expected.logabsdet, atol=tolerance)


@pytest.mark.parametrize(("n", "dtype"), [(2, "float32"), (23, "complex64"), (67, "float64")])
def test_inverses_match_numpy(n, dtype):
    a = draw_matrices(11, n, n, dtype=dtype)
    errors = abs(jax.jit(invert_matrices)(a)[1] @ a - np.eye(n)).max((1, 2))
    assert (errors < 10 * np.finfo(dtype).eps * np.linalg.cond(a)).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_row_and_column_scales_factor_out(dtype, backend):
    n, case_count, limits = 8, 60, np.finfo(dtype)
    a = draw_matrices(case_count, n, n, dtype=dtype) + 4 * np.eye(n)[::-1]
    rng, largest = np.random.default_rng(1), 0.4 * np.log(limits.max)
    rows, columns = rng.uniform(-largest, largest, (2, case_count, n))
    rows[:10], columns[10:20] = 0, 0
    columns[20:40] *= 0.01
    rows[40:] *= 0.01
    # Uniform extreme scales, and one large row above small ones.
    rows[:2], columns[:2] = [[2 * largest], [-2 * largest]], 0
    rows[10] = [0] + [-2 * largest] * (n - 1)
    scaled = (np.exp(rows)[:, :, None] * a * np.exp(columns)[:, None]).astype(dtype)
    sign, logabs = jax.jit(slogdet)(scaled)
    expected = np.linalg.slogdet(a.astype(complex))
    np.testing.assert_allclose(sign, expected.sign, atol=1e3 * limits.eps)
    expected_logabs = expected.logabsdet + (rows + columns).sum(1)
    np.testing.assert_allclose(logabs, expected_logabs, atol=20 * n * largest * limits.eps)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_singular_determinant_is_negligible_at_every_scale(scale, dtype, backend):
    _, zero_row, zero_column, repeated = a = np.tile(draw_matrices(4, 4, dtype=dtype), (4, 1, 1))
    zero_row[1], zero_column[:, 2], repeated[3] = 0, 0, repeated[0]
    logabs = jax.jit(slogdet)(a * scale).logabsdet
    assert np.isfinite(logabs).all()
    assert (logabs[1:] - logabs[0] < np.log(1e-14)).all()


def test_nan_propagates_only_within_its_matrix(backend):
    a = np.tile(draw_matrices(3, 3), (10, 1, 1))
    a.reshape(10, 9)[range(9), range(9)] = np.nan
    assert np.isnan(jax.jit(slogdet)(a).logabsdet).tolist() == [True] * 9 + [False]


@pytest.mark.parametrize(("n", "dtype"), [(4, "float32"), (4, "complex128"), (9, "float64")])
def test_gradient_is_the_cofactor_matrix_at_singular_matrices(n, dtype, backend):
    regular, repeated, zero_column, dependent, two_zero_rows = a = draw_matrices(5, n, n, dtype=dtype)
    repeated[2] = repeated[0]
    zero_column[:, 1] = 0
    dependent[3] = 0.3 * dependent[0] - 0.7 * dependent[1]
    two_zero_rows[:2] = 0
    gradient = jax.jit(jax.vmap(jax.grad(compute_determinant, holomorphic="complex" in dtype)))(a)
    expected = np.array([compute_cofactors(matrix) for matrix in a])
    np.testing.assert_allclose(gradient, expected, atol=1e3 * np.finfo(dtype).eps * abs(expected).max())
    assert abs(compute_cofactors(regular)).max() > 0.1 and abs(compute_cofactors(repeated)).max() > 0.1


def test_second_derivatives_match_jax():
    a = draw_matrices(3, 3)
    actual, expected = (
        jax.jit(jax.hessian(lambda a, f=f: f(a)[1]))(a) for f in (slogdet, jnp.linalg.slogdet)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_tangents_match_inside_a_loop_inside_shard_map(backend):
    a = draw_matrices(4, 5, 3, 3)
    mesh, split = jax.sharding.Mesh(jax.devices()[:1], ("S",)), PartitionSpec("S")

    def compute_tangents(block):
        return jax.lax.map(lambda m: jax.jvp(lambda x: slogdet(x)[1], (m,), (m**2,))[1], block)

    with jax.set_mesh(mesh):
        actual = jax.jit(jax.shard_map(compute_tangents, in_specs=split, out_specs=split))(a)
    np.testing.assert_allclose(actual, np.einsum("...ij,...ji", np.linalg.inv(a), a**2), atol=1e-9)


def test_integers_are_promoted_and_non_square_shapes_are_rejected():
    assert compute_determinant(np.array([[0, 2], [3, 0]])) == pytest.approx(-6)
    with pytest.raises(ValueError, match="square"):
        slogdet(np.ones((2, 3)))


@pytest.mark.parametrize("check_vma", [False, True])
def test_fermix_is_bypassed_only_where_shard_map_checks_varying_axes(check_vma):
    mesh, answers = jax.sharding.Mesh(jax.devices()[:1], ("S",)), []
    probe = jax.shard_map(
        lambda: answers.append(can_use_fermix()), mesh=mesh, in_specs=(), out_specs=None, check_vma=check_vma
    )
    with (
        jax.set_mesh(mesh),
        use_execution_config(dataclasses.replace(get_execution_config(), use_fermix=True)),
    ):
        jax.eval_shape(probe)
    assert answers == [not check_vma]


def test_pfaffian_matches_its_expansion_and_is_negligible_where_singular(backend):
    a = draw_matrices(3, 4, 4)
    a[2, 1] = a[2, :, 1] = 0
    a -= a.mT
    sign, logabs = jax.jit(slogpf)(a)
    expected = a[:, 0, 1] * a[:, 2, 3] - a[:, 0, 2] * a[:, 1, 3] + a[:, 0, 3] * a[:, 1, 2]
    assert np.isfinite(logabs).all()
    np.testing.assert_allclose(sign * np.exp(logabs), expected, atol=1e-13)
