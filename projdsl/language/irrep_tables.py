"""The irreps of a group expression: by label, and by number."""

import numpy as np

from projdsl.language.context import Context
from projdsl.language.momenta import Momentum, find_little_group, read_vector
from projdsl.language.symmetries import Symmetries, read_listed_group
from projdsl.symmetry.characters import compute_character_table
from projdsl.symmetry.labels import compute_labelled_characters, compute_rotation_angles

CHARACTER_TOLERANCE = 1e-6
_COCYCLE_TOLERANCE = 1e-4


def find_lattice_operations(context: Context, group: Symmetries) -> Symmetries | None:
    """Return `group` as operations of the lattice, or None. For Aut(G) the result is the space group."""
    if group.operations is not None:
        return group
    geometry = group.geometry or context.system.geometry
    if geometry is None or group.n_vertices or group.listed.size != geometry.n_sites:
        return None
    space_group = geometry.space_group
    if not group.is_automorphisms and not np.isin(group.listed.keys, space_group.keys).all():
        return None
    name = "the space group" if group.is_automorphisms else group.name
    return Symmetries.from_operations(
        name, geometry, space_group[np.isin(space_group.keys, group.listed.keys)]
    )


def is_symmorphic_at(group: Symmetries, momentum: np.ndarray) -> bool:
    """Return whether exp(−ik·t) is multiplicative on `group`, the little group of k = `momentum`."""
    assert group.operations is not None
    umklapp = momentum @ group.operations.point_group - momentum
    return bool(abs(np.exp(1j * group.operations.shifts @ umklapp.T) - 1).max() < _COCYCLE_TOLERANCE)


def find_named_irreps(group: Symmetries, momentum: np.ndarray | None) -> dict[str, np.ndarray]:
    """Map each label to its characters on the distinct rotations. Empty unless every irrep has a label."""
    operations = group.operations
    if operations is None or (momentum is not None and not is_symmorphic_at(group, momentum)):
        return {}
    matrices = operations.point_group
    labels = compute_labelled_characters(matrices)
    if len(matrices) == 2:
        return {name: labels[name] for name in ("even", "odd")}
    if sum(abs(row).max() ** 2 for row in labels.values()) == len(matrices):
        return labels
    angles = compute_rotation_angles(matrices)
    return {} if angles is None else {f"m={m}": np.exp(-1j * m * angles) for m in range(len(matrices))}


def has_momentum(group: Symmetries, table: np.ndarray, momentum: np.ndarray) -> np.ndarray:
    """Return whether each row of `table`, [irrep, listed element], is d·exp(−ik·t) on the translations."""
    operations = group.operations
    assert operations is not None and group.geometry is not None
    is_translation = operations.is_translation & np.isin(group.listed.keys, group.geometry.translations.keys)
    dimensions = abs(table).max(axis=1, keepdims=True)
    expected = dimensions * np.exp(-1j * operations.shifts[is_translation] @ momentum)
    return abs(table[:, is_translation] - expected).max(axis=1) < CHARACTER_TOLERANCE


def compute_numbered_characters(group: Symmetries, momentum: np.ndarray | None = None) -> np.ndarray:
    """Compute the characters that `irrep(n)` selects from.

    Args:
        group: The group. If it contains multiples of the identity, only the irreps that represent each by
            its value are kept: the projective irreps that occur in the Hilbert space.
        momentum: If given, only the irreps of this momentum are kept.

    Returns:
        The characters, with shape [irrep, listed element].

    Raises:
        LimitError: If the group has too many conjugacy classes.
    """
    table, class_indices = compute_character_table(group.group)
    rows, scalars = group.group.scalar_elements
    table = table[
        np.all(abs(table[:, class_indices[rows]] - table[:, :1] * scalars) < CHARACTER_TOLERANCE, axis=1)
    ]
    table = table[:, class_indices[group.group_indices]]
    return table if momentum is None else table[has_momentum(group, table, momentum)]


def list_irrep_labels(context: Context, value: object, k: Momentum | None) -> list[str]:
    """Return the labels of the group `value`, or of its little group at `k`. Empty if some irrep has none."""
    group = find_lattice_operations(context, read_listed_group(context, "the group", value))
    if group is None or group.geometry is None:
        return []
    if k is None:
        return list(find_named_irreps(group, None))
    momentum = read_vector(context, group.geometry, k, "k")
    return list(find_named_irreps(find_little_group(context, group, momentum), momentum))
