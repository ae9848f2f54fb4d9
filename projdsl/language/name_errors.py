"""Errors for unknown names and for values of the wrong kind, shared by the checker and the evaluator."""

from collections.abc import Sequence

from projdsl.errors import EvaluationError, format_suggestion
from projdsl.language.arguments import quote_source
from projdsl.language.arithmetic import CONSTANTS, FUNCTIONS, WORDS
from projdsl.language.context import MISSING_GRAPH_HINT
from projdsl.language.predicates import PREDICATE_NAMES
from projdsl.language.registry import REGISTRY, Kind
from projdsl.syntax import nodes

_EXAMPLE_COUNT = 3


def _add_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


def make_kind_error(expected: Kind, node: nodes.Node, actual: Kind | None = None) -> EvaluationError:
    """Return the error for an expression `node` whose kind is `actual` instead of `expected`."""
    text = quote_source(node)
    if (expected, actual) == ("stage", "group"):
        hint = f"Write group({text})."
    else:
        examples = [entry.example for entry in REGISTRY.list_entries(expected)[:_EXAMPLE_COUNT]]
        hint = f"For example: {', '.join(examples)}." if examples else ""
    actual_text = f"{_add_article(actual)}, " if actual else ""
    return EvaluationError(f"{text} is {actual_text}not {_add_article(expected)}", node.span, hint)


def make_unknown_name_error(
    name: nodes.Name, bound_names: Sequence[str], expected: Kind | None = None, in_predicate: bool = False
) -> EvaluationError:
    """Return the error for an unknown `name`, with suggestions from the names that are valid there."""
    if name.name == "G":
        return EvaluationError("G is not bound", name.span, MISSING_GRAPH_HINT)
    if name.name in PREDICATE_NAMES and not in_predicate:
        return EvaluationError(f"{name.name} has a meaning only inside keep(...)", name.span)
    choices = [bound for bound in bound_names if bound.isidentifier() and bound != "G"]
    if expected == "momentum":  # A momentum can be any numeric expression.
        choices, expected = [*REGISTRY.list_names(expected), *choices, *CONSTANTS, *FUNCTIONS], None
    elif expected:
        choices = [*REGISTRY.list_names(expected), *choices]
    else:
        choices += [*CONSTANTS, *FUNCTIONS, *([] if in_predicate else [*WORDS, *REGISTRY.list_names()])]
    can_be_bound = not in_predicate and expected in (None, "label", "group")
    return EvaluationError(
        f"unknown {expected or 'name'} {name.name}",
        name.span,
        format_suggestion(name.name, choices),
        f"A name of your own is bound by keyword: {name.name}=..." if can_be_bound else "",
    )
