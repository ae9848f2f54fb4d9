"""The closing measurement of a phase, which is checked for convergence before it is reported."""

from dataclasses import dataclass
from typing import Any

import jax
import netket as nk
import numpy as np
from jaxtyping import Inexact, Real
from netket.operator import DiscreteOperator
from netket.vqs import MCState

from projdsl.errors import LimitError, RunError
from projdsl.estimators.observables import MAX_SUMMED_COUNT, sum_local_moments
from projdsl.plan.observables import OperatorArray
from projdsl.runs import statistics
from projdsl.runs.distributed import copy_to_host
from projdsl.runs.observables import make_wave_function

_MIN_CHAIN_LENGTH = 8
_MAX_SUMMED_PASSES = 2**23
_LENGTH_FACTORS = (1, 4, 16)
"""The length of each attempt, relative to the first."""
_RELATIVE_RESOLUTION = 1e-5  # about 100 roundings in single precision


@dataclass(frozen=True)
class ExactSum:
    """The energy and the energy variance of a state, summed over all configurations."""

    energy: float
    variance: float


@dataclass(frozen=True)
class Measurement:
    """The samples of a closing measurement, with their local energies."""

    samples: Real[np.ndarray, "chains length modes"]
    local_energies: Inexact[np.ndarray, "chains length"]
    resolution: float
    """The size of an energy difference that is only rounding error."""
    exact_sum: ExactSum | None

    @property
    def energy(self) -> float:
        return float(self.local_energies.real.mean())

    @property
    def error(self) -> float:
        """The standard error from the chains' means, and at least that of independent exact samples.

        Near an eigenstate, rare configurations carry most of the variance, and a sample can miss them all.
        """
        _, error = statistics.estimate_mean(self.local_energies.real.mean(axis=1))
        exact_variance = self.exact_sum.variance if self.exact_sum else 0.0
        return float(max(error, np.sqrt(exact_variance / self.local_energies.size)))

    @property
    def r_hat(self) -> float:
        return statistics.compute_r_hat(self.local_energies.real, self.resolution)

    def find_inconsistency(self) -> str | None:
        """Describe the first convergence check that fails, or return None if all pass."""
        if self.r_hat > statistics.R_HAT_LIMIT:
            return f"the chains disagree (R̂ = {self.r_hat:.2f}, above {statistics.R_HAT_LIMIT})"
        drift = statistics.compute_drift(self.local_energies.real, self.resolution)
        if drift > statistics.MAX_DEVIATIONS:
            return "the chains are not in equilibrium (the energy differs between their two halves)"
        tolerance = statistics.MAX_DEVIATIONS * self.error + self.resolution
        if self.exact_sum and abs(self.energy - self.exact_sum.energy) > tolerance:
            sampled = f"{self.energy:.6g} ± {self.error:.2g}"
            return f"the sampled energy {sampled} contradicts the exact sum {self.exact_sum.energy:.6g}"
        return None

    def summarize(self, hilbert: nk.hilbert.DiscreteHilbert) -> dict[str, Any]:
        """The measurement's entries in a phase of result.json."""
        return {
            "energy": self.energy,
            "error": self.error,
            "variance": self.exact_sum.variance if self.exact_sum else float(self.local_energies.var()),
            "r_hat": self.r_hat,
            "measured_samples": self.local_energies.size,
            "densities": compute_densities(hilbert, self.samples),
            "sample": self.samples[0, -1].tolist(),
        }


def sum_energy_if_small(state: MCState, hamiltonian: DiscreteOperator) -> ExactSum | None:
    """The exact sum for `state`, or None if that would take more than a few seconds.

    Args:
        state: The state.
        hamiltonian: The operator to sum.

    Returns:
        The energy and the variance, or None.
    """
    psi = make_wave_function(state)
    estimator = OperatorArray(psi.subspace.space, (hamiltonian,), shape=())
    try:
        return ExactSum(
            *sum_local_moments(estimator, psi, min(MAX_SUMMED_COUNT, _MAX_SUMMED_PASSES // state.passes))
        )
    except LimitError:
        return None


def measure_energy(
    state: MCState, hamiltonian: DiscreteOperator, sample_count: int, exact_sum: ExactSum | None = None
) -> tuple[Measurement, list[str]]:
    """Measure the energy from new samples, and repeat with longer chains while a check fails.

    Args:
        state: The state, whose chains advance.
        hamiltonian: The operator to measure.
        sample_count: The minimum number of samples.
        exact_sum: The exact values for `state`, if they are known.

    Returns:
        The first consistent measurement, and one note for each that was discarded.

    Raises:
        RunError: If a local energy is not finite, or the longest measurement is inconsistent too.
    """
    batch_count = max(-(-sample_count // state.n_samples), -(-_MIN_CHAIN_LENGTH // state.chain_length))
    notes: list[str] = []
    for factor in _LENGTH_FACTORS:
        samples, energies = _sample_batches(state, hamiltonian, factor * batch_count)
        measurement = Measurement(samples, energies, _estimate_resolution(energies), exact_sum)
        inconsistency = measurement.find_inconsistency()
        if inconsistency is None:
            return measurement, notes
        notes.append(f"A measurement of {energies.size:,} samples was discarded: {inconsistency}.")
    raise RunError(
        f"the closing measurement failed after {energies.size:,} samples: {inconsistency}",
        None,
        "The chains do not sample this state's distribution. The trained parameters are saved.",
        "Raise sweep or measure_samples, or change sampler, and rerun with --resume.",
    )


def _sample_batches(
    state: MCState, hamiltonian: DiscreteOperator, batch_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Samples and local energies, drawn in batches of `state.n_samples` so that nothing recompiles."""
    samples, energies = [], []
    for _ in range(batch_count):
        state.reset()
        energies.append(copy_to_host(compute_local_energies(state, hamiltonian)))
        samples.append(copy_to_host(state.samples))
        if not np.isfinite(energies[-1]).all():
            advice = 'Check the model for overflow, or set precision = "double".'
            raise RunError("the measured energy is not finite", None, advice)
    return np.concatenate(samples, axis=1), np.concatenate(energies, axis=1)


def compute_local_energies(
    state: MCState, hamiltonian: DiscreteOperator
) -> Inexact[jax.Array, "chains length"]:
    """The local values of `hamiltonian` on the current samples of `state`."""
    estimators = state.local_estimators(hamiltonian)
    return estimators if isinstance(estimators, jax.Array) else estimators.data  # NetKet 3.23 wraps the array


def _estimate_resolution(energies: np.ndarray) -> float:
    """The rounding error of a local energy. Terms of order 1 can cancel, so it does not vanish with E."""
    return _RELATIVE_RESOLUTION * max(float(np.median(np.abs(energies))), 1.0)


def compute_densities(
    hilbert: nk.hilbert.DiscreteHilbert, samples: Real[np.ndarray, "chains length modes"]
) -> dict[str, list[float]]:
    """The mean on each site of n↑ + n↓ and n↑ − n↓ for electrons, and otherwise of the local value."""
    occupations = samples.mean(axis=(0, 1))
    if isinstance(hilbert, nk.hilbert.SpinOrbitalFermions):
        blocks = occupations.reshape(hilbert.n_spin_subsectors, -1)
        spin = {"spin": (blocks[1] - blocks[0]).tolist()} if len(blocks) == 2 else {}
        return {"charge": blocks.sum(0).tolist(), **spin}
    return {"spin" if isinstance(hilbert, nk.hilbert.Spin) else "charge": occupations.tolist()}
