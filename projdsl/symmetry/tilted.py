"""Tilted periodic clusters, as NetKet lattices of one cell."""

from typing import TYPE_CHECKING

import numpy as np

from projdsl.symmetry.bravais import TOLERANCE, list_integer_vectors, triangularize_basis
from projdsl.symmetry.geometry import Geometry

if TYPE_CHECKING:
    from netket.graph import Lattice

_DISTANCE_DECIMALS = 6


def build_tilted_lattice(
    basis: np.ndarray, site_offsets: np.ndarray, periods: np.ndarray, neighbor_order: int
) -> "Lattice":
    """Build a torus whose periods are any independent lattice vectors.

    Args:
        basis: The primitive vectors, as Cartesian rows.
        site_offsets: The Cartesian position of each site of the primitive cell.
        periods: The periods as integer rows, in units of `basis`.
        neighbor_order: The number of neighbour shells that get edges, coloured 0, 1, ... by distance.

    Returns:
        A lattice of one cell. Its sites lie in the parallelogram of the periods, sorted by primitive cell
        and then by sublattice.

    Raises:
        ValueError: If an edge would join a site to itself.
    """
    import netket as nk

    period_vectors = periods @ basis
    positions, sublattices = _list_sites(basis, site_offsets, periods)
    geometry = Geometry(positions, np.zeros((0, 3), int), basis, periods, np.ones(len(basis), bool))
    edges = set()
    for sublattice, displacement, colour in _list_bonds(basis, site_offsets, neighbor_order):
        sources = np.flatnonzero(sublattices == sublattice)
        targets = geometry.find_sites(positions[sources] + displacement)
        assert targets is not None
        if np.any(sources == targets):
            raise ValueError(f"A site is its own neighbour of order {colour + 1}.")
        edges |= {
            (colour, min(pair), max(pair)) for pair in zip(sources.tolist(), targets.tolist(), strict=True)
        }
    # NetKet's neighbour search is quadratic in the sites of a cell, and its `custom_edges` rejects bonds
    # that cross the boundary of a single cell. So the edges are set through the base class.
    lattice = nk.graph.Lattice(period_vectors, [1] * len(basis), site_offsets=positions, custom_edges=[])
    nk.graph.Graph.__init__(lattice, [(i, j, colour) for colour, i, j in sorted(edges)], len(positions))
    return lattice


def _list_sites(
    basis: np.ndarray, site_offsets: np.ndarray, periods: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and the sublattice index of each site in the parallelogram of `periods`."""
    shape = (*triangularize_basis(periods).diagonal(), len(site_offsets))
    coordinates = np.indices(shape).reshape(len(shape), -1).T
    cells, sublattices = coordinates[:, :-1], coordinates[:, -1]
    fractions = (cells @ basis + site_offsets[sublattices]) @ np.linalg.inv(periods @ basis)
    cells = cells - np.floor(fractions + TOLERANCE).astype(int) @ periods
    order = np.lexsort([sublattices, *cells.T[::-1]])
    return cells[order] @ basis + site_offsets[sublattices[order]], sublattices[order]


def _list_bonds(
    basis: np.ndarray, site_offsets: np.ndarray, neighbor_order: int
) -> list[tuple[int, np.ndarray, int]]:
    """Return (source sublattice, displacement, shell index) for each bond of the infinite lattice."""
    targets = (list_integer_vectors(len(basis), neighbor_order + 1) @ basis)[:, None] + site_offsets
    displacements = targets.reshape(-1, len(basis)) - site_offsets[:, None]
    distances = np.linalg.norm(displacements, axis=-1).round(_DISTANCE_DECIMALS)
    return [
        (sublattice, displacements[sublattice, target], shell)
        for shell, distance in enumerate(np.unique(distances)[1 : neighbor_order + 1])
        for sublattice, target in np.argwhere(distances == distance)
    ]
