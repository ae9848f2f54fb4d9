"""Construction of a run's system, models, pipelines and NetKet states from its settings."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import flax.linen as nn
import numpy as np
from netket.vqs import MCState

from projdsl.config.schema import RunConfig
from projdsl.errors import ModelError, RunError, Span
from projdsl.language import evaluate_expression
from projdsl.language.builtins.models import PRECISION
from projdsl.language.builtins.observables import build_observable
from projdsl.models.initialization import (
    Variables,
    warm_start,
)
from projdsl.nn.external import Adapter
from projdsl.nn.wrappers import get_plan
from projdsl.pipeline import Pipeline, compile
from projdsl.plan.observables import Observable
from projdsl.runs.chains import equilibrate_chains
from projdsl.runs.checkpoint import PhaseRecord
from projdsl.runs.live_objects import LiveObjects, build_live_system, get_live_object, is_placeholder
from projdsl.runs.optimiser import select_sample_count
from projdsl.runs.penalties import build_total_spin_estimator
from projdsl.runs.saved_state import SavedState, read_saved_state
from projdsl.runs.state_variables import create_variables, restore_network_variables
from projdsl.sampling.defaults import build_default_sampler
from projdsl.sampling.rules import select_sampler
from projdsl.vqs.annihilation import AnnihilatedState
from projdsl.vqs.projection import accelerate_state, as_linen

_MAX_DEFAULT_CHAIN_COUNT = 1024


class Problem:
    """The live objects that a run's settings describe. Phases are identified by their zero-based index."""

    def __init__(self, config: RunConfig, live_objects: LiveObjects | None = None) -> None:
        """Build the system of `config`, whose placeholders are keys of `live_objects`."""
        self.config, self.phases = config, config.phases
        self._live_objects = live_objects or {}
        self.system = build_live_system(config.system, self._live_objects)
        self._pipelines: dict[str, Pipeline] = {}
        self._models: dict[str, nn.Module] = {}
        self._external_starts: dict[str, SavedState] = {}

    def check(self, records: Sequence[PhaseRecord] = ()) -> None:
        """Validate every phase's model, projector, sampler, start and observables before training starts.

        Args:
            records: The progress of a resumed run. Its finished phases are skipped.

        Raises:
            SpecError: For the first phase that cannot run.
        """
        for index in range(sum(record.result is not None for record in records), len(self.phases)):
            phase = self.phases[index]
            self.build_observables(index)
            if phase.spin_penalty:
                build_total_spin_estimator(self.system.space)
            if isinstance(phase.start_from, str) and index >= len(records):
                self.import_variables(index, self.read_external_start(phase.start_from))
            self._check_projector(index)

    def _check_projector(self, index: int) -> None:
        model, spec = self.build_model(index), self.phases[index].projector
        pipeline = self.compile_pipeline(spec)
        steps = pipeline.plan.steps if pipeline else ()
        if steps and not steps[0].requires_flat_input:
            advice = "A run's models take flat configurations. Reshape them inside a model of your own."
            raise RunError("a run cannot use view", steps[0].span, advice)
        if self.phases[index].sampler != "auto" or any(step.requires_model_check for step in steps):
            # Training reuses the code that this compiles.
            with contextlib.suppress(AnnihilatedState):
                self.build_state(index, create_variables(model, self.system.hilbert, 0), spec)

    def build_model(self, index: int) -> nn.Module:
        """The bare network of phase `index`."""
        return self._evaluate_model(self.phases[index].model)

    def _evaluate_model(self, text: str) -> nn.Module:
        """Equal texts give one object, so that they share compiled code."""
        if text not in self._models:
            if is_placeholder(text):
                model = get_live_object(text, self._live_objects)
            else:
                model = evaluate_expression(text, "model", self.system, {PRECISION: self.config.precision})
            try:
                self._models[text] = as_linen(model)
            except TypeError:
                advice = "Return a Flax linen or nnx module."
                raise ModelError(f"the model {text} is a {type(model).__name__}", None, advice) from None
        return self._models[text]

    def import_variables(self, index: int, saved: SavedState) -> Variables:
        """Variables at which the network of phase `index` equals the network of another run or of a file.

        Raises:
            ModelError: If the network cannot hold them.
        """
        model, hilbert = self.build_model(index), self.system.hilbert
        seed = self.derive_seed(index, "parameters")
        has_expression = saved.model_text is not None and not is_placeholder(saved.model_text)
        source = self._evaluate_model(saved.model_text or "") if has_expression else model
        template = create_variables(source, hilbert, seed)
        source_variables = restore_network_variables(template, saved.variables, saved.source_name)
        variables = warm_start(model, source, source_variables, hilbert, seed=seed)
        if variables is None:
            message = f"{self.phases[index].model} cannot hold the parameters of {saved.model_text}"
            raise ModelError(message, None, f"That is the model in {saved.source_name}.")
        return variables

    def compile_pipeline(self, spec: str | None) -> Pipeline | None:
        """The pipeline of `spec` on the run's system, or None for an empty spec."""
        if not spec:
            return None
        if spec not in self._pipelines:
            system = self.system
            self._pipelines[spec] = compile(
                spec, hilbert=system.hilbert, hamiltonian=system.hamiltonian, G=system.graph
            )
        return self._pipelines[spec]

    def is_untrained(self, index: int) -> bool:
        """Whether phase `index` starts from new parameters, and not from another phase or run."""
        phase = self.phases[index]
        return phase.parent_index is None and phase.start_from is None

    def derive_seed(self, index: int, purpose: str) -> int:
        """A 31-bit seed that depends on the run's `seed`, the phase `index` and `purpose`."""
        sequence = np.random.SeedSequence([self.config.seed, index, *purpose.encode()])
        return int(sequence.generate_state(1)[0] >> 1)

    def build_state(
        self,
        index: int,
        variables: Variables,
        spec: str | None,
        source: SavedState | None = None,
    ) -> MCState:
        """Build a state with the network and the sampler of phase `index`, and equilibrate its chains.

        Args:
            index: The phase.
            variables: The variables of the bare network.
            spec: The projector, if any.
            source: A state that provides the variables of the leading stages that `spec` shares with it.

        Raises:
            AnnihilatedState: If the network has no component in the sector of `spec`.
        """
        phase = self.phases[index]
        pipeline, model = self.compile_pipeline(spec), self.build_model(index)
        sample_count = phase.samples or select_sample_count(phase, pipeline.passes if pipeline else 1)
        chain_length = -(-sample_count // _MAX_DEFAULT_CHAIN_COUNT)
        chain_count = phase.chains or -(-sample_count // chain_length)
        system = self.system
        sampler = build_default_sampler(system.hilbert, system.graph, chain_count, phase.sweep, phase.sampler)
        sample_count += -sample_count % sampler.n_chains
        if pipeline is None:  # otherwise `project` does this
            sampler = select_sampler(sampler, model, variables, get_plan(model, system.space), sample_count)
        bare_state = MCState(
            sampler,
            model,
            variables=variables,
            n_samples=sample_count,
            n_discard_per_chain=0,
            sampler_seed=self.derive_seed(index, "samples"),
        )
        state = pipeline.project(bare_state) if pipeline else accelerate_state(bare_state)
        # `project` equilibrates the chains itself.
        if pipeline is None or (source is not None and source.copy_stage_variables(state)):
            equilibrate_chains(state)
        return state

    def restore_state(self, index: int, records: Sequence[PhaseRecord], spec: str | None = None) -> MCState:
        """The saved state of phase `index`, under `spec` or, if that is None, under its own projector."""
        saved = SavedState.from_record(records[index], self.phases[index], f"phase {index + 1}")
        spec = saved.spec if spec is None else spec
        variables = self.restore_variables(self.build_model(index), saved)
        return self.build_state(index, variables, spec, saved)

    def restore_variables(self, model: nn.Module, saved: SavedState) -> Variables:
        """The network variables of `saved`, in the tree structure of `model`."""
        if not isinstance(model, Adapter):  # a linen module's tree is already in the saved form
            return saved.variables
        template = create_variables(model, self.system.hilbert, 0)
        return restore_network_variables(template, saved.variables, saved.source_name)

    def build_observables(self, index: int) -> dict[str, Observable]:
        """The observables that phase `index` measures, by their expressions."""
        return {text.strip(): build_observable(text, self.system) for text in self.phases[index].measure}

    def read_external_start(self, path: str) -> SavedState:
        """The state in the run directory or the file `path`. It is read once, so a run may overwrite it."""
        if path not in self._external_starts:
            try:
                self._external_starts[path] = read_saved_state(Path(path).expanduser())
            except RunError as error:
                raise error.with_default_span(Span(path, 0, len(path))) from None
        return self._external_starts[path]
