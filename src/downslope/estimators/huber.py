"""Huber's M-estimate, as MASS's rlm gives it when run to convergence, with or without a ridge penalty."""

import math
from functools import partial

import numpy as np

from downslope.estimators.estimate import BIASED, Estimate, Unavailable
from downslope.estimators.estimator import Problem, WithOwnWorking, Working
from downslope.estimators.robust_loss import (
    SEVERAL,
    Errors,
    Found,
    about_the_line,
    estimate_of,
    fit_each_target,
    line_through_all,
)
from downslope.linalg.losses import Huber
from downslope.linalg.matrices import Array
from downslope.linalg.penalty import in_short
from downslope.linalg.robust.frame import Frame, Point
from downslope.linalg.robust.huber import HuberLoss, curvature_at
from downslope.linalg.robust.own_loss import OwnLoss
from downslope.linalg.robust.search import optimum
from downslope.linalg.rows import Block

LEAST_CURVATURE = 0.01  # of the mean, for a direction whose rows are all down-weighted


class HuberFit(WithOwnWorking):
    loss: Huber
    l2: float = 0.0
    is_robust: bool = False  # whether errors will come from a sandwich, whose bread takes a pass

    supports = frozenset({"loss", "l2", "se", "se='hac'", "cluster"})
    limit = "a Huber fit takes a fixed l2, or clusters, hc0, hc1 or hac, and is solved exactly"

    def estimate_for_errors(self, problem: Problem) -> tuple[Estimate, Working]:
        start, found = fit_each_target(problem, self.l2, self._fit)
        scale, outside = (np.array([own.statistics[name] for own in found]) for name in ("scale", "rows_down_weighted"))
        label = f"Huber (k = {self.loss.k:g})" + (f", ridge (l2 = {in_short(self.l2)})" if self.l2 else "")
        estimate = estimate_of(start, found, OwnLoss(self.loss, scale), label, self.l2)
        working = partial(_clipped, self.loss.k * scale, np.maximum(1 - outside / estimate.mass.n, 1e-9))
        return estimate, Working(partial(about_the_line, problem.rows, estimate.line, working))

    def _fit(self, frame: Frame, start: Point) -> Found:
        system, n = frame.system, frame.n
        if (line := line_through_all(frame, start)) is not None:
            statistics, errors = {"scale": 0.0, "rows_down_weighted": 0.0}, Errors(0.0, np.eye(frame.size))
            return Found(*line, 0.0, statistics, BIASED if self.l2 else errors, is_perfect=True)
        whitener = system.whitening()[:, : len(system.kept)].T
        point, fitted = optimum(frame, HuberLoss(self.loss.k, n, whitener, system.penalty), start)
        statistics = {"scale": point.scale * system.factor.mass.weight**0.5, "rows_down_weighted": n - fitted.inside}
        notes = () if fitted.is_unique else (SEVERAL,)
        found = partial(Found, *frame.line_at(point), math.sqrt(fitted.squares), statistics, notes=notes)
        if self.l2:
            return found(BIASED)
        if not fitted.inside or n < 2:
            return found(Unavailable("every row is down-weighted (raise k)"))
        share = fitted.inside / n
        correction = 1 + frame.size * (1 - share) / ((n - 1) * share)  # Huber's, for a small sample
        bread = np.eye(frame.size)
        if self.is_robust:
            values, vectors = np.linalg.eigh(curvature_at(frame, point, self.loss.k) / share)
            bread = vectors / np.maximum(values, LEAST_CURVATURE) @ vectors.T
        return found(Errors(math.sqrt(fitted.clipped_squares) * correction / share, bread))


def _clipped(threshold: Array, share: Array, residuals: Array, block: Block) -> Array:
    reach = threshold if block.w is None else threshold / np.sqrt(block.w)[:, None]
    return np.clip(residuals, -reach, reach) / share
