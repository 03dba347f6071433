"""Least squares and ridge, by gradient descent on the factor or on mini-batches of rows."""

from dataclasses import fields

from downslope.descent.gauge import Gauge
from downslope.descent.lines import solve_by_descent
from downslope.descent.objective import Objective
from downslope.descent.settings import NEAR_ENOUGH, Descent
from downslope.estimators.estimate import Estimate
from downslope.estimators.estimator import Estimator, Problem
from downslope.estimators.least_squares import LeastSquares
from downslope.estimators.squared_loss import with_factor
from downslope.linalg.exact import Solution, compress, solve_on_rows, system_of_rows
from downslope.linalg.rows import Rows


class ByDescent(Estimator):
    exact: LeastSquares  # for the penalty and the seed
    settings: Descent

    supports = LeastSquares.supports | {"solver", *(setting.name for setting in fields(Descent))}
    limit = "descent is for the squared loss, with or without a ridge penalty"

    def estimate(self, problem: Problem) -> Estimate:
        (l2, path), settings = self.exact.penalty(problem), self.settings
        objective, gauge, optimum = course_of(problem, l2, settings.reduction)
        line, history, remarks, failure = solve_by_descent(
            objective, gauge, settings, self.exact.seed, problem.start, problem.as_model
        )
        return with_factor(
            optimum._replace(line=line),
            l2,
            path=path,
            history=history,
            rate=settings.learning_rate,
            batch_size=settings.batch_size,
            rule=_in_words(settings),
            too_far=not history.distance < NEAR_ENOUGH,
            remarks=remarks,
            failure=failure,
        )

    def working_rows(self, rows: Rows, estimate: Estimate) -> Rows:
        return rows


def course_of(problem: Problem, l2: float, reduction: str) -> tuple[Objective, Gauge, Solution]:
    """What descent goes down, what measures it, and the optimum that it is measured from."""
    rows, intercept = problem.rows, problem.intercept
    held_out = compress(problem.held_out, intercept=intercept)[0] if problem.held_out else None
    system, squared = system_of_rows(rows, l2, problem.alias_order, intercept=intercept)
    objective = Objective(rows, system, reduction, squared=squared)
    optimum = solve_on_rows(rows, system, squared=squared)
    return objective, Gauge(objective, optimum, held_out), optimum


def _in_words(settings: Descent) -> str:
    parts = ["Adam"] if settings.rule.adam else [f"momentum {settings.momentum:g}"] if settings.momentum else []
    if settings.schedule is not None:
        parts.append("a schedule" if callable(settings.schedule) else "a cosine schedule")
    return f" with {' and '.join(parts)}" if parts else ""
