"""The order of a permutation group, found without listing it (Schreier and Sims)."""

import math
from collections.abc import Iterator

import numpy as np

_SIFTS_TO_STOP = 40
_SPARE_WORK = 5_000_000
"""Table entries spent on the exact order of a group that is already known to be too large."""
_WORK_OF_A_STEP = 50


def permutation_group_order(generators: np.ndarray, limit: int) -> tuple[int, bool]:
    """The order, and True; or a lower bound past `limit`, and False.

    Seeded random elements are sifted through a stabiliser chain until many in a row add nothing.
    """
    size = generators.shape[1]
    identity = np.arange(size, dtype=np.min_scalar_type(size))
    # Each level has its base point, its generators, and the way back to the point from each of its images.
    chain: list[tuple[int, list[np.ndarray], dict[int, np.ndarray]]] = []

    def order() -> int:
        return math.prod(len(returns) for _, _, returns in chain)

    quiet = work = 0
    for count, residue in enumerate(_elements(generators)):
        depth = 0
        for point, _, returns in chain:
            if (back := returns.get(int(residue[point]))) is None:
                break
            residue, depth = back.take(residue), depth + 1
        if np.array_equal(residue, identity):
            if (quiet := quiet + (count >= len(generators))) == _SIFTS_TO_STOP:
                break
            continue
        quiet = 0
        if depth == len(chain):
            point = int(np.flatnonzero(residue != identity)[0])
            chain.append((point, [], {point: identity}))
        inverse = np.argsort(residue)
        for _, members, returns in chain[: depth + 1]:
            members.append(inverse)
            queue = list(returns)
            for reached in queue:
                work += _WORK_OF_A_STEP * len(members)
                for member in members:
                    if (image := int(member[reached])) not in returns:
                        returns[image] = np.empty_like(identity)
                        returns[image][member] = returns[reached]
                        queue.append(image)
                        work += size
                if work > _SPARE_WORK and order() > limit:
                    return order(), False
    return order(), True


def _elements(generators: np.ndarray) -> Iterator[np.ndarray]:
    """The generators, and then random elements by product replacement."""
    yield from generators
    rng = np.random.default_rng(0)
    pool = [generators[i % len(generators)] for i in range(max(10, len(generators)))]
    element = pool[0]
    while True:
        for i, gap in rng.integers([0, 1], len(pool), size=(10, 2)).tolist():
            pool[i] = pool[i].take(pool[(i + gap) % len(pool)])
            element = element.take(pool[i])
        yield element
