"""Exact sums over orbits against sums over the whole space."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest
from exact.matrices import build_dense_matrix

import projdsl
from projdsl.exact import measure
from projdsl.exact.sector_state import CoefficientReader
from projdsl.language import build_system

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*WARNING. Initializing")

SYSTEM = build_system("square(3)", "fermions(2, 2)", "hubbard(U=8)")
H, G = SYSTEM.hamiltonian, SYSTEM.graph
B1 = "translate(k=0) |> group(C4v, chars=B1) |> spinflip(1)"
E = "translate(k=0) |> group(C4v, chars=E)"
FINITE_MOMENTUM = "translate(k=(2*pi/3, 0))"


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.tanh(nn.Dense(6, param_dtype=float)(x)) @ np.array([1, 1, 1, 2j, 2j, 2j])


def build_state(spec):
    state = nk.vqs.FullSumState(SYSTEM.hilbert, Network(), seed=0)
    return projdsl.project(state, spec, G=G) if spec else state


def assert_matches_dense(actual, state, operator, vectors=()):
    psi, matrix = np.asarray(state.to_array()), build_dense_matrix(operator)
    energy = np.vdot(psi, matrix @ psi).real
    assert actual.energy == pytest.approx(energy, abs=1e-9)
    on_support = abs(matrix @ psi - energy * psi)[abs(psi) > 1e-100]
    assert actual.variance == pytest.approx(np.sum(on_support**2), abs=1e-8)
    if vectors:
        fidelity = sum(abs(np.vdot(vector.to_array(), psi)) ** 2 for vector in vectors)
        assert fidelity > 1e-7
        assert actual.fidelity == pytest.approx(fidelity, rel=1e-7)


@pytest.mark.parametrize(
    ("spec", "exact_spec", "partners"),
    [
        (B1, B1, 1),
        (E, E, 2),
        (None, B1, 1),
        (FINITE_MOMENTUM, "spinflip(1)", 1),
        (f"keep(all(n < 2)) |> {FINITE_MOMENTUM}", FINITE_MOMENTUM, 1),
    ],
)
def test_energy_variance_and_overlap_match_dense(spec, exact_spec, partners):
    state, exact = (
        build_state(spec),
        projdsl.lowest(H, exact_spec, n=9 if exact_spec == "spinflip(1)" else 1, G=G),
    )
    if len(exact.vectors) == 1:
        assert len(exact.ground) == partners
        assert_matches_dense(measure(state, H, exact), state, H, exact.ground)
    else:
        vector = max(exact.vectors, key=lambda v: abs(np.vdot(v.to_array(), state.to_array())))
        assert_matches_dense(measure(state, H, vector), state, H, [vector])


def test_measure_evaluates_one_amplitude_per_orbit(monkeypatch):
    state, calls = build_state(B1), []
    log_value = type(state).log_value
    monkeypatch.setattr(type(state), "log_value", lambda self, x: calls.append(x) or log_value(self, x))
    assert measure(state, H).orbits == len(np.unique(np.concatenate(calls), axis=0)) == 13


def test_wrapped_model_is_summed_over_orbits():
    model = projdsl.wrap(Network(), B1, hilbert=SYSTEM.hilbert, G=G)
    state = nk.vqs.MCState(nk.sampler.ExactSampler(SYSTEM.hilbert), model, seed=0)
    actual = measure(state, H)
    assert actual.orbits == 13
    assert actual.overlap is None
    assert_matches_dense(actual, state, H)


def test_consecutive_projections_share_one_group():
    state = projdsl.project(build_state("translate(k=0) |> group(C4v, chars=B1)"), "spinflip(1)")
    assert measure(state, H).orbits == 13


def test_nonsymmetric_operator_matches_dense():
    state, density = build_state(FINITE_MOMENTUM), nk.operator.fermion.number(SYSTEM.hilbert, 0, 1)
    assert_matches_dense(measure(state, density), state, density)


def test_hilbert_space_mismatch_raises():
    other = build_system("square(3)", "fermions(2, 1)", "hubbard(U=8)")
    with pytest.raises(projdsl.SpecError, match="the state lives on"):
        measure(build_state(None), other.hamiltonian)


def build_hop(source, target):
    return nk.operator.FermionOperator2nd(SYSTEM.hilbert, [((target, 1), (source, 0))], [1.0])


@pytest.mark.parametrize("spec", [B1, E, f"keep(all(n < 2)) |> {FINITE_MOMENTUM}"])
def test_exact_vector_expectations_match_dense(spec):
    result = projdsl.lowest(H, spec, G=G)
    vector, psi = result.vectors[0], result.vectors[0].to_array()
    hop = build_hop(0, 1)
    for operator in (H, hop, hop + build_hop(1, 0)):
        assert vector.expect(operator) == pytest.approx(np.vdot(psi, build_dense_matrix(operator) @ psi))
    assert vector.expect(build_hop(0, 9)) == 0  # it changes Sz, and so leaves the Hilbert space
    summed = measure(vector, H, result)
    assert (summed.energy, summed.variance, summed.overlap) == pytest.approx((vector.energy, 0, 1), abs=1e-9)


def test_variance_includes_components_outside_sector():
    vector, operator = projdsl.lowest(H, B1, G=G).vectors[0], build_hop(0, 1) + build_hop(1, 0)
    psi = vector.to_array()
    product = build_dense_matrix(operator) @ psi
    expected = np.vdot(product, product).real - np.vdot(psi, product).real ** 2
    assert measure(vector, operator).variance == pytest.approx(expected)


def test_projector_on_single_configuration_is_not_symmetrised():
    vector = projdsl.lowest(H, B1, G=G).vectors[0]
    psi, states = vector.to_array(), np.asarray(SYSTEM.hilbert.all_states())
    index = np.flatnonzero(abs(psi) > 1e-6)[40]
    term = tuple((int(mode), dagger) for mode in np.flatnonzero(states[index]) for dagger in (1, 0))
    operator = nk.operator.FermionOperator2nd(SYSTEM.hilbert, [term], [1.0])
    assert vector.expect(operator) == pytest.approx(abs(psi[index]) ** 2)


def test_network_is_evaluated_again_only_after_its_parameters_change(monkeypatch):
    stages, evaluate = [], CoefficientReader.evaluate_on_orbits

    def record_stage(reader, stage, function):
        stages.append(stage)
        return evaluate(reader, stage, function)

    monkeypatch.setattr(CoefficientReader, "evaluate_on_orbits", record_stage)
    state = build_state(B1)
    state.parameters = jax.tree.map(lambda leaf: 2 * leaf, state.parameters)
    energy = measure(state, H).energy
    assert measure(projdsl.project(state, "lanczos", hamiltonian=H), H).energy < energy - 0.1
    assert len(stages) == 1
    state.parameters = jax.tree.map(lambda leaf: 2 * leaf, state.parameters)
    assert_matches_dense(measure(state, H), state, H)
    assert len(stages) == 2
