"""The symmetries of a NetKet lattice, computed from the positions of its sites.

Point operations act about the origin along periodic directions, and about the centre along open ones.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from projdsl.symmetry.bravais import (
    TOLERANCE,
    find_lattice_isometries,
    is_integral,
    list_integer_vectors,
    reduce_basis,
    triangularize_basis,
)
from projdsl.symmetry.group import require_listable
from projdsl.symmetry.operations import Operations

if TYPE_CHECKING:
    from scipy.spatial import KDTree

_FRACTION_DECIMALS = 5
_OPEN_BOX_SCALE = 1024  # along an open direction, the search box is so long that no image wraps onto a site


@dataclass(frozen=True, eq=False)
class Geometry:
    """A finite lattice with a group of translations.

    Attributes:
        positions: The Cartesian position of each site.
        edges: The bonds, as rows (site, site, colour).
        basis: Cartesian rows. Those of periodic directions generate the translations.
        periods: Integer rows that span the cluster, in units of `basis`. Not diagonal on a tilted cluster.
        periodic: Whether each direction is periodic.
    """

    positions: np.ndarray
    edges: np.ndarray
    basis: np.ndarray
    periods: np.ndarray
    periodic: np.ndarray

    @staticmethod
    def from_graph(graph: object) -> "Geometry | None":
        """Read the geometry of a NetKet lattice.

        Args:
            graph: Any graph. A lattice of one cell is a tilted torus, and gets its primitive translations.

        Returns:
            The geometry, or None if `graph` has no site positions.
        """
        if not hasattr(graph, "basis_coords"):
            return None
        from netket.graph import Lattice

        lattice: Lattice = graph
        geometry = Geometry(
            positions=np.asarray(lattice.positions, float),
            edges=np.array(lattice.edges(return_color=True), np.int64).reshape(-1, 3),
            basis=np.asarray(lattice.basis_vectors, float),
            periods=np.diag(np.asarray(lattice.extent, int)),
            periodic=np.asarray(lattice.pbc, bool),
        )
        return geometry.primitive if len(geometry.cells) == 1 else geometry

    @property
    def ndim(self) -> int:
        """The number of spatial dimensions."""
        return len(self.basis)

    @property
    def n_sites(self) -> int:
        """The number of sites."""
        return len(self.positions)

    @cached_property
    def extent(self) -> np.ndarray:
        """The shape of a box of cells that contains each cell of the cluster once."""
        return triangularize_basis(self.periods).diagonal()

    @property
    def cells(self) -> np.ndarray:
        """The translations in units of `basis`, in row-major order."""
        return self._list_indices(self.extent)

    def _list_indices(self, shape: np.ndarray) -> np.ndarray:
        return np.indices(np.where(self.periodic, shape, 1).tolist()).reshape(self.ndim, -1).T

    @cached_property
    def period_vectors(self) -> np.ndarray:
        """The rows of `periods` in Cartesian coordinates."""
        return self.periods @ self.basis

    @cached_property
    def _to_cells(self) -> np.ndarray:
        return np.linalg.inv(self.basis)

    @cached_property
    def _to_periods(self) -> np.ndarray:
        return np.linalg.inv(self.period_vectors)

    @cached_property
    def _origin(self) -> np.ndarray:
        return np.where(self.periodic, 0, self.positions.mean(axis=0) @ self._to_cells) @ self.basis

    def _to_box(self, positions: np.ndarray) -> np.ndarray:
        """Convert Cartesian `positions` to coordinates along the periods, in units of about one cell."""
        return positions @ self._to_periods * np.linalg.norm(self.periods, axis=1)

    @cached_property
    def _site_tree(self) -> "KDTree":
        from scipy.spatial import KDTree

        box = np.linalg.norm(self.periods, axis=1) * np.where(self.periodic, 1, _OPEN_BOX_SCALE)
        # The first modulo can round a tiny negative coordinate up to the box length.
        return KDTree(self._to_box(self.positions) % box % box, boxsize=box)

    def find_sites(self, positions: np.ndarray) -> np.ndarray | None:
        """Return the site at each of the `positions` modulo the periods, or None if any has none."""
        _, sites = self._site_tree.query(self._to_box(positions), p=np.inf, distance_upper_bound=TOLERANCE)
        return None if np.any(sites == self.n_sites) else np.asarray(sites, np.int32)

    def _transform_positions(self, rotation: np.ndarray, shift: np.ndarray | float) -> np.ndarray:
        return (self.positions - self._origin) @ rotation.T + shift + self._origin

    def _encode_bonds(self, perm: np.ndarray) -> np.ndarray:
        """Return the sorted integer codes of the coloured bonds after the sites are permuted by `perm`."""
        ends = np.sort(perm[self.edges[:, :2]], axis=1)
        return np.unique((self.edges[:, 2] * self.n_sites + ends[:, 0]) * self.n_sites + ends[:, 1])

    @cached_property
    def _bond_codes(self) -> np.ndarray:
        return self._encode_bonds(np.arange(self.n_sites))

    def _preserves_bonds(self, perm: np.ndarray) -> bool:
        return np.array_equal(self._encode_bonds(perm), self._bond_codes)

    def _deduplicate_fractions(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the distinct fractional parts of cell `coordinates`, with 0 along open directions."""
        fractions = np.where(self.periodic & ~is_integral(coordinates), coordinates % 1, 0)
        return fractions[np.unique(fractions.round(_FRACTION_DECIMALS) + 0.0, axis=0, return_index=True)[1]]

    @cached_property
    def _site_fractions(self) -> np.ndarray:
        """The distinct displacements from site 0 to a site, modulo the translations, in units of `basis`."""
        return self._deduplicate_fractions((self.positions - self.positions[0]) @ self._to_cells)

    @cached_property
    def primitive(self) -> "Geometry":
        """The same lattice with the finest translations that preserve its sites and coloured bonds."""
        for fraction in self._site_fractions[1:]:
            perm = self.find_sites(self.positions + fraction @ self.basis)
            if perm is not None and self._preserves_bonds(perm):
                return self._add_translation(fraction).primitive
        return self

    def _add_translation(self, fraction: np.ndarray) -> "Geometry":
        """Return the geometry whose translations also include `fraction`, given in units of `basis`."""
        # The order of a translation divides the site count, so these rows are integers.
        rows = np.rint(self.n_sites * np.vstack([np.eye(self.ndim), fraction])[:, self.periodic])
        basis = self.basis.copy()
        basis[self.periodic] = reduce_basis(triangularize_basis(rows) @ basis[self.periodic] / self.n_sites)
        periods = np.rint(self.period_vectors @ np.linalg.inv(basis)).astype(int)
        return replace(self, basis=basis, periods=periods)

    def enlarge_cell(self, steps: np.ndarray) -> "Geometry":
        """Return the geometry with basis vector i scaled by `steps[i]`, which must divide the periods."""
        return replace(self, basis=steps[:, None] * self.basis, periods=self.periods // steps)

    @cached_property
    def translations(self) -> Operations:
        """The translations, in the order of `cells`."""
        cells = self.cells
        require_listable("the translation group", len(cells), self.n_sites)
        perms = np.arange(self.n_sites, dtype=np.int32)[None]
        for direction in np.flatnonzero(self.periodic)[::-1]:
            generator, powers = self.find_sites(self.positions + self.basis[direction]), [perms]
            assert generator is not None
            for _ in range(1, self.extent[direction]):
                powers.append(generator[powers[-1]])
            perms = np.concatenate(powers)
        rotations = np.broadcast_to(np.eye(self.ndim), (len(cells), self.ndim, self.ndim))
        return Operations(rotations, cells @ self.basis, perms)

    def compose_with_translations(self, operations: Operations) -> Operations:
        """Return each of `operations` followed by each translation."""
        require_listable("the space group", len(operations) * len(self.cells), self.n_sites)
        translations = self.translations
        return Operations(
            np.tile(operations.rotations, (len(translations), 1, 1)),
            (translations.shifts[:, None] + operations.shifts).reshape(-1, self.ndim),
            translations.perms[:, operations.perms].reshape(-1, self.n_sites),
        )

    def _find_cluster_rotations(self) -> list[np.ndarray]:
        """Return the orthogonal maps that preserve the Bravais lattice and the periods, identity first."""
        rotations = []
        for matrix in find_lattice_isometries(self.basis):
            images = (self.periods @ matrix @ np.linalg.inv(self.periods))[self.periodic]
            if np.all(is_integral(images) & (self.periodic | (abs(images) < TOLERANCE))):
                rotations.append((self._to_cells @ matrix @ self.basis).T)
        return sorted(rotations, key=lambda r: (np.linalg.det(r) < 0, *(-r.T.round(6).ravel())))

    @cached_property
    def site_operations(self) -> Operations:
        """The operations that map sites to sites, one for each coset of the translations."""
        operations = []
        for rotation in self._find_cluster_rotations():
            images = self._transform_positions(rotation, 0.0)
            displacement = (self.positions[0] - images[0]) @ self._to_cells
            for shift in self._deduplicate_fractions(self._site_fractions + displacement) @ self.basis:
                if (perm := self.find_sites(images + shift)) is not None:
                    operations.append((rotation, shift, perm))
        return Operations(*map(np.array, zip(*operations, strict=True)))

    @cached_property
    def bond_operations(self) -> Operations:
        """The `site_operations` that also preserve the bonds and their colours."""
        return self.site_operations[[self._preserves_bonds(perm) for perm in self.site_operations.perms]]

    @cached_property
    def space_group(self) -> Operations:
        """The `bond_operations` composed with every translation."""
        return self.compose_with_translations(self.bond_operations)

    def compute_winding(self, momentum: np.ndarray) -> np.ndarray:
        """Return k·L/2π for each period L."""
        return self.period_vectors @ momentum / (2 * np.pi)

    def compute_momentum(self, winding: np.ndarray) -> np.ndarray:
        """Return the Cartesian momentum with the given `winding`."""
        return self._to_periods @ (2 * np.pi * winding)

    def compute_reduced_momenta(self, momenta: np.ndarray) -> np.ndarray:
        """Return k·a/2π for each basis vector a, folded into (−1/2, 1/2]."""
        reduced = momenta @ self.basis.T / (2 * np.pi)
        return reduced - np.ceil(reduced - 0.5 - TOLERANCE)

    def list_momenta(self, winding_offset: np.ndarray | float = 0.0) -> np.ndarray:
        """Return one Cartesian momentum for each translation, with windings of integers plus the offset."""
        windings = self._list_indices(triangularize_basis(self.periods.T).diagonal()) + winding_offset
        reduced = self.compute_reduced_momenta(self.compute_momentum(windings.T).T)
        return 2 * np.pi * reduced @ self._to_cells.T

    def preserves_momentum(self, rotations: np.ndarray, momentum: np.ndarray) -> np.ndarray:
        """Return whether each of `rotations` maps `momentum` to itself modulo the reciprocal lattice."""
        change = self.compute_reduced_momenta(rotations @ momentum - momentum)
        return is_integral(change[..., self.periodic]).all(axis=-1)

    def preserves_twist(self, rotations: np.ndarray, twist: np.ndarray) -> np.ndarray:
        """Return whether each of `rotations` maps every period to one with an equal `twist` modulo 2π."""
        images = self.period_vectors @ rotations.transpose(0, 2, 1) @ self._to_periods
        return is_integral((images @ twist - twist)[:, self.periodic] / (2 * np.pi)).all(axis=-1)

    def compute_gauge_phases(self, operations: Operations, twist: np.ndarray) -> np.ndarray:
        """Compute the phases of operations under the boundary condition c†(r + L) = exp(−i twist) c†(r).

        Args:
            operations: Operations that preserve `twist`.
            twist: One angle for each period L.

        Returns:
            The angles φ with U c†_i U⁻¹ = exp(iφ_i) c†_perm[i], with shape [operation, site].
        """
        phases = np.empty(operations.perms.shape)
        for row, perm in enumerate(operations.perms):
            images = self._transform_positions(operations.rotations[row], operations.shifts[row])
            phases[row] = -np.rint((images - self.positions[perm]) @ self._to_periods) @ twist
        return phases

    @cached_property
    def _reduced_periods(self) -> np.ndarray:
        return reduce_basis(self.period_vectors[self.periodic])

    def compute_hopping_phase(self, target: int, source: int, twist: np.ndarray) -> complex | None:
        """Compute the boundary phase of c†_target c_source along the shortest displacement between the sites.

        Args:
            target: The site of the creation operator.
            source: The site of the annihilation operator.
            twist: One angle for each period. At least one direction must be periodic.

        Returns:
            The phase factor, real if possible, or None if several shortest displacements differ in it.
        """
        displacement, periods = self.positions[target] - self.positions[source], self._reduced_periods
        nearest = np.rint(np.linalg.lstsq(periods.T, displacement)[0])
        shifts = (nearest + list_integer_vectors(len(periods), 1)) @ periods
        lengths = np.linalg.norm(displacement - shifts, axis=1)
        crossings = np.rint(shifts[lengths < lengths.min() + TOLERANCE] @ self._to_periods)
        phases = np.exp(1j * crossings @ twist)
        return np.real_if_close(phases[0]).item() if np.allclose(phases, phases[0]) else None
