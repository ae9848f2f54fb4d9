"""The pair matrix whose Pfaffian equals a product of Slater determinants."""

import numpy as np
import scipy.linalg
from jaxtyping import Inexact

from projdsl.symmetry.action import compute_parity

_SAME_SPIN_SCALE = 0.3  # of the block that does not change the amplitudes, relative to the other entries


def build_pair_matrix(
    orbitals: Inexact[np.ndarray, "spin site orbital"], counts: tuple[int, ...], seed: int
) -> Inexact[np.ndarray, "mode mode"]:
    """Convert Slater orbitals to the parameter P of `JastrowPfaffian`.

    With the orbitals of all spins as the columns of Φ, Pf(Φ S Φᵀ)[n, n] = det Φ[n] Pf S.

    Args:
        orbitals: The orbitals, of which each spin fills the first `counts[spin]`.
        counts: The number of particles of each spin.
        seed: The seed of the entries that do not change the amplitudes.

    Returns:
        P, with an additional mode if the number of particles is odd.
    """
    orbitals = orbitals.astype(np.promote_types(orbitals.dtype, float))
    blocks = [block[:, :count] for block, count in zip(orbitals, counts, strict=True)]
    if len(blocks) == 2 and all(counts):
        blocks = _align_orbitals(*blocks)
    pair_indices = [np.arange(count) for count in counts]
    if sum(counts) % 2:
        blocks.append(np.ones((1, 1)))
        pair_indices.append(np.array([max(counts)]))
    order = np.argsort(np.concatenate(pair_indices), kind="stable")
    columns = scipy.linalg.block_diag(*blocks)[:, order]
    columns[:, 0] *= (-1) ** compute_parity(order[None])[0]
    matrix = columns[:, 0::2] @ columns[:, 1::2].T
    if len(counts) == 2 and abs(counts[0] - counts[1]) <= 1:
        # Same-spin pairs contribute only if both spins have them, so two zero blocks are a saddle point.
        site_count = orbitals.shape[1]
        modes = slice(site_count) if counts[0] > counts[1] else slice(site_count, 2 * site_count)
        deviation = _SAME_SPIN_SCALE * np.linalg.norm(matrix) / site_count
        matrix[modes, modes] += np.random.default_rng(seed).normal(0, deviation, (site_count,) * 2)
    return matrix


def _align_orbitals(down: np.ndarray, up: np.ndarray) -> list[np.ndarray]:
    """Recombine each spin's orbitals, at equal determinants, so that those of equal index overlap most.

    The pairs are then singlets as far as the orbitals allow, which is the form that BCS correlations need.
    """
    bases = [np.linalg.qr(block).Q for block in (down, up)]
    left, _, right = np.linalg.svd(bases[0].T @ bases[1])
    aligned = [bases[0] @ left.conj(), bases[1] @ right.conj().T]
    for basis, block in zip(aligned, (down, up), strict=True):
        sign, logabsdet = np.linalg.slogdet(basis.conj().T @ block)
        basis *= np.exp(logabsdet / basis.shape[1])
        basis[:, 0] *= sign
    return aligned
