"""Measuring a line: its loss, and its distance from the optimum. Nothing here takes a step."""

import math
from functools import cached_property

import numpy as np

from downslope.descent.loop import Observation
from downslope.descent.magnitudes import compute_component_distance, compute_floors
from downslope.descent.objective import Objective
from downslope.linalg.exact import Solution
from downslope.linalg.factor import Factor
from downslope.linalg.matrices import CACHED_CELLS, EPS, Array, column_norms, or_one
from downslope.linalg.refinement import Line

LEAST_EFFECT = 1e-3  # of y's spread: the distance from an optimum at or near zero is relative to this


class Gauge:
    def __init__(self, objective: Objective, exact: Solution, held_out: Factor | None) -> None:
        self._objective, self._held_out = objective, held_out
        self._factor, self._optimum, self._aliased = exact.system.factor, exact.line, ~exact.system.kept
        self._penalised, self._unique = exact.system.penalty is not None, not self._aliased.any()
        self._unexplained = float(np.vdot(self._factor.residual, self._factor.residual))
        level = or_one(np.hypot(objective.y_centre, exact.spread))
        effects = column_norms(exact.line.coef * exact.system.scale[:, None])
        floor = np.where(exact.spread > 0, LEAST_EFFECT * exact.spread, level)
        self._per_coef = exact.system.scale[:, None] / np.maximum(effects, floor)
        self._per_level = 1 / level
        # An intercept is a difference, and cannot be judged more finely than its terms are rounded.
        self._level_rounding = (
            4 * EPS * (np.abs(objective.y_centre) + np.abs(objective.x_centre) @ np.abs(exact.line.coef))
        )

    def observe(self, coef: Array, intercept: Array) -> Observation:
        objective = self._objective
        error = coef - self._optimum.coef
        misfit, level = self._factor.root @ coef - self._factor.projection, self._level_error(error, intercept)
        loss = np.vdot(misfit, misfit) + level @ level + self._unexplained
        if self._penalised:
            loss += np.vdot(objective.penalty[:, None] * coef, coef)
        if not self._unique and error[self._aliased].any():  # every optimum is as good as any other
            error = objective.within_reach(error)
        error *= self._per_coef
        level *= self._per_level
        distance = math.sqrt(np.vdot(error, error) + level @ level)
        held = None
        if self._held_out is not None:
            held = objective.multiplier * float((self._held_out.rms_error(coef, intercept) ** 2).sum())
        return Observation(objective.multiplier * float(loss), distance, held)

    def measure_components(self, coef: Array, intercept: Array, tol: float) -> float:
        """The distance parameter by parameter. The rows are read, once, only if it exceeds `tol` without the floors."""
        error, intercept_error = coef - self._optimum.coef, intercept - self._optimum.intercept
        if not self._unique and error[self._aliased].any():
            reduced_error = self._objective.within_reach(error)
            error, intercept_error = reduced_error, intercept_error + self._objective.x_centre @ (error - reduced_error)
        errors = np.vstack([error, intercept_error])
        parameters = np.vstack([self._optimum.coef, self._optimum.intercept])
        distance = float(compute_component_distance(errors, parameters).max())
        return (
            distance if distance <= tol else float(compute_component_distance(errors, parameters, self._floors).max())
        )

    @cached_property
    def _floors(self) -> Array:
        return compute_floors(self._objective.rows, self._factor)

    def least_loss(self) -> float:
        return self.observe(self._optimum.coef, self._optimum.intercept).loss

    def losses(self, lines: Array) -> Array:
        """Of many lines at once, each of shape (targets, columns + 1) with the intercept last."""
        objective, found = self._objective, []
        for some in np.array_split(lines, 1 + lines.size // CACHED_CELLS):
            coef, intercept = some[..., :-1], some[..., -1]
            misfit = np.tensordot(coef, self._factor.root.T, 1) - self._factor.projection.T
            level = intercept - objective.y_centre + coef @ objective.x_centre
            found.append(((misfit**2).sum(axis=2) + level**2 + coef**2 @ objective.penalty).sum(axis=1))
        return objective.multiplier * (np.concatenate(found) + self._unexplained)

    def line(self, coef: Array, intercept: Array) -> Line:
        misfit = self._factor.root @ coef - self._factor.projection
        level = self._level_error(coef - self._optimum.coef, intercept)
        return Line(coef, intercept, column_norms(np.vstack([misfit, self._factor.residual, level])))

    def _level_error(self, coef_error: Array, intercept: Array) -> Array:
        """How far the line passes above the centre."""
        error = intercept - self._optimum.intercept + self._objective.x_centre @ coef_error
        error[np.abs(error) <= self._level_rounding] = 0.0
        return error
