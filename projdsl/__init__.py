"""One line of text to a symmetry-projected neural quantum state.

Names load on first use, so that parsing and checking a spec need neither JAX nor NetKet.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from projdsl import exact as exact
    from projdsl import models as models
    from projdsl.cli.repl.loop import repl as repl
    from projdsl.cli.tree import tree as tree
    from projdsl.config.embedding import SpecString as SpecString
    from projdsl.config.embedding import load_spec as load_spec
    from projdsl.config.embedding import spec_validator as spec_validator
    from projdsl.drivers.vmc_sr import VMC_SR as VMC_SR
    from projdsl.errors import SpecError as SpecError
    from projdsl.exact import lowest as lowest
    from projdsl.language.builtins.groups import automorphisms as automorphisms
    from projdsl.language.plugins import hamiltonian as hamiltonian
    from projdsl.language.plugins import lattice as lattice
    from projdsl.language.plugins import model as model
    from projdsl.language.plugins import observable as observable
    from projdsl.language.plugins import stage as stage
    from projdsl.nn.amplitude import Amplitude as Amplitude
    from projdsl.nn.transforms import NetworkStep as NetworkStep
    from projdsl.pipeline import Pipeline as Pipeline
    from projdsl.pipeline import compile as compile
    from projdsl.pipeline import project as project
    from projdsl.pipeline import weight as weight
    from projdsl.pipeline import wrap as wrap
    from projdsl.plan.steps import Outcome as Outcome
    from projdsl.runs.penalties import penalize as penalize
    from projdsl.runs.persistence import load as load
    from projdsl.runs.persistence import load_system as load_system
    from projdsl.runs.persistence import save as save
    from projdsl.runs.runner import run as run
    from projdsl.sampling.orbit_sampler import OrbitSampler as OrbitSampler
    from projdsl.syntax import parse as parse
    from projdsl.vqs.projection import unwrap as unwrap

_LAZY_EXPORTS = {
    "Amplitude": "nn.amplitude",
    "NetworkStep": "nn.transforms",
    "Outcome": "plan.steps",
    "OrbitSampler": "sampling.orbit_sampler",
    "Pipeline": "pipeline",
    "SpecError": "errors",
    "SpecString": "config.embedding",
    "VMC_SR": "drivers.vmc_sr",
    "automorphisms": "language.builtins.groups",
    "compile": "pipeline",
    "load": "runs.persistence",
    "load_spec": "config.embedding",
    "load_system": "runs.persistence",
    "lowest": "exact",
    "model": "language.plugins",
    "hamiltonian": "language.plugins",
    "lattice": "language.plugins",
    "observable": "language.plugins",
    "parse": "syntax",
    "penalize": "runs.penalties",
    "project": "pipeline",
    "repl": "cli.repl.loop",
    "run": "runs.runner",
    "save": "runs.persistence",
    "spec_validator": "config.embedding",
    "stage": "language.plugins",
    "tree": "cli.tree",
    "unwrap": "vqs.projection",
    "weight": "pipeline",
    "wrap": "pipeline",
}

__all__ = [*_LAZY_EXPORTS, "exact", "models"]


def __getattr__(name: str) -> Any:
    if name in ("exact", "models"):
        return importlib.import_module(f"projdsl.{name}")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'projdsl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"projdsl.{_LAZY_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
