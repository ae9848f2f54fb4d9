"""The trainer of `projdsl run`, with its default settings, for scripts that time projdsl alone."""

from typing import NamedTuple

import netket as nk

from projdsl.config.schema import RunConfig
from projdsl.runs.initial_state import build_initial_state
from projdsl.runs.problem import Problem
from projdsl.runs.trainer import Trainer


class Case(NamedTuple):
    """A system, a model and a projector, each written as in a run file."""

    lattice: str
    hilbert: str
    hamiltonian: str
    model: str
    projector: str = "group(space(G)) |> spinflip(1)"


def create_trainer(
    case: Case, sample_count: int, *, sample_terms: bool, seed: int = 0
) -> tuple[Trainer, nk.operator.AbstractOperator]:
    """Return a trainer at the initial parameters of `case`, and the Hamiltonian."""
    system = {"lattice": case.lattice, "hilbert": case.hilbert, "hamiltonian": case.hamiltonian}
    phase = {"model": case.model, "projector": case.projector, "samples": sample_count}
    phase["sample_terms"] = sample_terms
    config = RunConfig.model_validate({"system": system, "seed": seed, "train": [phase]})
    problem = Problem(config)
    state, _ = build_initial_state(problem, 0, [])
    return Trainer(state, problem.system.hamiltonian, config.train[0]), problem.system.hamiltonian
