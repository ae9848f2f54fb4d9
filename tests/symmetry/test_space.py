"""Membership in a Hilbert space, against NetKet's list of states."""

import itertools

import jax
import netket as nk
import numpy as np
import pytest

from projdsl.symmetry.space import Space


class EqualEnds(nk.hilbert.constraint.DiscreteHilbertConstraint):
    def __call__(self, x):
        return x[..., 0] == x[..., -1]

    def __hash__(self):
        return hash(type(self))

    def __eq__(self, other):
        return type(other) is type(self)


class EqualEndsCallback(EqualEnds):
    def __call__(self, x):
        shape = jax.ShapeDtypeStruct(x.shape[:-1], bool)
        return jax.pure_callback(super().__call__, shape, x, vmap_method="expand_dims")


@pytest.mark.parametrize(
    "hilbert",
    [
        nk.hilbert.Spin(1 / 2, 4, total_sz=1),
        nk.hilbert.Spin(1 / 2, 4, constraint=EqualEnds()),
        nk.hilbert.Fock(1, 4, constraint=EqualEndsCallback()),
    ],
)
def test_contains_matches_netket_on_numpy_and_traced_arrays(hilbert):
    space = Space.from_hilbert(hilbert)
    levels = np.array(list(itertools.product(range(-1, 3), repeat=4))).reshape(2, -1, 4)
    states = np.asarray(hilbert.all_states())
    expected = (space.to_values(levels)[..., None, :] == states).all(axis=-1).any(axis=-1)
    traced, constant = jax.jit(lambda x: (space.contains(x), space.contains(levels)))(levels)
    for actual in (space.contains(levels), traced, constant):
        np.testing.assert_array_equal(actual, expected)


def test_tensor_product_basis_is_listed_in_netket_order_under_jit():
    hilbert = nk.hilbert.Fock(2, 2) * nk.hilbert.Spin(1 / 2, 2, total_sz=0)
    space, expected = Space.from_hilbert(hilbert), np.asarray(hilbert.all_states())
    np.testing.assert_array_equal(jax.jit(space.list_basis_values)(), expected)
    assert space.contains(space.to_levels(expected)).all() and len(space.list_configurations(100)) == 18
