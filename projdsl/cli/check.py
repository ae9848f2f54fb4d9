"""`projdsl check`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from projdsl.cli.options import SystemOptions, json_option, plugin_option, set_option
from projdsl.cli.output import format_count, print_error, print_json
from projdsl.config.errors import ConfigDiagnostic, ConfigError

if TYPE_CHECKING:
    from projdsl.config.schema import RunConfig
    from projdsl.config.validation import CheckReport
    from projdsl.language import System


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--key", "keys", multiple=True, help="Check the specs under this key instead of 'projector'.")
@click.option("--bind", "bound", multiple=True, metavar="NAME", help="A name that your program binds.")
@click.option("--no-system", is_flag=True, help="Check only keys, syntax and names, without loading JAX.")
@click.option("--lattice", metavar="EXPR", help="Check against this lattice, such as 'square(4)'.")
@click.option("--hilbert", metavar="EXPR", help="Check against this space, such as 'fermions(7, 7)'.")
@click.option("--hamiltonian", metavar="EXPR", help="Check against this Hamiltonian, such as 'hubbard(U=8)'.")
@click.option("--config", metavar="FILE", help="Check against the system of this run file.")
@set_option
@plugin_option
@json_option
def check(
    files: tuple[str, ...],
    keys: tuple[str, ...],
    bound: tuple[str, ...],
    no_system: bool,
    config: str | None,
    overrides: tuple[str, ...],
    as_json: bool,
    **parts: str | None,
) -> None:
    """Check run files, and the specs in any other config file.

    Reads TOML, YAML and JSON, and reports every error with its file, line and column. The exit status is 2
    if there is one.
    """
    from projdsl.config.run_file import load_run_file_summary
    from projdsl.config.validation import check_file

    system = load_run_file_summary(config).system if config else {}
    system |= {part: text for part, text in parts.items() if text is not None}
    reports = []
    for file in files:
        report = check_file(
            file,
            keys=keys,
            overrides=overrides,
            bound=bound,
            system=system,
            build=None if no_system else _build_system,
            check_run=_check_run,
        )
        reports.append(report)
        if not as_json:
            _print_report(report, no_system)
    if as_json:
        print_json({"files": [_serialize_report(report) for report in reports]})
    if any(report.errors for report in reports):
        raise click.exceptions.Exit(2)


def _build_system(parts: dict[str, str]) -> "System":
    return SystemOptions(parts).build_system()


def _check_run(config: "RunConfig") -> None:
    """Run the checks that `projdsl run` makes before training, such as whether each sampler can move."""
    from projdsl.runs.problem import Problem

    Problem(config).check()


def _print_report(report: "CheckReport", no_system: bool) -> None:
    print_error(ConfigError(*report.errors))
    for note in report.notes:
        click.echo(f"{note.location}: note: {note.error.message}")
    if report.system:
        scope = f"checked against the system {', '.join(report.system.values())}"
    elif no_system or report.errors:
        scope = "not checked against a system"
    else:
        scope = "not checked against a system: only syntax and names. Add --lattice and --hilbert for that"
    if report.spec_count or not report.errors:
        kind = "" if report.kind == "file" else f"{report.kind} with "
        scope = f"{kind}{format_count(report.spec_count, 'spec')}, {scope}"
    status = format_count(len(report.errors), "fault") if report.errors else "ok"
    click.echo(f"{report.file}: {status} ({scope})")


def _serialize_diagnostic(diagnostic: ConfigDiagnostic) -> dict[str, object]:
    error = diagnostic.error
    return {**asdict(diagnostic.location), "message": error.message, "details": error.details}


def _serialize_report(report: "CheckReport") -> dict[str, object]:
    return {
        "file": report.file,
        "kind": report.kind,
        "specs": report.spec_count,
        "system": report.system,
        "faults": [_serialize_diagnostic(error) for error in report.errors],
        "notes": [_serialize_diagnostic(note) for note in report.notes],
        "ok": not report.errors,
    }
