"""Tab completion."""

import re
from contextlib import suppress

from projdsl.cli.output import get_first_paragraph
from projdsl.cli.repl.commands import COMMANDS
from projdsl.cli.repl.session import PART_KINDS, Session
from projdsl.cli.repl.states import build_shape_tree
from projdsl.errors import SpecError
from projdsl.language.arithmetic import CONSTANTS
from projdsl.language.evaluator import PARAMETER_KINDS
from projdsl.language.predicates import PREDICATE_NAMES, Predicate
from projdsl.language.registry import REGISTRY, Kind
from projdsl.language.sectors import list_labels

type Candidates = dict[str, str]
"""A short description for each completion."""

_COMMAND_KINDS: dict[str, Kind] = {**PART_KINDS, "chars": "group", "measure": "observable"}


def list_completions(text: str, session: Session) -> tuple[str, Candidates]:
    """Return the partial word at the end of `text`, and the candidates that start with it.

    Args:
        text: The input before the cursor.
        session: Supplies the labels, the bound names and the parameter keys.

    Returns:
        The partial word and the candidates.
    """
    if re.fullmatch(r"\s*:\w*", text):
        prefix = text.lstrip()
        candidates = {f":{name}": get_first_paragraph(command.doc) for name, command in COMMANDS.items()}
    else:
        prefix = re.split(r"\W", text)[-1]
        candidates = _list_candidates(text.removesuffix(prefix), session)
    return prefix, {name: doc for name, doc in candidates.items() if name.lower().startswith(prefix.lower())}


def _list_candidates(before: str, session: Session) -> Candidates:
    if path := re.fullmatch(r"""\s*(?::tree\s+(.*)|params(.*\[["']))""", before):
        return _list_parameter_keys(session, re.findall(r"\w+", path[1] or path[2] or ""))
    command = re.match(r"\s*:(\w+)\s", before)
    bound = {name: "defined here" for name in session.bound_names if name != "G"}
    if calls := _list_open_calls(before):
        return _list_argument_candidates(calls, before, session) | bound
    match command[1] if command else None:
        case None if re.fullmatch(r"\s*let\s.*=\s*", before):
            return _list_entry_names("stage", "group") | bound
        case None | "weight":
            return _list_entry_names("stage") | bound | ({} if before.strip() else {"params": "the values"})
        case "help":
            return _list_entry_names() | dict.fromkeys(COMMANDS, "command")
        case name if name in _COMMAND_KINDS:
            return _list_entry_names(_COMMAND_KINDS[name])
    return {}


def _list_parameter_keys(session: Session, keys: list[str]) -> Candidates:
    """Return the keys one level below the path `keys` in the parameters."""
    prefix = tuple(keys) if keys[:1] == ["params"] else ("params", *keys)
    with suppress(SpecError):
        paths = [leaf.path for leaf in build_shape_tree(session).leaves]
        return {path[len(prefix)]: "" for path in paths if path[:-1][: len(prefix)] == prefix}
    return {}


def _list_open_calls(before: str) -> list[str]:
    """Return the names of the calls whose brackets are open at the end of `before`, outermost first."""
    calls: list[str] = []
    for token in re.finditer(r"(\w*)[(\[]|[)\]]", before):
        calls = calls[:-1] if token[1] is None else [*calls, token[1]]
    return [call for call in calls if call]


def _list_argument_candidates(calls: list[str], before: str, session: Session) -> Candidates:
    entries = [REGISTRY.find_entry(name) for name in calls]
    if any(entry and entry.has_parameter_type(Predicate) for entry in entries):
        return dict.fromkeys((*PREDICATE_NAMES, "abs"), "")
    entry, keyword = entries[-1], re.search(r"(\w+)\s*=\s*$", before)
    if keyword and keyword[1] == "chars":
        return dict.fromkeys(_list_irrep_labels(session), "irrep")
    if keyword or not entry:
        kind = PARAMETER_KINDS.get(keyword[1]) if keyword else None
        return dict.fromkeys(CONSTANTS, "") | (_list_entry_names(kind) if kind else {})
    if entry.keywords and before.rstrip().endswith(("(", "*", "|>")):
        if entry.keywords[0] == "graph":
            return {"G": "the lattice"}
        if (kind := PARAMETER_KINDS.get(entry.keywords[0])) in ("group", "stage"):
            return _list_entry_names(kind)
    unused_keywords = [name for name in entry.keywords if not re.search(rf"\b{name}\s*=[^(]*$", before)]
    return {f"{name}=": entry.usage for name in unused_keywords}


def _list_irrep_labels(session: Session) -> list[str]:
    with suppress(SpecError):
        return list_labels(session.system)
    return REGISTRY.list_names("label")


def _list_entry_names(*kinds: Kind) -> Candidates:
    entries = REGISTRY.list_entries(*kinds)
    return {name: get_first_paragraph(e.doc) for e in entries for name in e.members or (e.name,)}
