"""`projdsl repl`."""

import os
import sys

import click

from projdsl.cli.options import SystemOptions, system_options


@click.command()
@system_options
@click.option("--model", metavar="EXPR", help="The network, such as 'backflow(width=64)'.")
def repl(options: SystemOptions, model: str | None) -> None:
    """Try specs on a system, one line at a time.

    Shows parameters, plans, character tables, amplitudes and expectation values. Reads piped input too.
    """
    from projdsl.cli.repl.background_import import is_import_running
    from projdsl.cli.repl.loop import run_repl_loop
    from projdsl.cli.repl.session import DEFAULT_PARTS, Session

    model = model or options.model or DEFAULT_PARTS["model"]
    session = Session(DEFAULT_PARTS | options.parts | {"model": model})
    session.check_parts()
    run_repl_loop(session, *filter(None, [options.projector]))
    if is_import_running():
        # The interpreter cannot shut down safely while another thread imports.
        sys.stdout.flush()
        os._exit(0)
