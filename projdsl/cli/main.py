"""The `projdsl` command."""

import importlib
from typing import Any

import click

from projdsl.cli.output import abbreviate_warnings, print_error
from projdsl.cli.startup import configure_process
from projdsl.errors import SpecError, format_suggestion

BAD_INPUT_STATUS = 2

# Each command is the function of the same name in this module of `projdsl.cli`.
_COMMAND_MODULES = {
    "run": "run",
    "explain": "explain",
    "exact": "exact",
    "sectors": "exact",
    "repl": "repl.command",
    "check": "check",
    "fmt": "fmt",
}


class _LazyGroup(click.Group):
    """Imports each command on first use, and reports a `SpecError` as a message with exit status 2."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only the console script and `python -m` come through here. Click's test runner calls `main`.
        configure_process()
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMAND_MODULES:
            return getattr(importlib.import_module(f"projdsl.cli.{_COMMAND_MODULES[cmd_name]}"), cmd_name)
        if ctx.resilient_parsing:
            return None
        ctx.fail(f"No such command {cmd_name!r}. {format_suggestion(cmd_name, _COMMAND_MODULES)}")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with abbreviate_warnings():
                return super().invoke(ctx)
        except BrokenPipeError:  # Click exits silently on this, as under `| head`.
            raise
        except (SpecError, OSError) as error:
            print_error(error)
            ctx.exit(BAD_INPUT_STATUS)


@click.group(
    "projdsl",
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="projdsl")
def main() -> None:
    """Symmetry projectors for neural quantum states, in one line of text.

    \b
    projdsl explain 'translate(k=0) |> spinflip(-1)' --lattice 'chain(8)' --hilbert 'spins(1/2, sz=0)'
    projdsl run examples/quickstart.toml
    """
