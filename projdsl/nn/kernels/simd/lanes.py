"""Intrinsics that move data between the lanes of vectors."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from projdsl.nn.kernels.simd.vector import (
    INT32,
    INT64,
    define_operation,
    join_scalar,
    shuffle_lanes,
    split_parts,
)


@intrinsic
def broadcast_scalar(typing_context, scalar, template):
    """Return a vector of the same type as `template`, with `scalar` in every lane."""

    def emit(builder, parts, _):
        vectors = [builder.insert_element(template.part_type(None), part, INT32(0)) for part in parts]
        return [shuffle_lanes(builder, vector, vector, [0] * template.lane_count) for vector in vectors]

    return define_operation(template, (template.scalar, template), emit)


@intrinsic
def extract_lane(typing_context, vector, lane):
    """Return one lane of a vector."""

    def generate(context, builder, signature, values):
        parts = split_parts(builder, values[0])
        return join_scalar(builder, [builder.extract_element(part, values[1]) for part in parts])

    return vector.scalar(vector, types.int64), generate


@intrinsic
def sum_lanes(typing_context, vectors):
    """Return a vector whose lane l is the sum of all lanes of `vectors[l]`, for a tuple of four vectors."""
    vector = vectors.dtype
    count = vector.lane_count

    def add_pairs(builder, first, second):
        # Shuffles that stay inside 128-bit halves are the cheapest.
        lanes = [0, 2, 8, 10, 4, 6, 12, 14] if count == 8 else [0, 2, 4, 6]
        halves = [shuffle_lanes(builder, first, second, [lane + odd for lane in lanes]) for odd in (0, 1)]
        return builder.fadd(*halves)

    def emit(builder, operands):
        parts = []
        for a, b, c, d in zip(*(split_parts(builder, operand) for operand in operands), strict=True):
            total = add_pairs(builder, add_pairs(builder, a, b), add_pairs(builder, c, d))
            if count == 8:
                total = builder.fadd(total, shuffle_lanes(builder, total, total, [4, 5, 6, 7] * 2))
            parts.append(total)
        return parts

    return define_operation(vector, (vectors,), emit)


@intrinsic
def transpose_vectors(typing_context, vectors, start):
    """Transpose, in place, the square matrix whose rows are the vectors from `vectors[start]` on."""
    count = vectors.dtype.lane_count

    def transpose(builder, rows):
        for bit in (bit for bit in (4, 2, 1) if bit < count):
            lower = [count + (lane ^ bit) if lane & bit else lane for lane in range(count)]
            upper = [lane + bit for lane in lower]
            rows = [
                shuffle_lanes(builder, rows[row & ~bit], rows[row | bit], upper if row & bit else lower)
                for row in range(count)
            ]
        return rows

    def generate(context, builder, signature, values):
        for part in range(vectors.dtype.part_count):
            first = builder.gep(values[0], values[1:])
            pointers = [builder.gep(first, [INT64(row), INT32(part)]) for row in range(count)]
            for row, pointer in zip(
                transpose(builder, list(map(builder.load, pointers))), pointers, strict=True
            ):
                builder.store(row, pointer)
        return context.get_dummy_value()

    return types.none(vectors, types.int64), generate


@intrinsic
def has_nonzero_lane(typing_context, vector):
    """Return whether any lane differs from zero, as NaN does."""

    def generate(context, builder, signature, values):
        zero = vector.part_type([0.0] * vector.lane_count)
        masks = [builder.fcmp_unordered("!=", part, zero) for part in split_parts(builder, values[0])]
        bits = builder.bitcast(builder.or_(masks[0], masks[-1]), ir.IntType(vector.lane_count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector), generate
