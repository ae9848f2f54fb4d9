"""The translation-invariant models that run files can name."""

import jax
import numpy as np
import pytest

import projdsl
from projdsl.language import build_system, evaluate_expression
from projdsl.nn.wrappers import count_passes


@pytest.mark.parametrize("text", ["rbm(alpha=2, symmetric=true)", "gcnn(layers=2, features=2)"])
def test_models_are_invariant_on_a_tilted_cluster_and_summed_over_cosets(text):
    system = build_system("square(cell=[[2, 1], [-1, 2]])", "spins(1/2)")
    model, x = evaluate_expression(text, "model", system), np.asarray(system.hilbert.all_states())
    logs = jax.jit(lambda: model.init_with_output(jax.random.key(0), x)[0])()
    # The translations have prime order 5, so the 32 configurations form 2 + 30 / 5 orbits.
    assert 1 + np.count_nonzero(np.diff(np.sort(logs)) > 2e-6) == 8
    projected = projdsl.wrap(model, "translate(k=0) |> spinflip(1)", hilbert=system.hilbert, G=system.graph)
    assert count_passes(projected) == 2


@pytest.mark.parametrize(
    ("text", "dtype"),
    [pytest.param("gcnn", np.float32, marks=pytest.mark.slow), ("gcnn(complex=true)", np.complex64)],
)
def test_gcnn_keeps_single_precision_and_its_phase(text, dtype):
    system = build_system("chain(3)", "spins(1/2)")
    model, x = evaluate_expression(text, "model", system), np.asarray(system.hilbert.all_states())
    logs = jax.jit(lambda: model.init_with_output(jax.random.key(0), x)[0])()
    assert logs.dtype == dtype
    assert (np.ptp(logs.imag) > 1e-3) == (dtype is np.complex64)


@pytest.mark.parametrize(
    ("lattice", "space", "text", "cause"),
    [
        ("chain(4)", "fermions(2)", "gcnn", "one spin or boson per site"),
        ("chain(4, pbc=false)", "spins(1/2)", "rbm(symmetric=true)", "periodic direction"),
        ("chain(4)", "spins(1/2)", "rbm(alpha=0.5, symmetric=true)", "no hidden unit"),
        ("chain(4)", "spins(1/2)", "gcnn(layers=0)", "layers must be above 0"),
    ],
)
def test_unsuitable_systems_and_sizes_are_rejected(lattice, space, text, cause):
    with pytest.raises(projdsl.SpecError, match=cause):
        evaluate_expression(text, "model", build_system(lattice, space))
