"""Projectors as sums over a group, P = Σ_g weight(g) U(g), and their algebra."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from projdsl.symmetry.action import Action
from projdsl.symmetry.group import Group, GroupTooLarge, get_order_limit, require_listable

# Both tolerances are relative to 1/|G|, the scale of a weight.
_NEGLIGIBLE = 1e-9
_WEIGHT_TOLERANCE = 1e-7
_MAX_PRODUCT_GROWTH = 16  # groups whose projectors commute generate little more than their products
_MAX_BATCH_ENTRIES = 2**22


@dataclass(frozen=True, eq=False)
class Terms:
    """(Pψ)(x) = Σ_t conj(weights[t] · exp(2πi turns_t(x))) ψ(t·x). No element has an offset."""

    elements: Action
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def real(self) -> bool:
        """Whether every coefficient is real for every configuration."""
        return self.elements.has_real_angles and np.isrealobj(self.weights)

    @cached_property
    def positive(self) -> bool:
        """Whether every coefficient is positive for every configuration."""
        is_unsigned = not self.elements.fermionic and not self.elements.has_angles.any()
        return is_unsigned and self.real and bool(np.all(self.weights > 0))

    def compute_coefficients(self, levels: np.ndarray) -> np.ndarray:
        """Return the factor of ψ(t·x) in (Pψ)(x), with shape [configuration, term]."""
        return (self.weights * self.elements.compute_phases(levels)).conj()


@dataclass(frozen=True, eq=False)
class Sector:
    """The range of a projector. Its group may contain scalars, such as −1, which `terms` merges."""

    group: Group
    weights: np.ndarray

    @staticmethod
    def from_characters(elements: Action, characters: np.ndarray) -> "Sector":
        """Build the projector (d/n) Σ χ(g)* U(g).

        Args:
            elements: The n elements of a group, the identity among them. Several may have the same action.
            characters: χ(g) for each element. Its largest modulus is the dimension d.

        Returns:
            The sector, which is null if equal actions have cancelling characters.
        """
        dimension = abs(characters).max()
        group = Group.generate_from_elements(elements)
        weights = np.zeros(len(group), complex)
        np.add.at(weights, group.find_indices(elements), dimension / len(elements) * np.conj(characters))
        return Sector(group, weights)._normalize_weights()

    @staticmethod
    def from_eigenvalues(generators: Action, eigenvalues: np.ndarray) -> "Sector":
        """Return the common eigenspace of `generators`, which is null if `eigenvalues` violate a relation."""
        group = Group.generate_from_generators(generators)
        character, violation = group.extend_character(eigenvalues)
        return Sector(group, character.conj() / len(group) * (violation is None))._normalize_weights()

    def _normalize_weights(self) -> "Sector":
        """Average over the scalar elements, so that equal operators have equal weights."""
        rows, scalars = self.group.scalar_elements
        return Sector(self.group, _multiply_by_eigenprojector(self.group, rows, scalars, self.weights))

    @property
    def is_null(self) -> bool:
        """Whether the projector is zero."""
        return bool(abs(self.weights).max() * len(self.group) < _NEGLIGIBLE)

    @cached_property
    def eigenvalues(self) -> np.ndarray | None:
        """The eigenvalue of each generator if the sector is one-dimensional, else None."""
        if abs(self.weights[0] * len(self.group) - 1) > _WEIGHT_TOLERANCE:
            return None
        return self.weights[self.group.generators].conj() * len(self.group)

    @property
    def one_dimensional(self) -> bool:
        """Whether the sector belongs to a one-dimensional irrep."""
        return self.eigenvalues is not None

    @property
    def generators(self) -> Action:
        """The generators of the group."""
        return self.group.elements[self.group.generators]

    @cached_property
    def fingerprint(self) -> bytes:
        """A digest of the elements and the weights."""
        digest = hashlib.sha256(self.group.elements.keys.tobytes())
        digest.update((np.round(self.weights * len(self.group), 9) + 0.0).tobytes())
        return digest.digest()

    @cached_property
    def terms(self) -> Terms:
        """One term for each distinct action of non-zero weight."""
        return self.compute_coset_terms(None)

    def compute_coset_terms(self, known: "Sector | None") -> Terms:
        """Return one term for each coset, for a ψ in `known`, a one-dimensional sector of a subgroup."""
        generators, eigenvalues = self.group.scalar_elements
        if known is not None and known.eigenvalues is not None:
            generators = np.concatenate([generators, self.group.find_indices(known.generators)])
            eigenvalues = np.concatenate([eigenvalues, known.eigenvalues])
        representative, character = self.group.decompose_cosets(generators.tolist(), eigenvalues)
        weights = sum_by_label(representative, self.weights * character)
        rows = np.flatnonzero(abs(weights) * len(self.group) > _NEGLIGIBLE)
        elements = self.group.elements[rows]
        weights = weights[rows] * np.exp(2j * np.pi * elements.offset)
        if np.all(abs(weights.imag) * len(self.group) < _NEGLIGIBLE):
            weights = weights.real
        return Terms(
            Action.create(elements.perm, elements.flip, elements.angle, 0.0, elements.space), weights
        )

    def restrict_to(self, group: Group) -> "Sector | None":
        """Restrict the sector to the elements also in `group`. Return None unless one-dimensional."""
        if not self.one_dimensional:
            return None
        shared = group.find_indices(self.group.elements) >= 0
        if shared.all():
            return self
        return Sector.from_characters(
            self.group.elements[shared], self.weights[shared].conj() * len(self.group)
        )

    def conjugate_by(self, phase: Action) -> "Sector":
        """Return D P D⁻¹ for the diagonal symmetry D = `phase`."""
        if len(self.group) == 1:
            return self
        elements = phase.compose(self.group.elements.compose(phase.invert_phase()))
        return Sector(replace(self.group, elements=elements), self.weights)

    def multiply(self, other: "Sector") -> "Sector | None":
        """Multiply two projectors.

        Args:
            other: A sector of the same Hilbert space.

        Returns:
            The intersection of the sectors, or None if the projectors do not commute.

        Raises:
            GroupTooLarge: If the product of the groups exceeds the limit on the order.
        """
        if len(self.group) == 1 and not self.is_null:
            return other
        return _multiply_sectors(self, other)

    def compute_diagonal(self, levels: np.ndarray) -> np.ndarray:
        """Return ⟨x|P|x⟩ for each row x of `levels`. It is zero where every state of the sector vanishes."""
        elements, weights = self.terms.elements, self.terms.weights
        result = np.zeros(len(levels))
        columns = max(1, _MAX_BATCH_ENTRIES // max(len(levels), elements.size * (1 + elements.size // 32)))
        for start in range(0, len(elements), columns):
            part = elements[start : start + columns]
            fixed = part.is_fixed_point(levels)
            for column in np.flatnonzero(fixed.any(axis=0)):
                rows = fixed[:, column]
                result[rows] += (
                    weights[start + column] * part[column].compute_phases(levels[rows])[:, 0]
                ).real
        return np.where(result > self.zero_threshold, result, 0.0)

    @property
    def zero_threshold(self) -> float:
        """A bound above rounding error and below the smallest non-zero ⟨x|P|x⟩, which is about 1/|G|."""
        return 1e-3 / len(self.group)


@lru_cache(maxsize=16)  # the checks and the optimiser request the same products
def _multiply_sectors(first: Sector, second: Sector) -> Sector | None:
    group = _generate_product_group(first, second)
    if group is None:
        return None
    if not first.one_dimensional:
        first, second = second, first
    product = Sector(group, _convolve_weights(group, first, second))._normalize_weights()
    # A product of two orthogonal projectors is Hermitian exactly if they commute.
    asymmetry = abs(product.weights[group.inverse].conj() - product.weights).max() * len(group)
    return product if asymmetry < _WEIGHT_TOLERANCE else None


def _generate_product_group(first: Sector, second: Sector) -> Group | None:
    """Return the group that both groups generate, or None if it is too large for commuting projectors."""
    new_generators = second.generators[first.group.find_indices(second.generators) < 0]
    if not len(new_generators):
        return first.group
    product_order, size = len(first.group) * len(second.group), new_generators.size
    generators = Action.concatenate([first.generators, new_generators])
    try:
        return Group.generate_from_generators(generators, _MAX_PRODUCT_GROWTH * product_order)
    except GroupTooLarge:
        if product_order > get_order_limit(size):
            shared_count = int(np.count_nonzero(first.group.find_indices(second.group.elements) >= 0))
            require_listable("the group of these stages together", product_order // shared_count, size)
        return None


def _convolve_weights(group: Group, first: Sector, second: Sector) -> np.ndarray:
    """Return the weights of the operator `first` times `second` on `group`, which contains both groups."""
    factor = np.zeros(len(group), complex)
    factor[group.find_indices(second.group.elements)] = second.weights
    if first.eigenvalues is not None:
        generators = group.find_indices(first.generators)
        return _multiply_by_eigenprojector(group, generators, first.eigenvalues, factor)
    weights = np.zeros_like(factor)
    support = np.flatnonzero(abs(first.weights) * len(first.group) > _NEGLIGIBLE)
    for row, weight in zip(
        group.find_indices(first.group.elements[support]), first.weights[support], strict=True
    ):
        weights[group.multiply_left(row)] += weight * factor
    return weights


def sum_by_label(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return an array as long as `labels` whose entry i is the sum of the `values` with label i."""
    sums = np.zeros(len(labels), complex)
    np.add.at(sums, labels, values)
    return sums


def _multiply_by_eigenprojector(
    group: Group, generators: np.ndarray, eigenvalues: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the weights of Q Σ weights(g) U(g), where Q projects on an eigenspace of `generators`."""
    if not len(generators):
        return weights
    representative, character = group.decompose_cosets(generators.tolist(), eigenvalues)
    return (
        sum_by_label(representative, weights * character)[representative]
        * character.conj()
        / np.count_nonzero(representative == 0)
    )
