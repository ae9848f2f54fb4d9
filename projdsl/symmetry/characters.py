"""Character tables of enumerated groups, in an order that depends on the group alone."""

import numpy as np

from projdsl.errors import LimitError
from projdsl.symmetry.action import quantize_turns
from projdsl.symmetry.group import Group

MAX_CLASSES = 1024
_INTEGER_TOLERANCE = 1e-7
_SORT_DECIMALS = 6


def sort_lexicographically(group: Group) -> np.ndarray:
    """Return the element indices sorted by images, then by flips, then by phases."""
    elements = group.elements
    rows = elements.perm if elements.flip is None else np.hstack([elements.perm, elements.flip])
    if elements.angle is not None or elements.offset.any():
        rows = np.hstack([rows, quantize_turns(elements.phase_table).astype(rows.dtype)])
    # Big-endian rows sort as strings of bytes, which is far faster than column by column.
    return np.argsort(np.ascontiguousarray(rows, ">u4").view(f"V{4 * rows.shape[1]}")[:, 0])


def _find_class_representatives(group: Group) -> np.ndarray:
    """Return the lexicographically first element of each conjugacy class, in that order."""
    order = sort_lexicographically(group)
    return order[np.sort(np.unique(group.classes[order], return_index=True)[1])]


def compute_character_table(group: Group) -> tuple[np.ndarray, np.ndarray]:
    """Compute the irreducible characters of a group.

    Args:
        group: The group.

    Returns:
        The characters with shape [irrep, class], and the class index of each element. Irreps are sorted by
        dimension, and then class by class by descending real and imaginary part.

    Raises:
        LimitError: If the group has more than `MAX_CLASSES` conjugacy classes.
    """
    representatives = _find_class_representatives(group)
    count = len(representatives)
    if count > MAX_CLASSES:
        raise LimitError(
            f"the group has {count:,} classes, and the limit for a character table is {MAX_CLASSES:,}",
            None,
            "Name the irrep by its momentum, its label or eig=[...] instead.",
        )
    class_index = np.zeros(len(group), int)
    class_index[group.classes[representatives]] = np.arange(count)
    class_of = class_index[group.classes]
    sizes = np.bincount(class_of)

    # Convolution with a generic Hermitian class function has the characters as its eigenvectors.
    generic = np.random.default_rng(0).normal(size=(count, 2)) @ [1, 1j]
    generic = generic[class_of] + generic[class_of[group.inverse]].conj()
    convolution = np.zeros((count, count), complex)
    for row, representative in enumerate(representatives):
        np.add.at(convolution[row], class_of[group.multiply_right(representative)], generic)
    root = np.sqrt(sizes)
    vectors = np.linalg.eigh(root[:, None] * convolution / root)[1].T
    table = vectors / root * np.sqrt(len(group)) * (abs(vectors[:, :1]) / vectors[:, :1])

    table = np.where(abs(table - table.round()) < _INTEGER_TOLERANCE, table.round(), table)
    is_one_dimensional = table[:, 0].real == 1
    table[is_one_dimensional] = round_to_root_of_unity(table[is_one_dimensional], len(group))

    keys = -np.stack([table.real, table.imag], axis=-1).reshape(count, -1).round(_SORT_DECIMALS)
    keys[:, 0] *= -1
    return table[np.lexsort(keys.T[::-1])], class_of


def round_to_root_of_unity(values: np.ndarray, order: int) -> np.ndarray:
    """Return the nearest root of unity of the given `order` to each of `values`."""
    return np.exp(2j * np.pi * np.round(np.angle(values) * order / (2 * np.pi)) / order)
