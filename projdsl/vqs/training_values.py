"""Local values for training, which may come from a sample of the terms of a state's group sum."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import netket as nk
import numpy as np
from jaxtyping import Array, Float, Inexact

from projdsl.estimators.term_sampler import TermSampler, estimate_step_costs
from projdsl.vqs.local_kernel import create_estimator
from projdsl.vqs.netket_internals import get_module, get_sampler_seed
from projdsl.vqs.operators import Operator

_MAX_CACHED_SAMPLERS = 8


class TrainingValues(NamedTuple):
    """Unbiased local values, and the mean variance that drawing terms added to them, if any."""

    values: Inexact[Array, "chain sample"]
    added_variance: Float[Array, ""] | None = None

    def compute_statistics(self) -> nk.stats.Stats:
        """Return statistics whose variance is the operator's, while the error includes the added noise."""
        stats = nk.stats.statistics(self.values)
        if self.added_variance is None:
            return stats
        return stats.replace(variance=(stats.variance - self.added_variance).clip(0))


def create_term_sampler(state: nk.vqs.VariationalState, operator: Operator) -> TermSampler | None:
    """Return a new `TermSampler` for training `state` on `operator`, seeded by the state's sampler seed.

    Returns:
        None unless `state` is a projected Monte Carlo state with a group sum, and `operator` is one
        Hermitian operator with a standard kernel.
    """
    terms = state.split_covariant_terms(operator) if hasattr(state, "split_covariant_terms") else None
    if not terms or terms[0][1] is not operator:
        return None
    costs = estimate_step_costs(get_module(state), state.space, state.variables, operator, state.n_samples)
    if costs is None:
        return None
    return TermSampler(costs, int(np.asarray(jax.random.bits(get_sampler_seed(state), dtype="uint32"))))


def estimate_training_values(
    state: nk.vqs.MCState,
    operator: Operator,
    term_sampler: TermSampler | None,
    chunk_size: int | None = None,
    weights: Float[Array, " sample"] | None = None,
) -> TrainingValues:
    """Return the local values of `operator` at the samples of `state`.

    Args:
        state: Any Monte Carlo state.
        operator: The operator.
        term_sampler: The result of `create_term_sampler`, or None for `state.local_estimators`.
        chunk_size: Overrides `state.chunk_size`.
        weights: The importance weights of the samples, by which `term_sampler` measures its noise.
    """
    if term_sampler is None:
        estimators = state.local_estimators(operator)
        return TrainingValues(estimators if isinstance(estimators, jax.Array) else estimators.data)
    estimator, samples = create_estimator(state, operator), state.samples
    values = term_sampler.estimate_local_values(
        estimator.model,
        estimator.space,
        state.variables,
        samples,
        estimator.operator,
        chunk_size or state.chunk_size,
        weights,
    )
    return TrainingValues(values.reshape(samples.shape[:-1]), term_sampler.added_variance)


@dataclass
class TermSamplerCache:
    """The `TermSampler` of each operator that a state with `sample_terms=True` is trained on."""

    entries: list[tuple[Operator, int, TermSampler | None]] = field(default_factory=list)

    def get_sampler(self, state: nk.vqs.MCState, operator: Operator) -> TermSampler | None:
        """Return the sampler for this very `operator` object and the current sample count of `state`."""
        for cached_operator, sample_count, sampler in self.entries:
            if cached_operator is operator and sample_count == state.n_samples:
                return sampler
        sampler = create_term_sampler(state, operator)
        self.entries = [(operator, state.n_samples, sampler), *self.entries[: _MAX_CACHED_SAMPLERS - 1]]
        return sampler


def find_term_sampler(state: nk.vqs.VariationalState, operator: Operator) -> TermSampler | None:
    """Return the sampler that `project(..., sample_terms=True)` has given `state` for `operator`, if any."""
    cache = getattr(state, "term_sampler", None)
    return None if cache is None else cache.get_sampler(state, operator)
