"""The state that a phase starts from, and the penalty that it trains with."""

from collections.abc import Sequence

from netket.vqs import MCState

from projdsl.models.fermion_model import FermionModel
from projdsl.models.initialization import Variables, perturb_variables, warm_start
from projdsl.runs.checkpoint import PhaseRecord
from projdsl.runs.live_objects import is_placeholder
from projdsl.runs.local_start import localize_hidden_units
from projdsl.runs.mean_field import create_mean_field_variables
from projdsl.runs.penalties import Penalty
from projdsl.runs.problem import Problem
from projdsl.runs.saved_state import SavedState
from projdsl.runs.state_variables import create_variables
from projdsl.vqs.annihilation import AnnihilatedState

_RELATIVE_NOISE = 0.1


def build_initial_state(
    problem: Problem, index: int, records: Sequence[PhaseRecord]
) -> tuple[MCState, list[str]]:
    """Build the state that phase `index` starts from.

    Args:
        problem: The run.
        index: The phase.
        records: The records of the earlier phases.

    Returns:
        The state, and notes on its projector and its origin.

    Raises:
        AnnihilatedState: If the start has no component in the sector, and noise cannot be added or fails.
    """
    phase = problem.phases[index]
    pipeline = problem.compile_pipeline(phase.projector)
    notes = [str(note) for note in pipeline.notes] if pipeline else []
    variables, source = _select_initial_variables(problem, index, records, notes)
    noise_seed = problem.derive_seed(index, "noise")
    if phase.steps and phase.parent_index is not None and phase.parent_index + 1 in phase.orthogonal_to:
        # The parent state is a stationary point of both the energy and the overlap.
        variables = perturb_variables(variables, _RELATIVE_NOISE, noise_seed)
    try:
        return problem.build_state(index, variables, phase.projector, source), notes
    except AnnihilatedState:
        if not phase.steps:
            raise
    notes.append(
        f"The starting state lies wholly outside this sector, so seeded noise of {_RELATIVE_NOISE:.0%} "
        "was added to its parameters to break the symmetry."
    )
    variables = perturb_variables(variables, _RELATIVE_NOISE, noise_seed)
    return problem.build_state(index, variables, phase.projector, source), notes


def _select_initial_variables(
    problem: Problem, index: int, records: Sequence[PhaseRecord], notes: list[str]
) -> tuple[Variables, SavedState | None]:
    """The network's variables and the state that they come from. Notes are appended to `notes`."""
    phase, model, hilbert = problem.phases[index], problem.build_model(index), problem.system.hilbert
    if isinstance(phase.start_from, str):
        source = problem.read_external_start(phase.start_from)
        notes.append(f"The parameters come from {source.source_name}.")
        return problem.import_variables(index, source), source
    # All sectors of one table share the seed of the first.
    first_index = [other.table_index for other in problem.phases].index(phase.table_index)
    seed = problem.derive_seed(first_index, "parameters")
    if (parent_index := phase.parent_index) is not None:
        parent, parent_model = problem.phases[parent_index], problem.build_model(parent_index)
        source = SavedState.from_record(records[parent_index], parent, f"phase {parent_index + 1}")
        if parent.projector and parent.steps and not phase.projector:
            notes.append(f"This phase is not projected: {source.source_name}'s projector is not inherited.")
        parent_variables = problem.restore_variables(parent_model, source)
        if (variables := warm_start(model, parent_model, parent_variables, hilbert, seed=seed)) is not None:
            return variables, source
        notes.append(
            f"{phase.model} cannot hold the parameters of {parent.model}, so it is initialised anew."
        )
    if isinstance(model, FermionModel):
        return create_mean_field_variables(problem, index, model, seed, notes), None
    variables = create_variables(model, hilbert, seed)
    if is_placeholder(phase.model):  # a model object keeps its own initializers
        return variables, None
    return localize_hidden_units(model, variables, problem.system, seed), None


def build_phase_penalty(problem: Problem, index: int, records: Sequence[PhaseRecord]) -> Penalty | None:
    """The penalty of phase `index`, or None if it has neither `orthogonal_to` nor `spin_penalty`."""
    phase = problem.phases[index]
    if not phase.orthogonal_to and not phase.spin_penalty:
        return None
    references = [problem.restore_state(number - 1, records) for number in phase.orthogonal_to]
    return Penalty(problem.system.hamiltonian, references, phase.overlap_penalty, phase.spin_penalty)
