"""The bonds of a lattice with their couplings, for the built-in Hamiltonians."""

from collections.abc import Iterator, Sequence

import numpy as np

from projdsl.language.context import Context
from projdsl.language.momenta import Momentum, read_vector
from projdsl.symmetry.geometry import TOLERANCE

Couplings = float | Sequence[float]
"""One coupling for the nearest neighbours, or one for each neighbour order."""

# The x, y and z bonds of NetKet's honeycomb lattice point at 30°, 150° and 90°.
_HONEYCOMB_BOND_VECTORS = np.array([[1, 3**-0.5], [-1, 3**-0.5], [0, 2 * 3**-0.5]]) / 2


def list_bonds(context: Context, argument: str, couplings: Couplings) -> list[tuple[int, int, float]]:
    """Return (i, j, coupling) for each bond with a non-zero coupling.

    Args:
        context: The call of a Hamiltonian.
        argument: The name of the parameter that holds `couplings`.
        couplings: The coupling of each neighbour order, which is the edge colour.

    Raises:
        EvaluationError: If the space is not on the lattice's sites, or there are more couplings than orders.
    """
    graph = context.get_system().multigraph
    values = list(couplings) if isinstance(couplings, Sequence) else [couplings]
    if graph.n_nodes != context.space.n_sites or context.space.kind == "charge":
        raise context.make_error(
            f"{context.name} needs one variable on each of the lattice's {graph.n_nodes} sites"
        )
    order_count = max(graph.colours, default=0) + 1
    if not 1 <= len(values) <= order_count:
        raise context.make_error(
            f"{argument} has {len(values)} values, and the lattice has neighbours up to order {order_count}",
            f"Build the lattice with neighbors={max(len(values), 1)}.",
            argument=argument,
        )
    return [
        (i, j, values[colour])
        for (i, j), colour in zip(graph.ends, graph.colours, strict=True)
        if colour < len(values) and values[colour] and i != j
    ]


def iterate_hoppings(context: Context, t: Couplings, twist: Momentum) -> Iterator[tuple[int, int, complex]]:
    """Yield (i, j, the amplitude of c†_i c_j) for both directions of each bond, with the phase of `twist`."""
    geometry = context.get_geometry() if np.any(twist) else None
    angles = np.zeros(1) if geometry is None else read_vector(context, geometry, twist, "twist")
    if geometry is not None and angles[~geometry.periodic].any():
        raise context.make_error("a twist needs a periodic direction", argument="twist")
    for i, j, hopping in list_bonds(context, "t", t):
        phase = 1 if geometry is None else geometry.compute_hopping_phase(i, j, angles)
        if phase is None:
            raise context.make_error(
                f"the lattice is too short for a twist: the bond ({i}, {j}) has two shortest directions",
                argument="twist",
            )
        yield i, j, -hopping * phase
        yield j, i, -hopping * phase.conjugate()


def list_honeycomb_bonds(context: Context) -> list[tuple[int, int, int]]:
    """Return (i, j, direction) for each nearest-neighbour bond. The directions x, y and z are 0, 1 and 2.

    Raises:
        EvaluationError: If the lattice is not a honeycomb in NetKet's orientation.
    """
    error = context.make_error(f"{context.name} needs a honeycomb lattice", "For example: honeycomb(2)")
    lattice, edges = context.graph, list_bonds(context, "K", 1)
    if getattr(lattice, "ndim", None) != 2:
        raise error
    to_periods = np.linalg.inv(np.asarray(lattice.extent)[:, None] * lattice.basis_vectors)
    bonds = []
    for i, j, _ in edges:
        displacement = lattice.positions[i] - lattice.positions[j]
        offsets = (np.array([displacement, -displacement])[:, None] - _HONEYCOMB_BOND_VECTORS) @ to_periods
        residuals = abs(offsets - np.rint(offsets) * lattice.pbc).max(axis=-1).min(axis=0)
        if residuals.min() > TOLERANCE:
            raise error
        bonds += [(i, j, int(direction)) for direction in np.flatnonzero(residuals <= TOLERANCE)]
    if len({(site, direction) for *sites, direction in bonds for site in sites}) < 2 * len(bonds):
        raise error
    return bonds
