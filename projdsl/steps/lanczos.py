"""One Lanczos step, ψ → (1 + αH)ψ."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Inexact, Real

from projdsl.nn.amplitude import Amplitude, Network, compute_weighted_sum
from projdsl.nn.transforms import Configurations, NetworkStep, StepContext
from projdsl.plan.hamiltonian import find_noncommuting_symmetry
from projdsl.plan.steps import Outcome
from projdsl.plan.subspace import Subspace
from projdsl.steps.neighbour_sums import evaluate_neighbours, map_in_neighbour_tiles, remove_symmetry_zeros

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator
    from netket.vqs import VariationalState


@dataclass(frozen=True, eq=False, repr=False)
class Lanczos(NetworkStep):
    """Maps ψ to (1 + αH)ψ, with H restricted to the masks of the input.

    Attributes:
        hamiltonian: The Hermitian operator H.
        initial_alpha: The initial value of the parameter `alpha`. If None, it is 0 until `project` fits it.
    """

    hamiltonian: "DiscreteOperator"
    initial_alpha: float | None
    _conflicts: dict[Hashable, str | None] = field(default_factory=dict, init=False)

    symbol, definition = "L", "= 1 + αH"
    deduplicates_inputs = refines_input = True

    @cached_property
    def passes(self) -> int:
        with jax.ensure_compile_time_eval():
            return 1 + int(self._row_operator.max_conn_size)

    @cached_property
    def _row_operator(self) -> "DiscreteOperator":
        """The Hamiltonian as a JAX operator, if it has such a form."""
        convert = getattr(self.hamiltonian, "to_jax_operator", None)
        try:
            return self.hamiltonian if convert is None else convert()
        except NotImplementedError:
            return self.hamiltonian

    def get_content(self) -> Hashable:
        return id(self.hamiltonian), self.initial_alpha

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        # Every truncation of a plan traces its subspaces again, possibly inside `jit`.
        key = subspace.sector.fingerprint, subspace.masks, tuple(r.key for r in subspace.restrictions)
        if key not in self._conflicts:
            with jax.ensure_compile_time_eval():
                self._conflicts[key] = self._find_conflict(subspace)
        cause = self._conflicts[key]
        return Outcome(subspace.remove_symmetries(), True, cause) if cause else Outcome(subspace)

    def _find_conflict(self, subspace: Subspace) -> str | None:
        probes, generators = subspace.kept_configurations, subspace.sector.generators
        if not len(probes):
            return None
        if len(generators):
            index = find_noncommuting_symmetry(self.hamiltonian, generators, probes, subspace.satisfies_masks)
            if index is not None:
                return "The group before it is not a symmetry of the Hamiltonian, so Hψ leaves the sector."
        conflicts = (r.find_hamiltonian_conflict(subspace, self.hamiltonian) for r in subspace.restrictions)
        return next(filter(None, conflicts), None)

    def describe(self) -> str:
        start = (
            "project sets to the optimum"
            if self.initial_alpha is None
            else f"starts at {self.initial_alpha:g}"
        )
        return f"a Lanczos step in at most {self.passes:,} terms, with a parameter alpha that {start}"

    def initialize_parameters(self, subspace: Subspace) -> Mapping[str, ArrayLike]:
        return {"alpha": np.array(self.initial_alpha or 0.0, float)}

    def fit_parameters(self, state: "VariationalState", depth: int) -> None:
        if self.initial_alpha is None:
            from projdsl.exact.lanczos_fit import fit_alpha

            fit_alpha(state, depth)

    def _read_rows(
        self, x: Configurations
    ) -> tuple[Real[Array, "batch term mode"], Inexact[Array, "batch term"]]:
        import netket as nk

        width, operator = self.passes - 1, self._row_operator
        if isinstance(operator, nk.operator.DiscreteJaxOperator):
            connected, elements = operator.get_conn_padded(x)
        else:
            dtype = jax.dtypes.canonicalize_dtype(operator.dtype)

            def read_on_host(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                connected, elements = map(np.asarray, operator.get_conn_padded(np.asarray(x)))
                padding = (*[(0, 0)] * (x.ndim - 1), (0, width - elements.shape[-1]))
                return np.pad(connected, (*padding, (0, 0))).astype(x.dtype), np.pad(
                    elements, padding
                ).astype(dtype)

            shapes = (
                jax.ShapeDtypeStruct((len(x), width, x.shape[1]), x.dtype),
                jax.ShapeDtypeStruct((len(x), width), dtype),
            )
            connected, elements = jax.pure_callback(read_on_host, shapes, x, vmap_method="expand_dims")
        is_ket_action = getattr(self.hamiltonian, "is_ket_action", False)
        return connected.astype(x.dtype), elements.conj() if is_ket_action else elements

    def transform_amplitudes(self, inner: Network, x: Configurations, context: StepContext) -> Amplitude:
        subspace, space = context.input_subspace, context.space

        def transform_tile(x: Configurations) -> Amplitude:
            connected, elements = self._read_rows(x)
            is_diagonal = (connected == x[:, None]).all(axis=2)
            diagonal = jnp.where(is_diagonal, elements, 0).sum(axis=1, keepdims=True)
            neighbours = jnp.concatenate([x[:, None], connected], axis=1)
            elements = jnp.concatenate([diagonal, jnp.where(is_diagonal, 0, elements)], axis=1)
            levels = space.to_levels(neighbours).reshape(-1, space.size)
            is_kept = space.contains(levels)
            for mask in subspace.masks:
                is_kept &= mask.is_satisfied(levels)
            is_kept = is_kept.reshape(elements.shape)
            is_centre = jnp.arange(elements.shape[1]) == 0
            is_needed = is_kept & is_kept[:, :1] & (is_centre | (elements != 0))
            neighbours = jnp.where(is_needed[..., None], neighbours, x[:, None])
            terms = evaluate_neighbours(inner, neighbours, is_needed, context)
            total = compute_weighted_sum(
                terms, is_centre + context.parameters["alpha"] * elements, positive=False
            )
            return jax.tree.map(lambda part: part[:, 0], total)

        return remove_symmetry_zeros(map_in_neighbour_tiles(transform_tile, x, context), x, context)
