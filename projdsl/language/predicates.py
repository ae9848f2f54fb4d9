"""The predicates of `keep`, evaluated on batches of configurations."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from projdsl.errors import EvaluationError, LimitError, Span, format_list
from projdsl.language.arithmetic import BINARY_OPERATORS, UNARY_OPERATORS
from projdsl.language.context import MISSING_GRAPH_HINT, System
from projdsl.language.indexing import resolve_indices
from projdsl.plan.masks import Condition
from projdsl.symmetry.space import Array, Space
from projdsl.syntax import nodes, unparse

VARIABLES = ("s", "sz", "n", "n_up", "n_dn")
BOND_INDICES = ("bond_i", "bond_j")
REDUCTIONS = ("sum", "all", "any")
PREDICATE_NAMES = (*VARIABLES, *BOND_INDICES, *REDUCTIONS)
"""The names that exist only inside a predicate."""
MAX_TERMS = 5000

_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_COMPARISON_TOLERANCE = 1e-6
_MIN_COMPARISON_VIOLATION = 0.5

type Variables = dict[str, Array]
"""Predicate variables by name, each of shape [configuration, site]."""


def build_predicate_variables(space: Space, levels: Array) -> Variables:
    """Compute the variables that `space` defines, for `levels` of shape [configuration, mode].

    On a tensor product, each variable is concatenated over the factors that define it.
    """
    values = space.to_values(levels).astype(float)
    variables = {"s": values}
    if space.kind == "tensor":
        pairs = zip(space.factors, space.factor_slices, strict=True)
        factors = [build_predicate_variables(factor, levels[:, modes]) for factor, modes in pairs]
        for name in VARIABLES[1:]:
            if parts := [factor[name] for factor in factors if name in factor]:
                variables[name] = levels.__array_namespace__().concat(parts, axis=1)
    if space.kind == "spin":
        variables["sz"] = values / 2
    if space.kind in ("boson", "qubit", "fermion"):
        blocks = values.reshape(len(values), space.spin_states, -1)
        variables["n"] = blocks.sum(axis=1)
        if space.spin_states == 2:
            n_dn, n_up = blocks[:, 0], blocks[:, 1]
            variables |= {"n_dn": n_dn, "n_up": n_up, "sz": (n_up - n_dn) / 2}
    return variables


@dataclass(frozen=True, eq=False)
class _BondIndices:
    """The value of `bond_i` or `bond_j`: one end of each edge of a graph with `site_count` sites."""

    sites: tuple[int, ...]
    site_count: int

    def __repr__(self) -> str:
        return f"bonds{self.sites}"


def _build_bond_indices(name: nodes.Name, system: System) -> _BondIndices:
    if system.graph is None:
        raise EvaluationError(f"{name.name} needs a lattice", name.span, MISSING_GRAPH_HINT)
    graph, end = system.multigraph, BOND_INDICES.index(name.name)
    if not graph.n_edges:
        raise EvaluationError(f"{name.name} needs a graph with at least one edge", name.span)
    return _BondIndices(tuple(edge[end] for edge in graph.ends), graph.n_nodes)


def _evaluate_constants(
    tree: nodes.Node, system: System, bound_names: Collection[str], evaluate: Callable[[nodes.Node], object]
) -> dict[Span, Any]:
    """Evaluate each maximal subexpression of `tree` that does not depend on the configuration."""
    cache: dict[int, bool] = {}

    def has_predicate_name(node: nodes.Node) -> bool:
        if isinstance(node, nodes.Name):
            return node.name in PREDICATE_NAMES and node.name not in bound_names
        if id(node) not in cache:
            cache[id(node)] = any(map(has_predicate_name, node.iterate_children()))
        return cache[id(node)]

    constants: dict[Span, Any] = {}
    pending, term_count = [tree], 0
    while pending:
        node, term_count = pending.pop(), term_count + 1
        if term_count > MAX_TERMS:
            raise LimitError(f"a predicate may have at most {MAX_TERMS:,} terms", tree.span)
        if not has_predicate_name(node):
            constants[node.span] = evaluate(node)
        elif isinstance(node, nodes.Name) and node.name in BOND_INDICES:
            constants[node.span] = _build_bond_indices(node, system)
        else:
            pending.extend(node.arguments if isinstance(node, nodes.Call) else node.iterate_children())
    return constants


def _subtract_with_tolerance(left: Array, right: Array) -> Array:
    """Return `left - right`, with differences within the comparison tolerance set to zero."""
    difference = left.astype(float) - right.astype(float)
    return difference * (abs(difference) > _COMPARISON_TOLERANCE)


@dataclass(frozen=True)
class Predicate(Condition):
    """A boolean expression of the configuration.

    Every intermediate value has shape [configuration, site], with length 1 on an axis that it is constant on.
    """

    tree: nodes.Node
    fingerprint: str
    """The constants as text, so that predicates with different bindings compare unequal."""
    constants: Mapping[Span, Any] = field(compare=False, repr=False)
    """The value of each constant subexpression, by its span."""

    @staticmethod
    def from_tree(
        tree: nodes.Node,
        system: System,
        bound_names: Collection[str],
        evaluate: Callable[[nodes.Node], object],
    ) -> "Predicate":
        """Compile and type-check a predicate.

        Args:
            tree: The expression.
            system: Provides the space, and the graph for `bond_i` and `bond_j`.
            bound_names: Names that shadow the predicate variables.
            evaluate: Returns the value of a constant subexpression.

        Raises:
            EvaluationError: If `tree` does not evaluate to one boolean for each configuration.
        """
        space, constants = system.space, _evaluate_constants(tree, system, bound_names, evaluate)
        fingerprint = repr([np.asarray(c).tolist() if hasattr(c, "ndim") else c for c in constants.values()])
        predicate = Predicate(space, tree, fingerprint, constants)
        variables = build_predicate_variables(space, np.zeros((2, space.size), np.int32))
        with np.errstate(all="ignore"):
            result = predicate._evaluate_node(tree, variables)
        if result.dtype != bool:
            hint = f"Compare it: {unparse(tree)} == 0"
            raise EvaluationError("keep needs a condition that is true or false", tree.span, hint)
        if result.shape[1] != 1:
            hint = f"Write all({unparse(tree)}) or any({unparse(tree)})."
            raise EvaluationError("this condition has one answer for each site", tree.span, hint)
        return predicate

    def is_satisfied(self, levels: Array) -> Array:
        with np.errstate(all="ignore"):
            result = self._evaluate_node(self.tree, build_predicate_variables(self.space, levels))[:, 0]
        return levels.__array_namespace__().broadcast_to(result, (len(levels),))

    def compute_violation(self, levels: np.ndarray, truth: bool = True) -> np.ndarray:
        with np.errstate(all="ignore"):
            variables = build_predicate_variables(self.space, levels)
            violation = self._compute_node_violation(self.tree, variables, truth)[:, 0]
        return np.broadcast_to(np.nan_to_num(violation, nan=1.0), (len(levels),))

    def describe(self) -> str:
        return f"keeps configurations with {unparse(self.tree)}"

    def _evaluate_node(self, node: nodes.Node, variables: Variables) -> Array:
        if node.span in self.constants:
            return self._get_constant_array(node)
        match node:
            case nodes.Name(name=name):
                if name not in variables:
                    hint = f"It has {format_list(variables)}."
                    raise EvaluationError(f"this Hilbert space has no {name}", node.span, hint)
                return variables[name]
            case nodes.Call(function=nodes.Name(name="abs"), arguments=(argument,), keywords=()):
                return abs(self._evaluate_node(argument, variables).astype(float))
            case nodes.Call(function=nodes.Name(name=name), arguments=(argument,), keywords=()) if (
                name in REDUCTIONS
            ):
                value = self._evaluate_node(argument, variables).astype(float if name == "sum" else bool)
                return getattr(value, name)(axis=1, keepdims=True)
            case nodes.Unary(operator=symbol, operand=operand):
                value = self._evaluate_node(operand, variables)
                return (
                    ~value.astype(bool) if symbol == "not" else UNARY_OPERATORS[symbol](value.astype(float))
                )
            case nodes.Binary():
                return self._evaluate_binary(node, variables)
            case nodes.Index(target=target, index=index) if index.span in self.constants:
                return self._select_entries(self._evaluate_node(target, variables), node)
        raise EvaluationError(
            "a predicate cannot compute this",
            node.span,
            "It has arithmetic, comparisons, and, or, not and constant indices,",
            "and sum, all, any and abs of one value.",
        )

    def _get_constant_array(self, node: nodes.Node) -> np.ndarray:
        value = self.constants[node.span]
        if isinstance(value, _BondIndices):
            name = node.span.text
            raise EvaluationError(f"{name} is valid only as an index", node.span, f"For example: s[{name}]")
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.asarray(None)
        if array.ndim > 1 or not array.size or array.dtype.kind not in "biuf":
            raise EvaluationError("a predicate computes with real numbers and flat lists of them", node.span)
        return array.reshape(1, -1).astype(bool if array.dtype == bool else float)

    def _select_entries(self, value: Array, node: nodes.Index) -> Array:
        index, length = self.constants[node.index.span], value.shape[1]
        if not isinstance(index, _BondIndices):
            return value[:, resolve_indices(index, length, node.index.span)]
        if length != index.site_count or self.space.kind == "charge":
            raise EvaluationError(
                f"{node.index.span.text} needs one value for each of the {index.site_count} sites of G",
                node.target.span,
                "Charges are on the edges." if self.space.kind == "charge" else f"This has {length} entries.",
            )
        return value[:, np.array(index.sites)]

    def _evaluate_binary(self, node: nodes.Binary, variables: Variables) -> Array:
        left, right = self._evaluate_operands(node, variables)
        if node.operator in ("and", "or"):
            left, right = left.astype(bool), right.astype(bool)
            return left & right if node.operator == "and" else left | right
        if node.operator in _COMPARISONS:
            return BINARY_OPERATORS[node.operator](_subtract_with_tolerance(left, right), 0)
        return BINARY_OPERATORS[node.operator](left.astype(float), right.astype(float))

    def _evaluate_operands(self, node: nodes.Binary, variables: Variables) -> tuple[Array, Array]:
        left, right = self._evaluate_node(node.left, variables), self._evaluate_node(node.right, variables)
        if 1 != left.shape[1] != right.shape[1] != 1:
            message = f"the two sides have {left.shape[1]} and {right.shape[1]} entries"
            raise EvaluationError(message, node.span)
        return left, right

    def _compute_node_violation(self, node: nodes.Node, variables: Variables, truth: bool) -> np.ndarray:
        """Return a non-negative penalty that is zero exactly where `node` evaluates to `truth`."""
        match None if node.span in self.constants else node:
            case nodes.Unary(operator="not", operand=operand):
                return self._compute_node_violation(operand, variables, not truth)
            case nodes.Call(function=nodes.Name(name="all" | "any" as name), arguments=(argument,)):
                violations = self._compute_node_violation(argument, variables, truth)
                reduce = violations.sum if (name == "all") == truth else violations.min
                return reduce(axis=1, keepdims=True)
            case nodes.Binary(operator="and" | "or" as symbol, left=left, right=right):
                combine = np.add if (symbol == "and") == truth else np.minimum
                return combine(*(self._compute_node_violation(n, variables, truth) for n in (left, right)))
            case nodes.Binary(operator=symbol) as comparison if symbol in _COMPARISONS:
                difference = _subtract_with_tolerance(*self._evaluate_operands(comparison, variables))
                is_satisfied = BINARY_OPERATORS[symbol](difference, 0) == truth
                return np.where(is_satisfied, 0.0, abs(difference) + _MIN_COMPARISON_VIOLATION)
        return 1.0 * (self._evaluate_node(node, variables).astype(bool) != truth)
