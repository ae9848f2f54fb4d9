"""U(1)³ charges on the edges of a tetrahedron: plain training collapses onto the vacuum, projection does not.

At strong coupling the lowest state is almost wholly the configuration with no charge on any edge. Without
that configuration, the lowest state is one loop of flux round a face, spread evenly over the faces.
"""

import netket as nk
import numpy as np
import optax

import projdsl
from projdsl.language import build_system

system = build_system("complete(4)", "charges(1, copies=3)", "plaquettes(g=8)")
sampler = nk.sampler.MetropolisLocal(system.hilbert, n_chains=128)
network = nk.models.MLP(hidden_dims=(32,))
bare = nk.vqs.MCState(sampler, network, n_samples=256, n_discard_per_chain=0, seed=0, sampler_seed=0)

plain = projdsl.project(bare, "gauss(mod=3)", G=system.graph)
projected = projdsl.project(plain, "novac |> group(aut(G))")

for name, state in (("plain", plain), ("novac |> group(aut(G))", projected)):
    optimiser = optax.chain(optax.sgd(0.01), optax.clip_by_global_norm(0.3))
    driver = nk.driver.VMC_SR(
        system.hamiltonian, optimiser, variational_state=state, diag_shift=0.01, mode="real", on_the_fly=False
    )
    driver.run(80, show_progress=False)
    state.reset()
    charged = np.count_nonzero(state.samples, axis=-1)
    print(f"{name}: energy {state.expect(system.hamiltonian)}")
    print(f"  {np.mean(charged == 0):.0%} of samples are the vacuum; {charged.mean():.2f} charges on average")
