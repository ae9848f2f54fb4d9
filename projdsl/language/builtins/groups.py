"""The built-in groups."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from projdsl.errors import EvaluationError, format_list
from projdsl.language.context import Context, GraphLike, System
from projdsl.language.elements import build_element, read_unitary
from projdsl.language.momenta import TranslationStep, apply_translation_step
from projdsl.language.registry import register
from projdsl.language.symmetries import (
    Element,
    Symmetries,
    generate_group,
    read_listed_group,
    read_permutations,
    sort_elements,
)
from projdsl.symmetry.action import Action
from projdsl.symmetry.geometry import Geometry
from projdsl.symmetry.group import Group
from projdsl.symmetry.operations import find_matrix_indices, format_angle
from projdsl.symmetry.pointgroups import build_point_group, compute_planar_angles, format_point_group

Axis = float | Literal["x", "y"] | Sequence[float]

_CHAIN = ("chain(4)", "spins(1/2)")
_CUBE = ("cube(2, pbc=false)", "spins(1/2)")


def automorphisms(
    G: GraphLike, *, on: Literal["sites", "edges"] | None = None, signed: bool = True
) -> Symmetries:
    """List the automorphisms of a graph, in the order that `chars=[...]` follows.

    Args:
        G: A NetKet, NetworkX or neuraLQX graph, or a list of edges.
        on: Where the variables are. The default is the edges of an oriented graph, and otherwise the sites.
        signed: Whether reversing an edge of an oriented graph negates its charge.

    Returns:
        A sequence of permutations of the variables, each listing images. It also has `.vertex_permutations`
        and `.negated`, and can be bound to a name in a spec.

    Raises:
        SpecError: If `G` or `on` is invalid, or the group is too large to enumerate.
    """
    if on not in (None, "sites", "edges"):
        raise EvaluationError(f'on must be "sites" or "edges", not {on!r}')
    return _build_automorphism_group(System(G), on, signed)


def _build_automorphism_group(system: System, on: str | None, signed: bool) -> Symmetries:
    graph = system.multigraph
    on_edges = graph.oriented if on is None else on == "edges"
    generators = graph.find_automorphism_generators(on_edges=on_edges)
    if not (signed and graph.oriented):
        generators = Action.create(generators.perm)
    return Symmetries(
        "Aut(G)",
        sort_elements(Group.generate_from_generators(generators)),
        n_vertices=graph.n_nodes * on_edges,
        geometry=None if on_edges else system.geometry,
        is_automorphisms=True,
    )


@register("group", example="group(aut(G), chars=A1)")
def aut(
    context: Context,
    graph: GraphLike = None,
    *,
    on: Literal["sites", "edges"] | None = None,
    signed: bool = True,
) -> Symmetries:
    """Every automorphism of a graph, keeping edge colours.

    Variables are on the sites of a NetKet graph and on the edges of an oriented one; `on` overrides that.
    Reversing an edge negates its charge where local values are symmetric about zero, unless `signed=false`.
    """
    is_symmetric = context.system.hilbert is None or not np.any(context.space.value_top)
    return _build_automorphism_group(context.get_system(graph), on, signed and is_symmetric)


@register("group", example="group(space(G), k=(pi, pi), chars=A1)")
def space(context: Context, graph: GraphLike = None) -> Symmetries:
    """The lattice's space group: translations and point operations. With `k`, its little group is used."""
    geometry = context.get_geometry(graph)
    return replace(
        Symmetries.from_operations("the space group", geometry, geometry.space_group), is_maximal=True
    )


@register("group", example="group(point(G), chars=B1)")
def point(context: Context, graph: GraphLike = None) -> Symmetries:
    """The lattice's operations that fix the origin, or the centre along open directions."""
    geometry = context.get_geometry(graph)
    operations = geometry.bond_operations.origin_stabilizer
    return replace(Symmetries.from_operations("the point group", geometry, operations), is_maximal=True)


@register("group", example="group(translations(G), k=(pi, 0))")
def translations(context: Context, graph: GraphLike = None, *, step: TranslationStep = 1) -> Symmetries:
    """The translations along the periodic directions, by multiples of `step` cells, as in `translate`."""
    geometry = context.get_geometry(graph)
    if not geometry.periodic.any():
        name = format_point_group(geometry.bond_operations.origin_stabilizer.point_group)
        hint = f"It has {name}: use group(point(G)), or make it periodic."
        raise context.make_error("an open lattice has no translations", hint)
    if (primitive_count := len(geometry.primitive.cells)) > len(geometry.cells):
        context.add_note(
            f"The cell of this lattice is not primitive: {context.name} uses its {len(geometry.cells):,}"
            f" translations, and space(G) contains all {primitive_count:,}."
        )
    geometry = apply_translation_step(context, geometry, step)
    return Symmetries.from_operations("translations", geometry, geometry.translations)


@register("group", example="group(generated([1, 2, 3, 0]), eig=[1j])", on=_CHAIN)
def generated(context: Context, *permutations: Any) -> Symmetries:
    """The group that some permutations or `element`s generate. A permutation moves site i to p[i]."""
    sequence_types = (list, tuple, np.ndarray)
    if len(permutations) == 1 and isinstance(only := permutations[0], sequence_types) and len(only):
        permutations = tuple(only) if isinstance(only[0], (*sequence_types, Element)) else permutations
    if any(isinstance(value, Element) for value in permutations):
        rows = [read_unitary(context, value, f"element {i}", str(i)) for i, value in enumerate(permutations)]
        return generate_group("the generated group", Action.concatenate(rows))
    return generate_group("the generated group", read_permutations(context, permutations, is_variadic=True))


@register("group", example="group(generated(element([1, 2, 3, 0], flip=true)), eig=[-1])", on=_CHAIN)
def element(
    context: Context,
    images: Any = None,
    flip: bool | Sequence[int] = False,
    phases: Sequence[float] | None = None,
) -> Element:
    """One unitary, for `generated`: phases, then a spin flip, then a permutation.

    It multiplies a basis state by exp(i Σ phases[j] n_j), where n_j is the occupation, Sz or charge, and
    `phases` has one entry for each site or each mode. It then takes s → −s on the sites in `flip` (`true` is
    all), and moves site j to `images[j]`. Fermions get the reordering sign.
    """
    return build_element(context, images, flip, phases)


@register("group", example="group(perms([[0, 1, 2, 3], [3, 2, 1, 0]]), chars=[1, -1])", on=_CHAIN)
def perms(context: Context, elements: Any) -> Symmetries:
    """A whole group, listed element by element. `chars=[...]` follows this order."""
    return read_listed_group(context, "the listed group", elements)


def _build_named_point_group(context: Context, name: str, axis: Axis | None = None) -> Symmetries:
    geometry = context.get_geometry()
    available = geometry.site_operations.origin_stabilizer
    for angle in _list_mirror_angles(geometry) if axis is None else [_read_axis_angle(context, axis)]:
        matrices = build_point_group(name, geometry.ndim, angle)
        if matrices is not None and (rows := find_matrix_indices(matrices, available.rotations)).min() >= 0:
            return Symmetries.from_operations(name, geometry, available[rows])
    mirrors = ""
    if axis is not None and geometry.ndim > 1:
        mirrors = f", with mirrors at axis={format_list(map(format_angle, _list_mirror_angles(geometry)))}"
    raise context.make_error(
        f"this lattice does not have the symmetry {name}" + ("" if axis is None else " with that axis"),
        f"Its point group is {format_point_group(available.point_group)}{mirrors}. Write point(G) for that.",
        argument="group",
    )


def orient_point_group(context: Context, group: Symmetries, axis: Axis) -> Symmetries:
    """Return the named point group `group` with its first mirror along `axis`."""
    if not re.fullmatch(r"Cs|C\d+v|D\d+h?", group.name):
        raise context.make_error(f"{group.name} takes no axis", "Cs, Cnv and Dn do.", argument="axis")
    return _build_named_point_group(context, group.name, axis)


def _list_mirror_angles(geometry: Geometry) -> list[float]:
    if geometry.ndim == 1:
        return [0.0]
    planar = geometry.site_operations.origin_stabilizer.rotations[:, :2, :2]
    mirror, angle = compute_planar_angles(planar)
    preserves_plane = np.isclose(abs(np.linalg.det(planar)), 1)
    return sorted(set(angle[mirror & preserves_plane].round(12).tolist())) or [0.0]


def _read_axis_angle(context: Context, axis: Axis) -> float:
    if isinstance(axis, str):
        return {"x": 0.0, "y": np.pi / 2}[axis]
    if isinstance(axis, int | float):
        return axis
    if len(axis) not in (2, 3) or not any(axis[:2]) or any(axis[2:]):
        raise context.make_error(
            "axis must be an angle in radians, x, y, or a direction in the xy plane", argument="axis"
        )
    return float(np.arctan2(axis[1], axis[0]))


@register("group", example="group(C4, m=1)", pattern=r"C\d{1,3}", members=("C2", "C3", "C4", "C6"))
def Cn(context: Context) -> Symmetries:
    """Rotations by multiples of 2π/n, about z in three dimensions. Its irreps are chosen with `m=`."""
    return _build_named_point_group(context, _read_axial_name(context))


@register("group", example="group(C4v, chars=B1)", pattern=r"C\d{1,3}v", members=("C2v", "C3v", "C4v", "C6v"))
def Cnv(context: Context, axis: Axis | None = None) -> Symmetries:
    """Cn with n mirrors, one of them along `axis`: an angle from x in radians, `x`, `y` or a direction."""
    return _build_named_point_group(context, _read_axial_name(context), axis)


@register(
    "group",
    example="group(D4, chars=B2)",
    pattern=r"D\d{1,3}h?",
    members=("D2", "D3", "D4", "D6", "D2h", "D4h"),
)
def Dn(context: Context, axis: Axis | None = None) -> Symmetries:
    """Cn with n twofold axes normal to z, one along `axis`; in a plane it is Cnv. `Dnh` adds z → −z."""
    return _build_named_point_group(context, _read_axial_name(context), axis)


def _read_axial_name(context: Context) -> str:
    if not int(context.name.strip("CDvh")):
        raise context.make_error(f"there is no point group {context.name}")
    return context.name


@register("group", example="group(Cs(axis=pi/4), chars=odd)")
def Cs(context: Context, axis: Axis | None = None) -> Symmetries:
    """One mirror, along `axis`. The default is the lattice's first mirror, counted from x."""
    return _build_named_point_group(context, "Cs", axis)


@register("group", example="group(Ci, chars=even)")
def Ci(context: Context) -> Symmetries:
    """The inversion r → −r."""
    return _build_named_point_group(context, "Ci")


@register(
    "group",
    example="group(Oh, chars=T2g)",
    on=_CUBE,
    name="Oh",
    pattern="T[dh]?|Oh?",
    members=("T", "Td", "Th", "O", "Oh"),
)
def build_cubic_group(context: Context) -> Symmetries:
    """The cubic groups `T`, `Td`, `Th`, `O` and `Oh`, with their axes along x, y and z."""
    return _build_named_point_group(context, context.name)
