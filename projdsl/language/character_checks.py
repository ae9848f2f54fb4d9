"""Validation of characters and eigenvalues that the user lists."""

from collections.abc import Sequence
from itertools import combinations, groupby

import numpy as np

from projdsl.errors import EvaluationError, format_list
from projdsl.language.context import Context
from projdsl.language.irrep_tables import CHARACTER_TOLERANCE, compute_numbered_characters
from projdsl.language.symmetries import Symmetries
from projdsl.plan.explanation import format_number
from projdsl.symmetry.action import Action
from projdsl.symmetry.characters import MAX_CLASSES, round_to_root_of_unity
from projdsl.symmetry.group import Group

MAX_EIGENVALUES = 32
_PRODUCT_TOLERANCE = 10 * CHARACTER_TOLERANCE


def read_characters(context: Context, group: Symmetries, values: np.ndarray) -> np.ndarray:
    """Validate a `chars=[...]` argument.

    Args:
        context: The call site.
        group: The group.
        values: One number for each listed element.

    Returns:
        The irreducible character that `values` approximates, in full precision.

    Raises:
        EvaluationError: If `values` is not an irreducible character of `group`.
    """
    if len(values) != len(group):
        raise context.make_error(
            f"{len(values)} characters are given, and {group.name} has {len(group)} elements",
            "Give one for each element, in the order in which they are listed.",
            argument="chars",
        )
    structure, indices = group.group, group.group_indices
    by_element, listed_index = np.zeros(len(structure), complex), np.zeros(len(structure), int)
    by_element[indices], listed_index[indices] = values, np.arange(len(indices))
    if abs(by_element[indices] - values).max() > CHARACTER_TOLERANCE:
        cause = "Elements that are the same permutation have different values."
    elif abs(by_element[0] - 1) < CHARACTER_TOLERANCE:
        products = by_element[structure.generators][:, None] * by_element
        violations = np.argwhere(abs(by_element[structure.left] - products) > _PRODUCT_TOLERANCE)
        if not len(violations):
            return round_to_root_of_unity(values, len(structure))
        generator, element = violations[0]
        a, b, c = listed_index[[structure.generators[generator], element, structure.left[generator, element]]]
        cause = (
            f"Element {a} after element {b} is element {c}, but"
            f" {format_number(values[a])} × {format_number(values[b])} is not {format_number(values[c])}."
        )
    else:
        table = compute_numbered_characters(group)
        if (matches := abs(table - values).max(axis=1) < _PRODUCT_TOLERANCE).any():
            return table[matches.argmax()]
        dimensions = _format_dimensions(table)
        cause = f"It matches no irrep. The value at the identity is the dimension, here one of {dimensions}."
    raise context.make_error(f"this is not a character of {group.name}", cause, argument="chars")


def _format_dimensions(table: np.ndarray) -> str:
    return format_list(sorted({round(dimension) for dimension in abs(table).max(axis=1)}))


def read_eigenvalues(context: Context, group: Symmetries, eigenvalues: Sequence[complex]) -> np.ndarray:
    """Validate an `eig=[...]` argument.

    Args:
        context: The call site.
        group: A group with generators.
        eigenvalues: One number for each generator.

    Returns:
        The one-dimensional character with these values on the generators, for each listed element.

    Raises:
        EvaluationError: If there is no such character.
    """
    if group.generators is None:
        hint = "Use it with generated(p, ...), or write chars=..."
        raise context.make_error("eig= needs generators", hint, argument="eig")
    if len(eigenvalues) != len(group.generators):
        raise context.make_error(
            f"eig has length {len(eigenvalues)}, and the number of generators is {len(group.generators)}",
            "Give one for each, in their order.",
            argument="eig",
        )
    if len(eigenvalues) > MAX_EIGENVALUES:
        raise context.make_error(f"eig takes at most {MAX_EIGENVALUES} generators", argument="eig")
    for eigenvalue in eigenvalues:
        if not abs(abs(eigenvalue) - 1) < CHARACTER_TOLERANCE:
            raise context.make_error(
                f"{format_number(eigenvalue)} is not an eigenvalue of a unitary",
                "Each has modulus 1. Write a root of unity in full, such as exp(2j*pi/3).",
                argument="eig",
            )
    structure = Group.generate_from_generators(group.generators)
    values, violation = structure.extend_character(np.array(eigenvalues, complex))
    if violation is not None:
        generator, element = violation
        product = structure.left[generator, element]
        words = [generator, *structure.get_word(element)], structure.get_word(product)
        sides = eigenvalues[generator] * values[element], values[product]
        raise context.make_error(
            "these eigenvalues break a relation of the group",
            f"With generators p1, p2, ...: {' = '.join(map(_format_word, words))},"
            f" but the eigenvalues give {' and '.join(map(format_number, sides))}.",
            argument="eig",
        )
    return round_to_root_of_unity(values[structure.find_indices(group.listed)], len(structure))


def _format_word(letters: list[int]) -> str:
    powers = [(letter + 1, len(list(run))) for letter, run in groupby(letters)]
    return " ".join(f"p{letter}" + (f"^{n}" if n > 1 else "") for letter, n in powers) or "1"


def require_scalar_consistency(context: Context, group: Symmetries, characters: np.ndarray) -> None:
    """Check that an irrep represents each multiple of the identity in a group by that number.

    Args:
        context: The call site.
        group: The group. Only groups of `element(...)` unitaries can contain such multiples.
        characters: The character of each listed element.

    Raises:
        EvaluationError: If it does not, so that the projector would be zero.
    """
    if group.listed.space is None:
        return
    by_element = np.zeros(len(group.group), complex)
    by_element[group.group_indices] = characters
    rows, scalars = group.group.scalar_elements
    violations = np.flatnonzero(abs(by_element[rows] / by_element[0] - scalars) > CHARACTER_TOLERANCE)
    if len(violations):
        row = rows[violations[0]]
        raise _make_scalar_error(context, group, row, scalars[violations[0]], by_element[row] / by_element[0])


def _make_scalar_error(
    context: Context, group: Symmetries, element: int, scalar: complex, eigenvalue: complex
) -> EvaluationError:
    """Return the error for an irrep that gives `eigenvalue` to the element `scalar` times the identity."""
    generators = group.generators or group.group.elements[group.group.generators]
    argument, hint = "eig" if "eig" in context.argument_spans else "chars", ""
    if len(np.unique(group.group.classes)) <= MAX_CLASSES:
        table = compute_numbered_characters(group)
        last = f" to irrep({len(table) - 1})" * (len(table) > 1)
        hint = f"The irreps that occur are chars=irrep(0){last}, of dimension {_format_dimensions(table)}."
    if (commutator := _find_scalar_commutator(generators)) is not None:
        i, j, phase = commutator
        return context.make_error(
            f"generators {i} and {j} commute only up to a phase, so they have no common eigenvector",
            f"On this space p{i} p{j} = ({format_number(phase)}) p{j} p{i}: the irreps are projective.",
            hint,
            "For a one-dimensional sector, use generators that commute, such as a power of one of them.",
            argument=argument,
        )
    structure = Group.generate_from_generators(generators)
    word = _format_word(structure.get_word(structure.find_indices(group.group.elements[element])[0]))
    return context.make_error(
        f"this irrep of {group.name} does not occur in the Hilbert space",
        f"With generators p1, p2, ...: {word} = {format_number(scalar)} on this space,"
        f" but the irrep gives {format_number(eigenvalue)}.",
        hint,
        argument=argument,
    )


def _find_scalar_commutator(generators: Action) -> tuple[int, int, complex] | None:
    """Return the first (i, j, phase ≠ 1) with p_i p_j = phase · p_j p_i, counting generators from 1."""
    for i, j in combinations(range(min(len(generators), MAX_EIGENVALUES)), 2):
        products = generators[[i, j]].compose(generators[[j, i]])
        keys_without_offset = Action.create(products.perm, products.flip, products.angle).keys
        if keys_without_offset[0] == keys_without_offset[1] and products.keys[0] != products.keys[1]:
            return i + 1, j + 1, np.exp(2j * np.pi * (products.offset[0] - products.offset[1]))
    return None
