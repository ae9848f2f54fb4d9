"""Concurrent calls inherit the caller's settings, and compiled loops nest in JAX transformations."""

import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import netket  # noqa: F401  (enables 64-bit types)
import pytest

from projdsl.execution import ExecutionConfig, get_execution_config, limit_chunk_size, use_execution_config
from projdsl.nn.threads import is_tracing, jit_loop, map_in_threads

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def two_threads():
    with use_execution_config(replace(ExecutionConfig.for_cpu(), thread_count=2)):
        yield


def test_worker_threads_inherit_jax_settings_and_execution_config(two_threads):
    def read_settings(_):
        is_worker = threading.current_thread() is not threading.main_thread()
        return is_worker, jnp.ones(1).dtype == jnp.float32, get_execution_config().chunk_size

    with jax.enable_x64(False), limit_chunk_size(7):
        assert map_in_threads(read_settings, [0, 1]) == [(True, True, 7)] * 2
    assert map_in_threads(read_settings, [0, 1]) == [(True, not jax.enable_x64.value, None)] * 2


def test_calls_see_a_user_context_that_threads_cannot_inherit(two_threads):
    context = jax.make_user_context("default")
    with context("override"):
        assert map_in_threads(lambda _: context.value, [0, 1]) == ["override"] * 2


def test_compiled_loop_runs_at_top_level_and_under_transformations(two_threads):
    square = jit_loop(lambda power, x: x**power, static_argnums=0)

    def sum_squares(x):
        return sum(map_in_threads(lambda offset: square(2, x + offset), [0.0, 1.0]))

    assert not is_tracing()
    assert sum_squares(2.0) == jax.jit(sum_squares)(2.0) == 13
    assert jax.jit(lambda: sum_squares(2.0))() == jax.lax.map(sum_squares, jnp.array([2.0]))[0] == 13
    assert jax.grad(sum_squares)(2.0) == 10
