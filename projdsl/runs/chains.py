"""Equilibration of a run's Markov chains, and their restart from random configurations."""

import jax
import jax.numpy as jnp
from netket.models import RBM
from netket.vqs import MCState

from projdsl.nn.wrappers import split_layers
from projdsl.vqs.netket_internals import get_module

_EQUILIBRATION_SWEEPS = 12
_RESTART_INTERVAL = 100


def equilibrate_chains(state: MCState) -> None:
    """Advance the chains of `state` in batches of its own size, so that nothing recompiles."""
    for _ in range(-(-_EQUILIBRATION_SWEEPS // state.chain_length)):
        state.sample()
    state.reset()


def is_restart_due(state: MCState, step_index: int) -> bool:
    """Return whether to restart chains before the training step `step_index`.

    An RBM's units can cancel at the samples, and still grow exponentially at large domains of parallel spins.
    """
    is_rbm = type(split_layers(get_module(state))[1]) is RBM
    return is_rbm and step_index > 0 and step_index % _RESTART_INTERVAL == 0


def restart_half_of_chains(state: MCState) -> None:
    """Move every second chain of `state` to a random configuration, and equilibrate.

    Training does not constrain ψ where no chain goes, so a peak of |ψ|² can grow there. Chains that start
    at random can reach it.
    """
    old = state.sampler_state
    new = state.sampler.init_state(get_module(state), state.variables, jax.random.fold_in(old.rng, 1))
    state.start_chains_at(jnp.where(jnp.arange(len(old.σ))[:, None] % 2, new.σ, old.σ))
    equilibrate_chains(state)
