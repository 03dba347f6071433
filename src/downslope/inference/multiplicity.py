"""P-values and intervals that hold for a whole family of comparisons between means."""

import math
from functools import lru_cache

import numpy as np
from numpy.polynomial import Chebyshev

from downslope.inference.covariance import t_quantile, t_tail
from downslope.linalg.matrices import CACHED_CELLS, Array

ADJUSTMENTS = ("tukey", "bonferroni", "holm", "none")
WIDEST_RANGE = 24.0  # of standard normals; the chance of a wider one is below 1e-55
NEGLIGIBLE_LOG = 60.0  # a density this far below its peak adds nothing


def adjusted(t: Array, df: int, means: int, level: float, method: str) -> tuple[Array, float]:
    """For the pairs among so many means: their p-values, and how many standard errors their intervals reach."""
    p, count = t_tail(t, df), max(1, int(np.count_nonzero(~np.isnan(t))))
    if method == "none" or means <= 2:
        return p, t_quantile(level, df)
    if method == "tukey":
        # The bounds hold the farthest tail, which the integral leaves out.
        tukey = np.clip(range_tail(np.abs(t) * math.sqrt(2), means, df), p, math.comb(means, 2) * p)
        return np.minimum(tukey, 1.0), range_quantile(level, means, df) / math.sqrt(2)
    if method == "holm":
        order = np.argsort(p)
        p[order] = np.maximum.accumulate(p[order] * (count - np.arange(len(p))))
    return np.minimum(p if method == "holm" else p * count, 1.0), t_quantile(1 - (1 - level) / count, df)


def range_tail(q: Array, means: int, df: int) -> Array:
    """The chance that the studentized range exceeds q. SciPy's takes milliseconds for each, and families are large."""
    # The trapezoid rule over the logarithm of the estimated standard deviation, where it converges very fast.
    reach, step = math.sqrt(NEGLIGIBLE_LOG / df), min(0.03, 0.4 / math.sqrt(df))
    logs = np.arange(-reach - NEGLIGIBLE_LOG / df, min(reach, 2.5), step)
    density = np.exp(df * (logs - np.expm1(2 * logs) / 2))
    tails = []
    for some in np.array_split(q, 1 + len(q) * len(logs) // CACHED_CELLS):
        ranges = np.minimum(np.outer(some, np.exp(logs)), WIDEST_RANGE)
        tails.append(np.exp(_log_tail_of_normals(means)(ranges)) @ density / density.sum())
    return np.concatenate(tails)


@lru_cache
def range_quantile(level: float, means: int, df: int) -> float:
    from scipy.optimize import brentq

    low, high = (math.sqrt(2) * t_quantile(1 - (1 - level) / count, df) for count in (1, means * means))
    return float(
        brentq(lambda q: math.log(range_tail(np.array([q]), means, df)[0] / (1 - level)), low, high, xtol=1e-11)
    )


@lru_cache
def _log_tail_of_normals(count: int) -> Chebyshev:
    """Of the chance that the range of so many standard normals exceeds w: some other is more than w below the top."""
    from scipy.special import log_ndtr

    top = np.arange(-9.0, WIDEST_RANGE, 0.08)
    log_below = log_ndtr(top)
    density = np.exp((count - 1) * log_below - top**2 / 2)

    @np.errstate(divide="ignore")
    def log_tail(ranges: Array) -> Array:
        far_below = np.exp(np.minimum(log_ndtr(top - ranges[:, None]) - log_below, 0.0))
        return np.log(-np.expm1((count - 1) * np.log1p(-far_below)) @ density / density.sum())

    return Chebyshev.interpolate(log_tail, 140 + 20 * round(math.log(count)), [0, WIDEST_RANGE])
