"""`projdsl exact` and `projdsl sectors`."""

import json

import pytest
from click.testing import CliRunner

from projdsl.cli.main import main

SPACE = ["--lattice", "chain(4)", "--hilbert", "fermions(2, 2)"]
SYSTEM = [*SPACE, "--hamiltonian", "hubbard(U=8)"]


def invoke_command(*arguments, exit_code=0):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == exit_code, result.output
    return result.stderr if exit_code else result.stdout


def test_exact_reports_dimension_and_energies():
    result = json.loads(invoke_command("exact", "translate(k=0)", "-n", "3", "--json", *SYSTEM))
    assert (result["dimension"], len(result["energies"])) == (10, 3)
    assert result["energies"][0] == pytest.approx(-0.987918415)
    assert invoke_command("exact", *SYSTEM).split()[:3] == ["dimension", "36", "E0"]


def test_ground_sector_spec_reproduces_its_energy():
    (line,) = (line for line in invoke_command("sectors", *SYSTEM).splitlines() if "ground state" in line)
    assert "-1.320234958" in line
    assert "-1.320234958" in invoke_command("exact", line.split("  ")[0], *SYSTEM)


def test_sectors_counts_dimensions_without_hamiltonian():
    rows = json.loads(invoke_command("sectors", "--json", *SPACE))["sectors"]
    assert sum(row["dimension"] * row["degeneracy"] for row in rows) == 36
    assert not any(row["energies"] or row["ground"] for row in rows)


def test_sectors_prefixes_specs_with_mask():
    theta = ["--lattice", "graph([[0, 1, 0], [0, 1, 1], [0, 1, 2]])", "--hilbert", "charges(1)"]
    rows = json.loads(invoke_command("sectors", "gauss(mod=3)", "--json", *theta))["sectors"]
    assert sum(row["dimension"] for row in rows) == 9
    assert all(row["spec"].startswith("gauss(mod=3) |> ") for row in rows)


def test_plot_option_writes_png(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke_command("sectors", "-n", "2", *SYSTEM, "--plot")
    assert (tmp_path / "spectrum.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["exact", "translate", *SPACE], "needs --hamiltonian"),
        (["exact", "translate", "--max-memory", "1e-7", *SYSTEM], "has 10 states"),
        (["sectors", "--plot", "a.png", *SPACE], "needs --hamiltonian"),
        (["sectors", "--plot", "a.txt", *SYSTEM], "must end in .png"),
        (["sectors", "--plot", "missing/a.png", *SYSTEM], "does not exist"),
    ],
)
def test_invalid_arguments_exit_with_cause(arguments, message):
    assert message in invoke_command(*arguments, exit_code=2)
