"""Local values Σ_σ′ ⟨σ|O|σ′⟩ ψ(σ′)/ψ(σ) of projected models, on the cheaper of two paths.

Orbit sharing evaluates the whole projected model once for each distinct orbit among the σ′, which is cheaper
where orbits repeat. The path of `term_values` uses incremental updates, and can sample the group sum.
"""

import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Inexact, PRNGKeyArray, PyTree, Real

from projdsl.estimators.connections import Connections, filter_connections, is_traceable
from projdsl.estimators.term_values import TermDraws, compute_values_by_term
from projdsl.execution import get_execution_config, limit_chunk_size
from projdsl.nn import wrappers
from projdsl.nn.distinct import evaluate_distinct
from projdsl.nn.threads import get_thread_count, is_tracing, jit_loop, map_in_threads
from projdsl.nn.tiles import get_shard_count, map_in_tiles
from projdsl.nn.variables import Variables
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.counting import count_states
from projdsl.symmetry.space import Space

_MAX_CONNECTED_ENTRIES = 2**27
_MIN_PASSES_PER_THREAD = 2**14
_MAX_SLOT_COUNT = 4
_SLOT_PROBE_COUNT = 16
_INCREMENTAL_GAIN = 4
"""A conservative ratio of the costs of a network pass and of an incremental update."""
_PADDING_RATIO = 4
"""The typical ratio of an operator's padded width to its number of off-diagonal elements."""


class SampledLocalValues(NamedTuple):
    """Unbiased estimates of local values, and the variance that sampling the group sum adds to each."""

    values: Inexact[Array, " sample"]
    added_variance: Float[Array, " sample"]


class _Strategy(NamedTuple):
    """The static arguments of the compiled loop.

    Attributes:
        slot_count: Neighbors that differ from their sample in more modes are not updated incrementally.
        draw_count: The number of terms to draw, or None for the exact sum.
    """

    slot_count: int
    draw_count: int | None


class _Batch(NamedTuple):
    """The per-sample inputs. The rows of an operator that `jit` cannot trace are computed in advance."""

    samples: Real[Array, "batch mode"]
    operator_rows: tuple[Array, Array] | None
    offsets: Float[Array, " batch"] | None


def compute_local_values(
    model: nn.Module,
    space: Space,
    variables: Variables,
    samples: Real[Array, "*batch mode"],
    operator: nk.operator.DiscreteOperator,
    chunk_size: int | None = None,
) -> Inexact[Array, " sample"]:
    """Compute exact local values.

    Args:
        model: A projected or bare model.
        space: Its Hilbert space. The operator is restricted to it.
        variables: The model's variables.
        samples: Configurations at which the model does not vanish.
        operator: An operator whose `get_conn_padded` returns matrix rows.
        chunk_size: The maximum number of configurations in one network call.

    Returns:
        One value for each sample, flattened.
    """
    with limit_chunk_size(chunk_size):
        return _map_over_threads(model, space, variables, samples, operator, None, None, 0.0).values


def estimate_local_values(
    model: nn.Module,
    space: Space,
    variables: Variables,
    samples: Real[Array, "*batch mode"],
    operator: nk.operator.DiscreteOperator,
    chunk_size: int | None = None,
    *,
    term_count: int,
    key: PRNGKeyArray,
    reference: ArrayLike,
) -> SampledLocalValues:
    """Estimate local values without bias from some terms of the model's outermost group sum.

    Args:
        model: As for `compute_local_values`, like the next five arguments.
        term_count: The number of terms to draw. From the size of the sum upwards, the values are exact.
        key: The random key for the draws.
        reference: An estimate of the mean local value, such as the last energy. It affects only the variance.

    Returns:
        The estimates and their added variances, flattened.
    """
    average = wrappers.find_outer_average(model)
    draw_count = term_count if average is not None and term_count < average.passes else None
    with limit_chunk_size(chunk_size):
        return _map_over_threads(model, space, variables, samples, operator, draw_count, key, reference)


def _get_width(operator: nk.operator.DiscreteOperator, operator_rows: tuple[Array, Array] | None) -> int:
    return operator.max_conn_size if operator_rows is None else operator_rows[1].shape[-1]


_slot_counts: dict[tuple[object, ...], int] = {}


def _estimate_slot_count(operator: nk.operator.DiscreteOperator, samples: Array, width: int) -> int:
    """Return the most modes that a term of `operator` changes, as far as known. Only speed depends on it."""
    key = type(operator), operator.hilbert, width
    if key not in _slot_counts:
        if is_tracing() or not jnp.asarray(samples).is_fully_addressable:
            return _MAX_SLOT_COUNT
        probes = np.reshape(np.asarray(samples), (-1, samples.shape[-1]))[:_SLOT_PROBE_COUNT]
        neighbors, elements = map(np.asarray, operator.get_conn_padded(probes))
        changed_counts = (neighbors != probes[:, None]).sum(axis=-1)[elements != 0]
        _slot_counts[key] = min(int(changed_counts.max(initial=1)), _MAX_SLOT_COUNT)
    return _slot_counts[key]


def _map_over_threads(
    model: nn.Module,
    space: Space,
    variables: Variables,
    samples: Array,
    operator: nk.operator.DiscreteOperator,
    draw_count: int | None,
    key: PRNGKeyArray | None,
    reference: ArrayLike,
) -> SampledLocalValues:
    operator_rows = None if is_traceable(operator) else operator.get_conn_padded(samples)
    width = _get_width(operator, operator_rows)
    sample_count = math.prod(samples.shape[:-1])
    pass_count = sample_count * width * wrappers.count_passes(model)
    part_count = max(1, min(get_thread_count(), sample_count, pass_count // _MIN_PASSES_PER_THREAD))
    strategy = _Strategy(_estimate_slot_count(operator, samples, width), draw_count)
    traced_operator = operator if operator_rows is None else None
    reference, parts = _split_batch(
        samples, operator_rows, key if draw_count else None, reference, part_count
    )
    compute_part = functools.partial(
        _compute_part, model, space, strategy, variables, traced_operator, reference
    )
    results = wrappers.run_within_memory(
        lambda: map_in_threads(compute_part, parts), model, variables, samples
    )
    return _concatenate_parts(results, sample_count)


@functools.partial(jax.jit, static_argnums=4)
def _split_batch(
    samples: Array,
    operator_rows: tuple[Array, Array] | None,
    key: PRNGKeyArray | None,
    reference: ArrayLike,
    part_count: int,
) -> tuple[Array, list[_Batch]]:
    """Return `reference` on the device, and flat batches of equal size: one compilation serves all calls."""
    offsets = None if key is None else jax.random.uniform(key, samples.shape[:-1])
    sample_count = math.prod(samples.shape[:-1])
    size = -(-sample_count // part_count)

    def flatten_and_pad(x: Array) -> Array:
        x = x.reshape(sample_count, *x.shape[samples.ndim - 1 :])
        return jnp.concatenate([x, x[: size * part_count - sample_count]])

    batch = jax.tree.map(flatten_and_pad, _Batch(samples, operator_rows, offsets))
    parts = [jax.tree.map(lambda x, i=i: x[i * size : (i + 1) * size], batch) for i in range(part_count)]
    return jnp.asarray(reference, jnp.result_type(reference, float)), parts


@functools.partial(jax.jit, static_argnums=1)
def _concatenate_parts(parts: list[PyTree[Array]], sample_count: int) -> PyTree[Array]:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[:sample_count], *parts)


@functools.partial(jit_loop, static_argnums=(0, 1, 2))
def _compute_part(
    model: nn.Module,
    space: Space,
    strategy: _Strategy,
    variables: Variables,
    operator: nk.operator.DiscreteJaxOperator | None,
    reference: ArrayLike,
    batch: _Batch,
) -> SampledLocalValues:
    subspace = wrappers.get_plan(model, space).final_subspace
    width = _get_width(operator, batch.operator_rows)

    def compute_on_device(shared: PyTree[Array], batch: _Batch) -> SampledLocalValues:
        variables, operator, reference = shared
        network = wrappers.factor_network(model, variables)
        if network.incremental is not None:
            slot_count = min(strategy.slot_count, network.incremental.max_changed_modes)
            network = network._replace(incremental=network.incremental._replace(max_changed_modes=slot_count))

        def compute_tile(tile: _Batch) -> SampledLocalValues:
            operator_rows = tile.operator_rows or operator.get_conn_padded(tile.samples)
            connections = filter_connections(subspace, tile.samples, *operator_rows)
            if strategy.draw_count is not None and tile.offsets is not None:
                draws = TermDraws(strategy.draw_count, tile.offsets, reference)
                return SampledLocalValues(*compute_values_by_term(network, space, connections, draws))
            if network.incremental is not None and not _do_orbits_repeat(subspace, connections):
                return SampledLocalValues(*compute_values_by_term(network, space, connections))
            values = _compute_values_by_orbit(model, variables, subspace, connections)
            return SampledLocalValues(values, jnp.zeros(len(values)))

        entry_count = get_execution_config().limit_entries(_MAX_CONNECTED_ENTRIES)
        return map_in_tiles(compute_tile, batch, max(1, entry_count // ((width + 1) * space.size)))

    if get_shard_count() > 1 and len(batch.samples) % get_shard_count() == 0:
        sharded, replicated = PartitionSpec(jax.sharding.get_abstract_mesh().axis_names), PartitionSpec()
        compute_on_device = jax.shard_map(
            compute_on_device, in_specs=(replicated, sharded), out_specs=sharded, check_vma=False
        )
    return compute_on_device((variables, operator, reference), batch)


def _do_orbits_repeat(subspace: Subspace, connections: Connections) -> bool:
    """Return whether the neighbors outnumber the orbits by more than incremental updates would gain."""
    max_orbit_count = connections.elements.size // (_PADDING_RATIO * _INCREMENTAL_GAIN)
    if not subspace.sector.one_dimensional or len(subspace.sector.terms) < _INCREMENTAL_GAIN:
        return False
    state_count = count_states(
        subspace.space, Subspace.from_space(subspace.space).sector, subspace.constraints
    )
    return state_count is not None and state_count < max_orbit_count * len(subspace.sector.terms)


def _compute_values_by_orbit(
    model: nn.Module, variables: Variables, subspace: Subspace, connections: Connections
) -> Inexact[Array, " batch"]:
    samples, is_needed = connections.samples, connections.is_needed
    psi = evaluate_distinct(
        wrappers.bind_network(model, variables),
        lax.collapse(jnp.concatenate([samples[:, None], connections.neighbors], axis=1), 0, 2),
        jnp.pad(is_needed, ((0, 0), (1, 0)), constant_values=True).ravel(),
        subspace,
        wrappers.count_passes(model),
        network_deduplicates=wrappers.get_plan(model, subspace.space).deduplicates_inputs,
    ).reshape((len(samples), -1))
    scaled = psi.to_linear(psi.log.real[:, :1])
    off_diagonal = jnp.where(is_needed, connections.elements * scaled[:, 1:], 0).sum(axis=1)
    return connections.diagonal + off_diagonal / scaled[:, 0]
