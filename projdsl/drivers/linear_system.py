"""The inputs of the problem that `natural_gradient` solves, and the algebra that both of its forms use."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Inexact, PyTree, Real

from projdsl.estimators.jacobian import JacobianBlock

type LinearSolver = Callable[..., Array | tuple[Array, PyTree]]
"""`(matrix, vector) -> solution` or `(solution, info)`."""

_MIN_GROUP_ROWS = 64
_MAX_GROUP_COUNT = 4

multiply_matrices = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class SolverSpec(NamedTuple):
    """The static description of the linear system.

    Attributes:
        linear_solver: Solves the shifted system.
        use_ntk: Whether the matrix is X Xᵀ, over samples, or Xᵀ X, over parameters.
        dtype: The precision of the matrix. By default it is that of the parameters.
    """

    linear_solver: LinearSolver
    use_ntk: bool
    dtype: DTypeLike | None = None


class WeightedBatch(NamedTuple):
    """Samples with their local energies, weights that sum to 1 (None for equal ones), and term offsets."""

    samples: Real[ArrayLike, "*batch mode"]
    local_energies: Inexact[ArrayLike, "*batch"]
    weights: Float[ArrayLike, " sample"] | None = None
    offsets: Float[np.ndarray, " sample"] | None = None


class Regularization(NamedTuple):
    """The penalty on the update.

    Attributes:
        diag_shift: The absolute part of λ.
        momentum: μ.
        proj_reg: A constant to add to the matrix over samples, divided by its size.
        relative_shift: Adds this multiple of the mean squared norm of a row of XD to λ.
        scales: The diagonal of D, or None for ones.
    """

    diag_shift: ArrayLike
    momentum: ArrayLike = 0.0
    proj_reg: ArrayLike = 0.0
    relative_shift: ArrayLike = 0.0
    scales: Float[Array, " column"] | None = None

    def compute_shift(self, trace: Array, row_count: int) -> Array:
        """Return λ, given the `trace` of D XᵀX D and the number of rows of X."""
        return trace / row_count * self.relative_shift + self.diag_shift


def get_weights(weights: ArrayLike | None, sample_count: int) -> Float[Array, " sample"]:
    return jnp.full(sample_count, 1 / sample_count) if weights is None else jnp.asarray(weights)


def split_components(values: Array, component_count: int) -> Float[Array, "sample component"]:
    return jnp.stack([values.real.ravel(), values.imag.ravel()][:component_count], axis=1)


def compute_residuals(energies: Array, weights: Array | None, component_count: int) -> Float[Array, " row"]:
    """Return the vector e."""
    weights, components = get_weights(weights, energies.size), split_components(energies, component_count)
    return (2 * jnp.sqrt(weights)[:, None] * (components - multiply_matrices(weights, components))).ravel()


def center_rows(rows: JacobianBlock, weights: Array) -> tuple[Float[Array, "row column"], Array]:
    """Return X for `rows`, and their mean. The `weights` may have any sum."""
    total = weights.sum()
    fractions = (weights / jnp.where(total > 0, total, 1)).astype(rows.dtype)
    mean = multiply_matrices(fractions, lax.collapse(rows, 1)).reshape(rows.shape[1:])
    return lax.collapse((rows - mean) * jnp.sqrt(weights).astype(rows.dtype)[:, None, None], 0, 2), mean


def multiply_by_transpose(matrix: Float[Array, "row column"]) -> Float[Array, "row row"]:
    """Return `matrix @ matrix.T`, from the blocks on and below the diagonal."""
    groups = jnp.array_split(matrix, int(np.clip(len(matrix) // _MIN_GROUP_ROWS, 1, _MAX_GROUP_COUNT)))
    indices = range(len(groups))
    lower = {
        (i, j): multiply_matrices(groups[i], groups[j].T)
        for i, j in itertools.product(indices, indices)
        if j <= i
    }
    return jnp.block([[lower[i, j] if j <= i else lower[j, i].T for j in indices] for i in indices])


def call_solver(
    solver: LinearSolver, matrix: Array, shift: ArrayLike, vector: Array, **options: Array
) -> tuple[Array, PyTree]:
    shifted = matrix + jnp.asarray(shift, matrix.dtype) * jnp.eye(len(matrix), dtype=matrix.dtype)
    result = solver(shifted, vector.astype(matrix.dtype), **options)
    solution, info = result if isinstance(result, tuple) else (result, None)
    return solution, {} if info is None else info
