"""Stages that a run validates against its network and sampler, or whose parameters it saves."""

import signal

import flax.linen as nn
import numpy as np
import pytest

import projdsl
from projdsl.language.registry import REGISTRY
from projdsl.runs.checkpoint import read_checkpoint
from projdsl.runs.trainer import Trainer

pytestmark = pytest.mark.slow


class Penalty(nn.Module):
    base: nn.Module

    @nn.compact
    def __call__(self, s):
        return self.base(s) - self.param("strength", nn.initializers.zeros, ()) * s.sum(axis=-1) ** 2


def make_config(*phases):
    system = {"lattice": "chain(4)", "hilbert": "spins(1/2)", "hamiltonian": "ising(h=1)"}
    defaults = {"model": "rbm", "steps": 10, "samples": 64, "measure_samples": 64}
    return {"pictures": False, "system": system, "train": [defaults | phase for phase in phases]}


def test_custom_stage_parameters_are_saved_and_inherited(tmp_path):
    config = make_config({"projector": "penalty"}, {"projector": "penalty |> spinflip(1)", "steps": 0})
    with REGISTRY.isolate_user_entries():
        projdsl.stage(lambda base: Penalty(base), name="penalty")
        projdsl.run(config, tmp_path, quiet=True)
        first, second = (projdsl.load(tmp_path, phase=number).parameters for number in (1, 2))
    assert first["strength"] == second["base"]["strength"] > 0.01


def test_built_in_stage_parameters_train_and_resume_exactly(tmp_path, monkeypatch):
    system = {"lattice": "chain(3)", "hilbert": "fermions(1, 1)", "hamiltonian": "hubbard(U=8)"}
    phase = {"model": "rbm", "projector": "gutzwiller |> jastrow |> lanczos", "steps": 4}
    config = make_config(phase) | {"system": system}
    expected = projdsl.run(config, tmp_path / "uninterrupted", quiet=True)["phases"][0]
    take_step = Trainer.step

    def interrupt_halfway(trainer, progress):
        if progress == 0.25:
            signal.raise_signal(signal.SIGINT)
        return take_step(trainer, progress)

    monkeypatch.setattr(Trainer, "step", interrupt_halfway)
    with pytest.raises(KeyboardInterrupt):
        projdsl.run(config, tmp_path / "resumed", quiet=True)
    halfway = read_checkpoint(tmp_path / "resumed").phases[0].stage_variables
    resumed = projdsl.run(config, tmp_path / "resumed", resume=True, quiet=True)["phases"][0]
    assert (resumed["history"], resumed["energy"]) == (expected["history"], expected["energy"])
    final = read_checkpoint(tmp_path / "resumed").phases[0].stage_variables
    assert len(final) == 3 and all(np.any(final[path] != halfway[path]) for path in final)


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ({"projector": "keep(sum(s) == 0)", "sampler": "local"}, "never move"),
        ({"projector": "view(2, 2)"}, "view"),
    ],
)
def test_invalid_later_phase_is_refused_before_training(tmp_path, phase, message):
    with pytest.raises(projdsl.SpecError, match=message):
        projdsl.run(make_config({}, phase), tmp_path, quiet=True)
    assert not list(tmp_path.iterdir())
