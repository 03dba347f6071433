"""Quantile regression: the exact minimum of the weighted check loss, with the errors of quantreg's se="ker"."""

import math
from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.estimators.estimate import Curvature, Estimate, Unavailable
from downslope.estimators.estimator import Estimator, Problem
from downslope.estimators.robust_loss import (
    SEVERAL,
    Errors,
    Found,
    about_the_line,
    estimate_of,
    fit_each_target,
    line_through_all,
)
from downslope.linalg.kernels.tiles import tiles
from downslope.linalg.losses import Quantile
from downslope.linalg.matrices import Array
from downslope.linalg.refinement import Line
from downslope.linalg.robust.frame import Frame, Point
from downslope.linalg.robust.kernel_density import (
    HEAVY_TIES,
    estimate_curvature,
    find_unit_leverage_rows,
)
from downslope.linalg.robust.own_loss import OwnLoss
from downslope.linalg.robust.quantile import TIE_TOLERANCE, CheckLoss, Fitted
from downslope.linalg.robust.search import optimum
from downslope.linalg.rows import Block, Rows
from downslope.linalg.system import FULL_LEVERAGE


class QuantileFit(Estimator):
    loss: Quantile
    with_errors: bool = True  # they take two more passes

    supports = frozenset({"loss", "cluster"})
    limit = (
        "a quantile fit takes no penalty, bounds or descent, and its errors are a kernel's, with or without clusters"
    )

    def estimate(self, problem: Problem) -> Estimate:
        (start, found), q = fit_each_target(problem, 0.0, self._fit), self.loss.q
        label = "median" if q == 0.5 else f"quantile {q:g}"
        return estimate_of(start, found, OwnLoss(self.loss, np.ones(len(found))), label)

    def working_rows(self, rows: Rows, estimate: Estimate) -> Rows:
        assert isinstance(estimate.curvature, Curvature)
        line, q = estimate.line, self.loss.q
        sparsity = estimate.curvature.residual / math.sqrt(q * (1 - q))
        return about_the_line(rows, line, partial(_sides, q, sparsity, line))

    def _fit(self, frame: Frame, start: Point) -> Found:
        q = self.loss.q
        if (line := line_through_all(frame, start)) is not None:
            return Found(*line, 0.0, {"share_below": 0.0, "check_loss": 0.0}, Unavailable(HEAVY_TIES), is_perfect=True)
        point, fitted = optimum(frame, CheckLoss(q), start)
        errors, notes = self._errors(frame, point, fitted), () if fitted.step.is_unique else (SEVERAL,)
        statistics = {"share_below": fitted.below, "check_loss": fitted.loss}
        return Found(*frame.line_at(point), math.sqrt(fitted.squares), statistics, errors, notes=notes)

    def _errors(self, frame: Frame, point: Point, fitted: Fitted) -> Errors | Unavailable:
        if not self.with_errors:
            return Unavailable("only its scores were wanted")
        if isinstance(curvature := estimate_curvature(frame, point, fitted, self.loss.q), str):
            return Unavailable(curvature)
        inverse, score_variance = curvature
        sparsity = float(inverse.trace()) / max(frame.size, 1) or 1.0  # the inverse of the residuals' density at zero
        q, has_unit_leverage = self.loss.q, fitted.step.max_basis_leverage > FULL_LEVERAGE
        rows = find_unit_leverage_rows(frame, point) if has_unit_leverage else None
        return Errors(sparsity * math.sqrt(q * (1 - q)), inverse / sparsity, score_variance, rows)


def _sides(q: float, sparsity: Array, line: Line, residuals: Array, block: Block) -> Array:
    """Rows on the line pull neither way."""
    multipliers = np.abs(np.vstack([line.coef, np.eye(len(line.intercept)), line.intercept])).T
    unweighted = tiles(replace(block, w=None), np.zeros(multipliers.shape[1] - 1))
    rounding = TIE_TOLERANCE * np.hstack([multipliers @ np.abs(tile) for tile in unweighted]).T
    return (q * (residuals > rounding) - (1 - q) * (residuals < -rounding)) * sparsity
