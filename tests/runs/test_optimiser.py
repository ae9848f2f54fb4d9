"""The scales and the shift of the update rule."""

import jax.numpy as jnp
import numpy as np
import pytest

from projdsl.runs.optimiser import apply_update, create_optimiser_state, derive_regularization


def test_parameters_with_noisier_updates_get_smaller_scales():
    rng, parameters = np.random.default_rng(0), jnp.zeros(2)
    state = create_optimiser_state(parameters)
    for noise in rng.normal(size=30):
        parameters, state, _ = apply_update(parameters, state, noise * np.array([1.0, 4.0]), 0.1, 1.0)
    scales = derive_regularization(state, jnp.zeros(4), None, 1.0, 0.8, None).scales
    assert scales[0] / scales[1] == pytest.approx(2, rel=1e-3)


def test_shift_follows_the_weighted_variance_unless_it_is_given():
    state, weights = create_optimiser_state(jnp.zeros(2)), np.array([0.5, 0.5, 0.0])

    def get_shift(deviation, move_energy, diag_shift=None):
        losses = np.array([deviation, -deviation, 1e3])
        regularization = derive_regularization(state, losses, weights, move_energy, 0.8, diag_shift)
        return float(regularization.compute_shift(300.0, 3))

    floor = get_shift(0, 10)
    assert get_shift(0.2, 10) - floor == pytest.approx(4 * (get_shift(0.1, 10) - floor))
    assert get_shift(2, 100) == pytest.approx(get_shift(0.2, 10))
    assert get_shift(0.2, 10) > 100 * floor > 0
    assert get_shift(0.2, 10, diag_shift=0.25) == 0.25
