"""One real run of the Hubbard ring: its results, checkpoints and output directory."""

import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from flax import serialization
from matplotlib.image import imread

import projdsl
from projdsl.config.run_file import load_run_file
from projdsl.errors import RunError, StorageError
from projdsl.runs import pictures, runner
from projdsl.runs.checkpoint import CURRENT, PREVIOUS, read_checkpoint, write_checkpoint
from projdsl.runs.output_directory import lock_output_directory
from projdsl.runs.results import build_result
from projdsl.runs.trainer import Trainer

GROUND_ENERGY = -1.320234958
PICTURES = ("energy.png", "densities.png", "orbitals.png", "weights.png")
FORMAT_1 = Path(__file__).with_name("format_1")
"""Runs of `ring_file` in checkpoint format 1: one finished, and one interrupted at step 60 of phase 2."""


def read_phases(directory):
    return json.loads((directory / "result.json").read_text())["phases"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def compute_dense_energy(directory):
    hamiltonian = projdsl.load_system(directory).hamiltonian.to_dense()
    psi = np.asarray(projdsl.load(directory).to_array())
    return np.vdot(psi, hamiltonian @ psi).real


def interrupt_step(*_):
    signal.raise_signal(signal.SIGINT)
    return -0.25


def test_training_reaches_the_ground_state_and_measures_new_samples(finished_directory):
    first, last = read_phases(finished_directory)
    assert last["exact_energy"] == pytest.approx(GROUND_ENERGY)
    assert -1e-6 < last["relative_error"] < 0.005 < first["relative_error"]
    for phase in (first, last):
        assert abs(phase["energy"] - phase["summed_energy"]) < 4 * phase["error"]
    assert (len(last["history"]), last["measured_samples"]) == (120, 2048)
    assert sum(last["densities"]["charge"]) == pytest.approx(4)


def test_load_returns_the_trained_state_under_any_projector(finished_directory):
    summed_energy = read_phases(finished_directory)[1]["summed_energy"]
    assert compute_dense_energy(finished_directory) == pytest.approx(summed_energy, abs=1e-5)
    trained, bare = projdsl.load(finished_directory), projdsl.load(finished_directory, "")
    np.testing.assert_array_equal(trained.parameters["base"]["orbitals"], bare.parameters["orbitals"])
    with pytest.raises(projdsl.SpecError, match="no phase 3"):
        projdsl.load(finished_directory, phase=3)

    kernel, bias = (np.asarray(bare.parameters["backflow"][name][0]) for name in ("kernel_0", "bias_0"))
    np.testing.assert_array_equal(
        pictures.weights(trained).axes[0].images[0].get_array()[0], kernel[bias.argmax()]
    )


def test_every_picture_is_drawn(finished_directory):
    assert all(imread(finished_directory / name).std() > 0.05 for name in PICTURES)


def test_energy_picture_compares_each_phase_with_its_own_exact_energy():
    def make_phase(exact_energy):
        energy = 0.995 * exact_energy
        values = {"energy": energy, "error": 0.0, "exact_energy": exact_energy, "relative_error": 0.005}
        return {"model": "rbm", "projector": "spinflip(1)", "history": [energy] * 10, **values}

    result = {"phases": [make_phase(-10.0), make_phase(-9.0)], "config": {"reference_energy": None}}
    energy_axes, error_axes = pictures.energy(result).axes
    assert [line.get_ydata()[0] for line in energy_axes.lines if line.get_linestyle() == "--"] == [-10, -9]
    np.testing.assert_allclose(
        np.concatenate([line.get_ydata() for line in error_axes.lines]).tolist(), 0.005
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_killed_process_resumes_to_the_same_energies(ring_file, finished_directory, invoke_run, tmp_path):
    options = [str(tmp_path), "--set", "pictures=false"]
    process = subprocess.Popen([sys.executable, "-m", "projdsl", "run", str(ring_file), "--out", *options])

    def count_saved_steps():
        records = read_checkpoint(tmp_path).phases if (tmp_path / CURRENT).exists() else []
        return len(records[1].energies) if len(records) > 1 else 0

    try:
        while count_saved_steps() < 3:
            assert process.poll() is None
            time.sleep(0.01)
    finally:
        process.kill()
        process.wait()
    assert count_saved_steps() < 120
    assert invoke_run(*options, "--resume").exit_code == 0
    for resumed, expected in zip(read_phases(tmp_path), read_phases(finished_directory), strict=True):
        assert (resumed["energy"], resumed["history"]) == (expected["energy"], expected["history"])


def test_finished_format_1_run_loads_and_resumes_to_its_result(invoke_run, tmp_path):
    directory = shutil.copytree(FORMAT_1 / "finished", tmp_path / "run")
    expected = read_phases(directory)
    assert compute_dense_energy(directory) == pytest.approx(expected[1]["summed_energy"], abs=1e-5)
    outcome = invoke_run(directory, "--resume", "--json", "--set", "pictures=false")
    assert json.loads(outcome.stdout)["phases"] == expected


def test_interrupted_format_1_run_loads_and_resumes_at_its_step(invoke_run, tmp_path):
    directory = shutil.copytree(FORMAT_1 / "interrupted", tmp_path / "run")
    saved_history = read_checkpoint(directory).phases[1].energies
    assert compute_dense_energy(directory) == pytest.approx(GROUND_ENERGY, rel=0.02)
    outcome = invoke_run(directory, "--resume", "--set", "pictures=false")
    assert outcome.exit_code == 0 and "resumed at step 60 of 120" in outcome.output
    last = read_phases(directory)[1]
    assert len(last["history"]) == 120 and last["history"][:60] == saved_history
    assert np.mean(last["history"][60:65]) == pytest.approx(GROUND_ENERGY, rel=0.05)
    assert -1e-6 < last["relative_error"] < 0.005


def test_sigint_saves_the_current_step(invoke_run, output_directory, monkeypatch):
    monkeypatch.setattr(Trainer, "step", interrupt_step)
    outcome = invoke_run(output_directory, "--overwrite", "--set", "checkpoint_seconds=1000")
    assert outcome.exit_code == 130 and "--resume" in outcome.output
    assert [phase.energies for phase in read_checkpoint(output_directory).phases] == [[-0.25]]
    assert read_files(output_directory).keys() == {CURRENT, ".lock"}


def test_minutes_set_the_schedule_across_a_resume(ring_file, tmp_path, monkeypatch):
    config = tomllib.loads(ring_file.read_text()) | {"pictures": False, "exact": False}
    config["train"] = [{"model": "jastrow_slater", "samples": 128, "measure_samples": 16, "minutes": 1}]
    schedule_positions = []

    def record_step(_, progress):
        schedule_positions.append(progress)
        return interrupt_step() if len(schedule_positions) == 3 else -0.25

    monkeypatch.setattr(Trainer, "step", record_step)
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: 12.0 * len(schedule_positions)))
    with pytest.raises(KeyboardInterrupt):
        projdsl.run(config, tmp_path, quiet=True)
    assert projdsl.run(config, tmp_path, resume=True, quiet=True)["phases"][0]["steps"] == 5
    assert schedule_positions == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])


def test_variance_extrapolation_uses_only_the_phases_of_the_last_sector(finished_directory):
    checkpoint = read_checkpoint(finished_directory)
    assert "extrapolation" not in build_result(checkpoint)
    checkpoint.phases[0].sector_id = checkpoint.phases[1].sector_id
    # A ground state at -2 with an admixture, of weight w, of a level 3 higher.
    for record, weight in zip(checkpoint.phases, (0.02, 0.01), strict=True):
        record.result |= {"energy": -2 + 3 * weight, "variance": 9 * weight * (1 - weight), "error": 1e-3}
    result = build_result(checkpoint)
    fit = result["extrapolation"]
    assert (fit["energy"], fit["variational"]) == (pytest.approx(-2, abs=1e-3), False)
    assert fit["error"] == pytest.approx(5**0.5 * 1e-3, rel=0.03)
    assert "not variational" in pictures.extrapolation(result).axes[0].get_legend_handles_labels()[1][-1]


def test_overwrite_deletes_only_unmodified_files_of_the_run(invoke_run, output_directory, monkeypatch):
    shutil.copy(output_directory / "energy.png", output_directory / "energy_U8.png")
    shutil.copy(output_directory / "weights.png", output_directory / "orbitals.png")
    (output_directory / "energy.png").write_text("a figure that no run wrote")
    expected = {
        name: read_files(output_directory)[name] for name in ("energy_U8.png", *PICTURES[::2], ".lock")
    }
    monkeypatch.setattr(Trainer, "step", interrupt_step)
    invoke_run(output_directory, "--overwrite")
    assert {name: data for name, data in read_files(output_directory).items() if name != CURRENT} == expected


def test_overwrite_keeps_the_old_run_until_a_step_is_finite(invoke_run, output_directory, monkeypatch):
    energies = [math.nan, math.nan]

    def fail_step(*_):
        if not energies:
            raise RunError("training has stopped")
        return energies.pop()

    expected = read_files(output_directory)
    monkeypatch.setattr(Trainer, "step", fail_step)
    assert "training has stopped" in invoke_run(output_directory, "--overwrite").output
    assert read_files(output_directory) == expected


def test_overwrite_keeps_the_old_run_if_the_start_is_annihilated(output_directory):
    system = {"lattice": "chain(2, pbc=false)", "hilbert": "fermions(1, 1)", "hamiltonian": "hubbard(U=1)"}
    phase = {"model": "jastrow_slater", "projector": "spinflip(1)", "steps": 0}
    expected = read_files(output_directory)
    with pytest.raises(projdsl.SpecError, match="annihilates"):
        projdsl.run({"system": system, "train": [phase]}, output_directory, overwrite=True, quiet=True)
    assert read_files(output_directory) == expected


def test_picture_does_not_replace_a_user_file(invoke_run, output_directory):
    (output_directory / "energy.png").write_text("a figure that no run wrote")
    outcome = invoke_run(output_directory, "--resume")
    assert (output_directory / "energy.png").read_text() == "a figure that no run wrote"
    assert "energy.1.png" in outcome.output
    assert {path.name for path in output_directory.glob("*.png")} == {*PICTURES, "energy.1.png"}


@pytest.mark.parametrize("option", ["--quiet", "--resume", "--overwrite"])
@pytest.mark.parametrize(
    ("name", "content"), [("result.json", b'{"loss": 1}'), (CURRENT, serialization.to_bytes({"params": 1}))]
)
def test_data_file_of_another_program_is_not_replaced(invoke_run, tmp_path, option, name, content):
    (tmp_path / name).write_bytes(content)
    outcome = invoke_run(tmp_path, option)
    assert outcome.exit_code == 2 and "is not a run's file" in outcome.output
    assert read_files(tmp_path) == {name: content}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "already holds a run"),
        (["--resume", "--overwrite"], "choose one"),
        (["--resume", "--set", "train.1.steps=7"], "train.1.steps was 120 and is now 7"),
        (["--resume", "--set", "train.1.sweep=7"], "train.1.sweep was null and is now 7"),
        (["--resume", "--set", "system.hamiltonian=hubbard(U=4)"], "hubbard(U=4)"),
        (["--overwrite", "--set", "train.1.projector=translate(k=1)"], "momentum"),
        (["--overwrite", "--set", "train.1.model=backflow(width=0)"], "width"),
    ],
)
def test_refused_run_changes_no_file(invoke_run, output_directory, options, message):
    expected = read_files(output_directory)
    outcome = invoke_run(output_directory, *options)
    assert outcome.exit_code == 2 and message in outcome.output
    assert read_files(output_directory) == expected


def test_resuming_a_finished_run_only_reports_it(invoke_run, finished_directory, output_directory):
    changes = ["--set", "pictures=false", "--set", "system.hamiltonian=hubbard( U = 8 )"]
    outcome = invoke_run(output_directory, "--resume", "--json", *changes)
    assert json.loads(outcome.stdout)["phases"] == read_phases(finished_directory)
    assert "exact minimum in the sector -1.32023" in outcome.stderr and "ground state" not in outcome.stderr


CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "bit flip": lambda data: data[:3000] + bytes([data[3000] ^ 1]) + data[3001:],
    "text": lambda data: b"7",
}


@pytest.mark.parametrize("corrupt_data", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_checkpoint_is_refused_and_the_previous_is_intact(invoke_run, output_directory, corrupt_data):
    path = output_directory / CURRENT
    path.write_bytes(corrupt_data(path.read_bytes()))
    expected = read_files(output_directory)
    outcome = invoke_run(output_directory, "--resume")
    assert outcome.exit_code == 2 and "is damaged" in outcome.output and PREVIOUS in outcome.output
    assert read_files(output_directory) == expected
    shutil.copy(output_directory / PREVIOUS, path)
    assert len(read_checkpoint(output_directory).phases[1].energies) == 120


def test_later_format_version_is_refused(tmp_path):
    (tmp_path / CURRENT).write_bytes(serialization.msgpack_serialize({"format": 3}))
    with pytest.raises(projdsl.SpecError, match="has format 3"):
        projdsl.load(tmp_path)


def test_full_disk_raises_storage_error_and_changes_no_file(output_directory, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected = read_files(output_directory)
    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(StorageError, match="No space left") as caught:
        write_checkpoint(output_directory, read_checkpoint(output_directory))
    assert isinstance(caught.value, OSError) and isinstance(caught.value, projdsl.SpecError)
    assert read_files(output_directory) == expected


def test_two_runs_cannot_share_an_output_directory(ring_file, invoke_run, output_directory):
    with lock_output_directory(output_directory, load_run_file(ring_file), resume=True, overwrite=False):
        outcome = invoke_run(output_directory, "--resume")
    assert outcome.exit_code == 2 and "another run" in outcome.output
