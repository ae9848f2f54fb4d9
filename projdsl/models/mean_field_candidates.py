"""Distinct Hartree-Fock solutions, from striped, twisted and random densities at several interactions."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Inexact
from scipy.sparse.csgraph import shortest_path

from projdsl.models.couplings import Couplings
from projdsl.models.mean_field import (
    ENERGY_DECIMALS,
    compute_densities,
    draw_densities,
    relax_densities,
)
from projdsl.symmetry.geometry import Geometry

_INTERACTION_FACTORS = (0.5, 0.375, 0.25)  # each continues from the solutions of the one before
_SCREENING_ITERATIONS = 4
_RELAXATION_ITERATIONS = 25
_TWIST_ANGLES = (np.pi / 2, np.pi)
_TWIST_OFFSET = 0.1
_MIN_NODE_WEIGHT = 1e-9


class Candidate(NamedTuple):
    """A Slater state, with a description of its origin for the run's notes."""

    description: str
    orbitals: Inexact[np.ndarray, "spin site orbital"]


class _Seed(NamedTuple):
    description: str
    density: Inexact[np.ndarray, "spin site site"]


def list_candidates(couplings: Couplings, geometry: Geometry | None, seed_count: int) -> list[Candidate]:
    """Find Slater states with different orders and shell fillings. The result is deterministic.

    Args:
        couplings: The Hamiltonian. The orbitals are complex if its hopping matrix is.
        geometry: The lattice. Without one, all initial densities are random.
        seed_count: The maximum number of initial densities of each kind: striped, twisted and random.

    Returns:
        Candidates with distinct mean-field energies, and `max(couplings.counts)` orbitals for each spin.
    """
    rng, seeds = np.random.default_rng(0), []
    if geometry is not None:
        seeds += _screen_seeds(couplings, list(_generate_stripes(couplings, geometry)), seed_count)
    seeds += [_Seed("random densities", density) for density in draw_densities(couplings, seed_count, rng)]
    densities = np.array([seed.density for seed in seeds])
    candidates: dict[float, Candidate] = {}
    for factor in _INTERACTION_FACTORS:
        solutions = relax_densities(couplings, factor, densities, _RELAXATION_ITERATIONS)
        densities = solutions.densities
        for seed, energy, orbitals in zip(seeds, solutions.energies, solutions.orbitals, strict=True):
            description = f"{seed.description} at {factor:g} of the interaction"
            candidate = Candidate(description, orbitals[..., : max(couplings.counts)])
            candidates.setdefault(_round_energy(couplings, energy), candidate)
    twists = [] if geometry is None else list(_generate_twists(couplings, geometry, rng))
    return [*candidates.values(), *twists[:seed_count]]


def _round_energy(couplings: Couplings, energy: float) -> float:
    scale = abs(couplings.hopping).max() + abs(couplings.interaction).max()
    return round(energy / (scale or 1), ENERGY_DECIMALS - 1)


def _screen_seeds(couplings: Couplings, seeds: list[_Seed], count: int) -> list[_Seed]:
    """Keep the `count` seeds whose energies are lowest, and distinct, after a few iterations."""
    distinct: dict[float, _Seed] = {}
    for seed in seeds:
        solution = relax_densities(
            couplings, _INTERACTION_FACTORS[0], seed.density[None], _SCREENING_ITERATIONS
        )
        distinct.setdefault(_round_energy(couplings, solution.energies[0]), seed)
    return [distinct[energy] for energy in sorted(distinct)[:count]]


def _list_directions(dimension: int) -> list[tuple[int, ...]]:
    """Return the axes and the diagonals, each with one of its two signs."""
    vectors = itertools.product((0, 1, -1), repeat=dimension)
    return [vector for vector in vectors if vector > (0,) * dimension]


def _find_staggering(couplings: Couplings, geometry: Geometry) -> Float[np.ndarray, " site"] | None:
    """Return ±1 on the two sublattices of the shortest bonds, or None if those are not bipartite."""
    edges = geometry.edges[geometry.edges[:, 2] == geometry.edges[:, 2].min(initial=0), :2]
    adjacency = np.zeros((couplings.site_count,) * 2)
    adjacency[*edges.T] = 1
    distances = shortest_path(adjacency, directed=False, unweighted=True, indices=0)
    signs = (-1.0) ** np.nan_to_num(distances, posinf=0)
    return signs if np.all(signs[edges].prod(1) < 0) else None


def _generate_stripes(couplings: Couplings, geometry: Geometry) -> Iterator[_Seed]:
    """Yield site- and bond-centred stripes for each direction and each period that fits the cluster."""
    staggering = _find_staggering(couplings, geometry)
    background = np.ones(couplings.site_count) if staggering is None else staggering
    yield _Seed("uniform order", _build_density(couplings, background, np.ones(couplings.site_count)))
    coordinates = (geometry.positions - geometry.positions[0]) @ np.linalg.inv(geometry.basis)
    for direction in _list_directions(geometry.ndim):
        length = np.gcd.reduce(geometry.periods @ direction)
        for stripe_count, offset in itertools.product(range(1, length + 1), (0, 0.5)):
            envelope = np.cos(np.pi * stripe_count / length * (coordinates @ direction + offset))
            name = f"stripes of period {length / stripe_count:.3g} along {list(direction)}"
            yield _Seed(f"antiphase {name}", _build_density(couplings, background, envelope))
            yield _Seed(f"in-phase {name}", _build_density(couplings, background, abs(envelope)))


def _build_density(couplings: Couplings, background: np.ndarray, envelope: np.ndarray) -> np.ndarray:
    """Return densities with the order `background * envelope`, and the carriers at the envelope's nodes."""
    fillings = np.reshape(couplings.counts, (-1, 1)) / couplings.site_count
    nodes = 1 - envelope**2
    carriers = nodes / nodes.mean() if nodes.mean() > _MIN_NODE_WEIGHT else 1
    charge = np.clip(0.5 + (fillings - 0.5) * carriers, 0, 1)
    # A repulsion orders the spins, and an attraction orders the charge.
    spin_signs = (-1 if couplings.interaction.sum() > 0 else 1) ** np.arange(len(fillings))[:, None]
    occupations = charge + np.minimum(charge, 1 - charge) * spin_signs * background * envelope
    return occupations[..., None] * np.eye(couplings.site_count)


def _generate_twists(
    couplings: Couplings, geometry: Geometry, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Yield distinct Fermi seas under twisted boundaries, which select the momenta in an open shell.

    They are not relaxed, since their uniform mean field would leave the shell degenerate.
    """
    fractions = geometry.positions @ np.linalg.inv(geometry.period_vectors)
    displacements = fractions[:, None] - fractions
    displacements = (displacements - np.rint(displacements)) * geometry.periodic
    directions = [vector for vector in _list_directions(geometry.ndim) if np.any(vector * geometry.periodic)]
    found: list[np.ndarray] = []
    for angle, direction, spin_sign in itertools.product(_TWIST_ANGLES, directions, (1, -1)):
        # A generic offset lifts the degeneracies that a twist along a symmetry axis leaves.
        twist = angle * (direction + _TWIST_OFFSET * rng.normal(size=geometry.ndim))
        signs = spin_sign ** np.arange(len(couplings.counts))[:, None, None]
        hopping = couplings.hopping * np.exp(1j * signs * (displacements @ twist))
        density = compute_densities(np.linalg.eigh(hopping)[1], couplings.counts)
        if any(np.allclose(density, other) for other in found):
            continue
        found.append(density)
        # Real orbitals are the standing waves with the largest weight in the Fermi sea.
        orbitals = np.linalg.eigh(-density if np.iscomplexobj(couplings.hopping) else -density.real)[1]
        description = f"the Fermi sea with a twist of {angle / np.pi:g}π along {list(direction)}"
        yield Candidate(description, orbitals[..., : max(couplings.counts)])
