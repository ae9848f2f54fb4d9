"""`projdsl exact` and `projdsl sectors`."""

from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from projdsl.cli.options import SystemOptions, json_option, read_spec, system_options
from projdsl.cli.output import create_console, print_json
from projdsl.errors import SpecError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from projdsl.exact import SectorRow, Spectrum
    from projdsl.language import System

_PLOT_SUFFIXES = (".png", ".pdf", ".svg")

_memory_option = click.option(
    "--max-memory",
    type=click.FloatRange(min=0, min_open=True),
    metavar="GB",
    callback=lambda context, _, gigabytes: gigabytes and gigabytes * 1e9,
    help="Refuse a sector that needs more. The default is what the machine has free.",
)


@click.command()
@click.argument("spec", required=False)
@click.option("-n", "--levels", "n", type=click.IntRange(min=1), default=1, help="How many energies to find.")
@_memory_option
@system_options
@json_option
def exact(spec: str | None, n: int, max_memory: float | None, options: SystemOptions, as_json: bool) -> None:
    """Find the lowest energies in the sector of SPEC by exact diagonalisation.

    Without SPEC, the sector is that of the last projector in the --config file, or else the whole space.
    """
    text = options.resolve_spec(spec) if spec is not None or options.projector else ""
    spectrum = _solve_system(options.build_system("hilbert", "hamiltonian"), text, n, max_memory=max_memory)
    if as_json:
        levels = {"energies": spectrum.energies.tolist(), "spins": spectrum.spins}
        notes = [str(note) for note in spectrum.notes]
        print_json({"spec": text, "dimension": spectrum.dimension, **levels, "notes": notes})
    else:
        create_console().print(_render_spectrum(spectrum), soft_wrap=True)


@click.command()
@click.argument("within", required=False)
@click.option(
    "-n",
    "--levels",
    "n",
    type=click.IntRange(min=0),
    default=1,
    help="How many energies to find in each sector. 0 gives dimensions only.",
)
@click.option(
    "--plot",
    is_flag=False,
    flag_value="spectrum.png",
    metavar="[FILE]",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw the spectrum against momentum, as PNG, PDF or SVG. The default is spectrum.png.",
)
@_memory_option
@system_options
@json_option
def sectors(
    within: str | None,
    n: int,
    plot: Path | None,
    max_memory: float | None,
    options: SystemOptions,
    as_json: bool,
) -> None:
    """List a system's sectors: a spec for each, its dimension and, given a Hamiltonian, its lowest energy.

    WITHIN holds stages that every sector starts with, such as 'gauss(mod=3)' or 'total_spin(0)'.
    """
    if plot is not None:
        _validate_plot_options(plot, n)
    system = options.build_system("hilbert", *(["hamiltonian"] if plot else []))
    rows = _scan_sectors(system, within and read_spec(within), n=n, max_memory=max_memory)
    if as_json:
        print_json({"sectors": [asdict(row) for row in rows]})
    else:
        create_console().print(_render_sector_table(rows), soft_wrap=True)
    if plot is not None:
        from projdsl.exact.plotting import plot_spectrum

        if not any(row.energies for row in rows):
            raise SpecError("no sector was small enough to solve, so there is nothing to draw")
        plot_spectrum(rows).savefig(plot, dpi=150)
        create_console(stderr=True).print(f"Wrote {plot}", soft_wrap=True)


def render_exact(system: "System", spec: str, n: int = 1, **bindings: Any) -> "RenderableType":
    """Solve the sector of `spec` and format its `n` lowest energies."""
    return _render_spectrum(_solve_system(system, spec, n, **bindings))


def render_sectors(system: "System", spec: str | None, **bindings: Any) -> "RenderableType":
    """Solve every sector within `spec` and format the table."""
    return _render_sector_table(_scan_sectors(system, spec, **bindings))


def _solve_system(system: "System", spec: str, n: int, **keywords: Any) -> "Spectrum":
    from projdsl.exact import lowest

    return lowest(system.hamiltonian, spec, n, **{"G": system.graph, **keywords})


def _scan_sectors(system: "System", within: str | None, **keywords: Any) -> list["SectorRow"]:
    from projdsl.exact import sectors as scan_sectors

    return scan_sectors(
        system.hamiltonian, hilbert=system.hilbert, within=within, **{"G": system.graph, **keywords}
    )


def _validate_plot_options(path: Path, n: int) -> None:
    """Raise `SpecError` for an invalid `path` or `n`, before any sector is solved."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise SpecError(
            f"cannot draw to {path}", None, f"The name must end in {' or '.join(_PLOT_SUFFIXES)}."
        )
    if not path.parent.is_dir():
        raise SpecError(f"cannot draw to {path}: the directory {path.parent} does not exist")
    if n == 0:
        raise SpecError("--plot draws energies, and -n 0 finds none")


def _format_energy(value: float, digits: int) -> str:
    return f"{round(value, digits) + 0.0:.{digits}f}"


def _format_spin(spin: float) -> str:
    return str(Fraction(spin))


def _render_spectrum(spectrum: "Spectrum") -> "RenderableType":
    from rich.text import Text

    lines = [Text(f"note: {note}", "yellow") for note in spectrum.notes]
    lines.append(Text(f"dimension  {spectrum.dimension:,}"))
    energies = [_format_energy(energy, 12) for energy in spectrum.energies]
    width = max(map(len, energies)) if spectrum.spins else 0
    for level, energy in enumerate(energies):
        label = f"  S = {_format_spin(spectrum.spins[level])}" if spectrum.spins else ""
        lines.append(Text(f"{f'E{level}':<11}{energy:>{width}}{label}"))
    return Text("\n").join(lines)


def _render_sector_table(rows: list["SectorRow"]) -> "RenderableType":
    """Format `rows` as padded lines. A Rich table would wrap or truncate the specs, which users copy."""
    from rich.text import Text

    level_count = max((len(row.energies) for row in rows), default=0)
    columns = {"dimension": ["?" if row.dimension is None else f"{row.dimension:,}" for row in rows]}
    if any(row.degeneracy > 1 for row in rows):
        columns["momenta"] = [str(row.degeneracy) for row in rows]
    for level in range(level_count):
        cells = [_format_energy(row.energies[level], 9) if level < len(row.energies) else "" for row in rows]
        columns[f"E{level}" if level_count > 1 else "energy"] = cells
        spins = [
            _format_spin(row.spins[level]) if level < len(row.spins or ()) and row.spins else ""
            for row in rows
        ]
        if any(spins):
            columns[f"S{level}" if level_count > 1 else "S"] = spins
    specs = ["spec", *(row.spec or "(the whole space)" for row in rows)]
    padded = [[spec.ljust(max(map(len, specs))) for spec in specs]]
    for name, cells in columns.items():
        width = max(map(len, [name, *cells]))
        padded.append([cell.rjust(width) for cell in (name, *cells)])
    header, *body = ("  ".join(cells) for cells in zip(*padded, strict=True))
    lines = [Text(header, "bold")]
    for row, line in zip(rows, body, strict=True):
        mark = "  ← ground state" if row.ground else "  too large" if row.refusal else ""
        lines.append(Text((line + mark).rstrip(), "bold green" if row.ground else ""))
    if unsolved_rows := [row for row in rows if row.refusal]:
        smallest = min(unsolved_rows, key=lambda row: row.dimension or 0)
        lines.append(
            Text(f"note: no ground state is marked. For {smallest.spec}, {smallest.refusal}.", "yellow")
        )
    return Text("\n").join(lines)
