"""The choice of a mean-field state by its energy with a Gutzwiller factor, after projection."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Inexact

from projdsl.models.couplings import Couplings
from projdsl.models.gutzwiller_state import CHAIN_COUNT, Estimate, GutzwillerState
from projdsl.models.mean_field_candidates import list_candidates
from projdsl.symmetry.geometry import Geometry
from projdsl.symmetry.sector import Sector

_REFERENCE_SITE_COUNT = 32  # larger lattices get fewer initial densities, and fewer images
_MIN_SEED_COUNT, _MAX_SEED_COUNT = 2, 8
_FIRST_SAMPLE_COUNT = 2 * CHAIN_COUNT
_FIRST_IMAGE_COUNT = 2**15
_MAX_UNSCREENED_ORDER = 32  # larger groups are applied only to the candidates of lowest bare energy
_SCREENED_COUNT = 12
_REDUCTION = 4  # each round divides the candidates by this, and multiplies the samples


class Selection(NamedTuple):
    """The Jastrow-Slater state of lowest estimated energy.

    Attributes:
        description: The origin of the orbitals.
        orbitals: Orthonormal orbitals.
        jastrow: v in the factor exp(-½ xᵀvx), with x = 2n - 1.
        energy: The energy in the sector, from samples that had no part in the choice.
        candidate_count: The number of states that were compared.
    """

    description: str
    orbitals: Inexact[np.ndarray, "spin site orbital"]
    jastrow: Float[np.ndarray, "mode mode"]
    energy: Estimate
    candidate_count: int


def select_state(
    couplings: Couplings, geometry: Geometry | None, sector: Sector | None, *, is_complex: bool
) -> Selection | None:
    """Compare Hartree-Fock states by successive elimination. The result is deterministic.

    Args:
        couplings: The Hamiltonian.
        geometry: The lattice, if the sites have positions.
        sector: The sector in which to compare the energies, or None for the whole space.
        is_complex: Whether the orbitals may be complex.

    Returns:
        The best state, or None if no candidate has weight in `sector`.
    """
    budget = min(1.0, (_REFERENCE_SITE_COUNT / couplings.site_count) ** 2)
    seed_count = max(_MIN_SEED_COUNT, min(round(_MAX_SEED_COUNT * budget), couplings.site_count))
    # The energy of real orbitals depends only on the real part of the hopping.
    hopping = couplings.hopping.astype(complex) if is_complex else couplings.hopping.real
    candidates = list_candidates(couplings._replace(hopping=hopping), geometry, seed_count)

    def measure_energy(state: GutzwillerState, effort: int) -> Estimate:
        if sector is None:
            return state.measure_energy(effort * _FIRST_SAMPLE_COUNT)
        image_count = round(effort * budget * _FIRST_IMAGE_COUNT)
        return state.measure_projected_energy(sector, image_count, effort * _FIRST_SAMPLE_COUNT)

    states = [GutzwillerState(couplings, candidate.orbitals) for candidate in candidates]
    indices = list(range(len(states)))
    if sector is not None:
        is_screened = len(sector.group) > _MAX_UNSCREENED_ORDER
        if is_screened:
            indices.sort(key=lambda index: states[index].measure_energy(_FIRST_SAMPLE_COUNT).mean)
        in_sector = (index for index in indices if states[index].find_distinct_terms(sector) is not None)
        indices = list(itertools.islice(in_sector, _SCREENED_COUNT if is_screened else None))
    effort = 1
    while len(indices) > 1:
        # The minimum of noisy estimates is biased, so a precise one is preferred.
        scores = {index: sum(measure_energy(states[index], effort)) for index in indices}
        indices = sorted(indices, key=scores.__getitem__)[: math.ceil(len(indices) / _REDUCTION)]
        effort *= _REDUCTION if len(indices) > _REDUCTION // 2 else 1
    if not indices or (energy := measure_energy(states[indices[0]], effort)).mean == math.inf:
        return None
    jastrow = states[indices[0]].strength * couplings.interaction / 4
    return Selection(*candidates[indices[0]], jastrow, energy, len(candidates))
