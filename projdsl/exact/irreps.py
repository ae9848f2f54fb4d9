"""The irreps in the range of a projector, as unitary matrices.

H is the same matrix on every partner of an irrep, so it is solved once for all of them.
"""

from typing import NamedTuple

import numpy as np

from projdsl.exact.memory_budget import TooLarge
from projdsl.symmetry.group import Group
from projdsl.symmetry.sector import Sector

_MAX_MULTIPLICATIONS = 1e11
_EIGENVALUE_TOLERANCE = 1e-8
_RANDOM_ELEMENT_COUNT = 32


class Irrep(NamedTuple):
    """A unitary irrep, and the partners of it that a projector keeps."""

    matrices: np.ndarray
    """R(g) for each element of the group, with U(g) Ψ_i = Σ_j Ψ_j R_ji(g)."""
    partners: np.ndarray
    """Orthonormal rows v, one for each combination Σ v_i Ψ_i that the projector keeps."""


def decompose_into_irreps(sector: Sector) -> list[Irrep]:
    """Return the inequivalent irreps in the range of the projector of `sector`.

    Raises:
        TooLarge: The decomposition needs more than `_MAX_MULTIPLICATIONS` operations.
    """
    group, weights = (
        sector.group,
        convert_to_real_if_close(sector.weights * len(sector.group)) / len(sector.group),
    )
    if sector.one_dimensional:
        return [Irrep(weights.conj().reshape(-1, 1, 1) * len(group), np.ones((1, 1)))]
    ideal = _compute_left_ideal(group, weights)
    rng = np.random.default_rng(0)
    # Real matrices halve the cost, but not every irrep has them.
    for imaginary_unit in (0, 1j, 1j, 1j):
        representations = [
            _compute_irrep_matrices(group, part)
            for part in _split_left_ideal(group, ideal, rng, imaginary_unit)
        ]
        characters = np.array([np.trace(matrices, axis1=1, axis2=2) for matrices in representations])
        products = abs(characters @ characters.conj().T) / len(group)
        if np.allclose(products.diagonal(), 1):
            distinct = [representations[first] for first in np.unique(np.argmax(products > 0.5, axis=1))]
            return [Irrep(matrices, _find_partners(matrices, weights)) for matrices in distinct]
    raise ArithmeticError("the sector could not be split into irreps")


def convert_to_real_if_close(numbers: np.ndarray) -> np.ndarray:
    """Return the real part of `numbers`, which are of order 1, if every imaginary_unit part is negligible."""
    return np.ascontiguousarray(numbers.real if np.all(abs(numbers.imag) < 1e-12) else numbers)


def _compute_left_ideal(group: Group, weights: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span the products g·P, by pivoted Cholesky factorisation."""
    rank = round(weights[0].real * len(group))
    if len(group) * rank**2 > _MAX_MULTIPLICATIONS:
        raise TooLarge(
            f"an irrep of dimension {round(rank**0.5)} in a group of {len(group):,} elements is too large",
            None,
            "Use a smaller irrep, or a subgroup.",
        )
    rows = np.zeros((rank, len(group)), weights.dtype)
    residual_diagonal = np.full(len(group), weights[0].real)
    for count, row in enumerate(rows):
        pivot = int(np.argmax(residual_diagonal))
        row[group.multiply_left(pivot)] = weights
        row -= rows[:count, pivot].conj() @ rows[:count]
        row /= np.linalg.norm(row)
        residual_diagonal -= abs(row) ** 2
    return rows.T


def _split_left_ideal(
    group: Group, ideal: np.ndarray, rng: np.random.Generator, imaginary_unit: complex
) -> list[np.ndarray]:
    """Return the eigenspaces of a random right multiplication, which commutes with the left action."""
    elements = [*group.generators.tolist(), *rng.integers(len(group), size=_RANDOM_ELEMENT_COUNT).tolist()]
    product = sum(
        (rng.normal() + imaginary_unit * rng.normal()) * ideal[group.multiply_right(g)] for g in elements
    )
    commutant = ideal.conj().T @ product
    values, vectors = np.linalg.eigh(commutant + commutant.conj().T)
    return np.split(ideal @ vectors, np.flatnonzero(np.diff(values) > _EIGENVALUE_TOLERANCE) + 1, axis=1)


def _compute_irrep_matrices(group: Group, columns: np.ndarray) -> np.ndarray:
    generators = np.array([columns[table].conj().T @ columns for table in group.left])
    matrices = np.empty((len(group), *generators.shape[1:]), columns.dtype)
    matrices[0] = np.eye(columns.shape[1])
    for low, high in zip(group.shells[1:], group.shells[2:], strict=False):
        matrices[low:high] = generators[group.via[low:high]] @ matrices[group.parent[low:high]]
    return matrices


def _find_partners(matrices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(np.tensordot(weights, matrices, 1))
    return np.eye(len(values)) if values[0] > 0.5 else vectors.T[values > 0.5]
