"""The α of lowest energy for a Lanczos step.

The steps after it are linear, so the state is u + δ·v when α changes by δ. The best δ solves a generalised
eigenproblem of size two, whose matrices come from exact sums in a small sector, and otherwise from samples.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import netket as nk
import numpy as np

from projdsl.errors import ModelError
from projdsl.estimators.local_values import compute_local_values
from projdsl.exact import network_states
from projdsl.exact.memory_budget import create_memory_budget
from projdsl.exact.operators import OperatorReader
from projdsl.exact.sector_state import CoefficientReader, SectorState
from projdsl.exact.task_runner import TaskRunner
from projdsl.nn.tiles import replicate_array
from projdsl.nn.variables import Variables, get_base_variables, get_step_parameters, update_step_parameters
from projdsl.nn.wrappers import Wrapper
from projdsl.vqs.projection import get_model

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator
    from netket.vqs import MCState, VariationalState

MAX_SUMMED_STATES = 2**20
_MAX_SUMMED_CANDIDATES = 2**28
_MAX_SAMPLED_ITERATIONS = 4
_CONVERGED_GAIN_FRACTION = 0.05
_ROUNDING_ULPS = 100


class LineOptimum(NamedTuple):
    """The minimum of the energy over u + δ·v: the change δ, and the decrease in energy from δ = 0."""

    change: float
    energy_gain: float


def fit_alpha(state: "VariationalState", depth: int) -> None:
    """Set the α of the Lanczos step `depth` levels down in `state` to the value of lowest energy.

    Raises:
        ModelError: A stage after the step is not linear.
    """
    model = get_model(state)
    *_, step = steps = model.plan.written.steps[: model.plan.depth - depth]
    if nonlinear := next(
        (later for later in model.plan.written.steps[len(steps) :] if later.is_opaque), None
    ):
        raise ModelError(
            f"cannot optimise alpha through {nonlinear.text}, which may not be linear",
            step.span,
            "Put lanczos after it, or give lanczos(alpha=...).",
        )
    subspace = model.plan.written.final_subspace.unrestricted
    if step.transform_subspace(subspace).undoes:
        subspace = subspace.remove_symmetries()
    if isinstance(state, nk.vqs.MCState):
        budget = None if subspace.space.unbounded else create_memory_budget(subspace, None)
        if (
            not budget
            or budget.state_count > MAX_SUMMED_STATES
            or budget.candidate_count > _MAX_SUMMED_CANDIDATES
        ):
            _fit_by_sampling(state, model, step.hamiltonian, depth)
            return
    with TaskRunner(show_progress=True) as runner:
        runner.title = "optimising alpha"
        reader, operator = CoefficientReader(subspace, None, runner), OperatorReader(step.hamiltonian)
        u, v = _read_line(reader, model, state.variables, depth, runner)
        hu, hv = (psi.apply_symmetric_operator(operator, runner).to_vector() for psi in (u, v))
    optimum = _minimise_on_line(
        u.to_vector(), v.to_vector(), hu, hv, _get_alpha(state.variables, depth).dtype
    )
    state.variables = _add_to_alpha(state.variables, depth, optimum.change)


def _get_alpha(variables: Variables, depth: int) -> jnp.ndarray:
    return get_step_parameters(get_base_variables(variables, depth))["alpha"]


def _add_to_alpha(variables: Variables, depth: int, change: float) -> Variables:
    return update_step_parameters(variables, {"alpha": _get_alpha(variables, depth) + change}, depth)


def _read_line(
    reader: CoefficientReader, model: Wrapper, variables: Variables, depth: int, runner: TaskRunner
) -> tuple[SectorState, SectorState]:
    """Return the state u, and its derivative v with respect to the α that lies `depth` levels down."""
    base, base_variables, factors = network_states.split_lanczos_steps(model, variables)
    psi, shift = network_states.read_network_state(reader, base, base_variables)
    if depth < len(factors):
        index = len(factors) - 1 - depth
        derivative = network_states.apply_lanczos_factors(psi, factors[:index], runner)
        derivative = derivative.apply_symmetric_operator(factors[index][0], runner)
        outer_factors = factors[index + 1 :]
    else:
        shifted_variables = _add_to_alpha(base_variables, depth - len(factors), 1.0)
        shifted, other_shift = network_states.read_network_state(reader, base, shifted_variables)
        derivative = psi.replace_vector(shifted.to_vector() * np.exp(other_shift - shift) - psi.to_vector())
        outer_factors = factors
    return (
        network_states.apply_lanczos_factors(psi, factors, runner),
        network_states.apply_lanczos_factors(derivative, outer_factors, runner),
    )


def _minimise_on_line(
    u: np.ndarray, v: np.ndarray, hu: np.ndarray, hv: np.ndarray, dtype: np.dtype
) -> LineOptimum:
    """Minimise the energy of u + δ·v over real δ, given Hu and Hv. `dtype` is the network's precision."""
    u, v, hu, hv = (vector / np.linalg.norm(u) for vector in (u, v, hu, hv))
    energy, overlap = np.vdot(u, hu).real, np.vdot(u, v).real
    # With w = v − overlap·u, the coupling ⟨w|(H − E)u⟩ has no sampling noise at an eigenstate.
    w, hw = v - overlap * u, hv - overlap * hu
    norm = np.linalg.norm(w)
    if norm <= _ROUNDING_ULPS * np.finfo(dtype).eps * np.linalg.norm(v):
        return LineOptimum(0.0, 0.0)
    coupling = np.vdot(w, hu - energy * u).real / norm
    values, vectors = np.linalg.eigh([[0, coupling], [coupling, np.vdot(w, hw).real / norm**2 - energy]])
    u_weight, w_weight = vectors[:, 0]
    # The optimum may be v alone, which a large finite δ approximates.
    denominator = u_weight * norm - w_weight * overlap or np.finfo(dtype).eps
    return LineOptimum(float(w_weight / denominator), float(-values[0]))


def _fit_by_sampling(state: "MCState", model: Wrapper, hamiltonian: "DiscreteOperator", depth: int) -> None:
    """Iterate on samples of the stepped state, which also cover configurations where ψ = 0 but Hψ ≠ 0."""
    total_gain = 0.0
    for iteration in range(_MAX_SAMPLED_ITERATIONS):
        variables, samples = state.variables, state.samples
        alpha = _get_alpha(variables, depth)
        log_u = np.asarray(replicate_array(state.log_value(samples)), complex).ravel()
        u_energies = np.asarray(compute_local_values(model, model.space, variables, samples, hamiltonian))
        offset = float(abs(alpha)) + 1 / (float(np.sqrt(np.mean(abs(u_energies) ** 2))) or 1.0) / 3
        shifted = _add_to_alpha(variables, depth, offset)
        ratios = np.exp(np.asarray(model.apply(shifted, samples), complex).ravel() - log_u)
        shifted_energies = np.asarray(compute_local_values(model, model.space, shifted, samples, hamiltonian))
        v, hv = (ratios - 1) / offset, (np.nan_to_num(shifted_energies) * ratios - u_energies) / offset
        optimum = _minimise_on_line(np.ones(len(v)), v, u_energies, hv, alpha.dtype)
        state.variables = _add_to_alpha(variables, depth, optimum.change)
        total_gain += optimum.energy_gain
        if iteration and optimum.energy_gain <= _CONVERGED_GAIN_FRACTION * total_gain:
            break
