"""A trained state without its model and sampler, as a state file or a checkpoint holds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from netket.vqs import VariationalState

from projdsl.config.schema import ResolvedPhase
from projdsl.errors import RunError
from projdsl.runs.checkpoint import CURRENT, Checkpoint, PhaseRecord, read_checkpoint, read_envelope
from projdsl.runs.state_variables import (
    StageVariables,
    list_stage_texts,
    set_stage_variables,
    transfer_stage_variables,
)
from projdsl.syntax import parse


@dataclass(frozen=True, eq=False)
class SavedState:
    """A spec and variables. A state file holds every field except `source_name` and `model_text`."""

    source_name: str
    """The origin, for messages."""
    spec: str
    variables: dict[str, Any]
    """The variables of the bare network."""
    stage_variables: StageVariables
    stages: list[str] | None
    """The text of each stage, innermost first. It is None for a checkpoint of format 1."""
    model_text: str | None = None
    """The model's expression, for a state from a run."""
    probes: np.ndarray | None = None
    """Configurations at which `probe_logs` holds log ψ, for a state from a file."""
    probe_logs: np.ndarray | None = None

    @classmethod
    def from_record(cls, record: PhaseRecord, phase: ResolvedPhase, source_name: str) -> Self:
        """The state that `record` holds for `phase`."""
        spec = phase.projector or ""
        return cls(source_name, spec, record.variables, record.stage_variables, record.stages, phase.model)

    def copy_stage_variables(self, state: VariationalState) -> bool:
        """Assign the variables of the leading stages that `state` shares, and return whether any changed."""
        target_stages, stages = list_stage_texts(state), self.stages
        if stages is None:
            has_same_spec = bool(self.spec) and str(state.pipeline) == str(parse(self.spec))
            stages = target_stages if has_same_spec else []
        if not stages or not self.stage_variables:
            return False
        return set_stage_variables(
            state, transfer_stage_variables(self.stage_variables, stages, target_stages)
        )


def select_phase_index(checkpoint: Checkpoint, phase: int | None, directory: Path) -> int:
    """The index of the phase with the number `phase`, or of the last that has started.

    Args:
        checkpoint: The run's checkpoint.
        phase: The phase, counted from 1, or None for the last.
        directory: The run's directory, for the error message.

    Returns:
        The zero-based index.

    Raises:
        RunError: If the run in `directory` has not started that phase.
    """
    started_count = len(checkpoint.phases)
    number = started_count if phase is None else phase
    if not 1 <= number <= started_count:
        raise RunError(
            f"the run in {directory} has no phase {number}", None, f"It has started {started_count}."
        )
    return number - 1


def read_saved_state(path: Path, phase: int | None = None) -> SavedState:
    """Read a state file, or one phase of a run's directory.

    Args:
        path: The file or the directory.
        phase: For a directory, the phase, counted from 1. The default is the last that has started.

    Returns:
        The spec and the variables.

    Raises:
        RunError: If `path` holds neither a state nor a run with that phase.
    """
    if path.is_dir():
        checkpoint = read_checkpoint(path)
        index = select_phase_index(checkpoint, phase, path)
        record = checkpoint.phases[index]
        source_name = f"{path}, {'unfinished ' if record.result is None else ''}phase {index + 1}"
        return SavedState.from_record(record, checkpoint.config.phases[index], source_name)
    if not path.is_file():
        raise RunError(f"{path} does not exist", None, "Name a run's directory, or a file from projdsl.save.")
    if phase is not None:
        raise RunError(f"{path} is a file, and only a run's directory has phases", None, "Omit `phase`.")
    _, content = read_envelope(path)
    if "state" not in content:
        raise RunError(f"{path} is a run's checkpoint", None, f"Name the directory that holds its {CURRENT}.")
    return SavedState(str(path), **content["state"])
