"""The operator S² on spins and spin-1/2 fermions, and tests of what commutes with it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Inexact, Int

from projdsl.plan.subspace import Levels, Subspace
from projdsl.steps.hamiltonian import SparseRows, read_masked_rows
from projdsl.symmetry.action import Action
from projdsl.symmetry.space import Array, Space

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

_BATCH_ENTRIES = 2**22
_MASK_TEST_ENTRIES = 2**23
_COMMUTATOR_TEST_ENTRIES = 2**23
_MAX_ENTRIES_PER_PROBE = 2**28
_MAX_COMMUTATOR_PROBES = 256
_ANGLE_TOLERANCE = 1e-9


def has_total_spin(space: Space) -> bool:
    """Return whether `space` holds spins or spin-1/2 fermions."""
    return space.kind == "spin" or (space.kind == "fermion" and space.spin_states == 2)


def split_spin_levels(space: Space, levels: Array) -> tuple[Array, Array]:
    """Return, for each site, the number of units by which its spin can be lowered, and raised."""
    if not space.fermionic:
        return levels, space.top - levels
    down, up = levels[..., : space.n_sites], levels[..., space.n_sites :]
    return up * (1 - down), down * (1 - up)


def compute_site_order_signs(space: Space, levels: Array) -> Array:
    """Return the sign that reorders fermions from spin blocks to sites, in which order S± has no signs."""
    down, up = levels[..., : space.n_sites], levels[..., space.n_sites :]
    return 1 - 2 * ((down * (up.cumsum(axis=-1) - up)).sum(axis=-1) % 2)


@dataclass(frozen=True, eq=False)
class SpinSquared:
    """D S² D†, with S = σ/2, where D is the diagonal unitary `frame`, or 1 if that is None."""

    space: Space
    frame: Action | None = None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(float if self.frame is None or self.frame.has_real_angles else complex)

    @property
    def batch_size(self) -> int:
        return max(1, _BATCH_ENTRIES // (self.space.n_sites**2 * (1 + self.space.size // 4)))

    def read_rows(self, levels: Levels) -> SparseRows:
        """Return the rows at `levels`, each of which ends with its diagonal element."""
        space, site_count = self.space, self.space.n_sites
        lowerable, raisable = split_spin_levels(space, levels.astype(np.int32))
        has_entry = (raisable[:, :, None] > 0) & (lowerable[:, None, :] > 0)
        has_entry[:, np.arange(site_count), np.arange(site_count)] = False
        has_entry[:, -1, -1] = True  # stands for the diagonal element
        rows, raised, lowered = np.nonzero(has_entry)
        neighbours, entries = levels[rows], np.arange(len(rows))
        exchanges = entries[raised != lowered]
        for sites, change in ((raised[exchanges], 1), (lowered[exchanges], -1)):
            offsets = {site_count: change, 0: -change} if space.fermionic else {0: change}
            for offset, level_change in offsets.items():
                neighbours[exchanges, sites + offset] += np.array(level_change).astype(levels.dtype)
        values = np.sqrt(
            raisable[rows, raised]
            * (lowerable[rows, raised] + 1.0)
            * lowerable[rows, lowered]
            * (raisable[rows, lowered] + 1.0)
        )
        spins, projections = (lowerable + raisable) / 2, (lowerable - raisable) / 2
        diagonal = (spins * (spins + 1) - projections**2).sum(axis=1) + projections.sum(axis=1) ** 2
        values[raised == lowered] = diagonal
        values = (
            values * self.compute_basis_phases(levels)[rows] * self.compute_basis_phases(neighbours).conj()
        )
        values = values if self.dtype.kind == "c" else values.real
        return neighbours, values, np.bincount(rows, minlength=len(levels))

    def compute_basis_phases(self, levels: Levels) -> Inexact[np.ndarray, " batch"]:
        """Return each basis state's phase relative to the basis in which S² has no negative element."""
        phases = np.ones(len(levels))
        if self.space.fermionic:
            phases = phases * compute_site_order_signs(self.space, levels.astype(np.int32))
        return phases if self.frame is None else phases * self.frame.compute_phases(levels)[:, 0]

    def commutes_with_symmetries(self, symmetries: Action) -> Bool[np.ndarray, " symmetry"]:
        """Return, for each of `symmetries`, whether it rotates the spin of every site in the same way."""
        if self.frame is not None and len(symmetries):
            symmetries = self.frame.invert_phase().compose(symmetries.compose(self.frame))
        commutes = np.ones(len(symmetries), bool)
        if symmetries.flip is not None:
            commutes &= (symmetries.flip == symmetries.flip[:, :1]).all(axis=1)
        rotation_angles = symmetries.angle
        if self.space.fermionic:
            down_images, up_images = np.split(symmetries.perm, 2, axis=1)
            shifts = up_images - down_images
            commutes &= (shifts == shifts[:, :1]).all(axis=1) & (abs(shifts[:, 0]) == self.space.n_sites)
            if rotation_angles is not None:
                rotation_angles = np.subtract(*np.split(rotation_angles, 2, axis=1))
        if rotation_angles is not None:
            differences = np.sin(np.pi * (rotation_angles - rotation_angles[:, :1]))
            commutes &= (abs(differences) < _ANGLE_TOLERANCE).all(axis=1)
        return commutes

    def commutes_with_masks(self, subspace: Subspace) -> bool:
        """Return whether S² maps probes of `subspace` to configurations that it also contains."""
        if not subspace.masks and not self.space.opaque_constraint:
            return True
        probes = np.random.default_rng(0).permutation(subspace.kept_configurations)
        entry_count = 0
        for start in range(0, len(probes), self.batch_size):
            neighbours = self.read_rows(probes[start : start + self.batch_size])[0]
            if not subspace.contains_configurations(neighbours).all():
                return False
            if (entry_count := entry_count + neighbours.size) > _MASK_TEST_ENTRIES:
                break
        return True

    def commutes_with_operator(self, subspace: Subspace, operator: "DiscreteOperator") -> bool | None:
        """Test [O, S²] = 0 on probes, within the masks of `subspace`.

        Returns:
            The result, or None if one probe already needs more than `_MAX_ENTRIES_PER_PROBE` entries.
        """
        probes = np.random.default_rng(0).permutation(subspace.kept_configurations)[:_MAX_COMMUTATOR_PROBES]
        if not len(probes):
            return True
        lowerable, raisable = split_spin_levels(self.space, probes)
        row_length = 1 + int(((lowerable > 0).sum(axis=1) * (raisable > 0).sum(axis=1)).max())
        entries_per_probe = row_length * max(1, int(operator.max_conn_size)) * self.space.size
        if entries_per_probe > _MAX_ENTRIES_PER_PROBE:
            return None
        probes = probes[: max(1, _COMMUTATOR_TEST_ENTRIES // entries_per_probe)]
        # Both products are applied to one pseudo-random vector, with a single call of the operator.
        spin_neighbours, spin_values, spin_counts = self.read_rows(probes)
        neighbours, values, counts = read_masked_rows(operator, subspace, spin_neighbours)
        operator_first = sum_rows(
            spin_values * sum_rows(values * _hash_levels(neighbours), counts), spin_counts
        )
        is_probe_entry = np.repeat(np.isin(np.arange(len(counts)), np.cumsum(spin_counts) - 1), counts)
        second_neighbours, second_values, second_counts = self.read_rows(neighbours[is_probe_entry])
        spin_applied = sum_rows(second_values * _hash_levels(second_neighbours), second_counts)
        spin_first = sum_rows(values[is_probe_entry] * spin_applied, counts[np.cumsum(spin_counts) - 1])
        precision = max(1e-10, 16 * np.finfo(np.result_type(operator.dtype, np.float32)).eps)
        scale = abs(values).max(initial=0) * np.sqrt(len(values) / len(probes))
        return bool(abs(operator_first - spin_first).max() <= precision * scale)


def sum_rows(entries: np.ndarray, counts: Int[np.ndarray, " row"]) -> Inexact[np.ndarray, " row"]:
    """Return the sum of each run of `counts[row]` consecutive `entries`."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return np.bincount(rows, entries.real, len(counts)) + 1j * np.bincount(rows, entries.imag, len(counts))


def _hash_levels(levels: Levels) -> Inexact[np.ndarray, " batch"]:
    """Return a pseudo-random phase for each configuration."""
    weights = np.random.default_rng(1).integers(2**16, size=levels.shape[1]).astype(float)
    return np.exp(1j * ((levels @ weights) % 1_000_003) ** 2)
