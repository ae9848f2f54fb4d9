"""Projected backflow for the 4×4 Hubbard model, from NetKet objects: python examples/hubbard_netket.py"""

import netket as nk
import optax

import projdsl
from projdsl.models import JastrowSlater, SlaterBackflow, mean_field_start, warm_start

SECTOR = "translate(k=0) |> group(C4v, chars=B1) |> spinflip(-1)"

graph = nk.graph.Square(4)
hilbert = nk.hilbert.SpinOrbitalFermions(16, s=1 / 2, n_fermions_per_spin=(7, 7))
H = nk.operator.FermiHubbardJax(hilbert, graph=graph, U=8.0)
sampler = nk.sampler.MetropolisFermionHop(hilbert, graph=graph, n_chains=256, sweep_size=64)


def build_state(model, variables):
    state = nk.vqs.MCState(sampler, model, variables=variables, n_samples=256, sampler_seed=0)
    state.n_discard_per_chain = 0  # the chains continue from step to step
    return state


def train_state(state, steps):
    rate = optax.cosine_decay_schedule(0.03, steps, alpha=0.05)
    optimiser = optax.chain(optax.clip_by_global_norm(7.0), optax.sgd(rate))
    options = {"diag_shift": 1e-2, "momentum": 0.8, "mode": "real", "on_the_fly": False, "chunk_size_bwd": 8}
    nk.driver.VMC_SR(H, optimiser, variational_state=state, **options).run(steps)
    state.n_samples = 4096
    print("energy:", state.expect(H))


slater, backflow = JastrowSlater(hilbert), SlaterBackflow(hilbert, width=64)
state = build_state(slater, mean_field_start(slater, H))
train_state(state, steps=200)

state = build_state(backflow, warm_start(backflow, slater, state.variables, hilbert))
train_state(projdsl.project(state, SECTOR, G=graph), steps=200)
print("exact: ", projdsl.lowest(H, SECTOR, G=graph).energies[0])
