"""The commands of the REPL. Each handler's docstring is the help text of its command."""

import re
from collections.abc import Callable
from pathlib import Path

import click

from projdsl.cli.output import build_table, get_first_paragraph
from projdsl.cli.repl import amplitudes, inspection, measurements, parameters
from projdsl.cli.repl.session import PART_KINDS
from projdsl.cli.repl.shell import Command, Handler, Shell
from projdsl.errors import CommandError, format_suggestion
from projdsl.language.plugins import resolve_entry
from projdsl.language.registry import KIND_HEADINGS, REGISTRY
from projdsl.syntax import unparse

COMMANDS: dict[str, Command] = {}

_MAX_SAMPLE_COUNT = 2**20
_MAX_LEVEL_COUNT = 1000
_INPUT_FORMS = [
    ("SPEC", "Compile a spec and show its parameter tree."),
    ("|> STAGE", "Add stages to the pipeline."),
    ("let NAME = ...", "Name stages or a value for later lines."),
    ('params["base"]', "Show parameter values. Arrays take indices and slices too."),
]


def _register_command(name: str, parameters: str = "") -> Callable[[Handler], Handler]:
    def add_command(handler: Handler) -> Handler:
        COMMANDS[name] = Command(name, parameters, handler)
        return handler

    return add_command


def _register_part_command(part: str, doc: str) -> None:
    def show_or_set_part(shell: Shell, text: str) -> None:
        if not text:
            shell.console.print(f"{part}: {shell.session.describe_part(part)}")
            shell.console.print(f"Choices: {', '.join(REGISTRY.list_names(PART_KINDS[part]))}", style="dim")
            return
        session, notes = shell.session.replace_part(part, text)
        for note in notes:
            shell.console.print(f"note: {note}", style="yellow")
        if part == "model":
            shell.console.print(inspection.render_overview(session))
        else:
            size = inspection.describe_part_size(session, part)
            shell.console.print(f"{part}: {session.describe_part(part)}{size}")
        shell.push_session(session)

    show_or_set_part.__doc__ = doc
    _register_command(part, "[EXPR]")(show_or_set_part)


_register_part_command("lattice", "Show or set the lattice G, as in :lattice chain(8)")
_register_part_command("hilbert", "Show or set the space, as in :hilbert fermions(7, 7)")
_register_part_command("hamiltonian", "Show or set the Hamiltonian, as in :hamiltonian hubbard(U=8)")
_register_part_command("model", "Show or set the network, as in :model backflow(width=64)")


def _parse_count(text: str, max_count: int) -> int | None:
    if text and not (re.fullmatch(r"[0-9]{1,9}", text) and 1 <= int(text) <= max_count):
        raise CommandError(f"expected a whole number from 1 to {max_count:,}, not {text!r}")
    return int(text) if text else None


def _parse_path(text: str) -> Path:
    return Path(text.strip().strip("\"'")).expanduser()


def _parse_run_argument(text: str) -> tuple[Path, int | None]:
    """Split `PATH [--phase N]`."""
    if match := re.fullmatch(r"(.*)\s--phase[\s=]*(\S+)", text):
        return _parse_path(match[1]), _parse_count(match[2], _MAX_LEVEL_COUNT)
    return _parse_path(text), None


@_register_command("tree", "[PATH]")
def _show_tree(shell: Shell, text: str) -> None:
    """Show the parameter tree with each array's norm, mean, range and NaN count, or the subtree at PATH.

    PATH is written base/Dense or params["base"]["Dense"]. The leading base keys may be omitted: :tree Dense
    """
    shell.console.print(parameters.render_subtree(shell.session, text))


@_register_command("diff", "[PATH] [--phase N]")
def _show_difference(shell: Shell, text: str) -> None:
    """Compare the parameters with those of the run or saved state at PATH, array by array.

    Without PATH, compare with the run that was loaded before the current one.
    """
    from projdsl.cli.repl.files import load_session

    session = shell.session
    if text:
        path, phase = _parse_run_argument(text)
        reference = load_session(path, session, phase)
        if reference.trained is None or reference.trained is session.trained:
            raise CommandError(f"{path} holds no trained parameters", None, "Name a run's output directory.")
    else:
        loaded = [s for s in shell.undo_stack if s.trained and s.trained is not session.trained]
        if not loaded:
            raise CommandError("no other run has been loaded", None, "Name one, as in :diff runs/quickstart")
        reference = loaded[-1]
    shell.console.print(parameters.render_difference(session, reference))


@_register_command("plan")
def _show_plan(shell: Shell, _: str) -> None:
    """Show the steps as written and after optimisation, and the rewrites that were applied."""
    shell.console.print(inspection.render_plans(shell.session.require_pipeline()))


@_register_command("chars", "[GROUP]")
def _show_characters(shell: Shell, text: str) -> None:
    """Show a group's character table, as in :chars C4v or :chars space(G), k=(pi, 0)

    The default is the group of the pipeline's last group stage, or else the lattice's point group.
    """
    shell.console.print(inspection.render_character_table(shell.session, text))


@_register_command("sectors")
def _show_sectors(shell: Shell, _: str) -> None:
    """List the symmetry sectors with their dimensions and, given a Hamiltonian, their energies.

    The sectors are restricted by the pipeline's masks, such as gauss.
    """
    session, system = shell.session, shell.session.system
    from projdsl.cli.exact import render_sectors

    masks = [step.text for step in session.pipeline.plan.steps if step.is_mask] if session.pipeline else []
    shell.console.print(render_sectors(system, " |> ".join(masks) or None, **session.bindings))


@_register_command("amp", "[CONFIGURATION]")
def _show_amplitudes(shell: Shell, text: str) -> None:
    """Show one configuration's amplitude after each stage, as in :amp uudd or :amp [1, 1, -1, -1]

    Give one value for each mode, or one letter for each site: u and d for spins 1/2; u, d, 0 and 2 for
    electrons. The default is a random configuration.
    """
    shell.console.print(amplitudes.render_amplitudes(shell.session, text))


@_register_command("energy", "[SAMPLES]")
def _show_energy(shell: Shell, text: str) -> None:
    """Measure the energy of the projected network: exactly on a small space, or else from samples."""
    shell.session.require_hamiltonian()
    shell.console.print(measurements.render_energy(shell.session, _parse_count(text, _MAX_SAMPLE_COUNT)))


@_register_command("weight", "[SPEC]")
def _show_weight(shell: Shell, text: str) -> None:
    """Measure the share ⟨ψ|P|ψ⟩/⟨ψ|ψ⟩ of the bare network that lies in the pipeline's sector.

    With SPEC, measure the share of the projected state in that sector, as in :weight spinflip(-1)
    """
    shell.console.print(measurements.render_weight(shell.session, text))


@_register_command("measure", "[NAME]")
def _show_observable(shell: Shell, text: str) -> None:
    """Measure an observable in the projected state, as in :measure total_spin

    Without NAME, list the observables.
    """
    if not text:
        shell.console.print(f"Choices: {', '.join(REGISTRY.list_names('observable'))}")
        return
    shell.console.print(measurements.render_observable(shell.session, text))


@_register_command("exact", "[N]")
def _show_exact_energies(shell: Shell, text: str) -> None:
    """Find the N lowest energies of the pipeline's sector by exact diagonalisation."""
    session, level_count = shell.session, _parse_count(text, _MAX_LEVEL_COUNT) or 1
    session.require_hamiltonian()
    from projdsl.cli.exact import render_exact

    shell.console.print(render_exact(session.system, session.spec or "", n=level_count, **session.bindings))


@_register_command("load", "PATH [--phase N]")
def _load_session(shell: Shell, text: str) -> None:
    """Load a run file's system and last phase, or the trained state in a run's output directory.

    A file from projdsl.save is loaded into the current system and model.
    """
    from projdsl.cli.repl.files import load_session

    path, phase = _parse_run_argument(text)
    session = load_session(path, shell.session, phase)
    shell.console.print(f"Loaded {session.describe_parts()}")
    shell.console.print(inspection.render_overview(session, show_values=session.trained is not None))
    shell.push_session(session)


@_register_command("save", "FILE [--overwrite]")
def _save_session(shell: Shell, text: str) -> None:
    """Write the system, the model and the pipeline as a run file, in TOML, YAML or JSON."""
    from projdsl.cli.repl.files import save_session

    name = text.removesuffix(" --overwrite")
    click.echo(save_session(_parse_path(name), shell.session, overwrite=name != text))


@_register_command("undo")
def _undo_change(shell: Shell, _: str) -> None:
    """Revert the last change."""
    if not shell.undo_stack:
        raise CommandError("there is nothing to undo")
    session = shell.session = shell.undo_stack.pop()
    stages = " |> ".join(map(unparse, session.stages)) or "no pipeline"
    shell.console.print(f"Back to {stages}, on {session.describe_parts()}")


@_register_command("help", "[NAME]")
def _show_help(shell: Shell, text: str) -> None:
    """List the commands, or explain a command or any name of the language."""
    name, console = text.removeprefix(":"), shell.console
    if not name:
        rows = [(command.usage, get_first_paragraph(command.doc)) for command in COMMANDS.values()]
        console.print(build_table(_INPUT_FORMS + rows), "")
        for kind in ("stage", "group", "observable"):
            names = ", ".join(entry.name for entry in REGISTRY.list_entries(kind))
            console.print(f"{KIND_HEADINGS[kind]}: {names}")
    elif name in COMMANDS:
        console.print(COMMANDS[name].usage, style="bold")
        console.print(COMMANDS[name].doc)
    elif let := next((let for let in shell.session.definitions if let.name.name == name), None):
        console.print(unparse(let))
    elif name == "let":
        console.print("let NAME = VALUE names stages, a group or a value, as in let sector = translate(k=0)")
    elif name == "params":
        console.print('params shows parameter values, as in params["base"]["Dense"]["kernel"][0, :4]')
    else:
        _show_entry_help(shell, name)


def _show_entry_help(shell: Shell, name: str) -> None:
    resolve_entry(name)  # Registers the entry point of this name, if one is installed.
    entries = [entry for entry in REGISTRY.list_entries() if name == entry.name or entry.matches_name(name)]
    if not entries:
        suggestion = format_suggestion(name, [*REGISTRY.list_names(), *COMMANDS])
        raise CommandError(f"there is no help for {name}", None, suggestion)
    for entry in entries:
        shell.console.print(f"{entry.usage}   ({entry.kind})", style="bold")
        shell.console.print("\n\n".join(map(get_first_paragraph, entry.doc.split("\n\n"))))
        shell.console.print(f"Example: {entry.example}", style="dim")


@_register_command("quit")
def _quit_repl(shell: Shell, _: str) -> None:
    """Exit the REPL. Ctrl-D does the same."""
    shell.is_finished = True
