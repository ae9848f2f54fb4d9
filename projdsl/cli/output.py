"""Terminal output of the commands: tables, JSON, warnings and errors."""

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from projdsl.config.errors import ConfigError
from projdsl.errors import SpecError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table


def create_console(stderr: bool = False) -> "Console":
    """Return a console that prints strings literally, so that brackets in a spec are never markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def build_table(
    rows: Iterable[Sequence[str]], headings: Sequence[str] = (), numeric: bool = False
) -> "Table":
    """Return a borderless table. The first column labels the rows, and `numeric` right-aligns the others."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=bool(headings), pad_edge=False)
    for heading in headings:
        table.add_column(Text(heading))
    for label, *cells in rows:
        table.add_row(Text(label, "cyan"), *map(Text, cells))
    for index, column in enumerate(table.columns):
        column.overflow, column.justify = "fold", "right" if numeric and index else "left"
    return table


def get_first_paragraph(doc: str) -> str:
    """Return the text before the first blank line of `doc`, on one line."""
    return " ".join(doc.partition("\n\n")[0].split())


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` followed by the singular or plural noun. The default plural appends "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def print_json(value: object) -> None:
    """Print `value` to standard output as indented JSON."""
    click.echo(json.dumps(value, indent=2, ensure_ascii=False))


@contextmanager
def abbreviate_warnings() -> Iterator[None]:
    """Print each warning once, on one line, without the Python advice and links that NetKet appends."""
    printed_texts: set[str] = set()

    def print_warning(message: Warning | str, *_: object, **__: object) -> None:
        text = " ".join(map(get_first_paragraph, str(message).strip().split("\n\n")[:2]))
        if text not in printed_texts:
            printed_texts.add(text)
            click.echo(f"warning: {text}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = print_warning
        yield


def print_error(error: SpecError | OSError, stderr: bool = True) -> None:
    """Print an error without line wrapping, so that its carets stay aligned with the source text."""
    if isinstance(error, ConfigError):
        reports = [(f"{diagnostic.location}: ", str(diagnostic.error)) for diagnostic in error.diagnostics]
    elif isinstance(error, OSError) and error.filename:
        reports = [("", f"{error.filename}: {error.strerror}")]
    else:
        reports = [("", str(error))]
    for location, text in reports:
        message, *details = text.split("\n")
        prefix = click.style(location, bold=True) + click.style("error: ", fg="red", bold=True)
        details = [click.style(line, fg="red") if set(line) == {" ", "^"} else line for line in details]
        report = "\n".join([prefix + click.style(message, bold=True), *details])
        click.echo(report.encode(errors="backslashreplace").decode(), err=stderr)
