"""The registry of every name in the language.

Argument checks, suggestions, completion, help and the reference page all read its entries.
"""

import importlib
import inspect
import re
import sys
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal

from projdsl.language.builtins import BUILTIN_MODULES

Kind = Literal[
    "stage", "group", "label", "momentum", "lattice", "space", "hamiltonian", "model", "observable"
]

KIND_HEADINGS: dict[Kind, str] = {
    "stage": "Stages",
    "group": "Groups",
    "label": "Labels",
    "momentum": "Momenta",
    "lattice": "Lattices",
    "space": "Hilbert spaces",
    "hamiltonian": "Hamiltonians",
    "model": "Models",
    "observable": "Observables",
}
"""The heading of each kind. If two kinds share a name, an unqualified lookup returns the earlier kind."""

DEFAULT_EXAMPLE_SYSTEM = ("square(4)", "spins(1/2, sz=0)")


@dataclass(frozen=True)
class Entry:
    """A typed, documented function. Its first parameter receives the `Context` of the call."""

    name: str
    kind: Kind
    function: Callable[..., object]
    example: str
    example_system: tuple[str, ...] = DEFAULT_EXAMPLE_SYSTEM
    """The arguments of `build_system` for the example: a lattice, a space and optionally a Hamiltonian."""
    pattern: str | None = None
    """A regular expression that matches every name of a family, such as C2v and C3v for `Cnv`."""
    members: tuple[str, ...] = ()
    """The members of the family to offer in suggestions and completion."""

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    @cached_property
    def signature(self) -> inspect.Signature:
        """The parameters that a spec may pass, with their annotations resolved."""
        hints, parameters = get_type_hints(self.function), get_parameters(self.function)[1:]
        return inspect.Signature([p.replace(annotation=hints.get(p.name, object)) for p in parameters])

    @property
    def keywords(self) -> list[str]:
        parameters = self.signature.parameters.values()
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

    @property
    def usage(self) -> str:
        """The call signature with its defaults, in spec syntax."""
        parts = [_format_parameter(parameter) for parameter in self.signature.parameters.values()]
        return f"{self.name}({', '.join(parts)})" if parts else self.name

    def has_parameter_type(self, annotation: type) -> bool:
        """Return whether any parameter is annotated with exactly `annotation`."""
        return any(parameter.annotation is annotation for parameter in self.signature.parameters.values())

    def matches_name(self, name: str) -> bool:
        """Return whether `name` is this entry's name, or a member of its family."""
        return bool(re.fullmatch(self.pattern, name)) if self.pattern else name == self.name


def get_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    """Return the parameters of `function`, even if its annotations contain undefined names."""
    if sys.version_info < (3, 14):
        return list(inspect.signature(function).parameters.values())
    from annotationlib import Format

    return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())


def get_type_hints(function: Callable[..., object]) -> dict[str, Any]:
    """Resolve the parameter annotations of `function`, omitting those that contain undefined names."""
    hints: dict[str, Any] = {}
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    for parameter in get_parameters(function):
        if parameter.annotation is not parameter.empty:
            holder = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
            with suppress(NameError):
                hints |= typing.get_type_hints(holder, scope)
    return hints


def _format_parameter(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return f"{parameter.name}..."
    if parameter.kind is parameter.VAR_KEYWORD:
        return "name=..."
    if parameter.default is parameter.empty:
        return parameter.name
    default = parameter.default
    text = f'"{default}"' if isinstance(default, str) else str(default).lower().replace("e+", "e")
    return f"{parameter.name}={text}"


_ENTRIES_BY_MODULE: defaultdict[str, list[Entry]] = defaultdict(list)


def register[Function: Callable[..., object]](
    kind: Kind,
    example: str,
    *,
    on: tuple[str, ...] = DEFAULT_EXAMPLE_SYSTEM,
    name: str | None = None,
    pattern: str | None = None,
    members: tuple[str, ...] = (),
) -> Callable[[Function], Function]:
    """Declare a function as a built-in entry. Its module must be listed in `BUILTIN_MODULES`.

    Args:
        kind: The kind of value that the function returns.
        example: An expression that uses the entry. The tests evaluate it.
        on: The lattice, the space and optionally the Hamiltonian on which `example` is valid.
        name: The name in the language. The default is the function's name.
        pattern: A regular expression that matches every name of a family.
        members: The family's names to offer in suggestions and completion.

    Returns:
        A decorator that returns the function unchanged.
    """

    def declare_entry(function: Function) -> Function:
        entry = Entry(name or function.__name__, kind, function, example, on, pattern, members)
        _ENTRIES_BY_MODULE[function.__module__].append(entry)
        return function

    return declare_entry


class Registry:
    """The built-in entries of the modules `builtin_modules`, loaded on first use, and users' entries."""

    def __init__(self, builtin_modules: Sequence[str] = BUILTIN_MODULES) -> None:
        self._builtin_modules = builtin_modules
        self._user_entries: dict[str, Entry] = {}

    @cached_property
    def builtin_entries(self) -> list[Entry]:
        for module in self._builtin_modules:
            importlib.import_module(module)
        entries = [entry for module in self._builtin_modules for entry in _ENTRIES_BY_MODULE[module]]
        return sorted(entries, key=lambda entry: list(KIND_HEADINGS).index(entry.kind))

    def list_entries(self, *kinds: Kind) -> list[Entry]:
        """Return the entries of the given kinds, or all entries if no kind is given."""
        entries = [*self.builtin_entries, *self._user_entries.values()]
        return [entry for entry in entries if not kinds or entry.kind in kinds]

    def list_names(self, *kinds: Kind) -> list[str]:
        """Return the names of the given kinds, with each family replaced by its members."""
        return [name for entry in self.list_entries(*kinds) for name in entry.members or (entry.name,)]

    def find_entry(self, name: str, preferred_kind: Kind | None = None) -> Entry | None:
        """Return the entry for `name`, or None. If several kinds have the name, `preferred_kind` wins."""
        matches = [entry for entry in self.list_entries() if entry.matches_name(name)]
        # An exact name wins over a family's pattern.
        return min(matches, key=lambda e: (e.kind != preferred_kind, bool(e.pattern)), default=None)

    def add_entry(self, entry: Entry) -> None:
        """Add a user's entry, replacing any earlier user entry of the same name.

        Raises:
            ValueError: If a built-in entry has the name.
        """
        for builtin in self.builtin_entries:
            if builtin.matches_name(entry.name):
                raise ValueError(
                    f"the name {entry.name!r} is taken by a built-in {builtin.kind}: "
                    f"use @{entry.kind}(name=...)"
                )
        self._user_entries[entry.name] = entry

    @contextmanager
    def isolate_user_entries(self) -> Iterator[None]:
        """Restore the current user entries when the `with` block exits."""
        saved_entries = dict(self._user_entries)
        try:
            yield
        finally:
            self._user_entries.clear()
            self._user_entries.update(saved_entries)


REGISTRY = Registry()
