"""One process of the suite: python -m speed.worker JOB_AS_JSON."""

import importlib
import importlib.metadata
import json
import resource
import sys

import jax

from speed import device_lock, timing
from speed.rows import Job


def run_job(job: Job) -> None:
    """Prepare the row of `job` or measure its contender, under the memory limit."""
    package = job.contender.package
    if job.matrix_sizes:
        run = importlib.import_module("speed.determinants").time_methods
    elif job.contender_index is None:
        run = importlib.import_module("speed.preparation").prepare_row
    elif job.tile_rows:
        run = importlib.import_module("speed.projdsl_contender").sweep_tile_sizes
    else:
        name = "projdsl_contender" if package == "projdsl" else f"{package}_peer"
        run = importlib.import_module(f"speed.{name}").measure_contender
    if timing.is_on_cpu():
        resource.setrlimit(resource.RLIMIT_DATA, (int(job.memory_limit * 1e9),) * 2)
    version = None if package == "projdsl" else importlib.metadata.version(package)
    timing.report_results(version=version, jax=jax.__version__, device=jax.devices()[0].device_kind)
    device_lock.acquire_shared()
    run(job)


if __name__ == "__main__":
    run_job(Job(**json.loads(sys.argv[1])))
