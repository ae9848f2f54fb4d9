"""Loading and static validation of run files."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydantic import ValidationError

from projdsl.config.document import Document, read_document
from projdsl.config.errors import ConfigDiagnostic, ConfigError, make_config_error, sort_diagnostics
from projdsl.config.schema import Phase, RunConfig
from projdsl.config.schema_errors import convert_schema_errors, format_value
from projdsl.config.source import KeyPath, format_key_path
from projdsl.errors import SpecError
from projdsl.language import check_expression
from projdsl.language.context import SYSTEM_KINDS
from projdsl.language.registry import REGISTRY, Kind
from projdsl.syntax import nodes, parse

_PHASE_KINDS: dict[str, Kind] = {
    "model": "model",
    "projector": "stage",
    "sectors": "stage",
    "measure": "observable",
}


class Expression(NamedTuple):
    """A string of a config file that is written in the language, with the kind that it must evaluate to."""

    path: KeyPath
    text: str
    kind: Kind


def load_run_file(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> RunConfig:
    """Read a run file and check it without building the system.

    Args:
        path: A TOML, YAML or JSON file.
        overrides: Assignments such as `"train.0.steps=50"`.

    Returns:
        The validated settings.

    Raises:
        ConfigError: With a diagnostic for every error in the file.
    """
    document = read_document(path, overrides)
    if diagnostics := check_run_document(document):
        raise ConfigError(*diagnostics)
    return RunConfig.model_validate(document.data)


@dataclass(frozen=True)
class RunFileSummary:
    """The expressions that commands other than `run` read: the system, and the last model and projector."""

    system: dict[str, str]
    model: str | None
    projector: str | None


def load_run_file_summary(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> RunFileSummary:
    """Read any file with a `system` table. Keys that only training requires may be missing.

    Args:
        path: A TOML, YAML or JSON file.
        overrides: Assignments such as `"train.0.steps=50"`.

    Returns:
        The file's expressions.

    Raises:
        ConfigError: If the file has no system, or has an invalid key or value.
    """
    document = read_document(path, overrides)
    if not (system := get_system_expressions(document)):
        hint = "It needs a table named system, with the keys lattice, hilbert and hamiltonian."
        raise make_config_error(document.locate_value(("system",)), "the file describes no system", hint)
    checked = (
        document if is_run_file(document) else replace(document, data={"system": document.data["system"]})
    )
    if diagnostics := check_run_document(checked, allow_missing=True):
        raise ConfigError(*diagnostics)

    def find_last_string(key: str) -> str | None:
        return next((v for _, v in reversed(document.find_values(key)) if isinstance(v, str)), None)

    return RunFileSummary(system, find_last_string("model"), find_last_string("projector"))


def get_system_expressions(document: Document) -> dict[str, str]:
    """Return the strings of the `system` table by key."""
    return {str(path[1]): text for path, text, _ in iterate_expressions(document) if path[0] == "system"}


def is_run_file(document: Document) -> bool:
    """Return whether `document` is a run file, possibly with errors, rather than another program's config."""
    train = document.data.get("train")
    if isinstance(train, list) and any(isinstance(phase, dict) for phase in train):
        return any(isinstance(phase, dict) and phase.keys() & Phase.model_fields.keys() for phase in train)
    unknown_keys = document.data.keys() - RunConfig.model_fields.keys()
    has_system = bool(get_system_expressions(document))
    return has_system and all(isinstance(document.data[key], list) for key in unknown_keys)


def locate_error(document: Document, error: SpecError) -> ConfigDiagnostic | None:
    """Return `error` with its location, or None if its span is in none of the document's strings."""
    for path, value in document.iterate_values():
        if error.span and value == error.span.source:
            return document.make_diagnostic(path, error)
    return None


@contextmanager
def locate_spec_errors(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Iterator[None]:
    """Convert a `SpecError` whose span is in one of the file's strings to a located `ConfigError`.

    Args:
        path: A TOML, YAML or JSON file.
        overrides: Assignments such as `"train.0.steps=50"`.
    """
    document = read_document(path, overrides)
    try:
        yield
    except SpecError as error:
        if diagnostic := locate_error(document, error):
            raise ConfigError(diagnostic) from None
        raise


def check_run_document(document: Document, allow_missing: bool = False) -> list[ConfigDiagnostic]:
    """Return every error of a run file that needs no system to find, in source order.

    Args:
        document: The run file.
        allow_missing: Whether required keys may be absent.

    Returns:
        The diagnostics.
    """
    diagnostics: list[ConfigDiagnostic] = []
    try:
        RunConfig.model_validate(document.data)
    except ValidationError as validation_error:
        errors = validation_error.errors(include_url=False)
        errors = [error for error in errors if not (allow_missing and error["type"] == "missing")]
        diagnostics += convert_schema_errors(document, errors)
    for expression in iterate_expressions(document):
        is_list_entry = isinstance(expression.path[-1], int)
        diagnostics += (
            _check_list_entry(document, expression)
            if is_list_entry
            else check_expression_value(document, *expression)
        )
    return sort_diagnostics(diagnostics)


def _check_list_entry(document: Document, expression: Expression) -> list[ConfigDiagnostic]:
    """Check an entry of `measure` or `sectors`. A sector may use the definitions of its phase's projector."""
    path, text, _ = expression
    projector = _get_preceding_projector(document, path)
    name, details = format_key_path(path), []
    if text.count("(") != text.count(")"):
        if document.source.name.lower().endswith((".yaml", ".yml")):
            details = ["In a YAML list, quote an entry that holds a comma."]
    elif _is_list_of_expressions(text):
        error = SpecError(f"{name} holds several entries", None, "Put each in quotes of its own.")
        return [document.make_diagnostic(path, error)]
    elif projector and _list_defined_names(text):
        error = SpecError(f"{name} follows the projector, so it cannot hold a let", None, "Move it there.")
        return [document.make_diagnostic(path, error)]
    errors = [
        item.error for item in check_expression_value(document, *expression, _list_defined_names(projector))
    ]
    return [
        document.make_diagnostic(path, SpecError(e.message, e.span, *e.details, *details)) for e in errors
    ]


def _get_preceding_projector(document: Document, path: KeyPath) -> object:
    """The `projector` that the entry of `sectors` at `path` follows. It is None for any other path."""
    match path:
        case ("train", int(index), "sectors", int()):
            return document.data["train"][index].get("projector")
    return None


def follows_definitions(document: Document, path: KeyPath) -> bool:
    """Return whether `path` is that of a sector in `document` whose projector has `let` definitions."""
    return bool(_list_defined_names(_get_preceding_projector(document, path)))


def _is_list_of_expressions(text: str) -> bool:
    with suppress(SpecError):
        body = parse(f"[{text}]").body
        return isinstance(body, nodes.List) and len(body.items) > 1
    return False


def _list_defined_names(spec: object) -> list[str]:
    """The names of the `let` definitions of `spec`, or none if it is not a valid spec."""
    with suppress(SpecError):
        return [let.name.name for let in parse(spec).definitions] if isinstance(spec, str) else []
    return []


def iterate_expressions(document: Document) -> Iterator[Expression]:
    """Yield the strings of a run file that are written in the language."""
    for path, value in document.iterate_values():
        match path if isinstance(value, str) else None:
            case ("system", str(key)) if key in SYSTEM_KINDS:
                yield Expression(path, value, SYSTEM_KINDS[key])
            case ("train", int(), str(key)) | ("train", int(), str(key), int()) if key in _PHASE_KINDS:
                yield Expression(path, value, _PHASE_KINDS[key])


def check_expression_value(
    document: Document, path: KeyPath, text: object, kind: Kind = "stage", bound: Collection[str] = ()
) -> list[ConfigDiagnostic]:
    """Return the errors of the expression `text` at `path` that need no system to find.

    Args:
        document: The file that holds the value.
        path: The value's key path.
        text: The value, which should be a string.
        kind: The kind that it must evaluate to.
        bound: The free names that it may use besides `G`.

    Returns:
        The diagnostics.
    """
    name = format_key_path(path)
    if not isinstance(text, str):
        errors = [SpecError(f"{name} must be a string, not {format_value(text)}")]
    elif not text.strip():
        hint = "".join(f"For example: {entry.example}" for entry in REGISTRY.list_entries(kind)[:1])
        errors = [SpecError(f"{name} is empty", None, hint, "Or leave it out." if kind == "stage" else "")]
    else:
        errors = check_expression(text, kind, bound=("G", *bound))
    return [document.make_diagnostic(path, error) for error in errors]
