"""Pfaffians of the occupied rows and columns of one pair matrix, and their ratios under every hop."""

from projdsl.nn.kernels import simd
from projdsl.nn.kernels.ffi import compile_kernel
from projdsl.nn.kernels.hop_ratios import order_sites
from projdsl.nn.kernels.skew_elimination import eliminate_skew_block, load_submatrix, store_inverse

TILE_MODES = 4
"""Number of empty modes that share each load of the inverse."""


@compile_kernel
def _multiply_inverse(pairs, mode_count, modes, size, inverse, stride, ratios, block):
    """Set `ratios[empty modes]` to `pairs[empty modes, occupied modes]` times `inverse`."""
    zero, last = simd.broadcast_scalar(0, block[0]), mode_count - 1
    for first in range(size, mode_count, TILE_MODES):
        targets = (
            modes[first],
            modes[min(first + 1, last)],
            modes[min(first + 2, last)],
            modes[min(first + 3, last)],
        )
        for start in range(0, stride, simd.count_lanes(block)):
            totals = (zero, zero, zero, zero)
            for particle in range(size):
                simd.prevent_unrolling()
                row = simd.load_vector(inverse, particle * stride + start)
                column = simd.advance_pointer(pairs, modes[particle])
                totals = (
                    totals[0] + simd.broadcast_scalar(column[targets[0] * mode_count], zero) * row,
                    totals[1] + simd.broadcast_scalar(column[targets[1] * mode_count], zero) * row,
                    totals[2] + simd.broadcast_scalar(column[targets[2] * mode_count], zero) * row,
                    totals[3] + simd.broadcast_scalar(column[targets[3] * mode_count], zero) * row,
                )
            for index in range(TILE_MODES):
                simd.store_vector(ratios, targets[index] * stride + start, totals[index])


@compile_kernel
def compute_pair_ratios(occupations, pairs, ratios, mantissas, exponents, indices, inverse, scratch):
    """Compute the Pfaffians `[batch]`, and `ratios[batch, mode, particle]` unless that is empty.

    A ratio is the factor that the Pfaffian gains when the index of `particle` is replaced by the empty
    `mode`. The particle axis is padded to whole vectors. `inverse` is temporary, with one such row for each
    particle. `indices` is `[lane + 1, mode]`, and `scratch` holds one block.
    """
    batch_size, mode_count = occupations.shape
    size, stride = inverse.shape
    block, matrix, entries = simd.view_vectors(scratch), simd.view_scalars(pairs), simd.view_scalars(inverse)
    lane_count = simd.count_lanes(block)
    for index in range(inverse.size):
        entries[index] = 0
    for first in range(0, batch_size, lane_count):
        used_lanes = min(lane_count, batch_size - first)
        for lane in range(lane_count):
            modes = simd.view_row(indices, lane)
            order_sites(simd.view_row(occupations, first + min(lane, used_lanes - 1)), mode_count, modes)
            load_submatrix(block, size, lane, matrix, mode_count, modes)
        mantissa, exponent = eliminate_skew_block(block, size, ratios.size > 0)
        for lane in range(used_lanes):
            mantissas[first + lane] = simd.extract_lane(mantissa, lane)
            exponents[first + lane] = simd.extract_lane(exponent, lane)
            if ratios.size:
                store_inverse(block, size, lane, entries, stride, simd.view_row(indices, lane_count))
                modes, table = (
                    simd.view_row(indices, lane),
                    simd.view_row(ratios, (first + lane) * mode_count),
                )
                _multiply_inverse(matrix, mode_count, modes, size, entries, stride, table, block)
