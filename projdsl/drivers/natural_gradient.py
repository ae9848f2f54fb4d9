"""The stochastic reconfiguration update with SPRING momentum, in bounded memory.

With X the centered Jacobian and e twice the centered local energies, both scaled by √weight, the update δ
minimizes |Xδ − e|² + λ |D⁻¹(δ − μ δ_previous)|², where the diagonal D holds a scale for each parameter. The
equations are solved over samples or over parameters.
"""

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from projdsl.drivers.linear_system import Regularization, SolverSpec, WeightedBatch
from projdsl.drivers.parameter_space import solve_over_parameters
from projdsl.drivers.sample_space import solve_over_samples
from projdsl.estimators.jacobian import JacobianSpec, count_real_parameters
from projdsl.execution import get_execution_config
from projdsl.nn.tiles import split_evenly
from projdsl.nn.variables import Variables

MAX_JACOBIAN_BYTES = 3 * 2**29
"""A larger Jacobian on one CPU device is computed in parts."""
_ROW_RANGE_DIVISOR = 8
"""Over parameters, smaller parts cost nothing, since no row is computed twice."""


def solve_update(
    jacobian_spec: JacobianSpec,
    solver_spec: SolverSpec,
    variables: Variables,
    batch: WeightedBatch,
    regularization: Regularization,
    previous_update: Float[Array, " column"],
) -> tuple[Float[Array, " column"], PyTree]:
    """Compute the update δ.

    Args:
        jacobian_spec: The model, and how to differentiate it.
        solver_spec: The form of the linear system.
        variables: The model's variables.
        batch: The samples.
        regularization: The shift and the momentum.
        previous_update: δ_previous, in the order of `flatten_parameters`.

    Returns:
        δ with the order and dtype of `previous_update`, and the linear solver's information.
    """
    sample_count, column_count = np.size(batch.local_energies), count_real_parameters(variables["params"])
    entry_size = previous_update.dtype.itemsize * (1 + jacobian_spec.include_phase)
    max_entries = (
        get_execution_config().get_jacobian_bytes(MAX_JACOBIAN_BYTES) * jax.device_count() // entry_size
    )
    if solver_spec.use_ntk:
        range_count, width = split_evenly(column_count, max(1, max_entries // sample_count))
        jacobian_spec = jacobian_spec._replace(column_count=width if range_count > 1 else None)
        return solve_over_samples(
            jacobian_spec, solver_spec, variables, batch, regularization, previous_update
        )
    max_sample_count = max(1, max_entries // (_ROW_RANGE_DIVISOR * column_count))
    return solve_over_parameters(
        jacobian_spec, solver_spec, variables, batch, regularization, previous_update, max_sample_count
    )
