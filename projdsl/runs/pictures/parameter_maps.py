"""Heat maps of a determinant model's orbitals and weights."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from projdsl.models.slater import DeterminantModel, SlaterBackflow
from projdsl.nn.variables import Variables
from projdsl.runs.pictures.lattice_maps import DIVERGING_COLORMAP


def draw_orbital_maps(model: DeterminantModel, variables: Variables, configuration: np.ndarray) -> Figure:
    """One row for the bare orbitals and one for the backflow orbitals at `configuration`, by species."""
    rows = {"bare": variables["params"]["orbitals"][:, 0]}
    if isinstance(model, SlaterBackflow):
        orbitals = model.apply(variables, configuration[None], method="compute_orbitals")
        rows["backflow"] = np.asarray(orbitals)[0, :, 0]
    max_magnitude = max(np.abs(row.real).max() for row in rows.values())
    species_names = _list_species_names(model)
    figure = Figure(figsize=(4.5 * len(species_names) + 1, 2.6 * len(rows) + 0.4), layout="constrained")
    grid = figure.subplots(len(rows), len(species_names), squeeze=False, sharex=True)
    occupations = configuration.reshape(len(species_names), -1)
    for panels, (kind, row) in zip(grid, rows.items(), strict=True):
        for species, (axes, name) in enumerate(zip(panels, species_names, strict=True)):
            image = _plot_heat_map(axes, row[species].T, max_magnitude)
            axes.set(title=f"{kind}, {name}", ylabel="orbital")
            grid[-1, species].set_xlabel("site (▲ occupied)" if kind == "backflow" else "site")
            if kind == "backflow":
                sites = np.flatnonzero(occupations[species])
                axes.plot(sites, 0 * sites, "k^", clip_on=False, transform=axes.get_xaxis_transform())
    figure.colorbar(image, ax=grid, shrink=0.8)
    return figure


def draw_weight_maps(model: SlaterBackflow, variables: Variables) -> Figure:
    """The first-layer kernel of each species, with the hidden units in order of decreasing bias."""
    network, species_names = variables["params"]["backflow"], _list_species_names(model)
    figure = Figure(figsize=(4.5 * len(species_names) + 1, 6), layout="constrained")
    panels = figure.subplots(1, len(species_names), squeeze=False)[0]
    max_magnitude = np.abs(network["kernel_0"].real).max()
    input_label = "input mode (down, then up)" if len(model.counts) == 2 else "input mode"
    for species, (axes, name) in enumerate(zip(panels, species_names, strict=True)):
        order = np.argsort(-network["bias_0"][species].real)
        image = _plot_heat_map(axes, network["kernel_0"][species][order], max_magnitude)
        axes.set(title=f"first layer, {name}", xlabel=input_label, ylabel="hidden unit, by decreasing bias")
    figure.colorbar(image, ax=panels, shrink=0.6)
    return figure


def _list_species_names(model: DeterminantModel) -> list[str]:
    """The name of each determinant block of `model`."""
    block_count = len(model.block_counts)
    return {1: ["all modes"], 2: ["down", "up"]}.get(block_count) or [
        f"species {i}" for i in range(block_count)
    ]


def _plot_heat_map(axes: Axes, values: np.ndarray, max_magnitude: float) -> AxesImage:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    limits = -max_magnitude, max_magnitude
    return axes.imshow(
        values.real, cmap=DIVERGING_COLORMAP, clim=limits, aspect="auto", interpolation="nearest"
    )
