"""`project`, `wrap`, `unwrap` and `weight` on every supported kind of model and state."""

import copy
import pickle
import sys
from types import SimpleNamespace

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import oracle
import pytest
from flax import nnx

import projdsl
from projdsl.nn import wrappers

NORMAL_INIT = jax.nn.initializers.normal(0.4)


class NnxModel(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(6, 3, param_dtype=float, rngs=nnx.Rngs(0))
        self.scale = nnx.Variable(jnp.array(0.7))

    def __call__(self, x):
        return self.scale[...] * jnp.cos(self.layer(x) + 1).sum(-1)


class EquinoxModel(eqx.Module):
    kernel: jax.Array

    def __call__(self, x, key=None):
        return jnp.cos(x @ self.kernel + 1).sum(-1)


class CallCounter(nn.Module):
    @nn.compact
    def __call__(self, x, gain=1.0):
        calls = self.variable("counters", "calls", lambda: 0)
        if self.is_mutable_collection("counters") and not self.is_initializing():
            calls.value += 1
        return gain * jnp.cos(nn.Dense(3, param_dtype=float)(x) + 1).sum(-1)


class Scaled(nn.Module):
    base: nn.Module
    start: float = 1.0

    @nn.compact
    def __call__(self, x, **kwargs):
        return self.param("power", lambda _: jnp.array(self.start)) * self.base(x, **kwargs)


def create_scaled_stage(base, **kwargs):
    return Scaled(base=base, **kwargs)


def compute_amplitudes(state, basis):
    return np.exp(np.asarray(state.log_value(basis)))


KERNEL = np.random.default_rng(0).normal(size=(6, 3))
MODELS = {
    "nnx": lambda: {"model": NnxModel()},
    "equinox": lambda: {"model": EquinoxModel(KERNEL)},
    "apply_fun": lambda: {
        "apply_fun": lambda variables, x, **_: jnp.cos(x @ variables["params"]["kernel"] + 1).sum(-1),
        "variables": {"params": {"kernel": KERNEL}},
    },
}


@pytest.mark.parametrize("kind", MODELS)
def test_external_model_is_projected_and_unwrapped(ring, kind):
    bare = nk.vqs.FullSumState(ring.hilbert, **MODELS[kind]())
    state = projdsl.project(bare, ring.spec, G=ring.graph)
    psi = compute_amplitudes(bare, ring.basis)
    np.testing.assert_allclose(compute_amplitudes(state, ring.basis), ring.projector @ psi, atol=1e-10)
    assert jax.tree.structure(state.parameters["base"]["base"]) == jax.tree.structure(bare.parameters)
    gradient = state.expect_and_grad(ring.hamiltonian)[1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    unwrapped = projdsl.unwrap(state)
    assert type(unwrapped) is nk.vqs.FullSumState
    assert type(unwrapped.model) is type(bare.model)
    np.testing.assert_allclose(compute_amplitudes(unwrapped, ring.basis), psi)


def test_wrap_initializes_nnx_model_with_its_current_parameters(ring):
    model = projdsl.wrap(NnxModel(), ring.spec, hilbert=ring.hilbert, G=ring.graph)
    state = nk.vqs.FullSumState(ring.hilbert, model)
    np.testing.assert_allclose(
        compute_amplitudes(state, ring.basis), ring.projector @ np.exp(NnxModel()(ring.basis)), atol=1e-10
    )


def test_project_preserves_collections_keywords_and_settings(ring):
    bare = nk.vqs.MCState(
        ring.sampler, CallCounter(), n_samples=32, n_discard_per_chain=3, mutable="counters", seed=0
    )
    before = np.asarray(bare.samples)
    state = projdsl.project(bare, ring.spec, G=ring.graph)
    assert isinstance(state, nk.vqs.MCState)
    assert (state.n_samples, state.n_discard_per_chain, state.mutable) == (32, 3, "counters")
    assert np.array_equal(bare.samples, before)
    assert type(bare.sampler) is nk.sampler.MetropolisSampler
    state.expect_and_grad(ring.hamiltonian)
    assert state.model_state["counters"]["base"]["base"]["calls"] == 1
    doubled = np.exp(state.model.apply(state.variables, ring.basis, gain=2.0))
    np.testing.assert_allclose(
        doubled, ring.projector @ compute_amplitudes(bare, ring.basis) ** 2, atol=1e-10
    )

    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    assert np.array_equal(restored.samples, state.samples)
    assert type(copy.copy(state)) is type(state)
    assert pickle.loads(pickle.dumps(state.model)) == state.model


def test_successive_projections_equal_composed_pipeline(ring, table, random_vector):
    psi = random_vector(ring.hilbert)
    first = projdsl.project(
        nk.vqs.FullSumState(ring.hilbert, **table(ring.hilbert, psi)), "translate(k=pi/3)", G=ring.graph
    )
    second = projdsl.project(first, "spinflip(-1)")
    twice = projdsl.project(second, ring.spec, G=ring.graph)
    for state in (second, twice):
        assert state.passes == 12
        np.testing.assert_allclose(compute_amplitudes(state, ring.basis), ring.projector @ psi, atol=1e-10)
    assert "logs" in twice.parameters["base"]["base"]["base"]["base"]
    with pytest.raises(projdsl.SpecError, match="does not keep the momentum"):
        projdsl.project(first, "group(point(G))", G=ring.graph)
    with pytest.raises(projdsl.SpecError, match="empty"):
        projdsl.project(second, "spinflip(1)")


def test_custom_stage_between_averages_creates_its_parameters(ring, table, random_vector):
    psi = random_vector(ring.hilbert)
    bare = nk.vqs.MCState(ring.sampler, **table(ring.hilbert, psi), n_samples=32, seed=0)
    state = projdsl.project(
        bare,
        "spinflip(1) |> scaled(start=2) |> translate(k=pi)",
        G=ring.graph,
        scaled=lambda base, start: create_scaled_stage(base, start=float(start)),
    )
    even = oracle.build_eigenspace_projector(oracle.build_spin_flip(ring.hilbert), 1) @ psi
    exact = oracle.build_momentum_projector(ring.hilbert, ring.graph, np.pi) @ even**2
    np.testing.assert_allclose(compute_amplitudes(state, ring.basis), exact, atol=1e-10)
    assert state.parameters["base"]["power"] == 2
    np.testing.assert_allclose(compute_amplitudes(projdsl.unwrap(state), ring.basis), psi)
    with pytest.raises(projdsl.SpecError, match="does not hold the model as `base`"):
        projdsl.project(bare, "broken", broken=lambda base: nn.Sequential([base]))


def test_view_followed_by_canon_lies_in_sector(ring):
    class MatrixInputModel(nn.Module):
        @nn.compact
        def __call__(self, x):
            assert x.shape[1:] == (3, 2)
            return jnp.cos(nn.Dense(1, param_dtype=float)(x)[..., 0] * np.arange(1, 4) + 1).sum(-1)

    spec = 'view("(c e) -> e c", c=2) |> canon(translations(G), k=pi/3) |> spinflip(-1)'
    model = projdsl.wrap(MatrixInputModel(), spec, hilbert=ring.hilbert, G=ring.graph)
    psi = nk.vqs.FullSumState(ring.hilbert, model, seed=0).to_array()
    assert wrappers.count_passes(model) == 2
    assert np.linalg.norm(psi) == pytest.approx(1)
    np.testing.assert_allclose(ring.projector @ psi, psi, atol=1e-10)


@pytest.mark.parametrize("kind", ["RBMSymm", "GCNN"])
def test_symmetric_networks_are_summed_over_cosets(kind):
    graph, hilbert = nk.graph.Chain(8), nk.hilbert.Spin(0.5, 8, total_sz=0)
    translations = graph.translation_group()
    if kind == "RBMSymm":
        k, model = 0, nk.models.RBMSymm(translations, alpha=2, kernel_init=NORMAL_INIT)
    else:
        characters = np.array([(-1.0) ** int(row[0]) for row in np.asarray(translations)])
        k, model = (
            np.pi,
            nk.models.GCNN(translations, mode="irreps", layers=1, features=3, characters=characters),
        )
    bare = nk.vqs.FullSumState(hilbert, model, seed=0)
    flip = 1 if k else -1
    state = projdsl.project(bare, f"group(space(G), k={k}, chars=odd) |> spinflip({flip})", G=graph)
    exact = oracle.build_point_projector(hilbert, graph, [np.eye(1), -np.eye(1)], lambda x: x)
    exact = exact @ oracle.build_eigenspace_projector(oracle.build_spin_flip(hilbert), flip)
    exact = exact @ oracle.build_momentum_projector(hilbert, graph, k)
    basis = np.asarray(hilbert.all_states())
    assert state.passes == 4
    logs = state.model.apply(state.variables, basis)
    psi = compute_amplitudes(bare, basis)
    np.testing.assert_allclose(np.exp(logs), exact @ psi, atol=1e-12 * abs(psi).max())


def test_fermion_signs_disable_coset_sum_and_fail_assume():
    graph = nk.graph.Chain(4)
    hilbert = nk.hilbert.SpinOrbitalFermions(4, n_fermions=2)
    bare = nk.vqs.FullSumState(
        hilbert, nk.models.RBMSymm(graph.translation_group(), kernel_init=NORMAL_INIT), seed=0
    )
    assert projdsl.project(bare, "translate(k=0)", G=graph).passes == 4
    with pytest.raises(projdsl.SpecError, match="not in the sector"):
        projdsl.project(bare, "assume(translate(k=0))", G=graph)


def test_assume_requires_symmetry_for_generic_parameters(ring):
    class BondModel(nn.Module):
        @nn.compact
        def __call__(self, x):
            w = self.param("w", NORMAL_INIT, (2,), float)
            return (w[0] * x * jnp.roll(x, 1, -1) + w[1] * x * jnp.roll(x, 1, -1) * jnp.roll(x, 3, -1)).sum(
                -1
            )

    spec = "assume(translate(k=0)) |> group(space(G), chars=even) |> spinflip(1)"
    bare = nk.vqs.FullSumState(ring.hilbert, BondModel(), seed=0)
    state = projdsl.project(bare, spec, G=ring.graph)
    exact = oracle.build_point_projector(ring.hilbert, ring.graph, [np.eye(1), -np.eye(1)], lambda x: x * x)
    exact = exact @ oracle.build_eigenspace_projector(oracle.build_spin_flip(ring.hilbert), 1)
    assert state.passes == 4
    logs = state.model.apply(state.variables, ring.basis)
    np.testing.assert_allclose(np.exp(logs), exact @ compute_amplitudes(bare, ring.basis), atol=1e-10)
    flat = nk.models.RBM(kernel_init=nn.initializers.zeros, visible_bias_init=nn.initializers.zeros)
    with pytest.raises(projdsl.SpecError, match="does not survive training"):
        projdsl.wrap(flat, spec, hilbert=ring.hilbert, G=ring.graph)


def test_annihilated_slater_state_raises():
    hilbert = nk.hilbert.SpinOrbitalFermions(4, s=1 / 2, n_fermions_per_spin=(1, 1))
    bare = nk.vqs.FullSumState(hilbert, nk.models.Slater2nd(hilbert, restricted=True), seed=0)
    with pytest.raises(projdsl.SpecError, match=r"(?s)annihilates this state.*surviving weight is"):
        projdsl.project(bare, "spinflip(1)")
    np.testing.assert_allclose(
        abs(projdsl.project(bare, "spinflip(-1)").to_array()), abs(bare.to_array()), atol=1e-12
    )


def test_weight_equals_dense_projector_expectation(ring, table, random_vector):
    psi = random_vector(ring.hilbert)
    exact = np.linalg.norm(ring.projector @ psi) ** 2 / np.linalg.norm(psi) ** 2
    summed = nk.vqs.FullSumState(ring.hilbert, **table(ring.hilbert, psi))
    assert projdsl.weight(summed, ring.spec, G=ring.graph).mean == pytest.approx(exact)
    sampled = nk.vqs.MCState(ring.sampler, **table(ring.hilbert, psi), n_samples=8192, seed=0)
    estimate = projdsl.weight(sampled, ring.spec, G=ring.graph)
    assert abs(estimate.mean - exact) < 4 * estimate.error_of_mean < 0.05


@pytest.mark.parametrize("kind", MODELS)
def test_custom_stage_wraps_external_model(ring, kind):
    bare = nk.vqs.FullSumState(ring.hilbert, **MODELS[kind]())
    state = projdsl.project(bare, "scaled(start=0.5)", scaled=create_scaled_stage)
    np.testing.assert_allclose(state.log_value(ring.basis), 0.5 * bare.log_value(ring.basis))


def test_neuralqx_2_object_raises_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "neuralqx", SimpleNamespace(__version__="2.0.0"))
    state = type("MCState", (), {"__module__": "neuralqx.vqs", "sampler": None})()
    with pytest.raises(projdsl.SpecError, match=r"(?s)neuraLQX 2.0.0.*'neuralqx<2'"):
        projdsl.project(state, "novac")


def test_subclass_of_a_state_keeps_its_class(ring, table, random_vector):
    class LabelledState(nk.vqs.FullSumState):
        label = "custom"

    vector = random_vector(ring.hilbert)
    state = projdsl.project(
        LabelledState(ring.hilbert, **table(ring.hilbert, vector)), ring.spec, G=ring.graph
    )
    assert isinstance(copy.copy(state), LabelledState)
    assert type(projdsl.unwrap(state)) is LabelledState
    np.testing.assert_allclose(state.to_array(normalize=False), ring.projector @ vector, atol=1e-9)
