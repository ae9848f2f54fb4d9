"""Error bars and convergence diagnostics for values sampled by independent Markov chains."""

import numpy as np
from jaxtyping import Float
from scipy import special

R_HAT_LIMIT = 1.1
MAX_DEVIATIONS = 5.0
"""The number of standard errors at which a difference is significant."""


def estimate_mean(chain_means: Float[np.ndarray, " chains *shape"]) -> tuple[np.ndarray, np.ndarray]:
    """The mean over chains and its standard error, which includes the autocorrelation within a chain."""
    return chain_means.mean(axis=0), chain_means.std(axis=0, ddof=1) / np.sqrt(len(chain_means))


def compute_r_hat(values: Float[np.ndarray, "chains length"], resolution: float) -> float:
    """The Gelman-Rubin statistic R̂, which tends to 1 if all chains sample one distribution.

    Args:
        values: The sampled values, at least two for each chain.
        resolution: The positive size of a difference between values that is only rounding error.

    Returns:
        R̂.
    """
    length = values.shape[1]
    within = values.var(axis=1, ddof=1).mean() + resolution**2
    between = values.mean(axis=1).var(ddof=1)
    return float(np.sqrt((length - 1) / length + between / within))


def compute_drift(values: Float[np.ndarray, "chains length"], resolution: float) -> float:
    """The change of the mean between the chains' halves, in standard deviations of a normal variable.

    R̂ misses a drift that all chains share. The arguments are those of `compute_r_hat`.
    """
    first_half, second_half = np.array_split(values, 2, axis=1)
    change, error = estimate_mean(second_half.mean(axis=1) - first_half.mean(axis=1))
    # With few chains the ratio follows Student's t distribution.
    tail_probability = special.stdtr(len(values) - 1, -abs(change) / (error + resolution))
    return float(-special.ndtri(tail_probability))
