"""Depth-first enumeration of orbit representatives, pruned by the constraints and by the image keys."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from projdsl.exact.action_tables import ActionTables, get_level_dtype
from projdsl.exact.kernels import compile_kernel
from projdsl.symmetry.counting import LinearConstraint
from projdsl.symmetry.space import Space

_BATCH_BYTES = 2**20


class PruningTables(NamedTuple):
    """Linear forms of the levels. Row m of a suffix table bounds the contribution of the modes from m on."""

    max_levels: Int[np.ndarray, " mode"]
    excess_offsets: Int[np.ndarray, " element"]
    """The *excess* of an image is its key minus the configuration's own. It is ≤ 0 at a representative."""
    excess_slopes: Int[np.ndarray, "mode element"]
    min_excess_suffixes: Int[np.ndarray, "mode+1 element"]
    coefficients: Int[np.ndarray, "mode constraint"]
    targets: Int[np.ndarray, " constraint"]
    moduli: Int[np.ndarray, " constraint"]
    min_sum_suffixes: Int[np.ndarray, "mode+1 constraint"]
    max_sum_suffixes: Int[np.ndarray, "mode+1 constraint"]


class RepresentativeSearch:
    """Enumerates a superset of the representatives that satisfy `constraints` and the space's sums."""

    def __init__(self, space: Space, tables: ActionTables, constraints: Sequence[LinearConstraint]) -> None:
        modes, max_levels = np.arange(space.size), space.tops.astype(np.int64)

        def compute_suffix_sums(slopes: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(slopes) + 1, slopes.shape[1]), np.int64)
            sums[:-1] = np.cumsum((max_levels[:, None] * slopes)[::-1], axis=0)[::-1]
            return sums

        fixed_sums = [LinearConstraint((a <= modes) & (modes < b), total, 0) for a, b, total in space.blocks]
        constraints = [*fixed_sums, *constraints]
        coefficients = np.array([c.coefficients for c in constraints], np.int64).reshape(-1, space.size).T
        excess_slopes = (tables.key_slopes - tables.key_slopes[:, :1]) >> tables.element_bits
        self._space = space
        self._pruning = PruningTables(
            max_levels=max_levels,
            excess_offsets=tables.key_offsets >> tables.element_bits,
            excess_slopes=excess_slopes,
            min_excess_suffixes=compute_suffix_sums(np.minimum(excess_slopes, 0)),
            coefficients=coefficients.copy(),
            targets=np.array([c.target for c in constraints], np.int64),
            moduli=np.array([c.modulus for c in constraints], np.int64),
            min_sum_suffixes=compute_suffix_sums(np.minimum(coefficients, 0)),
            max_sum_suffixes=compute_suffix_sums(np.maximum(coefficients, 0)),
        )

    def list_prefixes(self, min_count: int) -> list[np.ndarray]:
        """Return at least `min_count` prefixes, if there are that many, that cover every representative."""
        prefixes: np.ndarray = np.zeros((1, 0), get_level_dtype(self._space))
        while 0 < len(prefixes) < min_count and (depth := prefixes.shape[1]) < self._space.size - 1:
            length = min(depth + 1 + depth // 16, self._space.size - 1)
            prefixes = np.concatenate(
                [batch for prefix in prefixes for batch in self.extend_prefix(prefix, length)]
            )
        return list(prefixes)

    def extend_prefix(self, prefix: np.ndarray, length: int) -> Iterator[Int[np.ndarray, "batch length"]]:
        """Yield, in lexicographic order, the extensions of `prefix` to `length` modes that are not pruned."""
        pruning, capacity = self._pruning, max(1, _BATCH_BYTES // length)
        path = np.full(length, -1, np.int64)
        excesses = np.empty((length + 1, len(pruning.excess_offsets)), np.int64)
        remainders = np.empty((length + 1, len(pruning.targets)), np.int64)
        excesses[0], remainders[0], depth = pruning.excess_offsets, pruning.targets, 0
        while depth >= 0:
            batch = np.empty((capacity, length), prefix.dtype)
            count, depth = _fill_batch(pruning, prefix, path, excesses, remainders, depth, batch)
            yield batch[:count]


@compile_kernel
def _fill_batch(
    pruning: PruningTables,
    prefix: np.ndarray,
    path: np.ndarray,
    excesses: np.ndarray,
    remainders: np.ndarray,
    depth: int,
    batch: np.ndarray,
) -> tuple[int, int]:
    """Resume the search until `batch` is full. Return its row count and next `depth`, or −1 at the end."""
    slopes, min_excesses = pruning.excess_slopes, pruning.min_excess_suffixes
    min_sums, max_sums = pruning.min_sum_suffixes, pruning.max_sum_suffixes
    coefficients, moduli, max_levels = pruning.coefficients, pruning.moduli, pruning.max_levels
    count = 0
    while depth >= 0 and count < len(batch):
        level, max_level = path[depth] + 1, max_levels[depth]
        if depth < len(prefix):
            max_level = prefix[depth]
            level = max(level, max_level)
        if level > max_level:
            path[depth] = -1
            depth -= 1
            continue
        path[depth] = level
        is_feasible = True
        for c in range(len(moduli)):
            remainders[depth + 1, c] = remainders[depth, c] - level * coefficients[depth, c]
            slack = remainders[depth + 1, c] - min_sums[depth + 1, c]
            if moduli[c]:
                slack %= moduli[c]
            is_feasible &= 0 <= slack <= max_sums[depth + 1, c] - min_sums[depth + 1, c]
        if not is_feasible:
            continue
        excess_lower_bound = 0
        for g in range(excesses.shape[1]):
            excess = excesses[depth, g] + level * slopes[depth, g]
            excesses[depth + 1, g] = excess
            excess_lower_bound = max(excess_lower_bound, excess + min_excesses[depth + 1, g])
        if excess_lower_bound > 0:
            continue
        if depth + 1 < len(path):
            depth += 1
        else:
            for mode in range(len(path)):
                batch[count, mode] = path[mode]
            count += 1
    return count, depth
