"""The results of the suite as Markdown."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from speed.rows import ROWS

type Result = dict[str, Any]

_MAX_DEVIATION = 1e-2
"""The relative tolerance between two contenders' values. A GPU's float32 product has ten bits."""
_MAX_Z_SCORE = 5
_TIME_COLUMNS = {
    "summed": {"sr_step": "VMC_SR step", "vmc_step": "VMC step"},
    "amplitudes": {"amplitudes": "Amplitudes"},
    "memory": {"expect_and_grad": "expect_and_grad"},
}
_UNCORRELATED = {"tau": 1.0}
"""Assumed for a peer whose chains were not recorded: the case most favourable to it."""


class _Line(NamedTuple):
    """One line of a table: its label, its process's results and its own."""

    name: str
    process: Result
    values: Result


class _Gain(NamedTuple):
    measure: str
    name: str
    peer_name: str
    ratio: float


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])


def _list_lines(row: Result) -> list[_Line]:
    return [
        _Line(", ".join(filter(None, [process["name"], name])), process, values)
        for process in row["results"]
        for name, values in process["lines"].items()
    ]


def _format_processes(row: Result) -> str:
    header = [
        "",
        "Settings",
        "Samples timed",
        "Compiling, s",
        "To the first result, s",
        "Deviation",
        "Failure",
    ]
    lines = [
        [
            process["name"],
            ", ".join(f"{key}={value}" for key, value in process.get("settings", {}).items()),
            str(process["sample_count"] or ""),
            _format_number(process.get("compile")),
            _format_number(process.get("first")),
            f"{process['deviation']:.0e}" if "deviation" in process else "",
            process.get("failure", ""),
        ]
        for process in row["results"]
    ]
    return format_table(header, lines)


def _compute_gains(measure: str, lines: list[_Line], costs: list[float | None]) -> list[_Gain]:
    """Compare each line of projdsl with the cheapest peer, and with each extra line."""
    by_role: dict[str, list[tuple[float, str]]] = {"projdsl": [], "tuned": [], "defaults": [], "extra": []}
    for line, cost in zip(lines, costs, strict=True):
        if cost:
            by_role[line.process["role"]].append((cost, line.name))
    peers = sorted(by_role["tuned"] + by_role["defaults"])[:1] + by_role["extra"]
    return [
        _Gain(measure, name, peer_name, peer_cost / cost)
        for cost, name in by_role["projdsl"]
        for peer_cost, peer_name in peers
    ]


def _analyse_sweep(row: Result, sweep: str) -> tuple[list[list[str]], list[_Gain]]:
    """Return the table lines and the gains of a sampled row at one sweep."""
    lines, prepared = [line for line in _list_lines(row) if sweep in line.values], row["prepared"]
    cells, costs = [], {"step": [], "error² × time": [], "update error² × time": []}
    for name, process, values in lines:
        scale = row["sample_count"] / process["sample_count"]
        times = {part: seconds * scale for part, seconds in values[sweep].items()}
        chain = prepared["chains"].get(process["package"], {}).get(sweep, _UNCORRELATED)
        # The draws of terms are independent, so their variance is not multiplied by τ.
        added_noise = values.get("added_variance", 0) / prepared["variance"]
        squared_error = prepared["variance"] * (chain["tau"] + added_noise) / row["sample_count"]
        costs["step"].append(times["step"])
        costs["error² × time"].append(squared_error * times["step"])
        costs["update error² × time"].append((chain["tau"] + values.get("update_noise", 0)) * times["step"])
        is_recorded = chain is not _UNCORRELATED
        cells.append(
            [
                name
                + (" (terms: {} and {})".format(*values["term_counts"]) if "term_counts" in values else ""),
                sweep,
                *(_format_number(times.get(part)) for part in ("sampling", "energies", "step")),
                f"{chain['tau']:.2f} ± {chain['tau_error']:.2f}" if is_recorded else "1 (assumed)",
                _format_number(added_noise or None),
                _format_number(values.get("update_noise")),
                _format_number(squared_error * times["step"]),
                f"{chain['energy']:.3f} ± {chain['error']:.3f}" if is_recorded else "",
                _format_number(values["peak_bytes"] / 1e9),
            ]
        )
    if not any("update_noise" in line.values for line in lines):
        del costs["update error² × time"]
    suffix = "" if sweep == "default" else f", {sweep} sweep"
    return cells, [gain for key in costs for gain in _compute_gains(key + suffix, lines, costs[key])]


def _analyse_row(name: str, row: Result) -> tuple[str, list[_Gain]]:
    """Return the table of times of a row, and its gains."""
    if ROWS[name].kind == "sampled":
        header = ["", "Sweep", "Sampling, s", "Local energies, s", "SR step, s", "τ", "Added energy noise"]
        header += ["Added update noise", "Error² × time", "Energy", "Peak, GB"]
        sweeps = [_analyse_sweep(row, sweep) for sweep in row["prepared"]["chains"]["projdsl"]]
        table = format_table(header, [line for cells, _ in sweeps for line in cells])
        return table, [gain for _, gains in sweeps for gain in gains]
    columns, lines, gains = _TIME_COLUMNS[ROWS[name].kind], _list_lines(row), []
    for key, label in columns.items():
        if key != "expect_and_grad":  # only projdsl draws its samples there
            gains += _compute_gains(label, lines, [line.values.get(key) for line in lines])
    cells = [
        [
            label,
            *(_format_number(values.get(key)) for key in columns),
            _format_number(values["peak_bytes"] / 1e9),
        ]
        for label, _, values in lines
    ]
    return format_table(["", *(f"{label}, s" for label in columns.values()), "Peak, GB"], cells), gains


def find_errors(row: Result) -> Iterator[str]:
    """Yield what invalidates a row: a failure other than of a peer's defaults, or a disagreement."""
    if "failure" in row["prepared"]:
        yield f"preparation failed: {row['prepared']['failure']}"
        return
    for process in row["results"]:
        name = process["name"]
        if "failure" in process and not (process["role"] == "defaults" and process.get("exceeded_limit")):
            yield f"{name} failed: {process['failure']}"
        is_finite = all(values.get("is_finite", True) for values in process["lines"].values())
        if process["package"] == "projdsl" and not is_finite:
            yield f"an update of {name} was not finite"
        if not process.get("deviation", 0) < _MAX_DEVIATION:
            yield f"{name} deviates from projdsl by {process['deviation']:.1e}"
    chains = row["prepared"].get("chains", {})
    for package, sweeps in chains.items():
        chain, reference = sweeps["default"], chains["projdsl"]["default"]
        z_score = abs(chain["energy"] - reference["energy"]) / math.hypot(chain["error"], reference["error"])
        if not z_score < _MAX_Z_SCORE:
            yield f"the energy of {package}'s chains is {z_score:.1f} standard errors from projdsl's"


def format_row(name: str, row: Result) -> str:
    """Return the section of the row `name`."""
    definition = ROWS[name]
    samples = f", {row['sample_count']} samples" if definition.sample_count else ""
    parts = [
        f"### {name}: {definition.title}{samples}",
        f"`{definition.spec}`, {definition.term_count:,} elements",
    ]
    if "failure" not in row["prepared"]:
        parts += [_analyse_row(name, row)[0], _format_processes(row)]
    return "\n\n".join(parts + [f"**Error:** {error}" for error in find_errors(row)]) + "\n"


def format_report(rows: dict[str, Result]) -> str:
    """Return the section of each row, followed by one table of all gains."""
    lines = [
        [name, gain.measure, gain.name, gain.peer_name, f"{gain.ratio:,.1f}×"]
        for name, row in rows.items()
        if "failure" not in row["prepared"]
        for gain in _analyse_row(name, row)[1]
    ]
    gains = format_table(["Row", "Measure", "Contender", "Peer", "Gain"], lines)
    return "\n".join([*(format_row(name, row) for name, row in rows.items()), f"### Gains\n\n{gains}\n"])
