"""Operators in the one form that the estimators accept: matrix rows within the Hilbert space."""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import netket as nk
from jaxtyping import Array, Num, Real

from projdsl.estimators.connections import is_traceable
from projdsl.symmetry.space import Space

type Operator = nk.operator.AbstractOperator


class MatrixRows(NamedTuple):
    """The padded rows of an operator: the configurations y and the elements ⟨x|O|y⟩ for each x."""

    configurations: Real[Array, "*batch column mode"]
    elements: Num[Array, "*batch column"]


def is_ket_action(operator: Operator) -> bool:
    """Return whether `operator.get_conn_padded` gives matrix columns, as in neuraLQX, and not rows."""
    return getattr(operator, "is_ket_action", False)


def find_adjoint(operator: Operator) -> Operator | None:
    """Return the adjoint of `operator` with the same row or column convention, or None if it has none."""
    if operator.is_hermitian:
        return operator
    try:
        adjoint = operator.adjoint if hasattr(type(operator), "adjoint") else operator.H.collect()
    except (NotImplementedError, AttributeError):
        return None
    is_usable = hasattr(adjoint, "get_conn_padded") and is_ket_action(adjoint) == is_ket_action(operator)
    return adjoint if is_usable else None


@jax.tree_util.register_pytree_node_class
class RestrictedProduct(nk.operator.DiscreteJaxOperator):
    """The product of `factors`, each without the matrix elements that leave a constrained space.

    A ket-action factor contributes its adjoint, whose rows are the conjugates of its columns.
    """

    def __init__(self, hilbert: nk.hilbert.DiscreteHilbert, *factors: Operator) -> None:
        super().__init__(hilbert)
        self.factors = factors

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.result_type(*(factor.dtype for factor in self.factors))

    @property
    def is_hermitian(self) -> bool:
        return len(self.factors) == 1 and self.factors[0].is_hermitian

    @property
    def max_conn_size(self) -> int:
        if not all(map(is_traceable, self.factors)):
            raise NotImplementedError("a factor has no fixed row width")
        return math.prod(factor.max_conn_size for factor in self.factors)

    def get_conn_padded(self, x: Real[Array, "*batch mode"]) -> MatrixRows:
        batch_shape, mode_count = x.shape[:-1], x.shape[-1]
        configurations = x.reshape(-1, mode_count)
        elements = jnp.ones(len(configurations), bool)
        for factor in self.factors:
            rows = self._compute_factor_rows(factor, configurations)
            configurations = rows.configurations.reshape(-1, mode_count)
            elements = (elements[:, None] * rows.elements).ravel()
        return MatrixRows(
            configurations.reshape(*batch_shape, -1, mode_count), elements.reshape(*batch_shape, -1)
        )

    def _compute_factor_rows(self, factor: Operator, x: Real[Array, "batch mode"]) -> MatrixRows:
        """Return the rows of `factor` at `x`, with `x` itself in every column whose element is zero."""
        configurations, elements = map(jnp.asarray, factor.get_conn_padded(x))
        if self.hilbert.constrained:
            space = Space.from_hilbert(self.hilbert)
            elements = jnp.where(space.contains(space.to_levels(configurations)), elements, 0)
        configurations = jnp.where(elements[..., None] != 0, configurations.astype(x.dtype), x[:, None])
        return MatrixRows(configurations, elements.conj() if is_ket_action(factor) else elements)

    def tree_flatten(self) -> tuple[tuple[Operator, ...], nk.hilbert.DiscreteHilbert]:
        return self.factors, self.hilbert

    @classmethod
    def tree_unflatten(cls, hilbert: nk.hilbert.DiscreteHilbert, factors: tuple[Operator, ...]) -> Self:
        return cls(hilbert, *factors)


def convert_for_full_summation(operator: Operator) -> Operator:
    """Return an operator whose `to_sparse` is that of `operator` within its space, or of its adjoint.

    The result is the adjoint exactly if `operator` is ket-action.
    """
    is_discrete = isinstance(operator, nk.operator.DiscreteOperator)
    if is_discrete and (operator.hilbert.constrained or is_ket_action(operator)):
        return _restrict_operator(operator)
    return operator


# NetKet caches the sparse matrices of the last five operators by identity.
@functools.lru_cache(maxsize=5)
def _restrict_operator(operator: Operator) -> RestrictedProduct:
    return RestrictedProduct(operator.hilbert, operator)
