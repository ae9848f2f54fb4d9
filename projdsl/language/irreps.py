"""Selection of an irrep by label, number, momentum, angular momentum or listed characters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from projdsl.errors import EvaluationError, format_list, format_suggestion
from projdsl.language.character_checks import read_characters
from projdsl.language.context import Context
from projdsl.language.irrep_tables import (
    CHARACTER_TOLERANCE,
    compute_numbered_characters,
    find_lattice_operations,
    has_momentum,
    is_symmorphic_at,
)
from projdsl.language.momenta import Momentum, find_little_group, read_momentum
from projdsl.language.symmetries import Symmetries
from projdsl.language.twists import read_twisted_momentum, restrict_to_twist
from projdsl.plan.explanation import format_number
from projdsl.symmetry.action import compute_parity
from projdsl.symmetry.characters import MAX_CLASSES, compute_character_table
from projdsl.symmetry.labels import compute_labelled_characters, compute_rotation_angles
from projdsl.symmetry.operations import format_momentum
from projdsl.symmetry.pointgroups import format_point_group

_MAX_NOTED_IRREPS = 24
_MAX_LISTED_LABELS = 14
_MIN_LABELS_FOR_SUGGESTION = 9


@dataclass(frozen=True)
class Label:
    """The name of an irrep. Only `irrep(n)` has a `number`."""

    name: str
    number: int | None = None
    described_as = "a label such as A1"

    def __str__(self) -> str:
        return self.name if self.number is None else f"{self.name}({self.number})"


TRIVIAL = Label("trivial")

type IrrepSelector = Label | Sequence[complex]


@dataclass(frozen=True, eq=False)
class Irrep:
    """An irreducible character, with one value for each listed element of `group`."""

    group: Symmetries
    characters: np.ndarray
    name: str
    momentum: np.ndarray | None = None
    twist: np.ndarray | None = None


def select_irrep(
    context: Context, group: Symmetries, chars: IrrepSelector, k: Momentum | None, m: int | None
) -> Irrep:
    """Resolve the arguments of `group` or `canon` under untwisted boundaries.

    Args:
        context: The call site.
        group: The group.
        chars: A label, or one character for each listed element. It is ignored if `m` is given.
        k: A momentum, or None. With a momentum, the irrep is one of its little group.
        m: An angular momentum, or None.

    Returns:
        The irrep.

    Raises:
        EvaluationError: If the group has no such irrep.
    """
    if k is None:
        return _select_at_momentum(context, group, chars, None, m)
    momentum = read_momentum(context, group.geometry or context.get_geometry(), k)
    if group.is_automorphisms and not momentum.any() and _is_geometric_label(chars):
        return replace(_select_at_momentum(context, group, chars, None, m), momentum=momentum)
    # Listed characters follow the user's order of the elements, so such a group must keep that order.
    if isinstance(chars, Label) or group.operations is not None:
        group = find_little_group(context, require_operations(context, group, "a momentum"), momentum)
    return _select_at_momentum(context, group, chars, momentum, m)


def select_twisted_irrep(
    context: Context,
    group: Symmetries,
    chars: IrrepSelector,
    k: Momentum | None,
    m: int | None,
    twist: np.ndarray,
) -> Irrep:
    """Like `select_irrep`, for the operations of `group` with their gauge phases under `twist`."""
    if group.operations is None and not isinstance(chars, Label):
        message = "under a twist, a list of characters needs a named group of lattice operations"
        raise context.make_error(message, argument="chars")
    group = restrict_to_twist(context, require_operations(context, group, "a twist"), twist)
    assert group.geometry is not None and group.operations is not None
    momentum = None
    if k is not None or group.operations.shifts.any():
        momentum = read_twisted_momentum(context, group.geometry, 0 if k is None else k, twist)
        group = find_little_group(context, group, momentum)
        if not _is_geometric_label(chars) or not is_symmorphic_at(group, momentum):
            raise context.make_error(
                "under a twist, a momentum needs a point-group label or m=, and a symmorphic little group",
                "Use translate(k=..., twist=...), followed by a point group.",
                argument="chars",
            )
    return replace(_select_at_momentum(context, group, chars, momentum, m), twist=twist)


def _is_geometric_label(chars: IrrepSelector) -> bool:
    return isinstance(chars, Label) and chars.name not in ("sign", "irrep")


def _select_at_momentum(
    context: Context, group: Symmetries, chars: IrrepSelector, momentum: np.ndarray | None, m: int | None
) -> Irrep:
    """Select an irrep of `group`, which is the little group of `momentum` if that is given."""
    if m is not None:
        group = require_operations(context, group, "an angular momentum")
        values = _compute_angular_characters(context, group, m)
        irrep = _extend_point_characters(context, group, f"m={m}", momentum, values)
    elif not isinstance(chars, Label):
        irrep = Irrep(
            group, read_characters(context, group, np.array(chars, complex)), "the listed characters"
        )
        if momentum is not None:
            _require_momentum(context, irrep, momentum)
    elif chars.number is not None:
        table = compute_numbered_characters(group, momentum)
        if not 0 <= chars.number < len(table):
            raise context.make_error(
                f"{group.name} has irrep(0) to irrep({len(table) - 1})", argument="chars"
            )
        irrep = Irrep(group, table[chars.number], str(chars))
        context.add_note(_format_numbered_irreps(group, table))
    elif chars == TRIVIAL and momentum is None:
        irrep = Irrep(group, np.ones(len(group)), "trivial")
    else:
        irrep = _select_by_label(context, group, chars.name, momentum)
    if momentum is None:
        return irrep
    name = f"k={format_momentum(momentum)}" + ("" if irrep.name == "trivial" else f", {irrep.name}")
    return replace(irrep, name=name, momentum=momentum)


def _require_momentum(context: Context, irrep: Irrep, momentum: np.ndarray) -> None:
    group = irrep.group
    operations = find_lattice_operations(context, group) or require_operations(context, group, "a momentum")
    little_group = find_little_group(context, operations, momentum)
    by_element = np.zeros(len(group.group), complex)
    by_element[group.group_indices] = irrep.characters
    restricted = by_element[group.group.find_indices(little_group.listed)]
    if not has_momentum(little_group, restricted[None], momentum)[0]:
        raise context.make_error("these characters do not belong to that momentum", argument="chars")


def _format_numbered_irreps(group: Symmetries, table: np.ndarray) -> str:
    columns = (group.group_indices == group.group.generators[:, None]).argmax(axis=1)
    rows = (
        f"irrep({n}) d={abs(row).max():.0f} [{', '.join(map(format_number, row[columns]))}]"
        for n, row in enumerate(table)
    )
    listing = format_list(rows, _MAX_NOTED_IRREPS)
    return f"The irreps of {group.name}, with dimensions and characters of generators: {listing}."


def require_operations(context: Context, group: Symmetries, purpose: str) -> Symmetries:
    """Convert a group to operations of the lattice.

    Args:
        context: The call site.
        group: The group. Aut(G) is replaced by the space group, with a note if that is smaller.
        purpose: The feature that needs the operations, for messages.

    Returns:
        A group that has `geometry` and `operations`.

    Raises:
        EvaluationError: If some element is not an operation of the lattice.
    """
    geometric = find_lattice_operations(context, group)
    if geometric is None:
        raise context.make_error(
            f"{purpose} needs a group of lattice operations, and {group.name} is not known to be one",
            f"It takes {format_list(_list_accepted_labels(context, group))}, or a list of characters.",
            argument="chars",
        )
    if group.is_automorphisms and len(geometric.group) < len(group):
        context.add_note(
            f"The space group's projector ({len(geometric.group)} elements) is used, because {purpose} does"
            f" not determine a one-dimensional irrep of Aut(G) ({len(group)} elements)."
        )
    return geometric


def _list_accepted_labels(context: Context, group: Symmetries) -> list[str]:
    """Return the values of `chars=` that `group` accepts, other than lists."""
    geometric = find_lattice_operations(context, group)
    operations = geometric.operations if geometric else None
    labels = list(compute_labelled_characters(operations.point_group)) if operations else []
    if len(group) == 2 and not labels:
        labels = ["even", "odd"]
    return [*labels, "trivial", *(["sign"] * group.is_automorphisms), "irrep(n)"]


def _select_by_label(context: Context, group: Symmetries, name: str, momentum: np.ndarray | None) -> Irrep:
    if name == "sign" and momentum is None:
        return Irrep(group, 1.0 - 2 * compute_parity(group.vertex_permutations), name)
    if name in ("even", "odd") and group.operations is None and len(group) == len(group.group) == 2:
        return Irrep(group, np.where((group.group_indices == 0) | (name == "even"), 1.0, -1.0), name)
    geometric = find_lattice_operations(context, group) or require_operations(
        context, group, f"the label {name}"
    )
    assert geometric.operations is not None
    _require_symmorphic(context, geometric, name, momentum)
    matrices = geometric.operations.point_group
    labels = compute_labelled_characters(matrices) | {"trivial": np.ones(len(matrices))}
    if name not in labels:
        raise _make_unknown_label_error(context, geometric, name, momentum)
    irrep = _extend_point_characters(context, geometric, name, momentum, labels[name])
    if group.is_automorphisms and len(geometric.group) < len(group):
        if (extension := _find_unique_extension(group, irrep)) is not None:
            return Irrep(group, extension, name)
        require_operations(context, group, name)
    return irrep


def _make_unknown_label_error(
    context: Context, group: Symmetries, name: str, momentum: np.ndarray | None
) -> EvaluationError:
    assert group.operations is not None
    matrices, labels = group.operations.point_group, _list_accepted_labels(context, group)
    subject = format_point_group(matrices)
    if momentum is not None:
        subject = f"the little group of k={format_momentum(momentum)}, {subject},"
    return context.make_error(
        f"{subject} has no irrep {name}",
        format_suggestion(name, labels) if len(labels) >= _MIN_LABELS_FOR_SUGGESTION else "",
        f"It has {format_list(labels, _MAX_LISTED_LABELS)}"
        + (", and takes an angular momentum m." if compute_rotation_angles(matrices) is not None else "."),
        argument="chars",
    )


def _find_unique_extension(group: Symmetries, irrep: Irrep) -> np.ndarray | None:
    """Return the one-dimensional character of `group` that restricts to `irrep`, if there is exactly one."""
    if irrep.characters[0] != 1 or len(np.unique(group.group.classes)) > MAX_CLASSES:
        return None
    table, class_indices = compute_character_table(group.group)
    restricted = table[:, class_indices[group.group.find_indices(irrep.group.listed)]]
    matches = table[abs(restricted - irrep.characters).max(axis=1) < CHARACTER_TOLERANCE]
    return matches[0, class_indices[group.group_indices]] if len(matches) == 1 else None


def _compute_angular_characters(context: Context, group: Symmetries, m: int) -> np.ndarray:
    assert group.operations is not None
    angles = compute_rotation_angles(group.operations.point_group)
    if angles is None:
        name = format_point_group(group.operations.point_group)
        message = f"m= needs rotations about one axis, and this is {name}"
        raise context.make_error(message, "Use Cn, or chars=...", argument="m")
    if len(angles) == 1 and m:
        hint = "Use k=... for translations, or eig=[...] for generators."
        raise context.make_error(f"m= needs rotations, and {group.name} has none", hint, argument="m")
    return np.exp(-1j * (m % len(angles)) * angles)


def _extend_point_characters(
    context: Context, group: Symmetries, name: str, momentum: np.ndarray | None, values: np.ndarray
) -> Irrep:
    """Return χ(R | t) = exp(−ik·t) χ(R), where `values` holds χ(R) for each distinct rotation."""
    operations = group.operations
    assert operations is not None
    _require_symmorphic(context, group, name, momentum)
    characters = values[operations.distinct_rotations[1]]
    if momentum is not None:
        characters = characters * np.exp(-1j * operations.shifts @ momentum)
    return Irrep(group, characters, name)


def _require_symmorphic(context: Context, group: Symmetries, name: str, momentum: np.ndarray | None) -> None:
    """Raise unless point-group labels such as `name` apply to `group`, the little group of `momentum`."""
    if momentum is None or is_symmorphic_at(group, momentum):
        return
    assert group.geometry is not None and group.operations is not None
    table = compute_numbered_characters(group, momentum)
    if np.count_nonzero(group.operations.is_translation) > len(group.geometry.cells):
        cause = "the lattice's cell is not primitive"
    elif abs(table).max(axis=1).min() > 1 + CHARACTER_TOLERANCE:
        cause = "the space group is nonsymmorphic"
    else:
        cause = "some operations do not fix the origin"
    last = f" to irrep({len(table) - 1})" * (len(table) > 1)
    raise context.make_error(
        f"{cause}, so there is no irrep {name} at k={format_momentum(momentum)}",
        "Shifts by a fraction of the cell add phases to the products here, so no point-group label applies.",
        f"Use chars=irrep(0){last}, or translate(k=...).",
        argument="k",
    )
