"""Blurred samples, against the probabilities of dense vectors."""

import flax.linen as nn
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

from projdsl.runs.blurring import blur_samples

pytestmark = pytest.mark.slow


class FirstSiteIsUp(nk.hilbert.constraint.DiscreteHilbertConstraint):
    def __call__(self, x):
        return x[..., 0] > 0

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return isinstance(other, FirstSiteIsUp)


class Lookup(nn.Module):
    """One amplitude for each state of `hilbert`. Other configurations get that of the first state."""

    hilbert: nk.hilbert.DiscreteHilbert
    states: nk.utils.HashableArray

    @nn.compact
    def __call__(self, x):
        logs = self.param("logs", nn.initializers.zeros, (self.hilbert.n_states,), complex)
        return logs[(x[..., None, :] == jnp.asarray(self.states.wrapped)).all(axis=-1).argmax(axis=-1)]


@pytest.mark.parametrize(
    "hilbert",
    [
        nk.hilbert.Spin(1 / 2, 6, total_sz=0),
        nk.hilbert.Spin(1 / 2, 4, constraint=FirstSiteIsUp()),
        nk.hilbert.SpinOrbitalFermions(3, s=1 / 2, n_fermions_per_spin=(2, 1)),
        nk.hilbert.Fock(2, 2) * nk.hilbert.Spin(1 / 2, 2),
    ],
    ids=["fixed_sz", "custom_constraint", "fermions", "tensor_product"],
)
def test_weighted_samples_represent_every_probability_even_near_a_node(hilbert, random_vector):
    states, psi = np.asarray(hilbert.all_states()), random_vector(hilbert)
    node_index = 2
    psi[node_index] *= 1e-3
    model = Lookup(hilbert, nk.utils.HashableArray(states))
    variables = {"params": {"logs": np.log(psi)}}
    state = nk.vqs.MCState(
        nk.sampler.ExactSampler(hilbert), model, variables=variables, n_samples=2**16, seed=0, sampler_seed=0
    )
    weights = blur_samples(state, 0.25, seed=0)
    is_match = (np.asarray(state.samples).reshape(-1, 1, hilbert.size) == states).all(axis=-1)
    assert is_match.any(axis=1).all()
    actual, expected = np.asarray(weights) @ is_match, abs(psi) ** 2 / np.vdot(psi, psi).real
    np.testing.assert_allclose(np.delete(actual, node_index), np.delete(expected, node_index), rtol=0.3)
    # A swap that the constraint forbids leaves its share of the node to the chains, which miss it.
    min_fraction = 0.4 if isinstance(getattr(hilbert, "constraint", None), FirstSiteIsUp) else 0.7
    assert min_fraction < actual[node_index] / expected[node_index] < 1.3
