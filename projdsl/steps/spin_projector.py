"""Matrix elements and traces of the projector onto a total spin, for spin-1/2 sites at fixed Sz.

The projector permutes the unpaired spins. Its element between two arrangements of n spins depends only on
the number of exchanged pairs: it is a Hahn polynomial, the spherical function of the Johnson scheme.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from math import comb
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float

from projdsl.plan.subspace import Levels, Restriction, Subspace
from projdsl.steps.spin_operator import SpinSquared, split_spin_levels
from projdsl.symmetry.action import Action
from projdsl.symmetry.counting import count_states
from projdsl.symmetry.sector import Sector
from projdsl.symmetry.space import Block, Space

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

_MAX_TRACE_ENTRIES = 2**27
_TRACE_BATCH_ENTRIES = 2**22


def count_spins(space: Space) -> tuple[int, int]:
    """Return the numbers of spins or fermions of each projection, in a `space` with fixed Sz."""
    if space.fermionic:
        return space.blocks[1].total, space.blocks[0].total
    return space.blocks[0].total, space.size - space.blocks[0].total


def count_max_unpaired(space: Space) -> int:
    """Return the largest number of singly occupied sites."""
    particle_count = sum(count_spins(space))
    return min(particle_count, 2 * space.n_sites - particle_count)


def format_spin(twice_spin: int) -> str:
    """Return the spin `twice_spin`/2 as an integer or a fraction, such as "3/2"."""
    return str(Fraction(twice_spin, 2))


@cache
def compute_projector_row(
    space: Space, twice_spin: int, unpaired_count: int
) -> Float[np.ndarray, " distance"]:
    """Return the projector's elements between arrangements of `unpaired_count` spins, by exchange count.

    Args:
        space: A space with fixed Sz.
        twice_spin: 2S, for the total spin S.
        unpaired_count: The number of singly occupied sites.

    Returns:
        The element between two arrangements that differ by each number of exchanges.
    """
    row = np.zeros(count_max_unpaired(space) // 2 + 1)
    up_count, down_count = count_spins(space)
    n = unpaired_count
    if n < twice_spin or (n - twice_spin) % 2:
        return row
    k, j = (n - abs(up_count - down_count)) // 2, (n - twice_spin) // 2
    multiplicity = comb(n, j) - (comb(n, j - 1) if j else 0)
    weights = [
        Fraction((-1) ** i * comb(j, i) * comb(n + 1 - j, i), comb(k, i) * comb(n - k, i))
        for i in range(j + 1)
    ]
    for distance in range(k + 1):
        spherical_function = sum(weight * comb(distance, i) for i, weight in enumerate(weights))
        row[distance] = spherical_function * Fraction(multiplicity, comb(n, k))
    return row


@dataclass(frozen=True, eq=False)
class SpinRestriction(Restriction):
    """States with eigenvalue S(S+1) of `operator`, where S is `twice_spin`/2."""

    twice_spin: int
    operator: SpinSquared

    reduces_dimension = True

    @property
    def name(self) -> str:
        return f"total_spin({format_spin(self.twice_spin)})"

    @property
    def key(self) -> Hashable:
        return self.name, self.operator.frame and int(self.operator.frame.keys[0])

    def find_conflict(self, subspace: Subspace) -> str | None:
        if not self.operator.commutes_with_symmetries(subspace.sector.generators).all():
            return (
                "A symmetry rotates the spins of different sites differently, so it does not commute with S²."
            )
        if not self.operator.commutes_with_masks(subspace):
            return (
                "A mask or constraint changes when two spins are exchanged, so it does not commute with S²."
            )
        return None

    def find_hamiltonian_conflict(self, subspace: Subspace, hamiltonian: "DiscreteOperator") -> str | None:
        if self.operator.commutes_with_operator(subspace, hamiltonian) is not False:
            return None
        cause = "H does not commute with S², so it mixes total spins."
        if subspace.space.fermionic:
            return cause
        if self.operator.frame is not None:
            return f"{cause} The phase after total_spin rotates S²: put it first, or leave it out."
        return f"{cause} For NetKet's Heisenberg, pass sign_rule=False or write {self.name} |> marshall."

    def conjugate_by(self, phase: Action) -> Self:
        frame = phase if self.operator.frame is None else phase.compose(self.operator.frame)
        return replace(self, operator=replace(self.operator, frame=frame if frame.has_angles[0] else None))

    def count_dimension(self, subspace: Subspace) -> int | None:
        spins = {other.twice_spin for other in subspace.restrictions if isinstance(other, SpinRestriction)}
        if len(spins) > 1:
            return 0
        count = self.count_by_formula(subspace)
        if count is not None:
            return count
        levels = subspace.all_configurations
        if levels is None or levels.size * len(subspace.sector.terms) > _MAX_TRACE_ENTRIES:
            return None
        return round(self.compute_diagonal(subspace.sector, levels).sum())

    def count_by_formula(self, subspace: Subspace) -> int | None:
        """Count the multiplets as the states with Sz = S minus those with Sz = S + 1.

        Returns:
            The dimension, or None under masks, particle-hole maps, and where `count_states` gives none.
        """
        space, sector, frame = subspace.space, subspace.sector, self.operator.frame
        if subspace.masks or (space.fermionic and sector.group.elements.flip is not None):
            return None
        sector = self._factor_out_spin_flip(
            sector if frame is None else sector.conjugate_by(frame.invert_phase())
        )
        lower, upper = (_count_at_sz(space, sector, self.twice_spin + excess) for excess in (0, 2))
        return None if lower is None or upper is None else lower - upper

    def _factor_out_spin_flip(self, sector: Sector) -> Sector:
        """Replace the global spin flip in each element by its eigenvalue on |S, Sz=0⟩."""
        space, elements = self.operator.space, sector.group.elements
        modes = np.arange(space.size)
        if space.fermionic:
            spin_flip = Action.create(np.roll(modes, space.n_sites), space=space)
            has_flip = elements.perm[:, 0] >= space.n_sites
        else:
            spin_flip = Action.create(modes, True, space=space)
            has_flip = np.zeros(len(elements), bool) if elements.flip is None else elements.flip[:, 0]
        if not has_flip.any():
            return sector
        candidates = Action.concatenate([elements, elements.compose(spin_flip)])
        spatial_elements = candidates[np.arange(len(elements)) + len(elements) * has_flip]
        eigenvalue = (-1) ** ((sum(count_spins(space)) - self.twice_spin) // 2)
        weights = sector.weights * np.where(has_flip, eigenvalue, 1)
        return Sector(replace(sector.group, elements=spatial_elements), weights)

    def compute_diagonal(self, sector: Sector, levels: Levels) -> Float[np.ndarray, " batch"]:
        """Return ⟨x|P P_S|x⟩ for each configuration x, where P is the weighted sum of `sector`."""
        space, terms = self.operator.space, sector.terms
        unpaired_counts = range(count_max_unpaired(space) + 1)
        table = np.array([compute_projector_row(space, self.twice_spin, count) for count in unpaired_counts])
        diagonal = np.zeros(len(levels))
        batch_size = max(1, _TRACE_BATCH_ENTRIES // max(1, len(terms) * space.size))
        for start in range(0, len(levels) if len(terms) else 0, batch_size):
            batch = levels[start : start + batch_size].astype(np.int32)
            images = terms.elements.compute_images(batch)
            rows, columns = np.nonzero(_have_equal_site_occupations(space, batch[:, None], images))
            sources, targets = batch[rows], images[rows, columns]
            up, down = split_spin_levels(space, sources)
            distances = (up * split_spin_levels(space, targets)[1]).sum(axis=1)
            phases = (
                self.operator.compute_basis_phases(targets)
                * self.operator.compute_basis_phases(sources).conj()
            )
            entries = (
                terms.compute_coefficients(batch)[rows, columns]
                * phases
                * table[(up + down).sum(axis=1), distances]
            )
            diagonal[start : start + batch_size] = np.bincount(rows, entries.real, len(batch))
        return diagonal


def _have_equal_site_occupations(space: Space, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if not space.fermionic:
        return np.ones(right.shape[:-1], bool)
    down_differences, up_differences = np.split(left - right, 2, axis=-1)
    return (down_differences == -up_differences).all(axis=-1)


def _count_at_sz(space: Space, sector: Sector, twice_sz: int) -> int | None:
    """Count the states of a spin-independent `sector` with the particle number of `space` and this Sz."""
    if twice_sz > count_max_unpaired(space):
        return 0
    particle_count = sum(count_spins(space))
    totals = (particle_count - twice_sz) // 2, (particle_count + twice_sz) // 2
    blocks = tuple(
        Block(start, stop, total) for (start, stop, _), total in zip(space.blocks, totals, strict=False)
    )
    return count_states(replace(space, blocks=blocks), sector)
