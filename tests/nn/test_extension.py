"""Steps and models that are defined outside the package."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import oracle
import pytest
from lookup_models import (
    IncrementalLookupModel,
    LookupModel,
    SignedLookupModel,
    build_lookup_model,
    count_evaluations,
)

import projdsl
from projdsl.nn.networks import bind_incremental_network
from projdsl.nn.variables import nest_variables
from projdsl.plan.steps import Step


@dataclass(frozen=True)
class AddReversed(projdsl.NetworkStep):
    """ψ(x) → ψ(x) + weight · ψ(reversed x), with a trainable weight."""

    initial_weight: float = 0.5

    passes = 2
    is_opaque = True

    def describe(self):
        return "adds the reversed configuration"

    def transform_subspace(self, subspace):
        return projdsl.Outcome(subspace.from_space(subspace.space))

    def initialize_parameters(self, subspace):
        return {"weight": self.initial_weight}

    def transform_amplitudes(self, inner, x, context):
        psi = inner(jnp.concatenate([x, x[:, ::-1]])).reshape((2, len(x)))
        log_scale = psi.log.real.max(axis=0)
        first, second = psi.to_linear(log_scale)
        return projdsl.Amplitude(log_scale, first + context.parameters["weight"] * second)


def test_external_step_works_in_project_explain_passes_and_the_sampler(ring, table, random_vector):
    spec, options = "add_reversed(-2) |> translate(k=pi/3)", {"G": ring.graph, "add_reversed": AddReversed}
    pipeline = projdsl.compile(spec, hilbert=ring.hilbert, **options)
    assert pipeline.passes == 12
    assert "adds the reversed configuration" in pipeline.explain()

    bare_vector = random_vector(ring.hilbert) ** 2
    sampler = nk.sampler.MetropolisExchange(ring.hilbert, graph=ring.graph, n_chains=128)
    bare = nk.vqs.MCState(sampler, **table(ring.hilbert, bare_vector), n_samples=8192, seed=0)
    state = projdsl.project(bare, pipeline)
    assert state.passes == 12
    assert state.parameters["base"]["weight"] == -2

    reversal = oracle.build_permutation(ring.hilbert, list(range(5, -1, -1)))
    expected = oracle.build_momentum_projector(ring.hilbert, ring.graph, np.pi / 3) @ (
        bare_vector - 2 * reversal @ bare_vector
    )
    np.testing.assert_allclose(np.exp(state.log_value(ring.basis)), expected, atol=1e-9)
    rows = np.asarray(ring.hilbert.states_to_numbers(state.samples)).ravel()
    probabilities = abs(expected) ** 2 / np.vdot(expected, expected).real
    np.testing.assert_allclose(np.bincount(rows, minlength=20) / len(rows), probabilities, atol=0.02)


def test_step_without_an_evaluation_raises(ring):
    class Unknown(Step):
        passes = 1
        describe = AddReversed.describe
        transform_subspace = AddReversed.transform_subspace

        def get_content(self):
            return ()

    with pytest.raises(TypeError, match="no evaluation is defined for the step class Unknown"):
        model = projdsl.wrap(nk.models.RBM(), "unknown", hilbert=ring.hilbert, unknown=Unknown())
        model.init(jax.random.key(0), ring.basis)


class OverridingModel(IncrementalLookupModel):
    def __call__(self, x):
        return super().__call__(x) + 1


@pytest.mark.parametrize(
    ("model_class", "method", "scale"),
    [(LookupModel, "call", 1), (SignedLookupModel, "signed", 1), (OverridingModel, "call", np.e)],
)
def test_signed_protocol_is_used_unless_call_is_overridden(ring, random_vector, model_class, method, scale):
    vector = random_vector(ring.hilbert)
    network, variables = build_lookup_model(model_class, ring.hilbert, vector)
    model = projdsl.wrap(network, ring.spec, hilbert=ring.hilbert, G=ring.graph)
    log_psi, counts = count_evaluations(model.apply, nest_variables(variables, 2), ring.basis)
    np.testing.assert_allclose(np.exp(log_psi), scale * ring.projector @ vector, atol=1e-9)
    assert counts == {method: 12 * len(ring.basis)}


def test_incremental_protocol_is_ignored_below_an_override():
    class ExtendingModel(IncrementalLookupModel):
        def get_name(self):
            return "extended"

    class RedefiningModel(IncrementalLookupModel):
        def look_up(self, x):
            return 1.0

    assert bind_incremental_network(ExtendingModel((0, 1)), {}) is not None
    assert bind_incremental_network(RedefiningModel((0, 1)), {}) is None
    assert bind_incremental_network(OverridingModel((0, 1)), {}) is None
