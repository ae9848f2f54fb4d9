"""A group action as lookup tables for the Numba kernels.

The representative of an orbit is its lexicographically last configuration. The *key* of a configuration is
its levels read as one integer. The key of each image is linear in the levels, so when the Hamiltonian changes
two modes, two vector additions give the keys of the whole orbit.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Inexact, Int, UInt8

from projdsl.exact.irreps import convert_to_real_if_close
from projdsl.symmetry.action import Action
from projdsl.symmetry.space import Space

_KEY_BITS = 61  # sums of key differences must not overflow int64


class ActionTables(NamedTuple):
    """The distinct actions of a group's elements, with the matrices of one irrep."""

    key_offsets: Int[np.ndarray, " element"]
    key_slopes: Int[np.ndarray, "mode element"]
    """`key_offsets[g] + levels @ key_slopes[:, g]` is the key of image g times 2**element_bits, plus g."""
    element_bits: int
    has_complete_keys: bool
    """Whether keys encode every mode. If not, configurations with equal keys are compared mode by mode."""
    permutations: Int[np.ndarray, "element mode"]
    source_modes: Int[np.ndarray, "element mode"]
    is_flipped: Bool[np.ndarray, "element mode"]
    max_levels: Int[np.ndarray, " mode"]
    is_fermionic: bool
    fermionic_modes: UInt8[np.ndarray, " mode"]
    mode_phases: Inexact[np.ndarray, "element mode"]
    """The conjugate of each mode's phase factor per unit of level. It has no columns if all factors are 1."""
    matrices: Inexact[np.ndarray, "element partner partner"]
    """Ψ(x) = conj(phase of g at x) · matrices[g] · Ψ(g·x), for the vector Ψ of an irrep's partners."""


def get_level_dtype(space: Space) -> np.dtype:
    """Return the smallest unsigned dtype that holds every level of `space`."""
    return np.min_scalar_type(space.max_top)


def find_distinct_actions(elements: Action) -> tuple[Int[np.ndarray, " action"], Action]:
    """Select one of each set of `elements` that differ only by a constant phase.

    Returns:
        The indices of the selected elements, and those elements with their constant phases removed.
    """
    actions = Action.create(elements.perm, elements.flip, elements.angle, 0.0, elements.space)
    indices = np.sort(np.unique(actions.keys, return_index=True)[1])
    return indices, actions[indices]


def _compute_digit_weights(max_levels: np.ndarray, element_bits: int) -> Int[np.ndarray, " mode"]:
    """Return each mode's weight in a key. Trailing modes that do not fit in `_KEY_BITS` get 0."""
    base = max(int(max_levels.max()) + 1, 2)
    digit_count = 0
    while digit_count < len(max_levels) and base ** (digit_count + 1) <= 2 ** (_KEY_BITS - element_bits):
        digit_count += 1
    weights = np.zeros(len(max_levels), np.int64)
    weights[:digit_count] = [base**power << element_bits for power in reversed(range(digit_count))]
    return weights


def build_action_tables(space: Space, elements: Action, irrep_matrices: np.ndarray) -> ActionTables:
    """Tabulate the action of `elements` on `space`, with one matrix of `irrep_matrices` for each element."""
    indices, actions = find_distinct_actions(elements)
    element_bits, max_levels = (len(actions) - 1).bit_length(), space.tops.astype(np.int64)
    digit_weights = _compute_digit_weights(max_levels, element_bits)
    image_weights = digit_weights[actions.perm]
    flip = np.zeros(image_weights.shape, bool) if actions.flip is None else actions.flip
    source_modes, is_flipped = actions.sources
    angles = np.zeros((len(actions), 0)) if actions.angle is None else actions.angle
    mode_phases = convert_to_real_if_close(np.exp(-2j * np.pi * angles))
    constant_phases = np.exp(-2j * np.pi * elements.offset[indices])[:, None, None]
    matrices = convert_to_real_if_close(constant_phases * irrep_matrices[indices].transpose(0, 2, 1))
    dtype = np.result_type(mode_phases, matrices)
    return ActionTables(
        key_offsets=(image_weights * flip) @ max_levels + np.arange(len(actions)),
        key_slopes=np.ascontiguousarray(np.where(flip, -image_weights, image_weights).T),
        element_bits=element_bits,
        has_complete_keys=bool(digit_weights.all()),
        permutations=np.ascontiguousarray(actions.perm),
        source_modes=np.ascontiguousarray(source_modes),
        is_flipped=np.ascontiguousarray(flip if is_flipped is None else is_flipped),
        max_levels=max_levels,
        is_fermionic=actions.fermionic,
        fermionic_modes=space.fermionic_modes.astype(np.uint8),
        mode_phases=mode_phases.astype(dtype),
        matrices=matrices.astype(dtype),
    )
