import json
import tomllib
from typing import Annotated

import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import projdsl
from projdsl.config.errors import ConfigError
from projdsl.config.run_file import load_run_file
from projdsl.config.validation import check_file
from projdsl.language import build_system

TOML = """\
seed = 3

[system]
lattice = "square(4)"
hilbert = "fermions(7, 7)"
hamiltonian = "hubbard(U=8)"

[[train]]
model = "jastrow_slater"
learning_rate = 1e-2

[[train]]
projector = "translate(k=0) |> group(C4v, chars=B1)"
steps = 0
"""
YAML = """\
seed: 3
system:
  lattice: square(4)
  hilbert: fermions(7, 7)
  hamiltonian: hubbard(U=8)
train:
  - model: jastrow_slater
    learning_rate: 1e-2
  - projector: translate(k=0) |> group(C4v, chars=B1)
    steps: 0
"""
TEXTS = {"run.toml": TOML, "run.yaml": YAML, "run.json": json.dumps(tomllib.loads(TOML), indent=1)}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return name

    return write_file


def collect_errors(file, *overrides):
    with pytest.raises(ConfigError) as caught:
        load_run_file(file, overrides)
    return [str(diagnostic) for diagnostic in caught.value.diagnostics]


@pytest.mark.parametrize("name", TEXTS)
def test_all_formats_load_equally_with_bom_and_crlf(write, name):
    config = load_run_file(write(name, "\ufeff" + TEXTS[name].replace("\n", "\r\n")))
    assert config.model_dump(exclude_unset=True) == tomllib.loads(TOML)


@pytest.mark.parametrize("name", TEXTS)
def test_no_break_spaces_are_accepted_and_markdown_fence_is_reported(write, name):
    config = load_run_file(write(name, TEXTS[name].replace(" ", "\u00a0")))
    assert config.model_dump(exclude_unset=True) == tomllib.loads(TOML)
    assert "Markdown fence" in collect_errors(write(name, f"```\n{TEXTS[name]}```\n"))[0]


def test_all_errors_are_reported_in_source_order(write):
    text = TOML.replace("seed = 3", "seed = -3").replace("lattice =", "latice =").replace("U=8", "V0=8")
    text = (
        text.replace("steps = 0", "stpes = 0").replace("translate(k=0)", "tranlsate").replace("chars", "char")
    )
    expected = [
        ("run.toml:1:8: seed must be greater than or equal to 0, not -3", ""),
        ("run.toml:4:1: unknown key latice", "Did you mean lattice?"),
        ("run.toml:6:24:", "V0"),
        ("run.toml:13:14:", "translate"),
        ("run.toml:13:38:", "chars"),
        ("run.toml:14:1: unknown key stpes", "Did you mean steps"),
    ]
    for diagnostic, (start, hint) in zip(collect_errors(write("run.toml", text)), expected, strict=True):
        assert diagnostic.startswith(start)
        assert hint in diagnostic


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps = 0", "steps = 0\nseed = 1", "at the top of the file"),
        ("steps = 0", "steps = 2.5", "train.1.steps must be a whole number, not 2.5"),
        ("steps = 0", "steps = true", "not true"),
        ("steps = 0", "steps = 0x" + "f" * 5000, "more than 40 digits"),
        ("steps = 0", 'schedule = "cos"', "'cosine', 'linear' or 'constant'"),
        ('model = "jastrow_slater"', "", "the first phase needs a model"),
        ('hamiltonian = "hubbard(U=8)"', "", "run.toml:3:1: system.hamiltonian is missing"),
        ('"square(4)"', '""', "system.lattice is empty"),
        ('"square(4)"', "4", "system.lattice must be a string, not 4"),
        (TOML[TOML.index("[[") :], '[train]\nmodel = "rbm"', "Start each phase with [[train]]"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_setting_error_states_expected_value(write, old, new, message):
    (diagnostic,) = collect_errors(write("run.toml", TOML.replace(old, new)))
    assert message in diagnostic


def test_override_values_are_converted_by_the_schema(write):
    overrides = [
        "seed=7",
        "train.samples=64",
        "train.0.diag_shift=1e-4",
        "exact=true",
        "train.1.projector=none",
    ]
    config = load_run_file(write("run.toml", TOML), overrides)
    assert (config.seed, config.exact, config.train[0].diag_shift) == (7, True, 1e-4)
    assert [(phase.samples, phase.projector) for phase in config.train] == [(64, None), (64, None)]


def test_override_in_brackets_is_a_list_of_expressions(write):
    overrides = ["train.0.sectors=[translate(k=(pi, 0)), 'spinflip(-1)']", "train.1.orthogonal_to=[1, 2]"]
    first, second = load_run_file(write("run.toml", TOML), overrides).train
    assert list(first.sectors) == ["translate(k=(pi, 0))", "spinflip(-1)"]
    assert list(second.orthogonal_to) == [1, 2]


def test_error_in_a_list_item_is_located(write):
    (error,) = collect_errors(write("run.toml", TOML + 'measure = ["total_spin", "totl_spin"]'))
    assert error.startswith("run.toml:15:27: unknown observable totl_spin")


def test_invalid_override_is_located_at_the_option(write):
    file = write("run.toml", TOML)
    assert "train.steps=..." in collect_errors(file, "steps=5")[0]
    assert collect_errors(file, "train.stepz=5")[0].startswith("--set train.stepz=5: unknown key stepz")
    assert collect_errors(file, "system.lattice=square(4")[0].startswith(
        "--set system.lattice=square(4: this ("
    )


syntax_fragments = st.sampled_from(
    [
        *"[]{}:,\"'#&*!|>-?=.\\%@\n\t \x00\x85",
        "<<: ",
        "&a ",
        "*a",
        "!!int ",
        "null",
        "1e999",
        "---\n",
        "[[train]]\n",
    ]
)


@settings(
    max_examples=400,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from(list(TEXTS)),
    st.lists(
        st.tuples(st.integers(0, len(TOML)), st.integers(0, 12), syntax_fragments), min_size=1, max_size=3
    ),
)
def test_mutated_file_loads_or_raises_config_error(write, name, edits):
    text = TEXTS[name]
    for start, length, inserted in edits:
        text = text[:start] + inserted + text[start + length :]
    try:
        assert load_run_file(write(name, text)).train
    except ConfigError as error:
        assert all(str(diagnostic).startswith(f"{name}:") for diagnostic in error.diagnostics)


EMBEDDING_CONFIG = """\
lr: 0.1
pretrain: {projector: novac}
ansatz:
  projector: group(aut(G), chars=chi)
  sector: translate(k=0)
"""


def test_load_spec_takes_a_name_or_a_path(write):
    file = write("own.yaml", EMBEDDING_CONFIG)
    assert projdsl.load_spec(file, "sector") == "translate(k=0)"
    assert projdsl.load_spec(file, "ansatz.projector", bound=["chi"]) == "group(aut(G), chars=chi)"
    assert projdsl.load_spec(write("run.toml", TOML), "train[1].projector").endswith("chars=B1)")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("ansatz.projector", "own.yaml:4:34: .*chi"),
        ("projector", "2 keys match.*\n.*pretrain.projector, ansatz.projector"),
        ("sectr", "Did you mean sector"),
        ("lr", "own.yaml:1:5: lr must be a string"),
    ],
)
def test_load_spec_error_has_location_and_cause(write, key, message):
    with pytest.raises(projdsl.SpecError, match=message):
        projdsl.load_spec(write("own.yaml", EMBEDDING_CONFIG), key)


def test_pydantic_field_validates_spec():
    class Experiment(pydantic.BaseModel):
        projector: projdsl.SpecString
        other: Annotated[str, projdsl.spec_validator("mine")] = "novac"

    good = Experiment(projector="translate(k=0)", other="mine |> novac")
    assert Experiment.model_validate_json(good.model_dump_json()) == good
    with pytest.raises(pydantic.ValidationError, match="Did you mean translate"):
        Experiment(projector="tranlsate(k=0)")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("orthogonal_to: [1, '1']", "1 is listed twice"),
        ("measure: ['total_spin, double_occupancy']", "holds several entries"),
        ("sectors: [group(C2v, chars=A1)]", "quote an entry that holds a comma"),
        ("sectors: ['let flip = spinflip(1); flip']", "cannot hold a let"),
    ],
)
def test_invalid_list_entry_is_refused_with_its_cause(write, line, message):
    with pytest.raises(ConfigError, match=message):
        load_run_file(write("run.yaml", f"{YAML}    {line}\n"))


def test_sector_can_use_a_definition_of_its_projector(write):
    table = '[[train]]\nprojector = "let sign = -1; translate(k=0)"\nsectors = ["spinflip(sign)"]\n'
    path = write("run.toml", TOML + table)
    assert load_run_file(path).phases[-1].projector == "let sign = -1; translate(k=0) |> spinflip(sign)"
    assert not check_file(path, build=lambda parts: build_system(**parts)).errors
