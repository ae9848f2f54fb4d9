"""`python -m projdsl` is the `projdsl` command."""

from projdsl.cli.main import main

main(prog_name="projdsl")
