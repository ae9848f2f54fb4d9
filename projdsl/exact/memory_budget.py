"""Estimates of a sector's size, checked against the available memory before it is enumerated."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil

from projdsl.errors import SpecError
from projdsl.plan.masks import GaussLaw, NotVacuum
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.counting import count_states

MAX_CANDIDATES = 2**32 - 1
_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
_MIN_PROBE_COUNT = 64
_PROBE_ENTRIES = 2**17
_ADVICE = (
    "Add symmetries to the spec, fix a conserved quantity in the Hilbert space, or use a smaller system."
)


class TooLarge(SpecError):
    """A sector exceeds the limit on enumeration or on memory."""


def get_available_memory() -> int:
    """Return the free memory in bytes, within the cgroup's limit if there is one."""
    limit = _CGROUP_LIMIT_PATH.read_text().strip() if _CGROUP_LIMIT_PATH.exists() else "max"
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit) - psutil.Process().memory_info().rss)


@dataclass
class MemoryBudget:
    """The expected number of states of a sector, and the memory that they may use."""

    candidate_count: int
    """The sector's dimension without the masks that cannot prune the enumeration."""
    state_count: int
    is_exact_count: bool
    max_bytes: float
    bytes_per_state: float = 0
    _listed_count: int = 0

    def reserve_memory(self, bytes_per_state: float) -> None:
        """Record `bytes_per_state`.

        Raises:
            TooLarge: The states need more than `max_bytes`, or there are more than `MAX_CANDIDATES`.
        """
        self.bytes_per_state = bytes_per_state
        self._require_memory(self.state_count, "" if self.is_exact_count else "about ")
        self.require_enumerable()

    def require_enumerable(self) -> None:
        """Raise `TooLarge` if there are more than `MAX_CANDIDATES` states to enumerate."""
        if self.candidate_count > MAX_CANDIDATES:
            raise TooLarge(
                f"enumerating the sector requires testing about {_format_count(self.candidate_count)} states,"
                f" and the limit is {MAX_CANDIDATES:,}",
                None,
                _ADVICE,
            )

    def add_listed_states(self, count: int) -> None:
        """Add `count` enumerated states, and raise `TooLarge` if their total exceeds the limit."""
        self._listed_count += count
        self._require_memory(self._listed_count, "at least ")

    @property
    def spare_bytes(self) -> float:
        return self.max_bytes - max(self.state_count, self._listed_count) * self.bytes_per_state

    def _require_memory(self, state_count: int, qualifier: str) -> None:
        required_bytes = state_count * math.ceil(self.bytes_per_state)
        if required_bytes > self.max_bytes:
            raise TooLarge(
                f"the sector has {qualifier}{_format_count(state_count)} states and needs about"
                f" {_format_bytes(required_bytes)}, but {_format_bytes(int(self.max_bytes))} of memory is"
                " available",
                None,
                _ADVICE,
            )


def create_memory_budget(subspace: Subspace, max_memory: float | None) -> MemoryBudget:
    """Count or estimate the states of `subspace`. `max_memory` is in bytes, and None means the free memory.

    Raises:
        TooLarge: The Hilbert space is infinite-dimensional.
        SpecError: `max_memory` is not positive.
    """
    space = subspace.space
    if space.unbounded:
        raise TooLarge(
            "the Hilbert space is infinite-dimensional: `n_max` is not set",
            None,
            "Set `n_max` or `n_particles`.",
        )
    if max_memory is not None and not max_memory > 0:
        raise SpecError(f"max_memory must be a positive number of bytes, not {max_memory}")
    max_bytes = get_available_memory() if max_memory is None else max_memory
    linear_space = replace(space, opaque_constraint=False)
    count = count_states(linear_space, subspace.sector, subspace.constraints)
    candidate_count = _estimate_state_count(replace(subspace, space=linear_space)) if count is None else count
    uncounted_masks = tuple(mask for mask in subspace.masks if not isinstance(mask, GaussLaw | NotVacuum))
    if not uncounted_masks and not space.opaque_constraint:
        dimension = None if count is None else subspace.dimension
        state_count = candidate_count if dimension is None else dimension
        return MemoryBudget(candidate_count, state_count, dimension is not None, max_bytes)
    probe_count = max(_MIN_PROBE_COUNT, _PROBE_ENTRIES // space.size)
    probes = linear_space.sample_uniform(np.random.default_rng(0), probe_count)
    kept_count = int(replace(subspace, masks=uncounted_masks).contains_configurations(probes).sum())
    return MemoryBudget(candidate_count, candidate_count * kept_count // len(probes), False, max_bytes)


def _estimate_state_count(subspace: Subspace) -> int:
    """Estimate the dimension, assuming independent constraints and trivial stabilisers."""
    space, sector, max_levels = subspace.space, subspace.sector, subspace.space.tops.astype(np.int64)
    total = count_states(space, Subspace.from_space(space).sector) or math.prod((max_levels + 1).tolist())
    value_counts = [c.modulus or 1 + int(abs(c.coefficients) @ max_levels) for c in subspace.constraints]
    projector_rank = round(sector.weights[0].real * len(sector.group))
    return total * projector_rank // (len(sector.group) * math.prod(value_counts))


def _format_count(count: int) -> str:
    return f"{count:,}" if count < 10**21 else f"10^{math.log10(count):.0f}"


def _format_bytes(byte_count: int) -> str:
    if byte_count >= 10**11:
        return f"{_format_count(byte_count // 10**9)} GB"
    return f"{byte_count / 1e9:.3g} GB" if byte_count >= 10**9 else f"{byte_count / 1e6:.3g} MB"
