"""Rows of a Hamiltonian within the masks of a subspace."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Inexact, Int

from projdsl.plan.subspace import Levels, Subspace

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

type SparseRows = tuple[Int[np.ndarray, "entry mode"], Inexact[np.ndarray, " entry"], Int[np.ndarray, " row"]]
"""For rows x: the levels of each y with ⟨x|O|y⟩ ≠ 0, those matrix elements, and the entry count of each x."""


def read_masked_rows(operator: "DiscreteOperator", subspace: Subspace, levels: Levels) -> SparseRows:
    """Return the rows of a Hermitian `operator` at `levels`, restricted to the columns in `subspace`."""
    space = subspace.space
    connected, elements = map(np.asarray, operator.get_conn_padded(space.to_values(levels)))
    elements = elements.conj() if getattr(operator, "is_ket_action", False) else elements
    rows, columns = np.nonzero(elements)
    neighbours = space.to_levels(connected[rows, columns])
    is_kept = subspace.contains_configurations(neighbours) if len(rows) else np.zeros(0, bool)
    counts = np.bincount(rows[is_kept], minlength=len(levels))
    return neighbours[is_kept], elements[rows, columns][is_kept], counts
