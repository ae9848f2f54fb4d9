"""Unrestricted Hartree-Fock orbitals for any lattice Hamiltonian with hopping and density interactions."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Inexact
from netket.operator import DiscreteOperator

from projdsl.models.couplings import Couplings, estimate_couplings

type Densities = Inexact[np.ndarray, "solution spin site site"]
"""One-body density matrices."""

ENERGY_DECIMALS = 6
"""Solutions whose energies agree to this many decimals tie, and the first one is kept."""

_INITIAL_DENSITY_COUNT = 8
_MAX_ITERATIONS = 150
_MIXING = 0.4  # weight of the new density matrix in each iteration
_DENSITY_TOLERANCE = 1e-6


class Solutions(NamedTuple):
    """Slater states with their mean-field energies. The orbitals are in order of increasing energy."""

    energies: Float[np.ndarray, " solution"]
    orbitals: Inexact[np.ndarray, "solution spin site orbital"]
    densities: Densities


def hartree_fock(hamiltonian: DiscreteOperator, *, interaction: float = 0.5, seed: int = 0) -> np.ndarray:
    """Find the self-consistent solution of lowest energy from several random initial densities.

    Args:
        hamiltonian: An operator on fermions with a fixed particle number for each spin.
        interaction: The factor on the density interactions. A Jastrow factor accounts for part of them,
            and the full strength gives more order than training can remove.
        seed: The seed of the initial densities.

    Returns:
        The orbitals `[spin, site, orbital]`, in order of increasing energy.
    """
    couplings = estimate_couplings(hamiltonian)
    densities = draw_densities(couplings, _INITIAL_DENSITY_COUNT, np.random.default_rng(seed))
    solutions = relax_densities(couplings, interaction, densities, _MAX_ITERATIONS)
    return solutions.orbitals[np.argmin(solutions.energies.round(ENERGY_DECIMALS))]


def draw_densities(couplings: Couplings, count: int, rng: np.random.Generator) -> Densities:
    """Return `count` diagonal density matrices with uniform random entries."""
    return rng.random((count, *couplings.hopping.shape[:2], 1)) * np.eye(couplings.site_count)


def compute_densities(orbitals: np.ndarray, counts: tuple[int, ...]) -> Densities:
    """Return the density matrices with the first `counts[spin]` of `orbitals[..., spin, site, orbital]`."""
    filled = orbitals * (np.arange(orbitals.shape[-1]) < np.reshape(counts, (-1, 1, 1)))
    return filled @ filled.conj().mT


def relax_densities(
    couplings: Couplings, interaction: float, densities: Densities, max_iterations: int
) -> Solutions:
    """Iterate the Hartree-Fock equations from each of `densities`.

    Args:
        couplings: The Hamiltonian.
        interaction: The factor on its density interactions.
        densities: The initial density matrices.
        max_iterations: The limit for solutions that do not converge, as in an open shell.

    Returns:
        The last Slater state of each iteration.
    """
    hopping, exchange = couplings.hopping, couplings.same_spin_interaction

    def compute_mean_field(densities: Densities) -> np.ndarray:
        occupations = np.diagonal(densities, axis1=2, axis2=3).real
        hartree = occupations.reshape(len(densities), -1) @ couplings.interaction
        diagonal = hartree.reshape(*occupations.shape, 1) * np.eye(couplings.site_count)
        return interaction * (diagonal - exchange * densities)

    densities = densities.astype(np.result_type(densities, hopping))
    orbitals, active = np.empty_like(densities), np.arange(len(densities))
    for _ in range(max_iterations):
        orbitals[active] = np.linalg.eigh(hopping + compute_mean_field(densities[active]))[1]
        differences = compute_densities(orbitals[active], couplings.counts) - densities[active]
        densities[active] += _MIXING * differences
        active = active[abs(differences).max((1, 2, 3)) > _DENSITY_TOLERANCE]
        if not len(active):
            break
    densities = compute_densities(orbitals, couplings.counts)
    energies = (densities.conj() * (hopping + compute_mean_field(densities) / 2)).sum((1, 2, 3)).real
    return Solutions(energies, orbitals, densities)
