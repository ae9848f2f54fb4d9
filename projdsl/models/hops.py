"""Slater determinants with fixed orbitals Φ after hops, from the table of ratios Φ Φ[occupied]⁻¹.

Where a determinant vanishes, its floored value times a ratio is still the determinant after the hop.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Inexact, Int, Int8, Real

from projdsl.execution import get_execution_config
from projdsl.models.layers import replace_zeros, select_occupied_rows
from projdsl.nn.determinant import SignedLog, convert_to_signed_log, invert_matrices, multiply_matrices
from projdsl.nn.kernels import hop_ratios, simd
from projdsl.nn.kernels.elimination import SPARE_COLUMNS
from projdsl.nn.kernels.ffi import Buffer, call_kernel
from projdsl.nn.protocols import Changes

MAX_SLOT_COUNT = 4
"""The number of modes that two hops change."""

type _Orbitals = Inexact[Array, "spin site orbital"]
type _Occupations = Int8[Array, "batch spin site"]


class HopTable(NamedTuple):
    """Each spin's determinant, `mantissas * 2**exponents`, and its factor if a particle's row is a site's."""

    ratios: Inexact[Array, "batch spin site particle"]
    mantissas: Inexact[Array, "batch spin"]
    exponents: Real[Array, "batch spin"]


class Hop(NamedTuple):
    """The modes between which a particle moves. They are arbitrary where `is_present` is false."""

    source: Int[Array, "batch neighbor"]
    target: Int[Array, "batch neighbor"]
    is_present: Bool[Array, "batch neighbor"]


def create_hop_table(
    orbitals: _Orbitals, counts: tuple[int, ...], occupations: _Occupations, *, needs_ratios: bool = True
) -> HopTable:
    """Compute the determinants and their ratios under every hop.

    Args:
        orbitals: Φ, of which each spin fills the first `counts[spin]` columns.
        counts: The number of particles of each spin.
        occupations: The configurations.
        needs_ratios: False allows the ratios to be omitted.

    Returns:
        The table. The ratios at occupied sites, and those past a spin's particle count, are unspecified.
    """
    dtype, (spin_count, site_count, orbital_count) = (
        jnp.promote_types(orbitals.dtype, np.float32),
        orbitals.shape,
    )
    if not get_execution_config().use_cpu_kernels:
        return _create_table_with_inverses(orbitals.astype(dtype), counts, occupations)
    orbital_count += -orbital_count % simd.get_lane_count(dtype)
    outputs = [
        Buffer((spin_count, site_count, orbital_count * needs_ratios), dtype),
        Buffer((spin_count,), dtype),
        Buffer((spin_count,), np.finfo(dtype).dtype),
    ]
    is_stale = jnp.ones(occupations.shape[:2], np.int8)
    return _run_kernel(orbitals.astype(dtype), counts, [occupations, is_stale], outputs=outputs)


def update_hop_table(
    table: HopTable,
    orbitals: _Orbitals,
    counts: tuple[int, ...],
    occupations: _Occupations,
    is_stale: Bool[Array, "batch spin"],
) -> HopTable:
    """Recompute the stale parts of `table`. Unlike rank-one updates, that accumulates no rounding error.

    Args:
        table: The table before the change.
        orbitals: Φ, of which each spin fills the first `counts[spin]` columns.
        counts: The number of particles of each spin.
        occupations: The configurations after the change.
        is_stale: Whether each spin's occupations changed.

    Returns:
        The table at `occupations`.
    """
    if not get_execution_config().use_cpu_kernels:
        return create_hop_table(orbitals, counts, occupations)
    return _run_kernel(
        orbitals.astype(table.ratios.dtype), counts, [occupations, is_stale.astype(np.int8)], updated=table
    )


def _run_kernel(
    orbitals: _Orbitals, counts: tuple[int, ...], batched: list[Array], **results: Sequence
) -> HopTable:
    lane_count, site_count = simd.get_lane_count(orbitals.dtype), orbitals.shape[1]
    scratch = [
        Buffer((lane_count, site_count + 1), np.int32),
        simd.create_vector_buffer(
            max(counts) * (site_count + SPARE_COLUMNS) + 2 * lane_count, orbitals.dtype
        ),
    ]
    shared: list[Array | np.ndarray] = [np.array(counts, np.int32), simd.pad_to_vectors(orbitals)]
    return HopTable(*call_kernel(hop_ratios.update_hop_ratios, batched, shared, scratch=scratch, **results))


def _create_table_with_inverses(
    orbitals: _Orbitals, counts: tuple[int, ...], occupations: _Occupations
) -> HopTable:
    dtype, shape = orbitals.dtype, occupations.shape[:2]
    ratios = jnp.zeros((len(occupations), *orbitals.shape), dtype)
    table = HopTable(ratios, jnp.ones(shape, dtype), jnp.zeros(shape, np.finfo(dtype).dtype))
    for spin, count in enumerate(counts):
        if count:
            rows = orbitals[spin, :, :count]
            determinant, inverse = invert_matrices(select_occupied_rows(rows, occupations[:, spin], count))
            table = HopTable(
                table.ratios.at[:, spin, :, :count].set(multiply_matrices(rows, inverse)),
                table.mantissas.at[:, spin].set(determinant.sign),
                table.exponents.at[:, spin].set(determinant.logabsdet / math.log(2)),
            )
    return table


def find_hops(changes: Changes, mode_count: int) -> list[Hop]:
    """Pair the lowest emptied and filled modes, and also the highest if `changes` has over two slots.

    Args:
        changes: Changes that conserve the particle number of each spin.
        mode_count: The number of modes.

    Returns:
        One or two hops for each change.

    Raises:
        ValueError: If `changes` has more than `MAX_SLOT_COUNT` slots.
    """
    if changes.modes.shape[-1] > MAX_SLOT_COUNT:
        raise ValueError(
            f"changes has {changes.modes.shape[-1]} slots, above max_changed_modes={MAX_SLOT_COUNT}"
        )
    modes, deltas = (jnp.unstack(array, axis=-1) for array in changes)

    def find_mode(delta: int, reduce: Callable[[Array, Array], Array], default: int) -> Array:
        result = jnp.full(changes.modes.shape[:-1], default, np.int32)
        for slot_mode, slot_delta in zip(modes, deltas, strict=True):
            result = reduce(result, jnp.where(slot_delta == delta, slot_mode.astype(np.int32), default))
        return result

    source, target = (find_mode(delta, jnp.minimum, mode_count) for delta in (-1, 1))
    hops = [Hop(source, target, source < mode_count)]
    if len(modes) > 2:
        last_source, last_target = (find_mode(delta, jnp.maximum, -1) for delta in (-1, 1))
        hops.append(Hop(last_source, last_target, last_source > source))
    return hops


def evaluate_hops(table: HopTable, ranks: Int[Array, "batch mode"], hops: list[Hop]) -> SignedLog:
    """Look up the determinants after hops.

    Args:
        table: The table before the hops.
        ranks: The number of particles before each mode, within its determinant.
        hops: At most one hop for each determinant.

    Returns:
        The product of the determinants, as `[batch, neighbor]`.
    """

    def look_up(array: Array, indices: Array) -> Array:
        return jnp.take_along_axis(array.reshape(len(array), -1), indices, axis=1, mode="clip")

    sign, logabsdet = convert_to_signed_log(
        table.mantissas.prod(-1, keepdims=True), table.exponents.sum(-1, keepdims=True)
    )
    for source, target, is_present in hops:
        source_rank = look_up(ranks, source)
        ratio = look_up(table.ratios, target * table.ratios.shape[-1] + source_rank)
        is_odd = (source_rank + look_up(ranks, target) + (target > source)) & 1 == 1
        ratio = jnp.where(is_present, replace_zeros(jnp.where(is_odd, -ratio, ratio)), 1)
        sign, logabsdet = sign * jnp.sign(ratio), logabsdet + jnp.log(jnp.abs(ratio))
    return SignedLog(sign, logabsdet)
