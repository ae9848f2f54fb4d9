"""Timers that exclude JAX's compilation, and the messages from a worker to the suite."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

from speed import device_lock

type Times = dict[str, float]

_MAX_RUN_COUNT = 15
_PROBE_SECONDS = 0.1

_compilation_spans: list[tuple[float, float]] = []


def _record_span(event: str, start: float, end: float, **_: Any) -> None:
    if event.startswith("/jax/core/compile/"):
        _compilation_spans.append((start, end))


jax.monitoring.register_event_time_span_listener(_record_span)


def get_compile_seconds(start_time: float) -> float:
    """Return the time spent tracing, lowering and compiling since `start_time`, without overlaps."""
    total, covered_until = 0.0, start_time
    for start, end in sorted(_compilation_spans):
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the duration of one call of `function`, without compilation, and its result."""
    start = time.time()
    result = jax.block_until_ready(function())
    return time.time() - start - get_compile_seconds(start), result


def compute_median_times(run: Callable[[], Times], budget_seconds: float) -> Times:
    """Return the median of each time that `run` reports, over the runs that start within `budget_seconds`."""
    with device_lock.hold_exclusively():
        runs = [run()]
        while len(runs) < _MAX_RUN_COUNT and sum(max(times.values()) for times in runs) < budget_seconds:
            runs.append(run())
    return {key: statistics.median(times[key] for times in runs) for key in runs[0]}


def time_compiled_call(function: Callable[[], Any], budget_seconds: float) -> float:
    """Return the median duration of `function`, which has already been called once."""
    return compute_median_times(lambda: {"call": time_call(function)[0]}, budget_seconds)["call"]


def probe_call(function: Callable[[], Any]) -> float:
    """Return the duration of `function` after a warm-up call, or infinity if it runs out of memory."""
    try:
        time_call(function)
        return time_compiled_call(function, _PROBE_SECONDS)
    except jax.errors.JaxRuntimeError as error:
        if "out of memory" not in str(error).lower():
            raise
        return float("inf")


def is_on_cpu() -> bool:
    """Return whether JAX's default device is a CPU."""
    return jax.devices()[0].platform == "cpu"


def get_peak_bytes() -> int:
    """Return the peak memory of this process so far, on its device."""
    if not is_on_cpu():
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report_results(line: str | None = None, **results: Any) -> None:
    """Print `results` for the suite immediately, so that a later timeout does not lose them.

    Args:
        line: The table line that the results belong to, or None if they describe the whole process.
        **results: JSON values.
    """
    print("\nRESULT", json.dumps([line, results | {"peak_bytes": get_peak_bytes()}]), flush=True)
