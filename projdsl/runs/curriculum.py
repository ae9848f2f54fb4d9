"""The levels of a phase: a chain of subgroups, and then the sector that its projector defines."""

from netket.vqs import MCState

from projdsl.config.schema import Phase
from projdsl.nn.wrappers import Wrapper
from projdsl.plan.curriculum import derive_curriculum
from projdsl.plan.plan import Plan
from projdsl.runs.checkpoint import PhaseRecord
from projdsl.vqs.netket_internals import get_module
from projdsl.vqs.projection import project_state

_TIME_FRACTION_PER_SUBGROUP = 0.15
_MAX_SHARES = 3
_MIN_STEPS = 100
_MIN_MINUTES = 2
"""A shorter phase does not repay the compilation of a subgroup."""
_MIN_DIMENSION = 10**5
"""In a smaller sector the samples share their neighbors' orbits, so the whole group costs little."""


def _derive_plans(state: MCState) -> list[Plan]:
    model = get_module(state)
    return derive_curriculum(model.plan.optimised) if isinstance(model, Wrapper) else []


def select_subgroup_orders(state: MCState, phase: Phase, is_untrained: bool) -> list[int]:
    """Return the number of terms of each subgroup that `phase` trains under before the sector of `state`."""
    is_long = phase.steps >= _MIN_STEPS if phase.minutes is None else phase.minutes >= _MIN_MINUTES
    has_penalty = phase.orthogonal_to or phase.spin_penalty
    if not phase.curriculum or not is_untrained or not is_long or has_penalty:
        return []
    orders = [plan.passes for plan in _derive_plans(state)]
    dimension = get_module(state).plan.written.final_subspace.dimension if orders else 0
    return orders if dimension is None or dimension >= _MIN_DIMENSION else []


class Curriculum:
    """Moves a phase through its levels, and keeps the position in `record.subgroup_end_steps`.

    Args:
        state: The state under the phase's own projector.
        phase: The settings. Each subgroup gets `steps` additional steps, or a fraction of `minutes`.
        record: The progress of the phase, with the result of `select_subgroup_orders`.

    Attributes:
        state: The state of the current level.
    """

    def __init__(self, state: MCState, phase: Phase, record: PhaseRecord) -> None:
        self.state, self._record = state, record
        level_count = len(record.subgroup_orders) + 1
        self._fraction = _TIME_FRACTION_PER_SUBGROUP if phase.minutes else 1 / level_count
        self._plans: list[Plan] = []
        if record.subgroup_orders:
            plans = {plan.passes: plan for plan in _derive_plans(state)}
            self._plans = [
                *(plans[order] for order in record.subgroup_orders),
                get_module(state).plan.written,
            ]
            if self._is_in_subgroup:
                self._enter_level()

    @property
    def _level(self) -> int:
        return len(self._record.subgroup_end_steps)

    @property
    def _is_in_subgroup(self) -> bool:
        return self._level < len(self._record.subgroup_orders)

    def _enter_level(self) -> None:
        pipeline = self.state.pipeline
        self.state = project_state(self.state, self._plans[self._level], 0, optimise=True)
        self.state.pipeline = pipeline

    def _is_level_complete(self, progress: float) -> bool:
        # Under a time budget, compilation alone can take a level's share.
        step_count = len(self._record.energies) - max(self._record.subgroup_end_steps, default=0)
        share_count = 1 if step_count >= _MIN_STEPS else _MAX_SHARES
        return progress >= min(1, (self._level + share_count) * self._fraction)

    def advance_to(self, progress: float) -> bool:
        """Enter the level at the fraction `progress` of the phase, and return whether `state` is new."""
        first_level = self._level
        while self._is_in_subgroup and self._is_level_complete(progress):
            self._record.subgroup_end_steps.append(len(self._record.energies))
        if self._level > first_level:
            self._enter_level()
        return self._level > first_level

    def get_schedule_position(self, progress: float) -> float:
        """Return the position in the learning-rate schedule, which decays in the last level only."""
        start = self._level * self._fraction
        return 0.0 if self._is_in_subgroup else (progress - start) / (1 - start)
