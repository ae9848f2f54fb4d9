"""Graphs from NetKet, NetworkX, neuraLQX or a list of edges, and their automorphisms."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from projdsl.errors import EvaluationError, LimitError
from projdsl.symmetry.action import Action
from projdsl.symmetry.group import require_listable

if TYPE_CHECKING:
    import igraph

MAX_COMPONENTS = 100
_MAX_COUNTED_ORDER = 10**40  # igraph needs seconds for the exact order of some larger groups
_MAX_SPANNING_TREE_COUNT = 400
_SPANNING_TREE_EDGE_BUDGET = 40_000

type _Forest = dict[int, tuple[int, int, int]]
"""For each vertex: its parent, the index of the edge to the parent (−1 at a root), and its depth."""


@dataclass(frozen=True)
class Multigraph:
    """Vertices 0 to n − 1, and edges from tail to head in the order of their variables."""

    n_nodes: int
    ends: tuple[tuple[int, int], ...]
    colours: tuple[int, ...]
    oriented: bool

    @staticmethod
    def from_graph(graph: Any) -> "Multigraph":
        """Convert a graph of any supported library.

        Args:
            graph: A NetKet, NetworkX or neuraLQX graph, or a list of edges (u, v) or (u, v, key).

        Returns:
            The multigraph. NetKet graphs and undirected NetworkX graphs are not oriented.

        Raises:
            EvaluationError: If `graph` has another type, no edges, or a malformed edge.
        """
        if isinstance(graph, Multigraph):
            return graph
        if hasattr(graph, "edge_to_index"):  # neuraLQX
            return Multigraph._from_edges(sorted(graph.edges, key=graph.edge_to_index))
        if hasattr(graph, "is_directed") and hasattr(graph, "nodes"):  # NetworkX
            return Multigraph._from_edges(list(graph.edges), list(graph.nodes), graph.is_directed())
        if hasattr(graph, "n_nodes") and hasattr(graph, "edges"):  # NetKet
            edges = graph.edges(return_color=True)
            ends = tuple((int(u), int(v)) for u, v, _ in edges)
            return Multigraph(graph.n_nodes, ends, tuple(int(edge[2]) for edge in edges), oriented=False)
        if isinstance(graph, list | tuple | np.ndarray):
            return Multigraph._from_edges(graph.tolist() if isinstance(graph, np.ndarray) else graph)
        raise EvaluationError(
            f"expected a graph, not {type(graph).__name__}",
            None,
            "Give a NetKet, NetworkX or neuraLQX graph, or a list of edges (u, v) or (u, v, key).",
        )

    @staticmethod
    def _from_edges(
        edges: Sequence[Sequence[Hashable]], nodes: Sequence[Hashable] = (), oriented: bool = True
    ) -> "Multigraph":
        """Number integer vertices in ascending order, and other vertices in order of first appearance."""
        if not edges:
            raise EvaluationError("the graph has no edges")
        for edge in edges:
            if not isinstance(edge, list | tuple | np.ndarray) or len(edge) not in (2, 3):
                raise EvaluationError(
                    f"{edge!r:.60} is not an edge", None, "An edge is (u, v) or (u, v, key)."
                )
        try:
            vertices: list[Any] = list(dict.fromkeys([*nodes, *(end for edge in edges for end in edge[:2])]))
        except TypeError:
            raise EvaluationError("a vertex must be a number, a string or a tuple of them") from None
        if all(isinstance(vertex, int | np.integer) for vertex in vertices):
            vertices.sort()
        index = {vertex: i for i, vertex in enumerate(vertices)}
        ends = tuple((index[edge[0]], index[edge[1]]) for edge in edges)
        return Multigraph(len(vertices), ends, (0,) * len(ends), oriented)

    @property
    def n_edges(self) -> int:
        return len(self.ends)

    def __str__(self) -> str:
        return f"graph of {self.n_nodes} vertices and {self.n_edges} edges"

    @cached_property
    def incidence(self) -> np.ndarray:
        """[vertex, edge]: +1 where the edge leaves the vertex and −1 where it arrives."""
        matrix = np.zeros((self.n_nodes, self.n_edges), np.int8)
        for edge, (tail, head) in enumerate(self.ends):
            matrix[tail, edge] += 1
            matrix[head, edge] -= 1
        return matrix

    def _build_spanning_forest(self, edges: Sequence[int], roots: Sequence[int]) -> _Forest:
        """Build a breadth-first spanning forest of `edges`, starting from `roots` in order."""
        neighbours = defaultdict(list)
        for edge in edges:
            tail, head = self.ends[edge]
            neighbours[tail].append((head, edge))
            neighbours[head].append((tail, edge))
        forest: _Forest = {}
        for root in roots:
            queue = [] if root in forest else [root]
            forest.setdefault(root, (root, -1, 0))
            for vertex in queue:
                for neighbour, edge in neighbours[vertex]:
                    if neighbour not in forest:
                        forest[neighbour] = (vertex, edge, forest[vertex][2] + 1)
                        queue.append(neighbour)
        return forest

    def find_sublattice(self) -> np.ndarray | None:
        """Return the bipartition as 0 or 1 for each vertex, with 0 on vertex 0, or None if there is none.

        If the whole graph has an odd cycle, only the edges of the lowest colour are used.
        """
        nearest = [edge for edge, colour in enumerate(self.colours) if colour == min(self.colours)]
        for edges in (list(range(self.n_edges)), nearest):
            forest = self._build_spanning_forest(edges, range(self.n_nodes))
            side = np.array([forest[vertex][2] % 2 for vertex in range(self.n_nodes)])
            connected = sum(edge < 0 for _, edge, _ in forest.values()) == 1
            if all(side[self.ends[e][0]] != side[self.ends[e][1]] for e in edges):
                return side if connected or edges is not nearest else None
        return None

    @cached_property
    def cycles(self) -> np.ndarray:
        """Cycles with shape [cycle, edge]: +1 along an edge and −1 against it.

        They are the fundamental cycles of many seeded spanning trees: a basis alone would span every flow,
        but does not connect all flows by single moves when charges are bounded.
        """
        rng = np.random.default_rng(0)
        loops = set()
        for attempt in range(
            max(2, min(_MAX_SPANNING_TREE_COUNT, _SPANNING_TREE_EDGE_BUDGET // self.n_edges))
        ):
            edges = rng.permutation(self.n_edges).tolist()
            if attempt % 2:
                edges = self._select_acyclic_edges(edges)
            forest = self._build_spanning_forest(edges, rng.permutation(self.n_nodes).tolist())
            for edge in set(range(self.n_edges)) - {edge for _, edge, _ in forest.values()}:
                loops.add(self._trace_fundamental_cycle(forest, edge))
        table = np.zeros((len(loops), self.n_edges), np.int8)
        for row, steps in enumerate(sorted(loops, key=lambda steps: (len(steps), steps))):
            table[row, [e for e, _ in steps]] = [sign for _, sign in steps]
        return table

    def _trace_fundamental_cycle(self, forest: _Forest, edge: int) -> tuple[tuple[int, int], ...]:
        """Return the sorted (edge, direction) pairs of the cycle that `edge` closes, first direction +1."""
        tail, head = self.ends[edge]
        directions = {edge: 1}
        while tail != head:
            if forest[head][2] >= forest[tail][2]:
                parent, step, _ = forest[head]
                directions[step], head = (1 if self.ends[step][0] == head else -1), parent
            else:
                parent, step, _ = forest[tail]
                directions[step], tail = (1 if self.ends[step][1] == tail else -1), parent
        return tuple((e, sign * directions[min(directions)]) for e, sign in sorted(directions.items()))

    def _select_acyclic_edges(self, edges: list[int]) -> list[int]:
        from scipy.cluster.hierarchy import DisjointSet

        components = DisjointSet(range(self.n_nodes))
        return [edge for edge in edges if components.merge(*self.ends[edge])]

    @cached_property
    def _edge_types(self) -> dict[tuple[int, int], int]:
        """For each pair of adjacent vertices, an index that identifies the multiset of their edge colours."""
        colours = defaultdict(list)
        for edge, colour in zip(self.ends, self.colours, strict=True):
            colours[min(edge), max(edge)].append(colour)
        kinds: dict[tuple[int, ...], int] = {}
        return {pair: kinds.setdefault(tuple(sorted(c)), len(kinds)) for pair, c in colours.items()}

    def _bound_automorphism_count(self, on_edges: bool) -> int:
        """Return a lower bound on |Aut(G)| from vertices with equal neighbourhoods and parallel edges."""
        links: list[set[tuple[int, int]]] = [set() for _ in range(self.n_nodes)]
        for (u, v), kind in self._edge_types.items():
            links[u].add((-1 if u == v else v, kind))
            links[v].add((-1 if u == v else u, kind))
        nonadjacent_twins = Counter(map(frozenset, links))
        adjacent_twins = Counter(frozenset({*neighbours, (v, 0)}) for v, neighbours in enumerate(links))
        parallel = Counter((min(e), max(e), c) for e, c in zip(self.ends, self.colours, strict=True))
        counts = [
            *nonadjacent_twins.values(),
            *adjacent_twins.values(),
            *(parallel.values() if on_edges else ()),
        ]
        return math.prod(math.factorial(count) for count in counts)

    def _build_coloured_graph(self, on_edges: bool) -> tuple["igraph.Graph", list[int]]:
        """Return a simple graph and vertex colours with the same automorphisms. Vertices come first."""
        import igraph

        n = self.n_nodes
        ends, colours = list(self.ends), list(self.colours)
        if not on_edges:
            ends, colours = list(self._edge_types), list(self._edge_types.values())
        if not on_edges and len(set(colours)) <= 1 and all(tail != head for tail, head in ends):
            return igraph.Graph(n, ends), [0] * n
        # Subdividing each edge turns edge colours, loops and parallel edges into coloured vertices.
        links = [(n + edge, end) for edge, pair in enumerate(ends) for end in set(pair)]
        edge_colours = np.unique(colours, return_inverse=True)[1] + 1
        return igraph.Graph(n + len(ends), links), [0] * n + edge_colours.tolist()

    def find_automorphism_generators(self, *, on_edges: bool) -> Action:
        """Compute generators of Aut(G).

        Args:
            on_edges: Whether the generators also permute the edges, with a flip on each reversed edge.

        Returns:
            Signed permutations of the vertices, followed by the edges if `on_edges`.

        Raises:
            LimitError: If the graph has too many components, or the group is too large to enumerate.
        """
        n = self.n_nodes
        size = n + self.n_edges * on_edges
        if (lower_bound := self._bound_automorphism_count(on_edges)) > _MAX_COUNTED_ORDER:
            require_listable("Aut(G)", lower_bound, size, exact=False)
        graph, colours = self._build_coloured_graph(on_edges)
        if (count := len(graph.connected_components())) > MAX_COMPONENTS:
            raise LimitError(f"the graph has {count:,} separate pieces, and the limit is {MAX_COMPONENTS}")
        try:
            order, exact = int(graph.count_automorphisms(color=colours)), True
        except ValueError:  # the order exceeds Python's limit on digits in an integer string
            order, exact = _MAX_COUNTED_ORDER, False
        require_listable("Aut(G)", order, size, exact=exact)
        perms = np.array(graph.automorphism_group(color=colours), int).reshape(-1, len(colours))[:, :size]
        flip = np.zeros(perms.shape, bool)
        if on_edges and self.ends:
            tails = np.array(self.ends)[:, 0]
            flip[:, n:] = perms[:, tails] != tails[perms[:, n:] - n]
        return Action.create(perms, flip)
