"""The lowest eigenpairs of a Hermitian sector matrix, with their multiplicities."""

import itertools
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from jaxtyping import Float, Inexact

from projdsl.errors import SpecError
from projdsl.exact.kernels import compile_kernel
from projdsl.exact.matrix import SectorMatrix

_MAX_DENSE_SIZE = 300
_DENSE_ROWS_PER_LEVEL = 16
_MAX_LEVELS_WITHOUT_ARPACK = 2
_VECTOR_TOLERANCE = 1e-8  # the residual divided by the gap to the next level, which is the vector's error
_RESIDUAL_FLOOR = 1e-13  # relative to the norm of the matrix
_HERMITICITY_TOLERANCE = 1e-6  # accepts an operator in single precision
_MAX_ITERATIONS = 50_000
_MAX_KRYLOV_BYTES = 2**30

type Eigenpairs = tuple[Float[np.ndarray, " level"], Inexact[np.ndarray, "level row"]]


class InvariantSubspace(Protocol):
    """A subspace that the matrix preserves, to which the solver is confined."""

    @property
    def dimension(self) -> int: ...

    def project_in_place(self, vector: np.ndarray) -> None:
        """Remove the components of `vector` outside the subspace."""

    def compute_dense_basis(self) -> Inexact[np.ndarray, "row dimension"]:
        """Return orthonormal columns that span the subspace."""


def uses_dense_solver(size: float, count: int) -> bool:
    """Return whether `count` levels of a matrix with `size` rows are computed by dense diagonalisation."""
    return size <= max(_MAX_DENSE_SIZE, _DENSE_ROWS_PER_LEVEL * count)


def compute_lowest_eigenpairs(
    matrix: SectorMatrix, count: int, spare_bytes: float, subspace: InvariantSubspace | None = None
) -> Eigenpairs:
    """Compute the `count` lowest eigenpairs, or all of them if there are fewer.

    Args:
        matrix: A Hermitian matrix.
        count: The number of eigenpairs.
        spare_bytes: Memory for Lanczos vectors. Those that do not fit are computed twice.
        subspace: The subspace to solve in, or None for the whole space.

    Returns:
        Eigenvalues in ascending order, and orthonormal eigenvectors as rows.

    Raises:
        SpecError: `matrix` is not finite or not Hermitian, or the iteration does not converge.
    """
    count, rng = min(count, matrix.size if subspace is None else subspace.dimension), np.random.default_rng(0)
    _require_hermitian(matrix, rng)
    matrix.runner.start_stage("diagonalising")
    if uses_dense_solver(matrix.size, count):
        return _solve_dense(matrix, count, subspace)
    values, vectors = np.zeros(0), np.zeros((0, matrix.size), matrix.dtype)
    if count > _MAX_LEVELS_WITHOUT_ARPACK and subspace is None:
        values, vectors = _run_arpack(matrix, count - 1, rng)
    # A Krylov space contains one vector of each eigenspace, so every further vector needs a new iteration.
    while True:
        value, vector, norm = _run_lanczos(
            matrix, vectors, subspace, rng, min(spare_bytes, _MAX_KRYLOV_BYTES)
        )
        index = np.searchsorted(values, value)
        values, vectors = np.insert(values, index, value), np.insert(vectors, index, vector, axis=0)
        # Without ARPACK no level can have been skipped.
        if len(values) >= count and (subspace or values[count - 1] <= value + _RESIDUAL_FLOOR * norm):
            return values[:count], vectors[:count]


def _solve_dense(matrix: SectorMatrix, count: int, subspace: InvariantSubspace | None) -> Eigenpairs:
    dense = matrix.to_dense()
    basis = None if subspace is None else subspace.compute_dense_basis()
    dense = dense if basis is None else basis.conj().T @ dense @ basis
    values, columns = scipy.linalg.eigh(dense, subset_by_index=(0, count - 1), overwrite_a=True)
    return values, (columns if basis is None else basis @ columns).T.copy()


def _draw_random_vector(matrix: SectorMatrix, rng: np.random.Generator) -> np.ndarray:
    return (rng.random(matrix.size * matrix.dtype.itemsize // 8) - 0.5).view(matrix.dtype)


def _require_hermitian(matrix: SectorMatrix, rng: np.random.Generator) -> None:
    u, v = _draw_random_vector(matrix, rng), _draw_random_vector(matrix, rng)
    hu, hv = matrix @ u, matrix @ v
    scale = np.sqrt(np.sum(abs(hu) ** 2) + np.sum(abs(hv) ** 2))
    if not np.isfinite(scale):
        raise SpecError("the Hamiltonian has matrix elements that are not finite")
    if abs(np.sum(u.conj() * hv - hu.conj() * v)) > _HERMITICITY_TOLERANCE * scale + _RESIDUAL_FLOOR:
        raise SpecError(
            "the operator is not Hermitian in this sector, so it has no lowest energy",
            None,
            "Add the conjugate of each term.",
        )


def _run_arpack(matrix: SectorMatrix, count: int, rng: np.random.Generator) -> Eigenpairs:
    """Return at most `count` low eigenpairs. Vectors of a degenerate level may be missing."""
    start = _draw_random_vector(matrix, rng)
    # ARPACK's convergence test is relative to the eigenvalue, which therefore must not be near zero.
    shift = 8 * np.linalg.norm(matrix @ start) / np.linalg.norm(start) or 1.0

    def multiply_shifted(vector: np.ndarray) -> np.ndarray:
        matrix.runner.report_progress()
        return matrix @ vector - shift * vector.ravel()

    operator = scipy.sparse.linalg.LinearOperator((matrix.size,) * 2, multiply_shifted, dtype=matrix.dtype)
    try:
        _, columns = scipy.sparse.linalg.eigsh(operator, count, which="SA", v0=start, tol=_RESIDUAL_FLOOR)
    except scipy.sparse.linalg.ArpackError:  # occurs with few distinct levels, where Lanczos is fast
        return np.zeros(0), np.zeros((0, matrix.size), matrix.dtype)
    rows = scipy.linalg.orth(columns, rcond=1e-3).T  # complex vectors of one level are not orthogonal
    values, rotation = np.linalg.eigh(rows.conj() @ np.array([matrix @ row for row in rows]).T)
    return values, rotation.T @ rows


def _run_lanczos(
    matrix: SectorMatrix,
    converged: np.ndarray,
    subspace: InvariantSubspace | None,
    rng: np.random.Generator,
    spare_bytes: float,
) -> tuple[float, np.ndarray, float]:
    """Return the lowest eigenpair orthogonal to the rows of `converged`, and the estimated matrix norm."""

    def project_and_normalise(vector: np.ndarray) -> float:
        if subspace is not None:
            subspace.project_in_place(vector)
        _project_out_rows(converged, vector)
        return _normalise_vector(vector.view(float))

    def iterate_recurrence(
        previous: np.ndarray, current: np.ndarray, beta: float
    ) -> Iterator[tuple[float, float, np.ndarray]]:
        while True:
            following = matrix @ current
            alpha = _orthogonalise_vector(
                following.view(float), current.view(float), previous.view(float), beta
            )
            beta = project_and_normalise(following)
            yield alpha, beta, following
            previous, current = current, following

    start = _draw_random_vector(matrix, rng)
    project_and_normalise(start)
    stored, alphas, betas, norm = [start], [], [], 0.0
    for alpha, beta, vector in iterate_recurrence(start, start, 0.0):
        alphas.append(alpha)
        betas.append(beta)
        norm = max(norm, abs(alpha) + beta)
        if len(alphas) % (1 + len(alphas) // 64) == 0 or beta <= _RESIDUAL_FLOOR * norm:
            values, weights = scipy.linalg.eigh_tridiagonal(
                alphas, betas[:-1], select="i", select_range=(0, min(1, len(alphas) - 1))
            )
            residual = beta * abs(weights[-1, 0])
            if residual <= max(_VECTOR_TOLERANCE * (values[-1] - values[0]), _RESIDUAL_FLOOR * norm):
                break
        if len(alphas) > _MAX_ITERATIONS:
            raise SpecError(f"the eigensolver did not converge in {_MAX_ITERATIONS:,} iterations")
        if len(stored) < max(2, spare_bytes / start.nbytes):
            stored.append(vector)
        detail = f"level {len(converged) + 1} at {values[0]:.10g}, residual {residual:.0e}"
        matrix.runner.report_progress(detail=detail)
    recomputed = iterate_recurrence(stored[len(stored) - 2], stored[-1], betas[len(stored) - 2])
    krylov_vectors = itertools.chain(stored, (vector for _, _, vector in recomputed))
    eigenvector = np.zeros_like(start)
    for weight, vector in zip(weights[:, 0], krylov_vectors, strict=False):
        _add_scaled_vector(eigenvector.view(float), weight, vector.view(float))
        matrix.runner.report_progress(0)
    _normalise_vector(eigenvector.view(float))
    return float(values[0]), eigenvector, norm


# These kernels replace BLAS, whose idle threads busy-wait and would halve the speed of the sparse products.


@compile_kernel
def _orthogonalise_vector(
    following: np.ndarray, current: np.ndarray, previous: np.ndarray, beta: float
) -> float:
    alpha = 0.0
    for i in range(len(following)):
        following[i] -= beta * previous[i]
        alpha += following[i] * current[i]
    _add_scaled_vector(following, -alpha, current)
    return alpha


@compile_kernel
def _add_scaled_vector(total: np.ndarray, weight: float, vector: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += weight * vector[i]


@compile_kernel
def _project_out_rows(rows: np.ndarray, vector: np.ndarray) -> None:
    for row in range(len(rows)):
        overlap = vector.dtype.type(0)
        for i in range(len(vector)):
            overlap += np.conj(rows[row, i]) * vector[i]
        _add_scaled_vector(vector, -overlap, rows[row])


@compile_kernel
def _normalise_vector(vector: np.ndarray) -> float:
    squared_norm = 0.0
    for i in range(len(vector)):
        squared_norm += vector[i] ** 2
    factor = squared_norm**-0.5 if squared_norm else 0.0
    for i in range(len(vector)):
        vector[i] *= factor
    return squared_norm**0.5
