"""Every access to a private attribute of NetKet's states and drivers, which neuraLQX 1.x shares."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import netket as nk
from jaxtyping import Array, PRNGKeyArray, PyTree, Real

from projdsl.nn.variables import Variables

type ApplyFunction = Callable[..., Array]
"""`(variables, x, **kwargs) -> log ψ(x)`."""

_DIAGNOSTICS_MAX_LAG = 32


def get_module(state: nk.vqs.VariationalState) -> nn.Module:
    """Return the static model of `state`: a linen module, or NetKet's adapter for another framework."""
    return state._model


def get_init_function(state: nk.vqs.VariationalState) -> Callable[..., Variables] | None:
    """Return the function that initialises the variables of `state`, or None if it was given none."""
    return state._init_fun


def get_apply_function(state: nk.vqs.VariationalState) -> ApplyFunction:
    """Return the hashable function through which NetKet's drivers evaluate `state`."""
    return state._apply_fun


class ApplyFunctionMixin:
    """Lets a state class replace the apply function that NetKet's constructor stores."""

    def wrap_apply_function(self, apply_function: ApplyFunction) -> ApplyFunction:
        """Return the function that NetKet calls in place of the stored `apply_function`."""
        raise NotImplementedError

    @property
    def _apply_fun(self) -> ApplyFunction:
        return self.wrap_apply_function(vars(self)["_apply_fun"])

    @_apply_fun.setter
    def _apply_fun(self, apply_function: ApplyFunction) -> None:
        vars(self)["_apply_fun"] = apply_function


def get_sampler_seed(state: nk.vqs.MCState) -> PRNGKeyArray:
    """Return the key from which `state` initialises its next sampler."""
    return state._sampler_seed


def set_sampler_state(state: nk.vqs.MCState, sampler_state: nk.sampler.SamplerState) -> None:
    """Replace the current sampler state of `state` and the previous one, which NetKet serialises."""
    state.sampler_state = state._sampler_state_previous = sampler_state


def set_samples(state: nk.vqs.MCState, samples: Real[Array, "chain sample mode"]) -> None:
    """Replace the cached samples of `state` until its next `reset`."""
    state._samples = samples


def get_serialized_sampler_state(state: nk.vqs.MCState) -> nk.sampler.SamplerState:
    """Return the sampler state that NetKet serialises: the one that reproduces any cached samples."""
    return state.sampler_state if state._samples is None else state._sampler_state_previous


@contextlib.contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def replace_cached_vector(
    state: nk.vqs.FullSumState, vector: Array
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `state.to_array()` returns `vector`."""
    return _replace_attribute(state, "_array", vector)


def get_hamiltonian(driver: nk.driver.VMC_SR) -> nk.operator.AbstractOperator:
    """Return the operator that `driver` minimises."""
    return driver._ham


def replace_hamiltonian(
    driver: nk.driver.VMC_SR, hamiltonian: nk.operator.AbstractOperator
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `driver` minimises `hamiltonian`."""
    return _replace_attribute(driver, "_ham", hamiltonian)


def get_loss(driver: nk.driver.AbstractVariationalDriver) -> nk.stats.Stats:
    """Return the loss of the last step of `driver`."""
    return driver._loss_stats


def get_linear_solver(driver: nk.driver.VMC_SR) -> Callable[..., tuple[Array, object]]:
    """Return the solver of the linear system of `driver`."""
    return driver._linear_solver


def get_momentum_buffer(driver: nk.driver.VMC_SR) -> PyTree[Array] | None:
    """Return the previous update of `driver`, which its momentum term uses."""
    return driver._old_updates


def set_momentum_buffer(driver: nk.driver.VMC_SR, update: PyTree[Array] | None) -> None:
    """Replace the previous update of `driver`."""
    driver._old_updates = update


def update_online_statistics(driver: nk.driver.VMC_SR, local_energies: Array) -> None:
    """Add `local_energies` to the moving convergence diagnostics of `driver`, if it keeps any."""
    decay = getattr(driver, "_mcmc_convergence_diagnostics_ema_decay", None)
    if decay is None:
        return
    previous = driver._loss_stats_online
    if previous is not None and previous.n_samples == 0:
        previous = None
    driver._loss_stats_online = nk.stats.online_statistics(
        local_energies, old_estimator=previous, decay=decay, max_lag=_DIAGNOSTICS_MAX_LAG
    )


class DriverStepMixin:
    """Makes NetKet 3.21 call `compute_loss_and_update` in a subclass of `VMC_SR`, as later versions do."""

    def _forward_and_backward(self: Any) -> PyTree[Array]:
        if hasattr(nk.driver.VMC_SR, "compute_loss_and_update"):
            return super()._forward_and_backward()  # type: ignore[misc]
        self.state.reset()
        self._loss_stats, self._dp = self.compute_loss_and_update()
        return self._dp


def wrap_driver_step[Driver](
    driver_class: type[Driver], create_context: Callable[[Driver], contextlib.AbstractContextManager[None]]
) -> None:
    """Make `driver_class` compute each loss and update inside `create_context(driver)`."""
    is_public = "compute_loss_and_update" in vars(driver_class)  # private in NetKet 3.21
    name = "compute_loss_and_update" if is_public else "_forward_and_backward"
    compute_step = getattr(driver_class, name)

    @functools.wraps(compute_step)
    def compute_step_in_context(driver: Driver) -> object:
        with create_context(driver):
            return compute_step(driver)

    setattr(driver_class, name, compute_step_in_context)
