"""Process-wide settings that shorten the start-up of commands. The Python API changes none of them."""

import atexit
import gc
import importlib
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

MAX_CACHE_BYTES = 2**30
"""The size above which the least recently used compiled programs are deleted."""

_owns_process = False


def get_user_directory(variable: str, default: str) -> Path:
    """Return projdsl's directory in the XDG base directory `variable`, or in `default` if it is unset."""
    base = os.environ.get(variable, "")
    return Path(base if os.path.isabs(base) else os.path.expanduser(default)) / "projdsl"


def configure_process() -> None:
    """Enable JAX's persistent compilation cache, unless the environment already sets its directory."""
    global _owns_process
    _owns_process = True
    # The interpreter's last collection would traverse every object of JAX and NetKet.
    atexit.register(gc.freeze)
    directory = get_user_directory("XDG_CACHE_HOME", "~/.cache") / "jax"
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not directory.is_absolute():
        return
    settings = {"jax_compilation_cache_dir": str(directory), "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            if jax := sys.modules.get("jax"):  # JAX reads the environment only when it is imported.
                jax.config.update(name, value)
    # After a failed access, as in a read-only home directory, JAX compiles the program as usual.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    atexit.register(lambda: prune_cache(directory, MAX_CACHE_BYTES) if "jax" in sys.modules else None)


def prune_cache(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used cache entries in `directory` until at most `max_bytes` remain.

    JAX's own size limit needs `filelock` and scans the directory at every write.
    """
    with suppress(OSError):  # Another process may prune at the same time.
        entries = [(path, path.stat()) for path in directory.glob("*-cache")]
        total_bytes = 0
        for path, status in sorted(entries, key=lambda entry: entry[1].st_atime, reverse=True):
            total_bytes += status.st_size
            if total_bytes > max_bytes or status.st_size == 0:
                path.unlink(missing_ok=True)


def import_netket() -> None:
    """Import NetKet without the garbage collections and the plotting library that slow its import."""
    if "netket" in sys.modules or not _owns_process:
        return
    gc.disable()
    try:
        if "matplotlib" not in sys.modules:
            # igraph imports pyplot if it can. Only its own drawing functions need it.
            sys.modules["matplotlib"] = None  # type: ignore[assignment]
            try:
                importlib.import_module("igraph")
            finally:
                del sys.modules["matplotlib"]
        importlib.import_module("netket")
        gc.freeze()
    finally:
        gc.enable()
