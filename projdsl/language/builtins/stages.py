"""The built-in stages."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from projdsl.language.averaging import build_average, build_involution_average
from projdsl.language.builtins import groups
from projdsl.language.character_checks import read_eigenvalues
from projdsl.language.context import Context
from projdsl.language.elements import read_site_mask, require_spin
from projdsl.language.evaluator import Stages
from projdsl.language.irreps import TRIVIAL, Irrep, Label, select_irrep, select_twisted_irrep
from projdsl.language.momenta import Momentum, TranslationStep
from projdsl.language.predicates import Predicate
from projdsl.language.registry import register
from projdsl.language.symmetries import read_listed_group
from projdsl.language.twists import read_twist
from projdsl.plan.explanation import format_number
from projdsl.plan.masks import MAX_GAUGE_MODES, GaussLaw, NotVacuum
from projdsl.plan.plan import Plan
from projdsl.plan.steps import Assume, Average, Canon, Identity, Mask, Override, Phase, SectorStep, Step, View
from projdsl.symmetry.lifts import SpinAxis, build_marshall_sign, build_particle_hole, build_spin_flip

EXACT_ZERO = -1e4
_MAX_MODULUS = 2**20 - 1
_MAX_VIEW_AXES = 16
_MAX_GROUP_NAME_LENGTH = 40

_HUBBARD = ("chain(4)", "fermions(2, 2)")
_CHARGES = ("complete(4)", "charges(1, copies=3)")


@register("stage", example="group(space(G), k=(pi, pi), chars=A1)", name="group")
def build_group_stage(
    context: Context,
    group: Any,
    chars: Label | Sequence[complex] | None = None,
    *,
    k: Momentum | None = None,
    eig: Sequence[complex] | complex | None = None,
    m: int | None = None,
    axis: groups.Axis | None = None,
    twist: Momentum | None = None,
) -> Average:
    """Project on an irrep of a group: P = (d/|G|) Σ χ(g)* U(g). The default is the trivial irrep.

    `chars` is a label, or one character for each listed element. `k` is a momentum, and its little group is
    then used. `eig` gives one eigenvalue for each generator, `m` the angular momentum for a Cn, and `axis`
    the first mirror of Cs or Cnv. Lattice operations get the gauge phases of `twist`, which defaults to the
    twist of the earlier stages.
    """
    name = context.get_argument_span("group").text[:_MAX_GROUP_NAME_LENGTH]
    symmetries = read_listed_group(context, name, group)
    if axis is not None:
        symmetries = groups.orient_point_group(context, symmetries, axis)
    # eig determines the whole irrep, so it also excludes k and twist.
    selectors = {"chars": chars, "m": m, "eig": eig} | ({} if eig is None else {"k": k, "twist": twist})
    given = [keyword for keyword, value in selectors.items() if value is not None]
    if len(given) > 1:
        raise context.make_error(f"give {given[0]} or {given[1]}, not both", argument=given[1])
    if eig is not None:
        eigenvalues = eig if isinstance(eig, Sequence) else [eig]
        characters = read_eigenvalues(context, symmetries, eigenvalues)
        irrep = Irrep(symmetries, characters, f"eig=[{', '.join(map(format_number, eigenvalues))}]")
        return build_average(context, irrep)
    selector, angles = TRIVIAL if chars is None else chars, None
    if twist is not None or symmetries.operations is not None:
        angles = read_twist(context, symmetries.geometry or context.get_geometry(), twist)
    if angles is None:
        return build_average(context, select_irrep(context, symmetries, selector, k, m))
    return build_average(context, select_twisted_irrep(context, symmetries, selector, k, m, angles))


@register("stage", example="translate(k=(pi, 0))")
def translate(
    context: Context, k: Momentum = 0, *, step: TranslationStep = 1, twist: Momentum | None = None
) -> Average:
    """Project on total momentum `k`: a named point, or Cartesian components in radians. ψ ∝ exp(ik·r).

    `step` restricts the translations to its multiples: one number, or one for each direction.

    `twist` gives one angle for each period: a particle's wave function gains exp(i twist) round the lattice,
    so `pi` is antiperiodic. N particles then have k·L = N·twist, modulo 2π. It also applies to later stages.
    """
    return build_group_stage(context, groups.translations(context, step=step), k=k, twist=twist)


@register("stage", example="spinflip(-1)")
def spinflip(
    context: Context, eigenvalue: complex = 1, *, sites: Sequence[int] | None = None, axis: SpinAxis = "x"
) -> Average:
    """Project on ±1 of the product of exp(iπ(S − S_axis)) over `sites`, which defaults to all sites.

    For spin 1/2 the factors are Pauli matrices.
    For `axis=x` it is s → −s for spins, qubits and charges, and the exchange of up and down fermions.
    Fermions get the reordering sign and no other phase, so the singlet of the Hubbard dimer has −1.
    """
    require_spin(context)
    is_selected = True if sites is None else read_site_mask(context, sites, "sites")
    description = "the spin flip" + ("" if axis == "x" else f" about {axis}")
    hint = "Use a space with total Sz = 0, or leave spinflip out."
    if sites is not None and not np.all(is_selected):
        description += f" on {len(sites)} of {context.space.n_sites} sites"
        hint = "A flip of some sites changes the total Sz: use a space without a fixed Sz, or axis=z."
    element = build_spin_flip(context.space, is_selected, axis)
    return build_involution_average(context, element, eigenvalue, description, hint)


def _require_sublattice(context: Context) -> np.ndarray:
    """Return the bipartition of `G`, and raise if it has none or its sites are not those of the space."""
    graph, site_count = context.get_system().multigraph, context.space.n_sites
    if graph.n_nodes != site_count:
        raise context.make_error(f"the lattice has {graph.n_nodes} sites and the Hilbert space {site_count}")
    sublattice = graph.find_sublattice()
    if sublattice is None:
        raise context.make_error(f"{context.name} needs a bipartite lattice", "This one has an odd cycle.")
    return sublattice


@register("stage", example="particlehole(1)", on=_HUBBARD)
def particlehole(context: Context, eigenvalue: complex = 1) -> Average:
    """Project on an eigenvalue of C, with C c†_i C⁻¹ = ε_i c_i on a bipartite lattice and ε = +1 on site 0.

    C takes the vacuum to c†_0 … c†_{M−1}|0⟩. Its eigenvalues are ±1, or ±1j where C² = −1.
    """
    if not context.space.fermionic_modes.any():
        raise context.make_error("particlehole acts on fermions", "For spins, use spinflip.")
    element = build_particle_hole(context.space, _require_sublattice(context))
    hint = "It needs half filling."
    return build_involution_average(context, element, eigenvalue, "the particle-hole map", hint)


@register("stage", example="marshall")
def marshall(context: Context) -> Phase:
    """Multiply by the Marshall sign: −1 for each raised spin on the sublattice of site 0.

    It is a phase, not a projector. NetKet's `Heisenberg` already has it unless `sign_rule=False`.
    """
    kinds = dict.fromkeys(factor.kind for factor in context.space.factors)
    if kinds.keys().isdisjoint(["spin", "qubit"]):
        raise context.make_error(
            f"the Marshall sign is for spins, and this space holds {'s and '.join(kinds)}s"
        )
    return Phase(build_marshall_sign(context.space, _require_sublattice(context)))


@register("stage", example="novac(-1e30)", on=_CHARGES)
def novac(context: Context, value: float = -1e30) -> Step:
    """Set log ψ = `value` at the all-zero configuration.

    A value of −1e4 or less is an exact zero. A higher one is an override, not a projector.
    """
    if context.space.vacuum is None:
        context.add_note("novac has no effect: this Hilbert space has no all-zero configuration.")
        return Identity()
    if value > EXACT_ZERO:
        context.add_note(f"novac({value:g}) overrides the amplitude of the vacuum and does not remove it.")
        return Override(NotVacuum(context.space), value)
    return Mask(NotVacuum(context.space))


@register("stage", example="keep(all(n_up * n_dn == 0))", on=_HUBBARD)
def keep(context: Context, predicate: Predicate) -> Mask:
    """Set ψ = 0 where the predicate is false.

    `s` is the configuration as NetKet holds it, `sz` the spin on each site (±1/2 for spin 1/2), `n` the
    occupation, and `n_up` and `n_dn` its parts. They can be indexed, and reduced with `sum`, `all` and `any`.
    `bond_i` and `bond_j` index the two ends of each edge of `G`.
    """
    return Mask(predicate)


@register("stage", example="gauss(mod=3)", on=_CHARGES)
def gauss(context: Context, mod: int | None = None) -> Mask:
    """Keep configurations with zero net charge at each vertex of `G`, for each U(1) copy, modulo `mod`."""
    graph = context.get_system().multigraph
    if mod is not None and not 2 <= mod <= _MAX_MODULUS:
        raise context.make_error(
            f"mod must be from 2 to {_MAX_MODULUS}, or none for the exact law", argument="mod"
        )
    if not graph.n_edges or context.space.size % graph.n_edges or context.space.kind in ("fermion", "tensor"):
        raise context.make_error(
            "gauss needs charges on the edges of G",
            f"G has {graph.n_edges} edges,"
            f" and the Hilbert space has {context.space.size} {context.space.kind} modes.",
        )
    if context.space.size > MAX_GAUGE_MODES:
        raise context.make_error(
            f"the space has {context.space.size:,} modes, and the limit for gauss is {MAX_GAUGE_MODES:,}"
        )
    return Mask(GaussLaw(context.space, graph, mod or 0))


def _is_shape(lengths: Sequence[object]) -> bool:
    return 0 < len(lengths) <= _MAX_VIEW_AXES and all(
        isinstance(n, int) and (n > 0 or n == -1) for n in lengths
    )


def _convert_shape_to_pattern(context: Context, shape: Sequence[int]) -> tuple[str, dict[str, int]]:
    """Return the einops pattern and the axis lengths that reshape a configuration to `shape`."""
    size, lengths = context.space.size, {f"axis{i}": n for i, n in enumerate(shape) if n != -1}
    product, free_count = math.prod(lengths.values()), len(shape) - len(lengths)
    if free_count > 1 or size % product or (not free_count and product != size):
        raise context.make_error(f"a configuration of {size} values cannot have the shape {tuple(shape)}")
    axes = " ".join(f"axis{i}" for i in range(len(shape)))
    return f"({axes}) -> {axes}", lengths


@register("stage", example='view("(c e) -> e c", c=3)', on=_CHARGES)
def view(context: Context, *shape: int | str | Sequence[int], **lengths: int) -> View:
    """Reshape each configuration for the network, by a shape (one length may be −1) or an einops pattern.

    It comes first in a pipeline. The batch axis stays in front and is not written.
    """
    import einops

    size = context.space.size
    arguments: Sequence[Any] = shape[0] if len(shape) == 1 and isinstance(shape[0], list) else shape
    if len(arguments) == 1 and isinstance(arguments[0], str):
        pattern = arguments[0]
    elif _is_shape(arguments) and not lengths:
        pattern, lengths = _convert_shape_to_pattern(context, arguments)
    else:
        hint = 'For example: view(3, -1) or view("(c e) -> e c", c=3).'
        raise context.make_error("view takes a shape or one pattern", hint)
    try:
        if "..." in pattern or "…" in pattern or any(n <= 0 for n in lengths.values()):
            raise einops.EinopsError("Name every axis, and give positive lengths.")
        viewed = einops.rearrange(np.empty(size), pattern, **lengths)
    except (einops.EinopsError, ValueError, TypeError) as error:
        cause = str(error).strip().splitlines()[-1].strip()
        raise context.make_error(
            f"the pattern does not fit a configuration of {size} values", cause, argument="0"
        ) from None
    return View(pattern, tuple(sorted(lengths.items())), viewed.shape)


@register("stage", example="assume(translate(k=0))")
def assume(context: Context, stages: Stages) -> Assume:
    """Declare a sector that the network is in by construction, so that later sums run over its cosets.

    It is verified on randomised parameters, since training destroys a symmetry that only the start has.
    """
    steps = [step for step in stages.steps if isinstance(step, Average)]
    if len(steps) < len(stages.steps):
        raise context.make_error(
            "assume takes group, translate, spinflip and particlehole stages only", argument="stages"
        )
    sector = Plan(context.space, stages.steps).require_subspace().sector
    name, irrep = " × ".join(s.group_name for s in steps), ", ".join(s.irrep for s in steps)
    momentum = next((s.momentum for s in steps if s.momentum is not None), None)
    return Assume(sector, name, irrep, sum((s.characters for s in steps), ()), None, momentum)


@register("stage", example="canon(space(G), k=0, chars=B1)", name="canon")
def build_canon_stage(
    context: Context,
    group: Any,
    chars: Label | Sequence[complex] | None = None,
    *,
    k: Momentum | None = None,
    eig: Sequence[complex] | complex | None = None,
    m: int | None = None,
    axis: groups.Axis | None = None,
    twist: Momentum | None = None,
) -> Canon:
    """One network pass on the orbit's representative, times its phase: the sector of `group`, far cheaper.

    It is another ansatz, not a projection, so it is for training. One-dimensional irreps only.
    """
    step = build_group_stage(context, group, chars, k=k, eig=eig, m=m, axis=axis, twist=twist)
    if not step.sector.one_dimensional and not step.sector.is_null:
        raise context.make_error(
            f"canon needs a one-dimensional irrep, and {step.irrep} is not one",
            "In such an irrep one amplitude does not determine the others of its orbit. Use group(...).",
            argument="chars",
        )
    return Canon(**{member.name: getattr(step, member.name) for member in fields(SectorStep)})
