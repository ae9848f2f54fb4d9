"""The observables that a phase can measure."""

import itertools
from typing import Literal

import numpy as np

from projdsl.errors import EvaluationError
from projdsl.language.context import Context, System
from projdsl.language.evaluator import evaluate_expression
from projdsl.language.registry import register
from projdsl.plan import observables
from projdsl.plan.observables import Observable
from projdsl.syntax import parse

_ELECTRONS = ("square(3)", "fermions(2, 2)")
_MAX_SITE_COUNT = 256  # a correlator holds a matrix of sites for each sample
_MIN_FORM_FACTOR = 1e-9


def build_observable(text: str, system: System) -> Observable:
    """Evaluate the expression of a built-in or a user's observable.

    Args:
        text: The expression, such as "total_spin".
        system: The system that it is measured on.

    Returns:
        The observable.

    Raises:
        EvaluationError: If the name is unknown, or the observable does not apply to `system`.
    """
    value = evaluate_expression(text, "observable", system)
    if isinstance(value, Observable):
        return value
    shape, operators = [], [value]
    while operators and all(isinstance(item, list | tuple) for item in operators):
        if len({len(item) for item in operators}) > 1:
            raise EvaluationError(f"{text} returned lists of unequal lengths", parse(text).span)
        shape.append(len(operators[0]))
        operators = [item for items in operators for item in items]
    for operator in operators or [[]]:
        if not hasattr(operator, "get_conn_padded"):
            advice = "An observable returns a discrete NetKet operator, or a non-empty list of them."
            raise EvaluationError(f"{text} returned a {type(operator).__name__}", parse(text).span, advice)
        if operator.hilbert != system.hilbert:
            message = f"{text} acts on {operator.hilbert}, and the system's space is {system.hilbert}"
            raise EvaluationError(message, parse(text).span)
    is_hermitian = all(operator.is_hermitian for operator in operators)
    return Observable(observables.OperatorArray(system.space, tuple(operators), tuple(shape), is_hermitian))


def _require_space(context: Context, is_valid: bool, expected: str) -> None:
    if not is_valid or context.space.tensor_factors:
        raise context.make_error(f"{context.name} needs {expected}", f"The space is {context.hilbert}.")
    if context.space.n_sites > _MAX_SITE_COUNT:
        raise context.make_error(f"{context.name} supports at most {_MAX_SITE_COUNT} sites")


def _require_electrons(context: Context) -> None:
    _require_space(context, context.space.spin_states == 2, "spin-1/2 fermions, such as fermions(2, 2)")


def _build_spin_correlator(context: Context) -> observables.SpinCorrelator:
    space = context.space
    _require_space(context, space.kind in ("spin", "qubit") or space.spin_states == 2, "spins or electrons")
    return observables.SpinCorrelator(space)


def _build_charge_correlator(context: Context, is_centered: bool) -> observables.ChargeCorrelator:
    _require_space(context, context.space.kind in ("fermion", "boson", "qubit"), "fermions, bosons or qubits")
    return observables.ChargeCorrelator(context.space, is_centered)


def _get_positions_and_periods(context: Context) -> tuple[np.ndarray, np.ndarray]:
    geometry, site_count = context.get_system().geometry, context.space.n_sites
    if geometry is None or len(geometry.positions) != site_count:
        raise context.make_error(
            f"{context.name} needs a lattice with a position for each of {site_count} sites"
        )
    return geometry.positions, geometry.period_vectors


def _build_structure_factor(context: Context, correlator: observables.Correlator) -> Observable:
    positions, periods = _get_positions_and_periods(context)
    geometry = context.get_geometry()
    # An open direction allows any momentum. An even number of cells puts π among those that are listed.
    is_padded = ~geometry.periodic & (geometry.extent % 2 == 1)
    momenta = observables.list_momenta(positions, periods + is_padded[:, None] * geometry.basis)
    waves = np.exp(1j * positions @ momenta.T)

    def transform_correlations(correlations: np.ndarray) -> np.ndarray:
        return np.sum(waves.conj() * (correlations @ waves), axis=1).real / len(positions)

    return Observable(correlator, transform_correlations, momenta)


def _compute_bond_form_factor(context: Context, is_d_wave: bool) -> np.ndarray:
    """The matrix of 1, or of cos 2θ for a bond at the angle θ to the x axis, on nearest-neighbour bonds."""
    graph, site_count = context.get_system().multigraph, context.space.n_sites
    if graph.n_nodes != site_count:
        raise context.make_error(f"{context.name} needs a lattice of {site_count} sites")
    bonds = [ends for ends, colour in zip(graph.ends, graph.colours, strict=True) if colour == 0]
    first, second = np.array(bonds, int).reshape(-1, 2).T
    values = np.ones(len(bonds))
    if is_d_wave:
        positions, periods = _get_positions_and_periods(context)
        windings = (
            np.array(list(itertools.product(range(-2, 3), repeat=len(periods))))
            * context.get_geometry().periodic
        )
        images = (positions[second] - positions[first])[:, None] + windings @ periods
        squares = images[np.arange(len(bonds)), (images**2).sum(axis=-1).argmin(axis=1)] ** 2
        values = (squares[:, 0] - squares[:, 1:2].sum(axis=1)) / squares.sum(axis=1)
    form_factor = np.zeros((site_count, site_count))
    form_factor[first, second] = form_factor[second, first] = values * (np.abs(values) > _MIN_FORM_FACTOR)
    return form_factor


@register("observable", example="spin_correlations")
def spin_correlations(context: Context) -> Observable:
    """The matrix ⟨S_i · S_j⟩, with S = σ/2."""
    return Observable(_build_spin_correlator(context))


@register("observable", example="charge_correlations", on=_ELECTRONS)
def charge_correlations(context: Context) -> Observable:
    """The matrix ⟨n_i n_j⟩, where n counts both spins."""
    return Observable(_build_charge_correlator(context, is_centered=False))


@register("observable", example="pair_correlations(wave='d')", on=_ELECTRONS)
def pair_correlations(context: Context, wave: Literal["d", "extended_s", "s"] = "d") -> Observable:
    """The matrix Re ⟨Δ†_i Δ_j⟩, with Δ_i = Σ_k f (c_i↑ c_k↓ − c_i↓ c_k↑)/√2 over the nearest neighbours k.

    For `'d'`, f = cos 2θ on a bond at the angle θ to the x axis, and for `'extended_s'`, f = 1.
    For `'s'`, Δ_i = c_i↑ c_i↓.
    """
    _require_electrons(context)
    if wave == "s":
        return Observable(observables.PairCorrelator(context.space, np.eye(context.space.n_sites) / 2))
    form_factor = _compute_bond_form_factor(context, is_d_wave=wave == "d") / np.sqrt(2)
    return Observable(observables.PairCorrelator(context.space, form_factor))


@register("observable", example="spin_structure_factor")
def spin_structure_factor(context: Context) -> Observable:
    """S(q) = (1/N) Σ_ij exp(iq·(r_i − r_j)) ⟨S_i · S_j⟩ for N sites, at each momentum of the lattice."""
    return _build_structure_factor(context, _build_spin_correlator(context))


@register("observable", example="charge_structure_factor", on=_ELECTRONS)
def charge_structure_factor(context: Context) -> Observable:
    """N(q) = (1/N) Σ_ij exp(iq·(r_i − r_j)) ⟨δn_i δn_j⟩, where δn is n less its mean over the N sites."""
    return _build_structure_factor(context, _build_charge_correlator(context, is_centered=True))


@register("observable", example="double_occupancy", on=_ELECTRONS)
def double_occupancy(context: Context) -> Observable:
    """The mean over sites of ⟨n↑ n↓⟩."""
    _require_electrons(context)
    return Observable(observables.DoubleOccupancy())


@register("observable", example="total_spin")
def total_spin(context: Context) -> Observable:
    """⟨S²⟩, which is S(S + 1) in a state of total spin S."""
    return Observable(_build_spin_correlator(context), lambda correlations: correlations.sum(axis=(1, 2)))
