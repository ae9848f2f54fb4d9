"""JSON files. `json` parses the values. JSON is a subset of YAML, whose node marks supply the positions."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from projdsl.config.errors import ConfigError
from projdsl.config.source import Positions, SourceFile, format_key_path


def parse_json(source: SourceFile) -> Any:
    """Parse a JSON file, or raise `ConfigError` at the first syntax error or duplicate key."""
    duplicate_keys: list[str] = []

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                duplicate_keys.append(key)
            table[key] = value
        return table

    try:
        data = json.loads(source.text, object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        hint = "JSON takes double quotes, and neither comments nor a comma after the last item."
        raise source.make_error(error.pos, f"not valid JSON: {error.msg}", hint) from None
    except ValueError as error:
        raise source.make_error(None, f"not valid JSON: {error}") from None
    if duplicate_keys:
        message = f"{format_key_path((duplicate_keys[0],))} is given twice"
        try:
            _locate_with_yaml(source)
        except ConfigError as error:
            if error.diagnostics[0].error.message == message:
                raise
        raise source.make_error(None, message)
    return data


def _locate_with_yaml(source: SourceFile) -> Positions:
    from projdsl.config.yaml_reader import locate_yaml_values

    return locate_yaml_values(replace(source, text=source.text.replace("\t", " ")))


def locate_json_values(source: SourceFile) -> Positions:
    """Return the position of each value of a valid JSON file, or none if YAML cannot parse it."""
    with suppress(ConfigError):
        return _locate_with_yaml(source)
    return {}
