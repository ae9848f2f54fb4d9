"""Penalty terms that steer an optimisation to excited states: squared overlaps and the total spin."""

import copy
import itertools
from collections.abc import Sequence

import netket as nk
import numpy as np
from jaxtyping import Array, Inexact, Real
from netket.operator import DiscreteOperator
from netket.vqs import MCState
from scipy.special import logsumexp

from projdsl.errors import EstimatorError
from projdsl.estimators.observables import WaveFunction, evaluate_estimator, split_into_chunks
from projdsl.plan.observables import Levels, SpinCorrelator
from projdsl.runs.distributed import copy_to_host
from projdsl.runs.measurement import compute_local_energies
from projdsl.runs.observables import make_wave_function
from projdsl.runs.trainer import estimate_move_energy
from projdsl.symmetry.space import Space

_POOL_BATCH_COUNT = 32


def build_total_spin_estimator(space: Space) -> SpinCorrelator:
    """The estimator whose entries sum to S².

    Raises:
        EstimatorError: If `space` has no spin.
    """
    if space.kind not in ("spin", "qubit") and space.spin_states != 2:
        raise EstimatorError(f"spin_penalty needs spins or electrons, and the space is {space.hilbert}")
    return SpinCorrelator(space)


class _ReferencePool:
    """A fixed state φ, with a pool of its samples that is drawn once and used one batch at a time."""

    def __init__(self, state: MCState) -> None:
        self._phi = make_wave_function(state, state.n_samples)
        batches = [
            copy_to_host(state.sample()).reshape(-1, state.hilbert.size) for _ in range(_POOL_BATCH_COUNT)
        ]
        self._pool = self._phi.subspace.space.to_levels(np.stack(batches))
        self._pool_logs = np.stack([self._phi.evaluate_logs(batch) for batch in self._pool])

    def compute_local_overlaps(
        self, psi: WaveFunction, levels: Levels, logs: np.ndarray, batches: int | slice
    ) -> Inexact[np.ndarray, " batch"]:
        """Local values of |φ⟩⟨φ|/⟨φ|φ⟩ at `levels`: φ/ψ times the mean of ψ/φ over the given `batches`."""
        pool = self._pool[batches].reshape(-1, levels.shape[1])
        log_mean_ratio = logsumexp(
            psi.evaluate_logs(pool) - self._pool_logs[batches].ravel(), b=1 / len(pool)
        )
        return np.exp(self._phi.evaluate_logs(levels) - logs + log_mean_ratio)


class Penalty:
    """The operator overlap_weight Σ |φ⟩⟨φ|/⟨φ|φ⟩ + spin_weight S², over the states φ in `references`.

    Args:
        hamiltonian: The operator H that the penalty is added to.
        references: The states φ. Their chains advance.
        overlap_weight: The weight of each projector. None is the energy of a local excitation of H.
        spin_weight: The weight of S².

    Attributes:
        references: The states φ.
    """

    def __init__(
        self,
        hamiltonian: DiscreteOperator,
        references: Sequence[MCState],
        overlap_weight: float | None,
        spin_weight: float,
    ) -> None:
        self.references, self._pools = references, [_ReferencePool(state) for state in references]
        self._overlap_weight = overlap_weight or (estimate_move_energy(hamiltonian) if references else 0.0)
        self._spin_weight = spin_weight
        self._spin_estimator = (
            build_total_spin_estimator(Space.from_hilbert(hamiltonian.hilbert)) if spin_weight else None
        )

    def compute_local_values(self, state: MCState, step: int) -> Inexact[np.ndarray, "chains length"]:
        """The local values on the current samples of `state`. `step` selects the references' samples."""
        samples = copy_to_host(state.samples)
        psi, levels, logs = _evaluate_samples(state, samples)
        values = np.zeros(len(levels), complex)
        for pool in self._pools:
            overlaps = pool.compute_local_overlaps(psi, levels, logs, step % _POOL_BATCH_COUNT)
            values += self._overlap_weight * overlaps
        if self._spin_estimator is not None:
            for chunk in split_into_chunks(levels):
                terms = evaluate_estimator(
                    self._spin_estimator, psi.evaluate_logs, levels[chunk], logs[chunk]
                )
                values[chunk] += self._spin_weight * terms.sum(axis=(1, 2))
        return values.reshape(samples.shape[:-1])

    def measure_overlaps(
        self, state: MCState, samples: Real[np.ndarray, "chains length modes"]
    ) -> list[float]:
        """The squared overlap of `state`, from which `samples` were drawn, with each reference."""
        evaluated = _evaluate_samples(state, samples)
        means = (pool.compute_local_overlaps(*evaluated, slice(None)).mean() for pool in self._pools)
        return [max(float(mean.real), 0.0) for mean in means]


def _evaluate_samples(state: MCState, samples: np.ndarray) -> tuple[WaveFunction, Levels, np.ndarray]:
    psi = make_wave_function(state, state.n_samples)
    levels = psi.subspace.space.to_levels(samples.reshape(-1, samples.shape[-1]))
    return psi, levels, psi.evaluate_logs(levels)


class PenalizedOperator(nk.operator.AbstractOperator):
    """A Hamiltonian plus a `Penalty`, as an operator that NetKet's drivers minimise in an `MCState`."""

    def __init__(self, hamiltonian: DiscreteOperator, penalty: Penalty) -> None:
        super().__init__(hamiltonian.hilbert)
        self._hamiltonian, self._penalty, self._call_counter = hamiltonian, penalty, itertools.count()

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self._hamiltonian.dtype, complex)

    @property
    def is_hermitian(self) -> bool:
        return True

    def compute_local_values(self, state: MCState) -> Inexact[Array, "chains length"]:
        """The local values on the current samples of `state`."""
        penalties = self._penalty.compute_local_values(state, next(self._call_counter))
        return compute_local_energies(state, self._hamiltonian) + penalties


@nk.vqs.get_local_kernel_arguments.dispatch
def _get_kernel_arguments(state: MCState, operator: PenalizedOperator) -> tuple[Array, Array]:
    return state.samples, operator.compute_local_values(state).ravel()


@nk.vqs.get_local_kernel.dispatch_multi((MCState, PenalizedOperator), (MCState, PenalizedOperator, int))
def _get_kernel(*_: object) -> object:
    return _return_local_values


def _return_local_values(log_psi: object, variables: object, σ: Array, values: Array, **_: object) -> Array:
    return values


def penalize(
    hamiltonian: DiscreteOperator,
    *,
    orthogonal_to: Sequence[MCState] = (),
    overlap_penalty: float | None = None,
    spin_penalty: float = 0.0,
) -> PenalizedOperator:
    """Add penalties to a Hamiltonian, so that a NetKet driver finds an excited state or a singlet.

    Args:
        hamiltonian: The operator H. The driver logs H plus the penalties, not H alone.
        orthogonal_to: Trained states, whose squared overlaps are penalised. They are copied.
        overlap_penalty: The weight of each squared overlap, which must exceed the gap. The default is the
            energy of a local excitation.
        spin_penalty: The weight λ of S², with S = σ/2.

    Returns:
        An operator for `VMC_SR` or `VMC` on an `MCState`.

    Raises:
        EstimatorError: If a weight is negative, a state has no sampler or another space, or S² is undefined.
    """
    if not spin_penalty >= 0 or not (overlap_penalty is None or overlap_penalty > 0):
        raise EstimatorError(f"penalties must be positive: {overlap_penalty=}, {spin_penalty=}")
    if not isinstance(orthogonal_to, Sequence) or not all(isinstance(s, MCState) for s in orthogonal_to):
        raise EstimatorError("orthogonal_to must be a list of MCState objects")
    if any(state.hilbert != hamiltonian.hilbert for state in orthogonal_to):
        raise EstimatorError(f"every state in orthogonal_to must be on the space {hamiltonian.hilbert}")
    references = [copy.copy(state) for state in orthogonal_to]
    return PenalizedOperator(hamiltonian, Penalty(hamiltonian, references, overlap_penalty, spin_penalty))
