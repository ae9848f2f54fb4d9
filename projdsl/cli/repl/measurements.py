"""Expectation values in the session's state: the energy, sector weights and observables."""

from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

import projdsl
from projdsl.cli.output import build_table
from projdsl.cli.repl.session import Session
from projdsl.cli.repl.states import build_bare_state, build_projected_state
from projdsl.errors import CommandError
from projdsl.language import check_expression
from projdsl.plan.steps import Phase
from projdsl.symmetry.operations import format_momentum

if TYPE_CHECKING:
    from netket.stats import Stats
    from netket.vqs import VariationalState


_MAX_ROW_COUNT = 64


def _is_sampled(state: "VariationalState") -> bool:
    return hasattr(state, "sampler")


def _format_estimate(mean: complex, error: float, state: "VariationalState") -> str:
    # Adding 0.0 turns a rounded -0.0 into 0.0.
    text = f"{round(mean.real, 6) + 0.0:.{4 if _is_sampled(state) else 6}f}"
    text += f"{mean.imag:+.4f}j" if round(mean.imag, 4) else ""
    return f"{text} ± {error:.4f}" if _is_sampled(state) else text


def _format_statistics(result: "Stats", state: "VariationalState") -> str:
    return _format_estimate(float(result.mean.real), float(result.error_of_mean), state)


def _describe_method(session: Session, state: "VariationalState") -> str:
    if _is_sampled(state):
        method = f"from {state.n_samples:,} samples"
    else:
        method = f"summed over {state.hilbert.n_states:,} states"
    return method if session.trained else f"{method}, with untrained parameters"


def render_energy(session: Session, sample_count: int | None) -> Text:
    """Render the energy and its variance. A `sample_count` forces sampling on a small space."""
    state = build_projected_state(session, sample_count)
    result = state.expect(session.system.hamiltonian)
    details = f", variance {result.variance:.4g}, {_describe_method(session, state)}"
    return Text.assemble((f"E = {_format_statistics(result, state)}", "bold"), details)


def render_weight(session: Session, text: str) -> Text:
    """Render the weight of the projected state in the sector `text`, or of the network in the pipeline's."""
    if not text and session.pipeline is None:
        raise CommandError("there is no pipeline yet", None, "Name a sector, as in :weight translate(k=0)")
    sector = (
        session.compile_spec(session.format_spec(text), hamiltonian=None)
        if text
        else session.require_pipeline()
    )
    is_projected = bool(text and session.pipeline)
    state = build_projected_state(session) if is_projected else build_bare_state(session)
    subject = "the projected state" if is_projected else "the bare network"
    # The pipeline multiplies the network by its signs, which can move it to another sector.
    if not text and (signs := " |> ".join(s.text for s in sector.plan.steps if isinstance(s, Phase))):
        state = session.compile_spec(session.format_spec(signs), hamiltonian=None).project(state)
        subject += f", times {signs},"
    weight = _format_statistics(projdsl.weight(state, sector), state)
    spec = text or " |> ".join(session.stage_texts)
    details = f" of {subject} in the sector of {spec}, {_describe_method(session, state)}"
    return Text.assemble((f"weight = {weight}", "bold"), details)


def render_observable(session: Session, text: str) -> Group:
    """Render the observable `text`: one value, one row for each momentum, or the first row of a matrix."""
    if errors := check_expression(text, "observable"):
        raise errors[0]
    state = build_projected_state(session)
    from projdsl.runs.observables import measure_observable

    result, method = measure_observable(state, text, session.system), _describe_method(session, state)
    means = np.asarray(result["mean"]) + 1j * np.asarray(result.get("imaginary_mean", 0))
    errors_of_mean = np.asarray(result["error"])
    if means.ndim == 0:
        estimate = _format_estimate(complex(means), float(errors_of_mean), state)
        return Group(Text.assemble((f"{text} = {estimate}", "bold"), f", {method}"))
    row_count = min(means.shape[-1] if means.ndim > 1 else means.size, _MAX_ROW_COUNT)
    rows = []
    for index in islice(np.ndindex(means.shape), row_count):
        label = _format_momentum(result["momenta"][index[0]]) if "momenta" in result else str(list(index))
        rows.append([label, _format_estimate(means[index], float(errors_of_mean[index]), state)])
    parts: list[RenderableType] = [
        Text.assemble((text, "bold"), f", {method}"),
        build_table(rows, numeric=True),
    ]
    if row_count < means.size:
        parts.append(
            Text(f"The first {row_count} of {means.size:,} entries. A run's measure saves all.", "dim")
        )
    return Group(*parts)


def _format_momentum(components: list[float]) -> str:
    return f"q = {format_momentum(np.asarray(components))}"
