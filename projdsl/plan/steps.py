"""The abstract step, and the built-in steps that stages lower to. Steps compare by what they compute."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from projdsl.errors import Span
from projdsl.plan.invariance import find_mask_breaking_symmetry
from projdsl.plan.masks import Condition, NotVacuum
from projdsl.plan.subspace import Subspace
from projdsl.symmetry.action import Action
from projdsl.symmetry.sector import Sector, Terms


class Outcome(NamedTuple):
    """The subspace that a step's output is known to lie in.

    Attributes:
        subspace: The subspace.
        undoes: Whether the step breaks a symmetry or a mask of its input. `subspace` then omits these.
        cause: Why it does, as complete sentences. It is empty if `check_order` derives the cause itself.
    """

    subspace: Subspace
    undoes: bool = False
    cause: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Step(ABC):
    """A map from one wave function to another: what one stage of a spec computes.

    The class attributes declare properties that enable optimisations. Their defaults are always correct.
    """

    text: str = field(default="", kw_only=True, compare=False)
    span: Span | None = field(default=None, kw_only=True, compare=False)

    symbol: ClassVar[str] = "F"
    """The step's letter in the operator form of `explain`. It is empty if the step changes no state."""
    definition: ClassVar[str] = ""
    """The text that follows the symbol in `explain`."""
    is_diagonal: ClassVar[bool] = False
    """Whether the step is ψ(x) → f(x) ψ(x), where |f| is invariant under the symmetries of its input."""
    is_identity: ClassVar[bool] = False
    """Whether the step returns its input unchanged."""
    is_mask: ClassVar[bool] = False
    """Whether the step sets ψ to zero where a condition fails, and does nothing else."""
    is_opaque: ClassVar[bool] = False
    """Whether the step is neither a projector nor confined to the sector of its input."""
    deduplicates_inputs: ClassVar[bool] = False
    """Whether the step evaluates each distinct input of a batch once, so that large batches cost less."""
    refines_input: ClassVar[bool] = False
    """Whether the step is a costly small correction, so that chains may equilibrate on its input."""
    can_annihilate: ClassVar[bool] = False
    """Whether the step can map a whole state to exact zeros, which `project` then has to detect."""
    is_reorderable: ClassVar[bool] = False
    """Whether the optimiser's rewrites may move other steps across this one."""
    requires_flat_input: ClassVar[bool] = True
    """Whether the model inside this step receives configurations of shape `[batch, mode]`."""
    requires_model_check: ClassVar[bool] = False
    """Whether the step can be validated only together with a network and a sampler."""

    @property
    @abstractmethod
    def passes(self) -> int:
        """The number of input amplitudes that one output amplitude requires."""

    @abstractmethod
    def transform_subspace(self, subspace: Subspace) -> Outcome:
        """Return what is known of the output, given that the input lies in `subspace`."""

    @abstractmethod
    def describe(self) -> str:
        """Return a phrase for `explain` and the parameter tree."""

    @abstractmethod
    def get_content(self) -> Hashable:
        """Return a value that is equal for two steps of this class exactly if they compute the same."""

    @property
    def restricts_chains(self) -> bool:
        """Whether the step's zeros can keep a Markov chain from reaching or exploring the state's support."""
        return False

    def check_total_passes(self, total_passes: int) -> None:
        """Raise `LimitError` if a model with this step cannot afford `total_passes` for each amplitude."""
        return

    def get_details(self) -> dict[str, Any]:
        """Return additional JSON fields for this step's entry in `Pipeline.describe`."""
        return {}

    def with_source(self, text: str, span: Span | None) -> Self:
        """Return a copy that refers to `text` at `span` in messages."""
        return replace(self, text=text, span=span)

    @cached_property
    def _key(self) -> tuple[type, Hashable]:
        return type(self), self.get_content()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.text})"


@dataclass(frozen=True, eq=False, repr=False)
class Identity(Step):
    """A stage with no effect, or one whose computation the optimiser has moved into another step."""

    symbol = ""
    passes = 1
    is_diagonal = is_identity = is_reorderable = True

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        return Outcome(subspace)

    def describe(self) -> str:
        return "passes amplitudes through"

    def get_content(self) -> Hashable:
        return ()


@dataclass(frozen=True, eq=False, repr=False)
class Mask(Step):
    """Sets ψ = 0 where `condition` fails."""

    condition: Condition

    symbol, definition = "M", "= Σ |σ⟩⟨σ| over the configurations that are kept"
    passes = 1
    is_diagonal = is_mask = is_reorderable = requires_model_check = True

    @property
    def restricts_chains(self) -> bool:
        return not isinstance(self.condition, NotVacuum)

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        return Outcome(subspace.add_mask(self.condition))

    def describe(self) -> str:
        return self.condition.describe()

    def get_content(self) -> Hashable:
        return self.condition


@dataclass(frozen=True, eq=False, repr=False)
class Phase(Step):
    """Multiplies ψ by the configuration-dependent phase of `phase`, which permutes and flips no mode."""

    phase: Action

    symbol, definition = "D", "= Σ ±|σ⟩⟨σ|"
    passes = 1
    is_diagonal = is_reorderable = True

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        conjugated = [restriction.conjugate_by(self.phase) for restriction in subspace.restrictions]
        restrictions = tuple(restriction for restriction in conjugated if restriction is not None)
        output = replace(subspace, sector=subspace.sector.conjugate_by(self.phase), restrictions=restrictions)
        if len(restrictions) == len(conjugated):
            return Outcome(output)
        return Outcome(
            output, True, f"Its phase breaks {subspace.restrictions[conjugated.index(None)].name}."
        )

    def describe(self) -> str:
        return "multiplies by a sign that depends on the configuration"

    def get_content(self) -> Hashable:
        return self.phase.space, int(self.phase.keys[0])


@dataclass(frozen=True, eq=False, repr=False)
class SectorStep(Step):
    """A step whose output lies in `sector`."""

    sector: Sector
    group_name: str
    irrep: str
    characters: tuple[tuple[str, complex], ...] = ()
    """Descriptions of a few elements, each with its character."""
    group_span: Span | None = None
    momentum: np.ndarray | None = None

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        product = subspace.sector.multiply(self.sector)
        if product is None or find_mask_breaking_symmetry(subspace, self.sector.generators) is not None:
            return self._discard_input(subspace)
        return Outcome(replace(subspace, sector=product))

    def _discard_input(self, subspace: Subspace) -> Outcome:
        return Outcome(Subspace(subspace.space, self.sector), undoes=True)

    def describe(self) -> str:
        return f"{self.group_name}, {self.irrep}, {len(self.sector.group):,} elements"

    def get_content(self) -> Hashable:
        return self.sector.group.elements.space, self.sector.fingerprint

    def get_details(self) -> dict[str, Any]:
        return {
            "group": self.group_name,
            "irrep": self.irrep,
            "order": len(self.sector.group),
            "characters": [
                {"element": element, "character": [character.real, character.imag]}
                for element, character in self.characters
            ],
        }


@dataclass(frozen=True, eq=False, repr=False)
class Average(SectorStep):
    """The character projector onto `sector`."""

    input_sector: Sector | None = None
    """A sector of a subgroup that the input is already in, so that one term represents each coset."""

    symbol, definition = "P", "= (d/|G|) Σ χ(g)* U(g)"
    is_reorderable = True

    @cached_property
    def terms(self) -> Terms:
        """The elements and weights of the sum."""
        if self.input_sector is None:
            return self.sector.terms
        return self.sector.compute_coset_terms(self.input_sector)

    @property
    def passes(self) -> int:
        return len(self.terms)

    def describe(self) -> str:
        is_full_sum = self.passes == len(self.sector.group)
        return super().describe() + ("" if is_full_sum else f" in {self.passes:,} terms")

    def get_content(self) -> Hashable:
        return super().get_content(), self.input_sector and self.input_sector.fingerprint


@dataclass(frozen=True, eq=False, repr=False)
class Canon(SectorStep):
    """The amplitude of the orbit's representative, times the phase of the element that maps to it."""

    symbol, definition = "R", "takes ψ(σ) from the orbit's first configuration"
    passes = 1

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        # The choice of representative ignores symmetries outside this step's group.
        if -1 in self.sector.group.find_indices(subspace.sector.generators):
            return self._discard_input(subspace)
        outcome = super().transform_subspace(subspace)
        if subspace.restrictions and not outcome.undoes:
            cause = f"Its choice of representative ignores {subspace.restrictions[0].name}. Put canon first."
            return Outcome(outcome.subspace.unrestricted, True, cause)
        return outcome

    def describe(self) -> str:
        return f"{super().describe()}, from the orbit's representative"


@dataclass(frozen=True, eq=False, repr=False)
class Assume(SectorStep):
    """Declares that its input lies in `sector`, and returns it unchanged."""

    symbol = ""
    passes = 1
    is_diagonal = is_identity = requires_model_check = True

    def describe(self) -> str:
        return f"assumes {super().describe()}"


@dataclass(frozen=True, eq=False, repr=False)
class View(Step):
    """Reshapes each configuration by the einops `pattern`, with the axis `lengths`, to `shape`."""

    pattern: str
    lengths: tuple[tuple[str, int], ...]
    shape: tuple[int, ...]

    symbol = ""
    passes = 1
    requires_flat_input = False

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        return Outcome(subspace)

    def describe(self) -> str:
        return f"shows the network each configuration with shape {self.shape}"

    def get_content(self) -> Hashable:
        return self.pattern, self.lengths


@dataclass(frozen=True, eq=False, repr=False)
class OpaqueStep(Step):
    """A step whose output can lie anywhere in the Hilbert space."""

    passes = 1
    is_opaque = requires_model_check = True

    def transform_subspace(self, subspace: Subspace) -> Outcome:
        return Outcome(Subspace.from_space(subspace.space))


@dataclass(frozen=True, eq=False, repr=False)
class Override(OpaqueStep):
    """Sets log ψ = `value` where `condition` fails."""

    condition: Condition
    value: float

    definition = "is not linear"

    def describe(self) -> str:
        return f"sets log ψ = {self.value:g} at the all-zero configuration"

    def get_content(self) -> Hashable:
        return self.condition, self.value


@dataclass(frozen=True, eq=False, repr=False)
class Custom(OpaqueStep):
    """The Flax module that a user's `function(base, *arguments, **keywords)` returns."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]

    definition = "is opaque to the compiler"

    def describe(self) -> str:
        return "a custom stage"

    def get_content(self) -> Hashable:
        # The arguments need not be hashable. The wrapper compares the module that they produce.
        return self.function
