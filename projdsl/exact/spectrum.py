"""The lowest energies and vectors of an operator in the sector of a spec."""

import math
import numbers
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from projdsl.errors import SpecError
from projdsl.exact import eigensolver
from projdsl.exact.basis import build_orbit_basis, estimate_basis_bytes
from projdsl.exact.irreps import Irrep, decompose_into_irreps
from projdsl.exact.matrix import build_sector_matrix
from projdsl.exact.memory_budget import MemoryBudget, create_memory_budget
from projdsl.exact.operators import OperatorReader, RowSource
from projdsl.exact.task_runner import TaskRunner
from projdsl.exact.total_spin import SpinLabeller, build_spin_eigenspace
from projdsl.exact.vectors import ExactVector, Spectrum
from projdsl.language import System
from projdsl.language.lowering import verify_plan
from projdsl.pipeline import Pipeline, Spec, compile
from projdsl.plan.checks import EmptySector
from projdsl.plan.plan import Plan
from projdsl.plan.subspace import Subspace
from projdsl.steps.spin_projector import SpinRestriction

if TYPE_CHECKING:
    from netket.graph import AbstractGraph
    from netket.operator import DiscreteOperator

_COLUMN_INDEX_BYTES = 4
_ROW_LENGTH_MARGIN = 1.2
_LANCZOS_VECTOR_COUNT = 8


def lowest(
    H: "DiscreteOperator",
    spec: Spec | None = None,
    n: int = 1,
    *,
    G: "AbstractGraph | None" = None,
    max_memory: float | None = None,
    progress: bool = True,
    **bindings: Any,
) -> Spectrum:
    """Compute the lowest eigenpairs of PHP on the range of a spec's projector P.

    Args:
        H: A Hermitian discrete NetKet operator.
        spec: Text or a compiled pipeline. None means the whole Hilbert space.
        n: The number of eigenpairs. A smaller sector gives all of its own.
        G: The lattice or graph.
        max_memory: The memory limit in bytes. None means the free memory.
        progress: Whether a long solve reports its progress on standard error.
        **bindings: Values of the spec's other free names.

    Returns:
        The energies, vectors and total spins, and the dimension of the sector.

    Raises:
        SpecError: The spec defines no sector, the sector is empty, or `H` does not preserve it.
        TooLarge: The sector exceeds `max_memory`.
    """
    require_level_count(n, minimum=1)
    operator = OperatorReader(H)
    if isinstance(spec, Pipeline):
        plan = spec.plan
        plan.require_subspace()
        verify_plan(plan, replace(spec.system, hamiltonian=operator), strict=True)
    else:
        plan = lower_spec(spec, System(G, operator.hilbert, operator), bindings)
    with TaskRunner(progress) as runner:
        return solve_sector(operator, plan, n, max_memory, runner, SpinLabeller(H))


def require_level_count(n: object, minimum: int) -> None:
    """Raise `SpecError` unless `n` is an integer of at least `minimum`."""
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or int(n) < minimum:
        raise SpecError(
            f"n is the number of energies, and must be an integer of at least {minimum}, not {n!r}"
        )


def lower_spec(spec: Spec | None, system: System, bindings: dict[str, Any]) -> Plan:
    """Compile `spec`, which may be empty, and check it against the Hamiltonian even if `strict=False`.

    Args:
        spec: The spec, or None for the whole space.
        system: The lattice, the space and the Hamiltonian.
        bindings: Options of `compile`, and values of the spec's free names.

    Returns:
        The plan.
    """
    if spec is None or not str(spec).strip():
        return Plan(system.space, ())
    options = {"G": system.graph, "hilbert": system.hilbert, "hamiltonian": system.hamiltonian}
    plan = compile(spec, **options, **bindings).plan
    if not bindings.get("strict", True):
        verify_plan(plan, system, strict=True)  # the orbit basis is valid only for symmetries of H
    return plan


def solve_sector(
    operator: OperatorReader,
    plan: Plan,
    n: int,
    max_memory: float | None,
    runner: TaskRunner,
    labeller: SpinLabeller,
) -> Spectrum:
    """Compute the `n` lowest eigenpairs in the range of a checked `plan`, one irrep at a time.

    Args:
        operator: The Hamiltonian.
        plan: Defines the sector.
        n: The number of eigenpairs.
        max_memory: The memory limit in bytes. None means the free memory.
        runner: Provides the threads and reports the progress.
        labeller: Computes the total spins on demand, unless `plan` fixes them.

    Returns:
        The spectrum.
    """
    restrictions, subspace = plan.require_subspace().restrictions, plan.final_subspace.unrestricted
    spin = next(
        (restriction for restriction in restrictions if isinstance(restriction, SpinRestriction)), None
    )
    budget, irreps = create_memory_budget(subspace, max_memory), decompose_into_irreps(subspace.sector)
    operators: list[RowSource] = [operator] if spin is None else [operator, spin.operator]
    budget.reserve_memory(
        max(_estimate_solver_bytes(operators, subspace, irrep, n, budget) for irrep in irreps)
    )
    vectors, dimension = [], 0
    for irrep in irreps:
        basis = build_orbit_basis(subspace, irrep, budget, runner)
        eigenspace = build_spin_eigenspace(spin, basis, runner) if spin and len(basis) else None
        if not len(basis) or (spin and not eigenspace):
            continue
        dimension += (eigenspace.dimension if eigenspace else len(basis)) * len(irrep.partners)
        matrix, count = build_sector_matrix(operator, basis, runner), math.ceil(n / len(irrep.partners))
        eigenpairs = eigensolver.compute_lowest_eigenpairs(matrix, count, budget.spare_bytes / 2, eigenspace)
        del matrix  # freed before the next irrep's is built
        vectors += [
            ExactVector(float(energy), coefficients, basis, partner)
            for energy, coefficients in zip(*eigenpairs, strict=True)
            for partner in irrep.partners
        ]
    if not vectors:
        raise EmptySector("no state lies in this sector", plan.steps[-1].span if plan.steps else None)
    vectors.sort(key=lambda vector: vector.energy)
    energies = np.array([vector.energy for vector in vectors[:n]])
    return Spectrum(
        energies, dimension, tuple(vectors), spin.twice_spin / 2 if spin else labeller, plan.notes
    )


def _estimate_solver_bytes(
    operators: list[RowSource], subspace: Subspace, irrep: Irrep, n: int, budget: MemoryBudget
) -> float:
    """Estimate the memory of the basis, the matrices and the eigensolver, in bytes per state."""
    probes, partner_count = subspace.kept_configurations, len(irrep.partners)
    row_length = sum(
        operator.read_rows(probes[: operator.batch_size])[2].mean() if len(probes) else 1
        for operator in operators
    )
    is_real = np.isrealobj(irrep.matrices) and subspace.sector.group.elements.has_real_angles
    entry_bytes = 8 if is_real and operators[0].dtype.kind == "f" else 16
    size = min(budget.state_count // partner_count, 2**53)
    count = min(math.ceil(n / partner_count), size)
    is_dense = eigensolver.uses_dense_solver(size, count)
    vector_count = 2 * (size + count) if is_dense else _LANCZOS_VECTOR_COUNT * (1 + count)
    row_bytes = (
        _ROW_LENGTH_MARGIN * row_length * irrep.matrices.shape[1] * (entry_bytes + _COLUMN_INDEX_BYTES)
    )
    return (estimate_basis_bytes(subspace, irrep) + row_bytes + vector_count * entry_bytes) / partner_count
