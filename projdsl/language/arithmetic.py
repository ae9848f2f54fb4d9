"""The constants, functions and operators of scalar expressions."""

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

from projdsl.errors import EvaluationError, Span

type Scalar = int | float | complex

CONSTANTS = {"pi": math.pi, "true": True, "false": False, "none": None}
WORDS = {word: word for word in ("x", "y", "z", "edges", "sites")}
"""Unquoted strings that some keywords accept, as in `axis=x`."""

FUNCTIONS: dict[str, Callable[[Any], Scalar]] = {
    "sqrt": cmath.sqrt,
    "exp": cmath.exp,
    "cos": cmath.cos,
    "sin": cmath.sin,
    "abs": abs,
}

RESERVED_NAMES = frozenset([*CONSTANTS, *FUNCTIONS, *WORDS])

BINARY_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda left, right: bool(left and right),
    "or": lambda left, right: bool(left or right),
}
UNARY_OPERATORS: dict[str, Callable[[Any], Any]] = {
    "-": operator.neg,
    "+": operator.pos,
    "not": operator.not_,
}

_MAX_INTEGER_EXPONENT = 64
_MAX_FLOAT_EXPONENT = 2**53


def apply_scalar_function(function: Callable[..., Scalar], operands: list[Any], span: Span) -> Scalar:
    """Apply `function` to scalar operands.

    Args:
        function: A value of `FUNCTIONS`, `BINARY_OPERATORS` or `UNARY_OPERATORS`.
        operands: Python numbers or zero-dimensional arrays.
        span: The expression to underline in an error.

    Returns:
        The result, as a real number if its imaginary part is zero.

    Raises:
        EvaluationError: If an operand is not a scalar, or the result is undefined or not finite.
    """
    operands = [value.item() if getattr(value, "ndim", None) == 0 else value for value in operands]
    if not all(isinstance(value, int | float | complex) for value in operands):
        raise EvaluationError(
            "arithmetic needs numbers", span, "Write each item of a list or a tuple out: (pi/2, pi/2)."
        )
    if function is operator.pow and isinstance(operands[1], int) and abs(operands[1]) > _MAX_INTEGER_EXPONENT:
        # An exact integer power could exhaust memory.
        operands[1] = float(min(max(operands[1], -_MAX_FLOAT_EXPONENT), _MAX_FLOAT_EXPONENT))
    try:
        result = function(*operands)
        if not cmath.isfinite(result):
            raise OverflowError
    except ZeroDivisionError:
        raise EvaluationError("division by zero", span) from None
    except OverflowError:
        raise EvaluationError("the result is too large for a number", span) from None
    except (TypeError, ValueError):
        raise EvaluationError("this operation needs real numbers", span) from None
    return result.real if isinstance(result, complex) and result.imag == 0 else result
