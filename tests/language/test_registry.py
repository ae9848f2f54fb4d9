"""Loading of the built-in entries, and suggestions for unknown names."""

import pkgutil
from collections import Counter

import pytest

from projdsl.errors import find_similar_names
from projdsl.language import builtins, check_expression
from projdsl.language.registry import REGISTRY, Registry


def test_every_builtins_module_is_listed_or_declares_no_entry():
    modules = [module.name for module in pkgutil.iter_modules(builtins.__path__, f"{builtins.__name__}.")]
    assert Counter(Registry(modules).builtin_entries) == Counter(REGISTRY.builtin_entries)


def test_registry_holds_only_the_entries_of_its_modules():
    registry = Registry(["projdsl.language.builtins.models"])
    assert registry.find_entry("rbm").kind == "model"
    assert registry.find_entry("translate") is None


def test_builtin_names_are_unique_within_each_kind():
    assert max(Counter((entry.kind, entry.name) for entry in REGISTRY.builtin_entries).values()) == 1


@pytest.mark.parametrize(
    ("word", "choices", "expected"),
    [
        ("kitaev", ["tv", "ising", "hubbard"], []),
        (":weight", [":quit", ":tree"], []),
        ("stpes", ["steps", "samples", "sweep"], ["steps"]),
        ("epochs", ["steps", "chains", "exact"], []),
        ("n_samples", ["samples", "measure_samples", "sampler"], ["samples"]),
        ("heis", ["heisenberg", "ising"], ["heisenberg"]),
        ("q", ["k", "twist"], []),
        ("u", ["U", "t"], ["U"]),
        ("V0", ["V", "U"], ["V"]),
    ],
)
def test_only_plausible_misspellings_are_suggested(word, choices, expected):
    assert find_similar_names(word, choices) == expected


def test_unknown_name_without_similar_name_lists_the_choices():
    (error,) = check_expression("hofstadter", "hamiltonian")
    assert error.details[0].startswith("The choices are hubbard, tv")
