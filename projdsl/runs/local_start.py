"""The start of a complex RBM on a lattice, in which each hidden unit couples to a patch of nearby sites."""

import flax.linen as nn
import jax.numpy as jnp
import netket as nk
import numpy as np

from projdsl.language.context import System
from projdsl.models.initialization import Variables

_PATCH_WIDTH_SQUARED = 3
_REAL_NORM, _IMAGINARY_NORM = 0.25, 0.64
"""Of one unit's weights. Imaginary weights give cosines, which favor antiparallel spins in the patch."""


def localize_hidden_units(model: nn.Module, variables: Variables, system: System, seed: int) -> Variables:
    """Replace the weights of a complex `RBM` for spins 1/2 by random ones that decay away from one site.

    Extended weights start in the quadratic range of log cosh, and most units never leave it.

    Args:
        model: Any network.
        variables: Its initial variables.
        system: The lattice and the Hilbert space.
        seed: The seed of the weights.

    Returns:
        The new variables, or `variables` for any other model or system.
    """
    graph, hilbert = system.graph, system.hilbert
    if not (
        type(model) is nk.models.RBM
        and jnp.issubdtype(model.param_dtype, jnp.complexfloating)
        and isinstance(graph, nk.graph.Graph)
        and isinstance(hilbert, nk.hilbert.Spin)
        and hilbert.shape == (2,) * graph.n_nodes
    ):
        return variables
    dense, rng = variables["params"]["Dense"], np.random.default_rng(seed)
    kernel = dense["kernel"]
    centers = np.arange(kernel.shape[1]) * graph.n_nodes // kernel.shape[1]
    envelope = np.exp(-(np.array(graph.distances(), float)[:, centers] ** 2) / _PATCH_WIDTH_SQUARED)
    real, imaginary = rng.normal(size=(2, *kernel.shape)) * envelope / np.linalg.norm(envelope, axis=0)
    kernel = jnp.asarray(_REAL_NORM * real + 1j * _IMAGINARY_NORM * imaginary, kernel.dtype)
    return {**variables, "params": {**variables["params"], "Dense": {**dense, "kernel": kernel}}}
