"""NetKet and Flax objects in the settings of a run.

The settings hold a placeholder such as `<Lattice 3f2a9c10b7d4>` for each object. Its digest depends on what
the object computes, so the comparison of settings on resuming also compares the objects.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import netket as nk
import numpy as np

from projdsl.config.schema import RunConfig, SystemConfig
from projdsl.errors import ModelError, RunError
from projdsl.language import System, build_system, evaluate_expression
from projdsl.language.registry import Kind
from projdsl.nn.tiles import replicate_array
from projdsl.runs.state_variables import create_variables
from projdsl.symmetry.graphs import Multigraph
from projdsl.symmetry.space import Space
from projdsl.vqs.projection import as_linen

type LiveObjects = Mapping[str, Any]
"""Objects by their placeholders."""

_NO_LATTICE = "<no lattice>"
_PROBE_COUNT = 64
_DIGEST_LENGTH = 12
_OPERATOR_DIGITS = 9
_MODEL_DIGITS = 4  # the network may compute in single precision


def is_placeholder(text: str) -> bool:
    """Whether `text` stands for a Python object."""
    return re.fullmatch(r"<\w+ \w+>", text) is not None


def get_live_object(placeholder: str, live_objects: LiveObjects) -> Any:
    """The object that `placeholder` stands for.

    Raises:
        RunError: If it is not in `live_objects`, as when a run is loaded from its directory alone.
    """
    if placeholder not in live_objects:
        advice = "Pass the objects to projdsl.run to resume it, or a state as `like` to projdsl.load."
        raise RunError(f"the run used a Python object, {placeholder}, which is not saved", None, advice)
    return live_objects[placeholder]


def build_live_system(config: SystemConfig, live_objects: LiveObjects) -> System:
    """The system whose parts are the expressions or the placeholders in `config`."""
    if not any(is_placeholder(text) for _, text in config):
        return build_system(config.lattice, config.hilbert, config.hamiltonian)
    parts: list[Any] = []
    kinds: tuple[Kind, ...] = ("lattice", "space", "hamiltonian")
    for text, kind in zip(dict(config).values(), kinds, strict=True):
        if is_placeholder(text):
            parts.append(get_live_object(text, {_NO_LATTICE: None, **live_objects}))
        else:
            parts.append(evaluate_expression(text, kind, System(*parts)))
    system = System(*parts)
    if system.hamiltonian.hilbert != system.hilbert:
        raise RunError(f"the Hamiltonian acts on {system.hamiltonian.hilbert}, not on {system.hilbert}")
    return system


def extract_live_objects(settings: Mapping[str, Any] | RunConfig) -> tuple[RunConfig, LiveObjects]:
    """Validate `settings`, with a placeholder for each part of the system or model that is an object.

    A Hamiltonian object makes `lattice` and `hilbert` optional.

    Raises:
        RunError: If a part of the system is an object of the wrong type.
        ModelError: If a model is.
    """
    if not isinstance(settings, Mapping) or not isinstance(settings.get("system"), Mapping):
        return RunConfig.model_validate(settings), {}
    live_objects: dict[str, Any] = {}

    def register_object(value: object, *fingerprint: object) -> str:
        digest = hashlib.sha256(repr(fingerprint).encode()).hexdigest()[:_DIGEST_LENGTH]
        placeholder = f"<{type(value).__name__} {digest}>"
        live_objects[placeholder] = value
        return placeholder

    system = dict(settings["system"])
    if hasattr(system.get("hamiltonian"), "hilbert"):
        system = {"lattice": _NO_LATTICE, "hilbert": system["hamiltonian"].hilbert, **system}
    for key, compute_fingerprint in _FINGERPRINT_FUNCTIONS.items():
        if _is_object(system.get(key)):
            system[key] = register_object(system[key], compute_fingerprint(system[key]))
    tables = settings.get("train")
    if isinstance(tables, list | tuple):
        tables = [dict(table) if isinstance(table, Mapping) else table for table in tables]
        for table in tables:
            if isinstance(table, dict) and _is_object(model := table.get("model")):
                space = build_live_system(SystemConfig.model_validate(system), live_objects).space
                table["model"] = register_object(model, _compute_model_fingerprint(model, space))
        settings = {**settings, "train": tables}
    return RunConfig.model_validate({**settings, "system": system}), live_objects


def _is_object(value: object) -> bool:
    return value is not None and not isinstance(value, str)


def _draw_probes(space: Space) -> np.ndarray:
    levels = space.sample_uniform(np.random.default_rng(0), _PROBE_COUNT)
    return space.to_values(levels).astype(space.dtype)


def _compute_graph_fingerprint(graph: object) -> object:
    multigraph = Multigraph.from_graph(graph)
    edges = np.column_stack([np.reshape(multigraph.ends, (-1, 2)), multigraph.colours]).tolist()
    positions = np.round(getattr(graph, "positions", ()), _OPERATOR_DIGITS) + 0.0
    return int(multigraph.n_nodes), edges, positions.tolist()


def _compute_space_fingerprint(hilbert: object) -> object:
    if not isinstance(hilbert, nk.hilbert.DiscreteHilbert):
        raise RunError(
            f"system.hilbert must be an expression or a discrete space, not {type(hilbert).__name__}"
        )
    return _draw_probes(Space.from_hilbert(hilbert)).tolist()


def _compute_operator_fingerprint(operator: Any) -> object:
    """A seeded linear function of matrix elements, which does not depend on the order of the terms."""
    if not hasattr(operator, "get_conn_padded"):
        name = type(operator).__name__
        raise RunError(f"system.hamiltonian must be an expression or a discrete NetKet operator, not {name}")
    probes, rng = _draw_probes(Space.from_hilbert(operator.hilbert)), np.random.default_rng(0)
    connected, elements = map(np.asarray, operator.get_conn_padded(probes))
    weights = np.exp(1j * (connected @ rng.random(probes.shape[1]) + rng.random((len(probes), 1))))
    return f"{np.sum(elements * weights):.{_OPERATOR_DIGITS}g}"


def _compute_model_fingerprint(model: object, space: Space) -> object:
    """The variables' shapes, and the output at seeded parameters, so that training does not change it."""
    try:
        module = as_linen(model)
    except TypeError as error:
        raise ModelError(
            f"model must be an expression or a Flax module, not {type(model).__name__}"
        ) from error
    probes, rng = _draw_probes(space), np.random.default_rng(0)
    variables = create_variables(module, space.hilbert, 0)
    parameters = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), variables["params"])
    logs = np.asarray(replicate_array(jax.jit(module.apply)({**variables, "params": parameters}, probes)))
    shapes = [(x.shape, x.dtype.name) for x in jax.tree.leaves(variables)]
    return shapes, f"{np.linalg.norm(np.nan_to_num(logs, posinf=0, neginf=0)):.{_MODEL_DIGITS}g}"


_FINGERPRINT_FUNCTIONS = {
    "lattice": _compute_graph_fingerprint,
    "hilbert": _compute_space_fingerprint,
    "hamiltonian": _compute_operator_fingerprint,
}
