"""Invariance of masks under symmetries, tested exhaustively on a small space and otherwise on probes."""

from functools import lru_cache

import numpy as np

from projdsl.plan.masks import Condition
from projdsl.plan.search import find_violations
from projdsl.plan.subspace import Subspace, enumerate_small_space
from projdsl.symmetry.action import Action
from projdsl.symmetry.space import Space


def find_mask_breaking_symmetry(subspace: Subspace, symmetries: Action) -> int | None:
    """Return the index of the first symmetry that maps between kept and removed configurations, or None."""
    if not subspace.masks or not len(symmetries):
        return None
    probes = subspace.kept_configurations
    if enumerate_small_space(subspace.space) is None:
        probes = np.concatenate(
            [probes, *(_find_removed_configurations(subspace.space, mask) for mask in subspace.masks)]
        )
    if not len(probes):
        return None
    kept = subspace.satisfies_masks(probes)
    for row in range(len(symmetries)):
        if np.any(subspace.satisfies_masks(symmetries[row].compute_images(probes)[:, 0]) != kept):
            return row
    return None


@lru_cache(maxsize=16)
def _find_removed_configurations(space: Space, mask: Condition) -> np.ndarray:
    return find_violations(space, mask, np.random.default_rng(0))
