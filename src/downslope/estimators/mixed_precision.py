"""Coefficients alone, past the speed limit of float64: a float32 factor, corrected in float64."""

import numpy as np

from downslope.descent.magnitudes import compute_component_distance, compute_floors
from downslope.descent.settings import DEFAULT_TOL
from downslope.estimators.estimate import Estimate, Unavailable
from downslope.estimators.estimator import Problem
from downslope.estimators.least_squares import LeastSquares
from downslope.estimators.squared_loss import with_factor, without_factor
from downslope.linalg.exact import LARGE_ERROR, Solution, solve_system, suits_products
from downslope.linalg.factor import factor_of_moments
from downslope.linalg.matrices import EPS, column_norms, or_one
from downslope.linalg.moments import gather
from downslope.linalg.refinement import refine
from downslope.linalg.rows import Rows
from downslope.linalg.system import system_of

WORTHWHILE_WIDTH = 400  # below it, the correcting passes cost what float32 saves
WORTHWHILE_HEIGHT = 10  # rows for each column; with fewer, solving is most of the time
CONDITION_LIMIT = 1e4  # up to it, each correction gains three digits or more
MOST_CORRECTIONS = 5
TOO_ROUGH = Unavailable(
    f"from {WORTHWHILE_WIDTH} columns, Regressor.fit works in float32 and keeps no exact factor. Use ds.fit, or "
    "partial_fit from the first rows on"
)


class MixedPrecision(LeastSquares):
    """Where the data does not suit this, it is plain least squares."""

    supports = frozenset({"l2", "l2='auto'", "l2='1se'"})
    limit = "this solver gives coefficients only"

    def estimate(self, problem: Problem) -> Estimate:
        l2, path = self.penalty(problem)
        if (solution := _corrected(problem, l2)) is None:
            return with_factor(self.solve(problem, l2), l2, path=path)
        line, system, spread = solution
        return without_factor(line, system.factor.mass, spread, l2, TOO_ROUGH, intercept=problem.intercept, path=path)


def _corrected(problem: Problem, l2: float) -> Solution | None:
    rows = problem.rows
    is_large = rows.width >= WORTHWHILE_WIDTH and rows.count >= WORTHWHILE_HEIGHT * rows.width
    if not (is_large and rows.compiled and suits_products(rows)):
        return None
    factor = factor_of_moments(gather(rows, single=True), rows.width, intercept=problem.intercept)
    if factor is None or len(factor.root) < rows.width:
        return None
    system = system_of(factor, factor.penalty(l2))
    if not system.kept.all() or system.condition > CONDITION_LIMIT:
        return None
    line, system, spread = solve_system(system)
    last_size, scale = 1.0, system.scale[:, None]
    for _ in range(MOST_CORRECTIONS):
        before, line = line, refine(rows, system, line, spread)
        size = float(np.max(column_norms((line.coef - before.coef) * scale) / or_one(column_norms(line.coef * scale))))
        # Each step shrinks the error by about the same ratio, so this is about what is left.
        if (error := size * size / last_size) <= LARGE_ERROR:
            solution = Solution(line, system, spread)
            return solution if _has_accurate_components(rows, solution, max(error, EPS)) else None
        last_size = size
    return None


def _has_accurate_components(rows: Rows, solution: Solution, relative_error: float) -> bool:
    """Whether an error of this norm is small in every coefficient. An outlier or uneven weights can make it large."""
    coef, scale = solution.line.coef, solution.system.scale[:, None]
    errors = relative_error * column_norms(coef * scale) / scale
    return bool(
        compute_component_distance(errors, coef).max() <= DEFAULT_TOL
        or compute_component_distance(errors, coef, compute_floors(rows, solution.system.factor)[:-1]).max()
        <= DEFAULT_TOL
    )
