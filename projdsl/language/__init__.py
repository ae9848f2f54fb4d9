"""The front end: the registry of names, the static checker, the evaluator, and lowering to a plan."""

from projdsl.language.builtins.systems import build_system
from projdsl.language.checker import check_expression
from projdsl.language.context import System
from projdsl.language.evaluator import evaluate_expression

__all__ = ["System", "build_system", "check_expression", "evaluate_expression"]
