"""The built-in Hilbert spaces, for commands and run files."""

from typing import TYPE_CHECKING

from projdsl.language.context import Context
from projdsl.language.registry import register
from projdsl.symmetry.space import MAX_MODES

if TYPE_CHECKING:
    from netket.hilbert import HomogeneousHilbert

MAX_LEVELS = 1001


def _count_sites(context: Context) -> int:
    return context.get_system().multigraph.n_nodes


def _require_range(
    context: Context, name: str, value: float, low: float, high: float, step: float = 1
) -> None:
    if not low <= value <= high or (value - low) % step:
        steps = "" if step == 1 and low % 1 == 0 else f", in steps of {step:g}"
        raise context.make_error(f"{name} must be from {low:g} to {high:g}{steps}", argument=name)


@register("space", example="spins(1/2, sz=0)")
def spins(context: Context, s: float = 0.5, *, sz: float | None = None) -> "HomogeneousHilbert":
    """A spin `s` on each site, with the total Sz fixed if `sz` is given."""
    import netket as nk

    _require_range(context, "s", s, 0.5, MAX_LEVELS // 2, 0.5)
    if sz is not None:
        _require_range(context, "sz", sz, -s * _count_sites(context), s * _count_sites(context))
    return nk.hilbert.Spin(s, _count_sites(context), total_sz=sz)


@register("space", example="qubits")
def qubits(context: Context) -> "HomogeneousHilbert":
    """A 0 or a 1 on each site."""
    import netket as nk

    return nk.hilbert.Qubit(_count_sites(context))


@register("space", example="fermions(7, 7)")
def fermions(context: Context, n: int, n_dn: int | None = None) -> "HomogeneousHilbert":
    """`n` spinless fermions, or `n` with spin up and `n_dn` with spin down."""
    import netket as nk

    _require_range(context, "n", n, 0, _count_sites(context))
    if n_dn is None:
        return nk.hilbert.SpinOrbitalFermions(_count_sites(context), n_fermions=n)
    _require_range(context, "n_dn", n_dn, 0, _count_sites(context))
    return nk.hilbert.SpinOrbitalFermions(_count_sites(context), s=1 / 2, n_fermions_per_spin=(n_dn, n))


@register("space", example="bosons(4, n_max=2)")
def bosons(context: Context, n: int | None = None, *, n_max: int | None = None) -> "HomogeneousHilbert":
    """`n` bosons, with at most `n_max` on a site. One of the two may be left out."""
    import netket as nk

    if n is None and n_max is None:
        raise context.make_error(
            "bosons needs a number of particles or n_max", "For example: bosons(4) or bosons(n_max=2)."
        )
    if n_max is not None:
        _require_range(context, "n_max", n_max, 1, MAX_LEVELS - 1)
    if n is not None:
        _require_range(context, "n", n, 1, n_max * _count_sites(context) if n_max else MAX_LEVELS - 1)
    return nk.hilbert.Fock(n_max, _count_sites(context), n_particles=n)


@register("space", example="charges(1, copies=3)", on=("complete(4)", "charges(1)"))
def charges(context: Context, cutoff: int = 1, *, copies: int = 1) -> "HomogeneousHilbert":
    """A charge from −`cutoff` to `cutoff` on each edge, for each copy of U(1), at `copy * n_edges + edge`."""
    import netket as nk

    edge_count = context.get_system().multigraph.n_edges
    _require_range(context, "cutoff", cutoff, 1, MAX_LEVELS // 2)
    _require_range(context, "copies", copies, 1, MAX_MODES // edge_count)
    return nk.hilbert.HomogeneousHilbert(
        nk.utils.StaticRange(-cutoff, 1, 2 * cutoff + 1), copies * edge_count
    )
