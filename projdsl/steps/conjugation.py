"""Time reversal in the computational basis: the real or the imaginary part of a wave function."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
import numpy as np

from projdsl.nn.amplitude import Amplitude, Network
from projdsl.nn.transforms import Configurations, NetworkStep, StepContext
from projdsl.plan.steps import Outcome
from projdsl.plan.subspace import Restriction, Subspace
from projdsl.steps.hamiltonian import read_masked_rows
from projdsl.symmetry.action import Action

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

_TOLERANCE = 1e-9
_PROBE_ENTRIES = 2**22
_ROUNDING_ULPS = 2


@dataclass(frozen=True)
class RealRestriction(Restriction):
    """States whose amplitudes are all real."""

    eigenvalue: int

    @property
    def name(self) -> str:
        return f"conjugation({self.eigenvalue})"

    def find_conflict(self, subspace: Subspace) -> str | None:
        terms = subspace.sector.terms
        if terms.real:
            return None
        elements = terms.elements
        angles = None if elements.angle is None else -elements.angle
        conjugates = Action.create(elements.perm, elements.flip, angles, 0.0, elements.space)
        order, conjugate_order = np.argsort(elements.keys), np.argsort(conjugates.keys)
        differences = abs(terms.weights[order] - terms.weights[conjugate_order].conj()) * len(terms)
        if (
            np.array_equal(elements.keys[order], conjugates.keys[conjugate_order])
            and differences.max() < _TOLERANCE
        ):
            return None
        return "The sector has complex characters or phases, so complex conjugation maps it to another one."

    def find_hamiltonian_conflict(self, subspace: Subspace, hamiltonian: "DiscreteOperator") -> str | None:
        if np.dtype(hamiltonian.dtype).kind != "c":
            return None
        probe_count = max(1, _PROBE_ENTRIES // (max(1, int(hamiltonian.max_conn_size)) * subspace.space.size))
        probes = np.random.default_rng(0).permutation(subspace.kept_configurations)[:probe_count]
        neighbours, values, counts = read_masked_rows(hamiltonian, subspace, probes)
        # An operator may list one matrix element as several entries, whose imaginary parts cancel.
        positions = np.column_stack([np.repeat(np.arange(len(counts)), counts), neighbours])
        imaginary_parts = np.bincount(
            np.unique(positions, axis=0, return_inverse=True)[1].ravel(), values.imag
        )
        if abs(imaginary_parts).max(initial=0) <= _TOLERANCE * abs(values).max(initial=0):
            return None
        return "H has complex matrix elements in the computational basis, so its eigenvectors are not real."

    def conjugate_by(self, phase: Action) -> Self | None:
        return self if phase.has_real_angles else None


@dataclass(frozen=True, eq=False, repr=False)
class Conjugation(NetworkStep):
    """Maps ψ to Re ψ if `eigenvalue` is 1, and to Im ψ if it is −1."""

    eigenvalue: int

    symbol, definition = "K", "takes the real or the imaginary part, and is linear over the real numbers"
    passes = 1
    can_annihilate = True

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        restriction = RealRestriction(self.eigenvalue)
        if self.eigenvalue == -1 and any(isinstance(r, RealRestriction) for r in subspace.restrictions):
            return Outcome(subspace, True, "The state is already real, so its imaginary part is zero.")
        if conflict := restriction.find_conflict(subspace):
            cause = f"{conflict} Use a sector with real characters, such as k=0 or k=pi."
            return Outcome(subspace.remove_symmetries().add_restriction(restriction), True, cause)
        return Outcome(subspace.add_restriction(restriction))

    def describe(self) -> str:
        return f"keeps the {'real' if self.eigenvalue == 1 else 'imaginary'} part of ψ"

    def transform_amplitudes(self, inner: Network, x: Configurations, context: StepContext) -> Amplitude:
        amplitude = inner(x)
        if amplitude.is_real:
            return amplitude.where(jnp.full(len(x), self.eigenvalue == 1))
        angle = amplitude.log.imag
        factor = jnp.exp(1j * angle) * (1 if amplitude.factor is None else amplitude.factor)
        part = factor.real if self.eigenvalue == 1 else factor.imag
        # A sign stored as the angle π has a sine of rounding size, which is an exact zero.
        rounding_error = _ROUNDING_ULPS * jnp.finfo(part.dtype).eps * abs(angle) * abs(factor)
        return Amplitude(amplitude.log.real, jnp.where(abs(part) <= rounding_error, 0, part))
