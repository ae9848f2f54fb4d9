"""The variables and the NetKet states of a session."""

from functools import lru_cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from projdsl.cli.repl.session import Session
from projdsl.cli.tree import ParameterTree, build_parameter_tree

if TYPE_CHECKING:
    from flax.linen import Module
    from jax import Array
    from netket.vqs import VariationalState

type Variables = dict[str, Any]

MAX_SUMMED_STATES = 20_000
"""Expectation values are summed exactly on a space up to this size, and sampled on a larger one."""
DEFAULT_SAMPLE_COUNT = 1024

_CHAIN_COUNT = 64
_DISCARDED_SWEEPS = 16


def build_model(session: Session) -> "Module":
    """Return the session's network inside the wrappers of its pipeline."""
    return session.pipeline.wrap(session.network, warn=False) if session.pipeline else session.network


def _count_trained_stages(session: Session) -> int:
    """Count the leading stages that the pipeline shares with the trained state. They keep their variables."""
    pairs = zip(session.stage_texts, session.trained.stage_texts if session.trained else [], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _get_inner_variables(session: Session, stage_count: int) -> Variables:
    """Return the variables of the network inside the first `stage_count` stages of the trained state."""
    hilbert = session.system.hilbert
    from projdsl.models.initialization import initialize_variables
    from projdsl.nn.variables import get_base_variables

    if session.trained is None:
        return dict(initialize_variables(session.network, hilbert, 0))
    return get_base_variables(session.trained.state.variables, len(session.trained.stage_texts) - stage_count)


def _complete_variables(model: "Module", variables: Variables, configurations: "Array") -> Variables:
    """Return `variables` together with those that the stages of `model` initialise themselves."""
    import flax
    import jax

    rngs, mutable = {"params": jax.random.key(0)}, flax.core.DenyList("intermediates")
    return model.apply(variables, configurations, rngs=rngs, mutable=mutable)[1]


def build_shape_tree(session: Session) -> ParameterTree:
    """Return the parameter tree without values. Only shapes are traced, so this is fast for any network."""
    space = session.system.space
    import jax

    from projdsl.nn.variables import nest_variables

    model, configurations = build_model(session), space.to_values(np.zeros((1, space.size), np.int32))
    if session.trained is None:
        return build_parameter_tree(model, jax.eval_shape(model.init, jax.random.key(0), configurations))
    variables = nest_variables(_get_inner_variables(session, 0), len(session.stage_texts))
    shapes = jax.eval_shape(partial(_complete_variables, model), variables, configurations)
    return build_parameter_tree(model, shapes)


@lru_cache(maxsize=1)
def get_variables(session: Session) -> Variables:
    """Return the variables of the projected model, as `:energy` and `:measure` use them."""
    trained_count = _count_trained_stages(session)
    new_count = len(session.stage_texts) - trained_count
    if new_count and any(leaf.level < new_count for leaf in build_shape_tree(session).leaves):
        return dict(build_projected_state(session).variables)  # Projection initialises or fits them.
    inner_variables = _get_inner_variables(session, trained_count)
    from projdsl.nn.variables import nest_variables

    return nest_variables(inner_variables, new_count)


def build_value_tree(session: Session) -> ParameterTree:
    """Return the parameter tree with the values of its arrays."""
    return build_parameter_tree(build_model(session), get_variables(session))


def build_bare_state(session: Session, sample_count: int | None = None) -> "VariationalState":
    """Return the unprojected network as a `FullSumState` on a small space, and otherwise as an `MCState`.

    Args:
        session: The session.
        sample_count: If given, the state is sampled even on a small space.

    Returns:
        A new state with the session's variables.
    """
    system, variables = session.system, _get_inner_variables(session, 0)
    import netket as nk

    from projdsl.sampling.defaults import build_default_sampler

    hilbert = system.hilbert
    if sample_count is None and hilbert.is_indexable and hilbert.n_states <= MAX_SUMMED_STATES:
        return nk.vqs.FullSumState(hilbert, session.network, variables=variables)
    if session.trained and hasattr(session.trained.state, "sampler"):
        from projdsl.vqs.projection import unwrap

        sampler = unwrap(session.trained.state).sampler
    else:
        sampler = build_default_sampler(hilbert, system.graph, _CHAIN_COUNT)
    sample_count = sample_count or DEFAULT_SAMPLE_COUNT
    return nk.vqs.MCState(
        sampler,
        session.network,
        variables=variables,
        n_samples=sample_count + -sample_count % sampler.n_chains,
        n_discard_per_chain=0 if sampler.is_exact else _DISCARDED_SWEEPS,
        sampler_seed=0,
    )


def build_projected_state(session: Session, sample_count: int | None = None) -> "VariationalState":
    """Return the state of `build_bare_state` projected by the pipeline, with any trained stage variables."""
    state = build_bare_state(session, sample_count)
    if session.pipeline is None:
        return state
    import jax

    from projdsl.nn.transforms import NetworkStep
    from projdsl.nn.variables import merge_variables

    bare_leaf_count = len(jax.tree.leaves(state.variables))
    state, trained_count = session.pipeline.project(state), _count_trained_stages(session)
    inner_variables = _get_inner_variables(session, trained_count) if trained_count else {}
    if len(jax.tree.leaves(inner_variables)) > bare_leaf_count:
        new_steps = session.pipeline.plan.steps[trained_count:]
        state.variables = merge_variables(state.variables, inner_variables, len(new_steps))
        for index, step in enumerate(new_steps, start=1):
            if isinstance(step, NetworkStep):
                step.fit_parameters(state, len(new_steps) - index)
    if hasattr(state, "sampler") and not state.sampler.is_exact:
        state.n_discard_per_chain = _DISCARDED_SWEEPS
    return state
