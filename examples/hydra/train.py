"""A Hydra application whose config holds a spec.

python examples/hydra/train.py
python examples/hydra/train.py --multirun sector=even,odd
python examples/hydra/train.py 'projector="marshall |> translate(k=pi/2)"'
"""

import hydra
import netket as nk
from jax.nn.initializers import normal
from omegaconf import DictConfig

import projdsl


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config: DictConfig) -> None:
    ring = nk.graph.Chain(config.sites)
    hilbert = nk.hilbert.Spin(1 / 2, ring.n_nodes, total_sz=0)
    hamiltonian = nk.operator.Heisenberg(hilbert, ring, sign_rule=False)

    pipeline = projdsl.compile(config.projector, hilbert=hilbert, hamiltonian=hamiltonian, G=ring)
    network = nk.models.RBM(alpha=2, param_dtype=complex, kernel_init=normal(0.1))
    state = pipeline.project(nk.vqs.FullSumState(hilbert, network, seed=0))

    driver = nk.driver.VMC(
        hamiltonian,
        nk.optimizer.Sgd(0.02),
        variational_state=state,
        preconditioner=nk.optimizer.SR(diag_shift=0.01, holomorphic=True),
    )
    driver.run(config.steps, show_progress=False)
    print(f"{pipeline}: energy {state.expect(hamiltonian).mean.real:.6f}")


if __name__ == "__main__":
    main()
