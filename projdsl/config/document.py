"""A TOML, YAML or JSON file as plain data, with overrides and source locations on demand."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from projdsl.config.errors import ConfigDiagnostic, SourceLocation, make_config_error
from projdsl.config.json_reader import locate_json_values, parse_json
from projdsl.config.source import (
    MAX_NESTING,
    MAX_VALUES,
    NESTING_MESSAGE,
    VALUE_COUNT_MESSAGE,
    KeyPath,
    Positions,
    SourceFile,
    format_key_path,
    read_source_file,
)
from projdsl.config.toml_reader import locate_toml_values, parse_toml
from projdsl.errors import SpecError
from projdsl.syntax import nodes, parse

_LIST_INDEX = re.compile(r"-?[0-9]{1,9}")

type Parser = Callable[[SourceFile], Any]
type Locator = Callable[[SourceFile], Positions]


@dataclass
class Document:
    """The parsed contents of a config file."""

    data: dict[str, Any]
    source: SourceFile
    locator: Locator
    override_locations: dict[KeyPath, SourceLocation] = field(default_factory=dict)

    @cached_property
    def positions(self) -> Positions:
        """The position of each value in the file. It is computed only when a diagnostic needs it."""
        return self.locator(self.source)

    def iterate_values(self) -> Iterator[tuple[KeyPath, Any]]:
        """Yield every value with its path, in pre-order."""
        pending: list[tuple[KeyPath, Any]] = [((), self.data)]
        while pending:
            path, value = pending.pop()
            yield path, value
            if isinstance(value, dict | list):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                pending += reversed([((*path, key), item) for key, item in items])

    def find_values(self, key: str) -> list[tuple[KeyPath, Any]]:
        """Return the values whose path ends with `key`, which is a name or a dotted path."""
        suffix = split_key(key)
        return [item for item in self.iterate_values() if list(map(str, item[0][-len(suffix) :])) == suffix]

    def locate_value(self, path: KeyPath, at_key: bool = False) -> SourceLocation:
        """Return the location of the value or key at `path`, or of its nearest ancestor in the file."""
        for length in range(len(path), 0, -1):
            if path[:length] in self.override_locations:
                return self.override_locations[path[:length]]
            if position := self.positions.get(path[:length]):
                use_key = at_key or length < len(path)
                return self.source.locate_offset(position.key_offset if use_key else position.value_offset)
        return self.source.locate_offset(0)

    def make_diagnostic(self, path: KeyPath, error: SpecError) -> ConfigDiagnostic:
        """Locate `error` at the value at `path`, or at one character if its span lies in that string."""
        value: Any = self.data
        for key in path:
            value = value[key]
        is_overridden = any(path[: length + 1] in self.override_locations for length in range(len(path)))
        if error.span and error.span.source == value and not is_overridden and path in self.positions:
            location = self.source.locate_character(self.positions[path], value, error.span.start)
            return ConfigDiagnostic(location, error)
        return ConfigDiagnostic(self.locate_value(path), error)

    def apply_override(self, assignment: str) -> None:
        """Apply `key=value`. A list takes a 0-based index, and without one every item gets the value."""
        location = SourceLocation(f"--set {format_key_path((assignment,))}")
        key, separator, text = (part.strip() for part in assignment.partition("="))
        keys = split_key(key)
        if not separator or not all(keys) or len(keys) > MAX_NESTING:
            examples = "For example: seed=1, train.steps=50, train.0.samples=256"
            raise make_config_error(location, "expected key=value", examples)
        self._assign_value(self.data, (), keys, text, location)

    def _assign_value(
        self, parent: Any, path: KeyPath, keys: list[str], text: str, location: SourceLocation
    ) -> None:
        key: str | int = keys[0]
        if isinstance(parent, list):
            if not _LIST_INDEX.fullmatch(keys[0]):
                for index in range(len(parent)):
                    self._assign_value(parent, path, [str(index), *keys], text, location)
                return
            if not -len(parent) <= int(key) < len(parent):
                hint = f"It has {len(parent)}, counted from 0. The last is also -1."
                raise make_config_error(location, f"{format_key_path(path)} has no item {key}", hint)
            key = int(key) % len(parent)
        elif not isinstance(parent, dict):
            raise make_config_error(location, f"{format_key_path(path)} is one value, and has no key {key!r}")
        if len(keys) == 1 or (isinstance(parent, dict) and key not in parent):
            parent[key] = _parse_override_value(text, location) if len(keys) == 1 else {}  # type: ignore[index]
            self.override_locations[(*path, key)] = location
        if len(keys) > 1:
            self._assign_value(parent[key], (*path, key), keys[1:], text, location)  # type: ignore[index]


def _parse_override_value(text: str, location: SourceLocation) -> str | list[str] | None:
    """Return None, a string or a list of strings. The schema converts a string to the setting's type."""
    if quoted := re.fullmatch(r"""(["'])(.*)\1""", text, re.DOTALL):
        return quoted[2]
    if text.lower() in ("none", "null"):
        return None
    if not text.startswith("["):
        return text
    try:
        body = parse(text).body
    except SpecError as error:
        raise make_config_error(location, f"not a valid list: {error.message}", *error.details) from None
    if not isinstance(body, nodes.List):
        return text
    return [item.value if isinstance(item, nodes.String) else item.span.text for item in body.items]


def split_key(key: str) -> list[str]:
    """Split `train.0.steps` or `train[0].steps` into its parts."""
    return key.replace("[", ".").replace("]", "").split(".")


def _select_reader(source: SourceFile) -> tuple[Parser, Locator]:
    match Path(source.name).suffix.lower():
        case ".toml":
            return parse_toml, locate_toml_values
        case ".json":
            return parse_json, locate_json_values
        case ".yaml" | ".yml":
            from projdsl.config.yaml_reader import locate_yaml_values, parse_yaml

            return parse_yaml, locate_yaml_values
    raise source.make_error(
        None, "the file's name does not give its format", "End it with .toml, .yaml or .json"
    )


def _copy_within_limits(data: Any, source: SourceFile) -> Any:
    """Copy `data` with its aliases expanded, so that an override changes one use of an alias only."""
    counter = count(1)

    def copy_value(value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise source.make_error(None, NESTING_MESSAGE)
        if next(counter) > MAX_VALUES:
            raise source.make_error(None, VALUE_COUNT_MESSAGE)
        if isinstance(value, dict):
            return {key: copy_value(item, depth + 1) for key, item in value.items()}
        return [copy_value(item, depth + 1) for item in value] if isinstance(value, list) else value

    return copy_value(data, 0)


def read_document(file: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Document:
    """Read a config file and apply overrides.

    Args:
        file: The path. Its suffix selects the format.
        overrides: Assignments of the form `key=value`.

    Returns:
        The document, whose top level is a non-empty mapping.

    Raises:
        ConfigError: If the file is unreadable, malformed or over a limit, or an override is invalid.
    """
    source = read_source_file(file)
    if not source.text.strip():
        raise source.make_error(0, "the file is empty")
    if source.text.lstrip().startswith("```"):
        raise source.make_error(0, "the file starts with a Markdown fence", "Remove the lines with ```")
    parser, locator = _select_reader(source)
    try:
        data = _copy_within_limits(parser(source), source)
    except RecursionError:
        raise source.make_error(None, NESTING_MESSAGE) from None
    if not isinstance(data, dict) or not data:
        raise source.make_error(0, "the file must hold keys with values" if data else "the file is empty")
    document = Document(data, source, locator)
    for assignment in overrides:
        document.apply_override(assignment)
    return document
