"""Messages for syntax errors, each with a suggested correction."""

import re
import unicodedata

from projdsl.errors import ParseError, Span

_CLOSERS = {"(": ")", "[": "]"}
_RESERVED = ("let", "and", "or", "not")
_CONTEXT_LENGTH = 40
"""The number of characters that a correction quotes on each side of the error."""

_PIPE_HINT = "Stages are joined with |>, and the left one acts first."
_QUOTE_HINT = 'A string goes between straight quotes, as in view("(c e) -> e c", c=3)'

# For each invalid operator: its most likely replacement, and a further hint.
_OPERATOR_CORRECTIONS: dict[str, tuple[str, str]] = {
    "||": ("or", ""),
    "&&": ("and", ""),
    "| >": ("|>", ""),
    "->": ("|>", _PIPE_HINT),
    "=>": ("|>", _PIPE_HINT + " For at least, write >="),
    ">>": ("|>", _PIPE_HINT),
    "=<": ("<=", ""),
    "<>": ("!=", ""),
    "===": ("==", ""),
    "~=": ("!=", ""),
    "|": ("|>", _PIPE_HINT + " Conditions are joined with or."),
    "@": ("|>", _PIPE_HINT + " So the operator product B @ A is A |> B. Groups multiply with *"),
    "∘": ("|>", _PIPE_HINT + " So the composition B ∘ A is A |> B."),
    "→": ("|>", _PIPE_HINT),
    "▷": ("|>", _PIPE_HINT),
    "&": ("and", ""),
    "!": ("not", ""),
    "~": ("not", ""),
    "^": ("**", ""),
    "×": ("*", ""),
    "·": ("*", ""),
    "⊗": ("*", ""),
    "≤": ("<=", ""),
    "≥": (">=", ""),
    "≠": ("!=", ""),
    "–": ("-", ""),
    "—": ("-", ""),
}

_CHARACTER_HINTS = {
    **dict.fromkeys("“”‘’„`´", _QUOTE_HINT),
    **dict.fromkeys("{}", "A list goes in square brackets, and options are keywords: group(C4v, chars=B1)"),
    ".": "A spec has no modules or attributes. Write pi for np.pi, and sum(s) for s.sum()",
    "\\": "A spec can go on over several lines with no backslash. For \\pi, write pi",
    "±": "Choose one sign: 1 or -1",
    "$": "A spec has no variables of that kind. Write let name = value; or bind the name in Python.",
}


def make_syntax_error(
    found: Span, previous: Span | None, brackets: list[Span], in_definition: bool
) -> ParseError:
    """Return the most specific error for an unexpected token.

    Args:
        found: The unexpected token or character. It is empty at the end of the input.
        previous: The last accepted token.
        brackets: The brackets that are open, outermost first.
        in_definition: Whether the token is inside a `let` definition.
    """
    if not found.text:
        return _diagnose_end_of_input(previous, brackets, in_definition)
    return (
        _diagnose_unknown_operator(found)
        or _diagnose_unknown_character(found)
        or _diagnose_unmatched_bracket(found, brackets)
        or (_diagnose_unexpected_token(found, previous, brackets, in_definition) if previous else None)
        or ParseError(
            f"expected a name or a value, not {_quote_token(found)}",
            found,
            "A spec starts with a stage, as in translate(k=0) |> spinflip(-1)" if not previous else "",
        )
    )


def _diagnose_end_of_input(previous: Span | None, brackets: list[Span], in_definition: bool) -> ParseError:
    if previous is None:
        return ParseError("the spec is empty", None, "Write at least one stage, such as translate(k=0)")
    if brackets:
        opener = brackets[-1]
        return ParseError(f"this {opener.text} is never closed", opener, f"Add {_CLOSERS[opener.text]}")
    if previous.text == ";" or (in_definition and _is_operand(previous)):
        return ParseError(
            "nothing follows the definitions",
            previous,
            "End with the stages to apply, as in let sector = translate(k=0); sector",
        )
    expected = "stage" if previous.text == "|>" else "name" if previous.text == "let" else "value"
    return ParseError(f"a {expected} must follow {_quote_token(previous)}", previous)


def _diagnose_unknown_operator(found: Span) -> ParseError | None:
    for operator, (correction, hint) in _OPERATOR_CORRECTIONS.items():
        start = found.source.find(
            operator, max(0, found.start - len(operator) + 1), found.start + len(operator)
        )
        if start >= 0 and start + len(operator) >= found.end:
            span = Span(found.source, start, start + len(operator))
            spaced = correction if correction in ("-", "**") else f" {correction} "
            return ParseError(f"{operator} is not an operator", span, _format_correction(span, spaced), hint)
    return None


def _diagnose_unknown_character(found: Span) -> ParseError | None:
    text = found.text
    if text in ('"', "'"):
        return ParseError("this string is never closed", found, f"End it with {text} on the same line.")
    if len(text) > 1 or text.isalpha() or text in "0123456789_()[],;:=<>+-−*/%":
        return None
    return ParseError(
        f"{_quote_token(found)} has no meaning in a spec", found, _CHARACTER_HINTS.get(text, "")
    )


def _diagnose_unmatched_bracket(found: Span, brackets: list[Span]) -> ParseError | None:
    if found.text not in _CLOSERS.values():
        return None
    if not brackets:
        return ParseError(
            f"this {found.text} closes nothing", found, "Remove it, or add its opening bracket."
        )
    opener = brackets[-1]
    if _CLOSERS[opener.text] == found.text:
        return None
    location = f"line {opener.line}, column {opener.column}"
    return ParseError(
        f"{found.text} cannot close the {opener.text} at {location}", found, f"Write {_CLOSERS[opener.text]}"
    )


def _diagnose_unexpected_token(
    found: Span, previous: Span, brackets: list[Span], in_definition: bool
) -> ParseError | None:
    """Return the error for a valid token that cannot follow `previous`, or None if no hint applies."""
    text = found.text
    if previous.text == "let" or (in_definition and re.search(r"\blet\s+$", _get_preceding_text(previous))):
        reserved = f"{text} is a word of the language. " if text in _RESERVED else ""
        return ParseError("a definition needs a name and =", found, f"{reserved}Write let name = value;")
    if previous.text == ";":
        return ParseError("only a let can come before ;", previous, _PIPE_HINT)
    if not _is_operand(previous):
        return None
    if text == "=":
        if brackets:
            return ParseError(
                "= names an argument, and == compares", found, _format_correction(found, " == ")
            )
        return ParseError(
            "= cannot stand here", found, _format_correction(found, " == "), "Or define: let name = value;"
        )
    if text == ":":
        return ParseError(": belongs only in a slice, as in s[0:4]", found, _format_correction(found, "="))
    if text == "let":
        return ParseError("a let must start a line or follow ;", found, "Definitions come before the stages.")
    if text == ";":
        return ParseError(f"this {brackets[-1].text} is never closed", brackets[-1]) if brackets else None
    if text == ",":
        if not brackets:
            return ParseError(
                "a comma cannot join stages", found, _format_correction(found, " |> "), _PIPE_HINT
            )
        return ParseError("an index is one number or one slice", found, "Write s[0], s[0:4] or s[[0, 2]]")
    return _diagnose_missing_operator(found, previous, brackets, in_definition)


def _diagnose_missing_operator(
    found: Span, previous: Span, brackets: list[Span], in_definition: bool
) -> ParseError:
    """Return the error for two adjacent operands."""
    text, gap = found.text, Span(found.source, previous.end, found.start)
    pair_span = Span(found.source, previous.start, found.end)
    if previous.text[0] in "0123456789." and not gap.text and text in ("i", "I", "im"):
        return ParseError("the imaginary unit is written j", pair_span, _format_correction(found, "j"))
    is_factor = text == "(" or text[0].isalpha() or text[0] == "_"
    if previous.text[0] in "0123456789." and is_factor and "\n" not in gap.text:
        return ParseError("a product needs *", pair_span, _format_correction(gap, "*"))
    if brackets:
        return ParseError(
            f"a comma or an operator is missing before {_quote_token(found)}",
            found,
            _format_correction(gap, ", "),
        )
    if in_definition:
        return ParseError(
            f"; or |> is missing before {_quote_token(found)}", found, "A let ends at ; or a line break."
        )
    if text[0].isalpha():
        return ParseError(
            f"|> is missing before {_quote_token(found)}", found, _format_correction(gap, " |> ")
        )
    return ParseError(
        f"unexpected {_quote_token(found)}", found, "Arguments go in one pair of parentheses: spinflip(-1)"
    )


def _is_operand(token: Span) -> bool:
    return token.text not in _RESERVED and bool(re.match(r"""[\w.)\]"']""", token.text))


def _get_preceding_text(span: Span) -> str:
    return span.source[max(0, span.start - _CONTEXT_LENGTH) : span.start]


def _quote_token(span: Span) -> str:
    text = span.text
    if len(text) == 1 and not text.isprintable():
        return f"the character U+{ord(text):04X} {unicodedata.name(text, '')}".rstrip()
    return repr(text[:_CONTEXT_LENGTH])


def _format_correction(span: Span, replacement: str) -> str:
    """Return a hint that quotes the enclosing argument or stage, with `span` replaced by `replacement`."""
    before = _truncate_at_argument_end(_get_preceding_text(span)[::-1], ")]", "([")[::-1]
    after = _truncate_at_argument_end(span.source[span.end : span.end + _CONTEXT_LENGTH], "([", ")]")
    before = re.split(r"\|>", before)[-1].strip()
    after = re.split(r"\|>", after)[0].strip()
    return "Write " + f"{before}{replacement}{after}".strip()


def _truncate_at_argument_end(text: str, openers: str, closers: str) -> str:
    """Return `text` up to the first separator, line break or unmatched closing bracket."""
    depth = 0
    for index, character in enumerate(text):
        depth += (character in openers) - (character in closers)
        if depth < 0 or not character.isprintable() or character == "#" or (not depth and character in ",;"):
            return text[:index]
    return text + "…" * (len(text) == _CONTEXT_LENGTH)
