"""Fast evaluation of NetKet's restricted Boltzmann machines, `RBM` and `RBMSymm`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, PyTree, Real
from netket.nn.activation import log_cosh

from projdsl.execution import use_full_precision
from projdsl.nn.amplitude import Amplitude, Network
from projdsl.nn.cosh_product import compute_cos_sin, multiply_cosh, sum_log_cosh

_SUPPORTED_DTYPES = (jnp.float32, jnp.float64, jnp.complex64, jnp.complex128)


class RBMWeights(NamedTuple):
    """The weights of log ψ(x) = x·visible_bias + Σ log cosh(x·kernel + hidden_bias), in any mix of dtypes."""

    kernel: Inexact[Array, "mode unit"]
    hidden_bias: Inexact[Array, " unit"]
    visible_bias: Inexact[Array, " mode"]


class Activations(NamedTuple):
    """The affine functions of x that determine ψ(x). Each is `(real,)` or `(real, imaginary)`."""

    hidden: tuple[Float[Array, "unit batch"], ...]
    visible: tuple[Float[Array, " batch"], ...]


def _is_standard_rbm(module: nn.Module) -> bool:
    return type(module) in (nk.models.RBM, nk.models.RBMSymm) and module.activation is log_cosh


def extract_rbm_weights(module: nn.Module, variables: Mapping[str, PyTree[Array]]) -> RBMWeights | None:
    """Return the dense weights of an `RBM` or `RBMSymm`.

    Args:
        module: Any Flax module.
        variables: The variables of `module`.

    Returns:
        None for any other class (subclasses included), an activation other than `log_cosh`, no hidden
        units, several input features, or parameters below single precision.
    """
    if not _is_standard_rbm(module):
        return None
    parameters = variables["params"]
    kernel = parameters["Dense"]["kernel"]
    is_supported = all(
        isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype in _SUPPORTED_DTYPES
        for leaf in (kernel, *jax.tree.leaves(parameters))
    )
    if not is_supported or not kernel.size:
        return None
    kernel = jnp.asarray(kernel)
    bias = parameters["Dense"]["bias"] if module.use_hidden_bias else None
    if type(module) is nk.models.RBMSymm:
        symmetries = np.asarray(module.symmetries)
        if kernel.shape[1] != 1:
            return None
        kernel = kernel[:, 0, symmetries].reshape(-1, symmetries.shape[1]).T
        bias = None if bias is None else jnp.repeat(bias, len(symmetries))
    visible_bias = parameters["visible_bias"] if module.use_visible_bias else jnp.zeros((), kernel.dtype)
    return RBMWeights(
        kernel,
        jnp.zeros_like(kernel[0]) if bias is None else jnp.asarray(bias),
        jnp.broadcast_to(visible_bias, len(kernel)),
    )


def is_holomorphic_rbm(module: nn.Module, parameters: PyTree[Array]) -> bool:
    """Return whether `module` is an `RBM` or `RBMSymm` whose ψ is holomorphic in all of `parameters`."""
    return _is_standard_rbm(module) and all(map(jnp.iscomplexobj, jax.tree.leaves(parameters)))


def get_components(*arrays: Array) -> tuple[Callable[[Array], Array], ...]:
    """Return `(jnp.real,)`, or `(jnp.real, jnp.imag)` if any of `arrays` is complex."""
    return (jnp.real, jnp.imag) if any(map(jnp.iscomplexobj, arrays)) else (jnp.real,)


@use_full_precision()
def compute_activations(
    weights: RBMWeights, x: Real[Array, "batch mode"], precision: lax.PrecisionLike
) -> Activations:
    """Return the activations at `x`, in the widest floating-point precision of `weights` and `x`."""
    kernel, hidden_bias, visible_bias = weights
    x = x.astype(jnp.finfo(jnp.result_type(x, *weights)).dtype)
    hidden = tuple(
        jnp.matmul(component(kernel).T, x.T, precision=precision) + component(hidden_bias)[:, None]
        for component in get_components(kernel, hidden_bias)
    )
    visible = tuple(
        jnp.matmul(x, component(visible_bias), precision=precision)
        for component in get_components(visible_bias)
    )
    return Activations(hidden, visible)


def evaluate_activations(activations: Activations) -> Amplitude:
    """Return the amplitudes that `activations` determine. They have no factor if all weights are real."""
    hidden, visible = activations
    log, factor = multiply_cosh(*hidden) if len(hidden) == 2 else (sum_log_cosh(*hidden), None)
    amplitude = Amplitude(log + visible[0], factor)
    return amplitude.times(lax.complex(*compute_cos_sin(visible[1]))) if len(visible) == 2 else amplitude


def bind_rbm_network(module: nn.Module, variables: Mapping[str, PyTree[Array]]) -> Network | None:
    """Return the amplitudes of an `RBM` or `RBMSymm` as a pure function.

    Args:
        module: Any Flax module.
        variables: The variables of `module`.

    Returns:
        A function equal to `module.apply` up to rounding, or None where `extract_rbm_weights` is None.
    """
    weights = extract_rbm_weights(module, variables)
    if weights is None:
        return None

    def compute_amplitudes(x: Array) -> Amplitude:
        if x.ndim != 2 or jnp.iscomplexobj(x):
            return Amplitude(module.apply(variables, x))
        return evaluate_activations(compute_activations(weights, x, module.precision))

    return compute_amplitudes
