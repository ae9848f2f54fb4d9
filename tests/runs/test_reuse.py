"""Saved states, starts from other runs, and runs of Python objects."""

import tomllib

import netket as nk
import numpy as np
import pytest
from flax import nnx, serialization

import projdsl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained_state(finished_directory):
    return projdsl.load(finished_directory)


@pytest.fixture(scope="module")
def state_file(trained_state, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "state.msgpack"
    projdsl.save(trained_state, path)
    return path


def make_config(ring_file, **phase_settings):
    """The ring's last phase alone, with other settings."""
    config = tomllib.loads(ring_file.read_text())
    return config | {"pictures": False, "train": [config["train"][-1] | {"steps": 0} | phase_settings]}


def test_saved_state_loads_under_its_spec_or_another(trained_state, state_file, finished_directory):
    like, graph = projdsl.unwrap(trained_state), projdsl.load_system(finished_directory).graph
    like.parameters = {**like.parameters, "jastrow": 0 * like.parameters["jastrow"]}
    loaded = projdsl.load(state_file, like=like, G=graph)
    np.testing.assert_array_equal(loaded.to_array(), trained_state.to_array())
    bare = projdsl.load(state_file, "", like=trained_state)
    np.testing.assert_array_equal(bare.parameters["jastrow"], trained_state.parameters["base"]["jastrow"])
    assert not np.any(like.parameters["jastrow"])
    assert serialization.msgpack_restore(state_file.read_bytes())["format"] == 2


def test_saved_state_is_refused_for_another_model_or_binding(tmp_path):
    def build_state(model):
        return nk.vqs.FullSumState(nk.hilbert.Spin(1 / 2, 4), model, seed=0)

    path, model = tmp_path / "state.msgpack", nk.models.RBM(kernel_init=nnx.initializers.normal(1))
    projdsl.save(projdsl.project(build_state(model), "keep(s[site] > 0)", site=0), path)
    with pytest.raises(projdsl.SpecError, match="Pass like="):
        projdsl.load(path)
    with pytest.raises(projdsl.SpecError, match=r"float64\[4\] there, and float64\[8\] in the model"):
        projdsl.load(path, like=build_state(model.clone(alpha=2)))
    with pytest.raises(projdsl.SpecError, match="amplitudes differ"):
        projdsl.load(path, like=build_state(model), site=1)


@pytest.mark.parametrize("source_fixture", ["finished_directory", "state_file"])
def test_start_from_a_path_takes_its_parameters(request, source_fixture, ring_file, trained_state, tmp_path):
    config = make_config(ring_file, start_from=request.getfixturevalue(source_fixture))
    phase = projdsl.run(config, tmp_path, quiet=True)["phases"][0]
    psi, hamiltonian = trained_state.to_array(), projdsl.load_system(tmp_path).hamiltonian.to_dense()
    assert phase["summed_energy"] == pytest.approx(np.vdot(psi, hamiltonian @ psi).real, abs=1e-5)


def test_run_can_start_from_the_run_that_it_overwrites(ring_file, output_directory):
    config = make_config(ring_file, start_from=output_directory)
    assert (
        projdsl.run(config, output_directory, overwrite=True, quiet=True)["phases"][0]["relative_error"]
        < 0.005
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start_from": "runs/missing"}, "does not exist"),
        ({"model": "jastrow_slater"}, "cannot hold the parameters of backflow"),
        ({"measure": ["total_spn"]}, "total_spin"),
    ],
)
def test_invalid_start_or_observable_is_refused_before_training(
    ring_file, finished_directory, tmp_path, settings, message
):
    config = make_config(ring_file, **{"start_from": finished_directory, **settings})
    config["train"].insert(0, {"model": "jastrow_slater"})
    with pytest.raises(projdsl.SpecError, match=message):
        projdsl.run(config, tmp_path, quiet=True)
    assert not list(tmp_path.iterdir())


class Perceptron(nnx.Module):
    def __init__(self, power=1):
        self.layers, self.power = nnx.List([nnx.Linear(4, 4, rngs=nnx.Rngs(0))]), power

    def __call__(self, s):
        return nk.nn.activation.log_cosh(self.layers[0](s) / 4).sum(axis=-1) ** self.power


def test_run_of_python_objects_trains_and_resumes_only_with_equal_objects(tmp_path):
    def run_with(field=1.0, power=1, phase_count=1):
        graph = nk.graph.Chain(4)
        hamiltonian = nk.operator.IsingJax(nk.hilbert.Spin(1 / 2, 4), graph, h=field, J=-1)
        phases = [{"model": Perceptron(power), "steps": 40}, {"steps": 0}][:phase_count]
        config = {
            "exact": True,
            "pictures": False,
            "system": {"lattice": graph, "hamiltonian": hamiltonian},
            "train": [{"samples": 64, "measure_samples": 64, **phase} for phase in phases],
        }
        return projdsl.run(config, tmp_path, resume=True, quiet=True)["phases"], hamiltonian

    run_with()
    (first, second), hamiltonian = run_with(phase_count=2)
    assert first["summed_energy"] == second["summed_energy"] and first["relative_error"] < 0.02
    with pytest.raises(projdsl.SpecError, match=r"system\.hamiltonian was"):
        run_with(field=1.0001, phase_count=2)
    with pytest.raises(projdsl.SpecError, match=r"train\.0\.model was"):
        run_with(power=2, phase_count=2)
    with pytest.raises(projdsl.SpecError, match="used a Python object"):
        projdsl.load(tmp_path)
    state = projdsl.load(tmp_path, like=nk.vqs.FullSumState(hamiltonian.hilbert, Perceptron()))
    assert state.expect(hamiltonian).mean == pytest.approx(first["summed_energy"], abs=1e-5)
