"""The amplitudes of an RBM's neighbors, as products over hidden units with one unit per SIMD lane.

The factor of unit j is p_j + m_j · Π_r table[r, j], where r runs over the table rows that a change selects.
"""

import math
from collections.abc import Callable

from numba import types
from numba.extending import intrinsic

from projdsl.nn.kernels import simd
from projdsl.nn.kernels.ffi import compile_kernel
from projdsl.nn.kernels.simd.vector import Vector, define_operation, shuffle_lanes

MAX_DELTA = 4
"""The table has one row for each mode and each integer delta from `-MAX_DELTA` to `MAX_DELTA`."""

# The largest log-growth and the smallest product of a lane. A partial product is then at least
# product / exp(log-growth), which is in range, and the product of all lanes is in double precision's range.
SINGLE_LIMITS = (40.0, 1e-20)
DOUBLE_LIMITS = (150.0, 1e-70)


@intrinsic
def _load_planar(typing_context, scalars, index, template):
    """Load a vector like `template`, whose real lanes are followed by its imaginary lanes in memory."""

    def generate(context, builder, signature, values):
        pointer = builder.bitcast(builder.gep(*values[:1], values[1:2]), template.part_type.as_pointer())
        vector = values[2]
        for part in range(template.part_count):
            address = builder.gep(pointer, [context.get_constant(types.int64, part)])
            vector = builder.insert_value(vector, builder.load(address, align=8), part)
        return vector

    return template(scalars, types.int64, template), generate


@intrinsic
def _count_parts(typing_context, vector):
    """Return 1 for a real vector and 2 for a complex one, as a compile-time constant."""
    return types.int64(vector), lambda context, *_: context.get_constant(types.int64, vector.part_count)


@intrinsic
def _count_scalars(typing_context, vector):
    """Return the number of real numbers in `vector`, as a compile-time constant."""
    count = vector.part_count * vector.lane_count
    return types.int64(vector), lambda context, *_: context.get_constant(types.int64, count)


@intrinsic
def _add_real(typing_context, vector, real):
    """Return `vector + real`."""

    def generate(context, builder, signature, values):
        parts = [builder.extract_value(value, 0) for value in values]
        return builder.insert_value(values[0], builder.fadd(*parts, flags=("contract",)), 0)

    return vector(vector, real), generate


def _create_lane_selection(lanes: list[int]) -> Callable:
    """Return an intrinsic whose result has the four `lanes` of a vector, in double precision."""

    def define(typing_context, vector):
        result = Vector(types.complex128 if vector.part_count == 2 else types.float64)

        def emit(builder, parts):
            # In double precision, lanes 4 to 7 are those of the second operand: the number 1.
            ones = [vector.part_type([value] * vector.lane_count) for value in (1.0, 0.0)]
            selected = [shuffle_lanes(builder, *pair, lanes) for pair in zip(parts, ones, strict=False)]
            return [builder.fpext(part, result.part_type) for part in selected]

        return define_operation(result, (vector,), emit)

    return intrinsic(define)


_get_lower_lanes = _create_lane_selection([0, 1, 2, 3])
_get_upper_lanes = _create_lane_selection([4, 5, 6, 7])
_swap_halves = _create_lane_selection([2, 3, 0, 1])
_swap_adjacent_lanes = _create_lane_selection([1, 0, 3, 2])


@compile_kernel
def _find_row(slots, mode_offset, slot):
    """Return the table row for the flat index `slot`, and its growth, which is infinite if there is none."""
    modes, deltas, permutations, signs, log_growth = slots
    mode, delta = mode_offset + modes[slot], deltas[slot]
    integer = int(delta if abs(delta) <= MAX_DELTA else 0.0)
    row = permutations[mode] * (2 * MAX_DELTA + 1) + signs[mode] * integer + MAX_DELTA
    return row, log_growth[row] if integer == delta else math.inf


@compile_kernel
def _load_entries(entries, vector, template):
    return _load_planar(entries, vector * _count_scalars(template), template)


@compile_kernel
def _compute_factor(units, vector, scale):
    """Return p + m · `scale` for one vector of `units`."""
    lane_count = _count_scalars(scale) // _count_parts(scale)
    offset = vector * (_count_scalars(scale) + lane_count)
    return _add_real(_load_planar(units, offset + lane_count, scale) * scale, simd.load_vector(units, offset))


@compile_kernel
def _multiply_lanes(product, growth):
    """Return the product of the lanes, or NaN if a partial product may have left the range."""
    magnitude = simd.compute_magnitude(product)
    max_growth, min_product = SINGLE_LIMITS if _count_scalars(magnitude) == 8 else DOUBLE_LIMITS
    threshold = simd.broadcast_scalar(min_product if growth <= max_growth else math.inf, magnitude)
    checked = simd.select_greater(magnitude, threshold, product, simd.broadcast_scalar(math.nan, product))
    # Numba's product of complex scalars is a function call, so the lanes are multiplied as vectors.
    total = _get_lower_lanes(checked) * _get_upper_lanes(checked)
    total *= _swap_halves(total)
    return simd.extract_lane(total * _swap_adjacent_lanes(total), 0)


@compile_kernel
def multiply_unit_factors(
    coefficients, permutations, signs, modes, deltas, table, log_growth, products, template
):
    """Fill `products[batch, term, neighbor]`. NaN marks a change that this cannot evaluate accurately.

    Args:
        coefficients: `[batch, term, vector, part, lane]`, with the parts p, Re m and, if complex, Im m.
        permutations: `[batch, term, mode]`, as in `ImageChanges`.
        signs: `[batch, term, mode]`, as in `ImageChanges`.
        modes: `[batch, neighbor, slot]`, as in `Changes`.
        deltas: `[batch, neighbor, slot]`, as in `Changes`.
        table: `[row, vector, part, lane]`, with the real and, if complex, the imaginary part.
        log_growth: For each row, the largest sum over a lane of max(0, log |table[row, j]|).
        products: The output, in double precision.
        template: Scratch memory for one real or complex vector, in the precision of `table`.
    """
    (_, term_count, mode_count), (batch_size, neighbor_count, slot_count) = permutations.shape, modes.shape
    one, vector_count = simd.broadcast_scalar(1, simd.view_vectors(template)[0]), table.shape[1]
    row_size, image_size = (
        vector_count * _count_scalars(one),
        coefficients.size // max(1, batch_size * term_count),
    )
    entries, results = simd.view_scalars(table), simd.view_scalars(products)
    slots = (
        simd.view_scalars(modes),
        simd.view_scalars(deltas),
        simd.view_scalars(permutations),
        simd.view_scalars(signs),
        simd.view_scalars(log_growth),
    )
    for image in range(batch_size * term_count):
        units = simd.advance_pointer(simd.view_scalars(coefficients), image * image_size)
        first_change, mode_offset = image // term_count * neighbor_count, image * mode_count
        for neighbor in range(neighbor_count):
            change, product, growth = first_change + neighbor, one, 0.0
            if slot_count == 2:
                first_row, first_growth = _find_row(slots, mode_offset, 2 * change)
                second_row, second_growth = _find_row(slots, mode_offset, 2 * change + 1)
                first, second = (
                    simd.advance_pointer(entries, first_row * row_size),
                    simd.advance_pointer(entries, second_row * row_size),
                )
                growth = first_growth + second_growth
                for vector in range(vector_count):
                    simd.prevent_unrolling()
                    scale = _load_entries(first, vector, one) * _load_entries(second, vector, one)
                    product *= _compute_factor(units, vector, scale)
            else:
                for vector in range(vector_count):
                    scale, growth = one, 0.0
                    for slot in range(change * slot_count, (change + 1) * slot_count):
                        simd.prevent_unrolling()
                        row, row_growth = _find_row(slots, mode_offset, slot)
                        scale *= _load_entries(simd.advance_pointer(entries, row * row_size), vector, one)
                        growth += row_growth
                    product *= _compute_factor(units, vector, scale)
            results[image * neighbor_count + neighbor] = _multiply_lanes(product, growth)
