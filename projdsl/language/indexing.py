"""Bounds checks for indices and slices. Unlike in Python, a slice is never clipped to the length."""

from contextlib import suppress
from typing import Any

import numpy as np

from projdsl.errors import EvaluationError, Span


def check_slice_bounds(index: object, length: int, span: Span) -> None:
    """Raise `EvaluationError` if `index` is a slice with a bound outside a sequence of `length` items."""
    if not isinstance(index, slice):
        return
    is_descending = index.step is not None and index.step < 0
    # The start is the first index selected, and the stop may be one past the last.
    stop_range = range(-length - 1, length) if is_descending else range(-length, length + 1)
    bounds = (("start", index.start, range(-length, length)), ("stop", index.stop, stop_range))
    for name, bound, valid_range in bounds:
        if bound is not None and int(bound) not in valid_range:
            raise EvaluationError(
                f"the slice {name} {bound} is out of range for {length} entries",
                span,
                f"The indices are 0 to {length - 1}. Omit a bound to reach the end.",
            )


def resolve_indices(index: Any, length: int, span: Span) -> np.ndarray:
    """Return the indices that an integer, a slice or a list selects from `length` entries.

    Raises:
        EvaluationError: If `index` has another type, is out of range, or selects nothing.
    """
    indices = None
    if index is not None and not isinstance(index, bool):
        with suppress(IndexError, TypeError, ValueError, OverflowError):
            indices = np.ravel(np.arange(length)[list(index) if isinstance(index, tuple) else index])
    if indices is None or not len(indices):
        raise EvaluationError(f"the index must pick sites among 0 to {length - 1}", span)
    check_slice_bounds(index, length, span)
    return indices
