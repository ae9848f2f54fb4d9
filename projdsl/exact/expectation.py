"""The mean and the variance of any operator in a `SectorState`."""

import numpy as np
from jaxtyping import Inexact

from projdsl.exact.action_tables import build_action_tables
from projdsl.exact.basis import PREFIX_COUNT, enumerate_candidates
from projdsl.exact.enumeration import RepresentativeSearch
from projdsl.exact.memory_budget import create_memory_budget
from projdsl.exact.operators import OperatorReader
from projdsl.exact.sector_state import SectorState
from projdsl.exact.task_runner import TaskRunner
from projdsl.plan.subspace import Levels
from projdsl.steps.spin_operator import sum_rows

_PROBE_ENTRIES = 2**18
_MIN_TOLERANCE = 1e-10


def compute_mean_and_variance(
    state: SectorState, operator: OperatorReader, runner: TaskRunner
) -> tuple[complex, float]:
    """Return ⟨O⟩ and ‖(O − ⟨O⟩)ψ‖² for the normalised state, with Oψ restricted to the masks.

    An operator that preserves the sector costs one row for each orbit, and any other one row for each
    configuration.

    Args:
        state: The state ψ, which need not be normalised.
        operator: The operator O, which need not be Hermitian.
        runner: Provides the threads and reports the progress.

    Returns:
        The mean and the variance.

    Raises:
        TooLarge: The operator leaves the sector, and there are too many configurations to enumerate.
    """
    product = state.apply_symmetric_operator(operator, runner)
    vector = state.to_vector()
    squared_norm = np.vdot(vector, vector).real
    if len(state.subspace.sector.group) == 1 or _is_correct_product(state, operator, product):
        mean = np.vdot(vector, product.to_vector()) / squared_norm
        variance = np.linalg.norm(product.to_vector() - mean * vector) ** 2 / squared_norm
    else:
        mean, second_moment = _sum_over_configurations(state, operator, runner) / squared_norm
        variance = max(0.0, second_moment.real - abs(mean) ** 2)
    return complex(np.conj(mean) if operator.reads_adjoint else mean), float(variance)


def _apply_rows(
    state: SectorState, operator: OperatorReader, levels: Levels
) -> Inexact[np.ndarray, " batch"]:
    """Return Oψ at `levels`, with no assumption on the operator."""
    products = [np.zeros(0)]
    for start in range(0, len(levels), operator.batch_size):
        neighbours, values, counts = operator.read_rows(levels[start : start + operator.batch_size])
        products.append(sum_rows(values * state.compute_amplitudes(neighbours), counts))
    return np.concatenate(products)


def _is_correct_product(state: SectorState, operator: OperatorReader, product: SectorState) -> bool:
    """Test `product` = Oψ on the orbits of largest weight, on random orbits and on the subspace's probes."""
    subspace, rng = state.subspace, np.random.default_rng(0)
    elements = subspace.sector.group.elements
    probe_count = max(1, _PROBE_ENTRIES // operator.max_conn_size)
    orbit_count = max(1, probe_count // len(elements))
    probes = [subspace.kept_configurations[:probe_count]]
    for basis, _, coefficients in state.components:
        largest = np.argsort(abs(coefficients).max(axis=0))[-orbit_count:]
        heaviest_orbits = np.searchsorted(basis.orbits.starts, largest, "right") - 1
        orbits = np.union1d(heaviest_orbits, rng.integers(basis.orbit_count, size=orbit_count))
        images = elements.compute_images(basis.orbits.representatives[orbits].astype(np.int32))
        probes.append(images.reshape(-1, subspace.space.size))
    levels = np.concatenate(probes)
    expected = _apply_rows(state, operator, levels)
    precision = max(_MIN_TOLERANCE, 16 * np.finfo(np.result_type(operator.operator.dtype, np.float32)).eps)
    return bool(abs(product.compute_amplitudes(levels) - expected).max() <= precision * abs(expected).max())


def _sum_over_configurations(state: SectorState, operator: OperatorReader, runner: TaskRunner) -> np.ndarray:
    """Return ⟨ψ|O|ψ⟩ and ‖Oψ‖², streaming over all configurations that satisfy the masks."""
    subspace = state.subspace.remove_symmetries()
    create_memory_budget(subspace, None).require_enumerable()
    tables = build_action_tables(subspace.space, subspace.sector.group.elements, np.ones((1, 1, 1)))
    search = RepresentativeSearch(subspace.space, tables, subspace.constraints)
    is_small = len(state.to_vector()) * len(state.subspace.sector.group) < _PROBE_ENTRIES
    prefixes = search.list_prefixes(1 if is_small else PREFIX_COUNT)

    def sum_over_prefix(prefix: np.ndarray) -> np.ndarray:
        sums = np.zeros(2, complex)
        for levels in enumerate_candidates(subspace, search, prefix, runner):
            products = _apply_rows(state, operator, levels)
            levels, products = levels[products != 0], products[products != 0]
            sums += np.sum(state.compute_amplitudes(levels).conj() * products), np.sum(abs(products) ** 2)
        return sums

    runner.start_stage("summing over configurations", len(prefixes))
    return np.sum(runner.map_in_threads(sum_over_prefix, prefixes), axis=0)
