"""The results of exact diagonalisation."""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike, Float, Inexact

from projdsl.errors import Note, SpecError
from projdsl.exact.basis import OrbitBasis
from projdsl.exact.expectation import compute_mean_and_variance
from projdsl.exact.memory_budget import TooLarge, get_available_memory
from projdsl.exact.operators import OperatorReader
from projdsl.exact.sector_state import Component, SectorState
from projdsl.exact.task_runner import TaskRunner
from projdsl.exact.total_spin import SpinLabeller

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

_RELATIVE_ENERGY_TOLERANCE = 1e-9
_ABSOLUTE_ENERGY_TOLERANCE = 1e-12
_IMAGINARY_TOLERANCE = 1e-12
_LISTING_BYTES_PER_MODE = 16


def are_degenerate(first: float, second: float) -> bool:
    """Return whether two energies are equal within the accuracy of the eigensolver."""
    return math.isclose(first, second, rel_tol=_RELATIVE_ENERGY_TOLERANCE, abs_tol=_ABSOLUTE_ENERGY_TOLERANCE)


@dataclass(frozen=True, eq=False)
class ExactVector:
    """A normalised eigenvector, stored as one coefficient for each vector of an orbit basis."""

    energy: float
    coefficients: Inexact[np.ndarray, " vector"] = field(repr=False)
    basis: OrbitBasis = field(repr=False)
    partner: Inexact[np.ndarray, " partner"] = field(repr=False)

    @property
    def sector_state(self) -> SectorState:
        component = Component(self.basis, self.partner[None], self.coefficients[None])
        return SectorState(self.basis.subspace, (component,))

    def amplitudes(self, configurations: ArrayLike) -> Inexact[np.ndarray, "..."]:
        """Evaluate the vector.

        Args:
            configurations: NetKet's local values, with any leading axes.

        Returns:
            ⟨σ|ψ⟩ for each configuration, which is 0 outside the sector.

        Raises:
            SpecError: The last axis has the wrong length, or an entry is not a local state.
        """
        space, values = self.basis.subspace.space, np.asarray(configurations)
        if values.shape[-1:] != (space.size,):
            raise SpecError(
                f"a configuration has {space.size} entries, and the shape given is {values.shape}"
            )
        levels = space.to_levels(values)
        if (is_invalid := (space.to_values(levels) != values) | (levels < 0) | (levels > space.top)).any():
            raise SpecError(f"{values[is_invalid][0]} is not a local state of {space.hilbert}")
        return self.sector_state.compute_amplitudes(levels.reshape(-1, space.size)).reshape(values.shape[:-1])

    def to_array(self) -> Inexact[np.ndarray, " state"]:
        """Return the vector on the whole Hilbert space, in the order of `hilbert.all_states()`.

        Raises:
            TooLarge: The Hilbert space cannot be listed in the available memory.
        """
        hilbert = self.basis.subspace.space.hilbert
        bytes_per_state = _LISTING_BYTES_PER_MODE * hilbert.size
        if not hilbert.is_indexable or hilbert.n_states * bytes_per_state > get_available_memory():
            raise TooLarge(f"{hilbert} is too large to list", None, "Use amplitudes(configurations).")
        return self.amplitudes(hilbert.all_states())

    def expect(self, operator: "DiscreteOperator", *, progress: bool = True) -> float | complex:
        """Compute ⟨ψ|O|ψ⟩.

        Args:
            operator: A discrete NetKet operator. It need not be Hermitian, or preserve the sector.
            progress: Whether a long sum reports its progress on standard error.

        Returns:
            A float if the imaginary part is rounding error, and otherwise a complex number.

        Raises:
            SpecError: `operator` is not discrete, or acts on another Hilbert space.
            TooLarge: `operator` leaves the sector, and there are too many configurations to enumerate.
        """
        reader = OperatorReader(operator)
        reader.require_hilbert(self.basis.subspace.space.hilbert)
        with TaskRunner(progress) as runner:
            mean, variance = compute_mean_and_variance(self.sector_state, reader, runner)
        is_real = abs(mean.imag) <= _IMAGINARY_TOLERANCE * math.sqrt(abs(mean) ** 2 + variance)
        return mean.real if is_real else mean


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The lowest levels of a sector.

    Attributes:
        energies: The eigenvalues in ascending order, with their multiplicities.
        dimension: The number of states in the sector.
        notes: The compiler's notes on the spec.
    """

    energies: Float[np.ndarray, " level"]
    dimension: int
    _eigenvectors: tuple[ExactVector, ...] = field(repr=False)
    _spin_source: float | SpinLabeller = field(repr=False)
    """The total spin that the spec fixes, or else the labeller, which runs only when it is needed."""
    notes: tuple[Note, ...] = field(default=(), repr=False)

    @property
    def vectors(self) -> tuple[ExactVector, ...]:
        """One eigenvector for each of `energies`."""
        return self._labelled_vectors[0][: len(self.energies)]

    @property
    def ground(self) -> tuple[ExactVector, ...]:
        """The vectors found at the lowest energy, with all their symmetry partners, even beyond `n`."""
        return tuple(v for v in self._labelled_vectors[0] if are_degenerate(v.energy, self.energies[0]))

    @property
    def spins(self) -> tuple[float, ...] | None:
        """The total spin S of each of `vectors`, or None if H or the spec does not conserve S²."""
        spins = self._labelled_vectors[1]
        return spins and spins[: len(self.energies)]

    @cached_property
    def _labelled_vectors(self) -> tuple[tuple[ExactVector, ...], tuple[float, ...] | None]:
        vectors, source = self._eigenvectors, self._spin_source
        if not isinstance(source, SpinLabeller):
            return vectors, (source,) * len(vectors)
        if not source.is_spin_conserved(vectors[0].basis.subspace):
            return vectors, None
        # The partners of an irrep share one array of coefficients, which is labelled once.
        labels: dict[int, tuple[np.ndarray, float]] = {}
        for basis in dict.fromkeys(vector.basis for vector in vectors):
            distinct = {id(vector.coefficients): vector for vector in vectors if vector.basis is basis}
            energies = np.array([vector.energy for vector in distinct.values()])
            level_indices = np.cumsum(
                [0, *(not are_degenerate(*pair) for pair in itertools.pairwise(energies))]
            )
            coefficients = np.array([vector.coefficients for vector in distinct.values()])
            result = source.label_vectors(basis, coefficients, energies, level_indices)
            if result is None:
                return vectors, None
            labels |= dict(zip(distinct, zip(*result, strict=True), strict=True))
        rows, spins = zip(*(labels[id(vector.coefficients)] for vector in vectors), strict=True)
        labelled = tuple(replace(vector, coefficients=row) for vector, row in zip(vectors, rows, strict=True))
        return labelled, tuple(map(float, spins))
