"""Mulliken labels, derived from the matrices of a point group and so independent of any table order."""

import numpy as np

from projdsl.symmetry.bravais import TOLERANCE
from projdsl.symmetry.operations import find_matrix_indices
from projdsl.symmetry.pointgroups import compute_planar_angles, compute_rotation_axis

_CUBIC_THREEFOLD_COUNT = 8

type Characters = dict[str, np.ndarray]


def compute_labelled_characters(matrices: np.ndarray) -> Characters:
    """Map each label of a point group to its character on the group's distinct `matrices`."""
    ndim = matrices.shape[-1]
    labels: Characters = {}
    if len(matrices) == 2:
        is_nontrivial = abs(matrices - np.eye(ndim)).max(axis=(1, 2)) > TOLERANCE
        labels = {"even": np.ones(2), "odd": np.where(is_nontrivial, -1.0, 1.0)}
    if len(matrices) == 1:
        return {"A": np.ones(1)}
    if ndim == 2:
        return labels | _label_planar_irreps(matrices)
    if ndim == 3:
        return labels | _label_spatial_irreps(matrices)
    return labels


def compute_rotation_angles(matrices: np.ndarray) -> np.ndarray | None:
    """Return the angle of each of `matrices` if they are rotations about one axis, and otherwise None."""
    if matrices.shape[-1] == 1:
        return np.where(matrices[:, 0, 0] < 0, np.pi, 0.0)
    if matrices.shape[-1] > 3 or np.any(np.linalg.det(matrices) < 0):
        return None
    planar = matrices if matrices.shape[-1] == 2 else _restrict_to_principal_plane(matrices)
    if planar is None:
        return None
    mirror, angle = compute_planar_angles(planar)
    return None if mirror.any() else angle


def _label_planar_irreps(matrices: np.ndarray) -> Characters:
    mirror, angle = compute_planar_angles(matrices)
    order = np.count_nonzero(~mirror)
    one = np.ones(len(matrices))
    if order == 1:
        return {}
    if not mirror.any():
        return {"A": one} | ({} if order % 2 else {"B": np.cos(order * angle / 2).round()})
    determinants = np.where(mirror, -1.0, 1.0)
    labels = {"A1": one, "A2": determinants}
    if order % 2 == 0:
        # B1 is even under the first mirror, and changes sign from each mirror or rotation to the next.
        b1 = np.cos(order * np.where(mirror, angle - angle[mirror].min(), angle / 2)).round()
        labels |= {"B1": b1, "B2": b1 * determinants}
    doublets = range(1, (order + 1) // 2)
    for m in doublets:
        labels["E" if len(doublets) == 1 else f"E{m}"] = np.where(mirror, 0.0, 2 * np.cos(m * angle)).round()
    return labels


def _label_spatial_irreps(matrices: np.ndarray) -> Characters:
    determinants = np.linalg.det(matrices).round()
    proper = matrices * determinants[:, None, None]
    if find_matrix_indices(-np.eye(3)[None], matrices)[0] >= 0:
        rotations = matrices[determinants > 0]
        indices = find_matrix_indices(proper, rotations)
        return {
            label + suffix: character[indices] * factor
            for suffix, factor in (("g", 1), ("u", determinants))
            for label, character in compute_labelled_characters(rotations).items()
            if label not in ("even", "odd")
        }
    trace = np.trace(proper, axis1=1, axis2=2).round()
    if np.count_nonzero(trace == 0) == _CUBIC_THREEFOLD_COUNT:
        if len(matrices) == 12:
            return {"A": np.ones(12), "T": trace}
        a2 = np.where(find_matrix_indices(proper, proper @ proper) >= 0, 1.0, -1.0)
        doublet = np.where(a2 < 0, 0.0, np.where(trace == 0, -1.0, 2.0))
        return {"A1": np.ones(24), "A2": a2, "E": doublet, "T1": trace, "T2": trace * a2}
    if len(matrices) == 4 and np.all(determinants > 0) and np.count_nonzero(trace == -1) == 3:
        # D2: B1, B2 and B3 are even under the twofold rotations nearest to z, y and x.
        twofold = sorted(
            np.flatnonzero(trace == -1),
            key=lambda i: tuple(-abs(compute_rotation_axis(proper[i]))[::-1].round(6)),
        )
        is_even = {f"B{n}": (trace == 3) | (np.arange(4) == i) for n, i in enumerate(twofold, 1)}
        return {"A": np.ones(4)} | {label: np.where(even, 1.0, -1.0) for label, even in is_even.items()}
    planar = _restrict_to_principal_plane(matrices)
    return {} if planar is None else _label_planar_irreps(planar)


def _restrict_to_principal_plane(matrices: np.ndarray) -> np.ndarray | None:
    """Restrict `matrices` to the plane normal to the principal axis. Return None if that is not faithful."""
    if len(matrices) == 1:
        return np.eye(2)[None]
    determinants = np.linalg.det(matrices).round()
    proper = matrices * determinants[:, None, None]
    trace = np.trace(proper, axis1=1, axis2=2).round()
    smallest_rotation = max(np.flatnonzero(trace < 3), key=lambda i: (trace[i], determinants[i]))
    axis = compute_rotation_axis(proper[smallest_rotation])
    reference = np.eye(3)[0 if abs(axis[0]) < 1 - TOLERANCE else 1]
    first = reference - axis * (axis @ reference)
    frame = np.array([first, np.cross(axis, first)]) / np.linalg.norm(first)
    planar = frame @ matrices @ frame.T
    preserves_plane = np.allclose(abs(np.linalg.det(planar)), 1)
    return (
        planar if preserves_plane and len(set(find_matrix_indices(planar, planar))) == len(planar) else None
    )
