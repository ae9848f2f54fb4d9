"""Pfaffians and inverses of one skew-symmetric matrix per SIMD lane, by elimination of 2×2 pivots.

A block is a pointer to vectors, with entry (row, column) at `column * size + row`. It holds the lower
triangle and a zero diagonal. Three spare columns follow: the original index of each row, and two temporaries.
"""

from projdsl.nn.kernels import simd
from projdsl.nn.kernels.elimination import ZERO_PIVOT_POWER
from projdsl.nn.kernels.ffi import compile_kernel

SPARE_COLUMNS = 3
"""Columns that a block needs after its last."""


@compile_kernel
def _read_column(block, size, first, column, entries):
    """Copy a whole column, from row `first` on, to `entries`."""
    zero = simd.broadcast_scalar(0, block[0])
    for row in range(first, size):
        simd.prevent_unrolling()
        entries[row] = block[column * size + row] if row >= column else zero - block[row * size + column]


@compile_kernel
def _write_column(block, size, first, column, entries):
    """Set a column and its row, from index `first` on. The diagonal entry stays zero."""
    zero = simd.broadcast_scalar(0, block[0])
    for row in range(first, column):
        simd.prevent_unrolling()
        block[row * size + column] = zero - entries[row]
    for row in range(column + 1, size):
        simd.prevent_unrolling()
        block[column * size + row] = entries[row]


@compile_kernel
def _swap_indices(block, size, first, index, partner):
    """Swap row and column `index` with each lane's later `partner`. Return the Pfaffian's factor, ±1."""
    order = simd.advance_pointer(block, size * size)
    old, new = simd.advance_pointer(order, size), simd.advance_pointer(order, 2 * size)
    zero, one = simd.broadcast_scalar(0, block[0]), simd.broadcast_scalar(1, partner)
    stride, own_index = simd.broadcast_scalar(size, one), simd.broadcast_scalar(index, one)
    _read_column(block, size, first, index, old)
    for row in range(first, size):
        simd.prevent_unrolling()
        row_index = simd.broadcast_scalar(row, one)
        source = simd.select_equal(row_index, partner, own_index, row_index)
        offset = simd.select_greater(source, partner, partner * stride + source, source * stride + partner)
        entry = simd.gather_lanes(block, offset)
        new[row] = simd.select_greater(source, partner, entry, zero - entry)
    # Each lane swaps different indices, so the partner's row and column are written by selection.
    for column in range(first, size):
        entries, column_index = simd.advance_pointer(block, column * size), simd.broadcast_scalar(column, one)
        mirrored, first_row = zero - old[column], max(column, index) + 1
        row_index = simd.broadcast_scalar(first_row, one)
        for row in range(first_row, size):
            entry = simd.select_equal(column_index, partner, old[row], entries[row])
            entry = simd.select_equal(row_index, partner, mirrored, entry)
            simd.prevent_unrolling()
            entries[row] = entry
            row_index += one
    _write_column(block, size, first, index, new)
    own_origin, partner_origin = order[index], simd.gather_lanes(order, partner)
    for row in range(index + 1, size):
        origin = simd.select_equal(simd.broadcast_scalar(row, one), partner, own_origin, order[row])
        simd.prevent_unrolling()
        order[row] = origin
    order[index] = partner_origin
    return simd.select_equal(partner, own_index, one, simd.broadcast_scalar(-1, one))


@compile_kernel
def _find_largest_row(block, size, column):
    """Return the largest magnitude below the diagonal in `column`, and its row index."""
    largest = simd.compute_magnitude(block[column * size + column + 1])
    one = simd.broadcast_scalar(1, largest)
    best_index = row_index = simd.broadcast_scalar(column + 1, one)
    for row in range(column + 2, size):
        simd.prevent_unrolling()
        row_index += one
        magnitude = simd.compute_magnitude(block[column * size + row])
        best_index = simd.select_greater(magnitude, largest, row_index, best_index)
        largest = simd.compute_maximum(magnitude, largest)
    return largest, best_index


@compile_kernel
def _find_largest_column(block, size, first):
    """Return the largest magnitude in the columns from `first` on, and its column index."""
    largest = simd.broadcast_scalar(0, simd.get_real_part(block[0]))
    best_index = simd.broadcast_scalar(first, largest)
    for column in range(first, size - 1):
        magnitude = largest
        for row in range(column + 1, size):
            simd.prevent_unrolling()
            magnitude = simd.compute_maximum(simd.compute_magnitude(block[column * size + row]), magnitude)
        best_index = simd.select_greater(
            magnitude, largest, simd.broadcast_scalar(column, largest), best_index
        )
        largest = magnitude
    return largest, best_index


@compile_kernel
def _eliminate_pair(block, size, first, step, pivot):
    """Apply the Gauss-Jordan step for the indices `step` and `step + 1` to the indices from `first` on."""
    left = simd.advance_pointer(block, size * (size + 1))
    right, zero = simd.advance_pointer(left, size), simd.broadcast_scalar(0, pivot)
    reciprocal = simd.compute_reciprocal(pivot)
    _read_column(block, size, first, step, left)
    _read_column(block, size, first, step + 1, right)
    for column in range(first, size):
        entries = simd.advance_pointer(block, column * size)
        left_ratio, right_ratio = left[column] * reciprocal, right[column] * reciprocal
        for row in range(column + 1, size):
            simd.prevent_unrolling()
            entries[row] = entries[row] + right[row] * left_ratio - left[row] * right_ratio
        left[column], right[column] = left_ratio, zero - right_ratio
    if first <= step:
        _write_column(block, size, first, step, right)
        _write_column(block, size, first, step + 1, left)
        block[step * size + step + 1] = reciprocal


@compile_kernel
def eliminate_skew_block(block, size, needs_inverse):
    """Compute the Pfaffians, and optionally replace the matrices by their permuted inverses.

    Inverses use complete pivoting: after a negligible pivot, later steps would cancel large entries.

    Returns:
        The vectors `mantissa` and `exponent`, with Pf A = mantissa · 2^exponent.
    """
    mantissa = simd.broadcast_scalar(1, block[0])
    one = simd.get_real_part(mantissa)
    exponent = zero = simd.broadcast_scalar(0, one)
    for index in range(size):
        simd.prevent_unrolling()
        block[index * size + index] = simd.broadcast_scalar(0, mantissa)
        block[size * size + index] = simd.broadcast_scalar(index, mantissa)
    scale = _find_largest_column(block, size, 0)[0]
    floor = simd.broadcast_scalar(simd.get_epsilon(one) ** ZERO_PIVOT_POWER, mantissa)
    floor *= simd.select_equal(scale, zero, one, scale)
    for step in range(0, size, 2):
        first = 0 if needs_inverse else step
        if needs_inverse:
            mantissa *= _swap_indices(block, size, first, step, _find_largest_column(block, size, step)[1])
        largest, partner = _find_largest_row(block, size, step)
        mantissa *= _swap_indices(block, size, first, step + 1, partner)
        pivot = simd.select_equal(largest, zero, floor, simd.broadcast_scalar(0, floor))
        pivot = pivot - block[step * size + step + 1]
        mantissa *= pivot
        shift = simd.get_exponent(simd.compute_magnitude(mantissa))
        mantissa *= simd.compute_inverse_power(shift)
        exponent += shift
        _eliminate_pair(block, size, 0 if needs_inverse else step + 2, step, pivot)
    return mantissa, exponent


@compile_kernel
def load_submatrix(block, size, lane, matrix, stride, indices):
    """Set one lane to the rows and columns `indices` of `matrix`, whose rows have `stride` entries."""
    for column in range(size):
        entries, source = (
            simd.advance_pointer(block, column * size),
            simd.advance_pointer(matrix, indices[column]),
        )
        for row in range(column + 1, size):
            simd.prevent_unrolling()
            simd.store_lane(entries, row, lane, source[indices[row] * stride])


@compile_kernel
def store_inverse(block, size, lane, inverse, stride, order):
    """Copy one lane's inverse to `inverse`, whose rows have `stride` entries. `order` is temporary."""
    for index in range(size):
        simd.prevent_unrolling()
        order[index] = int(simd.load_lane(block, size * size + index, lane).real)
    for column in range(size):
        target_column = order[column]
        for row in range(column, size):
            simd.prevent_unrolling()
            entry = simd.load_lane(block, column * size + row, lane)
            inverse[order[row] * stride + target_column] = entry
            inverse[target_column * stride + order[row]] = -entry


@compile_kernel
def factorize_skew_matrices(matrices, mantissas, exponents, inverses, indices, scratch):
    """Compute the Pfaffians of `matrices[batch, size, size]`, and `inverses` unless that is empty.

    `indices` is `[2, size]`, and `scratch` holds one block.
    """
    batch_size, size, _ = matrices.shape
    block, all_indices = simd.view_vectors(scratch), simd.view_row(indices, 0)
    lane_count = simd.count_lanes(block)
    for index in range(size):
        simd.prevent_unrolling()
        all_indices[index] = index
    for first in range(0, batch_size, lane_count):
        used_lanes = min(lane_count, batch_size - first)
        for lane in range(lane_count):
            matrix = simd.view_row(matrices, (first + min(lane, used_lanes - 1)) * size)
            load_submatrix(block, size, lane, matrix, size, all_indices)
        mantissa, exponent = eliminate_skew_block(block, size, inverses.size > 0)
        for lane in range(used_lanes):
            mantissas[first + lane] = simd.extract_lane(mantissa, lane)
            exponents[first + lane] = simd.extract_lane(exponent, lane)
            if inverses.size:
                inverse = simd.view_row(inverses, (first + lane) * size)
                store_inverse(block, size, lane, inverse, size, simd.view_row(indices, 1))
