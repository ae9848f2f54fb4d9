"""The mean-field state that a fermionic model starts from, chosen for the sector that it will train in."""

import numpy as np

from projdsl.models.couplings import estimate_couplings
from projdsl.models.fermion_model import FermionModel
from projdsl.models.initialization import Variables, embed_slater_state, mean_field_start
from projdsl.models.start_selection import select_state
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Assume, Canon, Phase
from projdsl.runs.problem import Problem

_MAX_SITE_COUNT = 144  # the comparison costs the fourth power of the size
_MAX_GROUP_ORDER = 4096


def create_mean_field_variables(
    problem: Problem, index: int, model: FermionModel, seed: int, notes: list[str]
) -> Variables:
    """Create the variables of a phase that has no earlier state to start from.

    Args:
        problem: The run.
        index: The phase.
        model: Its network.
        seed: The seed of the hidden layers.
        notes: Receives a note on the state that was chosen.

    Returns:
        The best of several Hartree-Fock states with a Gutzwiller factor. Where their energies cannot be
        estimated, or none has weight in the sector, the result of `mean_field_start`.
    """
    system, target_index = problem.system, _find_projected_descendant(problem, index)
    pipeline = (
        None if target_index is None else problem.compile_pipeline(problem.phases[target_index].projector)
    )
    selection = None
    if model.hilbert.n_orbitals <= _MAX_SITE_COUNT and (pipeline is None or _is_group_average(pipeline.plan)):
        couplings = estimate_couplings(system.hamiltonian)
        if couplings.is_exact:
            sector = pipeline.plan.final_subspace.sector if pipeline else None
            is_complex = np.dtype(model.param_dtype).kind == "c"
            selection = select_state(couplings, system.geometry, sector, is_complex=is_complex)
    if selection is None:
        return mean_field_start(model, system.hamiltonian, seed=seed)
    location = "" if target_index is None else f" in the sector of phase {target_index + 1}"
    notes.append(
        f"The orbitals start from {selection.description}. Of {selection.candidate_count} mean-field states "
        f"with a Gutzwiller factor, it has the lowest energy{location}: "
        f"{selection.energy.mean:.5g} ± {selection.energy.error:.2g}."
    )
    return embed_slater_state(model, selection.orbitals, selection.jastrow, seed)


def _find_projected_descendant(problem: Problem, index: int) -> int | None:
    """Return `index` if that phase is projected, or else the first projected phase that descends from it."""
    lineage = {index}
    for later_index, phase in enumerate(problem.phases[index:], index):
        if later_index == index or phase.parent_index in lineage:
            if phase.projector:
                return later_index
            lineage.add(later_index)
    return None


def _is_group_average(plan: Plan) -> bool:
    """Return whether `plan` averages the network itself over its final sector, apart from correlators."""
    if not plan.defines_sector or any(isinstance(step, Phase | Canon | Assume) for step in plan.steps):
        return False
    return not plan.final_subspace.masks and len(plan.final_subspace.sector.group) <= _MAX_GROUP_ORDER
