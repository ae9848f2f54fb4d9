"""Lowering of a spec's text to a verified plan."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from projdsl.errors import LimitError, PlanError, SpecError, format_list
from projdsl.language.averaging import format_symmetry
from projdsl.language.checker import check_expression
from projdsl.language.context import Context, System
from projdsl.language.effects import list_no_effect_notes
from projdsl.language.evaluator import Evaluator, convert_to_call
from projdsl.language.expansion import MAX_STAGES, expand_definitions, list_stages
from projdsl.language.irrep_tables import list_irrep_labels
from projdsl.language.momenta import (
    make_lost_momentum_error,
)
from projdsl.language.registry import REGISTRY
from projdsl.plan import checks
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Step
from projdsl.symmetry.operations import format_momentum
from projdsl.syntax import nodes, parse, unparse

_MAX_ALTERNATIVE_COUNT = 24
_IRREP_KEYWORDS = ("chars", "eig", "m", "eigenvalue")


def lower_to_plan(text: str, system: System, bindings: Mapping[str, Any], *, strict: bool = True) -> Plan:
    """Parse, check and evaluate a spec.

    Args:
        text: The spec.
        system: The system to compile for. It must have a Hilbert space.
        bindings: Values of free names.
        strict: Whether to reject stages that undo earlier ones or do not commute with the Hamiltonian.

    Returns:
        The plan as written, before optimisation.

    Raises:
        SpecError: The first error in the spec. For an empty sector it lists the non-empty alternatives.
    """
    evaluator = Evaluator(system, bindings)
    if errors := check_expression(text, "stage", evaluator.bindings):
        raise errors[0]
    body = expand_definitions(parse(text))
    plan = Plan(system.space, evaluator.evaluate_stages(body).steps, tuple(dict.fromkeys(evaluator.notes)))
    try:
        verify_plan(plan, system, strict=strict)
    except checks.EmptySector as error:
        stage = list_stages(body)[error.position]
        sectors = list(_find_nonempty_sectors(evaluator, stage, plan.steps[: error.position]))
        hint = (
            f"The sectors that exist here: {format_list(sectors, _MAX_ALTERNATIVE_COUNT)}." if sectors else ""
        )
        raise checks.EmptySector(error.message, error.span, *error.details, hint) from None
    notes = tuple(list_no_effect_notes(plan))
    return replace(plan, notes=plan.notes + notes) if notes else plan


def verify_plan(plan: Plan, system: System, *, strict: bool, start: int = 0) -> None:
    """Run every check that needs the whole plan.

    Args:
        plan: The plan as written.
        system: The system that it was compiled for.
        strict: Whether to check the order of the steps and their commutation with the Hamiltonian.
        start: The index of the first step whose order is checked.

    Raises:
        PlanError: If a check fails.
        LimitError: If the plan has more than `MAX_STAGES` steps.
    """
    if len(plan.steps) > MAX_STAGES:
        raise LimitError(f"a pipeline may have at most {MAX_STAGES} stages", plan.steps[-1].span)
    checks.check_views(plan)
    if strict:
        checks.check_order(
            plan, partial(format_symmetry, system), partial(make_lost_momentum_error, system), start
        )
    checks.check_not_empty(plan)
    if strict and system.hamiltonian is not None:
        if system.hamiltonian.hilbert != system.space.hilbert:
            raise PlanError(
                f"the Hamiltonian acts on {system.hamiltonian.hilbert}, not on {system.space.hilbert}"
            )
        checks.check_commutes(plan, system.hamiltonian, partial(format_symmetry, system))


def _find_nonempty_sectors(
    evaluator: Evaluator, stage: nodes.Node, earlier_steps: tuple[Step, ...]
) -> Iterator[str]:
    """Yield, in spec syntax, the other irreps of `stage` whose sector is not empty after `earlier_steps`."""
    if not isinstance(stage, nodes.Name | nodes.Call):
        return
    call = convert_to_call(stage)
    for key, text in _list_irrep_arguments(evaluator, call)[:_MAX_ALTERNATIVE_COUNT]:
        replaced_keys = ("k",) if key == "k" else _IRREP_KEYWORDS
        keyword = nodes.Keyword(call.span, nodes.Name(call.span, key), parse(text).body)
        variant = replace(
            call,
            arguments=call.arguments[:1] if key in ("chars", "m") else (),
            keywords=(*(k for k in call.keywords if k.name.name not in replaced_keys), keyword),
        )
        try:
            plan = Plan(evaluator.system.space, earlier_steps + evaluator.evaluate_stages(variant).steps)
        except SpecError:
            continue
        if not plan.trace[-1].undoes and len(plan.final_subspace.support_probes):
            yield f"{call.function.name}({text})" if key == "eigenvalue" else unparse(keyword)


def _list_irrep_arguments(evaluator: Evaluator, call: nodes.Call) -> list[tuple[str, str]]:
    """List the (keyword, value) pairs that select an irrep, according to the stage's first parameter."""
    entry, geometry = REGISTRY.find_entry(call.function.name, "stage"), evaluator.system.geometry
    match entry.keywords if entry else []:
        case ["eigenvalue", *_]:
            return [("eigenvalue", value) for value in ("1", "-1", "1j", "-1j")]
        case ["k", *_] if geometry is not None:
            momenta = geometry.list_momenta()[:_MAX_ALTERNATIVE_COUNT]
            return [("k", format_momentum(momentum)) for momentum in momenta]
        case ["group", "chars", *_] if call.arguments:
            labels = _list_group_labels(evaluator, call)
            return [("m", label[2:]) if label.startswith("m=") else ("chars", label) for label in labels]
    return []


def _list_group_labels(evaluator: Evaluator, call: nodes.Call) -> list[str]:
    """List the irrep labels of the group in `call`, or of its little group if `call` has a momentum."""
    context = Context(call.function.name, call.span, evaluator.system)
    momentum = next((evaluator.evaluate_node(k.value) for k in call.keywords if k.name.name == "k"), None)
    return list_irrep_labels(context, evaluator.evaluate_node(call.arguments[0]), momentum)
