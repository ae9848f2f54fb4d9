"""Every sector of a system, with its dimension and its lowest energies."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from projdsl.exact.memory_budget import TooLarge
from projdsl.exact.operators import OperatorReader
from projdsl.exact.spectrum import lower_spec, require_level_count, solve_sector
from projdsl.exact.task_runner import TaskRunner
from projdsl.exact.total_spin import SpinLabeller
from projdsl.exact.vectors import are_degenerate
from projdsl.language import System
from projdsl.language.sectors import list_sector_specs
from projdsl.plan.checks import EmptySector
from projdsl.syntax import parse

if TYPE_CHECKING:
    from netket.graph import AbstractGraph
    from netket.hilbert import DiscreteHilbert
    from netket.operator import DiscreteOperator

_LABEL_PATTERN = re.compile(r"(?<=chars=)[^,()]+(?:\(\d+\))?|\bm=\d+|spinflip\(-?1\)")


@dataclass(frozen=True)
class SectorRow:
    """One sector of the table that `sectors` returns.

    Attributes:
        spec: The spec that defines the sector.
        dimension: The number of states, or None if they can be neither counted nor enumerated.
        degeneracy: The number of momenta that have a sector with the same spectrum.
        momentum: The Cartesian momentum, or None without translations.
        label: The quantum numbers other than momentum, such as `B1, spinflip(-1)`.
        energies: The lowest energies, in ascending order.
        ground: Whether the sector contains the lowest energy. It is false unless all sectors were solved.
        refusal: The message of `TooLarge`, if the sector was not solved.
        spins: The total spin S for each of `energies`, or None if S² is not conserved.
    """

    spec: str
    dimension: int | None
    degeneracy: int
    momentum: tuple[float, ...] | None
    label: str
    energies: tuple[float, ...] = ()
    ground: bool = False
    refusal: str | None = None
    spins: tuple[float, ...] | None = None


def sectors(
    H: "DiscreteOperator | None" = None,
    *,
    hilbert: "DiscreteHilbert | None" = None,
    G: "AbstractGraph | None" = None,
    within: str | None = None,
    n: int = 1,
    max_memory: float | None = None,
    progress: bool = True,
    **bindings: Any,
) -> list[SectorRow]:
    """List the non-empty sectors of the symmetries that preserve the Hilbert space and `H`.

    Args:
        H: A Hermitian discrete NetKet operator. Without one, only dimensions are computed.
        hilbert: The Hilbert space. The default is that of `H`.
        G: The lattice or graph.
        within: Stages that precede those of every sector, such as `gauss(mod=3)` or `total_spin(0)`.
        n: The number of energies in each sector, which may be 0.
        max_memory: The memory limit in bytes. A sector that exceeds it gets a `refusal`.
        progress: Whether a long scan reports its progress on standard error.
        **bindings: Values of the free names in `within`.

    Returns:
        One row for each sector. Momenta that the point group relates share a row.

    Raises:
        SpecError: `within` defines no sector, or `n` is not a non-negative integer.
    """
    require_level_count(n, minimum=0)
    operator = None if H is None else OperatorReader(H)
    system = System(G, operator.hilbert if hilbert is None and operator else hilbert, operator)
    lower_spec(within, system, bindings).require_subspace()
    prefix = [str(parse(within))] if within and within.strip() else []
    listing = [(s.spec, s.degeneracy, s.momentum) for s in list_sector_specs(system, prefix, bindings)]
    rows, labeller = [], SpinLabeller(H)
    with TaskRunner(progress) as runner:
        for index, (stages, degeneracy, momentum) in enumerate(listing or [("", 1, None)], start=1):
            runner.title = f"sector {index} of {len(listing) or 1}"
            runner.start_stage("counting", 1)
            runner.report_progress(0)
            spec = " |> ".join(filter(None, [*prefix, stages]))
            k = None if momentum is None else tuple(momentum.tolist())
            row = SectorRow(spec, None, degeneracy, k, ", ".join(_LABEL_PATTERN.findall(stages)))
            try:
                plan = lower_spec(spec, system, bindings)
                row = replace(row, dimension=plan.require_subspace().dimension)
                if operator and n:
                    spectrum = solve_sector(operator, plan, n, max_memory, runner, labeller)
                    energies = tuple(spectrum.energies.tolist())
                    row = replace(row, dimension=spectrum.dimension, energies=energies, spins=spectrum.spins)
            except EmptySector:
                continue
            except TooLarge as error:
                row = replace(row, refusal=error.message)
            rows.append(row)
    return _mark_ground_sectors(rows)


def _mark_ground_sectors(rows: list[SectorRow]) -> list[SectorRow]:
    if not all(row.energies for row in rows):
        return rows
    ground_energy = min(row.energies[0] for row in rows)
    return [replace(row, ground=are_degenerate(row.energies[0], ground_energy)) for row in rows]
