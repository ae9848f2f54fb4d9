"""The convergence checks of the closing measurement, on synthetic chains and in a run."""

import tomllib
from types import SimpleNamespace

import flax.linen as nn
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest
from scipy.signal import lfilter

import projdsl
from projdsl.errors import RunError
from projdsl.runs import statistics
from projdsl.runs.checkpoint import read_checkpoint
from projdsl.runs.measurement import ExactSum, measure_energy
from projdsl.runs.trainer import Trainer

pytestmark = pytest.mark.slow


def make_state(energies):
    """A mock state whose chains yield the columns of `energies` in order."""
    columns = iter(energies.T)
    return SimpleNamespace(
        n_samples=len(energies),
        chain_length=1,
        samples=np.zeros((len(energies), 1, 2)),
        reset=lambda: None,
        local_estimators=lambda _: SimpleNamespace(data=next(columns)[:, None]),
    )


def draw_chains(rng, chain_count, correlation=0.0):
    """Stationary AR(1) chains with mean 0 and variance 1, long enough for every attempt."""
    noise = rng.normal(size=(chain_count, 600))
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)[:, 200:]


@pytest.mark.parametrize(("chain_count", "correlation"), [(4, 0.0), (128, 0.0), (128, 0.8)])
def test_converged_chains_pass_with_calibrated_errors(chain_count, correlation):
    rng = np.random.default_rng(0)
    states = (make_state(draw_chains(rng, chain_count, correlation)) for _ in range(100))
    results = [measure_energy(state, None, 16 * chain_count, ExactSum(0, 1)) for state in states]
    assert 0.6 < np.std([result.energy / result.error for result, _ in results]) < 1.25
    retry_count = sum(bool(notes) for _, notes in results)
    assert retry_count == 100 if correlation else retry_count <= 5


def test_unsampled_rare_configuration_is_not_a_contradiction():
    probability, outlier = 1e-4, 20.0
    exact_sum = ExactSum(probability * outlier, probability * outlier**2)
    measurement, notes = measure_energy(make_state(np.zeros((128, 16))), None, 2048, exact_sum)
    assert not notes and abs(measurement.energy - exact_sum.energy) < measurement.error


def test_rounding_differences_between_frozen_chains_pass():
    energies = -3 + 1e-7 * np.random.default_rng(0).normal(size=(128, 1)) * np.ones(16)
    assert measure_energy(make_state(energies), None, 2048, ExactSum(-3 + 1e-6, 0))[1] == []


def test_unequilibrated_chains_are_measured_again():
    energies = draw_chains(np.random.default_rng(0), 1024) + np.exp(-np.arange(400) / 3)
    measurement, notes = measure_energy(make_state(energies), None, 16384)
    assert "not in equilibrium" in notes[0] and abs(measurement.energy) < 4 * measurement.error


@pytest.mark.parametrize(
    ("offsets", "exact_sum", "message"),
    [(np.arange(128)[:, None] % 2 * 1.5, None, "chains disagree"), (0.1, ExactSum(0, 1), "contradicts")],
)
def test_persistent_inconsistency_raises(offsets, exact_sum, message):
    state = make_state(np.random.default_rng(0).normal(size=(128, 1400)) + offsets)
    with pytest.raises(RunError, match=f"after 131,072 samples: .*{message}"):
        measure_energy(state, None, 8192, exact_sum)


def test_small_state_has_its_exact_variance_without_the_exact_setting(
    ring_file, finished_directory, tmp_path
):
    config = tomllib.loads(ring_file.read_text()) | {"pictures": False, "exact": False}
    config["train"] = [config["train"][1] | {"start_from": finished_directory, "steps": 0}]
    (result,) = projdsl.run(config, tmp_path, quiet=True)["phases"]
    psi = np.asarray(projdsl.load(tmp_path).to_array())
    h_psi = projdsl.load_system(tmp_path).hamiltonian.to_dense() @ psi
    variance = np.linalg.norm(h_psi - np.vdot(psi, h_psi) * psi) ** 2
    assert result["variance"] == pytest.approx(variance, rel=0.01)
    assert result["error"] >= 0.99 * np.sqrt(variance / result["measured_samples"])


def test_failed_measurement_saves_the_parameters_and_resumes_with_more_samples(
    ring_file, tmp_path, monkeypatch
):
    config = tomllib.loads(ring_file.read_text()) | {"pictures": False}
    phase = config["train"][0] | {"measure_samples": 16}
    with monkeypatch.context() as patch:
        patch.setattr(statistics, "R_HAT_LIMIT", 0.5)
        with pytest.raises(RunError, match="after 16,384 samples: the chains disagree"):
            projdsl.run(config | {"train": [phase]}, tmp_path, quiet=True)
    (record,) = read_checkpoint(tmp_path).phases
    assert record.result is None and not (tmp_path / "result.json").exists()
    config["train"] = [phase | {"measure_samples": 4096, "sweep": 16}]
    (result,) = projdsl.run(config, tmp_path, resume=True, quiet=True)["phases"]
    assert (result["history"], result["measured_samples"]) == (record.energies, 4096)
    orbitals = read_checkpoint(tmp_path).phases[0].variables["params"]["orbitals"]
    np.testing.assert_array_equal(orbitals, record.variables["params"]["orbitals"])


@pytest.mark.parametrize(
    ("system", "phase"),
    [
        (
            ("chain(6, pbc=false)", "fermions(2, 2)", "hubbard(U=8)"),
            {"model": "jastrow_slater", "projector": "keep(all(n_up * n_dn == 0))", "steps": 0},
        ),
        (("chain(8)", "spins(1/2)", "ising(h=1)"), {"model": "rbm", "projector": "keep(abs(sum(sz)) != 1)"}),
        (
            ("chain(6, neighbors=2)", "spins(1, sz=0)", "heisenberg(J=[0, 1])"),
            {"model": "rbm(alpha=2, complex=true)"},
        ),
        (("chain(6)", "bosons(6, n_max=3)", "hubbard(U=4, t=0)"), {"model": "rbm"}),
    ],
    ids=["ordered spins", "gap in Sz", "decoupled sublattices", "diagonal Hamiltonian"],
)
def test_default_sampler_reproduces_the_exact_sum(tmp_path, system, phase):
    config = {
        "exact": True,
        "pictures": False,
        "system": dict(zip(("lattice", "hilbert", "hamiltonian"), system, strict=True)),
        "train": [{"steps": 60, **phase}],
    }
    (result,) = projdsl.run(config, tmp_path, quiet=True)["phases"]
    assert abs(result["energy"] - result["summed_energy"]) < 5 * result["error"] + 1e-4
    assert result["error"] < 0.1


class TwoPeaks(nn.Module):
    """Peaks at all spins up and all spins down, between which single flips cannot pass."""

    @nn.compact
    def __call__(self, s):
        return s.sum(axis=-1) ** 2 / 8 + self.param("field", nn.initializers.zeros, (), float) * s[..., 0]


def test_peak_that_the_training_chains_missed_fails_the_measurement(tmp_path, monkeypatch):
    def move_chains_to_one_peak(trainer, progress):
        trainer.state.start_chains_at(jnp.ones_like(trainer.state.sampler_state.σ))
        return 0.0

    monkeypatch.setattr(Trainer, "step", move_chains_to_one_peak)
    hilbert = nk.hilbert.Spin(1 / 2, 24)  # too large for an exact sum
    field = sum(nk.operator.spin.sigmaz(hilbert, site) for site in range(24))
    system = {"lattice": "chain(24)", "hilbert": hilbert, "hamiltonian": field}
    phase = {"model": TwoPeaks(), "steps": 1, "samples": 32, "measure_samples": 256}
    with pytest.raises(RunError, match="the chains disagree"):
        projdsl.run({"system": system, "train": [phase], "pictures": False}, tmp_path, quiet=True)
