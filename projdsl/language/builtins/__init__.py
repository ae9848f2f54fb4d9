"""The built-in entries of the language."""

BUILTIN_MODULES = (
    "projdsl.language.builtins.stages",
    "projdsl.language.builtins.steps",
    "projdsl.language.builtins.groups",
    "projdsl.language.builtins.labels",
    "projdsl.language.builtins.points",
    "projdsl.language.builtins.lattices",
    "projdsl.language.builtins.spaces",
    "projdsl.language.builtins.hamiltonians",
    "projdsl.language.builtins.models",
    "projdsl.language.builtins.observables",
)
"""The modules that the registry loads, in the order of the reference page. None imports JAX at load time."""
