"""User-defined entries, registered with a decorator or found through a package's entry points."""

import inspect
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, overload

from projdsl.errors import PluginError, SpecError
from projdsl.language.arithmetic import RESERVED_NAMES
from projdsl.language.context import Context, System
from projdsl.language.operator_arithmetic import is_operator
from projdsl.language.registry import REGISTRY, Entry, Kind, get_parameters, get_type_hints
from projdsl.plan.steps import Custom, Step

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

type Builder = Callable[..., object]

ENTRY_POINT_GROUPS: dict[str, Kind] = {
    "projdsl.stages": "stage",
    "projdsl.models": "model",
    "projdsl.lattices": "lattice",
    "projdsl.hamiltonians": "hamiltonian",
    "projdsl.observables": "observable",
}


def is_step_class(value: object) -> bool:
    """Return whether `value` is a subclass of `Step`."""
    return isinstance(value, type) and issubclass(value, Step)


def _validate_result(context: Context, kind: Kind, value: Any) -> object:
    """Return a plugin's `value` in the form that `kind` requires, or raise `PluginError`."""
    if kind == "lattice":
        return value if hasattr(value, "n_nodes") else System(value).multigraph
    if kind == "hamiltonian" and not is_operator(value):
        raise PluginError(f"{context.name} returned {type(value).__name__}, not a discrete NetKet operator")
    if kind == "hamiltonian" and value.hilbert != context.hilbert:
        raise PluginError(f"{context.name} returned an operator on {value.hilbert}, not on {context.hilbert}")
    return value


def _make_entry_function(kind: Kind, name: str, builder: Builder) -> Builder:
    """Adapt `builder` to the calling convention of entries, which take a `Context` first."""
    parameters = get_parameters(builder)
    hints = {} if kind == "stage" else get_type_hints(builder)
    if is_step_class(builder):
        parameters = get_parameters(builder.__init__)[1:]  # type: ignore[misc]
        # The fields of `Step` itself hold the source text, which the evaluator sets.
        parameters = [p for p in parameters if p.name not in Step.__dataclass_fields__]
    takes_input = not is_step_class(builder) and (
        kind != "lattice" or [p.name for p in parameters[:1]] == ["system"]
    )
    if takes_input and not parameters:
        first = "base" if kind == "stage" else "system"
        raise TypeError(f"{name} must take {first} as its first parameter: def {name}({first}, ...)")

    def call_builder(context: Context, /, *arguments: object, **keywords: object) -> object:
        if kind == "stage" and takes_input:
            return Custom(builder, arguments, keywords)
        try:
            value = builder(*([context.system] if takes_input else []), *arguments, **keywords)
        except SpecError:
            raise
        except Exception as error:
            raise PluginError(f"{name} raised {type(error).__name__}: {error}", context.span) from error
        return _validate_result(context, kind, value)

    options = [p.replace(annotation=hints.get(p.name, p.empty)) for p in parameters[takes_input:]]
    context_parameter = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    call_builder.__dict__["__signature__"] = inspect.Signature([context_parameter, *options])
    call_builder.__doc__ = builder.__doc__
    return call_builder


def register_plugin[Function: Builder](kind: Kind, builder: Function, name: str | None = None) -> Function:
    """Add a user's function to the registry.

    Args:
        kind: The kind of entry.
        builder: The function, or for a stage also a `Step` subclass.
        name: The name in the language. The default is `builder.__name__`.

    Returns:
        `builder`, unchanged.

    Raises:
        ValueError: If the name is not an identifier, is reserved, or belongs to a built-in entry.
        TypeError: If `builder` lacks its required first parameter.
    """
    name = name or getattr(builder, "__name__", "")
    if not name.isidentifier() or name in RESERVED_NAMES:
        raise ValueError(f"{name!r} is not a valid {kind} name: use @{kind}(name=...)")
    REGISTRY.add_entry(Entry(name, kind, _make_entry_function(kind, name, builder), example=name))
    return builder


class PluginDecorator:
    """A decorator that registers entries of one kind, as `@decorator` or `@decorator(name=...)`."""

    def __init__(self, kind: Kind, doc: str) -> None:
        self.kind, self.__doc__ = kind, doc

    @overload
    def __call__[Function: Builder](self, function: Function, *, name: str | None = None) -> Function: ...
    @overload
    def __call__[Function: Builder](self, *, name: str | None = None) -> Callable[[Function], Function]: ...
    def __call__(self, function: Any = None, *, name: str | None = None) -> Any:
        if function is None:
            return partial(register_plugin, self.kind, name=name)
        return register_plugin(self.kind, function, name)


stage = PluginDecorator(
    "stage",
    """Register a stage: `function(base, **options)` returns a Flax module with the submodule `base`.

    A subclass of `projdsl.plan.steps.Step` is accepted too, and is instantiated with the spec's arguments.
    """,
)
model = PluginDecorator(
    "model",
    """Register a model: `function(system, **options)` returns a Flax module.

    `system` has `.graph`, `.hilbert` and `.hamiltonian`. Options are checked against their annotations.
    """,
)
lattice = PluginDecorator("lattice", "Register a lattice: `function(**options)` returns a NetKet graph.")
hamiltonian = PluginDecorator(
    "hamiltonian",
    "Register a Hamiltonian term: `function(system, **options)` returns an operator on `system.hilbert`.",
)
observable = PluginDecorator(
    "observable",
    "Register an observable: `function(system, **options)` returns an operator on `system.hilbert`.",
)


@lru_cache(maxsize=1)
def _list_entry_points(search_path: tuple[str, ...]) -> list["EntryPoint"]:
    """Return the installed entry points. The scan is slow, so it is cached for each `search_path`."""
    from importlib.metadata import entry_points

    return [point for point in entry_points() if point.group in ENTRY_POINT_GROUPS]


def resolve_entry(name: str, preferred_kind: Kind | None = None) -> Entry | None:
    """Look `name` up in the registry, and then among the entry points of installed packages.

    Args:
        name: The name as written in an expression.
        preferred_kind: The kind to return if several kinds have the name.

    Returns:
        The entry, or None if the name is unknown.

    Raises:
        PluginError: If the entry point of this name cannot be imported.
    """
    if entry := REGISTRY.find_entry(name, preferred_kind):
        return entry
    for point in _list_entry_points(tuple(sys.path)):
        if point.name != name:
            continue
        try:
            builder = point.load()
        except (ImportError, AttributeError) as error:
            raise PluginError(f"the installed {name} does not load: {error}") from error
        # Importing a decorated function has already registered it.
        if REGISTRY.find_entry(name) is None:
            register_plugin(ENTRY_POINT_GROUPS[point.group], builder, name)
    return REGISTRY.find_entry(name, preferred_kind)
