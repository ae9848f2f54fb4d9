"""A readers-writer lock with which several processes compile at once, and each is timed alone."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

DIRECTORY_VARIABLE = "SPEED_LOCK_DIRECTORY"
"""The environment variable that names the directory of the lock files. Without it nothing is locked."""


@functools.cache
def _open_lock_file(name: str) -> IO[str]:
    return (Path(os.environ[DIRECTORY_VARIABLE]) / f"{name}.lock").open("w")


def _set_lock(name: str, operation: int) -> None:
    if DIRECTORY_VARIABLE in os.environ:
        fcntl.flock(_open_lock_file(name), operation)


def acquire_shared() -> None:
    """Wait until no process is being timed or waits for that, then hold the device together with others."""
    _set_lock("queue", fcntl.LOCK_EX)
    _set_lock("device", fcntl.LOCK_SH)
    _set_lock("queue", fcntl.LOCK_UN)


def release_shared() -> None:
    """Let other processes be timed."""
    _set_lock("device", fcntl.LOCK_UN)


@contextlib.contextmanager
def hold_exclusively() -> Iterator[None]:
    """Run the block while all other processes wait, and hold the shared lock afterwards."""
    _set_lock("queue", fcntl.LOCK_SH)
    release_shared()
    _set_lock("device", fcntl.LOCK_EX)
    try:
        yield
    finally:
        release_shared()
        _set_lock("queue", fcntl.LOCK_UN)
        acquire_shared()
