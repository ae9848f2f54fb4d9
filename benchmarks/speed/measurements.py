"""Measurements of a NetKet-style state. projdsl and the peers use the same code."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from speed import common, timing
from speed.common import PreparedData
from speed.problems import Problem, Variables
from speed.rows import Job

type State = nk.vqs.VariationalState
type DriverClasses = Mapping[str, type]
"""`VMC_SR` classes by the name of their table line."""

NETKET_DRIVER = {"": nk.driver.VMC_SR}
_DIAG_SHIFT = 1e-3
_MAX_CHAIN_COUNT = 16
_BUDGET_SECONDS = 1


def create_driver(
    problem: Problem,
    state: State,
    driver_class: type,
    optimiser: optax.GradientTransformation | None = None,
    diag_shift: float = _DIAG_SHIFT,
) -> nk.driver.VMC_SR:
    """Return an SR driver. With the default rate of zero, a step does all its work and changes nothing."""
    return driver_class(
        problem.hamiltonian,
        optimiser or optax.chain(optax.zero_nans(), optax.sgd(0.0)),
        variational_state=state,
        diag_shift=diag_shift,
        mode=problem.mode,
        use_ntk=hasattr(state, "sampler"),
        on_the_fly=False,
    )


def run_steps(driver: nk.driver.AbstractVariationalDriver, step_count: int = 1) -> Variables:
    """Run `driver` and return the new parameters."""
    driver.run(step_count, out=None, show_progress=False)
    return driver.state.parameters


def restart_chains(state: nk.vqs.MCState, starts: np.ndarray, **settings: Any) -> None:
    """Apply `settings` to the sampler of `state`, and move its chains to `starts`."""
    if any(getattr(state.sampler, name) != value for name, value in settings.items()):
        state.sampler = state.sampler.replace(**settings)
    state.sampler_state = state.sampler_state.replace(σ=jnp.asarray(starts, state.sampler.dtype))


def force_samples(state: nk.vqs.MCState, samples: np.ndarray) -> jax.Array:
    """Make `samples`, one for each chain, the cached samples of `state`."""
    state._samples = jnp.asarray(samples, state.sampler.dtype)[:, None]
    return state._samples


def get_values(estimators: Any) -> jax.Array:
    """Return the array of a result of `local_estimators`, which NetKet 3.21 returns directly."""
    return estimators if isinstance(estimators, jax.Array) else estimators.data


class StepTimer:
    """Times sampling and local energies inside a driver's step, so that neither is run twice.

    Attributes:
        local_energies: The last result of `state.local_estimators`.
    """

    def __init__(self, state: nk.vqs.MCState) -> None:
        self._state, self._sample, self._estimate = state, state.sample, state.local_estimators
        state.sample, state.local_estimators = self._time_sampling, self._time_estimators
        self._times: timing.Times = {}
        self._forced_samples: np.ndarray | None = None
        self.local_energies: jax.Array | None = None

    def _time_sampling(self, **options: Any) -> jax.Array:
        self._times["sampling"], samples = timing.time_call(lambda: self._sample(**options))
        return samples if self._forced_samples is None else force_samples(self._state, self._forced_samples)

    def _time_estimators(self, operator: nk.operator.AbstractOperator, **options: Any) -> Any:
        jax.block_until_ready(self._state.samples)
        self._times["energies"], estimators = timing.time_call(lambda: self._estimate(operator, **options))
        self.local_energies = get_values(estimators)
        return estimators

    def time_step(self, driver: nk.driver.VMC_SR, forced_samples: np.ndarray | None = None) -> timing.Times:
        """Return the times of one step of `driver`, whose samples are replaced by any `forced_samples`."""
        self._times, self._forced_samples = {}, forced_samples
        self._times["step"] = timing.time_call(lambda: run_steps(driver))[0]
        return self._times


def get_energy(driver: nk.driver.VMC_SR) -> jax.Array:
    """Return the mean energy of the last step of `driver`."""
    return driver._loss_stats.mean


def get_update(driver: nk.driver.VMC_SR) -> np.ndarray:
    """Return the last update direction of `driver` as one vector."""
    return np.asarray(ravel_pytree(driver._dp)[0])


def _measure_sampled(
    job: Job, problem: Problem, state: State, data: PreparedData, drivers: DriverClasses, start_time: float
) -> None:
    def set_sweep(factor: int) -> None:
        restart_chains(state, data.starts, sweep_size=factor * state.hilbert.size)

    timer = StepTimer(state)
    for index, (line, driver_class) in enumerate(drivers.items()):
        set_sweep(1)
        driver = create_driver(problem, state, driver_class)
        timer.time_step(driver, data.starts)
        if index == 0:
            if timer.local_energies is None:
                force_samples(state, data.starts)
                state.local_estimators(problem.hamiltonian)
            deviation = common.compute_deviation(timer.local_energies, data.reference)
            common.report_first_result(start_time, deviation=deviation)
        common.time_sweeps(job, line, lambda driver=driver: timer.time_step(driver), set_sweep)
        timing.report_results(line, is_finite=bool(np.isfinite(get_update(driver)).all()))


def _time_steps(job: Job, driver: nk.driver.AbstractVariationalDriver) -> float:
    run_steps(driver)
    return timing.time_compiled_call(lambda: run_steps(driver), 0 if job.is_quick else _BUDGET_SECONDS)


def _measure_summed(
    job: Job, problem: Problem, state: State, data: PreparedData, drivers: DriverClasses, start_time: float
) -> None:
    for index, (line, driver_class) in enumerate(drivers.items()):
        driver = create_driver(problem, state, driver_class)
        if index == 0:
            run_steps(driver)
            deviation = common.compute_deviation(get_energy(driver), data.reference)
            common.report_first_result(start_time, deviation=deviation)
        timing.report_results(line, sr_step=_time_steps(job, driver))
    plain_driver = nk.driver.VMC(problem.hamiltonian, optax.sgd(0.0), variational_state=state)
    timing.report_results(line, vmc_step=_time_steps(job, plain_driver))


def bind_amplitudes(state: State, x: np.ndarray, chunk_size: int | None) -> Callable[[], jax.Array]:
    """Return a compiled function that evaluates log ψ of `state` at `x`, in chunks of `chunk_size`."""
    apply = jax.jit(nk.jax.apply_chunked(state._apply_fun, in_axes=(None, 0), chunk_size=chunk_size))
    variables, x = state.variables, jnp.asarray(x)
    return lambda: apply(variables, x)


def _measure_amplitudes(
    job: Job, problem: Problem, state: State, data: PreparedData, drivers: DriverClasses, start_time: float
) -> None:
    compute_logs = bind_amplitudes(state, data.starts, state.chunk_size)
    deviation = common.compute_deviation(np.exp(compute_logs()), np.exp(data.reference))
    common.report_first_result(start_time, deviation=deviation)
    budget_seconds = 0 if job.is_quick else _BUDGET_SECONDS
    timing.report_results("", amplitudes=timing.time_compiled_call(compute_logs, budget_seconds))


def _measure_memory(
    job: Job, problem: Problem, state: State, data: PreparedData, drivers: DriverClasses, start_time: float
) -> None:
    if job.contender.package != "projdsl":  # a peer would sample for minutes before it allocates
        force_samples(state, data.starts)
    seconds, (energy, _) = timing.time_call(lambda: state.expect_and_grad(problem.hamiltonian))
    common.report_first_result(start_time, energy=float(energy.mean.real))
    timing.report_results("", expect_and_grad=seconds)


def create_bare_state(job: Job, problem: Problem, variables: Variables) -> State:
    """Return the unprojected state that the row of `job` measures."""
    match job.row.kind:
        case "summed":
            return nk.vqs.FullSumState(problem.hilbert, problem.model, variables=variables)
        case "sampled":
            return problem.create_state(variables, job.sample_count)
    chain_count = min(_MAX_CHAIN_COUNT, job.sample_count)
    sampler = nk.sampler.MetropolisSampler(problem.hilbert, problem.rule, n_chains=chain_count)
    settings = {"n_samples": job.sample_count, "sampler_seed": 1}
    return nk.vqs.MCState(sampler, problem.model, variables=variables, **settings)


def measure_state(
    job: Job, problem: Problem, state: State, data: PreparedData, drivers: DriverClasses, start_time: float
) -> None:
    """Report the measurements of the row of `job` on the projected `state`, created after `start_time`."""
    measure = {
        "sampled": _measure_sampled,
        "summed": _measure_summed,
        "amplitudes": _measure_amplitudes,
        "memory": _measure_memory,
    }[job.row.kind]
    measure(job, problem, state, data, drivers, start_time)
