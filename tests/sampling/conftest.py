import netket as nk
import numpy as np
import pytest
from scipy import stats

import projdsl

MIN_BIN_COUNT = 10


class Distribution:
    """The exact distribution |ψ|^power of a dense vector."""

    def __init__(self, hilbert, psi, power=2):
        weights = np.where(abs(psi) > 1e-12 * abs(psi).max(), abs(psi) ** power, 0)
        self.hilbert, self.probabilities = hilbert, weights / weights.sum()

    def draw_samples(self, count, seed=0):
        indices = np.random.default_rng(seed).choice(len(self.probabilities), count, p=self.probabilities)
        return self.hilbert.all_states()[indices]

    def get_indices(self, samples):
        """Return the row of each sample in `all_states`. A sample outside the space raises KeyError."""
        rows = {state.tobytes(): row for row, state in enumerate(np.asarray(self.hilbert.all_states()))}
        samples = np.asarray(samples)
        flat = samples.reshape(-1, self.hilbert.size)
        return np.reshape([rows[sample.tobytes()] for sample in flat], samples.shape[:-1])

    def assert_matches(self, samples):
        """Assert that no sample is on a zero, and that the last sample of each chain passes a χ² test."""
        indices = self.get_indices(samples).reshape(len(samples), -1)
        assert (self.probabilities[indices] > 0).all()
        order = np.argsort(self.probabilities)
        expected = len(indices) * self.probabilities[order]
        counts = np.bincount(indices[:, -1], minlength=len(order))[order]
        bins = np.unique(np.cumsum(expected) // MIN_BIN_COUNT, return_inverse=True)[1]
        bins = np.maximum(bins, 1) - 1
        assert stats.chisquare(np.bincount(bins, counts), np.bincount(bins, expected)).pvalue > 1e-3
        return indices


@pytest.fixture(scope="session")
def distribution():
    return Distribution


@pytest.fixture(scope="session")
def peaked_vector():
    def draw_vector(hilbert, seed=0):
        """Return a vector whose probabilities span about six orders of magnitude."""
        return np.exp(np.random.default_rng(seed).normal(size=(hilbert.n_states, 2)) @ [1.5, 2j])

    return draw_vector


@pytest.fixture
def projected_state(table):
    def build_state(sampler, psi, spec, **options):
        network = table(sampler.hilbert, psi)
        state = nk.vqs.MCState(sampler, **network, n_samples=sampler.n_chains, seed=0, sampler_seed=0)
        return projdsl.project(state, spec, **options)

    return build_state
