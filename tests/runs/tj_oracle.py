"""The t-J model in a site-ordered basis without double occupancy, with no projdsl or NetKet operator."""

import itertools

import numpy as np
import oracle
import scipy.sparse
import scipy.sparse.linalg


def _swap_sites(state, i, j):
    swapped = list(state)
    swapped[i], swapped[j] = state[j], state[i]
    return tuple(swapped)


def _list_states(site_count, count_per_spin):
    """Each site holds 1 for spin up, −1 for spin down, or 0."""
    states = itertools.product((-1, 0, 1), repeat=site_count)
    return [state for state in states if state.count(1) == state.count(-1) == count_per_spin]


def _translate_vector(vector, states, indices, images):
    """Move each site to its image, with the sign of reordering the fermions."""
    result = np.zeros_like(vector)
    for amplitude, state in zip(vector, states, strict=True):
        image = tuple(state[site] for site in np.argsort(images))
        result[indices[image]] = amplitude * oracle.compute_parity(images[np.flatnonzero(state)])
    return result


def solve_tj_model(graph, count_per_spin, J):
    """Return the lowest energy at t = 1 and Sz = 0, and ⟨S_i · S_j⟩ in that level's state with k = 0."""
    states = _list_states(graph.n_nodes, count_per_spin)
    indices = {state: index for index, state in enumerate(states)}
    matrix = scipy.sparse.dok_array((len(states), len(states)))
    for (column, state), (i, j) in itertools.product(enumerate(states), map(sorted, graph.edges())):
        row = indices[_swap_sites(state, i, j)]
        if state[i] * state[j] == -1:
            matrix[row, column] += J / 2
            matrix[column, column] -= J / 2
        elif state[i] != state[j]:
            matrix[row, column] -= (-1) ** np.count_nonzero(state[i + 1 : j])
    start = np.random.default_rng(0).normal(size=len(states))
    (energy,), vectors = scipy.sparse.linalg.eigsh(matrix.tocsr(), 1, which="SA", v0=start)
    translations = (oracle.compute_site_images(graph, shift=shift) for shift in graph.positions)
    psi = sum(_translate_vector(vectors[:, 0], states, indices, images) for images in translations)
    psi, spins = psi / np.linalg.norm(psi), np.array(states)
    correlations = np.diag(0.75 * psi**2 @ spins**2)
    for i, j in itertools.combinations(range(graph.n_nodes), 2):
        swapped = psi[[indices[_swap_sites(state, i, j)] for state in states]]
        # On two occupied sites, S_i · S_j = (swap − 1/2)/2.
        correlations[i, j] = correlations[j, i] = (psi * (swapped - psi / 2) / 2) @ (
            spins[:, i] * spins[:, j]
        ) ** 2
    return energy, correlations
