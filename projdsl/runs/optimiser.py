"""The update rule of a run: MARCH (arXiv:2507.02644), with a shift that follows the measured noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int, PyTree

from projdsl.config.schema import Phase
from projdsl.drivers.linear_system import Regularization
from projdsl.drivers.updates import create_zero_update
from projdsl.estimators.jacobian import unflatten_parameters
from projdsl.execution import get_execution_config

_SECOND_MOMENT_DECAY = 0.995
_SECOND_MOMENT_FLOOR = 1e-4
"""Relative to the mean. It limits the scale of a parameter that has had no gradient."""
_RAMP_STEP_COUNT = 10
"""The number of steps over which the scales reach their full effect, since the first moments are noisy."""
_MIN_SHIFT = 1e-4
_SHIFT_PER_VARIANCE = 25
_MAX_RELATIVE_SHIFT = 0.1
_ROUNDING_SHIFT_FACTOR = 4
_DEFAULT_SAMPLE_COUNT = 512
_MIN_SAMPLE_COUNT = 64
_TERMS_PER_STEP = 2**14
"""Samples times passes at which the network outweighs the fixed costs of a step on a CPU."""


class OptimiserState(NamedTuple):
    """The last update, the moving average of the squared change of each entry, and the number of updates."""

    update: Float[Array, " column"]
    second_moment: Float[Array, " column"]
    update_count: Int[Array, ""]


def select_sample_count(phase: Phase, passes: int) -> int:
    """Return the default number of samples in a step of `phase`, at `passes` for each amplitude.

    In a given time, many small steps reach a lower energy than few large ones, until fixed costs dominate.
    """
    if phase.minutes is None or not get_execution_config().use_cpu_kernels:
        return _DEFAULT_SAMPLE_COUNT
    sample_count = max(_MIN_SAMPLE_COUNT, min(_TERMS_PER_STEP // passes, _DEFAULT_SAMPLE_COUNT))
    return 1 << (sample_count.bit_length() - 1)


@jax.jit
def create_optimiser_state(parameters: PyTree[Array]) -> OptimiserState:
    """Return the state before the first step."""
    zeros = create_zero_update(parameters)
    return OptimiserState(zeros, zeros, jnp.zeros((), jnp.int32))


@jax.jit
def derive_regularization(
    state: OptimiserState,
    losses: Inexact[Array, "chain sample"],
    weights: Float[Array, " sample"] | None,
    move_energy: float,
    momentum: float,
    diag_shift: float | None,
) -> Regularization:
    """Return the penalty on the next update.

    Args:
        state: The optimiser's state. A parameter whose updates scatter widely gets a small scale.
        losses: The clipped local values of this step.
        weights: Their importance weights, or None for equal ones.
        move_energy: The energy of a local excitation.
        momentum: The share of the last update that is kept.
        diag_shift: A fixed shift. With None, the shift is proportional to the variance of `losses`, as in a
            ridge regression, so it damps noisy steps and vanishes near an eigenstate.
    """
    moments = state.second_moment
    relative_moments = moments / jnp.maximum(moments.mean(), jnp.finfo(moments.dtype).tiny)
    exponent = -0.25 * jnp.minimum(1, state.update_count / _RAMP_STEP_COUNT)
    scales = ((relative_moments + _SECOND_MOMENT_FLOOR) ** exponent).astype(moments.dtype)
    if diag_shift is not None:
        return Regularization(diag_shift, momentum, scales=scales)
    deviations = losses.ravel() - jnp.average(losses.ravel(), weights=weights)
    variance = jnp.average(abs(deviations) ** 2, weights=weights)
    relative_shift = jnp.minimum(_SHIFT_PER_VARIANCE * variance / move_energy**2, _MAX_RELATIVE_SHIFT)
    return Regularization(_MIN_SHIFT, momentum, relative_shift=relative_shift, scales=scales)


@jax.jit
def apply_update(
    parameters: PyTree[Array], state: OptimiserState, update: Array, rate: float, max_length: float
) -> tuple[PyTree[Array], OptimiserState, Bool[Array, ""]]:
    """Return the new parameters and state, and whether `update` is finite. If not, it counts as zero."""
    length = jnp.linalg.norm(update)
    is_finite = jnp.isfinite(length)
    update = jnp.where(is_finite, update, 0)
    step = jnp.where(is_finite, jnp.minimum(rate, max_length / length), 0) * update
    deviation = (update - state.update) ** 2 - state.second_moment
    second_moment = state.second_moment + (1 - _SECOND_MOMENT_DECAY) * deviation
    return (
        jax.tree.map(jnp.subtract, parameters, unflatten_parameters(parameters, step)),
        OptimiserState(update, second_moment, state.update_count + is_finite),
        is_finite,
    )


def solve_in_double_precision(
    matrix: Float[Array, "row row"], vector: Float[Array, " row"]
) -> Float[Array, " row"]:
    """Solve a positive definite system by Cholesky factorization.

    Rounding in a single-precision `matrix` can make it indefinite. It is then shifted by that error.
    """
    rounding_error = jnp.finfo(matrix.dtype).eps * jnp.trace(matrix)

    def solve_shifted(shift: Array | float) -> Array:
        factor = jax.scipy.linalg.cho_factor(matrix.astype(float) + shift * jnp.eye(len(matrix)))
        return jax.scipy.linalg.cho_solve(factor, vector.astype(float)).astype(matrix.dtype)

    solution = solve_shifted(0.0)
    return jax.lax.cond(
        jnp.isfinite(solution).all(),
        lambda: solution,
        lambda: solve_shifted(_ROUNDING_SHIFT_FACTOR * rounding_error),
    )
