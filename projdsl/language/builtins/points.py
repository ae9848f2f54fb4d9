"""The named points of the Brillouin zone."""

import numpy as np

from projdsl.language.context import Context
from projdsl.language.registry import register
from projdsl.symmetry.bravais import TOLERANCE, reduce_basis

type Point = tuple[float, ...]

# In units of the reciprocal vectors of the first two basis vectors, which are at 60° if hexagonal.
_CHAIN_POINTS = {"X": (1 / 2,)}
_RECTANGULAR_POINTS = {"X": (1 / 2, 0), "Y": (0, 1 / 2), "M": (1 / 2, 1 / 2)}
_HEXAGONAL_POINTS = {"M": (1 / 2, 1 / 2), "K": (2 / 3, 1 / 3)}


def _is_orthogonal(basis: np.ndarray) -> bool:
    return bool(np.allclose(np.triu(basis @ basis.T, 1), 0, atol=TOLERANCE))


def _is_hexagonal(basis: np.ndarray) -> bool:
    gram = basis @ basis.T
    return len(basis) == 2 and np.allclose(gram / gram[0, 0], [[1, 0.5], [0.5, 1]], atol=TOLERANCE)


def _compute_named_point(context: Context) -> Point:
    """Return the Cartesian momentum of the point `context.name` on the lattice `G`."""
    basis = context.get_geometry().basis
    if not _is_orthogonal(basis) and not _is_hexagonal(basis):
        basis = reduce_basis(basis)
    points: dict[str, Point] = {}
    if _is_orthogonal(basis):
        points |= _CHAIN_POINTS if len(basis) == 1 else _RECTANGULAR_POINTS
    elif _is_hexagonal(basis):
        points |= _HEXAGONAL_POINTS
    if context.name not in points:
        raise context.make_error(
            f"the Brillouin zone of this lattice has no point {context.name}",
            f"Its named points are {', '.join(['Gamma', *points])}. Write any other as Cartesian components.",
        )
    reduced = points[context.name]
    return tuple((2 * np.pi * np.linalg.inv(basis)[:, : len(reduced)] @ reduced).tolist())


@register("momentum", example="translate(k=Gamma)", name="Gamma", pattern="Gamma|Γ", members=("Gamma", "Γ"))
def get_zone_centre(context: Context) -> Point:
    """k = 0, on any lattice."""
    return (0.0,) * context.get_geometry().ndim


@register("momentum", example="translate(k=X)", name="X", pattern="[XY]", members=("X", "Y"))
def compute_face_centre(context: Context) -> Point:
    """Half of the first or second reciprocal vector of a chain, rectangular or cubic lattice.

    On the square lattice `X` is (π, 0) and `Y` is (0, π). On a chain `X` is π.
    """
    return _compute_named_point(context)


@register("momentum", example="group(space(G), k=M, chars=A1)", name="M")
def compute_m_point(context: Context) -> Point:
    """(π, π) on the square lattice, and (π, π/√3) on the triangular, honeycomb and kagome lattices."""
    return _compute_named_point(context)


@register("momentum", example="translate(k=K)", on=("triangular(3)", "spins(1/2)"), name="K")
def compute_k_point(context: Context) -> Point:
    """The corner (4π/3, 0) of the Brillouin zone of the triangular, honeycomb and kagome lattices."""
    return _compute_named_point(context)
