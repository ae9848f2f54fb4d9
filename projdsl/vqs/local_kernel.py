"""The local estimator of a projected state, and its registration as NetKet's and neuraLQX's kernel."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import plum
from flax import struct
from jaxtyping import Array, Inexact, PyTree, Real
from netket.vqs.mc.common import check_hilbert

from projdsl.errors import EstimatorError
from projdsl.estimators.connections import is_traceable
from projdsl.estimators.local_values import compute_local_values
from projdsl.nn.tiles import map_in_tiles
from projdsl.symmetry.space import Space
from projdsl.vqs.netket_internals import ApplyFunction, Variables, get_apply_function, get_module
from projdsl.vqs.operators import (
    MatrixRows,
    Operator,
    RestrictedProduct,
    find_adjoint,
    is_ket_action,
)
from projdsl.vqs.zeros import ReachedZeros, classify_reached_zeros

type Samples = Real[Array, "sample mode"]
type LocalValues = Inexact[Array, " sample"]
type LogAmplitudeFunction = Callable[[Samples], LocalValues]

_MAX_TILE_ENTRIES = 2**24
"""Maximum number of array entries in the connected configurations of one tile of samples."""


class LocalEstimator(struct.PyTreeNode):
    """A function of the samples whose mean over |ψ|² is an expectation value, also if ψ has zeros.

    Attributes:
        operator: The operator A of the ratio (Aψ)(σ)/ψ(σ), or its rows at the samples.
        model: The state's model.
        space: The state's Hilbert space.
        apply_function: The state's apply function.
        is_conjugated: Whether the local value is the conjugate of the ratio.
        is_squared: Whether the local value is the squared modulus of the ratio.
        vacuum_row: The row of A at the vacuum, if |(Aψ)(vacuum)|² must be added to the squared modulus.
    """

    operator: Operator | MatrixRows
    model: nn.Module = struct.field(pytree_node=False)
    space: Space = struct.field(pytree_node=False)
    apply_function: ApplyFunction = struct.field(pytree_node=False)
    is_conjugated: bool = struct.field(pytree_node=False, default=False)
    is_squared: bool = struct.field(pytree_node=False, default=False)
    vacuum_row: MatrixRows | None = None

    def evaluate(self, variables: Variables, samples: Array, chunk_size: int | None) -> LocalValues:
        """Return the flat local values by the fast path, which is not differentiable."""
        ratios = compute_local_values(self.model, self.space, variables, samples, self.operator, chunk_size)
        if not self.is_squared:
            return ratios.conj() if self.is_conjugated else ratios
        return _square_ratios(self.apply_function, chunk_size, variables, samples, ratios, self.vacuum_row)

    def evaluate_differentiably(
        self, apply_function: ApplyFunction, variables: PyTree, samples: Samples, chunk_size: int | None
    ) -> LocalValues:
        """Return the local values from `apply_function(variables, x)` at every connected configuration."""
        ratios = _compute_ratios(_bind(apply_function, variables, chunk_size), samples, self.operator)
        if not self.is_squared:
            return ratios.conj() if self.is_conjugated else ratios
        # The function may close over tracers, so it cannot be a static argument.
        square_ratios = inspect.unwrap(_square_ratios)
        return square_ratios(apply_function, chunk_size, variables, samples, ratios, self.vacuum_row)


def _bind(apply_function: ApplyFunction, variables: PyTree, chunk_size: int | None) -> LogAmplitudeFunction:
    return lambda x: map_in_tiles(functools.partial(apply_function, variables), x, chunk_size or len(x))


def _compute_ratios(
    compute_logs: LogAmplitudeFunction, samples: Samples, operator: Operator | MatrixRows
) -> LocalValues:
    """Return (Aψ)(σ)/ψ(σ) for each sample."""
    mode_count = samples.shape[-1]

    def compute_tile(tile: tuple[Samples, MatrixRows | None]) -> LocalValues:
        x, rows = tile
        configurations, elements = rows or operator.get_conn_padded(x)  # type: ignore[union-attr]
        logs = compute_logs(configurations.reshape(-1, mode_count)).reshape(elements.shape)
        return jnp.sum(elements * jnp.exp(logs - compute_logs(x)[:, None]), axis=-1)

    if isinstance(operator, MatrixRows):
        rows, width = operator, operator.elements.shape[-1]
    else:
        rows, width = None, operator.max_conn_size
    return map_in_tiles(
        compute_tile, (samples, rows), max(1, _MAX_TILE_ENTRIES // max(1, width * mode_count))
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _square_ratios(
    apply_function: ApplyFunction,
    chunk_size: int | None,
    variables: PyTree,
    samples: Array,
    ratios: LocalValues,
    vacuum_row: MatrixRows | None,
) -> LocalValues:
    """Return |Aψ/ψ|² plus conj(⟨0|A|σ⟩) (Aψ)(0)/ψ(σ), whose mean is the vacuum's term of ‖Aψ‖²/‖ψ‖²."""
    squares = (ratios * ratios.conj()).real
    if vacuum_row is None:
        return squares
    compute_logs = _bind(apply_function, variables, chunk_size)
    samples = samples.reshape(-1, samples.shape[-1])
    neighbors, elements = vacuum_row
    weights = jnp.where((samples[:, None] == neighbors).all(axis=-1), elements.conj(), 0).sum(axis=1)
    exponents = compute_logs(neighbors.astype(samples.dtype)) - compute_logs(samples)[:, None]
    vacuum_ratios = (jnp.exp(jnp.where(weights[:, None] != 0, exponents, 0)) * elements).sum(axis=1)
    return squares + (weights * vacuum_ratios).real


def create_estimator(state: nk.vqs.MCState, operator: Operator) -> LocalEstimator:
    """Return the local estimator of a discrete operator, or of `Squared` of one, on `state`.

    Raises:
        EstimatorError: If `Squared` requires the adjoint of an operator that has none.
    """
    space = Space.from_hilbert(state.hilbert)
    estimator = LocalEstimator(operator, get_module(state), space, get_apply_function(state))
    if not isinstance(operator, nk.operator.Squared):
        if not is_ket_action(operator):
            return estimator
        # Its conjugated columns are the rows of the adjoint, and ⟨O⟩ = conj⟨O†⟩.
        adjoint = RestrictedProduct(state.hilbert, operator)
        return estimator.replace(operator=adjoint, is_conjugated=not operator.is_hermitian)

    parent = operator.parent
    reached_zeros = classify_reached_zeros(state, parent)
    if reached_zeros is ReachedZeros.ANY:
        return estimator.replace(operator=RestrictedProduct(state.hilbert, _require_adjoint(parent), parent))
    restricted = RestrictedProduct(state.hilbert, parent)
    estimator = estimator.replace(operator=restricted, is_squared=True)
    if reached_zeros is ReachedZeros.NONE:
        return estimator
    vacuum = space.to_values(space.vacuum).astype(space.dtype)
    return estimator.replace(vacuum_row=restricted.get_conn_padded(vacuum))


def _require_adjoint(operator: Operator) -> Operator:
    adjoint = find_adjoint(operator)
    if adjoint is None:
        raise EstimatorError(
            f"Squared({type(operator).__name__}) cannot be estimated: the operator has no adjoint",
            None,
            "The mean of |Aψ/ψ|² omits the configurations at which the projector makes ψ zero and Aψ is not.",
            "Give the operator an `adjoint` property, or pass the product A†A as one operator.",
        )
    return adjoint


def compute_local_kernel(
    apply_function: ApplyFunction,
    variables: PyTree,
    samples: Samples,
    estimator: LocalEstimator,
    *,
    chunk_size: int | None = None,
) -> LocalValues:
    """Return the local values at `variables`: the kernel that NetKet's observables and gradients call.

    Args:
        apply_function: Maps `variables` and configurations to log ψ.
        variables: The first argument of `apply_function`.
        samples: The configurations for which `estimator` was created.
        estimator: The kernel arguments.
        chunk_size: Maximum number of configurations in one call of `apply_function`, or None.
    """
    # A traced call may be differentiated later, which the fast path's loops do not allow.
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((variables, samples)))
    if is_traced or apply_function != estimator.apply_function or isinstance(estimator.operator, MatrixRows):
        return estimator.evaluate_differentiably(apply_function, variables, samples, chunk_size)
    return estimator.evaluate(variables, samples, chunk_size)


def _create_kernel_arguments(state: nk.vqs.MCState, operator: Operator) -> tuple[Array, LocalEstimator]:
    """Return the samples and an estimator that `jit` accepts as an argument."""
    check_hilbert(state.hilbert, operator.hilbert)
    estimator = create_estimator(state, operator)
    restricted = estimator.operator
    if not isinstance(restricted, RestrictedProduct):
        restricted = RestrictedProduct(state.hilbert, operator)
    if not is_traceable(restricted):
        restricted = restricted.get_conn_padded(jax.lax.collapse(state.samples, 0, -1))
    return state.samples, estimator.replace(operator=restricted)


def register_local_kernel(
    hooks: ModuleType, state_class: type, plain_class: type, operator_classes: Sequence[type]
) -> None:
    """Make `compute_local_kernel` the kernel of `state_class`, except for operators that have their own.

    Args:
        hooks: The package with the dispatched functions `get_local_kernel` and `get_local_kernel_arguments`.
        state_class: The projected state class.
        plain_class: Its base class in that package.
        operator_classes: The discrete operator classes for which the package registers standard kernels.
    """

    # plum evaluates the return annotations, and cannot resolve type aliases.
    def get_kernel(*_: object) -> Callable:
        return compute_local_kernel

    def get_arguments(state: nk.vqs.MCState, operator: Operator) -> tuple[Array, PyTree]:
        if hooks.get_local_kernel(state, operator) is compute_local_kernel:
            return _create_kernel_arguments(state, operator)
        return hooks.get_local_kernel_arguments.invoke(plain_class, type(operator))(state, operator)

    for operator_class in (*operator_classes, nk.operator.Squared):
        # A negative precedence resolves the tie with a method for (plain_class, subclass) in favour of that.
        for types in ((state_class, operator_class), (state_class, operator_class, int)):
            hooks.get_local_kernel.register(get_kernel, plum.Signature(*types, precedence=-1))
        signature = plum.Signature(state_class, operator_class, precedence=1)
        hooks.get_local_kernel_arguments.register(get_arguments, signature)


def refuse_biased_squares(hooks: ModuleType, plain_class: type) -> None:
    """Make `Squared` raise `EstimatorError` on a `plain_class` state whose wrapped model makes it biased."""
    get_plain_arguments = hooks.get_local_kernel_arguments.invoke(plain_class, nk.operator.Squared)

    @hooks.get_local_kernel_arguments.dispatch_multi((plain_class, nk.operator.Squared))
    def get_checked_arguments(state: nk.vqs.MCState, operator: nk.operator.Squared) -> tuple[Array, PyTree]:
        if classify_reached_zeros(state, operator.parent) is not ReachedZeros.NONE:
            raise EstimatorError(
                f"{type(state).__name__} cannot estimate Squared on a model from projdsl.wrap",
                None,
                "The mean of |Aψ/ψ|² omits the configurations at which the projector makes ψ zero.",
                "Create the state with projdsl.project, whose estimator includes them.",
            )
        return get_plain_arguments(state, operator)
