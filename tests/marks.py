"""Marks for tests that need something of their environment."""

from importlib.util import find_spec

import pytest

needs_fresh_process = pytest.mark.skipif(
    bool(find_spec("neuralqx")), reason="neuraLQX starts JAX in every process"
)
