"""A row's trained parameters and equilibrated chains, and the autocorrelation time of each sampler."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
from flax.traverse_util import flatten_dict

import projdsl
from projdsl.drivers.vmc_sr import VMC_SR
from projdsl.models.initialization import mean_field_start
from projdsl.vqs.projection import accelerate_state
from speed import common, measurements, problems, timing
from speed.problems import Problem, Variables
from speed.rows import SWEEP_FACTORS, Job

type ChainSummary = dict[str, float]

_TRAINING_STEP_COUNT = 40
_TRAINING_SAMPLE_COUNT = 128
_TRAINING_DIAG_SHIFT = 0.01
_MAX_STEP_NORM = 0.3
_ORBITAL_NOISE = 0.002
_BURN_IN_SWEEPS = 8
"""In addition to those of `project`."""
_DECORRELATION_SWEEPS = 5
_QUICK_RECORD_SHAPE = (4, 4)


class QuantaxRule(nk.sampler.rules.MetropolisRule):
    """The proposal of Quantax's `ParticleHop` and `SpinExchange`: a particle swaps with any neighbour."""

    neighbours: jax.Array

    def __init__(self, graph: nk.graph.Lattice) -> None:
        sites = np.array(graph.adjacency_list())
        self.neighbours = jnp.concatenate([sites, sites + graph.n_nodes])

    def transition(self, sampler, machine, parameters, state, key, σ):
        particle_key, direction_key = jax.random.split(key)
        chains = jnp.arange(len(σ))
        source = jnp.argmax((σ > 0) * jax.random.uniform(particle_key, σ.shape), axis=1)
        direction = jax.random.randint(direction_key, (len(σ),), 0, self.neighbours.shape[1])
        target = self.neighbours[source, direction]
        return σ.at[chains, source].set(σ[chains, target]).at[chains, target].set(1), None


def _train_bare_network(job: Job, problem: Problem) -> Variables:
    """Return parameters after a short unprojected training, since flat amplitudes would accept every move."""
    variables = None
    if job.system.electron_count:
        # Symmetric orbitals give singular matrices, at which the peers' slogdet has no gradient.
        rng, mean_field = np.random.default_rng(0), mean_field_start(problem.model, problem.hamiltonian)
        variables = jax.tree.map(
            lambda leaf: leaf + rng.normal(0, _ORBITAL_NOISE, leaf.shape).astype(leaf.dtype), mean_field
        )
    state = problem.create_state(variables, _TRAINING_SAMPLE_COUNT)
    if job.row.kind != "sampled":
        return state.variables
    state = accelerate_state(state)
    state.sample(chain_length=1, n_discard_per_chain=_BURN_IN_SWEEPS)
    optimiser = optax.chain(optax.sgd(job.row.learning_rate), optax.clip_by_global_norm(_MAX_STEP_NORM))
    driver = measurements.create_driver(problem, state, VMC_SR, optimiser, _TRAINING_DIAG_SHIFT)
    measurements.run_steps(driver, 1 if job.is_quick else _TRAINING_STEP_COUNT)
    timing.report_results(
        bare_acceptance=float(state.sampler_state.acceptance),
        bare_energy=float(measurements.get_energy(driver).real),
    )
    return state.variables


def _estimate_autocorrelation_time(energies: np.ndarray, stride: int) -> tuple[float, float]:
    """Return τ = 1 + 2 Σ ρ(t) at `stride`, summed up to the first negative ρ, and its jackknife error."""
    centred = energies - energies.mean()
    length = centred.shape[1]
    lags = range(0, length // 2 + 1, stride)
    products = np.array([(centred[:, lag:] * centred[:, : length - lag]).mean(axis=1) for lag in lags])
    products = products[: np.argmin(np.append(products.mean(axis=1), 0) > 0)]
    leave_one_out = products.sum(axis=1, keepdims=True) - products
    times = 2 * leave_one_out.sum(axis=0) / leave_one_out[0] - 1
    return float(times.mean()), float(times.std() * np.sqrt(len(times) - 1))


def _summarise_chains(energies: np.ndarray, stride: int = 1) -> ChainSummary:
    tau, tau_error = _estimate_autocorrelation_time(energies, stride)
    error = energies.mean(axis=1).std(ddof=1) / np.sqrt(len(energies))
    return {"tau": tau, "tau_error": tau_error, "energy": energies.mean(), "error": error}


def _compute_local_energies(state: nk.vqs.MCState, problem: Problem) -> np.ndarray:
    return np.asarray(measurements.get_values(state.local_estimators(problem.hamiltonian)))[:, 0]


def _record_energies(state: nk.vqs.MCState, problem: Problem, length: int) -> np.ndarray:
    """Return the local energies of the next `length` samples of each chain, with shape (chain, sample)."""
    columns = []
    for _ in range(length):
        state.reset()
        columns.append(_compute_local_energies(state, problem).real)
    return np.stack(columns, axis=1).astype(float)


def _record_autocorrelation(job: Job, problem: Problem, state: nk.vqs.MCState, length: int) -> None:
    """Report τ and the mean energy for each package's sampler, and the variance of the local energy."""
    starts, hilbert = np.asarray(state.sampler_state.σ), problem.hilbert
    records, summaries = [], {"projdsl": {}}
    for sweep in job.sweeps:
        measurements.restart_chains(state, starts, sweep_size=SWEEP_FACTORS[sweep] * hilbert.size)
        records.append(_record_energies(state, problem, length))
        summaries["projdsl"][sweep] = _summarise_chains(records[-1])
    timing.report_results(orbit_acceptance=float(state.sampler_state.orbit_acceptance))
    peers = {contender.package for contender in job.row.contenders} - {"projdsl"}
    records_peers = job.is_thorough or not (job.row.is_peer_tau_slow or job.is_quick)
    for package in sorted(peers) if records_peers else []:
        rule = QuantaxRule(problem.graph) if package == "quantax" else problem.rule
        state.sampler = nk.sampler.MetropolisSampler(hilbert, rule, n_chains=len(starts))
        measurements.restart_chains(state, starts)
        records.append(_record_energies(state, problem, length))
        summaries[package] = {
            sweep: _summarise_chains(records[-1], SWEEP_FACTORS[sweep]) for sweep in job.sweeps
        }
    timing.report_results(chains=summaries, variance=np.var(records))


def _prepare_chains(job: Job, problem: Problem, variables: Variables) -> tuple[np.ndarray, np.ndarray]:
    """Return equilibrium samples and their local energies."""
    chain_count, length = _QUICK_RECORD_SHAPE if job.is_quick else job.row.record_shape
    state = projdsl.project(
        problem.create_state(variables, chain_count * job.scale), job.row.spec, G=problem.graph
    )
    starts, energies = [], []
    while len(starts) * state.n_samples < job.row_sample_count:
        for _ in range(_DECORRELATION_SWEEPS if starts else _BURN_IN_SWEEPS):
            state.sample()
        starts.append(np.asarray(state.samples[:, 0]))
        energies.append(_compute_local_energies(state, problem))
    _record_autocorrelation(job, problem, state, length)
    return np.concatenate(starts)[: job.row_sample_count], np.concatenate(energies)[: job.row_sample_count]


def prepare_row(job: Job) -> None:
    """Write the prepared data of the row of `job` to its cache directory, and report its statistics."""
    problem, kind = problems.build_problem(job), job.row.kind
    variables = _train_bare_network(job, problem)
    if kind == "sampled":
        starts, reference = _prepare_chains(job, problem, variables)
    else:
        starts = problem.hilbert.random_state(
            jax.random.key(0), job.row_sample_count or _TRAINING_SAMPLE_COUNT
        )
        reference = np.zeros(0)
    if kind == "summed":
        bare = measurements.create_bare_state(job, problem, variables)
        reference = projdsl.project(bare, job.row.spec, G=problem.graph).expect(problem.hamiltonian).mean
    if kind == "amplitudes":
        model = projdsl.wrap(problem.model, job.row.spec, hilbert=problem.hilbert, G=problem.graph)
        reference = jax.jit(model.apply)({"params": {"base": {"base": variables["params"]}}}, starts)
    common.save_data(job, common.PreparedData(starts, reference, flatten_dict(variables["params"], sep="/")))
