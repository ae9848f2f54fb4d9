import re
import sys
from pathlib import Path

import netket as nk
import numpy as np
import pexpect
import pytest
from click.testing import CliRunner
from jax.nn.initializers import normal

import projdsl
from projdsl.cli.main import main
from projdsl.cli.repl.amplitudes import parse_configuration
from projdsl.cli.repl.commands import COMMANDS
from projdsl.cli.repl.completion import list_completions
from projdsl.cli.repl.session import Session
from projdsl.config.run_file import load_run_file

RING = ["--lattice", "chain(4)", "--hilbert", "spins(1/2, sz=0)", "--hamiltonian", "heisenberg"]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("COLUMNS", "160")


def run_piped_repl(*lines, options=RING):
    result = CliRunner().invoke(main, ["repl", *options], input="\n".join(lines), catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


@pytest.fixture(scope="module")
def ring():
    graph = nk.graph.Chain(4)
    hilbert = nk.hilbert.Spin(1 / 2, 4, total_sz=0)
    model = nk.models.RBM(param_dtype=complex, kernel_init=normal(0.5))
    state = nk.vqs.FullSumState(hilbert, model, seed=1)
    return graph, state, nk.operator.Heisenberg(hilbert, graph, sign_rule=False)


def run_repl_on_state(state, *lines, **arguments):
    with CliRunner().isolation("\n".join(lines)) as (stream, *_):
        pipeline = projdsl.repl(state, **arguments)
        sys.stdout.flush()
        return pipeline, stream.getvalue().decode()


SLOW_STAGE = """
import time
import projdsl

@projdsl.stage
def slow(base):
    print("working", flush=True)
    while True:
        time.sleep(0.01)
"""


@pytest.mark.filterwarnings("ignore:.*fork")  # The child calls exec immediately.
def test_terminal_supports_completion_interrupts_and_history():
    Path("slow.py").write_text(SLOW_STAGE)
    arguments = ["-m", "projdsl", "repl", "--plugin", "slow.py", *RING]
    terminal = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120)
    terminal.setwinsize(40, 120)

    def send_keys(keys, *expected):
        terminal.expect_exact("\x1b[?2004h")  # The editor is ready for input.
        terminal.send(keys)
        for text in expected:
            terminal.expect_exact(text)

    send_keys("tranlsate\r", "Did you mean translate")
    send_keys("half a line\x03", "Interrupted")
    send_keys("transl\t", "ate")
    terminal.send("(\rk=pi)\r")
    terminal.expect_exact("4 network passes")
    send_keys("|> spinflip(-1)\r", '["base"]["base"]')
    send_keys("|> slow\r", "working")
    terminal.sendintr()
    terminal.expect_exact("Interrupted")
    send_keys(":undo\r", "Back to translate(k=pi)")
    send_keys("\x1b[A", ":undo")
    terminal.send("\r")
    terminal.expect_exact("Back to no pipeline")
    send_keys("\x04")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
    assert "+|> spinflip(-1)" in Path("state/projdsl/history").read_text()


def test_spec_prints_its_parameter_tree():
    output = run_piped_repl("let even = spinflip(1)", "translate(k=0) |>", "  even  # a comment", ":plan")
    assert re.search(r"spinflip\(1\).*\n└─ base: translate\(k=0\).*4 elements *\n   └─ base: RBM", output)
    assert re.search(r"Dense/kernel +\(4, 4\) +float32 +16", output)
    assert '24 parameters, 0.1 kB. The network\'s are at params["base"]["base"]' in output
    assert "Optimised: 8 network passes" in output


def test_errors_leave_session_unchanged_and_loop_running():
    invalid_lines = [
        "|> translate(k=1)",
        ":lattice sqare(4)",
        ":amp uuuu",
        ":exact many",
        ":nope",
        "tree",
        "let a = b",
        "f(",
    ]
    output = run_piped_repl(
        "translate(k=pi)", *invalid_lines, "", ":load nowhere.toml", ":undo", ":undo", ":quit", ":help"
    )
    assert output.count("error: ") == len(invalid_lines) + 2
    assert output.splitlines()[-2:] == [
        "Back to no pipeline, on chain(4), spins(1/2, sz=0), heisenberg, rbm",
        "error: there is nothing to undo",
    ]


def test_lattice_entered_as_spec_gets_hint_and_warnings_are_abbreviated():
    output = run_piped_repl("square(4, 2)", ":lattice square(4, 2)", ":hilbert spins(1/2)")
    assert "Write :lattice square(4, 2)" in output
    assert output.count("warning: ") <= 1
    assert "https://" not in output


def test_new_lattice_drops_incompatible_parts_until_undo():
    output = run_piped_repl("translate(k=pi)", ":lattice chain(5)", ":undo")
    assert "spins(1/2, sz=0) no longer fits, so spins(1/2) takes its place" in output
    assert "The pipeline no longer fits" in output
    assert "Back to translate(k=pi), on chain(4), spins(1/2, sz=0)" in output


def test_exact_and_sectors_print_four_site_ring_energies():
    output = run_piped_repl("translate(k=pi) |> spinflip(-1)", ":exact", ":sectors")
    assert "-4.0000" in output  # the triplet, in Pauli units
    assert "-8.0000" in output  # the singlet


def test_chars_prints_c4v_character_table():
    output = run_piped_repl(":chars C4v", ":chars space(G), k=(pi, 0)", options=[])
    rows = [line.split() for line in output.splitlines() if re.match(r"([AB][12]|E) ", line)]
    assert [row[0] for row in rows] == ["A1", "A2", "B1", "B2", "E", "A1", "A2", "B1", "B2"]
    assert sorted(rows[4][1:]) == ["-2", "0", "0", "0", "2"]


def test_amplitude_and_energy_of_a_live_state_match_a_dense_projection(ring):
    graph, state, hamiltonian = ring
    hilbert, psi = state.hilbert, np.asarray(state.to_array(normalize=False))
    shifted = [hilbert.states_to_numbers(np.roll(hilbert.all_states(), n, axis=1)) for n in range(4)]
    projected = sum((-1) ** n * psi[shifted[n]] for n in range(4)) / 4
    energy = np.vdot(projected, hamiltonian.to_dense() @ projected).real / np.vdot(projected, projected).real

    lines = ["translate(k=q)", ":amp uudd", ":energy", "|> keep(s[0] == s[2])", ":amp 1 1 -1 -1", ":undo"]
    pipeline, output = run_repl_on_state(state, *lines, G=graph, hamiltonian=hamiltonian, q=np.pi)
    index = hilbert.states_to_numbers(np.array([1, 1, -1, -1]))
    for stage, vector in [("network", psi), ("translate(k=q)", projected)]:
        printed = re.search(re.escape(stage) + r" +-?\d\S* +\S+ +(\S+)", output)[1]
        assert complex(printed) == pytest.approx(vector[index], abs=1e-4)
    assert float(re.search(r"E = (\S+),", output)[1]) == pytest.approx(energy, abs=1e-5)
    assert re.search(r"s\[2\]\) +-inf +0", output)
    assert str(pipeline) == "translate(k=q)"


def test_projected_state_supplies_initial_pipeline_and_lattice(ring):
    graph, state, _ = ring
    pipeline, _ = run_repl_on_state(projdsl.project(state, "translate(k=q)", G=graph, q=0), "|> spinflip(1)")
    assert str(pipeline) == "translate(k=q) |> spinflip(1)"


def test_tree_renders_as_text_and_html(ring):
    graph, state, _ = ring
    tree = projdsl.tree(projdsl.project(state, "keep(s[0] < 2) |> translate(k=0)", G=graph))
    assert tree.n_parameters == state.n_parameters
    assert {leaf.level for leaf in tree.leaves} == {2}
    assert "└─ base: keep(s[0] < 2)" in str(tree)
    assert "keep(s[0] &lt; 2)" in tree._repr_html_()
    assert str(projdsl.tree(state)).startswith("RBM\n")


@pytest.mark.parametrize("name", ["saved.toml", "saved.yaml", "saved.json"])
def test_a_session_is_saved_as_a_run_file_and_loaded_again(name):
    spec = 'let k0 = pi; view("(a b) -> (b a)", a=2) |> translate(k=k0)'
    output = run_piped_repl(spec, f":save {name}", ":model mlp", f":save {name}")
    assert f"{name} exists" in output
    config = load_run_file(name)
    assert (config.system.lattice, config.train[0].model, config.train[0].projector) == (
        "chain(4)",
        "rbm",
        spec,
    )
    assert "Saved" in run_piped_repl(f":load {name}", ":model mlp", f":save {name} --overwrite", options=[])
    assert load_run_file(name).train[0] == config.train[0].model_copy(update={"model": "mlp"})


def test_a_trained_run_is_loaded_with_its_parameters():
    run_piped_repl("marshall |> translate(k=0)", ":save run.toml")
    small = ["train.steps=0", "train.samples=16", "train.measure_samples=16", "pictures=false", "exact=true"]
    result = projdsl.run(load_run_file("run.toml", small), "out", quiet=True)
    output = run_piped_repl(":load out", ":energy", options=[])
    assert "untrained" not in output
    assert float(re.search(r"E = (\S+),", output)[1]) == pytest.approx(
        result["phases"][0]["summed_energy"], abs=1e-4
    )


def test_help_covers_every_command_and_name():
    output = run_piped_repl(":help", ":help translate", ":help C4v", ":help :amp", ":help tranlsate")
    assert all(f"\n:{name} " in output for name in COMMANDS)
    assert "translate(k=0" in output
    assert output.count("error: ") == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (":la", [":lattice"]),
        (":lattice tri", ["triangular"]),
        ("novac |> spi", ["spinflip"]),
        ("group(tr", ["translations"]),
        ("group(aut(G), ch", ["chars="]),
        ("group(C4v, chars=b", ["B1", "B2"]),
        ("group(aut(", ["G"]),
        ("keep(all(n_", ["n_up", "n_dn"]),
        (":model backflow(wi", ["width="]),
    ],
)
def test_completion_lists_candidates_for_context(text, expected):
    assert list(list_completions(text, Session())[1]) == expected


def test_completion_offers_the_labels_of_this_lattice():
    labels = list_completions("group(point(G), chars=", Session({"lattice": "chain(6)"}))[1]
    assert "odd" in labels
    assert "B2" not in labels


def test_electron_configuration_is_parsed_by_site():
    hilbert = nk.hilbert.SpinOrbitalFermions(3, s=1 / 2, n_fermions_per_spin=(1, 2))
    row = parse_configuration("↑20", hilbert)
    up = [row[hilbert._get_index(site, sz=1)] for site in range(3)]
    assert up == [1, 1, 0]
    assert list(parse_configuration("010110", hilbert)) == list(row)
