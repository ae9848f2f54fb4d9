"""Numba kernels that map a configuration to its orbit.

They share one file because Numba invalidates a cached function only when that function's own file changes.
"""

from typing import NamedTuple

import numba
import numpy as np
from jaxtyping import Float, Inexact, Int

from projdsl.exact.action_tables import ActionTables

compile_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
_inline_kernel = numba.njit(inline="always")

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Orbits(NamedTuple):
    """The orbits on which an irrep does not vanish."""

    representatives: Int[np.ndarray, "orbit mode"]
    sizes: Float[np.ndarray, " orbit"]
    starts: Int[np.ndarray, " orbit+1"]
    """Orbit r has the basis vectors `starts[r]` to `starts[r + 1]`."""
    frames: Inexact[np.ndarray, "orbit partner vector"]
    """Ψ(r) = frames[r] · coefficients. The columns are orthogonal, with squared norm 1 / sizes[r]."""
    hash_table: Int[np.ndarray, "slot 2"]
    """Rows (key, orbit index) with linear probing. The orbit index of an empty slot is −1."""


@_inline_kernel
def _fill_image_keys(offsets: np.ndarray, slopes: np.ndarray, levels: np.ndarray, keys: np.ndarray) -> None:
    for g in range(len(keys)):
        keys[g] = offsets[g]
    for mode in range(len(levels)):
        level = np.int64(levels[mode])
        if level:
            for g in range(len(keys)):
                keys[g] += level * slopes[mode, g]


@_inline_kernel
def _get_image_level(tables: ActionTables, g: int, levels: np.ndarray, mode: int) -> np.int64:
    level = np.int64(levels[tables.source_modes[g, mode]])
    return tables.max_levels[mode] - level if tables.is_flipped[g, mode] else level


@compile_kernel
def _compare_images(tables: ActionTables, g: int, left: np.ndarray, h: int, right: np.ndarray) -> int:
    """Return a positive number if g·left is lexicographically after h·right, and 0 if they are equal."""
    for mode in range(len(left)):
        difference = _get_image_level(tables, g, left, mode) - _get_image_level(tables, h, right, mode)
        if difference:
            return difference
    return 0


@compile_kernel
def _hash_image(tables: ActionTables, g: int, levels: np.ndarray) -> np.int64:
    digest = np.uint64(0)
    for mode in range(len(levels)):
        level = np.uint64(_get_image_level(tables, g, levels, mode))
        digest = (digest ^ (digest >> np.uint64(29))) * _HASH_MULTIPLIER + level
    return np.int64(digest)


@_inline_kernel
def _compute_first_slot(key: int, slot_count: int) -> np.int64:
    return np.int64((np.uint64(key) * _HASH_MULTIPLIER) >> np.uint64(30)) & (slot_count - 1)


@_inline_kernel
def _find_orbit_by_key(hash_table: np.ndarray, key: int) -> int:
    slot = _compute_first_slot(key, len(hash_table))
    while hash_table[slot, 1] >= 0 and hash_table[slot, 0] != key:
        slot = (slot + 1) & (len(hash_table) - 1)
    return hash_table[slot, 1]


@compile_kernel
def _find_orbit_by_levels(
    tables: ActionTables, orbits: Orbits, levels: np.ndarray, keys: np.ndarray, max_key: int
) -> tuple[int, int]:
    """Return the orbit index and the element that maps `levels` to its representative, for truncated keys."""
    bits = tables.element_bits
    g = max_key & ((1 << bits) - 1)
    for other in range(len(keys)):
        if keys[other] >> bits == max_key >> bits and _compare_images(tables, other, levels, g, levels) > 0:
            g = other
    hash_table, digest = orbits.hash_table, _hash_image(tables, g, levels)
    slot = _compute_first_slot(digest, len(hash_table))
    while hash_table[slot, 1] >= 0:
        if hash_table[slot, 0] == digest:
            representative = orbits.representatives[hash_table[slot, 1]]
            if _compare_images(tables, g, levels, np.int64(0), representative) == 0:
                break
        slot = (slot + 1) & (len(hash_table) - 1)
    return hash_table[slot, 1], g


@_inline_kernel
def _compute_fermion_sign(
    permutations: np.ndarray, fermionic_modes: np.ndarray, g: int, levels: np.ndarray, targets: np.ndarray
) -> float:
    """Return −1 to the number of occupied pairs that element `g` reverses. `targets` is a scratch buffer."""
    particle_count = 0
    for mode in range(len(levels)):
        targets[particle_count] = permutations[g, mode]
        particle_count += levels[mode] * fermionic_modes[mode]
    # One bit for each inversion, over 64 target modes at a time. Only the parity of the bit count is used.
    inversion_bits = np.uint64(0)
    for word in range((len(levels) + 63) >> 6):
        occupied_bits, later_word_parity = np.uint64(0), np.uint64(0)
        for particle in range(particle_count):
            target = targets[particle]
            if target >> 6 == word:
                inversion_bits ^= (occupied_bits >> np.uint64(target & 63)) ^ later_word_parity
                occupied_bits |= np.uint64(1) << np.uint64(target & 63)
            elif target >> 6 > word:
                later_word_parity ^= np.uint64(1)
    for fold in range(6):
        inversion_bits ^= inversion_bits >> np.uint64(32 >> fold)
    return 1.0 - 2.0 * (inversion_bits & np.uint64(1))


@_inline_kernel
def _multiply_mode_phases(mode_phases: np.ndarray, g: int, levels: np.ndarray) -> complex:
    product = mode_phases.dtype.type(1)
    for mode in range(mode_phases.shape[1]):
        for _ in range(levels[mode]):
            product *= mode_phases[g, mode]
    return product


@compile_kernel
def sum_over_stabilisers(
    tables: ActionTables, candidates: np.ndarray, orders: np.ndarray, sums: np.ndarray
) -> None:
    """Accumulate each candidate's stabiliser order in `orders`, and the stabiliser's matrices in `sums`.

    A candidate that is not the representative of its orbit gets order 0.
    """
    keys, scratch = np.empty_like(tables.key_offsets), np.empty(candidates.shape[1] + 1, np.int64)
    for row in range(len(candidates)):
        levels = candidates[row]
        _fill_image_keys(tables.key_offsets, tables.key_slopes, levels, keys)
        for g in range(len(keys)):
            comparison = (keys[g] >> tables.element_bits) - (keys[0] >> tables.element_bits)
            if comparison == 0 and not tables.has_complete_keys:
                comparison = _compare_images(tables, g, levels, np.int64(0), levels)
            if comparison > 0:
                orders[row] = 0
                break
            if comparison == 0:
                orders[row] += 1
                phase = _multiply_mode_phases(tables.mode_phases, g, levels)
                if tables.is_fermionic:
                    phase *= _compute_fermion_sign(
                        tables.permutations, tables.fermionic_modes, g, levels, scratch
                    )
                for i in range(sums.shape[1]):
                    for j in range(sums.shape[2]):
                        sums[row, i, j] += phase * tables.matrices[g, i, j]


@compile_kernel
def fill_hash_table(tables: ActionTables, representatives: np.ndarray, hash_table: np.ndarray) -> None:
    """Insert the index of each of `representatives` into `hash_table`, under its key."""
    digit_weights = tables.key_slopes[:, 0] >> tables.element_bits
    for orbit in range(len(representatives)):
        key = 0
        for mode in range(len(digit_weights)):
            key += digit_weights[mode] * representatives[orbit, mode]
        if not tables.has_complete_keys:
            key = _hash_image(tables, np.int64(0), representatives[orbit])
        slot = _compute_first_slot(key, len(hash_table))
        while hash_table[slot, 1] >= 0:
            slot = (slot + 1) & (len(hash_table) - 1)
        hash_table[slot, 0], hash_table[slot, 1] = key, orbit


@_inline_kernel
def _compute_phases(
    tables: ActionTables, elements: np.ndarray, configurations: np.ndarray, scratch: np.ndarray
) -> np.ndarray:
    permutations, fermionic_modes, mode_phases = (
        tables.permutations,
        tables.fermionic_modes,
        tables.mode_phases,
    )
    phases = np.ones(len(elements), mode_phases.dtype)
    if tables.is_fermionic:
        for entry in range(len(elements)):
            phases[entry] = _compute_fermion_sign(
                permutations, fermionic_modes, elements[entry], configurations[entry], scratch
            )
    if mode_phases.shape[1]:
        for entry in range(len(elements)):
            phases[entry] *= _multiply_mode_phases(mode_phases, elements[entry], configurations[entry])
    return phases


@compile_kernel
def locate_orbits(
    tables: ActionTables, orbits: Orbits, centres: np.ndarray, neighbours: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the orbit of each of `neighbours`, which come in runs of `counts[row]` near `centres[row]`.

    The cost is proportional to the number of modes in which a neighbour differs from its centre.

    Returns:
        For each neighbour: its orbit index or −1, the index of an element that maps it to the
        representative, and the conjugate phase of that element.
    """
    offsets, slopes, hash_table = tables.key_offsets, tables.key_slopes, orbits.hash_table
    mode_count, total = centres.shape[1], len(neighbours)
    indices, elements = np.empty(total, np.int64), np.empty(total, np.int64)
    centre_keys, keys = np.empty_like(offsets), np.empty_like(offsets)
    changed_modes = np.zeros(mode_count + 1, np.int64)
    entry = 0
    for row in range(len(centres)):
        _fill_image_keys(offsets, slopes, centres[row], centre_keys)
        for _ in range(counts[row]):
            changed_count = 0
            for mode in range(mode_count):
                changed_modes[changed_count] = mode
                changed_count += neighbours[entry, mode] != centres[row, mode]
            # Most operators change two modes, so those two share one pass over the keys.
            first, second = changed_modes[0], changed_modes[1]
            a = np.int64(neighbours[entry, first]) - np.int64(centres[row, first]) if changed_count > 0 else 0
            b = (
                np.int64(neighbours[entry, second]) - np.int64(centres[row, second])
                if changed_count > 1
                else 0
            )
            max_key = 0
            for g in range(len(keys)):
                keys[g] = centre_keys[g] + a * slopes[first, g] + b * slopes[second, g]
                max_key = max(max_key, keys[g])
            for position in range(2, changed_count):
                mode, max_key = changed_modes[position], 0
                change = np.int64(neighbours[entry, mode]) - np.int64(centres[row, mode])
                for g in range(len(keys)):
                    keys[g] += change * slopes[mode, g]
                    max_key = max(max_key, keys[g])
            if tables.has_complete_keys:
                indices[entry] = max_key >> tables.element_bits
                elements[entry] = max_key & ((1 << tables.element_bits) - 1)
            else:
                indices[entry], elements[entry] = _find_orbit_by_levels(
                    tables, orbits, neighbours[entry], keys, max_key
                )
            entry += 1
    if tables.has_complete_keys:
        # In a separate loop, the cache misses of the hash lookups overlap.
        for entry in range(total):
            indices[entry] = _find_orbit_by_key(hash_table, indices[entry])
    return indices, elements, _compute_phases(tables, elements, neighbours, changed_modes)
