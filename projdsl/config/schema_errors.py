"""Conversion of pydantic's validation errors to diagnostics with a source location."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from projdsl.config.document import Document
from projdsl.config.errors import ConfigDiagnostic
from projdsl.config.schema import Phase, RunConfig, SystemConfig
from projdsl.config.source import KeyPath, format_key_path
from projdsl.errors import SpecError, find_similar_names, format_suggestion

_TABLE_SCHEMAS: dict[str, type[BaseModel]] = {"": RunConfig, "system": SystemConfig, "train": Phase}
_TABLE_DESCRIPTIONS = {
    "": "at the top of the file, before any table",
    "system": "under system",
    "train": "in a phase under train",
}
_MAX_PRINTED_DIGITS = 40
_MAX_PRINTED_LENGTH = 70


def convert_schema_errors(document: Document, errors: list[ErrorDetails]) -> Iterator[ConfigDiagnostic]:
    """Yield one diagnostic for each missing key, unknown key or invalid value of a run file."""
    unknown_paths = [error["loc"] for error in errors if error["type"] == "extra_forbidden"]
    value_errors: defaultdict[KeyPath, list[ErrorDetails]] = defaultdict(list)
    for error in errors:
        path = error["loc"]
        if error["type"] == "missing":
            # A misspelt key is reported once, as unknown.
            siblings = [str(unknown[-1]) for unknown in unknown_paths if unknown[:-1] == path[:-1]]
            if not find_similar_names(str(path[-1]), siblings):
                description = _get_table_schema(path).model_fields[str(path[-1])].description or ""
                missing = SpecError(f"{format_key_path(path)} is missing", None, description)
                yield ConfigDiagnostic(document.locate_value(path), missing)
        elif path in unknown_paths:
            unknown_key = SpecError(f"unknown key {format_key_path(path[-1:])}", None, _suggest_key(path))
            yield ConfigDiagnostic(document.locate_value(path, at_key=True), unknown_key)
        else:
            value_errors[_strip_union_labels(document, path)].append(error)
    for path, alternatives in value_errors.items():
        yield ConfigDiagnostic(
            document.locate_value(path or ("train",)), _make_value_error(path, alternatives)
        )


def _strip_union_labels(document: Document, path: KeyPath) -> KeyPath:
    """Remove the trailing parts of `path` that name a member of a union type instead of a key."""
    value: Any = document.data
    for length, key in enumerate(path):
        if key not in (
            value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        ):
            return path[:length]
        value = value[key]
    return path


def _get_table_schema(path: KeyPath) -> type[BaseModel]:
    return _TABLE_SCHEMAS[str(path[0]) if len(path) > 1 else ""]


def _suggest_key(path: KeyPath) -> str:
    for table, schema in _TABLE_SCHEMAS.items():
        if path[-1] in schema.model_fields:
            key = f"{table}.{path[-1]}".lstrip(".")
            return f"It belongs {_TABLE_DESCRIPTIONS[table]}. With --set, write {key}=..."
    return format_suggestion(str(path[-1]), _get_table_schema(path).model_fields)


def _make_value_error(path: KeyPath, errors: list[ErrorDetails]) -> SpecError:
    """Describe an invalid value. `errors` has one item for each member of a union type."""
    name, error, actual = format_key_path(path), errors[0], format_value(errors[0]["input"])
    match error["type"]:
        case "value_error":
            return SpecError(f"{name}: {error['ctx']['error']}" if path else str(error["ctx"]["error"]))
        case "list_type" if path == ("train",):
            hint = "Start each phase with [[train]] in TOML, or with a dash in YAML."
            return SpecError(f"{name} must be a list of phases", None, hint)
        case "list_type" | "tuple_type":
            return SpecError(f"{name} must be a list, not {actual}", None, "Write it in [brackets].")
        case "model_type":
            return SpecError(f"{name} must be a table of settings, not {actual}")
    if not error["msg"].startswith("Input should "):
        return SpecError(f"{name}: {error['msg']}")
    requirements = dict.fromkeys(_format_requirement(alternative["msg"]) for alternative in errors)
    return SpecError(f"{name} must {' or '.join(requirements)}, not {actual}")


def _format_requirement(message: str) -> str:
    """Convert "Input should be a valid integer, unable to parse..." to "be a whole number"."""
    text = message.removeprefix("Input should ").partition(", unable")[0].partition(", got")[0]
    text = text.replace("a valid integer", "a whole number").replace("a valid boolean", "true or false")
    return text.replace("a valid ", "a ")


def format_value(value: object) -> str:
    """Describe a config value in at most 70 characters."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and abs(value) > 10**_MAX_PRINTED_DIGITS:
        return f"a number of more than {_MAX_PRINTED_DIGITS} digits"
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else repr(value)[:_MAX_PRINTED_LENGTH]
