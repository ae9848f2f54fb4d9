"""Parsing of spec text to a syntax tree."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from projdsl.errors import ParseError, Span
from projdsl.syntax import error_messages
from projdsl.syntax.builder import MAX_DEPTH, SOURCE, Builder, make_depth_error
from projdsl.syntax.nodes import Spec

MAX_LENGTH = 1_000_000
"""The maximum character count. Listing the 800 symmetries of a 10×10 lattice takes 320,000."""

# One nesting level adds at most six symbols to the parser stack.
_MAX_STACK = 8 * MAX_DEPTH
_ENDS_EXPRESSION = {"NAME", "NUMBER", "STRING", "RPAR", "RSQB"}
_STARTS_STATEMENT = {"LET", "NAME", "NUMBER", "STRING", "LPAR", "LSQB", "NOT", "PLUS", "MINUS"}
_COMMENT = re.compile(r"#[^\r\n]*")
_STRING_OR_COMMENT = re.compile(r""""[^"\n]*"|'[^'\n]*'|#.*""")


@cache
def _load_parser() -> Lark:
    package = Path(__file__).parent.parent
    # A wheel holds the grammar inside the package, and a checkout beside it.
    root = package if (package / "grammar").is_dir() else package.parent
    grammar = (root / "grammar" / "projdsl.lark").read_text(encoding="utf-8")
    return Lark(
        grammar, start="spec", parser="lalr", lexer="basic", keep_all_tokens=True, transformer=Builder()
    )


class _TokenFilter:
    """Collects comments, tracks open brackets, and inserts `;` at a line break that ends a definition."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.comments: list[Span] = []
        self.brackets: list[Span] = []
        self.previous: Token | None = None
        self.in_definition = False

    def get_span(self, token: Token) -> Span:
        return Span(self.text, token.start_pos or 0, token.end_pos or 0)

    def filter_tokens(self, lexed: Iterator[Token]) -> Iterator[Token]:
        end = 0
        for token in lexed:
            start = token.start_pos or 0
            if start > end:
                self._collect_comments(end, start)
                if self._is_definition_end(token, self.text[end:start]):
                    yield Token("SEMICOLON", ";", start_pos=end, end_pos=end)
                    self.in_definition = False
            yield token
            if token.type in ("LPAR", "LSQB"):
                self.brackets.append(self.get_span(token))
            elif token.type in ("RPAR", "RSQB"):
                self.brackets.pop()
            elif token.type in ("LET", "SEMICOLON"):
                self.in_definition = token.type == "LET"
            self.previous, end = token, token.end_pos or 0
        self._collect_comments(end, len(self.text))

    def _collect_comments(self, start: int, end: int) -> None:
        self.comments += [Span(self.text, *m.span()) for m in _COMMENT.finditer(self.text, start, end)]

    def _is_definition_end(self, token: Token, gap: str) -> bool:
        return (
            self.in_definition
            and not self.brackets
            and ("\n" in gap or "\r" in gap)
            and token.type in _STARTS_STATEMENT
            and self.previous is not None
            and self.previous.type in _ENDS_EXPRESSION
        )

    def make_error(self, span: Span) -> ParseError:
        previous = self.get_span(self.previous) if self.previous else None
        return error_messages.make_syntax_error(span, previous, self.brackets, self.in_definition)


def parse(text: str) -> Spec:
    """Parse a spec.

    Args:
        text: The source text, of at most `MAX_LENGTH` characters.

    Returns:
        The syntax tree. Its `str()` is the canonical form of the spec.

    Raises:
        ParseError: If `text` does not follow the grammar, or is too long or too deeply nested.

    >>> str(parse("translate( k=(π,0) )|>spinflip(-1)"))
    'translate(k=(pi, 0)) |> spinflip(-1)'
    """
    if not isinstance(text, str):
        raise ParseError(f"a spec is a string, not {type(text).__name__}", None, 'Write "translate(k=0)".')
    if len(text) > MAX_LENGTH:
        raise ParseError(
            f"the spec has {len(text):,} characters, and the limit is {MAX_LENGTH:,}",
            None,
            "Give a large group by its generators, with generated(...), or bind it by keyword in Python.",
        )
    token_filter, parser = _TokenFilter(text), _load_parser().parse_interactive(text)
    state_stack = parser.parser_state.state_stack
    source_token = SOURCE.set(text)
    try:
        for token in token_filter.filter_tokens(parser.lexer_thread.lex(parser.parser_state)):
            parser.feed_token(token)
            if len(state_stack) > _MAX_STACK:
                raise make_depth_error(token_filter.get_span(token))
        spec: Spec = parser.feed_eof()
    except UnexpectedCharacters as error:
        start = error.pos_in_stream or 0
        raise token_filter.make_error(Span(text, start, start + 1)) from None
    except UnexpectedToken as error:
        at_end = error.token.type == "$END"
        raise token_filter.make_error(
            Span(text, len(text), len(text)) if at_end else token_filter.get_span(error.token)
        ) from None
    finally:
        SOURCE.reset(source_token)
    return replace(spec, comments=tuple(token_filter.comments))


def is_incomplete(text: str) -> bool:
    """Return whether `text` needs a continuation line: a bracket is open, or it ends with `|>`."""
    code = _STRING_OR_COMMENT.sub("", text).rstrip()
    return code.endswith("|>") or code.count("(") + code.count("[") > code.count(")") + code.count("]")
