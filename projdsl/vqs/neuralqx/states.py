"""The projection of neuraLQX's `MCState`, which also accepts lists of operators and penalty terms."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import neuralqx
import plum
from jaxtyping import Array, PyTree
from neuralqx.operators import InverseExpectationCost, PenaltyCost
from neuralqx.operators.types import ComputationalJaxOperator, ComputationalOperator
from neuralqx.operators.types._discrete_operator import DiscreteOperator

from projdsl.vqs.local_kernel import refuse_biased_squares, register_local_kernel
from projdsl.vqs.operators import Operator
from projdsl.vqs.states import SampledState, StatsAndGradient, Term


class ProjectedNeuralqxState(SampledState, neuralqx.vqs.MCState):
    """The projection of neuraLQX's `MCState`."""

    kernel_hooks = neuralqx.vqs
    operator_classes = (
        *SampledState.operator_classes,
        DiscreteOperator,
        ComputationalOperator,
        ComputationalJaxOperator,
    )

    def split_terms(self, operator: Operator | Sequence[Operator]) -> list[Term] | None:
        if isinstance(operator, Sequence):
            groups = [self.split_terms(member) for member in operator]
            return [term for group in groups for term in group or ()] if all(groups) else None
        if isinstance(operator, PenaltyCost) and not isinstance(operator, InverseExpectationCost):
            terms = self.split_terms(operator.parent)
            return terms and [(operator.factor * coefficient, term) for coefficient, term in terms]
        return super().split_terms(operator)

    def expect_and_grad(self, O: Operator | Sequence[Operator], **options: Any) -> StatsAndGradient:  # noqa: E741
        if not isinstance(O, Sequence) or len(O) < 2 or options.get("use_covariance") is not None:
            return super().expect_and_grad(O, **options)
        covariant = [member for member in O if self.split_covariant_terms(member)]
        if len(covariant) in (0, len(O)):
            return super().expect_and_grad(O, **options)
        # neuraLQX would apply one formula to the whole list, and the covariance is wrong for `Squared`.
        groups = [covariant, *([member] for member in O if not self.split_covariant_terms(member))]
        stats = self.expect(O)
        gradients = [SampledState.expect_and_grad(self, group, **options)[1] for group in groups]
        return stats, jax.tree.map(lambda *leaves: sum(leaves), *gradients)


def _get_penalty_kernel(state: ProjectedNeuralqxState, penalty: PenaltyCost, *chunk_size: int) -> Callable:
    """Return the kernel of the penalised operator. neuraLQX applies the factor itself."""
    return neuralqx.vqs.get_local_kernel(state, penalty.parent, *chunk_size)


def _get_penalty_arguments(state: ProjectedNeuralqxState, penalty: PenaltyCost) -> tuple[Array, PyTree]:
    return neuralqx.vqs.get_local_kernel_arguments(state, penalty.parent)


def _register_kernels() -> None:
    hooks, state_class = neuralqx.vqs, ProjectedNeuralqxState
    register_local_kernel(hooks, state_class, hooks.MCState, state_class.operator_classes)
    refuse_biased_squares(hooks, hooks.MCState)
    # The negative precedence leaves the subclass InverseExpectationCost to neuraLQX.
    signature = plum.Signature(state_class, PenaltyCost, precedence=-1)
    chunked_signature = plum.Signature(state_class, PenaltyCost, int, precedence=-1)
    hooks.get_local_kernel.register(_get_penalty_kernel, signature)
    hooks.get_local_kernel.register(_get_penalty_kernel, chunked_signature)
    hooks.get_local_kernel_arguments.register(_get_penalty_arguments, signature)


_register_kernels()
