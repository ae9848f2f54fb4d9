"""Observables as local estimators on NumPy arrays, and their reduction by a sector's symmetries.

The local value of an operator O at x is Σ_y ⟨x|O|y⟩ ψ(y)/ψ(x). Its mean over |ψ|² is ⟨O⟩ for any O, also
for one that leaves the sector of ψ.
"""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Inexact, Int

from projdsl.symmetry.action import Action
from projdsl.symmetry.sector import Sector
from projdsl.symmetry.space import Space

type Levels = Int[np.ndarray, "batch mode"]
type SiteMatrix = Inexact[np.ndarray, "site site"]
type RatioFunction = Callable[[Int[np.ndarray, " row"], Levels], Inexact[np.ndarray, " row"]]
"""Maps indices into a batch, and one configuration y for each, to ψ(y)/ψ(x[index])."""

_MAX_MOMENTA_PER_SITE = 4
_PHASE_DECIMALS = 5


class LocalEstimator(ABC):
    """The local values of an array of operators. Equal estimators are evaluated only once."""

    @abstractmethod
    def compute_local_values(self, levels: Levels, compute_ratios: RatioFunction) -> np.ndarray:
        """The local values at `levels`, with the batch as the first axis."""

    def symmetrize(self, values: np.ndarray, sector: Sector) -> np.ndarray:
        """Average `values` over the entries whose expectation values are equal throughout `sector`."""
        return values


@dataclass(frozen=True, eq=False)
class Observable:
    """A linear function of an estimator's values."""

    estimator: LocalEstimator
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    """The linear function. It keeps the first axis."""
    momenta: Float[np.ndarray, "momentum dimension"] | None = None
    """For a structure factor, the momentum of each entry."""


@dataclass(frozen=True, eq=False)
class OperatorArray(LocalEstimator):
    """An array of discrete NetKet operators, with `operators` in row-major order."""

    space: Space
    operators: tuple[Any, ...]
    shape: tuple[int, ...]
    is_real: bool = False
    """Whether to drop the imaginary parts, whose mean is zero for Hermitian operators."""

    def compute_local_values(self, levels: Levels, compute_ratios: RatioFunction) -> np.ndarray:
        x = self.space.to_values(levels).astype(self.space.dtype)
        values = np.zeros((len(levels), len(self.operators)), complex)
        for column, operator in enumerate(self.operators):
            connected, elements = map(np.asarray, operator.get_conn_padded(x))
            rows, terms = np.nonzero(elements)
            ratios = compute_ratios(rows, self.space.to_levels(connected[rows, terms]))
            np.add.at(values[:, column], rows, elements[rows, terms] * ratios)
        return (values.real if self.is_real else values).reshape(len(levels), *self.shape)


@dataclass(frozen=True)
class Correlator(LocalEstimator):
    """A real symmetric matrix of two-site correlations."""

    space: Space

    def symmetrize(self, values: np.ndarray, sector: Sector) -> np.ndarray:
        site_count = self.space.n_sites
        # Only an element that acts on the sector as a number leaves each of its states invariant.
        magnitudes = np.abs(sector.weights)
        elements = sector.group.elements[np.flatnonzero(np.isclose(magnitudes / magnitudes.max(), 1))]
        images = elements.perm.reshape(len(elements), -1, site_count)
        sites, species = images % site_count, images // site_count
        is_uniform = (sites == sites[:, :1]).all(axis=(1, 2)) & (species == species[..., :1]).all(axis=(1, 2))
        is_covariant = is_uniform & ~elements.has_angles & self._are_flips_allowed(elements)
        labels = np.arange(site_count**2)
        for permutation in sites[is_covariant, 0]:
            if self._is_covariant(permutation):
                labels = np.minimum(labels, (permutation[:, None] * site_count + permutation).ravel())
        orbit_sums = np.array([np.bincount(labels, matrix.ravel()) for matrix in values])
        return (orbit_sums[:, labels] / np.bincount(labels)[labels]).reshape(values.shape)

    def _are_flips_allowed(self, elements: Action) -> Bool[np.ndarray, " element"]:
        """Whether each element's flips of local states leave the correlations unchanged."""
        return np.ones(len(elements), bool) if elements.flip is None else ~elements.flip.any(axis=1)

    def _is_covariant(self, permutation: Int[np.ndarray, " site"]) -> bool:
        """Whether `permutation` maps the operator of each pair of sites to that of their images."""
        return True


@dataclass(frozen=True)
class ChargeCorrelator(Correlator):
    """n_i n_j, or with `is_centered` the same for the deviations of n from its mean over the sites."""

    is_centered: bool = False

    def compute_local_values(self, levels: Levels, compute_ratios: RatioFunction) -> np.ndarray:
        charges = levels.reshape(len(levels), -1, self.space.n_sites).sum(axis=1, dtype=float)
        if self.is_centered:
            charges -= charges.mean(axis=1, keepdims=True)
        return charges[:, :, None] * charges[:, None]


@dataclass(frozen=True)
class DoubleOccupancy(LocalEstimator):
    """The mean over sites of n↑ n↓."""

    def compute_local_values(self, levels: Levels, compute_ratios: RatioFunction) -> np.ndarray:
        down, up = np.split(levels, 2, axis=1)
        return (down * up).mean(axis=1)


@dataclass(frozen=True)
class SpinCorrelator(Correlator):
    """S_i · S_j, for spins of any size or for spin-1/2 fermions."""

    def compute_local_values(self, levels: Levels, compute_ratios: RatioFunction) -> np.ndarray:
        space, sites = self.space, np.arange(self.space.n_sites)
        if space.fermionic:
            down, up = np.split(levels, 2, axis=1)
            sz = (up - down) / 2
            casimir, lowering, raising = 3 * sz**2, 1.0 * (sz > 0), 1.0 * (sz < 0)
        else:
            spin, sz = space.top / 2, space.top / 2 - levels
            casimir = np.full(sz.shape, spin * (spin + 1))
            lowering, raising = np.sqrt(casimir - sz * (sz - 1)), np.sqrt(casimir - sz * (sz + 1))
        values = lowering[:, :, None] * raising[:, None] / 2  # the elements of S⁻_i S⁺_j / 2
        values[:, sites, sites] = 0
        rows, first, second = np.nonzero(values)
        targets, signs = self._exchange_spins(levels[rows], first, second)
        values[rows, first, second] *= signs * compute_ratios(rows, targets).real
        values = values + values.transpose(0, 2, 1) + sz[:, :, None] * sz[:, None]
        values[:, sites, sites] = casimir
        return values

    def _exchange_spins(self, levels: Levels, first: np.ndarray, second: np.ndarray) -> tuple[Levels, Any]:
        """Lower the spin at `first` and raise that at `second`, in place. Also return the fermion signs."""
        if self.space.fermionic:
            up = self.space.n_sites
            return levels, _toggle_fermion_modes(levels, second, second + up, first + up, first)
        rows = np.arange(len(levels))
        levels[rows, first] += 1
        levels[rows, second] -= 1
        return levels, 1

    def _are_flips_allowed(self, elements: Action) -> Bool[np.ndarray, " element"]:
        is_allowed = super()._are_flips_allowed(elements)
        if elements.flip is None or self.space.fermionic:
            return is_allowed
        return is_allowed | elements.flip.all(axis=1)  # a global spin rotation


@dataclass(frozen=True, eq=False)
class PairCorrelator(Correlator):
    """The Hermitian part of Δ†_i Δ_j, with Δ_i = Σ_k form_factor[i, k] (c_i↑ c_k↓ − c_i↓ c_k↑)."""

    form_factor: SiteMatrix

    __eq__, __hash__ = object.__eq__, object.__hash__

    def compute_local_values(self, levels: Levels, compute_ratios: RatioFunction) -> np.ndarray:
        site_count = self.space.n_sites
        # Δ_i = Σ_p coefficients[i, p] c_{up_sites[p]}↑ c_{down_sites[p]}↓
        up_sites, down_sites = np.nonzero(np.abs(self.form_factor) + np.abs(self.form_factor.T))
        pairs, up_modes = np.arange(len(up_sites)), up_sites + site_count
        coefficients = np.zeros((site_count, len(pairs)))
        coefficients[up_sites, pairs] += self.form_factor[up_sites, down_sites]
        coefficients[down_sites, pairs] += self.form_factor[down_sites, up_sites]

        is_allowed = ((levels[:, up_modes] == 1) & (levels[:, down_sites] == 1))[:, None]
        for modes in (up_modes, down_sites):  # a mode can be filled if it is empty or has just been emptied
            is_allowed = is_allowed & ((levels[:, modes] == 0)[:, :, None] | (modes[:, None] == modes))
        rows, created, removed = np.nonzero(is_allowed)
        targets = levels[rows]
        modes_in_order = down_sites[removed], up_modes[removed], up_modes[created], down_sites[created]
        signs = _toggle_fermion_modes(targets, *modes_in_order)
        pair_values = np.zeros(is_allowed.shape)
        pair_values[rows, created, removed] = signs * compute_ratios(rows, targets).real
        values = coefficients @ pair_values @ coefficients.T
        return (values + values.transpose(0, 2, 1)) / 2

    def _is_covariant(self, permutation: Int[np.ndarray, " site"]) -> bool:
        permuted = self.form_factor[np.ix_(permutation, permutation)]
        return any(np.allclose(permuted, sign * self.form_factor) for sign in (1, -1))


def _toggle_fermion_modes(levels: Levels, *modes: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
    """Create or annihilate a fermion in each of `modes` in turn, in place, and return the product's signs."""
    rows, crossings = np.arange(len(levels)), np.zeros(len(levels), int)
    for mode in modes:
        crossings += np.sum(levels, axis=1, where=np.arange(levels.shape[1]) < mode[:, None])
        levels[rows, mode] ^= 1
    return 1 - 2 * (crossings % 2)


def list_momenta(
    positions: Float[np.ndarray, "site dimension"], periods: Float[np.ndarray, "dimension dimension"]
) -> Float[np.ndarray, "momentum dimension"]:
    """The momenta that `periods` allow, shortest first, without any two that `positions` cannot tell apart.

    With several sites in a cell they extend beyond the first Brillouin zone.
    """
    reciprocal_basis = 2 * np.pi * np.linalg.inv(periods).T
    increments = np.concatenate([np.eye(len(periods), dtype=int), -np.eye(len(periods), dtype=int)])
    momenta: dict[bytes, np.ndarray] = {}
    queue: list[tuple[float, list[float], list[int]]] = [(0.0, [], [0] * len(periods))]
    while queue and len(momenta) < _MAX_MOMENTA_PER_SITE * len(positions):
        indices = heapq.heappop(queue)[-1]
        momentum = np.array(indices) @ reciprocal_basis
        phases = np.exp(1j * (positions - positions[0]) @ momentum).round(_PHASE_DECIMALS) + 0.0
        if momenta.setdefault(phases.tobytes(), momentum) is momentum:
            for neighbor in indices + increments:
                # Among equivalent momenta of equal length, (π, π) precedes (−π, π).
                vector = (neighbor @ reciprocal_basis).round(9)
                heapq.heappush(queue, (round(vector @ vector, 6), list(-vector), neighbor.tolist()))
    return np.array(list(momenta.values())) + 0.0
