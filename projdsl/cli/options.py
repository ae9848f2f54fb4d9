"""The options that several commands share. Slow imports are deferred, so that `--help` stays fast."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from projdsl.cli.plugins import load_plugins
from projdsl.cli.startup import import_netket
from projdsl.errors import CommandError

if TYPE_CHECKING:
    from projdsl.language import System

_PART_EXAMPLES = {"lattice": "square(4)", "hilbert": "spins(1/2, sz=0)", "hamiltonian": "heisenberg"}
_MAX_UTF8_BYTES_PER_CHARACTER = 4

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a setting of the file: seed=1, train.steps=50 (all phases), train.0.steps=50 (the first).",
)

plugin_option = click.option(
    "--plugin",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    expose_value=False,
    callback=lambda context, _, files: None if context.resilient_parsing else load_plugins(files),
    help="A Python file that defines stages, models, lattices, Hamiltonians or observables.",
)


def read_spec(argument: str) -> str:
    """Return the text of a SPEC argument, reading standard input if it is `-`."""
    if argument != "-":
        return argument
    from projdsl.syntax.parser import MAX_LENGTH

    return sys.stdin.buffer.read(_MAX_UTF8_BYTES_PER_CHARACTER * MAX_LENGTH + 1).decode(errors="replace")


@dataclass(frozen=True)
class SystemOptions:
    """The system that the command line describes. An option overrides the `--config` file."""

    parts: dict[str, str]
    """The expression of each of `lattice`, `hilbert` and `hamiltonian` that was given."""
    projector: str | None = None
    """The last projector in the `--config` file."""
    model: str | None = None
    """The last model in the `--config` file."""

    def build_system(self, *required: str) -> "System":
        """Evaluate the expressions, or raise `CommandError` if one of the `required` parts is missing."""
        from projdsl.language import build_system, check_expression
        from projdsl.language.context import SYSTEM_KINDS

        if missing := [part for part in required if part not in self.parts]:
            example = " ".join(f"--{part} '{_PART_EXAMPLES[part]}'" for part in missing)
            raise CommandError(
                f"this needs {' and '.join(f'--{part}' for part in missing)}",
                None,
                f"Add, for example, {example}, or name a run file with --config.",
            )
        for part, text in self.parts.items():
            if errors := check_expression(text, SYSTEM_KINDS[part]):
                raise errors[0]
        import_netket()
        return build_system(*map(self.parts.get, SYSTEM_KINDS))

    def resolve_spec(self, argument: str | None) -> str:
        """Return the SPEC argument or, if it is None, the last projector of the `--config` file."""
        if argument is not None:
            return read_spec(argument)
        if self.projector is None:
            hint = "Give one in quotes, or a --config file with a projector."
            raise CommandError("no spec is given", None, hint)
        return self.projector


def system_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the Click options that describe a system, and pass them to `command` as one argument, `options`."""

    @functools.wraps(command)
    def invoke_command(config: str | None, overrides: tuple[str, ...], **arguments: Any) -> None:
        parts = {part: text for part in _PART_EXAMPLES if (text := arguments.pop(part)) is not None}
        if config is None:
            if overrides:
                raise click.UsageError("--set changes a setting of the --config file, and none is given.")
            return command(options=SystemOptions(parts), **arguments)
        from projdsl.config.run_file import load_run_file_summary, locate_spec_errors

        summary = load_run_file_summary(config, overrides)
        with locate_spec_errors(config, overrides):
            options = SystemOptions(summary.system | parts, summary.projector, summary.model)
            return command(options=options, **arguments)

    decorators = [
        click.option("--lattice", metavar="EXPR", help="The lattice or graph G, such as 'square(4)'."),
        click.option("--hilbert", metavar="EXPR", help="The space, such as 'fermions(7, 7)'."),
        click.option("--hamiltonian", metavar="EXPR", help="The Hamiltonian, such as 'hubbard(U=8)'."),
        click.option("--config", metavar="FILE", help="Take the system from this run file."),
        set_option,
        plugin_option,
    ]
    return functools.reduce(
        lambda function, decorate: decorate(function), reversed(decorators), invoke_command
    )
