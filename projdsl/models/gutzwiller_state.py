"""Monte Carlo energies of a Slater state times a one-parameter Jastrow factor, bare or in a sector.

The state is φ(n) = exp(-α ½ δᵀVδ) det Φ[n], with δ = n - ½ and the Hamiltonian's own V. For the Hubbard
model that is Gutzwiller's factor. Sampling is in NumPy, so that only one small program is compiled.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Complex, Float, Inexact, Int, Int8

from projdsl.models.couplings import Couplings
from projdsl.models.hops import create_hop_table
from projdsl.models.layers import count_preceding_particles
from projdsl.nn.determinant import convert_to_signed_log, multiply_matrices
from projdsl.symmetry.sector import Sector, Terms

type Occupations = Int8[np.ndarray, "batch mode"]

CHAIN_COUNT = 128
"""The number of samples that one sweep gives."""

_TILE_ROWS = 256
_MAX_IMAGE_ROWS = 2**16
_EQUILIBRATION_SWEEPS = 6
_BANDWIDTH_PER_HOPPING = 6
_STABILIZER_PROBE_COUNT = 8
_STABILIZER_TOLERANCE = 1e-2
_MIN_SECTOR_WEIGHT = 1e-3  # relative to that of a state whose images are orthogonal


class Estimate(NamedTuple):
    """A mean with its standard error. The mean is infinite for a state outside the sector."""

    mean: float
    error: float


class _LocalValues(NamedTuple):
    logabs: Float[np.ndarray, "*batch"]
    sign: Inexact[np.ndarray, "*batch"]
    energy: Inexact[np.ndarray, "*batch"]


class GutzwillerState:
    """Markov chains on |φ|², and the α that lowers the bare energy. Results are deterministic.

    Args:
        couplings: The Hamiltonian.
        orbitals: Φ, of which each spin fills the first `couplings.counts[spin]` columns.

    Attributes:
        strength: α.
    """

    def __init__(self, couplings: Couplings, orbitals: Inexact[np.ndarray, "spin site orbital"]) -> None:
        self._couplings, self._orbitals, self._rng = couplings, orbitals, np.random.default_rng(0)
        self._occupations = np.zeros((CHAIN_COUNT, *orbitals.shape[:2]), np.int8)
        self._sites: list[Int[np.ndarray, "chain particle"]] = []
        for spin, count in enumerate(couplings.counts):
            # Pivoting selects rows with a large determinant.
            sites = scipy.linalg.qr(orbitals[spin].T[: max(count, 1)], mode="r", pivoting=True)[1][:count]
            self._sites.append(np.tile(sites, (CHAIN_COUNT, 1)))
            self._occupations[:, spin, sites] = 1
        scale = abs(couplings.interaction).max() + _BANDWIDTH_PER_HOPPING * abs(couplings.bond_hopping).max()
        self.strength = time_step = 1 / (scale or 1)
        for _ in range(_EQUILIBRATION_SWEEPS):
            self.strength += time_step * self._compute_strength_force(self._draw_samples(CHAIN_COUNT))

    def _compute_strength_force(self, samples: Occupations) -> float:
        """Return dα/dτ under evolution in imaginary time τ."""
        deviations = samples - 0.5
        potentials = (deviations @ self._couplings.interaction * deviations).sum(1) / 2
        variance = potentials.var()
        if variance <= np.finfo(np.float32).eps * (potentials**2).mean():
            return 0.0
        return float(
            np.mean((potentials - potentials.mean()) * self._evaluate(samples).energy.real) / variance
        )

    def _draw_samples(self, count: int) -> Occupations:
        """Return at least `count` samples, in order of sweep and then chain."""
        samples = []
        for _ in range(math.ceil(count / CHAIN_COUNT)):
            for spin in np.flatnonzero(self._couplings.counts).tolist():
                self._move_particles(spin)
            samples.append(self._occupations.reshape(CHAIN_COUNT, -1).copy())
        return np.concatenate(samples)

    def _move_particles(self, spin: int) -> None:
        """Draw each particle of `spin` from its distribution given all the others, in turn."""
        sites, chains, site_count = self._sites[spin], np.arange(CHAIN_COUNT), self._couplings.site_count
        rows = self._orbitals[spin, :, : sites.shape[1]]
        interaction = self._couplings.interaction[:, spin * site_count : (spin + 1) * site_count]
        inverses = np.linalg.inv(rows[sites])
        for particle in range(sites.shape[1]):
            self._occupations[chains, spin, sites[:, particle]] = 0
            fields = self.strength * (self._occupations.reshape(CHAIN_COUNT, -1) - 0.5) @ interaction
            column = inverses[:, :, particle].copy()
            weights = abs(column @ rows.T) ** 2 * np.exp(-2 * (fields - fields.min()))
            totals = (weights * (1 - self._occupations[:, spin])).cumsum(1)
            targets = (totals <= self._rng.random((CHAIN_COUNT, 1)) * totals[:, -1:]).sum(1)
            sites[:, particle], self._occupations[chains, spin, targets] = targets, 1
            # Sherman-Morrison, for the columns that later moves read.
            later = inverses[:, :, particle + 1 :]
            ratios = rows[targets][:, None] @ inverses[:, :, particle:]
            later -= column[:, :, None] * (ratios[..., 1:] / ratios[..., :1])

    def _evaluate(self, occupations: np.ndarray) -> _LocalValues:
        """Return φ and Hφ/φ at `occupations[..., mode]`."""
        couplings, rows = self._couplings, occupations.reshape(-1, occupations.shape[-1])
        spins, sources, targets = np.nonzero(couplings.bond_hopping)
        arrays = (
            self._orbitals,
            couplings.hopping[spins, sources, targets],
            np.diagonal(couplings.hopping, axis1=1, axis2=2).real.ravel(),
            couplings.interaction,
            np.asarray(self.strength),
        )
        arguments = [
            jnp.asarray(a.astype(np.complex64 if np.iscomplexobj(a) else np.float32)) for a in arrays
        ]
        bonds = jnp.asarray((spins * couplings.site_count + np.array([sources, targets])).astype(np.int32))
        tiles = np.resize(
            rows.astype(np.int8), (math.ceil(len(rows) / _TILE_ROWS), _TILE_ROWS, rows.shape[1])
        )
        results = [_compute_local_values(couplings.counts, tile, bonds, *arguments) for tile in tiles]
        parts = (np.concatenate(part)[: len(rows)] for part in zip(*jax.device_get(results), strict=True))
        return _LocalValues(*(part.reshape(occupations.shape[:-1]) for part in parts))

    def measure_energy(self, sample_count: int) -> Estimate:
        """Return the energy of φ from about `sample_count` new samples."""
        energies = self._evaluate(self._draw_samples(sample_count)).energy.real
        return _estimate_ratio(energies, np.ones(len(energies)))

    def measure_projected_energy(self, sector: Sector, image_count: int, max_sample_count: int) -> Estimate:
        """Measure the energy of Pφ.

        A random image of a sample has the distribution Σ_g |φ(gσ)|², against which |Pφ|² is bounded.

        Args:
            sector: The range of P, which must commute with the Hamiltonian.
            image_count: The approximate number of evaluations of φ.
            max_sample_count: The limit on the samples, which applies if the projector has few terms.

        Returns:
            The estimate.
        """
        terms = self.find_distinct_terms(sector)
        if terms is None:
            return Estimate(math.inf, 0.0)
        samples = self._draw_samples(min(max_sample_count, max(1, image_count // len(terms))))
        numerators, denominators = [], []
        for batch in np.array_split(
            samples, min(len(samples), 1 + len(samples) * len(terms) // _MAX_IMAGE_ROWS)
        ):
            images = terms.elements.compute_images(batch)
            batch = images[np.arange(len(batch)), self._rng.integers(len(terms), size=len(batch))]
            values = self._evaluate(terms.elements.compute_images(batch))
            amplitudes = values.sign * np.exp(
                values.logabs - values.logabs.max(1, keepdims=True), dtype=float
            )
            amplitudes /= np.linalg.norm(amplitudes, axis=1, keepdims=True)
            summands = amplitudes * terms.compute_coefficients(batch) / abs(terms.weights).max()
            numerators.append((summands.sum(1).conj() * (summands * values.energy).sum(1)).real)
            denominators.append(abs(summands.sum(1)) ** 2)
        weights = np.concatenate(denominators)
        if weights.mean() < _MIN_SECTOR_WEIGHT:
            return Estimate(math.inf, 0.0)
        return _estimate_ratio(np.concatenate(numerators), weights)

    def find_distinct_terms(self, sector: Sector) -> Terms | None:
        """Return one term for each coset of the symmetries of φ, or None if one of those annihilates it."""
        terms = Terms(sector.group.elements, sector.weights)
        if not sector.one_dimensional:
            return terms
        probes = self._occupations.reshape(CHAIN_COUNT, -1)[:_STABILIZER_PROBE_COUNT]
        values = self._evaluate(terms.elements.compute_images(probes))
        phases: Complex[np.ndarray, "probe term"] = values.sign * terms.compute_coefficients(probes)
        phases = phases / phases[:, :1]
        deviations = abs(values.logabs - values.logabs[:, :1]) + abs(phases - phases[0])
        stabilizer = np.flatnonzero(deviations.max(0) < _STABILIZER_TOLERANCE)
        if abs(phases[0, stabilizer] - 1).max() > _STABILIZER_TOLERANCE:
            return None
        characters = sector.weights[stabilizer].conj() * len(terms)
        rows = np.unique(sector.group.decompose_cosets(stabilizer.tolist(), characters)[0])
        return Terms(terms.elements[rows], terms.weights[rows])


def _estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    """Return Σ numerators / Σ denominators, with an error from the spread between the chains."""
    numerators, denominators = (a.reshape(-1, CHAIN_COUNT).sum(0, float) for a in (numerators, denominators))
    mean = numerators.sum() / denominators.sum()
    return Estimate(float(mean), float(np.linalg.norm(numerators - mean * denominators) / denominators.sum()))


@functools.partial(jax.jit, static_argnums=0)
def _compute_local_values(
    counts: tuple[int, ...],
    n: Int8[Array, "batch mode"],
    bonds: Int[Array, "2 bond"],
    orbitals: Inexact[Array, "spin site orbital"],
    hoppings: Inexact[Array, " bond"],
    potentials: Float[Array, " mode"],
    interaction: Float[Array, "mode mode"],
    strength: Float[Array, ""],
) -> tuple[Array, Array, Array]:
    """Return log |φ|, φ/|φ| and Hφ/φ. Where φ vanishes, their product is still Hφ."""
    blocks, (sources, targets) = n.reshape(len(n), len(counts), -1), bonds
    table = create_hop_table(orbitals, counts, blocks)
    sign, logabsdet = convert_to_signed_log(table.mantissas.prod(-1), table.exponents.sum(-1))
    occupations = n.astype(np.float32)
    fields = multiply_matrices(occupations - 0.5, interaction)
    indices = (
        targets * table.ratios.shape[-1] + count_preceding_particles(blocks).reshape(n.shape)[:, sources]
    )
    ratios = jnp.take_along_axis(table.ratios.reshape(len(n), -1), indices, axis=1, mode="clip")
    ratios *= jnp.exp(strength * (fields[:, sources] - fields[:, targets] + interaction[sources, targets]))
    kinetic = jnp.where(n[:, sources] > n[:, targets], hoppings * ratios, 0).sum(1)
    diagonal = (occupations * (potentials + fields / 2 + interaction.sum(0) / 4)).sum(1)
    return logabsdet - strength / 2 * (fields * (occupations - 0.5)).sum(1), sign, kinetic + diagonal
