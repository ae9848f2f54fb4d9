"""The memory that a network needs for each configuration, measured on its traced program."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import ArrayLike, Real

from projdsl.execution import ExecutionConfig, get_execution_config
from projdsl.nn.networks import bind_bare_network
from projdsl.nn.variables import Variables

_PROBE_ROW_COUNT = 2**12
"""Enough rows that the arrays which depend on the parameters alone do not set the peak."""
_MAX_CACHED_FOOTPRINTS = 64

_footprints: dict[object, int] = {}


def _count_bytes(variable: core.Var) -> int:
    array = variable.aval
    return math.prod(array.shape) * array.dtype.itemsize if isinstance(array, jax.core.ShapedArray) else 0


def _compute_peak_bytes(program: core.Jaxpr | core.ClosedJaxpr) -> int:
    """Return the largest total size of the intermediate arrays that are live at one time."""
    last_uses = {id(var): index for index, equation in enumerate(program.eqns) for var in equation.invars}
    live: dict[int, int] = {}
    peak = 0
    for index, equation in enumerate(program.eqns):
        results = {id(var): _count_bytes(var) for var in equation.outvars}
        parameters = [] if equation.primitive.name == "pallas_call" else jax.tree.leaves(equation.params)
        nested = [value for value in parameters if isinstance(value, (core.Jaxpr, core.ClosedJaxpr))]
        peak = max(peak, sum(live.values()) + max([sum(results.values()), *map(_compute_peak_bytes, nested)]))
        live = {key: size for key, size in (live | results).items() if last_uses.get(key) != index}
    return peak


def measure_row_bytes(module: nn.Module, variables: Variables, x: Real[ArrayLike, "*batch mode"]) -> int:
    """Return the peak memory of a forward pass for each configuration in a batch.

    It needs no compilation. XLA allocates less where it fuses operations.

    Args:
        module: A bare network.
        variables: Its variables, of which only the shapes and dtypes are read.
        x: Configurations, of which only the dtype and the mode count are read.
    """
    signature = tuple((jax.typeof(leaf).shape, jax.typeof(leaf).dtype) for leaf in jax.tree.leaves(variables))
    row_count = min(_PROBE_ROW_COUNT, get_execution_config().chunk_size or _PROBE_ROW_COUNT)
    key = module, signature, row_count, np.shape(x)[-1], jnp.result_type(x)
    if key not in _footprints:
        if len(_footprints) >= _MAX_CACHED_FOOTPRINTS:
            _footprints.clear()
        rows = jax.ShapeDtypeStruct((row_count, np.shape(x)[-1]), jnp.result_type(x))
        program = jax.make_jaxpr(lambda values, x: bind_bare_network(module, values)(x))(variables, rows)
        _footprints[key] = max(1, _compute_peak_bytes(program) // row_count)
    return _footprints[key]


def add_footprint(
    module: nn.Module, variables: Variables, x: Real[ArrayLike, "*batch mode"]
) -> ExecutionConfig:
    """Return the current config, with `measure_row_bytes` of these arguments if its tiles depend on that."""
    config = get_execution_config()
    if config.free_bytes is None:
        return config
    return dataclasses.replace(
        config, row_bytes=max(config.row_bytes, measure_row_bytes(module, variables, x))
    )
