"""Import of `--plugin` files. A config file can never name code to run."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path

from projdsl.config.errors import SourceLocation, make_config_error


def load_plugins(files: Iterable[str]) -> None:
    """Import each Python file, so that its decorated functions are registered.

    Raises:
        ConfigError: At the line of the file that raised an exception.
    """
    for file in files:
        name = f"projdsl_plugin_{Path(file).stem}"
        loader = SourceFileLoader(name, file)
        specification = importlib.util.spec_from_loader(name, loader)
        assert specification is not None
        # Dataclasses, and so Flax modules, look their module up here.
        module = sys.modules[name] = importlib.util.module_from_spec(specification)
        try:
            loader.exec_module(module)
        except Exception as error:
            lines = [
                frame.lineno or 0
                for frame in traceback.extract_tb(error.__traceback__)
                if frame.filename == file
            ]
            line = lines[-1] if lines else getattr(error, "lineno", None) or 0
            raise make_config_error(
                SourceLocation(file, line, 1), f"the plugin raised {type(error).__name__}: {error}"
            ) from error
