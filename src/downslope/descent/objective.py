"""The least squares objective: all that a step may know. The optimum is no part of it."""

import math
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from downslope.linalg.exact import Solution, polished
from downslope.linalg.matrices import Array, column_norms, or_one
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Rows
from downslope.linalg.system import System

MAX_HESSIAN = 2000  # columns; its eigenvalues then take a second


class Objective:
    """Gradients and curvature from the factor, at a cost that does not depend on the number of rows."""

    def __init__(self, rows: Rows, system: System, reduction: str, *, squared: bool) -> None:
        self.factor = replace(system.factor)  # as the rows gave it: the exact solver corrects its own
        self.rows, self.system, self._squared = rows, system.on(self.factor), squared
        self.multiplier = self.factor.mass.weight if reduction == "sum" else 1.0
        self.penalty = np.zeros(rows.width) if system.penalty is None else system.penalty
        self.x_centre, self.y_centre = np.split(self.factor.centre, [rows.width])
        self.spread = self.factor.spread()
        self.unit = or_one(self.spread)

    def white_gradient(self, coef: Array) -> Array:
        """Half the gradient, in coordinates where the objective is a round bowl."""
        return self._whitened(self.factor.root @ coef - self.factor.projection, coef)

    def within_reach(self, coef: Array) -> Array:
        """The same predictions from the columns that are not aliased; under a penalty, from the span of the rows."""
        if self.system.whitener.shape[1] == len(coef):
            return coef
        return self.system.whitener @ self._whitened(self.factor.root @ coef, coef)

    def _whitened(self, misfit: Array, coef: Array) -> Array:
        return self._white_root.T @ misfit + self.system.whitener.T @ (self.penalty[:, None] * coef)

    @cached_property
    def _white_root(self) -> Array:
        return self.factor.root @ self.system.whitener

    def corrected_on_rows(self, coef: Array) -> Line:
        """For a point at which the factor's gradient is only rounding."""
        line = Line.on(self.factor, coef)
        return polished(self.rows, Solution(line, self.system, self.spread), squared=self._squared)

    def equivalent_rows(self) -> tuple[Array, Array]:
        """Two rows for each of the factor's, with the data's own means and covariances, and so its gradient."""
        deviations = np.hstack([self.factor.root, self.factor.projection]) * math.sqrt(len(self.factor.root))
        rows = self.factor.centre + (np.vstack([deviations, -deviations]) if len(deviations) else np.zeros((1, 1)))
        x, y = np.split(rows, [len(self.x_centre)], axis=1)
        return np.ascontiguousarray(x), np.ascontiguousarray(y)

    def step_for_all(self) -> float:
        """A change that, made to every parameter at once, moves no prediction by more than the size of y."""
        sizes = np.hypot(self.system.scale, self.x_centre).sum() + self.factor.intercept
        return float(column_norms(np.hypot(self.spread, self.y_centre)[:, None])[0] / len(self.spread) ** 0.5 / sizes)

    @cached_property
    def curvature_range(self) -> tuple[float, float]:
        """The least and greatest eigenvalue of the Hessian in the raw parameters."""
        rows, penalty = self.factor.root, self.penalty
        if self.factor.intercept:
            rows = np.vstack([np.pad(rows, ((0, 0), (0, 1))), np.append(self.x_centre, 1.0)])
            penalty = np.append(penalty, 0.0)
        if rows.shape[1] > max(MAX_HESSIAN, 2 * len(rows)):  # exact without a penalty
            values = np.append(0.0, np.linalg.eigvalsh(rows @ rows.T) + penalty.max())
        else:
            hessian = rows.T @ rows + np.diag(penalty)
            values = np.linalg.eigvalsh(hessian) if np.isfinite(hessian).all() else np.array([0.0, 1e300])
        return 2 * self.multiplier * float(values[0]), 2 * self.multiplier * float(values[-1])
