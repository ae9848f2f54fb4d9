"""Intrinsics for pointers, loads and stores."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from projdsl.nn.kernels.simd.vector import (
    INT32,
    INT64,
    VECTOR_BYTES,
    Vector,
    define_operation,
    join_scalar,
    shuffle_lanes,
    split_parts,
)


def _get_lane_pointer(builder, vectors, index, part, lane):
    part_pointer = builder.gep(vectors, [index, INT32(part)])
    return builder.gep(
        builder.bitcast(part_pointer, vectors.type.pointee.element.element.as_pointer()), [lane]
    )


@intrinsic
def view_vectors(typing_context, array):
    """Return a pointer to the first aligned vector in a scratch array."""
    pointer = types.CPointer(Vector(array.dtype))

    def generate(context, builder, signature, values):
        address = builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, INT64)
        address = builder.and_(builder.add(address, INT64(VECTOR_BYTES - 1)), INT64(-VECTOR_BYTES))
        return builder.inttoptr(address, context.get_value_type(pointer))

    return pointer(array), generate


@intrinsic
def view_scalars(typing_context, array):
    """Return a pointer to the entries of a contiguous array. Its indices do not wrap around."""

    def generate(context, builder, signature, values):
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def view_row(typing_context, array, row):
    """Return a pointer to a row of a contiguous array, whose leading axes count as one."""

    def generate(context, builder, signature, values):
        view = context.make_array(array)(context, builder, values[0])
        return builder.gep(
            view.data, [builder.mul(values[1], builder.extract_value(view.shape, array.ndim - 1))]
        )

    return types.CPointer(array.dtype)(array, types.int64), generate


@intrinsic
def advance_pointer(typing_context, pointer, count):
    """Return the pointer to `pointer[count]`."""
    return pointer(pointer, types.int64), lambda context, builder, _, values: builder.gep(
        values[0], values[1:]
    )


@intrinsic
def count_lanes(typing_context, vectors):
    """Return the number of lanes of the vectors at a pointer, as a compile-time constant."""
    return types.int64(vectors), lambda *_: INT64(vectors.dtype.lane_count)


@intrinsic
def count_bytes(typing_context, vectors):
    """Return the size of one of the vectors at a pointer, as a compile-time constant."""
    return types.int64(vectors), lambda *_: INT64(VECTOR_BYTES * vectors.dtype.part_count)


@intrinsic
def prevent_unrolling(typing_context):
    """Keep LLVM from unrolling the enclosing loop, which slows short loops and their compilation.

    Between a load and a store to the same address, it also prevents a masked store, which is slow on AMD.
    """

    def generate(context, builder, signature, values):
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        return context.get_dummy_value()

    return types.none(), generate


@intrinsic
def load_vector(typing_context, scalars, index):
    """Return the vector of consecutive scalars that starts at `scalars[index]`."""
    vector = Vector(scalars.dtype)
    size = vector.lane_count * vector.part_count

    def emit(builder, pointer, offset):
        wide_type = ir.VectorType(vector.part_type.element, size)
        data = builder.load(builder.bitcast(builder.gep(*pointer, offset), wide_type.as_pointer()), align=4)
        lanes = [range(part, size, vector.part_count) for part in range(vector.part_count)]
        return [shuffle_lanes(builder, data, data, part_lanes) for part_lanes in lanes]

    return define_operation(vector, (scalars, types.int64), emit)


@intrinsic
def load_lane(typing_context, vectors, index, lane):
    """Return one lane of `vectors[index]`."""

    def generate(context, builder, signature, values):
        pointer, offset, lane = values
        parts = range(vectors.dtype.part_count)
        return join_scalar(
            builder, [builder.load(_get_lane_pointer(builder, pointer, offset, part, lane)) for part in parts]
        )

    return vectors.dtype.scalar(vectors, types.int64, types.int64), generate


@intrinsic
def store_lane(typing_context, vectors, index, lane, scalar):
    """Set one lane of `vectors[index]`."""

    def generate(context, builder, signature, values):
        pointer, offset, lane, scalar = values
        for part, value in enumerate(split_parts(builder, scalar)):
            builder.store(value, _get_lane_pointer(builder, pointer, offset, part, lane))
        return context.get_dummy_value()

    return types.none(vectors, types.int64, types.int64, vectors.dtype.scalar), generate


@intrinsic
def gather_lanes(typing_context, vectors, indices):
    """Return the vector whose lane l is that of `vectors[indices[l]]`. `indices` is a real vector."""
    vector = vectors.dtype

    def emit(builder, pointer, index_parts):
        integers = builder.fptosi(index_parts[0], ir.VectorType(INT32, vector.lane_count))
        parts = [vector.part_type(None)] * vector.part_count
        for lane in map(INT64, range(vector.lane_count)):
            index = builder.zext(builder.extract_element(integers, lane), INT64)
            for part in range(vector.part_count):
                value = builder.load(_get_lane_pointer(builder, *pointer, index, part, lane))
                parts[part] = builder.insert_element(parts[part], value, lane)
        return parts

    return define_operation(vector, (vectors, indices), emit)


@intrinsic
def store_vector(typing_context, scalars, index, vector):
    """Write a vector to the consecutive scalars that start at `scalars[index]`."""

    def generate(context, builder, signature, values):
        pointer, offset, value = values
        parts = split_parts(builder, value)
        count = vector.lane_count
        lanes = [part * count + lane for lane in range(count) for part in range(len(parts))]
        data = shuffle_lanes(builder, parts[0], parts[-1], lanes)
        builder.store(data, builder.bitcast(builder.gep(pointer, [offset]), data.type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(scalars, types.int64, Vector(scalars.dtype)), generate
