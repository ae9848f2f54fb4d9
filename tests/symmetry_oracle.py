"""Dense matrices of general elements, spin rotations and twisted operations, built without projdsl code.

Rows and columns follow `hilbert.all_states()`. `get_cases` pairs specs with their projectors.
"""

import itertools
from collections.abc import Callable
from functools import cache, reduce
from typing import NamedTuple

import netket as nk
import numpy as np
import oracle
import scipy.linalg
from netket.hilbert import Fock, Qubit, Spin, SpinOrbitalFermions, TensorHilbert


def _list_factors(hilbert):
    return getattr(hilbert, "subspaces", (hilbert,))


def count_sites(hilbert):
    factor = _list_factors(hilbert)[0]
    return getattr(factor, "n_orbitals", factor.size)


def build_tensor_product(hilbert, build_factor):
    """Return the Kronecker product of `build_factor(factor)` over the factors of `hilbert`."""
    return reduce(np.kron, map(build_factor, _list_factors(hilbert)))


def _build_spin_matrix(spin, axis):
    """Return S − S_axis for one spin, in the basis of descending Sz."""
    sz = np.arange(spin, -spin - 1, -1)
    raising = np.diag(np.sqrt(spin * (spin + 1) - sz[1:] * (sz[1:] + 1)), 1)
    components = {"x": (raising + raising.T) / 2, "y": (raising - raising.T) / 2j, "z": np.diag(sz)}
    return spin * np.eye(len(sz)) - components[axis]


def _build_annihilator(mode_count, mode):
    """Return c_mode in the Jordan-Wigner representation, with mode 0 most significant."""
    lowering = np.array([[0.0, 1], [0, 0]])
    return reduce(np.kron, [np.diag([1.0, -1])] * mode + [lowering] + [np.eye(2)] * (mode_count - mode - 1))


def _build_factor_rotation(factor, sites, axis):
    states, size = oracle.list_states(factor), factor.size
    if isinstance(factor, SpinOrbitalFermions) and factor.n_spin_subsectors == 2:
        generator, digits = np.zeros((2**size, 2**size), complex), states
        for site in sites:
            up_and_down = [_build_annihilator(size, mode) for mode in (site + size // 2, site)]
            for (i, a), (j, b) in itertools.product(enumerate(up_and_down), repeat=2):
                generator += _build_spin_matrix(1 / 2, axis)[i, j] * (a.T @ b)
        matrix = scipy.linalg.expm(1j * np.pi * generator)
    elif isinstance(factor, Spin | Qubit):
        spin = (factor.local_size - 1) / 2
        rotation = scipy.linalg.expm(1j * np.pi * _build_spin_matrix(spin, axis))
        matrix = reduce(np.kron, [rotation if i in sites else np.eye(len(rotation)) for i in range(size)])
        digits = states if isinstance(factor, Qubit) else np.rint(spin - states / 2).astype(int)
    else:
        return np.eye(len(states))
    rows = np.ravel_multi_index(digits.T, (factor.local_size,) * size)
    return matrix[np.ix_(rows, rows)]


def build_spin_rotation(hilbert, sites=None, axis="x"):
    """Return the product of exp(iπ(S − S_axis)) over `sites`, restricted to `hilbert`."""
    sites = range(count_sites(hilbert)) if sites is None else sites
    return build_tensor_product(hilbert, lambda factor: _build_factor_rotation(factor, sites, axis))


def build_element(hilbert, images=None, flip=False, phases=None):
    """Return the matrix of `element(images, flip, phases)`, with one image for each site."""
    site_count = count_sites(hilbert)
    images = range(site_count) if images is None else images
    matrix = build_tensor_product(hilbert, lambda factor: oracle.build_permutation(factor, images))
    if flip:
        matrix = matrix @ build_spin_rotation(hilbert, None if flip is True else flip)
    if phases is None:
        return matrix
    scales = [[1 / 2 if isinstance(f, Spin) else 1] * f.size for f in _list_factors(hilbert)]
    charges = oracle.list_states(hilbert) * np.concatenate(scales)
    return matrix * np.exp(1j * charges @ np.resize(phases, hilbert.size))


def build_translation_projector(hilbert, lattice, generators, k):
    """Return the projector on the eigenvalue exp(−ik·a) of the translation by each a in `generators`."""
    projectors = (
        oracle.build_eigenspace_projector(
            build_element(hilbert, oracle.compute_site_images(lattice, shift=a)), np.exp(-1j * a @ k)
        )
        for a in np.array(generators, float)
    )
    return reduce(np.matmul, projectors)


def draw_element_stage(rng, hilbert):
    """Draw a random `element` or `spinflip` stage that preserves `hilbert`, with a non-empty sector.

    Returns:
        The spec, which needs no bindings, and its projector.
    """
    site_count, factors = count_sites(hilbert), _list_factors(hilbert)
    has_spin = any(isinstance(f, Spin | Qubit) or getattr(f, "n_spin_subsectors", 1) == 2 for f in factors)
    while True:
        sites = np.flatnonzero(rng.random(site_count) < rng.choice([0.5, 1.0])).tolist()
        is_rotation = has_spin and rng.random() < 0.3
        if is_rotation:
            axis = str(rng.choice(["x", "y", "z"]))
            unitary = build_spin_rotation(hilbert, sites, axis)
        else:
            images, flip = (
                rng.permutation(site_count).tolist(),
                sites if has_spin and rng.random() < 0.6 else [],
            )
            sixths = rng.choice([1, 2, 3]) * rng.integers(6, size=rng.choice([site_count, hilbert.size]))
            unitary = build_element(hilbert, images, flip, sixths * np.pi / 3)
        # The restriction to the space is unitary only if the operator preserves the space.
        if np.allclose(unitary.conj().T @ unitary, np.eye(len(unitary))):
            break
    eigenvalue = rng.choice(np.linalg.eigvals(unitary))
    if is_rotation:
        spec = f"spinflip({round(eigenvalue.real)}, sites={sites}, axis={axis})"
    else:
        phases = ", ".join(f"{n}*pi/3" for n in sixths)
        element = f"element({images}, flip={flip}, phases=[{phases}])"
        spec = f"group(generated({element}), eig=[exp(1j*({np.angle(eigenvalue):.17f}))])"
    return spec, oracle.build_eigenspace_projector(unitary, eigenvalue)


class Case(NamedTuple):
    """A spec that needs no bindings but `G`, and a function that builds its projector."""

    spec: str
    hilbert: nk.hilbert.DiscreteHilbert
    graph: nk.graph.Lattice
    build_projector: Callable[[], np.ndarray]


def _build_antiperiodic_projector(hilbert):
    translation = oracle.build_permutation(hilbert, [1, 2, 3, 4, 5, 0], factors=[1, 1, 1, 1, 1, -1])
    mirror = oracle.build_permutation(hilbert, [0, 5, 4, 3, 2, 1], factors=[1, -1, -1, -1, -1, -1])
    return oracle.build_eigenspace_projector(mirror, -1) @ oracle.build_eigenspace_projector(translation, 1)


def _build_tilted_square():
    """Return the 10-site cluster as a NetKet lattice of one cell, with site i at (i, 0)."""
    periods = np.array([[3.0, 1], [-1, 3]])
    fractions = (np.outer(np.arange(10), [1, 0]) @ np.linalg.inv(periods)).round(12) % 1
    return nk.graph.Lattice(periods, (1, 1), site_offsets=fractions @ periods)


@cache
def get_cases():
    """Return one named `Case` for each kind of element and of Hilbert space. No space exceeds 256 states."""
    ring3, ring4, ring6, tilted = *map(nk.graph.Chain, (3, 4, 6)), _build_tilted_square()
    spins, balanced, pair = Spin(1 / 2, 6), Spin(1 / 2, 6, total_sz=0), SpinOrbitalFermions(6, n_fermions=2)
    bosons, cluster = Fock(2, 4, n_particles=3), Spin(1 / 2, 10, total_sz=0)
    holstein = Fock(2, 3) * Spin(1 / 2, 3)
    two_species = Spin(1 / 2, 4, total_sz=0) * Spin(1, 4, total_sz=0)
    kondo = TensorHilbert(Spin(1 / 2, 3), SpinOrbitalFermions(3, s=1 / 2, n_fermions_per_spin=(1, 1)))
    shift = [1, 2, 3, 4, 5, 0]
    return {
        "sublattice flip": Case(
            "spinflip(-1, sites=[0, 2, 4], axis=y) |> translate(k=pi/3, step=2)",
            spins,
            ring6,
            lambda: (
                build_translation_projector(spins, ring6, [[2]], [np.pi / 3])
                @ oracle.build_eigenspace_projector(build_spin_rotation(spins, [0, 2, 4], "y"), -1)
            ),
        ),
        "diagonal parity": Case(
            "spinflip(-1, axis=z)",
            spins,
            ring6,
            lambda: oracle.build_eigenspace_projector(build_spin_rotation(spins, axis="z"), -1),
        ),
        "translation times flip": Case(
            f"group(generated(element({shift}, flip=true)), eig=[-1])",
            balanced,
            ring6,
            lambda: oracle.build_eigenspace_projector(build_element(balanced, shift, True), -1),
        ),
        "translation times phases": Case(
            "group(generated(element([1, 2, 3, 0], phases=[0, 2*pi/3, 0, 0])), eig=[1j])",
            bosons,
            ring4,
            lambda: oracle.build_eigenspace_projector(
                build_element(bosons, [1, 2, 3, 0], phases=[0, 2 * np.pi / 3, 0, 0]), 1j
            ),
        ),
        # The two generators anticommute, and the square of the translation is central.
        "projective irrep": Case(
            "group(generated([1, 2, 3, 0], element(phases=[0, pi, 0, pi])), chars=irrep(0))",
            bosons,
            ring4,
            lambda: oracle.build_eigenspace_projector(build_element(bosons, [2, 3, 0, 1]), 1),
        ),
        "antiperiodic mirror": Case(
            "translate(k=0, twist=pi) |> group(point(G), chars=odd)",
            pair,
            ring6,
            lambda: _build_antiperiodic_projector(pair),
        ),
        "tilted cluster": Case(
            "translate(k=M) |> group(C4, m=1)",
            cluster,
            tilted,
            lambda: (
                oracle.build_eigenspace_projector(
                    build_element(cluster, oracle.compute_site_images(tilted, [[0, -1], [1, 0]])), -1j
                )
                @ build_translation_projector(cluster, tilted, np.eye(2), [np.pi, np.pi])
            ),
        ),
        "bosons and spins": Case(
            "translate(k=2*pi/3) |> spinflip(-1)",
            holstein,
            ring3,
            lambda: (
                oracle.build_eigenspace_projector(build_spin_rotation(holstein), -1)
                @ build_translation_projector(holstein, ring3, [[1]], [2 * np.pi / 3])
            ),
        ),
        "two spin species": Case(
            "translate(k=X) |> spinflip(1)",
            two_species,
            ring4,
            lambda: (
                oracle.build_eigenspace_projector(build_spin_rotation(two_species), 1)
                @ build_translation_projector(two_species, ring4, [[1]], [np.pi])
            ),
        ),
        "spins and fermions": Case(
            "group(space(G), k=0, chars=odd) |> spinflip(-1)",
            kondo,
            ring3,
            lambda: (
                oracle.build_eigenspace_projector(build_spin_rotation(kondo), -1)
                @ oracle.build_eigenspace_projector(build_element(kondo, [0, 2, 1]), -1)
                @ build_translation_projector(kondo, ring3, [[1]], [0])
            ),
        ),
    }
