"""Training on a sample of the terms of a group sum: unbiasedness, adaptation and reproducibility."""

import jax
import netket as nk
import numpy as np
import pytest

import projdsl
from projdsl.config.schema import Phase
from projdsl.estimators import term_sampler
from projdsl.estimators.jacobian import JacobianSpec, compute_jacobian
from projdsl.estimators.term_controller import TermCountController
from projdsl.runs.trainer import Trainer
from projdsl.vqs.training_values import create_term_sampler, estimate_training_values

GRAPH = nk.graph.Chain(8)
HILBERT = nk.hilbert.Spin(1 / 2, GRAPH.n_nodes)
HAMILTONIAN = nk.operator.IsingJax(HILBERT, GRAPH, h=0.7)
COUNTS = (16, 32, 64, 128, 256)


def create_state(sampler=None):
    normal = jax.nn.initializers.normal(0.6)
    model = nk.models.RBM(
        alpha=0.5, param_dtype=complex, kernel_init=normal, hidden_bias_init=normal, visible_bias_init=normal
    )
    sampler = sampler or nk.sampler.ExactSampler(HILBERT)
    state = nk.vqs.MCState(sampler, model, n_samples=16, seed=0, sampler_seed=1)
    return projdsl.project(state, "translate(k=pi/2) |> spinflip(-1) |> keep(sum(s) != 0)", G=GRAPH)


@pytest.fixture
def small_sums_are_sampled(monkeypatch):
    """Make 4 of the 16 terms the only alternative to the whole sum, and the cheaper one by far."""
    for name in ("_ENERGY_DIVISORS", "_JACOBIAN_DIVISORS"):
        monkeypatch.setattr(term_sampler, name, (4,))
    monkeypatch.setattr(term_sampler, "_MIN_TERM_COUNT", 4)
    monkeypatch.setattr(term_sampler.StepCosts, "estimate_step_cost", lambda _, a, b: (a * b) ** 12.0)


def compute_force(blocks, energies):
    jacobian = np.concatenate(blocks)
    deviations = np.ravel(energies - energies.mean())
    return deviations.real @ jacobian[:, 0] + deviations.imag @ jacobian[:, 1]


@pytest.mark.usefixtures("small_sums_are_sampled")
@pytest.mark.slow
def test_gradient_from_drawn_terms_is_unbiased():
    state, repeat_count = create_state(), 300
    sampler = create_term_sampler(state, HAMILTONIAN)
    forces = []
    for _ in range(repeat_count):
        assert (sampler.energy_term_count, sampler.jacobian_term_count) == (4, 4)
        spec, offsets = JacobianSpec(state.model, term_count=4), sampler.draw_offsets(state.n_samples)
        energies = np.asarray(estimate_training_values(state, HAMILTONIAN, sampler).values)
        forces.append(
            compute_force(compute_jacobian(spec, state.variables, state.samples, offsets), energies)
        )

    gradient = state.expect_and_grad(HAMILTONIAN)[1]
    flat_gradient = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])
    expected = np.concatenate([flat_gradient.real, flat_gradient.imag]) * state.n_samples / 2
    errors = np.std(forces, axis=0) / np.sqrt(repeat_count)
    assert 1e-4 < np.linalg.norm(errors) / np.linalg.norm(expected) < 0.1
    assert abs((np.mean(forces, axis=0) - expected) / errors).max() < 4.5


@pytest.mark.usefixtures("small_sums_are_sampled")
def test_restored_trainer_repeats_the_draws_and_updates():
    phase = Phase(steps=10)
    first, second = Trainer(create_state(), HAMILTONIAN, phase), Trainer(create_state(), HAMILTONIAN, phase)
    first.step()
    second.state.variables = first.state.variables
    second.restore(first.snapshot())
    assert [first.step() for _ in range(3)] == [second.step() for _ in range(3)]
    assert first.term_sampler.added_variance > 0
    jax.tree.map(np.testing.assert_array_equal, first.snapshot(), second.snapshot())


@pytest.mark.slow
@pytest.mark.usefixtures("small_sums_are_sampled")
def test_training_step_reads_from_the_device_once(monkeypatch):
    state = create_state(nk.sampler.MetropolisLocal(HILBERT))
    trainer, reads = Trainer(state, HAMILTONIAN, Phase(steps=10)), []
    trainer.step()
    device_get, array_class = jax.device_get, type(trainer.state.samples)

    def record_explicit_read(values):
        earlier_reads = list(reads)
        with jax.transfer_guard_device_to_host("allow"):
            result = device_get(values)
        reads[:] = [*earlier_reads, "device_get"]
        return result

    def record_calls(owner, name):
        function = getattr(owner, name)

        def call_and_record(value, *args, **kwargs):
            reads.extend([name] if isinstance(value, array_class) else [])
            return function(value, *args, **kwargs)

        monkeypatch.setattr(owner, name, call_and_record)

    # The guard has no effect on a CPU, so the conversions are recorded too.
    for name in (
        "__array__",
        "__bool__",
        "__float__",
        "__int__",
        "__index__",
        "__complex__",
        "item",
        "tolist",
    ):
        record_calls(array_class, name)
    for name in ("array", "asarray", "isfinite"):
        record_calls(np, name)
    monkeypatch.setattr(jax, "device_get", record_explicit_read)
    assert trainer.term_sampler.needs_jacobian_noise
    with jax.transfer_guard_device_to_host("disallow"):
        trainer.step()
    assert reads == ["device_get"]


def test_small_problem_sums_all_terms():
    sampler = create_term_sampler(create_state(), HAMILTONIAN)
    assert (sampler.energy_term_count, sampler.jacobian_term_count) == (16, None)


def simulate_controller(controller, noise_by_count, fixed_cost, step_count):
    """Return error² × time over the steps, relative to that of the best fixed count."""
    noise = dict(zip(COUNTS, noise_by_count, strict=True))
    rng, information, time = np.random.default_rng(0), 0, 0
    for _ in range(step_count):
        information += 1 / (1 + noise[controller.count])
        time += fixed_cost + controller.count
        fraction = noise[controller.count] / (1 + noise[controller.count]) * rng.normal(1, 0.15)
        controller.record_step(
            fraction if controller.needs_measurement else None, lambda count: fixed_cost + count
        )
    return time / information / min((1 + noise[count]) * (fixed_cost + count) for count in COUNTS)


@pytest.mark.parametrize("fixed_cost", [10, 100, 1000])
@pytest.mark.parametrize(
    "noise_by_count",
    [(1, 0.2, 0.04, 0.005, 0), (50, 12, 3, 0.4, 0), (900, 400, 100, 30, 0), (0.01, 0.004, 0, 0, 0)],
)
def test_controller_approaches_the_best_term_count(noise_by_count, fixed_cost):
    assert simulate_controller(TermCountController(COUNTS, 64), noise_by_count, fixed_cost, 500) < 1.15


def test_controller_follows_the_noise_up_to_the_whole_sum_and_back():
    controller = TermCountController(COUNTS, 64)
    simulate_controller(controller, (900, 400, 100, 30, 0), 10, 5)
    assert controller.is_exact
    simulate_controller(controller, (0.01, 0.004, 0, 0, 0), 10, 200)
    assert controller.count == COUNTS[0]
