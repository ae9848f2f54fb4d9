"""Execution of a run's phases, with checkpoints from which a resumed run reaches the same result."""

import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from netket.vqs import MCState

from projdsl.config.run_file import load_run_file
from projdsl.config.schema import Phase, RunConfig
from projdsl.runs.chains import restart_half_of_chains
from projdsl.runs.checkpoint import PhaseRecord
from projdsl.runs.curriculum import Curriculum, select_subgroup_orders
from projdsl.runs.distributed import all_reduce_any, broadcast_number, is_writer
from projdsl.runs.exact_reference import ExactReference, ExactValues
from projdsl.runs.initial_state import build_initial_state, build_phase_penalty
from projdsl.runs.interrupts import defer_interrupts
from projdsl.runs.live_objects import extract_live_objects
from projdsl.runs.measurement import measure_energy, sum_energy_if_small
from projdsl.runs.observables import measure_observables
from projdsl.runs.output_directory import OutputDirectory, lock_output_directory, read_initial_checkpoint
from projdsl.runs.penalties import Penalty
from projdsl.runs.problem import Problem
from projdsl.runs.progress import Display
from projdsl.runs.results import PhaseResult, RunResult, build_result
from projdsl.runs.state_variables import (
    compute_sector_id,
    extract_network_variables,
    extract_stage_variables,
    list_stage_texts,
)
from projdsl.runs.trainer import Trainer

_MAX_EXPECTED_OVERLAP = 0.02


def run(
    config: str | os.PathLike[str] | Mapping[str, Any] | RunConfig,
    out: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> RunResult:
    """Train and measure each phase of a run.

    Args:
        config: The path of a run file, or a mapping of the same shape. In a mapping, the lattice, the
            space, the Hamiltonian and the models may be NetKet and Flax objects.
        out: The output directory. For a file, the default is `runs/` and the file's stem.
        resume: Whether to continue from the checkpoint in `out`, if there is one.
        overwrite: Whether to replace a run in `out`, once the new run has completed a step.
        quiet: Whether to suppress the progress display.

    Returns:
        The content of `out`/result.json.

    Raises:
        SpecError: If the settings are invalid, `out` cannot be used, or a phase fails.
        KeyboardInterrupt: On SIGINT or SIGTERM, after the current step is saved.
    """
    if isinstance(config, str | os.PathLike):
        out, config = out or get_default_output_directory(config), load_run_file(config)
    if out is None:
        raise TypeError("out is required for a mapping, as in run(config, out='runs/first')")
    config, live_objects = extract_live_objects(config)
    directory = Path(out)
    records = read_initial_checkpoint(directory, config, resume, overwrite).phases  # before the slow checks
    problem = Problem(config, live_objects)
    problem.check(records)
    with lock_output_directory(directory, config, resume, overwrite) as output:
        _Runner(problem, output, Display(quiet or not is_writer())).run_phases()
    return build_result(output.checkpoint)


def get_default_output_directory(file: str | os.PathLike[str]) -> Path:
    """The output directory of the run file `file` if none is given."""
    return Path("runs") / Path(file).stem


def _report_overlaps(phase: Phase, overlaps: list[float], notes: list[str]) -> dict[str, float]:
    """The squared `overlaps` by phase number. A note is appended to `notes` for each large one."""
    by_number = dict(zip(map(str, phase.orthogonal_to), overlaps, strict=True))
    notes += [
        f"The squared overlap with phase {number} is {overlap:.2f}, so this energy is not that of a higher "
        "level. Raise steps or overlap_penalty."
        for number, overlap in by_number.items()
        if overlap > _MAX_EXPECTED_OVERLAP
    ]
    return by_number


class _Runner:
    """Runs the unfinished phases of `problem`, and records them in the checkpoint of `output`."""

    def __init__(self, problem: Problem, output: OutputDirectory, display: Display) -> None:
        self._problem, self._output, self._display = problem, output, display
        self._config, self._hamiltonian = problem.config, problem.system.hamiltonian
        self._phases, self._records = problem.phases, output.checkpoint.phases
        self._exact_reference = ExactReference(problem)
        self._saved_at = time.monotonic()

    def run_phases(self) -> None:
        for index in range(len(self._phases)):
            self._display.print_heading(self._config, index)
            if index == len(self._records) or self._records[index].result is None:
                self._run_phase(index)
            self._output.save_result()
            self._display.print_result(build_result(self._output.checkpoint)["phases"][index])
        self._display.print_summary(build_result(self._output.checkpoint))
        if self._config.pictures and is_writer():
            self._save_pictures()
        all_reduce_any(False)  # a barrier, so that no process returns before the files exist

    def _run_phase(self, index: int) -> None:
        self._saved_at = time.monotonic()
        with self._display.show_status("compiling"):
            if index == len(self._records):
                state, notes = build_initial_state(self._problem, index, self._records)
                phase = self._phases[index]
                orders = select_subgroup_orders(state, phase, self._problem.is_untrained(index))
                if orders:
                    notes.append(
                        f"Training starts under subgroups of {', '.join(map(str, orders))} elements."
                    )
                sector_id = compute_sector_id(state)
                self._records.append(PhaseRecord(notes=notes, sector_id=sector_id, subgroup_orders=orders))
            else:
                state = self._problem.restore_state(index, self._records)
            penalty = build_phase_penalty(self._problem, index, self._records)
        record = self._records[index]
        self._display.print_notes(record.notes)
        if self._phases[index].steps:
            state, new_notes = self._train_state(index, state, penalty)
        else:
            new_notes = []
            self._record_variables(record, state)
            if not self._output.holds_old_run:
                self._save_checkpoint(record)
        result = self._measure_state(index, state, penalty, new_notes)
        self._display.print_notes(new_notes)
        record.notes += new_notes
        record.result, record.chains_and_optimiser = {**result, "notes": record.notes}, {}
        self._save_checkpoint(record)

    def _create_trainer(self, index: int, state: MCState, penalty: Penalty | None) -> Trainer:
        phase, record = self._phases[index], self._records[index]
        first_step = 0 if record.chains_and_optimiser else len(record.energies)

        def compute_penalty(state: MCState) -> jax.Array:
            assert penalty is not None
            return jnp.asarray(penalty.compute_local_values(state, len(record.energies)))

        trainer = Trainer(
            state,
            self._hamiltonian,
            phase,
            first_step=first_step,
            penalty=compute_penalty if penalty else None,
        )
        if record.chains_and_optimiser:
            trainer.restore(record.chains_and_optimiser)
        return trainer

    def _count_steps(self, index: int) -> int:
        return self._phases[index].steps * (len(self._records[index].subgroup_orders) + 1)

    def _compute_progress(self, index: int) -> float:
        """The completed fraction of the steps or the minutes of phase `index`. It is 0 before any step."""
        phase, record = self._phases[index], self._records[index]
        if phase.minutes is None or not record.energies:
            return len(record.energies) / self._count_steps(index)
        seconds = broadcast_number(record.seconds + time.monotonic() - self._saved_at)
        return min(seconds / (60 * phase.minutes), 1.0)

    def _train_state(self, index: int, state: MCState, penalty: Penalty | None) -> tuple[MCState, list[str]]:
        """Take the remaining steps of phase `index`, and return the trained state and notes on the steps."""
        phase, record = self._phases[index], self._records[index]
        curriculum = Curriculum(state, phase, record)
        trainer = self._create_trainer(index, curriculum.state, penalty)
        if record.energies:
            restart = "" if record.chains_and_optimiser else ", with new chains and no momentum"
            total = "" if phase.minutes else f" of {self._count_steps(index)}"
            self._display.print_line(f"  resumed at step {len(record.energies)}{total}{restart}")

        def save_progress() -> None:
            # An overwritten run is kept until the new one has completed a finite step.
            if not self._output.holds_old_run or any(map(math.isfinite, record.energies)):
                self._record_variables(record, trainer.state)
                record.chains_and_optimiser = trainer.snapshot()
                self._save_checkpoint(record)

        progress = self._compute_progress(index)
        progress_bar = self._display.show_progress(record.energies, progress)
        with defer_interrupts() as interrupted, progress_bar as update_progress:
            save_progress()
            while progress < 1:
                record.energies.append(trainer.step(curriculum.get_schedule_position(progress)))
                progress = self._compute_progress(index)
                if curriculum.advance_to(progress):
                    record.chains_and_optimiser, dropped_count = {}, trainer.dropped_steps
                    trainer = self._create_trainer(index, curriculum.state, penalty)
                    trainer.dropped_steps = dropped_count
                update_progress(progress)
                is_due = time.monotonic() - self._saved_at >= self._config.checkpoint_seconds
                must_stop, is_due = all_reduce_any(interrupted.is_set(), is_due)
                if must_stop or is_due or self._output.holds_old_run or progress >= 1:
                    save_progress()
                if must_stop:
                    raise KeyboardInterrupt
        if all_reduce_any(interrupted.is_set())[0]:
            raise KeyboardInterrupt
        curriculum.advance_to(1)
        self._record_variables(record, curriculum.state)
        dropped_count = trainer.dropped_steps
        notes = [f"{dropped_count} steps were not finite, and were dropped."] if dropped_count else []
        return curriculum.state, notes

    def _measure_state(
        self, index: int, state: MCState, penalty: Penalty | None, notes: list[str]
    ) -> PhaseResult:
        """The result of phase `index`. Notes on it are appended to `notes`."""
        phase, record = self._phases[index], self._records[index]
        pipeline = self._problem.compile_pipeline(phase.projector)
        exact_values, exact_start = ExactValues(), time.monotonic()
        if self._config.exact if phase.exact is None else phase.exact:
            with self._display.show_status("diagonalising"):
                references = penalty.references if penalty else ()
                exact_values = self._exact_reference.compute_values(index, state, references, notes)
        self._saved_at += time.monotonic() - exact_start  # `seconds` excludes the exact calculations
        with self._display.show_status("measuring"):
            exact_sum = exact_values.exact_sum or sum_energy_if_small(state, self._hamiltonian)
            if phase.steps:  # otherwise all chains are new
                restart_half_of_chains(state)
            measurement, retries = measure_energy(state, self._hamiltonian, phase.measure_samples, exact_sum)
            notes += retries
            result = measurement.summarize(state.hilbert)
            if observables := self._problem.build_observables(index):
                is_summed = exact_values.exact_sum is not None
                result["observables"] = measure_observables(
                    observables, state, measurement.samples, is_summed, notes, exact_values.eigenvector
                )
            if penalty and phase.orthogonal_to:
                result["overlaps"] = _report_overlaps(
                    phase, penalty.measure_overlaps(state, measurement.samples), notes
                )
        return {
            "model": phase.model,
            "projector": phase.projector,
            "steps": len(record.energies),
            "parameters": int(state.n_parameters),
            "passes": pipeline.passes if pipeline else 1,
            "seconds": record.seconds + time.monotonic() - self._saved_at,
            **({"penalized": True} if penalty else {}),
            **result,
            **exact_values.result_entries,
        }

    @staticmethod
    def _record_variables(record: PhaseRecord, state: MCState) -> None:
        record.variables = extract_network_variables(state)
        record.stage_variables, record.stages = extract_stage_variables(state), list_stage_texts(state)

    def _save_checkpoint(self, record: PhaseRecord) -> None:
        now = time.monotonic()
        record.seconds, self._saved_at = record.seconds + now - self._saved_at, now
        self._output.save_checkpoint()

    def _save_pictures(self) -> None:
        from projdsl.runs.pictures import render_run_pictures

        for stem, image in render_run_pictures(self._problem, self._output.checkpoint):
            if (name := self._output.save_picture(stem, image)) != f"{stem}.png":
                self._display.print_notes([f"{stem}.png is not this run's file, so the picture is {name}."])
