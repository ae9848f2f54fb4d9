"""A Jastrow factor times the Pfaffian of a pair matrix."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Inexact, Real

from projdsl.execution import get_execution_config
from projdsl.models import hops, jastrow
from projdsl.models.fermion_model import Cache, FermionModel, HopCache, Occupations
from projdsl.models.layers import count_preceding_particles, select_occupied_rows
from projdsl.nn.determinant import SignedLog, convert_to_signed_log, multiply_matrices
from projdsl.nn.kernels import pair_ratios, simd, skew_elimination
from projdsl.nn.kernels.ffi import Buffer, call_kernel
from projdsl.nn.pfaffian import invert_skew_matrices, slogpf
from projdsl.nn.protocols import Changes, SignedAmplitudes

type _PairMatrix = Inexact[Array, "mode mode"]


class JastrowPfaffian(FermionModel):
    """ψ(n) = J(n) Pf F[n, n], where F = P - Pᵀ keeps the rows and columns of the occupied modes.

    P is the parameter `pair_matrix`. With an odd number of particles it has one more mode, which is the
    last and is always occupied.
    """

    param_dtype: DTypeLike = jnp.float32

    @property
    def matrix_size(self) -> int:
        """The number of rows of F[n, n]."""
        return sum(self.counts) + sum(self.counts) % 2

    def setup(self) -> None:
        self.couplings = self._declare_jastrow_parameters()
        shape = (self.hilbert.size + sum(self.counts) % 2,) * 2
        self.pair_matrix = self.param("pair_matrix", nn.initializers.normal(1.0), shape, self.param_dtype)

    def _prepare_inputs(self, n: Occupations) -> tuple[Occupations, _PairMatrix]:
        """Return the occupations with the additional mode, if there is one, and F."""
        matrix = self.pair_matrix.astype(jnp.promote_types(self.pair_matrix.dtype, np.float32))
        return jnp.pad(n, [(0, 0), (0, len(matrix) - n.shape[1])], constant_values=1), matrix - matrix.T

    def _compute_antisymmetric_part(self, n: Occupations) -> SignedLog:
        compute = _compute_with_kernel if get_execution_config().use_cpu_kernels else _compute_with_gather
        return compute(self.matrix_size, *self._prepare_inputs(n))

    def create_cache(self, n: Real[Array, "batch mode"]) -> Cache:
        """Return the Pfaffians at the occupations `n` and their ratios under every hop."""
        n = n.astype(np.int8)
        create_table = _run_kernel if get_execution_config().use_cpu_kernels else _create_table_with_inverses
        return HopCache(
            n,
            jastrow.create_jastrow_cache(self.couplings, self._encode_occupations(n)),
            hop_table=create_table(self.matrix_size, *self._prepare_inputs(n)),
            ranks=count_preceding_particles(n),
        )

    def evaluate_changes(self, cache: Cache, changes: Changes) -> SignedAmplitudes:
        """Return the amplitudes `[batch, neighbor]` after `changes`, from one cached ratio for each."""
        first, *others = hops.find_hops(changes, self.hilbert.size)
        exponents = jastrow.compute_changed_exponents(self.couplings, cache.jastrow_cache, changes)
        amplitudes = jastrow.apply_jastrow_factor(
            hops.evaluate_hops(cache.hop_table, cache.ranks, [first]), exponents
        )
        if not others:
            return amplitudes
        # Two hops need products of the ratios, which cancel where ψ vanishes.
        return lax.cond(
            others[0].is_present.any(),
            lambda: FermionModel.evaluate_changes(self, cache, changes),
            lambda: amplitudes,
        )


def _compute_with_gather(size: int, n: Occupations, pairs: _PairMatrix) -> SignedLog:
    return slogpf(select_occupied_rows(select_occupied_rows(pairs.T, n, size).mT, n, size))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_with_kernel(size: int, n: Occupations, pairs: _PairMatrix) -> SignedLog:
    table = _run_kernel(size, n, pairs, needs_ratios=False)
    return convert_to_signed_log(table.mantissas[:, 0], table.exponents[:, 0])


@_compute_with_kernel.defjvp
def _differentiate_pfaffians(size: int, primals: tuple, tangents: tuple) -> tuple[SignedLog, SignedLog]:
    return jax.jvp(functools.partial(_compute_with_gather, size, primals[0]), primals[1:], tangents[1:])


def _run_kernel(size: int, n: Occupations, pairs: _PairMatrix, *, needs_ratios: bool = True) -> hops.HopTable:
    dtype, mode_count, lane_count = pairs.dtype, len(pairs), simd.get_lane_count(pairs.dtype)
    stride = (size + -size % lane_count) * needs_ratios
    results = call_kernel(
        pair_ratios.compute_pair_ratios,
        [n],
        [pairs],
        outputs=[Buffer((mode_count, stride), dtype), Buffer((), dtype), Buffer((), np.finfo(dtype).dtype)],
        scratch=[
            Buffer((lane_count + 1, mode_count), np.int32),
            Buffer((size, stride), dtype),
            simd.create_vector_buffer(size * (size + skew_elimination.SPARE_COLUMNS), dtype),
        ],
    )
    return hops.HopTable(*(array[:, None] for array in results))


def _create_table_with_inverses(size: int, n: Occupations, pairs: _PairMatrix) -> hops.HopTable:
    columns = select_occupied_rows(pairs.T, n, size).mT
    pfaffian, inverse = invert_skew_matrices(select_occupied_rows(columns, n, size))
    results = multiply_matrices(columns, inverse), pfaffian.sign, pfaffian.logabsdet / math.log(2)
    return hops.HopTable(*(array[:, None] for array in results))
