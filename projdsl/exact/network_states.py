"""Variational states as `SectorState`s, from one network amplitude for each orbit."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np

from projdsl.errors import ModelError
from projdsl.exact.operators import OperatorReader, get_value_dtype
from projdsl.exact.sector_state import BatchFunction, CoefficientReader, SectorState
from projdsl.exact.task_runner import TaskRunner
from projdsl.nn.amplitude import LOG_ZERO_THRESHOLD
from projdsl.nn.tiles import replicate_array
from projdsl.nn.variables import Variables, get_base_variables, get_step_parameters
from projdsl.nn.wrappers import Wrapper
from projdsl.plan.subspace import Levels
from projdsl.steps.lanczos import Lanczos
from projdsl.symmetry.space import Space

if TYPE_CHECKING:
    from flax.linen import Module

_BATCH_MULTIPLE = 8  # lets a batch be sharded over up to eight devices
_MAX_CACHED_ORBITS = 2**22

type LanczosFactor = tuple[OperatorReader, float]
"""The H and the α of 1 + αH."""


def split_lanczos_steps(
    model: "Module", variables: Variables
) -> tuple["Module", Variables, list[LanczosFactor]]:
    """Return the model and variables beneath the outer Lanczos steps, and those steps, innermost first.

    Args:
        model: A network, projected or not.
        variables: The variables of `model`.

    Returns:
        The inner model, its variables, and the factors.
    """
    factors: list[LanczosFactor] = []
    while (
        isinstance(model, Wrapper)
        and isinstance(model.step, Lanczos)
        and not model.plan.written.trace[-1].undoes
    ):
        factors.insert(
            0, (OperatorReader(model.step.hamiltonian), get_step_parameters(variables)["alpha"].item())
        )
        model, variables = model.base, get_base_variables(variables)
    return model, variables, factors


def apply_lanczos_factors(
    state: SectorState, factors: list[LanczosFactor], runner: TaskRunner
) -> SectorState:
    """Return `state` multiplied by each 1 + αH of `factors` in turn, as sparse products in its own basis."""
    for operator, alpha in factors:
        if alpha:
            product = state.apply_symmetric_operator(operator, runner)
            state = state.replace_vector(state.to_vector() + alpha * product.to_vector())
    return state


def _bind_log_value(model: "Module", variables: Variables) -> Callable[[np.ndarray], jax.Array]:
    """Return log ψ as a compiled function of configurations."""
    apply = jax.jit(model.apply)
    return lambda configurations: apply(variables, configurations)


def _fix_batch_size(log_value: Callable[[np.ndarray], jax.Array], space: Space) -> BatchFunction:
    """Wrap `log_value` so that all calls have the shape of the first, and it is compiled once."""
    batch_size = 0

    def compute_log_values(levels: Levels) -> np.ndarray:
        nonlocal batch_size
        batch_size = batch_size or -(-len(levels) // _BATCH_MULTIPLE) * _BATCH_MULTIPLE
        values = space.to_values(levels).astype(get_value_dtype(space))
        batches = np.resize(values, (-(-len(levels) // batch_size), batch_size, space.size))
        logs = [np.asarray(replicate_array(log_value(batch)), complex) for batch in batches]
        return np.concatenate(logs)[: len(levels)]

    return compute_log_values


class _Evaluation(NamedTuple):
    key: tuple[object, ...]
    leaves: list[jax.Array]
    logs: list[np.ndarray]


_last_evaluation: list[_Evaluation] = []
"""A run sums one network for its own phase, for the α of a Lanczos step, and for the energy after it."""


def _evaluate_with_cache(
    reader: CoefficientReader, evaluate: Callable[[], list[np.ndarray]], model: "Module", variables: Variables
) -> list[np.ndarray]:
    if not isinstance(model, Wrapper) or reader.orbit_count > _MAX_CACHED_ORBITS:
        return evaluate()
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.array, flax.core.unfreeze(variables)))
    key = (
        model,
        structure,
        [leaf.dtype for leaf in leaves],
        reader.subspace.sector.fingerprint,
        reader.subspace.masks,
    )
    for cached in _last_evaluation:
        if cached.key == key and all(map(jnp.array_equal, cached.leaves, leaves)):
            return cached.logs
    evaluation = _Evaluation(key, leaves, evaluate())
    _last_evaluation[:] = [evaluation]
    return evaluation.logs


def read_network_state(
    reader: CoefficientReader,
    model: "Module",
    variables: Variables,
    log_value: Callable[[np.ndarray], jax.Array] | None = None,
) -> tuple[SectorState, float]:
    """Evaluate a model on the orbits of `reader`.

    Args:
        reader: Lists the orbits.
        model: A network, projected or not.
        variables: Its variables.
        log_value: Computes log ψ in place of `model.apply`, such as a state's own method.

    Returns:
        The state divided by exp(shift), and the shift.

    Raises:
        ModelError: An amplitude is not finite, or all are zero.
    """
    compute_logs = _fix_batch_size(log_value or _bind_log_value(model, variables), reader.subspace.space)
    evaluate = functools.partial(reader.evaluate_on_orbits, "evaluating the state", compute_logs)
    logs = _evaluate_with_cache(reader, evaluate, model, variables)
    shift = np.max([part.real.max() for part in logs], initial=-np.inf)
    if np.isnan(shift) or shift == np.inf:
        raise ModelError("the state has amplitudes that are not finite")
    if shift <= LOG_ZERO_THRESHOLD:
        raise ModelError("the state vanishes on every configuration")
    return reader.convert_amplitudes([np.exp(part - shift) for part in logs]), float(shift)
