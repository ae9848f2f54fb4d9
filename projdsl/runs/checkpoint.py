"""The checkpoint: the whole state of a run in one msgpack file, with a format version and a checksum."""

import hashlib
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from flax import serialization

from projdsl.config.schema import RunConfig
from projdsl.errors import RunError, StorageError

FORMAT_VERSION = 2
CURRENT = "checkpoint.msgpack"
PREVIOUS = "checkpoint.previous.msgpack"

_READABLE_VERSIONS = range(1, FORMAT_VERSION + 1)
_ENVELOPE_PREFIX = b"\x83\xa6format"  # a msgpack map of three entries, whose first key is "format"


@dataclass
class PhaseRecord:
    """The saved progress of one phase."""

    variables: dict[str, Any] = field(default_factory=dict)
    """The variables of the bare network."""
    stage_variables: dict[str, np.ndarray] = field(default_factory=dict)
    """The variables that the projector's stages own, by path."""
    stages: list[str] | None = None
    """The text of each stage, innermost first. Format 1 does not have it."""
    sector_id: str | None = None
    """A digest of the projector's symmetry sector and masks. Format 1 does not have it."""
    energies: list[float] = field(default_factory=list)
    """The sampled energy of each completed step."""
    subgroup_orders: list[int] = field(default_factory=list)
    """The number of terms of each subgroup that the phase trains under before its own sector."""
    subgroup_end_steps: list[int] = field(default_factory=list)
    """The number of completed steps at the end of each subgroup that the phase has left."""
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    chains_and_optimiser: dict[str, np.ndarray] = field(default_factory=dict)
    """The trainer's snapshot. If it is empty, resuming restarts the chains and the momentum."""
    result: dict[str, Any] | None = None
    """The closing measurement, or None while the phase is unfinished."""


@dataclass
class Checkpoint:
    """The settings of a run, and one record for each phase that has started."""

    config: RunConfig
    phases: list[PhaseRecord]


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` by a rename, so that a killed process or a full disk leaves the old file intact.

    Raises:
        StorageError: If the operating system reports an error.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if temporary_path.is_file():
            temporary_path.unlink()
        advice = "The existing files are intact. Fix the write error, then rerun (a run with --resume)."
        raise StorageError(f"cannot write {path}: {error.strerror}", None, advice) from error


def encode_envelope(content: dict[str, Any]) -> bytes:
    """Serialise `content` with the format version and a SHA-256 checksum."""
    payload = serialization.msgpack_serialize(content)
    checksum = hashlib.sha256(payload).hexdigest()
    return serialization.msgpack_serialize({"format": FORMAT_VERSION, "payload": payload, "sha256": checksum})


def is_envelope(content: bytes) -> bool:
    """Whether `content` starts like the output of `encode_envelope`. It may be truncated or corrupt."""
    return _ENVELOPE_PREFIX.startswith(content[: len(_ENVELOPE_PREFIX)])


def read_envelope(path: Path, recovery_advice: str = "") -> tuple[int, dict[str, Any]]:
    """Read a file that `encode_envelope` produced.

    Args:
        path: The file.
        recovery_advice: A sentence to add to the error for a corrupt file.

    Returns:
        The format version and the content.

    Raises:
        RunError: If the file is corrupt or its format version is unknown.
    """
    try:
        envelope = serialization.msgpack_restore(path.read_bytes())
        version = envelope["format"]
        is_readable = version in _READABLE_VERSIONS
        is_intact = not is_readable or hashlib.sha256(envelope["payload"]).hexdigest() == envelope["sha256"]
    except (ValueError, TypeError, KeyError, IndexError):
        is_intact = False
    if not is_intact:
        message = f"{path} is damaged, or projdsl did not write it"
        raise RunError(message, None, "Nothing has been changed.", recovery_advice)
    if not is_readable:
        message = f"{path} has format {version}, and this projdsl reads formats 1 to {FORMAT_VERSION}"
        raise RunError(message, None, "Use the version of projdsl that wrote it.")
    return version, serialization.msgpack_restore(envelope["payload"])


def write_checkpoint(directory: Path, checkpoint: Checkpoint, *, keep_previous: bool = True) -> None:
    """Write `checkpoint` to `directory`.

    Args:
        directory: The run's output directory.
        checkpoint: The state to save.
        keep_previous: Whether to copy the existing checkpoint to `PREVIOUS` first.

    Raises:
        StorageError: If a file cannot be written.
    """
    phases = [asdict(phase) for phase in checkpoint.phases]
    content = encode_envelope({"config": checkpoint.config.model_dump(), "phases": phases})
    if keep_previous and (directory / CURRENT).exists():
        write_atomically(directory / PREVIOUS, (directory / CURRENT).read_bytes())
    write_atomically(directory / CURRENT, content)


def read_checkpoint(directory: Path) -> Checkpoint:
    """Read the checkpoint in `directory`, of any supported format version.

    Raises:
        RunError: If the checkpoint is missing or corrupt, or its format version is unknown.
    """
    path, previous_path = directory / CURRENT, directory / PREVIOUS
    advice = f"Copy {previous_path} to {path} to resume from the previous checkpoint."
    advice = advice if previous_path.exists() else ""
    if not path.is_file():
        raise RunError(f"{directory} holds no {CURRENT}", None, advice or "Name a run's output directory.")
    version, content = read_envelope(path, advice)
    if "phases" not in content:
        raise RunError(f"{path} is a saved state, not a run's checkpoint", None, "Pass the file's own path.")
    phases = [PhaseRecord(**phase) for phase in content["phases"]]
    for phase in phases:
        # These snapshots describe a sampler or an optimiser with another state layout.
        if version == 1 or "['momentum']" in phase.chains_and_optimiser:
            phase.chains_and_optimiser = {}
    return Checkpoint(RunConfig.model_validate(content["config"]), phases)
