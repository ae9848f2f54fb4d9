"""The Numba type of a SIMD vector, its buffers, and the helpers that emit LLVM code for it."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from projdsl.nn.kernels.ffi import Buffer

VECTOR_BYTES = 32
INT32, INT64 = ir.IntType(32), ir.IntType(64)


def get_lane_count(dtype: DTypeLike) -> int:
    """Return the number of scalars of `dtype` in one vector."""
    return VECTOR_BYTES // np.finfo(dtype).dtype.itemsize


def create_vector_buffer(vector_count: int, dtype: DTypeLike) -> Buffer:
    """Return scratch memory in which `view_vectors` finds `vector_count` aligned vectors."""
    return Buffer(((vector_count + 1) * get_lane_count(dtype),), dtype)


def pad_to_vectors(array: Array) -> Array:
    """Pad the last axis of a JAX array with zeros to a multiple of the lane count."""
    padding = -array.shape[-1] % get_lane_count(array.dtype)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padding)]) if padding else array


class Vector(types.Type):
    """The Numba type of a vector of `scalar`."""

    def __init__(self, scalar: types.Number) -> None:
        self.scalar = scalar
        self.real_scalar = getattr(scalar, "underlying_float", scalar)
        self.limits = np.finfo(self.real_scalar.name)
        self.lane_count = get_lane_count(self.limits.dtype)
        self.part_count = 1 if scalar == self.real_scalar else 2
        element = ir.FloatType() if self.limits.bits == 32 else ir.DoubleType()
        self.part_type = ir.VectorType(element, self.lane_count)
        self.bits_type = ir.VectorType(ir.IntType(self.limits.bits), self.lane_count)
        super().__init__(f"Vector_{scalar}")

    @property
    def real(self) -> "Vector":
        return Vector(self.real_scalar)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector):
        super().__init__(manager, vector, ir.ArrayType(vector.part_type, vector.part_count))


def split_parts(builder, value):
    """Return the real part, and the imaginary part if there is one, of an LLVM vector or scalar."""
    if isinstance(value.type, ir.Aggregate):
        return [builder.extract_value(value, index) for index in range(len(value.type))]
    return [value]


def join_scalar(builder, parts):
    """Return the real or complex LLVM scalar with the given parts."""
    return parts[0] if len(parts) == 1 else cgutils.make_anonymous_struct(builder, parts)


def shuffle_lanes(builder, first, second, lanes):
    """Return the `lanes` of the concatenation of two LLVM vectors."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))


def define_operation(result: Vector, arguments: tuple, emit: Callable) -> tuple:
    """Return an intrinsic's definition. `emit` maps the parts of each argument to those of the result."""

    def generate(context, builder, signature, values):
        return cgutils.pack_array(builder, emit(builder, *(split_parts(builder, value) for value in values)))

    return result(*arguments), generate
