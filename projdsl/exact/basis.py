"""The orthonormal basis of one irrep in a subspace, with at most d vectors for each orbit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Inexact, Int

from projdsl.exact import kernels
from projdsl.exact.action_tables import ActionTables, build_action_tables, get_level_dtype
from projdsl.exact.enumeration import RepresentativeSearch
from projdsl.exact.irreps import Irrep
from projdsl.exact.memory_budget import MemoryBudget
from projdsl.exact.task_runner import TaskRunner
from projdsl.plan.subspace import Subspace

PREFIX_COUNT = 128
_MIN_CANDIDATES_FOR_THREADS = 20_000
_MAX_FRAME_ENTRIES = 2**20

type _OrbitBatch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Representatives, orbit sizes, numbers of basis vectors, and frames."""


@dataclass(frozen=True, eq=False)
class OrbitBasis:
    """Basis vectors that transform as `irrep`, each supported on one orbit of `subspace`."""

    subspace: Subspace
    irrep: Irrep
    tables: ActionTables
    orbits: kernels.Orbits

    def __len__(self) -> int:
        return int(self.orbits.starts[-1])

    @property
    def orbit_count(self) -> int:
        return len(self.orbits.representatives)

    @property
    def irrep_dimension(self) -> int:
        return self.tables.matrices.shape[1]

    def expand_coefficients(
        self, coefficients: Inexact[np.ndarray, " vector"], levels: Int[np.ndarray, "batch mode"]
    ) -> Inexact[np.ndarray, "batch partner"]:
        """Return every partner's amplitudes Ψ at `levels`. Each has the norm of `coefficients`."""
        orbits, levels = self.orbits, np.ascontiguousarray(levels, self.orbits.representatives.dtype)
        indices, elements, phases = kernels.locate_orbits(
            self.tables, orbits, levels, levels, np.ones(len(levels), np.int64)
        )
        # Frame columns beyond an orbit's own vectors are zero, so the coefficients read there have no effect.
        columns = orbits.starts[indices, None] + np.arange(self.irrep_dimension)
        amplitudes = np.einsum("rij,rj->ri", orbits.frames[indices], coefficients.take(columns, mode="clip"))
        factors = np.where(indices >= 0, phases, 0) * np.sqrt(self.irrep_dimension)
        return factors[:, None] * np.einsum("rij,rj->ri", self.tables.matrices[elements], amplitudes)

    def contract_amplitudes(
        self, amplitudes: Inexact[np.ndarray, "orbit partner"]
    ) -> Inexact[np.ndarray, " vector"]:
        """Invert `expand_coefficients`, given the amplitudes Ψ at every representative."""
        orbits = self.orbits
        coefficients = np.einsum("rij,ri,r->rj", orbits.frames.conj(), amplitudes, orbits.sizes)
        is_used = np.arange(self.irrep_dimension) < np.diff(orbits.starts)[:, None]
        return coefficients[is_used] / np.sqrt(self.irrep_dimension)


def enumerate_candidates(
    subspace: Subspace, search: RepresentativeSearch, prefix: np.ndarray, runner: TaskRunner
) -> Iterator[Int[np.ndarray, "batch mode"]]:
    """Yield the configurations of `search` that start with `prefix` and satisfy the masks of `subspace`."""
    for batch in search.extend_prefix(prefix, subspace.space.size):
        runner.report_progress(0)
        if len(batch) and (subspace.masks or subspace.space.opaque_constraint):
            batch = batch[subspace.contains_configurations(batch.astype(np.int32))]
        yield batch
    runner.report_progress()


def build_orbit_basis(
    subspace: Subspace, irrep: Irrep, budget: MemoryBudget, runner: TaskRunner
) -> OrbitBasis:
    """Enumerate the orbits of `subspace` on which `irrep` does not vanish.

    Args:
        subspace: The group and the masks.
        irrep: One irrep of the sector.
        budget: The memory limit.
        runner: Provides the threads and reports the progress.

    Returns:
        An orthonormal basis for one partner of `irrep`.

    Raises:
        TooLarge: The listed states exceed `budget`.
    """
    space = subspace.space
    tables = build_action_tables(space, subspace.sector.group.elements, irrep.matrices)
    search = RepresentativeSearch(space, tables, subspace.constraints)
    prefixes = search.list_prefixes(
        1 if budget.candidate_count < _MIN_CANDIDATES_FOR_THREADS else PREFIX_COUNT
    )

    def list_orbits(prefix: np.ndarray) -> list[_OrbitBatch]:
        batches = []
        for candidates in enumerate_candidates(subspace, search, prefix, runner):
            for batch in _select_nonvanishing_orbits(tables, candidates):
                budget.add_listed_states(int(batch[2].sum()) * len(irrep.partners))
                batches.append(batch)
        return batches

    runner.start_stage("listing orbits", len(prefixes))
    batches = [batch for result in runner.map_in_threads(list_orbits, prefixes) for batch in result]
    no_candidates = np.zeros((0, space.size), get_level_dtype(space))
    batches = batches or list(_select_nonvanishing_orbits(tables, no_candidates))
    representatives, sizes, ranks, frames = map(np.concatenate, zip(*batches, strict=True))
    slot_count = 2 ** (3 * len(representatives) // 2 + 1).bit_length()  # a load factor below 2/3
    hash_table = np.full((slot_count, 2), -1, np.int64)
    kernels.fill_hash_table(tables, representatives, hash_table)
    starts = np.concatenate([[0], np.cumsum(ranks)])
    orbits = kernels.Orbits(representatives, sizes, starts, frames, hash_table)
    return OrbitBasis(subspace, irrep, tables, orbits)


def _select_nonvanishing_orbits(tables: ActionTables, candidates: np.ndarray) -> Iterator[_OrbitBatch]:
    """Yield the `candidates` that are representatives of an orbit on which the irrep does not vanish."""
    group_order, dimension, _ = tables.matrices.shape
    for levels in np.array_split(candidates, 1 + len(candidates) * dimension**2 // _MAX_FRAME_ENTRIES):
        orders = np.zeros(len(levels), np.int64)
        sums = np.zeros((len(levels), dimension, dimension), tables.matrices.dtype)
        kernels.sum_over_stabilisers(tables, levels, orders, sums)
        # The mean over the stabiliser is the projector on the allowed values of Ψ at the representative.
        traces = np.einsum("rii->r", sums).real / np.maximum(orders, 1)
        ranks = np.rint(traces).astype(np.int64) * (orders > 0)
        levels, orders, sums, ranks = (array[ranks > 0] for array in (levels, orders, sums, ranks))
        frames = np.tile(np.eye(dimension, dtype=sums.dtype), (len(levels), 1, 1))
        if (is_partial := ranks < dimension).any():
            is_used = np.arange(dimension) < ranks[is_partial, None, None]
            frames[is_partial] = np.linalg.eigh(-sums[is_partial])[1] * is_used
        sizes = group_order / orders
        yield levels, sizes, ranks, frames / np.sqrt(sizes)[:, None, None]


def estimate_basis_bytes(subspace: Subspace, irrep: Irrep) -> float:
    """Estimate the peak memory of `build_orbit_basis`, in bytes per basis vector."""
    size_and_rank_bytes, hash_table_bytes = 16, 48
    # Concatenating the batches holds two copies of them.
    return 2 * (subspace.space.size + size_and_rank_bytes + irrep.matrices[0].nbytes) + hash_table_bytes
