"""Maps of values on the sites of a lattice."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from netket.graph import AbstractGraph
from scipy.spatial import KDTree

DIVERGING_COLORMAP = "RdBu_r"

_PANEL_SIZE = (4.6, 4.0)
_PANEL_WIDTH_POINTS = 160
# A minimum colour range keeps sampling noise on a uniform state from looking like order.
_MIN_SPIN_RANGE = 1.0
_MIN_CHARGE_RANGE = 0.2


def create_panels(count: int) -> tuple[Figure, Sequence[Axes]]:
    """A figure with `count` panels in one row."""
    figure = Figure(figsize=(_PANEL_SIZE[0] * count, _PANEL_SIZE[1]), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def draw_density_maps(densities: Mapping[str, Sequence[float]], graph: AbstractGraph) -> Figure:
    """One panel for each entry of `densities`, whose keys are "charge" and "spin"."""
    figure, panels = create_panels(len(densities))
    for axes, (name, site_values) in zip(panels, densities.items(), strict=True):
        values, is_spin = np.array(site_values), name == "spin"
        center = 0 if is_spin else values.mean()
        radius = max(np.abs(values - center).max(), _MIN_SPIN_RANGE if is_spin else _MIN_CHARGE_RANGE)
        colormap = DIVERGING_COLORMAP if is_spin else "viridis"
        axes.set_title(f"{name} density")
        _plot_site_values(axes, graph, values, (center - radius, center + radius), colormap)
    return figure


def _plot_site_values(
    axes: Axes, graph: AbstractGraph, values: np.ndarray, limits: tuple[float, float], colormap: str
) -> None:
    """Colour the sites of a two-dimensional lattice by `values`, or else plot them against the site index."""
    positions = np.asarray(getattr(graph, "positions", ()))
    if positions.shape == (len(values), 2):
        plot_colored_points(axes, positions, values, limits, colormap)
        axes.set_axis_off()
        return
    margin = 0.05 * (limits[1] - limits[0])
    axes.plot(values, "o-")
    axes.set(xlabel="site", ylim=(limits[0] - margin, limits[1] + margin))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_colored_points(
    axes: Axes,
    points: Float[np.ndarray, "points 2"],
    values: np.ndarray,
    limits: tuple[float, float],
    colormap: str,
) -> None:
    """Draw a disc at each of `points`, coloured by `values` between `limits`, with a colour bar.

    Args:
        axes: The panel to draw in.
        points: The centres of the discs.
        values: One value for each point. A NaN is drawn as a cross.
        limits: The values at the two ends of the colour scale.
        colormap: The name of a Matplotlib colormap.
    """
    spacing = KDTree(points).query(points, k=2)[0][:, 1].min()
    area = (_PANEL_WIDTH_POINTS * spacing / (np.ptp(points, axis=0).max() + spacing)) ** 2
    x, y = points.T
    discs = axes.scatter(x, y, area, values, edgecolors="grey", cmap=colormap, vmin=limits[0], vmax=limits[1])
    axes.plot(*points[np.isnan(values)].T, "kx", markersize=12)
    axes.figure.colorbar(discs, ax=axes, shrink=0.8)
    low, high = points.min(0) - spacing / 2, points.max(0) + spacing / 2
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
