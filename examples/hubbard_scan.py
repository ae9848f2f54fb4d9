"""A scan over U in the 3×3 Hubbard model, in which each run starts from the previous one.

python examples/hubbard_scan.py
"""

from pathlib import Path

import projdsl

SYSTEM = {"lattice": "square(3)", "hilbert": "fermions(4, 4)"}
PHASE = {
    "model": "backflow(width=16)",
    "projector": "translate(k=0) |> group(C4v, chars=B1) |> spinflip(1)",
    "samples": 128,
    "measure": ["double_occupancy"],
}


def scan_interaction(
    output_directory: Path, steps_by_interaction: dict[float, int], system: dict = SYSTEM, phase: dict = PHASE
) -> list[dict]:
    """Train `phase` on `system` at each U for its number of steps, and return the phases' results."""
    results, previous_directory = [], None
    for interaction, steps in steps_by_interaction.items():
        config = {
            "exact": True,
            "pictures": False,
            "system": {**system, "hamiltonian": f"hubbard(U={interaction})"},
            "train": [{**phase, "steps": steps, "start_from": previous_directory}],
        }
        previous_directory = output_directory / f"U{interaction}"
        results.append(projdsl.run(config, previous_directory, resume=True)["phases"][-1])
    return results


if __name__ == "__main__":
    scan_interaction(Path("runs/hubbard_scan"), {6: 100, 7: 25, 8: 25})
