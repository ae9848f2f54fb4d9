"""Operators and intrinsics that act on each lane separately."""

import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from projdsl.nn.kernels.simd.vector import (
    INT32,
    Vector,
    define_operation,
    split_parts,
)

_CONTRACT = ("contract",)  # permits fused multiply-add


def _emit_sum(builder, left, right):
    return [builder.fadd(a, b, flags=_CONTRACT) for a, b in zip(left, right, strict=True)]


def _emit_difference(builder, left, right):
    return [builder.fsub(a, b, flags=_CONTRACT) for a, b in zip(left, right, strict=True)]


def _emit_product(builder, left, right):
    terms = [builder.fmul(a, b, flags=_CONTRACT) for a in left for b in right]
    if len(terms) < 4:
        return terms
    return [builder.fsub(terms[0], terms[3], flags=_CONTRACT), builder.fadd(*terms[1:3], flags=_CONTRACT)]


def _register_operator(function: Callable, emit: Callable) -> None:
    @type_callable(function)
    def create_typer(context):
        def infer_type(left, right):
            if isinstance(left, Vector) and isinstance(right, Vector):
                return max(left, right, key=lambda vector: vector.part_count)

        return infer_type

    @lower_builtin(function, Vector, Vector)
    def generate(context, builder, signature, values):
        return cgutils.pack_array(builder, emit(builder, *(split_parts(builder, value) for value in values)))


for _function, _emit in (
    (operator.add, _emit_sum),
    (operator.iadd, _emit_sum),
    (operator.sub, _emit_difference),
    (operator.mul, _emit_product),
    (operator.imul, _emit_product),
):
    _register_operator(_function, _emit)


def _create_selection(comparison: str) -> Callable:
    def define(typing_context, left, right, if_true, if_false):
        def emit(builder, a, b, true_parts, false_parts):
            mask = builder.fcmp_ordered(comparison, *a, *b)
            return [builder.select(mask, x, y) for x, y in zip(true_parts, false_parts, strict=True)]

        return define_operation(if_true, (left, right, if_true, if_false), emit)

    return intrinsic(define)


select_greater = _create_selection(">")
"""`where(left > right, if_true, if_false)`, for real `left` and `right`."""

select_equal = _create_selection("==")
"""`where(left == right, if_true, if_false)`, for real `left` and `right`."""


def _emit_maximum(builder, left, right):
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_magnitude(builder, vector, parts):
    mask = vector.bits_type([2 ** (vector.limits.bits - 1) - 1] * vector.lane_count)
    moduli = [builder.and_(builder.bitcast(part, vector.bits_type), mask) for part in parts]
    moduli = [builder.bitcast(modulus, vector.part_type) for modulus in moduli]
    return moduli[0] if len(moduli) == 1 else _emit_maximum(builder, *moduli)


@intrinsic
def compute_magnitude(typing_context, vector):
    """Return max(|real part|, |imaginary part|)."""
    return define_operation(vector.real, (vector,), lambda builder, x: [_emit_magnitude(builder, vector, x)])


@intrinsic
def compute_maximum(typing_context, left, right):
    """Return the larger of two real vectors in each lane, or `right` where either is NaN."""
    return define_operation(left, (left, right), lambda builder, a, b: [_emit_maximum(builder, *a, *b)])


@intrinsic
def get_real_part(typing_context, vector):
    """Return the real part of a vector."""
    return define_operation(vector.real, (vector,), lambda builder, parts: parts[:1])


@intrinsic
def convert_vector(typing_context, real, template):
    """Convert a real vector to the type of `template`."""
    padding = [template.part_type([0.0] * template.lane_count)] * (template.part_count - 1)
    return define_operation(template, (real, template), lambda builder, parts, _: parts + padding)


@intrinsic
def compute_relu(typing_context, vector):
    """Return max(0, ·) of the real and of the imaginary part. NaN propagates."""
    zero = vector.part_type(None)
    return define_operation(
        vector, (vector,), lambda builder, x: [_emit_maximum(builder, zero, p) for p in x]
    )


@intrinsic
def compute_reciprocal(typing_context, vector):
    """Return 1 / vector, without overflow or underflow in the squared modulus."""
    one = vector.part_type([1.0] * vector.lane_count)

    def emit(builder, parts):
        if len(parts) == 1:
            return [builder.fdiv(one, *parts)]
        scale = builder.fdiv(one, _emit_magnitude(builder, vector, parts))
        real, imaginary = _emit_product(builder, parts, [scale])
        norm = builder.fadd(builder.fmul(real, real), builder.fmul(imaginary, imaginary))
        conjugate = [real, builder.fsub(vector.part_type(None), imaginary)]
        return _emit_product(builder, conjugate, [builder.fdiv(scale, norm)])

    return define_operation(vector, (vector,), emit)


@intrinsic
def get_exponent(typing_context, magnitude):
    """Return floor(log2(magnitude)), limited so that 2 to the power of its negative is a normal number."""
    count, limits = magnitude.lane_count, magnitude.limits

    def emit(builder, parts):
        bits = builder.bitcast(*parts, magnitude.bits_type)
        biased = builder.lshr(bits, magnitude.bits_type([limits.nmant] * count))
        biased = builder.sitofp(builder.trunc(biased, ir.VectorType(INT32, count)), magnitude.part_type)
        exponent = builder.fsub(biased, magnitude.part_type([limits.maxexp - 1.0] * count))
        largest = magnitude.part_type([limits.maxexp - 2.0] * count)
        return [builder.select(builder.fcmp_ordered("<", exponent, largest), exponent, largest)]

    return define_operation(magnitude, (magnitude,), emit)


@intrinsic
def compute_inverse_power(typing_context, exponent):
    """Return 2 to the power of `-exponent`, for a result of `get_exponent`."""
    count, limits = exponent.lane_count, exponent.limits

    def emit(builder, parts):
        biased = builder.fsub(exponent.part_type([limits.maxexp - 1.0] * count), *parts)
        bits = builder.zext(builder.fptosi(biased, ir.VectorType(INT32, count)), exponent.bits_type)
        return [
            builder.bitcast(builder.shl(bits, exponent.bits_type([limits.nmant] * count)), exponent.part_type)
        ]

    return define_operation(exponent, (exponent,), emit)


@intrinsic
def get_epsilon(typing_context, vector):
    """Return the machine epsilon of a vector's precision, as a scalar."""
    return types.float64(vector), lambda *_: ir.DoubleType()(float(vector.limits.eps))
