"""Affine maps of a lattice, and the formatting of angles and momenta."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from projdsl.symmetry.action import Action, RowIndex
from projdsl.symmetry.bravais import TOLERANCE

_ROTATION_DECIMALS = 5
_MAX_ANGLE_DENOMINATOR = 2048
_EXACT_ANGLE_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class Operations:
    """Maps r → rotation · r + shift, each with the permutation of sites that it induces."""

    rotations: np.ndarray
    shifts: np.ndarray
    perms: np.ndarray

    def __len__(self) -> int:
        return len(self.perms)

    def __getitem__(self, rows: RowIndex) -> "Operations":
        return Operations(self.rotations[rows], self.shifts[rows], self.perms[rows])

    @cached_property
    def keys(self) -> np.ndarray:
        """The `Action.keys` of the permutations."""
        return Action.create(self.perms).keys

    @cached_property
    def distinct_rotations(self) -> tuple[np.ndarray, np.ndarray]:
        """The first operation with each rotation, and the index of each operation's rotation among those."""
        rounded = self.rotations.reshape(len(self), -1).round(_ROTATION_DECIMALS) + 0.0
        _, first, inverse = np.unique(rounded, axis=0, return_index=True, return_inverse=True)
        return first, inverse.ravel()

    @property
    def point_group(self) -> np.ndarray:
        """The distinct rotation matrices."""
        return self.rotations[self.distinct_rotations[0]]

    @property
    def is_translation(self) -> np.ndarray:
        """Whether each operation's rotation is the identity."""
        return abs(self.rotations - np.eye(self.shifts.shape[1])).max(axis=(1, 2)) < TOLERANCE

    @property
    def origin_stabilizer(self) -> "Operations":
        """The operations with zero shift."""
        return self[abs(self.shifts).max(axis=1) < TOLERANCE]


def find_matrix_indices(matrices: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the index in `candidates` of each of `matrices`, or −1 for one that is absent."""
    is_equal = abs(matrices[:, None] - candidates).max(axis=(2, 3)) < 10 * TOLERANCE
    return np.where(is_equal.any(axis=1), is_equal.argmax(axis=1), -1)


def format_angle(angle: float) -> str:
    """Format `angle` in spec syntax, exactly if it is a rational multiple of π or of π/√3."""
    for scale, suffix in ((1.0, ""), (np.sqrt(3), "/sqrt(3)")):
        ratio = Fraction(angle * scale / np.pi).limit_denominator(_MAX_ANGLE_DENOMINATOR)
        if abs(ratio * np.pi - angle * scale) < _EXACT_ANGLE_TOLERANCE:
            if ratio == 0:
                return "0"
            prefix = {1: "", -1: "-"}.get(ratio.numerator, f"{ratio.numerator}*")
            return f"{prefix}pi{'' if ratio.denominator == 1 else f'/{ratio.denominator}'}{suffix}"
    return f"{angle:.12g}"


def format_momentum(momentum: np.ndarray) -> str:
    """Format `momentum` in spec syntax: a number in one dimension, and otherwise a tuple."""
    parts = [format_angle(float(component)) for component in momentum]
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"
