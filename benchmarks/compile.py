"""Time the compiler with all its checks, its scaling, and its rejection of input beyond the limits.

    python benchmarks/compile.py [WORD ...]

With words, only the rows that contain one of them run. Each row is timed once, on newly built objects.
The timer starts after the imports and after NetKet has built the lattice, the space and the Hamiltonian.
It covers the checks and the optimiser.
"""

import sys
import time

import numpy as np

import projdsl
from projdsl.language import build_system

SPACE_AND_FLIP = "group(space(G)) |> spinflip(1)"
SPINS = "spins(1/2, sz=0)"
FOUR_STAGES = "translate |> group(C4v, chars=B1) |> spinflip(1) |> keep(sum(s) == 0)"
EXPONENTIAL_LETS = "let a0 = novac; " + " ".join(f"let a{i + 1} = a{i} |> a{i};" for i in range(99)) + " a99"


def format_symmetric_group(n):
    """Return a spec that generates all permutations of `n` sites."""
    return f"group(generated({np.roll(np.arange(n), 1).tolist()}, {[1, 0, *range(2, n)]}))"


ROWS = [
    ("10x10 spins", SPACE_AND_FLIP, "square(10)", SPINS),
    ("10x10 spins with H", SPACE_AND_FLIP, "square(10)", SPINS, "heisenberg"),
    ("16x16 fermions", SPACE_AND_FLIP, "square(16)", "fermions(112, 112)"),
    ("16x16 fermions with H", SPACE_AND_FLIP, "square(16)", "fermions(120, 120)", "hubbard(U=8)"),
    ("16x16 fermions, masked", f"keep(all(n < 2)) |> {SPACE_AND_FLIP}", "square(16)", "fermions(110, 110)"),
    ("sites: 100", "group(C4v) |> spinflip(1)", "square(10, pbc=false)", "spins"),
    ("sites: 1,024", "group(C4v) |> spinflip(1)", "square(32, pbc=false)", "spins"),
    ("sites and elements: 32x32 spins", SPACE_AND_FLIP, "square(32)", SPINS),
    ("sites and elements: ring of 100", "translate(k=pi)", "chain(100)", "qubits"),
    ("sites and elements: ring of 1,000", "translate(k=pi)", "chain(1000)", "qubits"),
    ("elements: 720", "gauss(3) |> group(aut(G), chars=sign)", "complete(6)", "charges(1)"),
    ("elements: 5,040", "gauss(3) |> group(aut(G), chars=sign)", "complete(7)", "charges(1)"),
    ("elements: 40,320", "gauss(3) |> group(aut(G), chars=sign)", "complete(8)", "charges(1)"),
    ("stages: 4", FOUR_STAGES, "square(8)", "spins"),
    ("stages: 40", " |> ".join([FOUR_STAGES] * 10), "square(8)", "spins(1)"),
    ("refused: 2^99 stages", EXPONENTIAL_LETS, "chain(4)", "spins"),
    ("refused: Aut(K10)", "group(aut(G))", "complete(10)", "charges(1)"),
    ("refused: Aut(K200)", "group(aut(G))", "complete(200)", "charges(1)"),
    ("refused: S100", format_symmetric_group(100), "chain(100)", "spins"),
    ("refused: S4096", format_symmetric_group(4096), "chain(4)", "spins"),
    ("refused: 64x64 space group", SPACE_AND_FLIP, "square(64)", "spins"),
]


def main(words):
    warm_up = build_system("chain(3)", "spins", "heisenberg")
    projdsl.compile("group(aut(G))", G=warm_up.graph, hamiltonian=warm_up.hamiltonian)
    print(f"{'':36}{'seconds':>8}{'passes':>9}{'seconds to count':>18}")
    for name, spec, *description in ROWS:
        if words and not any(word in name for word in words):
            continue
        system = build_system(*description)
        start = time.perf_counter()
        try:
            pipeline = projdsl.compile(
                spec, hilbert=system.hilbert, G=system.graph, hamiltonian=system.hamiltonian
            )
        except projdsl.SpecError as error:
            print(f"{name:36}{time.perf_counter() - start:8.2f}   {error.message}", flush=True)
            continue
        passes, compile_end = pipeline.passes, time.perf_counter()
        status = "" if pipeline.dimension is not None else " (not countable)"
        count_seconds = time.perf_counter() - compile_end
        print(f"{name:36}{compile_end - start:8.2f}{passes:9,}{count_seconds:18.2f}{status}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
