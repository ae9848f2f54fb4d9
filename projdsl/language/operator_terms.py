"""Construction of NetKet operators from lists of terms."""

import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from projdsl.language.context import Context

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

MAX_LOCAL_LEVEL = 20
"""A bond term is a dense matrix, whose size grows as the fourth power of this."""

type LocalTerm = tuple[np.ndarray, Sequence[int]]
"""A matrix and the sites that it acts on."""
type FermionString = tuple[tuple[int, int], ...]
"""A product of ladder operators (mode, 1 for creation or 0 for annihilation)."""
type FermionTerm = tuple[FermionString, complex]


class PauliMatrices(NamedTuple):
    """σ = 2S on one site, in NetKet's order of local states."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray


def require_space(context: Context, is_supported: bool, requirement: str) -> None:
    """Raise `EvaluationError` with `requirement` and the actual space, unless `is_supported`."""
    if not is_supported:
        raise context.make_error(
            f"{context.name} needs {requirement}", f"The Hilbert space is {context.hilbert}."
        )


def build_pauli_matrices(context: Context) -> PauliMatrices:
    """Return the Pauli matrices of a space of spins or qubits. The qubit state 0 has σz = +1."""
    space = context.space
    is_supported = space.kind in ("spin", "qubit") and space.top <= MAX_LOCAL_LEVEL
    require_space(context, is_supported, f"spins of at most {MAX_LOCAL_LEVEL // 2}")
    levels = np.arange(space.top + 1)
    orientation = -1 if space.kind == "spin" and space.value_step > 0 else 1
    ladder = np.diag(np.sqrt(levels[1:] * (space.top + 1 - levels[1:])), 1)
    z = np.diag(orientation * (space.top - 2.0 * levels))
    return PauliMatrices(ladder + ladder.T, -1j * orientation * (ladder - ladder.T), z)


def build_hop(target: int, source: int) -> FermionString:
    """Return c†_target c_source."""
    return (target, 1), (source, 0)


def build_density_product(*modes: int) -> FermionString:
    """Return the product of the number operators of `modes`."""
    return sum((build_hop(mode, mode) for mode in modes), ())


def build_local_operator(context: Context, terms: Iterable[LocalTerm]) -> "DiscreteOperator":
    """Return the sum of `terms` as a `LocalOperator`, which is real if every matrix is."""
    import netket as nk

    terms = [(matrix if matrix.imag.any() else matrix.real, sites) for matrix, sites in terms if matrix.any()]
    return nk.operator.LocalOperator(
        context.hilbert, [matrix for matrix, _ in terms], [list(sites) for _, sites in terms]
    )


def build_fermion_operator(context: Context, terms: Iterable[FermionTerm]) -> "DiscreteOperator":
    """Return the sum of `terms` as a `FermionOperator2nd`."""
    import netket as nk

    terms = [term for term in terms if term[1]]
    if not terms:
        return nk.operator.FermionOperator2nd(context.hilbert, dtype=float)
    return nk.operator.FermionOperator2nd(context.hilbert, *map(list, zip(*terms, strict=True)))


def is_zero_operator(operator: "DiscreteOperator") -> bool:
    """Return whether `operator` is zero. This also runs a fermion operator's lazy set-up."""
    if hasattr(operator, "acting_on"):
        return not operator.constant and not any(abs(matrix).sum() for matrix in operator.operators)
    if not hasattr(operator, "terms"):
        return False
    with warnings.catch_warnings():
        # NetKet recommends a fermion class with less padding, and projdsl's estimators skip padding.
        warnings.filterwarnings("ignore", "(?s).*fixed number of fermions")
        return operator.max_conn_size == 0
