"""The covariance formula for the gradient of a Hermitian operator, from given local values."""

import functools

import jax
import netket as nk
from flax.core.scope import CollectionFilter
from jaxtyping import Array, Inexact, PyTree, Real

from projdsl.vqs.netket_internals import ApplyFunction, Variables


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def compute_forces(
    apply_function: ApplyFunction,
    mutable: CollectionFilter,
    chunk_size: int | None,
    variables: Variables,
    samples: Real[Array, "chain sample mode"],
    local_values: Inexact[Array, "chain sample"],
) -> tuple[PyTree[Array], Variables | None]:
    """Compute the covariance of conj(∂ log ψ) and the local values, as NetKet's `expect_and_forces` does.

    Args:
        apply_function: Maps `variables` and configurations to log ψ.
        mutable: The collections that the model may update, or False.
        chunk_size: Maximum number of samples in one backward pass, or None.
        variables: The variables of the model.
        samples: The samples of |ψ|².
        local_values: The local value at each sample.

    Returns:
        The forces, and the updated collections or None if `mutable` is False.

    Raises:
        NotImplementedError: If `mutable` and `chunk_size` are both set.
    """
    x = jax.lax.collapse(samples, 0, -1)
    cotangent = (local_values - local_values.mean()).conj().ravel() / len(x)
    parameters = variables["params"]

    def compute_logs(parameters: PyTree[Array], x: Array) -> Array:
        return apply_function({**variables, "params": parameters}, x, mutable=mutable)

    if chunk_size is None:
        _, pullback, *updates = nk.jax.vjp(
            lambda p: compute_logs(p, x), parameters, conjugate=True, has_aux=mutable is not False
        )
        return pullback(cotangent)[0], updates[0] if updates else None
    if mutable is not False:
        raise NotImplementedError(f"mutable={mutable!r} needs one network call, but chunk_size={chunk_size}")
    pullback = nk.jax.vjp_chunked(
        compute_logs, parameters, x, conjugate=True, chunk_size=chunk_size, chunk_argnums=1, nondiff_argnums=1
    )
    return pullback(cotangent)[0], None
