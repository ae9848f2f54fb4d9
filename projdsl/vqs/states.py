"""Subclasses of NetKet's states that take the fast paths. NetKet's drivers accept them unchanged."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import netket as nk
import numpy as np
from flax.core.scope import CollectionFilter
from jaxtyping import Array, Inexact, PyTree, Real
from netket.vqs.mc.common import force_to_grad

from projdsl.errors import ModelError
from projdsl.estimators.full_summation import SummingApply
from projdsl.execution import limit_chunk_size
from projdsl.nn import wrappers
from projdsl.nn.probes import find_valid_starts
from projdsl.nn.variables import Variables
from projdsl.plan.plan import Plan
from projdsl.sampling.orbit_sampler import OrbitSampler
from projdsl.sampling.rules import add_valid_starts, check_can_sample, replace_zero_amplitude_chains
from projdsl.symmetry.space import Space
from projdsl.vqs.gradients import compute_forces
from projdsl.vqs.local_kernel import compute_local_kernel, create_estimator, register_local_kernel
from projdsl.vqs.netket_internals import (
    ApplyFunction,
    ApplyFunctionMixin,
    get_apply_function,
    get_module,
    set_sampler_state,
)
from projdsl.vqs.operators import Operator, convert_for_full_summation, is_ket_action
from projdsl.vqs.serialization import register_serialization
from projdsl.vqs.training_values import (
    TermSamplerCache,
    TrainingValues,
    estimate_training_values,
    find_term_sampler,
)

if TYPE_CHECKING:
    from netket.vqs import VariationalState as _StateBase
else:
    _StateBase = object  # the state class follows the mixins in each subclass's bases

type Term = tuple[float, Operator]
"""A coefficient and an operator."""
type StatsAndGradient = tuple[nk.stats.Stats, PyTree[Array]]

_projected_classes: dict[type, type["ProjectedState"]] = {}


@dataclasses.dataclass(frozen=True)
class _ChunkedApply:
    """An apply function whose network calls have at most `chunk_size` configurations, or one orbit."""

    apply_function: ApplyFunction
    chunk_size: int

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        with limit_chunk_size(self.chunk_size):
            return self.apply_function(*args, **kwargs)


class ProjectedState(ApplyFunctionMixin, _StateBase):
    """The mixin of every projected state.

    A class that derives from a projected class and from a plain state class is what `project` returns for
    states of that plain class.

    Attributes:
        plain_class: The state class that this class extends, which `unwrap` returns.
        pipeline: The pipeline that was applied last.
    """

    plain_class: ClassVar[Any]
    pipeline: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        plain_classes = [base for base in cls.__bases__ if hasattr(base, "log_value")]
        plain_classes = [base for base in plain_classes if not issubclass(base, ProjectedState)]
        if plain_classes:
            cls.plain_class = plain_classes[0]
            _projected_classes[cls.plain_class] = cls
        if hasattr(cls, "plain_class"):
            register_serialization(cls, cls.plain_class)

    @property
    def passes(self) -> int:
        """Network passes for one amplitude, given the built-in symmetries of this state's network."""
        return wrappers.count_passes(get_module(self))

    @property
    def space(self) -> Space:
        """The description of the Hilbert space that plans refer to."""
        return Space.from_hilbert(self.hilbert)

    @property
    def plan(self) -> Plan:
        """The stages of the model, as written."""
        return wrappers.get_plan(get_module(self), self.space)

    def _run_within_memory[R](self, compute: Callable[[], R], x: Array | np.ndarray) -> R:
        return wrappers.run_within_memory(compute, get_module(self), self.variables, x)

    def wrap_apply_function(self, apply_function: ApplyFunction) -> ApplyFunction:
        return apply_function if self.chunk_size is None else _ChunkedApply(apply_function, self.chunk_size)


def get_projected_class(state_class: type) -> Any:
    """Return the class that `project` creates for states of `state_class`.

    Raises:
        ModelError: If `state_class` derives from no supported state class.
    """
    if issubclass(state_class, ProjectedState):
        return state_class
    if state_class in _projected_classes:
        return _projected_classes[state_class]
    name = state_class.__name__
    base = next((_projected_classes[cls] for cls in state_class.__mro__ if cls in _projected_classes), None)
    if base is None:
        advice = "Put its model and variables in an MCState or a FullSumState first."
        raise ModelError(f"a {name} cannot be projected", None, advice)

    # Only a user's own subclass gets a class at run time. Pickle cannot import that class by name.
    def reduce_state(state: ProjectedState, protocol: int) -> tuple[object, ...]:
        return _create_empty_state, (state_class,), state.__dict__

    return type(f"Projected{name}", (base, state_class), {"__reduce_ex__": reduce_state})


def _create_empty_state(state_class: type) -> ProjectedState:
    return object.__new__(get_projected_class(state_class))


class SampledState(ProjectedState):
    """The mixin of projected Monte Carlo states: sampler checks and fast local estimators.

    Attributes:
        kernel_hooks: The package whose `get_local_kernel` serves `plain_class`.
        operator_classes: The discrete operator classes for which that package has standard kernels.
        plain_sampler: The sampler as the user gave it.
        term_sampler: Selects the group elements of training estimates, or None for the exact sum.
    """

    kernel_hooks: ClassVar[ModuleType] = nk.vqs
    operator_classes: ClassVar[tuple[type, ...]] = (
        nk.operator.DiscreteOperator,
        nk.operator.DiscreteJaxOperator,
    )
    sampler_state: nk.sampler.SamplerState
    plain_sampler: nk.sampler.Sampler | None = None
    term_sampler: TermSamplerCache | None = None

    @property
    def sampler(self) -> nk.sampler.Sampler:
        """The sampler. A new one is checked against the plan, and its chains start on non-zero amplitudes."""
        return self.plain_class.sampler.fget(self)

    @sampler.setter
    def sampler(self, sampler: nk.sampler.Sampler) -> None:
        has_stages = bool(self.plan.steps)
        if has_stages and isinstance(sampler, nk.sampler.Sampler):
            check_can_sample(sampler, get_module(self), self.variables, self.plan)
        self.plain_class.sampler.fset(self, add_valid_starts(sampler, self.plan) if has_stages else sampler)
        self.plain_sampler = sampler
        if has_stages:
            self.start_chains_at(getattr(self.sampler_state, "σ", None))

    def start_chains_at(self, configurations: Real[Array, "chain mode"] | None) -> None:
        """Move the chains to `configurations`, or to valid ones where these have zero amplitude.

        Nothing changes if the sampler has no chains or another number of them.
        """
        sampler_state = self.sampler_state
        if configurations is None or not isinstance(self.sampler, nk.sampler.MetropolisSampler):
            return
        if configurations.shape != sampler_state.σ.shape:
            return
        σ = configurations.astype(sampler_state.σ.dtype)
        if not isinstance(self.sampler, OrbitSampler):  # which replaces them itself
            σ = replace_zero_amplitude_chains(σ, self.log_value(σ), find_valid_starts(self.plan, len(σ)))
        if isinstance(sampler_state.σ, np.ndarray):
            sampler_state.σ[:] = σ
        else:
            sampler_state = sampler_state.replace(σ=nk.jax.sharding.shard_along_axis(σ, axis=0))
        set_sampler_state(self, sampler_state)

    def sample(self, **options: int | None) -> Array:
        initial_state, draw_samples = self.sampler_state, super().sample

        def sample_from_initial_state() -> Array:
            self.sampler_state = initial_state
            return draw_samples(**options)

        template = np.empty((0, self.hilbert.size), self.sampler.dtype)
        with limit_chunk_size(self.chunk_size):
            return self._run_within_memory(sample_from_initial_state, template)

    def split_terms(self, operator: Operator) -> list[Term] | None:
        """Return `operator` as a sum of terms with standard kernels, or None if it needs another kernel."""
        is_standard = (
            isinstance(operator, (*self.operator_classes, nk.operator.Squared))
            and getattr(operator, "hilbert", None) == self.hilbert
            and self.kernel_hooks.get_local_kernel(self, operator) is compute_local_kernel
        )
        return [(1, operator)] if is_standard else None

    def split_covariant_terms(self, operator: Operator) -> list[Term] | None:
        """Return the terms of `operator` if the covariance formula gives the gradient of each, else None."""
        terms = self.split_terms(operator)
        is_covariant = terms and all(
            term.is_hermitian and not isinstance(term, nk.operator.Squared) for _, term in terms
        )
        return terms if is_covariant else None

    def compute_local_values(
        self, terms: list[Term], chunk_size: int | None = None
    ) -> Inexact[Array, "chain sample"]:
        """Return the local values of the sum of `terms` at the current samples."""
        chunk_size = chunk_size or self.chunk_size
        summands = []
        with limit_chunk_size(chunk_size):
            for coefficient, operator in terms:
                values = create_estimator(self, operator).evaluate(self.variables, self.samples, chunk_size)
                summands.append(values if coefficient == 1 else coefficient * values)
        return sum(summands[1:], summands[0]).reshape(self.samples.shape[:-1])

    def _estimate_training_values(
        self, operator: Operator, terms: list[Term], chunk_size: int | None = None
    ) -> TrainingValues:
        """Return local values from a sampled group sum if `sample_terms` applies, and exact ones if not."""
        term_sampler = find_term_sampler(self, operator)
        if term_sampler is None:
            return TrainingValues(self.compute_local_values(terms, chunk_size))
        with limit_chunk_size(chunk_size or self.chunk_size):
            return estimate_training_values(self, operator, term_sampler, chunk_size)

    def _estimate_forces(
        self, operator: Operator, terms: list[Term], mutable: CollectionFilter | None
    ) -> StatsAndGradient:
        estimates = self._estimate_training_values(operator, terms)
        values = estimates.values
        mutable = self.mutable if mutable is None else mutable
        arguments = (get_apply_function(self), mutable, self.chunk_size, self.variables, self.samples, values)
        forces, model_state = self._run_within_memory(lambda: compute_forces(*arguments), self.samples)
        if model_state is not None:
            self.model_state: Variables = {**self.model_state, **model_state}
        return estimates.compute_statistics(), forces

    def expect(self, O: Operator) -> nk.stats.Stats:  # noqa: E741  (NetKet's parameter name)
        terms = self.split_terms(O)
        return nk.stats.statistics(self.compute_local_values(terms)) if terms else super().expect(O)

    def local_estimators(self, op: Operator, *, chunk_size: int | None = None) -> Any:
        terms = self.split_terms(op)
        if not terms:
            return super().local_estimators(op, chunk_size=chunk_size)
        # NetKet 3.21 returns a plain array.
        wrap_values: Callable[[Array], Any] = getattr(nk.stats, "LocalEstimators", jnp.asarray)
        return wrap_values(self._estimate_training_values(op, terms, chunk_size).values)

    def expect_and_forces(self, O: Operator, *, mutable: CollectionFilter | None = None) -> StatsAndGradient:  # noqa: E741
        terms = self.split_covariant_terms(O)
        return (
            self._estimate_forces(O, terms, mutable)
            if terms
            else super().expect_and_forces(O, mutable=mutable)
        )

    def expect_and_grad(self, O: Operator, **options: Any) -> StatsAndGradient:  # noqa: E741
        terms = self.split_covariant_terms(O)
        if (
            not terms
            or options.get("use_covariance") is False
            or options.keys() - {"mutable", "use_covariance"}
        ):
            return super().expect_and_grad(O, **options)
        stats, forces = self._estimate_forces(O, terms, options.get("mutable"))
        return stats, force_to_grad(forces, self.parameters)

    def to_array(self, normalize: bool = True) -> Array:
        apply_function = get_apply_function(self)
        if self.passes > 1:
            apply_function = self.wrap_apply_function(SummingApply(get_module(self), self.space))
        return nk.nn.to_array(
            self.hilbert, apply_function, self.variables, normalize=normalize, chunk_size=self.chunk_size
        )


class ProjectedMCState(SampledState, nk.vqs.MCState):
    """The projection of NetKet's `MCState`."""


register_local_kernel(nk.vqs, ProjectedMCState, nk.vqs.MCState, ProjectedMCState.operator_classes)


class ProjectedFullSumState(ProjectedState, nk.vqs.FullSumState):
    """The projection of NetKet's `FullSumState`, at one network pass for each basis state."""

    def wrap_apply_function(self, apply_function: ApplyFunction) -> ApplyFunction:
        if self.passes > 1:
            apply_function = SummingApply(get_module(self), self.space)
        return super().wrap_apply_function(apply_function)

    def expect(self, O: Operator) -> nk.stats.Stats:  # noqa: E741
        stats = super().expect(convert_for_full_summation(O))
        return stats.replace(mean=stats.mean.conj()) if is_ket_action(O) else stats

    def expect_and_forces(self, O: Operator, **options: Any) -> StatsAndGradient:  # noqa: E741
        return super().expect_and_forces(convert_for_full_summation(O), **options)

    def expect_and_grad(self, O: Operator, **options: Any) -> StatsAndGradient:  # noqa: E741
        return super().expect_and_grad(convert_for_full_summation(O), **options)
