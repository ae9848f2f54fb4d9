"""The examples of custom systems, excited states and scans, against values from dense or sparse matrices."""

import runpy
import tomllib
from pathlib import Path

import netket as nk
import numpy as np
import oracle
import pytest
from runs.tj_oracle import solve_tj_model
from steps.spin_oracle import build_spin_squared

import projdsl
from projdsl.config.run_file import load_run_file
from projdsl.language.registry import REGISTRY

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, output_directory, *overrides):
    config = load_run_file(EXAMPLES / name, ["pictures=false", "train.measure_samples=2048", *overrides])
    return projdsl.run(config, output_directory, quiet=True)


def test_tj_example_matches_the_exact_energy_and_structure_factor(tmp_path):
    (phase,) = run_example("tj_10.toml", tmp_path, "train.measure=[spin_structure_factor]")["phases"]
    graph = projdsl.load_system(tmp_path).graph
    energy, correlations = solve_tj_model(graph, count_per_spin=4, J=0.4)
    assert phase["summed_energy"] == pytest.approx(energy, rel=0.005)
    measured = {key: np.array(x) for key, x in phase["observables"]["spin_structure_factor"].items()}
    waves = np.exp(1j * measured["momenta"] @ graph.positions.T)
    expected = np.einsum("qi,ij,qj->q", waves, correlations, waves.conj()).real / graph.n_nodes
    np.testing.assert_allclose(measured["exact"], expected, atol=1e-8)
    assert np.all(abs(measured["mean"] - expected) < 5 * measured["error"] + 2e-3)
    assert measured["error"].max() < 0.05


def test_j1j2_example_finds_both_gaps_on_eight_sites(tmp_path):
    lattice = "system.lattice=square(cell=[[2, 2], [-2, 2]], neighbors=2)"
    settings = ["train.measure=[]", "train.steps=50", "train.samples=64", "train.1.overlap_penalty=24"]
    tower = run_example("j1j2_gaps.toml", tmp_path, lattice, *settings)["tower"]
    system = projdsl.load_system(tmp_path)
    hilbert, graph = system.hilbert, system.graph
    matrix = nk.operator.Heisenberg(hilbert, graph, J=[1, 0.5], sign_rule=[False, False]).to_dense()
    symmetries = [
        oracle.build_permutation(hilbert, oracle.compute_site_images(graph, rotation, shift))
        for rotation in oracle.list_planar_group(4)
        for shift in graph.positions
    ]
    spin_squared, identity = build_spin_squared(hilbert), np.eye(len(matrix))
    outside_singlets = spin_squared + identity - oracle.build_projector(symmetries)
    ground, second_singlet, *_ = np.linalg.eigvalsh(matrix + 100 * outside_singlets)
    triplet = np.linalg.eigvalsh(matrix + 100 * np.linalg.matrix_power(spin_squared - 2 * identity, 2))[0]
    expected_gaps = [0, triplet - ground, second_singlet - ground]
    assert [level["gap"] for level in tower] == pytest.approx(expected_gaps, rel=0.02)


def test_shastry_sutherland_plugin_reaches_the_dimer_energy(tmp_path):
    with REGISTRY.isolate_user_entries():
        runpy.run_path(str(EXAMPLES / "shastry_sutherland.py"))
        (phase,) = run_example("shastry_sutherland.toml", tmp_path)["phases"]
    assert phase["energy"] == pytest.approx(-3 / 8 * 16, rel=0.002)
    assert phase["observables"]["dimer_correlation"]["mean"] == pytest.approx(-3 / 4, rel=0.002)
    with pytest.raises(projdsl.SpecError, match="If the run used a plugin"):
        projdsl.load(tmp_path)


def test_scan_from_previous_runs_beats_a_cold_start_of_equal_length(ring_file, tmp_path):
    config = tomllib.loads(ring_file.read_text())
    system, phase = config["system"], config["train"][1]
    scan_interaction = runpy.run_path(str(EXAMPLES / "hubbard_scan.py"))["scan_interaction"]
    warm = scan_interaction(tmp_path / "warm", {6: 120, 7: 15, 8: 15}, system, phase)
    (cold,) = scan_interaction(tmp_path / "cold", {8: 15}, system, phase)
    for interaction, result in zip((6, 7, 8), warm, strict=True):
        ring = projdsl.load_system(tmp_path / "warm" / f"U{interaction}")
        matrix = nk.operator.FermiHubbardJax(ring.hilbert, ring.graph, t=1, U=interaction).to_dense()
        assert result["summed_energy"] == pytest.approx(np.linalg.eigvalsh(matrix)[0], rel=0.005)
    assert 2 * warm[-1]["relative_error"] < cold["relative_error"]
