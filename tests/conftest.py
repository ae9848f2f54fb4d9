import gc
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import netket as nk
import numpy as np
import oracle
import pytest

from projdsl.execution import ExecutionConfig, get_execution_config, use_execution_config

# Commands keep JAX's compilation cache in this directory.
_CACHE_DIRECTORY = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _CACHE_DIRECTORY.name
_MAX_MEMORY_MAP_COUNT = 35_000
_SIMULATED_FREE_BYTES = 2**31


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator-path", action="store_true", help="use an accelerator's tiles and kernels on any device"
    )


def pytest_collection_modifyitems(items):
    """Skip the tests of Numba's kernels, or the cases that select them, where the device is not a CPU."""
    if jax.default_backend() == "cpu":
        return
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        selects_kernels = parameters.get("use_cpu_kernels") or parameters.get("implementation") == "kernel"
        if selects_kernels or item.get_closest_marker("cpu_only"):
            item.add_marker(pytest.mark.skip(reason="the CPU kernels need a CPU"))


@pytest.fixture(autouse=True)
def select_execution_path(request):
    is_selected = request.config.getoption("--accelerator-path") and not request.node.get_closest_marker(
        "cpu_only"
    )
    config = ExecutionConfig.for_accelerator(_SIMULATED_FREE_BYTES) if is_selected else get_execution_config()
    with use_execution_config(config):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled program holds memory mappings, of which Linux allows a process 65,530 by default."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > _MAX_MEMORY_MAP_COUNT:
        jax.clear_caches()
        gc.collect()


class Table(nn.Module):
    """An arbitrary wave function: one log-amplitude for each configuration of the unconstrained space."""

    values: tuple
    size: int

    @nn.compact
    def __call__(self, x):
        logs = self.param("logs", nn.initializers.zeros, (len(self.values) ** self.size,), complex)
        return logs[self.compute_indices(x)]

    @nn.nowrap
    def compute_indices(self, x):
        digits = (x[..., None] == np.array(self.values)).argmax(-1)
        return digits @ len(self.values) ** np.arange(self.size)


def _build_table_arguments(hilbert, psi):
    model = Table(tuple(int(v) for v in hilbert.local_states), hilbert.size)
    logs = np.zeros(hilbert.local_size**hilbert.size, complex)
    logs[model.compute_indices(oracle.list_states(hilbert))] = np.log(psi + 0j)
    return {"model": model, "variables": {"params": {"logs": logs}}}


@pytest.fixture
def table():
    """A function from a Hilbert space and a vector to the `model` and `variables` of a NetKet state."""
    return _build_table_arguments


@pytest.fixture
def random_vector():
    def draw_vector(hilbert, seed=0):
        return np.exp(np.random.default_rng(seed).normal(size=(hilbert.n_states, 2)) @ [0.5, 2j])

    return draw_vector


@pytest.fixture(scope="session")
def ring():
    """Six spins on a ring, at k = π/3."""
    graph, hilbert = nk.graph.Chain(6), nk.hilbert.Spin(0.5, 6, total_sz=0)
    return SimpleNamespace(
        graph=graph,
        hilbert=hilbert,
        basis=np.asarray(hilbert.all_states()),
        spec="translate(k=pi/3) |> spinflip(-1)",
        projector=oracle.build_momentum_projector(hilbert, graph, np.pi / 3)
        @ oracle.build_eigenspace_projector(oracle.build_spin_flip(hilbert), -1),
        hamiltonian=nk.operator.Heisenberg(hilbert, graph, sign_rule=False),
        sampler=nk.sampler.MetropolisExchange(hilbert, graph=graph, n_chains=16),
    )
