"""A run's output directory: locking, the checkpoint to start from, and every write and deletion."""

import fcntl
import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from projdsl.config.schema import RunConfig
from projdsl.errors import RunError, StorageError
from projdsl.runs.checkpoint import CURRENT, Checkpoint, read_checkpoint, write_atomically, write_checkpoint
from projdsl.runs.distributed import all_reduce_any, is_writer
from projdsl.runs.ownership import DATA_FILES, RESULT, is_run_output, sign_png
from projdsl.runs.results import build_result
from projdsl.runs.resuming import resume_checkpoint


@dataclass
class OutputDirectory:
    """A locked output directory. Its methods write only in the writer process."""

    path: Path
    checkpoint: Checkpoint
    holds_old_run: bool
    """Whether the run that `overwrite` replaces is still on disk. The first `save_checkpoint` deletes it."""

    def save_checkpoint(self) -> None:
        """Write the checkpoint, and then delete the other files of an overwritten run."""
        if is_writer():
            write_checkpoint(self.path, self.checkpoint, keep_previous=not self.holds_old_run)
            if self.holds_old_run:
                self._delete_old_run()
        self.holds_old_run = False

    def save_result(self) -> None:
        """Write result.json."""
        if is_writer():
            text = json.dumps(build_result(self.checkpoint), indent=1)
            write_atomically(self.path / RESULT, text.encode() + b"\n")

    def save_picture(self, stem: str, image: bytes) -> str:
        """Write the PNG `image` as `stem`.png, or as `stem`.1.png and so on if another file has that name.

        Returns:
            The file name that was used.
        """
        names = (f"{stem}.{number}.png" if number else f"{stem}.png" for number in itertools.count())
        paths = (self.path / name for name in names)
        path = next(path for path in paths if not path.exists(follow_symlinks=False) or is_run_output(path))
        write_atomically(path, sign_png(image, path.name))
        return path.name

    def _delete_old_run(self) -> None:
        for path in [*(self.path / name for name in DATA_FILES if name != CURRENT), *self.path.glob("*.png")]:
            if is_run_output(path):
                path.unlink()


def read_initial_checkpoint(directory: Path, config: RunConfig, resume: bool, overwrite: bool) -> Checkpoint:
    """The checkpoint that a run starts from, which has no phases for a new run. Nothing is written.

    Args:
        directory: The output directory, which need not exist.
        config: The run's settings.
        resume: Whether to continue a run that `directory` holds.
        overwrite: Whether to replace such a run.

    Returns:
        The checkpoint, with the settings `config`.

    Raises:
        RunError: If `directory` holds a run that can be neither resumed nor replaced, or another
            program's file with the name of a result or a checkpoint.
    """
    if resume and overwrite:
        raise RunError("--resume keeps the existing run and --overwrite discards it: choose one")
    if directory.exists() and not directory.is_dir():
        raise RunError(f"{directory} is a file, not a directory", None, "Name a directory with --out.")
    existing_names = [name for name in DATA_FILES if (directory / name).exists()]
    checkpoint = Checkpoint(config, [])
    if resume and any(is_run_output(directory / name) for name in existing_names):
        checkpoint = resume_checkpoint(read_checkpoint(directory), config, str(directory))
    for name in existing_names:
        if not is_run_output(directory / name):
            advice = "Move it, or name another directory with --out. --overwrite replaces only a run's files."
            raise RunError(f"{directory / name} is not a run's file, and would be replaced", None, advice)
    if existing_names and not resume and not overwrite:
        advice = (
            "Continue it with --resume, name another directory with --out, or discard it with --overwrite."
        )
        raise RunError(f"{directory} already holds a run ({existing_names[0]})", None, advice)
    return checkpoint


@contextmanager
def lock_output_directory(
    directory: Path, config: RunConfig, resume: bool, overwrite: bool
) -> Iterator[OutputDirectory]:
    """Create `directory` and lock it against other runs. The arguments are `read_initial_checkpoint`'s.

    Raises:
        RunError: If another run holds the lock, or the processes see different files.
        StorageError: If the directory or its lock file cannot be created.
    """
    with ExitStack() as stack:
        if is_writer():
            _acquire_lock(directory, stack)
        checkpoint = read_initial_checkpoint(directory, config, resume, overwrite)
        has_started = bool(checkpoint.phases)
        is_seen, is_missed = all_reduce_any(has_started, not has_started)
        if is_seen and is_missed:
            raise RunError(f"only some processes see the run in {directory}", None, "Use a shared directory.")
        (holds_old_run,) = all_reduce_any(overwrite and any((directory / n).exists() for n in DATA_FILES))
        yield OutputDirectory(directory, checkpoint, holds_old_run)


def _acquire_lock(directory: Path, stack: ExitStack) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        fcntl.flock(stack.enter_context((directory / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        advice = "Name another directory with --out."
        raise RunError(f"another run is writing to {directory}", None, advice) from None
    except OSError as error:
        raise StorageError(f"cannot write to {directory}: {error.strerror}") from error
