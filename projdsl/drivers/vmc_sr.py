"""A replacement for NetKet's `VMC_SR` that uses the structure of projected states."""

from typing import Any

import jax
import netket as nk
import numpy as np
import optax
from jaxtyping import Array, PyTree
from netket.utils.types import ScalarOrSchedule

from projdsl.drivers.linear_system import Regularization, SolverSpec, WeightedBatch
from projdsl.drivers.updates import compute_update, create_zero_update, sum_over_orbits
from projdsl.estimators.jacobian import unflatten_parameters
from projdsl.execution import limit_chunk_size
from projdsl.nn import wrappers
from projdsl.vqs import netket_internals
from projdsl.vqs.operators import Operator
from projdsl.vqs.training_values import estimate_training_values, find_term_sampler

_unflatten_parameters = jax.jit(unflatten_parameters)


class VMC_SR(netket_internals.DriverStepMixin, nk.driver.VMC_SR):
    """Stochastic reconfiguration with the arguments, and up to rounding the updates, of NetKet's `VMC_SR`.

    The Jacobian is computed on every core and in bounded memory. A `FullSumState` needs one row for each
    orbit. On a state with `sample_terms=True`, the local energies and the Jacobian use some of the terms.

    Args:
        hamiltonian: The operator to minimize.
        optimizer: Applies the update, normally `optax.sgd`.
        variational_state: A projected or plain `MCState` or `FullSumState`.
        mode: "real" ignores the phase of ψ. By default the phase is differentiated unless ψ is real by type.
        use_ntk: Whether to solve over samples. By default the smaller system is solved.
        on_the_fly: Has no effect, since a Jacobian that does not fit in memory is always computed in parts.
        **options: The other arguments of `netket.driver.VMC_SR`, of which `diag_shift` is required.

    Raises:
        ValueError: If `proj_reg` is given with `use_ntk=False`, or as for NetKet's driver.
    """

    def __init__(
        self,
        hamiltonian: Operator,
        optimizer: optax.GradientTransformation,
        *,
        variational_state: nk.vqs.VariationalState,
        mode: str | None = None,
        use_ntk: bool | None = None,
        on_the_fly: bool | None = None,
        **options: Any,
    ) -> None:
        has_proj_reg = options.get("proj_reg") is not None
        if use_ntk is None and not isinstance(variational_state, nk.vqs.FullSumState):
            use_ntk = has_proj_reg or variational_state.n_parameters > variational_state.n_samples
        if has_proj_reg and not use_ntk:
            raise ValueError("proj_reg applies only to the matrix over samples, which needs use_ntk=True")
        super().__init__(
            hamiltonian,
            optimizer,
            variational_state=variational_state,
            mode=mode or "complex",
            use_ntk=use_ntk,
            on_the_fly=False,
            **options,
        )

    def _evaluate_schedule(self, value: ScalarOrSchedule | None) -> float:
        return float(value(self.step_count) if callable(value) else value or 0)

    def compute_loss_and_update(self) -> tuple[nk.stats.Stats, PyTree[Array]]:
        """Return the energy of the state and the update of its parameters."""
        state, hamiltonian = self.state, netket_internals.get_hamiltonian(self)
        term_sampler = find_term_sampler(state, hamiltonian)
        use_ntk, dtype = self.use_ntk, getattr(self, "sr_dtype", None)
        if isinstance(state, nk.vqs.FullSumState):
            stats, batch = sum_over_orbits(state, hamiltonian)
            use_ntk, dtype = np.size(batch.local_energies) < state.n_parameters, dtype or np.dtype(float)
        else:
            estimates = estimate_training_values(state, hamiltonian, term_sampler)
            stats, batch = estimates.compute_statistics(), WeightedBatch(state.samples, estimates.values)
            netket_internals.update_online_statistics(self, estimates.values)

        shift, momentum, proj_reg = map(
            self._evaluate_schedule, (self.diag_shift, self.momentum, self.proj_reg)
        )
        previous_update = netket_internals.get_momentum_buffer(self)
        passes = wrappers.count_passes(netket_internals.get_module(state))
        with limit_chunk_size(self.chunk_size_bwd and self.chunk_size_bwd * passes):
            update, self.info = compute_update(
                state,
                batch,
                SolverSpec(netket_internals.get_linear_solver(self), use_ntk, dtype),
                Regularization(shift, momentum, proj_reg),
                create_zero_update(state.parameters) if previous_update is None else previous_update,
                include_phase=self.mode == "complex",
                term_sampler=term_sampler,
            )
        if self.momentum is not None:
            netket_internals.set_momentum_buffer(self, update)
        return stats, _unflatten_parameters(state.parameters, update)
