"""Concurrent compiled calls, one per CPU core.

XLA distributes each small operation of a tile over the cores, and synchronization cancels most of the gain.
One compiled call per core, each on its own part of the samples, scales almost linearly.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp

from projdsl.execution import get_execution_config, use_execution_config

# From JAX 0.12, XLA's YNNPACK kernels allocate aligned memory in every loop iteration. With several threads
# glibc does not reuse it, and the process grows by gigabytes.
_LOOP_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__ >= (0, 12) else None

# JAX's public thread-local settings, such as `jax.enable_x64` and `jax.default_matmul_precision`.
_JAX_SETTINGS = [value for value in vars(jax).values() if isinstance(value, type(jax.numpy_rank_promotion))]
_trace_module: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
_get_trace_state = _trace_module.get_opaque_trace_state
_context_ids = itertools.count()
_context_probe = jax.jit(lambda: jnp.empty((next(_context_ids), 0)))


def is_tracing() -> bool:
    """Return whether this thread is inside a JAX transformation such as `jit`, `scan`, `grad` or `vmap`."""
    current_state = _get_trace_state()
    with jax.core.eval_context():
        return bool(current_state != _get_trace_state())


def jit_loop[**P, R](function: Callable[P, R], static_argnums: int | Sequence[int] = ()) -> Callable[P, R]:
    """Compile a loop that may run in several threads, with constant memory use.

    Args:
        function: The function to compile.
        static_argnums: As for `jax.jit`.

    Returns:
        `jax.jit(function)`, with YNNPACK disabled unless the call is nested in another transformation,
        where JAX rejects compiler options.
    """
    nested = jax.jit(function, static_argnums=static_argnums)
    top_level = jax.jit(function, static_argnums=static_argnums, compiler_options=_LOOP_OPTIONS)

    @functools.wraps(function)
    def call_compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        return (nested if is_tracing() else top_level)(*args, **kwargs)

    return call_compiled


def get_thread_count() -> int:
    """Return the number of compiled calls to run concurrently, from the `ExecutionConfig`."""
    return get_execution_config().thread_count


@functools.cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, thread_name_prefix="projdsl")


def _get_context_id() -> int:
    """Return an integer that is equal in two threads only if `jit` traces identically in both."""
    return _context_probe.eval_shape().shape[0]


def map_in_threads[T, R](function: Callable[[T], R], shares: Sequence[T]) -> list[R]:
    """Apply `function` to each of `shares` concurrently, with the caller's JAX and execution settings.

    Calls run sequentially under a JAX transformation, and under a thread-local setting that cannot be
    copied to another thread, such as a `jax.make_user_context`.

    Args:
        function: A function that runs compiled code.
        shares: One argument per call.

    Returns:
        The results, in the order of `shares`.
    """
    config = get_execution_config()
    if len(shares) == 1 or config.thread_count == 1 or is_tracing():
        return [function(share) for share in shares]
    values = [setting.value for setting in _JAX_SETTINGS]
    mesh, context_id = jax.sharding.get_mesh(), _get_context_id()

    def call_in_context(share: T) -> list[R]:
        """Return `[function(share)]`, or an empty list if the caller's context cannot be reproduced."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(use_execution_config(config))
            if not mesh.empty:
                stack.enter_context(jax.set_mesh(mesh))
            for setting, value in zip(_JAX_SETTINGS, values, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            return [jax.block_until_ready(function(share))] if _get_context_id() == context_id else []

    results = list(_get_thread_pool(config.thread_count).map(call_in_context, shares))
    return [result[0] if result else function(share) for result, share in zip(results, shares, strict=True)]
