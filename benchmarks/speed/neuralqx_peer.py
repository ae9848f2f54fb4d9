"""neuraLQX as a contender: its no-vacuum and group projectors on its own `MCState`."""

import itertools
import time

from neuralqx.nn.projectors import group_projector, vacuum
from neuralqx.vqs import MCState

from speed import common, measurements, problems, tuning
from speed.problems import K5_EDGES, U1_COPY_COUNT
from speed.rows import Job


def _list_edge_permutations() -> list[list[int]]:
    """Return S5 acting on the modes. The permutations that neuraLQX derives from its K5 are not a group."""
    return [
        [
            copy * len(K5_EDGES) + K5_EDGES.index(tuple(sorted((image[u], image[v]))))
            for copy in range(U1_COPY_COUNT)
            for u, v in K5_EDGES
        ]
        for image in itertools.permutations(range(5))
    ]


def measure_contender(job: Job) -> None:
    """Report neuraLQX's line in the row of `job`."""
    problem, data = problems.build_problem(job), common.load_data(job)
    state = problem.create_state(problems.convert_to_variables(data.parameters), job.sample_count, MCState)
    state = state.project(vacuum.wrap_model)
    state = state.project(group_projector.wrap_model, index_perms=_list_edge_permutations())
    if job.is_tuned:
        state = tuning.tune_state(job, {"group_projector": state}, data.starts, job.row.term_count)
    measurements.measure_state(job, problem, state, data, measurements.NETKET_DRIVER, time.time())
