"""The layers that the determinant models share. Every array has the batch on its first axis."""

import functools
import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Int, Real

from projdsl.nn.determinant import SignedLog, multiply_matrices

_OUTPUT_SCALE = 0.1  # typical initial correction, relative to an orbital entry
_VARIANCE_FLOOR = 1e-5


class Corrections(nn.Module):
    """Perceptrons from a configuration to an array of `shape`, one for each index of its first axis.

    A residual layer maps the preactivations z to z + W normalize(relu(z)) + b. It starts as the identity.
    """

    shape: tuple[int, ...]
    mode_count: int
    width: int
    depth: int
    residual_depth: int
    param_dtype: DTypeLike

    def setup(self) -> None:
        layers, dtype = [], self.param_dtype
        for layer in range(self.depth):
            shape = (self.shape[0], self.width, self.width if layer else self.mode_count)
            initializer = nn.initializers.normal(math.sqrt((2 if layer else 1) / shape[-1]))
            kernel = self.param(f"kernel_{layer}", initializer, shape, dtype)
            layers.append((kernel, self.param(f"bias_{layer}", nn.initializers.zeros, shape[:-1], dtype)))
        self.layers = layers
        if self.residual_depth:
            zeros, bias_shape = nn.initializers.zeros, (self.shape[0], self.residual_depth, self.width)
            self.residual_kernel = self.param("residual_kernel", zeros, (*bias_shape, self.width), dtype)
            self.residual_bias = self.param("residual_bias", zeros, bias_shape, dtype)
        initializer = nn.initializers.normal(_OUTPUT_SCALE / math.sqrt(self.width))
        self.output_weights = self.param("output", initializer, (*self.shape, self.width), dtype)

    def compute_preactivations(self, x: Real[Array, "batch mode"]) -> list[Inexact[Array, "batch unit"]]:
        """Return each perceptron's last hidden layer before rectification, for inputs `x` of ±1."""
        preactivations = []
        for head in range(self.shape[0]):
            values = x
            for layer, (kernel, bias) in enumerate(self.layers):
                values = (
                    multiply_matrices(apply_relu(values) if layer else values, kernel[head].T) + bias[head]
                )
            for layer in range(self.residual_depth):
                inputs = _normalize_units(apply_relu(values))
                values += multiply_matrices(inputs, self.residual_kernel[head, layer].T)
                values += self.residual_bias[head, layer]
            preactivations.append(values)
        return preactivations

    def __call__(self, x: Real[Array, "batch mode"]) -> list[Inexact[Array, "batch ..."]]:
        """Return the output of each perceptron."""
        pairs = zip(self.output_weights, self.compute_preactivations(x), strict=True)
        return [apply_output_layer(weights, preactivations) for weights, preactivations in pairs]


def _normalize_units(values: Inexact[Array, "batch unit"]) -> Inexact[Array, "batch unit"]:
    """Give each row zero mean and unit variance. The next layer provides the gain and the offset."""
    centered = values - values.mean(-1, keepdims=True)
    return centered * lax.rsqrt((centered * centered.conj()).real.mean(-1, keepdims=True) + _VARIANCE_FLOOR)


def apply_relu(x: Array) -> Array:
    """Rectify the real and the imaginary part of `x` separately."""
    return lax.complex(nn.relu(x.real), nn.relu(x.imag)) if jnp.iscomplexobj(x) else nn.relu(x)


def apply_output_layer(
    weights: Inexact[Array, "... unit"], preactivations: Inexact[Array, "batch unit"]
) -> Inexact[Array, "batch ..."]:
    """Contract `weights` with the rectified `preactivations`."""
    outputs = multiply_matrices(apply_relu(preactivations), lax.collapse(weights, 0, -1).T)
    return outputs.reshape(len(preactivations), *weights.shape[:-1])


def count_preceding_particles(occupations: Real[Array, "*batch site"]) -> Int[Array, "*batch site"]:
    """Return the number of occupied sites before each site. A matrix product is faster than `cumsum`."""
    is_before = np.tri(occupations.shape[-1], k=-1, dtype=np.float32).T
    return multiply_matrices(occupations.astype(np.float32), is_before).astype(np.int32)


def select_occupied_rows(
    orbitals: Inexact[Array, "*batch site orbital"], occupations: Real[Array, "*batch site"], count: int
) -> Inexact[Array, "*batch particle orbital"]:
    """Select the rows of `orbitals` at the occupied sites, in order.

    Args:
        orbitals: One row for each site. The batch axes broadcast against those of `occupations`.
        occupations: 1 at the occupied sites and 0 at the others.
        count: The number of occupied sites.

    Returns:
        The `count` selected rows.
    """
    totals = count_preceding_particles(occupations) + occupations.astype(np.int32)
    sites = (totals[..., None, :] <= np.arange(count, dtype=np.int32)[:, None]).sum(-1, dtype=np.int32)
    rank = max(orbitals.ndim, sites.ndim + 1)
    orbitals, sites = (lax.broadcast_to_rank(array, rank) for array in (orbitals, sites[..., None]))
    return jnp.take_along_axis(orbitals, sites, axis=-2, mode="clip")


def multiply_determinants(factors: list[SignedLog]) -> SignedLog:
    """Return the elementwise product of `factors`."""
    signs, logarithms = zip(*factors, strict=True)
    return SignedLog(functools.reduce(jnp.multiply, signs), functools.reduce(jnp.add, logarithms))


def sum_determinants(terms: SignedLog) -> SignedLog:
    """Sum over the last axis. A sum that cancels exactly becomes eps² of the largest term."""
    if terms.sign.shape[-1] == 1:
        return SignedLog(terms.sign[..., 0], terms.logabsdet[..., 0])
    shift = lax.stop_gradient(terms.logabsdet.max(-1))
    total = replace_zeros((terms.sign * jnp.exp(terms.logabsdet - shift[..., None])).sum(-1))
    return SignedLog(total / jnp.abs(total), shift + jnp.log(jnp.abs(total)))


def replace_zeros(values: Array) -> Array:
    """Add eps² to the zeros among `values`, so that their logarithm is finite."""
    return values + jnp.where(values == 0, jnp.finfo(values.dtype).eps ** 2, 0)
