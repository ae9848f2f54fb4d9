"""Finite groups of symmetries, closed under the full action and multiplied by element index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from projdsl.errors import LimitError
from projdsl.symmetry.action import Action

MAX_ORDER = 100_000
MAX_TABLE_ENTRIES = 60_000_000
_MAX_PRINTED_ORDER = 10**24
_CHARACTER_TOLERANCE = 1e-6


class GroupTooLarge(LimitError):
    """The order of a group exceeds the limit for enumeration."""


def get_order_limit(size: int) -> int:
    """Return the largest order of a group that may be enumerated on `size` modes."""
    return min(MAX_ORDER, MAX_TABLE_ENTRIES // max(size, 1))


def require_listable(name: str, order: int, size: int, *, exact: bool = True) -> None:
    """Check that a group is small enough to enumerate.

    Args:
        name: The name of the group in the error message.
        order: The number of elements.
        size: The number of modes.
        exact: False if `order` is a lower bound.

    Raises:
        GroupTooLarge: If `order` exceeds `get_order_limit(size)`.
    """
    limit = get_order_limit(size)
    if order <= limit:
        return
    count = f"{order:,}" if order < _MAX_PRINTED_ORDER else f"{'about ' * exact}10^{int(math.log10(order))}"
    raise GroupTooLarge(
        f"{name} has {'' if exact else 'at least '}{count} elements, and the limit is {limit:,}"
        + ("" if limit == MAX_ORDER else f" on {size:,} modes"),
        None,
        "Every element costs one network pass for each amplitude.",
        "Use a subgroup, such as generated(...) with fewer permutations.",
    )


@dataclass(frozen=True, eq=False)
class Group:
    """A group enumerated by breadth-first search from the identity, which is element 0.

    Attributes:
        elements: The symmetries, in the order of the search.
        left: `left[s, i]` is the index of generator s times element i.
        parent: The element from which the search reached each element.
        via: The generator that maps `parent[i]` to element i.
        shells: The first index of each word length, followed by the order of the group.
    """

    elements: Action
    left: np.ndarray
    parent: np.ndarray
    via: np.ndarray
    shells: tuple[int, ...]

    @staticmethod
    def generate_from_generators(generators: Action, limit: int | None = None) -> "Group":
        """Enumerate a group, keeping every row of `generators` as a generator.

        Args:
            generators: The generating symmetries.
            limit: An optional limit on the order, below `get_order_limit`.

        Returns:
            The generated group.

        Raises:
            GroupTooLarge: If the order exceeds either limit.
        """
        frontier = generators.build_identity()
        index_by_key = {int(frontier.keys[0]): 0}
        layers, parent, via, shells = [frontier], [0], [0], [0, 1]
        left: list[list[int]] = [[] for _ in range(len(generators))]
        single_generators = [generators[s] for s in range(len(generators))]
        while len(frontier) and single_generators:
            discovered = []
            for s, generator in enumerate(single_generators):
                products, new_rows = generator.compose(frontier), []
                for row, key in enumerate(products.keys.tolist()):
                    if key not in index_by_key:
                        index_by_key[key] = len(index_by_key)
                        parent.append(shells[-2] + row)
                        via.append(s)
                        new_rows.append(row)
                    left[s].append(index_by_key[key])
                discovered.append(products[new_rows])
                if limit is not None and len(index_by_key) > limit:
                    raise GroupTooLarge(f"the group has more than {limit} elements")
                require_listable("the group", len(index_by_key), generators.size, exact=False)
            frontier = Action.concatenate(discovered)
            layers.append(frontier)
            shells.append(len(index_by_key))
        table = np.array(left, int).reshape(len(generators), len(index_by_key))
        return Group(Action.concatenate(layers), table, np.array(parent), np.array(via), tuple(shells))

    @staticmethod
    def generate_from_elements(elements: Action, limit: int | None = None) -> "Group":
        """Enumerate the smallest group that contains `elements`, with a greedy subset as generators.

        Args:
            elements: Any symmetries.
            limit: An optional limit on the order, below `get_order_limit`.

        Returns:
            The generated group.

        Raises:
            GroupTooLarge: If the order exceeds either limit.
        """
        generator_rows: list[int] = []
        while True:
            group = Group.generate_from_generators(elements[generator_rows], limit)
            missing = np.flatnonzero(group.find_indices(elements) < 0)
            if not len(missing):
                return group
            generator_rows.append(int(missing[0]))

    def __len__(self) -> int:
        return len(self.elements)

    @property
    def generators(self) -> np.ndarray:
        """The element index of each generator."""
        return self.left[:, 0]

    @cached_property
    def _index_by_key(self) -> dict[int, int]:
        return {key: index for index, key in enumerate(self.elements.keys.tolist())}

    def find_indices(self, symmetries: Action) -> np.ndarray:
        """Return the element index of each of `symmetries`, or −1 for one that is not in the group."""
        return np.array([self._index_by_key.get(key, -1) for key in symmetries.keys.tolist()], int)

    def multiply_left(self, element: int) -> np.ndarray:
        """Return the index of `element` times each element."""
        table = np.arange(len(self))
        while element:
            table, element = table[self.left[self.via[element]]], self.parent[element]
        return table

    def multiply_right(self, element: int) -> np.ndarray:
        """Return the index of each element times `element`."""
        return self._apply_words(self.left, element)

    def _apply_words(self, tables: np.ndarray, start: int) -> np.ndarray:
        """For each element, map the index `start` through `tables[s]` for each generator s of its word."""
        result = np.full(len(self), start)
        for low, high in pairwise(self.shells[1:]):
            result[low:high] = tables[self.via[low:high], result[self.parent[low:high]]]
        return result

    @cached_property
    def _right_by_inverse_generators(self) -> np.ndarray:
        tables = [np.argsort(self.multiply_right(generator)) for generator in self.generators]
        return np.array(tables, int).reshape(self.left.shape)

    @cached_property
    def inverse(self) -> np.ndarray:
        """The index of each element's inverse."""
        return self._apply_words(self._right_by_inverse_generators, 0)

    @cached_property
    def classes(self) -> np.ndarray:
        """For each element, the smallest index in its conjugacy class."""
        conjugations = np.take_along_axis(self.left, self._right_by_inverse_generators, axis=1)
        return _compute_orbits(len(self), conjugations, np.ones(len(conjugations)))[0]

    @cached_property
    def scalar_elements(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices and values of the multiples of the identity, the identity itself excluded."""
        rows = np.flatnonzero(self.elements.is_diagonal & ~self.elements.has_angles)[1:]
        return rows, np.exp(2j * np.pi * self.elements.offset[rows])

    def decompose_cosets(
        self, generators: Sequence[int], eigenvalues: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Write each element as h·t, with h in a subgroup H and t a coset representative.

        Args:
            generators: The indices of generators of H.
            eigenvalues: The values of a one-dimensional character λ of H on `generators`.

        Returns:
            The index of t and the value λ(h), for each element.
        """
        return _compute_orbits(len(self), [self.multiply_left(g) for g in generators], eigenvalues)

    def extend_character(self, eigenvalues: np.ndarray) -> tuple[np.ndarray, tuple[int, int] | None]:
        """Extend values on the generators multiplicatively to the group.

        Args:
            eigenvalues: One value for each generator.

        Returns:
            The value on each element, and the first (generator, element) whose product violates
            multiplicativity, or None if the values are a character.
        """
        values = np.ones(len(self), complex)
        for low, high in pairwise(self.shells[1:]):
            values[low:high] = eigenvalues[self.via[low:high]] * values[self.parent[low:high]]
        violations = np.argwhere(
            abs(values[self.left] - eigenvalues[:, None] * values) > _CHARACTER_TOLERANCE
        )
        return values, (tuple(violations[0]) if len(violations) else None)

    def get_word(self, element: int) -> list[int]:
        """Return the generators whose product is `element`, leftmost first."""
        letters = []
        while element:
            letters.append(int(self.via[element]))
            element = self.parent[element]
        return letters


def _compute_orbits(
    size: int, tables: Sequence[np.ndarray] | np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first point of each point's orbit, and the product of `factors` along a path from it."""
    transitions = list(zip((table.tolist() for table in tables), factors.tolist(), strict=True))
    first, product = [-1] * size, [1 + 0j] * size
    for start in range(size):
        if first[start] >= 0:
            continue
        first[start], queue = start, [start]
        for point in queue:
            for table, factor in transitions:
                if first[image := table[point]] < 0:
                    first[image], product[image] = start, factor * product[point]
                    queue.append(image)
    return np.array(first), np.array(product)
