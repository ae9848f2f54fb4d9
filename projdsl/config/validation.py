"""Validation of any config file, against its system if it has one."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from projdsl.config.document import Document, read_document
from projdsl.config.embedding import find_required_values
from projdsl.config.errors import ConfigDiagnostic, ConfigError, SourceLocation, sort_diagnostics
from projdsl.config.run_file import (
    Expression,
    check_expression_value,
    check_run_document,
    follows_definitions,
    get_system_expressions,
    is_run_file,
    iterate_expressions,
    locate_error,
)
from projdsl.config.schema import RunConfig
from projdsl.config.source import KeyPath
from projdsl.errors import SpecError
from projdsl.language import System, evaluate_expression
from projdsl.language.context import SYSTEM_KINDS
from projdsl.language.lowering import lower_to_plan

_RUN_FILE = "run file"

type SystemBuilder = Callable[[dict[str, str]], System]


@dataclass
class CheckReport:
    """The result of checking one file."""

    file: str
    kind: str = "file"
    spec_count: int = 0
    system: dict[str, str] | None = None
    """The system that the specs were checked against, if there was one."""
    errors: list[ConfigDiagnostic] = field(default_factory=list)
    notes: list[ConfigDiagnostic] = field(default_factory=list)


def check_file(
    file: str | os.PathLike[str],
    *,
    keys: Collection[str] = (),
    overrides: Iterable[str] = (),
    bound: Collection[str] = (),
    system: Mapping[str, str] | None = None,
    build: SystemBuilder | None = None,
    check_run: Callable[[RunConfig], None] | None = None,
) -> CheckReport:
    """Check a whole run file, or the specs in any other config file.

    Args:
        file: The path of the file.
        keys: Check only the specs under these keys. In other programs' files the default is `projector`.
        overrides: Assignments of the form `key=value`.
        bound: The names besides `G` that the file's program binds by keyword.
        system: Expressions that replace those of the file's `system` table.
        build: Builds a system from its expressions. If it is None, only the static checks run.
        check_run: A final check that raises `SpecError`, for a run file that has passed all others.

    Returns:
        The errors and notes, each with its location.

    Raises:
        SpecError: If an expression in `system` is invalid.
    """
    report = CheckReport(os.fspath(file))
    try:
        document = read_document(file, overrides)
        if not keys and is_run_file(document):
            report.kind, report.errors = _RUN_FILE, check_run_document(document)
            expressions = [item for item in iterate_expressions(document) if item.path[0] == "train"]
        else:
            expressions = _check_embedded_specs(document, keys or ["projector"], bound, report)
    except ConfigError as error:
        report.errors = list(error.diagnostics)
        return report
    report.spec_count = sum(expression.kind == "stage" for expression in expressions)
    system_expressions = {**get_system_expressions(document), **(system or {})}
    if build and _is_buildable(document, system_expressions):
        _check_with_system(document, build, system_expressions, expressions, bound, report)
    if check_run and report.kind == _RUN_FILE and report.system and not report.errors:
        try:
            check_run(RunConfig.model_validate(document.data | {"system": report.system}))
        except SpecError as error:
            fallback = ConfigDiagnostic(SourceLocation(report.file), error)
            report.errors.append(locate_error(document, error) or fallback)
    report.errors = sort_diagnostics(report.errors)
    return report


def _check_embedded_specs(
    document: Document, keys: Iterable[str], bound: Collection[str], report: CheckReport
) -> list[Expression]:
    """Check the specs under `keys` statically, and return them. A list holds several, and a null none."""
    values: list[tuple[KeyPath, Any]] = []
    for key in keys:
        for path, value in find_required_values(document, key):
            if isinstance(value, list):
                values += [((*path, index), item) for index, item in enumerate(value)]
            else:
                values.append((path, value))
    expressions = []
    for path, value in values:
        if isinstance(value, str) and "${" in value:
            note = SpecError("not checked: it has an unresolved ${...} interpolation")
            report.notes.append(document.make_diagnostic(path, note))
        elif value is not None:
            expressions.append(Expression(path, value, "stage"))
            report.errors += check_expression_value(document, path, value, "stage", bound)
    return expressions


def _is_buildable(document: Document, system_expressions: Mapping[str, str]) -> bool:
    """Return whether there is a space and the file's `system` table is valid. It may be another program's."""
    return "hilbert" in system_expressions and not any(
        check_expression_value(document, ("system", key), text, SYSTEM_KINDS[key])
        for key, text in get_system_expressions(document).items()
        if system_expressions[key] == text
    )


def _check_with_system(
    document: Document,
    build: SystemBuilder,
    system_expressions: dict[str, str],
    expressions: list[Expression],
    bound: Collection[str],
    report: CheckReport,
) -> None:
    try:
        system = build(system_expressions)
    except SpecError as error:
        for key, text in get_system_expressions(document).items():
            if system_expressions[key] == text and (error.span is None or error.span.source == text):
                report.errors.append(document.make_diagnostic(("system", key), error))
                return
        raise
    report.system = system_expressions
    for expression in expressions:
        if report.kind == _RUN_FILE and follows_definitions(document, expression.path):
            continue  # `check_run` compiles it together with them
        if not check_expression_value(document, *expression):
            _evaluate_on_system(document, expression, system, report)
        elif not check_expression_value(document, *expression, bound):
            note = SpecError("not checked against the system: it uses a name that your program binds")
            report.notes.append(document.make_diagnostic(expression.path, note))


def _evaluate_on_system(
    document: Document, expression: Expression, system: System, report: CheckReport
) -> None:
    path, text, kind = expression
    try:
        if kind == "stage":
            notes = lower_to_plan(text, system, {}).notes
            report.notes += [document.make_diagnostic(path, SpecError(n.message, n.span)) for n in notes]
        else:
            evaluate_expression(text, kind, system)
    except SpecError as error:
        report.errors.append(document.make_diagnostic(path, error))
