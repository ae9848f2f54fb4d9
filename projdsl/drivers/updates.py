"""The inputs and the result of one stochastic reconfiguration step on a variational state."""

import functools

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, PyTree

from projdsl.drivers.linear_system import Regularization, SolverSpec, WeightedBatch
from projdsl.drivers.natural_gradient import solve_update
from projdsl.estimators.full_summation import compute_normalized_vector, find_gradient_classes
from projdsl.estimators.jacobian import JacobianSpec, flatten_parameters
from projdsl.estimators.term_controller import measure_noise_fraction
from projdsl.estimators.term_sampler import TermSampler
from projdsl.execution import limit_chunk_size
from projdsl.nn import wrappers
from projdsl.symmetry.space import Space
from projdsl.vqs.netket_internals import get_module
from projdsl.vqs.operators import Operator, convert_for_full_summation


@jax.jit
def create_zero_update(parameters: PyTree[Array]) -> Float[Array, " column"]:
    """Return the previous update to pass to the first call of `compute_update`."""
    return jnp.zeros_like(flatten_parameters(parameters))


@functools.lru_cache(maxsize=2)
def _build_sparse_matrix(operator: Operator) -> scipy.sparse.csr_array:
    matrix = convert_for_full_summation(operator).to_sparse()
    if scipy.sparse.issparse(matrix):
        return scipy.sparse.csr_array(matrix)
    matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    values, indices = np.asarray(matrix.data), np.asarray(matrix.indices)
    is_stored = values != 0
    return scipy.sparse.csr_array((values[is_stored], indices[is_stored].T), shape=matrix.shape)


def sum_over_orbits(
    state: nk.vqs.FullSumState, hamiltonian: Operator
) -> tuple[nk.stats.Stats, WeightedBatch]:
    """Return the exact energy of `state`, and one weighted sample for each orbit.

    The gradient of log ψ is constant on an orbit, so the orbit's mean local energy is all that the update
    needs. That also holds if `hamiltonian` does not commute with the group.
    """
    model, space = get_module(state), Space.from_hilbert(state.hilbert)
    representatives, class_index = find_gradient_classes(wrappers.get_plan(model, space).final_subspace)
    with limit_chunk_size(state.chunk_size):
        psi = compute_normalized_vector(model, space, state.variables)
    product = _build_sparse_matrix(hamiltonian) @ psi
    summands = psi.conj() * product
    energy = summands.sum()
    stats = nk.stats.Stats(mean=energy, error_of_mean=0.0, variance=np.sum(abs(product - energy * psi) ** 2))

    weights, real, imaginary = (
        np.bincount(class_index, y) for y in (abs(psi) ** 2, summands.real, summands.imag)
    )
    is_zero = weights < np.finfo(float).tiny
    local_energies = (real + 1j * imaginary) / np.where(is_zero, 1, weights)
    # The gradient of log ψ may be undefined where ψ vanishes.
    samples = np.where(is_zero[:, None], representatives[weights.argmax()], representatives)
    return stats, WeightedBatch(samples, local_energies, weights)


def compute_update(
    state: nk.vqs.VariationalState,
    batch: WeightedBatch,
    solver_spec: SolverSpec,
    regularization: Regularization,
    previous_update: Float[Array, " column"],
    *,
    include_phase: bool,
    term_sampler: TermSampler | None = None,
) -> tuple[Float[Array, " column"], PyTree]:
    """Compute the update of the parameters of `state`.

    Args:
        state: A projected or plain state.
        batch: Samples of `state`.
        solver_spec: The form of the linear system.
        regularization: The shift and the momentum.
        previous_update: The last result, or zeros.
        include_phase: False if the phase of ψ does not depend on the parameters.
        term_sampler: Draws the terms of the Jacobian, and receives their noise. By default all are summed.

    Returns:
        As `solve_update`.
    """
    term_count = term_sampler.jacobian_term_count if term_sampler else None
    jacobian_spec = JacobianSpec(get_module(state), include_phase, term_count)

    def solve_with_new_draws() -> tuple[Array, PyTree]:
        offsets = (
            term_sampler.draw_offsets(np.size(batch.local_energies)) if term_sampler and term_count else None
        )
        arguments = (state.variables, batch._replace(offsets=offsets), regularization, previous_update)
        solve = functools.partial(solve_update, jacobian_spec, solver_spec, *arguments)
        with limit_chunk_size(state.chunk_size):
            return wrappers.run_within_memory(solve, jacobian_spec.model, state.variables, batch.samples)

    update, info = solve_with_new_draws()
    if term_sampler is not None:
        noise_fraction = None
        if term_sampler.needs_jacobian_noise:
            inherited = regularization.momentum * previous_update
            noise_fraction = measure_noise_fraction(update, solve_with_new_draws()[0], inherited)
        term_sampler.record_jacobian_step(noise_fraction)
    return update, info
