"""Time exact diagonalisation: the 4×4 Hubbard sector, and three sectors against QuSpin.

    python benchmarks/exact.py [--quspin-python PATH] [CASE ...]

Every measurement is a fresh process with the same number of threads. The timer starts after the imports and
covers the Hamiltonian, the basis, the matrix and the solve. projdsl's time includes JAX's compilation of the
operator; its own Numba loops come from the disk cache, which a small solve fills first.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

CASES = {
    "chain": (
        "chain(28)",
        "spins(1/2, sz=0)",
        "heisenberg",
        "group(space(G), k=0, chars=even) |> spinflip(1)",
    ),
    "j1j2": (
        "square(4, 7, neighbors=2)",
        "spins(1/2, sz=0)",
        "heisenberg(J=[1, 0.5])",
        "translate(k=0) |> group(C2v, chars=A1) |> spinflip(1)",
    ),
    "hubbard": (
        "square(4)",
        "fermions(5, 5)",
        "hubbard(U=8)",
        "translate(k=0) |> group(C4v, chars=A1) |> spinflip(-1)",
    ),
    "large": (
        "square(4)",
        "fermions(7, 7)",
        "hubbard(U=8)",
        "translate(k=0) |> group(C4v, chars=B1) |> spinflip(-1)",
    ),
}
WARM_UP = ("chain(8)", "fermions(3, 3)", "hubbard(U=8)", "translate(k=0)")
COMPARED = ("chain", "j1j2", "hubbard")


def solve_case(case: str) -> dict[str, float]:
    """Return the dimension, lowest energy, times and peak memory of `case`."""
    import netket  # noqa: F401  (imports are not timed)

    from projdsl import lowest
    from projdsl.language import build_system

    *parts, spec = CASES.get(case, WARM_UP)
    start, cpu_start = time.perf_counter(), time.process_time()
    system = build_system(*parts)
    result = lowest(system.hamiltonian, spec, G=system.graph, progress=False)
    times = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"dimension": result.dimension, "energy": result.energies[0], "bytes": peak, **times}


def run_process(command: list[str], threads: int) -> dict[str, float]:
    environment = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"], str(threads))
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def format_times(result: dict[str, float]) -> str:
    return f"{result['seconds']:6.1f} s ({result['cpu']:.1f} s of CPU)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--quspin-python", metavar="PATH", help="an interpreter that has QuSpin")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--solve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.solve:
        print(json.dumps(solve_case(arguments.solve)))
        return
    if unknown_cases := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {', '.join(unknown_cases)}: choose from {', '.join(CASES)}")
    solve_command = [sys.executable, "-P", __file__, "--solve"]
    run_process([*solve_command, "warm-up"], arguments.threads)
    for case in arguments.cases or CASES:
        result = run_process([*solve_command, case], arguments.threads)
        print(f"{case}: {result['dimension']:,} states, E = {result['energy']:.12f}")
        print(f"  projdsl {format_times(result)}, peak {result['bytes'] / 1e9:.2f} GB", flush=True)
        if arguments.quspin_python and case in COMPARED:
            script = str(Path(__file__).with_name("exact_quspin.py"))
            quspin_result = run_process(
                [arguments.quspin_python, "-Wignore", script, case], arguments.threads
            )
            difference = abs(quspin_result["energy"] - result["energy"])
            ratio = quspin_result["seconds"] / result["seconds"]
            print(
                f"  QuSpin  {format_times(quspin_result)}, {ratio:.1f} times as long; |ΔE| = {difference:.0e}"
            )
            if quspin_result["dimension"] != result["dimension"] or difference > 1e-9:
                sys.exit(f"QuSpin disagrees: {quspin_result}")


if __name__ == "__main__":
    main()
