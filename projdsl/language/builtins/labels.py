"""The built-in labels of irreps."""

from projdsl.language.context import Context
from projdsl.language.irreps import TRIVIAL, Label
from projdsl.language.registry import register

_MULLIKEN = ("A", "B", "A1", "A2", "B1", "B2", "E", "E1", "E2", "T1", "T2", "A1g", "Eg", "T2g", "T1u")


@register(
    "label",
    example="group(C4v, chars=B1)",
    name="A1",
    pattern=r"[ABE][1-3]?[gu]?|T[12][gu]?|T[gu]",
    members=_MULLIKEN,
)
def read_mulliken_label(context: Context) -> Label:
    """A Mulliken label, set by the geometry. B1 is even under the mirror at the smallest angle from x."""
    return Label(context.name)


@register("label", example="group(Cs, chars=odd)", name="even", pattern="even|odd", members=("even", "odd"))
def read_parity_label(context: Context) -> Label:
    """`even` and `odd` are the irreps of a group of two elements."""
    return Label(context.name)


@register("label", example="group(aut(G), chars=trivial)")
def trivial(context: Context) -> Label:
    """Every character is 1. This is the default."""
    return TRIVIAL


@register("label", example="group(aut(G), chars=sign)", on=("complete(4)", "charges(1)"))
def sign(context: Context) -> Label:
    """The parity of the permutation of the vertices."""
    return Label("sign")


@register("label", example="group(C4v, chars=irrep(4))")
def irrep(context: Context, n: int) -> Label:
    """The irrep numbered `n`, from 0 for the trivial one. With `k`, only irreps of that momentum are counted.

    Elements are sorted by their lists of images and classes by their first element. Irreps are sorted by
    dimension, and then class by class by descending real and imaginary part of the character. If generators
    commute only up to a phase, the projective irreps with that phase are numbered.
    """
    return Label("irrep", n)
