"""Plot the energy against wall time on the 4×8 Hubbard model, with the sampled and the exact group sum.

    python benchmarks/convergence.py [--seconds 120] [--out runs/convergence]

Both trainings start from the same parameters, with the defaults of `projdsl run`. The learning rate decays
over the same time in both, and compilation is excluded. The final energies use the exact sum.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import netket as nk
import numpy as np
from matplotlib.figure import Figure
from speed import timing
from speed.training import Case, create_trainer

CASE = Case("square(4, 8)", "fermions(14, 14)", "hubbard(U=8)", "backflow(width=64)")
QUICK_CASE = Case("square(3, 4)", "fermions(2, 2)", "hubbard(U=8)", "backflow(width=8)")
_FINAL_SWEEP_COUNT = 4
_SMOOTHING_FRACTION = 0.1


def record_training(case: Case, options: argparse.Namespace, sample_terms: bool) -> dict[str, Any]:
    """Train for `options.seconds`, and return the time and energy of each step and the final energy."""
    start_time = time.time()
    trainer, hamiltonian = create_trainer(case, options.samples, sample_terms=sample_terms, seed=options.seed)
    elapsed, times, energies = 0.0, [], []
    while elapsed < options.seconds:
        progress = elapsed / options.seconds
        seconds, energy = timing.time_call(lambda progress=progress: trainer.step(progress))
        elapsed += seconds
        times.append(elapsed)
        energies.append(energy)
    compile_seconds, sweeps = timing.get_compile_seconds(start_time), []
    for _ in range(_FINAL_SWEEP_COUNT):
        trainer.state.reset()
        sweeps.append(trainer.state.local_estimators(hamiltonian).data.real)
    final = nk.stats.statistics(np.concatenate(sweeps, axis=1))
    summary = {"energy": float(final.mean), "error": float(final.error_of_mean), "compile": compile_seconds}
    return {"times": times, "energies": energies, **summary}


def plot_energies(records: dict[str, dict[str, Any]], path: Path) -> None:
    """Draw the energy of each step, its moving average and the final energy of each record."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, (label, record) in enumerate(records.items()):
        times, energies, colour = record["times"], record["energies"], f"C{index}"
        window = max(1, int(_SMOOTHING_FRACTION * len(times)))
        averages = [np.convolve(values, np.ones(window) / window, "valid") for values in (times, energies)]
        axes.plot(times, energies, ".", color=colour, alpha=0.3, markersize=3)
        axes.plot(*averages, color=colour, label=f"{label}, {len(times)} steps")
        axes.errorbar(times[-1], record["energy"], record["error"], color=colour, marker="o", capsize=3)
    all_energies = np.concatenate([record["energies"] for record in records.values()])
    axes.set(xlabel="Wall time, s", ylabel="Energy", ylim=(None, np.quantile(all_energies, 0.97)))
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="the duration of each training")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="use a tiny system, to test the script")
    parser.add_argument("--out", type=Path, default=Path("runs/convergence"), help="the output directory")
    options = parser.parse_args()
    if options.seconds <= 0:
        parser.error(f"--seconds must be positive, not {options.seconds}")
    options.out.mkdir(parents=True, exist_ok=True)
    records = {}
    print("| Group sum | Steps | Final energy | Compiling, s |\n| --- | --- | --- | --- |")
    for label, sample_terms in (("sampled", True), ("exact", False)):
        record = records[label] = record_training(
            QUICK_CASE if options.quick else CASE, options, sample_terms
        )
        (options.out / "convergence.json").write_text(json.dumps(records))
        energy = f"{record['energy']:.3f} ± {record['error']:.3f}"
        print(f"| {label} | {len(record['times'])} | {energy} | {record['compile']:.0f} |", flush=True)
    plot_energies(records, options.out / "convergence.png")


if __name__ == "__main__":
    main()
