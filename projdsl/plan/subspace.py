"""The subspace that a sequence of steps maps into: a symmetry sector, masks and further restrictions."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from projdsl.plan.masks import Condition, GaussLaw, NotVacuum
from projdsl.plan.search import find_configurations
from projdsl.symmetry.action import Action
from projdsl.symmetry.counting import LinearConstraint, count_states
from projdsl.symmetry.group import Group
from projdsl.symmetry.lifts import build_identity
from projdsl.symmetry.sector import Sector
from projdsl.symmetry.space import Space

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

_MAX_SMALL_SPACE_STATES = 20_000
_MAX_SMALL_SPACE_ENTRIES = 800_000
_MAX_LISTED_STATES = 1_000_000
_MAX_LISTED_ENTRIES = 30_000_000
_MAX_LISTED_IMAGES = 300_000_000
_SUPPORT_PROBE_COUNT = 32
_PROBE_BATCH_SIZE = 1024
_DIAGONAL_BATCH_SIZE = 16384

type Levels = Int[np.ndarray, "batch mode"]


class Restriction(ABC):
    """A property of states that is neither a mask nor a sector of a finite group, such as a total spin."""

    reduces_dimension: ClassVar[bool] = False
    """Whether the restriction changes the dimension, which `count_dimension` then gives."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The spelling of the stage that imposes the restriction, for messages."""

    @property
    def key(self) -> Hashable:
        """A value that is equal for two restrictions on one space exactly if they are the same."""
        return self.name

    @abstractmethod
    def find_conflict(self, subspace: "Subspace") -> str | None:
        """Return why the group or the masks of `subspace` do not preserve the restriction, or None."""

    @abstractmethod
    def find_hamiltonian_conflict(self, subspace: "Subspace", hamiltonian: "DiscreteOperator") -> str | None:
        """Return why `hamiltonian`, within the masks of `subspace`, does not preserve it, or None."""

    @abstractmethod
    def conjugate_by(self, phase: Action) -> Self | None:
        """Return the restriction that holds after multiplication by `phase`, or None if there is none."""

    def count_dimension(self, subspace: "Subspace") -> int | None:
        """Return the dimension of `subspace`, which has this restriction, or None if it cannot be counted."""
        return subspace.unrestricted.dimension


@dataclass(frozen=True, eq=False)
class Subspace:
    """The states of `space` that lie in `sector`, vanish where a mask fails, and obey the `restrictions`."""

    space: Space
    sector: Sector
    masks: tuple[Condition, ...] = ()
    restrictions: tuple[Restriction, ...] = ()

    @staticmethod
    def from_space(space: Space) -> "Subspace":
        """Return the whole Hilbert space."""
        trivial_group = Group.generate_from_elements(build_identity(space))
        return Subspace(space, Sector(trivial_group, np.ones(1, complex)))

    def add_mask(self, condition: Condition) -> "Subspace":
        return replace(self, masks=(*self.masks, condition))

    def add_restriction(self, restriction: Restriction) -> "Subspace":
        return replace(self, restrictions=(*self.restrictions, restriction))

    def remove_symmetries(self) -> "Subspace":
        """Return the subspace that the masks alone define."""
        return replace(Subspace.from_space(self.space), masks=self.masks)

    @cached_property
    def unrestricted(self) -> "Subspace":
        """The subspace that the sector and the masks alone define."""
        return replace(self, restrictions=()) if self.restrictions else self

    def satisfies_masks(self, levels: Levels) -> Bool[np.ndarray, " batch"]:
        return np.all(
            [np.ones(len(levels), bool), *(mask.is_satisfied(levels) for mask in self.masks)], axis=0
        )

    def contains_configurations(self, levels: Levels) -> Bool[np.ndarray, " batch"]:
        """Return whether each configuration is in the Hilbert space and satisfies the masks."""
        return self.space.contains(levels) & self.satisfies_masks(levels)

    @property
    def constraints(self) -> list[LinearConstraint]:
        """The masks that are linear in the levels."""
        return [c for mask in self.masks if isinstance(mask, GaussLaw) for c in mask.constraints]

    @cached_property
    def kept_configurations(self) -> Levels:
        """Configurations that satisfy the masks: all on a small space, and otherwise seeded probes."""
        return find_kept_configurations(self.space, self.masks)

    @cached_property
    def support_probes(self) -> Levels:
        """Some configurations at which the masks and the sector force no zero. Empty if none is found."""
        candidates = np.random.default_rng(0).permutation(self.kept_configurations)
        if any(restriction.reduces_dimension for restriction in self.restrictions) and self.dimension == 0:
            return candidates[:0]
        boundaries = range(_SUPPORT_PROBE_COUNT, len(candidates), _PROBE_BATCH_SIZE)
        for batch in np.array_split(candidates, boundaries):
            if len(batch) and (is_nonzero := self.sector.compute_diagonal(batch) > 0).any():
                return batch[is_nonzero]
        if self.dimension != 0 and self.all_configurations is not None:
            return self.all_configurations[self._projector_diagonal > 0][:_SUPPORT_PROBE_COUNT]
        return candidates[:0]

    @cached_property
    def all_configurations(self) -> Levels | None:
        """Every configuration that satisfies the masks, or None if there are too many to list."""
        levels = self.space.list_configurations(
            min(_MAX_LISTED_STATES, _MAX_LISTED_ENTRIES // self.space.size)
        )
        if levels is None:
            return None
        levels = levels[self.satisfies_masks(levels)]
        return levels if len(levels) * len(self.sector.terms) <= _MAX_LISTED_IMAGES else None

    @cached_property
    def _projector_diagonal(self) -> Float[np.ndarray, " batch"]:
        levels = self.all_configurations
        assert levels is not None
        batches = np.array_split(levels, 1 + len(levels) // _DIAGONAL_BATCH_SIZE)
        return np.concatenate(
            [self.sector.compute_diagonal(batch) if len(batch) else [] for batch in batches]
        )

    @cached_property
    def dimension(self) -> int | None:
        """The dimension, or None where it cannot be counted."""
        if self.sector.is_null:
            return 0
        for restriction in self.restrictions:
            if restriction.reduces_dimension:
                return restriction.count_dimension(self)
        if all(isinstance(mask, GaussLaw | NotVacuum) for mask in self.masks):
            count = count_states(self.space, self.sector, self.constraints)
            if count is not None:
                if any(isinstance(mask, NotVacuum) for mask in self.masks) and self.space.vacuum is not None:
                    count -= round(self.sector.compute_diagonal(self.space.vacuum[None])[0])
                return count
        if self.all_configurations is not None:
            return round(self._projector_diagonal.sum())
        return 0 if count_states(self.space, self.sector) == 0 else None


@lru_cache(maxsize=16)
def find_kept_configurations(space: Space, masks: tuple[Condition, ...]) -> Levels:
    """Return configurations that satisfy `masks`: all on a small space, and otherwise seeded probes."""
    levels = enumerate_small_space(space)
    if levels is None:
        return find_configurations(space, masks, np.random.default_rng(0))
    for mask in masks:
        levels = levels[mask.is_satisfied(levels)] if len(levels) else levels
    return levels


@lru_cache(maxsize=8)
def enumerate_small_space(space: Space) -> Levels | None:
    """Return every configuration of `space`, or None if there are too many for exhaustive checks."""
    return space.list_configurations(min(_MAX_SMALL_SPACE_STATES, _MAX_SMALL_SPACE_ENTRIES // space.size))
