"""Specs as strings in other programs' config files."""

import os
from collections.abc import Collection
from typing import Annotated

from pydantic import AfterValidator

from projdsl.config.document import Document, read_document, split_key
from projdsl.config.errors import ConfigError
from projdsl.config.run_file import check_expression_value
from projdsl.config.source import KeyPath, format_key_path
from projdsl.errors import format_list, format_suggestion
from projdsl.language import check_expression


def load_spec(file: str | os.PathLike[str], key: str = "projector", *, bound: Collection[str] = ()) -> str:
    """Read one spec from a TOML, YAML or JSON file, and check it without building a system.

    Args:
        file: The path of the file.
        key: A dotted path such as `"ansatz.projector"`, or an unambiguous suffix of one.
        bound: The names besides `G` that the caller will bind by keyword.

    Returns:
        The text of the spec.

    Raises:
        SpecError: With `file:line:column`, if the key is missing or ambiguous, or the spec is invalid.
    """
    document = read_document(file)
    matches = find_required_values(document, key)
    matches = [(path, value) for path, value in matches if len(path) == len(split_key(key))] or matches
    if len(matches) > 1:
        hint = f"Give one of {format_list(format_key_path(path) for path, _ in matches)}"
        raise document.source.make_error(None, f"{len(matches)} keys match {key!r}", hint)
    path, text = matches[0]
    if diagnostics := check_expression_value(document, path, text, bound=bound):
        raise ConfigError(*diagnostics)
    return str(text)


def find_required_values(document: Document, key: str) -> list[tuple[KeyPath, object]]:
    """Return the values whose path ends with `key`, or raise `ConfigError` if there are none."""
    if matches := document.find_values(key):
        return matches
    length = len(split_key(key))
    paths = [path for path, value in document.iterate_values() if isinstance(value, str)]
    suggestion = format_suggestion(key, [format_key_path(path[-length:]) for path in paths])
    raise document.source.make_error(None, f"the file has no key {key!r}", suggestion)


def spec_validator(*bound: str) -> AfterValidator:
    """Return a pydantic validator for specs, as in `Annotated[str, spec_validator("chi")]`.

    Args:
        *bound: The names besides `G` that the caller will bind by keyword.

    Returns:
        The validator.
    """

    def validate_spec(text: str) -> str:
        if errors := check_expression(text, "stage", bound=("G", *bound)):
            raise ValueError("\n".join(map(str, errors)))
        return text

    return AfterValidator(validate_spec)


SpecString = Annotated[str, spec_validator()]
"""The type of a pydantic field that holds a spec. The value stays a `str`."""
