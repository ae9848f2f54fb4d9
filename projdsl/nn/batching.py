"""Batching rules that keep tiles small under `vmap`, which NetKet uses for per-sample values and gradients.

A `vmap` over samples would multiply the size of every tile by their number. These rules merge the mapped
axis into the rows instead.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Inexact, Int, PyTree, Real

from projdsl.execution import get_execution_config, use_execution_config
from projdsl.nn.amplitude import Amplitude
from projdsl.nn.tiles import get_tile_rows, map_in_tiles
from projdsl.nn.variables import Variables

type _RowFunction = Callable[[list[Array], Array], PyTree[Array]]
type _LeafNetwork = Callable[[list[Array], Array], Amplitude]

type Deduplicator = Callable[[Array], tuple[Real[Array, "distinct mode"], Int[Array, " batch"]] | None]
"""Maps rows to fewer rows with the same gradients and each row's index among them, or to None."""

_GRADIENT_ENTRIES_PER_ROW = 2**9
"""A tile of gradients has at most this many entries for each row of a tile of network inputs."""


def get_gradient_tile_size(mode_count: int, passes: int, parameter_count: int) -> int:
    """Return the number of samples to differentiate at a time, at `passes` network passes for each."""
    row_count = get_tile_rows(mode_count)
    entry_count = get_execution_config().limit_entries(row_count * _GRADIENT_ENTRIES_PER_ROW)
    return max(1, min(row_count // (2 * passes), entry_count // max(1, parameter_count)))


def compute_component_gradients[T](
    compute_amplitude: Callable[[T], Amplitude], parameters: T, *, include_phase: bool = True
) -> tuple[Inexact[Array, ""], list[T]]:
    """Differentiate one amplitude in reverse mode.

    Args:
        compute_amplitude: A function of `parameters` that returns a batch of one amplitude.
        parameters: A tree of arrays.
        include_phase: Whether to differentiate the phase of an amplitude that is not real.

    Returns:
        log ψ, and a list with the gradient of log |ψ| and, if it was computed, that of the phase.
    """

    def compute_components(parameters: T) -> tuple[list[Array], Array]:
        psi = jax.tree.map(lambda part: part[0], compute_amplitude(parameters))
        has_phase = include_phase and not psi.is_real
        return [psi.modulus(), psi.phase()] if has_phase else [psi.modulus()], psi.to_log()

    components, pullback, log_psi = jax.vjp(compute_components, parameters, has_aux=True)
    cotangents = [[jnp.full_like(y, y is selected) for y in components] for selected in components]
    return log_psi, [pullback(cotangent)[0] for cotangent in cotangents]


def _capture_config[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Bind `function` to the current `ExecutionConfig`, since JAX traces custom rules after it has ended."""
    config = get_execution_config()

    def call_with_config(*args: P.args, **kwargs: P.kwargs) -> R:
        with use_execution_config(config):
            return function(*args, **kwargs)

    return call_with_config


def _merge_vmap_into_rows(function: _RowFunction) -> _RowFunction:
    """Return `function(leaves, x)`, with any `vmap` over `x` alone merged into the first axis of `x`."""
    merged = jax.custom_batching.custom_vmap(function)

    @merged.def_vmap
    @_capture_config
    def apply_batched(size: int, is_mapped: list, leaves: list[Array], x: Array) -> tuple[PyTree, PyTree]:
        if any(is_mapped[0]):
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
            result = jax.vmap(function, axes)(leaves, x)
        else:
            flat = merged(leaves, lax.collapse(x, 0, 2))
            result = jax.tree.map(lambda y: y.reshape(*x.shape[:2], *y.shape[1:]), flat)
        return result, jax.tree.map(lambda _: True, result)

    return merged


def _replace_entries(arrays: Sequence[Array], replacements: dict[int, Array]) -> list[Array]:
    return [replacements.get(index, array) for index, array in enumerate(arrays)]


def _compute_row_gradients(
    network: _LeafNetwork, leaves: list[Array], x: Array, varied: Sequence[int], passes: int
) -> tuple[Array, list[dict[int, Array]]]:
    """Return log ψ at each row, and the gradients of its components by the leaves with indices `varied`."""
    parameters = {index: leaves[index] for index in varied}

    def differentiate_row(row: Array) -> tuple[Array, list[dict[int, Array]]]:
        return compute_component_gradients(
            lambda values: network(_replace_entries(leaves, values), row[None]), parameters
        )

    tile_size = get_gradient_tile_size(x.shape[-1], passes, sum(leaf.size for leaf in parameters.values()))
    return map_in_tiles(jax.vmap(differentiate_row), x, tile_size)


def _contract_gradients(
    log_psi: Array, gradients: list[dict[int, Array]], tangents: dict[int, Array]
) -> Array:
    """Return the tangent of `log_psi`, a batch of one, from the gradients of its components."""
    zero = jnp.zeros_like(log_psi.real)
    real, *imaginary = (
        sum((jnp.sum(gradient[i][0] * t).real.astype(zero.dtype) for i, t in tangents.items()), zero)
        for gradient in gradients
    )
    return lax.complex(real, imaginary[0] if imaginary else zero) if jnp.iscomplexobj(log_psi) else real


def compute_log_amplitudes(
    function: Callable[[Variables, Array], Amplitude],
    variables: Variables,
    x: Real[Array, "batch mode"],
    passes: int,
    deduplicate: Deduplicator = lambda _: None,
) -> Inexact[Array, " batch"]:
    """Return `function(variables, x).to_log()`, with per-sample gradients computed in tiles.

    Args:
        function: The amplitudes of a model.
        variables: The model's variables.
        x: The configurations.
        passes: The number of network passes for one amplitude.
        deduplicate: Identifies rows with equal gradients.
    """
    leaves, structure = jax.tree.flatten(variables)

    def compute_amplitudes(leaves: list[Array], x: Array) -> Amplitude:
        return function(jax.tree.unflatten(structure, leaves), x)

    def compute_logs(leaves: list[Array], x: Array) -> Array:
        return compute_amplitudes(leaves, x).to_log()

    def differentiate(primals: tuple[list[Array], Array], all_tangents: tuple[list[Array], Array]) -> tuple:
        inputs = [*primals[0], primals[1]]
        tangents = {
            index: tangent
            for index, tangent in enumerate([*all_tangents[0], all_tangents[1]])
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }

        def compute_with_replacements(values: dict[int, Array]) -> Array:
            *new_leaves, new_x = _replace_entries(inputs, values)
            return compute_logs(new_leaves, new_x)

        def compute_gradients(leaves: list[Array], x: Array) -> tuple[Array, list[dict[int, Array]]]:
            distinct = deduplicate(x)
            if distinct is None:
                return _compute_row_gradients(compute_amplitudes, leaves, x, list(tangents), passes)
            _, gradients = _compute_row_gradients(
                compute_amplitudes, leaves, distinct[0], list(tangents), passes
            )
            return compute_logs(leaves, x), jax.tree.map(lambda y: y[distinct[1]], gradients)

        # A batch of one is how NetKet differentiates each sample under `vmap`.
        if len(inputs[-1]) > 1 or len(leaves) in tangents:
            return jax.jvp(compute_with_replacements, ({i: inputs[i] for i in tangents},), (tangents,))
        log_psi, gradients = _merge_vmap_into_rows(compute_gradients)(*primals)
        return log_psi, _contract_gradients(log_psi, gradients, tangents)

    evaluate = jax.custom_jvp(
        _capture_config(lambda leaves, x: _merge_vmap_into_rows(compute_logs)(leaves, x))
    )
    evaluate.defjvp(_capture_config(differentiate), symbolic_zeros=True)
    return evaluate(leaves, x)
