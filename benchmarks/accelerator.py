"""Test and time projdsl on a GPU in under ten minutes.

Runs the numerical tests, the methods for determinants, a sweep of tile sizes, and rows A, B and F of suite.py
beside tuned NetKet and Quantax at 4,096 samples. All processes compile at once, and each is timed while the
others wait. Every result is saved when its process ends. Exits with 1 if a test or a process fails, or if
contenders disagree.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import suite
from speed import device_lock, tables
from speed.rows import Job
from speed.tables import Result

_ROW_NAMES = ["A", "B", "F"]
_SAMPLE_COUNT = 4096
_PREPARATION_SCALE = 8
_TILE_ROWS = {"A": [2**12, 2**14, 2**16, 2**18, 2**20], "B": [2**14, 2**16, 2**18, 2**20]}
_QUICK_TILE_ROWS = [2**6, 2**10]
_MATRIX_SIZES = [7, 14, 28, 64]
_QUICK_MATRIX_SIZES = [3, 5]
_TEST_PATHS = ["nn", "models", "estimators", "drivers", "vqs", "sampling", "steps", "test_execution.py"]
_QUICK_TEST_PATHS = ["nn/test_kernel_calls.py"]
_TEST_TIME_FRACTION = 0.5
_MAX_TEST_WORKER_COUNT = 14
_REPOSITORY = Path(__file__).parent.parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=_ROW_NAMES, default=_ROW_NAMES)
    add(
        "--skip",
        nargs="+",
        choices=["tests", "determinants", "tiles", "projdsl", "netket", "quantax"],
        default=[],
    )
    add("--quantax-python", metavar="PATH", help="an interpreter with Quantax, if this one has none")
    add(
        "--out",
        type=Path,
        default=Path("runs/accelerator"),
        help="the directory for results and prepared data",
    )
    add("--quick", action="store_true", help="use tiny systems and one test file, to test this script")
    add("--timeout", type=float, default=570, metavar="SECONDS", help="the limit for the whole script (570)")
    options = parser.parse_args()
    if options.timeout <= 0:
        parser.error("--timeout must be positive")
    if options.quantax_python is None and importlib.util.find_spec("quantax"):
        options.quantax_python = sys.executable
    if options.quantax_python and not os.access(options.quantax_python, os.X_OK):
        parser.error(f"{options.quantax_python} is not an executable file")
    if options.quantax_python is None and "quantax" not in options.skip:
        parser.error("Quantax is not installed: give --quantax-python PATH or --skip quantax")
    return options


class Report:
    """The results so far, which are written to `directory` after every change."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self.tests: Result = {}
        self.determinants: Result = {"lines": {}}
        self.sweeps: dict[str, Result] = {}
        self.rows: dict[str, Result] = {}

    def format_markdown(self) -> str:
        """Return the device's name, the outcome of the tests, and the tables."""
        processes = [row["prepared"] for row in self.rows.values()]
        devices = {f"{entry['device']}, JAX {entry['jax']}" for entry in processes if "device" in entry}
        lines = [
            [name, f"{int(rows):,}", f"{values['energies']:.3g}"]
            for name, sweep in self.sweeps.items()
            for rows, values in sweep["lines"].items()
        ]
        parts = [f"## {'; '.join(devices)}", f"Tests: {self.tests.get('summary', 'not run')}"]
        parts += [tables.format_table(["Row", "Tile rows", "Local energies, s"], lines)]
        times = [[name, f"{line['nanoseconds']:.3g}"] for name, line in self.determinants["lines"].items()]
        parts += [tables.format_table(["Determinant", "Time, ns"], times)]
        parts += [tables.format_report(self.rows), *(f"**Error:** {error}" for error in self.list_errors())]
        return "\n\n".join(parts)

    def list_errors(self) -> list[str]:
        """Return the failures and disagreements of the tests, the sweeps and the rows."""
        errors = ["the tests failed: see tests.log"] if self.tests.get("status") else []
        processes = {f"the sweep of {name}": sweep for name, sweep in self.sweeps.items()}
        for name, process in (processes | {"the determinants": self.determinants}).items():
            labels = {"name": name, "package": "projdsl", "role": "projdsl"}
            errors += tables.find_errors({"prepared": {}, "results": [process | labels]})
        for name, row in self.rows.items():
            errors += [f"{name}: {error}" for error in tables.find_errors(row)]
        return errors

    @contextlib.contextmanager
    def update_files(self) -> Iterator[None]:
        """Let one thread change the results in the block, and then save them."""
        with self._lock:
            yield
            results = {
                "tests": self.tests,
                "determinants": self.determinants,
                "sweeps": self.sweeps,
                "rows": self.rows,
            }
            (self._directory / "results.json").write_text(json.dumps(results, indent=1))
            (self._directory / "report.md").write_text(self.format_markdown(), encoding="utf-8")


def run_tests(options: argparse.Namespace) -> Result:
    """Run the numerical tests into tests.log, and return pytest's exit status and its last line."""
    paths = [f"tests/{path}" for path in (_QUICK_TEST_PATHS if options.quick else _TEST_PATHS)]
    worker_count = min(_MAX_TEST_WORKER_COUNT, max(1, os.process_cpu_count() - len(options.rows)))
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-n", str(worker_count), *paths]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    log_path = options.out / "tests.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=_REPOSITORY, env=environment, stdout=log, stderr=log)
        try:
            process.wait(options.timeout * _TEST_TIME_FRACTION)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then stops its workers and reports the failures
            process.wait()
    return {"status": process.returncode, "summary": log_path.read_text().splitlines()[-1].strip("= ")}


def list_jobs(options: argparse.Namespace, row_job: Job) -> list[Job]:
    """Return the jobs of projdsl with its own network, of the tuned peers, and of the row's tile sweep."""
    jobs = [
        dataclasses.replace(row_job, contender_index=index)
        for index, contender in enumerate(row_job.row.contenders)
        if (index == 0 or contender.role == "tuned") and contender.package not in options.skip
    ]
    if row_job.row_name in _TILE_ROWS and "tiles" not in options.skip:
        tile_rows = _QUICK_TILE_ROWS if options.quick else _TILE_ROWS[row_job.row_name]
        jobs.append(dataclasses.replace(row_job, contender_index=0, tile_rows=tile_rows))
    return jobs


def measure_row(options: argparse.Namespace, report: Report, name: str, deadline: float) -> None:
    """Prepare the row `name`, and run its jobs concurrently until `deadline`."""
    settings = {"is_quick": options.quick, "scale": _PREPARATION_SCALE, "fixed_sample_count": _SAMPLE_COUNT}
    row_job = Job(name, str(options.out.resolve()), **settings)
    prepared = suite.load_preparation(row_job, deadline - time.monotonic())
    with report.update_files():
        report.rows[name] = {"sample_count": row_job.row_sample_count, "prepared": prepared, "results": []}

    def run_job(job: Job) -> None:
        python = options.quantax_python if job.contender.package == "quantax" else sys.executable
        result = dataclasses.asdict(job.contender) | {"sample_count": job.sample_count}
        result |= suite.run_worker(python, job, deadline - time.monotonic())
        suite.log_progress(
            f"{name}: {'tiles' if job.tile_rows else result['name']} {result.get('failure', '')}"
        )
        with report.update_files():
            if job.tile_rows:
                report.sweeps[name] = result
            else:
                report.rows[name]["results"].append(result)

    if "failure" not in prepared:
        with ThreadPoolExecutor(1 if options.quick else None) as pool:
            list(pool.map(run_job, list_jobs(options, row_job)))


def measure_determinants(options: argparse.Namespace, report: Report, deadline: float) -> None:
    """Time the methods for determinants in a process of their own."""
    sizes = _QUICK_MATRIX_SIZES if options.quick else _MATRIX_SIZES
    job = Job(_ROW_NAMES[0], str(options.out.resolve()), 0, options.quick, matrix_sizes=sizes)
    result = suite.run_worker(sys.executable, job, deadline - time.monotonic())
    with report.update_files():
        report.determinants = result


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + options.timeout
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault(device_lock.DIRECTORY_VARIABLE, str(options.out.resolve()))
    report = Report(options.out)
    device_lock.acquire_shared()
    with ThreadPoolExecutor(len(options.rows) + 1) as pool:
        tasks = [pool.submit(measure_row, options, report, name, deadline) for name in options.rows]
        if "determinants" not in options.skip:
            tasks.append(pool.submit(measure_determinants, options, report, deadline))
        try:
            outcome = {} if "tests" in options.skip else run_tests(options)
        finally:
            device_lock.release_shared()
        with report.update_files():
            report.tests = outcome
        for task in tasks:
            task.result()
    print(report.format_markdown())
    return int(bool(report.list_errors()))


if __name__ == "__main__":
    sys.exit(main())
