"""The whole projected vector, at one network pass for each basis state."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int, Real

from projdsl.nn import orbits, wrappers
from projdsl.nn.amplitude import Amplitude, compute_weighted_sum
from projdsl.nn.batching import compute_log_amplitudes
from projdsl.nn.variables import Variables, get_base_variables
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.sector import Sector
from projdsl.symmetry.space import Space


class _OrbitTable(NamedTuple):
    """In a one-dimensional sector, ⟨x|P|y⟩ = factor[x] · conj(factor[y]) · weight[x] within an orbit."""

    orbit_index: Int[np.ndarray, " state"]
    factor: Inexact[np.ndarray, " state"]
    weight: Float[np.ndarray, " state"]


class GradientClasses(NamedTuple):
    """A partition of the basis into classes on which the gradient of log ψ is constant.

    Attributes:
        representatives: One configuration of each class.
        class_index: The class of each basis state. Symmetry zeros and masked states belong to the first.
    """

    representatives: Real[np.ndarray, "class mode"]
    class_index: Int[np.ndarray, " state"]


@functools.lru_cache(maxsize=4)
def _list_basis(space: Space) -> Real[np.ndarray, "state mode"]:
    return space.list_basis_values()


@functools.lru_cache(maxsize=4)
def _build_orbit_table(sector: Sector, space: Space) -> _OrbitTable:
    def classify_states(x: Array) -> tuple[Array, ...]:
        representatives = orbits.find_representatives(sector.terms, x)
        return (
            representatives.code,
            representatives.factor,
            orbits.is_symmetry_zero(sector, space.to_levels(x)),
        )

    with jax.core.eval_context():
        code, factor, is_zero = map(np.asarray, jax.jit(classify_states)(_list_basis(space)))
    _, inverse, sizes = np.unique(code, axis=0, return_inverse=True, return_counts=True)
    orbit_index = inverse.ravel().astype(np.int32)
    return _OrbitTable(orbit_index, factor, np.where(is_zero, 0, 1 / sizes[orbit_index]))


@functools.lru_cache(maxsize=4)
def find_gradient_classes(subspace: Subspace) -> GradientClasses:
    """Return the orbits in the support of `subspace`, or single states for an irrep above dimension 1."""
    space, sector = subspace.space, subspace.sector
    basis = _list_basis(space)
    with jax.core.eval_context():
        is_allowed = subspace.satisfies_masks(np.asarray(space.to_levels(basis)))
    orbit_index = np.arange(len(basis))
    if sector.one_dimensional and len(sector.terms) > 1:
        orbit_index, _, weight = _build_orbit_table(sector, space)
        is_allowed &= weight > 0
    _, first, inverse = np.unique(orbit_index[is_allowed], return_index=True, return_inverse=True)
    class_index = np.zeros(len(basis), np.int32)
    class_index[is_allowed] = inverse
    return GradientClasses(basis[is_allowed][first], class_index)


def _look_up_rows[T](space: Space, vector: T, x: Array) -> T:
    """Return the entries of `vector`, a tree of arrays over the basis, at the configurations `x`."""
    numbers = space.hilbert.states_to_numbers(x)
    return jax.tree.map(lambda part: part[numbers], vector)


def _project_vector(sector: Sector, space: Space, vector: Amplitude) -> Amplitude:
    """Apply the projector onto a one-dimensional `sector`, as one sum for each orbit."""
    orbit_index, factor, weight = _build_orbit_table(sector, space)
    orbit_count, positive = int(orbit_index.max()) + 1, sector.terms.positive
    total = compute_weighted_sum(
        vector,
        jnp.asarray(factor.conj() * weight),
        positive=positive,
        largest=lambda y: jax.ops.segment_max(y, orbit_index, orbit_count)[orbit_index],
        total=lambda y: jax.ops.segment_sum(y, orbit_index, orbit_count)[orbit_index],
    )
    return total if positive else total.times(jnp.asarray(factor)).where(jnp.asarray(weight > 0))


def _compute_vector(model: nn.Module, variables: Variables, basis: Array) -> Amplitude:
    """Return the amplitudes of the `basis`. Each step reads its input from the vector of the step before."""
    if wrappers.count_passes(model) == 1 or model.step.is_opaque or not model.step.requires_flat_input:
        return wrappers.bind_network(model, variables)(basis)
    space, factored = model.space, wrappers.factor_network(model, variables)
    if factored.average is None:
        inner = _compute_vector(model.base, get_base_variables(variables), basis)
        return model.bind_step(variables)(functools.partial(_look_up_rows, space, inner), basis)

    levels = wrappers.iterate_levels(model, variables)
    base, base_variables = next(
        (level.base, values) for level, values in levels if not level.step.is_diagonal
    )
    outer = factored.outer(basis)
    if wrappers.count_passes(base) == 1:
        # The network may be singular where `outer` vanishes, which it does on whole orbits.
        inner = factored.inner(jnp.where(outer.is_nonzero[:, None], basis, basis[outer.is_nonzero.argmax()]))
    else:
        inner = _compute_vector(base, base_variables, basis)
    if factored.average.sector.one_dimensional:
        total = _project_vector(factored.average.sector, space, inner)
    else:
        total, _ = orbits.compute_average(
            factored.average, functools.partial(_look_up_rows, space, inner), basis
        )
    total = total if outer.factor is None else total.times(outer.factor)
    log_outer = outer.log.astype(jnp.result_type(total.log, 1j if jnp.iscomplexobj(outer.log) else 1.0))
    return Amplitude(total.log + log_outer, total.factor).where(outer.is_nonzero)


@functools.partial(jax.jit, static_argnums=0)
def _compute_scaled_vector(model: nn.Module, variables: Variables, basis: Array) -> Array:
    vector = _compute_vector(model, variables, basis)
    vector = Amplitude(vector.log.astype(jnp.result_type(vector.log, jnp.float64)), vector.factor)
    return vector.to_linear(vector.modulus().max())


def compute_normalized_vector(
    model: nn.Module, space: Space, variables: Variables
) -> Inexact[np.ndarray, " state"]:
    """Return the amplitudes of a projected or bare `model` on the whole basis, with norm 1."""
    basis = _list_basis(space)
    compute_vector = functools.partial(_compute_scaled_vector, model, variables, basis)
    vector = np.asarray(wrappers.run_within_memory(compute_vector, model, variables, basis))
    return vector / np.sqrt(np.sum(abs(vector) ** 2))


@dataclasses.dataclass(frozen=True)
class SummingApply:
    """An apply function that projects the whole vector if that takes fewer passes than the batch would."""

    model: nn.Module
    space: Space

    def __call__(
        self, variables: Variables, x: Array, *args: Any, mutable: Any = False, **kwargs: Any
    ) -> Any:
        if args or kwargs or mutable:
            return self.model.apply(variables, x, *args, mutable=mutable, **kwargs)
        rows, passes = jnp.reshape(x, (-1, self.space.size)), wrappers.count_passes(self.model)
        log_psi = compute_log_amplitudes(
            self._compute_amplitudes, variables, rows, passes, self._deduplicate_rows
        )
        return log_psi.reshape(x.shape[:-1])

    def _compute_amplitudes(self, variables: Variables, x: Array) -> Amplitude:
        if len(x) == 1 or len(x) * wrappers.count_passes(self.model) <= self.space.hilbert.n_states:
            return wrappers.bind_network(self.model, variables)(x)
        vector = _compute_vector(self.model, variables, jnp.asarray(_list_basis(self.space), x.dtype))
        return _look_up_rows(self.space, vector, x)

    def _deduplicate_rows(self, x: Array) -> tuple[Array, Array] | None:
        representatives, class_index = find_gradient_classes(
            wrappers.get_plan(self.model, self.space).final_subspace
        )
        if len(representatives) >= len(x):
            return None
        return jnp.asarray(representatives, x.dtype), _look_up_rows(self.space, jnp.asarray(class_index), x)
