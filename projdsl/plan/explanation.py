"""The description of a plan, as JSON values and as text."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from projdsl.plan.checks import Namer
from projdsl.plan.curriculum import derive_curriculum
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Average, Phase

_MAX_EXACT_DIMENSION = 10**22


def describe_plan(plan: Plan, optimised: Plan, dimension: int | None, name: Namer) -> dict[str, Any]:
    """Return the data of `explain` as JSON values. `name` formats a symmetry."""
    stages = [
        {
            "text": step.text,
            "symbol": step.symbol and f"{step.symbol}{number}",
            "definition": step.definition,
            "does": step.describe(),
            **step.get_details(),
        }
        for number, step in enumerate(plan.steps, 1)
    ]
    return {
        "operator": " ".join([*(stage["symbol"] for stage in reversed(stages) if stage["symbol"]), "ψ"]),
        "stages": stages,
        "optimised": [step.describe() for step in optimised.steps if not step.is_identity],
        "rewrites": list(optimised.rewrites),
        "notes": [*map(str, plan.notes), *_describe_sector_shifts(plan, name)],
        "passes": optimised.passes,
        "curriculum": [_describe_subgroup(level, name) for level in derive_curriculum(optimised)],
        "dimension": dimension,
    }


def _describe_subgroup(plan: Plan, name: Namer) -> dict[str, Any]:
    generators = next(step for step in plan.steps if isinstance(step, Average)).sector.generators
    return {"passes": plan.passes, "generators": [name(generators[i]) for i in range(len(generators))]}


def _describe_sector_shifts(plan: Plan, name: Namer) -> Iterator[str]:
    """Yield a note for each phase step that changes the sector of the steps before it."""
    for index, step in enumerate(plan.steps):
        if not index or not isinstance(step, Phase):
            continue
        before, after = (plan.trace[i].subspace.sector.generators for i in (index - 1, index))
        changed = np.flatnonzero(before.keys != after.keys).tolist()
        text = f"{step.text} shifts the sector of the stages before it"
        if after.has_angles[changed].any():
            yield f"{text}: their symmetries now come with its sign."
        elif changed:
            yield f"{text}: the character changes sign for {' and '.join(name(before[i]) for i in changed)}."


def format_number(value: complex) -> str:
    """Return `value` rounded to four decimals, without a zero real or imaginary part."""
    real, imaginary = round(value.real, 4) + 0.0, round(value.imag, 4) + 0.0
    return f"{real:g}" if not imaginary else f"{imaginary:g}j" if not real else f"{real:g}{imaginary:+g}j"


def format_description(description: dict[str, Any]) -> str:
    """Return the result of `describe_plan` as text."""
    lines = [description["spec"], f"  = {description['operator']}", ""]
    for number, stage in enumerate(description["stages"], 1):
        lines += [f"{number}. {stage['text']}", f"   {stage['does']}"]
        if stage["definition"]:
            lines.append(f"   {stage['symbol']} {stage['definition']}")
        for entry in stage.get("characters", ()):
            lines.append(f"   χ = {format_number(complex(*entry['character'])):<8} {entry['element']}")
    if description["rewrites"]:
        lines += ["", f"optimiser: {'; '.join(description['rewrites'])}"]
        lines += [f"   {text}" for text in description["optimised"]]
    if description["curriculum"]:
        lines += ["", "curriculum: a run can first train under these subgroups"]
        for level in description["curriculum"]:
            lines.append(f"   {level['passes']:,} elements, from {'; '.join(level['generators'])}")
    lines += ["", *(f"note: {note}" for note in description["notes"])]
    dimension = description["dimension"]
    size = "not counted"
    if dimension is not None:
        size = (
            f"{dimension:,}"
            if dimension < _MAX_EXACT_DIMENSION
            else f"{Decimal(dimension):.4e}".replace("+", "")
        )
    lines += [f"passes for one amplitude: {description['passes']:,}", f"sector dimension: {size}"]
    return "\n".join(lines)
