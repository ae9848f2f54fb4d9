"""Chains of subgroups: their projectors against dense matrices, and a run that climbs one."""

import itertools
import signal

import numpy as np
import pytest
from plans import build_plan_matrix, compile_spec

import projdsl
from projdsl.config.schema import Phase
from projdsl.plan import curriculum as subgroup_chains
from projdsl.plan.curriculum import derive_curriculum
from projdsl.runs import curriculum
from projdsl.runs.checkpoint import read_checkpoint
from projdsl.runs.optimiser import select_sample_count
from projdsl.runs.trainer import Trainer


@pytest.mark.parametrize(
    ("spec", "system"),
    [
        ("group(space(G), k=0, chars=B1) |> spinflip(-1)", ("square(3)", "fermions(2, 2)")),
        ("marshall |> translate(k=pi/4) |> keep(sum(s) == 0) |> spinflip(-1)", ("chain(8)",)),
    ],
)
def test_subgroup_projectors_are_nested(spec, system, monkeypatch):
    monkeypatch.setattr(subgroup_chains, "_MIN_TOTAL_PASSES", 1)
    monkeypatch.setattr(subgroup_chains, "_MIN_PASSES", 2)
    monkeypatch.setattr(subgroup_chains, "_MIN_INDEX", 2)
    pipeline = compile_spec(spec, *system)
    plans = [*derive_curriculum(pipeline.optimised), pipeline.plan]
    assert len(plans) > 2 and {len(plan.steps) for plan in plans} == {len(pipeline.plan.steps)}
    projectors = [matrix @ matrix.conj().T for matrix in map(build_plan_matrix, plans)]
    for larger, smaller in itertools.pairwise(projectors):
        np.testing.assert_allclose(larger @ larger, larger, atol=1e-10)
        np.testing.assert_allclose(larger @ smaller, smaller, atol=1e-10)
        assert np.trace(larger).real > np.trace(smaller).real + 0.5


@pytest.mark.parametrize(
    ("spec", "expected_passes"),
    [
        ("group(space(G)) |> spinflip(1)", [16, 128]),
        ("group(space(G), chars=E)", []),
        ("group(space(G)) |> jastrow", []),
        ("group(C4v)", []),
    ],
)
def test_explain_shows_the_chain(spec, expected_passes):
    pipeline = compile_spec(spec, "square(16)", "spins(1/2, sz=0)")
    assert [level["passes"] for level in pipeline.describe()["curriculum"]] == expected_passes
    assert ("128 elements, from" in pipeline.explain()) == bool(expected_passes)


def test_default_sample_count_falls_with_the_passes_under_a_time_budget():
    assert [select_sample_count(Phase(minutes=5), passes) for passes in (1, 72, 1600)] == [512, 128, 64]
    assert select_sample_count(Phase(steps=5), 1600) == 512


@pytest.mark.slow
def test_run_climbs_to_the_written_sector_and_resumes_at_every_level(tmp_path, monkeypatch):
    monkeypatch.setattr(subgroup_chains, "_MIN_TOTAL_PASSES", 1)
    monkeypatch.setattr(subgroup_chains, "_MIN_PASSES", 4)
    monkeypatch.setattr(subgroup_chains, "_MIN_INDEX", 4)
    monkeypatch.setattr(curriculum, "_MIN_STEPS", 1)
    monkeypatch.setattr(curriculum, "_MIN_DIMENSION", 1)
    system = {"lattice": "chain(6)", "hilbert": "spins(1/2, sz=0)", "hamiltonian": "heisenberg"}
    projector = "marshall |> group(space(G), k=pi, chars=even) |> spinflip(-1)"
    phase = {"model": "rbm", "projector": projector, "steps": 40, "samples": 64, "measure_samples": 512}
    config = {"system": system, "train": [phase], "pictures": False, "exact": True}
    passes, interrupted_steps, take_step = [], (), Trainer.step

    def record_passes(trainer, progress):
        passes.append(trainer.state.passes)
        if len(passes) in interrupted_steps:
            signal.raise_signal(signal.SIGINT)
        return take_step(trainer, progress)

    monkeypatch.setattr(Trainer, "step", record_passes)
    (expected,) = projdsl.run(config, tmp_path / "whole", quiet=True)["phases"]
    assert passes == [6] * 40 + [24] * 40 and expected["passes"] == 24
    assert expected["summed_energy"] == pytest.approx(-4 - 2 * np.sqrt(13), rel=1e-3)

    interrupted_steps = (100, 120, 130)
    for step_count in interrupted_steps:
        with pytest.raises(KeyboardInterrupt):
            projdsl.run(config, tmp_path / "parts", quiet=True, resume=True)
        assert len(read_checkpoint(tmp_path / "parts").phases[0].energies) == step_count - 80
    (resumed,) = projdsl.run(config, tmp_path / "parts", quiet=True, resume=True)["phases"]
    assert (resumed["history"], resumed["energy"]) == (expected["history"], expected["energy"])
