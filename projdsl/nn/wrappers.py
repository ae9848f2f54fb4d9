"""Flax modules for a compiled plan: one wrapper for each step, with the model inside it as `base`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from projdsl.errors import ModelError
from projdsl.execution import (
    get_execution_config,
    retry_with_smaller_tiles,
    use_execution_config,
    use_full_precision,
)
from projdsl.nn.amplitude import LOG_ZERO, Amplitude, Network
from projdsl.nn.batching import compute_log_amplitudes
from projdsl.nn.footprint import add_footprint
from projdsl.nn.networks import bind_bare_network, bind_incremental_network, convert_to_amplitude
from projdsl.nn.protocols import IncrementalNetwork
from projdsl.nn.tiles import map_in_tiles
from projdsl.nn.transforms import NetworkStep, StepContext, apply_step
from projdsl.nn.variables import BASE, Variables, get_base_variables, get_step_parameters
from projdsl.plan.plan import CompiledPlan, Plan
from projdsl.plan.steps import Average, Custom, Step
from projdsl.plan.subspace import find_kept_configurations
from projdsl.symmetry.space import Space


class Wrapper(nn.Module):
    """Applies the last step of `plan` to `base`, which computes the steps before it."""

    base: nn.Module
    plan: CompiledPlan

    @property
    def step(self) -> Step:
        """The step that this wrapper evaluates."""
        return self.plan.optimised.steps[-1]

    @property
    def space(self) -> Space:
        """The Hilbert space."""
        return self.plan.written.space

    @nn.nowrap
    def bind_step(self, variables: Variables) -> Callable[[Network, Array], Amplitude]:
        """Return this level as a function of the inner network and the configurations."""
        context = StepContext(self.plan, get_step_parameters(variables))
        return lambda inner, x: apply_step(self.step, inner, x, context)

    def __call__(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        x = jnp.asarray(x)
        if x.shape[-1:] != (self.space.size,):
            raise ValueError(f"configurations must have shape (..., {self.space.size}), not {x.shape}")
        rows = x.reshape(-1, self.space.size)
        if not self.space.constrained:
            return self._compute_log_psi(rows, *args, **kwargs).reshape(x.shape[:-1])
        # NetKet's estimators also evaluate ψ outside the Hilbert space, where it must vanish.
        is_inside, rows = _replace_outside_rows(self.space, rows)
        return jnp.where(is_inside, self._compute_log_psi(rows, *args, **kwargs), LOG_ZERO).reshape(
            x.shape[:-1]
        )

    @nn.nowrap
    def _compute_log_psi(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        collections = ["params", "intermediates", *self.variables]
        if self.scope.rngs or any(self.is_mutable_collection(name) for name in collections):
            with use_full_precision():
                return self._evaluate_with_side_effects(x, *args, **kwargs)
        model, variables = self.unbind()
        if args or kwargs:
            return bind_network(model, variables, *args, **kwargs)(x).to_log()
        return run_within_memory(lambda: _evaluate(model, variables, x), model, variables, x)

    @nn.nowrap
    def _evaluate_with_side_effects(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        """Evaluate with one call of `base` outside any loop, since Flax's side effects cannot leave one."""

        def call_base(rows: Array) -> Amplitude:
            return convert_to_amplitude(self.base(rows, *args, **kwargs), rows)

        if isinstance(self.step, NetworkStep) and self.is_mutable_collection("params"):
            self._create_missing_parameters(self.step, lambda: call_base(x).real_dtype)
        context = StepContext(self.plan, get_step_parameters(self.variables), single_call=True)
        return apply_step(self.step, call_base, x, context).to_log()

    @nn.nowrap
    def _create_missing_parameters(self, step: NetworkStep, get_real_dtype: Callable[[], Any]) -> None:
        initial = step.initialize_parameters(StepContext(self.plan, {}).input_subspace)
        missing = {name: value for name, value in initial.items() if not self.has_variable("params", name)}
        real_dtype = get_real_dtype() if missing else None
        for name, value in missing.items():
            dtype = jnp.result_type(real_dtype, 1j if jnp.iscomplexobj(value) else 1.0)
            self.put_variable("params", name, jnp.asarray(value, dtype))


@functools.partial(jax.jit, static_argnums=0)
def _replace_outside_rows(space: Space, x: Array) -> tuple[Array, Array]:
    """Return which rows of `x` are in `space`, and `x` with a valid configuration in the other rows."""
    with jax.ensure_compile_time_eval():
        placeholder_configuration = space.to_values(find_kept_configurations(space, ())[0])
    is_inside = space.contains(space.to_levels(x))
    return is_inside, jnp.where(is_inside[:, None], x, jnp.asarray(placeholder_configuration, x.dtype))


@dataclass(frozen=True)
class _UnboundModule:
    """Hides a module from Flax, which would otherwise give it a level of its own in the variable tree."""

    module: nn.Module


class CustomWrapper(Wrapper):
    """Evaluates the module of a user's stage on this level's variables."""

    stage: _UnboundModule

    @nn.nowrap
    def _compute_log_psi(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        module = self.stage.module.clone(parent=self.scope.rewound(), _deep_clone=True)
        with use_full_precision():
            return module(x, *args, **kwargs).reshape(len(x))


def _build_custom_wrapper(base: nn.Module, plan: CompiledPlan, step: Custom) -> Wrapper:
    try:
        module = step.function(base, *step.arguments, **step.keywords)
    except TypeError as error:
        raise ModelError(f"{step.text} cannot wrap the model: {error}", step.span) from error
    if not isinstance(module, nn.Module) or vars(module).get(BASE) is not base:
        raise ModelError(
            f"{step.text} returned a {type(module).__name__}, which does not hold the model as `base`",
            step.span,
            "A stage returns a flax.linen.Module whose field `base` is the model that it was given,",
            'so that the trained parameters can be found under "base".',
        )
    return CustomWrapper(base, plan, _UnboundModule(module))


def build_model(network: nn.Module, plan: CompiledPlan) -> nn.Module:
    """Nest the bare `network` in one wrapper for each step of `plan`.

    Raises:
        ModelError: If a custom stage does not return a module that holds its input as `base`.
        LimitError: If one amplitude costs more passes than a step allows.
    """
    model = network
    for depth, step in enumerate(plan.optimised.steps, 1):
        step.check_total_passes(plan.optimised.passes)
        if isinstance(step, Custom):
            model = _build_custom_wrapper(model, plan.truncate(depth), step)
        else:
            model = Wrapper(model, plan.truncate(depth))
    return model


def split_layers(model: Any) -> tuple[tuple[Step, ...], Any]:
    """Return a model's steps as written, innermost first, and the bare network beneath them."""
    if not isinstance(model, Wrapper):
        return (), model
    network: Any = model
    for _ in range(model.plan.depth):
        network = network.base
    return model.plan.written.steps, network


def get_plan(model: Any, space: Space) -> Plan:
    """Return the plan, as written, of a projected model, or the empty plan on `space` for a bare one."""
    return model.plan.written if isinstance(model, Wrapper) else _get_empty_plan(space)


@functools.lru_cache(maxsize=8)
def _get_empty_plan(space: Space) -> Plan:
    return Plan(space, ())


def count_passes(model: Any) -> int:
    """Return the number of network passes for one amplitude of a projected or bare model."""
    return count_passes(model.base) * model.step.passes if isinstance(model, Wrapper) else 1


def iterate_levels(model: Any, variables: Variables) -> Iterator[tuple[Wrapper, Variables]]:
    """Yield each wrapper of `model`, outermost first, with the variables of its `base`."""
    while isinstance(model, Wrapper):
        variables = get_base_variables(variables)
        yield model, variables
        model = model.base


def run_within_memory[R](compute: Callable[[], R], model: Any, variables: Variables, x: ArrayLike) -> R:
    """Call `compute` with tiles that fit the footprint of `model` into the free memory of an accelerator.

    Args:
        compute: Evaluates `model`. It is repeated with smaller tiles if the device runs out of memory.
        model: A projected or bare model.
        variables: Its variables.
        x: Configurations of the dtype and the mode count that `compute` passes to it.

    Returns:
        The result of `compute`.

    Raises:
        LimitError: If the smallest tiles do not fit.
    """
    if get_execution_config().free_bytes is None:
        return compute()
    for wrapper, base_variables in list(iterate_levels(model, variables)):
        model, variables = wrapper.base, base_variables
    with use_execution_config(add_footprint(model, variables, x)):
        return retry_with_smaller_tiles(compute, key=model)


def bind_network(model: Any, variables: Variables, *args: Any, **kwargs: Any) -> Network:
    """Return a projected or bare model as a pure function. `args` and `kwargs` go to the bare network."""
    if isinstance(model, CustomWrapper):
        model = model.stage.module
    elif isinstance(model, Wrapper):
        inner = bind_network(model.base, get_base_variables(variables), *args, **kwargs)
        return functools.partial(model.bind_step(variables), inner)
    network = bind_bare_network(model, variables, *args, **kwargs)

    def evaluate_tiles(x: Array) -> Amplitude:
        config = get_execution_config() if args or kwargs else add_footprint(model, variables, x)
        return map_in_tiles(network, x, config.get_tile_rows(x[0].size))

    return evaluate_tiles


class FactoredNetwork(NamedTuple):
    """A model in the form ψ(x) = outer(x) · Σ_t c_t(x) inner(t·x).

    Attributes:
        outer: The product of the diagonal steps after the average, in double precision.
        average: The step that gives the terms t and c_t, or None if ψ(x) = outer(x) · inner(x).
        inner: The model inside the average. It may be singular where `outer` vanishes.
        incremental: The incremental form of `inner`, if it has one.
    """

    outer: Network
    average: Average | None
    inner: Network
    incremental: IncrementalNetwork | None


def find_outer_average(model: Any) -> Average | None:
    """Return a model's last average, if only diagonal steps follow it and no step undoes another."""
    if not isinstance(model, Wrapper) or model.plan.written.has_undone_step:
        return None
    step = next((step for step in reversed(model.plan.optimised.steps) if not step.is_diagonal), None)
    return step if isinstance(step, Average) else None


def factor_network(model: Any, variables: Variables) -> FactoredNetwork:
    """Split a projected or bare model at its last average, if only diagonal steps follow that average."""
    average, outer_steps = find_outer_average(model), []
    while isinstance(model, Wrapper) and model.step.is_diagonal:
        outer_steps.append(model.bind_step(variables))
        model, variables = model.base, get_base_variables(variables)

    def compute_outer(x: Array) -> Amplitude:
        network: Network = lambda rows: Amplitude(jnp.zeros(len(rows)))  # noqa: E731
        for transform in reversed(outer_steps):
            network = functools.partial(transform, network)
        return network(x)

    if average is not None:
        model, variables = model.base, get_base_variables(variables)
    while isinstance(model, Wrapper) and model.step.is_identity:
        model, variables = model.base, get_base_variables(variables)
    incremental = None if isinstance(model, Wrapper) else bind_incremental_network(model, variables)
    return FactoredNetwork(compute_outer, average, bind_network(model, variables), incremental)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(model: Wrapper, variables: Variables, x: Array) -> Array:
    def compute_amplitudes(variables: Variables, x: Array) -> Amplitude:
        return bind_network(model, variables)(x)

    if count_passes(model) == 1:
        return compute_amplitudes(variables, x).to_log()
    return compute_log_amplitudes(compute_amplitudes, variables, x, count_passes(model))
