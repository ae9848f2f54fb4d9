"""The standard symmetries of a Hilbert space, as actions on its modes."""

from typing import Literal

import numpy as np

from projdsl.symmetry.action import Action
from projdsl.symmetry.space import Space

SpinAxis = Literal["x", "y", "z"]

_CONSTRAINT_PROBE_COUNT = 64


def build_identity(space: Space) -> Action:
    """Return the identity on `space`."""
    return Action.create(np.arange(space.size), space=space)


def lift_to_modes(symmetries: Action, space: Space) -> Action:
    """Repeat `symmetries` of sites or edges on every spin block, U(1) copy and tensor factor of `space`."""
    copy_count = space.size // symmetries.size
    starts = np.repeat(np.arange(copy_count, dtype=np.int32) * symmetries.size, symmetries.size)
    flip, angle = (None if t is None else np.tile(t, copy_count) for t in (symmetries.flip, symmetries.angle))
    return Action.create(np.tile(symmetries.perm, copy_count) + starts, flip, angle, symmetries.offset, space)


def has_spin(factor: Space) -> bool:
    """Return whether s → −s is defined on the homogeneous space `factor`."""
    if factor.kind == "charge":
        return factor.value_top == 0
    return factor.kind in ("spin", "qubit") or factor.spin_states > 1


def build_diagonal_phase(space: Space, phases: np.ndarray) -> Action:
    """Return exp(i Σ_j phases[j] n_j), where n_j is the occupation, Sz or charge of mode j."""
    # NetKet's value of a spin is 2 Sz.
    scale = np.concatenate([np.full(f.size, 0.5 if f.kind == "spin" else 1.0) for f in space.factors])
    turns = phases * scale / (2 * np.pi)
    offset = np.sum(turns * space.first_value)
    return Action.create(np.arange(space.size), None, turns * space.value_step, offset, space)


def build_spin_flip(space: Space, is_selected: np.ndarray | bool = True, axis: SpinAxis = "x") -> Action:
    """Build the product of exp(iπ(S − S_axis)) over some sites.

    Args:
        space: The Hilbert space. Factors without a spin are left unchanged.
        is_selected: Whether each site is in the product.
        axis: The rotation axis. For x the action is s → −s, which reverses the spin blocks of fermions.

    Returns:
        The symmetry.
    """
    perm, flip = np.arange(space.size), np.zeros(space.size, bool)
    angle, offset = np.zeros(space.size), 0.0
    for factor, modes in zip(space.factors, space.factor_slices, strict=True):
        if not has_spin(factor):
            continue
        is_rotated = np.resize(is_selected, factor.size)
        if axis != "z" and factor.fermionic:
            reversed_blocks = perm[modes].reshape(factor.spin_states, -1)[::-1].ravel()
            perm[modes] = np.where(is_rotated, reversed_blocks, perm[modes])
        elif axis != "z":
            flip[modes] = is_rotated
        if axis != "x":
            slope, constant = _compute_rotation_phase(factor, axis)
            angle[modes], offset = is_rotated * slope, offset + is_rotated.sum() * constant
    return Action.create(perm, flip, angle, offset, space)


def _compute_rotation_phase(factor: Space, axis: SpinAxis) -> tuple[np.ndarray | float, float]:
    """Return the slope per level and the constant, in turns, of exp(iπ Sz) for y or exp(iπ(S − Sz)) for z."""
    if factor.fermionic:
        spin = (factor.spin_states - 1) / 2
        sz = np.repeat(np.arange(factor.spin_states) - spin, factor.n_sites)
        return (sz if axis == "y" else spin - sz) / 2, 0.0
    # Level 0 of a qubit has σz = +1, although its value is the lower one.
    direction = -1 if factor.kind == "qubit" else np.sign(factor.value_step)
    spin = factor.top / 2
    first_sz = -direction * spin
    return (direction / 2, first_sz / 2) if axis == "y" else (-direction / 2, (spin - first_sz) / 2)


def build_particle_hole(space: Space, sublattice: np.ndarray) -> Action:
    """Return C with C c†_i C⁻¹ = ε_i c_i and C|0⟩ = c†_0 … c†_{M−1}|0⟩, where ε = (−1)^`sublattice`."""
    # Applied from the last to the first, c_i anticommutes with the i creation operators before its own.
    indices = np.concatenate([np.arange(factor.size) for factor in space.factors])
    angle = space.fermionic_modes * (np.resize(sublattice, space.size) + indices) / 2
    return Action.create(np.arange(space.size), space.fermionic_modes, angle, space=space)


def build_marshall_sign(space: Space, sublattice: np.ndarray) -> Action:
    """Return the phase −1 for each raising operator, counted from the lowest state, on `sublattice` 0."""
    is_spin = np.concatenate([np.full(f.size, f.kind in ("spin", "qubit")) for f in space.factors])
    is_signed = is_spin & (np.resize(sublattice, space.size) == 0)
    offset = np.sum(space.tops * is_signed * (space.value_step < 0)) / 2
    return Action.create(np.arange(space.size), angle=is_signed / 2, offset=offset, space=space)


def find_factor_mixing_symmetry(symmetries: Action, space: Space) -> int | None:
    """Return the first row that maps a mode to a tensor factor with other local states, or None."""
    # Fermions of different factors commute, so each fermionic factor is a type of its own.
    types = [
        index if f.fermionic else (f.kind, f.top, f.first_value) for index, f in enumerate(space.factors)
    ]
    mode_types = np.repeat([types.index(t) for t in types], [factor.size for factor in space.factors])
    rows = np.flatnonzero((mode_types[symmetries.perm] != mode_types).any(axis=1))
    return int(rows[0]) if len(rows) else None


def find_space_breaking_symmetry(symmetries: Action, space: Space) -> int | None:
    """Return the first row that maps some configuration out of `space`, or None.

    Fixed sums are checked exactly, and opaque constraints on seeded probes.
    """
    probes = None
    if space.opaque_constraint:
        probes = space.sample_uniform(np.random.default_rng(0), _CONSTRAINT_PROBE_COUNT)
    for row in range(len(symmetries)):
        element = symmetries[row]
        if probes is not None and not space.contains(element.compute_images(probes)).all():
            return row
        if not _preserves_blocks(element, space):
            return row
    return None


def _preserves_blocks(element: Action, space: Space) -> bool:
    for start, stop, total in space.blocks:
        flip_count = 0 if element.flip is None else int(element.flip[0, start:stop].sum())
        low, high = element.perm[0, start:stop].min(), element.perm[0, start:stop].max() + 1
        image_total = flip_count * space.tops[start] - total if flip_count else total
        is_whole_block = flip_count in (0, stop - start) and high - low == stop - start
        if not is_whole_block or (low, high, image_total) not in space.blocks:
            return False
    return True
