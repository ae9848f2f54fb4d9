"""Simulated annealing search for configurations that satisfy or violate masks."""

from collections.abc import Callable, Sequence

import numpy as np

from projdsl.plan.masks import Condition, GaussLaw
from projdsl.symmetry.space import Space

_WALKER_COUNT = 64


def find_configurations(space: Space, masks: Sequence[Condition], rng: np.random.Generator) -> np.ndarray:
    """Return random configurations of `space` that satisfy all `masks`, or none if the search fails."""
    if not masks and not space.opaque_constraint:
        return space.sample_uniform(rng, 16 * _WALKER_COUNT if space.size <= 1024 else _WALKER_COUNT)
    law = next((mask for mask in masks if isinstance(mask, GaussLaw)), None)

    def compute_violation(levels: np.ndarray) -> np.ndarray:
        return sum((mask.compute_violation(levels) for mask in masks), np.zeros(len(levels)))

    if space.opaque_constraint:
        candidates = space.sample_uniform(rng, 16 * _WALKER_COUNT if masks else _WALKER_COUNT)
        return candidates[compute_violation(candidates) == 0][:_WALKER_COUNT]
    walkers = space.sample_uniform(rng, _WALKER_COUNT)
    if law is not None and space.vacuum is not None:
        walkers[:] = space.vacuum
        for _ in range(min(8 * space.size, 2000)):
            walkers = law.move(walkers, rng.random((_WALKER_COUNT, 3)))
    return _anneal_walkers(space, walkers, compute_violation, rng, law, 2000 + 40 * min(space.size, 1000))


def find_violations(space: Space, mask: Condition, rng: np.random.Generator) -> np.ndarray:
    """Return random configurations of `space` that violate `mask`, or none if the search fails."""
    walkers = space.sample_uniform(rng, _WALKER_COUNT)
    if space.vacuum is not None:
        walkers[0] = space.vacuum
    step_count = (
        0
        if space.opaque_constraint or not mask.is_satisfied(walkers).all()
        else 200 + 10 * min(space.size, 300)
    )
    return _anneal_walkers(
        space, walkers, lambda levels: mask.compute_violation(levels, False), rng, None, step_count
    )


def _anneal_walkers(
    space: Space,
    walkers: np.ndarray,
    compute_violation: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
    law: GaussLaw | None,
    step_count: int,
) -> np.ndarray:
    """Minimise `compute_violation` until it is zero for a quarter of `walkers`, and return those."""
    violation = compute_violation(walkers)
    for step in range(step_count):
        if 4 * np.count_nonzero(violation == 0) >= len(walkers):
            break
        if law is not None and step % 2:
            proposed = law.move(walkers, rng.random((len(walkers), 3)))
        else:
            proposed = _propose_local_move(space, walkers, rng)
        proposed_violation = compute_violation(proposed)
        tolerance = rng.exponential(0.3 * (1 - step / step_count) / np.log(space.size + 2), len(walkers))
        accept = proposed_violation <= violation + tolerance * (violation > 0)
        walkers, violation = (
            np.where(accept[:, None], proposed, walkers),
            np.where(accept, proposed_violation, violation),
        )
    return walkers[violation == 0]


def _propose_local_move(space: Space, walkers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change one level by one, and compensate on a second mode if the first is in a block of fixed sum."""
    rows, proposed = np.arange(len(walkers)), walkers.copy()
    first = rng.integers(space.size, size=len(walkers))
    change = np.where(walkers[rows, first] == 0, 1, 2 * rng.integers(2, size=len(walkers)) - 1)
    change[walkers[rows, first] == space.tops[first]] = -1
    proposed[rows, first] += change
    for start, stop, _ in space.blocks:
        proposed[rows, rng.integers(start, stop, len(walkers))] -= change * (
            (start <= first) & (first < stop)
        )
    is_valid = ((proposed >= 0) & (proposed <= space.tops)).all(axis=1, keepdims=True)
    return np.where(is_valid, proposed, walkers)
