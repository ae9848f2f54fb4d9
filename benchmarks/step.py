"""Time one training step of projdsl alone, on any system.

    python benchmarks/step.py [NAME ...]
    python benchmarks/step.py --case 'square(4, 6)' 'fermions(10, 10)' 'hubbard(U=8)' backflow [PROJECTOR]

The time per term divides the step by samples × passes × modes, so that cases of different sizes compare.
Peak memory is that of the process so far.
"""

import argparse
import time

from speed import timing
from speed.training import Case, create_trainer

CASES = {
    "hubbard_4x6": Case("square(4, 6)", "fermions(10, 10)", "hubbard(U=8)", "backflow"),
    "hubbard_4x12": Case("square(4, 12)", "fermions(20, 20)", "hubbard(U=8)", "backflow"),
    "honeycomb_3x3": Case("honeycomb(3)", "fermions(8, 8)", "hubbard(U=4)", "backflow"),
    "triangular_6x6": Case("triangular(6)", "spins(1/2, sz=0)", "heisenberg", "rbm(complex=true)"),
}
_WARM_UP_STEP_COUNT = 2
_ADAPTATION_STEP_COUNT = 10
"""A sampled sum draws twice in its first steps at each number of terms."""
_BUDGET_SECONDS = 2


def time_case(case: Case, sample_count: int, sample_terms: bool) -> list[str]:
    """Return the table cells of `case`. The local energies are exact, whatever the step uses."""
    start_time = time.time()
    trainer, hamiltonian = create_trainer(case, sample_count, sample_terms=sample_terms)
    state = trainer.state
    for _ in range(_ADAPTATION_STEP_COUNT if sample_terms else _WARM_UP_STEP_COUNT):
        trainer.step()
    startup_seconds = time.time() - start_time
    state.expect(hamiltonian)

    def time_parts() -> timing.Times:
        return {
            "step": timing.time_call(trainer.step)[0],
            "sampling": timing.time_call(state.sample)[0],
            "energies": timing.time_call(lambda: state.expect(hamiltonian))[0],
        }

    times = timing.compute_median_times(time_parts, _BUDGET_SECONDS)
    microseconds = 1e6 * times["step"] / (state.n_samples * state.passes * state.hilbert.size)
    seconds = [times["sampling"], times["energies"], times["step"], microseconds, startup_seconds]
    return [f"{state.passes:,}", *(f"{value:.3g}" for value in (*seconds, timing.get_peak_bytes() / 1e9))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}")
    parser.add_argument(
        "--case", nargs="+", metavar="TEXT", help="lattice, space, Hamiltonian, model, projector"
    )
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--sample-terms", action="store_true", help="sample the group sum")
    options = parser.parse_args()
    if unknown_names := set(options.names) - set(CASES):
        parser.error(f"unknown name {', '.join(unknown_names)}: choose from {', '.join(CASES)}")
    if options.case and len(options.case) not in (4, 5):
        parser.error(f"--case takes 4 or 5 values, not {len(options.case)}")
    cases = {name: CASES[name] for name in options.names or CASES}
    if options.case:
        cases = {", ".join(options.case[:4]): Case(*options.case)}
    header = [
        "",
        "Passes",
        "Sampling, s",
        "Local energies, s",
        "Step, s",
        "Per term, µs",
        "Start-up, s",
        "Peak, GB",
    ]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    for name, case in cases.items():
        print(
            f"| {' | '.join([name, *time_case(case, options.samples, options.sample_terms)])} |", flush=True
        )


if __name__ == "__main__":
    main()
