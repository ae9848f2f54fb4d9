"""The samplers that a run file can name. None of them depends on the Hamiltonian."""

import itertools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from projdsl.errors import SamplingError, format_list
from projdsl.sampling.moves import LevelRule, PairExchangeRule
from projdsl.symmetry.space import Block, Space

type SamplerKind = Literal["auto", "local", "exchange", "long_range"]
type _Pairs = Int[np.ndarray, "pair 2"]

_DEFAULT_SWEEPS_PER_SAMPLE = 2


def build_default_sampler(
    hilbert: nk.hilbert.AbstractHilbert,
    graph: object = None,
    chain_count: int = 512,
    sweep_size: int | None = None,
    kind: SamplerKind = "auto",
) -> nk.sampler.MetropolisSampler:
    """Build a Metropolis sampler. `select_sampler` then adapts it to masks and custom constraints.

    Args:
        hilbert: The Hilbert space.
        graph: The lattice. Unless it is a connected NetKet graph on the sites, any two sites are neighbors.
        chain_count: The number of chains, which is rounded up to a multiple of the device count.
        sweep_size: The number of proposals between samples. The default is twice the number of modes.
        kind: "auto" moves particles or spin between neighbors where a sum is fixed, and otherwise changes
            one mode, which connects every space without a custom constraint. "long_range" does the same
            at any distance. "local" and "exchange" are NetKet's `LocalRule` and `ExchangeRule`.

    Returns:
        The sampler.

    Raises:
        SamplingError: If `kind` is unknown.
    """
    if kind not in (kinds := get_args(SamplerKind.__value__)):
        raise SamplingError(f"unknown sampler kind {kind!r}", None, f"The kinds are {format_list(kinds)}.")
    space = Space.from_hilbert(hilbert)
    return nk.sampler.MetropolisSampler(
        hilbert,
        _build_rule(space, graph, kind),
        n_chains=chain_count + -chain_count % jax.device_count(),
        sweep_size=sweep_size or _DEFAULT_SWEEPS_PER_SAMPLE * space.size,
    )


def _build_rule(space: Space, graph: object, kind: SamplerKind) -> nk.sampler.rules.MetropolisRule:
    if kind == "local":
        return nk.sampler.rules.LocalRule()
    if kind == "long_range" or (kind == "auto" and not space.blocks):
        return LevelRule.for_space(space)
    blocks = space.blocks or (Block(0, space.size, 0),)
    pairs = np.concatenate([_list_neighbor_pairs(block, graph) for block in blocks])
    if not len(pairs):
        return LevelRule.for_space(space)
    if kind == "exchange":
        return nk.sampler.rules.ExchangeRule(clusters=pairs)
    has_free_modes = sum(block.stop - block.start for block in blocks) < space.size
    if has_free_modes or np.max(space.top) > 1:
        return LevelRule.for_space(space, pairs)
    return PairExchangeRule(jnp.asarray(pairs, jnp.int32))


def _list_neighbor_pairs(block: Block, graph: object) -> _Pairs:
    """Return pairs that connect the modes of `block`, which may hold several spin states for each site."""
    size = block.stop - block.start
    if isinstance(graph, nk.graph.AbstractGraph) and size % graph.n_nodes == 0:
        site_count = graph.n_nodes
        edges = np.array(graph.edges(), int).reshape(-1, 2)
        on_site = np.arange(size - site_count)[:, None] + [0, site_count]
        pairs = np.concatenate([*(edges + offset for offset in range(0, size, site_count)), on_site])
        pairs = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1), axis=0)
        adjacency = coo_array((np.ones(len(pairs)), pairs.T), shape=(size, size))
        if connected_components(adjacency, directed=False)[0] == 1:
            return block.start + pairs
    return np.array(list(itertools.combinations(range(block.start, block.stop), 2)), int).reshape(-1, 2)
