"""The terms of a group sum as arrays, with the images and coefficients that they give.

The term axis is last in every table, so that one configuration meets many terms in vector registers.
Fermion signs are parities of bit masks, which are exact at any matrix precision.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Inexact, Int, Real, UInt32

from projdsl.nn.protocols import Changes
from projdsl.symmetry.action import apply_permutation
from projdsl.symmetry.sector import Terms
from projdsl.symmetry.space import Space

_WORD_BITS = 32
_MAX_FUSED_OPERANDS = 16
_MAX_STORED_INVERSION_WORDS = 2**23


class TermTables(NamedTuple):
    """Some terms of a sum. A table that would be all zero is None.

    Attributes:
        perm: `[mode, term]`, the image of each mode.
        flip: `[mode, term]`, whether the mode's value is reflected.
        source: `[mode, term]`, the inverse of `perm`.
        source_flip: `flip` at `source`.
        angle: `[mode, term]`, the phase per level, in turns.
        inversions: `[mode, word, term]`, a bit for each fermionic mode whose order with this one is reversed.
            It is also None where it is too large to store, and is then computed from `perm`.
        weights: `[term]`.
    """

    perm: ArrayLike
    flip: ArrayLike | None
    source: ArrayLike
    source_flip: ArrayLike | None
    angle: ArrayLike | None
    inversions: ArrayLike | None
    weights: ArrayLike


def get_space(terms: Terms) -> Space:
    """Return the Hilbert space that `terms` act on."""
    assert terms.elements.space is not None
    return terms.elements.space


def _pack_bits(bits: Array | np.ndarray, axis: int) -> UInt32[Array, "..."]:
    """Pack the entries of a NumPy or JAX array along `axis`, each 0 or 1, into words."""
    xp = bits.__array_namespace__()
    rows = xp.moveaxis(bits, axis, -1).astype("uint32")
    rows = xp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % _WORD_BITS)])
    shifted = rows.reshape(*rows.shape[:-1], -1, _WORD_BITS) << np.arange(_WORD_BITS, dtype="uint32")
    return xp.moveaxis(shifted.sum(axis=-1, dtype="uint32"), -1, axis)


def _compute_inversions(space: Space, perm: Int[Array, "mode term"]) -> UInt32[Array, "mode word term"]:
    modes = np.arange(space.size)
    is_reversed = (perm[:, None] < perm[None]) != (modes[:, None] < modes)[..., None]
    return _pack_bits(is_reversed & np.outer(space.fermionic_modes, space.fermionic_modes)[..., None], 1)


@functools.lru_cache(maxsize=16)
def build_term_tables(terms: Terms) -> TermTables:
    """Return NumPy tables of all of `terms`."""
    elements, space = terms.elements, get_space(terms)
    perm, flip, source, source_flip, angle = jax.tree.map(
        lambda table: np.ascontiguousarray(table.T),
        (elements.perm, elements.flip, *elements.sources, elements.angle),
    )
    inversions = None
    if elements.fermionic and len(terms) * space.size**2 <= _WORD_BITS * _MAX_STORED_INVERSION_WORDS:
        parts = np.array_split(perm, 1 + len(terms) * space.size**2 // _MAX_STORED_INVERSION_WORDS, axis=1)
        inversions = np.concatenate([_compute_inversions(space, part) for part in parts], axis=-1)
    return TermTables(perm, flip, source, source_flip, angle, inversions, terms.weights)


def split_term_tables(tables: TermTables, part_size: int) -> TermTables:
    """Stack NumPy tables of `part_size` terms along a new first axis. The last part wraps around."""
    term_count = np.shape(tables.weights)[0]
    indices = np.arange(-(-term_count // part_size) * part_size).reshape(-1, part_size) % term_count
    return jax.tree.map(lambda table: np.moveaxis(table[..., indices], -2, 0), tables)


def take_terms(tables: TermTables, indices: Int[Array, "batch draw"]) -> TermTables:
    """Return one set of tables for each row of `indices`, stacked along a new first axis."""
    return jax.tree.map(
        lambda table: jnp.moveaxis(jnp.asarray(np.moveaxis(table, -1, 0))[indices], 1, -1), tables
    )


def compute_images(
    terms: Terms, tables: TermTables, x: Real[Array, "batch mode"]
) -> Real[Array, "batch term mode"]:
    """Return t·x for each row of `x` and each term of `tables`, which are a subset of `terms`."""
    source, source_flip = jax.tree.map(lambda table: table.T, (tables.source, tables.source_flip))
    return apply_permutation(x, source, source_flip, get_space(terms).value_top)


def _get_inversions(terms: Terms, tables: TermTables) -> UInt32[Array, "mode word term"]:
    if tables.inversions is None:
        return _compute_inversions(get_space(terms), jnp.asarray(tables.perm))
    return jnp.asarray(tables.inversions)


def _compute_parity(words: UInt32[Array, "batch word term"]) -> Int[Array, "batch term"]:
    """Return the parity of the set bits along axis 1, in unrolled stages, which XLA vectorises."""
    while (count := words.shape[1]) > 1:
        width = -(-count // _MAX_FUSED_OPERANDS)
        words = jnp.pad(words, ((0, 0), (0, -count % width), (0, 0)))
        groups = words.reshape(len(words), width, -1, words.shape[-1])
        words = functools.reduce(lax.bitwise_xor, jnp.unstack(groups, axis=2))
        words = lax.optimization_barrier(words) if width > 1 else words
    return (lax.population_count(words[:, 0]) & 1).astype("int32")


def convert_turns_to_factors(turns: Real[Array, "*batch"], *, real: bool) -> Inexact[Array, "*batch"]:
    """Return exp(2πi · turns). With `real`, every entry must be a multiple of 1/2."""
    return 1.0 - 2 * (jnp.rint(2 * turns).astype("int32") & 1) if real else jnp.exp(2j * jnp.pi * turns)


def compute_coefficients(
    terms: Terms, tables: TermTables, levels: Int[Array, "batch mode"]
) -> Inexact[Array, "batch term"]:
    """Return the coefficient c_t(x) of ψ(t·x) in (Pψ)(x), for each row and each term of `tables`."""
    weights = jnp.asarray(tables.weights)
    coefficients = jnp.broadcast_to(weights, (len(levels), len(weights)))
    if tables.angle is not None:
        turns = jnp.matmul(levels.astype(float), tables.angle, precision="highest")
        coefficients *= convert_turns_to_factors(turns, real=terms.elements.has_real_angles)
    if terms.elements.fermionic:
        is_occupied = levels == 1
        later_modes = _pack_bits(~np.tri(levels.shape[1], dtype=bool), 1)
        occupied_pairs = jnp.where(
            is_occupied[..., None], _pack_bits(is_occupied, 1)[:, None] & later_modes, 0
        )
        reversed_pairs = occupied_pairs[..., None] & _get_inversions(terms, tables)
        coefficients *= 1 - 2 * _compute_parity(reversed_pairs.reshape(len(levels), -1, len(weights)))
    return coefficients.conj()


def get_mode_maps(tables: TermTables) -> tuple[Int[Array, "term mode"], Int[Array, "term mode"]]:
    """Return the permutations and the signs of `ImageChanges`."""
    permutations = jnp.asarray(tables.perm, "int32").T
    return permutations, 1 - 2 * (
        jnp.zeros_like(permutations) if tables.flip is None else jnp.asarray(tables.flip, "int32").T
    )


def transform_changes(tables: TermTables, changes: Changes) -> Changes:
    """Map the changes `[neighbor, slot]` of x to the changes `[term, neighbor, slot]` of each t·x."""
    modes = jnp.asarray(tables.perm)[changes.modes]
    deltas = jnp.broadcast_to(changes.deltas[..., None], modes.shape)
    if tables.flip is not None:
        deltas = jnp.where(jnp.asarray(tables.flip)[changes.modes], -deltas, deltas)
    return Changes(jnp.moveaxis(modes, -1, 0), jnp.moveaxis(deltas, -1, 0))


def compute_coefficient_ratios(
    terms: Terms, tables: TermTables, levels: Int[Array, " mode"], changes: Changes
) -> Inexact[Array, "neighbor term"]:
    """Return c_t(x′)/c_t(x), where `levels` gives x and `changes` `[neighbor, slot]` give each x′."""
    space = get_space(terms)
    ratios = jnp.ones((len(changes.modes), np.shape(tables.weights)[0]), "float32")
    if tables.angle is not None:
        steps = changes.deltas / jnp.broadcast_to(space.value_step, space.size)[changes.modes]
        turns = (jnp.asarray(tables.angle)[changes.modes] * steps[..., None]).sum(axis=1)
        ratios *= convert_turns_to_factors(-turns, real=terms.elements.has_real_angles)
    if terms.elements.fermionic:
        # Toggling a mode changes the parity by its inversions with the modes that are occupied at that point.
        occupied, inversions = _pack_bits(levels == 1, 0), _get_inversions(terms, tables)
        reversed_pairs = []
        for mode, delta in zip(changes.modes.T, changes.deltas.T, strict=True):
            is_changed = delta[:, None] != 0
            reversed_pairs.append(jnp.where(is_changed, occupied, 0)[..., None] & inversions[mode])
            occupied ^= _pack_bits(is_changed & (mode[:, None] == np.arange(space.size)), 1)
        ratios *= 1 - 2 * _compute_parity(jnp.concatenate(reversed_pairs, axis=1))
    return ratios
