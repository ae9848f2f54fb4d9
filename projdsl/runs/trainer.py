"""One training step: stochastic reconfiguration with clipped local energies and a bounded step length."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jaxtyping import Array, Float, Inexact, PyTree

from projdsl.config.schema import Phase
from projdsl.drivers.linear_system import SolverSpec, WeightedBatch
from projdsl.drivers.updates import compute_update
from projdsl.errors import RunError
from projdsl.estimators.term_sampler import read_step_results
from projdsl.models.initialization import perturb_variables
from projdsl.runs.blurring import blur_samples
from projdsl.runs.chains import is_restart_due, restart_half_of_chains
from projdsl.runs.distributed import copy_to_host, restore_array
from projdsl.runs.optimiser import (
    apply_update,
    create_optimiser_state,
    derive_regularization,
    solve_in_double_precision,
)
from projdsl.vqs.operators import Operator
from projdsl.vqs.training_values import create_term_sampler, estimate_training_values

type Penalty = Callable[[nk.vqs.MCState], Inexact[Array, "chain sample"]]
"""Local values at the state's current samples."""

_FINAL_RATE_FRACTION = 0.05
_RATE_TIMES_MOVE_ENERGY = 0.4
_MAX_CONSECUTIVE_FAILURES = 20
_PROBE_PERTURBATION = 0.1
_MIN_PROBE_LOG_AMPLITUDE = -1e4
_PHASE_TOLERANCE = 1e-3
_MOVE_PROBE_COUNT = 256
_BANDWIDTH_PER_HOPPING = 6
_SPIN_SQUARED_PER_MOVE = 2

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1,
}


class Trainer:
    """Optimizes a Monte Carlo state in place.

    Args:
        state: The state.
        hamiltonian: The operator to minimize.
        phase: The settings.
        first_step: The position in the learning-rate schedule at which to start.
        penalty: Is added to the local energies for the update, but not to the reported energy.

    Attributes:
        dropped_steps: The number of steps that were skipped because their update was not finite.
        term_sampler: Samples the group sum, or None if the state has none or `phase` turns that off.
    """

    def __init__(
        self,
        state: nk.vqs.MCState,
        hamiltonian: Operator,
        phase: Phase,
        *,
        first_step: int = 0,
        penalty: Penalty | None = None,
    ) -> None:
        self.state, self._hamiltonian, self._phase, self._penalty = state, hamiltonian, phase, penalty
        self.term_sampler = create_term_sampler(state, hamiltonian) if phase.sample_terms else None
        self._step_index, self.dropped_steps, self._consecutive_failures = first_step, 0, 0
        self._move_energy = _estimate_penalized_move_energy(hamiltonian, phase)
        self._initial_rate = phase.learning_rate or _RATE_TIMES_MOVE_ENERGY / self._move_energy
        self._include_phase = not _has_constant_phase(state)
        self._optimiser_state = create_optimiser_state(state.parameters)
        row_count = state.n_samples * (1 + self._include_phase)
        use_ntk = len(self._optimiser_state.update) > row_count
        self._solver_spec = SolverSpec(solve_in_double_precision, use_ntk)

    def step(self, progress: float | None = None) -> float:
        """Take one step. A step whose update is not finite is skipped, and resets the momentum.

        Args:
            progress: The position in the schedule, from 0 to 1. By default, the fraction of applied steps.

        Returns:
            The mean local energy before the step.

        Raises:
            RunError: If 20 consecutive updates were not finite.
        """
        state, phase = self.state, self._phase
        if is_restart_due(state, self._step_index):
            restart_half_of_chains(state)
        state.reset()
        weights = blur_samples(state, phase.blur, self._step_index) if phase.blur else None
        energies = estimate_training_values(
            state, self._hamiltonian, self.term_sampler, weights=weights
        ).values
        losses = energies + self._penalty(state) if self._penalty else energies
        energy, clipped_losses = _compute_mean_and_clip(energies, losses, phase.clip, weights)
        update, _ = compute_update(
            state,
            WeightedBatch(state.samples, clipped_losses, weights),
            self._solver_spec,
            derive_regularization(
                self._optimiser_state,
                clipped_losses,
                weights,
                self._move_energy,
                phase.momentum,
                phase.diag_shift,
            ),
            self._optimiser_state.update,
            include_phase=self._include_phase,
            term_sampler=self.term_sampler,
        )
        if progress is None:
            progress = (self._step_index - self.dropped_steps) / max(phase.steps, 1)
        decay = _FINAL_RATE_FRACTION + (1 - _FINAL_RATE_FRACTION) * _SCHEDULES[phase.schedule](
            min(progress, 1)
        )
        state.parameters, self._optimiser_state, is_finite = apply_update(
            state.parameters,
            self._optimiser_state,
            update,
            decay * self._initial_rate,
            decay * phase.max_step,
        )
        energy, is_finite = read_step_results(self.term_sampler, (energy, is_finite))
        self._record_outcome(bool(is_finite))
        return float(energy)

    def _record_outcome(self, is_finite: bool) -> None:
        self._step_index += 1
        self.dropped_steps += not is_finite
        self._consecutive_failures = 0 if is_finite else self._consecutive_failures + 1
        if self._consecutive_failures >= _MAX_CONSECUTIVE_FAILURES:
            raise RunError(
                f"{self._consecutive_failures} steps in a row were not finite, so training has stopped",
                None,
                'Check the model for overflow, or try precision = "double" or a smaller max_step.',
            )

    def _collect_state(self) -> dict[str, PyTree]:
        return {
            "chains": self.state.sampler_state,
            "optimiser": self._optimiser_state,
            "counters": np.array([self._step_index, self.dropped_steps, self._consecutive_failures]),
            "terms": self.term_sampler and self.term_sampler.export_state(),
        }

    def snapshot(self) -> dict[str, np.ndarray]:
        """Return all that the next step depends on besides the variables, as host arrays by tree path."""
        leaves = jax.tree.leaves_with_path(self._collect_state())
        return copy_to_host({jax.tree_util.keystr(path): leaf for path, leaf in leaves})

    def restore(self, snapshot: dict[str, np.ndarray]) -> None:
        """Continue from a result of `snapshot`.

        Raises:
            RunError: If the keys or shapes of `snapshot` differ from this trainer's.
        """
        saved, expected = (
            {key: leaf.shape for key, leaf in side.items()} for side in (snapshot, self.snapshot())
        )
        if saved != expected:
            advice = "Resume with the same plugins, number of devices and version of NetKet."
            raise RunError("the saved sampler and optimiser state do not match this run", None, advice)
        restored = jax.tree.map_with_path(
            lambda path, leaf: restore_array(leaf, snapshot[jax.tree_util.keystr(path)]),
            self._collect_state(),
        )
        self.state.sampler_state, self._optimiser_state = restored["chains"], restored["optimiser"]
        self._step_index, self.dropped_steps, self._consecutive_failures = map(int, restored["counters"])
        if self.term_sampler is not None:
            self.term_sampler.import_state(restored["terms"])


def _estimate_penalized_move_energy(hamiltonian: Operator, phase: Phase) -> float:
    """Return the energy of a local excitation of `hamiltonian` together with the penalties of `phase`."""
    move_energy = max(estimate_move_energy(hamiltonian), phase.overlap_penalty or 0)
    return move_energy + _SPIN_SQUARED_PER_MOVE * phase.spin_penalty


@jax.jit
def _compute_mean_and_clip(
    energies: Array, losses: Array, clip: float, weights: Float[Array, " sample"] | None
) -> tuple[Float[Array, ""], Array]:
    """Return the mean of `energies`, and `losses` less their median, limited to `clip` mean deviations.

    Without the limit, one sample near a node could dominate the update.
    """
    deviations = losses - jnp.median(losses.real)
    factors = 1 if weights is None else (weights.size * weights).reshape(losses.shape)
    distances = factors * jnp.abs(deviations)
    limit = clip * distances.mean()
    return (factors * energies.real).mean(), deviations * jnp.where(distances > limit, limit / distances, 1)


def _has_constant_phase(state: nk.vqs.MCState) -> bool:
    """Return whether the phase of ψ is constant up to signs, so that only the modulus has a gradient."""
    if nk.jax.tree_leaf_iscomplex(state.parameters):
        return False
    # The initial parameters may give a real ψ by accident, so the test uses perturbed ones.
    variables = state.variables
    state.variables = perturb_variables(variables, _PROBE_PERTURBATION, seed=0)
    log_psi = copy_to_host(state.log_value(state.sampler_state.σ))
    state.variables = variables
    squared_phases = np.exp(2j * log_psi[log_psi.real > _MIN_PROBE_LOG_AMPLITUDE].imag)
    return bool(np.all(np.abs(squared_phases - squared_phases[:1]) < _PHASE_TOLERANCE))


def estimate_move_energy(hamiltonian: Operator) -> float:
    """Return the typical energy of a local excitation, whose inverse bounds the stable learning rate."""

    def split_rows(configurations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the diagonal elements, the off-diagonal moduli and the connected configurations."""
        connected, elements = map(np.asarray, hamiltonian.get_conn_padded(configurations))
        is_diagonal = (connected == configurations[:, None]).all(-1)
        return (elements.real * is_diagonal).sum(1), np.abs(elements * ~is_diagonal), connected

    configurations = np.asarray(hamiltonian.hilbert.random_state(jax.random.key(0), _MOVE_PROBE_COUNT))
    diagonal, hoppings, connected = split_rows(configurations)
    selected = (hoppings * np.random.default_rng(0).random(hoppings.shape)).argmax(1)
    changes = split_rows(connected[np.arange(len(selected)), selected])[0] - diagonal
    energy = np.sqrt(np.mean(changes**2)) + _BANDWIDTH_PER_HOPPING * hoppings.max()
    return float(energy) or float(diagonal.std()) or 1.0
