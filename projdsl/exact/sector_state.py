"""A state as coefficients in orbit bases, and the conversion to it from amplitudes.

On the orbit of r, ⟨U(g) r|ψ⟩ = Σ v · conj(R(g)) · Ψ_v(r), summed over the irreps R and their partners v.
That linear system has as many unknowns as the Ψ_v have entries, which is one for a one-dimensional irrep.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Inexact

from projdsl.exact.basis import OrbitBasis, build_orbit_basis, estimate_basis_bytes
from projdsl.exact.irreps import decompose_into_irreps
from projdsl.exact.matrix import multiply_without_matrix
from projdsl.exact.memory_budget import create_memory_budget
from projdsl.exact.operators import RowSource
from projdsl.exact.task_runner import TaskRunner
from projdsl.plan.subspace import Levels, Subspace

_EVALUATION_BATCH_SIZE = 1024
_EXPANSION_BATCH_SIZE = 2**16
_WORKSPACE_BYTES_PER_STATE = 8 * 16  # eight complex vectors

type BatchFunction = Callable[[Levels], Inexact[np.ndarray, " batch"]]


class Component(NamedTuple):
    """The part of a state that transforms as one irrep."""

    basis: OrbitBasis
    partners: Inexact[np.ndarray, "count partner"]
    coefficients: Inexact[np.ndarray, "count vector"]


@dataclass(frozen=True, eq=False)
class SectorState:
    """A vector in `subspace`, which need not be normalised."""

    subspace: Subspace
    components: tuple[Component, ...]

    def compute_amplitudes(self, levels: Levels) -> Inexact[np.ndarray, " batch"]:
        """Return ψ at `levels`, which is 0 outside the subspace."""

        def compute_batch(batch: Levels) -> np.ndarray:
            terms = (
                basis.expand_coefficients(row, batch) @ partner
                for basis, partners, coefficients in self.components
                for partner, row in zip(partners, coefficients, strict=True)
            )
            return functools.reduce(np.add, terms)

        batches = np.array_split(levels, 1 + len(levels) // _EXPANSION_BATCH_SIZE)
        return np.concatenate([compute_batch(batch) for batch in batches])

    def to_vector(self) -> Inexact[np.ndarray, " coefficient"]:
        """Return all coefficients. They refer to an orthonormal basis."""
        return np.concatenate([component.coefficients for component in self.components], axis=None)

    def replace_vector(self, vector: Inexact[np.ndarray, " coefficient"]) -> "SectorState":
        """Return the state in the same bases whose `to_vector` is `vector`."""
        boundaries = np.cumsum([component.coefficients.size for component in self.components])[:-1]
        components = tuple(
            component._replace(coefficients=part.reshape(component.coefficients.shape))
            for component, part in zip(self.components, np.split(vector, boundaries), strict=True)
        )
        return replace(self, components=components)

    def apply_symmetric_operator(self, operator: RowSource, runner: TaskRunner) -> "SectorState":
        """Return Oψ within the masks, for an `operator` that commutes with the group."""
        products = [
            multiply_without_matrix(operator, basis, rows, runner) for basis, _, rows in self.components
        ]
        return self.replace_vector(np.concatenate(products, axis=None))


class CoefficientReader:
    """Converts functions of configurations to states of `subspace`, from d² values on each orbit.

    Raises:
        TooLarge: The subspace needs more than `max_memory` bytes, or the free memory if that is None.
    """

    def __init__(self, subspace: Subspace, max_memory: float | None, runner: TaskRunner) -> None:
        self.subspace, self._runner = subspace, runner
        sector = subspace.sector
        budget, irreps = create_memory_budget(subspace, max_memory), decompose_into_irreps(sector)
        basis_bytes = max(estimate_basis_bytes(subspace, irrep) for irrep in irreps)
        budget.reserve_memory(_WORKSPACE_BYTES_PER_STATE + basis_bytes)
        blocks = [(irrep.partners @ irrep.matrices.conj()).reshape(len(sector.group), -1) for irrep in irreps]
        system = np.concatenate(blocks, axis=1)
        pivots = [0] if sector.one_dimensional else scipy.linalg.qr(system.T, mode="r", pivoting=True)[1]
        pivots = pivots[: system.shape[1]]
        inverses = np.split(
            np.linalg.inv(system[pivots]), np.cumsum([block.shape[1] for block in blocks])[:-1]
        )
        bases = [build_orbit_basis(subspace, irrep, budget, runner) for irrep in irreps]
        self._bases = [basis for basis in bases if len(basis)]
        self._inverses = [inverse for basis, inverse in zip(bases, inverses, strict=True) if len(basis)]
        self._elements = sector.group.elements[pivots]

    @property
    def orbit_count(self) -> int:
        return sum(basis.orbit_count for basis in self._bases)

    def _split_representatives(self, basis: OrbitBasis) -> list[Levels]:
        levels, size = basis.orbits.representatives, max(1, _EVALUATION_BATCH_SIZE // len(self._elements))
        return np.split(levels, range(size, len(levels), size))

    def evaluate_on_orbits(
        self, stage: str, function: BatchFunction
    ) -> list[Inexact[np.ndarray, "orbit image"]]:
        """Return, for each basis, `function` at the images of the representatives that determine a state."""
        self._runner.start_stage(stage, self.orbit_count)

        def evaluate_batch(levels: Levels) -> np.ndarray:
            images = self._elements.compute_images(levels.astype(np.int32))
            self._runner.report_progress(len(levels))
            return function(images.reshape(-1, levels.shape[1])).reshape(images.shape[:2])

        return [np.concatenate([*map(evaluate_batch, self._split_representatives(b))]) for b in self._bases]

    def convert_amplitudes(self, amplitudes: list[Inexact[np.ndarray, "orbit image"]]) -> SectorState:
        """Return the state that has these `amplitudes` at the configurations of `evaluate_on_orbits`."""
        components = []
        for basis, inverse, values in zip(self._bases, self._inverses, amplitudes, strict=True):
            phases = np.concatenate([*map(self._elements.compute_phases, self._split_representatives(basis))])
            solution = ((values * phases.conj()) @ inverse.T).reshape(len(values), -1, basis.irrep_dimension)
            coefficients = np.array([basis.contract_amplitudes(part) for part in solution.transpose(1, 0, 2)])
            components.append(Component(basis, basis.irrep.partners, coefficients))
        return SectorState(self.subspace, tuple(components))
