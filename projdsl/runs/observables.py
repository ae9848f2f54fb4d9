"""Measurement of observables in a NetKet state, in the form that result.json holds."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Real
from netket.vqs import VariationalState

from projdsl.errors import LimitError, RunError
from projdsl.estimators.observables import WaveFunction, sample_observables, sum_observables
from projdsl.language import System
from projdsl.language.builtins.observables import build_observable
from projdsl.plan.observables import Observable
from projdsl.runs.distributed import copy_to_host
from projdsl.runs.state_variables import get_subspace
from projdsl.runs.statistics import estimate_mean

if TYPE_CHECKING:
    from projdsl.exact import ExactVector

type ObservableResult = dict[str, Any]

_BATCH_SIZE = 1024
_EXACT_SAMPLER_GROUP_COUNT = 16


def make_wave_function(state: VariationalState, max_batch_size: int = _BATCH_SIZE) -> WaveFunction:
    """Wrap a state for evaluation on the host.

    Args:
        state: The state. Its parameters are read at each evaluation.
        max_batch_size: Shorter inputs are padded to this length, or to 1,024 if that is less.

    Returns:
        The amplitudes of `state`.
    """
    batch_size = min(max_batch_size, _BATCH_SIZE)
    batch_size += -batch_size % jax.device_count()
    return WaveFunction(lambda x: copy_to_host(state.log_value(x)), get_subspace(state), batch_size)


def _convert_eigenvector(vector: "ExactVector") -> WaveFunction:
    def compute_log_values(x: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(vector.amplitudes(x).astype(complex))

    return WaveFunction(compute_log_values, vector.basis.subspace, _BATCH_SIZE)


def measure_observables(
    observables: Mapping[str, Observable],
    state: VariationalState,
    samples: Real[np.ndarray, "chains length modes"],
    include_sum: bool,
    notes: list[str],
    eigenvector: "ExactVector | None" = None,
) -> dict[str, ObservableResult]:
    """Measure observables on existing samples.

    Args:
        observables: The observables, by name.
        state: The state that `samples` were drawn from.
        samples: The configurations.
        include_sum: Whether to add the exact sum over all configurations, as `summed`.
        notes: Receives a note if the state is too large for the exact sum.
        eigenvector: An exact vector, whose values are added as `exact` together with `summed`.

    Returns:
        For each name, `mean` and `error` as numbers or nested lists.

    Raises:
        RunError: If a value is not finite.
    """
    psi = make_wave_function(state)
    results = {}
    for name, estimates in sample_observables(observables, psi, samples).items():
        results[name] = _format_values(name, observables[name], *estimate_mean(estimates))
        if np.iscomplexobj(estimates):
            results[name]["error"] = estimate_mean(estimates.real)[1].tolist()
            results[name]["imaginary_error"] = estimate_mean(estimates.imag)[1].tolist()
    summed_functions = {"summed": psi} if include_sum else {}
    if include_sum and eigenvector is not None:
        summed_functions["exact"] = _convert_eigenvector(eigenvector)
    try:
        for key, function in summed_functions.items():
            for name, values in sum_observables(observables, function).items():
                results[name][key] = values.real.tolist()
    except LimitError as error:
        notes.append(f"No exact sum of the observables: {error.message}.")
    return results


def measure_observable(state: VariationalState, text: str, system: System) -> ObservableResult:
    """Measure one observable on the current samples of a state, or exactly if it has no sampler.

    Args:
        state: An `MCState` or a `FullSumState`, projected or not.
        text: The observable's expression, such as "total_spin".
        system: The system of `state`.

    Returns:
        `mean` and `error` as numbers or nested lists, and `momenta` for a structure factor.

    Raises:
        SpecError: If the observable is unknown or does not apply, or the state is too large to sum.
    """
    observables = {text: build_observable(text, system)}
    if hasattr(state, "sampler"):
        samples = copy_to_host(state.samples)
        if len(samples) == 1:  # an exact sampler has one chain of independent samples
            samples = np.stack(np.split(samples[0], math.gcd(samples.shape[1], _EXACT_SAMPLER_GROUP_COUNT)))
        return measure_observables(observables, state, samples, False, [])[text]
    values = sum_observables(observables, make_wave_function(state))[text]
    return _format_values(text, observables[text], values, np.zeros(values.shape))


def _format_values(
    name: str, observable: Observable, mean: np.ndarray, error: np.ndarray
) -> ObservableResult:
    if not np.isfinite(mean).all():
        raise RunError(
            f"{name} is not finite", None, 'Check the model for overflow, or set precision = "double".'
        )
    result = {"mean": mean.real.tolist(), "error": error.tolist()}
    if np.iscomplexobj(mean):
        result["imaginary_mean"] = mean.imag.tolist()
    if observable.momenta is not None:
        result["momenta"] = observable.momenta.tolist()
    return result
