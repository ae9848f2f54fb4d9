"""The action of symmetries on basis states, shared by the wrappers, the sampler, the checks and the solver.

    U|x⟩ = exp(2πi (offset + Σ_i angle_i x_i)) · sign(x) · |y⟩,    y[perm[i]] = top − x_i if flip_i else x_i

sign(x) is −1 for each pair of occupied fermionic modes whose order `perm` reverses. Phases are measured in
turns, that is in units of 2π. Lattice, spin-flip, particle-hole, twisted and oriented-edge symmetries all
have this form.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike

from projdsl.symmetry.space import Array, PerMode, Space

_QUANTA_PER_TURN = 2**20  # phases closer than one quantum compare equal
_MAX_FLOAT32_MODES = 2**12  # below it, a count of mode pairs is exact in float32
_MAX_SIGN_TABLE_ENTRIES = 2**24
_MAX_DESCRIBED_IMAGES = 16

type RowIndex = int | np.integer | slice | Sequence[int] | np.ndarray


@dataclass(frozen=True, eq=False)
class Action:
    """A list of symmetries, one in each row.

    Attributes:
        perm: The image of each mode, with shape [symmetry, mode].
        flip: Whether each mode's level is reversed, or None if none is.
        angle: The phase for one unit of each mode's level, in turns, or None if all are zero.
        offset: The constant phase of each symmetry, in turns.
        space: The Hilbert space. If it is None, the rows are signed permutations of abstract points.
    """

    perm: Array
    flip: Array | None
    angle: Array | None
    offset: Array
    space: Space | None

    @staticmethod
    def create(
        perm: ArrayLike,
        flip: ArrayLike | None = None,
        angle: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
        space: Space | None = None,
    ) -> "Action":
        """Build symmetries in normal form, in which equal operators on `space` have equal rows.

        Args:
            perm: One permutation, or one for each row.
            flip: Flips that broadcast to the shape of `perm`.
            angle: Angles in turns that broadcast to the shape of `perm`.
            offset: One constant phase in turns, or one for each row.
            space: The Hilbert space, if any.

        Returns:
            The normalised symmetries.
        """
        perms = np.atleast_2d(np.asarray(perm, np.int32))
        offsets = np.broadcast_to(offset, len(perms)).astype(float)
        flips = np.broadcast_to(flip, perms.shape) if flip is not None and np.any(flip) else None
        angles = None
        if angle is not None:
            angles = np.broadcast_to(angle, perms.shape).astype(float)
            # An angle common to modes with a fixed sum is a constant phase.
            for start, stop, total in space.blocks if space else ():
                common = angles[:, start].copy()
                angles[:, start:stop] -= common[:, None]
                offsets += common * total
            angles = angles % 1 if quantize_turns(angles).any() else None
        return Action(perms, flips, angles, offsets % 1, space)

    @staticmethod
    def concatenate(actions: Sequence["Action"]) -> "Action":
        """Join the rows of `actions`, which must act on the same space."""

        def concatenate_field(name: str, dtype: type) -> np.ndarray | None:
            parts = [getattr(action, name) for action in actions]
            if all(part is None for part in parts):
                return None
            pairs = zip(parts, actions, strict=True)
            return np.concatenate([np.zeros(a.perm.shape, dtype) if p is None else p for p, a in pairs])

        return Action(
            concatenate_field("perm", int),
            concatenate_field("flip", bool),
            concatenate_field("angle", float),
            concatenate_field("offset", float),
            actions[0].space,
        )

    def __len__(self) -> int:
        return len(self.perm)

    def __getitem__(self, rows: RowIndex) -> "Action":
        rows = [int(rows)] if isinstance(rows, int | np.integer) else rows
        flip, angle = (None if part is None else part[rows] for part in (self.flip, self.angle))
        return Action(self.perm[rows], flip, angle, self.offset[rows], self.space)

    @property
    def size(self) -> int:
        """The number of modes."""
        return self.perm.shape[-1]

    @property
    def fermionic(self) -> bool:
        """Whether any mode is fermionic."""
        return self.space is not None and any(factor.fermionic for factor in self.space.factors)

    @property
    def fermionic_modes(self) -> np.ndarray:
        """Whether each mode is fermionic, with shape [mode]."""
        return self.space.fermionic_modes if self.space else np.zeros(self.size, bool)

    @property
    def top(self) -> PerMode:
        """The highest level of a mode."""
        return self.space.top if self.space else 1

    @property
    def tops(self) -> np.ndarray:
        """The highest level of each mode, with shape [mode]."""
        return self.space.tops if self.space else np.ones(self.size, np.int64)

    def build_identity(self) -> "Action":
        """Return the identity on the same modes."""
        return Action.create(np.arange(self.size), space=self.space)

    def compose(self, first: "Action") -> "Action":
        """Return the products U_self U_first, row by row. Either operand may have a single row."""

        def gather_images(table: np.ndarray) -> np.ndarray:
            return table[0][first.perm] if len(table) == 1 else np.take_along_axis(table, first.perm, axis=1)

        perm = gather_images(self.perm)
        flipped = False if first.flip is None else first.flip
        flip = first.flip if self.flip is None else gather_images(self.flip) ^ flipped
        offset, angle = self.offset + first.offset, first.angle
        if self.angle is not None:
            gathered = gather_images(self.angle)
            offset = offset + (self.top * gathered * flipped).sum(axis=1)
            angle = np.where(flipped, -gathered, gathered) + (0 if angle is None else angle)
        if self.fermionic and first.flip is not None:
            # Reordering the holes differs from reordering the particles by a sign that is linear in x.
            holes = first.flip & self.fermionic_modes
            parity = compute_parity(np.where(self.fermionic_modes, self.perm, np.arange(self.size)))
            offset = offset + holes.any(axis=1) * parity / 2
            angle = holes * (perm - first.perm) / 2 + (0 if angle is None else angle)
        return Action.create(perm, flip, angle, offset, self.space)

    def invert_phase(self) -> "Action":
        """Return the inverse of diagonal symmetries, which permute and flip no mode."""
        angle = None if self.angle is None else -self.angle
        return Action.create(self.perm, None, angle, -self.offset, self.space)

    @cached_property
    def keys(self) -> np.ndarray:
        """A 64-bit hash of each row."""
        multipliers = _get_hash_multipliers(self.size)
        keys = self.perm.astype(np.uint64) @ multipliers[0] + quantize_turns(self.offset) * multipliers[3, 0]
        if self.flip is not None:
            keys += self.flip.astype(np.uint64) @ multipliers[1]
        if self.angle is not None:
            keys += quantize_turns(self.angle) @ multipliers[2]
        return keys

    @cached_property
    def phase_table(self) -> np.ndarray:
        """The `angle` of each mode followed by `offset`, with shape [symmetry, mode + 1]."""
        return np.column_stack([np.zeros(self.perm.shape) if self.angle is None else self.angle, self.offset])

    @cached_property
    def is_diagonal(self) -> np.ndarray:
        """Whether each row maps every configuration to itself, up to a phase."""
        is_unpermuted: Array = np.all(self.perm == np.arange(self.size), axis=1)
        return is_unpermuted if self.flip is None else is_unpermuted & ~self.flip.any(axis=1)

    @cached_property
    def has_angles(self) -> Array:
        """Whether each row has a non-zero `angle`."""
        return np.zeros(len(self), bool) if self.angle is None else quantize_turns(self.angle).any(axis=1)

    @cached_property
    def has_real_angles(self) -> bool:
        """Whether every `angle` is a multiple of half a turn."""
        return self.angle is None or not quantize_turns(2 * self.angle).any()

    @cached_property
    def sources(self) -> tuple[np.ndarray, np.ndarray | None]:
        """For each mode of an image: the index of its source mode, and whether it is flipped."""
        source = np.empty_like(self.perm)
        np.put_along_axis(source, self.perm, np.arange(self.size, dtype=np.int32), axis=1)
        return source, None if self.flip is None else np.take_along_axis(self.flip, source, axis=1)

    def compute_images(self, levels: Array) -> Array:
        """Apply each symmetry to each configuration. The result has shape [configuration, symmetry, mode]."""
        return apply_permutation(levels, *self.sources, self.top)

    def compute_turns(self, levels: Array) -> Array:
        """Return the phase without `offset`, in turns, with shape [configuration, symmetry]."""
        xp = levels.__array_namespace__()
        turns = xp.zeros((len(levels), len(self)))
        if self.angle is not None:
            turns = turns + multiply_matrices(levels.astype(float), self.angle.T)
        if self.fermionic:
            occupations = levels if self.fermionic_modes.all() else levels * self.fermionic_modes
            turns = turns + (self._count_inversions(occupations).astype("int32") & 1) / 2
        return turns

    def _count_inversions(self, occupations: Array) -> Array:
        """Count the occupied pairs that `perm` reverses, by the contraction with the smaller intermediate."""
        dtype = "float32" if self.size < _MAX_FLOAT32_MODES else float
        occupied, xp = occupations.astype(dtype), occupations.__array_namespace__()
        if len(self) >= self.size // 2:
            low, high = np.triu_indices(self.size, 1)
            is_reversed = self.perm[:, low] > self.perm[:, high]
            return multiply_matrices(occupied[:, low] * occupied[:, high], is_reversed.T.astype(dtype))
        perm = xp.asarray(self.perm)
        inversions = xp.triu(perm[:, :, None] > perm[:, None, :]).astype(dtype)
        return (multiply_matrices(occupied, inversions) * occupied).sum(axis=-1).T

    def compute_phases(self, levels: np.ndarray) -> np.ndarray:
        """Return the complex phase factor, with shape [configuration, symmetry]."""
        rows = max(1, _MAX_SIGN_TABLE_ENTRIES // self.size**2) if self.fermionic else len(self)
        turns = [self[start : start + rows].compute_turns(levels) for start in range(0, len(self), rows)]
        return np.exp(2j * np.pi * (np.concatenate(turns, axis=1) + self.offset))

    def compute_codes(self, levels: Array) -> Array:
        """Encode each image as exact integers, [configuration, symmetry, word], without materialising it."""
        xp = levels.__array_namespace__()
        digits = levels.astype(float)
        bits = xp.finfo(digits.dtype).nmant - 1
        weights = xp.asarray(_get_digit_weights(self.size, int(np.max(self.top)) + 1, bits))[self.perm]
        constant = 0.0
        if self.flip is not None:
            constant = xp.sum(weights * (self.top * self.flip)[..., None], axis=1)
            weights = xp.where(self.flip[..., None], -weights, weights)
        table = weights.transpose(1, 0, 2).reshape(self.size, -1)
        return multiply_matrices(digits, table).reshape(len(levels), len(self), -1) + constant

    def is_fixed_point(self, levels: Array) -> Array:
        """Return whether each symmetry maps each configuration to itself, as [configuration, symmetry]."""
        return (self.compute_codes(levels) == self.build_identity().compute_codes(levels)).all(axis=-1)

    def describe(self) -> str:
        """Format the permutation and the flips of the first row for a message."""
        images = self.perm[0].tolist()
        text = str(images[:_MAX_DESCRIBED_IMAGES])
        if len(images) > _MAX_DESCRIBED_IMAGES:
            text = f"{text[:-1]}, …]"
        if self.flip is None or not self.flip[0].any():
            return text
        if self.flip[0].all() and images == sorted(images):
            return "the flip of every mode"
        return f"{text} with {self.flip[0].sum()} modes flipped"


def apply_permutation(x: Array, source: Array, flipped: Array | None, top: PerMode) -> Array:
    """Permute and flip the modes of configurations.

    Args:
        x: Levels or values, with shape [..., mode].
        source: The first table of `Action.sources`.
        flipped: The second table of `Action.sources`.
        top: `Space.top` for levels, and `Space.value_top` for values.

    Returns:
        The images, with shape [..., *source.shape].
    """
    permuted = x[..., source]
    if flipped is None:
        return permuted
    return x.__array_namespace__().where(flipped, (top - permuted).astype(x.dtype), permuted)


def compute_parity(perms: np.ndarray) -> np.ndarray:
    """Return 0 for each even row of `perms` and 1 for each odd row."""
    points = np.arange(perms.shape[1])
    cycle_minimum, power = np.broadcast_to(points, perms.shape), perms
    for _ in range(perms.shape[1].bit_length()):
        cycle_minimum = np.minimum(cycle_minimum, np.take_along_axis(cycle_minimum, power, axis=1))
        power = np.take_along_axis(power, power, axis=1)
    return (cycle_minimum != points).sum(axis=1) % 2


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b` in NumPy or JAX at full precision. A GPU's default rounds the factors to ten bits."""
    return a @ b if isinstance(a, np.ndarray) else a.__array_namespace__().matmul(a, b, precision="highest")


def quantize_turns(turns: np.ndarray) -> np.ndarray:
    """Round phases to integer multiples of the comparison quantum, modulo one turn."""
    return (np.rint(turns * _QUANTA_PER_TURN).astype(np.int64) & (_QUANTA_PER_TURN - 1)).astype(np.uint64)


@cache
def _get_hash_multipliers(size: int) -> np.ndarray:
    return np.random.default_rng(size).integers(2**64, size=(4, size), dtype=np.uint64) | np.uint64(1)


@cache
def _get_digit_weights(size: int, base: int, bits: int) -> np.ndarray:
    """Return the positional weight of each mode in each word of `bits` bits, most significant mode first."""
    digits_per_word = int(bits / math.log2(max(base, 2)))
    word, digit = np.divmod(np.arange(size), digits_per_word)
    weights = np.zeros((size, word[-1] + 1))
    weights[np.arange(size), word] = np.int64(base) ** (digits_per_word - 1 - digit)
    return weights
