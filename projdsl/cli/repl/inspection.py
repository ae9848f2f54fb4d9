"""Views of a pipeline: its overview, its plans and its character tables."""

import math
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from projdsl.cli.output import build_table, format_count
from projdsl.cli.repl.session import Session
from projdsl.cli.repl.states import build_shape_tree, build_value_tree
from projdsl.errors import CommandError
from projdsl.language.evaluator import Evaluator
from projdsl.language.expansion import expand_definitions, list_stages
from projdsl.language.registry import REGISTRY
from projdsl.language.sectors import build_character_table
from projdsl.syntax import nodes, parse, unparse

if TYPE_CHECKING:
    from projdsl.pipeline import Pipeline

_MAX_CLASS_COUNT = 24
_MAX_EXACT_DIGITS = 18


def render_overview(session: Session, show_values: bool = False) -> Group:
    """Render the parameter tree, with statistics if `show_values`, then the pipeline's cost and notes."""
    parts: list[RenderableType] = [build_value_tree(session) if show_values else build_shape_tree(session)]
    if pipeline := session.pipeline:
        cost = f"{_format_passes(pipeline.passes)} for one amplitude"
        if pipeline.dimension is not None:
            cost += f", in a sector of dimension {_format_dimension(pipeline.dimension)}"
        parts += [Text(cost, "dim"), *(Text(f"note: {note}", "yellow") for note in pipeline.notes)]
    return Group(*parts)


def describe_part_size(session: Session, part: str) -> str:
    """Return a suffix that gives the size of the lattice or the space. It is empty for other parts."""
    system = session.system
    if part == "lattice":
        return f", with {system.multigraph.n_nodes:,} sites and {system.multigraph.n_edges:,} edges"
    return f", with {system.hilbert.size:,} modes" if part == "hilbert" else ""


def _format_dimension(dimension: int) -> str:
    digit_count = int(dimension.bit_length() * math.log10(2))
    return f"{dimension:,}" if digit_count < _MAX_EXACT_DIGITS else f"about 1e{digit_count}"


def _format_passes(count: int) -> str:
    return format_count(count, "network pass", "network passes")


def render_plans(pipeline: "Pipeline") -> Group:
    """Render the steps as written and as optimised, and the rewrites that were applied."""
    parts: list[RenderableType] = []
    for title, plan in (("As written", pipeline.plan), ("Optimised", pipeline.optimised)):
        pairs = zip(pipeline.plan.steps, plan.steps, strict=True)
        parts.append(Text(f"{title}: {_format_passes(plan.passes)}", "bold"))
        parts.append(build_table((f"  {written.text}", step.describe()) for written, step in pairs))
    return Group(*parts, Text(f"Rewrites: {', '.join(pipeline.optimised.rewrites) or 'none'}"))


def render_character_table(session: Session, text: str) -> Group:
    """Render the character table for `text`, which is a group optionally followed by `, k=...`."""
    call = _find_group_call(session, text)
    momenta = [keyword.value for keyword in call.keywords if keyword.name.name == "k"]
    evaluator = Evaluator(session.system, session.bindings)
    momentum = evaluator.evaluate_node(momenta[0], "momentum") if momenta else None
    group = unparse(call.arguments[0])
    table = build_character_table(group, session.system, momentum, session.bindings)
    rows = [
        [label, *map(_format_character, row[:_MAX_CLASS_COUNT])]
        for label, row in zip(table.labels, table.rows, strict=True)
    ]
    title = group + "".join(f" at k={unparse(node)}" for node in momenta)
    classes = table.classes[:_MAX_CLASS_COUNT]
    is_truncated = len(classes) < len(table.classes)
    caption = f"The first {len(classes)} of {len(table.classes)} classes:" if is_truncated else "Classes:"
    # Class names are long, so the columns are numbered and a legend follows.
    numbers = [f"({number})" for number in range(1, len(classes) + 1)]
    legend = build_table(zip(numbers, classes, strict=True))
    return Group(build_table(rows, [title, *numbers], numeric=True), Text(caption, "dim"), legend)


def _find_group_call(session: Session, text: str) -> nodes.Call:
    """Return `group(text)`, or else the last stage that takes a group, or else the lattice's point group."""
    default = "group(point(G))" if session.system.geometry else "group(aut(G))"
    stages = [f"group({text})"] if text else [default, *map(unparse, session.stages)]
    for stage in reversed(list_stages(expand_definitions(parse(session.format_spec(*stages))))):
        if isinstance(stage, nodes.Call) and stage.arguments:
            entry = REGISTRY.find_entry(stage.function.name, "stage")
            if entry and entry.keywords[:1] == ["group"]:
                return stage
    raise CommandError(f"{text} is not a group", None, "Write :chars C4v or :chars space(G), k=(pi, 0)")


def _format_character(value: complex) -> str:
    """Format `value` in spec syntax to three decimals, omitting a real or imaginary part that is zero."""
    real, imaginary = (round(part, 3) + 0.0 for part in (value.real, value.imag))
    if not imaginary:
        return f"{real:g}"
    return f"{real:g}{imaginary:+g}j" if real else f"{imaginary:g}j"
