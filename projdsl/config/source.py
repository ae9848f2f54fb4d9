"""The text of a config file, positions in it, and the limits on its size."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from projdsl.config.errors import ConfigError, SourceLocation, make_config_error
from projdsl.errors import format_suggestion

MAX_CHARACTERS = 2_000_000
MAX_NESTING = 50
MAX_VALUES = 10_000
SUFFIXES = (".toml", ".yaml", ".yml", ".json")

NESTING_MESSAGE = f"the file is nested more than {MAX_NESTING} levels deep"
VALUE_COUNT_MESSAGE = f"the file holds more than {MAX_VALUES:,} values, which is the limit"

_MAX_PRINTED_PATH_LENGTH = 80

type KeyPath = tuple[str | int, ...]
type Escaping = Literal["verbatim", "backslash", "doubled"]

# Each pattern matches the source text of one character of a string.
_CHARACTER_PATTERNS: dict[Escaping, re.Pattern[str]] = {
    "verbatim": re.compile(r"\S"),
    "doubled": re.compile(r"''|\S"),
    "backslash": re.compile(
        r"(?P<whitespace>\\[\sfnrtv]|\\(?:u00|x)(?:20|0[9aAdD]|[aA]0))"
        r"|\\u[dD][89abAB]..\\u....|\\u....|\\U.{8}|\\x..|\\.|\S"
    ),
}


@dataclass(frozen=True)
class ValuePosition:
    """The offsets of a value's key, of the value, and for a string of its first character."""

    key_offset: int
    value_offset: int
    content_offset: int = 0
    escaping: Escaping = "verbatim"


type Positions = dict[KeyPath, ValuePosition]


@dataclass(frozen=True)
class SourceFile:
    """The name and the text of a config file."""

    name: str
    text: str

    def locate_offset(self, offset: int) -> SourceLocation:
        """Convert a character offset to a line and a column."""
        line = self.text.count("\n", 0, offset) + 1
        return SourceLocation(self.name, line, offset - self.text.rfind("\n", 0, offset))

    def locate_character(self, position: ValuePosition, string: str, index: int) -> SourceLocation:
        """Return the location of `string[index]`, where `string` is the parsed value at `position`.

        Folding and indentation change only whitespace, so the nth non-whitespace character of the value is
        the nth one in the file.
        """
        expected_count = len("".join(string[:index].split()))
        matches = _CHARACTER_PATTERNS[position.escaping].finditer(self.text, position.content_offset)
        for count, match in enumerate(match for match in matches if match.lastgroup != "whitespace"):
            if count == expected_count:
                return self.locate_offset(match.start())
        return self.locate_offset(position.value_offset)

    def make_error(self, offset: int | None, message: str, *details: str) -> ConfigError:
        """Return an error at `offset`, or for the whole file if `offset` is None."""
        location = SourceLocation(self.name) if offset is None else self.locate_offset(offset)
        return make_config_error(location, message, *details)

    def make_duplicate_key_error(self, key: str, offset: int, first_offset: int | None) -> ConfigError:
        """Return the error for `key` at `offset`, which was already defined at `first_offset`."""
        detail = (
            "" if first_offset is None else f"It is also on line {self.locate_offset(first_offset).line}."
        )
        return self.make_error(offset, f"{format_key_path((key,))} is given twice", detail)


def format_key_path(path: KeyPath) -> str:
    """Join `path` with dots, as `--set` and `--key` take it. Long or unprintable text is escaped."""
    text = ".".join(map(str, path))
    is_safe = text.isprintable() and 0 < len(text) <= _MAX_PRINTED_PATH_LENGTH
    return text if is_safe else repr(text[:_MAX_PRINTED_PATH_LENGTH])


def read_source_file(file: str | os.PathLike[str]) -> SourceFile:
    """Read a UTF-8 text file of at most `MAX_CHARACTERS` characters.

    Raises:
        ConfigError: If the file is missing, unreadable, not UTF-8 or too long.
    """
    path, location = Path(file), SourceLocation(os.fspath(file))
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except FileNotFoundError:
        siblings = sorted(sibling.name for sibling in path.parent.glob("*") if sibling.suffix in SUFFIXES)
        suggestion = format_suggestion(path.name, siblings)
        raise make_config_error(location, "there is no such file", suggestion) from None
    except OSError as error:
        raise make_config_error(location, f"the file cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        hint = "Save it with the encoding UTF-8."
        raise make_config_error(location, "the file is not UTF-8 text", hint) from None
    if len(text) > MAX_CHARACTERS:
        message = f"the file has more than {MAX_CHARACTERS:,} characters, which is the limit"
        raise make_config_error(location, message)
    # Text pasted from a web page has no-break spaces, which YAML would read as part of a key.
    return SourceFile(location.source, text.replace("\N{NO-BREAK SPACE}", " "))
