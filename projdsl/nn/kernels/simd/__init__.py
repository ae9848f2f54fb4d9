"""A 256-bit SIMD vector type for Numba, whose auto-vectorizer cannot keep accumulators in registers.

A complex vector is a pair of real vectors. Vectors support `+`, `-` and `*`, also between real and
complex ones. The other functions here are intrinsics, which only compiled code can call.
"""

from projdsl.nn.kernels.simd.arithmetic import (
    compute_inverse_power,
    compute_magnitude,
    compute_maximum,
    compute_reciprocal,
    compute_relu,
    convert_vector,
    get_epsilon,
    get_exponent,
    get_real_part,
    select_equal,
    select_greater,
)
from projdsl.nn.kernels.simd.lanes import (
    broadcast_scalar,
    extract_lane,
    has_nonzero_lane,
    sum_lanes,
    transpose_vectors,
)
from projdsl.nn.kernels.simd.memory import (
    advance_pointer,
    count_bytes,
    count_lanes,
    gather_lanes,
    load_lane,
    load_vector,
    prevent_unrolling,
    store_lane,
    store_vector,
    view_row,
    view_scalars,
    view_vectors,
)
from projdsl.nn.kernels.simd.vector import create_vector_buffer, get_lane_count, pad_to_vectors

__all__ = [
    "advance_pointer",
    "broadcast_scalar",
    "compute_inverse_power",
    "compute_magnitude",
    "compute_maximum",
    "compute_reciprocal",
    "compute_relu",
    "convert_vector",
    "count_bytes",
    "count_lanes",
    "create_vector_buffer",
    "extract_lane",
    "gather_lanes",
    "get_epsilon",
    "get_exponent",
    "get_lane_count",
    "get_real_part",
    "has_nonzero_lane",
    "load_lane",
    "load_vector",
    "pad_to_vectors",
    "prevent_unrolling",
    "select_equal",
    "select_greater",
    "store_lane",
    "store_vector",
    "sum_lanes",
    "transpose_vectors",
    "view_row",
    "view_scalars",
    "view_vectors",
]
