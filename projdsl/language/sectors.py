"""Listings of labels, character tables and the sectors of a system."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from projdsl.errors import Span, SpecError
from projdsl.language.averaging import format_listed_element
from projdsl.language.context import Context, System
from projdsl.language.evaluator import evaluate_expression
from projdsl.language.irrep_tables import compute_numbered_characters, find_named_irreps
from projdsl.language.irreps import require_operations
from projdsl.language.lowering import lower_to_plan
from projdsl.language.momenta import Momentum, find_little_group, read_momentum
from projdsl.language.symmetries import Symmetries, read_listed_group
from projdsl.language.twists import detect_twist, list_winding_offsets, restrict_to_twist
from projdsl.plan.checks import EmptySector
from projdsl.symmetry.labels import compute_labelled_characters
from projdsl.symmetry.operations import format_momentum

_DECIMALS = 6


class CharacterTable(NamedTuple):
    """The characters `rows[irrep][class]`, with a description of each class."""

    labels: list[str]
    """The argument of `group(...)` that selects each row, such as `B1`, `m=1` or `irrep(3)`."""
    classes: list[str]
    rows: list[list[complex]]


class SectorSpec(NamedTuple):
    """The spec and the momentum of one sector."""

    spec: str
    momentum: np.ndarray | None
    degeneracy: int
    """The number of momenta in the star, each of which has a copy of the sector."""


def _evaluate_group(
    text: str, system: System, bindings: Mapping[str, object] | None = None
) -> tuple[Context, Symmetries]:
    context = Context("group", Span(text, 0, len(text)), system)
    return context, read_listed_group(context, text, evaluate_expression(text, "group", system, bindings))


def build_character_table(
    text: str, system: System, k: Momentum | None = None, bindings: Mapping[str, object] | None = None
) -> CharacterTable:
    """Tabulate the irreps of a group expression.

    Args:
        text: The group expression.
        system: The system on which it is evaluated.
        k: A momentum, to tabulate its little group.
        bindings: Values of free names in `text`.

    Returns:
        The table. If every irrep of the point operations has a label, it covers those operations only.

    Raises:
        SpecError: If `text` is not a group, or `k` is not one of its momenta.
    """
    context, group = _evaluate_group(text, system, bindings)
    momentum = None
    if k is not None:
        momentum = read_momentum(context, group.geometry or context.get_geometry(), k)
        group = find_little_group(context, require_operations(context, group, "a momentum"), momentum)
    named = find_named_irreps(group, momentum)
    if group.operations is not None and len(named) > 1:
        first, _ = group.operations.distinct_rotations
        order = np.argsort(first)
        labels, table, elements = list(named), np.array(list(named.values()))[:, order], first[order]
    else:
        table, elements = compute_numbered_characters(group, momentum), np.arange(len(group))
        labels = [f"irrep({n})" for n in range(len(table))]
    # Conjugate elements have equal columns.
    _, columns, sizes = np.unique(table.round(_DECIMALS) + 0.0, axis=1, return_index=True, return_counts=True)
    order = np.argsort(columns)
    classes = [
        (f"{size} like " if size > 1 else "") + format_listed_element(group, int(elements[column]))
        for column, size in zip(columns[order], sizes[order], strict=True)
    ]
    return CharacterTable(labels, classes, table[:, columns[order]].astype(complex).tolist())


def list_labels(system: System) -> list[str]:
    """Return the labels of the point group and of every little group of the lattice of `system`."""
    labels: dict[str, object] = {}
    if (geometry := system.geometry) is not None:
        matrices = geometry.bond_operations.point_group
        stabilizers = {tuple(geometry.preserves_momentum(matrices, k)) for k in geometry.list_momenta()}
        for is_member in sorted(stabilizers, key=sum, reverse=True):
            labels |= compute_labelled_characters(matrices[list(is_member)])
    return [*labels, "trivial", "sign", "irrep"]


def list_sector_specs(
    system: System, masks: Sequence[str] = (), bindings: Mapping[str, object] | None = None
) -> list[SectorSpec]:
    """List the sectors of the lattice symmetries and the spin flip, empty sectors included.

    Args:
        system: The system. Only symmetries that preserve its space and its Hamiltonian are used.
        masks: Stages that precede each sector's own, and that the symmetries must also preserve.
        bindings: Values of free names in `masks`.

    Returns:
        One spec for each irrep and each star of momenta, without `masks`.
    """

    def is_symmetry(stage: str) -> bool:
        try:
            lower_to_plan(" |> ".join([*masks, stage]), system, bindings or {})
        except SpecError as error:
            return isinstance(error, EmptySector)
        return True

    twist = detect_twist(system)

    def is_symmetry_group(text: str) -> bool:
        if twist is None:
            return is_symmetry(f"group({text})")
        # Under a twist k = 0 need not exist, so translations and point operations are tested separately.
        if text == "space(G)":
            assert system.geometry is not None
            is_symmorphic = not system.geometry.bond_operations.shifts.any()
            return is_symmorphic and is_symmetry_group("translations(G)") and is_symmetry_group("point(G)")
        specs = _list_spatial_specs(text, system, twist)
        return all(is_symmetry(entry.spec) for entry in (specs if text == "point(G)" else specs[:1]))

    candidates = ["space(G)", "translations(G)", "point(G)"] if system.geometry else ["aut(G)"]
    text = next(filter(is_symmetry_group, candidates), None)
    spatial = [] if text is None else _list_spatial_specs(text, system, twist)
    if not is_symmetry("spinflip(1)"):
        return spatial
    flips = ["spinflip(1)", "spinflip(-1)"]
    if not spatial:
        return [SectorSpec(flip, None, 1) for flip in flips]
    return [
        entry._replace(spec=f"{entry.spec} |> {flip}") for entry, flip in itertools.product(spatial, flips)
    ]


def _list_stars(group: Symmetries, winding_offset: np.ndarray | float) -> list[tuple[np.ndarray, int]]:
    """Return the shortest momentum and the size of each orbit of the momenta under `group`."""
    geometry, operations = group.geometry, group.operations
    assert geometry is not None and operations is not None
    stars = []
    visited: set[tuple[float, ...]] = set()
    momenta = geometry.list_momenta(winding_offset)
    for k in sorted(momenta, key=lambda k: tuple(np.r_[k @ k, -k].round(_DECIMALS))):
        images = geometry.compute_reduced_momenta(operations.point_group @ k)[:, geometry.periodic]
        star = set(map(tuple, images.round(_DECIMALS).tolist()))
        if not star & visited:
            visited |= star
            stars.append((k, len(star)))
    return stars


def _list_spatial_specs(text: str, system: System, twist: np.ndarray | None) -> list[SectorSpec]:
    context, group = _evaluate_group(text, system)
    offsets: Sequence[np.ndarray | float] = [0.0]
    if twist is not None:
        group, offsets = restrict_to_twist(context, group, twist), list_winding_offsets(system.space, twist)
    twist_argument = "" if twist is None else f"twist={format_momentum(twist)}"
    if (
        group.geometry is None
        or group.operations is None
        or text == "point(G)"
        or not group.geometry.periodic.any()
    ):
        labels = list(find_named_irreps(group, None)) or _list_numbered_labels(group, None)
        return [SectorSpec(_format_group_stage(text, label, "", twist_argument), None, 1) for label in labels]
    specs = []
    for momentum, size in (star for offset in offsets for star in _list_stars(group, offset)):
        little_group, k_argument = (
            find_little_group(context, group, momentum),
            f"k={format_momentum(momentum)}",
        )
        assert little_group.operations is not None
        # A cell that is not primitive has shorter translations, which labels do not distinguish.
        is_primitive = np.count_nonzero(little_group.operations.is_translation) == len(group.geometry.cells)
        labels = list(find_named_irreps(little_group, momentum)) if is_primitive else []
        if len(labels) == 1 or (not labels and twist is not None):
            stages = [f"translate({', '.join(filter(None, [k_argument, twist_argument]))})"]
        else:
            labels = labels or _list_numbered_labels(little_group, momentum)
            stages = [_format_group_stage(text, label, k_argument, twist_argument) for label in labels]
        specs += [SectorSpec(stage, momentum, size) for stage in stages]
    return specs


def _list_numbered_labels(group: Symmetries, momentum: np.ndarray | None) -> list[str]:
    return [f"irrep({n})" for n in range(len(compute_numbered_characters(group, momentum)))]


def _format_group_stage(group: str, label: str, k_argument: str, twist_argument: str) -> str:
    arguments = [group, k_argument, label if "=" in label else f"chars={label}", twist_argument]
    return f"group({', '.join(filter(None, arguments))})"
