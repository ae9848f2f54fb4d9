"""Prints the energy, gradient and SR step of a projected state as JSON. Arguments: [PORT PROCESS_INDEX]."""

import json
import sys
from functools import partial

import jax

if len(sys.argv) > 1:
    jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", num_processes=2, process_id=int(sys.argv[2]))

import netket as nk
import numpy as np
import optax

import projdsl
from projdsl.estimators.local_values import compute_local_values

graph = nk.graph.Chain(6)
hilbert = nk.hilbert.SpinOrbitalFermions(6, n_fermions=3)
hop = sum(
    nk.operator.fermion.create(hilbert, i) @ nk.operator.fermion.destroy(hilbert, j) for i, j in graph.edges()
)
hamiltonian = hop + hop.H
sampler = nk.sampler.MetropolisFermionHop(hilbert, graph=graph, n_chains=64)
model = projdsl.models.SlaterBackflow(hilbert, width=4, param_dtype=float)
bare = nk.vqs.MCState(sampler, model, n_samples=64, seed=0)
state = projdsl.project(bare, "keep(sum(n[::2]) % 3 > 0) |> translate(k=pi/3)", G=graph)
samples = state.samples
energy, gradient = state.expect_and_grad(hamiltonian)
rows = jax.jit(lambda x: x.reshape(-1, 6))(samples)
programs = [
    jax.jit(partial(compute_local_values, state.model, state.space)).lower(
        state.variables, rows, hamiltonian
    ),
    jax.jit(state.model.apply).lower(state.variables, rows),
    jax.jit(lambda v, s: state.sampler.sample(state.model, v, state=s)).lower(
        state.variables, state.sampler_state
    ),
]
gathers = [p.compile().as_text().count(" all-gather(") for p in programs] if jax.device_count() > 1 else []
nk.driver.VMC_SR(
    hamiltonian, optax.sgd(0.01), variational_state=state, diag_shift=0.1, mode="complex", on_the_fly=False
).run(1, show_progress=False)


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).tolist()


values = {
    "energy": [float(energy.mean.real)],
    "gradient": flatten_tree(gradient),
    "parameters": flatten_tree(state.parameters),
}
shards = len(samples.sharding.device_set) * (not samples.is_fully_replicated)
print(json.dumps({"values": values, "shards": shards, "gathers": gathers}))
