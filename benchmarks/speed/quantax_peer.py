"""Quantax as a contender, with its own sampler and SR, and its low-rank updates for Jastrow-Slater."""

import functools
import time
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import quantax as qtx

from speed import common, timing
from speed.common import Parameters
from speed.rows import Job

_PROBE_MOVES = 4


class Backflow(eqx.Module):
    parameters: Parameters

    def __call__(self, spins: jax.Array) -> qtx.utils.LogArray:
        return qtx.utils.LogArray(*common.evaluate_slater(self.parameters, spins > 0))


class JastrowFactor(eqx.Module):
    parameters: Parameters

    def __call__(self, spins: jax.Array) -> qtx.utils.LogArray:
        return qtx.nn.exp_by_log(common.compute_log_jastrow(self.parameters, spins > 0))


class ComplexRBM(eqx.Module):
    """NetKet's `RBM`, in the form of Quantax's `RBM_Dense` with a visible bias."""

    parameters: Parameters
    holomorphic: bool = True

    def __call__(self, spins: jax.Array) -> qtx.utils.LogArray:
        angles = spins @ self.parameters["Dense/kernel"] + self.parameters["Dense/bias"]
        visible = qtx.nn.exp_by_log(spins @ self.parameters["visible_bias"])
        return qtx.nn.prod_by_log(jnp.cosh(angles)) * visible


def _build_model(job: Job, parameters: Parameters) -> eqx.Module:
    match job.system.network:
        case "backflow":
            return Backflow(parameters)
        case "jastrow_slater":
            determinant = qtx.model.GeneralDet(jax.scipy.linalg.block_diag(*parameters["orbitals"][:, 0]))
            return qtx.model.GeneralJastrow(JastrowFactor({"jastrow": parameters["jastrow"]}), determinant)
    return ComplexRBM(parameters)


def _build_system(job: Job) -> tuple[qtx.operator.Operator, qtx.symmetry.Symmetry, type]:
    """Define Quantax's global lattice, and return the Hamiltonian, the symmetry and the sampler class."""
    system, is_odd = job.system, job.row.is_odd
    if system.electron_count:
        counts = (system.electron_count,) * 2
        qtx.sites.Grid(system.extent, particle_type="spinful_fermion", Nparticles=counts)
        hamiltonian, sampler_class = qtx.operator.Hubbard(U=common.HUBBARD_U), qtx.sampler.ParticleHop
    else:
        qtx.set_default_dtype(jnp.complex128)
        qtx.sites.Grid(system.extent, Nparticles=(system.extent[0] * system.extent[1] // 2,) * 2)
        hamiltonian = qtx.operator.Heisenberg(J=list(system.couplings), n_neighbor=[1, 2], msr=True)
        sampler_class = qtx.sampler.SpinExchange
    if system.extent[0] == system.extent[1]:
        point_group = qtx.symmetry.C4v(repr="B1" if is_odd else "A1")
    else:
        point_group = qtx.symmetry.Flip(0) @ qtx.symmetry.Flip(1)
    symmetry = qtx.symmetry.TransND() @ point_group @ qtx.symmetry.SpinInverse(-1 if is_odd else 1)
    return hamiltonian, symmetry, sampler_class


class _StepTimer:
    """Times sampling and local energies within one SR step of rate zero."""

    def __init__(
        self, state: qtx.state.Variational, sampler: Any, hamiltonian: qtx.operator.Operator
    ) -> None:
        self._state, self._sampler = state, sampler
        self._optimiser = qtx.optimizer.SR(state, hamiltonian)
        self._compute_energies, hamiltonian.Oloc = hamiltonian.Oloc, self._time_energies
        self._times: timing.Times = {}
        self._move_count = 1  # enough to compile the sampler

    def set_sweep(self, factor: int) -> None:
        self._move_count = factor * self._state.Nmodes

    def _time_energies(self, *arguments: Any) -> jax.Array:
        self._times["energies"], values = timing.time_call(lambda: self._compute_energies(*arguments))
        return values

    def _draw_samples(self) -> jax.Array:
        self._samples = self._sampler.sweep(self._move_count)
        return self._samples.spins

    def _update_state(self) -> eqx.Module:
        self._state.update(0 * self._optimiser.get_step(self._samples))
        return self._state.model

    def time_step(self) -> timing.Times:
        self._times = {}
        sampling = timing.time_call(self._draw_samples)[0]
        step = sampling + timing.time_call(self._update_state)[0]
        return self._times | {"sampling": sampling, "step": step}


def measure_contender(job: Job) -> None:
    """Report Quantax's line in the row of `job`."""
    hamiltonian, symmetry, sampler_class = _build_system(job)
    data = common.load_data(job)
    model, starts = (
        _build_model(job, data.parameters),
        jnp.asarray(np.where(data.starts > 0, 1, -1), jnp.int8),
    )

    @functools.cache
    def create_sampler(chunk_size: int | None) -> Any:
        state = qtx.state.Variational(model, symm=symmetry, max_parallel=chunk_size)
        return sampler_class(state, job.sample_count, thermal_steps=0, initial_spins=starts)

    def time_probe(chunk_size: int) -> float:
        """Time a few moves, and as many amplitudes in the Python loop over chunks that `Oloc` uses."""
        sampler, x = create_sampler(chunk_size), jnp.tile(starts, (_PROBE_MOVES, 1))
        return timing.probe_call(lambda: (sampler.sweep(_PROBE_MOVES).spins, sampler.state(x)))

    chunk_size = None
    if job.is_tuned:
        # Quantax pads the chains to a whole chunk.
        sizes = {min(size, job.sample_count) for size in common.list_chunk_sizes(job, job.row.term_count)}
        times = {size: time_probe(size) for size in sizes}
        chunk_size = min(times, key=times.__getitem__)
        timing.report_results(settings={"max_parallel": chunk_size}, probes=times)

    start_time, sampler = time.time(), create_sampler(chunk_size)
    checked = slice(max(chunk_size or 0, 2))
    deviation = common.compute_deviation(
        hamiltonian.Oloc(sampler.state, starts[checked]), data.reference[checked]
    )
    timer = _StepTimer(sampler.state, sampler, hamiltonian)
    timer.time_step()
    common.report_first_result(start_time, deviation=deviation)
    common.time_sweeps(job, "", timer.time_step, timer.set_sweep)
