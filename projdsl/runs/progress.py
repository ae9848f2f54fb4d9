"""The progress display of a run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from projdsl.config.schema import RunConfig
from projdsl.runs.results import PhaseResult, RunResult, TowerLevel

_AVERAGED_STEP_COUNT = 10
_LOG_INTERVAL_SECONDS = 30


class Display:
    """Writes to standard error: a progress bar on a terminal, and otherwise a line every 30 seconds."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)

    def print_line(self, text: str, style: str = "") -> None:
        """Print `text` literally, in a Rich `style`."""
        self._console.print(Text(text, style), soft_wrap=True)

    def print_notes(self, notes: list[str]) -> None:
        """Print each of `notes` on its own line."""
        for note in notes:
            self.print_line(f"  note: {note}", "yellow")

    def print_heading(self, config: RunConfig, index: int) -> None:
        """Print the number, the model and the projector of phase `index`."""
        phases = config.phases
        stages = " |> ".join(filter(None, [phases[index].model, phases[index].projector]))
        self.print_line(f"Phase {index + 1} of {len(phases)}: {' '.join(stages.split())}", "bold")

    @contextmanager
    def show_status(self, text: str) -> Iterator[None]:
        """Show `text` beside a spinner for the duration of the block."""
        with self._console.status(Text(text)):
            yield

    @contextmanager
    def show_progress(self, energies: list[float], fraction: float) -> Iterator[Callable[[float], None]]:
        """Show a bar at `fraction`, and yield a function to call with the new fraction after each step."""
        columns = TextColumn("  {task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        is_live = self._console.is_terminal or self._console.is_jupyter
        logged_at = time.monotonic()

        def update_progress(fraction: float) -> None:
            nonlocal logged_at
            recent = energies[-_AVERAGED_STEP_COUNT:]
            description = f"step {len(energies)}, energy {sum(recent) / len(recent):.5f}"
            bar.update(task, completed=fraction, description=description)
            if not is_live and time.monotonic() - logged_at > _LOG_INTERVAL_SECONDS:
                logged_at = time.monotonic()
                seconds_left = bar.tasks[0].time_remaining or 0
                self.print_line(f"  {description}, {seconds_left:.0f} s left")

        with Progress(
            *columns, TextColumn("left"), console=self._console, transient=True, disable=not is_live
        ) as bar:
            task = bar.add_task("compiling", total=1)
            bar.update(task, completed=fraction)
            yield update_progress

    def print_result(self, phase: PhaseResult) -> None:
        """Print the closing measurement of `phase` and its exact comparisons."""
        line = f"  energy {phase['energy']:.5f} ± {phase['error']:.5f}, variance {phase['variance']:.3g}"
        self.print_line(f"{line}, {phase['seconds']:.0f} s", "green")
        scope = "the sector" if phase["projector"] else "the Hilbert space"
        target = "level under the penalties" if "penalized" in phase else f"minimum in {scope}"
        templates = {
            "summed_energy": "summed exactly {:.5f}",
            "exact_energy": f"exact {target} {{:.5f}}",
            "relative_error": "relative error {:.3%}",
        }
        if parts := [template.format(phase[key]) for key, template in templates.items() if key in phase]:
            self.print_line("  " + ", ".join(parts), "green")
        for number, overlap in phase.get("overlaps", {}).items():
            self.print_line(f"  squared overlap with phase {number}: {overlap:.2g}", "green")
        for name, observable in phase.get("observables", {}).items():
            if isinstance(observable["mean"], float):
                self.print_line(f"  {name} {observable['mean']:.5f} ± {observable['error']:.5f}", "green")

    def print_summary(self, result: RunResult) -> None:
        """Print the tower and the variance extrapolation of `result`, if it has them."""
        if "tower" in result:
            self._print_tower(result["tower"])
        if fit := result.get("extrapolation"):
            energy = f"{fit['energy']:.5f} ± {fit['error']:.5f}"
            self.print_line(f"Extrapolated to zero variance, which is not variational: {energy}")

    def _print_tower(self, levels: list[TowerLevel]) -> None:
        table = Table("phase", "sector", "energy", "gap", box=None)
        for level in levels:
            energy = f"{level['energy']:.5f} ± {level['error']:.5f}"
            gap = f"{level['gap']:.5f} ± {level['gap_error']:.5f}"
            table.add_row(*map(Text, [str(level["phase"]), level["sector"], energy, gap]))
        self._console.print(table)
