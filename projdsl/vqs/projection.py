"""Transfer of a state's variables and settings to a state whose model has more or fewer stages."""

import functools
import operator
from typing import Any

import flax
import flax.linen as nn
import jax
import netket as nk
import numpy as np

from projdsl.errors import ModelError
from projdsl.execution import limit_chunk_size
from projdsl.nn import probes, wrappers
from projdsl.nn.external import Adapter, ExternalModel
from projdsl.nn.tiles import replicate_array
from projdsl.nn.transforms import NetworkStep
from projdsl.nn.variables import get_base_variables, merge_variables, nest_variables
from projdsl.plan import optimiser
from projdsl.plan.plan import CompiledPlan, Plan
from projdsl.sampling.orbit_sampler import OrbitSampler, convert_sampler
from projdsl.sampling.rules import is_autoregressive, select_sampler
from projdsl.vqs.annihilation import check_not_annihilated
from projdsl.vqs.netket_internals import Variables, get_init_function, get_module, get_sampler_seed
from projdsl.vqs.netket_patches import install_netket_patches
from projdsl.vqs.neuralqx import check_neuralqx_version, load_neuralqx_support
from projdsl.vqs.serialization import recast_state
from projdsl.vqs.states import ProjectedState, SampledState, get_projected_class

type State = nk.vqs.VariationalState

_WARM_UP_SWEEPS = 8
_WARM_UP_ROUNDS = 2
"""The second round runs on the schedule that the first has adapted."""


def _install_integrations() -> None:
    install_netket_patches()
    load_neuralqx_support()


def as_linen(model: object) -> nn.Module:
    """Return a linen, nnx or Equinox `model` as a linen module, initialised to any parameters that it holds.

    Raises:
        TypeError: If `model` is from none of these libraries.
    """
    check_neuralqx_version(model)
    if isinstance(model, nn.Module) and model.scope is None:
        return model
    variables, static = nk.utils.model_frameworks.maybe_wrap_module(model)
    if not hasattr(static, "apply"):
        raise TypeError(f"expected a linen, nnx or Equinox model, not {type(model).__name__}")
    return Adapter(ExternalModel(static, static.init if variables is None else lambda *_: variables))


def get_model(state: State) -> nn.Module:
    """Return the model of `state` as a linen module.

    Raises:
        TypeError: If `state` is not a variational state.
        ModelError: If `state` is a mixed state, has no model, or is from neuraLQX 2 or later.
    """
    check_neuralqx_version(state)
    name = type(state).__name__
    if hasattr(state, "initialize_vmc"):
        raise TypeError(f"expected a variational state, not {name}; pass solver.variational_state")
    if not isinstance(state, nk.vqs.VariationalState) and not hasattr(state, "sampler"):
        raise TypeError(f"expected a variational state, not {name}; use wrap for a model")
    if isinstance(state, nk.vqs.VariationalMixedState):
        raise ModelError("a mixed state cannot be projected: the stages act on wave functions")
    if not hasattr(state, "sampler") and not isinstance(state, nk.vqs.FullSumState):
        advice = "Put its model and variables in an MCState or a FullSumState first."
        raise ModelError(f"a {name} cannot be projected", None, advice)
    model = get_module(state)
    return model if isinstance(model, nn.Module) else Adapter(ExternalModel(model, get_init_function(state)))


def _compile_model(network: nn.Module, plan: Plan, *, optimise: bool) -> nn.Module:
    _install_integrations()
    optimised = plan
    if optimise:
        optimised = optimiser.optimise_plan(
            plan, lambda step: probes.detect_network_sector(network, plan.space, step)
        )
    return wrappers.build_model(network, CompiledPlan(plan, optimised))


def _has_assumption(plan: Plan) -> bool:
    return any(step.is_identity and step.requires_model_check for step in plan.steps)


def wrap_model(network: nn.Module, plan: Plan, *, optimise: bool) -> nn.Module:
    """Return the bare `network` inside the wrappers of `plan`, optimised if `optimise` is true.

    Raises:
        SpecError: If the network lacks a symmetry that `plan` assumes.
    """
    model = _compile_model(network, plan, optimise=optimise)
    if _has_assumption(plan):
        variables = jax.jit(model.init)(jax.random.key(0), probes.find_valid_starts(plan, 1))
        probes.check_assumptions(model, variables, plan)
    return model


@functools.partial(jax.jit, static_argnums=0)
def _create_missing_variables(model: nn.Module, variables: Variables, x: np.ndarray) -> Variables:
    mutable = flax.core.DenyList("intermediates")
    return model.apply(variables, x, rngs={"params": jax.random.key(0)}, mutable=mutable)[1]


def project_state(state: State, plan: Plan, added_count: int, *, optimise: bool) -> ProjectedState:
    """Create the projection of `state`, which is not modified.

    Args:
        state: A bare or projected state.
        plan: The stages that `state` already has, followed by the new ones.
        added_count: The number of new stages.
        optimise: Whether to evaluate the optimised plan.

    Returns:
        A state of the same kind, with the variables and settings of `state`.

    Raises:
        SpecError: If an assumption fails, the projection is zero or the sampler cannot sample it.
    """
    model = _compile_model(wrappers.split_layers(get_model(state))[1], plan, optimise=optimise)
    added_steps = plan.steps[len(plan.steps) - added_count :]
    old_variables = flax.core.unfreeze(state.variables)
    variables = nest_variables(old_variables, added_count)
    if not all(step.is_reorderable or step.is_identity for step in added_steps):
        # Flax creates the missing variables. It may also update existing ones, which the merge restores.
        created = _create_missing_variables(model, variables, probes.find_valid_starts(plan, 1))
        variables = merge_variables(created, old_variables, added_count)
    if _has_assumption(plan):
        probes.check_assumptions(model, variables, plan)
    projected = create_projected_state(state, model, variables)
    for index, step in enumerate(added_steps):
        if isinstance(step, NetworkStep):
            old_leaves = jax.tree.leaves(projected.variables)
            step.fit_parameters(projected, added_count - 1 - index)
            if any(map(operator.is_not, old_leaves, jax.tree.leaves(projected.variables))):
                _warm_up_chains(projected)
    return projected


def create_projected_state(state: State, model: wrappers.Wrapper, variables: Variables) -> ProjectedState:
    """Return a state of `model` and `variables` with the settings of `state`, and chains in equilibrium.

    Raises:
        SpecError: If every amplitude is zero, or the sampler of `state` cannot sample `model`.
    """
    state_class, plan = get_projected_class(type(state)), model.plan.written
    chains = getattr(getattr(state, "sampler_state", None), "σ", None)
    with limit_chunk_size(state.chunk_size):
        samples = None if chains is None else np.asarray(replicate_array(chains))
        check_not_annihilated(model, variables, samples)
        if not hasattr(state, "sampler"):
            return _construct_state(state_class, state, variables, model=model)
        sampler = select_sampler(state.sampler, model, variables, plan, state.n_samples)
        projected = _construct_state(state_class, state, variables, sampler, model=model)
    projected.plain_sampler = getattr(state, "plain_sampler", state.sampler)
    projected.start_chains_at(chains)
    _equilibrate_on_input(projected)
    _warm_up_chains(projected)
    return projected


def _ends_with_refinement(model: nn.Module) -> bool:
    return isinstance(model, wrappers.Wrapper) and model.step.refines_input


def _equilibrate_on_input(state: SampledState) -> None:
    """Equilibrate the chains on the model beneath any outer refinements, whose sweeps cost far less."""
    model, variables = get_module(state), state.variables
    if not _ends_with_refinement(model) or not isinstance(state.sampler, nk.sampler.MetropolisSampler):
        return
    while _ends_with_refinement(model):
        model, variables = model.base, get_base_variables(variables)
    base = _construct_state(type(state), state, {"params": {}, **variables}, state.sampler, model=model)
    base.start_chains_at(state.sampler_state.σ)
    _warm_up_chains(base)
    state.start_chains_at(base.sampler_state.σ)


def _warm_up_chains(state: ProjectedState) -> None:
    if isinstance(state, SampledState) and not state.sampler.is_exact:
        lengths = [1] if _ends_with_refinement(get_module(state)) else [_WARM_UP_SWEEPS] * _WARM_UP_ROUNDS
        for length in lengths:
            state.sample(chain_length=length, n_discard_per_chain=0)
    state.reset()


def _construct_state(
    state_class: Any,
    template: State,
    variables: Variables,
    sampler: nk.sampler.Sampler | None = None,
    **model_arguments: object,
) -> State:
    """Return an instance of `state_class` with the settings of `template`; sampled if `sampler` is given."""
    settings = {
        "variables": replicate_array(variables),
        "chunk_size": template.chunk_size,
        "mutable": template.mutable,
        "training_kwargs": dict(template.training_kwargs),
    }
    if sampler is None:
        return state_class(template.hilbert, **model_arguments, **settings)
    keeps_discard = not sampler.is_exact and not is_autoregressive(template.sampler)
    # The new chains have a random stream of their own, derived from the template's seed and progress.
    rng = getattr(template.sampler_state, "rng", None)
    seed = jax.random.fold_in(rng if isinstance(rng, jax.Array) else get_sampler_seed(template), 1)
    return state_class(
        sampler,
        n_samples=template.n_samples,
        n_discard_per_chain=template.n_discard_per_chain if keeps_discard else None,
        sampler_seed=seed,
        **model_arguments,
        **settings,
    )


def _get_model_arguments(network: nn.Module, variables: Variables) -> dict[str, object]:
    """Return the keyword arguments that pass the bare `network` to a state's constructor."""
    if not isinstance(network, Adapter):
        return {"model": network}
    model = network.external.model
    if hasattr(type(model), "recompose"):
        return {"model": model.recompose(variables)}
    return {"apply_fun": model.apply, "init_fun": network.external.init}


def unwrap(state: State) -> State:
    """Remove every stage from a state.

    Args:
        state: A projected state, or a plain state of a wrapped model.

    Returns:
        A plain state of the bare network, with its trained variables and the sampler that the user gave.

    Raises:
        TypeError: If `state` is not a variational state.
    """
    steps, network = wrappers.split_layers(get_model(state))
    variables = {"params": {}, **get_base_variables(state.variables, len(steps))}
    sampler = getattr(state, "plain_sampler", getattr(state, "sampler", None))
    if type(sampler) is OrbitSampler:
        sampler = convert_sampler(sampler, nk.sampler.MetropolisSampler)
    state_class = getattr(state, "plain_class", type(state))
    return _construct_state(
        state_class, state, variables, sampler, **_get_model_arguments(network, variables)
    )


def accelerate_state(state: nk.vqs.MCState) -> SampledState:
    """Return a shallow copy of a bare or projected Monte Carlo `state` with the fast local estimators."""
    _install_integrations()
    accelerated = recast_state(state, get_projected_class(type(state)))
    accelerated.plain_sampler = getattr(state, "plain_sampler", state.sampler)
    return accelerated
