"""Conditions on configurations. Each works on NumPy and JAX arrays of levels alike."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from projdsl.symmetry.action import multiply_matrices
from projdsl.symmetry.counting import LinearConstraint
from projdsl.symmetry.graphs import Multigraph
from projdsl.symmetry.space import Array, Space

MAX_GAUGE_MODES = 4096


@dataclass(frozen=True)
class Condition(ABC):
    """A predicate on the configurations of `space`."""

    space: Space

    @abstractmethod
    def is_satisfied(self, levels: Array) -> Array:
        """Return whether the condition holds for each row of `levels`."""

    @abstractmethod
    def compute_violation(self, levels: np.ndarray, truth: bool = True) -> np.ndarray:
        """Return a cost for searches, which is zero exactly where `is_satisfied` equals `truth`."""

    @abstractmethod
    def describe(self) -> str:
        """Return a phrase for `explain`."""


@dataclass(frozen=True)
class NotVacuum(Condition):
    """Fails only at the all-zero configuration."""

    def is_satisfied(self, levels: Array) -> Array:
        return (levels != self.space.vacuum).any(axis=-1)

    def compute_violation(self, levels: np.ndarray, truth: bool = True) -> np.ndarray:
        return 1.0 - self.is_satisfied(levels) if truth else abs(levels - self.space.vacuum).sum(axis=-1)

    def describe(self) -> str:
        return "removes the all-zero configuration"


@dataclass(frozen=True)
class GaussLaw(Condition):
    """Zero net charge at each vertex, for each U(1) copy. `modulus` 0 means exactly zero."""

    graph: Multigraph
    modulus: int

    @cached_property
    def _charges(self) -> tuple[int, int]:
        """The charge at level 0 and its increment per level, as coprime integers."""
        first, step = round(2 * self.space.first_value), round(2 * self.space.value_step)
        unit = math.gcd(first, step)
        return first // unit, step // unit

    def _compute_residues(self, levels: Array) -> Array:
        first, step = self._charges
        charges = (first + step * levels).astype("float32").reshape(len(levels), -1, self.graph.n_edges)
        net = multiply_matrices(charges, self.graph.incidence.T.astype("float32"))
        net = net.astype("int32").reshape(len(levels), -1)
        return net % self.modulus if self.modulus else net

    def is_satisfied(self, levels: Array) -> Array:
        return (self._compute_residues(levels) == 0).all(axis=-1)

    def compute_violation(self, levels: np.ndarray, truth: bool = True) -> np.ndarray:
        return abs(self._compute_residues(levels)).sum(axis=-1) if truth else 1.0 * self.is_satisfied(levels)

    @property
    def constraints(self) -> list[LinearConstraint]:
        first, step = self._charges
        rows = np.kron(np.eye(self.space.size // self.graph.n_edges, dtype=int), self.graph.incidence)
        return [LinearConstraint(step * row, -first * int(row.sum()), self.modulus) for row in rows]

    @cached_property
    def _loops(self) -> np.ndarray:
        """The flows `[loop, edge]` that `move` can add to one U(1) copy without violating the law."""
        loops = [self.graph.cycles]
        if self._period and self._period <= self.space.top:
            loops.append(self._period * np.eye(self.graph.n_edges, dtype=np.int32))
        return np.concatenate([*loops, np.zeros((1, self.graph.n_edges), np.int8)])

    @property
    def _period(self) -> int:
        """The smallest level increment that leaves the charge unchanged modulo `modulus`."""
        return self.modulus // math.gcd(self.modulus, self._charges[1])

    def move(self, levels: Array, uniform: Array) -> Array:
        """Add a unit of flow around a loop, symmetrically. `uniform` has three random numbers per row."""
        xp = levels.__array_namespace__()
        copies, level_count = self.space.size // self.graph.n_edges, self.space.top + 1

        def draw_index(column: int, count: int) -> Array:
            return xp.minimum((uniform[:, column] * count).astype("int32"), count - 1)

        loop = xp.asarray(self._loops)[draw_index(0, len(self._loops))] * (2 * draw_index(1, 2) - 1)[:, None]
        on_copy = draw_index(2, copies)[:, None] == xp.arange(copies)
        moved = levels + (on_copy[:, :, None] * loop[:, None]).reshape(levels.shape)
        if self._period:
            # Levels wrap round at the first multiple of the period that covers them all.
            moved = moved % (self._period * math.ceil(level_count / self._period))
        is_valid = ((moved >= 0) & (moved < level_count)).all(axis=-1, keepdims=True)
        for start, stop, total in self.space.blocks:
            is_valid = is_valid & (moved[:, start:stop].sum(axis=-1, keepdims=True) == total)
        return xp.where(is_valid, moved, levels).astype(levels.dtype)

    def describe(self) -> str:
        return "keeps zero net charge at each vertex" + (f", modulo {self.modulus}" if self.modulus else "")
