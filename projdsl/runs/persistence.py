"""Saving states to files, and loading them from files and from runs."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from netket.vqs import VariationalState

from projdsl.config.schema import RunConfig
from projdsl.errors import ModelError, RunError
from projdsl.language import System, check_expression
from projdsl.language.context import SYSTEM_KINDS
from projdsl.language.registry import Kind
from projdsl.pipeline import project
from projdsl.runs.checkpoint import encode_envelope, read_checkpoint, write_atomically
from projdsl.runs.distributed import all_reduce_any, copy_to_host, is_writer
from projdsl.runs.live_objects import is_placeholder
from projdsl.runs.problem import Problem
from projdsl.runs.saved_state import SavedState, read_saved_state, select_phase_index
from projdsl.runs.state_variables import (
    extract_network_variables,
    extract_stage_variables,
    get_subspace,
    list_stage_texts,
    restore_network_variables,
)
from projdsl.vqs.projection import unwrap

_DISCARDED_SWEEPS = 2
_PROBE_COUNT = 16
_PROBE_TOLERANCE = 1e-2
_MAX_DEVIATING_PROBE_COUNT = 2  # cancellation can leave a small amplitude with no correct digit


def save(state: VariationalState, path: str | os.PathLike[str]) -> None:
    """Write the spec and the variables of a state to a msgpack file with a format version and a checksum.

    Args:
        state: A NetKet state, projected or not.
        path: The file, which is replaced atomically if it exists.

    Raises:
        TypeError: If `state` is not a variational state.
        StorageError: If the file cannot be written.
    """
    stages, subspace = list_stage_texts(state), get_subspace(state)
    levels = np.resize(subspace.support_probes, (_PROBE_COUNT, subspace.space.size))
    probes = subspace.space.to_values(levels).astype(subspace.space.dtype)
    fields = {
        "spec": " |> ".join(stages),
        "stages": stages,
        "variables": extract_network_variables(state),
        "stage_variables": extract_stage_variables(state),
        "probes": probes,
        "probe_logs": copy_to_host(state.log_value(probes)),
    }
    if is_writer():
        write_atomically(Path(path), encode_envelope({"state": fields}))
    all_reduce_any(False)  # a barrier


def load(
    directory: str | os.PathLike[str],
    projector: str | None = None,
    *,
    phase: int | None = None,
    like: VariationalState | None = None,
    **options: Any,
) -> VariationalState:
    """Load a trained state from a run, finished or not, or from a file that `save` wrote.

    Args:
        directory: The run's output directory, or the file.
        projector: Another spec than the saved one, or "" for none. The leading stages that it shares with
            the saved spec keep their parameters.
        phase: The run's phase, counted from 1. The default is the last that has started.
        like: A state that provides the model and the sampler, and is not modified. It is required for a
            file, and for a run of Python objects.
        **options: With `like`, the options of `compile`, such as `G`.

    Returns:
        A new NetKet state.

    Raises:
        RunError: If the path holds no such state, or `like` is required and missing.
        ModelError: If `like` and `options` do not reproduce the saved state.
    """
    path = Path(directory)
    if like is not None:
        return _rebuild_state(read_saved_state(path, phase), projector, like, options)
    if not path.is_dir():
        read_saved_state(path, phase)  # reports a missing or corrupt file
        advice = "Pass like=state, where the state has the same model, and G if the spec uses it."
        raise RunError(f"{path} holds neither a model nor a sampler", None, advice)
    if options:
        raise TypeError(f"load() takes the option {next(iter(options))!r} only together with `like`")
    checkpoint = read_checkpoint(path)
    index = select_phase_index(checkpoint, phase, path)
    state = _rebuild_problem(checkpoint.config, index).restore_state(index, checkpoint.phases, projector)
    state.n_discard_per_chain = _DISCARDED_SWEEPS
    return state


def _rebuild_state(
    saved: SavedState, projector: str | None, like: VariationalState, options: dict[str, Any]
) -> VariationalState:
    state = unwrap(like)
    state.variables = restore_network_variables(state.variables, saved.variables, saved.source_name)
    if spec := saved.spec if projector is None else projector:
        if pipeline := getattr(like, "pipeline", None):
            system = pipeline.system
            options = {"G": system.graph, "hamiltonian": system.hamiltonian, **pipeline.bindings, **options}
        state = project(state, spec, **options)
        saved.copy_stage_variables(state)
    if list_stage_texts(state) == saved.stages:
        _verify_amplitudes(state, saved)
    return state


def _verify_amplitudes(state: VariationalState, saved: SavedState) -> None:
    """Detect a model, a lattice or a binding that differs from the original in more than array shapes."""
    if saved.probes is None:
        return
    with np.errstate(invalid="ignore", over="ignore"):
        logs = copy_to_host(state.log_value(saved.probes))
        deviations = np.where(logs == saved.probe_logs, 0, np.abs(np.expm1(logs - saved.probe_logs)))
    if np.count_nonzero(~(deviations <= _PROBE_TOLERANCE)) > _MAX_DEVIATING_PROBE_COUNT:
        advice = "Pass the model, the space, the lattice and the bindings that the state was saved with."
        raise ModelError(
            f"the loaded state's amplitudes differ from those in {saved.source_name}", None, advice
        )


def load_system(directory: str | os.PathLike[str]) -> System:
    """Rebuild the system of a run.

    Args:
        directory: The run's output directory.

    Returns:
        An object with the attributes `graph`, `hilbert` and `hamiltonian`.

    Raises:
        RunError: If `directory` holds no run, or the run's system consisted of Python objects.
    """
    return _rebuild_problem(read_checkpoint(Path(directory)).config).system


def _rebuild_problem(config: RunConfig, index: int | None = None) -> Problem:
    """The run's system. Its expressions, and those of phase `index`, were valid with the run's plugins."""
    expressions: list[tuple[str, Kind]] = [(text, SYSTEM_KINDS[key]) for key, text in config.system]
    if index is not None:
        expressions.append((config.phases[index].model, "model"))
    for text, kind in expressions:
        if not is_placeholder(text) and (errors := check_expression(text, kind, bound=("G",))):
            advice = "If the run used a plugin, import it first, or pass it to the command with --plugin."
            raise type(errors[0])(errors[0].message, errors[0].span, advice)
    return Problem(config)
