"""Corrections to the parts of NetKet that assume that no amplitude is zero and that call no state method.

Each acts only on states whose amplitudes include exact zeros or whose model is from `wrap` or `project`.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import netket as nk
from jaxtyping import Array, Inexact
from netket.vqs.mc import common as mc_hooks

from projdsl.errors import EstimatorError
from projdsl.nn.amplitude import is_log_zero
from projdsl.nn.wrappers import Wrapper
from projdsl.vqs import netket_internals
from projdsl.vqs.local_kernel import refuse_biased_squares
from projdsl.vqs.operators import convert_for_full_summation
from projdsl.vqs.zeros import get_plan_with_zeros

type State = nk.vqs.VariationalState

_LIFTED_ZERO_EXPONENT = 2 / 3
"""A zero becomes tiny ** this: its square underflows to 0, and division by it does not overflow."""


@functools.cache
def install_netket_patches() -> None:
    """Patch `VMC_SR`, `Infidelity_SR` and the estimators of `InfidelityOperator` and `Squared`, once."""
    # NetKet 3.21 has the infidelity in `experimental`, and estimates it in `expect` itself.
    has_observables = hasattr(nk, "observable")
    package = nk if has_observables else importlib.import_module("netket.experimental")
    hook = mc_hooks.local_estimators if has_observables else nk.vqs.expect
    for chunk_type in (type(None), int) if has_observables else (type(None),):
        signature = (nk.vqs.MCState, package.observable.InfidelityOperator, chunk_type)
        hook.dispatch_multi(signature)(_wrap_infidelity_estimator(hook.invoke(*signature)))
    netket_internals.wrap_driver_step(package.driver.Infidelity_SR, _correct_infidelity_step)
    netket_internals.wrap_driver_step(nk.driver.VMC_SR, _correct_full_summation_step)
    refuse_biased_squares(nk.vqs, nk.vqs.MCState)


def _has_zero_amplitude(state: State, x: Array) -> bool:
    return bool(jnp.any(is_log_zero(state.log_value(x))))


def _may_differ_in_support(state: nk.vqs.MCState, target: nk.vqs.MCState) -> bool:
    """Return whether the control variate of the infidelity may be biased: it requires equal supports."""
    if get_plan_with_zeros(state) != get_plan_with_zeros(target):
        return True
    # A target of the form Uφ has no plan of its own, but inherits zeros from a projected φ.
    is_wrapped = isinstance(netket_internals.get_module(target), Wrapper)
    return not is_wrapped and _has_zero_amplitude(target, jax.lax.collapse(state.samples, 0, -1))


def _wrap_infidelity_estimator(estimate: Callable[..., object]) -> Callable[..., object]:
    def estimate_infidelity(state: nk.vqs.MCState, observable: Any, chunk_size: int | None) -> object:
        if observable.cv_coeff is not None and _may_differ_in_support(state, observable.target_state):
            observable = type(observable)(observable.target_state, cv_coeff=None)
        return estimate(state, observable, chunk_size)

    return estimate_infidelity


@contextlib.contextmanager
def _correct_infidelity_step(driver: Any) -> Iterator[None]:
    """Drop the control variate of `Infidelity_SR` if it is biased, and report a division by zero."""
    states = (driver.state, driver.target_state)
    summed_states = [state for state in states if isinstance(state, nk.vqs.FullSumState)]
    if not summed_states and driver.cv_coeff and _may_differ_in_support(*states):
        driver.cv_coeff = 0.0
    yield
    is_nan = summed_states and not jnp.isfinite(netket_internals.get_loss(driver).mean)
    if is_nan and any(_has_zero_amplitude(state, state.hilbert.all_states()) for state in summed_states):
        raise EstimatorError(
            "Infidelity_SR divides by a zero amplitude of a projected FullSumState",
            None,
            "Use an MCState for it, or project the state and the target with the same spec.",
        )


@contextlib.contextmanager
def _correct_full_summation_step(driver: nk.driver.VMC_SR) -> Iterator[None]:
    """Keep `VMC_SR`, which divides Hψ by the vector ψ of a `FullSumState`, from dividing by zero."""
    state = driver.state
    if not isinstance(state, nk.vqs.FullSumState) or not isinstance(
        netket_internals.get_module(state), Wrapper
    ):
        yield
        return
    hamiltonian = convert_for_full_summation(netket_internals.get_hamiltonian(driver))
    with (
        netket_internals.replace_cached_vector(state, _lift_zeros(state.to_array())),
        netket_internals.replace_hamiltonian(driver, hamiltonian),
    ):
        yield


@jax.jit
def _lift_zeros(vector: Inexact[Array, " state"]) -> Inexact[Array, " state"]:
    """Return `vector` in the default precision, with each zero replaced by a number whose square is zero."""
    vector = vector.astype(jnp.result_type(vector, jnp.zeros(1)))
    return jnp.where(vector == 0, float(jnp.finfo(vector.dtype).tiny) ** _LIFTED_ZERO_EXPONENT, vector)
