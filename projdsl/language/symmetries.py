"""The values of group expressions, and their construction from lists, generators and products."""

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from projdsl.errors import EvaluationError, LimitError
from projdsl.language.context import Context
from projdsl.symmetry.action import Action
from projdsl.symmetry.characters import sort_lexicographically
from projdsl.symmetry.geometry import Geometry
from projdsl.symmetry.group import Group, GroupTooLarge, get_order_limit, require_listable
from projdsl.symmetry.lifts import lift_to_modes
from projdsl.symmetry.operations import Operations, find_matrix_indices
from projdsl.symmetry.order import MAX_PHASE_ORDER, compute_permutation_group_order, has_finite_phase_group
from projdsl.symmetry.pointgroups import generate_matrix_group
from projdsl.symmetry.space import MAX_MODES

_SHORT_REPR = reprlib.Repr(maxlist=16, maxtuple=16, maxlevel=2)


@dataclass(frozen=True, eq=False)
class Element:
    """The value of `element(...)`: one unitary on the modes of the Hilbert space."""

    action: Action
    described_as = "an element"


@dataclass(frozen=True, eq=False, repr=False)
class Symmetries(Sequence):
    """An enumerated group. As a sequence it gives the permutations, in the order that `chars` follows.

    Attributes:
        name: The name in messages.
        listed: The elements. If they have a space, they act on its modes. Otherwise they act on
            `n_vertices` vertices and then on the variables, which are sites or edges.
        n_vertices: The number of leading points that only distinguish elements and carry no variable.
        generators: The generators as the user gave them, if any.
        geometry: The lattice on which the group acts, if known.
        operations: The affine map of each element, if all have one.
        is_automorphisms: Whether the group is Aut(G).
        is_maximal: Whether the group is defined as all symmetries of a type, so that a twist may reduce it.
    """

    name: str
    listed: Action
    n_vertices: int = 0
    generators: Action | None = None
    geometry: Geometry | None = None
    operations: Operations | None = None
    is_automorphisms: bool = False
    is_maximal: bool = False
    described_as = "a group"

    @staticmethod
    def from_operations(name: str, geometry: Geometry, operations: Operations) -> "Symmetries":
        """Return the group whose elements are the `operations` of `geometry`."""
        return Symmetries(name, Action.create(operations.perms), geometry=geometry, operations=operations)

    def restrict_to_variables(self, elements: Action) -> Action:
        """Remove the `n_vertices` leading points from `elements`."""
        if not self.n_vertices:
            return elements
        flip = None if elements.flip is None else elements.flip[:, self.n_vertices :]
        return Action.create(elements.perm[:, self.n_vertices :] - self.n_vertices, flip)

    @cached_property
    def group(self) -> Group:
        """The multiplication structure, in which each distinct element appears once."""
        return Group.generate_from_elements(self.listed if self.generators is None else self.generators)

    @cached_property
    def group_indices(self) -> np.ndarray:
        """The index in `group` of each listed element."""
        return self.group.find_indices(self.listed)

    @property
    def permutations(self) -> np.ndarray:
        """The image of each variable, with shape [element, variable]."""
        return self.listed.perm[:, self.n_vertices :] - self.n_vertices

    @property
    def negated(self) -> np.ndarray:
        """Whether each variable's edge is reversed and its charge negated, with shape [element, variable]."""
        flip = self.listed.flip
        return (np.zeros(self.listed.perm.shape, bool) if flip is None else flip)[:, self.n_vertices :]

    @property
    def vertex_permutations(self) -> np.ndarray:
        """The image of each vertex, with shape [element, vertex]."""
        return self.listed.perm[:, : self.n_vertices or None]

    def __len__(self) -> int:
        return len(self.listed)

    def __getitem__(self, index: int | slice) -> np.ndarray:  # type: ignore[override]
        return self.listed.perm[index, self.n_vertices :] - self.n_vertices

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.permutations, dtype)

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self)} elements>"


def sort_elements(group: Group) -> Action:
    """Return the elements of `group` in lexicographic order."""
    return group.elements[sort_lexicographically(group)]


def read_permutation(context: Context, value: Any, subject: str, argument: str) -> list[int]:
    """Validate one permutation.

    Args:
        context: The call site.
        value: A list or array of images, or a NetKet `Permutation`.
        subject: The name of `value` in an error message.
        argument: The argument that an error underlines.

    Returns:
        The images.

    Raises:
        EvaluationError: If `value` is not a permutation of at most `MAX_MODES` sites.
    """
    value = getattr(value, "permutation_array", value)
    items = np.asarray(value).tolist() if hasattr(value, "__array__") else value
    subject = f"{subject}, {_SHORT_REPR.repr(items)},"
    if not isinstance(items, list | tuple | range) or not len(items):
        cause = "List the image of each site: [1, 2, 3, 0]."
    elif len(items) > MAX_MODES:
        message = f"{subject} has {len(items):,} sites, and the limit is {MAX_MODES:,}"
        raise context.make_error(message, argument=argument)
    elif not all(issubclass(t, int | float | np.integer) and t is not bool for t in set(map(type, items))):
        cause = "Its entries must be site indices."
    elif missing := set(range(len(items))) - set(items):
        cause = f"Each of 0 to {len(items) - 1} must appear once, and {min(missing)} does not."
    else:
        return list(items)
    raise context.make_error(f"{subject} is not a permutation", cause, argument=argument)


def read_permutations(context: Context, values: Iterable[object], *, is_variadic: bool = False) -> Action:
    """Validate permutations of equal length. `is_variadic` states that each is a separate argument."""
    rows: list[list[int]] = []
    for index, value in enumerate(values):
        argument = str(index) if is_variadic else "elements"
        rows.append(row := read_permutation(context, value, f"element {index}", argument))
        if len(row) != len(rows[0]):
            message = f"element {index} has length {len(row)}, and element 0 has {len(rows[0])}"
            raise context.make_error(message, argument=argument)
    if not rows:
        raise context.make_error("a group needs at least one permutation")
    return Action.create(rows)


def is_netket_group(value: object) -> bool:
    """Return whether `value` has the interface of NetKet's `PermutationGroup`."""
    return hasattr(value, "to_array") and hasattr(value, "elems")


def read_listed_group(context: Context, name: str, value: Any) -> Symmetries:
    """Convert the value of a `group` argument to `Symmetries`.

    Args:
        context: The call site.
        name: The name of the group in messages.
        value: `Symmetries`, a NetKet group, all permutations of a group, or an `Element` as generator.

    Returns:
        The group, with its elements in the given order.

    Raises:
        EvaluationError: If `value` has another type, or its permutations are not closed under composition.
        GroupTooLarge: If the group exceeds the limit on the order.
    """
    if isinstance(value, Symmetries):
        return value
    if isinstance(value, Element):
        return generate_group("the generated group", value.action)
    if is_netket_group(value):
        try:
            value = np.argsort(value.to_array(), axis=1)  # NetKet lists the inverse maps
        except Exception as error:
            message = f"NetKet cannot list {name} as permutations: {error}"
            raise context.make_error(message, argument="group") from error
    value = list(np.asarray(value)) if getattr(value, "shape", ()) else value
    if not isinstance(value, list | tuple):
        raise context.make_error(
            f"{name} is not a group",
            "Give one such as aut(G), C4v or generated([1, 2, 3, 0]),",
            "a NetKet PermutationGroup, or a list of permutations.",
            argument="group",
        )
    require_listable(name, len(value), 1)
    listed = read_permutations(context, value)
    _require_group_axioms(context, listed)
    return Symmetries(name, listed)


def _require_group_axioms(context: Context, listed: Action) -> None:
    """Raise unless `listed` is closed under composition and repeats all elements equally often."""
    keys, counts = np.unique(listed.keys, return_counts=True)
    try:
        is_closed = len(Group.generate_from_elements(listed, limit=len(keys))) == len(keys)
    except GroupTooLarge:
        is_closed = False
    if not is_closed:
        raise _make_closure_error(context, listed)
    if counts.min() != counts.max():
        first, second = np.flatnonzero(listed.keys == keys[counts.argmax()])[:2]
        raise context.make_error(f"elements {first} and {second} are the same permutation", "List each once.")


def _make_closure_error(context: Context, listed: Action) -> EvaluationError:
    for row in range(len(listed)):
        products = listed[row].compose(listed)
        if len(unlisted := np.flatnonzero(~np.isin(products.keys, listed.keys))):
            break
    return context.make_error(
        "the permutations do not form a group",
        f"Element {row} after element {unlisted[0]} is {products[unlisted[0]].describe()},"
        " which is not listed.",
        "Use generated(...) for the group that they generate.",
        argument="group",
    )


def generate_group(name: str, generators: Action) -> Symmetries:
    """Enumerate a group from its generators.

    Args:
        name: The name of the group in messages.
        generators: Signed permutations, or unitaries on a Hilbert space.

    Returns:
        The group, with its elements in lexicographic order.

    Raises:
        LimitError: If the group is infinite, or exceeds the limit on the order.
    """
    points = generators.perm
    if generators.flip is not None:
        # A signed permutation is an ordinary permutation of the points and their negatives.
        points = np.hstack([points + generators.size * flip for flip in (generators.flip, ~generators.flip)])
    order, exact = compute_permutation_group_order(points, get_order_limit(generators.size))
    has_phases = bool(generators.phase_table.any())
    require_listable(name, order, generators.size, exact=exact and not has_phases)
    if has_phases and not has_finite_phase_group(generators):
        raise LimitError(
            f"{name} contains a phase whose order is infinite or above {MAX_PHASE_ORDER:,}",
            None,
            "The phases around each cycle of sites must sum to a rational multiple of pi, in full precision.",
            "For twisted boundaries use translate(twist=...).",
        )
    return Symmetries(name, sort_elements(Group.generate_from_elements(generators)), generators=generators)


def lift_to_space(context: Context, group: Symmetries, elements: Action) -> Action:
    """Let symmetries of sites or edges act on the modes of the Hilbert space.

    Args:
        context: The call site, which has the Hilbert space.
        group: The group that `elements` belong to.
        elements: Symmetries in the form of `group.listed`.

    Returns:
        The symmetries on the modes.

    Raises:
        EvaluationError: If the group and the Hilbert space have different sites.
    """
    if elements.space is not None:
        return elements
    elements = group.restrict_to_variables(elements)
    space, size = context.space, elements.size
    if size in (space.size, space.n_sites):
        return lift_to_modes(elements, space)
    graph = None if context.system.graph is None else context.system.multigraph
    on_edges = group.n_vertices or (graph is not None and graph.oriented and size == graph.n_edges)
    divides_space = size and space.size % size == 0 and space.kind not in ("fermion", "tensor")
    if on_edges and divides_space:
        return lift_to_modes(elements, space)
    if group.is_automorphisms and on_edges:
        hint = "The variables are on the edges here. For variables on the vertices write aut(G, on=sites)."
    elif group.is_automorphisms and graph is not None and graph.n_edges and space.size % graph.n_edges == 0:
        hint = "For variables on the edges write aut(G, on=edges)."
    elif group.is_automorphisms or group.geometry is not None:
        hint = "The lattice and the Hilbert space must have the same sites."
    else:
        hint = f"{elements[len(elements) - 1].describe()} has length {size}, and must have {space.n_sites}."
    raise context.make_error(
        f"{group.name} acts on {size} {'edges' if on_edges else 'sites'},"
        f" and the Hilbert space has {space.n_sites} sites",
        hint,
        "NetKet's a * b merges equal factors: nk.hilbert.TensorHilbert(a, b) keeps them."
        if divides_space
        else "",
        argument="group",
    )


def multiply_groups(context: Context, left: object, right: object, name: str) -> Symmetries:
    """Evaluate `left * right`.

    Args:
        context: The call site.
        left: Any value that `read_listed_group` accepts, other than an `Element`.
        right: Likewise.
        name: The name of the product in messages.

    Returns:
        The group that both operands generate.

    Raises:
        EvaluationError: If an operand is not a group, or the operands act on different sites.
    """
    if isinstance(left, Element) or isinstance(right, Element):
        raise context.make_error(
            "* multiplies groups, and element(...) is one unitary",
            "Write generated(element(...)) for its group, or one element(...) with images, flip and phases.",
        )
    a, b = (
        read_listed_group(context, "the left side", left),
        read_listed_group(context, "the right side", right),
    )
    parts = [side.generators or side.group.elements[side.group.generators] for side in (a, b)]
    if a.listed.space is not None or b.listed.space is not None:
        parts = [lift_to_space(context, side, part) for side, part in zip((a, b), parts, strict=True)]
    elif a.n_vertices != b.n_vertices:
        parts = [side.restrict_to_variables(part) for side, part in zip((a, b), parts, strict=True)]
    if parts[0].size != parts[1].size:
        raise context.make_error(f"the two groups act on {parts[0].size} and {parts[1].size} sites")
    product = replace(
        generate_group(name, Action.concatenate([*parts, parts[0].build_identity()])),
        n_vertices=a.n_vertices * (a.n_vertices == b.n_vertices),
        generators=None if a.generators is None or b.generators is None else Action.concatenate(parts),
    )
    return _attach_operations(product, a, b) or product


def _attach_operations(product: Symmetries, a: Symmetries, b: Symmetries) -> Symmetries | None:
    """Return `product` as affine maps, if its factors `a` and `b` are such maps of the same lattice."""
    if a.geometry is None or b.geometry is None or a.operations is None or b.operations is None:
        return None
    if a.geometry.positions is not b.geometry.positions:
        return None
    # On a small cluster several operations act alike, so the permutations do not determine the rotations.
    rotations = generate_matrix_group([*a.operations.point_group, *b.operations.point_group])
    has_shifts = a.operations.shifts.any() or b.operations.shifts.any()
    # The geometries differ if a factor has a `step`. The finest one that fits defines the momenta.
    for geometry in sorted({a.geometry, b.geometry}, key=lambda geometry: -len(geometry.cells)):
        if has_shifts and not np.isin(geometry.translations.keys, product.listed.keys).all():
            continue
        operations = geometry.site_operations
        operations = operations[find_matrix_indices(operations.rotations, rotations) >= 0]
        operations = (
            geometry.compose_with_translations(operations) if has_shifts else operations.origin_stabilizer
        )
        operations = operations[np.isin(operations.keys, product.listed.keys)]
        if np.isin(product.listed.keys, operations.keys).all():
            return Symmetries.from_operations(product.name, geometry, operations)
    return None
