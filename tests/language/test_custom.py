"""User-defined entries: bound by keyword, registered by decorator, or found through an entry point."""

import runpy
import sys
from dataclasses import dataclass

import flax.linen as nn
import netket as nk
import numpy as np
import pytest
from plans import compile_spec, get_compile_error

import projdsl
from projdsl.language import build_system, check_expression, evaluate_expression
from projdsl.language.registry import REGISTRY
from projdsl.plan.steps import Identity


class Sum(nn.Module):
    def __call__(self, x):
        return 1.0 * x.sum(axis=-1)


class Scaled(nn.Module):
    base: nn.Module
    factor: float = 1.0

    def __call__(self, x):
        return self.factor * self.base(x)


def scaled(base, factor=2.0):
    """Multiply log ψ."""
    return Scaled(base, factor)


@pytest.fixture(autouse=True)
def isolated_registry():
    with REGISTRY.isolate_user_entries():
        yield


def evaluate_spec(spec, **bindings):
    return float(
        projdsl.wrap(Sum(), spec, hilbert=nk.hilbert.Qubit(3), **bindings).apply({}, np.ones((1, 3)))[0]
    )


def test_function_bound_by_keyword_is_a_stage():
    assert evaluate_spec("f", f=scaled) == 6
    assert evaluate_spec("f(factor=1/2) |> f(10)", f=scaled) == 15


def test_decorator_registers_stage_with_signature_and_doc():
    assert projdsl.stage(scaled) is scaled
    projdsl.stage(name="stretch")(scaled)
    assert evaluate_spec("scaled |> stretch(factor=5)") == 30
    assert (REGISTRY.find_entry("scaled").usage, REGISTRY.find_entry("scaled").doc) == (
        "scaled(factor=2.0)",
        "Multiply log ψ.",
    )
    assert "Did you mean factor?" in str(check_expression("scaled(factr=1)")[0])


@pytest.mark.parametrize("name", ["translate", "C4v", "pi", "my stage"])
def test_reserved_or_invalid_stage_name_raises(name):
    with pytest.raises(ValueError, match="@stage"):
        projdsl.stage(scaled, name=name)


def test_stage_is_loaded_from_entry_point(tmp_path, monkeypatch):
    (tmp_path / "own_stages.py").write_text("def wrap_model(base, inner):\n    return inner(base)\n")
    metadata = tmp_path / "own_stages-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: own-stages\nVersion: 1.0\n")
    points = "[projdsl.stages]\nrelay = own_stages:wrap_model\nbroken = own_stages:missing\n"
    (metadata / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    assert evaluate_spec("relay(f)", f=scaled) == 6
    assert "does not load" in check_expression("broken")[0].message
    assert get_compile_error("broken", "chain(4)").span.text == "broken"


def test_the_optimiser_does_not_cross_a_custom_stage():
    pipeline = compile_spec("translate |> f |> translate(k=pi)", "chain(4)", f=scaled)
    assert (pipeline.passes, pipeline.dimension, pipeline.optimised.rewrites) == (16, None, ())


def test_stage_without_base_submodule_raises():
    with pytest.raises(projdsl.SpecError, match="as `base`"):
        evaluate_spec("f", f=lambda base: Sum())


@pytest.mark.parametrize("quote", ['"', ""] if sys.version_info >= (3, 14) else ['"'])
def test_plugin_annotations_may_contain_undefined_names(quote, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(
        f"def tripled(base: {quote}Module{quote}): return Scaled(base, 3.0)\n"
        f"def mine(system: {quote}System{quote}, width: {quote}int{quote} = 2): ..."
    )
    functions = runpy.run_path(str(plugin), {"Scaled": Scaled})
    projdsl.stage(functions["tripled"])
    assert evaluate_spec("tripled") == 9
    projdsl.model(functions["mine"])
    assert REGISTRY.find_entry("mine").signature.parameters["width"].annotation is int


@dataclass(frozen=True, eq=False, repr=False)
class Labelled(Identity):
    label: int = 0


def test_step_instance_and_subclass_are_stages():
    projdsl.stage(Labelled, name="labelled")
    pipeline = compile_spec("a |> B |> B(label=3) |> labelled(4)", "chain(4)", a=Labelled(1), B=Labelled)
    assert [(step.text, step.label) for step in pipeline.plan.steps] == [
        ("a", 1),
        ("B", 0),
        ("B(label=3)", 3),
        ("labelled(4)", 4),
    ]
    assert REGISTRY.find_entry("labelled").usage == "labelled(label=0)"
    assert "cannot instantiate Labelled" in get_compile_error("B(size=1)", "chain(4)", B=Labelled).message


def test_lattice_hamiltonian_and_observable_are_loaded_from_entry_points(tmp_path, monkeypatch):
    (tmp_path / "own_system.py").write_text(
        "import netket as nk\n"
        "def star(arms: int): return [(0, arm + 1) for arm in range(arms)]\n"
        "def centre(system): return nk.operator.spin.sigmaz(system.hilbert, 0)\n"
    )
    metadata = tmp_path / "own_system-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: own-system\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[projdsl.lattices]\nstar = own_system:star\n"
        "[projdsl.hamiltonians]\npinning = own_system:centre\n"
        "[projdsl.observables]\ncentre_spin = own_system:centre\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    system = build_system("star(3)", "spins(1/2)", "ising + 2 * pinning")
    assert system.graph.edges() == [(0, 1), (0, 2), (0, 3)]
    assert system.hamiltonian.max_conn_size == 1 + 4
    centre_term = system.hamiltonian.operators[system.hamiltonian.acting_on.index((0,))]
    assert centre_term.tolist() == [[2, -1], [-1, -2]]
    assert evaluate_expression("centre_spin", "observable", system).acting_on == [(0,)]
    assert "is an observable, not a hamiltonian" in check_expression("centre_spin", "hamiltonian")[0].message


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (lambda system: np.eye(2), "mine returned ndarray"),
        (lambda system: nk.operator.spin.sigmaz(nk.hilbert.Spin(0.5, 2), 0), "mine returned an operator on"),
        (lambda system: 1 / 0, "mine raised ZeroDivisionError"),
    ],
)
def test_invalid_hamiltonian_plugin_raises_at_its_call(builder, message):
    projdsl.hamiltonian(builder, name="mine")
    with pytest.raises(projdsl.SpecError, match=message) as caught:
        build_system("chain(4)", "spins(1/2)", "ising + mine")
    assert caught.value.span.text == "mine"
