"""The base class of the fermionic models: the Jastrow factor, and both fast-path protocols."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Int, Int8, PyTree, Real

from projdsl.errors import ModelError
from projdsl.models import hops, jastrow
from projdsl.nn.determinant import SignedLog
from projdsl.nn.protocols import Changes, SignedAmplitudes, apply_changes

type Occupations = Int8[Array, "batch mode"]
type Cache = PyTree[Array]

_JASTROW_SCALE = 0.1  # initial couplings have this standard deviation, divided by the mode count


class _PlainCache(NamedTuple):
    occupations: Occupations


class HopCache(NamedTuple):
    """The cache of a model whose ratios under single hops are tabulated."""

    occupations: Occupations
    jastrow_cache: jastrow.JastrowCache
    hop_table: hops.HopTable
    ranks: Int[Array, "batch mode"]


class FermionModel(nn.Module):
    """A Jastrow factor exp(-½ xᵀ v x), with x = 2n - 1, times an antisymmetric function.

    It implements `SignedModel` and `IncrementalModel`.

    Raises:
        ModelError: If `hilbert` is not a fermionic space with fixed particle numbers.
    """

    hilbert: nk.hilbert.SpinOrbitalFermions

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.hilbert, nk.hilbert.SpinOrbitalFermions):
            raise ModelError(f"{name} is for fermions, not {self.hilbert}", None, "Use rbm or mlp.")
        if None in self.counts or not any(self.counts):
            raise ModelError(
                f"{name} needs a fixed number of particles of each spin, and at least one in all",
                None,
                "Use a space such as fermions(7, 7): in NetKet, n_fermions_per_spin=(7, 7).",
            )
        super().__post_init__()

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of particles of each spin, in NetKet's order: down first."""
        return tuple(self.hilbert.n_fermions_per_spin)

    @property
    def max_changed_modes(self) -> int:
        """The number of modes that two hops change."""
        return hops.MAX_SLOT_COUNT

    def _declare_jastrow_parameters(self) -> jastrow.Couplings:
        """Return the parameter v, which `setup` must store as `couplings`."""
        initializer = nn.initializers.normal(_JASTROW_SCALE / self.hilbert.size)
        return self.param("jastrow", initializer, (self.hilbert.size,) * 2, self.param_dtype)

    def _compute_antisymmetric_part(self, n: Occupations) -> SignedLog:
        raise NotImplementedError

    def _encode_occupations(self, n: Occupations) -> Real[Array, "batch mode"]:
        return 2 * n.astype(jnp.finfo(self.couplings.dtype).dtype) - 1

    def signed(self, n: Real[Array, "*batch mode"]) -> SignedAmplitudes:
        """Return log |ψ| and ψ/|ψ| at the occupations `n`. Both are real if the parameters are."""
        if n.shape[-1] != self.hilbert.size:
            raise ModelError(f"configurations must have {self.hilbert.size} modes, not shape {n.shape}")
        occupations = jnp.asarray(n).reshape(-1, n.shape[-1]).astype(np.int8)
        exponent = jastrow.compute_exponent(self.couplings, self._encode_occupations(occupations))
        logabs, sign = jastrow.apply_jastrow_factor(self._compute_antisymmetric_part(occupations), exponent)
        return logabs.reshape(n.shape[:-1]), sign.reshape(n.shape[:-1])

    def __call__(self, n: Real[Array, "*batch mode"]) -> Complex[Array, "*batch"]:
        """Return the complex log ψ at the occupations `n`."""
        logabs, sign = self.signed(n)
        phase = jnp.angle(sign) if jnp.iscomplexobj(sign) else jnp.where(sign < 0, jnp.pi, 0)
        return lax.complex(logabs, phase.astype(logabs.dtype))

    def create_cache(self, n: Real[Array, "batch mode"]) -> Cache:
        """Return the intermediate results at the occupations `n`."""
        return _PlainCache(n.astype(np.int8))

    def evaluate_changes(self, cache: Cache, changes: Changes) -> SignedAmplitudes:
        """Return the amplitudes `[batch, neighbor]` after `changes`, here by a full pass for each."""
        return self.signed(apply_changes(cache.occupations[:, None], changes))

    def update_cache(self, cache: Cache, changes: Changes) -> Cache:
        """Return the cache after `changes[batch, slot]`. Recomputing it accumulates no rounding error."""
        return self.create_cache(apply_changes(cache.occupations, changes))
