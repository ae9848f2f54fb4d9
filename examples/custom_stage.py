"""A stage of your own, with a parameter of its own, between the network and the symmetry projector."""

import flax.linen as nn
import netket as nk
import optax

import projdsl


class BondFactor(nn.Module):
    """Multiplies ψ by exp(−strength · Σ s_i s_{i+1}), and learns the strength."""

    base: nn.Module  # a wrapper keeps the model that it wraps under this name
    start: float

    @nn.compact
    def __call__(self, s, **options):
        strength = self.param("strength", nn.initializers.constant(self.start), (), float)
        bonds = (s[..., 1:] * s[..., :-1]).sum(axis=-1) + s[..., 0] * s[..., -1]
        return self.base(s, **options) - strength * bonds


@projdsl.stage
def bond_factor(base, start=0.0):
    """Favour opposite spins on the bonds of a ring."""
    return BondFactor(base, start)


ring = nk.graph.Chain(12)
hilbert = nk.hilbert.Spin(1 / 2, ring.n_nodes, total_sz=0)
hamiltonian = nk.operator.Heisenberg(hilbert, ring)
bare = nk.vqs.FullSumState(hilbert, nk.models.RBM(kernel_init=nn.initializers.normal(0.1)), seed=0)

state = projdsl.project(bare, "bond_factor(start=0.1) |> translate(k=0) |> spinflip(1)", G=ring)
print(state.pipeline.explain())

driver = nk.driver.VMC_SR(hamiltonian, optax.sgd(0.01), variational_state=state, diag_shift=1e-3)
driver.run(150, show_progress=False)

# The last stage is outermost, so the first one's parameters are two levels down, beside the network's.
print(f"learned strength: {state.parameters['base']['base']['strength']:.3f}")
print(f"energy: {state.expect(hamiltonian).mean:.4f}, exact: {nk.exact.lanczos_ed(hamiltonian)[0]:.4f}")
