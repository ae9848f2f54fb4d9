"""Errors and progress output of exact diagonalisation."""

import netket as nk
import pytest

import projdsl
from projdsl import SpecError
from projdsl.exact import TooLarge, sectors, task_runner
from projdsl.language import build_system

RING = build_system("chain(6)", "spins(1/2, sz=0)", "heisenberg")


@pytest.mark.parametrize(
    ("spec", "keywords", "message"),
    [
        ("translate |> mine", {"mine": lambda base: base}, "mine is not a linear projector"),
        ("group(generated([1, 0, 2, 3, 4, 5]))", {}, "not a symmetry of the Hamiltonian"),
        ("translate", {"n": 0}, "integer of at least 1"),
        ("translate", {"n": 1.5}, "integer of at least 1"),
        ("translate", {"max_memory": 0}, "positive number of bytes"),
        ("translate", {"max_memory": 100}, "has 4 states and needs about"),
        ("group(generated([1, 0, 2, 3, 4, 5]))", {"strict": False}, "not a symmetry"),
    ],
)
def test_invalid_arguments_raise_with_cause(spec, keywords, message):
    with pytest.raises(SpecError, match=message):
        projdsl.lowest(RING.hamiltonian, spec, G=RING.graph, **keywords)


def test_vacuum_override_raises_as_nonlinear():
    system = build_system("chain(3)", "spins(1)", "heisenberg")
    with pytest.raises(SpecError, match="not a linear projector"):
        projdsl.lowest(system.hamiltonian, "novac(-5)")


def test_pipeline_is_validated_against_hamiltonian():
    pipeline = projdsl.compile("group(generated([1, 0, 2, 3, 4, 5]))", hilbert=RING.hilbert)
    with pytest.raises(SpecError, match="not a symmetry of the Hamiltonian"):
        projdsl.lowest(RING.hamiltonian, pipeline)


def test_non_hermitian_or_non_netket_operator_raises():
    with pytest.raises(SpecError, match="not Hermitian"):
        projdsl.lowest(nk.operator.spin.sigmap(nk.hilbert.Spin(1 / 2, 2), 0))
    with pytest.raises(SpecError, match="discrete NetKet operator"):
        projdsl.lowest([[1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        (None, "has 1,832,624,140,942,590,534 states and needs about .* GB"),
        ("keep(s[0] == s[1])", r"has about [\d,]{23} states"),
    ],
)
def test_oversized_sector_raises_with_dimension(spec, size):
    system = build_system("chain(64)", "spins(1/2, sz=0)", "heisenberg")
    with pytest.raises(TooLarge, match=size):
        projdsl.lowest(system.hamiltonian, spec)


def test_unsolved_sector_disables_ground_flag():
    rows = sectors(RING.hamiltonian, G=RING.graph, max_memory=700)
    assert {bool(row.energies) for row in rows} == {True, False}
    assert all(bool(row.refusal) != bool(row.energies) and not row.ground for row in rows)


def test_amplitudes_validates_configurations():
    vector = projdsl.lowest(RING.hamiltonian).vectors[0]
    assert vector.amplitudes([1] * 6) == 0
    with pytest.raises(SpecError, match="0 is not a local state"):
        vector.amplitudes([0, 1, 0, 1, 0, 1])
    with pytest.raises(SpecError, match="has 6 entries"):
        vector.amplitudes([1, -1])


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_appears_only_after_delay(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")

    def capture_output(delay, **keywords):
        monkeypatch.setattr(task_runner, "BAR_DELAY_SECONDS", delay)
        monkeypatch.setattr(task_runner, "LOG_INTERVAL_SECONDS", delay)
        projdsl.lowest(RING.hamiltonian, **keywords)
        return capsys.readouterr()

    assert capture_output(1e6) == capture_output(0, progress=False) == ("", "")
    output = capture_output(0)
    assert "listing orbits" in output.err
    assert not output.out
