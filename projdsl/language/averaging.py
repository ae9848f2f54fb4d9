"""Construction of `Average` steps from irreps, and descriptions of their elements."""

import numpy as np

from projdsl.language.character_checks import require_scalar_consistency
from projdsl.language.context import Context, System
from projdsl.language.irreps import Irrep
from projdsl.language.symmetries import Symmetries, lift_to_space
from projdsl.language.twists import build_twisted_terms
from projdsl.plan.explanation import format_number
from projdsl.plan.steps import Average
from projdsl.symmetry.action import Action
from projdsl.symmetry.bravais import TOLERANCE
from projdsl.symmetry.lifts import (
    build_spin_flip,
    find_factor_mixing_symmetry,
    find_space_breaking_symmetry,
    has_spin,
)
from projdsl.symmetry.operations import Operations
from projdsl.symmetry.pointgroups import format_point_operation
from projdsl.symmetry.sector import Sector

_EIGENVALUE_TOLERANCE = 1e-9


def _require_invariant_space(context: Context, group_name: str, generators: Action, hint: str) -> None:
    """Raise if one of `generators` maps a configuration out of the Hilbert space."""
    if (row := find_factor_mixing_symmetry(generators, context.space)) is not None:
        raise context.make_error(
            f"{group_name} leaves the Hilbert space",
            f"The permutation {generators[row].describe()} exchanges modes of unlike tensor factors.",
            f"Give a permutation of the {context.space.n_sites} sites, which acts on each factor.",
            argument="group",
        )
    if (row := find_space_breaking_symmetry(generators, context.space)) is not None:
        description = format_symmetry(context.system, generators[row])
        raise context.make_error(
            f"{group_name} leaves the Hilbert space",
            f"The space has {context.space.describe_constraint()}, which {description} does not preserve.",
            hint or "Use a group that preserves the constraint, or a space without it.",
            argument="group",
        )


def build_average(context: Context, irrep: Irrep) -> Average:
    """Build the projector onto an irrep.

    Args:
        context: The call site, which has the Hilbert space.
        irrep: The irrep.

    Returns:
        The step.

    Raises:
        EvaluationError: If the group does not act on the Hilbert space, or the irrep cannot occur in it.
    """
    group = irrep.group
    if irrep.twist is None:
        elements, characters = lift_to_space(context, group, group.listed), irrep.characters
    else:
        elements, characters = build_twisted_terms(
            context, group, irrep.characters, irrep.momentum, irrep.twist
        )
    if group.listed.space is None and elements.flip is not None and np.any(context.space.value_top):
        raise context.make_error(
            "these automorphisms negate charges, and the local values are not symmetric about zero",
            "Use projdsl.automorphisms(G, signed=False), or aut(G).",
            argument="group",
        )
    sector = Sector.from_characters(elements, characters)
    is_unsigned = group.is_automorphisms and group.n_vertices and elements.flip is None
    hint = "Reversing an edge must negate its charge: use aut(G) on an oriented graph." if is_unsigned else ""
    _require_invariant_space(context, group.name, sector.generators, hint)
    require_scalar_consistency(context, group, irrep.characters)
    rows = [int((elements.keys == key).argmax()) for key in sector.generators.keys]
    described = tuple(
        (format_listed_element(group, row), complex(irrep.characters[row]))
        for row in rows
        if row < len(group)
    )
    return Average(
        sector, group.name, irrep.name, described, context.get_argument_span("group"), irrep.momentum
    )


def build_involution_average(
    context: Context, element: Action, eigenvalue: complex, description: str, hint: str
) -> Average:
    """Build the projector onto an eigenvalue of a symmetry whose square is ±1.

    Args:
        context: The call site.
        element: The symmetry.
        eigenvalue: The eigenvalue.
        description: The name of `element` in messages.
        hint: The correction to suggest if `element` leaves the Hilbert space.

    Returns:
        The step.

    Raises:
        EvaluationError: If `element` leaves the Hilbert space, or `eigenvalue` squared is not its square.
    """
    _require_invariant_space(context, context.name, element, hint)
    allowed = [1, -1] if np.cos(2 * np.pi * element.compose(element).offset[0]) > 0 else [1j, -1j]
    nearest = min(allowed, key=lambda value: abs(value - eigenvalue))
    if not abs(nearest - eigenvalue) < _EIGENVALUE_TOLERANCE:
        raise context.make_error(
            f"{context.name} has no eigenvalue {format_number(eigenvalue)}",
            f"On this space its eigenvalues are {' and '.join(map(format_number, allowed))}.",
            argument="eigenvalue",
        )
    sector = Sector.from_eigenvalues(element, np.array([nearest], complex))
    return Average(
        sector, description, f"eigenvalue {format_number(nearest)}", ((description, complex(nearest)),)
    )


def _format_operation(operations: Operations, row: int) -> str:
    shift, name = operations.shifts[row], format_point_operation(operations.rotations[row])
    if abs(shift).max() < TOLERANCE:
        return name
    vector = ", ".join(f"{component:.4g}" for component in shift.round(9) + 0.0)
    vector = vector if len(shift) == 1 else f"({vector})"
    return f"the translation by {vector}" if name == "the identity" else f"{name} with a shift by {vector}"


def _format_action(element: Action) -> str:
    """Describe the permutation, flips and phases of `element` without reference to a lattice."""
    if not element.phase_table.any():
        phases = ""
    elif element.has_angles[0]:
        phases = "site-dependent phases"
    else:
        phases = f"the factor {format_number(np.exp(2j * np.pi * element.offset[0]))}"
    if element.is_diagonal[0] and phases:
        return f"the multiplication by {phases}"
    text = element.describe()
    return (f"the permutation {text}" if text.startswith("[") else text) + (phases and f" and {phases}")


def format_listed_element(group: Symmetries, row: int) -> str:
    """Describe the listed element `row` of `group` for `explain` and character tables."""
    if group.operations is not None:
        return _format_operation(group.operations, row)
    if group.n_vertices:
        vertices = Action.create(group.vertex_permutations[row])
        if not vertices.is_diagonal[0]:
            return f"the vertex permutation {vertices.describe()}"
    return _format_action(group.restrict_to_variables(group.listed[row]))


def format_symmetry(system: System, element: Action) -> str:
    """Describe `element`, one symmetry of the Hilbert space of `system`, by its usual name if it has one."""
    space, geometry = system.space, system.geometry
    key_without_phases = Action.create(element.perm, element.flip).keys[0]
    if any(map(has_spin, space.factors)) and key_without_phases == build_spin_flip(space).keys[0]:
        return "the spin flip"
    if element.flip is not None and element.flip[0, space.fermionic_modes].any():
        return "the particle-hole map"
    is_unflipped = element.flip is None or not element.flip.any()
    if (
        geometry is not None
        and is_unflipped
        and not element.is_diagonal[0]
        and element.size >= geometry.n_sites
    ):
        for operations in (geometry.translations, geometry.site_operations):
            if (matches := (operations.perms == element.perm[0, : geometry.n_sites]).all(axis=1)).any():
                return _format_operation(operations, int(matches.argmax()))
    return _format_action(element)
