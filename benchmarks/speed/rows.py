"""The rows of the suite, with their sizes and contenders, and the job description that a worker receives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

SWEEP_FACTORS = {"default": 1, "long": 5}
"""Proposals per mode between two samples. NetKet's default is 1."""
_QUICK_SAMPLE_COUNT = 4


@dataclass(frozen=True)
class System:
    """A Hamiltonian on a periodic rectangle, and a network.

    Attributes:
        network: Selects the network, and with it the kind of Hamiltonian.
        extent: The side lengths of the lattice.
        electron_count: Electrons of each spin in a Hubbard model, or 0 for spins.
        width: Hidden units of a backflow network.
        couplings: J1, and J2 if any, of a Heisenberg model.
    """

    network: Literal["backflow", "jastrow_slater", "complex_rbm", "rbm", "peaked_rbm", "rbm_symm", "k5_mlp"]
    extent: tuple[int, int] = (4, 4)
    electron_count: int = 0
    width: int = 0
    couplings: tuple[float, ...] = (1.0,)

    def shrink(self) -> "System":
        """Return the smallest system with the same kind of symmetry group."""
        if not self.electron_count:
            return replace(self, extent=(4, 4))
        extent = (3, 3) if self.extent[0] == self.extent[1] else (3, 4)
        return replace(self, extent=extent, electron_count=2 + self.electron_count % 2, width=8)


@dataclass(frozen=True)
class Contender:
    """One worker process of a row.

    Attributes:
        name: The label in the tables.
        package: The library that is timed.
        role: "tuned" and "defaults" are peers. An "extra" peer borrows projdsl's network or its coset sum,
            so it is shown beside the best peer and never counts as it.
        variant: Selects a network or a projection method within the package.
        sample_count: The number of samples to time, if fewer than the row's. Times are scaled linearly.
    """

    name: str
    package: Literal["projdsl", "netket", "quantax", "neuralqx"]
    role: Literal["projdsl", "tuned", "defaults", "extra"]
    variant: str = ""
    sample_count: int | None = None


@dataclass(frozen=True)
class Row:
    """One problem and its contenders.

    Attributes:
        title: The heading of the row's tables.
        system: The Hamiltonian and the network.
        spec: The projector.
        term_count: The order of its group.
        kind: What is measured.
        contenders: The worker processes, projdsl's first.
        sample_count: Samples in a step, each from a chain of its own.
        record_shape: The number and the length of the chains on which τ is measured.
        learning_rate: That of the unprojected training which precedes the measurement.
        is_odd: Whether the sector is B1 and odd under spin flip, and not trivial.
        samples_terms: Whether projdsl is also timed with `sample_terms=True`.
        is_peer_tau_slow: Whether the peers' τ is measured only on request.
    """

    title: str
    system: System
    spec: str
    term_count: int
    kind: Literal["sampled", "summed", "amplitudes", "memory"]
    contenders: tuple[Contender, ...]
    sample_count: int = 0
    record_shape: tuple[int, int] = (0, 0)
    learning_rate: float = 0.01
    is_odd: bool = False
    samples_terms: bool = False
    is_peer_tau_slow: bool = False


def _create_peers(name: str, sample_count: int | None = None) -> tuple[Contender, Contender]:
    package: Any = name.lower()
    return (
        Contender(f"{name}, tuned", package, "tuned", sample_count=sample_count),
        Contender(f"{name}, defaults", package, "defaults", sample_count=sample_count),
    )


_PROJDSL = Contender("projdsl", "projdsl", "projdsl", "library")
_SPACE_AND_FLIP = "group(space(G)) |> spinflip(1)"
_J1_J2 = (1.0, 0.5)

ROWS = {
    "A": Row(
        "4×4 Hubbard, 7 + 7, backflow of width 256",
        System("backflow", (4, 4), 7, 256),
        "translate(k=0) |> group(C4v, chars=B1) |> spinflip(-1)",
        256,
        "sampled",
        (
            _PROJDSL,
            Contender("projdsl, user-written backflow", "projdsl", "projdsl"),
            *_create_peers("NetKet", 64),
            Contender("NetKet with SlaterBackflow", "netket", "extra", "library", 64),
            *_create_peers("Quantax", 64),
        ),
        sample_count=256,
        record_shape=(48, 16),
        learning_rate=0.02,
        is_odd=True,
    ),
    "B": Row(
        "6×6 J1-J2, complex RBM",
        System("complex_rbm", (6, 6), couplings=_J1_J2),
        _SPACE_AND_FLIP,
        576,
        "sampled",
        (_PROJDSL, *_create_peers("NetKet"), *_create_peers("Quantax")),
        sample_count=32,
        record_shape=(32, 16),
    ),
    "C": Row(
        "10×10 Heisenberg, RBMSymm over translations",
        System("rbm_symm", (10, 10)),
        "group(space(G))",
        800,
        "sampled",
        (_PROJDSL, *_create_peers("NetKet"), Contender("NetKet, manual cosets", "netket", "extra", "cosets")),
        sample_count=16,
        record_shape=(64, 40),
        learning_rate=0.003,
    ),
    "D": Row(
        "K5 with U(1)³, MLP",
        System("k5_mlp"),
        "novac |> group(aut(G, signed=false))",
        120,
        "sampled",
        (_PROJDSL, *_create_peers("neuraLQX")),
        sample_count=128,
        record_shape=(48, 20),
    ),
    "E": Row(
        "4×4 J1-J2, RBM, full summation",
        System("rbm", couplings=_J1_J2),
        _SPACE_AND_FLIP,
        256,
        "summed",
        (_PROJDSL, *_create_peers("NetKet")),
    ),
    "F": Row(
        "4×8 Hubbard, 14 + 14, backflow of width 64",
        System("backflow", (4, 8), 14, 64),
        _SPACE_AND_FLIP,
        256,
        "sampled",
        (_PROJDSL, *_create_peers("NetKet", 8), *_create_peers("Quantax", 8)),
        sample_count=128,
        record_shape=(16, 16),
        learning_rate=0.02,
        samples_terms=True,
    ),
    "G": Row(
        "8×8 Hubbard, 28 + 28, backflow of width 64",
        System("backflow", (8, 8), 28, 64),
        _SPACE_AND_FLIP,
        1024,
        "sampled",
        (_PROJDSL, *_create_peers("NetKet", 2), *_create_peers("Quantax", 2)),
        sample_count=16,
        record_shape=(16, 10),
        samples_terms=True,
        is_peer_tau_slow=True,
    ),
    "H": Row(
        "6×6 Hubbard, 16 + 16, Jastrow-Slater",
        System("jastrow_slater", (6, 6), 16),
        _SPACE_AND_FLIP,
        576,
        "sampled",
        (_PROJDSL, *_create_peers("NetKet", 4), *_create_peers("Quantax", 16)),
        sample_count=64,
        record_shape=(16, 12),
        learning_rate=0.02,
    ),
    "I": Row(
        "10×10 J1-J2, complex RBM",
        System("complex_rbm", (10, 10), couplings=_J1_J2),
        _SPACE_AND_FLIP,
        1600,
        "sampled",
        (_PROJDSL, *_create_peers("NetKet", 4), *_create_peers("Quantax", 4)),
        sample_count=32,
        record_shape=(32, 12),
        learning_rate=0.003,
        is_peer_tau_slow=True,
    ),
    "amplitudes": Row(
        "10×10, RBM",
        System("peaked_rbm", (10, 10)),
        _SPACE_AND_FLIP,
        1600,
        "amplitudes",
        (
            _PROJDSL,
            Contender("SymmExpSum, tuned", "netket", "tuned", "SymmExpSum"),
            Contender("Representation.project, tuned", "netket", "extra", "Representation"),
        ),
        sample_count=128,
    ),
    "memory": Row(
        "10×10 Heisenberg, RBM",
        System("peaked_rbm", (10, 10)),
        _SPACE_AND_FLIP,
        1600,
        "memory",
        (_PROJDSL, Contender("NetKet, defaults", "netket", "defaults", "SymmExpSum")),
        sample_count=512,
    ),
}


@dataclass(frozen=True)
class Job:
    """The task of one worker process, which receives it as JSON.

    Attributes:
        row_name: A key of `ROWS`.
        cache_directory: Holds the prepared parameters, chains and τ.
        contender_index: The index in the row's contenders, or None to prepare the row.
        is_quick: Whether to use a tiny system.
        scale: The factor on the number of chains.
        memory_limit: The address-space limit of the process, in GB.
        has_long_sweep: Whether to measure the long sweep too.
        is_thorough: Whether peers get all samples, a wider chunk sweep, and a measured τ in every row.
        fixed_sample_count: The number of samples of the row and of every contender, in place of their own.
        tile_rows: Tile sizes at which to time projdsl's local energies, in place of the row's measurements.
        matrix_sizes: Sizes at which to time the methods for determinants, likewise.
    """

    row_name: str
    cache_directory: str
    contender_index: int | None = None
    is_quick: bool = False
    scale: int = 1
    memory_limit: float = 8
    has_long_sweep: bool = False
    is_thorough: bool = False
    fixed_sample_count: int | None = None
    tile_rows: Sequence[int] = ()
    matrix_sizes: Sequence[int] = ()

    @property
    def row(self) -> Row:
        return ROWS[self.row_name]

    @property
    def system(self) -> System:
        return self.row.system.shrink() if self.is_quick else self.row.system

    @property
    def contender(self) -> Contender:
        """The contender to measure. projdsl prepares the row."""
        return self.row.contenders[self.contender_index or 0]

    @property
    def is_tuned(self) -> bool:
        return self.contender.role in ("tuned", "extra")

    @property
    def sweeps(self) -> list[str]:
        return ["default", "long"] if self.has_long_sweep else ["default"]

    @property
    def row_sample_count(self) -> int:
        """The number of samples to which all times refer."""
        scale = self.scale if self.row.kind == "sampled" else 1
        return (
            _QUICK_SAMPLE_COUNT if self.is_quick else self.fixed_sample_count or self.row.sample_count * scale
        )

    @property
    def sample_count(self) -> int:
        """The number of samples that this contender is timed on."""
        if (
            self.is_quick
            or self.is_thorough
            or self.fixed_sample_count
            or self.contender.sample_count is None
        ):
            return self.row_sample_count
        return self.contender.sample_count * self.scale

    def get_cache_path(self, suffix: str) -> Path:
        """Return the path of the row's cache file with `suffix`, distinct for all options that affect it."""
        options = {"quick": self.is_quick, "long": self.has_long_sweep, "thorough": self.is_thorough}
        parts = [self.row_name, f"x{self.scale}", *(name for name, is_set in options.items() if is_set)]
        parts += [f"n{self.fixed_sample_count}"] if self.fixed_sample_count else []
        return Path(self.cache_directory) / ("-".join(parts) + suffix)
