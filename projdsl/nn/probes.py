"""Probe configurations, and what a network's values on them show about its symmetries."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jaxtyping import Array
from netket.models import equivariant
from numpy.typing import DTypeLike

from projdsl.errors import ModelError
from projdsl.nn import orbits, wrappers
from projdsl.nn.tiles import replicate_array
from projdsl.nn.variables import Variables
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Assume, Average
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.action import Action
from projdsl.symmetry.characters import round_to_root_of_unity
from projdsl.symmetry.group import Group
from projdsl.symmetry.sector import Sector
from projdsl.symmetry.space import Space

_PROBE_COUNT = 16
_NOISE_SCALE = 0.3


def convert_to_inputs(
    space: Space, levels: np.ndarray, count: int | None = None, dtype: DTypeLike | None = None
) -> np.ndarray:
    """Return `levels` as NetKet's local values, repeated or truncated to `count` rows."""
    rows = levels if count is None else levels[np.arange(count) % len(levels)]
    return space.to_values(rows).astype(dtype or space.dtype)


@functools.lru_cache(maxsize=16)
def estimate_support(plan: Plan) -> Subspace:
    """Return the subspace of `plan`'s output, assuming that its opaque steps preserve zeros."""
    if not any(step.is_opaque for step in plan.steps):
        return plan.final_subspace
    subspace = Plan(plan.space, tuple(step for step in plan.steps if not step.is_opaque)).final_subspace
    return subspace if len(subspace.support_probes) else plan.final_subspace


def find_valid_starts(plan: Plan, count: int | None = None, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return `count` configurations at which no step of `plan` forces a zero amplitude."""
    return convert_to_inputs(plan.space, estimate_support(plan).support_probes, count, dtype)


def _randomise_parameters(variables: Variables) -> Variables:
    """Add seeded noise to the parameters, which may be arrays or `ShapeDtypeStruct`s."""
    rng = np.random.default_rng(0)

    def add_noise(leaf: Array | jax.ShapeDtypeStruct) -> Array | jax.ShapeDtypeStruct:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        noise = rng.normal(size=(*leaf.shape, 2)) @ ([1, 1j] if jnp.iscomplexobj(leaf) else [1, 0])
        mean = 0 if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
        return (mean + _NOISE_SCALE * noise / max(leaf.size, 1) ** 0.25).astype(leaf.dtype)

    return {**variables, "params": jax.tree.map(add_noise, variables.get("params", {}))}


def _get_tolerance(dtype: DTypeLike) -> float:
    return 10 * float(jnp.finfo(dtype).eps) ** 0.5


class ModelSymmetries(NamedTuple):
    """The site permutations that a model class builds in, and whether it has the global spin flip too."""

    permutations: np.ndarray
    has_spin_flip: bool


@functools.singledispatch
def get_model_symmetries(model: nn.Module) -> ModelSymmetries | None:
    """Return the symmetries that a registered model class has for all parameters, otherwise None."""
    return None


@get_model_symmetries.register(nk.models.RBMSymm)
@get_model_symmetries.register(equivariant.GCNN_FFT)
@get_model_symmetries.register(equivariant.GCNN_Irrep)
def _get_lattice_symmetries(model: nn.Module) -> ModelSymmetries:
    return ModelSymmetries(np.asarray(model.symmetries), has_spin_flip=False)


@get_model_symmetries.register(equivariant.GCNN_Parity_FFT)
@get_model_symmetries.register(equivariant.GCNN_Parity_Irrep)
def _get_parity_symmetries(model: nn.Module) -> ModelSymmetries:
    return ModelSymmetries(np.asarray(model.symmetries), has_spin_flip=True)


def detect_network_sector(model: nn.Module, space: Space, step: Average) -> Sector | None:
    """Return the sector of the subgroup of `step` that `model` is in by construction, or None."""
    symmetries, elements = get_model_symmetries(model), step.sector.group.elements
    if symmetries is None or symmetries.permutations.shape[1] != space.size or elements.fermionic:
        return None
    is_shared = np.isin(Action.create(elements.perm).keys, Action.create(symmetries.permutations).keys)
    is_shared &= ~elements.has_angles
    if elements.flip is not None:
        is_shared &= ~elements.flip.any(axis=1) | (elements.flip.all(axis=1) & symmetries.has_spin_flip)
    group = Group.generate_from_elements(elements[is_shared])
    return None if len(group) == 1 else _measure_sector(model, space, group)


def _measure_sector(model: nn.Module, space: Space, group: Group) -> Sector | None:
    """Measure the generators' eigenvalues at random parameters, so that no convention is assumed."""
    generators = group.elements[group.generators]
    levels = space.sample_uniform(np.random.default_rng(0), _PROBE_COUNT)
    with_images = np.concatenate([levels[:, None], generators.compute_images(levels)], axis=1)
    x = convert_to_inputs(space, with_images.reshape(-1, space.size))
    variables = _randomise_parameters(jax.eval_shape(model.init, jax.random.key(0), x))
    log_psi = np.asarray(jax.jit(model.apply)(variables, x)).reshape(_PROBE_COUNT, -1)
    psi = np.exp(log_psi - np.nanmax(log_psi.real, axis=1, keepdims=True))
    before, after = np.nan_to_num(psi[:, :1] * generators.compute_phases(levels)), np.nan_to_num(psi[:, 1:])
    eigenvalues = round_to_root_of_unity((after.conj() * before).sum(axis=0), len(group))
    sector = Sector.from_eigenvalues(generators, eigenvalues)
    if sector.is_null:
        return None
    # At a zero that the network's symmetry forces, its value is rounding noise.
    is_nonzero = sector.compute_diagonal(levels) > 0
    is_consistent = abs(before - eigenvalues * after).max(axis=1) < _get_tolerance(log_psi.dtype)
    return sector if is_nonzero.any() and is_consistent[is_nonzero].all() else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute_sum_and_terms(
    step: Average, model: nn.Module, variables: Variables, x: Array
) -> tuple[Array, Array]:
    """Return log (Pψ)(x), and log |ψ| at each image of x, where `step` is P and `model` is ψ."""
    total, terms = orbits.compute_average(step, wrappers.bind_network(model, variables), x, keep_terms=True)
    assert terms is not None
    return replicate_array((total.to_log(), terms.modulus()))


def check_assumptions(model: nn.Module, variables: Variables, plan: Plan) -> None:
    """Verify each `assume` stage of a projected model at randomised parameters.

    Raises:
        ModelError: If the input of such a stage is not in the declared sector.
    """
    for wrapper, base_variables in wrappers.iterate_levels(model, _randomise_parameters(variables)):
        step = wrapper.step
        if not isinstance(step, Assume):
            continue
        probes = plan.trace[wrapper.plan.depth - 1].subspace.support_probes
        x = convert_to_inputs(plan.space, probes, _PROBE_COUNT)
        projected, terms = compute_sum_and_terms(
            Average(step.sector, "", ""), wrapper.base, base_variables, x
        )
        unprojected = replicate_array(jax.jit(wrapper.base.apply)(base_variables, x))
        scale = np.maximum(np.max(terms, axis=1), np.real(unprojected))
        error = abs(np.exp(projected - scale) - np.exp(unprojected - scale)).max()
        if not error < _get_tolerance(terms.dtype):
            raise ModelError(
                f"the network is not in the sector that {step.text} declares",
                step.span,
                f"With random parameters, projecting on it changes amplitudes by {error:.2g} of their size.",
                "A symmetry that only the present parameters have does not survive training, and a"
                " network that ignores fermion or edge signs has none. Write the stages without assume.",
            )
