"""Evaluation of syntax trees. Names resolve to the bindings and the registry, and to nothing else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from numbers import Number
from typing import Any

import numpy as np

from projdsl.errors import EvaluationError, Note, Span, SpecError
from projdsl.language.arguments import bind_arguments, convert_argument, quote_source
from projdsl.language.arithmetic import (
    BINARY_OPERATORS,
    CONSTANTS,
    FUNCTIONS,
    UNARY_OPERATORS,
    WORDS,
    apply_scalar_function,
)
from projdsl.language.context import Context, System
from projdsl.language.expansion import expand_definitions, list_stages
from projdsl.language.indexing import check_slice_bounds
from projdsl.language.irreps import Label
from projdsl.language.name_errors import make_kind_error, make_unknown_name_error
from projdsl.language.operator_arithmetic import (
    combine_operators,
    is_hilbert_space,
    is_operator,
    multiply_spaces,
)
from projdsl.language.operator_terms import is_zero_operator
from projdsl.language.plugins import is_step_class, resolve_entry
from projdsl.language.predicates import Predicate
from projdsl.language.registry import Entry, Kind
from projdsl.language.symmetries import Symmetries, is_netket_group, multiply_groups
from projdsl.plan.steps import Custom, Step
from projdsl.syntax import nodes, parse, unparse

PARAMETER_KINDS: dict[str, Kind] = {"group": "group", "chars": "label", "k": "momentum", "stages": "stage"}
"""The kind of entry that a parameter of each name expects."""


@dataclass(frozen=True)
class Stages:
    """The value of a pipeline."""

    steps: tuple[Step, ...]
    described_as = "a pipeline of stages"


def evaluate_expression(
    text: str, kind: Kind, system: System | None = None, bindings: Mapping[str, Any] | None = None
) -> Any:
    """Evaluate an expression that must be of one kind, such as a lattice or a model.

    Args:
        text: The source text.
        kind: The expected kind.
        system: The system on which entries are evaluated. The default has no graph and no space.
        bindings: Values of free names. They shadow the registry.

    Returns:
        `Stages` for the kind "stage", and otherwise the value that the entry returns.

    Raises:
        ParseError: If `text` does not follow the grammar.
        EvaluationError: If a name is unknown, an argument is invalid, or the value has another kind.
    """
    evaluator, body = Evaluator(system or System(), bindings or {}), expand_definitions(parse(text))
    if kind == "stage":
        return evaluator.evaluate_stages(body)
    if isinstance(body, nodes.Name | nodes.Call):
        name = convert_to_call(body).function
        if name.name not in evaluator.bindings:
            entry = resolve_entry(name.name, kind)
            if entry is None:
                raise make_unknown_name_error(name, list(evaluator.bindings), kind)
            if entry.kind != kind:
                raise make_kind_error(kind, body, entry.kind)
    elif kind not in ("group", "hamiltonian", "space"):
        raise make_kind_error(kind, body)
    value = evaluator.evaluate_node(body, kind)
    if (kind == "hamiltonian" and not is_operator(value)) or (
        kind == "space" and not is_hilbert_space(value)
    ):
        raise make_kind_error(kind, body)
    if kind == "hamiltonian" and is_zero_operator(value):
        raise EvaluationError(f"every coupling of {quote_source(body, 'the Hamiltonian')} is zero", body.span)
    return value


def convert_to_call(node: nodes.Name | nodes.Call) -> nodes.Call:
    """Return `node` as a call. A bare name is a call with no arguments."""
    return node if isinstance(node, nodes.Call) else nodes.Call(node.span, node, (), ())


def _build_bound_step(
    function: Callable[..., Any], arguments: tuple[object, ...], keywords: dict[str, object], span: Span
) -> Step:
    """Instantiate a bound `Step` subclass, or wrap a bound `wrap_model` function in a `Custom` step."""
    if not is_step_class(function):
        return Custom(function, arguments, keywords)
    try:
        return function(*arguments, **keywords)
    except TypeError as error:
        raise EvaluationError(f"cannot instantiate {function.__name__}: {error}", span) from error


class Evaluator:
    """Evaluates nodes on one system, and collects the notes that entries add."""

    def __init__(self, system: System, bindings: Mapping[str, Any]) -> None:
        self.system = system
        self.bindings = {**({} if system.graph is None else {"G": system.graph}), **bindings}
        self.notes: list[Note] = []
        self._pipeline_state: dict[str, Any] = {}
        # The node is stored with its value so that its id cannot be reused.
        self._cache: dict[int, tuple[nodes.Node, Any]] = {}

    def evaluate_stages(self, node: nodes.Node) -> Stages:
        """Evaluate a pipeline to its steps, each with its source text attached."""
        steps: list[Step] = []
        for stage in list_stages(node):
            value = self.evaluate_node(stage, "stage")
            if isinstance(value, Symmetries) or is_netket_group(value):
                raise make_kind_error("stage", stage, "group")
            if callable(value) and not isinstance(value, Step) and isinstance(stage, nodes.Name):
                value = _build_bound_step(value, (), {}, stage.span)
            if not isinstance(value, Step):
                raise make_kind_error("stage", stage)
            steps.append(value.with_source(unparse(stage), stage.span))
        return Stages(tuple(steps))

    def evaluate_node(self, node: nodes.Node, preferred_kind: Kind | None = None) -> Any:
        """Return the value of `node`. `preferred_kind` selects among entries that share a name."""
        if isinstance(node, nodes.Number):
            return node.value
        # Every use of a `let` name is the same node, which is evaluated once.
        if id(node) not in self._cache:
            try:
                self._cache[id(node)] = node, self._compute_value(node, preferred_kind)
            except SpecError as error:
                raise error.with_default_span(node.span) from error.__cause__
        return self._cache[id(node)][1]

    def _compute_value(self, node: nodes.Node, preferred_kind: Kind | None) -> object:
        match node:
            case nodes.String(value=literal):
                return literal
            case nodes.List(items=items):
                return [self.evaluate_node(item) for item in items]
            case nodes.Tuple(items=items):
                return tuple(self.evaluate_node(item) for item in items)
            case nodes.Name(name=name) if name in (scope := CONSTANTS | WORDS | self.bindings):
                return scope[name]
            case nodes.Name() | nodes.Call():
                return self._evaluate_call(convert_to_call(node), preferred_kind)
            case nodes.Unary() | nodes.Binary():
                return self._evaluate_operator(node)
            case nodes.Slice(start=start, stop=stop, step=step):
                parts = (start, stop, step)
                return slice(*(None if part is None else self.evaluate_node(part) for part in parts))
            case nodes.Index():
                return self._evaluate_index(node)
        return self.evaluate_stages(node)

    def _evaluate_operator(self, node: nodes.Unary | nodes.Binary) -> object:
        is_unary = isinstance(node, nodes.Unary)
        operands = [self.evaluate_node(child) for child in node.iterate_children()]
        if any(map(is_operator, operands)):
            return combine_operators(node.operator, operands, node.span)
        if node.operator == "*" and all(map(is_hilbert_space, operands)):
            return multiply_spaces(operands[0], operands[1], node.span)
        if node.operator == "*" and not any(isinstance(operand, Number) for operand in operands):
            context = Context("*", node.span, self.system)
            return multiply_groups(context, operands[0], operands[1], quote_source(node, "the product"))
        function = UNARY_OPERATORS[node.operator] if is_unary else BINARY_OPERATORS[node.operator]
        return apply_scalar_function(function, operands, node.span)

    def _evaluate_index(self, node: nodes.Index) -> object:
        container = self.evaluate_node(node.target)
        if not isinstance(container, list | tuple | np.ndarray):
            raise EvaluationError("only a list can be indexed", node.target.span)
        index = self.evaluate_node(node.index)
        try:
            selection = container[index]
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            raise EvaluationError(f"bad index: {error}", node.index.span) from None
        check_slice_bounds(index, len(container), node.index.span)
        return selection

    def _evaluate_call(self, call: nodes.Call, preferred_kind: Kind | None) -> object:
        name = call.function.name
        if name in self.bindings:
            if not callable(self.bindings[name]) or isinstance(self.bindings[name], Step):
                raise EvaluationError(f"{name} is bound to a value and takes no arguments", call.span)
            arguments = tuple(self.evaluate_node(argument) for argument in call.arguments)
            keywords = {keyword.name.name: self.evaluate_node(keyword.value) for keyword in call.keywords}
            return _build_bound_step(self.bindings[name], arguments, keywords, call.span)
        if name in FUNCTIONS:
            if len(call.arguments) != 1 or call.keywords:
                raise EvaluationError(f"{name} takes one number", call.span)
            return apply_scalar_function(FUNCTIONS[name], [self.evaluate_node(call.arguments[0])], call.span)
        if name in CONSTANTS or name in WORDS:
            raise EvaluationError(f"{name} takes no arguments", call.span)
        entry = resolve_entry(name, preferred_kind)
        if entry is None:
            raise make_unknown_name_error(call.function, list(self.bindings))
        return self._call_entry(entry, call)

    def _call_entry(self, entry: Entry, call: nodes.Call) -> object:
        arguments: list[object] = []
        keywords: dict[str, object] = {}
        spans: dict[str, Span] = {}
        for parameter, keyword, node in bind_arguments(entry, call):
            is_variadic = parameter.kind is parameter.VAR_POSITIONAL
            spans[keyword or (str(len(arguments)) if is_variadic else parameter.name)] = node.span
            value = self._evaluate_argument(parameter, node)
            if keyword is None:
                arguments.append(value)
            else:
                keywords[keyword] = value
        context = Context(
            call.function.name, call.span, self.system, self.bindings, spans, self.notes, self._pipeline_state
        )
        return entry.function(context, *arguments, **keywords)

    def _evaluate_argument(self, parameter: Parameter, node: nodes.Node) -> object:
        if parameter.annotation is Predicate:
            return Predicate.from_tree(node, self.system, self.bindings, self.evaluate_node)
        if parameter.annotation is Stages:
            return self.evaluate_stages(node)
        if parameter.name == "chars" and node == nodes.Name(node.span, "T") and "T" not in self.bindings:
            return Label("T")  # T is both a group and a label.
        return convert_argument(
            self.evaluate_node(node, PARAMETER_KINDS.get(parameter.name)), parameter, node
        )
