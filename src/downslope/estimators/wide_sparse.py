"""Least squares and ridge on sparse data too wide for a factor."""

import dataclasses
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from downslope.descent.loop import descend, stopped_short
from downslope.descent.magnitudes import ColumnSizes, measure_columns
from downslope.descent.row_gradients import RowGradients, mean_squared_error
from downslope.descent.settings import DEFAULT_TOL, Descent
from downslope.errors import ConvergenceError
from downslope.estimators.estimate import Estimate, Unavailable
from downslope.estimators.estimator import Estimator, Problem
from downslope.estimators.least_squares import LeastSquares
from downslope.estimators.squared_loss import without_factor
from downslope.linalg.dependence import Dependences
from downslope.linalg.exact import MAX_FACTOR_SIZE, MAX_SPARSE_FACTOR
from downslope.linalg.matrices import Array
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block

MAX_FACTOR_OPERATIONS = 1e13  # rows times columns squared: some minutes of reflections
UNRECOVERED = 1e-5  # of a planted effect of size 1: well above the solver's error
UNRESOLVED = (
    "The sparse solver cannot reach the optimum: some rows are so large, by their weights or by outliers in X, that "
    "rounding hides what the others determine. Remove or cap those values, or raise l2."
)
TOO_WIDE = Unavailable("the data was too wide for an exact factor")


class WideSparse(Estimator):
    l2: float
    settings: Descent | None
    shortest: bool  # whether dependent columns must get the coefficients of least length, which takes more steps

    supports = frozenset({"l2", "solver", "epochs", "tol", "patience", "reduction", "shuffle"})
    limit = f"such options need a factor, and sparse data has one only up to {MAX_SPARSE_FACTOR:,} columns"

    def estimate(self, problem: Problem) -> Estimate:
        """Conjugate gradients square the condition number. Where that defeats them, a factor may be affordable."""
        rows, estimate = problem.rows, self._estimate_iteratively(problem)
        has_affordable_factor = rows.width <= MAX_FACTOR_SIZE and rows.count * rows.width**2 <= MAX_FACTOR_OPERATIONS
        if estimate.failure and self.settings is None and has_affordable_factor:
            return LeastSquares(self.l2).estimate(problem)
        return estimate

    def _estimate_iteratively(self, problem: Problem) -> Estimate:
        rows, settings = problem.rows, self.settings or Descent()
        unscaled = self.shortest and not self.l2 and rows.count <= rows.width
        columns, probe = measure_columns(rows), None
        if not (self.l2 or unscaled or settings.may_stop_short):
            probe = _probe_directions(problem, 0.0, columns)
        dependences = probe.dependences if probe else None
        unscaled = unscaled or (self.shortest and dependences is not None)
        method = RowGradients(
            rows,
            self.l2,
            problem.held_out if self.settings else None,
            columns,
            intercept=problem.intercept,
            tol=settings.tol or DEFAULT_TOL,
            scaled=not unscaled,
            singular=not self.l2 and (probe is None or dependences is not None),
        )
        run = descend(method, settings)
        shortfall = f"{stopped_short(run, settings)} A larger l2 converges sooner."
        if run.outcome == "converged" and method.may_miss_directions:
            if probe is None or unscaled:
                probe = _probe_directions(problem, self.l2, columns, scaled=not unscaled)
            if not probe.is_resolved:
                run.outcome, shortfall = "too slow", UNRESOLVED
        line = Line(method.coef, method.intercept, np.sqrt(mean_squared_error(rows, method.coef, method.intercept)))
        remarks = [f"Sparse data of {rows.width:,} columns is too wide for a factor, so it has no standard errors."]
        if dependences is not None or unscaled:
            remarks.append("Some columns are combinations of others, so their coefficients are not identified: try l2.")
        if run.outcome != "converged":
            remarks.append(shortfall)
        history = run.history()
        if settings.reduction == "sum":
            weight, held = method.mass.weight, history.holdout_loss
            held = None if held is None else held * weight
            history = dataclasses.replace(history, loss=history.loss * weight, holdout_loss=held, reduction="sum")
        return without_factor(
            line,
            method.mass,
            method.spread,
            self.l2,
            TOO_WIDE,
            intercept=problem.intercept,
            history=history,
            remarks=tuple(remarks),
            dependences=dependences,
            failure=ConvergenceError(remarks[-1]) if run.outcome == "too slow" else None,
        )


class _Probe(NamedTuple):
    dependences: Dependences | None
    is_resolved: bool  # whether the solver reproduced every row, however small its weight or values


def _probe_directions(problem: Problem, l2: float, columns: ColumnSizes, *, scaled: bool = True) -> _Probe:
    """Plant random coefficients, and fit them again.

    What is not recovered is a dependence if it changes no row's prediction. If it does, rounding has hidden it.
    """
    rows, typical = problem.rows, columns.typical[:, None]
    planted = np.random.default_rng(0).normal(size=(rows.width, 1)) / typical
    planted_rows = rows.map(partial(_with_planted, planted), 1)
    method = RowGradients(planted_rows, l2, None, columns, intercept=problem.intercept, scaled=scaled, prior=planted)
    run = descend(method, Descent())
    lost = planted - method.coef
    if run.outcome == "converged" and np.abs(lost * typical).max() <= UNRECOVERED:
        return _Probe(None, True)
    task = partial(_measure_gaps, lost=lost, intercept=method.intercept, typical=typical, centre=method.x_centre)
    largest_gap, largest_relative_gap = rows.reduce(task, lambda first, second: np.maximum(first, second))
    dependences = Dependences(method.x_centre, lost / max(2 * largest_gap, UNRECOVERED))
    return _Probe(dependences, bool(largest_relative_gap <= UNRECOVERED))


def _with_planted(coef: Array, block: Block) -> Block:
    return replace(block, y=block.x @ coef)


def _measure_gaps(block: Block, lost: Array, intercept: Array, typical: Array, centre: Array) -> Array:
    """The largest change by `lost` to a centred prediction, and the largest error relative to its row's size."""
    changes = block.x @ lost
    relative_errors = np.abs(changes - intercept) / (1 + abs(block.x) @ (1 / typical))
    return np.array([np.abs(changes - centre @ lost).max(), relative_errors.max()])
