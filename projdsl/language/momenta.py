"""Momenta: argument validation, translation steps and little groups."""

from collections.abc import Sequence

import numpy as np

from projdsl.errors import PlanError, format_list
from projdsl.language.context import Context, System
from projdsl.language.symmetries import Symmetries
from projdsl.plan.steps import SectorStep, Step
from projdsl.symmetry.action import Action
from projdsl.symmetry.geometry import Geometry
from projdsl.symmetry.labels import compute_labelled_characters
from projdsl.symmetry.operations import format_momentum
from projdsl.symmetry.pointgroups import UNNAMED_GROUP_PREFIX, format_point_group, format_point_operation

Momentum = float | Sequence[float]
TranslationStep = int | Sequence[int]

MAX_ANGLE = 1e6
WINDING_TOLERANCE = 1e-4
_MAX_LISTED_MOMENTA = 9


def read_vector(context: Context, geometry: Geometry, value: Momentum, argument: str) -> np.ndarray:
    """Validate an argument that has one angle for each direction.

    Args:
        context: The call site.
        geometry: The lattice.
        value: The angles in radians. A number is accepted in one dimension, and 0 in any.
        argument: The name of the argument.

    Returns:
        The angles, with shape [direction].

    Raises:
        EvaluationError: If `value` has the wrong length, or a component above `MAX_ANGLE`.
    """
    vector = np.zeros(geometry.ndim) if np.ndim(value) == 0 and value == 0 else np.atleast_1d(value)
    if vector.shape != (geometry.ndim,):
        example = ", ".join(["pi", *["0"] * (geometry.ndim - 1)])
        raise context.make_error(
            f"{argument} needs {geometry.ndim} component{'s' * (geometry.ndim > 1)} on this lattice",
            f"Write {argument}={example if geometry.ndim == 1 else f'({example})'}, for example.",
            argument=argument,
        )
    if abs(vector).max() > MAX_ANGLE:
        raise context.make_error(f"{argument} is in radians, at most {MAX_ANGLE:g}", argument=argument)
    return vector.astype(float)


def read_momentum(
    context: Context, geometry: Geometry, k: Momentum, winding_offset: np.ndarray | float = 0.0
) -> np.ndarray:
    """Round `k` to a momentum of the lattice.

    Args:
        context: The call site.
        geometry: The lattice.
        k: The Cartesian momentum in radians.
        winding_offset: The fractional part of k·L/2π that a twist requires along each period L.

    Returns:
        The momentum in full precision.

    Raises:
        EvaluationError: If no momentum of the lattice is within `WINDING_TOLERANCE` of `k`.
    """
    momentum = read_vector(context, geometry, k, "k")
    winding = geometry.compute_winding(momentum)
    nearest = np.where(geometry.periodic, np.rint(winding - winding_offset) + winding_offset, 0)
    if abs(winding - nearest).max() > WINDING_TOLERANCE:
        momenta = geometry.list_momenta(winding_offset)
        listing = format_list(map(format_momentum, momenta[:_MAX_LISTED_MOMENTA]))
        raise context.make_error(
            f"this lattice has no momentum {format_momentum(momentum)}",
            "" if geometry.periodic.all() else "Along an open direction, k must be 0.",
            f"The nearest is k={format_momentum(geometry.compute_momentum(nearest))}.",
            f"Momenta are Cartesian, in radians: {listing}"
            + (f", … ({len(momenta)} in all)." if len(momenta) > _MAX_LISTED_MOMENTA else "."),
            argument="k",
        )
    return geometry.compute_momentum(nearest)


def apply_translation_step(context: Context, geometry: Geometry, step: TranslationStep) -> Geometry:
    """Restrict the translations of a lattice to multiples of `step`.

    Args:
        context: The call site.
        geometry: The lattice.
        step: One positive integer for all periodic directions, or one for each direction.

    Returns:
        The geometry with the enlarged cell.

    Raises:
        EvaluationError: If `step` has the wrong length, or does not divide the periods.
    """
    steps = list(step) if isinstance(step, Sequence) else [step if p else 1 for p in geometry.periodic]
    if len(steps) != geometry.ndim or min(steps) < 1:
        message = f"step must be a positive integer, or a list of {geometry.ndim} of them"
        raise context.make_error(message, argument="step")
    for direction, count in enumerate(steps):
        if count > 1 and not geometry.periodic[direction]:
            raise context.make_error(f"step must be 1 along the open direction {direction}", argument="step")
        if any(length % count for length in geometry.periods[:, direction].tolist()):
            raise context.make_error(
                f"step {count} along direction {direction} does not divide the periods of the lattice",
                f"In units of the basis vectors, the periods are {geometry.periods.tolist()}.",
                argument="step",
            )
    return geometry.enlarge_cell(np.array(steps)) if max(steps) > 1 else geometry


def find_little_group(context: Context, group: Symmetries, momentum: np.ndarray) -> Symmetries:
    """Find the stabiliser of a momentum.

    Args:
        context: The call site.
        group: A group of lattice operations.
        momentum: The Cartesian momentum.

    Returns:
        The operations that preserve `momentum` modulo the reciprocal lattice.

    Raises:
        EvaluationError: If `group` does not contain the translations.
    """
    geometry, operations = group.geometry, group.operations
    assert geometry is not None and operations is not None
    if not np.isin(geometry.translations.keys, group.listed.keys).all():
        raise context.make_error(
            f"{group.name} does not contain the lattice's translations, so it cannot fix a momentum",
            "Write translate(k=...) |> group(...), or group(space(G), k=...).",
            argument="k",
        )
    is_preserved = geometry.preserves_momentum(operations.rotations, momentum)
    if is_preserved.all():
        return group
    name = f"the little group {format_point_group(operations[is_preserved].point_group)} with translations"
    return Symmetries.from_operations(name, geometry, operations[is_preserved])


def make_lost_momentum_error(system: System, first: Step, second: Step) -> PlanError | None:
    """Diagnose two steps that do not commute, if one fixes a momentum and the other has point operations.

    Args:
        system: The system of the plan.
        first: The earlier step.
        second: The later step.

    Returns:
        The error, or None if the cause is neither a rotated momentum nor missing gauge phases.
    """
    geometry = system.geometry
    if geometry is None or not isinstance(first, SectorStep) or not isinstance(second, SectorStep):
        return None
    momentum_step, point_step = (first, second) if first.momentum is not None else (second, first)
    momentum = momentum_step.momentum
    if (
        momentum is None
        or not np.isin(geometry.translations.keys, _get_site_keys(momentum_step, geometry)).all()
    ):
        return None
    operations = geometry.site_operations.origin_stabilizer
    operations = operations[np.isin(operations.keys, _get_site_keys(point_step, geometry))]
    is_preserved = geometry.preserves_momentum(operations.rotations, momentum)
    span, k = point_step.group_span or point_step.span, format_momentum(momentum)
    if is_preserved.all():
        is_twisted = [step.sector.group.elements.angle is not None for step in (first, second)]
        if point_step is not first or len(operations) < 2 or is_twisted != [False, True]:
            return None
        return PlanError(
            f"{first.text} comes before the twist, so its operations have no gauge phases",
            span,
            f"Write {second.text} |> {first.text}, or give it the same twist=.",
        )
    rotation, little_group = operations.rotations[~is_preserved][0], operations[is_preserved].point_group
    description, replacement = format_point_operation(rotation), f"group(space(G), k={k})"
    if len(little_group) > 1 and not (name := format_point_group(little_group)).startswith(
        UNNAMED_GROUP_PREFIX
    ):
        replacement = (
            f"group({name}, chars={next(iter(compute_labelled_characters(little_group)), 'trivial')})"
        )
    return PlanError(
        f"{point_step.group_name} does not keep the momentum {k}",
        span,
        f"{description[0].upper()}{description[1:]} takes {k} to {format_momentum(rotation @ momentum)},"
        " so the result would have no definite momentum.",
        f"Use its little group: {replacement}",
    )


def _get_site_keys(step: SectorStep, geometry: Geometry) -> np.ndarray:
    """Return the keys of the site permutations in the group of `step`, ignoring flips and phases."""
    return Action.create(step.sector.group.elements.perm[:, : geometry.n_sites]).keys
