"""Towers, penalties and observables in one run of the Heisenberg ring, against dense matrices."""

import netket as nk
import numpy as np
import optax
import oracle
import pytest
from matplotlib.image import imread
from pydantic import ValidationError
from steps.spin_oracle import build_spin_squared

import projdsl
from projdsl.config.schema import RunConfig
from projdsl.runs.exact_reference import find_target_level

pytestmark = pytest.mark.slow

SYSTEM = {"lattice": "chain(6)", "hilbert": "spins(1/2, sz=0)", "hamiltonian": "heisenberg"}
SETTINGS = {"model": "rbm(alpha=2, complex=true)", "steps": 150, "samples": 128, "measure_samples": 2048}
PHASES = [
    {
        "projector": "marshall",
        "sectors": ["translate(k=pi)", "translate(0)"],
        "measure": ["spin_correlations"],
    },
    {"projector": "marshall |> translate(k=pi)", "start_from": 1, "orthogonal_to": [1]},
    {
        "projector": "marshall |> translate(0)",
        "spin_penalty": 4,
        "measure": ["total_spin", "spin_structure_factor"],
    },
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("excited")


@pytest.fixture(scope="module")
def result(directory):
    config = {"exact": True, "system": SYSTEM, "train": [SETTINGS | phase for phase in PHASES]}
    return projdsl.run(config, directory, quiet=True)


def compute_levels(ring, momentum):
    """The energies and the values of S² in a momentum sector, in ascending order of energy."""
    weights, vectors = np.linalg.eigh(oracle.build_momentum_projector(ring.hilbert, ring.graph, momentum))
    basis = vectors[:, weights > 0.5]
    energies, states = np.linalg.eigh(basis.conj().T @ ring.hamiltonian.to_dense() @ basis)
    complete_graph = nk.graph.Graph([(i, j) for i in range(6) for j in range(i)])
    spin = nk.operator.Heisenberg(ring.hilbert, complete_graph, sign_rule=False).to_dense() / 2
    return energies, 4.5 + np.sum((basis @ states).conj() * (spin @ basis @ states), axis=0).real


def test_tower_reports_each_sector_and_its_gap(result, ring, directory):
    singlet, triplet = result["tower"]
    expected_gap = compute_levels(ring, 0)[0][0] - compute_levels(ring, np.pi)[0][0]
    assert [(level["phase"], level["momentum"]) for level in result["tower"]] == [(1, "pi"), (2, "0")]
    assert singlet["gap"] == 0 and triplet["gap"] == pytest.approx(expected_gap, rel=0.02)
    for name in ("tower", "observable_spin_correlations", "observable_spin_structure_factor"):
        assert imread(directory / f"{name}.png").std() > 0.05


def test_orthogonal_to_finds_the_second_level_of_the_sector(result, ring):
    (first, second, *_), phase = compute_levels(ring, np.pi)[0], result["phases"][2]
    assert phase["summed_energy"] - first == pytest.approx(second - first, rel=0.02)
    assert phase["overlaps"]["1"] < 0.01
    assert phase["exact_energy"] == pytest.approx(second)


def test_spin_penalty_reaches_the_singlet_and_reports_h_alone(result, ring):
    (energies, spins), phase = compute_levels(ring, 0), result["phases"][3]
    # Without the penalty, this sector converges to its triplet, as in phase 2.
    assert spins[0] == pytest.approx(2)
    singlet_energy, total_spin = energies[abs(spins) < 1e-9][0], phase["observables"]["total_spin"]
    assert phase["exact_energy"] == pytest.approx(singlet_energy)
    assert phase["summed_energy"] == pytest.approx(singlet_energy, abs=0.05)
    assert total_spin["summed"] < 0.04 and total_spin["exact"] == pytest.approx(0, abs=1e-9)
    assert phase["energy"] == pytest.approx(phase["summed_energy"], abs=5 * phase["error"] + 1e-4)


@pytest.mark.parametrize(
    ("reference_levels", "spin_penalty"), [([], 0), ([0], 0), ([1], 0), ([0, 1, 3], 0), ([0], 4), ([0, 2], 1)]
)
def test_target_level_is_the_lowest_of_the_dense_penalized_matrix(
    ring, table, reference_levels, spin_penalty
):
    matrix, spin_squared = ring.hamiltonian.to_dense(), build_spin_squared(ring.hilbert)
    vectors = np.linalg.eigh(matrix + 1e-6 * spin_squared)[1][:, reference_levels]
    references = [nk.vqs.FullSumState(ring.hilbert, **table(ring.hilbert, v + 1e-3)) for v in vectors.T]
    target = np.linalg.eigh(matrix + spin_penalty * spin_squared + 100 * vectors @ vectors.T)[1][:, 0]
    level = find_target_level(ring.hamiltonian, None, references, spin_penalty, detect_degeneracy=False)
    assert level[0].energy == pytest.approx(target @ matrix @ target)


def test_measured_correlations_sum_to_the_energy(result):
    phase = result["phases"][0]
    correlations = phase["observables"]["spin_correlations"]
    assert 24 * correlations["mean"][2][3] == pytest.approx(phase["energy"], abs=1e-4)
    assert 24 * correlations["summed"][2][3] == pytest.approx(phase["summed_energy"], abs=1e-4)


@pytest.mark.parametrize("penalty", ["overlap", "spin"])
def test_netket_driver_reaches_the_lowest_level_of_a_penalized_operator(ring, table, random_vector, penalty):
    def create_state(vector):
        arguments = table(ring.hilbert, vector)
        return nk.vqs.MCState(nk.sampler.ExactSampler(ring.hilbert), **arguments, n_samples=1024, seed=0)

    matrix = ring.hamiltonian.to_dense()
    if penalty == "overlap":
        momentum, expected = "pi", compute_levels(ring, np.pi)[0][1]
        ground_state = create_state(np.linalg.eigh(matrix)[1][:, 0])
        operator = projdsl.penalize(ring.hamiltonian, orthogonal_to=[ground_state], overlap_penalty=12)
    else:
        energies, spins = compute_levels(ring, 0)
        momentum, expected = "0", energies[abs(spins) < 1e-9][0]
        assert expected > energies[0] + 1
        operator = projdsl.penalize(ring.hamiltonian, spin_penalty=4)
    state = projdsl.project(create_state(random_vector(ring.hilbert)), f"translate({momentum})", G=ring.graph)
    nk.driver.VMC_SR(operator, optax.sgd(0.005), variational_state=state, diag_shift=0.01).run(
        200, show_progress=False
    )
    psi = state.to_array()
    assert np.vdot(psi, matrix @ psi).real == pytest.approx(expected, abs=0.1)


def test_sectors_share_a_start_and_count_as_phases():
    tables = [{"model": "rbm"}, {"sectors": ["spinflip(1)", "spinflip(-1)"]}, {"orthogonal_to": [3]}]
    assert [phase.parent_index for phase in RunConfig(system=SYSTEM, train=tables).phases] == [None, 0, 0, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"orthogonal_to": [2]}, "cannot be orthogonal to phase 2"),
        ({"orthogonal_to": 1}, "expected a list"),
        ({"orthogonal_to": [1, 1]}, "listed twice"),
        ({"orthogonal_to": [True]}, "expected a number"),
        ({"overlap_penalty": 3}, "no effect without orthogonal_to"),
        ({"start_from": "2"}, "cannot start from phase 2"),
        ({"start_from": True}, "expected a phase number"),
        ({"start_from": 0}, "expected a phase number"),
        ({"measure": "total_spin"}, "expected a list"),
        ({"sectors": [""]}, "empty"),
        ({"minutes": 1, "steps": 5}, "remove one"),
        ({"spin_penalty": -1}, "greater than or equal to 0"),
    ],
)
def test_invalid_setting_is_refused_with_its_cause(settings, message):
    with pytest.raises(ValidationError, match=message):
        RunConfig(system=SYSTEM, train=[{"model": "rbm"}, settings])
