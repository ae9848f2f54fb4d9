"""The exact level that a phase is trained towards, and the exact sum over its state."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from netket.operator import DiscreteOperator
from netket.vqs import MCState

from projdsl import exact
from projdsl.errors import LimitError, SpecError
from projdsl.estimators.observables import MAX_LISTED_COUNT
from projdsl.exact.vectors import ExactVector, Spectrum, are_degenerate
from projdsl.pipeline import Pipeline
from projdsl.runs.measurement import ExactSum
from projdsl.runs.problem import Problem
from projdsl.steps.spin_operator import split_spin_levels

_MAX_LEVEL_COUNT = 64
_LEVEL_COUNT_GROWTH = 4
_MIN_VACANT_WEIGHT = 0.5

type Level = list[ExactVector]
"""Eigenvectors with one energy and, under a spin penalty, one total spin."""


@dataclass
class ExactValues:
    """The exact results of one phase. One that could not be computed is absent."""

    result_entries: dict[str, float] = field(default_factory=dict)
    """`exact_energy` and `summed_energy`."""
    exact_sum: ExactSum | None = None
    eigenvector: ExactVector | None = None
    """The targeted eigenvector, if the phase measures observables and its level is not degenerate."""


class ExactReference:
    """Computes the exact results of the phases of `problem`."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._hamiltonian = problem, problem.system.hamiltonian
        self._lowest_energies: dict[str | None, float] = {}

    def compute_values(
        self, index: int, state: MCState, references: Sequence[MCState], notes: list[str]
    ) -> ExactValues:
        """Diagonalise the sector of a phase, and sum its state.

        Args:
            index: The phase.
            state: Its trained state.
            references: The states of its `orthogonal_to`.
            notes: Receives the reason for each absent result.

        Returns:
            The results.
        """
        values = ExactValues()
        try:
            energy, values.eigenvector = self._find_target(index, references, notes)
            values.result_entries["exact_energy"] = energy
        except SpecError as error:
            notes.append(f"No exact energy: {error.message}.")
        try:
            summed = exact.measure(state, self._hamiltonian, progress=False)
            values.result_entries["summed_energy"] = summed.energy
            values.exact_sum = ExactSum(summed.energy, summed.variance)
        except SpecError as error:
            notes.append(f"No exact sum: {error.message}.")
        return values

    def _find_target(
        self, index: int, references: Sequence[MCState], notes: list[str]
    ) -> tuple[float, ExactVector | None]:
        phase = self._problem.phases[index]
        is_lowest, hilbert = not references and not phase.spin_penalty, self._hamiltonian.hilbert
        needs_vector = bool(phase.measure) and hilbert.is_indexable and hilbert.n_states <= MAX_LISTED_COUNT
        if is_lowest and not needs_vector and phase.projector in self._lowest_energies:
            return self._lowest_energies[phase.projector], None
        pipeline = self._problem.compile_pipeline(phase.projector)
        level = find_target_level(self._hamiltonian, pipeline, references, phase.spin_penalty, needs_vector)
        if is_lowest:
            self._lowest_energies[phase.projector] = level[0].energy
        if needs_vector and len(level) > 1:
            notes.append("No observables of the exact eigenvector: its level is degenerate in this sector.")
        return level[0].energy, level[0] if needs_vector and len(level) == 1 else None


def find_target_level(
    hamiltonian: DiscreteOperator,
    pipeline: Pipeline | None,
    references: Sequence[MCState],
    spin_penalty: float,
    detect_degeneracy: bool,
) -> Level:
    """Find the lowest level of H + `spin_penalty` S² in a sector that other states do not occupy.

    Args:
        hamiltonian: The operator H.
        pipeline: Defines the sector. None is the whole space.
        references: Approximate eigenstates of any sector. Each occupies the level that holds most of it.
        spin_penalty: The weight of S².
        detect_degeneracy: Whether a degenerate level must have more than one vector in the result.

    Returns:
        Eigenvectors of the level.

    Raises:
        SpecError: If the sector cannot be diagonalised, has no vacant level, or does not conserve S².
        LimitError: If the level is not among the lowest 64 of H.
    """
    count = 1 + len(references) + detect_degeneracy
    while True:
        spectrum = exact.lowest(hamiltonian, pipeline, count, progress=False)
        is_complete = len(spectrum.energies) == spectrum.dimension
        # No level beyond those of `spectrum` costs less than this.
        bound = np.inf if is_complete else spectrum.energies[-1]
        for cost, level in _list_levels(spectrum, spin_penalty):
            is_at_bound = are_degenerate(cost, bound)
            if (is_at_bound and detect_degeneracy and len(level) == 1) or (cost > bound and not is_at_bound):
                break
            occupied_weight = sum(
                exact.measure(state, hamiltonian, vector, progress=False).fidelity or 0.0
                for state in references
                for vector in level
            )
            if len(level) - occupied_weight > _MIN_VACANT_WEIGHT:
                return level
        if is_complete:
            raise SpecError("the states of orthogonal_to occupy every level of the sector")
        if count >= _MAX_LEVEL_COUNT:
            raise LimitError(f"the level that the penalties select is not among the lowest {count}")
        count = min(_LEVEL_COUNT_GROWTH * count, _MAX_LEVEL_COUNT)


def _list_levels(spectrum: Spectrum, spin_penalty: float) -> list[tuple[float, Level]]:
    """Group the vectors by their energy plus the penalty beyond that of the smallest possible spin."""
    costs = np.array(spectrum.energies)
    if spin_penalty:
        if spectrum.spins is None:
            raise SpecError("spin_penalty selects no eigenvector, since H or the sector does not conserve S²")
        spins, basis = np.array(spectrum.spins), spectrum.vectors[0].basis
        lowerable, raisable = split_spin_levels(basis.subspace.space, basis.orbits.representatives)
        min_spin = np.abs(lowerable.sum(axis=1, dtype=int) - raisable.sum(axis=1, dtype=int)).min() / 2
        costs += spin_penalty * (spins * (spins + 1) - min_spin * (min_spin + 1))
    levels: list[tuple[float, Level]] = []
    for index in np.argsort(costs, kind="stable"):
        if not levels or not are_degenerate(levels[-1][0], costs[index]):
            levels.append((float(costs[index]), []))
        levels[-1][1].append(spectrum.vectors[index])
    return levels
