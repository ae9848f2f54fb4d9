"""Pictures of a run or of a state. Each public function returns a Matplotlib figure."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.figure import Figure
from netket.graph import AbstractGraph
from netket.vqs import MCState

from projdsl.models.slater import DeterminantModel, SlaterBackflow
from projdsl.nn.wrappers import split_layers
from projdsl.runs.checkpoint import Checkpoint
from projdsl.runs.distributed import copy_to_host
from projdsl.runs.measurement import compute_densities
from projdsl.runs.pictures.energies import draw_energy_history, draw_extrapolation, draw_tower
from projdsl.runs.pictures.lattice_maps import draw_density_maps
from projdsl.runs.pictures.observable_maps import draw_observable
from projdsl.runs.pictures.parameter_maps import draw_orbital_maps, draw_weight_maps
from projdsl.runs.problem import Problem
from projdsl.runs.results import PhaseResult, RunResult, build_result
from projdsl.runs.state_variables import extract_network_variables

_DOTS_PER_INCH = 120
_MAX_STEM_LENGTH = 60


def energy(result: RunResult) -> Figure:
    """Plot each phase's energy against the step, and its error relative to that phase's exact energy.

    Args:
        result: The content of result.json.

    Returns:
        The figure.
    """
    return draw_energy_history(result["phases"], result["config"]["reference_energy"])


def densities(state: MCState, graph: AbstractGraph) -> Figure:
    """Map the charge and the spin on each site.

    Args:
        state: The state whose current samples are averaged.
        graph: The lattice that gives the sites' positions.

    Returns:
        The figure.
    """
    return draw_density_maps(compute_densities(state.hilbert, copy_to_host(state.samples)), graph)


def orbitals(state: MCState, configuration: ArrayLike | None = None) -> Figure:
    """Map a determinant model's bare orbitals, and its backflow orbitals at one configuration.

    Args:
        state: A state of a determinant model.
        configuration: The occupations. The default is the first sample of `state`.

    Returns:
        The figure.

    Raises:
        TypeError: If the network is not a determinant model.
    """
    model = _require_network(state, DeterminantModel)
    if configuration is None:
        configuration = copy_to_host(state.samples)[0, 0]
    return draw_orbital_maps(model, extract_network_variables(state), np.asarray(configuration))


def weights(state: MCState) -> Figure:
    """Map a backflow model's first-layer weights, with the hidden units sorted by bias.

    Args:
        state: A state of a `SlaterBackflow`.

    Returns:
        The figure.

    Raises:
        TypeError: If the network is of another class.
    """
    return draw_weight_maps(_require_network(state, SlaterBackflow), extract_network_variables(state))


def observable(result: RunResult, name: str, graph: AbstractGraph, phase: int | None = None) -> Figure:
    """Map a matrix of correlations over the sites, or a structure factor over the momenta.

    Args:
        result: The content of result.json.
        name: The observable, as written in `measure`.
        graph: The lattice that gives the sites' positions.
        phase: The phase, counted from 1. The default is the last that measured `name`.

    Returns:
        The figure.

    Raises:
        ValueError: If the observable was not measured, or is a single number.
    """
    phases = result["phases"] if phase is None else result["phases"][phase - 1 : phase]
    values = _collect_observables(phases).get(name)
    if values is None or not np.ndim(values["mean"]):
        raise ValueError(f"the result has no array-valued observable {name!r}")
    return draw_observable(name, values, graph)


def tower(result: RunResult) -> Figure:
    """Plot the energies of the phases from `sectors` against their momenta.

    Args:
        result: The content of result.json.

    Returns:
        The figure.

    Raises:
        ValueError: If no finished phase has `sectors`.
    """
    if "tower" not in result:
        raise ValueError("the result has no tower: no finished phase has `sectors`")
    return draw_tower(result["tower"])


def extrapolation(result: RunResult) -> Figure:
    """Plot energy against variance, with the extrapolation to zero variance.

    Args:
        result: The content of result.json.

    Returns:
        The figure.

    Raises:
        ValueError: If the result has no extrapolation.
    """
    if "extrapolation" not in result:
        raise ValueError("the result has no extrapolation: that needs two phases in one sector")
    return draw_extrapolation(result["phases"], result["extrapolation"])


def _collect_observables(phases: list[PhaseResult]) -> dict[str, dict[str, Any]]:
    """The last measurement of each observable in `phases`."""
    return {name: values for phase in phases for name, values in phase.get("observables", {}).items()}


def render_run_pictures(problem: Problem, checkpoint: Checkpoint) -> Iterator[tuple[str, bytes]]:
    """Yield the file stem and the PNG data of each picture of a finished run."""
    for stem, figure in _draw_run_figures(problem, checkpoint):
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=_DOTS_PER_INCH)
        yield stem, image.getvalue()


def _draw_run_figures(problem: Problem, checkpoint: Checkpoint) -> Iterator[tuple[str, Figure]]:
    result, variables = build_result(checkpoint), checkpoint.phases[-1].variables
    last_phase, model = result["phases"][-1], problem.build_model(len(checkpoint.phases) - 1)
    yield "energy", energy(result)
    yield "densities", draw_density_maps(last_phase["densities"], problem.system.graph)
    if "tower" in result:
        yield "tower", tower(result)
    if "extrapolation" in result:
        yield "extrapolation", extrapolation(result)
    for name, values in _collect_observables(result["phases"]).items():
        if np.ndim(values["mean"]):
            stem = "_".join(re.findall(r"\w+", name))[:_MAX_STEM_LENGTH]
            yield f"observable_{stem}", draw_observable(name, values, problem.system.graph)
    if isinstance(model, DeterminantModel):
        yield "orbitals", draw_orbital_maps(model, variables, np.array(last_phase["sample"]))
    if isinstance(model, SlaterBackflow):
        yield "weights", draw_weight_maps(model, variables)


def _require_network[Network](state: MCState, expected_class: type[Network]) -> Network:
    network = split_layers(state.model)[1]
    if not isinstance(network, expected_class):
        raise TypeError(f"this picture needs a {expected_class.__name__}, not a {type(network).__name__}")
    return network
