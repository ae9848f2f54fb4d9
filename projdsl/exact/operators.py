"""Sparse rows of a discrete NetKet operator, read through its public `get_conn_padded`."""

import threading
import warnings
from typing import TYPE_CHECKING, Protocol

import numpy as np
from jaxtyping import Int, Real

from projdsl.errors import SpecError
from projdsl.exact.action_tables import get_level_dtype
from projdsl.exact.kernels import compile_kernel
from projdsl.steps.hamiltonian import SparseRows
from projdsl.symmetry.space import Space

if TYPE_CHECKING:
    from netket.hilbert import DiscreteHilbert
    from netket.operator import DiscreteOperator

_BATCH_BYTES = 2**21
_MAX_BATCH_SIZE = 2048


class RowSource(Protocol):
    """An operator that gives its sparse rows, for `batch_size` configurations at a time."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def batch_size(self) -> int: ...

    def read_rows(self, levels: Int[np.ndarray, "row mode"]) -> SparseRows: ...


class OperatorReader:
    """Reads an operator in batches of one shape, so that JAX compiles it once.

    A neuraLQX operator with `is_ket_action` gives columns. Their conjugates are read, which are the rows
    of the adjoint, and `reads_adjoint` is then true.

    Raises:
        SpecError: `operator` has no `get_conn_padded`.
    """

    def __init__(self, operator: "DiscreteOperator") -> None:
        if not hasattr(operator, "get_conn_padded"):
            raise SpecError(
                f"cannot read the matrix elements of {type(operator).__name__}",
                None,
                "The operator must be a discrete NetKet operator, one with get_conn_padded.",
            )
        self.operator, self.hilbert = operator, operator.hilbert
        self.space = space = Space.from_hilbert(operator.hilbert)
        self.dtype = np.result_type(operator.dtype, np.float64)
        self.reads_adjoint = bool(getattr(operator, "is_ket_action", False))
        with warnings.catch_warnings():
            # NetKet recommends another fermion class, whose set-up takes longer than most solves.
            warnings.filterwarnings(
                "ignore", r"\s*WARNING: Initializing `netket.operator.FermionOperator2nd`"
            )
            self.max_conn_size = max(1, int(operator.max_conn_size))
        self.batch_size = int(np.clip(_BATCH_BYTES // (self.max_conn_size * space.size), 1, _MAX_BATCH_SIZE))
        self._value_dtype = get_value_dtype(space)
        self._lock = threading.Lock()

    def require_hilbert(self, hilbert: "DiscreteHilbert") -> None:
        """Raise `SpecError` unless the operator acts on `hilbert`, the Hilbert space of a state."""
        if getattr(hilbert, "hilbert_netket", hilbert) != self.space.hilbert:
            raise SpecError(f"the operator acts on {self.hilbert}, and the state lives on {hilbert}")

    def get_conn_padded(self, values: Real[np.ndarray, "row mode"]) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows at any number of configurations, in NetKet's padded form."""
        starts = range(0, len(values), self.batch_size)
        batches = [self._read_batch(values[start : start + self.batch_size]) for start in starts]
        if len(batches) == 1:
            return batches[0]
        width = max(elements.shape[1] for _, elements in batches)
        padded_connected, padded_elements = [], []
        for connected, elements in batches:
            padding = (0, 0), (0, width - elements.shape[1])
            padded_connected.append(np.pad(connected, (*padding, (0, 0)), "edge"))
            padded_elements.append(np.pad(elements, padding))
        return np.concatenate(padded_connected), np.concatenate(padded_elements)

    def _read_batch(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded: np.ndarray = np.empty((self.batch_size, self.space.size), self._value_dtype)
        padded[: len(values)], padded[len(values) :] = values, values[0]
        with self._lock:  # operators initialise themselves lazily, and are not thread-safe
            connected, elements = self.operator.get_conn_padded(padded)
        connected, elements = np.asarray(connected)[: len(values)], np.asarray(elements)[: len(values)]
        return connected, elements.conj() if self.reads_adjoint else elements

    def read_rows(self, levels: Int[np.ndarray, "row mode"]) -> SparseRows:
        """Return the rows at `levels`, without padding and without levels beyond a mode's cutoff."""
        space = self.space
        connected, elements = self.get_conn_padded(space.to_values(levels.astype(np.int32)))
        elements = np.require(elements, self.dtype, ["C", "W"])
        connected = np.ascontiguousarray(connected, self._value_dtype).view()
        connected.flags.writeable = False  # like JAX's arrays, so that Numba compiles one signature
        capacity = np.count_nonzero(elements)
        neighbours: np.ndarray = np.empty((capacity, space.size), get_level_dtype(space))
        values, counts = np.empty(capacity, self.dtype), np.zeros(len(levels), np.int64)
        origins = np.full(space.size, space.first_value, np.float32)
        scales = np.full(space.size, 1 / space.value_step, np.float32)
        max_levels = space.tops.astype(np.int32)
        total = _pack_rows(connected, elements, origins, scales, max_levels, neighbours, values, counts)
        return neighbours[:total], values[:total], counts


def get_value_dtype(space: Space) -> type:
    """Return int8 if it holds every local value of `space` and its neighbours, else int32 or float64."""
    if np.any(space.first_value % 1) or np.any(space.value_step % 1):
        return np.float64
    largest = max(
        np.max(np.abs(space.first_value)), np.max(np.abs(space.to_values(space.tops.astype(np.int64))))
    )
    return np.int8 if largest < np.iinfo(np.int8).max else np.int32


@compile_kernel
def _pack_rows(
    connected: np.ndarray,
    elements: np.ndarray,
    origins: np.ndarray,
    scales: np.ndarray,
    max_levels: np.ndarray,
    neighbours: np.ndarray,
    values: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Convert padded rows of values to `neighbours`, `values` and `counts`, and return the entry count."""
    total = 0
    for row in range(len(elements)):
        for column in range(elements.shape[1]):
            if elements[row, column] != 0:
                is_out_of_range = False
                for mode in range(connected.shape[2]):
                    value = np.float32(connected[row, column, mode])
                    level = np.int32(np.rint((value - origins[mode]) * scales[mode]))
                    is_out_of_range |= bool((level < 0) | (level > max_levels[mode]))
                    neighbours[total, mode] = level
                if not is_out_of_range:
                    values[total] = elements[row, column]
                    counts[row] += 1
                    total += 1
    return total
