"""Expectation values of observables, from Monte Carlo samples or summed over all configurations."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Inexact, Int, Real

from projdsl.errors import LimitError
from projdsl.nn.amplitude import LOG_ZERO_THRESHOLD
from projdsl.plan.observables import Levels, LocalEstimator, Observable
from projdsl.plan.subspace import Subspace

_MAX_CHAIN_GROUP_COUNT = 256
_MAX_CHUNK_ENTRIES = 2**22
"""Bounds the configurations in a chunk times the cube of the mode count, as that of the connected modes."""
_LISTED_PER_SUMMED = 16  # how many more configurations may be listed before masks remove them
MAX_SUMMED_COUNT = 2**17
MAX_LISTED_COUNT = _LISTED_PER_SUMMED * MAX_SUMMED_COUNT


@dataclass(frozen=True, eq=False)
class WaveFunction:
    """A wave function that is evaluated on NumPy arrays of any length, in batches of one shape."""

    compute_log_values: Callable[[np.ndarray], np.ndarray]
    """Maps `batch_size` configurations, as NetKet's local values, to log ψ."""
    subspace: Subspace
    """The subspace that ψ is known to lie in."""
    batch_size: int

    def evaluate_logs(self, levels: Levels) -> Inexact[np.ndarray, " batch"]:
        """log ψ at `levels`, which is −∞ outside the subspace. Duplicate rows are evaluated once."""
        _, indices, inverse = np.unique(_pack_rows(levels), return_index=True, return_inverse=True)
        logs, space = np.full(len(indices), -np.inf, complex), self.subspace.space
        is_inside = space.contains(levels[indices]) if len(indices) else np.zeros(0, bool)
        if is_inside.any():
            is_inside[is_inside] = self.subspace.satisfies_masks(levels[indices[is_inside]])
        if count := np.count_nonzero(is_inside):
            values = space.to_values(levels[indices[is_inside]]).astype(space.dtype)
            batches = np.resize(values, (-(-count // self.batch_size), self.batch_size, space.size))
            logs[is_inside] = np.concatenate([self.compute_log_values(batch) for batch in batches])[:count]
        return logs[inverse]


type LogFunction = Callable[[Levels], Inexact[np.ndarray, " batch"]]


def evaluate_estimator(
    estimator: LocalEstimator, evaluate_logs: LogFunction, levels: Levels, logs: Inexact[np.ndarray, " batch"]
) -> np.ndarray:
    """Evaluate an estimator on the host, from the ratios of amplitudes that it requests.

    Args:
        estimator: The operators.
        evaluate_logs: Gives log ψ at the connected configurations.
        levels: The configurations.
        logs: log ψ at `levels`.

    Returns:
        The local values, with the batch as the first axis.
    """
    return estimator.compute_local_values(
        levels, lambda rows, targets: np.exp(evaluate_logs(targets) - logs[rows])
    )


def split_into_chunks(levels: Levels) -> list[slice]:
    """Slices of `levels` that are short enough for their connected configurations to fit in memory."""
    chunk_size = max(1, 16 * _MAX_CHUNK_ENTRIES // max(levels.shape[1], 16) ** 3)
    return [slice(start, start + chunk_size) for start in range(0, len(levels), chunk_size)]


def sample_observables(
    observables: Mapping[str, Observable], psi: WaveFunction, samples: Real[np.ndarray, "chain length mode"]
) -> dict[str, np.ndarray]:
    """Estimate observables from Markov chains.

    Args:
        observables: The observables, by name.
        psi: The state.
        samples: Configurations that are distributed as |ψ|², as NetKet's local values.

    Returns:
        For each name, independent estimates along the first axis: the means of disjoint groups of chains.
    """
    chain_count, length, mode_count = samples.shape
    groups = np.repeat(np.arange(chain_count) % _MAX_CHAIN_GROUP_COUNT, length)
    levels = psi.subspace.space.to_levels(samples.reshape(-1, mode_count))
    weights = 1 / np.bincount(groups)[groups]
    return _sum_by_group(observables, psi.subspace, psi.evaluate_logs, levels, weights, groups)


def sum_observables(observables: Mapping[str, Observable], psi: WaveFunction) -> dict[str, np.ndarray]:
    """Sum observables exactly over the configurations of a state.

    Args:
        observables: The observables, by name.
        psi: The state.

    Returns:
        The value of each observable, by name.

    Raises:
        LimitError: If the state has too many configurations.
    """
    levels, weights, look_up_logs = _tabulate_support(psi, MAX_SUMMED_COUNT)
    sums = _sum_by_group(observables, psi.subspace, look_up_logs, levels, weights, np.zeros(len(levels), int))
    return {name: values[0] for name, values in sums.items()}


def sum_local_moments(estimator: LocalEstimator, psi: WaveFunction, max_count: int) -> tuple[float, float]:
    """Sum the moments of a scalar estimator's local values exactly over |ψ|².

    Args:
        estimator: The operator.
        psi: The state.
        max_count: The limit on the number of configurations.

    Returns:
        The mean and the variance.

    Raises:
        LimitError: If the state has more than `max_count` configurations.
    """
    levels, weights, look_up_logs = _tabulate_support(psi, max_count)
    chunks = (levels[chunk] for chunk in split_into_chunks(levels))
    values = np.concatenate([evaluate_estimator(estimator, look_up_logs, x, look_up_logs(x)) for x in chunks])
    mean = weights @ values
    return float(mean.real), float(weights @ np.abs(values - mean) ** 2)


def _tabulate_support(psi: WaveFunction, max_count: int) -> tuple[Levels, np.ndarray, LogFunction]:
    """The configurations of non-zero amplitude, their probabilities, and log ψ as a table lookup."""
    levels = psi.subspace.space.list_configurations(
        _LISTED_PER_SUMMED * max_count if psi.subspace.masks else max_count
    )
    levels = None if levels is None else levels[psi.subspace.satisfies_masks(levels)]
    if levels is None or len(levels) > max_count:
        raise LimitError(f"the state has more than {max_count:,} configurations")
    levels = levels[np.argsort(_pack_rows(levels))]
    keys, logs = _pack_rows(levels), psi.evaluate_logs(levels)

    def look_up_logs(targets: Levels) -> np.ndarray:
        target_keys = _pack_rows(targets)
        indices = np.searchsorted(keys, target_keys) % len(keys)
        return np.where(keys[indices] == target_keys, logs[indices], -np.inf)

    weights = np.exp(2 * (logs.real - logs.real.max()))
    is_nonzero = (weights > 0) & (logs.real > LOG_ZERO_THRESHOLD)
    return levels[is_nonzero], weights[is_nonzero] / weights.sum(), look_up_logs


def _sum_by_group(
    observables: Mapping[str, Observable],
    subspace: Subspace,
    evaluate_logs: LogFunction,
    levels: Levels,
    weights: Float[np.ndarray, " batch"],
    groups: Int[np.ndarray, " batch"],
) -> dict[str, np.ndarray]:
    """The weighted sum of each observable's local values over each group of `levels`."""
    logs, group_count = evaluate_logs(levels), groups.max() + 1

    @functools.cache
    def sum_estimator(estimator: LocalEstimator) -> np.ndarray:
        total = np.zeros(())
        for chunk in split_into_chunks(levels):
            values = evaluate_estimator(estimator, evaluate_logs, levels[chunk], logs[chunk])
            membership = (np.arange(group_count)[:, None] == groups[chunk]) * weights[chunk]
            total = total + np.tensordot(membership, values, axes=1)
        return estimator.symmetrize(total, subspace.sector)

    return {name: item.transform(sum_estimator(item.estimator)) for name, item in observables.items()}


def _pack_rows(levels: Levels) -> np.ndarray:
    """Each row as one opaque item, which sorts and compares faster than a row."""
    rows = np.ascontiguousarray(levels, np.int16)
    return rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1])))[:, 0]
