"""Bases of Bravais lattices and of their sublattices."""

import itertools

import numpy as np

TOLERANCE = 1e-6
_SORT_DECIMALS = 6
_MAX_MINKOWSKI_DIMENSION = 3  # up to this dimension, shortest independent vectors always form a basis
_MAX_ISOMETRY_COEFFICIENT = 3


def is_integral(numbers: np.ndarray) -> np.ndarray:
    """Return whether each of `numbers` is within `TOLERANCE` of an integer."""
    return abs(numbers - np.rint(numbers)) < TOLERANCE


def list_integer_vectors(ndim: int, max_component: int) -> np.ndarray:
    """Return every vector of `ndim` integers from −`max_component` to `max_component`."""
    return np.array(list(itertools.product(range(-max_component, max_component + 1), repeat=ndim)))


def triangularize_basis(generators: np.ndarray) -> np.ndarray:
    """Compute a triangular basis of an integer lattice by Euclid's algorithm on each column.

    Args:
        generators: Integer rows that span a lattice of full rank.

    Returns:
        An upper triangular basis with a positive diagonal. The integer vectors below that diagonal
        represent each coset of the lattice once.
    """
    rows = np.array(generators, np.int64)
    for column in range(rows.shape[1]):
        for row in range(column + 1, len(rows)):
            while rows[row, column]:
                rows[column] -= rows[column, column] // rows[row, column] * rows[row]
                rows[[column, row]] = rows[[row, column]]
        rows[column] *= np.sign(rows[column, column])
    return rows[: rows.shape[1]]


def reduce_basis(vectors: np.ndarray) -> np.ndarray:
    """Compute a basis of shortest vectors that depends on the lattice alone.

    Args:
        vectors: Linearly independent Cartesian rows.

    Returns:
        A basis of the same lattice. Among vectors of equal length, those nearest to x, then y, come first.
    """
    vectors = np.array(vectors, float)
    is_reduced = False
    while not is_reduced:
        is_reduced = True
        for i, j in itertools.permutations(range(len(vectors)), 2):
            projection = vectors[i] @ vectors[j] / (vectors[j] @ vectors[j])
            if abs(projection) > 0.5 + TOLERANCE:
                vectors[i] -= np.rint(projection) * vectors[j]
                is_reduced = False
    if len(vectors) > _MAX_MINKOWSKI_DIMENSION:
        return vectors
    candidates = list_integer_vectors(len(vectors), 2) @ vectors
    shortest: list[np.ndarray] = []
    for vector in sorted(candidates, key=lambda v: tuple(np.r_[v @ v, -v].round(_SORT_DECIMALS))):
        if np.linalg.matrix_rank(np.array([*shortest, vector]), TOLERANCE) > len(shortest):
            shortest.append(vector)
        if len(shortest) == len(vectors):
            break
    return np.array(sorted(shortest, key=lambda v: tuple((-v / np.linalg.norm(v)).round(_SORT_DECIMALS))))


def find_lattice_isometries(basis: np.ndarray) -> list[np.ndarray]:
    """Return the integer matrices M for which the rows of `M @ basis` have the Gram matrix of `basis`."""
    gram = basis @ basis.T
    vectors = list_integer_vectors(len(basis), _MAX_ISOMETRY_COEFFICIENT)
    squared_lengths = np.einsum("vi,ij,vj->v", vectors, gram, vectors)
    partial_matrices: list[list[np.ndarray]] = [[]]
    for i in range(len(basis)):
        candidates = vectors[abs(squared_lengths - gram[i, i]) < TOLERANCE]
        partial_matrices = [
            [*rows, vector]
            for rows in partial_matrices
            for vector in candidates
            if all(abs(row @ gram @ vector - gram[j, i]) < TOLERANCE for j, row in enumerate(rows))
        ]
    return [np.array(rows) for rows in partial_matrices]
