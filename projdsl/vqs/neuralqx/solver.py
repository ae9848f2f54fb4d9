"""Keeps a projection in neuraLQX's `Solver`, whose `initialize_vmc` and `run` build a new plain state."""

import functools
from collections.abc import Callable
from typing import Any

from neuralqx.driver import VMC
from neuralqx.solver import Solver

from projdsl.errors import ModelError
from projdsl.nn.wrappers import Wrapper
from projdsl.vqs.netket_internals import get_module
from projdsl.vqs.neuralqx.states import ProjectedNeuralqxState
from projdsl.vqs.projection import create_projected_state

_INSTALLED_MODEL = "_projdsl_model"
"""The attribute of a solver that holds the model of the projected state that was installed last."""


def set_solver_state(solver: Solver, state: ProjectedNeuralqxState) -> None:
    """Make `state` the state that `solver` trains, and its model the solver's network.

    `solver.continue_simulation` then trains on from the variables of `state`. `solver.run` starts from new
    parameters, as it always does, with the same projection.

    Args:
        solver: A solver on which `initialize_vmc` or `run` has been called.
        state: The result of `projdsl.project` for a neuraLQX state.

    Raises:
        ModelError: If `state` is not a projected neuraLQX state, or `solver` has no driver yet.
    """
    if not isinstance(state, ProjectedNeuralqxState):
        raise ModelError(f"state must be a projected neuraLQX MCState, not {type(state).__name__}")
    if not solver._driver_flag:
        raise ModelError("the solver has no driver yet", None, "Call solver.initialize_vmc() first.")
    if hasattr(solver.preconditioner, "x0"):
        solver.preconditioner.x0 = None  # SR's last solution has the old parameter tree
    solver._network, solver._variational_state = get_module(state), state
    solver._vmc_driver = VMC(
        solver.lqx.constraint, solver.optimizer, variational_state=state, preconditioner=solver.preconditioner
    )
    setattr(solver, _INSTALLED_MODEL, solver.network)


def _adopt_assigned_state(solver: Solver) -> None:
    """Install a projected state that the user has assigned to `solver` or to its driver."""
    if not solver._driver_flag:
        return
    for state in (solver.variational_state, solver.vmc_driver.state):
        is_projected = isinstance(state, ProjectedNeuralqxState)
        if is_projected and get_module(state) is not getattr(solver, _INSTALLED_MODEL, None):
            set_solver_state(solver, state)
            return


def _project_new_state(solver: Solver) -> None:
    """Replace the plain state of a wrapped network by a projected one, with its sampler checks."""
    state = solver.variational_state
    if isinstance(get_module(state), Wrapper):
        set_solver_state(solver, create_projected_state(state, get_module(state), state.variables))


def _wrap_method(
    method: Callable[..., None], finalize: Callable[[Solver], None] | None
) -> Callable[..., None]:
    @functools.wraps(method)
    def call_with_projection(solver: Solver, *args: Any, **kwargs: Any) -> None:
        _adopt_assigned_state(solver)
        method(solver, *args, **kwargs)
        if finalize is not None:
            finalize(solver)

    return call_with_projection


Solver.initialize_vmc = _wrap_method(Solver.initialize_vmc, _project_new_state)
Solver.run = _wrap_method(Solver.run, None)
