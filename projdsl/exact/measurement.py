"""The energy, variance and overlap of a state, summed over orbits without sampling."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Inexact

from projdsl.errors import SpecError
from projdsl.exact.expectation import compute_mean_and_variance
from projdsl.exact.operators import OperatorReader
from projdsl.exact.sector_state import CoefficientReader, SectorState
from projdsl.exact.task_runner import TaskRunner
from projdsl.exact.vectors import ExactVector, Spectrum
from projdsl.plan.subspace import Levels, Subspace

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator
    from netket.vqs import VariationalState

_HERMITICITY_TOLERANCE = 1e-6
_ABSOLUTE_TOLERANCE = 1e-13
_TERM_BATCH_SIZE = 64


@dataclass(frozen=True)
class Measurement:
    """Exact sums over a normalised state ψ.

    Attributes:
        energy: ⟨ψ|H|ψ⟩.
        variance: ‖(H − energy)ψ‖². Where H leaves a mask P, H means PHP.
        overlap: |⟨exact|ψ⟩|, or the norm of the component of ψ in a degenerate level. None without `exact`.
        orbits: The number of orbits on which the state was evaluated.
    """

    energy: float
    variance: float
    overlap: float | None
    orbits: int

    @property
    def fidelity(self) -> float | None:
        """The square of `overlap`."""
        return None if self.overlap is None else self.overlap**2


def measure(
    state: "VariationalState | ExactVector",
    H: "DiscreteOperator",
    exact: Spectrum | ExactVector | None = None,
    *,
    max_memory: float | None = None,
    progress: bool = True,
) -> Measurement:
    """Sum a state exactly, from one amplitude for each orbit, or d² for an irrep of dimension d.

    Args:
        state: A NetKet state, projected or not, or a vector of `lowest`.
        H: A Hermitian discrete NetKet operator. It need not preserve the sector of `state`.
        exact: The reference for the overlap: one vector, or the lowest level of a result of `lowest`.
        max_memory: The memory limit in bytes. None means the free memory.
        progress: Whether a long sum reports its progress on standard error.

    Returns:
        The energy, the variance and the overlap.

    Raises:
        SpecError: An argument has the wrong type or Hilbert space, or `H` is not Hermitian.
        TooLarge: The sector exceeds `max_memory`.
    """
    operator = OperatorReader(H)
    if exact is not None and not isinstance(exact, Spectrum | ExactVector):
        raise SpecError(f"exact must be a result of lowest or one of its vectors, not {type(exact).__name__}")
    if isinstance(state, Spectrum):
        raise SpecError("state must be one vector, not a result of lowest", None, "Pass result.vectors[0].")
    references = () if exact is None else exact.ground if isinstance(exact, Spectrum) else (exact,)
    for reference in references:
        operator.require_hilbert(reference.basis.subspace.space.hilbert)
    with TaskRunner(progress) as runner:
        reader, psi = _read_state(state, operator, max_memory, runner)
        energy, variance = compute_mean_and_variance(psi, operator, runner)
        overlaps = [
            np.vdot(_read_vector(reader, vector).to_vector(), psi.to_vector()) for vector in references
        ]
    if abs(energy.imag) > _HERMITICITY_TOLERANCE * np.sqrt(abs(energy) ** 2 + variance) + _ABSOLUTE_TOLERANCE:
        raise SpecError(f"the operator is not Hermitian: its mean is {energy:.6g}")
    overlap = float(np.linalg.norm(overlaps) / np.linalg.norm(psi.to_vector())) if references else None
    return Measurement(energy.real, variance, overlap, reader.orbit_count)


def _read_state(
    state: "VariationalState | ExactVector",
    operator: OperatorReader,
    max_memory: float | None,
    runner: TaskRunner,
) -> tuple[CoefficientReader, SectorState]:
    if isinstance(state, ExactVector):
        operator.require_hilbert(state.basis.subspace.space.hilbert)
        reader = CoefficientReader(state.basis.subspace, max_memory, runner)
        return reader, _read_vector(reader, state)
    # These modules load Flax, which `lowest` does not need.
    from projdsl.exact import network_states
    from projdsl.nn.wrappers import get_plan
    from projdsl.vqs.projection import get_model

    model = get_model(state)
    operator.require_hilbert(state.hilbert)
    reader = CoefficientReader(
        get_plan(model, operator.space).final_subspace.unrestricted, max_memory, runner
    )
    base, variables, factors = network_states.split_lanczos_steps(model, state.variables)
    psi, _ = network_states.read_network_state(reader, base, variables, None if factors else state.log_value)
    return reader, network_states.apply_lanczos_factors(psi, factors, runner)


def _read_vector(reader: CoefficientReader, vector: ExactVector) -> SectorState:
    """Return the projection of `vector` onto the subspace of `reader`."""
    compute_amplitudes = partial(_compute_projected_amplitudes, reader.subspace, vector.sector_state)
    return reader.convert_amplitudes(
        reader.evaluate_on_orbits("reading the exact vector", compute_amplitudes)
    )


def _compute_projected_amplitudes(
    subspace: Subspace, state: SectorState, levels: Levels
) -> Inexact[np.ndarray, " batch"]:
    if state.subspace.sector.fingerprint == subspace.sector.fingerprint:
        return state.compute_amplitudes(levels)
    terms, total = subspace.sector.terms, np.zeros(len(levels), complex)
    for start in range(0, len(terms), _TERM_BATCH_SIZE):
        batch = slice(start, start + _TERM_BATCH_SIZE)
        part = replace(terms, elements=terms.elements[batch], weights=terms.weights[batch])
        amplitudes = state.compute_amplitudes(
            part.elements.compute_images(levels).reshape(-1, levels.shape[1])
        )
        total += (part.compute_coefficients(levels) * amplitudes.reshape(len(levels), -1)).sum(axis=1)
    return total
