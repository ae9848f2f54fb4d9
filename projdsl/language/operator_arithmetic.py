"""Arithmetic on NetKet objects: sums and multiples of operators, and tensor products of spaces."""

from typing import TYPE_CHECKING, Any

import numpy as np

from projdsl.errors import EvaluationError, LimitError, Span
from projdsl.language.arithmetic import apply_scalar_function
from projdsl.symmetry.space import MAX_MODES

if TYPE_CHECKING:
    from netket.hilbert import DiscreteHilbert
    from netket.operator import DiscreteOperator

ARITHMETIC_HINT = "Hamiltonians add, subtract and scale by real numbers: heisenberg + 0.5 * field(hz=1)."


def is_operator(value: object) -> bool:
    """Return whether `value` is a NetKet operator, without importing NetKet."""
    return hasattr(value, "hilbert") and hasattr(value, "get_conn_padded")


def is_hilbert_space(value: object) -> bool:
    """Return whether `value` is a discrete NetKet Hilbert space, without importing NetKet."""
    return hasattr(value, "states_to_numbers")


def multiply_spaces(left: "DiscreteHilbert", right: "DiscreteHilbert", span: Span) -> "DiscreteHilbert":
    """Return the tensor product. Unlike NetKet's `*`, it does not merge equal factors."""
    from netket.hilbert import TensorHilbert

    if (mode_count := left.size + right.size) > MAX_MODES:
        raise LimitError(f"the product has {mode_count:,} modes, and the limit is {MAX_MODES:,}", span)
    return TensorHilbert(left, right)


def combine_operators(symbol: str, operands: list[Any], span: Span) -> "DiscreteOperator":
    """Apply a unary or binary arithmetic operator, of whose operands at least one is a NetKet operator.

    Args:
        symbol: The arithmetic operator, such as "+".
        operands: One or two values. They are not modified.
        span: The expression to underline in an error.

    Returns:
        The sum, difference or multiple.

    Raises:
        EvaluationError: For any other operation, and for operators that cannot be added.
    """
    match symbol, [is_operator(operand) for operand in operands]:
        case "+" | "-", [True]:
            return _scale_operator(operands[0], int(f"{symbol}1"), span)
        case "+" | "-", [True, True]:
            return _add_operators(operands[0], combine_operators(symbol, operands[1:], span), span)
        case "*", [False, True]:
            return _scale_operator(operands[1], operands[0], span)
        case "*", [True, False]:
            return _scale_operator(operands[0], operands[1], span)
        case "/", [True, False]:
            return _scale_operator(
                operands[0], apply_scalar_function(lambda x: 1 / x, operands[1:], span), span
            )
    raise EvaluationError(f"{symbol} is not defined for these operands", span, ARITHMETIC_HINT)


def _scale_operator(operator: "DiscreteOperator", factor: object, span: Span) -> "DiscreteOperator":
    if isinstance(factor, bool) or not isinstance(factor, int | float):
        raise EvaluationError("the factor of a Hamiltonian must be a real number", span, ARITHMETIC_HINT)
    return operator if factor == 1 else _convert_to_term_list(operator) * float(factor)


def _convert_to_term_list(operator: "DiscreteOperator") -> "DiscreteOperator":
    """Convert a specialised NetKet class, such as `Ising`, to the general class that supports addition."""
    for method in ("to_local_operator", "to_fermionoperator2nd"):
        if hasattr(operator, method):
            return getattr(operator, method)()
    return operator


def _add_operators(left: "DiscreteOperator", right: "DiscreteOperator", span: Span) -> "DiscreteOperator":
    try:
        total = _convert_to_term_list(left) + _convert_to_term_list(right)
    except (TypeError, ValueError, NotImplementedError) as error:
        names = f"{type(left).__name__} and {type(right).__name__}"
        raise EvaluationError(f"NetKet cannot add operators of types {names}", span, str(error)) from error
    if hasattr(total, "acting_on") and any(isinstance(matrix, np.matrix) for matrix in total.operators):
        # The sum of a dense and a sparse term is an np.matrix, which NetKet cannot evaluate.
        matrices = [matrix.A if isinstance(matrix, np.matrix) else matrix for matrix in total.operators]
        return type(total)(total.hilbert, matrices, total.acting_on, total.constant, total.dtype)
    return total
