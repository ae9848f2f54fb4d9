"""Oversized input is rejected before memory is allocated, and every invalid spec raises SpecError."""

import contextlib
import random
import tracemalloc

import netket as nk
import numpy as np
import pytest
from plans import compile_spec, get_system

import projdsl
from projdsl.language import build_system
from projdsl.language.registry import REGISTRY


def build_doubling_definitions(first, form, count):
    lets = [f"let a{i + 1} = {form.format(f'a{i}')};" for i in range(count)]
    return f"let a0 = {first}; {' '.join(lets)} "


def compile_on_ring(spec, **bindings):
    return lambda: compile_spec(spec, "chain(4)", **bindings)


def format_symmetric_group(n):
    return np.array([np.roll(np.arange(n), 1), [1, 0, *range(2, n)]])


OVERSIZED_INPUTS = {
    "doubled stages": (
        compile_on_ring(build_doubling_definitions("novac", "{0} |> {0}", 80) + "a80"),
        "expand too far",
    ),
    "a thousand stages": (
        compile_on_ring(build_doubling_definitions("novac", "{0} |> {0}", 10) + "a10"),
        "at most 64 stages",
    ),
    "doubled lists": (
        compile_on_ring(build_doubling_definitions("1", "[{0}, {0}]", 80) + "view(a80)"),
        "expand too far",
    ),
    "deep lets": (
        compile_on_ring(build_doubling_definitions("1", "-{0}", 400) + "spinflip(a400)"),
        "nesting of 150",
    ),
    "doubled predicate": (
        compile_on_ring(build_doubling_definitions("s", "{0} + {0}", 16) + "keep(all(a16 > 0))"),
        "5,000 terms",
    ),
    "tower of powers": (compile_on_ring("novac(9**9**9**9)"), "too large"),
    "S12": (compile_on_ring("group(generated(p))", p=format_symmetric_group(12)), "479,001,600 elements"),
    "S300": (compile_on_ring("group(generated(p))", p=format_symmetric_group(300)), "at least"),
    "S20000": (compile_on_ring("group(generated(p))", p=format_symmetric_group(20_000)), "limit is 3,000"),
    "long permutation": (compile_on_ring("group(generated(p))", p=np.arange(100_000)), "limit is 20,000"),
    "K10": (
        lambda: projdsl.automorphisms(nk.graph.Graph([(i, j) for i in range(10) for j in range(i)])),
        "3,628,800",
    ),
    "K200": (lambda: compile_spec("group(aut(G))", "complete(200)", "charges"), "at least 10\\^374"),
    "parallel edges": (lambda: projdsl.automorphisms([(0, 1)] * 10_000), "at least"),
    "many triangles": (
        lambda: projdsl.automorphisms(
            [(3 * t + i, 3 * t + (i + 1) % 3) for t in range(3000) for i in range(3)]
        ),
        "at least",
    ),
    "many pentagons": (
        lambda: projdsl.automorphisms(
            [(5 * t + i, 5 * t + (i + 1) % 5) for t in range(2000) for i in range(5)]
        ),
        "2,000 separate pieces",
    ),
    "huge lattice": (lambda: build_system("square(100000)"), "4,096 sites"),
    "huge space": (lambda: projdsl.compile("spinflip", hilbert=nk.hilbert.Qubit(20_001)), "limit is 20,000"),
    "huge gauge theory": (lambda: compile_spec("gauss", "complete(200)", "charges"), "limit for gauss"),
    "many bosons": (lambda: build_system("chain(4)", "bosons(900)", "hubbard(U=1)"), "set n_max"),
}


@pytest.mark.parametrize("name", OVERSIZED_INPUTS)
def test_oversized_input_is_rejected_before_allocation(name):
    attempt, words = OVERSIZED_INPUTS[name]
    tracemalloc.start()
    try:
        with pytest.raises(projdsl.SpecError, match=words):
            attempt()
        assert tracemalloc.get_traced_memory()[1] < 150e6  # the largest table within the limits takes 120 MB
    finally:
        tracemalloc.stop()


def test_shared_definition_is_evaluated_once():
    assert (
        compile_spec(build_doubling_definitions("1", "{0} * {0}", 16) + "spinflip(a16)", "chain(4)").dimension
        == 8
    )


ATOMS = [
    *(
        "0",
        "1",
        "-1",
        "2",
        "3",
        "0.5",
        "1j",
        "pi",
        "pi/2",
        "1e308",
        "-1e30",
        "10**30",
        "true",
        "false",
        "none",
    ),
    *("[]", "()", "[[]]", "[1]", "[1, -1]", "(pi, 0)", "(0, 0, 0)", "[1, 2, 3, 0]", "[[0, 1], [1, 0]]"),
    *(
        '""',
        '"a -> a"',
        '"(a b) -> a b"',
        "x",
        "y",
        "edges",
        "sites",
        "G",
        "s",
        "sz",
        "n",
        "n_up",
        "sum",
        "abs",
    ),
    *("A1", "B1", "E", "T", "even", "odd", "sign", "irrep(1)", "C2", "C4v", "Cs", "D2", "C0", "C999", "Oh"),
    *("aut(G)", "space(G)", "point(G)", "translations(G)", "generated([1, 0, 3, 2])", "novac", "spinflip"),
    *("array", "scalar", "nan", "thing", "function", "netket"),
]
BINDINGS = {
    "array": np.array([[0, 1, 2, 3], [1, 0, 3, 2]]),
    "scalar": np.array(1.0),
    "nan": float("nan"),
    "thing": {"a": 1},
    "function": lambda base: base,
    "netket": nk.graph.Chain(4).translation_group(),
}
FORMS = [
    "{} + {}",
    "{} * {}",
    "{} ** {}",
    "{} == {}",
    "{} % {}",
    "{} and {}",
    "not {}",
    "-{}",
    "[{}, {}]",
    "{}[{}]",
    "s[{}:{}]",
    "{} |> {}",
    "sum({})",
    "all({})",
    "sqrt({})",
]


def generate_call(rng, kinds, depth):
    entry = rng.choice([e for e in REGISTRY.list_entries(*kinds) if e.kind != "model"])
    arguments = [generate_value(rng, depth) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
    if "group" in entry.keywords and rng.random() < 0.8:
        arguments = [
            generate_call(rng, ["group"], 0)
            if rng.random() < 0.4
            else rng.choice(["aut(G)", "space(G)", "C2", "netket", "array"])
        ]
    keys = [key for key in entry.keywords[len(arguments) :] if rng.random() < 0.25]
    arguments += [f"{key}={generate_value(rng, depth)}" for key in keys]
    return f"{rng.choice(entry.members or [entry.name])}({', '.join(arguments)})"


def generate_value(rng, depth):
    draw = rng.random() if depth else 1
    if draw < 0.15:
        return generate_call(rng, [], depth - 1)
    if draw < 0.4:
        return f"({rng.choice(FORMS).format(generate_value(rng, depth - 1), generate_value(rng, depth - 1))})"
    return rng.choice(ATOMS)


FUZZED_SYSTEMS = [
    ("chain(4)", "spins(1)"),
    ("square(2)", "fermions(2, 2)"),
    ("cube(2, 2, 1, pbc=false)", "bosons(2)"),
    ("graph([[0, 1], [1, 0], [1, 1], [0, 0]])", "charges(1)"),
]


def count_compiling_specs(description, seed, count):
    """Generate `count` random, mostly ill-typed specs, and return how many compile."""
    rng, accepted = random.Random(seed), 0
    for _ in range(count):
        spec = " |> ".join(generate_call(rng, ["stage"], 2) for _ in range(rng.choice([1, 1, 2])))
        try:
            accepted += bool(compile_spec(spec, *description, **BINDINGS).explain())
        except projdsl.SpecError as error:
            assert error.span is not None and str(error), spec
        except Exception as error:
            error.add_note(spec)
            raise
    return accepted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("description", FUZZED_SYSTEMS, ids=str)
def test_random_specs_compile_or_raise_spec_error(description):
    get_system(*description)
    assert count_compiling_specs(description, 0, 1000) > 10


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_systems_build_or_raise_spec_error():
    rng, built = random.Random(0), 0
    for _ in range(600):
        texts = [*rng.choice(FUZZED_SYSTEMS), None]
        position = rng.randrange(3)
        texts[position] = generate_call(rng, [("lattice", "space", "hamiltonian")[position]], 1)
        with contextlib.suppress(projdsl.SpecError):
            built += build_system(*texts).hilbert.size > 0
    assert built > 10
