"""Dense S² and its projectors, from the definition of the spin operators and with no projdsl code."""

from functools import cache

import netket as nk
import numpy as np
import oracle


def _apply_raising_operator(hilbert, state):
    """Yield the terms (state, amplitude) of S+ on one basis state."""
    if isinstance(hilbert, nk.hilbert.SpinOrbitalFermions):
        site_count = hilbert.size // 2
        for down, up in zip(range(site_count), range(site_count, hilbert.size), strict=True):
            if state[down] and not state[up]:
                image = list(state)
                image[down], image[up] = 0, 1
                yield tuple(image), (-1) ** sum(state[down + 1 : up])
        return
    spin = (hilbert.local_size - 1) / 2
    for site, value in enumerate(state):
        if (m := value / 2) < spin:
            yield (*state[:site], value + 2, *state[site + 1 :]), np.sqrt(spin * (spin + 1) - m * (m + 1))


@cache
def build_spin_squared(hilbert):
    """Return S² = S- S+ + Sz (Sz + 1) in the order of `hilbert.all_states()`."""
    states, rows, entries = oracle.list_states(hilbert), {}, []
    for column, state in enumerate(states.tolist()):
        for image, amplitude in _apply_raising_operator(hilbert, state):
            entries.append((rows.setdefault(image, len(rows)), column, amplitude))
    raising = np.zeros((len(rows), len(states)))
    for row, column, amplitude in entries:
        raising[row, column] = amplitude
    is_fermionic = isinstance(hilbert, nk.hilbert.SpinOrbitalFermions)
    sz = states @ (np.repeat([-1, 1], hilbert.size // 2) if is_fermionic else np.ones(hilbert.size)) / 2
    return raising.T @ raising + np.diag(sz * (sz + 1))


@cache
def build_spin_projectors(hilbert):
    """Return the projector for each total spin of `hilbert`."""
    values, vectors = np.linalg.eigh(build_spin_squared(hilbert))
    spins = np.rint(np.sqrt(1 + 4 * abs(values)) - 1) / 2
    return {float(s): vectors[:, spins == s] @ vectors[:, spins == s].T for s in np.unique(spins)}
