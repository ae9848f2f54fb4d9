import json
import pickle
import tomllib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from projdsl import SpecError, parse
from projdsl.config.document import read_document
from projdsl.config.errors import ConfigError
from projdsl.config.source import MAX_CHARACTERS

property_settings = settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def read_text_as_document(tmp_path):
    def write_and_read_file(name, text, *overrides):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_document(tmp_path / name, overrides)

    return write_and_read_file


def get_character(document, location):
    return document.source.text.split("\n")[location.line - 1][location.column - 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", '# p = "?"\nq = "p = ["\np = "view(\\"\\u03c0\\") |>\\n f($)"'),
        ("a.toml", 'e = {}\nl = [\n[1],\n[],\n]\n[a . b] # [c]\nq = {r = {}, p = "f($)"}'),
        ("a.toml", "p = '''\nview(\"a\\b\")\n  |> f($)'''"),
        ("a.toml", 'p = """view("a") \\\n   |> f($)"""'),
        ("a.toml", '[[t]]\n[[t]]\n[t."x.y"]\nd = 1979-05-27 07:32:00\nu.v = [ # ]\n 1, {p = "f($)"},\n]'),
        ("a.json", '{"q": ["p", {"r": "\\\\"}],\n\t"p": "view(\\"\\ud83d\\ude00\\") |> f($)"}'),
        ("a.yaml", "q: 1\np: a\n  |> f($)  # comment"),
        ("a.yaml", "p: 'view(''a'') |> f($)'"),
        ("a.yaml", 'p: "a\\x20|>\\t\\\n  f($)"'),
        ("a.yaml", "p: >-  # comment\n  a\n\n  |> f($)\n"),
        ("a.yml", "t:\n  - p: |\n      let x = a\n      f($)\n"),
        ("a.yaml", "base: &base\n  q: &q !!str f($)\nuse:\n  <<: *base\n  p: *q"),
        ("a.YAML", "\ufeffq: 1\r\nuse: {<<: [{q: 1}, {p: f($)}]}\r\n---\r\n"),
    ],
)
def test_error_in_string_is_located_at_its_character(read_text_as_document, name, text):
    document = read_text_as_document(name, text)
    path, spec = document.find_values("p")[-1]
    with pytest.raises(SpecError) as caught:
        parse(spec)
    assert get_character(document, document.make_diagnostic(path, caught.value).location) == "$"


values = st.recursive(
    st.integers() | st.booleans() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab .π", min_size=1), inner, max_size=3)
    ),
    max_leaves=8,
)


@property_settings
@given(values, st.sampled_from([None, 2]))
def test_every_json_value_has_its_source_offset(read_text_as_document, value, indent):
    document = read_text_as_document("a.json", json.dumps({"top": value}, indent=indent))
    for path, found in list(document.iterate_values())[1:]:
        start = document.positions[path].value_offset
        assert json.JSONDecoder().raw_decode(document.source.text, start)[0] == found


def test_yaml_values_match_ruamel_safe_loader(read_text_as_document):
    text = """
defaults: &d {steps: 1_000, rate: 1e-3, exact: true, none: ~, text: "1", no: no, hex: 0x10, inf: .inf}
train:
  - <<: *d
    steps: 5
  - *d
  - [a, {b: c}]
"""
    assert read_text_as_document("a.yaml", text).data == YAML(typ="safe", pure=True).load(text)


def test_yaml_python_tag_is_not_executed(read_text_as_document, tmp_path):
    target = tmp_path / "made"
    document = read_text_as_document("a.yaml", f"x: !!python/object/apply:os.mkdir ['{target}']")
    assert "python/object" in repr(document.data["x"])
    assert not target.exists()


EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "a = 1\nb = 2\na = 3", "a.toml:3:1: a is given twice"),
        ("a.toml", "[t]\na = 1\na = [\n{b = 1}]", "a.toml:3:1: a is given twice\n.*line 2"),
        ("a.json", '{"a": 1,\n "a": 2}', "a.json:2:2: a is given twice"),
        ("a.yaml", "t:\n  a: 1\n  a: 2", "a.yaml:3:3: a is given twice"),
        ("a.toml", "a = 1\nb = square(4)", "a.toml:2:5: not valid TOML.*\n.*straight quotes"),
        ("a.json", '{"a": 1,\n b}', "a.json:2:2: not valid JSON"),
        ("a.yaml", "a:\n\tb: 1", "a.yaml:2:1: not valid YAML"),
        ("a.yaml", "a: 1\n---\na: 2", "a.yaml:3:1: a second document"),
        ("a.yaml", "a: &x [*x]", "no complete anchor"),
        ("a.yaml", EXPONENTIAL_ALIASES, "more than 10,000 values"),
        ("a.json", '{"a": [' + "0," * 500_000 + "0]}", "more than 10,000 values"),
        ("a.yaml", "a: " + "[" * 100_000, "nested"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.toml", "a = " + "[" * 100_000, "nested"),
        ("a.toml", "a." * 500_000 + "a = 1", "nested"),
        ("a.toml", "a = " + "9" * 5000, "not valid TOML"),
        ("a.json", '{"a": ' + "9" * 5000 + "}", "not valid JSON"),
        ("a.yaml", "a: " + "9" * 5000, "not a valid int"),
        ("a.toml", "#" * (MAX_CHARACTERS + 1), "2,000,000 characters"),
        ("a.toml", "a = 1".encode("utf-16"), "not UTF-8"),
        ("a.yaml", "# nothing", "empty"),
        ("a.json", "[1]", "keys with values"),
        ("a.txt", "a = 1", "End it with .toml"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_invalid_file_raises_config_error_with_cause(read_text_as_document, name, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read_text_as_document(name, text)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_missing_file_error_suggests_similar_name(tmp_path):
    (tmp_path / "quickstart.toml").touch()
    with pytest.raises(ConfigError, match=r"no such file\n  Did you mean quickstart\.toml"):
        read_document(tmp_path / "quikstart.toml")


def test_override_sets_one_list_item_or_all(read_text_as_document):
    text = "t: [&a {x: 1}, *a, *a]"
    overrides = ["t.y=all", "t.0.x=first", "t[-1].x='a=b'", "new.key=none"]
    assert read_text_as_document("a.yaml", text, *overrides).data == {
        "t": [{"x": "first", "y": "all"}, {"x": 1, "y": "all"}, {"x": "a=b", "y": "all"}],
        "new": {"key": None},
    }


@pytest.mark.parametrize(
    ("override", "message"), [("t.2.x=1", "no item 2"), ("t", "key=value"), ("t.0.x.y=1", "one value")]
)
def test_invalid_override_is_quoted_in_error(read_text_as_document, override, message):
    with pytest.raises(ConfigError, match=f"--set {override}: .*{message}"):
        read_text_as_document("a.toml", "[[t]]\nx = 1\n[[t]]", override)


toml_fragments = [
    "[[t]]\n",
    "[t]\n",
    "[t.a]\n",
    "a",
    "b",
    ".",
    " = ",
    "1",
    '"',
    "'",
    '"""',
    "'''",
    '"a"',
    "\\",
]


@settings(property_settings, max_examples=400)
@given(
    st.lists(st.sampled_from([*toml_fragments, "a = 1\n", "b = ", "c.d = 'x'\n", *"[]{},#\n"]), max_size=8)
)
def test_toml_is_accepted_exactly_when_the_standard_library_accepts_it(read_text_as_document, fragments):
    text = "z = 0\n" + "".join(fragments)
    try:
        expected = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        with pytest.raises(ConfigError):
            read_text_as_document("a.toml", text)
    else:
        document = read_text_as_document("a.toml", text)
        assert document.data == expected
        assert all(path in document.positions for path, _ in document.iterate_values())
