"""The start and the chain restarts that runs apply to an RBM."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

from projdsl.config.schema import RunConfig
from projdsl.runs import chains
from projdsl.runs.initial_state import build_initial_state
from projdsl.runs.problem import Problem
from projdsl.runs.trainer import Trainer


def build_state(model, hilbert="spins(1/2, sz=0)", site_count=8):
    system = {"lattice": f"chain({site_count})", "hilbert": hilbert, "hamiltonian": "heisenberg"}
    problem = Problem(RunConfig(system=system, precision="double", train=[{"model": model, "samples": 32}]))
    return problem, build_initial_state(problem, 0, [])[0]


def test_hidden_units_start_on_patches_that_cover_the_lattice():
    _, state = build_state("rbm(alpha=2, complex=true)", site_count=24)
    squares = abs(np.asarray(state.parameters["Dense"]["kernel"])) ** 2
    distances = np.array(nk.graph.Chain(24).distances())[:, np.arange(48) // 2]
    assert squares[distances > 2].sum() < 0.01 * squares.sum()
    assert squares.sum(axis=0).mean() == pytest.approx(0.47, rel=0.3)
    _, spin_one_state = build_state("rbm(alpha=2, complex=true)", "spins(1, sz=0)", 24)
    squares = abs(np.asarray(spin_one_state.parameters["Dense"]["kernel"])) ** 2
    assert squares[distances > 2].sum() > 0.7 * squares.sum()


def test_rbm_without_bias_is_even_under_a_flip_of_all_spins():
    _, state = build_state("rbm(complex=true, bias=false)")
    x = state.hilbert.all_states()
    np.testing.assert_allclose(np.exp(state.log_value(-x)), np.exp(state.log_value(x)), rtol=1e-12)


def test_restored_trainer_repeats_steps_across_a_restart(monkeypatch):
    monkeypatch.setattr(chains, "_RESTART_INTERVAL", 6)
    problem, state = build_state("rbm(complex=true)")
    trainer = Trainer(state, problem.system.hamiltonian, problem.phases[0])
    for _ in range(4):
        trainer.step()
    snapshot, parameters = trainer.snapshot(), state.parameters
    expected = [trainer.step() for _ in range(9)]
    state.parameters = parameters
    resumed = Trainer(state, problem.system.hamiltonian, problem.phases[0])
    resumed.restore(snapshot)
    assert [resumed.step() for _ in range(9)] == expected


def test_training_chains_reach_a_peak_that_they_did_not_start_in(monkeypatch):
    monkeypatch.setattr(chains, "_RESTART_INTERVAL", 2)
    problem, state = build_state("rbm(bias=false)", "spins(1/2)", 12)
    state.parameters = jax.tree.map(jnp.ones_like, state.parameters)  # peaks at all up and all down
    state.start_chains_at(jnp.ones_like(state.sampler_state.σ))
    trainer, down_counts = Trainer(state, problem.system.hamiltonian, problem.phases[0]), []
    for _ in range(3):
        trainer.step()
        down_counts.append(int((state.sampler_state.σ.sum(axis=1) == -12).sum()))
    assert down_counts[:2] == [0, 0] and down_counts[2] > 2
