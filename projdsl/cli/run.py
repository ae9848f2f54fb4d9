"""`projdsl run`."""

import click

from projdsl.cli.options import json_option, plugin_option, set_option
from projdsl.cli.output import print_json
from projdsl.cli.startup import import_netket

_INTERRUPTED_STATUS = 130


@click.command()
@click.argument("file")
@click.option("--out", metavar="DIR", help="The output directory.  [default: runs/NAME]")
@click.option("--resume", is_flag=True, help="Continue from DIR's checkpoint, if there is one.")
@click.option("--overwrite", is_flag=True, help="Replace the run in DIR once the new one has started.")
@click.option("--distributed", is_flag=True, help="Join the other processes of a Slurm or MPI job.")
@click.option("--quiet", is_flag=True, help="Show no progress.")
@set_option
@plugin_option
@json_option
def run(
    file: str,
    out: str | None,
    resume: bool,
    overwrite: bool,
    distributed: bool,
    quiet: bool,
    overrides: tuple[str, ...],
    as_json: bool,
) -> None:
    """Train the phases of a run file, and write DIR/result.json."""
    from projdsl.config.run_file import load_run_file, locate_spec_errors

    config = load_run_file(file, overrides)
    if distributed:
        _initialize_distributed()
    import_netket()
    from projdsl.runs import runner
    from projdsl.runs.distributed import is_writer
    from projdsl.runs.ownership import RESULT

    directory = out or runner.get_default_output_directory(file)
    try:
        with locate_spec_errors(file, overrides):
            result = runner.run(config, directory, resume=resume, overwrite=overwrite, quiet=quiet)
    except KeyboardInterrupt:
        click.echo(f"Interrupted. Continue from the last checkpoint in {directory} with --resume.", err=True)
        raise SystemExit(_INTERRUPTED_STATUS) from None
    if as_json and is_writer():
        print_json(result)
    elif is_writer():
        last_phase = result["phases"][-1]
        click.echo(
            f"Energy {last_phase['energy']:.5f} ± {last_phase['error']:.5f}. See {directory}/{RESULT}."
        )


def _initialize_distributed() -> None:
    import jax

    from projdsl.execution import get_execution_config

    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise click.UsageError(f"--distributed found no Slurm or MPI job to join: {error}") from None
    # A CPU program from the cache may run its collective operations in any order, and then deadlocks.
    if get_execution_config().use_cpu_kernels:
        jax.config.update("jax_enable_compilation_cache", False)
