"""Binding of call arguments to an entry's parameters, and conversion to the annotated types."""

import cmath
import collections.abc
import numbers
import types
import typing
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from projdsl.errors import EvaluationError, format_list, format_suggestion
from projdsl.language.predicates import Predicate
from projdsl.language.registry import Entry
from projdsl.syntax import nodes

_MAX_QUOTED_LENGTH = 40

_TYPE_DESCRIPTIONS = {
    int: "a whole number",
    float: "a real number",
    complex: "a number",
    bool: "true or false",
    str: "a string in quotes",
    type(None): "none",
}
_ITEM_TYPE_DESCRIPTIONS = {
    int: "whole numbers",
    float: "real numbers",
    complex: "numbers",
    bool: "true and false",
}
_UNION_ORIGINS = (typing.Union, types.UnionType)
_SEQUENCE_ORIGINS = (collections.abc.Sequence, list)


class BoundArgument(NamedTuple):
    """An argument expression with its parameter. `keyword` is None for a positional argument."""

    parameter: Parameter
    keyword: str | None
    node: nodes.Node


def quote_source(node: nodes.Node, fallback: str = "this") -> str:
    """Return the source text of `node` for a message, or `fallback` if it has 40 characters or more."""
    return node.span.text if len(node.span.text) < _MAX_QUOTED_LENGTH else fallback


def bind_arguments(entry: Entry, call: nodes.Call) -> list[BoundArgument]:
    """Match each argument of `call` with a parameter of `entry`, by Python's rules.

    Returns:
        The positional arguments, then the keyword arguments, in source order.

    Raises:
        EvaluationError: If an argument is surplus, unknown, repeated or missing.
    """
    usage = f"It is written {entry.usage}."
    bound = _bind_positional_arguments(entry, call, usage)
    for keyword in call.keywords:
        parameter, key = _find_keyword_parameter(entry, call, keyword, usage), keyword.name.name
        if key in entry.keywords and any(argument.parameter is parameter for argument in bound):
            raise EvaluationError(f"{key} is given twice", keyword.name.span, usage)
        bound.append(BoundArgument(parameter, key, keyword.value))
    for name in entry.keywords:
        parameter = entry.signature.parameters[name]
        if parameter.default is parameter.empty and all(a.parameter is not parameter for a in bound):
            raise EvaluationError(
                f"{call.function.name} needs {name}", call.span, usage, f"For example: {entry.example}"
            )
    return bound


def _list_parameters(entry: Entry, *kinds: object) -> list[Parameter]:
    return [parameter for parameter in entry.signature.parameters.values() if parameter.kind in kinds]


def _bind_positional_arguments(entry: Entry, call: nodes.Call, usage: str) -> list[BoundArgument]:
    parameters = _list_parameters(entry, Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    parameters += _list_parameters(entry, Parameter.VAR_POSITIONAL) * len(call.arguments)
    if len(call.arguments) > (count := len(parameters)):
        limit = f"at most {count}" if count else "no"
        raise EvaluationError(
            f"{call.function.name} takes {limit} argument{'s' * (count != 1)} by position",
            call.arguments[count].span,
            usage,
        )
    return [BoundArgument(parameters[index], None, node) for index, node in enumerate(call.arguments)]


def _find_keyword_parameter(entry: Entry, call: nodes.Call, keyword: nodes.Keyword, usage: str) -> Parameter:
    key = keyword.name.name
    if key in entry.keywords:
        return entry.signature.parameters[key]
    if variadic := _list_parameters(entry, Parameter.VAR_KEYWORD):
        return variadic[0]
    if entry.has_parameter_type(Predicate) and not call.arguments:
        raise EvaluationError(
            "a comparison is written ==", keyword.span, f"Write {key} == {keyword.value.span.text}."
        )
    suggestion = format_suggestion(key, entry.keywords)
    raise EvaluationError(f"{call.function.name} has no keyword {key}", keyword.name.span, suggestion, usage)


def convert_argument(value: object, parameter: Parameter, node: nodes.Node) -> object:
    """Convert `value`, the value of `node`, to the annotated type of `parameter`.

    Raises:
        EvaluationError: If the value is not of that type.
    """
    try:
        return _convert_value(value, parameter.annotation)
    except (TypeError, OverflowError):
        expected = _describe_type(parameter.annotation)
        raise EvaluationError(
            f"{parameter.name} must be {expected}, not {quote_source(node)}", node.span
        ) from None


def _convert_value(value: Any, annotation: Any) -> object:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in _TYPE_DESCRIPTIONS and getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if origin in _UNION_ORIGINS:
        for option in options:
            try:
                return _convert_value(value, option)
            except TypeError:
                continue
    elif origin is typing.Literal:
        if isinstance(value, str | int) and value in options:
            return value
    elif origin in _SEQUENCE_ORIGINS:
        if hasattr(value, "__array__") and np.ndim(value):
            value = np.asarray(value).tolist()
        if isinstance(value, list | tuple | range):
            return [_convert_value(item, options[0]) for item in value]
    elif annotation in (int, float, complex):
        return _convert_number(value, annotation)
    elif annotation is Any or not isinstance(annotation, type) or isinstance(value, annotation):
        return value
    raise TypeError


def _convert_number(value: Any, number_type: type) -> object:
    if isinstance(value, bool) or not isinstance(value, numbers.Complex) or not cmath.isfinite(value):
        raise TypeError
    if number_type is complex:
        return complex(value)
    if value.imag != 0 or (number_type is int and not float(value.real).is_integer()):
        raise TypeError
    return number_type(value.real)


def _describe_type(annotation: Any) -> str:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in _UNION_ORIGINS:
        return " or ".join(_describe_type(option) for option in options if option is not type(None))
    if origin is typing.Literal:
        return "one of " + format_list(options)
    if origin in _SEQUENCE_ORIGINS:
        fallback = "lists" if typing.get_origin(options[0]) else "values"
        return f"a list of {_ITEM_TYPE_DESCRIPTIONS.get(options[0], fallback)}"
    return _TYPE_DESCRIPTIONS.get(annotation) or getattr(
        annotation, "described_as", f"a {annotation.__name__}"
    )
