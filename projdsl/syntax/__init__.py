"""The parser and the formatter. Names are resolved later, in `projdsl.language`."""

from projdsl.syntax.formatter import unparse
from projdsl.syntax.parser import parse

__all__ = ["parse", "unparse"]
