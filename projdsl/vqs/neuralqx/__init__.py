"""All support for neuraLQX 1.x. This module imports neither neuraLQX nor JAX; its submodules do."""

import importlib
import sys

from projdsl.errors import ModelError

_PACKAGE = "neuralqx"
_SUPPORTED_MAJOR_VERSION = "1"


def _get_imported_version() -> str | None:
    """Return the version of neuraLQX, or None if the program has not imported it."""
    return str(sys.modules[_PACKAGE].__version__) if _PACKAGE in sys.modules else None


def _is_supported(version: str) -> bool:
    return version.partition(".")[0] == _SUPPORTED_MAJOR_VERSION


def check_neuralqx_version(*objects: object) -> None:
    """Check that none of `objects` is from an unsupported version of neuraLQX.

    Raises:
        ModelError: If the class of an object, or one of its bases, is from neuraLQX 2 or later.
    """
    version = _get_imported_version()
    if version is None or _is_supported(version):
        return
    for value in objects:
        if any(cls.__module__.partition(".")[0] == _PACKAGE for cls in type(value).__mro__):
            raise ModelError(
                f"this {type(value).__name__} is from neuraLQX {version}, and projdsl supports only 1.x",
                None,
                "From version 2.0, neuraLQX is not built on NetKet's states, spaces and operators.",
                "Install 1.x with: pip install 'neuralqx<2' 'netket<3.22'",
            )


def load_neuralqx_support() -> None:
    """Define the projected state class and patch `Solver`, if the program has imported neuraLQX 1.x."""
    version = _get_imported_version()
    if version is not None and _is_supported(version):
        importlib.import_module(f"{__name__}.solver")
