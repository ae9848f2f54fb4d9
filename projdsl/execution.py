"""Device-dependent execution settings: tile sizes, thread count, precision and the choice of kernels."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

import jax
import psutil

from projdsl.errors import LimitError

_MIN_CPU_TILE_ROWS = 64
_CPU_TILE_ROWS = 1024
_CPU_TILE_ENTRIES = 2**17

_SATURATING_TILE_ROWS = 2**20
"""Enough configurations to give every thread of the largest GPUs several."""
_TILES_PER_MEMORY = 8
"""Estimators evaluate up to four tiles in one call, beside their own arrays."""
_BYTES_PER_ENTRY = 32
"""A bound on the images, indices and masks that accompany one mode of one configuration."""
_JACOBIANS_PER_MEMORY = 4
_SHRINK_STEP = 4
_MAX_SHRINK_FACTOR = _SHRINK_STEP**5
_MIN_CUDA_CAPABILITY = 8.0
"""fermix needs Ampere and later."""


def _round_down_to_power_of_two(count: int) -> int:
    return 1 << max(0, count.bit_length() - 1)


def _measure_free_bytes() -> int:
    """Return the memory that JAX can still allocate on each device."""
    statistics = [device.memory_stats() for device in jax.local_devices()]
    if not all(entry and "bytes_limit" in entry for entry in statistics):
        return psutil.virtual_memory().available
    # All processes must compile the same program, so they ignore their own current use.
    counts_use = jax.process_count() == 1
    return min(entry["bytes_limit"] - counts_use * entry["bytes_in_use"] for entry in statistics)


def _supports_cuda_kernels() -> bool:
    device = jax.local_devices()[0]
    is_cuda = "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= _MIN_CUDA_CAPABILITY


@dataclass(frozen=True)
class ExecutionConfig:
    """How computations are split and which kernels run them. No setting changes a result beyond rounding.

    Attributes:
        use_cpu_kernels: Whether to use the kernels that are written for CPU vector registers.
        thread_count: Number of compiled calls to run concurrently.
        max_tile_rows: Maximum number of configurations in one tile.
        max_tile_entries: Maximum number of array entries (configurations times modes) in one tile.
        chunk_size: The user's upper bound on the configurations in one network call, or None.
        free_bytes: The device memory from which tile sizes follow, or None for cache-sized tiles.
        row_bytes: The footprint of one configuration in the network that is being evaluated.
        shrink_factor: Divides the sizes that follow from `free_bytes`, after an out-of-memory error.
        use_fermix: Whether determinants and Pfaffians may use the optional package fermix.
    """

    use_cpu_kernels: bool
    thread_count: int
    max_tile_rows: int
    max_tile_entries: int
    chunk_size: int | None = None
    free_bytes: int | None = None
    row_bytes: int = 1
    shrink_factor: int = 1
    use_fermix: bool = False

    @classmethod
    def for_cpu(cls) -> "ExecutionConfig":
        """Return cache-sized tiles and one thread per core. With several devices, JAX shards instead."""
        thread_count = (os.process_cpu_count() or 1) if jax.device_count() == 1 else 1
        return cls(True, thread_count, _CPU_TILE_ROWS, _CPU_TILE_ENTRIES)

    @classmethod
    def for_accelerator(cls, free_bytes: int | None = None) -> "ExecutionConfig":
        """Return tiles that fit in `free_bytes`, by default the device's free memory, and no threads."""
        # Rounding keeps the compiled programs, and so the results, equal from run to run.
        free_bytes = _round_down_to_power_of_two(free_bytes or _measure_free_bytes())
        return cls(
            use_cpu_kernels=False,
            thread_count=1,
            max_tile_rows=_SATURATING_TILE_ROWS,
            max_tile_entries=free_bytes // (_TILES_PER_MEMORY * _BYTES_PER_ENTRY),
            free_bytes=free_bytes,
            use_fermix=_supports_cuda_kernels() and importlib.util.find_spec("fermix") is not None,
        )

    def get_tile_rows(self, mode_count: int) -> int:
        """Return the number of configurations of `mode_count` modes to pass to a network in one call."""
        row_count = min(self.max_tile_rows, self.max_tile_entries // mode_count)
        if self.free_bytes is None:
            row_count = max(_MIN_CPU_TILE_ROWS, row_count)
        else:
            row_count = min(row_count, self.free_bytes // (_TILES_PER_MEMORY * self.row_bytes))
            row_count = _round_down_to_power_of_two(row_count // self.shrink_factor)
        return min(row_count, self.chunk_size or row_count)

    def limit_entries(self, entry_count: int) -> int:
        """Return `entry_count`, or fewer if a tile of so many array entries would not fit in `free_bytes`."""
        if self.free_bytes is None:
            return entry_count
        return max(1, min(entry_count, self.max_tile_entries) // self.shrink_factor)

    def get_jacobian_bytes(self, default: int) -> int:
        """Return the size of the largest Jacobian to keep on one device, which is `default` on a CPU."""
        if self.free_bytes is None:
            return default
        return self.free_bytes // (_JACOBIANS_PER_MEMORY * self.shrink_factor)


# A JAX user context is part of the `jit` cache key, so a change of config retraces.
_override = jax.make_user_context(None)


@functools.cache
def _detect_config() -> ExecutionConfig:
    return ExecutionConfig.for_cpu() if jax.default_backend() == "cpu" else ExecutionConfig.for_accelerator()


def get_execution_config() -> ExecutionConfig:
    """Return the config of the innermost `use_execution_config` block, or the default for the backend."""
    return _override.value or _detect_config()


@contextlib.contextmanager
def use_execution_config(config: ExecutionConfig) -> Iterator[None]:
    """Apply `config` to the computations that this thread traces or starts inside the block."""
    with _override(None if config == _detect_config() else config):
        yield


def limit_chunk_size(chunk_size: int | None) -> contextlib.AbstractContextManager[None]:
    """Return a context in which a network call receives at most `chunk_size` configurations."""
    config = get_execution_config()
    limits = [limit for limit in (chunk_size, config.chunk_size) if limit is not None]
    return use_execution_config(replace(config, chunk_size=min(limits, default=None)))


@contextlib.contextmanager
def use_full_precision() -> Iterator[None]:
    """Keep an accelerator from rounding factors to TF32, unless the user has set JAX's default precision."""
    is_unchanged = get_execution_config().use_cpu_kernels or jax.config.jax_default_matmul_precision
    with contextlib.nullcontext() if is_unchanged else jax.default_matmul_precision("highest"):
        yield


_shrink_factors: dict[Hashable, int] = {}


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def retry_with_smaller_tiles[R](compute: Callable[[], R], key: Hashable) -> R:
    """Call `compute`, and call it again with smaller tiles whenever the device runs out of memory.

    Args:
        compute: Runs compiled code, and returns its results. It must be safe to repeat.
        key: Identifies the workload. Later calls with an equal key start from the size that succeeded.

    Returns:
        The result of `compute`.

    Raises:
        LimitError: If the smallest tiles do not fit either.
    """
    config = get_execution_config()
    # A process that retried alone would leave the others waiting in a collective operation.
    if config.free_bytes is None or jax.process_count() > 1:
        return compute()
    key = key, config.free_bytes
    factor = initial_factor = max(config.shrink_factor, _shrink_factors.get(key, 1))
    while True:
        try:
            with use_execution_config(replace(config, shrink_factor=factor)):
                result = jax.block_until_ready(compute())
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX's fast dispatch raises ValueError
            if isinstance(error, LimitError) or not _is_out_of_memory(error):
                raise
            if factor >= _MAX_SHRINK_FACTOR:
                raise LimitError(
                    f"the device is out of memory, even with tiles {factor:,} times smaller than the default",
                    None,
                    str(error).partition("\n")[0],
                    "Use fewer samples or a smaller network, or stop other programs on the device.",
                ) from error
            factor *= _SHRINK_STEP
        else:
            if factor > initial_factor:
                _shrink_factors[key] = factor
            return result
