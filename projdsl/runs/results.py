"""The content of result.json, derived from a checkpoint."""

import math
from typing import Any

import numpy as np

from projdsl.config.schema import RunConfig
from projdsl.runs.checkpoint import Checkpoint
from projdsl.syntax import nodes, parse
from projdsl.syntax.formatter import unparse

type PhaseResult = dict[str, Any]
type TowerLevel = dict[str, Any]
type RunResult = dict[str, Any]

_MIN_VARIANCE_RATIO = 1.5
_ZERO_ENERGY = 1e-9  # below this magnitude an energy is rounding error, and has no relative error


def build_result(checkpoint: Checkpoint) -> RunResult:
    """The JSON-serialisable result of the finished phases of `checkpoint`."""
    config = checkpoint.config
    phases = [
        {**record.result, "history": [e if math.isfinite(e) else None for e in record.energies]}
        for record in checkpoint.phases
        if record.result is not None
    ]
    for phase in phases:
        target = get_target_energy(phase, config.reference_energy)
        if target is not None and abs(target) > _ZERO_ENERGY:
            phase["relative_error"] = (phase.get("summed_energy", phase["energy"]) - target) / abs(target)
    result = {"finished": len(phases) == len(config.phases), "phases": phases, "config": config.model_dump()}
    if tower := _build_tower(config, phases):
        result["tower"] = tower
    if extrapolation := _extrapolate_to_zero_variance(checkpoint, phases):
        result["extrapolation"] = extrapolation
    return result


def _extrapolate_to_zero_variance(
    checkpoint: Checkpoint, results: list[PhaseResult]
) -> dict[str, Any] | None:
    """Fit a line to energy against variance, over the phases that target the same state as the last one.

    Returns:
        The intercept and its error, or None unless the energy rises with a clearly varying variance.
    """
    targets = [
        (record.sector_id or phase.projector, phase.orthogonal_to, phase.spin_penalty)
        for phase, record, _ in zip(checkpoint.config.phases, checkpoint.phases, results, strict=False)
    ]
    indices = [index for index, target in enumerate(targets) if target == targets[-1]]
    variances, energies, errors = (
        np.array([results[index][key] for index in indices]) for key in ("variance", "energy", "error")
    )
    if len(indices) < 2 or variances.max() <= _MIN_VARIANCE_RATIO * variances.min() or not errors.all():
        return None
    (slope, intercept), covariance = np.polyfit(variances, energies, 1, w=1 / errors, cov="unscaled")
    chi_squared = np.sum(((energies - intercept - slope * variances) / errors) ** 2)
    scale = max(chi_squared / max(len(indices) - 2, 1), 1)  # scatter beyond the errors widens the error
    if slope <= 0:
        return None
    return {
        "energy": float(intercept),
        "error": float(np.sqrt(scale * covariance[1, 1])),
        "slope": float(slope),
        "phases": [index + 1 for index in indices],
        "variational": False,
    }


def _build_tower(config: RunConfig, results: list[PhaseResult]) -> list[TowerLevel]:
    """The energies of the phases from `sectors`, and their gaps above the lowest of them."""
    levels: list[TowerLevel] = [
        {
            "phase": number,
            "sector": str(parse(phase.sector)),
            "momentum": _find_momentum_text(parse(result["projector"]).body),
            **{
                key: result[key]
                for key in ("energy", "error", "summed_energy", "exact_energy")
                if key in result
            },
        }
        for number, (phase, result) in enumerate(zip(config.phases, results, strict=False), start=1)
        if phase.sector
    ]
    for level in levels:
        lowest = min(levels, key=lambda other: other["energy"])
        level["gap"] = level["energy"] - lowest["energy"]
        level["gap_error"] = 0.0 if level is lowest else math.hypot(level["error"], lowest["error"])
    return levels


def _find_momentum_text(node: nodes.Node) -> str | None:
    """The first momentum in an expression, as written: a keyword `k`, or the argument of `translate`."""
    match node:
        case nodes.Keyword(name=nodes.Name(name="k"), value=value):
            return unparse(value)
        case nodes.Call(function=nodes.Name(name="translate"), arguments=[value, *_]):
            return unparse(value)
    return next(filter(None, map(_find_momentum_text, node.iterate_children())), None)


def get_target_energy(phase: PhaseResult, reference_energy: float | None) -> float | None:
    """The energy that `phase` is compared with: its own `exact_energy`, or else `reference_energy`."""
    return phase.get("exact_energy", reference_energy)
