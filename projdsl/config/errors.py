"""Errors with a location in a config file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from projdsl.errors import Span, SpecError


@dataclass(frozen=True, order=True)
class SourceLocation:
    """A file name or an option such as `--set seed=x`, with a 1-based line and column, or 0 if unknown."""

    source: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}:{self.column}" if self.line else self.source


@dataclass(frozen=True)
class ConfigDiagnostic:
    """An error or a note, with the location that it refers to."""

    location: SourceLocation
    error: SpecError

    def __str__(self) -> str:
        return f"{self.location}: {self.error}"


class ConfigError(SpecError):
    """All errors found in a config file. `diagnostics` holds each with its `file:line:column`."""

    def __init__(self, *diagnostics: ConfigDiagnostic) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = self.args = diagnostics

    def with_default_span(self, span: Span | None) -> Self:
        return self


def make_config_error(location: SourceLocation, message: str, *details: str) -> ConfigError:
    """Return a `ConfigError` with a single diagnostic."""
    return ConfigError(ConfigDiagnostic(location, SpecError(message, None, *details)))


def sort_diagnostics(diagnostics: Iterable[ConfigDiagnostic]) -> list[ConfigDiagnostic]:
    """Sort by location and remove duplicates, which YAML aliases and overrides can cause."""
    unique = {str(diagnostic): diagnostic for diagnostic in diagnostics}
    return sorted(unique.values(), key=lambda diagnostic: diagnostic.location)
