"""The plot of energy against momentum."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from projdsl.exact.sector_scan import SectorRow
from projdsl.symmetry.operations import format_momentum

_MARKERS = "os^Dv<>ph"


def plot_spectrum(rows: Sequence[SectorRow]) -> Figure:
    """Plot `rows` with one column per momentum and one colour per label, and circle the ground state."""
    momenta = list(dict.fromkeys(row.momentum for row in rows))
    series: dict[str, list[tuple[float, float]]] = {}
    ground_points = []
    for column, momentum in enumerate(momenta):
        column_rows = [row for row in rows if row.momentum == momentum]
        for index, row in enumerate(column_rows):
            x = column + (index - (len(column_rows) - 1) / 2) * min(0.08, 0.7 / len(column_rows))
            series.setdefault(row.label or "no other label", []).extend(
                (x, energy) for energy in row.energies
            )
            ground_points += [(x, row.energies[0])] if row.ground else []
    figure = Figure(figsize=(min(20, 6 + 0.5 * len(momenta)), 5), layout="constrained")
    axes = figure.subplots()
    for series_index, (label, points) in enumerate(item for item in series.items() if item[1]):
        marker = _MARKERS[series_index // 10 % len(_MARKERS)]
        xs, ys = np.transpose(points)
        axes.scatter(xs, ys, s=28, marker=marker, color=f"C{series_index % 10}", label=label)
    if ground_points:
        xs, ys = np.transpose(ground_points)
        axes.scatter(xs, ys, s=170, facecolors="none", edgecolors="k", label="ground state")
    ticks = [
        "all" if k is None else format_momentum(np.array(k)).replace("*", "").replace("pi", "π")
        for k in momenta
    ]
    axes.set_xticks(range(len(momenta)), ticks, rotation=45 if sum(map(len, ticks)) > 60 else 0)
    axes.set(xlabel="momentum", ylabel="energy", xlim=(-0.6, len(momenta) - 0.4))
    axes.grid(axis="y", alpha=0.3)
    legend = figure.legend(loc="outside right upper", frameon=False, fontsize=8, ncols=1 + len(series) // 26)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
