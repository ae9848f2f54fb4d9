"""Static checks that need no system: unknown names and keywords, and constants of the wrong type."""

from collections.abc import Collection, Iterator
from itertools import islice

from projdsl.errors import EvaluationError, SpecError
from projdsl.language.arguments import BoundArgument, bind_arguments, convert_argument
from projdsl.language.arithmetic import RESERVED_NAMES, WORDS
from projdsl.language.context import System
from projdsl.language.evaluator import PARAMETER_KINDS, Evaluator, convert_to_call
from projdsl.language.expansion import expand_definitions, list_stages
from projdsl.language.name_errors import make_kind_error, make_unknown_name_error
from projdsl.language.operator_arithmetic import ARITHMETIC_HINT
from projdsl.language.plugins import resolve_entry
from projdsl.language.predicates import PREDICATE_NAMES, Predicate
from projdsl.language.registry import Entry, Kind
from projdsl.syntax import nodes, parse

_MAX_ERROR_COUNT = 50


def check_expression(text: str, kind: Kind = "stage", bound: Collection[str] = ("G",)) -> list[SpecError]:
    """Check an expression without building a system or importing JAX.

    Args:
        text: The source text.
        kind: The expected kind of its value.
        bound: The free names that will be bound when it is evaluated.

    Returns:
        Up to 50 distinct errors, in source order. The list is empty if the expression is valid.
    """
    try:
        spec = parse(text)
        body = expand_definitions(spec)
        roots = list_stages(body) if kind == "stage" else [body]
    except SpecError as error:
        return [error]
    checker = _Checker(bound, [definition.name.name for definition in spec.definitions])
    found_errors = (error for root in roots for error in checker.check_root(root, kind))
    errors: list[SpecError] = []
    try:
        for found_error in islice(found_errors, _MAX_ERROR_COUNT):
            errors.append(found_error)  # Appended singly, so that a PluginError keeps the earlier errors.
    except SpecError as error:
        errors.append(error)
    return list({(error.message, error.span): error for error in errors}.values())


def check_definition(text: str, bound: Collection[str]) -> list[SpecError]:
    """Return the errors of an expression of unknown kind, or none if it is valid as part of a predicate."""
    spec = parse(text)
    body, defined_names = expand_definitions(spec), [definition.name.name for definition in spec.definitions]
    errors, predicate_errors = (
        list(islice(_Checker(bound, defined_names).check_node(body, in_predicate), _MAX_ERROR_COUNT))
        for in_predicate in (False, True)
    )
    return errors if predicate_errors else []


def _resolve_name(name: nodes.Name, preferred_kind: Kind | None) -> Entry | None:
    try:
        return resolve_entry(name.name, preferred_kind)
    except SpecError as error:
        raise error.with_default_span(name.span) from error


class _Checker:
    """Visits each node once, so the time is linear even where `let` names share subtrees."""

    def __init__(self, bound_names: Collection[str], defined_names: list[str]) -> None:
        self._bound_names = bound_names
        self._suggested_names = [*bound_names, *defined_names]
        self._visited: set[tuple[int, bool]] = set()
        self._visited_roots: set[int] = set()
        self._constant_cache: dict[int, bool] = {}
        self._evaluator = Evaluator(System(), {})

    def check_root(self, node: nodes.Node, kind: Kind) -> Iterator[SpecError]:
        """Yield the errors of an expression whose value must be of `kind`."""
        if id(node) in self._visited_roots:
            return
        self._visited_roots.add(id(node))
        if kind == "hamiltonian" and isinstance(node, nodes.Unary | nodes.Binary):
            yield from self._check_hamiltonian_arithmetic(node)
        elif kind == "space" and isinstance(node, nodes.Binary) and node.operator == "*":
            for factor in node.iterate_children():
                yield from self.check_root(factor, kind)
        elif not isinstance(node, nodes.Name | nodes.Call):
            yield make_kind_error(kind, node)
        elif (name := convert_to_call(node).function).name in self._bound_names:
            yield from self.check_node(node)
        elif (entry := _resolve_name(name, kind)) is None:
            yield make_unknown_name_error(name, self._suggested_names, kind)
        elif entry.kind != kind:
            yield make_kind_error(kind, node, entry.kind)
        else:
            yield from self.check_node(node, expected=kind)

    def _check_hamiltonian_arithmetic(self, node: nodes.Unary | nodes.Binary) -> Iterator[SpecError]:
        operands = list(node.iterate_children())
        match node.operator, [self._is_constant(operand) for operand in operands]:
            case ("+" | "-", _) | ("*", [True, True]):
                terms, factors = operands, []
            case "*", [True, False]:
                terms, factors = operands[1:], operands[:1]
            case "*" | "/", [False, True]:
                terms, factors = operands[:1], operands[1:]
            case _:
                # An unknown name in a factor is the more specific cause.
                errors = list(islice(self.check_node(node), _MAX_ERROR_COUNT))
                message = f"{node.operator} is not defined for these operands"
                yield from errors or [EvaluationError(message, node.span, ARITHMETIC_HINT)]
                return
        for factor in factors:
            try:
                self._evaluator.evaluate_node(factor)
            except SpecError as error:
                yield error
        for term in terms:
            yield from self.check_root(term, "hamiltonian")

    def check_node(
        self, node: nodes.Node, in_predicate: bool = False, expected: Kind | None = None
    ) -> Iterator[SpecError]:
        if isinstance(node, nodes.Number) or (id(node), in_predicate) in self._visited:
            return
        self._visited.add((id(node), in_predicate))
        if isinstance(node, nodes.Pipe):
            for stage in node.stages:
                yield from self.check_node(stage, expected="stage")
        elif isinstance(node, nodes.Name | nodes.Call):
            yield from self._check_call(convert_to_call(node), in_predicate, expected)
        else:
            for child in node.iterate_children():
                yield from self.check_node(child, in_predicate, expected)

    def _check_call(self, call: nodes.Call, in_predicate: bool, expected: Kind | None) -> Iterator[SpecError]:
        name, local_names = call.function.name, PREDICATE_NAMES if in_predicate else ()
        is_reserved = name in RESERVED_NAMES and not (in_predicate and name in WORDS)
        if name in self._bound_names or is_reserved or name in local_names:
            for node in (*call.arguments, *(keyword.value for keyword in call.keywords)):
                yield from self.check_node(node, in_predicate)
            return
        entry = None if in_predicate else _resolve_name(call.function, expected)
        if entry is None:
            choices = [*self._suggested_names, *local_names]
            yield make_unknown_name_error(call.function, choices, expected, in_predicate)
            return
        try:
            arguments = bind_arguments(entry, call)
        except SpecError as error:
            yield error
            return
        for argument in arguments:
            yield from self._check_argument(argument)

    def _check_argument(self, argument: BoundArgument) -> Iterator[SpecError]:
        parameter, _, node = argument
        is_predicate = parameter.annotation is Predicate
        found_errors = self.check_node(node, is_predicate, PARAMETER_KINDS.get(parameter.name))
        errors = list(islice(found_errors, _MAX_ERROR_COUNT))
        yield from errors
        if not errors and not is_predicate and self._is_constant(node):
            try:
                convert_argument(self._evaluator.evaluate_node(node), parameter, node)
            except SpecError as error:
                yield error

    def _is_constant(self, node: nodes.Node) -> bool:
        if isinstance(node, nodes.Name):
            return node.name not in self._bound_names and node.name in RESERVED_NAMES
        if isinstance(node, nodes.Number | nodes.Pipe):
            return isinstance(node, nodes.Number)
        if id(node) not in self._constant_cache:
            self._constant_cache[id(node)] = all(map(self._is_constant, node.iterate_children()))
        return self._constant_cache[id(node)]
