"""The FFI bridge under `vmap` and on a device mesh."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from projdsl.nn.kernels.ffi import Buffer, call_kernel, compile_kernel

SHARDED_SCRIPT = """
import jax, numpy as np
from jax.sharding import Mesh, PartitionSpec
from projdsl.nn.determinant import slogdet

jax.set_mesh(Mesh(jax.devices(), ("S",)))
a = np.random.default_rng(0).normal(size=(6, 3, 4, 4))
gradient = jax.vmap(jax.grad(lambda block: slogdet(block).logabsdet.sum()))
split = PartitionSpec("S")
for function in (gradient, jax.shard_map(gradient, in_specs=split, out_specs=split)):
    sharded = jax.device_put(a, split)
    compiled = jax.jit(function).lower(sharded).compile()
    assert "all-gather" not in compiled.as_text() and "projdsl_factorize" in compiled.as_text()
    np.testing.assert_allclose(compiled(sharded), np.linalg.inv(a).mT, atol=1e-9)
np.testing.assert_allclose(slogdet(a[0]).logabsdet, np.linalg.slogdet(a[0]).logabsdet)
"""


@compile_kernel
def accumulate_products(values, factors, totals, products):
    for row in range(len(values)):
        for column in range(len(factors)):
            products[row, column] = values[row] * factors[column]
            totals[row] += products[row, column]


def run_kernel(values, factors, totals):
    outputs = [Buffer(factors.shape, np.float32)]
    return call_kernel(accumulate_products, [values], [factors], updated=[totals], outputs=outputs)


@pytest.mark.cpu_only
def test_vmap_maps_batched_and_shared_operands_without_modifying_inputs():
    values, factors = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([[1, 2], [3, 5]])
    totals = jax.numpy.ones(3, np.float32)
    for factor_axis, mapped_factors in ((None, factors[0]), (0, factors)):
        sums, products = jax.vmap(run_kernel, (0, factor_axis, None))(values, mapped_factors, totals)
        expected = values[:, :, None] * mapped_factors[..., None, :]
        np.testing.assert_array_equal(products, expected)
        np.testing.assert_array_equal(sums, 1 + expected.sum(-1))
    np.testing.assert_array_equal(totals, 1)


def test_sharded_batch_is_not_gathered():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_X64": "1", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED_SCRIPT], env=environment, check=True, timeout=200)
