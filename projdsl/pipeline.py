"""The compiler's entry points: from a spec and a system to projected models and states."""

import difflib
import html
import re
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from projdsl.errors import Note, SamplingError, SpecError
from projdsl.language import System
from projdsl.language.averaging import format_symmetry
from projdsl.language.lowering import lower_to_plan, verify_plan
from projdsl.plan import explanation, optimiser
from projdsl.plan.plan import Plan
from projdsl.syntax import nodes, parse
from projdsl.vqs.neuralqx import check_neuralqx_version

if TYPE_CHECKING:
    import flax.linen as nn
    import netket as nk
    from rich.text import Text

    type State = nk.vqs.VariationalState

_OPTION_NAMES = ("hilbert", "hamiltonian", "strict", "optimise", "sample_terms")
_MIN_SIMILARITY = 0.8


class Pipeline:
    """A spec, compiled and checked for one Hilbert space. `projdsl.compile` makes one."""

    def __init__(
        self,
        text: str,
        system: System,
        bindings: Mapping[str, Any],
        strict: bool = True,
        optimise: bool = True,
    ) -> None:
        self.text, self.system, self.bindings = text, system, dict(bindings)
        self.strict, self.optimise = strict, optimise
        self.plan = lower_to_plan(text, system, bindings, strict=strict)

    @cached_property
    def optimised(self) -> Plan:
        return optimiser.optimise_plan(self.plan) if self.optimise else self.plan

    @property
    def notes(self) -> tuple[Note, ...]:
        return self.plan.notes

    @property
    def passes(self) -> int:
        """Network passes for one amplitude. A state's own `passes` also counts its network's symmetry."""
        return self.optimised.passes

    @property
    def dimension(self) -> int | None:
        """The sector's dimension, or None where it cannot be counted or the stages define no sector."""
        if not self.plan.defines_sector:
            return None
        return self.plan.final_subspace.dimension

    def describe(self) -> dict[str, Any]:
        """Return the content of `explain` as JSON values."""
        name = partial(format_symmetry, self.system)
        return {
            "spec": str(self),
            **explanation.describe_plan(self.plan, self.optimised, self.dimension, name),
        }

    def explain(self) -> str:
        """Return the operator form, each stage's group and characters, the rewrites, notes and costs."""
        return explanation.format_description(self.describe())

    def _append_to_model(self, model: Any) -> tuple[Any, Plan]:
        """Return a model's bare network, and the plan of its existing steps followed by this pipeline's."""
        from projdsl.nn.wrappers import split_layers

        earlier, network = split_layers(model)
        if not earlier:
            return network, self.plan
        if getattr(model, "space", self.plan.space) != self.plan.space:
            raise SpecError(
                f"the model was wrapped for {model.space.hilbert}, not for {self.plan.space.hilbert}"
            )
        plan = Plan(self.plan.space, earlier + self.plan.steps)
        verify_plan(plan, self.system, strict=self.strict, start=len(earlier))
        return network, plan

    def wrap(self, model: Any, *, warn: bool = True) -> "nn.Module":
        """Project a model.

        Args:
            model: A linen, nnx or Equinox model.
            warn: False accepts `keep` and `gauss`. The caller must then ensure that sampling is ergodic.

        Returns:
            A Flax module with one `base` level for each stage.

        Raises:
            SamplingError: If a stage restricts the configurations and `warn` is true.
        """
        from projdsl.vqs.projection import as_linen, wrap_model

        for step in self.plan.steps if warn else ():
            if step.restricts_chains:
                raise SamplingError(
                    f"wrap cannot ensure that a sampler explores the configurations that {step.text} keeps",
                    step.span,
                    "Use projdsl.project, which selects the moves and the initial configurations.",
                    "For full summation or a sampler that is ergodic under the mask, pass warn=False.",
                )
        return wrap_model(*self._append_to_model(as_linen(model)), optimise=self.optimise)

    def project(self, state: "State", *, sample_terms: bool = False) -> "State":
        """Project a state.

        Args:
            state: A NetKet or neuraLQX state. It is not modified.
            sample_terms: Whether drivers train on sampled terms of the group sum. `expect` stays exact.

        Returns:
            A state of the same kind, with the variables and settings of `state`.

        Raises:
            SpecError: If the projection annihilates the state, or its sampler cannot sample the result.
        """
        from projdsl.vqs.projection import get_model, project_state
        from projdsl.vqs.training_values import TermSamplerCache

        model = get_model(state)
        self._check_hilbert_space(state)
        projected = project_state(
            state, self._append_to_model(model)[1], len(self.plan.steps), optimise=self.optimise
        )
        projected.pipeline = self
        if sample_terms:
            projected.term_sampler = TermSamplerCache()
        return projected

    def _check_hilbert_space(self, state: "State") -> None:
        if state.hilbert != self.plan.space.hilbert:
            raise SpecError(
                f"the state lives in {state.hilbert}, and the pipeline in {self.plan.space.hilbert}"
            )

    def __str__(self) -> str:
        return str(parse(self.text))

    def __repr__(self) -> str:
        return f"Pipeline({str(self)!r}, passes={self.passes})"

    def __rich__(self) -> "Text":
        from rich.text import Text

        return Text(self.explain())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.explain())}</pre>"

    def __reduce__(self) -> tuple[Any, ...]:
        system = System(self.system.graph, self.system.hilbert, self.system.hamiltonian)
        return Pipeline, (self.text, system, self.bindings, self.strict, self.optimise)

    def __copy__(self) -> "Pipeline":
        return self

    def __deepcopy__(self, memo: Any) -> "Pipeline":
        return self  # immutable

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Pipeline)
            and (self.plan.space, self.plan.steps) == (other.plan.space, other.plan.steps)
            and str(self) == str(other)
        )

    def __hash__(self) -> int:
        return hash(self.plan.steps)


Spec = str | nodes.Spec | Pipeline


def compile(
    spec: Spec,
    /,
    *,
    hilbert: "nk.hilbert.DiscreteHilbert | None" = None,
    G: Any = None,
    hamiltonian: "nk.operator.DiscreteOperator | None" = None,
    strict: bool = True,
    optimise: bool = True,
    **bindings: Any,
) -> Pipeline:
    """Compile a spec for a Hilbert space.

    Args:
        spec: The text, its syntax tree, or a pipeline to compile again with other options.
        hilbert: The Hilbert space. By default, that of `hamiltonian`.
        G: The lattice or graph.
        hamiltonian: An operator that each group must commute with.
        strict: False allows groups that do not commute with it, and stages that undo one another.
        optimise: False evaluates each stage as written.
        **bindings: Values for the spec's other free names.

    Returns:
        The checked pipeline.

    Raises:
        SpecError: If the spec is invalid, or inconsistent with the system.
        TypeError: If `spec` or `hamiltonian` has the wrong type.
    """
    check_neuralqx_version(hilbert, G, hamiltonian)
    if isinstance(spec, Pipeline):
        same_system = hilbert in (None, spec.system.hilbert) and G is None and hamiltonian is None
        strict, optimise = strict and spec.strict, optimise and spec.optimise
        if same_system and not bindings and (strict, optimise) == (spec.strict, spec.optimise):
            return spec
        hilbert = spec.system.hilbert if hilbert is None else hilbert
        G = spec.system.graph if G is None else G
        if hamiltonian is None and hilbert == spec.system.hilbert:
            hamiltonian = spec.system.hamiltonian
        bindings = spec.bindings | bindings
        spec = spec.text
    if not isinstance(spec, str | nodes.Spec):
        raise TypeError(f"a spec is a string, not {type(spec).__name__}")
    if hamiltonian is not None and not hasattr(hamiltonian, "get_conn_padded"):
        raise TypeError(f"hamiltonian must be a discrete NetKet operator, not {type(hamiltonian).__name__}")
    _check_unused_bindings(str(spec), bindings)
    if hilbert is None and hamiltonian is not None:
        hilbert = hamiltonian.hilbert
    return Pipeline(str(spec), System(G, hilbert, hamiltonian), bindings, strict, optimise)


def _check_unused_bindings(text: str, bindings: Mapping[str, Any]) -> None:
    """Reject an unused binding that is probably a misspelt option: `H=H` would skip the commutation check."""
    for name in bindings.keys() - set(re.findall(r"\w+", text)):
        similar_names = difflib.get_close_matches(name, _OPTION_NAMES, cutoff=_MIN_SIMILARITY)
        if similar_names or hasattr(bindings[name], "get_conn_padded"):
            advice = f"Did you mean {similar_names[0] if similar_names else 'hamiltonian'}=?"
            raise SpecError(f"{name} is not an option, and the spec does not use it", None, advice)


def wrap(model: Any, spec: Spec, /, *, warn: bool = True, **options: Any) -> "nn.Module":
    """Compile `spec` with the `options` of `compile`, and return `Pipeline.wrap(model, warn=warn)`."""
    return compile(spec, **options).wrap(model, warn=warn)


def project(state: "State", spec: Spec, /, *, sample_terms: bool = False, **options: Any) -> "State":
    """Compile `spec` for `state` with the `options` of `compile`, and call `Pipeline.project`."""
    return _compile_for_state(state, spec, options).project(state, sample_terms=sample_terms)


def weight(state: "State", spec: Spec, /, **options: Any) -> "nk.stats.Stats":
    """Measure the weight ⟨ψ|P|ψ⟩/⟨ψ|ψ⟩ of a state in the sector of a spec.

    Args:
        state: A NetKet or neuraLQX state.
        spec: Stages whose range is that of P. One that only reweights a sector, like `jastrow`, is ignored.
        **options: As for `compile`.

    Returns:
        The weight with its statistical error.

    Raises:
        SpecError: If `spec` is invalid or defines no sector.
    """
    from projdsl.vqs.sector_weight import compute_sector_weight

    pipeline = _compile_for_state(state, spec, {"hamiltonian": None, **options})
    pipeline._check_hilbert_space(state)
    return compute_sector_weight(state, pipeline.plan.require_subspace())


def _compile_for_state(state: "State", spec: Spec, options: dict[str, Any]) -> Pipeline:
    from projdsl.vqs.projection import get_model

    get_model(state)  # raises unless `state` is a supported state
    earlier, inherited = getattr(state, "pipeline", None), {}
    if earlier is not None and not isinstance(spec, Pipeline):
        inherited = {"G": earlier.system.graph, "hamiltonian": earlier.system.hamiltonian}
    return compile(spec, **{"hilbert": state.hilbert, **inherited, **options})
