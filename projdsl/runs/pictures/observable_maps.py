"""Plots of correlations over the sites, and of structure factors over the momenta."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from netket.graph import AbstractGraph

from projdsl.runs.pictures.lattice_maps import DIVERGING_COLORMAP, create_panels, plot_colored_points
from projdsl.symmetry.bravais import list_integer_vectors, reduce_basis
from projdsl.symmetry.geometry import Geometry
from projdsl.symmetry.operations import format_momentum

_DECIMALS = 5
_TOLERANCE = 10.0**-_DECIMALS
_TIE_BREAKING_OFFSET = 1e-3

type Series = dict[str, np.ndarray]
"""The arrays `mean` and `error` of an observable, and `exact` if it is known."""
type Points = Float[np.ndarray, "point dimension"]


def draw_observable(name: str, values: Mapping[str, Any], graph: AbstractGraph | None) -> Figure:
    """Draw an array-valued entry of a phase's `observables`.

    Args:
        name: The title.
        values: The entry.
        graph: The lattice that gives the sites' positions.

    Returns:
        A plot with error bars, and beside it a map if the lattice has two dimensions.
    """
    series = {key: np.array(values[key]) for key in ("mean", "error", "exact") if key in values}
    geometry = Geometry.from_graph(graph)
    if "momenta" in values:
        figure = _draw_structure_factor(series, np.array(values["momenta"]), geometry)
    elif series["mean"].shape == (getattr(graph, "n_nodes", None),) * 2:
        figure = _draw_correlations(series, geometry)
    else:
        figure, (axes,) = create_panels(1)
        _plot_against_index(axes, {key: array.ravel() for key, array in series.items()}, "index")
    figure.suptitle(name, parse_math=False)
    return figure


def _select_entries(series: Series, indices: Int[np.ndarray, " entry"]) -> Series:
    return {key: array[indices] for key, array in series.items()}


def _plot_series(axes: Axes, x: np.ndarray, series: Series, is_joined: bool) -> None:
    style = "o-" if is_joined else "o"
    axes.errorbar(x, series["mean"], series["error"], fmt=style, markersize=4, capsize=3, label="sampled")
    if "exact" in series:
        axes.plot(x, series["exact"], "ko", fillstyle="none", markersize=9, label="exact eigenvector")
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small")
    axes.grid(alpha=0.3)


def _plot_against_index(axes: Axes, series: Series, label: str) -> None:
    _plot_series(axes, np.arange(len(series["mean"])), series, is_joined=True)
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_correlations(series: Series, geometry: Geometry | None) -> Figure:
    """Draw one row of the matrix, without its diagonal entry, which would dominate the scale."""
    origin = 0 if geometry is None else _find_central_site(geometry)
    row = {key: np.array(array[origin]) for key, array in series.items()}
    label = f"with site {origin} (on-site: {row['mean'][origin]:.3g})"
    for array in row.values():
        array[origin] = np.nan
    figure, panels = create_panels(2 if geometry is not None and geometry.ndim == 2 else 1)
    if geometry is None or geometry.ndim == 1:
        _plot_against_index(panels[0], row, "site")
    else:
        points = _compute_displacements(geometry, origin)
        _plot_series(panels[-1], np.linalg.norm(points, axis=1), row, is_joined=False)
        panels[-1].set_xlabel("distance")
        if geometry.ndim == 2:
            _plot_correlation_map(panels[0], geometry, points, row["mean"])
    panels[-1].set_ylabel(label)
    return figure


def _find_central_site(geometry: Geometry) -> int:
    """The first site that is nearest to the centre along the open directions."""
    coordinates = geometry.positions @ np.linalg.inv(geometry.basis)
    offsets = (coordinates - coordinates.mean(axis=0)) * ~geometry.periodic
    return int(np.linalg.norm(offsets @ geometry.basis, axis=1).round(_DECIMALS).argmin())


def _compute_displacements(geometry: Geometry, origin: int) -> Points:
    """The shortest vector from `origin` to each site, modulo the periods."""
    displacements = geometry.positions - geometry.positions[origin]
    if not geometry.periodic.any():
        return displacements
    periods = geometry.period_vectors[geometry.periodic]
    periods = reduce_basis(periods) if geometry.periodic.all() else periods
    displacements = displacements - np.rint(displacements @ np.linalg.pinv(periods)) @ periods
    images = displacements[:, None] + list_integer_vectors(len(periods), 1) @ periods
    # The small offset resolves ties in one direction, so that the sites form a connected patch.
    lengths = np.linalg.norm(images - _TIE_BREAKING_OFFSET / np.pi ** np.arange(geometry.ndim), axis=-1)
    return images[np.arange(len(images)), lengths.argmin(axis=1)]


def _plot_correlation_map(axes: Axes, geometry: Geometry, points: Points, values: np.ndarray) -> None:
    low, high = np.nanmin(values), np.nanmax(values)
    if low < 0 < high:
        radius = max(-low, high)
        plot_colored_points(axes, points, values, (-radius, radius), DIVERGING_COLORMAP)
    else:  # densities vary around a large constant
        plot_colored_points(axes, points, values, (low, high), "viridis")
    bonds = points[geometry.edges[geometry.edges[:, 2] == 0, :2]]
    lengths = np.linalg.norm(bonds[:, 0] - bonds[:, 1], axis=1)
    is_inside = lengths < lengths.min(initial=np.inf) + _TOLERANCE
    axes.add_collection(LineCollection(list(bonds[is_inside]), colors="grey", linewidths=1, zorder=0))
    axes.set_axis_off()


def _draw_structure_factor(series: Series, momenta: Points, geometry: Geometry | None) -> Figure:
    dimension = momenta.shape[1]
    figure, panels = create_panels(2 if dimension == 2 else 1)
    points, indices = _complete_zone(momenta, geometry)
    if dimension == 1:
        _plot_series(panels[0], points[:, 0] / np.pi, _select_entries(series, indices), is_joined=True)
        panels[0].set_xlabel("$q/π$")
        return figure
    _plot_series(panels[-1], np.linalg.norm(momenta, axis=1) / np.pi, series, is_joined=False)
    panels[-1].set_xlabel("$|q|/π$")
    if dimension == 2:
        means = series["mean"]
        plot_colored_points(panels[0], points / np.pi, means[indices], (0, means.max()), "viridis")
        peak = f"maximum {means.max():.3g} at q = {format_momentum(momenta[means.argmax()])}"
        panels[0].set(xlabel="$q_x/π$", ylabel="$q_y/π$")
        panels[0].set_title(peak, fontsize="small")
    return figure


def _complete_zone(momenta: Points, geometry: Geometry | None) -> tuple[Points, Int[np.ndarray, " point"]]:
    """Add the equivalent momenta of equal length, which lie on the zone's boundary.

    Returns:
        The momenta in lexicographic order, and for each the index of the measured one that it equals.
    """
    differences = (momenta[:, None] - momenta).reshape(-1, momenta.shape[1])
    candidates = np.concatenate([momenta, -momenta, differences])
    candidates = candidates[np.unique(candidates.round(_DECIMALS) + 0.0, axis=0, return_index=True)[1]]
    if geometry is None:
        return momenta, np.arange(len(momenta))
    candidate_waves, waves = (np.exp(1j * q @ geometry.positions.T) for q in (candidates, momenta))
    is_equivalent = np.abs(candidate_waves @ waves.conj().T) > (1 - _TOLERANCE) * geometry.n_sites
    length_differences = np.linalg.norm(candidates, axis=1)[:, None] - np.linalg.norm(momenta, axis=1)
    rows, indices = np.nonzero(is_equivalent & (np.abs(length_differences) < _TOLERANCE))
    return candidates[rows], indices
