"""Powell's kernel estimate of the check loss's curvature, with Hall and Sheather's bandwidth.

As in quantreg, the kernel is applied to `weight * residual`. Under very uneven weights, that leaves no heavy row within
the bandwidth but those that the fit interpolates, and the standard errors far too small. The kernel is then applied to
the unweighted residuals, with the bandwidth of the effective row count and the spread of the heavy rows.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from statistics import NormalDist

import numpy as np

from downslope.linalg.kernels.products import weighted_products
from downslope.linalg.matrices import Array, invert_upper
from downslope.linalg.ranks import quantiles
from downslope.linalg.robust.frame import Frame, Point, Tile
from downslope.linalg.robust.quantile import Fitted, add_pairs
from downslope.linalg.robust.search import compute_leverage
from downslope.linalg.rows import Block
from downslope.linalg.system import FULL_LEVERAGE

QUARTILES = np.array([0.25, 0.75])
MAX_TIES = 2.0  # standard deviations of the number of rows below the fit
# Weights are very uneven beyond either ratio: rows to effective rows, or their arithmetic to their geometric mean.
MAX_DESIGN_EFFECT, MAX_MEAN_RATIO = 3.0, 2.0
MIN_EFFECTIVE_ROWS = 4  # for each parameter
MAX_SMOOTHING_BIAS = 1.1  # never reached for q between 0.1 and 0.9
MIN_TAIL_ROWS = 5  # for each parameter, beyond a quantile outside the deciles; outside the quartiles, one will do
HEAVY_TIES = "the response has heavy ties at this quantile, which leaves no density to estimate"
FEW_EFFECTIVE_ROWS = "a few rows have nearly all the weight, which leaves no density to estimate"


def find_unit_leverage_rows(frame: Frame, point: Point) -> tuple[Array, list[int]]:
    """Their whitened values and their indices. Such a row is always on the fit, and shows nothing of the density."""
    pairs = frame.reduce(_select_unit_leverage_rows, operator.add, point)
    return np.array([row for row, _ in pairs]).reshape(-1, frame.size), [index for _, index in pairs]


def _select_unit_leverage_rows(tile: Tile) -> list[tuple[Array, int]]:
    indices = np.flatnonzero(compute_leverage(tile.x) > FULL_LEVERAGE)
    return [(tile.x[:, index].copy(), int(tile.numbers[index])) for index in indices]


def estimate_curvature(frame: Frame, point: Point, fitted: Fitted, q: float) -> tuple[Array, Array] | str:
    """The inverse curvature and the scores' variance, in whitened coordinates; or the reason why there is none.

    Ties are heavy once they outnumber the sampling error of the count of rows below the fit. The estimate then moves
    in steps that exceed its standard error, and is not normally distributed.
    """
    required_count = frame.size * (0 if 0.25 <= q <= 0.75 else 1 if 0.1 <= q <= 0.9 else MIN_TAIL_ROWS)
    if (tail_row_count := round(frame.n * min(q, 1 - q), 6)) < required_count:
        return f"only about {round(tail_row_count, 1):g} rows lie beyond this quantile, and {required_count} are needed"
    max_ties = min(MAX_TIES * math.sqrt(frame.n * max(frame.size, 1) * q * (1 - q)), frame.n / 2)
    if fitted.tied - frame.size > max_ties:
        return HEAVY_TIES
    mass = frame.system.factor.mass
    log_mean_ratio = math.log(mass.weight / mass.n) - mass.log_weight / mass.n
    weighs_residuals = mass.n <= MAX_DESIGN_EFFECT * fitted.effective_row_count and log_mean_ratio <= math.log(
        MAX_MEAN_RATIO
    )
    if not weighs_residuals and fitted.effective_row_count < MIN_EFFECTIVE_ROWS * frame.size:
        return FEW_EFFECTIVE_ROWS
    low, high = _compute_quartiles(frame, point, fitted, partial(_select_residuals, weighs_residuals, 1 / frame.n))
    if (spread := min((high - low) / 1.34, fitted.deviation if weighs_residuals else math.inf)) <= 0:
        return HEAVY_TIES
    bandwidth = spread * _compute_normal_bandwidth(q, frame.n if weighs_residuals else fitted.effective_row_count)
    is_even = mass.weight == mass.n and not mass.log_weight
    task = partial(_sum_kernel_products, bandwidth, weighs_residuals, is_even, np.unique(fitted.step.basis_responses))
    tie_counts, products = frame.reduce(task, add_pairs, point)
    if tie_counts.max(initial=0) - 1 > max_ties:
        return HEAVY_TIES
    try:
        root = invert_upper(np.linalg.cholesky(products[0] / (bandwidth * math.sqrt(2 * math.pi)), upper=True))
    except np.linalg.LinAlgError:
        return FEW_EFFECTIVE_ROWS
    return root @ root.T, np.eye(frame.size) / frame.n if is_even else products[1]


def _compute_normal_bandwidth(q: float, row_count: float) -> float:
    """For standard normal residuals. The interval of probabilities is halved until it lies within (0, 1).

    Far in a tail, that kernel would reach into the bulk of the residuals and overstate the density, so it is narrowed.
    """
    normal = NormalDist()
    z = normal.inv_cdf(q)
    half_width = (normal.inv_cdf(0.975) ** 2 * 1.5 * normal.pdf(z) ** 2 / (2 * z * z + 1) / row_count) ** (1 / 3)
    half_width /= 2 ** max(math.frexp(half_width / min(q, 1 - q))[1], 0)
    bandwidth = normal.inv_cdf(q + half_width) - normal.inv_cdf(q - half_width)
    candidates = (bandwidth * 0.95**step for step in range(200))
    return next(h for h in candidates if NormalDist(0, math.hypot(1, h)).pdf(z) <= MAX_SMOOTHING_BIAS * normal.pdf(z))


def _select_residuals(weighs_residuals: bool, mean_weight: float, residuals: Array, weights: Array) -> Array:
    return residuals * weights if weighs_residuals else residuals[weights >= mean_weight]


def _compute_quartiles(frame: Frame, point: Point, fitted: Fitted, select: Callable[[Array, Array], Array]) -> Array:
    if fitted.residuals:
        (values := _concatenate([select(*pair) for pair in fitted.residuals])).sort()
        return np.interp(QUARTILES * (len(values) - 1), np.arange(float(len(values))), values)
    partitions = frame.rows.each_part(partial(_read_residuals, frame.reader(point, with_x=False), select))
    result = quantiles(partitions, _concatenate, QUARTILES)
    assert result is not None
    return result


def _read_residuals(
    reader: Callable[[Block], Iterator[Tile]], select: Callable[[Array, Array], Array], block: Block
) -> Array:
    return _concatenate([select(tile.residuals / tile.roots, tile.roots**2) for tile in reader(block)])


def _concatenate(arrays: list[Array]) -> Array:
    return np.concatenate([np.empty(0), *arrays])


def _sum_kernel_products(
    bandwidth: float, weighs_residuals: bool, is_even: bool, responses: Array, tile: Tile
) -> tuple[Array, Array]:
    """First, the number of rows within the bandwidth that have each of the sorted `responses`."""
    weights = tile.roots**2
    distances = np.abs(tile.residuals * tile.roots if weighs_residuals else tile.residuals / tile.roots) / bandwidth
    nearby = np.sort(tile.observations[-2][distances <= 1])
    tie_counts = nearby.searchsorted(responses, "right") - nearby.searchsorted(responses)
    densities = np.exp(-0.5 * np.minimum(distances, 26.0) ** 2)
    row_weights = [densities * weights if weighs_residuals else densities, weights][: 1 if is_even else 2]
    return tie_counts, np.array([weighted_products(tile.x, values) for values in row_weights])
