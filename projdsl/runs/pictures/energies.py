"""Plots of a run's energies."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from projdsl.runs.results import PhaseResult, TowerLevel, get_target_energy

_SMOOTHING_RADIUS = 10
_MAX_LABEL_LENGTH = 60
_MIN_LINE_FRACTION = 0.04
"""The minimum length of a phase's exact line, as a fraction of all steps."""
_MIN_RELATIVE_ERROR = 1e-12  # a logarithmic axis cannot show 0
_MAX_DECADES_WITH_SUBTICKS = 3


def draw_energy_history(phases: Sequence[PhaseResult], reference_energy: float | None) -> Figure:
    """Plot the energy against the step, and in a second panel each phase's own relative error."""
    has_errors = any("relative_error" in phase for phase in phases)
    figure = Figure(figsize=(11 if has_errors else 7, 4.6), layout="constrained")
    axes = figure.subplots(1, 2 if has_errors else 1, squeeze=False)[0]
    bounds = np.cumsum([0, *(len(phase["history"]) for phase in phases)])
    targets = [get_target_energy(phase, reference_energy) for phase in phases]
    min_line_length = _MIN_LINE_FRACTION * max(bounds[-1], 1)
    for index, (start, stop) in enumerate(itertools.pairwise(bounds)):
        phase, target = phases[index], targets[index]
        _plot_phase_energy(axes[0], phase, index, start)
        if target is not None:
            label = "exact, in each phase's sector" if "exact_energy" in phase else "reference"
            line_steps = [min(start, stop - min_line_length), stop]
            axes[0].plot(line_steps, [target, target], "k--", linewidth=1, label=label)
        if target is not None and "relative_error" in phase:
            _plot_phase_error(axes[1], phase, index, start, target)
    axes[0].set(xlabel="step", ylabel="energy", ylim=_compute_energy_limits(phases, targets))
    if has_errors:
        _format_error_axes(
            axes[1], [phase["relative_error"] for phase in phases if "relative_error" in phase]
        )
    handles, labels = axes[0].get_legend_handles_labels()
    entries = dict(sorted(zip(labels, handles, strict=True), key=lambda entry: not entry[0][0].isdigit()))
    legend = figure.legend(entries.values(), entries, loc="outside upper center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def draw_tower(levels: Sequence[TowerLevel]) -> Figure:
    """Plot each level's energy in the column of its momentum, labelled with its phase number and its gap."""
    columns = list(dict.fromkeys(level["momentum"] for level in levels))
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    for level in levels:
        x, style = columns.index(level["momentum"]), _get_marker_style(level["phase"] - 1)
        label = f"{level['phase']}. {level['sector']}"[:_MAX_LABEL_LENGTH]
        axes.errorbar(x, level["energy"], level["error"], label=label, **style)
        caption = f"{level['phase']}: gap {level['gap']:.3g}" if level["gap"] else str(level["phase"])
        axes.annotate(
            caption, (x, level["energy"]), xytext=(14, -3), textcoords="offset points", size="small"
        )
    if exact := [(columns.index(v["momentum"]), v["exact_energy"]) for v in levels if "exact_energy" in v]:
        axes.plot(*np.transpose(exact), "k_", markersize=24, label="exact")
    axes.set_xticks(range(len(columns)), [text or "none" for text in columns], parse_math=False)
    axes.set(xlabel="momentum", ylabel="energy", xlim=(-0.5, len(columns) - 0.3))
    for text in figure.legend(loc="outside right upper", frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)
    return figure


def draw_extrapolation(phases: Sequence[PhaseResult], fit: Mapping[str, Any]) -> Figure:
    """Plot the energies of the phases in `fit` against their variances, with the fitted line."""
    figure = Figure(figsize=(6.5, 4.6), layout="constrained")
    axes, fitted = figure.subplots(), {number: phases[number - 1] for number in fit["phases"]}
    for number, phase in fitted.items():
        style = _get_marker_style(number - 1)
        axes.errorbar(phase["variance"], phase["energy"], phase["error"], label=f"phase {number}", **style)
    variances = np.array([0, max(phase["variance"] for phase in fitted.values())])
    axes.plot(variances, fit["energy"] + fit["slope"] * variances, color="grey", linewidth=1)
    label = f"extrapolated, not variational: {fit['energy']:.5f} ± {fit['error']:.5f}"
    axes.errorbar(0, fit["energy"], fit["error"], fmt="s", color="grey", label=label)
    if (exact_energy := phases[-1].get("exact_energy")) is not None:
        axes.axhline(exact_energy, color="black", linestyle="--", linewidth=1, label="exact")
    axes.set(xlabel="energy variance", ylabel="energy")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _get_marker_style(index: int) -> dict[str, Any]:
    return {"fmt": "o", "color": f"C{index}", "markeredgecolor": "black", "zorder": 3}


def _smooth_history(phase: PhaseResult) -> np.ndarray:
    """The centred moving average of the phase's energies."""
    history = np.array(phase["history"], float)
    radii = np.minimum(np.arange(len(history)), _SMOOTHING_RADIUS)
    return np.array([history[step - radius : step + radius + 1].mean() for step, radius in enumerate(radii)])


def _plot_phase_energy(axes: Axes, phase: PhaseResult, index: int, start: int) -> None:
    history = np.array(phase["history"], float)
    steps = start + np.arange(len(history))
    label = f"{index + 1}. {' '.join(phase['model'].split())}" + (", projected" if phase["projector"] else "")
    axes.plot(steps, history, color=f"C{index}", alpha=0.25, linewidth=0.7)
    axes.plot(steps, _smooth_history(phase), color=f"C{index}")
    style = _get_marker_style(index)
    axes.errorbar(
        start + len(steps), phase["energy"], phase["error"], label=label[:_MAX_LABEL_LENGTH], **style
    )


def _plot_phase_error(axes: Axes, phase: PhaseResult, index: int, start: int, target: float) -> None:
    errors = (_smooth_history(phase) - target) / abs(target)
    axes.plot(start + np.arange(len(errors)), np.where(errors > 0, errors, np.nan), color=f"C{index}")
    final_error = max(abs(phase["relative_error"]), _MIN_RELATIVE_ERROR)
    uncertainty = 0 if "summed_energy" in phase else phase["error"] / abs(target)
    axes.errorbar(start + len(errors), final_error, uncertainty, **_get_marker_style(index))


def _compute_energy_limits(
    phases: Sequence[PhaseResult], targets: Sequence[float | None]
) -> tuple[float, float]:
    """Limits that include every result and target, but not outliers or the first 5% of a phase's steps."""
    results = [phase["energy"] for phase in phases]
    history = [energy for phase in phases for energy in phase["history"][len(phase["history"]) // 20 :]]
    percentiles = np.nanpercentile(np.array([*results, *history], float), [0.5, 99.5])
    included = [*percentiles, *results, *(target for target in targets if target is not None)]
    margin = 0.08 * np.ptp(included) + 1e-6
    return min(included) - margin, max(included) + margin


def _format_error_axes(axes: Axes, final_errors: Sequence[float]) -> None:
    axes.set(xlabel="step", ylabel="relative error", yscale="log")
    # Values far below the final errors are sampling noise.
    bottom, top = axes.set_ylim(bottom=max(axes.get_ylim()[0], np.abs(final_errors).min() / 4))
    has_subticks = np.log10(top / bottom) <= _MAX_DECADES_WITH_SUBTICKS
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if has_subticks else (1,)))
    axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3, which="both")
