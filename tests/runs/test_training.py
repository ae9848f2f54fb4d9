from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import projdsl
from projdsl.config.run_file import load_run_file
from projdsl.config.schema import RunConfig
from projdsl.language import check_expression
from projdsl.runs.initial_state import build_initial_state
from projdsl.runs.optimiser import solve_in_double_precision
from projdsl.runs.problem import Problem
from projdsl.runs.trainer import Trainer

TRAINED_EXAMPLES = ("tj_10", "shastry_sutherland")
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.toml"))


class ProductState(nn.Module):
    """A product state, whose gradient is not finite while `kink` is zero."""

    kink: float

    @nn.compact
    def __call__(self, s):
        field = self.param("field", nn.initializers.constant(0.3), s.shape[-1:], float)
        return s @ field + jnp.sqrt(self.param("kink", lambda _: jnp.array(self.kink))) * s[..., 0]


@projdsl.model
def product_state(system, kink: float = 0.01):
    return ProductState(kink)


def build_problem(lattice, hilbert, hamiltonian, **phase):
    system = {"lattice": lattice, "hilbert": hilbert, "hamiltonian": hamiltonian}
    return Problem(RunConfig(system=system, train=[{"samples": 64, **phase}]))


def test_non_finite_step_is_dropped_and_training_recovers():
    spins = build_problem(
        "chain(4)", "spins(1/2)", "ising(h=1)", model="product_state(kink=0)", max_step=0.01
    )
    state, _ = build_initial_state(spins, 0, [])
    trainer = Trainer(state, spins.system.hamiltonian, spins.config.train[0])
    trainer.step()
    assert trainer.dropped_steps == 1
    np.testing.assert_array_equal(state.parameters["field"], 0.3)

    state.parameters = {**state.parameters, "kink": state.parameters["kink"] + 1}
    trainer.step()
    update = np.append(state.parameters["field"] - 0.3, state.parameters["kink"] - 1)
    assert np.linalg.norm(update) == pytest.approx(0.01)

    state.parameters = {**state.parameters, "kink": state.parameters["kink"] * 0}
    with pytest.raises(projdsl.SpecError, match="steps in a row were not finite"):
        for _ in range(100):
            trainer.step()


def test_annihilated_start_is_perturbed_unless_steps_is_zero():
    dimer = "chain(2, pbc=false)", "fermions(1, 1)", "hubbard(U=1)"
    triplet = {"model": "jastrow_slater", "projector": "spinflip(1)"}
    with pytest.raises(projdsl.SpecError):
        build_initial_state(build_problem(*dimer, **triplet, steps=0), 0, [])
    state, notes = build_initial_state(build_problem(*dimer, **triplet), 0, [])
    assert "noise" in notes[0]
    np.testing.assert_allclose(abs(state.to_array()) ** 2, [0, 0.5, 0.5, 0], atol=1e-5)


def test_solver_handles_a_matrix_made_indefinite_by_rounding():
    matrix = np.diag([1e4, 1.0, -1e-4]).astype(np.float32)
    np.testing.assert_allclose(
        solve_in_double_precision(jnp.array(matrix), jnp.array([1e4, 1, 0])), [1, 1, 0], rtol=0.01
    )


def test_plugin_model_arguments_and_name_are_validated():
    assert check_expression("product_state(kink=0.5)", "model") == []
    assert "kink" in str(check_expression("product_state(knik=0.5)", "model")[0])

    def rbm(system): ...

    with pytest.raises(ValueError, match="taken"):
        projdsl.model(rbm)


@pytest.mark.parametrize(
    "path", [p for p in EXAMPLES if p.stem not in TRAINED_EXAMPLES], ids=lambda path: path.stem
)
def test_example_run_files_pass_validation(path):
    example = Problem(load_run_file(path))
    example.check()
    assert example.compile_pipeline(example.phases[-1].projector).passes > 1
