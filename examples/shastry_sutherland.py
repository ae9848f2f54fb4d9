"""A plugin that defines the Shastry-Sutherland model, for examples/shastry_sutherland.toml."""

import flax.linen as nn
import jax.numpy as jnp
import netket as nk

import projdsl

SQUARE_BOND, DIMER_BOND = 0, 1  # edge colours


@projdsl.lattice
def dimer_square(length: int = 2, width: int = 2) -> nk.graph.Lattice:
    """A square torus of `length` × `width` cells, each with four sites and two orthogonal dimers."""
    # Each edge is (source site, target site, displacement, colour), with the sites numbered within a cell.
    edges = [(site, site ^ 1, [1, 0], SQUARE_BOND) for site in range(4)]
    edges += [(site, site ^ 2, [0, 1], SQUARE_BOND) for site in range(4)]
    edges += [(0, 3, [1, 1], DIMER_BOND), (2, 1, [-1, 1], DIMER_BOND)]
    offsets = [[0, 0], [1, 0], [0, 1], [1, 1]]
    return nk.graph.Lattice([[2, 0], [0, 2]], [length, width], site_offsets=offsets, custom_edges=edges)


@projdsl.hamiltonian
def shastry_sutherland(system, J: float = 0.5, J_dimer: float = 1.0) -> nk.operator.LocalOperator:
    """J S·S on square bonds and J_dimer S·S on dimers. Singlet dimers have −3/8 J_dimer per site."""
    couplings = [J / 4, J_dimer / 4]  # NetKet's operator is in Pauli units
    return nk.operator.Heisenberg(system.hilbert, system.graph, J=couplings, sign_rule=[False, False])


class ValenceBonds(nn.Module):
    """A Gutzwiller-projected BCS state, with a trainable singlet amplitude for each pair of sites."""

    @nn.compact
    def __call__(self, s):
        site_count = s.shape[-1]
        pairing = self.param("pairing", nn.initializers.normal(1), (site_count, site_count), float)
        down, up = jnp.split(jnp.argsort(s, axis=-1), 2, axis=-1)
        sign, log = jnp.linalg.slogdet((pairing + pairing.T)[up[..., :, None], down[..., None, :]])
        # The second term of the phase reorders the fermions by site.
        return log + 1j * jnp.pi * ((sign < 0) + up.sum(axis=-1))


@projdsl.model
def valence_bonds(system) -> nn.Module:
    """Resonating valence bonds from random pair amplitudes, for spins 1/2 at Sz = 0."""
    return ValenceBonds()


@projdsl.observable
def dimer_correlation(system) -> nk.operator.LocalOperator:
    """The mean of S·S over the dimers, which is −3/4 for singlets."""
    return shastry_sutherland(system, J=0, J_dimer=2 / system.hilbert.size)
