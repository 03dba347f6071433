"""Combinations of a fit's parameters. Claims, means, pairs and slopes are all these, for any estimator."""

from typing import NamedTuple

import numpy as np

from downslope.estimators.estimate import Estimate, Unavailable
from downslope.inference.covariance import Covariance, t_quantile, t_tail
from downslope.linalg.matrices import Array, or_one

SLACK = 10  # times what a fitted row may break a dependence by, for a combination as large as a column's spread


class Combinations(NamedTuple):
    """A row each: `columns @ coef + level * intercept`."""

    columns: Array
    level: Array

    def take(self, rows: Array | list[int] | slice) -> Combinations:
        return Combinations(self.columns[rows], self.level[rows])

    def minus(self, other: Combinations) -> Combinations:
        return Combinations(self.columns - other.columns, self.level - other.level)

    def times(self, factors: Array) -> Combinations:
        return Combinations(self.columns * factors[:, None], self.level * factors)


class Measured(NamedTuple):
    """Each is (combinations, targets). NaN where the fit cannot estimate one, or has no error for it."""

    estimate: Array
    error: Array


def values_of(combinations: Combinations, estimate: Estimate) -> Array:
    values = combinations.columns @ estimate.line.coef + np.outer(combinations.level, estimate.line.intercept)
    return np.where(estimable(combinations, estimate)[:, None], values, np.nan)


def measure(combinations: Combinations, estimate: Estimate, covariance: Covariance | Unavailable) -> Measured:
    values = values_of(combinations, estimate)
    if isinstance(covariance, Unavailable):
        return Measured(values, np.full(values.shape, np.nan))
    return Measured(values, covariance.errors(covariance.directions_of(*combinations)) + 0 * values)


def estimable(combinations: Combinations, estimate: Estimate) -> Array:
    """Whether each is the same whichever of some dependent columns is set aside."""
    if (dependences := estimate.dependences) is None:
        return np.ones(len(combinations.level), dtype=bool)
    centred = combinations.columns - np.outer(combinations.level, dependences.centre)
    system = estimate.any_system
    spreads = (
        np.ones(centred.shape[1]) if isinstance(system, Unavailable) else np.where(system.kept, system.scale, np.inf)
    )
    size = np.abs(centred / or_one(spreads)).max(axis=1)
    return np.abs(centred @ dependences.directions).max(axis=1) <= np.abs(combinations.level) + SLACK * size


@np.errstate(divide="ignore", invalid="ignore")
def with_tests(measured: Measured, df: int | Array | None, level: float, perfect: Array) -> dict[str, Array]:
    """The columns of a table of coefficients. `df` is None where there are no errors."""
    estimate, error = measured
    t = p = reach = error
    if df is not None:
        t = np.where(perfect, np.nan, estimate / error)
        p, reach = t_tail(t, df), t_quantile(level, df) * error
    bounds = {"conf_low": estimate - reach, "conf_high": estimate + reach}
    return {"estimate": estimate, "std_error": error, "t": t, "p_value": p} | bounds
