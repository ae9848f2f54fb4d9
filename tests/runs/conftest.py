import shutil

import pytest
from click.testing import CliRunner

import projdsl
from projdsl.cli.main import main

RING = """
seed = 3
exact = true
checkpoint_seconds = 0

[system]
lattice = "chain(4)"
hilbert = "fermions(2, 2)"
hamiltonian = "hubbard(U=8)"

[[train]]
model = "jastrow_slater"
steps = 5
samples = 128
measure_samples = 2048

[[train]]
model = "backflow(width=4)"
projector = "translate(k=pi)"
steps = 120
samples = 128
measure_samples = 2048
"""


@pytest.fixture(scope="session")
def ring_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("ring") / "ring.toml"
    path.write_text(RING)
    return path


@pytest.fixture(scope="session")
def finished_directory(ring_file):
    """The output directory of an uninterrupted run of `ring_file`. Tests must not modify it."""
    directory = ring_file.with_name("uninterrupted")
    projdsl.run(ring_file, directory, quiet=True)
    return directory


@pytest.fixture
def output_directory(finished_directory, tmp_path):
    """A copy of `finished_directory` that a test may modify."""
    return shutil.copytree(finished_directory, tmp_path / "run")


@pytest.fixture
def invoke_run(ring_file):
    """A function that runs `projdsl run` on `ring_file`, given the output directory and other options."""
    return lambda *arguments: CliRunner().invoke(main, ["run", str(ring_file), "--out", *map(str, arguments)])
