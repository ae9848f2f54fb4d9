"""The built-in Hamiltonian terms. Each returns an ordinary NetKet operator."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from projdsl.language.bonds import Couplings, iterate_hoppings, list_bonds, list_honeycomb_bonds
from projdsl.language.context import Context
from projdsl.language.momenta import Momentum
from projdsl.language.operator_terms import (
    MAX_LOCAL_LEVEL,
    FermionTerm,
    LocalTerm,
    build_density_product,
    build_fermion_operator,
    build_hop,
    build_local_operator,
    build_pauli_matrices,
    require_space,
)
from projdsl.language.registry import register
from projdsl.plan.masks import MAX_GAUGE_MODES

if TYPE_CHECKING:
    from netket.operator import DiscreteOperator

_MAX_LOOP_STATE_COUNT = 4096
_UNCONSTRAINED_SZ = "a space without a fixed Sz, which it changes"


def _list_spin_offsets(context: Context) -> range:
    """Return the first mode of each spin block. NetKet stores the down block first."""
    return range(0, context.space.size, context.space.n_sites)


def _list_tv_terms(context: Context, t: Couplings, V: Couplings, twist: Momentum) -> list[FermionTerm]:
    """Return the hopping in each spin block, and the density interaction V n_i n_j on the bonds."""
    offsets = _list_spin_offsets(context)
    hoppings = [
        (build_hop(i + offset, j + offset), amplitude)
        for i, j, amplitude in iterate_hoppings(context, t, twist)
        for offset in offsets
    ]
    return hoppings + [
        (build_density_product(i + first, j + second), coupling)
        for i, j, coupling in list_bonds(context, "V", V)
        for first, second in product(offsets, repeat=2)
    ]


def _list_site_terms(context: Context, matrix: np.ndarray) -> list[LocalTerm]:
    return [(matrix, [site]) for site in range(context.space.size)]


def _list_bond_terms(
    context: Context, argument: str, couplings: Couplings, matrix: np.ndarray
) -> list[LocalTerm]:
    return [(coupling * matrix, [i, j]) for i, j, coupling in list_bonds(context, argument, couplings)]


@register("hamiltonian", example="hubbard(U=8, t=1)", on=("chain(4)", "fermions(2, 2)"))
def hubbard(
    context: Context, U: float, t: Couplings = 1, V: Couplings = 0, *, twist: Momentum = 0
) -> "DiscreteOperator":
    """−t Σ (c†_iσ c_jσ + h.c.) + U Σ n_i↑ n_i↓ + V Σ n_i n_j over bonds. Bosons have U/2 Σ n_i (n_i − 1).

    A list gives one coupling for each neighbour order: `hubbard(U=8, t=[1, -0.25])` on
    `square(4, neighbors=2)` has t′ = −0.25. `twist` gives the boundaries of `translate(twist=...)`.
    """
    space = context.space
    if space.kind != "boson":
        require_space(context, space.spin_states == 2, "fermions(n_up, n_dn) or bosons")
        on_site = [(build_density_product(site, site + space.n_sites), U) for site in range(space.n_sites)]
        return build_fermion_operator(context, [*_list_tv_terms(context, t, V, twist), *on_site])
    require_space(
        context, space.top <= MAX_LOCAL_LEVEL, f"at most {MAX_LOCAL_LEVEL} bosons on a site: set n_max"
    )
    n = np.arange(space.top + 1.0)
    annihilation = np.diag(np.sqrt(n[1:]), 1)
    hop = np.kron(annihilation.T, annihilation)
    terms = _list_site_terms(context, np.diag(U / 2 * n * (n - 1)))
    terms += [(amplitude * hop, [i, j]) for i, j, amplitude in iterate_hoppings(context, t, twist)]
    return build_local_operator(context, terms + _list_bond_terms(context, "V", V, np.diag(np.kron(n, n))))


@register("hamiltonian", example="tv(V=2)", on=("chain(6)", "fermions(3)"))
def tv(context: Context, V: Couplings = 0, t: Couplings = 1, *, twist: Momentum = 0) -> "DiscreteOperator":
    """Spinless fermions: −t Σ (c†_i c_j + h.c.) + V Σ n_i n_j over bonds."""
    is_spinless = context.space.fermionic and context.space.spin_states == 1
    require_space(context, is_spinless, "spinless fermions, such as fermions(3)")
    return build_fermion_operator(context, _list_tv_terms(context, t, V, twist))


@register("hamiltonian", example="tj(J=0.4)", on=("chain(6)", "fermions(2, 2)"))
def tj(context: Context, t: Couplings = 1, *, J: Couplings, twist: Momentum = 0) -> "DiscreteOperator":
    """−t Σ (c†_iσ c_jσ + h.c.) + J Σ (S_i·S_j − n_i n_j/4) over bonds, without double occupancy. S = σ/2.

    Use it with `keep(all(n_up * n_dn == 0))`. The space still holds the states with doubly occupied sites:
    no term connects them to the others, and each such site adds 2 Σ_j (|t_ij| + |J_ij|) to the energy.
    """
    space, site_count = context.space, context.space.n_sites
    require_space(context, space.spin_states == 2, "fermions(n_up, n_dn)")
    particle_count = sum(block.total for block in space.blocks)
    require_space(context, particle_count <= site_count, "at most one fermion for each site")
    terms: list[FermionTerm] = []
    coupling_sums = np.zeros(site_count)
    for i, j, amplitude in iterate_hoppings(context, t, twist):
        coupling_sums[i] += abs(amplitude)
        for spin, other in ((0, site_count), (site_count, 0)):
            other_is_empty = ((i + other, 0), (i + other, 1), (j + other, 0), (j + other, 1))
            terms.append((build_hop(i + spin, j + spin) + other_is_empty, amplitude))
    for first, second, coupling in list_bonds(context, "J", J):
        coupling_sums[[first, second]] += abs(coupling)
        for i, j in ((first, second), (second, first)):
            terms.append((build_hop(i + site_count, i) + build_hop(j, j + site_count), coupling / 2))
            terms.append((build_density_product(i + site_count, j), -coupling / 2))
    penalty = 2 * float(coupling_sums.max())
    terms += [(build_density_product(site, site + site_count), penalty) for site in range(site_count)]
    return build_fermion_operator(context, terms)


@register("hamiltonian", example="heisenberg(J=[1, 0.5])", on=("square(4, neighbors=2)", "spins(1/2, sz=0)"))
def heisenberg(context: Context, J: Couplings = 1, *, delta: float = 1) -> "DiscreteOperator":
    """Σ J (σx σx + σy σy + delta σz σz) over bonds, in Pauli units (σ = 2S) and with no Marshall sign."""
    x, y, z = build_pauli_matrices(context)
    bond = np.kron(x, x) + np.kron(y, y).real + delta * np.kron(z, z)
    return build_local_operator(context, _list_bond_terms(context, "J", J, bond))


@register("hamiltonian", example="ising(h=1)", on=("chain(8)", "spins(1/2)"))
def ising(context: Context, h: float = 1, J: Couplings = 1) -> "DiscreteOperator":
    """J Σ σz σz − h Σ σx, as in NetKet: a positive J is antiferromagnetic."""
    x, _, z = build_pauli_matrices(context)
    require_space(context, not context.space.blocks or not h, _UNCONSTRAINED_SZ)
    terms = _list_bond_terms(context, "J", J, np.kron(z, z)) + _list_site_terms(context, -h * x)
    return build_local_operator(context, terms)


@register("hamiltonian", example="kitaev(K=[1, 1, 2])", on=("honeycomb(2)", "spins(1/2)"))
def kitaev(context: Context, K: float | Sequence[float] = 1) -> "DiscreteOperator":
    """Σ K_a σ^a_i σ^a_j over the bonds of direction a of a honeycomb lattice, in Pauli units.

    `K` is one number or [Kx, Ky, Kz]. The x, y and z bonds are at 30°, 150° and 90° to the x axis.
    """
    pauli = build_pauli_matrices(context)
    couplings = K if isinstance(K, Sequence) else [K] * len(pauli)
    if len(couplings) != len(pauli):
        raise context.make_error(f"K must be one number or three, not {len(couplings)}", argument="K")
    require_space(context, not context.space.blocks or not any(couplings[:2]), _UNCONSTRAINED_SZ)
    terms = [
        (couplings[axis] * np.kron(pauli[axis], pauli[axis]), [i, j])
        for i, j, axis in list_honeycomb_bonds(context)
    ]
    return build_local_operator(context, terms)


@register("hamiltonian", example="rydberg(omega=1, delta=2, V=3)", on=("chain(8)", "qubits"))
def rydberg(context: Context, omega: float = 1, delta: float = 0, V: Couplings = 0) -> "DiscreteOperator":
    """omega/2 Σ σx − delta Σ n + V Σ n_i n_j over bonds. n is 1 on an excited atom, which is spin up.

    For a van der Waals tail, give one V for each neighbour order: `V=[8, 1]` on `square(4, neighbors=2)`.
    """
    space = context.space
    is_two_level = space.kind in ("spin", "qubit", "boson") and space.top == 1
    require_space(context, is_two_level, "two states on each site: qubits, spins(1/2) or bosons(n_max=1)")
    require_space(context, not space.blocks or not omega, "a space without a fixed number of excitations")
    n = np.diag(1.0 * (space.to_values(np.arange(2)) > 0))
    terms = _list_site_terms(context, omega / 2 * np.array([[0, 1], [1, 0]]) - delta * n)
    return build_local_operator(context, terms + _list_bond_terms(context, "V", V, np.kron(n, n)))


@register("hamiltonian", example="field(hz=0.5)", on=("chain(8)", "spins(1/2)"))
def field(context: Context, hx: float = 0, hy: float = 0, hz: float = 0) -> "DiscreteOperator":
    """−Σ (hx σx + hy σy + hz σz), in Pauli units, for spins, qubits and spinful fermions."""
    space, is_transverse = context.space, bool(hx or hy)
    if space.spin_states != 2:
        require_space(context, space.kind in ("spin", "qubit"), "spins, qubits or fermions(n_up, n_dn)")
        require_space(context, not space.blocks or not is_transverse, _UNCONSTRAINED_SZ)
        x, y, z = build_pauli_matrices(context)
        return build_local_operator(context, _list_site_terms(context, -(hx * x + hy * y + hz * z)))
    require_space(context, len(space.blocks) < 2 or not is_transverse, _UNCONSTRAINED_SZ)
    raising = complex(-hx, hy) if hy else -hx
    terms: list[FermionTerm] = []
    for down, up in enumerate(range(space.n_sites, space.size)):
        terms += [(build_hop(up, up), -hz), (build_hop(down, down), hz)]
        terms += [(build_hop(up, down), raising), (build_hop(down, up), raising.conjugate())]
    return build_fermion_operator(context, terms)


@register("hamiltonian", example="chemical(mu=1)", on=("chain(4)", "bosons(n_max=2)"))
def chemical(context: Context, mu: float) -> "DiscreteOperator":
    """−mu Σ n, for fermions, bosons and qubits."""
    space = context.space
    if space.fermionic:
        return build_fermion_operator(context, [(build_hop(mode, mode), -mu) for mode in range(space.size)])
    is_supported = space.kind in ("boson", "qubit") and not space.unbounded
    require_space(context, is_supported, "fermions, qubits, or bosons with a finite n_max")
    return build_local_operator(context, _list_site_terms(context, np.diag(-mu * np.arange(space.top + 1.0))))


@register("hamiltonian", example="plaquettes(g=1)", on=("complete(4)", "charges(1)"))
def plaquettes(context: Context, g: float = 1) -> "DiscreteOperator":
    """Charges on edges: g Σ q² − Σ (W + W†), where W adds one unit of flux around a shortest loop.

    Charges are periodic at the cutoff, so it commutes with `gauss(mod=2 * cutoff + 1)`.
    """
    space, graph = context.space, context.get_system().multigraph
    is_on_edges = space.kind == "charge" and graph.n_edges > 0 and space.size % graph.n_edges == 0
    require_space(
        context,
        is_on_edges and space.size <= MAX_GAUGE_MODES,
        f"at most {MAX_GAUGE_MODES:,} charges on edges",
    )
    require_space(context, len(graph.cycles) > 0, "a graph with a loop")
    lengths, level_count = abs(graph.cycles).sum(axis=1), space.top + 1
    is_small = level_count ** int(lengths.min()) <= _MAX_LOOP_STATE_COUNT
    require_space(context, is_small, f"at most {_MAX_LOOP_STATE_COUNT:,} states on a shortest loop")
    raising = np.roll(np.eye(level_count), 1, axis=0)
    terms = _list_site_terms(context, np.diag(g * space.to_values(np.arange(level_count, dtype=float)) ** 2))
    for loop in graph.cycles[lengths == lengths.min()]:
        wilson_loop: np.ndarray = np.ones((1, 1))
        for direction in loop[loop != 0]:
            wilson_loop = np.kron(wilson_loop, raising if direction > 0 else raising.T)
        for offset in range(0, space.size, graph.n_edges):
            terms.append((-wilson_loop - wilson_loop.T, (np.flatnonzero(loop) + offset).tolist()))
    return build_local_operator(context, terms)
