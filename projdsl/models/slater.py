"""Jastrow-Slater and its neural backflow (Luo and Clark, Phys. Rev. Lett. 122, 226401)."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Int8, Real

from projdsl.errors import ModelError
from projdsl.execution import get_execution_config
from projdsl.models import hops, jastrow
from projdsl.models.fermion_model import Cache, FermionModel, HopCache, Occupations
from projdsl.models.layers import (
    Corrections,
    count_preceding_particles,
    multiply_determinants,
    sum_determinants,
)
from projdsl.models.orbital_determinants import Backflow, compute_determinants, compute_neighbor_determinants
from projdsl.nn.determinant import SignedLog
from projdsl.nn.protocols import Changes, SignedAmplitudes, apply_changes

_MIN_SHARED_NEIGHBORS = 4  # fewer neighbors leave most SIMD lanes of the neighbor kernel empty


class _BackflowCache(NamedTuple):
    occupations: Occupations
    jastrow_cache: jastrow.JastrowCache
    preactivations: list[Inexact[Array, "batch unit"]]


class DeterminantModel(FermionModel):
    """A Jastrow factor times a sum of products of determinants."""

    @property
    def block_counts(self) -> tuple[int, ...]:
        """The number of particles in each of the determinants that one term multiplies."""
        return self.counts

    def _declare_parameters(self, term_count: int, orbital_count: int) -> tuple[Array, Array]:
        """Return the parameters v and φ, the latter as `[block, term, site, orbital]`."""
        mode_count, block_count, dtype = self.hilbert.size, len(self.block_counts), self.param_dtype
        couplings = self._declare_jastrow_parameters()
        shape = (block_count, term_count, mode_count // block_count, orbital_count)
        return couplings, self.param("orbitals", nn.initializers.normal(1.0), shape, dtype)

    def _split_blocks(self, n: Occupations) -> Int8[Array, "batch block site"]:
        return n.reshape(len(n), len(self.block_counts), self.phi.shape[2])

    def _compute_backflow(self, n: Occupations) -> list[Backflow]:
        """Return the inputs of each block's determinants. Without a perceptron they have no hidden units."""
        weights, preactivations = (
            jnp.zeros((*shape, 0), self.phi.dtype) for shape in (self.phi.shape, n.shape[:1])
        )
        return [Backflow(self.phi, weights, preactivations)] * len(self.block_counts)

    def _compute_terms(self, n: Occupations) -> SignedLog:
        """Return the terms of the sum, as `[batch, term]`."""
        occupations, inputs = self._split_blocks(n), self._compute_backflow(n)
        return multiply_determinants(
            [
                compute_determinants(block, count, occupations[:, block], inputs[block])
                for block, count in enumerate(self.block_counts)
                if count
            ]
        )

    def _compute_antisymmetric_part(self, n: Occupations) -> SignedLog:
        return sum_determinants(self._compute_terms(n))

    def compute_orbitals(self, n: Occupations) -> Inexact[Array, "batch block term site orbital"]:
        """Return the orbitals at all sites for the occupations `n`."""
        return jnp.broadcast_to(self.phi, (len(n), *self.phi.shape))


class JastrowSlater(DeterminantModel):
    """ψ(n) = J(n) det φ↑[n↑] det φ↓[n↓], where φ[n] keeps the rows of the occupied sites."""

    param_dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.couplings, self.phi = self._declare_parameters(1, max(self.counts))

    def _assemble_cache(self, n: Occupations, table: hops.HopTable) -> Cache:
        return HopCache(
            n,
            jastrow.create_jastrow_cache(self.couplings, self._encode_occupations(n)),
            hop_table=table,
            ranks=count_preceding_particles(self._split_blocks(n)).reshape(n.shape),
        )

    def create_cache(self, n: Real[Array, "batch mode"]) -> Cache:
        """Return the determinants at the occupations `n` and their ratios under every hop."""
        n = n.astype(np.int8)
        return self._assemble_cache(
            n, hops.create_hop_table(self.phi[:, 0], self.counts, self._split_blocks(n))
        )

    def evaluate_changes(self, cache: Cache, changes: Changes) -> SignedAmplitudes:
        """Return the amplitudes `[batch, neighbor]` after `changes`, from one cached ratio for each hop."""
        first, *others = found = hops.find_hops(changes, self.hilbert.size)
        exponents = jastrow.compute_changed_exponents(self.couplings, cache.jastrow_cache, changes)
        amplitudes = jastrow.apply_jastrow_factor(
            hops.evaluate_hops(cache.hop_table, cache.ranks, found), exponents
        )
        if not others:
            return amplitudes
        # Two hops of one spin need a 2×2 minor of the ratios, which cancels where ψ vanishes.
        site_count = self.hilbert.n_orbitals
        shares_spin = others[0].is_present & (first.source // site_count == others[0].source // site_count)
        return lax.cond(
            shares_spin.any(),
            lambda: FermionModel.evaluate_changes(self, cache, changes),
            lambda: amplitudes,
        )

    def update_cache(self, cache: Cache, changes: Changes) -> Cache:
        """Return the cache after `changes[batch, slot]`, with new ratios only for the spins that change."""
        n = apply_changes(cache.occupations, changes)
        is_stale = self._split_blocks(n != cache.occupations).any(-1)
        table = hops.update_hop_table(
            cache.hop_table, self.phi[:, 0], self.counts, self._split_blocks(n), is_stale
        )
        return self._assemble_cache(n, table)


class SlaterBackflow(DeterminantModel):
    """Jastrow-Slater with orbitals φ + a(n), where each spin has a perceptron a of its own.

    Attributes:
        width: Number of rectified units per spin in each hidden layer.
        depth: Number of hidden layers.
        determinants: Number of terms in the sum. They share the hidden layers.
        param_dtype: The dtype of the parameters.
        full: Whether each term is one determinant over all spins, with one perceptron of all the units.
        residual_depth: Number of normalized residual layers after the `depth` plain ones.
    """

    width: int = 64
    depth: int = 1
    determinants: int = 1
    param_dtype: DTypeLike = jnp.float32
    full: bool = dataclasses.field(default=False, kw_only=True)
    residual_depth: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        for name, minimum in (("width", 1), ("depth", 1), ("determinants", 1), ("residual_depth", 0)):
            if getattr(self, name) < minimum:
                raise ModelError(f"{name} must be at least {minimum}, not {getattr(self, name)}")
        super().__post_init__()

    @property
    def block_counts(self) -> tuple[int, ...]:
        """The number of particles in each of the determinants that one term multiplies."""
        return (sum(self.counts),) if self.full else self.counts

    @property
    def orbital_count(self) -> int:
        """The number of columns of φ."""
        return max(self.block_counts)

    def setup(self) -> None:
        self.couplings, self.phi = self._declare_parameters(self.determinants, self.orbital_count)
        width = self.width * len(self.counts) // len(self.block_counts)
        self.backflow = self._create_corrections(self.phi.shape, width)

    def _create_corrections(self, shape: tuple[int, ...], width: int) -> Corrections:
        return Corrections(shape, self.hilbert.size, width, self.depth, self.residual_depth, self.param_dtype)

    def _compute_backflow(self, n: Occupations) -> list[Backflow]:
        preactivations = self.backflow.compute_preactivations(self._encode_occupations(n))
        return [Backflow(self.phi, self.backflow.output_weights, values) for values in preactivations]

    def compute_orbitals(self, n: Occupations) -> Inexact[Array, "batch block term site orbital"]:
        """Return the orbitals at all sites for the occupations `n`."""
        return self.phi + jnp.stack(self.backflow(self._encode_occupations(n)), axis=1)

    def create_cache(self, n: Real[Array, "batch mode"]) -> Cache:
        """Return the hidden layer before rectification and the Jastrow exponent at the occupations `n`."""
        x = self._encode_occupations(n)
        jastrow_cache = jastrow.create_jastrow_cache(self.couplings, x)
        return _BackflowCache(n.astype(np.int8), jastrow_cache, self.backflow.compute_preactivations(x))

    def evaluate_changes(self, cache: Cache, changes: Changes) -> SignedAmplitudes:
        """Return the amplitudes `[batch, neighbor]` after `changes`, with one SIMD lane per neighbor."""
        has_many_neighbors = changes.modes.shape[1] >= _MIN_SHARED_NEIGHBORS
        if not has_many_neighbors or not get_execution_config().use_cpu_kernels:
            return super().evaluate_changes(cache, changes)
        occupations, factors = self._split_blocks(cache.occupations), []
        preactivations, slopes = cache.preactivations, 2 * self.backflow.layers[0][0].mT
        if self.depth + self.residual_depth > 1:
            # The last layer is not linear in the changes, so the kernel gets its value at each neighbor.
            neighbors = apply_changes(cache.occupations[:, None], changes)
            rows = self.backflow.compute_preactivations(
                self._encode_occupations(lax.collapse(neighbors, 0, 2))
            )
            preactivations = [values.reshape(*neighbors.shape[:2], values.shape[-1]) for values in rows]
            slopes = jnp.zeros_like(slopes)
        for block, count in enumerate(self.block_counts):
            if count:
                inputs = Backflow(self.phi, self.backflow.output_weights, preactivations[block])
                factors.append(
                    compute_neighbor_determinants(
                        block, count, occupations[:, block], inputs, slopes[block], changes
                    )
                )
        exponents = jastrow.compute_changed_exponents(self.couplings, cache.jastrow_cache, changes)
        return jastrow.apply_jastrow_factor(sum_determinants(multiply_determinants(factors)), exponents)
