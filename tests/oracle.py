"""Dense matrices built straight from the formulas of docs/conventions.md, with no projdsl code.

Rows and columns follow `hilbert.all_states()`, so `matrix @ state.to_array()` applies an operator.
A permutation lists images: site i moves to `images[i]`.
"""

import itertools
from functools import cache

import netket as nk
import numpy as np


@cache
def _list_states_cached(hilbert):
    return np.asarray(hilbert.all_states())


def list_states(hilbert):
    return _list_states_cached(hilbert).astype(int)


def _is_fermionic(hilbert):
    return isinstance(hilbert, nk.hilbert.SpinOrbitalFermions)


def _build_matrix(hilbert, map_state):
    """The operator that takes |σ⟩ to factor·|σ'⟩, where `map_state(σ)` gives σ' and the factor."""
    basis = list_states(hilbert).tolist()
    index = {tuple(state): row for row, state in enumerate(basis)}
    matrix = np.zeros((len(basis), len(basis)), complex)
    for column, state in enumerate(basis):
        image, factor = map_state(state)
        matrix[index[tuple(image)], column] = factor
    return matrix


def _repeat_on_blocks(hilbert, images):
    """A permutation of sites or edges, repeated on each spin block or U(1) copy."""
    return [start + int(i) for start in range(0, hilbert.size, len(images)) for i in images]


def build_permutation(hilbert, images, negated=None, factors=None):
    """U(g), with U c†_i U⁻¹ = factors[i] c†_{g(i)}. The charge of edge i changes sign where `negated[i]`."""
    modes, copies = _repeat_on_blocks(hilbert, images), hilbert.size // len(images)
    signs = [1] * len(modes) if negated is None else [-1 if flip else 1 for flip in negated] * copies
    factors = None if factors is None else list(factors) * copies

    def map_state(state):
        image = [0] * len(state)
        for mode, value in enumerate(state):
            image[modes[mode]] = signs[mode] * value
        factor = 1 if factors is None else np.prod([f**n for f, n in zip(factors, state, strict=True)])
        if _is_fermionic(hilbert):
            created = [modes[mode] for mode, occupied in enumerate(state) if occupied]
            factor *= (-1) ** sum(a > b for a, b in itertools.combinations(created, 2))
        return image, factor

    return _build_matrix(hilbert, map_state)


def build_spin_flip(hilbert):
    if _is_fermionic(hilbert):
        return build_permutation(hilbert, np.roll(np.arange(hilbert.size), hilbert.size // 2))
    ends = int(min(hilbert.local_states) + max(hilbert.local_states))
    return _build_matrix(hilbert, lambda state: ([ends - value for value in state], 1))


def build_particle_hole(hilbert, epsilon):
    """C c†_i C⁻¹ = ε_i c_i and C|0⟩ = c†_0 … c†_{M−1}|0⟩, with one ε for each site."""

    def map_state(state):
        image, factor = [1] * len(state), 1
        for mode in reversed(np.flatnonzero(state)):
            factor *= epsilon[mode % len(epsilon)] * (-1) ** sum(image[:mode])
            image[mode] = 0
        return image, factor

    return _build_matrix(hilbert, map_state)


def compute_sublattice_signs(graph):
    """ε of a connected bipartite NetKet graph: +1 at an even distance from site 0, and −1 at an odd one."""
    return (-1) ** np.asarray(graph.distances())[0]


def build_marshall_sign(hilbert, epsilon):
    """−1 for each raising operator, counted from the lowest state, on the sites with ε = +1."""
    basis, values = list_states(hilbert), sorted(hilbert.local_states)
    raised = np.rint((basis - values[0]) / (values[1] - values[0]))
    return np.diag((-1.0) ** raised[:, np.asarray(epsilon) > 0].sum(axis=1)).astype(complex)


def build_mask(hilbert, keeps):
    """The projector on the configurations for which `keeps(σ)` is true."""
    return np.diag([complex(bool(keeps(state))) for state in list_states(hilbert)])


def obeys_gauss(state, edges, mod=None):
    """Whether each vertex has zero net charge, in each copy."""
    for copy in np.reshape(state, (-1, len(edges))):
        net = dict.fromkeys((end for edge in edges for end in edge[:2]), 0)
        for edge, charge in zip(edges, copy, strict=True):
            net[edge[0]] += charge
            net[edge[1]] -= charge
        if any(charge % mod if mod else charge for charge in net.values()):
            return False
    return True


def build_projector(matrices, characters=None):
    """(d/|G|) Σ χ(g)* U(g), over a listed group."""
    matrices = list(matrices)
    characters = np.ones(len(matrices)) if characters is None else np.asarray(characters)
    total = sum(np.conj(c) * matrix for c, matrix in zip(characters, matrices, strict=True))
    return total * abs(characters).max() / len(matrices)


def build_eigenspace_projector(matrix, eigenvalue):
    """The projector on one eigenvalue of a unitary matrix."""
    _, singular, rows = np.linalg.svd(matrix - eigenvalue * np.eye(len(matrix)))
    return rows[singular < 1e-8].conj().T @ rows[singular < 1e-8]


def compute_site_images(lattice, rotation=None, shift=0.0):
    """Where r → rotation·r + shift takes each site, turning about the centre along open directions."""
    positions, to_cells = np.asarray(lattice.positions), np.linalg.inv(lattice.basis_vectors)
    centre = np.where(lattice.pbc, 0, positions.mean(axis=0) @ to_cells) @ lattice.basis_vectors
    rotation = np.eye(lattice.ndim) if rotation is None else np.asarray(rotation)
    gaps = (((positions - centre) @ rotation.T + centre + shift)[:, None] - positions) @ to_cells
    gaps -= np.rint(gaps / lattice.extent) * lattice.extent * lattice.pbc
    sites, images = np.nonzero(abs(gaps).max(axis=-1) < 1e-6)
    assert sites.tolist() == list(range(len(positions))), "the map is not a symmetry of the lattice"
    return images


def list_translation_vectors(lattice):
    lengths = np.where(lattice.pbc, lattice.extent, 1)
    return np.array(list(itertools.product(*map(range, lengths)))) @ lattice.basis_vectors


def build_momentum_projector(hilbert, lattice, k=0):
    """Translation by a has the eigenvalue exp(−ik·a)."""
    vectors = list_translation_vectors(lattice)
    matrices = [build_permutation(hilbert, compute_site_images(lattice, shift=a)) for a in vectors]
    return build_projector(matrices, np.exp(-1j * vectors @ np.broadcast_to(k, lattice.ndim)))


def list_planar_group(order, mirrors=True, axis=0.0):
    """The 2×2 matrices of Cn or Cnv, with a mirror at the angle `axis`."""
    angles = 2 * np.pi * np.arange(order) / order
    turns = [np.array([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]]) for a in angles]
    c, s = np.cos(2 * axis), np.sin(2 * axis)
    return turns + [turn @ np.array([[c, s], [s, -c]]) for turn in turns if mirrors]


def compute_characters(rotations, *functions):
    """The character of the representation that some functions of x, y, ... span: (R f)(r) = f(R⁻¹ r)."""
    points = np.random.default_rng(0).normal(size=(len(rotations[0]), 4 * len(functions)))
    basis = np.array([f(*points) for f in functions]).T
    traces = []
    for rotation in rotations:
        moved = np.array([f(*(rotation.T @ points)) for f in functions]).T
        matrix = np.linalg.lstsq(basis, moved)[0]
        assert np.allclose(basis @ matrix, moved), "the functions do not span a representation"
        traces.append(np.trace(matrix))
    return np.array(traces)


def build_point_projector(hilbert, lattice, rotations, *functions):
    """The projector on the irrep of a point group that has these basis functions."""
    matrices = [build_permutation(hilbert, compute_site_images(lattice, rotation)) for rotation in rotations]
    return build_projector(matrices, compute_characters(rotations, *functions))


def list_edge_automorphisms(edges):
    """Every automorphism of an oriented multigraph, by brute force: (vertex images, edge images, negated)."""
    vertices = sorted({end for edge in edges for end in edge[:2]})
    found = []
    for images in itertools.permutations(vertices):
        to = dict(zip(vertices, images, strict=True))
        options = [
            [j for j, other in enumerate(edges) if {to[edge[0]], to[edge[1]]} == set(other[:2])]
            for edge in edges
        ]
        for targets in itertools.product(*options):
            if len(set(targets)) == len(edges):
                negated = tuple(to[edge[0]] != edges[j][0] for edge, j in zip(edges, targets, strict=True))
                found.append((tuple(vertices.index(image) for image in images), targets, negated))
    return found


def compute_parity(images):
    return (-1) ** sum(a > b for a, b in itertools.combinations(images, 2))


def expand_pfaffian(a):
    """Sum over the perfect matchings, by the partner of the first index."""
    if not len(a):
        return 1
    minors = (np.delete(np.delete(a, [0, j], 0), [0, j], 1) for j in range(1, len(a)))
    return sum((-1) ** j * a[0, j + 1] * expand_pfaffian(minor) for j, minor in enumerate(minors))
