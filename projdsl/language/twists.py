"""Lattice operations under twisted boundaries, c†(r + L) = exp(−i twist) c†(r).

An operation maps c†(r) to c†(Rr + t) on the infinite lattice. Its gauge phases arise when the image is
reduced modulo the periods.
"""

import itertools

import numpy as np

from projdsl.language.context import Context, System
from projdsl.language.momenta import WINDING_TOLERANCE, Momentum, read_momentum, read_vector
from projdsl.language.symmetries import Symmetries, lift_to_space
from projdsl.plan.hamiltonian import find_noncommuting_symmetry
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.action import Action
from projdsl.symmetry.geometry import Geometry
from projdsl.symmetry.lifts import lift_to_modes
from projdsl.symmetry.operations import Operations, format_momentum
from projdsl.symmetry.pointgroups import format_point_group, format_point_operation
from projdsl.symmetry.space import Space

_TWIST_KEY = "twist"
_TWISTABLE_KINDS = ("fermion", "boson")
_ANGLE_TOLERANCE = 1e-9
_ANGLE_DECIMALS = 11
_PROBE_COUNT = 64
_MAX_CANDIDATE_TWISTS = 400


def _is_multiple(angles: np.ndarray, unit: float) -> bool:
    return bool(np.allclose(angles, unit * np.rint(angles / unit), rtol=0, atol=_ANGLE_TOLERANCE))


def read_twist(context: Context, geometry: Geometry, twist: Momentum | None) -> np.ndarray | None:
    """Validate a `twist` argument, and store it for the later stages of the pipeline.

    Args:
        context: The call site.
        geometry: The lattice.
        twist: One angle for each period, or None for the twist of the earlier stages.

    Returns:
        The angles, or None for periodic boundaries.

    Raises:
        EvaluationError: If the Hilbert space or the lattice cannot have the twist.
    """
    if twist is None:
        return context.pipeline_state.get(_TWIST_KEY)
    angles = read_vector(context, geometry, twist, "twist")
    if angles.any() and (context.space.kind not in _TWISTABLE_KINDS or angles[~geometry.periodic].any()):
        raise context.make_error(
            "a twist needs fermions or bosons, and a periodic direction",
            "On other Hilbert spaces, give the phases with element(images, phases=...).",
            argument="twist",
        )
    context.pipeline_state[_TWIST_KEY] = None if _is_multiple(angles, 2 * np.pi) else angles
    return context.pipeline_state[_TWIST_KEY]


def list_winding_offsets(space: Space, twist: np.ndarray) -> list[np.ndarray]:
    """Return N·twist/2π modulo 1 for each distinct value that the particle number N of `space` gives."""
    if space.blocks:
        particle_counts = [sum(block.total for block in space.blocks)]
    else:
        particle_counts = [0, 1] if _is_multiple(twist, np.pi) else []
    return [count * twist / (2 * np.pi) % 1 for count in particle_counts]


def read_twisted_momentum(context: Context, geometry: Geometry, k: Momentum, twist: np.ndarray) -> np.ndarray:
    """Like `read_momentum`, under `twist`. Without a fixed particle number, `k` selects its parity."""
    offsets = list_winding_offsets(context.space, twist)
    if not offsets:
        raise context.make_error("a twist other than pi needs a fixed number of particles", argument="twist")
    winding = geometry.compute_winding(read_vector(context, geometry, k, "k"))
    is_integral = abs(winding - np.rint(winding)).max() < WINDING_TOLERANCE
    return read_momentum(context, geometry, k, offsets[0 if is_integral else -1])


def restrict_to_twist(context: Context, group: Symmetries, twist: np.ndarray) -> Symmetries:
    """Select the operations that have gauge phases under a twist.

    Args:
        context: The call site.
        group: A group of lattice operations.
        twist: One angle for each period.

    Returns:
        The subgroup that preserves `twist`.

    Raises:
        EvaluationError: If that is a proper subgroup, and `group` is neither `space(G)` nor `point(G)`.
    """
    geometry, operations = group.geometry, group.operations
    assert geometry is not None and operations is not None
    is_preserved = geometry.preserves_twist(operations.rotations, twist)
    if is_preserved.all():
        return Symmetries.from_operations(f"{group.name} under a twist", geometry, operations)
    subgroup = format_point_group(operations[is_preserved].point_group)
    description = format_point_operation(operations.rotations[~is_preserved][0])
    cause = f"{description} changes the twist {format_momentum(twist)}, so no gauge phases make it a symmetry"
    if not group.is_maximal:
        raise context.make_error(cause, f"The operations that preserve it form {subgroup}.", argument="group")
    context.add_note(f"The point group is reduced to {subgroup}: {cause}.")
    return Symmetries.from_operations(f"{group.name} under a twist", geometry, operations[is_preserved])


def _build_gauged_action(geometry: Geometry, operations: Operations, twist: np.ndarray) -> Action:
    return Action.create(
        operations.perms, angle=geometry.compute_gauge_phases(operations, twist) / (2 * np.pi)
    )


def build_twisted_terms(
    context: Context,
    group: Symmetries,
    characters: np.ndarray,
    momentum: np.ndarray | None,
    twist: np.ndarray,
) -> tuple[Action, np.ndarray]:
    """Build the elements and characters of a projector under a twist.

    Args:
        context: The call site, which has the Hilbert space.
        group: Lattice operations that preserve `twist` and `momentum`.
        characters: The character of each operation.
        momentum: The total momentum, or None for a point group.
        twist: One angle for each period.

    Returns:
        The arguments of `Sector.from_characters`. Row i belongs to operation i modulo `len(group)`.
    """
    geometry, operations, space = group.geometry, group.operations, context.space
    assert geometry is not None and operations is not None
    elements = lift_to_space(context, group, _build_gauged_action(geometry, operations, twist))
    if momentum is None:
        return elements, characters
    # With the eigenvalue of its shift divided out, each operation has finite order for any twist.
    turns = operations.shifts @ momentum / (2 * np.pi)
    elements = Action.create(elements.perm, None, elements.angle, elements.offset + turns, space)
    characters = characters * np.exp(2j * np.pi * turns)
    if space.blocks:
        return elements, characters
    # A translation by an antiperiodic period is the particle-number parity, so the group contains that too.
    winding = geometry.compute_winding(momentum)
    parity = Action.create(np.arange(space.size), None, 0.5, abs(winding - np.rint(winding)).max(), space)
    return Action.concatenate([elements, parity.compose(elements)]), np.tile(characters, 2)


def detect_twist(system: System) -> np.ndarray | None:
    """Find a twist under which the translations commute with the Hamiltonian.

    Args:
        system: Any system. The candidate angles are the phases of the Hamiltonian's matrix elements.

    Returns:
        The twist, or None if the untwisted translations commute or no candidate does.
    """
    geometry, space = system.geometry, system.space
    if geometry is None or system.hamiltonian is None or space.kind not in _TWISTABLE_KINDS:
        return None
    if geometry.n_sites != space.n_sites or len(geometry.cells) == 1:
        return None
    subspace = Subspace.from_space(space)
    probes = space.sample_uniform(np.random.default_rng(0), _PROBE_COUNT)
    phases = np.angle(np.asarray(system.hamiltonian.get_conn_padded(space.to_values(probes))[1]))
    phases = np.unique(phases.round(_ANGLE_DECIMALS) % np.pi)
    phases = phases[abs(np.sin(phases)) > _ANGLE_TOLERANCE]
    angles = [
        0.0,
        np.pi,
        *np.unique(np.r_[phases, -phases, phases - np.pi, np.pi - phases].round(_ANGLE_DECIMALS - 1)),
    ]
    shifts = geometry.basis[geometry.periodic]
    perms = np.array([geometry.find_sites(geometry.positions + shift) for shift in shifts])
    generators = Operations(np.tile(np.eye(geometry.ndim), (len(shifts), 1, 1)), shifts, perms)
    candidates = itertools.product(*(angles if is_periodic else [0.0] for is_periodic in geometry.periodic))
    for twist in map(np.array, itertools.islice(candidates, _MAX_CANDIDATE_TWISTS)):
        elements = lift_to_modes(_build_gauged_action(geometry, generators, twist), space)
        if find_noncommuting_symmetry(system.hamiltonian, elements, probes, subspace.satisfies_masks) is None:
            return twist if twist.any() and list_winding_offsets(space, twist) else None
    return None
