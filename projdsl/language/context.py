"""The system of an expression, and the context that each entry function receives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from projdsl.errors import EvaluationError, Note, Span
from projdsl.language.registry import Kind
from projdsl.symmetry.geometry import Geometry
from projdsl.symmetry.graphs import Multigraph
from projdsl.symmetry.space import Space

if TYPE_CHECKING:
    from netket.hilbert import DiscreteHilbert
    from netket.operator import DiscreteOperator

type GraphLike = Any
"""A NetKet, NetworkX, igraph or neuraLQX graph, a `Multigraph`, or a list of edges."""

SYSTEM_KINDS: dict[str, Kind] = {"lattice": "lattice", "hilbert": "space", "hamiltonian": "hamiltonian"}
"""The kind of expression for each part of a system, in the order of evaluation."""

MISSING_GRAPH_HINT = "Pass G=graph, or --lattice to a command."


@dataclass(frozen=True, eq=False)
class System:
    """A graph, a Hilbert space and a Hamiltonian, each of which may be None."""

    graph: GraphLike = None
    hilbert: "DiscreteHilbert" = None
    hamiltonian: "DiscreteOperator" = None

    @cached_property
    def space(self) -> Space:
        if self.hilbert is None:
            raise EvaluationError(
                "no Hilbert space is given", None, "Pass hilbert=..., or --hilbert to a command."
            )
        return Space.from_hilbert(self.hilbert)

    @cached_property
    def geometry(self) -> Geometry | None:
        return Geometry.from_graph(self.graph)

    @cached_property
    def multigraph(self) -> Multigraph:
        return Multigraph.from_graph(self.graph)


@dataclass(frozen=True)
class Context:
    """The call site of an entry: its source spans, system and bindings, and the list that collects notes."""

    name: str
    """The name as written, which distinguishes the members of a family."""
    span: Span
    system: System
    bindings: Mapping[str, Any] = field(default_factory=dict)
    argument_spans: Mapping[str, Span] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    pipeline_state: dict[str, Any] = field(default_factory=dict)
    """Shared by all calls in one expression, so that a stage can pass a value to later stages."""

    def get_argument_span(self, argument: str | None) -> Span:
        """Return the span of the named argument, or of the whole call if it was not passed."""
        return self.argument_spans.get(argument or "", self.span)

    def make_error(self, message: str, *details: str, argument: str | None = None) -> EvaluationError:
        """Return an error that underlines `argument`, or the whole call by default."""
        return EvaluationError(message, self.get_argument_span(argument), *details)

    def add_note(self, message: str) -> None:
        """Attach a note to the call, which `explain` and the REPL show."""
        self.notes.append(Note(message, self.span))

    @property
    def graph(self) -> GraphLike:
        return self.get_system().graph

    @property
    def hilbert(self) -> "DiscreteHilbert":
        return self.space.hilbert

    @property
    def space(self) -> Space:
        return self.system.space

    def get_system(self, graph: GraphLike = None) -> System:
        """Return the system with `graph` as its graph. The default is `G`.

        Raises:
            EvaluationError: If `graph` is None and `G` is not bound.
        """
        if graph is not None and graph is not self.system.graph:
            return System(graph, self.system.hilbert)
        if self.system.graph is None:
            raise self.make_error(f"{self.name} needs a lattice", MISSING_GRAPH_HINT)
        return self.system

    def get_geometry(self, graph: GraphLike = None) -> Geometry:
        """Return the geometry of `graph`. The default is `G`.

        Raises:
            EvaluationError: If the graph is missing or has no site positions.
        """
        geometry = self.get_system(graph).geometry
        if geometry is None:
            raise self.make_error(
                f"{self.name} needs a lattice with positions, and this graph has none",
                "Use aut(G), generated(...) or perms([...]) on a plain graph.",
            )
        return geometry
