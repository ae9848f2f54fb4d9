import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from marks import needs_fresh_process

from projdsl.cli.main import main
from projdsl.language.registry import REGISTRY

EXAMPLES = Path(__file__).parents[2] / "examples"
RING = ["--lattice", "chain(4)", "--hilbert", "spins(1/2, sz=0)"]
RUN = """\
[system]
lattice = "chain(4)"
hilbert = "spins(1/2, sz=0)"
hamiltonian = "heisenberg"

[[train]]
model = "rbm"
projector = "translate(k=pi)"
"""
PLUGIN = '''\
import flax.linen as nn
import netket as nk

import projdsl


class Doubled(nn.Module):
    base: nn.Module

    def __call__(self, x):
        return 2 * self.base(x)


@projdsl.stage
def doubled(base):
    """Square the amplitudes."""
    return Doubled(base)


@projdsl.model
def pairwise(system):
    return nk.models.Jastrow()
'''


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.toml").write_text(RUN)
    with REGISTRY.isolate_user_entries():
        yield


def run_cli(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_fmt_reads_an_argument_or_standard_input():
    assert run_cli("fmt", "a|>f( k=π )") == "a |> f(k=pi)\n"
    assert run_cli("fmt", "-", stdin="\ufeffa # why\r\n|>b") == "a  # why\n|> b\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fmt", "f(2pi)"], "error: a product needs *\n  f(2pi)\n    ^^^\n  Write 2*pi\n"),
        (["explian"], "Did you mean explain"),
        (["explain"], "no spec is given"),
        (["explain", "tranlsate"], "Did you mean translate"),
        (["explain", "novac", "--lattice", "chain(4)"], "needs --hilbert"),
        (["explain", "translate(k=1)", *RING], "translate(k=1)\n"),
        (["explain", "novac", "--config", "rnu.toml"], "Did you mean run.toml?"),
        (["explain", "novac", "--set", "seed=1"], "--config"),
        (["explain", "--config", "run.toml", "--lattice", "chain(4, pbc=false)"], "run.toml:8:14: error:"),
        (["check", "."], "cannot be read"),
        (["check", "run.toml", "--set", "train.step=1"], "--set train.step=1: error: unknown key step"),
        (["repl", "--lattice", "sqare(4)"], "Did you mean square"),
    ],
)
def test_invalid_input_exits_with_status_2_and_message(arguments, message):
    assert message in run_cli(*arguments, status=2)


def test_explain_without_system_describes_each_stage():
    spec = "let a = novac |> marshall; a |> keep(s[0] == 1) |> group(C4v, chars=B1)"
    output = run_cli("explain", spec)
    assert "P4 P3 P2 P1 ψ" in output
    assert "P3  keep(s[0] == 1)" in output
    last = json.loads(run_cli("explain", spec, "--json"))["stages"][-1]
    assert list(last["meanings"]) == ["group", "C4v", "B1"]


def test_explain_takes_its_system_and_spec_from_options_or_a_file():
    described = json.loads(run_cli("explain", "translate(k=pi)", *RING, "--json"))
    assert (described["passes"], described["dimension"]) == (4, 2)
    assert json.loads(run_cli("explain", "--config", "run.toml", "--json")) == described
    longer = run_cli("explain", "--config", "run.toml", "--set", "system.lattice=chain(6)", "--json")
    assert json.loads(longer)["passes"] == 6


def test_check_reports_schema_syntax_and_system_errors_together():
    extra = '\n[[train]]\nmodel = "backflow"\nprojector = "novac |> translate(k=1)"\nstpes = 1\n'
    Path("bad.toml").write_text(RUN.replace("k=pi", "k=2pi") + extra)
    output = run_cli("check", "run.toml", "bad.toml", status=2)
    assert "run.toml: ok (run file with 1 spec, checked against the system chain(4)," in output
    locations = ["8:26", "11:10", "12:35", "13:1"]
    assert re.findall(r"bad\.toml:(\d+:\d+): error", output) == locations
    (report,) = json.loads(run_cli("check", "bad.toml", "--json", status=2))["files"]
    assert [f"{fault['line']}:{fault['column']}" for fault in report["faults"]] == locations


def test_check_locates_error_in_system_expression():
    Path("bad.toml").write_text(RUN.replace("sz=0", "sz=7"))
    assert "bad.toml:3:26: error: sz must be" in run_cli("check", "bad.toml", status=2)
    assert "not checked against a system" in run_cli("check", "bad.toml", "--no-system")


def test_check_reads_other_programs_files():
    Path("own.yaml").write_text(
        "train: {epochs: 3}\n"
        "a: {projector: translate(k=1)}\n"
        "sweep:\n  projector: [novac, null, '${x}']\n"
        "sector: group(aut(G), chars=chi)\n"
    )
    output = run_cli("check", "own.yaml")
    assert "ok (2 specs, not checked against a system" in output
    assert "own.yaml:4:28: note: not checked" in output
    assert "own.yaml:2:28: error" in run_cli("check", "own.yaml", "--config", "run.toml", status=2)
    assert "own.yaml:5:29: error" in run_cli("check", "own.yaml", "--key", "sector", status=2)
    assert "your program binds" in run_cli("check", "own.yaml", "--key", "sector", "--bind", "chi", *RING)
    assert "Did you mean sector" in run_cli("check", "own.yaml", "--key", "sectr", status=2)


def test_a_plugin_adds_stages_and_models():
    Path("mine.py").write_text(PLUGIN)
    Path("run.toml").write_text(RUN.replace("rbm", "pairwise").replace("translate", "doubled |> translate"))
    assert "2 faults" in run_cli("check", "run.toml", status=2)
    assert "ok" in run_cli("check", "run.toml", "--plugin", "mine.py")


def test_plugin_exception_is_reported_with_line_number():
    Path("mine.py").write_text("import math\nmath.sqrt(-1)\n")
    assert "mine.py:2:1: error: the plugin raised ValueError" in run_cli(
        "explain", "novac", "--plugin", "mine.py", status=2
    )


def test_example_run_files_pass_static_check():
    # A file beside a plugin of the same name needs that plugin, and test_research_examples.py runs it.
    files = [str(file) for file in sorted(EXAMPLES.glob("*.toml")) if not file.with_suffix(".py").exists()]
    assert run_cli("check", "--no-system", *files).count(": ok (run file") == len(files) > 0


@needs_fresh_process
def test_commands_without_system_do_not_import_jax():
    program = """
import sys
from projdsl.cli.main import main
for arguments in (["--help"], ["fmt", "a"], ["check", "run.toml", "--no-system"], ["explain", "novac"]):
    assert not main(arguments, standalone_mode=False)
print("loaded:", {"jax", "netket", "scipy", "numba"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("loaded: set()\n")


def test_check_reports_a_sampler_that_cannot_move():
    Path("immobile.toml").write_text(
        RUN.replace("translate(k=pi)", "keep(abs(s[0] + s[2]) == 2)") + 'sampler = "exchange"\n'
    )
    assert "move" in run_cli("check", "immobile.toml", status=2)
    assert "ok" in run_cli("check", "immobile.toml", "--no-system")
