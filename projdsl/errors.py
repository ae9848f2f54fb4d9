"""Source spans, the exception hierarchy, and helpers that format error messages."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_MAX_EXCERPT_WIDTH = 100
_MAX_CARET_COLUMN = 80
_EXCERPT_PREFIX_WIDTH = 40

_MAX_SUGGESTION_COUNT = 3
_MAX_LISTED_CHOICE_COUNT = 20
_MAX_COMPARED_LENGTH = 100
_CHARACTERS_PER_EDIT = 3
_MIN_AFFIX_LENGTH = 3


@dataclass(frozen=True)
class Span:
    """The characters `source[start:end]`."""

    source: str
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.rfind("\n", 0, self.start)

    def format_excerpt(self) -> tuple[str, str]:
        """Return the first line of the span, truncated to 100 characters, and the caret line under it."""
        line = self.source.split("\n")[self.line - 1].rstrip("\r")
        line = "".join(character if character.isprintable() else " " for character in line)
        start = self.column - 1
        if start > _MAX_CARET_COLUMN:
            line, start = "…" + line[start - _EXCERPT_PREFIX_WIDTH :], _EXCERPT_PREFIX_WIDTH + 1
        if len(line) > _MAX_EXCERPT_WIDTH:
            line = line[:_MAX_EXCERPT_WIDTH] + "…"
        underlined = line[start : start + self.end - self.start]
        return line, " " * _count_columns(line[:start]) + "^" * max(1, _count_columns(underlined))


def _count_columns(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if not unicodedata.combining(character)
    )


class SpecError(ValueError):
    """Base class of every error that projdsl reports. Each phase raises its own subclass.

    Args:
        message: The cause, on one line.
        span: The source text to underline, if there is one.
        *details: Further lines, such as a correction. Empty strings are dropped.
    """

    def __init__(self, message: str, span: Span | None = None, *details: str) -> None:
        super().__init__(message, span, *details)
        self.message = message
        self.span = span
        self.details = tuple(detail for detail in details if detail)

    def with_default_span(self, span: Span | None) -> Self:
        """Return this error if it has a span, or else a copy of it with `span`."""
        return self if self.span else type(self)(self.message, span, *self.details)

    def __str__(self) -> str:
        excerpt = self.span.format_excerpt() if self.span else ()
        return "\n  ".join([self.message, *excerpt, *self.details])


class ParseError(SpecError):
    """The text of a spec does not follow the grammar."""


class EvaluationError(SpecError):
    """An expression has an unknown name, an invalid argument, or a value that does not fit the system."""


class PlanError(SpecError):
    """The stages of a spec are inconsistent with one another or with the system."""


class ModelError(SpecError):
    """A model or a state cannot be projected."""


class SamplingError(SpecError):
    """A sampler cannot sample the projected state correctly."""


class EstimatorError(SpecError):
    """An estimator would be biased on the projected state."""


class LimitError(SpecError):
    """An input exceeds a documented limit on size, memory or work."""


class PluginError(SpecError):
    """A plugin cannot be loaded, or returns a value of the wrong type."""


class CommandError(SpecError):
    """A command or a REPL command has missing or invalid arguments."""


class RunError(SpecError):
    """A training run cannot start or continue."""


class StorageError(SpecError, OSError):
    """A file or directory cannot be read or written, for example because the disk is full."""


@dataclass(frozen=True)
class Note:
    """An informational diagnostic that reports a decision of the compiler."""

    message: str
    span: Span | None = None

    def __str__(self) -> str:
        return self.message


def format_list(items: Iterable[object], max_count: int = 12) -> str:
    """Join the first `max_count` items with commas, and append the total count if any are omitted."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:max_count]) + (f", … ({len(texts)} in all)" if len(texts) > max_count else "")


def _compute_edit_distance(first: str, second: str) -> int:
    """Count the insertions, deletions, substitutions and adjacent swaps that turn `first` into `second`."""
    rows = [list(range(len(second) + 1))]
    for i in range(1, len(first) + 1):
        row = [i]
        for j in range(1, len(second) + 1):
            distance = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (first[i - 1] != second[j - 1]))
            if i > 1 and j > 1 and first[i - 2 : i] == second[j - 2 : j][::-1]:
                distance = min(distance, rows[-2][j - 2] + 1)
            row.append(distance)
        rows.append(row)
    return rows[-1][-1]


def _is_plausible_misspelling(word: str, choice: str) -> bool:
    """Return whether `word` has at most one edit in three characters, or a prefix or suffix is missing."""
    shorter, longer = sorted((word, choice), key=len)
    if len(shorter) >= _MIN_AFFIX_LENGTH and (longer.startswith(shorter) or longer.endswith(f"_{shorter}")):
        return True
    max_distance = max(len(longer) // _CHARACTERS_PER_EDIT, int(len(longer) > 1))
    return len(longer) - len(shorter) <= max_distance and _compute_edit_distance(word, choice) <= max_distance


def find_similar_names(word: str, choices: Iterable[str]) -> list[str]:
    """Find the choices of which `word` is a plausible misspelling.

    Args:
        word: The unknown name. Case and a leading colon are ignored.
        choices: The valid names.

    Returns:
        Up to three choices, all at the smallest edit distance. The list is empty if none is similar.
    """
    word = word[:_MAX_COMPARED_LENGTH].lower().removeprefix(":")
    normalized = {choice: choice[:_MAX_COMPARED_LENGTH].lower().removeprefix(":") for choice in choices}
    distances = {
        choice: _compute_edit_distance(word, text)
        for choice, text in normalized.items()
        if _is_plausible_misspelling(word, text)
    }
    min_distance = min(distances.values(), default=0)
    return [choice for choice in distances if distances[choice] == min_distance][:_MAX_SUGGESTION_COUNT]


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choices similar to `word`, or lists the choices if none is."""
    choices = list(dict.fromkeys(choices))
    if similar_names := find_similar_names(word, choices):
        return f"Did you mean {' or '.join(similar_names)}?"
    return f"The choices are {format_list(choices, _MAX_LISTED_CHOICE_COUNT)}." if choices else ""
