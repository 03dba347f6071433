"""An approximate quantile regression on rows in memory, by Mehrotra's predictor-corrector interior point method.

It only provides the starting basis of the simplex method, so no result depends on its accuracy.
"""

import math

import numpy as np

from downslope.linalg.kernels import interior
from downslope.linalg.kernels.products import weighted_products
from downslope.linalg.kernels.triangles import factorise, solved
from downslope.linalg.matrices import Array

GAP = 1e-10  # the duality gap for each row, relative to a typical residual
CENTRE = 0.5
BOLD, WARY, BOLD_STEPS = 0.9995, 0.8, 20  # of the way to a boundary: a slow run has come too near some
MAX_ITERATIONS = 60
STALLED, MOST_STALLS = 0.9, 25  # steps that leave over this share of what keeps the dual from its equations
LEAST_PIVOT = 1e-14


def compute_typical_size(values: Array) -> float:
    """The upper quartile of the magnitudes; their mean if that is zero, and 1 if all are."""
    sizes, index = np.abs(values), 3 * len(values) // 4
    sizes.partition(index)
    return float(sizes[index]) or float(sizes.mean()) or 1.0


@np.errstate(all="ignore")
def approximate_optimum(x: Array, residuals: Array, q: float, gradient: Array) -> Array | None:
    """A step that nearly minimizes `sum(check_loss(residuals - step @ x)) - gradient @ step`.

    None if the dual constraints cannot be met, which suggests that there is no minimum.
    """
    (size, count), typical_size = x.shape, compute_typical_size(residuals)
    state, shares, step = _centred(residuals / typical_size), np.empty(count), np.zeros(size)
    gap, unmet, stalls, edge, is_pulled = 2 * count * CENTRE, 1.0, 0, min(q, 1 - q), bool(gradient.any())
    weights = state[interior.WEIGHT]
    for iteration in range(MAX_ITERATIONS):
        share = BOLD if iteration < BOLD_STEPS else WARY
        interior.aim(state, q, 0.0, False, shares)
        factorise(curvature := np.ascontiguousarray(weighted_products(x, weights)), LEAST_PIVOT)
        *_, left = interior.lengths(state, solved(curvature, x @ shares + gradient) @ x, BOLD)
        interior.aim(state, q, min(left / gap, 1.0) ** 3 * gap / (2 * count), True, shares)
        change = solved(curvature, x @ shares + gradient)
        dual, primal, gap = interior.lengths(state, change @ x, share)
        if not 0 < gap < math.inf:
            break
        interior.advance(state, dual, primal)
        step += primal * change
        unmet, stalls = unmet * abs(1 - dual), stalls + int(1 - dual > STALLED and unmet > GAP and is_pulled)
        if stalls > MOST_STALLS:
            return None
        if gap <= GAP * count * edge and unmet <= GAP:
            break
    return step * typical_size


def _centred(residuals: Array) -> Array:
    """Every product is the same, however far out its row. The dual's equations are met on the way."""
    state, sizes = np.zeros((10, len(residuals))), np.abs(residuals)
    near = CENTRE + 2 * CENTRE**2 / (np.hypot(sizes, 2 * CENTRE) + sizes)  # the part on the row's other side
    state[interior.ABOVE], state[interior.BELOW] = near + np.maximum(residuals, 0), near + np.maximum(-residuals, 0)
    state[interior.HIGH], state[interior.LOW] = CENTRE / state[interior.BELOW], CENTRE / state[interior.ABOVE]
    return state
