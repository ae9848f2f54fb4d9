"""Gaussian elimination of one matrix per SIMD lane.

A block is a pointer to vectors, with entry (row, column) of its matrices at `column * size + row`.
"""

import math

from projdsl.nn.kernels import simd
from projdsl.nn.kernels.ffi import compile_kernel

ZERO_PIVOT_POWER = 1.5
"""A zero pivot of the equilibrated matrix is replaced by the machine epsilon to this power."""

SPARE_COLUMNS = 2
"""Columns that a block needs after its last: for the column scales and for the pivot indices."""

_ROW_SCALING_THRESHOLD = 2.0**-8  # larger rows stay far above the replacement of a zero pivot
_PANEL_BYTES = 2**14  # the columns that are updated together stay in the L1 cache


@compile_kernel
def _equilibrate(block, size, column_count, column_scales, row_scales):
    """Scale the first `size` columns, then the small rows, by powers of two to magnitude [1, 2).

    Stores the factors in the two scale arrays, and returns log2 of the factor that the determinant lost.
    """
    unit = simd.broadcast_scalar(1, block[0])
    zero = total = simd.broadcast_scalar(0, simd.get_real_part(unit))
    smallest = infinity = simd.broadcast_scalar(math.inf, zero)
    for row in range(size):
        simd.prevent_unrolling()
        row_scales[row] = unit * zero
    for column in range(size):
        entries, largest = simd.advance_pointer(block, column * size), zero
        for row in range(size):
            simd.prevent_unrolling()
            largest = simd.compute_maximum(simd.compute_magnitude(entries[row]), largest)
        exponent = simd.select_equal(largest, zero, zero, simd.get_exponent(largest))
        smallest = simd.select_greater(
            smallest, simd.select_equal(largest, zero, infinity, exponent), exponent, smallest
        )
        factor = simd.compute_inverse_power(exponent)
        column_scales[column] = unit * simd.select_equal(largest, zero, zero, factor)
        total += exponent
        for row in range(size):
            entries[row] = entry = entries[row] * factor
            magnitude = simd.compute_maximum(
                simd.compute_magnitude(entry), simd.get_real_part(row_scales[row])
            )
            simd.prevent_unrolling()
            row_scales[row] = simd.convert_vector(magnitude, unit)
    # A zero column takes the scale of the smallest other one, so that the determinant stays negligible.
    smallest = simd.select_equal(smallest, infinity, zero, smallest)
    threshold = simd.broadcast_scalar(_ROW_SCALING_THRESHOLD, zero)
    row_total = zero
    for index in range(size):
        factor = simd.get_real_part(column_scales[index])
        simd.prevent_unrolling()
        total += simd.select_equal(factor, zero, smallest, zero)
        column_scales[index] = unit * simd.select_equal(
            factor, zero, simd.compute_inverse_power(smallest), factor
        )
        largest = simd.get_real_part(row_scales[index])
        exponent = simd.select_greater(threshold, largest, simd.get_exponent(largest), zero)
        exponent = simd.select_equal(largest, zero, zero, exponent)
        row_scales[index] = unit * simd.compute_inverse_power(exponent)
        row_total += exponent
    if simd.has_nonzero_lane(row_total):
        for column in range(column_count):
            for row in range(size):
                simd.prevent_unrolling()
                block[column * size + row] *= row_scales[row]
    return total + row_total


@compile_kernel
def _select_pivot(column, size, step):
    """Swap the largest entry from row `step` on into that row, in each lane. Return it and its row index."""
    pivot = diagonal = column[step]
    largest = simd.compute_magnitude(pivot)
    one = simd.broadcast_scalar(1, largest)
    step_index = pivot_index = row_index = simd.broadcast_scalar(step, largest)
    for row in range(step + 1, size):
        simd.prevent_unrolling()
        row_index += one
        magnitude = simd.compute_magnitude(column[row])
        pivot = simd.select_greater(magnitude, largest, column[row], pivot)
        pivot_index = simd.select_greater(magnitude, largest, row_index, pivot_index)
        largest = simd.compute_maximum(magnitude, largest)
    row_index = step_index
    for row in range(step + 1, size):
        row_index += one
        entry = simd.select_equal(row_index, pivot_index, diagonal, column[row])
        simd.prevent_unrolling()
        column[row] = entry
    floor = simd.broadcast_scalar(simd.get_epsilon(one) ** ZERO_PIVOT_POWER, pivot)
    return simd.select_equal(largest, one - one, pivot + floor, pivot), pivot_index


@compile_kernel
def eliminate_block(block, size, column_count):
    """Reduce [A | B] with partial pivoting, where A has `size` columns, and replace B by A⁻¹B.

    Returns:
        The vectors `mantissa` and `exponent`, with det A = mantissa · 2^exponent.
    """
    scales = simd.advance_pointer(block, column_count * size)
    pivot_indices = simd.advance_pointer(scales, size)
    exponent = _equilibrate(block, size, column_count, scales, pivot_indices)
    mantissa = unit = simd.broadcast_scalar(1, block[0])
    one, minus_one = simd.broadcast_scalar(1, exponent), simd.broadcast_scalar(-1, exponent)
    panel_width = max(2, _PANEL_BYTES // (size * simd.count_bytes(block)) & ~1)
    for panel_start in range(0, column_count, panel_width):
        panel_end = min(panel_start + panel_width, column_count)
        for step in range(min(size, panel_end)):
            weights = simd.advance_pointer(block, step * size)
            if step >= panel_start:
                pivot, pivot_index = _select_pivot(weights, size, step)
                weights[step], pivot_indices[step] = simd.compute_reciprocal(pivot), unit * pivot_index
                step_index = simd.broadcast_scalar(step, one)
                mantissa *= pivot * simd.select_equal(pivot_index, step_index, one, minus_one)
                shift = simd.get_exponent(simd.compute_magnitude(mantissa))
                mantissa *= simd.compute_inverse_power(shift)
                exponent += shift
            reciprocal, pivot_index = weights[step], simd.get_real_part(pivot_indices[step])
            first_row = 0 if column_count > size else step + 1
            for column in range(max(step + 1, panel_start), panel_end, 2):
                left = simd.advance_pointer(block, column * size)
                right = simd.advance_pointer(left, size if column + 1 < panel_end else 0)
                left_top, right_top = left[step], right[step]
                left_ratio = simd.gather_lanes(left, pivot_index) * reciprocal
                right_ratio = simd.gather_lanes(right, pivot_index) * reciprocal
                row_index = simd.broadcast_scalar(first_row, one)
                for row in range(first_row, size):
                    simd.prevent_unrolling()
                    # Each lane swaps different rows, so the swap is a selection inside the update.
                    left_entry = simd.select_equal(row_index, pivot_index, left_top, left[row])
                    right_entry = simd.select_equal(row_index, pivot_index, right_top, right[row])
                    weight = weights[row]
                    left[row], right[row] = (
                        left_entry - weight * left_ratio,
                        right_entry - weight * right_ratio,
                    )
                    row_index += one
                left[step], right[step] = left_ratio, right_ratio
    for column in range(size, column_count):
        for row in range(size):
            simd.prevent_unrolling()
            block[column * size + row] *= scales[row]
    return mantissa, exponent


@compile_kernel
def append_identity(block, size):
    """Set the columns `size` to `2 * size` of a block to the identity matrix."""
    for index in range(size * size, 2 * size * size):
        simd.prevent_unrolling()
        block[index] = simd.broadcast_scalar(0, block[0])
    for row in range(size):
        simd.prevent_unrolling()
        block[(size + row) * size + row] = simd.broadcast_scalar(1, block[0])


@compile_kernel
def _load_matrices(block, entry_count, used_lanes, sources):
    """Copy consecutive matrices into the lanes of a block. Unused lanes repeat the last one."""
    lane_count = simd.count_lanes(block)
    for start in range(0, entry_count - lane_count + 1, lane_count):
        for lane in range(lane_count):
            block[start + lane] = simd.load_vector(sources, min(lane, used_lanes - 1) * entry_count + start)
        simd.transpose_vectors(block, start)
    for index in range(entry_count - entry_count % lane_count, entry_count):
        simd.prevent_unrolling()
        for lane in range(lane_count):
            simd.store_lane(block, index, lane, sources[min(lane, used_lanes - 1) * entry_count + index])


@compile_kernel
def _store_matrices(block, entry_count, used_lanes, targets):
    """Copy the lanes of a block, which this overwrites, to consecutive matrices."""
    lane_count = simd.count_lanes(block)
    for start in range(0, entry_count - lane_count + 1, lane_count):
        simd.transpose_vectors(block, start)
        for lane in range(used_lanes):
            simd.prevent_unrolling()
            simd.store_vector(targets, lane * entry_count + start, block[start + lane])
    for index in range(entry_count - entry_count % lane_count, entry_count):
        for lane in range(used_lanes):
            simd.prevent_unrolling()
            targets[lane * entry_count + index] = simd.load_lane(block, index, lane)


@compile_kernel
def factorize_matrices(matrices, mantissas, exponents, inverses, scratch):
    """Compute the determinants of `matrices[batch, size, size]`, and `inverses` unless that is empty.

    A block holds the transposes, so that `scratch` needs `size + inverses.shape[1] + SPARE_COLUMNS` columns.
    """
    batch_size, size, _ = matrices.shape
    block, entry_count = simd.view_vectors(scratch), size * size
    lane_count = simd.count_lanes(block)
    for first in range(0, batch_size, lane_count):
        used_lanes = min(lane_count, batch_size - first)
        sources = simd.advance_pointer(simd.view_scalars(matrices), first * entry_count)
        _load_matrices(block, entry_count, used_lanes, sources)
        if inverses.size:
            append_identity(block, size)
        mantissa, exponent = eliminate_block(block, size, size + inverses.shape[1])
        for lane in range(used_lanes):
            mantissas[first + lane] = simd.extract_lane(mantissa, lane)
            exponents[first + lane] = simd.extract_lane(exponent, lane)
        targets = simd.advance_pointer(simd.view_scalars(inverses), first * entry_count)
        if inverses.size:
            _store_matrices(simd.advance_pointer(block, entry_count), entry_count, used_lanes, targets)
