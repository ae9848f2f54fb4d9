"""NetKet as a contender, with its two projection methods: `SymmExpSum` and `Representation.project`."""

import dataclasses
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np

from speed import common, measurements, problems, tuning
from speed.problems import Problem, Variables
from speed.rows import Job


class FlipAverage(nn.Module):
    """The average over the spin flip, which `SymmExpSum` cannot express as a permutation."""

    module: nn.Module

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(self.module(jnp.stack([x, -x])), axis=0) - np.log(2)


def _has_spin_flip(job: Job) -> bool:
    return "spinflip" in job.row.spec


def _project_with_symm_exp_sum(job: Job, problem: Problem, variables: Variables) -> nk.vqs.VariationalState:
    group = problem.graph.point_group() if job.contender.variant == "cosets" else problem.graph.space_group()
    model, parameters = nk.nn.blocks.SymmExpSum(problem.model, group), {"module": variables["params"]}
    if _has_spin_flip(job):
        model, parameters = FlipAverage(model), {"module": parameters}
    problem = dataclasses.replace(problem, model=model)
    return measurements.create_bare_state(job, problem, {"params": parameters})


def _compute_b1_characters(graph: nk.graph.Lattice) -> np.ndarray:
    """Return −1 for the point-group elements that map the x axis to the y axis, and 1 for the others."""
    images = graph.point_group().to_array()[:, graph.id_from_position([1, 0])]
    return np.where(graph.positions[images, 1] == 0, 1, -1)


def _project_with_representation(job: Job, problem: Problem, variables: Variables) -> nk.vqs.VariationalState:
    """Project on one factor of the group after another, which compiles far faster than the whole group."""
    graph, hilbert, is_odd = problem.graph, problem.hilbert, job.row.is_odd
    represent = nk.symmetry.canonical_representation
    point_characters = _compute_b1_characters(graph) if is_odd else 1
    factors = [(represent(hilbert, graph.point_group(), warn=False), point_characters)]
    if job.contender.variant != "cosets":
        factors += [(represent(hilbert, graph.translation_group(axis), warn=False), 1) for axis in (0, 1)]
    if _has_spin_flip(job):
        factors.append((nk.symmetry.spin_flip_representation(hilbert), [1, -1] if is_odd else 1))
    state = measurements.create_bare_state(job, problem, variables)
    for representation, characters in factors:
        (index,) = np.flatnonzero(np.isclose(representation.group.character_table(), characters).all(axis=1))
        state = representation.project(state, int(index))
    return state


_METHODS = {"SymmExpSum": _project_with_symm_exp_sum, "Representation": _project_with_representation}


def _list_methods(job: Job) -> list[str]:
    if job.contender.variant in _METHODS:
        return [job.contender.variant]
    return ["Representation"] if job.system.electron_count else list(_METHODS)  # SymmExpSum has no signs


def measure_contender(job: Job) -> None:
    """Report NetKet's line in the row of `job`. Tuning includes its packed kernel."""
    problem, data = problems.build_problem(job), common.load_data(job)
    variables = problems.convert_to_variables(data.parameters)
    nk.config.netket_experimental_packed_kernel = job.is_tuned
    if job.is_tuned:
        states = {name: _METHODS[name](job, problem, variables) for name in _list_methods(job)}
        is_coset_sum = job.contender.variant == "cosets"
        term_count = len(problem.graph.point_group()) if is_coset_sum else job.row.term_count
        state = tuning.tune_state(job, states, data.starts, term_count)
    else:
        state = _METHODS[_list_methods(job)[0]](job, problem, variables)
    measurements.measure_state(job, problem, state, data, measurements.NETKET_DRIVER, time.time())
