"""`projdsl explain`."""

from typing import TYPE_CHECKING, Any

import click

from projdsl.cli.options import SystemOptions, json_option, system_options
from projdsl.cli.output import build_table, create_console, get_first_paragraph, print_json

if TYPE_CHECKING:
    from projdsl.syntax.nodes import Node


@click.command()
@click.argument("spec", required=False)
@system_options
@click.option(
    "--no-strict", is_flag=True, help="Allow stages that undo one another or do not commute with H."
)
@json_option
def explain(spec: str | None, options: SystemOptions, no_strict: bool, as_json: bool) -> None:
    """Show what SPEC does, and what it costs.

    With a system: the operator form, each stage's group and characters, the notes, and the network passes for
    one amplitude. With none: what each stage means.
    """
    import projdsl
    from projdsl.language import check_expression

    text = options.resolve_spec(spec)
    if errors := check_expression(text):
        raise errors[0]
    if not options.parts:
        outline = _build_outline(text)
        print_json(outline) if as_json else _print_outline(outline)
        return
    system = options.build_system("hilbert")
    pipeline = projdsl.compile(
        text, hilbert=system.hilbert, hamiltonian=system.hamiltonian, strict=not no_strict, G=system.graph
    )
    print_json(pipeline.describe()) if as_json else click.echo(pipeline.explain())


def _build_outline(text: str) -> dict[str, Any]:
    """Describe each stage of a valid spec without a system."""
    from projdsl.language.expansion import expand_definitions, list_stages
    from projdsl.syntax import parse, unparse

    spec = parse(text)
    stages = [
        {"text": unparse(stage), "meanings": _collect_descriptions(stage)}
        for stage in list_stages(expand_definitions(spec))
    ]
    return {"spec": str(spec), "stages": stages}


def _collect_descriptions(node: "Node") -> dict[str, str]:
    """Return the summary of the help text for each registered name under `node`."""
    from projdsl.language.registry import REGISTRY
    from projdsl.syntax import nodes

    if isinstance(node, nodes.Name):
        entry = REGISTRY.find_entry(node.name)
        return {node.name: get_first_paragraph(entry.doc)} if entry else {}
    children = [node.value] if isinstance(node, nodes.Keyword) else node.iterate_children()
    return {name: meaning for child in children for name, meaning in _collect_descriptions(child).items()}


def _print_outline(outline: dict[str, Any]) -> None:
    from rich.padding import Padding

    console, stages = create_console(), outline["stages"]
    operators = " ".join(f"P{number}" for number in range(len(stages), 0, -1))
    console.print(f"ψ → {operators} ψ, with the network's parameters at params" + '["base"]' * len(stages))
    for number, stage in enumerate(stages, start=1):
        console.print(f"\nP{number}  {stage['text']}", style="bold")
        console.print(Padding(build_table(stage["meanings"].items()), (0, 0, 0, 4), expand=False))
    console.print(
        "\nAdd --lattice and --hilbert to check the sector, and to see its characters and cost.", style="dim"
    )
