"""Matrix rows of operators, and their commutation with symmetries on seeded probes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from projdsl.symmetry.action import Action

_MIN_EXCITATIONS_PER_MODE = 6
"""The expected number of probes in which a given mode differs from the most frequent level."""
_MIN_PROBE_COUNT = 12
_MIN_PROBE_ENTRIES = 2048
_BATCH_MODES = 2**14


def find_noncommuting_symmetry(
    operator: Any, symmetries: Action, probes: np.ndarray, is_kept: Callable[[np.ndarray], np.ndarray]
) -> int | None:
    """Return the index of the first U with ⟨Ux|H|Uy⟩ ≠ ⟨x|H|y⟩ for a probe x and a kept y, or None."""
    size = symmetries.size
    # In a dilute system most probes say nothing about a given site, so more are needed.
    density = 1 - np.bincount(probes.ravel()).max() / probes.size
    count = max(
        _MIN_PROBE_COUNT, _MIN_PROBE_ENTRIES // size, int(_MIN_EXCITATIONS_PER_MODE / max(density, 1 / size))
    )
    probes = probes[np.random.default_rng(0).permutation(len(probes))[:count]]
    # Batches of one shape share the operator's compiled code.
    batch = min(len(probes), max(_MIN_PROBE_COUNT, _BATCH_MODES // size))
    for start in range(0, len(probes), batch):
        row = _test_on_probes(
            operator, symmetries, probes[min(start, len(probes) - batch) :][:batch], is_kept
        )
        if row is not None:
            return row
    return None


def _test_on_probes(
    operator: Any, symmetries: Action, probes: np.ndarray, is_kept: Callable[[np.ndarray], np.ndarray]
) -> int | None:
    space = symmetries.space
    assert space is not None
    weights = np.random.default_rng(1).random((2, space.size))

    def get_kept_rows(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        connected, elements = map(np.asarray, operator.get_conn_padded(space.to_values(levels)))
        if getattr(operator, "is_ket_action", False):
            # neuraLQX returns columns. Their conjugates are rows of H†, which has the symmetries of H.
            elements = elements.conj()
        owner, column = np.nonzero(elements)
        targets = space.to_levels(connected[owner, column])
        kept = is_kept(targets) if len(targets) else slice(None)
        return owner[kept], targets[kept], elements[owner, column][kept]

    def apply_to_test_vector(owner: np.ndarray, targets: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """Apply the matrix rows to a fixed pseudorandom vector, a hash of the configuration."""
        result = np.zeros(len(probes), complex)
        linear, root = weights @ targets.T.astype(float)
        np.add.at(result, owner, elements * np.exp(1j * (3 * linear + root**2)))
        return result

    owner, targets, elements = get_kept_rows(probes)
    scale = np.sqrt(np.sum(abs(elements) ** 2) / len(probes))
    tolerance = scale * max(1e-7, 100 * np.finfo(np.result_type(elements.dtype, np.float32)).eps)
    for row in range(len(symmetries)):
        element = symmetries[row]
        direct = apply_to_test_vector(*get_kept_rows(element.compute_images(probes)[:, 0]))
        phases = element.compute_phases(probes)[owner, 0] * element.compute_phases(targets)[:, 0].conj()
        if (
            abs(
                direct - apply_to_test_vector(owner, element.compute_images(targets)[:, 0], elements * phases)
            ).max()
            > tolerance
        ):
            return row
    return None
