"""Adaptive sampling of the group sum during training, for local energies and for the Jacobian."""

from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Inexact, PyTree, Real

from projdsl.estimators.local_values import SampledLocalValues, estimate_local_values
from projdsl.estimators.term_controller import TermCountController, measure_noise_fraction
from projdsl.nn import wrappers
from projdsl.nn.variables import Variables
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.counting import count_states
from projdsl.symmetry.space import Space

type _Estimator = Literal["energy", "jacobian"]

_ENERGY_DIVISORS = (16, 8, 4, 2)
_JACOBIAN_DIVISORS = (16, 4)
_INITIAL_DIVISOR = 4
_MIN_TERM_COUNT = 8
_MIN_GAIN = 1.2
"""A group sum is sampled only if that could make a step this much cheaper."""
_MIN_SAVED_PASSES = 2**16
"""A smaller saving per step does not repay the additional compilations."""

_JACOBIAN_NOISE_WEIGHT = 2
"""Noise in the Jacobian also damps the update, by about as much as it adds to its variance."""
_LOCAL_VALUE_COST_MARGIN = 4
"""Local values may cost this much more than modeled, which reduces the gain from a cheaper Jacobian."""

# Costs in network passes. They underestimate local values, which favors more terms for them.
_SAMPLING_PASSES_PER_TERM = 3
_GRADIENT_PASSES = 4
_CACHE_PASSES = 2
_UPDATES_PER_PASS = 12
_GRAM_ENTRIES_PER_PASS = 2
_PADDING_RATIO = 3
"""The typical ratio of an operator's `max_conn_size` to its number of off-diagonal elements."""


class StepCosts(NamedTuple):
    """A model of the cost of one training step, in evaluations of one term for one sample.

    Attributes:
        term_count: The number of terms in the group sum.
        sample_count: The number of samples.
        local_value_cost: The cost of one term of one local value.
        exact_local_value_cost: The cost of one exact local value, which is lower where orbits repeat.
    """

    term_count: int
    sample_count: int
    local_value_cost: float
    exact_local_value_cost: float

    def estimate_step_cost(self, energy_count: int, jacobian_count: int) -> float:
        """Return the cost per sample with these numbers of drawn terms. A draw first evaluates all terms."""
        total = self.term_count
        sampled_cost = total + energy_count * self.local_value_cost
        energy_cost = sampled_cost if energy_count < total else self.exact_local_value_cost
        jacobian_cost = jacobian_count * _GRADIENT_PASSES + (total if jacobian_count < total else 0)
        fixed_cost = _SAMPLING_PASSES_PER_TERM * total + self.sample_count / _GRAM_ENTRIES_PER_PASS
        return fixed_cost + energy_cost + jacobian_cost


def estimate_step_costs(
    model: nn.Module,
    space: Space,
    variables: Variables,
    operator: nk.operator.DiscreteOperator,
    sample_count: int,
) -> StepCosts | None:
    """Return the cost model for training `model` on `operator`, or None if it has no outermost group sum."""
    average = wrappers.find_outer_average(model)
    if average is None:
        return None
    try:
        neighbor_count = (operator.max_conn_size or space.size) / _PADDING_RATIO
    except NotImplementedError:
        neighbor_count = space.size
    is_incremental = jax.eval_shape(
        lambda values: jnp.zeros(int(wrappers.factor_network(model, values).incremental is not None)),
        variables,
    ).size
    term_cost = _CACHE_PASSES + neighbor_count / _UPDATES_PER_PASS if is_incremental else 1 + neighbor_count
    subspace, exact_cost = wrappers.get_plan(model, space).final_subspace, term_cost * average.passes
    state_count = count_states(space, Subspace.from_space(space).sector, subspace.constraints)
    if state_count is not None and subspace.sector.one_dimensional:
        orbit_count = min(state_count // len(subspace.sector.terms), exact_cost * sample_count)
        exact_cost = min(exact_cost, orbit_count * average.passes / sample_count)
    return StepCosts(average.passes, sample_count, term_cost, exact_cost)


def _create_controller(total: int, divisors: tuple[int, ...], is_enabled: bool) -> TermCountController:
    counts = [total // divisor for divisor in divisors if is_enabled and total // divisor >= _MIN_TERM_COUNT]
    initial_count = total // _INITIAL_DIVISOR
    return TermCountController([*counts, total], initial_count if initial_count in counts else total)


@jax.jit
def _summarize_estimates(
    estimates: SampledLocalValues, reference: ArrayLike, weights: Array | None
) -> tuple[Array, Array]:
    """Return the mean value, or `reference` if that is not finite, and the mean added variance."""
    mean = jnp.average(estimates.values.real, weights=weights).astype(float)
    return jnp.where(jnp.isfinite(mean), mean, reference), jnp.average(
        estimates.added_variance, weights=weights
    )


class TermSampler:
    """Draws terms for the training of one model on one operator, and adapts their number.

    Its measurements stay on the device until a count depends on them, or until `read_step_results`.

    Args:
        costs: The cost model.
        seed: The seed of all draws.

    Attributes:
        added_variance: The mean variance that drawing terms added to the latest local values.
    """

    def __init__(self, costs: StepCosts, seed: int) -> None:
        self._costs, self._seed, self._draw_index = costs, seed, 0
        self._reference: ArrayLike | None = None
        self.added_variance = jnp.zeros(())
        self._unread: dict[_Estimator, Float[Array, ""] | None] = {}
        total = costs.term_count

        def is_worthwhile(cost: float, reduced_cost: float) -> bool:
            saving = (cost - reduced_cost) * costs.sample_count
            return cost >= _MIN_GAIN * reduced_cost and saving >= _MIN_SAVED_PASSES

        fewest = max(_MIN_TERM_COUNT, total // _ENERGY_DIVISORS[0])
        exact_cost, reduced_cost = (costs.estimate_step_cost(count, total) for count in (total, fewest))
        self._energy = _create_controller(total, _ENERGY_DIVISORS, is_worthwhile(exact_cost, reduced_cost))
        lowest_cost = costs.estimate_step_cost(int(self._energy.counts[0]), fewest)
        samples_jacobian = len(self._energy.counts) > 1 and is_worthwhile(reduced_cost, lowest_cost)
        self._jacobian = _create_controller(total, _JACOBIAN_DIVISORS, samples_jacobian)

    @property
    def energy_term_count(self) -> int:
        """The number of terms in the next local values."""
        self._update_count("energy")
        return self._energy.count

    @property
    def jacobian_term_count(self) -> int | None:
        """The number of terms in the next Jacobian, or None for the whole sum."""
        self._update_count("jacobian")
        return None if self._jacobian.is_exact else self._jacobian.count

    @property
    def needs_jacobian_noise(self) -> bool:
        """Whether the next call of `record_jacobian_step` should receive a measurement."""
        self._update_count("jacobian")
        return self._jacobian.needs_measurement

    def _create_generator(self) -> np.random.Generator:
        self._draw_index += 1
        return np.random.default_rng([self._seed, self._draw_index])

    def draw_offsets(self, sample_count: int) -> Float[np.ndarray, " sample"]:
        """Return the random numbers for one Jacobian, which are independent of all other draws."""
        return self._create_generator().random(sample_count)

    def estimate_local_values(
        self,
        model: nn.Module,
        space: Space,
        variables: Variables,
        samples: Real[Array, "*batch mode"],
        operator: nk.operator.DiscreteOperator,
        chunk_size: int | None = None,
        weights: Float[Array, " sample"] | None = None,
    ) -> Inexact[Array, " sample"]:
        """Estimate `compute_local_values` of these arguments without bias, and adapt the term count.

        The count follows the noise of the mean under the samples' importance `weights`, if they have any.
        """
        term_count = self.energy_term_count

        def estimate_with_new_draws(reference: ArrayLike) -> SampledLocalValues:
            key = jax.random.key(self._create_generator().integers(2**31))
            arguments = (model, space, variables, samples, operator, chunk_size)
            return estimate_local_values(*arguments, term_count=term_count, key=key, reference=reference)

        reference = np.float64(0) if self._reference is None else self._reference
        if self._reference is None and not self._energy.is_exact:
            # A preliminary mean lowers the first variance. It needs draws of its own to add no bias.
            reference, _ = _summarize_estimates(estimate_with_new_draws(reference), reference, weights)
        estimates, noise_fraction = estimate_with_new_draws(reference), None
        self._reference, self.added_variance = _summarize_estimates(estimates, reference, weights)
        if self._energy.needs_measurement:
            # `added_variance` is an approximation, so the controller compares two independent estimates.
            repeated = estimate_with_new_draws(reference)
            noise_fraction = measure_noise_fraction(
                estimates.values, repeated.values, self._reference, weights
            )
        self._unread["energy"] = noise_fraction
        return estimates.values

    def record_jacobian_step(self, noise_fraction: Float[Array, ""] | None) -> None:
        """Adapt the Jacobian's term count, given `measure_noise_fraction` of two updates, or None."""
        self._update_count("jacobian")
        self._unread["jacobian"] = noise_fraction

    def _update_count(self, estimator: _Estimator) -> None:
        if estimator in self._unread:
            self.read_measurements()

    def read_measurements(self, other_values: PyTree[Array] = None) -> PyTree[np.ndarray]:
        """Adapt both counts to the latest noise, and return `other_values` from the same host read."""
        order, fractions, self._unread = list(self._unread), list(self._unread.values()), {}
        if jax.tree.leaves((fractions, other_values)):
            fractions, other_values = jax.device_get((fractions, other_values))
        for estimator, fraction in zip(order, fractions, strict=True):
            adapt_count = self._adapt_energy_count if estimator == "energy" else self._adapt_jacobian_count
            adapt_count(None if fraction is None else float(fraction))
        return other_values

    def _adapt_energy_count(self, noise_fraction: float | None) -> None:
        self._energy.record_step(
            noise_fraction, lambda count: self._costs.estimate_step_cost(count, self._jacobian.count)
        )

    def _adapt_jacobian_count(self, noise_fraction: float | None) -> None:
        costs = self._costs._replace(
            local_value_cost=_LOCAL_VALUE_COST_MARGIN * self._costs.local_value_cost,
            exact_local_value_cost=_LOCAL_VALUE_COST_MARGIN * self._costs.exact_local_value_cost,
        )
        self._jacobian.record_step(
            None if noise_fraction is None else _JACOBIAN_NOISE_WEIGHT * noise_fraction,
            lambda count: costs.estimate_step_cost(self._energy.count, count),
        )

    def export_state(self) -> PyTree[np.ndarray]:
        """Return all that later draws and decisions depend on."""
        reference = self.read_measurements(self._reference)
        return {
            "random": np.array([self._seed, self._draw_index]),
            "reference": np.array(np.nan if reference is None else reference, float),
            "energy": self._energy.export_state(),
            "jacobian": self._jacobian.export_state(),
        }

    def import_state(self, state: PyTree[np.ndarray]) -> None:
        """Continue from a result of `export_state`."""
        self._seed, self._draw_index = map(int, state["random"])
        self._reference = np.float64(state["reference"]) if np.isfinite(state["reference"]) else None
        self._unread = {}
        self._energy.import_state(state["energy"])
        self._jacobian.import_state(state["jacobian"])


def read_step_results(term_sampler: TermSampler | None, results: PyTree[Array]) -> PyTree[np.ndarray]:
    """Return `results` on the host, in one read that also carries the measurements of `term_sampler`."""
    return jax.device_get(results) if term_sampler is None else term_sampler.read_measurements(results)
