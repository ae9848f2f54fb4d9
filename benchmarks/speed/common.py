"""What all contenders share, in JAX alone: the prepared data, the fermionic networks and the timing loop."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from speed import timing
from speed.rows import SWEEP_FACTORS, Job

type Parameters = dict[str, jax.Array]
"""Arrays by their path in the Flax parameter tree, joined with slashes."""

HUBBARD_U = 8.0
_STEP_BUDGET_SECONDS = 2
_PARAMETER_PREFIX = "params/"


class PreparedData(NamedTuple):
    """Configurations in equilibrium, projdsl's values at them, and the parameters of the network."""

    starts: np.ndarray
    reference: np.ndarray
    parameters: Parameters


def save_data(job: Job, data: PreparedData) -> None:
    """Write `data` to the cache directory of `job`."""
    parameters = {_PARAMETER_PREFIX + path: array for path, array in data.parameters.items()}
    np.savez(job.get_cache_path(".npz"), starts=data.starts, reference=data.reference, **parameters)


def load_data(job: Job) -> PreparedData:
    """Read the prepared data of the row, truncated to the samples of the contender."""
    arrays = dict(np.load(job.get_cache_path(".npz")))
    starts, reference = arrays.pop("starts"), arrays.pop("reference")
    if job.row.kind == "sampled":
        starts, reference = starts[: job.sample_count], reference[: job.sample_count]
    parameters = {key.removeprefix(_PARAMETER_PREFIX): jnp.asarray(array) for key, array in arrays.items()}
    return PreparedData(starts, reference, parameters)


def compute_deviation(values: Any, reference: np.ndarray) -> float:
    """Return the mean distance of `values` from `reference`, relative to the mean modulus of `reference`."""
    return float(abs(np.ravel(values) - reference.ravel()).mean() / abs(reference).mean())


def compute_log_jastrow(parameters: Parameters, occupations: jax.Array) -> jax.Array:
    """Return the exponent of the Jastrow factor at one configuration."""
    x = 2 * occupations.astype(jnp.float32) - 1
    return -x @ parameters["jastrow"] @ x / 2


def evaluate_slater(parameters: Parameters, occupations: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the sign and log-modulus of `SlaterBackflow` or `JastrowSlater`, written as a user would."""
    x = 2 * occupations.astype(jnp.float32) - 1
    matrices = []
    for spin, occupied in enumerate(occupations.reshape(2, -1)):
        orbitals = parameters["orbitals"][spin, 0]
        if "backflow/output" in parameters:
            hidden = parameters["backflow/kernel_0"][spin] @ x + parameters["backflow/bias_0"][spin]
            orbitals += parameters["backflow/output"][spin, 0] @ jax.nn.relu(hidden)
        matrices.append(orbitals[occupied.nonzero(size=orbitals.shape[1])[0]])
    sign, log_modulus = jnp.linalg.slogdet(jnp.stack(matrices))
    return sign.prod(), log_modulus.sum() + compute_log_jastrow(parameters, occupations)


def list_chunk_sizes(job: Job, term_count: int) -> list[int]:
    """Return the chunk sizes to try: powers of two whose chunks have about 2¹⁰ to 2¹⁴ passes on a CPU."""
    exponents = (8, 10, 12, 14) if job.is_thorough else (10, 12, 14)
    if job.is_quick:
        exponents = (9,)
    elif not timing.is_on_cpu():
        exponents = (14, 16, 18, 20, 22) if job.is_thorough else (16, 18, 20)
    return sorted({1 << max(0, exponent - term_count.bit_length() + 1) for exponent in exponents})


def report_first_result(start_time: float, **results: Any) -> None:
    """Report `results` with the compile time and the total time since `start_time`."""
    times = {"compile": timing.get_compile_seconds(start_time), "first": time.time() - start_time}
    timing.report_results(**times, **results)


def time_sweeps(
    job: Job, line: str, run_step: Callable[[], timing.Times], set_sweep: Callable[[int], None]
) -> None:
    """Report the times of the compiled `run_step` at each sweep, which `set_sweep(factor)` selects."""
    for sweep in job.sweeps:
        set_sweep(SWEEP_FACTORS[sweep])
        times = timing.compute_median_times(run_step, 0 if job.is_quick else _STEP_BUDGET_SECONDS)
        timing.report_results(line, **{sweep: times})
