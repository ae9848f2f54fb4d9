"""YAML files, read with ruamel's safe loader. Size limits apply while the nodes are composed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from projdsl.config.source import (
    MAX_NESTING,
    MAX_VALUES,
    NESTING_MESSAGE,
    VALUE_COUNT_MESSAGE,
    KeyPath,
    Positions,
    SourceFile,
    ValuePosition,
)

_TAG_PREFIX = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class TaggedValue:
    """A placeholder for a value with an application-specific tag, such as `!!python/object`."""

    tag: str

    def __repr__(self) -> str:
        return f"a value tagged {self.tag!r}"


class _LimitedComposer(Composer):
    """Rejects duplicate keys and recursive aliases, and counts each alias at its expanded size."""

    def __init__(self, loader: YAML, source: SourceFile) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._source, self._value_count = source, 0
        self._expanded_sizes: dict[int, int] = {}

    def compose_node(self, parent: Node | None, index: Node | int | None) -> Node:
        event, previous_count = self.parser.peek_event(), self._value_count
        offset = event.start_mark.index
        if isinstance(event, AliasEvent):
            size = self._expanded_sizes.get(id(self.anchors.get(event.anchor)))
            if size is None:
                message = f"no complete anchor &{event.anchor} comes before this alias"
                raise self._source.make_error(offset, message)
            self._value_count += size
        else:
            is_key = isinstance(parent, MappingNode) and index is None
            self._value_count += not is_key
        if self._value_count > MAX_VALUES:
            raise self._source.make_error(offset, VALUE_COUNT_MESSAGE)
        if self.depth > MAX_NESTING:
            raise self._source.make_error(offset, NESTING_MESSAGE)
        node = super().compose_node(parent, index)
        self._expanded_sizes[id(node)] = self._value_count - previous_count
        return node

    def compose_mapping_node(self, anchor: str | None) -> MappingNode:
        node = super().compose_mapping_node(anchor)
        key_offsets: dict[str, int] = {}
        for key, _ in node.value:
            offset = key.start_mark.index
            if not isinstance(key, ScalarNode):
                raise self._source.make_error(offset, "a key must be a plain name")
            if key.value in key_offsets:
                raise self._source.make_duplicate_key_error(key.value, offset, key_offsets[key.value])
            key_offsets[key.value] = offset
            if key.tag != f"{_TAG_PREFIX}merge":
                key.tag = f"{_TAG_PREFIX}str"
        return node


class _PlainDataConstructor(SafeConstructor):
    """Constructs only the JSON types. A date stays a string, and any other tag becomes a `TaggedValue`."""

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        tag = str(node.tag).removeprefix(_TAG_PREFIX)
        if isinstance(node, ScalarNode) and tag in ("timestamp", "merge", "value"):
            return node.value
        if tag not in ("str", "int", "float", "bool", "null", "map", "seq"):
            return TaggedValue(str(node.tag).replace(_TAG_PREFIX, "!!"))
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise ConstructorError(None, None, f"this is not a valid {tag}", node.start_mark) from None


def _load_document(source: SourceFile) -> tuple[Node | None, Any]:
    """Return the root node, with `<<` keys merged, and its value."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = partial(_LimitedComposer, source=source)  # type: ignore[assignment]
    yaml.Constructor = _PlainDataConstructor
    try:
        roots = yaml.compose_all(source.text)
        root = next(roots, None)
        data = None if root is None else yaml.constructor.construct_document(root)
        for later_root in roots:
            if later_root.value != "":  # A trailing --- starts an empty document.
                offset = later_root.start_mark.index
                raise source.make_error(offset, "a second document starts here", "Keep one.")
        return root, data
    except MarkedYAMLError as error:
        offset = error.problem_mark.index if error.problem_mark else 0
        hint = "Indent with spaces, and quote a string that holds ': ' or starts with a symbol."
        details = [] if isinstance(error, ConstructorError) else [hint]
        raise source.make_error(offset, f"not valid YAML: {error.problem}", *details) from None
    except YAMLError as error:
        problem = str(error).partition("\n")[0]
        raise source.make_error(getattr(error, "position", 0), f"not valid YAML: {problem}") from None
    except (AssertionError, OverflowError, UnicodeError) as error:  # An invalid %YAML version or \U escape.
        raise source.make_error(0, f"not valid YAML: {error}") from None


def parse_yaml(source: SourceFile) -> Any:
    """Parse a YAML file, or raise `ConfigError` at the first syntax error or exceeded limit."""
    return _load_document(source)[1]


def locate_yaml_values(source: SourceFile) -> Positions:
    """Return the position of each value. An aliased or merged value has the position of its definition."""
    root, _ = _load_document(source)
    return {} if root is None else dict(_iterate_positions(source.text, (), root, root))


def _iterate_positions(
    text: str, path: KeyPath, key: Node, node: Node
) -> Iterator[tuple[KeyPath, ValuePosition]]:
    yield path, _get_position(text, key.start_mark.index, node)
    if isinstance(node, MappingNode):
        # Merged pairs come first, so the mapping's own keys override them.
        for child_key, child in node.value:
            yield from _iterate_positions(text, (*path, child_key.value), child_key, child)
    elif isinstance(node, SequenceNode):
        for index, child in enumerate(node.value):
            yield from _iterate_positions(text, (*path, index), child, child)


def _get_position(text: str, key_offset: int, node: Node) -> ValuePosition:
    start, end = node.start_mark.index, node.end_mark.index
    if not isinstance(node, ScalarNode):
        return ValuePosition(key_offset, start)
    # The start mark is at the anchor or the tag, if the node has one.
    if node.style in ("|", ">"):
        return ValuePosition(key_offset, start, text.find("\n", text.find(node.style, start)) + 1)
    if node.style:
        content_offset = text.find(node.style, start) + 1
        return ValuePosition(
            key_offset, start, content_offset, "backslash" if node.style == '"' else "doubled"
        )
    while start < end and text[start] in "&!":
        start = end - len("".join(text[start:end].split(None, 1)[1:]))
    return ValuePosition(key_offset, start, start)
