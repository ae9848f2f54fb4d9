"""Line editing for a terminal: history, highlighting, completion and continuation lines."""

import re
from collections.abc import Callable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import Lexer
from prompt_toolkit.styles import Style

from projdsl.cli.repl.completion import list_completions
from projdsl.cli.repl.session import Session
from projdsl.cli.startup import get_user_directory
from projdsl.language.registry import REGISTRY
from projdsl.syntax.parser import is_incomplete

_TOKENS = re.compile(
    r"""(?P<command>^\s*:\w*)|(?P<comment>\#.*)|(?P<string>"[^"]*"?|'[^']*'?)|(?P<pipe>\|>)
    |(?P<word>\b(?:let|and|or|not)\b)|(?P<number>\d[\d.]*(?:e[-+]?\d+)?j?|\b(?:pi|π|true|false|none)\b)
    |(?P<keyword>\w+(?=\s*=(?!=)))|(?P<name>\w+)|(?P<other>.)""",
    re.VERBOSE,
)
_STYLE = {
    "prompt": "bold ansigreen",
    "command": "bold ansiblue",
    "comment": "italic ansibrightblack",
    "string": "ansigreen",
    "pipe": "bold ansimagenta",
    "word": "bold",
    "number": "ansiyellow",
    "keyword": "italic",
    "known": "ansicyan",
}


class _Highlighter(Lexer):
    """Colours only the names that are in the registry, so that a misspelling is visible during typing."""

    def lex_document(self, document: Document) -> Callable[[int], StyleAndTextTuples]:
        def classify_token(token: re.Match[str]) -> str | None:
            return "known" if token.lastgroup == "name" and REGISTRY.find_entry(token[0]) else token.lastgroup

        return lambda row: [
            (f"class:{classify_token(token)}", token[0]) for token in _TOKENS.finditer(document.lines[row])
        ]


class _Completer(Completer):
    def __init__(self, get_session: Callable[[], Session]) -> None:
        self._get_session = get_session

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        if path := re.fullmatch(r"\s*:(?:load|save|diff)\s+(.*)", text):
            yield from PathCompleter(expanduser=True).get_completions(Document(path[1]), complete_event)
            return
        prefix, candidates = list_completions(text, self._get_session())
        for candidate, description in candidates.items():
            yield Completion(candidate, -len(prefix), display_meta=description)


def _open_history() -> History:
    directory = get_user_directory("XDG_STATE_HOME", "~/.local/state")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "history").touch(mode=0o600)
    except OSError:  # The home directory is read-only on many clusters.
        return InMemoryHistory()
    return FileHistory(directory / "history")


def create_line_editor(get_session: Callable[[], Session]) -> "PromptSession[str]":
    """Return a prompt that completes against the session that `get_session` returns."""
    keys = KeyBindings()

    @keys.add("enter")
    def handle_enter(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
        elif is_incomplete(buffer.text) and buffer.text.split("\n")[-1].strip():
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    return PromptSession(
        [("class:prompt", "projdsl> ")],
        prompt_continuation="     ... ",
        multiline=True,
        key_bindings=keys,
        history=_open_history(),
        lexer=_Highlighter(),
        completer=ThreadedCompleter(_Completer(get_session)),
        complete_while_typing=False,
        style=Style.from_dict(_STYLE),
    )
