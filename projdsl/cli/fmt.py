"""`projdsl fmt`."""

import click

from projdsl.cli.options import read_spec


@click.command()
@click.argument("spec")
def fmt(spec: str) -> None:
    """Print SPEC in its standard form.

    The meaning and the comments are kept. With - for SPEC, it is read from standard input.
    """
    from projdsl.syntax import parse

    click.echo(str(parse(read_spec(spec))))
