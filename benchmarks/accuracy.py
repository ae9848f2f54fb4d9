"""The accuracy figures of docs/performance.md. Each job is one run, which resumes from its checkpoint.

python benchmarks/accuracy.py NAME --seed 0 --out runs/accuracy
python benchmarks/accuracy.py table --out runs/accuracy
"""

import argparse
import json
import time
import tomllib
from pathlib import Path

import projdsl

EXAMPLES = Path(__file__).parents[1] / "examples"


def load_example(name: str) -> dict:
    """Return the run file `name` of the examples directory."""
    return tomllib.loads((EXAMPLES / f"{name}.toml").read_text(encoding="utf-8"))


def create_default_run(lattice: str, hilbert: str, hamiltonian: str, sector: str) -> dict:
    """Return a run with default settings that trains Jastrow-Slater, and then backflow in `sector`."""
    system = {"lattice": lattice, "hilbert": hilbert, "hamiltonian": hamiltonian}
    phases = [{"model": "jastrow_slater"}, {"model": "backflow", "projector": sector, "exact": True}]
    return {"system": system, "train": phases}


LONG_BACKFLOW = [
    {"model": "jastrow_slater"},
    {
        "model": "backflow(width=64, full=true)",
        "minutes": 28,
        "samples": 256,
        "learning_rate": 0.02,
        "measure_samples": 2**18,
    },
]
UNTUNED_4X6 = {
    "system": {"lattice": "square(4, 6)", "hilbert": "fermions(10, 10)", "hamiltonian": "hubbard(U=6)"},
    "train": [
        {"model": "jastrow_slater"},
        {"model": "backflow"},
        {"projector": "translate(k=0) |> spinflip(1)"},
    ],
}

HUBBARD_4X4 = load_example("hubbard_4x4")
SHORT_PHASE = {**HUBBARD_4X4["train"][0], "minutes": 3.5, "measure_samples": 1024}

JOBS = {
    "hubbard_4x4_short": {**HUBBARD_4X4, "train": [SHORT_PHASE]},
    **{
        name: load_example(name)
        for name in ("quickstart", "hubbard_4x4", "hubbard_4x8", "hubbard_ladder", "j1j2_6x6")
    },
    "long_backflow": {**load_example("hubbard_ladder"), "train": LONG_BACKFLOW},
    "untuned_4x6": UNTUNED_4X6,
    "untuned_ring": create_default_run(
        "chain(10)", "fermions(5, 5)", "hubbard(U=4)", "group(space(G), k=0, chars=even) |> spinflip(-1)"
    ),
    "untuned_ladder": create_default_run(
        "square(2, 4, pbc=false)",
        "fermions(3, 3)",
        "hubbard(U=8)",
        "group(space(G), chars=A1) |> spinflip(-1)",
    ),
    "untuned_triangular": create_default_run(
        "triangular(3)",
        "fermions(4, 3)",
        "hubbard(U=6)",
        "group(space(G), k=(2*pi/3, 2*pi/3/sqrt(3)), chars=even)",
    ),
    "untuned_honeycomb": create_default_run(
        "honeycomb(2)", "fermions(4, 4)", "hubbard(U=4)", "group(space(G), k=0, chars=A1) |> spinflip(1)"
    ),
}


def format_results(output_directory: Path) -> str:
    """Return a table row for each phase. Its time includes compilation and its predecessor phases."""
    rows = [["Job", "Seed", "State", "Steps", "Minutes", "Energy", "Exact", "Error"], ["---"] * 8]
    for name in JOBS:
        for path in sorted(output_directory.glob(f"{name}-*/result.json")):
            result = json.loads(path.read_text())
            config, seconds = result["config"], [0.0]
            for index, (phase, settings) in enumerate(zip(result["phases"], config["train"], strict=False)):
                seconds.append(seconds[settings["start_from"] or index] + phase["seconds"])
                projection = ", trained in the sector" if phase["steps"] else ", projected afterwards"
                sampled = f"{phase['energy']:.4f} ± {phase['error']:.4f}"
                exact = phase.get("exact_energy", config["reference_energy"])
                rows.append(
                    [
                        name,
                        str(config["seed"]),
                        f"`{phase['model']}`{projection if phase['projector'] else ''}",
                        str(phase["steps"]),
                        f"{seconds[-1] / 60:.1f}",
                        f"{phase['summed_energy']:.5f} (summed)" if "summed_energy" in phase else sampled,
                        f"{exact:.5f}" if exact else "",
                        f"{phase['relative_error']:.3%}" if "relative_error" in phase else "",
                    ]
                )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=[*JOBS, "table"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/accuracy"), help="holds a directory for each job"
    )
    options = parser.parse_args()
    if options.name != "table":
        start = time.monotonic()
        run_directory = options.out / f"{options.name}-{options.seed}"
        projdsl.run({**JOBS[options.name], "seed": options.seed}, run_directory, resume=True)
        print(f"{time.monotonic() - start:.0f} s in total, with exact sums and pictures\n")
    print(format_results(options.out))


if __name__ == "__main__":
    main()
