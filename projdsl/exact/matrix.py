"""An operator in an orbit basis, as blocks of sparse rows that are built and applied in threads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Inexact, UInt32

from projdsl.exact.basis import OrbitBasis
from projdsl.exact.kernels import Orbits, compile_kernel, locate_orbits
from projdsl.exact.operators import RowSource
from projdsl.exact.task_runner import THREAD_COUNT, TaskRunner

_MIN_ORBITS_PER_TASK = 4096
_MAX_ORBITS_PER_TASK = 2**17


class RowBlock(NamedTuple):
    """Consecutive sparse rows. A column index may occur more than once in a row."""

    first_row: int
    lengths: UInt32[np.ndarray, " row"]
    columns: UInt32[np.ndarray, " entry"]
    values: Inexact[np.ndarray, " entry"]

    def multiply_vector(self, vector: np.ndarray, result: np.ndarray) -> None:
        """Write this block's rows of the product with `vector` into `result`."""
        _multiply_rows(self.lengths, self.columns, self.values, vector, result[self.first_row :])


@dataclass(frozen=True, eq=False)
class SectorMatrix:
    """A square sparse matrix whose product with a vector runs in the threads of `runner`."""

    size: int
    blocks: list[RowBlock]
    runner: TaskRunner

    @property
    def dtype(self) -> np.dtype:
        return self.blocks[0].values.dtype

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        dtype = np.result_type(self.dtype, vector)
        vector, result = np.ascontiguousarray(vector, dtype).ravel(), np.empty(self.size, dtype)
        self.runner.map_in_threads(lambda block: block.multiply_vector(vector, result), self.blocks)
        return result

    def to_dense(self) -> Inexact[np.ndarray, "row column"]:
        _, *arrays = zip(*self.blocks, strict=True)
        lengths, columns, values = map(np.concatenate, arrays)
        starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        return scipy.sparse.csr_array((values, columns, starts), (self.size, self.size)).toarray()


def build_sector_matrix(operator: RowSource, basis: OrbitBasis, runner: TaskRunner) -> SectorMatrix:
    """Build the matrix of `operator`, which must commute with the group of `basis`.

    Args:
        operator: The source of the matrix elements.
        basis: The basis of the rows and the columns.
        runner: Provides the threads and reports the progress.

    Returns:
        The sparse matrix.
    """

    def build_block(orbit_range: range) -> RowBlock:
        first_rows, *arrays = zip(*_generate_row_blocks(operator, basis, orbit_range, runner), strict=True)
        return RowBlock(first_rows[0], *map(np.concatenate, arrays))

    runner.start_stage("building the matrix", basis.orbit_count)
    return SectorMatrix(len(basis), runner.map_in_threads(build_block, _partition_orbits(basis)), runner)


def multiply_without_matrix(
    operator: RowSource,
    basis: OrbitBasis,
    vectors: Inexact[np.ndarray, "count vector"],
    runner: TaskRunner,
    orbit_ranges: list[range] | None = None,
) -> Inexact[np.ndarray, "count vector"]:
    """Apply `operator`, which must commute with the group, to each row of `vectors` without storing it.

    If `orbit_ranges` is given, the entries of all other orbits are not computed, and are NaN.
    """
    vectors = np.ascontiguousarray(vectors, complex)
    results = np.full_like(vectors, np.nan)

    def multiply_range(orbit_range: range) -> None:
        for block in _generate_row_blocks(operator, basis, orbit_range, runner):
            for vector, result in zip(vectors, results, strict=True):
                block.multiply_vector(vector, result)

    runner.start_stage("applying the operator", basis.orbit_count)
    runner.map_in_threads(multiply_range, orbit_ranges or _partition_orbits(basis))
    return results


def _partition_orbits(basis: OrbitBasis) -> list[range]:
    """Split the orbit indices into equal ranges, whose number is a multiple of the thread count if large."""
    total = basis.orbit_count
    tasks_per_thread = 1 + total // (THREAD_COUNT * _MAX_ORBITS_PER_TASK)
    count = min(THREAD_COUNT * tasks_per_thread, 1 + total // _MIN_ORBITS_PER_TASK)
    return [range(total * task // count, total * (task + 1) // count) for task in range(count)]


def _generate_row_blocks(
    operator: RowSource, basis: OrbitBasis, orbit_range: range, runner: TaskRunner
) -> Iterator[RowBlock]:
    orbits, tables = basis.orbits, basis.tables
    dtype = np.result_type(operator.dtype, tables.matrices)
    for start in orbit_range[:: operator.batch_size]:
        stop = min(start + operator.batch_size, orbit_range.stop)
        centres = orbits.representatives[start:stop]
        neighbours, values, counts = operator.read_rows(centres)
        indices, elements, phases = locate_orbits(tables, orbits, centres, neighbours, counts)
        capacity = len(indices) * basis.irrep_dimension**2
        lengths = np.zeros(orbits.starts[stop] - orbits.starts[start], np.uint32)
        block = RowBlock(
            int(orbits.starts[start]), lengths, np.empty(capacity, np.uint32), np.empty(capacity, dtype)
        )
        used = _fill_block(tables.matrices, orbits, start, counts, indices, elements, values * phases, block)
        runner.report_progress(stop - start)
        yield block._replace(columns=block.columns[:used].copy(), values=block.values[:used].copy())


@compile_kernel
def _fill_block(
    matrices: np.ndarray,
    orbits: Orbits,
    first_orbit: int,
    counts: np.ndarray,
    orbit_indices: np.ndarray,
    elements: np.ndarray,
    matrix_elements: np.ndarray,
    block: RowBlock,
) -> int:
    """Fill `block`, and return its entry count.

    A matrix element from orbit r to g⁻¹·s gives the entries sizes[r] · frames[r]† · matrices[g] · frames[s].
    """
    starts, frames, columns, values = orbits.starts, orbits.frames, block.columns, block.values
    dimension = matrices.shape[1]
    used, first_entry = 0, 0
    for row in range(len(counts)):
        r = first_orbit + row
        for a in range(starts[r + 1] - starts[r]):
            row_start = used
            for entry in range(first_entry, first_entry + counts[row]):
                s, g = orbit_indices[entry], elements[entry]
                if s < 0:
                    continue
                if dimension == 1:
                    columns[used] = s
                    factor = orbits.sizes[r] * frames[r, 0, 0] * matrices[g, 0, 0] * frames[s, 0, 0]
                    values[used] = factor * matrix_elements[entry]
                    used += 1
                    continue
                for b in range(starts[s + 1] - starts[s]):
                    factor = matrices.dtype.type(0)
                    for i in range(dimension):
                        if frames[r, i, a] != 0:
                            for j in range(dimension):
                                factor += np.conj(frames[r, i, a]) * matrices[g, i, j] * frames[s, j, b]
                    columns[used] = starts[s] + b
                    values[used] = orbits.sizes[r] * factor * matrix_elements[entry]
                    used += 1
            block.lengths[starts[r] + a - block.first_row] = used - row_start
        first_entry += counts[row]
    return used


@compile_kernel
def _multiply_rows(
    lengths: np.ndarray, columns: np.ndarray, values: np.ndarray, vector: np.ndarray, result: np.ndarray
) -> None:
    start = np.uint64(0)
    for row in range(len(lengths)):
        total, stop = result.dtype.type(0), start + lengths[row]
        for entry in range(start, stop):
            total += values[entry] * vector[columns[entry]]
        result[row], start = total, stop
