"""projdsl as a contender: one call of `project`, under its own SR driver and under NetKet's."""

import dataclasses
import functools
import statistics
import time

import jax
import netket as nk
import numpy as np

import projdsl
from projdsl.drivers.vmc_sr import VMC_SR
from projdsl.estimators.local_values import compute_local_values
from projdsl.execution import ExecutionConfig, use_execution_config
from projdsl.nn.variables import nest_variables
from projdsl.vqs.training_values import find_term_sampler
from speed import common, device_lock, measurements, problems, timing
from speed.common import PreparedData
from speed.problems import Problem, Variables
from speed.rows import Job

_DRIVERS = {"": VMC_SR, "NetKet's VMC_SR": nk.driver.VMC_SR}
_SAMPLED_SUM_LINE = "sampled sum"
_ADAPTATION_STEP_COUNT = 16
_TIMED_STEP_COUNT = 16
"""One period of the driver's measurements of its own Jacobian noise, which the mean time must include."""
_NOISE_STEP_COUNT = 3
_UNLIMITED_BYTES = 2**50
_SWEEP_BUDGET_SECONDS = 0.5


def _create_projected_state(
    job: Job, problem: Problem, variables: Variables, sample_terms: bool = False
) -> nk.vqs.VariationalState:
    bare = measurements.create_bare_state(job, problem, variables)
    return projdsl.project(bare, job.row.spec, G=problem.graph, sample_terms=sample_terms)


def _measure_sampled_sum(job: Job, problem: Problem, data: PreparedData) -> None:
    """Time steps with a sampled group sum, and compare their energies and updates with exact ones."""
    variables = problems.convert_to_variables(data.parameters)
    state = _create_projected_state(job, problem, variables, sample_terms=True)
    measurements.restart_chains(state, data.starts)
    timer, driver = measurements.StepTimer(state), measurements.create_driver(problem, state, VMC_SR)
    measurements.run_steps(driver, 2 if job.is_quick else _ADAPTATION_STEP_COUNT)
    term_sampler = find_term_sampler(state, problem.hamiltonian)
    steps, added_variances = [], []
    with device_lock.hold_exclusively():
        for _ in range(1 if job.is_quick else _TIMED_STEP_COUNT):
            steps.append(timer.time_step(driver))
            added_variances.append(term_sampler.added_variance)
    timing.report_results(
        _SAMPLED_SUM_LINE,
        default={key: statistics.mean(step[key] for step in steps) for key in steps[0]},
        added_variance=float(np.mean(added_variances)),
        term_counts=[term_sampler.energy_term_count, term_sampler.jacobian_term_count],
    )

    exact_state = _create_projected_state(job, problem, variables)
    exact_timer = measurements.StepTimer(exact_state)
    exact_driver = measurements.create_driver(problem, exact_state, VMC_SR)
    squared_errors, squared_norms = [], []
    for _ in range(_NOISE_STEP_COUNT):
        timer.time_step(driver)
        exact_timer.time_step(exact_driver, np.asarray(state.sampler_state.σ))
        update, exact_update = map(measurements.get_update, (driver, exact_driver))
        squared_errors.append(np.linalg.norm(update - exact_update) ** 2)
        squared_norms.append(np.linalg.norm(exact_update) ** 2)
    noise = float(sum(squared_errors) / sum(squared_norms))
    timing.report_results(_SAMPLED_SUM_LINE, update_noise=noise, is_finite=bool(np.isfinite(noise)))


def measure_contender(job: Job) -> None:
    """Report all lines of projdsl in the row of `job`."""
    problem, data = problems.build_problem(job), common.load_data(job)
    start_time = time.time()
    state = _create_projected_state(job, problem, problems.convert_to_variables(data.parameters))
    measurements.measure_state(job, problem, state, data, _DRIVERS, start_time)
    if job.row.samples_terms:
        _measure_sampled_sum(job, problem, data)


def sweep_tile_sizes(job: Job) -> None:
    """Report the time of the local energies on the accelerator's path, at each of `job.tile_rows`."""
    problem, data = problems.build_problem(job), common.load_data(job)
    pipeline = projdsl.compile(job.row.spec, hilbert=problem.hilbert, G=problem.graph)
    variables = nest_variables(problems.convert_to_variables(data.parameters), len(pipeline.plan.steps))
    arguments = (
        pipeline.wrap(problem.model),
        pipeline.plan.space,
        variables,
        data.starts,
        problem.hamiltonian,
    )

    def compute_energies(row_count: int) -> jax.Array:
        config = ExecutionConfig.for_accelerator(_UNLIMITED_BYTES)
        with use_execution_config(dataclasses.replace(config, max_tile_rows=row_count)):
            return compute_local_values(*arguments)

    deviations = [common.compute_deviation(compute_energies(rows), data.reference) for rows in job.tile_rows]
    timing.report_results(deviation=max(deviations))
    for row_count in job.tile_rows:
        seconds = timing.time_compiled_call(
            functools.partial(compute_energies, row_count), _SWEEP_BUDGET_SECONDS
        )
        timing.report_results(str(row_count), energies=seconds)
