"""The time of one determinant in JAX, in fermix, and by the method that projdsl selects."""

import functools
import importlib.util

import jax
import jax.numpy as jnp

from projdsl.nn.determinant import slogdet
from speed import common, timing
from speed.rows import Job

_BATCH_ENTRIES = 2**26
_QUICK_BATCH_ENTRIES = 2**10
_BUDGET_SECONDS = 0.1


def time_methods(job: Job) -> None:
    """Report the nanoseconds for one single-precision matrix of each of `job.matrix_sizes`."""
    methods = {"JAX": jnp.linalg.slogdet, "projdsl": slogdet}
    if importlib.util.find_spec("fermix"):
        methods["fermix"] = importlib.import_module("fermix").slogdet
    calls, deviations = {}, []
    for size in job.matrix_sizes:
        count = (_QUICK_BATCH_ENTRIES if job.is_quick else _BATCH_ENTRIES) // size**2
        a = jax.random.normal(jax.random.key(size), (count, size, size), "float32")
        reference = jnp.multiply(*jnp.linalg.slogdet(a))
        for name, method in methods.items():
            call = calls[size, name, count] = functools.partial(jax.jit(method), a)
            deviations.append(common.compute_deviation(jnp.multiply(*call()), reference))
    timing.report_results(deviation=max(deviations))
    for (size, name, count), call in calls.items():
        seconds = timing.time_compiled_call(call, _BUDGET_SECONDS)
        timing.report_results(f"{size}×{size}, {name}", nanoseconds=1e9 * seconds / count)
