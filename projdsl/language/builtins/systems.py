"""Construction of a system from the expressions of a command or a run file."""

from projdsl.language.context import System
from projdsl.language.evaluator import evaluate_expression
from projdsl.symmetry.graphs import Multigraph


def build_system(
    lattice: str | None = None, hilbert: str | None = None, hamiltonian: str | None = None
) -> System:
    """Evaluate the expressions of a system.

    Args:
        lattice: A lattice expression, such as `square(4)`.
        hilbert: A Hilbert space expression. Charges are on the edges, and other variables on the sites.
        hamiltonian: A Hamiltonian expression.

    Returns:
        The NetKet objects, with None for each omitted expression.

    Raises:
        SpecError: If an expression is invalid, or does not fit the earlier ones.
    """
    import netket as nk

    graph = None if lattice is None else evaluate_expression(lattice, "lattice")
    system = System(graph, None if hilbert is None else evaluate_expression(hilbert, "space", System(graph)))
    if graph is not None and hilbert is not None:
        ends = list(system.multigraph.ends)
        if system.space.kind == "charge":
            system = System(
                Multigraph.from_graph(graph if isinstance(graph, Multigraph) else ends), system.hilbert
            )
        elif isinstance(graph, Multigraph):
            system = System(nk.graph.Graph(ends, n_nodes=graph.n_nodes), system.hilbert)
    if hamiltonian is None:
        return system
    return System(system.graph, system.hilbert, evaluate_expression(hamiltonian, "hamiltonian", system))
