"""The choice of how many terms of a group sum to draw, from measured noise and a cost model.

The objective is error² × time. It depends on no clock, so a run is reproducible.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

_SMOOTHING = 0.3
"""The weight of the newest measurement in the moving average of the noise."""
_MAX_NOISE_FRACTION = 1.5
"""A measured fraction scatters above 1, and a limit at 1 would bias its average downwards."""
_MIN_SIGNAL_FRACTION = 1e-3
_HYSTERESIS = 1.1
"""The predicted gain that justifies fewer terms. Each new count is compiled."""
_EXTRAPOLATION_MARGIN = 2.0
"""Noise grows faster than 1/count as the dominant terms stop being drawn with certainty."""
_INITIAL_MEASUREMENTS = 3
_MEASUREMENT_INTERVAL = 16
_MEASUREMENT_LIFETIME = 128
"""The number of steps after which the noise that was measured at another count is out of date."""


class TermCountController:
    """Selects one of a few term counts.

    Args:
        counts: The candidates in ascending order. The last is the number of terms in the sum.
        count: The candidate to start with.
    """

    def __init__(self, counts: Sequence[int], count: int) -> None:
        self.counts = np.array(counts)
        self._index = list(counts).index(count)
        self._steps_at_count = 0
        self._noise_fractions = np.zeros(len(counts))
        self._ages = np.full(len(counts), _MEASUREMENT_LIFETIME)

    @property
    def count(self) -> int:
        """The number of terms to draw next."""
        return int(self.counts[self._index])

    @property
    def is_exact(self) -> bool:
        """Whether `count` is the whole sum."""
        return self._index == len(self.counts) - 1

    @property
    def needs_measurement(self) -> bool:
        """Whether the next call of `record_step` expects a `noise_fraction`."""
        is_due = (
            self._steps_at_count < _INITIAL_MEASUREMENTS or self._steps_at_count % _MEASUREMENT_INTERVAL == 0
        )
        return is_due and not self.is_exact

    def record_step(self, noise_fraction: float | None, estimate_cost: Callable[[int], float]) -> None:
        """Record one step at `count`, and select the count for the next.

        Args:
            noise_fraction: The fraction of the step's variance that is due to the draws, or None.
            estimate_cost: The cost of a whole step at a given count, in any unit.
        """
        index = self._index
        self._ages += 1
        self._steps_at_count += 1
        if noise_fraction is not None and not np.isnan(noise_fraction):
            weight = _SMOOTHING if self._ages[index] < _MEASUREMENT_LIFETIME else 1
            self._noise_fractions[index] += weight * (
                min(noise_fraction, _MAX_NOISE_FRACTION) - self._noise_fractions[index]
            )
            self._ages[index] = 0
        elif not self.is_exact:
            return
        objective = (1 + self._predict_noise_ratios()) * [estimate_cost(count) for count in self.counts]
        objective[:index] *= _HYSTERESIS
        lowest_index = max(0, index - (self._steps_at_count >= _INITIAL_MEASUREMENTS))
        best_index = lowest_index + int(np.argmin(objective[lowest_index:]))
        if best_index != index:
            self._index, self._steps_at_count = best_index, 0

    def _predict_noise_ratios(self) -> np.ndarray:
        """Return added over intrinsic variance at each count, scaled from the nearest recent measurement."""
        measured = np.flatnonzero(self._ages < _MEASUREMENT_LIFETIME)
        if not len(measured):
            return np.zeros(len(self.counts))
        indices = np.arange(len(self.counts))
        sources = measured[abs(indices[:, None] - measured).argmin(axis=1)]
        fractions, scaling = self._noise_fractions[sources], 1 / self.counts - 1 / self.counts[-1]
        ratios = fractions / np.maximum(1 - fractions, _MIN_SIGNAL_FRACTION) * scaling / scaling[sources]
        ratios[indices < sources] *= _EXTRAPOLATION_MARGIN
        # Fewer terms than now cannot have less noise, whatever older measurements say.
        ratios[: self._index] = np.maximum(ratios[: self._index], ratios[self._index])
        return ratios

    def export_state(self) -> dict[str, np.ndarray]:
        """Return all that later decisions depend on."""
        position = np.array([self._index, self._steps_at_count])
        return {
            "position": position,
            "noise_fractions": self._noise_fractions.copy(),
            "ages": self._ages.copy(),
        }

    def import_state(self, state: dict[str, np.ndarray]) -> None:
        """Continue from a result of `export_state`."""
        self._index, self._steps_at_count = map(int, state["position"])
        self._noise_fractions, self._ages = np.array(state["noise_fractions"]), np.array(state["ages"])


@jax.jit
def measure_noise_fraction(
    first: Array, second: Array, center: ArrayLike, weights: Array | None = None
) -> Float[Array, ""]:
    """Return the fraction of the variance about `center` that two independent estimates do not share."""
    first, second = ((x - center) * (1 if weights is None else weights) for x in (first, second))
    total = jnp.sum(abs(first) ** 2 + abs(second) ** 2)
    return jnp.sum(abs(first - second) ** 2) / jnp.maximum(total, jnp.finfo(total.dtype).tiny)
