"""Time projdsl beside NetKet, Quantax and neuraLQX, each in a process of its own.

Prints Markdown tables, and exits with 1 if contenders disagree or one fails. It is not a failure if a peer's
defaults run out of memory or time. docs/performance.md describes the method.
"""

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from speed import tables
from speed.rows import ROWS, Contender, Job
from speed.tables import Result

_RESULT_PREFIX = b"RESULT "
_MAX_ERROR_CHARACTERS = 3000
_PREPARATION_WORKER_COUNT = 2
_PREPARATION_TIMEOUT = 900
_MIN_LAPACK_THREAD_COUNT = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    add("--roles", nargs="+", choices=["projdsl", "tuned", "defaults", "extra"], default=["projdsl", "tuned"])
    add("--packages", nargs="+", choices=["projdsl", "netket", "quantax", "neuralqx"], help="only these")
    add("--quantax-python", metavar="PATH", help="an interpreter with Quantax, which is skipped otherwise")
    add("--neuralqx-python", metavar="PATH", help="the same for neuraLQX")
    add("--out", type=Path, default=Path("runs/speed"), help="the directory for results and prepared data")
    add("--resume", action="store_true", help="skip the contenders that have a result there and did not fail")
    add(
        "--prepare-only",
        action="store_true",
        help="only train, equilibrate and measure τ, which is not timed",
    )
    add("--quick", action="store_true", help="use tiny systems, to test the suite")
    add("--long-sweep", action="store_true", help="also measure five proposals per mode")
    add("--thorough", action="store_true", help="time peers on all samples, tune more, measure every τ")
    add("--scale", type=int, default=1, help="the factor on the number of chains, to fill a GPU")
    add("--memory", type=float, default=8, metavar="GB", help="the limit for each process on a CPU (8)")
    add("--timeout", type=float, default=240, metavar="SECONDS", help="the limit for each contender (240)")
    options = parser.parse_args()
    if min(options.scale, options.memory, options.timeout) <= 0:
        parser.error("--scale, --memory and --timeout must be positive")
    for python in (options.quantax_python, options.neuralqx_python):
        if python and not os.access(python, os.X_OK):
            parser.error(f"{python} is not an executable file")
    return options


def log_progress(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def describe_failure(error_output: str, status: int) -> Result:
    """Return the cause of a worker's failure, and print its error output unless it ran out of memory."""
    if re.search("out of memory|bad_alloc|MemoryError", error_output, re.IGNORECASE):
        request = re.search(r"allocating (\d+) bytes", error_output)
        size = f" (requested {int(request[1]) / 1e9:,.1f} GB)" if request else ""
        return {"failure": f"out of memory{size}", "exceeded_limit": True}
    print(error_output[-_MAX_ERROR_CHARACTERS:], file=sys.stderr)
    return {"failure": f"exit status {status}"}


def run_worker(python: str, job: Job, timeout: float) -> Result:
    """Return everything that the worker for `job` reported, with the cause if it did not finish."""
    command = [python, "-m", "speed.worker", json.dumps(dataclasses.asdict(job))]
    search_path = filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent)])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search_path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if job.contender.package == "quantax" and job.system.network == "jastrow_slater":
        # Its batched LAPACK calls deadlock in JAX 0.10 unless XLA's thread pool has spare threads.
        environment["PJRT_NPROC"] = str(max(_MIN_LAPACK_THREAD_COUNT, os.cpu_count() or 1))
    if job.contender_index is not None and not job.is_quick:
        environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    start_time, result = time.perf_counter(), {"lines": {}}
    try:
        process = subprocess.run(command, env=environment, capture_output=True, timeout=timeout)
        output = process.stdout
        if process.returncode:
            result |= describe_failure(process.stderr.decode(errors="replace"), process.returncode)
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
        result |= {"failure": f"timeout after {timeout:g} s", "exceeded_limit": True}
    for message in output.splitlines():
        if message.startswith(_RESULT_PREFIX):
            line, values = json.loads(message.removeprefix(_RESULT_PREFIX))
            (result if line is None else result["lines"].setdefault(line, {})).update(values)
    return result | {"process_seconds": time.perf_counter() - start_time}


def load_preparation(job: Job, timeout: float = _PREPARATION_TIMEOUT) -> Result:
    """Return the statistics of the row's preparation, from the cache directory or from a new worker."""
    path = job.get_cache_path(".json")
    if path.exists():
        return json.loads(path.read_text())
    path.parent.mkdir(parents=True, exist_ok=True)
    prepared = run_worker(sys.executable, job, timeout)
    log_progress(
        f"{job.row_name}: prepared in {prepared['process_seconds']:.0f} s {prepared.get('failure', '')}"
    )
    if "failure" not in prepared:
        path.write_text(json.dumps(prepared))
    return prepared


def find_interpreter(options: argparse.Namespace, row_name: str, contender: Contender) -> str | None:
    """Return the Python that runs `contender`, or None if the options exclude it."""
    # The memory row exists to show a peer's defaults.
    has_role = contender.role in options.roles or (
        ROWS[row_name].kind == "memory" and "tuned" in options.roles
    )
    if not has_role or contender.package not in (options.packages or [contender.package]):
        return None
    python = getattr(options, f"{contender.package}_python", sys.executable)
    if python is None:
        log_progress(f"{row_name}: {contender.name} is skipped without --{contender.package}-python")
    return python


def measure_row(options: argparse.Namespace, row_job: Job, prepared: Result) -> None:
    """Run the selected contenders of a row, and update its results file after each."""
    path = row_job.get_cache_path("-results.json")
    results = json.loads(path.read_text()) if path.exists() else {}
    for index, contender in enumerate(row_job.row.contenders):
        is_done = options.resume and "failure" not in results.get(contender.name, {"failure": "not run"})
        python = find_interpreter(options, row_job.row_name, contender)
        if is_done or python is None or "failure" in prepared:
            continue
        job = dataclasses.replace(row_job, contender_index=index)
        result = dataclasses.asdict(contender) | {"sample_count": job.sample_count}
        results[contender.name] = result = result | run_worker(python, job, options.timeout)
        path.write_text(json.dumps(results, indent=1))
        log_progress(
            f"{job.row_name}: {contender.name}, {result['process_seconds']:.0f} s {result.get('failure', '')}"
        )


def load_row(job: Job, prepared: Result) -> Result:
    """Return the latest result of each contender of a row, from this run or an earlier one."""
    path = job.get_cache_path("-results.json")
    results = json.loads(path.read_text()) if path.exists() else {}
    ordered = [results[contender.name] for contender in job.row.contenders if contender.name in results]
    return {"sample_count": job.row_sample_count, "prepared": prepared, "results": ordered}


def main() -> int:
    options = parse_arguments()
    settings = (options.quick, options.scale, options.memory, options.long_sweep, options.thorough)
    jobs = [Job(name, str(options.out.resolve()), None, *settings) for name in options.rows]
    with ThreadPoolExecutor(_PREPARATION_WORKER_COUNT) as pool:
        preparations = list(pool.map(load_preparation, jobs))
    if options.prepare_only:
        return int(any("failure" in prepared for prepared in preparations))
    rows = {}
    for job, prepared in zip(jobs, preparations, strict=True):
        measure_row(options, job, prepared)
        rows[job.row_name] = load_row(job, prepared)
        (options.out / "report.md").write_text(tables.format_report(rows), encoding="utf-8")
    print(tables.format_report(rows))
    return int(any(error for row in rows.values() for error in tables.find_errors(row)))


if __name__ == "__main__":
    sys.exit(main())
