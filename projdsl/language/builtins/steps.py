"""The built-in stages that are not sums over a group. Each imports its step, and so JAX, only when called."""

import math

from projdsl.language.context import Context
from projdsl.language.registry import register
from projdsl.plan.steps import Step

MAX_JASTROW_MODES = 1024
MAX_TOTAL_SPIN_SITES = 256

_HUBBARD = ("chain(4)", "fermions(2, 2)")


def _require_finite(context: Context, name: str, value: float) -> None:
    if not math.isfinite(value):
        raise context.make_error(f"{name} must be finite, not {value}", argument=name)


@register("stage", example="gutzwiller(g=1)", on=_HUBBARD)
def gutzwiller(context: Context, g: float = 0) -> Step:
    """Multiply by exp(−g Σ n↑ n↓), where `g` is the initial value of a trainable parameter."""
    from projdsl.steps.correlators import Gutzwiller

    if not (context.space.fermionic and context.space.spin_states == 2):
        raise context.make_error("gutzwiller acts on spin-1/2 fermions", "On other spaces, use jastrow.")
    _require_finite(context, "g", g)
    return Gutzwiller(float(g))


@register("stage", example="translate |> jastrow")
def jastrow(context: Context) -> Step:
    """Multiply by exp(Σ v_ij s_i s_j), where v is a trainable symmetric matrix that starts at 0.

    Pairs that the group of the earlier stages relates share a parameter, so the sector is preserved.
    """
    from projdsl.steps.correlators import Jastrow

    if context.space.size > MAX_JASTROW_MODES:
        raise context.make_error(
            f"the space has {context.space.size:,} modes, and the limit for jastrow is {MAX_JASTROW_MODES:,}"
        )
    return Jastrow()


@register("stage", example="translate |> lanczos", on=("chain(8)", "spins(1/2, sz=0)", "heisenberg"))
def lanczos(context: Context, alpha: float | None = None) -> Step:
    """Apply 1 + αH, with the bound Hamiltonian and a trainable α. Under a mask, H means PHP.

    Without `alpha`, `project` sets the α of lowest energy, and `wrap` starts from 0.
    """
    from projdsl.steps.lanczos import Lanczos

    hamiltonian = context.system.hamiltonian
    if hamiltonian is None:
        raise context.make_error(
            "lanczos needs a Hamiltonian", "Pass hamiltonian=H, or --hamiltonian to a command."
        )
    if getattr(hamiltonian.hilbert, "hilbert_netket", hamiltonian.hilbert) != context.hilbert:
        raise context.make_error(f"the Hamiltonian acts on {hamiltonian.hilbert}, not on {context.hilbert}")
    if alpha is not None:
        _require_finite(context, "alpha", alpha)
    return Lanczos(hamiltonian, None if alpha is None else float(alpha))


@register("stage", example="total_spin(0)", on=("chain(8)", "spins(1/2, sz=0)"))
def total_spin(context: Context, S: float) -> Step:
    """Project on total spin `S`, for spins 1/2 or spin-1/2 fermions in a space with fixed Sz.

    It sums over all arrangements of the unpaired spins, so it is exact for any network. With NetKet's
    `Heisenberg` and its default sign rule, write `total_spin(S) |> marshall`.
    """
    from projdsl.steps.spin_projector import count_max_unpaired, count_spins, format_spin
    from projdsl.steps.total_spin import TotalSpin

    space = context.space
    if not (space.kind == "spin" and space.top == 1) and not (space.fermionic and space.spin_states == 2):
        raise context.make_error("total_spin acts on spins 1/2 and on spin-1/2 fermions")
    if len(space.blocks) != space.spin_states:
        example = "fermions(2, 2)" if space.fermionic else "spins(1/2, sz=0)"
        raise context.make_error("total_spin needs a Hilbert space with fixed Sz", f"For example: {example}.")
    if space.n_sites > MAX_TOTAL_SPIN_SITES:
        raise context.make_error(
            f"the space has {space.n_sites:,} sites, and the limit for total_spin is {MAX_TOTAL_SPIN_SITES}"
        )
    up_count, down_count = count_spins(space)
    twice_spins = range(abs(up_count - down_count), count_max_unpaired(space) + 1, 2)
    if 2 * S not in twice_spins:
        raise context.make_error(
            f"no state of this Hilbert space has total spin {S:g}",
            f"S runs from {format_spin(twice_spins[0])} to {format_spin(twice_spins[-1])} in steps of 1.",
            argument="S",
        )
    return TotalSpin(space, round(2 * S))


@register("stage", example="translate(k=(pi, 0)) |> conjugation(1)")
def conjugation(context: Context, eigenvalue: int = 1) -> Step:
    """Keep Re ψ for 1, or Im ψ for −1: time reversal in the computational basis.

    The stages before it must have real characters. The result is not holomorphic in complex parameters.
    """
    from projdsl.steps.conjugation import Conjugation

    if eigenvalue not in (1, -1):
        raise context.make_error(
            f"conjugation has no eigenvalue {eigenvalue}",
            "Its eigenvalues are 1 and -1.",
            argument="eigenvalue",
        )
    return Conjugation(eigenvalue)
