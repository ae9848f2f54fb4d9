"""The pairing form of neural backflow."""

import jax.numpy as jnp
import numpy as np

from projdsl.errors import ModelError
from projdsl.models.fermion_model import FermionModel, Occupations
from projdsl.models.layers import select_occupied_rows
from projdsl.models.slater import SlaterBackflow
from projdsl.nn.determinant import SignedLog, multiply_matrices, slogdet


class PairingBackflow(SlaterBackflow):
    """ψ(n) = J(n) det Φ, with Φ_ij = Σ_kl φ↑_k(r_i) S_kl φ↓_l(r_j). Networks correct both φ and S.

    k and l run over `orbitals` orbitals, by default as many as there are sites. S starts as
    diag(1, …, 1, 0, …), which is a Slater state. Where one spin has more particles, the excess ones
    fill unpaired orbitals.

    Raises:
        ModelError: If the fermions are not spin-1/2, `full` is set, or `orbitals` is too small.
    """

    orbitals: int | None = None

    # A hop changes all of S, so each neighbor takes a full pass.
    create_cache = FermionModel.create_cache
    evaluate_changes = FermionModel.evaluate_changes

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.counts) != 2:
            raise ModelError(
                "PairingBackflow pairs up with down electrons, so it needs spin-1/2 fermions",
                None,
                "Use backflow (SlaterBackflow), with several determinants if one is too few.",
            )
        if self.full:
            raise ModelError("PairingBackflow does not accept full=True: use SlaterBackflow")
        if self.orbitals is not None and self.orbitals <= max(self.counts):
            raise ModelError(
                f"orbitals={self.orbitals} for {max(self.counts)} electrons leaves nothing to pair",
                None,
                f"Use at least {max(self.counts) + 1}, or backflow (SlaterBackflow).",
            )

    @property
    def orbital_count(self) -> int:
        """The number of columns of φ, which is the size of S."""
        return self.orbitals or self.hilbert.n_orbitals

    def setup(self) -> None:
        super().setup()
        is_filled = np.arange(self.orbital_count) < max(self.counts)
        self.pair_matrix = self.param(
            "pairing",
            lambda _: jnp.tile(jnp.diag(is_filled).astype(self.param_dtype), (self.determinants, 1, 1)),
        )
        shape = (1, *self.pair_matrix.shape)
        self.pairing_backflow = self._create_corrections(shape, self.width)

    def _compute_terms(self, n: Occupations) -> SignedLog:
        x, occupations, size = self._encode_occupations(n), self._split_blocks(n), max(self.counts)
        factors = []
        for spin, (count, corrections) in enumerate(zip(self.counts, self.backflow(x), strict=True)):
            rows = select_occupied_rows(self.phi[spin] + corrections, occupations[:, spin, None], count)
            # Rows of the identity complete the spin with fewer particles.
            unpaired = np.eye(size, self.orbital_count, dtype=rows.dtype)[count:]
            factors.append(
                jnp.concatenate([rows, jnp.broadcast_to(unpaired, (*rows.shape[:2], *unpaired.shape))], 2)
            )
        down, up = factors
        pair_matrix = self.pair_matrix + self.pairing_backflow(x)[0]
        return slogdet(multiply_matrices(multiply_matrices(up, pair_matrix), down.mT))
