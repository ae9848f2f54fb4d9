"""The read-eval-print loop."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from projdsl.cli.output import print_error
from projdsl.cli.repl.background_import import start_import
from projdsl.cli.repl.commands import COMMANDS
from projdsl.cli.repl.session import DEFAULT_PARTS, Session, TrainedState
from projdsl.cli.repl.shell import Shell
from projdsl.errors import CommandError, SpecError
from projdsl.language import System
from projdsl.language.context import GraphLike
from projdsl.syntax.parser import is_incomplete

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator
    from netket.vqs import VariationalState

    from projdsl.pipeline import Pipeline


def repl(
    state: "VariationalState | None" = None,
    *,
    G: GraphLike = None,
    hamiltonian: "DiscreteOperator | None" = None,
    **bindings: Any,
) -> "Pipeline | None":
    """Open the REPL on a NetKet state.

    Args:
        state: Supplies the network and its variables, and its stages become the first pipeline. It is not
            modified. The default is an untrained RBM.
        G: The lattice. The default is that of a projected `state`.
        hamiltonian: The Hamiltonian. The default is that of a projected `state`.
        **bindings: Values of free names in specs, as in `projdsl.project`.

    Returns:
        The last pipeline of the session, or None if it has none.
    """
    if state is None:
        parts = {part: text for part, text in DEFAULT_PARTS.items() if part != "lattice" or G is None}
        hilbert = getattr(hamiltonian, "hilbert", None)
        parts = parts if hilbert is None else {"model": DEFAULT_PARTS["model"]}
        session = Session(parts, external_system=System(G, hilbert, hamiltonian), bindings=bindings)
        return run_repl_loop(session).pipeline
    trained = TrainedState(state, "your state")
    spec = " |> ".join(trained.stage_texts)
    if pipeline := getattr(state, "pipeline", None):
        G = pipeline.system.graph if G is None else G
        hamiltonian = pipeline.system.hamiltonian if hamiltonian is None else hamiltonian
        bindings = pipeline.bindings | bindings
    system = System(G, state.hilbert, hamiltonian)
    session = Session({}, external_system=system, bindings=bindings, trained=trained)
    return run_repl_loop(session.apply_line(spec) if spec else session).pipeline


def run_repl_loop(session: Session, *initial_lines: str) -> Session:
    """Execute `initial_lines`, then standard input until `:quit` or its end. Return the final session."""
    shell = Shell(session, COMMANDS)
    for line in initial_lines:
        shell.execute_input(line)
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    read_input = _create_terminal_reader(shell) if is_terminal else _read_plain_input
    while not shell.is_finished:
        try:
            _execute_and_report_errors(shell, read_input())
        except EOFError:
            break
        except KeyboardInterrupt:
            click.echo("Interrupted. :quit or Ctrl-D exits.")
        except UnicodeDecodeError:
            print_error(CommandError("the input is not UTF-8 text"), stderr=False)
    return shell.session


def _execute_and_report_errors(shell: Shell, text: str) -> None:
    try:
        shell.execute_input(text)
    except BrokenPipeError:
        raise
    except (SpecError, OSError) as error:
        print_error(error, stderr=False)
    except Exception as error:  # A user's model or stage can raise anything.
        print_error(SpecError(f"{type(error).__name__}: {error}"), stderr=False)


def _create_terminal_reader(shell: Shell) -> Callable[[], str]:
    from projdsl.cli.repl.editor import create_line_editor

    click.echo(f"projdsl on {shell.session.describe_parts()}")
    click.echo(
        "Type a spec, such as translate(k=0) |> spinflip(-1). Tab completes, :help lists the commands."
    )
    editor = create_line_editor(lambda: shell.session)
    editor.app.after_render += lambda _: start_import()  # type: ignore[arg-type]
    return editor.prompt


def _read_plain_input() -> str:
    """Read one input, with its continuation lines, from a pipe or a notebook."""
    text = input()
    while is_incomplete(text):
        try:
            line = input()
        except EOFError:
            break
        if not line.strip():
            break
        text += "\n" + line
    return text
