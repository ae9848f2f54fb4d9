"""Sector dimensions from the trace formula, Tr P = Σ_g weight(g) Tr U(g), without enumerating the basis.

A fixed point of g is determined by one level on each cycle of g, and its phase is a product over the
cycles. So the trace under linear constraints is one coefficient of a product of small polynomials.
"""

import cmath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from projdsl.symmetry.action import Action
from projdsl.symmetry.sector import Sector, sum_by_label
from projdsl.symmetry.space import Space

_MAX_PRODUCT_COUNT = 1_000_000
_MAX_FLOAT_TRACE = 1e11  # above it, the rounding error of a float trace could change the dimension
_NEGLIGIBLE_WEIGHT = 1e-9
_INTEGER_TOLERANCE = 1e-6

type Monomial = tuple[tuple[int, ...], complex]
"""One assignment of levels to a cycle: its contribution to each constraint, and its phase."""


class LinearConstraint(NamedTuple):
    """coefficients · levels = target, modulo `modulus` unless that is 0."""

    coefficients: np.ndarray
    target: int
    modulus: int


class _Target(NamedTuple):
    """The hashable part of a `LinearConstraint`."""

    value: int
    modulus: int
    is_monotonic: bool
    """Whether no coefficient is negative."""


class _WorkLimitExceeded(Exception):
    """A trace needs more than `_MAX_PRODUCT_COUNT` products."""


def count_states(space: Space, sector: Sector, constraints: Sequence[LinearConstraint] = ()) -> int | None:
    """Compute the dimension of a sector.

    Args:
        space: The Hilbert space.
        sector: The sector.
        constraints: Further constraints on the configurations, each invariant under the sector's group.

    Returns:
        The exact dimension, or None if the space is unbounded, has an opaque constraint, or exceeds the
        limits on work or precision.
    """
    if space.unbounded or space.opaque_constraint:
        return None
    modes = np.arange(space.size)
    sums = [LinearConstraint(1 * ((a <= modes) & (modes < b)), total, 0) for a, b, total in space.blocks]
    try:
        multiplicities = _sum_weights_by_trace(space, sector, [*sums, *constraints])
    except (_WorkLimitExceeded, OverflowError):
        return None
    integer_part, float_part = 0, 0.0
    for trace, multiplicity in multiplicities.items():
        if isinstance(trace, int) and abs(multiplicity.real - round(multiplicity.real)) < _INTEGER_TOLERANCE:
            integer_part += trace * round(multiplicity.real)
        elif abs(trace) < _MAX_FLOAT_TRACE:
            float_part += (trace * multiplicity).real
        else:
            return None
    return round((integer_part + Fraction(float_part)) / len(sector.group))


def _sum_weights_by_trace(
    space: Space, sector: Sector, constraints: list[LinearConstraint]
) -> dict[complex, complex]:
    """Sum |G| · weight over the elements of each trace. Integer sums keep large counts exact."""
    # The trace is a class function. The weights need not be, for example for one partner of a doublet.
    class_weights = sum_by_label(sector.group.classes, sector.weights) * len(sector.group)
    multiplicities: dict[complex, complex] = defaultdict(complex)
    for representative in np.flatnonzero(abs(class_weights) > _NEGLIGIBLE_WEIGHT):
        phase, trace = _compute_trace(space, sector.group.elements[representative], constraints)
        multiplicities[trace] += class_weights[representative] * phase
    return multiplicities


def _iterate_cycles(perm: list[int]) -> Iterator[list[int]]:
    is_visited = [False] * len(perm)
    for mode in range(len(perm)):
        cycle = []
        while not is_visited[mode]:
            is_visited[mode] = True
            cycle.append(mode)
            mode = perm[mode]
        if cycle:
            yield cycle


def _compute_trace(
    space: Space, element: Action, constraints: list[LinearConstraint]
) -> tuple[complex, complex]:
    """Return Tr U as two factors: the phase of a reference fixed point, and the sum of relative phases."""
    flips = np.zeros(space.size, bool) if element.flip is None else element.flip[0]
    angles = np.zeros(space.size) if element.angle is None else element.angle[0]
    forms = np.array([c.coefficients for c in constraints], int).reshape(-1, space.size)
    reference = np.zeros(space.size, np.int32)
    polynomials = []
    for cycle in _iterate_cycles(element.perm[0].tolist()):
        top, flip_counts = int(space.tops[cycle[0]]), np.cumsum(flips[cycle])
        is_inverted = (flip_counts - flips[cycle]) % 2 == 1
        if flip_counts[-1] % 2:
            if top % 2:
                return 1, 0
            reference[cycle], level_count = top // 2, 1
        else:
            reference[cycle], level_count = top * is_inverted, top + 1
        direction = np.where(is_inverted, -1, 1)
        turn = float(angles[cycle] @ direction)
        if space.fermionic_modes[cycle[0]]:
            # Changing the level of a cycle applies a string of its operators, which U permutes cyclically.
            turn += (len(cycle) - 1 + (sum(cycle) if flip_counts[-1] else 0)) / 2
        base, slope = forms[:, cycle] @ reference[cycle], forms[:, cycle] @ direction
        polynomials.append(
            _build_polynomial(tuple(base.tolist()), tuple(slope.tolist()), round(turn % 1, 12), level_count)
        )
    targets = tuple(_Target(c.target, c.modulus, bool(np.all(c.coefficients >= 0))) for c in constraints)
    phase = np.exp(2j * np.pi * (element.offset[0] + angles @ reference))
    if reference[space.fermionic_modes].any():
        phase = element.compute_phases(reference[None])[0, 0]
    return phase, _extract_coefficient(tuple(polynomials), targets)


@lru_cache(maxsize=4096)
def _build_polynomial(
    base: tuple[int, ...], slope: tuple[int, ...], turn: float, level_count: int
) -> tuple[Monomial, ...]:
    """Return one monomial for each level: exponents `base + level * slope`, and `level * turn` as phase."""
    ratio = (-1) ** round(2 * turn) if 2 * turn % 1 == 0 else cmath.exp(2j * cmath.pi * turn)
    pairs = list(zip(base, slope, strict=True))
    return tuple((tuple(b + level * s for b, s in pairs), ratio**level) for level in range(level_count))


@lru_cache(maxsize=256)
def _extract_coefficient(
    polynomials: tuple[tuple[Monomial, ...], ...], targets: tuple[_Target, ...]
) -> complex:
    """Return the coefficient of the exponents `targets` in the product of `polynomials`."""
    variables = [
        [c for c in range(len(targets)) if any(exponents[c] for exponents, _ in polynomial)]
        for polynomial in polynomials
    ]
    last_use = {c: index for index, used in enumerate(variables) for c in used}
    initial = tuple(value % modulus if modulus else value for value, modulus, _ in targets)
    if any(remainder and c not in last_use for c, remainder in enumerate(initial)):
        return 0
    # Each key holds the remainder of every target after the polynomials multiplied so far.
    coefficients: dict[tuple[int, ...], complex] = {initial: 1}
    product_count = 0
    for index, (polynomial, used) in enumerate(zip(polynomials, variables, strict=True)):
        if (product_count := product_count + len(coefficients) * len(polynomial)) > _MAX_PRODUCT_COUNT:
            raise _WorkLimitExceeded
        updated: dict[tuple[int, ...], complex] = defaultdict(int)
        for state, coefficient in coefficients.items():
            for exponents, phase in polynomial:
                remainders = list(state)
                for c in used:
                    _, modulus, is_monotonic = targets[c]
                    remainder = remainders[c] - exponents[c]
                    remainders[c] = remainder = remainder % modulus if modulus else remainder
                    if (remainder and last_use[c] == index) or (remainder < 0 and is_monotonic):
                        break
                else:
                    updated[tuple(remainders)] += coefficient * phase
        coefficients = updated
    return sum(coefficients.values())
