"""TOML files. `tomllib` parses the values, and also supplies their positions when an error needs them."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

from projdsl.config.errors import ConfigError
from projdsl.config.source import MAX_NESTING, NESTING_MESSAGE, KeyPath, Positions, SourceFile, ValuePosition

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_KEY = rf"{_KEY_PART}(?:[ \t]*\.[ \t]*{_KEY_PART})*+"
_OVERLONG_KEY = re.compile(rf"(?m)(?:^|[{{,\[])[ \t]*+(?:{_KEY_PART}[ \t]*\.[ \t]*){{{MAX_NESTING}}}")
_TOKEN = re.compile(
    rf"""\#[^\n]*|(?P<key>{_KEY})[ \t]*=|(?P<open>[\[{{])|(?P<close>[\]}}])|(?P<scalar>
        \"\"\"(?:[^"\\]+|\\.|"(?!""))*+"{{3,5}} | '''(?:[^']+|'(?!''))*+'{{3,5}}
        | "(?:[^"\\]+|\\.)*+" | '[^']*+' | [^\s,][^,\]}}\#\n]*)""",
    re.VERBOSE | re.DOTALL,
)
_HEADER = re.compile(rf"\[\[?[ \t]*(?P<header>{_KEY})[ \t]*\]\]?")
_POSITION_KEY = "\0"


def parse_toml(source: SourceFile) -> dict[str, Any]:
    """Parse a TOML file, or raise `ConfigError` at the first syntax error."""
    # tomllib needs quadratic time in the number of parts of a key.
    if overlong_key := _OVERLONG_KEY.search(source.text):
        raise source.make_error(overlong_key.start(), NESTING_MESSAGE)
    try:
        return tomllib.loads(source.text + "\n")
    except ValueError as error:
        raise _convert_error(source, error) from None


def _convert_error(source: SourceFile, error: ValueError) -> ConfigError:
    # Before Python 3.14, the position is only in the message.
    message, _, position = str(error).partition(" (at ")
    offset = len(source.text) if position else None
    if match := re.match(r"line (\d+), column (\d+)", position):
        offset = (
            sum(len(line) + 1 for line in source.text.split("\n")[: int(match[1]) - 1]) + int(match[2]) - 1
        )
    if offset is not None and message.startswith("Cannot overwrite a value"):
        tokens = [token for token, depth in _tokenize(source.text, offset) if depth == 0]
        *earlier, last = [(t[t.lastgroup], t.start()) for t in tokens if t.lastgroup in ("key", "header")]
        return source.make_duplicate_key_error(*last, dict(earlier).get(last[0]))
    hint = 'Text goes between straight quotes, as in lattice = "square(4)". true and false are lower case.'
    return source.make_error(offset, f"not valid TOML: {message}", hint if message == "Invalid value" else "")


def _tokenize(text: str, stop: int) -> Iterator[tuple[re.Match[str], int]]:
    """Yield the tokens of valid TOML that start before `stop`, each with its bracket depth."""
    offset, depth, previous_kind = 0, 0, None
    while (token := _TOKEN.search(text, offset)) and token.start() < stop:
        if depth == 0 and previous_kind != "key":
            token = _HEADER.match(text, token.start()) or token
        yield token, depth
        offset, previous_kind = token.end(), token.lastgroup
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")


def locate_toml_values(source: SourceFile) -> Positions:
    """Return the position of each value of a valid TOML file.

    Each scalar is replaced by its offsets, and each table and array gets its own as an extra item. `tomllib`
    then resolves headers and dotted keys exactly as it did for the values.
    """
    text, parts, key_offset = source.text, [], None
    copied_offset = 0
    for token, _ in _tokenize(text, len(source.text)):
        offsets = f'"{token.start() if key_offset is None else key_offset} {token.start()}"'
        match token.lastgroup, token[0]:
            case "scalar", _:
                replacement = offsets
            case "header", header:
                replacement = f'{header}\n"\\u0000" = {offsets}'
            case "open", "[":
                replacement = f"[{offsets},"
            case "open", _:
                replacement = f'{{"\\u0000" = {offsets},'
            case _:
                replacement = token[0]
        parts += [text[copied_offset : token.start()], replacement]
        copied_offset, key_offset = token.end(), token.start() if token.lastgroup == "key" else None
    # TOML 1.0 allows no trailing comma in an inline table.
    annotated_text = re.sub(r'(?<=\d"),[ \t]*}', "}", "".join(parts))
    return dict(_read_positions(text, (), tomllib.loads(annotated_text)))


def _read_positions(text: str, path: KeyPath, value: Any) -> Iterator[tuple[KeyPath, ValuePosition]]:
    if isinstance(value, dict):
        offsets, children = value.pop(_POSITION_KEY, None), list(value.items())
    elif isinstance(value, list):  # An array of [[tables]] has no offsets of its own.
        offsets, children = value.pop(0) if isinstance(value[0], str) else None, list(enumerate(value))
    else:
        offsets, children = value, []
    descendants = [item for key, child in children for item in _read_positions(text, (*path, key), child)]
    if offsets:
        key_offset, start = map(int, offsets.split())
        content_offset = start + (3 if text.startswith(('"""', "'''"), start) else 1)
        escaping = "backslash" if text[start] == '"' else "verbatim"
        yield path, ValuePosition(key_offset, start, content_offset, escaping)  # type: ignore[arg-type]
    elif descendants:
        yield path, ValuePosition(descendants[0][1].key_offset, descendants[0][1].key_offset)
    yield from descendants
