"""Which configurations a sampler's rule can reach, from the proposals that it makes.

Every observed proposal is an edge of the chain's transition graph. If the observed edges connect a listed
support, that is a proof of irreducibility, for any rule.
"""

import functools
from dataclasses import dataclass
from functools import cached_property

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt64
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from projdsl.nn.probes import convert_to_inputs
from projdsl.nn.protocols import apply_changes
from projdsl.nn.tiles import replicate_array
from projdsl.nn.variables import Variables
from projdsl.plan.subspace import Subspace
from projdsl.sampling.moves import (
    STEP_WORD_COUNT,
    Configurations,
    SparseRule,
    StepBits,
    convert_to_sparse_rule,
)
from projdsl.symmetry.space import Space

type Levels = Int[np.ndarray, "configuration mode"]

TRIAL_COUNT = 8192
"""The number of proposals in one batch."""
_MAX_LISTED_COUNT = 2**17
_MAX_LISTED_ENTRIES = 2**22
_MAX_LISTED_IMAGES = 2**24
_PROPOSALS_PER_CONFIGURATION = 32
_MIN_BATCH_COUNT = 16
_MAX_RANK_TEST_MODES = 512


@functools.lru_cache(maxsize=4)
def list_space(space: Space) -> Levels | None:
    """Return every configuration of `space`, or None if there are too many for a connectivity proof."""
    return space.list_configurations(min(_MAX_LISTED_COUNT, _MAX_LISTED_ENTRIES // space.size))


@dataclass(frozen=True, eq=False)
class RuleProbe:
    """Runs the rule of `sampler` from configurations of `subspace`, without evaluating the model."""

    sampler: nk.sampler.MetropolisSampler
    model: nn.Module
    variables: Variables
    subspace: Subspace

    @cached_property
    def trial_moves(self) -> tuple[Levels, Levels]:
        """Allowed configurations, and the proposal from each. A rejected proposal equals its origin."""
        kept = np.random.default_rng(0).permutation(self.subspace.kept_configurations)
        origins = kept[np.arange(TRIAL_COUNT) % len(kept)]
        return origins, self._draw_proposals(origins, 0)

    @cached_property
    def is_move(self) -> Bool[np.ndarray, " trial"]:
        """Whether each trial proposal differs from its origin."""
        origins, proposals = self.trial_moves
        return (origins != proposals).any(axis=1)

    @cached_property
    def leaves_space(self) -> bool:
        """Whether any trial proposal lies outside the Hilbert space."""
        return not self.subspace.space.contains(self.trial_moves[1]).all()

    @cached_property
    def can_move(self) -> bool:
        """Whether a trial move ends on an allowed configuration, or there is only one such configuration."""
        origins, proposals = self.trial_moves
        inside = proposals[self.is_move & self.subspace.space.contains(proposals)]
        is_allowed = len(inside) > 0 and self.subspace.satisfies_masks(inside).any()
        return bool(is_allowed or (origins == origins[0]).all())

    @cached_property
    def has_extra_conservation_law(self) -> bool:
        """Whether the trial moves conserve a sum of levels or of squares that the subspace does not fix."""
        if self.subspace.space.size > _MAX_RANK_TEST_MODES:
            return False
        origins, proposals = (np.column_stack([x, (x**2).sum(axis=1)]) for x in self.trial_moves)
        differences = (proposals - origins).astype(float), (origins - origins[0]).astype(float)
        move_rank, space_rank = (np.linalg.matrix_rank(d.T @ d, hermitian=True) for d in differences)
        return bool(move_rank < space_rank)

    @cached_property
    def allowed_configurations(self) -> Levels | None:
        """Every configuration that satisfies the masks, or None if the space cannot be listed."""
        levels = list_space(self.subspace.space)
        return None if levels is None else levels[self.subspace.satisfies_masks(levels)]

    def count_components(self, *, with_symmetries: bool) -> int | None:
        """Count the parts of the support that no observed proposal links.

        Args:
            with_symmetries: Whether the sampler also applies the elements of a one-dimensional sector.

        Returns:
            An upper bound on the number of components, or None if the space cannot be listed.
        """
        support, sector = self.allowed_configurations, self.subspace.sector
        if support is None:
            return None
        if not sector.terms.positive and len(support) * len(sector.terms) <= _MAX_LISTED_IMAGES:
            support = support[sector.compute_diagonal(support) > 0]
        if len(support) <= 1:
            return 1
        components = _ComponentTracker(support)
        if with_symmetries and sector.one_dimensional:
            for index in range(len(sector.generators)):
                images = sector.generators[index].compute_images(support)[:, 0]
                components.add_edges(np.arange(len(support)), images)
        batch_count = max(_MIN_BATCH_COUNT, _PROPOSALS_PER_CONFIGURATION * len(support) // TRIAL_COUNT)
        rng = np.random.default_rng(0)
        for seed in range(batch_count):
            if components.count == 1:
                break
            # Edges are symmetric, so it suffices to start outside the largest component.
            indices = np.resize(rng.permutation(components.list_minority_indices()), TRIAL_COUNT)
            components.add_edges(indices, self._draw_proposals(support[indices], seed))
        return components.count

    @cached_property
    def _sampler_state(self) -> nk.sampler.SamplerState:
        return self.sampler.init_state(self.model, self.variables, seed=0)

    def _draw_proposals(self, origins: Levels, seed: int) -> Levels:
        space, sampler = self.subspace.space, self.sampler
        if (rule := convert_to_sparse_rule(sampler.rule, space)) is not None:
            x = convert_to_inputs(space, origins, dtype=sampler.dtype)
            bits = np.random.default_rng(seed).integers(
                2**32, size=(len(x), STEP_WORD_COUNT), dtype=np.uint32
            )
            return space.to_levels(np.asarray(_run_sparse_rule(space, rule, x, bits)))
        padded_count = len(origins) + -len(origins) % sampler.n_batches
        x = convert_to_inputs(space, origins, padded_count, sampler.dtype)
        x, state = x.reshape(-1, sampler.n_batches, space.size), self._sampler_state
        if isinstance(sampler, nk.sampler.MetropolisSamplerNumpy):
            proposals = np.empty_like(x)
            for index, σ in enumerate(x):
                state.σ[:] = state.σ1[:] = σ
                sampler.rule.transition(sampler, self.model, self.variables, state, state.rng, state.σ)
                proposals[index] = np.where(state.log_prob_corr[:, None] > -np.inf, state.σ1, σ)
        else:
            proposals = np.asarray(_run_rule(sampler, self.model, self.variables, state, seed, x))
        return space.to_levels(proposals.reshape(-1, space.size)[: len(origins)])


class _ComponentTracker:
    """The connected components of a graph on `vertices`, to which edges are added in batches."""

    def __init__(self, vertices: Levels) -> None:
        self._multipliers = np.random.default_rng(0).integers(2**64, size=vertices.shape[1], dtype=np.uint64)
        self._keys = self._compute_keys(vertices)
        self._order = np.argsort(self._keys)
        self._labels = np.arange(len(vertices))
        self.count = len(vertices)

    def _compute_keys(self, levels: Levels) -> UInt64[np.ndarray, " configuration"]:
        return levels.astype(np.uint64) @ self._multipliers

    def add_edges(self, source_indices: Int[np.ndarray, " edge"], targets: Levels) -> None:
        """Link each source vertex to its target configuration, if that is a vertex."""
        keys = self._compute_keys(targets)
        target_indices = self._order[np.searchsorted(self._keys, keys, sorter=self._order) % len(self._keys)]
        is_vertex = self._keys[target_indices] == keys
        ends = self._labels[source_indices[is_vertex]], self._labels[target_indices[is_vertex]]
        graph = coo_array((np.ones(len(ends[0])), ends), shape=(self.count, self.count))
        self.count, merged_labels = connected_components(graph, directed=False)
        self._labels = merged_labels[self._labels]

    def list_minority_indices(self) -> Int[np.ndarray, " vertex"]:
        """Return the indices of the vertices outside the largest component."""
        return np.flatnonzero(self._labels != np.bincount(self._labels).argmax())


@functools.partial(jax.jit, static_argnums=0)
def _run_sparse_rule(space: Space, rule: SparseRule, σ: Configurations, bits: StepBits) -> Configurations:
    return replicate_array(apply_changes(σ, rule.propose_changes(space, σ, bits)[0]))


@functools.partial(jax.jit, static_argnums=1)
def _run_rule(
    sampler: nk.sampler.MetropolisSampler,
    model: nn.Module,
    variables: Variables,
    state: nk.sampler.SamplerState,
    seed: int,
    batches: Array,
) -> Array:
    def propose_batch(arguments: tuple[PRNGKeyArray, Configurations]) -> Configurations:
        key, σ = arguments
        proposal, correction = sampler.rule.transition(sampler, model, variables, state.replace(σ=σ), key, σ)
        return proposal if correction is None else jnp.where((correction > -jnp.inf)[:, None], proposal, σ)

    keys = jax.random.split(jax.random.key(seed), len(batches))
    return replicate_array(jax.lax.map(propose_batch, (keys, batches)))
