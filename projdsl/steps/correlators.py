"""Trainable positive factors that are invariant under the symmetries of their input."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, ArrayLike, Float, Int

from projdsl.nn.amplitude import Amplitude, Network
from projdsl.nn.transforms import Configurations, NetworkStep, StepContext
from projdsl.plan.steps import Outcome
from projdsl.plan.subspace import Subspace
from projdsl.steps.spin_projector import SpinRestriction
from projdsl.symmetry.space import Array as AnyArray


def _multiply_by_exponential(amplitude: Amplitude, exponent: Float[Array, " batch"]) -> Amplitude:
    return amplitude._replace(log=amplitude.log + exponent.astype(amplitude.real_dtype))


def _count_double_occupancies(levels: AnyArray) -> AnyArray:
    site_count = levels.shape[-1] // 2
    return (levels[..., :site_count] * levels[..., site_count:]).sum(axis=-1)


@dataclass(frozen=True, eq=False, repr=False)
class Gutzwiller(NetworkStep):
    """Multiplies ψ by exp(−g Σ n↑ n↓). The parameter `g` starts at `initial_g`."""

    initial_g: float

    symbol, definition = "J", "= exp(−g Σ n↑ n↓)"
    passes = 1
    is_diagonal = True

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        probes = subspace.kept_configurations
        images = subspace.sector.generators.compute_images(probes)
        if (_count_double_occupancies(images) == _count_double_occupancies(probes)[:, None]).all():
            return Outcome(subspace)
        cause = "A symmetry before it changes the number of doubly occupied sites. Put gutzwiller first."
        return Outcome(subspace.remove_symmetries(), True, cause)

    def describe(self) -> str:
        return f"a Gutzwiller factor, with a parameter g that starts at {self.initial_g:g}"

    def initialize_parameters(self, subspace: Subspace) -> Mapping[str, ArrayLike]:
        return {"g": np.array(self.initial_g, float)}

    def transform_amplitudes(self, inner: Network, x: Configurations, context: StepContext) -> Amplitude:
        count = _count_double_occupancies(context.space.to_levels(x))
        return _multiply_by_exponential(inner(x), -context.parameters["g"] * count)


class PairOrbits(NamedTuple):
    """The invariant symmetric Jastrow matrices: v_ij = signs[i, j] · v[indices[i, j]]."""

    indices: Int[np.ndarray, "mode mode"]
    signs: Int[np.ndarray, "mode mode"]
    """Zero for pairs whose term is constant, or is negated by a symmetry."""
    orbit_count: int
    origins: Float[np.ndarray, " mode"]
    """The value from which s_i is measured: 0, or the centre of its range if a symmetry flips modes."""


def _label_signed_pairs(subspace: Subspace) -> tuple[np.ndarray, np.ndarray]:
    """Return the orbit of each product +s_i s_j, and of each −s_i s_j, as the index of its first member."""
    size, generators = subspace.space.size, subspace.sector.generators
    # A node is a pair with a sign, and each map that must preserve the matrix gives one edge from it.
    first, second, is_negated = np.indices((size, size, 2), np.int32).reshape(3, -1)
    images = [(second, first, is_negated)]
    flips = np.zeros(generators.perm.shape, bool) if generators.flip is None else generators.flip
    for permutation, flip in zip(generators.perm, flips, strict=True):
        images.append((permutation[first], permutation[second], is_negated ^ flip[first] ^ flip[second]))
    if subspace.space.fermionic and _has_spin_restriction(subspace):
        images.append(((first + size // 2) % size, second, is_negated))
    targets = np.concatenate([np.ravel_multi_index(image, (size, size, 2)) for image in images])
    sources = np.tile(np.arange(len(first)), len(images))
    graph = scipy.sparse.coo_array((np.ones(len(targets), bool), (sources, targets)))
    components = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    labels = np.unique(components, return_index=True)[1][components].reshape(size, size, 2)
    return labels[..., 0], labels[..., 1]


@lru_cache(maxsize=16)
def find_pair_orbits(subspace: Subspace) -> PairOrbits:
    """Partition the pairs of modes into orbits of the group, numbered in the order of their first pairs.

    After `total_spin` on fermions, pairs that differ only in their spins also share an orbit.
    """
    space = subspace.space
    positive, negative = _label_signed_pairs(subspace)
    flips = subspace.sector.generators.flip
    origins = np.full(space.size, space.value_top / 2 if flips is not None and flips.any() else 0.0)
    has_constant_square = (space.tops == 1) & (origins == space.value_top / 2)
    signs = np.sign(negative - positive) * ~np.diag(has_constant_square)
    orbits, used_indices = np.unique(np.minimum(positive, negative)[signs != 0], return_inverse=True)
    indices = np.zeros(signs.shape, np.int32)
    indices[signs != 0] = used_indices
    return PairOrbits(indices, signs, len(orbits), origins)


def _has_spin_restriction(subspace: Subspace) -> bool:
    return any(isinstance(restriction, SpinRestriction) for restriction in subspace.restrictions)


@dataclass(frozen=True, eq=False, repr=False)
class Jastrow(NetworkStep):
    """Multiplies ψ by exp(Σ v_ij s_i s_j), with one parameter for each orbit of pairs of modes."""

    symbol, definition = "J", "= exp(Σ v_ij s_i s_j)"
    passes = 1
    is_diagonal = True

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        if subspace.space.fermionic or not _has_spin_restriction(subspace):
            return Outcome(subspace)
        cause = "A factor in Sz_i Sz_j does not commute with S². Put jastrow before total_spin."
        return Outcome(subspace.unrestricted, True, cause)

    def describe(self) -> str:
        return "a Jastrow factor, with parameters that start at 0 and are shared over the group's orbits"

    def initialize_parameters(self, subspace: Subspace) -> Mapping[str, ArrayLike]:
        return {"v": np.zeros(max(1, find_pair_orbits(subspace).orbit_count))}

    def transform_amplitudes(self, inner: Network, x: Configurations, context: StepContext) -> Amplitude:
        orbits, v = find_pair_orbits(context.input_subspace), context.parameters["v"]
        matrix = v[orbits.indices] * orbits.signs.astype(v.dtype)
        s = x.astype(v.dtype) - orbits.origins.astype(v.dtype)
        return _multiply_by_exponential(
            inner(x), jnp.sum(jnp.matmul(s, matrix, precision="highest") * s, axis=1)
        )
