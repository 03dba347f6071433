"""F tests: of each term of one fit, and between nested fits."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from downslope.errors import DataError
from downslope.estimators.estimate import Estimate, required
from downslope.inference.covariance import FTest
from downslope.inference.nesting import added_directions, terms_lacking
from downslope.inference.scores import per_target
from downslope.linalg.matrices import Array, PerTarget
from downslope.results.fit import Fit, fitted_of
from downslope.results.fitted import Fitted
from downslope.results.tables import anova_table, as_frame
from downslope.text import listed

if TYPE_CHECKING:
    import polars as pl

SAME_ROWS = 1e-10  # relative, in the weights' sum and the response's mean and size
ROUNDING_GAIN = 1e-8  # how much worse a larger model can seem to fit


class Anova(NamedTuple):
    f_statistic: PerTarget
    p_value: PerTarget
    df: tuple[int, int]  # the parameters added, and the larger fit's degrees of freedom


def anova(smaller: Fit, larger: Fit | None = None, *more: Fit) -> Any:
    """Do terms improve the fit by more than chance would?

    - One fit gives a table of Type II tests: term, df, sum_sq, f_statistic, p_value.
    - Two, the smaller first, give one test: f_statistic, p_value, df. It uses the larger fit's errors.
    - More give a table, each against the one before: model, df_resid, sse, df, sum_sq, f_statistic, p_value.
    """
    if larger is None:
        return anova_table(fitted_of(smaller, "anova"))
    fits = [fitted_of(fit, "anova") for fit in (smaller, larger, *more)]
    if more:
        return chain_table(fits)
    test, flat = _added(fits[0], fits[1], fits[1]), fits[1].encoding.flat
    df = test.df, required(fits[1].covariance, "F test").df
    return Anova(per_target(test.f_statistic, flat=flat), per_target(test.p_value, flat=flat), df)


def chain_table(fits: list[Fitted]) -> pl.DataFrame:
    tests = [_added(smaller, larger, fits[-1]) for smaller, larger in pairwise(fits)]
    sse = np.array([fitted.estimate.line.residual**2 * fitted.estimate.mass.weight for fitted in fits])
    values = {"sum_sq": np.maximum(-np.diff(sse, axis=0), 0.0)}
    values |= {name: np.array([getattr(test, name) for test in tests]) for name in ("f_statistic", "p_value")}
    values = {"sse": sse} | {name: np.vstack([np.nan * sse[:1], column]) for name, column in values.items()}
    labels = {
        "model": [fitted.encoding.formula or listed(fitted.encoding.names) for fitted in fits],
        "df_resid": np.array([fitted.estimate.df_resid for fitted in fits]),
        "df": (None, *(test.df for test in tests)),
    }
    frame = as_frame(fits[-1].encoding, labels, values)
    return frame.insert_column(frame.columns.index("df"), frame.drop_in_place("sse"))


def _added(smaller: Fitted, larger: Fitted, largest: Fitted) -> FTest:
    """Classical tests take sigma from the largest fit, as R's do; robust or decayed ones are Wald's, in the larger."""
    without, within = (required(fitted.covariance, "F test") for fitted in (smaller, larger))
    for fitted in (smaller, larger):
        required(fitted.estimate.system, "sums of squares to compare")
    if smaller.sandwich and (larger.sandwich is None or larger.sandwich.kind != smaller.sandwich.kind):
        raise DataError(
            "anova uses the larger fit's errors, and the smaller has others. Give both the same se or cluster."
        )
    if smaller.sampling.faded != larger.sampling.faded:
        raise DataError("anova needs two fits with the same decay, and only one of these was updated with decay.")
    _require_same_rows(smaller.estimate, larger.estimate)
    added, noise = without.df_resid - within.df_resid, required(largest.covariance, "F test")
    with np.errstate(all="ignore"):
        gain = np.where(larger.estimate.description.perfect, np.nan, (without.residual / within.residual) ** 2 - 1)
    both = smaller.encoding, without.system, larger.encoding, within.system
    if added > 0 and (lacking := terms_lacking(*both)):
        raise DataError(
            f"anova needs the smaller model to be a special case of the larger, which lacks "
            f"{listed(list(dict.fromkeys(lacking)))}, or has other values for it. Add that to the larger, even if it "
            "is aliased there; or compare the two by AIC or cross_validate."
        )
    if added <= 0 or (gain < -ROUNDING_GAIN).any():
        raise DataError("anova needs the smaller fit first, and a larger one that has all its terms and more.")
    if larger.sandwich or larger.decay:
        return larger.f_test_of(within.f_along(*added_directions(*both), added), added)
    if largest.sandwich:
        raise DataError("In a chain of fits, all must have robust errors or none. Give them the same se or cluster.")
    with np.errstate(all="ignore"):
        f = np.maximum(gain, 0.0) * (within.residual / noise.residual) ** 2 * noise.df_resid / added
    return largest.f_test_of(f, added)


def _require_same_rows(first: Estimate, second: Estimate) -> None:
    """Fits keep no rows, but other rows would have another count, weight, or mean or size of the response."""
    (mean, size), (other_mean, other_size) = _response(first), _response(second)
    weights = first.mass.weight, second.mass.weight
    same = (
        first.mass.n == second.mass.n
        and mean.shape == other_mean.shape
        and np.isclose(*weights, rtol=SAME_ROWS, atol=0)
    )
    if not (same and (np.abs([mean - other_mean, size - other_size]) <= SAME_ROWS * size).all()):
        raise DataError(
            f"anova needs two fits of the same response on the same rows, with the same weights; these are on "
            f"different rows ({first.mass.n:,} and {second.mass.n:,}). Drop rows with missing values first, give "
            "both the same holdout and seed, and fit them again."
        )


def _response(estimate: Estimate) -> tuple[Array, Array]:
    mean = estimate.mass.mean[len(estimate.line.coef) :]
    return mean, np.hypot(estimate.spread, mean) if estimate.intercept else estimate.spread
