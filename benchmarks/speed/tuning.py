"""The choice of projection method and chunk sizes for a NetKet-style peer, from short probes."""

from collections.abc import Mapping

import netket as nk
import numpy as np

from speed import common, measurements, timing
from speed.rows import Job

_PROBE_PASS_COUNT = 2**14
_SAMPLER_PROBE_MOVES = 3


def _time_amplitude(state: nk.vqs.VariationalState, starts: np.ndarray, term_count: int, size: int) -> float:
    """Return the seconds for one amplitude in chunks of `size`. Amplitudes dominate every part of a step."""
    row_count = size * max(2, _PROBE_PASS_COUNT // (term_count * size))
    x = np.resize(starts, (row_count, starts.shape[1]))
    return timing.probe_call(measurements.bind_amplitudes(state, x, size)) / row_count


def _select_sampler_chunk(job: Job, state: nk.vqs.MCState, starts: np.ndarray, size: int) -> int | None:
    """Return `size` if it splits the chains. A thorough run also tries 4 × `size` and no chunks."""
    sizes = [size for size in (size, 4 * size) if size < job.sample_count and job.sample_count % size == 0]
    if not sizes or not job.is_thorough:
        return next(iter(sizes), None)
    sampler = state.sampler

    def time_sampling(chunk_size: int | None) -> float:
        measurements.restart_chains(state, starts, chunk_size=chunk_size, sweep_size=_SAMPLER_PROBE_MOVES)
        return timing.probe_call(state.sample)

    best_size = min([None, *sizes], key=time_sampling)
    state.sampler = sampler
    return best_size


def tune_state(
    job: Job, states: Mapping[str, nk.vqs.VariationalState], starts: np.ndarray, term_count: int
) -> nk.vqs.VariationalState:
    """Return the fastest of `states`, which are named by method, with its chunk sizes set and reported."""
    times = {
        (method, size): _time_amplitude(state, starts, term_count, size)
        for method, state in states.items()
        for size in common.list_chunk_sizes(job, term_count)
    }
    method, size = min(times, key=times.__getitem__)
    state = states[method]
    sampler_chunk = _select_sampler_chunk(job, state, starts, size) if job.row.kind == "sampled" else None
    if sampler_chunk:
        state.sampler = state.sampler.replace(chunk_size=sampler_chunk)
    state.chunk_size = size
    timing.report_results(
        settings={"method": method, "chunk": size, "sampler_chunk": sampler_chunk},
        probes={f"{method} {size}": seconds for (method, size), seconds in times.items()},
    )
    return state
