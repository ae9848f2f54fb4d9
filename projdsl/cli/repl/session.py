"""The state of the REPL. A session is immutable, so an error leaves it unchanged and undo is a stack."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import projdsl
from projdsl.cli.repl.background_import import wait_for_import
from projdsl.errors import CommandError, SpecError
from projdsl.language import System, build_system, check_expression, evaluate_expression
from projdsl.language.checker import check_definition
from projdsl.language.context import SYSTEM_KINDS
from projdsl.language.registry import Kind
from projdsl.syntax import nodes, parse, unparse

if TYPE_CHECKING:
    from flax.linen import Module
    from netket.vqs import VariationalState

    from projdsl.pipeline import Pipeline

PART_KINDS: dict[str, Kind] = {**SYSTEM_KINDS, "model": "model"}
"""The parts of a session, each of which may depend on those before it."""

DEFAULT_PARTS = {"lattice": "square(4)", "hilbert": "spins(1/2)", "model": "rbm"}

SYSTEM_FIELDS = {"lattice": "graph", "hilbert": "hilbert", "hamiltonian": "hamiltonian"}
"""The attribute of `System` that holds each part."""

_PLACEHOLDER_BODY = "_"
_build_cached_system = lru_cache(maxsize=8)(build_system)


class TrainedState(NamedTuple):
    """A state that was loaded from a run or passed from Python."""

    state: "VariationalState"
    label: str

    @property
    def stage_texts(self) -> list[str]:
        from projdsl.nn.wrappers import split_layers
        from projdsl.vqs.projection import get_model

        return [step.text for step in split_layers(get_model(self.state))[0]]

    @property
    def network(self) -> "Module":
        from projdsl.nn.wrappers import split_layers
        from projdsl.vqs.projection import get_model

        return split_layers(get_model(self.state))[1]


@dataclass(frozen=True, eq=False)
class Session:
    """A system, a network and a pipeline. NetKet objects are built on first use."""

    parts: Mapping[str, str] = field(default_factory=DEFAULT_PARTS.copy)
    """The expression of each part that has one."""
    definitions: tuple[nodes.Let, ...] = ()
    stages: tuple[nodes.Node, ...] = ()
    external_system: System | None = None
    """Objects passed from Python, used for the parts that have no expression."""
    bindings: Mapping[str, Any] = field(default_factory=dict)
    trained: TrainedState | None = None
    """Supplies the network and its variables instead of a newly initialised model."""

    @property
    def system(self) -> System:
        """The system. Read it before any other use of JAX: it waits for the background import."""
        wait_for_import()
        return self._system

    @cached_property
    def _system(self) -> System:
        if self.external_system is None:
            return _build_cached_system(*map(self.parts.get, SYSTEM_FIELDS))
        system = self.external_system
        for part, attribute in SYSTEM_FIELDS.items():
            if part in self.parts:
                value = evaluate_expression(self.parts[part], PART_KINDS[part], system)
                system = replace(system, **{attribute: value})
        return system

    @cached_property
    def network(self) -> "Module":
        if self.trained:
            return self.trained.network
        return evaluate_expression(self.parts["model"], "model", self.system)

    @property
    def spec(self) -> str | None:
        return self.format_spec(*map(unparse, self.stages)) if self.stages else None

    @cached_property
    def pipeline(self) -> "Pipeline | None":
        return self.compile_spec(self.spec) if self.spec else None

    @property
    def stage_texts(self) -> list[str]:
        """The text of each stage, with `let` names expanded."""
        return [step.text for step in self.pipeline.plan.steps] if self.pipeline else []

    @property
    def bound_names(self) -> list[str]:
        """The names that a spec can use besides those of the registry."""
        return ["G", *self.bindings, *(let.name.name for let in self.definitions)]

    def format_spec(self, *stages: str) -> str:
        """Return the spec that consists of the session's definitions and `stages`."""
        return "\n".join([*map(unparse, self.definitions), " |> ".join(stages)])

    def compile_spec(self, spec: str, **options: Any) -> "Pipeline":
        """Compile `spec` for the session's system and bindings. `options` are those of `projdsl.compile`."""
        system = self.system
        options = {"hamiltonian": system.hamiltonian, "G": system.graph, **self.bindings, **options}
        return projdsl.compile(spec, hilbert=system.hilbert, **options)

    def describe_part(self, part: str) -> str:
        """Return the expression of `part`, the class name of an object from Python, or "none"."""
        if part in self.parts:
            return self.parts[part]
        value = self.network if part == "model" else getattr(self.external_system, SYSTEM_FIELDS[part], None)
        return "none" if value is None else f"your {type(value).__name__}"

    def describe_parts(self) -> str:
        """Return the descriptions of all parts that are set, separated by commas."""
        return ", ".join(text for text in map(self.describe_part, PART_KINDS) if text != "none")

    def require_pipeline(self) -> "Pipeline":
        """Return the pipeline, or raise `CommandError` if there is none."""
        if self.pipeline is None:
            raise CommandError("there is no pipeline yet", None, "Type a spec first, such as translate(k=0)")
        return self.pipeline

    def require_hamiltonian(self) -> None:
        """Raise `CommandError` if the system has no Hamiltonian."""
        if self.system.hamiltonian is None:
            hint = "Set one, as in :hamiltonian heisenberg or :hamiltonian hubbard(U=8)"
            raise CommandError("there is no Hamiltonian yet", None, hint)

    def check_parts(self) -> None:
        """Raise the first error that the static checker finds in the parts."""
        for part, text in self.parts.items():
            if errors := check_expression(text, PART_KINDS[part]):
                raise errors[0]

    def apply_line(self, line: str) -> "Session":
        """Return the session after `line`, which is a spec, `let` definitions, or `|>` and further stages."""
        if line.startswith("|>"):
            line = f"{' |> '.join(map(unparse, self.stages))} {line}" if self.stages else line[2:].lstrip()
        parsed = _parse_line(line)
        definitions = {let.name.name: let for let in (*self.definitions, *parsed.definitions)}
        stages = parsed.body.stages if isinstance(parsed.body, nodes.Pipe) else (parsed.body,)
        has_body = parsed.body.span.start < len(line)
        session = replace(
            self, definitions=tuple(definitions.values()), stages=stages if has_body else self.stages
        )
        # The static checks come first, since they do not wait for JAX to load.
        bound = ("G", *self.bindings)
        for let in parsed.definitions:
            if errors := check_definition(session.format_spec(let.name.name), bound):
                raise errors[0]
        if session.spec and (errors := check_expression(session.spec, bound=bound)):
            raise errors[0]
        _ = session.pipeline
        return session

    def replace_part(self, part: str, text: str) -> tuple["Session", list[str]]:
        """Return the session with `part` set to `text`, and a note for each part that was dropped."""
        replace(self, parts={part: text}).check_parts()
        parts = {**self.parts, part: str(replace(parse(text), comments=()))}
        session, notes = replace(self, parts=parts), []
        keeps_network = part == "hamiltonian" or (part == "lattice" and "hilbert" not in parts)
        if self.trained and not keeps_network:
            session = replace(session, parts={"model": DEFAULT_PARTS["model"], **parts}, trained=None)
            notes.append("The trained parameters are no longer used.")
        session._build_parts_through(part)
        for later_part in list(PART_KINDS)[list(PART_KINDS).index(part) + 1 :]:
            try:
                session._build_parts_through(later_part)
            except SpecError as error:
                if later_part not in session.parts:
                    raise
                default = DEFAULT_PARTS.get(later_part)
                outcome = f"{default} takes its place" if default else "it is dropped"
                notes.append(f"{session.parts[later_part]} no longer fits, so {outcome}: {error.message}.")
                remaining = {name: value for name, value in session.parts.items() if name != later_part}
                session = replace(session, parts=remaining | ({later_part: default} if default else {}))
        try:
            _ = session.pipeline
        except SpecError as error:
            session = replace(session, stages=())
            notes.append(f"The pipeline no longer fits, so it is dropped: {error.message}.")
        return session, notes

    def _build_parts_through(self, last_part: str) -> None:
        included = list(PART_KINDS)[: list(PART_KINDS).index(last_part) + 1]
        session = replace(self, parts={part: text for part, text in self.parts.items() if part in included})
        _ = session.network if last_part == "model" else session.system


def _parse_line(line: str) -> nodes.Spec:
    """Parse a spec. A line that has only definitions gets a placeholder body past its end."""
    try:
        return parse(line)
    except SpecError as error:
        try:
            completed = parse(f"{line}\n{_PLACEHOLDER_BODY}")
        except SpecError:
            raise error from None
        if not completed.definitions or completed.body.span.start < len(line):
            raise
        return completed
