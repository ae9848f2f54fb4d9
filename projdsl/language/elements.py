"""General unitaries: products of a permutation, a spin flip on some sites, and diagonal phases."""

from collections.abc import Sequence

import numpy as np

from projdsl.language.context import Context
from projdsl.language.momenta import MAX_ANGLE
from projdsl.language.symmetries import Element, Symmetries, lift_to_space, read_permutation
from projdsl.symmetry.action import Action
from projdsl.symmetry.lifts import build_diagonal_phase, build_identity, build_spin_flip, has_spin


def require_spin(context: Context) -> None:
    """Raise `EvaluationError` unless s → −s is defined on some factor of the Hilbert space."""
    factors = context.space.factors
    if any(map(has_spin, factors)):
        return
    if any(factor.kind == "charge" for factor in factors):
        raise context.make_error(
            f"{context.name} negates each value, and the local values are not symmetric about zero"
        )
    particles = dict.fromkeys("spinless fermions" if factor.fermionic else "bosons" for factor in factors)
    raise context.make_error(f"{' and '.join(particles)} have no spin to flip")


def read_site_mask(context: Context, sites: Sequence[int], argument: str) -> np.ndarray:
    """Convert a list of site indices to one boolean for each site.

    Args:
        context: The call site, which has the Hilbert space.
        sites: The indices.
        argument: The name of the argument that holds them.

    Returns:
        Whether each site is listed.

    Raises:
        EvaluationError: If an index is out of range or repeated.
    """
    is_selected = np.zeros(context.space.n_sites, bool)
    for site in sites:
        if not 0 <= site < len(is_selected):
            message = f"{argument} has the index {site}, and the sites are 0 to {len(is_selected) - 1}"
            raise context.make_error(message, argument=argument)
        if is_selected[site]:
            raise context.make_error(f"{argument} lists site {site} twice", argument=argument)
        is_selected[site] = True
    return is_selected


def read_unitary(context: Context, value: object, subject: str, argument: str) -> Action:
    """Return the `Element` or permutation `value` as an action on the modes. Errors name it `subject`."""
    if isinstance(value, Element):
        return value.action
    permutation = Action.create(read_permutation(context, value, subject, argument))
    return lift_to_space(context, Symmetries(subject, permutation), permutation)


def build_element(
    context: Context, images: object, flip: bool | Sequence[int], phases: Sequence[float] | None
) -> Element:
    """Build the unitary that applies `phases`, then `flip`, then `images`.

    Args:
        context: The call site, which has the Hilbert space.
        images: The image of each site or mode, or None for the identity.
        flip: The sites on which s → −s, or True for all sites.
        phases: One angle in radians for each site or mode, or None.

    Returns:
        The unitary.

    Raises:
        EvaluationError: If an argument does not fit the Hilbert space.
    """
    space = context.space
    action = build_identity(space)
    if phases is not None:
        if len(phases) not in (space.n_sites, space.size):
            modes = f" and {space.size} modes" if space.size != space.n_sites else ""
            message = (
                f"phases has length {len(phases)}, and the Hilbert space has {space.n_sites} sites{modes}"
            )
            raise context.make_error(message, argument="phases")
        if max(map(abs, phases)) > MAX_ANGLE:
            raise context.make_error(f"phases are in radians, at most {MAX_ANGLE:g}", argument="phases")
        action = build_diagonal_phase(space, np.resize(phases, space.size))
    if flip:
        require_spin(context)
        is_selected = flip if isinstance(flip, bool) else read_site_mask(context, flip, "flip")
        action = build_spin_flip(space, is_selected).compose(action)
    if images is not None:
        action = read_unitary(context, images, "images", "images").compose(action)
    return Element(action)
