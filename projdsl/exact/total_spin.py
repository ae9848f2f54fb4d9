"""Total spin in an orbit basis: confining the eigensolver to one S, and labelling levels with their S."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Inexact

from projdsl.exact.basis import OrbitBasis
from projdsl.exact.matrix import SectorMatrix, build_sector_matrix, multiply_without_matrix
from projdsl.exact.operators import OperatorReader
from projdsl.exact.task_runner import TaskRunner
from projdsl.plan.subspace import Subspace
from projdsl.steps.spin_operator import SpinSquared, has_total_spin, split_spin_levels
from projdsl.steps.spin_projector import SpinRestriction
from projdsl.symmetry.sector import Sector

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

_LEAKAGE_TOLERANCE = 1e-11
_MAX_PROJECTION_REPEATS = 3
_EIGENVECTOR_TOLERANCE = 1e-5
_MAX_FULLY_TESTED_ORBITS = 2048
_TESTED_RANGE_COUNT = 32
_TESTED_RANGE_LENGTH = 8


def _compute_spin_eigenvalue[Spin: (float, np.ndarray)](spin: Spin) -> Spin:
    return spin * (spin + 1)


@dataclass(frozen=True, eq=False)
class SpinProjector:
    """Löwdin's projectors, which are polynomials in the `matrix` of S² with the possible `spins` as roots."""

    matrix: SectorMatrix
    spins: tuple[float, ...]
    """In descending order, so that large eigenvalues are removed before they are amplified."""

    def project_vector(self, vector: np.ndarray, spin: float) -> np.ndarray:
        """Return the component of `vector` with total spin `spin`."""
        eigenvalue = _compute_spin_eigenvalue(spin)
        tolerance = _LEAKAGE_TOLERANCE**2 * np.sum(abs(vector) ** 2) * (1 + self.spins[0]) ** 2
        # The polynomial amplifies its own rounding errors, which a repetition removes.
        for _ in range(_MAX_PROJECTION_REPEATS):
            if np.sum(abs(self.matrix @ vector - eigenvalue * vector) ** 2) <= tolerance:
                break
            for root in (_compute_spin_eigenvalue(other) for other in self.spins if other != spin):
                vector = (self.matrix @ vector - root * vector) / (eigenvalue - root)
        return vector


def _build_spin_projector(operator: SpinSquared, basis: OrbitBasis, runner: TaskRunner) -> SpinProjector:
    lowerable, raisable = split_spin_levels(operator.space, basis.orbits.representatives)
    lowerable, raisable = lowerable.sum(axis=1, dtype=int), raisable.sum(axis=1, dtype=int)
    twice_spins = np.arange((lowerable + raisable).max(), abs(lowerable - raisable).min() - 1, -1)
    twice_spins = twice_spins[np.isin(twice_spins % 2, (lowerable + raisable) % 2)]
    return SpinProjector(build_sector_matrix(operator, basis, runner), tuple((twice_spins / 2).tolist()))


@dataclass(frozen=True, eq=False)
class SpinEigenspace:
    """The `dimension` states of an orbit basis that have total spin `spin`."""

    projector: SpinProjector
    spin: float
    dimension: int

    def project_in_place(self, vector: np.ndarray) -> None:
        vector[:] = self.projector.project_vector(vector, self.spin)

    def compute_dense_basis(self) -> Inexact[np.ndarray, "row dimension"]:
        values, columns = np.linalg.eigh(self.projector.matrix.to_dense())
        return columns[:, abs(values - _compute_spin_eigenvalue(self.spin)) < 0.25]


def build_spin_eigenspace(
    restriction: SpinRestriction, basis: OrbitBasis, runner: TaskRunner
) -> SpinEigenspace | None:
    """Return the states of `basis` that obey `restriction`, or None if there are none."""
    group = basis.subspace.sector.group
    # With the character as weights, the trace counts the copies of the irrep.
    sector = Sector(group, np.trace(basis.irrep.matrices, axis1=1, axis2=2).conj() / complex(len(group)))
    dimension = restriction.count_by_formula(replace(basis.subspace, sector=sector))
    if dimension is None:
        dimension = round(
            restriction.compute_diagonal(sector, basis.orbits.representatives) @ basis.orbits.sizes
        )
    if not dimension:
        return None
    projector = _build_spin_projector(restriction.operator, basis, runner)
    return SpinEigenspace(projector, restriction.twice_spin / 2, dimension)


class SpinLabeller:
    """Finds the total spin of eigenvectors of `hamiltonian`. It caches the test of [H, S²] = 0."""

    def __init__(self, hamiltonian: "DiscreteOperator") -> None:
        self._hamiltonian = hamiltonian
        self._is_conserved: dict[tuple[object, ...], bool] = {}

    def is_spin_conserved(self, subspace: Subspace) -> bool:
        """Return whether S² commutes with the group, with the masks, and with H within the masks."""
        if not has_total_spin(subspace.space):
            return False
        operator = SpinSquared(subspace.space)
        if not operator.commutes_with_symmetries(subspace.sector.generators).all():
            return False
        if subspace.masks not in self._is_conserved:
            self._is_conserved[subspace.masks] = operator.commutes_with_masks(subspace) and bool(
                operator.commutes_with_operator(subspace, OperatorReader(self._hamiltonian))
            )
        return self._is_conserved[subspace.masks]

    def label_vectors(
        self, basis: OrbitBasis, vectors: np.ndarray, energies: np.ndarray, level_indices: np.ndarray
    ) -> tuple[Inexact[np.ndarray, "count vector"], Float[np.ndarray, " count"]] | None:
        """Give each eigenvector a total spin.

        Args:
            basis: The basis of `vectors`.
            vectors: Orthonormal eigenvectors, as rows.
            energies: Their eigenvalues.
            level_indices: Equal integers for vectors of one degenerate level.

        Returns:
            Eigenvectors and their spins. Vectors that mix spins are replaced by others of the same level.
            None if those turn out not to be eigenvectors, so that H does not conserve S².
        """
        operator = SpinSquared(basis.subspace.space)
        with TaskRunner(show_progress=False) as runner:
            spins = _measure_spins(operator, basis, vectors, runner)
            if not np.isnan(spins).any():
                return vectors, spins
            projector, vectors = _build_spin_projector(operator, basis, runner), vectors.copy()
            for level in np.unique(level_indices[np.isnan(spins)]):
                rows = level_indices == level
                vectors[rows], spins[rows] = _separate_spins(projector, vectors[rows])
            products = multiply_without_matrix(OperatorReader(self._hamiltonian), basis, vectors, runner)
        residuals = np.linalg.norm(products - energies[:, None] * vectors, axis=1)
        return (
            (vectors, spins)
            if residuals.max() <= _EIGENVECTOR_TOLERANCE * (1 + abs(energies).max())
            else None
        )


def _measure_spins(
    operator: SpinSquared, basis: OrbitBasis, vectors: np.ndarray, runner: TaskRunner
) -> Float[np.ndarray, " count"]:
    """Return the S of each vector, or NaN if it has none. A large basis tests only some rows of S²."""
    orbit_ranges = None
    if basis.orbit_count > _MAX_FULLY_TESTED_ORBITS:
        largest = np.searchsorted(basis.orbits.starts, abs(vectors).argmax(axis=1), "right") - 1
        evenly_spaced = np.arange(_TESTED_RANGE_COUNT) * basis.orbit_count // _TESTED_RANGE_COUNT
        starts = (
            np.unique(np.concatenate([largest, evenly_spaced]) // _TESTED_RANGE_LENGTH) * _TESTED_RANGE_LENGTH
        )
        orbit_ranges = [range(i, min(i + _TESTED_RANGE_LENGTH, basis.orbit_count)) for i in starts.tolist()]
    products = multiply_without_matrix(operator, basis, vectors, runner, orbit_ranges)
    is_tested = ~np.isnan(products[0])
    products, vectors = products[:, is_tested], vectors[:, is_tested]
    norms = np.linalg.norm(vectors, axis=1)
    means = np.sum(vectors.conj() * products, axis=1).real / norms**2
    spins = np.rint(np.sqrt(1 + 4 * abs(means)) - 1) / 2
    residuals = np.linalg.norm(products - _compute_spin_eigenvalue(spins)[:, None] * vectors, axis=1)
    return np.where(residuals <= _EIGENVECTOR_TOLERANCE * operator.space.n_sites * norms, spins, np.nan)


def _separate_spins(projector: SpinProjector, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return as many states of definite S as `vectors` has rows, those with most weight in their span."""
    candidates = []
    for spin in projector.spins:
        components = np.array([projector.project_vector(vector, spin) for vector in vectors])
        _, singular_values, directions = np.linalg.svd(components, full_matrices=False)
        candidates += [(value, spin, row) for value, row in zip(singular_values, directions, strict=True)]
    selected = sorted(candidates, key=lambda candidate: -candidate[0])[: len(vectors)]
    _, spins, rows = zip(*sorted(selected, key=lambda candidate: candidate[1]), strict=True)
    return np.array(rows), np.array(spins)
