"""Bare networks as functions to amplitudes, on the fastest path that gives the same values."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import netket as nk
from jax import Array

from projdsl.errors import ModelError
from projdsl.execution import use_full_precision
from projdsl.nn import incremental_rbm, rbm
from projdsl.nn.amplitude import Amplitude, Network
from projdsl.nn.external import Adapter
from projdsl.nn.protocols import IncrementalNetwork
from projdsl.nn.substitution import substitute_kernels

_INCREMENTAL_METHODS = ("create_cache", "evaluate_changes", "update_cache")


def convert_to_amplitude(output: Any, x: Array) -> Amplitude:
    """Convert a model's log-amplitudes at `x`.

    Raises:
        ModelError: If `output` is not an array with one entry per configuration.
    """
    if not hasattr(output, "shape") or output.size != len(x):
        actual = f"shape {output.shape}" if hasattr(output, "shape") else f"a {type(output).__name__}"
        raise ModelError(
            f"the model must return one log-amplitude for each of {len(x)} configurations, not {actual}"
        )
    return Amplitude(output.reshape(len(x)).astype(jnp.result_type(output, jnp.float32)))


def _find_overrides(module: nn.Module, method: str) -> set[str] | None:
    """Return the inherited members that subclasses redefine below `method`'s class, or None without it."""
    overrides: set[str] = set()
    for cls in type(module).__mro__:
        if method in vars(cls):
            return {name for name in overrides if hasattr(cls, name)}
        overrides |= {
            name
            for name, member in vars(cls).items()
            if (name == "__call__" or not name.startswith("__")) and hasattr(member, "__get__")
        }
    return None


@use_full_precision()
def _apply_method(module: nn.Module, variables: Mapping[str, Any], method: str, *args: Any) -> Any:
    return module.apply(variables, *args, method=method)


@functools.singledispatch
def bind_signed_network(module: nn.Module, variables: Mapping[str, Any]) -> Network | None:
    """Return the signed-amplitude path of a `SignedModel` or of a registered class, otherwise None."""
    overrides = _find_overrides(module, "signed")
    # A subclass that overrides `__call__` no longer computes what the inherited `signed` does.
    if overrides is None or "__call__" in overrides:
        return None
    compute_signed = functools.partial(_apply_method, module, variables, "signed")
    if type(module).__module__.startswith("projdsl."):  # these call the kernels directly
        return lambda x: Amplitude(*compute_signed(x))
    return lambda x: Amplitude(*substitute_kernels(lambda: compute_signed(x)))


@functools.singledispatch
def bind_incremental_network(module: nn.Module, variables: Mapping[str, Any]) -> IncrementalNetwork | None:
    """Return the incremental path of an `IncrementalModel` or of a registered class, otherwise None."""
    # Any member that a subclass overrides may change ψ in a way that inherited updates do not follow.
    overrides = _find_overrides(module, "evaluate_changes")
    if overrides is None or overrides - {"parent", *_INCREMENTAL_METHODS} or not module.max_changed_modes:
        return None
    create, evaluate, update = (
        functools.partial(_apply_method, module, variables, name) for name in _INCREMENTAL_METHODS
    )
    return IncrementalNetwork(
        module.max_changed_modes, create, lambda cache, changes: Amplitude(*evaluate(cache, changes)), update
    )


for _rbm_class in (nk.models.RBM, nk.models.RBMSymm):
    bind_signed_network.register(_rbm_class, rbm.bind_rbm_network)
    bind_incremental_network.register(_rbm_class, incremental_rbm.bind_incremental_rbm)


def bind_bare_network(module: nn.Module, variables: Mapping[str, Any], *args: Any, **kwargs: Any) -> Network:
    """Return an unprojected model as a pure function. `args` and `kwargs` are passed to every call."""
    if not args and not kwargs and (network := bind_signed_network(module, variables)) is not None:
        return use_full_precision()(network)
    apply = use_full_precision()(module.external.model.apply if isinstance(module, Adapter) else module.apply)
    return lambda x: convert_to_amplitude(substitute_kernels(lambda: apply(variables, x, *args, **kwargs)), x)
