"""Import of JAX and NetKet in a background thread.

They load while the user types. Ctrl-C reaches only the main thread, so it cannot interrupt the import.
"""

import importlib
import threading
from concurrent.futures import Future
from functools import cache
from typing import TYPE_CHECKING

from projdsl.cli.startup import import_netket

if TYPE_CHECKING:
    from jax.sharding import Mesh


@cache
def start_import() -> "Future[Mesh]":
    """Start the import thread once. The future holds the device mesh that NetKet set in that thread."""
    future: Future[Mesh] = Future()

    def import_libraries() -> None:
        try:
            import_netket()
            importlib.import_module("projdsl.runs.problem")
            future.set_result(importlib.import_module("jax.sharding").get_mesh())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=import_libraries, name="projdsl-imports", daemon=True).start()
    return future


def wait_for_import() -> None:
    """Block until the libraries are imported, and set NetKet's device mesh in the calling thread."""
    mesh = start_import().result()
    import jax

    if not mesh.empty and jax.sharding.get_abstract_mesh().empty:
        jax.sharding.set_mesh(mesh)


def is_import_running() -> bool:
    """Return whether the import thread has started and not finished."""
    return start_import.cache_info().currsize > 0 and not start_import().done()
