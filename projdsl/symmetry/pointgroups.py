"""Named point groups as matrices, and names for the groups and operations of a lattice."""

import re

import numpy as np

from projdsl.symmetry.bravais import TOLERANCE
from projdsl.symmetry.operations import find_matrix_indices, format_angle

UNNAMED_GROUP_PREFIX = "a point group of order"
_MAX_ROTATION_ORDER = 6
_THREEFOLD = np.roll(np.eye(3), 1, axis=0)
_QUARTER_TURN = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
_HALF_TURN = _QUARTER_TURN @ _QUARTER_TURN
_CUBIC = {
    "T": [_THREEFOLD, _HALF_TURN],
    "Td": [_THREEFOLD, -_QUARTER_TURN],
    "Th": [_THREEFOLD, _HALF_TURN, -np.eye(3)],
    "O": [_THREEFOLD, _QUARTER_TURN],
    "Oh": [_THREEFOLD, _QUARTER_TURN, -np.eye(3)],
}


def generate_matrix_group(generators: list[np.ndarray]) -> np.ndarray:
    """Return the finite group that the matrices `generators` generate, identity first."""
    elements = [np.eye(len(generators[0]))]
    for element in elements:
        for generator in generators:
            if find_matrix_indices((generator @ element)[None], np.array(elements))[0] < 0:
                elements.append(generator @ element)
    return np.array(elements)


def build_point_group(name: str, ndim: int, axis: float) -> np.ndarray | None:
    """Build a point group from its Schoenflies symbol.

    Args:
        name: The symbol, such as "C4v".
        ndim: The number of spatial dimensions.
        axis: The angle of the first mirror from x, in radians.

    Returns:
        The matrices, or None if no lattice in `ndim` dimensions can have the group.
    """
    if name in _CUBIC:
        return generate_matrix_group(_CUBIC[name]) if ndim == 3 else None
    if name == "Ci" or (ndim == 1 and name in ("Cs", "C2")):
        return generate_matrix_group([-np.eye(ndim)])
    if name == "C1":
        return np.eye(ndim)[None]
    parts = re.fullmatch(r"([CD])(\d+)([vh]?)", "C1v" if name == "Cs" else name)
    assert parts
    family, order, suffix = parts[1], int(parts[2]), parts[3]
    if ndim == 1 or order > _MAX_ROTATION_ORDER or (suffix == "h" and ndim != 3):
        return None

    def embed_block(block: list[list[float]], z: float = 1) -> np.ndarray:
        matrix = np.eye(ndim) * z
        matrix[:2, :2] = block
        return matrix

    c, s = np.cos(2 * np.pi / order), np.sin(2 * np.pi / order)
    generators = [embed_block([[c, -s], [s, c]])]
    if family == "D" or suffix == "v":
        c, s = np.cos(2 * axis), np.sin(2 * axis)
        generators.append(embed_block([[c, s], [s, -c]], z=-1 if family == "D" else 1))
    if suffix == "h":
        generators.append(embed_block([[1, 0], [0, 1]], z=-1))
    return generate_matrix_group(generators)


def compute_planar_angles(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each 2×2 matrix is a mirror, and its rotation angle or its mirror angle in [0, π)."""
    mirror = np.linalg.det(matrices) < 0
    angle = (np.arctan2(matrices[:, 1, 0], matrices[:, 0, 0]) + TOLERANCE) % (2 * np.pi) - TOLERANCE
    return mirror, np.where(mirror, angle / 2, angle)


def format_point_group(matrices: np.ndarray) -> str:
    """Return the name of the point group `matrices` in spec syntax, or its order if it has no name."""
    ndim = matrices.shape[-1]
    mirror, angle = (
        compute_planar_angles(matrices[:, :2, :2]) if ndim > 1 else (np.array([False]), np.zeros(1))
    )
    axis = float(angle[mirror].min()) if mirror.any() else 0.0
    axial = [form.format(n) for form in ("C{}", "C{}v", "D{}", "D{}h") for n in (2, 3, 4, 6)]
    for name in ["C1", "Cs", *axial, "Ci", *_CUBIC]:
        candidate = build_point_group(name, ndim, axis)
        if (
            candidate is not None
            and len(candidate) == len(matrices)
            and min(find_matrix_indices(candidate, matrices)) >= 0
        ):
            return name if axis < TOLERANCE else f"{name}(axis={format_angle(axis)})"
    return f"{UNNAMED_GROUP_PREFIX} {len(matrices)}"


def format_point_operation(matrix: np.ndarray) -> str:
    """Describe the point operation `matrix` for messages and character tables."""
    ndim = len(matrix)
    if np.allclose(matrix, np.eye(ndim)):
        return "the identity"
    if ndim == 1:
        return "the reflection"
    if ndim == 2:
        (mirror,), (angle,) = compute_planar_angles(matrix[None])
        return (
            f"the mirror at {np.degrees(angle):.0f}°" if mirror else f"the turn by {np.degrees(angle):.0f}°"
        )
    if np.allclose(matrix, -np.eye(ndim)):
        return "the inversion"
    proper = np.linalg.det(matrix) > 0
    rotation = matrix if proper else -matrix
    degrees = np.degrees(np.arccos(np.clip((np.trace(rotation) - ndim + 2) / 2, -1, 1)))
    axis = compute_rotation_axis(rotation)
    direction = ", ".join(f"{component:.3g}" for component in (axis / abs(axis).max()).round(6) + 0.0)
    if not proper and round(degrees) == 180:
        return f"the mirror normal to ({direction})"
    return f"a turn by {degrees:.0f}° about ({direction})" + ("" if proper else " with inversion")


def compute_rotation_axis(rotation: np.ndarray) -> np.ndarray:
    """Return the unit axis of the proper `rotation`, with its last non-zero component positive."""
    axis = np.linalg.eigh(rotation + rotation.T)[1][:, -1]
    return axis * np.sign(axis[abs(axis) > TOLERANCE][-1])
