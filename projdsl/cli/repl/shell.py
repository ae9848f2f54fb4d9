"""The interpreter of REPL input: command dispatch, the current session and the undo stack."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from projdsl.cli.output import create_console
from projdsl.cli.repl.inspection import render_overview
from projdsl.cli.repl.parameters import render_values
from projdsl.cli.repl.session import PART_KINDS, Session
from projdsl.errors import CommandError, format_suggestion
from projdsl.language.registry import REGISTRY

type Handler = Callable[["Shell", str], None]

_COMMAND_ALIASES = {
    **dict.fromkeys(("quit", "exit", "quit()", "exit()", ":exit"), ":quit"),
    **dict.fromkeys(("help", "?"), ":help"),
}


@dataclass(frozen=True)
class Command:
    """A REPL command. The handler's docstring is its help text."""

    name: str
    parameters: str
    """The usage after the name. Optional parameters are in brackets."""
    handler: Handler

    @property
    def usage(self) -> str:
        return f":{self.name} {self.parameters}".rstrip()

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.handler) or ""

    def run_handler(self, shell: "Shell", text: str) -> None:
        """Check that the argument `text` is present or absent as the usage requires, and call the handler."""
        if text and not self.parameters and not text.startswith("#"):
            raise CommandError(f":{self.name} takes no argument")
        if not text and self.parameters and not self.parameters.startswith("["):
            raise CommandError(f":{self.name} needs an argument", None, f"Write {self.usage}")
        self.handler(shell, text)


class Shell:
    """Executes input lines against the current session."""

    def __init__(self, session: Session, commands: Mapping[str, Command]) -> None:
        self.session, self.commands, self.is_finished = session, commands, False
        self.undo_stack: list[Session] = []
        self.console = create_console()

    def execute_input(self, text: str) -> None:
        """Execute a command, a `params[...]` expression, `let` definitions or a spec."""
        line = re.sub(r"\A(?:[\s\ufeff]|#.*)*", "", text).rstrip()
        line = _COMMAND_ALIASES.get(line, line)
        if match := re.fullmatch(r":(\w*)\s*(.*)", line, re.DOTALL):
            self._find_command(match[1]).run_handler(self, match[2])
        elif re.match(r"params\b", line) and "params" not in self.session.bound_names:
            self.console.print(render_values(self.session, line, self.console.width))
        elif line:
            self._execute_spec(line)

    def push_session(self, session: Session) -> None:
        """Make `session` current, and keep the previous one for `:undo`."""
        self.undo_stack.append(self.session)
        self.session = session

    def _execute_spec(self, line: str) -> None:
        word = re.split(r"\W", line)[0]
        if word not in self.session.bound_names:
            entry = REGISTRY.find_entry(word, "stage")
            if word in self.commands and not entry:
                raise CommandError(f"{word} is a command", None, f"Write :{line}")
            for command, kind in (*PART_KINDS.items(), ("measure", "observable")):
                if entry and entry.kind == kind:
                    raise CommandError(f"{word} is not a stage", None, f"Write :{command} {line}")
        session = self.session.apply_line(line)
        if session.stages is self.session.stages:
            self.console.print(f"Defined: {', '.join(let.name.name for let in session.definitions)}")
        else:
            self.console.print(render_overview(session))
        self.push_session(session)

    def _find_command(self, prefix: str) -> Command:
        """Return the only command whose name starts with `prefix`."""
        matches = [name for name in self.commands if name.startswith(prefix)]
        if len(matches) == 1:
            return self.commands[matches[0]]
        if matches and prefix:
            hint = f"Did you mean {' or '.join(f':{name}' for name in matches)}?"
            raise CommandError(f"ambiguous command :{prefix}", None, hint)
        hint = format_suggestion(f":{prefix}", [f":{name}" for name in self.commands])
        raise CommandError(f"unknown command :{prefix}", None, hint)
