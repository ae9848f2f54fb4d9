"""The hopping matrix and the density interactions of a fermionic Hamiltonian, from its matrix elements."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Inexact
from netket.operator import DiscreteOperator

from projdsl.symmetry.space import Space

_BATCH_SIZE = 256
_MODES_PER_BATCH = 16
_POTENTIAL_WEIGHT = 1e4
_FIT_TOLERANCE = 1e-5  # relative to the largest matrix element


class Couplings(NamedTuple):
    """The coefficients of H ≈ Σ h_ij c†_i c_j + ½ Σ V_ij n_i n_j.

    Attributes:
        hopping: h, as one block for each spin.
        interaction: V, which is nonzero only on sites and bonds.
        counts: The number of particles of each spin.
        is_exact: Whether H has this form at all the configurations that were examined.
    """

    hopping: Inexact[np.ndarray, "spin site site"]
    interaction: Float[np.ndarray, "mode mode"]
    counts: tuple[int, ...]
    is_exact: bool

    @property
    def site_count(self) -> int:
        return self.hopping.shape[-1]

    @property
    def bond_hopping(self) -> Inexact[np.ndarray, "spin site site"]:
        """h without the on-site potentials."""
        return self.hopping * (1 - np.eye(self.site_count))

    @property
    def same_spin_interaction(self) -> Float[np.ndarray, "spin site site"]:
        """The diagonal blocks of V."""
        return _extract_spin_blocks(self.interaction, self.site_count)


class _MatrixElements(NamedTuple):
    diagonals: Float[np.ndarray, " sample"]
    hop_modes: tuple[np.ndarray, np.ndarray]
    hop_coefficients: Inexact[np.ndarray, " hop"]
    has_other_terms: bool


def estimate_couplings(hamiltonian: DiscreteOperator) -> Couplings:
    """Fit h and V to matrix elements at random configurations, which every NetKet operator provides.

    Args:
        hamiltonian: An operator on fermions with a fixed particle number for each spin.

    Returns:
        The coefficients. Terms of any other form contribute their average, or nothing.
    """
    hilbert = hamiltonian.hilbert
    mode_count, site_count = hilbert.size, hilbert.n_orbitals
    space, rng = Space.from_hilbert(hilbert), np.random.default_rng(0)
    batch_count = 2 + mode_count // _MODES_PER_BATCH
    batches = [space.sample_uniform(rng, _BATCH_SIZE).astype(space.dtype) for _ in range(batch_count)]
    elements = [_list_matrix_elements(hamiltonian, batch) for batch in batches]
    n = np.concatenate(batches).astype(float)
    hop_sums, squared_sums = np.zeros((mode_count,) * 2, hamiltonian.dtype), np.zeros((mode_count,) * 2)
    for batch in elements:
        np.add.at(hop_sums, batch.hop_modes, batch.hop_coefficients)
        np.add.at(squared_sums, batch.hop_modes, abs(batch.hop_coefficients) ** 2)
    hop_counts = np.maximum(n.T @ (1 - n), 1)
    hopping = hop_sums / hop_counts
    diagonals = np.concatenate([batch.diagonals for batch in elements])
    potentials, interaction = _fit_diagonal_elements(n, diagonals, hopping != 0, site_count)

    residuals = n @ potentials + (n @ interaction * n).sum(1) / 2 - diagonals
    is_exact = (
        not any(batch.has_other_terms for batch in elements)
        and np.allclose(squared_sums / hop_counts, abs(hopping) ** 2, rtol=_FIT_TOLERANCE, atol=0)
        and abs(residuals).max() <= _FIT_TOLERANCE * abs(diagonals).max()
    )
    blocks = _extract_spin_blocks(hopping + np.diag(potentials), site_count)
    return Couplings(blocks, interaction, tuple(hilbert.n_fermions_per_spin), bool(is_exact))


def _extract_spin_blocks(matrix: np.ndarray, site_count: int) -> np.ndarray:
    modes = np.arange(len(matrix)).reshape(-1, site_count)
    return matrix[modes[:, :, None], modes[:, None, :]]


def _fit_diagonal_elements(
    n: np.ndarray, diagonals: np.ndarray, has_hopping: np.ndarray, site_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the on-site potentials and V, by least squares."""
    mode_count = n.shape[1]
    spin_count = mode_count // site_count
    is_bond = has_hopping.reshape(spin_count, site_count, spin_count, site_count).any((0, 2))
    i, j = np.nonzero(np.triu(np.tile(is_bond | np.eye(site_count, dtype=bool), (spin_count,) * 2), 1))
    # At fixed particle number several fits can be exact. The weight selects the one with the smallest V.
    fit = np.linalg.lstsq(np.hstack([_POTENTIAL_WEIGHT * n, n[:, i] * n[:, j]]), diagonals)[0]
    interaction = np.zeros((mode_count, mode_count))
    interaction[i, j] = interaction[j, i] = fit[mode_count:]
    return _POTENTIAL_WEIGHT * fit[:mode_count], interaction


def _list_matrix_elements(hamiltonian: DiscreteOperator, n: np.ndarray) -> _MatrixElements:
    """Return the diagonal element of each configuration, and each hop's coefficient without its sign."""
    connected, elements = map(np.asarray, hamiltonian.get_conn_padded(n))
    differences = n[:, None] - connected
    changed_counts = np.count_nonzero(differences, axis=-1)
    sample, slot = np.nonzero(changed_counts == 2)
    i, j = differences[sample, slot].argmax(-1), differences[sample, slot].argmin(-1)
    totals = n.cumsum(1)
    crossing_counts = totals[sample, np.maximum(i, j) - 1] - totals[sample, np.minimum(i, j)]
    return _MatrixElements(
        (elements.real * (changed_counts == 0)).sum(1, dtype=float),
        (i, j),
        elements[sample, slot] * (-1) ** crossing_counts,
        has_other_terms=bool(elements[changed_counts > 2].any()),
    )
