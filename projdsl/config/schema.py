"""The keys, types and defaults of a run file. This module does not import JAX."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

_MAX_PHASE_COUNT = 100
_DEFAULT_STEPS = 300


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _parse_start(value: object) -> int | str:
    """A phase number, which may be written as a string of digits, or a path."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str) and value.strip() and not value.strip().removeprefix("-").isdecimal():
        return value
    number = int(value) if isinstance(value, str) and value.strip() else value
    if isinstance(number, bool) or not isinstance(number, int | float) or number < 1 or number % 1:
        raise ValueError(f"expected a phase number from 1 up, or a path, not {repr(value)[:70]}")
    return int(number)


def _require_distinct_list(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected a list in square brackets, not {repr(value)[:70]}")
    if duplicates := [item for index, item in enumerate(value[:_MAX_PHASE_COUNT]) if item in value[:index]]:
        raise ValueError(f"{repr(duplicates[0])[:70]} is listed twice")
    if any(isinstance(item, str) and not item.strip() for item in value):
        raise ValueError("the list holds an empty string")
    return value


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Real = Annotated[float, BeforeValidator(_reject_boolean)]
Start = Annotated[int | str, PlainValidator(_parse_start)]
PhaseNumbers = Annotated[
    list[Annotated[Integer, Field(ge=1)]],
    BeforeValidator(_require_distinct_list),
    AfterValidator(_require_distinct_list),  # 1 and "1" are equal only after conversion
]
Expressions = Annotated[list[str], BeforeValidator(_require_distinct_list)]


class Settings(BaseModel):
    """An immutable table of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class SystemConfig(Settings):
    """The physical problem."""

    lattice: str = Field(description="The lattice or graph, such as `square(4)`. Specs know it as `G`.")
    hilbert: str = Field(description="The space, such as `fermions(7, 7)`.")
    hamiltonian: str = Field(description="The Hamiltonian, such as `hubbard(U=8)`.")


class Phase(Settings):
    """A sequence of optimisation steps, followed by a measurement on new samples."""

    model: str | None = Field(
        None,
        description="The network, such as `backflow(width=64)`. By default, that of an earlier phase.",
    )
    projector: str | None = Field(None, description="The spec, with the lattice as `G`. It is not inherited.")
    sectors: Expressions = Field(
        [],
        max_length=_MAX_PHASE_COUNT,
        description="Specs that each follow `projector` in a phase of their own, from one start.",
    )
    start_from: Start | None = Field(
        None,
        description="An earlier phase, counted from 1, a run's directory, or a file from `projdsl.save`. "
        "By default, the previous phase.",
    )
    orthogonal_to: PhaseNumbers = Field(
        [],
        max_length=_MAX_PHASE_COUNT,
        description="Earlier phases, whose overlaps with this state are penalised.",
    )
    overlap_penalty: Real | None = Field(
        None,
        gt=0,
        le=1e9,
        description="The weight of each squared overlap. By default, a local excitation's energy.",
    )
    spin_penalty: Real = Field(0.0, ge=0, le=1e9, description="λ, to train on H + λS² with S = σ/2.")
    steps: Integer = Field(_DEFAULT_STEPS, ge=0, le=10**7, description="Optimisation steps. 0 only measures.")
    minutes: Real | None = Field(
        None, gt=0, le=10**6, description="In place of `steps`, the wall time for compiling and training."
    )
    samples: Integer | None = Field(
        None,
        ge=16,
        le=2**16,
        description="Samples for each step, rounded up to a multiple of `chains`. By default 512, or with "
        "`minutes` on a CPU down to 64 for a large group.",
    )
    chains: Integer | None = Field(
        None, ge=2, le=2**16, description="Markov chains. By default, one for each sample, up to 1,024."
    )
    sampler: Literal["auto", "long_range", "local", "exchange"] = Field(
        "auto", description="The moves that the chains propose. `auto` and `long_range` suit every space."
    )
    sweep: Integer | None = Field(
        None, ge=1, le=10**6, description="Proposals between samples. By default, twice the number of modes."
    )
    learning_rate: Real | None = Field(
        None, gt=0, le=1e6, description="The first step's rate. By default, set by the Hamiltonian's scale."
    )
    schedule: Literal["cosine", "linear", "constant"] = Field(
        "cosine", description="How the learning rate and the step cap fall, to a twentieth of their start."
    )
    momentum: Real = Field(0.8, ge=0, lt=1, description="The share of the last update that is kept (SPRING).")
    diag_shift: Real | None = Field(
        None,
        gt=0,
        le=1e3,
        description="Added to the geometric tensor's diagonal. By default it follows the energy's variance.",
    )
    max_step: Real = Field(0.3, gt=0, le=1e6, description="The cap on the length of one step in parameters.")
    clip: Real = Field(
        5.0, gt=0, description="Clip local energies at this many mean deviations, for the update only."
    )
    blur: Real = Field(
        0.25,
        ge=0,
        le=0.5,
        description="The share of training samples that get a reweighted swap of two sites, so that "
        "amplitudes can change sign.",
    )
    sample_terms: bool = Field(
        True, description="Sample the group sum in training, where that is faster. Measurements stay exact."
    )
    curriculum: bool = Field(
        True, description="Start under subgroups of a large group, where that reaches a low energy sooner."
    )
    measure_samples: Integer = Field(
        8192, ge=16, le=10**8, description="The minimum number of samples for the closing measurement."
    )
    measure: Expressions = Field(
        [],
        max_length=_MAX_PHASE_COUNT,
        description="Observables for the closing measurement, such as `total_spin`.",
    )
    exact: bool | None = Field(None, description="Overrides the run's `exact` for this phase.")

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.minutes is not None and self.steps != _DEFAULT_STEPS:  # a checkpoint lists the default
            raise ValueError("steps and minutes both set the length of the phase: remove one")
        if self.overlap_penalty is not None and not self.orthogonal_to:
            raise ValueError("overlap_penalty has no effect without orthogonal_to")
        return self


class ResolvedPhase(Phase):
    """A phase with its inherited model, and with a `projector` that includes its `sector`."""

    model: str
    table_index: int
    """The index in `train` of the table that defines the phase."""
    parent_index: int | None
    """The index of the phase to start from, or None for a new or an external start."""
    sector: str | None
    """The phase's entry in `sectors`."""


class RunConfig(Settings):
    """A system and the phases that train a state for it."""

    seed: Integer = Field(0, ge=0, lt=2**32, description="Seeds the parameters and the samples.")
    precision: Literal["single", "double"] = Field(
        "single", description="The networks' floating-point precision."
    )
    exact: bool = Field(False, description="Also diagonalise each phase's sector, and sum its state exactly.")
    reference_energy: Real | None = Field(
        None, description="A known energy to compare with, where there is no exact one."
    )
    pictures: bool = Field(True, description="Draw the energy, densities, orbitals and weights at the end.")
    checkpoint_seconds: Real = Field(30.0, ge=0, le=10**6, description="The interval between checkpoints.")
    system: SystemConfig = Field(description="The physical problem.")
    train: list[Phase] = Field(min_length=1, max_length=_MAX_PHASE_COUNT, description="The phases, in order.")

    @model_validator(mode="after")
    def _validate_phases(self) -> Self:
        if self.train[0].model is None:
            raise ValueError('the first phase needs a model, such as model = "jastrow_slater" or "rbm"')
        if len(self.phases) > _MAX_PHASE_COUNT:
            raise ValueError(f"the run has {len(self.phases)} phases, and the limit is {_MAX_PHASE_COUNT}")
        return self

    @property
    def phases(self) -> list[ResolvedPhase]:
        """The phases in order: one for each table of `train`, or for each of its `sectors`."""
        phases: list[ResolvedPhase] = []
        for table_index, table in enumerate(self.train):
            phases += _resolve_table(table, table_index, phases)
        return phases

    def get_model_text(self, index: int) -> str:
        """The model of `phases[index]`."""
        return self.phases[index].model


def _resolve_table(table: Phase, table_index: int, earlier: list[ResolvedPhase]) -> list[ResolvedPhase]:
    count = len(earlier)
    source_number = table.start_from if isinstance(table.start_from, int) else count
    references = {"start from": [source_number], "be orthogonal to": table.orthogonal_to}
    for relation, numbers in references.items():
        if (number := max(numbers, default=0)) > count:
            raise ValueError(f"phase {count + 1} cannot {relation} phase {number}, which is not earlier")
    has_parent = count > 0 and not isinstance(table.start_from, str)
    shared: dict[str, Any] = dict(table) | {
        "model": table.model or earlier[source_number - 1].model,
        "table_index": table_index,
        "parent_index": source_number - 1 if has_parent else None,
    }
    sectors: list[str | None] = [*table.sectors] if table.sectors else [None]
    overrides: list[dict[str, Any]] = [
        {"projector": _join_specs(table.projector, sector), "sector": sector} for sector in sectors
    ]
    return [ResolvedPhase.model_construct(**shared | override) for override in overrides]


def _join_specs(first: str | None, second: str | None) -> str | None:
    separator = "\n|> " if first and "#" in first else " |> "  # a comment extends to the end of its line
    return separator.join(filter(None, [first, second])) or None
