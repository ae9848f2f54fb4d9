"""The Jacobian of log ψ with respect to the parameters, with one compiled call for each core."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Inexact, Int, PyTree, Real

from projdsl.estimators.term_sampling import select_terms
from projdsl.nn import orbits, wrappers
from projdsl.nn.amplitude import Amplitude
from projdsl.nn.batching import compute_component_gradients, get_gradient_tile_size
from projdsl.nn.rbm import is_holomorphic_rbm
from projdsl.nn.threads import get_thread_count, jit_loop, map_in_threads
from projdsl.nn.tiles import get_shard_count, map_in_tiles, split_evenly
from projdsl.nn.variables import Variables

type JacobianBlock = Float[Array, "sample component column"]
"""Gradients of log |ψ| and, unless ψ is real, of its phase, in the order of `flatten_parameters`."""

_MIN_PASSES_PER_THREAD = 2**7


class JacobianSpec(NamedTuple):
    """The static description of a Jacobian.

    Attributes:
        model: A projected or bare model.
        include_phase: Whether to differentiate the phase of a complex ψ.
        term_count: The number of terms to draw from the outermost group sum, or None for all of them.
        column_count: The number of consecutive columns to keep, or None for all of them.
    """

    model: nn.Module
    include_phase: bool = True
    term_count: int | None = None
    column_count: int | None = None


class _DrawnTerms(NamedTuple):
    """The gradient of log Σ_t c_t φ(t·x) is estimated by that of Σ weights · φ(t·x) / exp(log_scale)."""

    indices: Int[Array, "*batch draw"]
    weights: Inexact[Array, "*batch draw"]
    log_scale: Float[Array, "*batch"]


def count_real_parameters(parameters: PyTree[Array]) -> int:
    """Return the number of columns of the Jacobian: one for each real parameter, two for each complex one."""
    return sum(leaf.size * (2 if jnp.iscomplexobj(leaf) else 1) for leaf in jax.tree.leaves(parameters))


def _split_into_real_vectors(parameters: PyTree[Array]) -> list[Array]:
    leaves = [leaf.ravel() for leaf in jax.tree.leaves(parameters)]
    return [leaf.real for leaf in leaves] + [leaf.imag for leaf in leaves if jnp.iscomplexobj(leaf)]


def flatten_parameters(parameters: PyTree[Array]) -> Float[Array, " column"]:
    """Concatenate the real parts of all leaves, then the imaginary parts of the complex ones."""
    return jnp.concatenate(_split_into_real_vectors(parameters))


def unflatten_parameters(template: PyTree[Array], vector: Float[Array, " column"]) -> PyTree[Array]:
    """Invert `flatten_parameters`, for a tree with the shapes and dtypes of `template`."""
    leaves, structure = jax.tree.flatten(template)
    parts = jnp.split(
        vector, np.cumsum([leaf.size for leaf in leaves + list(filter(jnp.iscomplexobj, leaves))])
    )
    imaginary_parts = iter(parts[len(leaves) :])
    values = (
        (lax.complex(part, next(imaginary_parts)) if jnp.iscomplexobj(leaf) else part)
        .astype(leaf.dtype)
        .reshape(leaf.shape)
        for leaf, part in zip(leaves, parts, strict=False)
    )
    return jax.tree.unflatten(structure, values)


def compute_jacobian(
    spec: JacobianSpec,
    variables: Variables,
    samples: Real[ArrayLike, "*batch mode"],
    offsets: Float[np.ndarray, " sample"] | None = None,
    first_column: int = 0,
) -> list[JacobianBlock]:
    """Compute the uncentered Jacobian of log ψ, or an unbiased estimate of it from some terms of a group sum.

    Args:
        spec: What to compute.
        variables: The variables of `spec.model`. The collection "params" is differentiated.
        samples: The configurations. Where ψ vanishes, the gradient is undefined.
        offsets: With `spec.term_count`, one uniform random number in [0, 1) for each sample.
        first_column: With `spec.column_count`, the first column to keep. Columns past the last are zero.

    Returns:
        Blocks of equal size for consecutive samples. The last one is filled up with repeated samples.
    """
    sample_count = np.prod(np.shape(samples)[:-1], dtype=int)
    pass_count = sample_count * wrappers.count_passes(spec.model)
    block_count = int(max(1, min(get_thread_count(), sample_count, pass_count // _MIN_PASSES_PER_THREAD)))
    compute_block = functools.partial(
        _compute_block, spec, block_count, variables, samples, offsets, first_column
    )
    return map_in_threads(compute_block, range(block_count))


@functools.partial(jit_loop, static_argnums=(0, 1))
def _compute_block(
    spec: JacobianSpec,
    block_count: int,
    variables: Variables,
    samples: ArrayLike,
    offsets: ArrayLike | None,
    first_column: int,
    block_index: int,
) -> JacobianBlock:
    batch = (lax.collapse(jnp.asarray(samples), 0, -1), offsets)
    if block_count > 1:
        size = -(-len(batch[0]) // block_count)
        indices = (block_index * size + jnp.arange(size)) % len(batch[0])
        batch = jax.tree.map(lambda array: array[indices], batch)
    differentiate: Callable[..., Array] = functools.partial(_differentiate_samples, spec)
    if get_shard_count() > 1 and len(batch[0]) % get_shard_count() == 0:
        sharded, replicated = PartitionSpec(jax.sharding.get_abstract_mesh().axis_names), PartitionSpec()
        in_specs = (replicated, replicated, sharded)
        differentiate = jax.shard_map(differentiate, in_specs=in_specs, out_specs=sharded, check_vma=False)
    return differentiate(variables, first_column, batch)


def _differentiate_samples(
    spec: JacobianSpec, variables: Variables, first_column: Array, batch: tuple[Array, Array | None]
) -> JacobianBlock:
    samples, offsets = batch
    model, passes, draws = spec.model, wrappers.count_passes(spec.model), None
    parameters, (steps, bare_model) = variables["params"], wrappers.split_layers(model)
    # The steps that the optimiser may reorder are linear.
    is_holomorphic = is_holomorphic_rbm(bare_model, parameters) and all(step.is_reorderable for step in steps)
    if spec.term_count is not None:
        network = wrappers.factor_network(model, variables)
        assert network.average is not None and offsets is not None
        passes = passes // network.average.passes * spec.term_count
        draw_terms = functools.partial(_draw_terms, network, spec.term_count)
        draws = map_in_tiles(draw_terms, batch, orbits.get_samples_per_tile(network.average.terms))

    def differentiate_sample(sample: tuple[Array, _DrawnTerms | None]) -> list[list[Array]]:
        x, drawn = sample

        def compute_amplitude(parameters: PyTree[Array]) -> Amplitude:
            varied = {**variables, "params": parameters}
            if drawn is None:
                return wrappers.bind_network(model, varied)(x[None])
            return _compute_surrogate(wrappers.factor_network(model, varied), x, drawn)

        _, gradients = compute_component_gradients(
            compute_amplitude, parameters, include_phase=spec.include_phase and not is_holomorphic
        )
        if spec.include_phase and is_holomorphic:  # the Cauchy-Riemann equations save a backward pass
            gradients.append(jax.tree.map(lambda leaf: -1j * leaf, gradients[0]))
        # For a complex parameter a + ib, JAX returns ∂/∂a − i ∂/∂b.
        return [_split_into_real_vectors(jax.tree.map(jnp.conj, gradient)) for gradient in gradients]

    def differentiate_tile(tile: tuple[Array, _DrawnTerms | None]) -> JacobianBlock:
        # XLA does not vectorize work that it has fused into a concatenation or into the loop's output.
        components = lax.optimization_barrier(jax.vmap(differentiate_sample)(tile))
        rows = lax.optimization_barrier(jnp.concatenate(jax.tree.leaves(components), axis=1))
        rows = rows.reshape(len(rows), len(components), -1)
        if spec.column_count is None:
            return rows
        rows = jnp.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[2] % spec.column_count)))
        return lax.dynamic_slice_in_dim(rows, first_column, spec.column_count, axis=2)

    tile_size = get_gradient_tile_size(samples.shape[1], passes, count_real_parameters(parameters))
    return _fill_in_tiles(differentiate_tile, (samples, draws), tile_size)


def _fill_in_tiles[T](function: Callable[[T], Array], rows: T, max_size: int) -> Array:
    """Return `function(rows)`. Unlike `map_in_tiles`, this never copies its result, which may be large."""
    row_count = len(jax.tree.leaves(rows)[0])
    tile_count, size = split_evenly(row_count, max_size)
    if tile_count == 1:
        return function(rows)
    # The loop reuses the trace from which the result's shape is read.
    compute_tile = jax.jit(
        lambda start: function(jax.tree.map(lambda y: lax.dynamic_slice_in_dim(y, start, size), rows))
    )
    starts = jnp.minimum(jnp.arange(tile_count) * size, row_count - size)
    tile = jax.eval_shape(compute_tile, starts[0])

    def write_tile(result: Array, start: Array) -> tuple[Array, None]:
        return lax.dynamic_update_slice_in_dim(result, compute_tile(start), start, 0), None

    return lax.scan(write_tile, jnp.zeros((row_count, *tile.shape[1:]), tile.dtype), starts)[0]


def _draw_terms(network: wrappers.FactoredNetwork, count: int, batch: tuple[Array, Array]) -> _DrawnTerms:
    """Evaluate every term of the group sum without derivatives, and draw `count` of them for each sample."""
    samples, offsets = batch
    assert network.average is not None
    terms = network.average.terms
    total, image_psi = orbits.compute_average(network.average, network.inner, samples, keep_terms=True)
    assert image_psi is not None
    coefficients = orbits.compute_all_coefficients(terms, samples)
    indices, inverse_probabilities = select_terms(offsets, image_psi.times(coefficients).modulus(), count)
    weights = jnp.take_along_axis(coefficients, indices, axis=1) * inverse_probabilities
    return _DrawnTerms(indices, weights / total.to_linear(total.log.real)[:, None], total.log.real)


def _compute_surrogate(network: wrappers.FactoredNetwork, x: Array, drawn: _DrawnTerms) -> Amplitude:
    """Return an amplitude whose logarithmic derivative is an unbiased estimate of that of ψ(`x`)."""
    assert network.average is not None
    repeated = jnp.broadcast_to(x, (len(drawn.indices), len(x)))
    images = orbits.apply_chosen_elements(network.average.terms, repeated, drawn.indices)
    ratio = network.inner(images).times(drawn.weights).to_linear(drawn.log_scale).sum(keepdims=True)
    return network.outer(x[None]).times(1 + (ratio - lax.stop_gradient(ratio)))
