"""The REPL's views of parameters, weights and observables, against NumPy on the same arrays."""

import re
import sys

import flax.linen as nn
import jax
import netket as nk
import numpy as np
import pytest
from click.testing import CliRunner

import projdsl
from projdsl.cli.repl.completion import list_completions
from projdsl.cli.repl.session import Session

KERNEL = np.arange(16.0).reshape(4, 4) / 10 - 0.5
GRAPH, HILBERT = nk.graph.Chain(4), nk.hilbert.Spin(1 / 2, 4, total_sz=0)


class Tilted(nn.Module):
    base: nn.Module

    @nn.compact
    def __call__(self, x):
        return self.base(x) + self.param("tilt", nn.initializers.zeros, ()) * x[..., 0]


def build_state(kernel=KERNEL, bias=(0.3, 0.0, -0.4, 0.0)):
    parameters = {"Dense": {"kernel": kernel, "bias": np.zeros(4)}, "visible_bias": np.array(bias)}
    return nk.vqs.FullSumState(HILBERT, nk.models.RBM(), variables={"params": parameters})


def run_repl(state, *lines, **bindings):
    with CliRunner().isolation("\n".join(lines), env={"COLUMNS": "160"}) as (stream, *_):
        projdsl.repl(state, **{"G": GRAPH, **bindings})
        sys.stdout.flush()
        return stream.getvalue().decode()


@pytest.fixture(scope="module")
def projected():
    return projdsl.project(build_state(), "translate(k=pi)", G=GRAPH)


def test_tree_shows_statistics_and_counts_non_finite_entries():
    text = str(projdsl.tree(build_state(bias=[np.nan, 3, -4, np.inf])))
    assert f"norm {np.linalg.norm(KERNEL):.3g}, mean 0.25, range [-0.5, 1]" in text
    assert "1 NaN, 1 inf, norm 5, mean -0.5, range [-4, 3]" in text


@pytest.mark.parametrize("path", ["base/Dense", "Dense", 'params["base"]["Dense"]', "params.base.Dense"])
def test_tree_path_selects_a_subtree(projected, path):
    output = run_repl(projected, f":tree {path}")
    assert output.startswith("RBM")
    assert "Dense/kernel" in output
    assert "visible_bias" not in output
    assert "20 parameters" in output


def test_keys_and_observables_are_listed(projected):
    output = run_repl(projected, 'params["base"].keys()', 'params["base"]["visible_bias"].keys()', ":measure")
    assert "['Dense', 'visible_bias']" in output
    assert "is an array, and has no keys" in output
    assert "spin_structure_factor" in output


def test_params_expression_prints_values(projected):
    assert "[ 0.3  0.  -0.4  0. ]" in run_repl(projected, 'params["base"]')
    assert "[-0.1  0. ]" in run_repl(projected, 'params["base"]["Dense"]["kernel"][1, :2]')


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('params["Dense"]', "params has no key 'Dense'\n  The choices are base."),
        ('params["base"]["visible_bias"][4]', "has shape (4,)"),
        ("params[print(1)]", "quoted keys"),
        (":tree Dnese", "Did you mean Dense?"),
        (":diff", "no other run"),
        (":measure totl_spin", "Did you mean total_spin?"),
        (":h", "ambiguous command"),
        (":plot", "The choices are :lattice"),
    ],
)
def test_invalid_inspection_reports_cause(projected, line, message):
    assert message in run_repl(projected, line)


def test_completion_offers_parameter_keys():
    session = Session().apply_line("spinflip")
    assert list(list_completions(":tree ", session)[1]) == ["base"]
    assert list(list_completions('params["base"]["D', session)[1]) == ["Dense"]


def test_trained_stage_parameters_survive_an_appended_stage():
    state = projdsl.project(build_state(), "tilted", tilted=Tilted)
    state.parameters = {**state.parameters, "tilt": np.array(0.75)}
    assert "value 0.75" in run_repl(state, "|> spinflip(1)", ":tree tilt")
    assert "value 0\n" in run_repl(state, "spinflip(1) |> tilted", 'params["tilt"]')


def test_diff_and_load_use_a_saved_state_with_another_depth(projected, tmp_path):
    path = tmp_path / "other.msgpack"
    projdsl.save(build_state(KERNEL + 0.5), path)
    output = run_repl(projected, f":diff {path}")
    assert re.search(rf"Dense/kernel +2 +{2 / np.linalg.norm(KERNEL + 0.5):.3g} +0.5", output)
    assert re.search(r"visible_bias +0 +0 +0", output)
    assert re.search(
        rf"Dense/kernel +2 +{2 / np.linalg.norm(KERNEL):.3g}", run_repl(projected, f":load {path}", ":diff")
    )


def test_weight_of_the_network_includes_the_signs_of_the_pipeline():
    # The network is uniform, and with the Marshall sign it has k = π on six sites.
    ring = nk.graph.Chain(6)
    state = nk.vqs.FullSumState(nk.hilbert.Spin(1 / 2, 6, total_sz=0), nk.models.RBM(), seed=0)
    state.parameters = jax.tree.map(np.zeros_like, state.parameters)
    output = run_repl(state, "marshall |> translate(k=pi)", ":weight", G=ring)
    assert "weight = 1.000000 of the bare network, times marshall," in output


def test_weight_and_measure_match_dense_vectors(projected):
    psi, states = np.asarray(build_state().to_array()), np.asarray(HILBERT.all_states())
    indices = {tuple(state): index for index, state in enumerate(states)}

    def transform_vector(vector, images):
        return vector[[indices[tuple(image)] for image in images]]

    phi = sum((-1) ** n * transform_vector(psi, np.roll(states, n, axis=1)) for n in range(4)) / 4
    odd = (phi - transform_vector(phi, -states)) / 2
    odd_share = odd @ odd / (phi @ phi)
    output = run_repl(
        projected, ":weight", ":weight spinflip(-1)", ":measure total_spin", ":measure spin_correlations"
    )
    weights = [float(value) for value in re.findall(r"weight = (\S+)", output)]
    assert weights == pytest.approx([phi @ phi, odd_share], abs=2e-6)
    # At k = π, the odd state of four spins is a triplet and the even state is a singlet.
    assert float(re.search(r"total_spin = (\S+),", output)[1]) == pytest.approx(2 * odd_share, abs=2e-6)
    assert re.search(r"\[0, 0\] +0.750000", output)
