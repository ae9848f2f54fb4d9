"""The QuSpin contender of exact.py: the same sectors in float64, with no checks and a looser tolerance."""

import json
import sys
import time

import numpy as np
from quspin.basis import spin_basis_general, spinful_fermion_basis_general
from quspin.operators import hamiltonian


class Torus:
    def __init__(self, width: int, height: int) -> None:
        self.width, self.height, self.size = width, height, width * height
        self.x, self.y = np.divmod(np.arange(self.size), height)

    def get_site_index(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x % self.width * self.height + y % self.height

    def list_bonds(self, strength: float, *steps: tuple[int, int]) -> list[list[float]]:
        ends = (self.get_site_index(self.x + dx, self.y + dy).tolist() for dx, dy in steps)
        return [[strength, i, j] for targets in ends for i, j in enumerate(targets)]

    def list_symmetries(self) -> dict[str, np.ndarray]:
        x, y = self.x, self.y
        maps = {"tx": (x + 1, y), "ty": (x, y + 1), "px": (-x, y), "py": (x, -y)}
        if self.width == self.height:
            maps["diagonal"] = (y, x)
        return {name: self.get_site_index(*image) for name, image in maps.items()}


def build_exchange_terms(bonds: list[list[float]]) -> list:
    """Return the terms of J σ·σ on `bonds`, for a basis with pauli=0."""
    flips = [[2 * strength, i, j] for strength, i, j in bonds]
    return [["zz", [[4 * strength, i, j] for strength, i, j in bonds]], ["+-", flips], ["-+", flips]]


def build_chain() -> tuple:
    ring = Torus(28, 1)
    blocks = {name: (ring.list_symmetries()[name], 0) for name in ("tx", "px")}
    # The general basis is faster than spin_basis_1d.
    basis = spin_basis_general(28, Nup=14, pauli=0, flip=(-1 - np.arange(28), 0), **blocks)
    return basis, build_exchange_terms(ring.list_bonds(1, (1, 0)))


def build_j1j2() -> tuple:
    torus = Torus(4, 7)
    blocks = {name: (images, 0) for name, images in torus.list_symmetries().items()}
    basis = spin_basis_general(28, Nup=14, pauli=0, flip=(-1 - np.arange(28), 0), **blocks)
    return basis, build_exchange_terms(
        torus.list_bonds(1, (1, 0), (0, 1)) + torus.list_bonds(0.5, (1, 1), (1, -1))
    )


def build_hubbard() -> tuple:
    torus = Torus(4, 4)
    blocks = {name: (np.r_[images, images + 16], 0) for name, images in torus.list_symmetries().items()}
    flip = (np.roll(np.arange(32), 16), 1)
    basis = spinful_fermion_basis_general(16, Nf=(5, 5), simple_symm=False, flip=flip, **blocks)
    bonds = torus.list_bonds(-1, (1, 0), (0, 1), (-1, 0), (0, -1))
    hops = [[t, i + block, j + block] for t, i, j in bonds for block in (0, 16)]
    return basis, [["+-", hops], ["nn", [[8, i, i + 16] for i in range(16)]]]


def main(case: str) -> None:
    start, cpu_start = time.perf_counter(), time.process_time()
    basis, terms = {"chain": build_chain, "j1j2": build_j1j2, "hubbard": build_hubbard}[case]()
    checks = dict.fromkeys(["check_symm", "check_herm", "check_pcon"], False)
    operator = hamiltonian(terms, [], basis=basis, dtype=np.float64, **checks)
    energies, _ = operator.eigsh(k=1, which="SA", tol=1e-9)
    times = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
    print(json.dumps({"dimension": int(basis.Ns), "energy": float(energies[0]), **times}))


if __name__ == "__main__":
    main(sys.argv[1])
