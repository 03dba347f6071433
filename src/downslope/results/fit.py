"""Fit: a fitted Model, with its statistics. It holds no rows."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from downslope.descent.history import History
from downslope.errors import DataError
from downslope.estimators.estimate import Unavailable
from downslope.inference.checks import Finding, variance_inflation
from downslope.inference.scores import Scores
from downslope.linalg.losses import Huber, Quantile
from downslope.linalg.matrices import Array, PerTarget
from downslope.output import PathOrFile
from downslope.present import layouts
from downslope.results import intervals, tables
from downslope.results.facts import facts_of, notes_on
from downslope.results.fitted import Fitted
from downslope.results.model import Model
from downslope.results.named import Listed, Named, named
from downslope.results.paths import PenaltyPath

if TYPE_CHECKING:
    import polars as pl

    from downslope.results.hypotheses import Hypothesis


def _statistic(name: str, about: str) -> Any:
    return property(lambda fit: fit._per_target(fit._fitted.estimate.statistic(name)), doc=about)


class Fit(Model):
    """Made by `fit` and `load`. With several targets, each statistic is an array; NaN where it is undefined."""

    def __init__(self, fitted: Fitted) -> None:
        self._fitted, self._predictor = fitted, fitted.predictor

    def __repr__(self) -> str:
        return layouts.as_text(facts_of(self._fitted))

    def _repr_html_(self) -> str:
        return layouts.as_html(facts_of(self._fitted))

    rmse = _statistic("rmse", "The root mean squared error on the fitted rows.")
    sigma = _statistic("sigma", "The residuals' standard deviation, at a weight of 1.")
    r2 = _statistic("r2", "Uncentred, without an intercept.")
    within_r2 = _statistic("within_r2", "The share explained of what the absorbed effects leave.")
    adj_r2 = _statistic("adj_r2", "R2, adjusted for the number of parameters.")
    aic = _statistic("aic", "Akaike's criterion. As in R, sigma counts as a parameter.")
    bic = _statistic("bic", "Schwarz's criterion. As in R, sigma counts as a parameter.")

    @property
    def n(self) -> int:
        return self._fitted.estimate.mass.n

    @property
    def n_dropped(self) -> int:
        """Rows left out for a missing value, or as alone in an absorbed level."""
        return self._fitted.n_dropped

    @property
    def rank(self) -> int:
        """How many parameters were estimated, the intercept and absorbed effects included."""
        return self._fitted.estimate.rank

    @property
    def df_resid(self) -> int:
        return self._fitted.estimate.df_resid

    @property
    def l1(self) -> float:
        return self._fitted.estimate.l1

    @cached_property
    def path(self) -> PenaltyPath | None:
        """After "auto" or "1se": the line and the cross-validated error at each penalty."""
        path = self._fitted.estimate.path
        return None if isinstance(path, Unavailable) else PenaltyPath(path, self._fitted.encoding, self.l1, self.l2)

    @property
    def l2(self) -> float:
        return self._fitted.estimate.l2

    @property
    def loss(self) -> Huber | Quantile | str:
        own = self._fitted.estimate.line.loss
        return "squared" if own is None else own.loss

    @property
    def statistics(self) -> dict[str, PerTarget]:
        """All that apply to this fit, by name: for Huber's, scale and rows_down_weighted."""
        return {name: self._per_target(own) for name, own in self._fitted.estimate.description.statistics.items()}

    @property
    def converged(self) -> bool:
        return self._fitted.estimate.converged

    @property
    def holdout(self) -> Scores | None:
        """On the held-out rows."""
        return self._fitted.held_out

    @property
    def aliased(self) -> list[str]:
        """Columns that are combinations of earlier ones, and so have a coefficient of 0."""
        return self._fitted.aliased

    @property
    def notes(self) -> list[str]:
        """What the summary has to say beyond the numbers."""
        return notes_on(self._fitted)

    @cached_property
    def history(self) -> History | None:
        history = self._fitted.estimate.history
        if isinstance(history, Unavailable):
            return None
        return history.of_one_target() if self._fitted.encoding.flat else history

    @property
    def std_errors(self) -> Named:
        """In the order of `table()`, as an array; NaN where there is none."""
        return named(self._shaped(self._fitted.std_errors()).T, self._fitted.terms)

    @property
    def cov(self) -> Array:
        """The parameters' covariance, in the order of `table()`; one matrix for each target."""
        fitted, size = self._fitted, len(self._fitted.terms)
        if isinstance(fitted.covariance, Unavailable):
            cov = np.broadcast_to(np.nan, (len(fitted.encoding.targets), size, size))
        else:
            cov = fitted.covariance.matrix()
            cov[:, fitted.is_null] = cov[:, :, fitted.is_null] = np.nan
        return cov[0] if fitted.encoding.flat else cov

    @property
    def vif(self) -> Named:
        """Each column's variance inflation factor; NaN for an aliased column, and under a penalty."""
        system = self._fitted.estimate.system
        values = (
            np.full(len(self.names), np.nan)
            if isinstance(system, Unavailable) or self.l2
            else variance_inflation(system)
        )
        return named(values, self.names, Listed)

    @property
    def f_statistic(self) -> PerTarget:
        return self._per_target(self._fitted.overall_test().f_statistic)

    @property
    def f_pvalue(self) -> PerTarget:
        return self._per_target(self._fitted.overall_test().p_value)

    def table(self, level: float = 0.95) -> pl.DataFrame:
        """A row for each term: term, estimate, std_error, t, p_value, conf_low, conf_high."""
        return tables.coefficients(self._fitted, level)

    def term_tests(self) -> pl.DataFrame:
        """A Type II F test for each term with a category or a spline: term, df, f_statistic, p_value."""
        return tables.term_tests(self._fitted)

    def effects(self) -> pl.DataFrame:
        """A row for each absorbed level: factor, level, effect, n. The first level of each later factor has 0."""
        from downslope.results import panels

        return panels.effects_table(self._fitted)

    def instrument_tests(self) -> pl.DataFrame:
        """A first-stage F for each instrumented column, then Wu-Hausman and Sargan: test, statistic, df, p_value."""
        from downslope.results import panels

        return panels.instrument_table(self._fitted)

    def test(self, *claims: str) -> Hypothesis:
        """One F test of all the claims: `test("a + 2 * b = 1", "c = d")`.

        They use the names in `table()`, in backticks where odd. A term's name alone claims that all its
        coefficients are zero. The result has `f_statistic`, `p_value`, `df` and `table()`.
        """
        from downslope.results.hypotheses import hypothesis

        return hypothesis(self._fitted, claims)

    def means(
        self,
        name: Any,
        data: Any,
        by: Any = None,
        at: Any = None,
        level: float = 0.95,
        *,
        scale: str = "model",
        weights: Any = None,
        cluster: Any = None,
    ) -> pl.DataFrame:
        """The predicted mean at each level of a predictor, within each level of `by`; either may be a list.

        Other categories weigh equally, and numbers stand at their means in `data`, unless `at={"age": [30, 60]}`
        gives values. Columns: the keys, estimate, std_error, conf_low, conf_high.
        """
        from downslope.results import effects

        return effects.means(self._fitted, effects.Question(name, data, by, at, level, scale, weights, cluster))

    def pairs(
        self,
        name: Any,
        data: Any,
        by: Any = None,
        adjust: str = "tukey",
        *,
        at: Any = None,
        level: float = 0.95,
        scale: str = "model",
        weights: Any = None,
        cluster: Any = None,
    ) -> pl.DataFrame:
        """Each of `means` minus every earlier one; after a log, `scale="response"` gives their ratios.

        `adjust` is "tukey", "bonferroni", "holm" or "none", and holds for the pairs within each level of `by`.
        Columns: the keys of `by`, contrast, estimate, std_error, conf_low, conf_high, p_value.
        """
        from downslope.results import effects

        return effects.pairs(self._fitted, effects.Question(name, data, by, at, level, scale, weights, cluster), adjust)

    def slopes(
        self,
        name: Any,
        data: Any,
        by: Any = None,
        *,
        level: float = 0.95,
        scale: str = "model",
        weights: Any = None,
        cluster: Any = None,
    ) -> pl.DataFrame:
        """The prediction's derivative by a predictor, averaged over the rows, or over those of each value of `by`.

        For a category it is the average change from its baseline. Columns: the keys of `by`, term, for a category
        contrast, estimate, std_error, conf_low, conf_high, p_value.
        """
        from downslope.results import effects

        return effects.slopes(self._fitted, effects.Question(name, data, by, None, level, scale, weights, cluster))

    def interval(
        self, new: Any, kind: str = "prediction", level: float = 0.95, weights: Any = None, scale: str = "model"
    ) -> pl.DataFrame:
        """prediction, low and high for each row: for a new case ("prediction") or the mean ("confidence").

        After a weighted fit, a prediction interval needs the new rows' weights: a number, one for each
        row, or a column's name (by default, that of the fit's weights).
        """
        return intervals.intervals(self._fitted, new, kind, level, weights, scale)

    def influence(self, *data: Any, weights: Any = None, cluster: Any = None) -> pl.DataFrame:
        """For each fitted row: row, actual, predicted, residual, leverage, studentized, cooks_distance.

        Pass the data that was fitted, with its weights and clusters if those were arrays.
        """
        self._fitted.validate_no_decay("measures of influence")
        return tables.influence(self._fitted, self._fitted.rows_again(data, weights, cluster))

    def check(self, *data: Any, weights: Any = None, cluster: Any = None) -> list[Finding]:
        """What the residuals say is wrong with the model, each in a line with what to try; [] if nothing."""
        return self._fitted.check(self._fitted.rows_again(data, weights, cluster), are_own=False)

    def with_rows(self, *data: Any, weights: Any = None, decay: float = 1.0) -> Fit:
        """A new Fit: the exact one on the old rows and these, which may have new levels, or be none.

        `decay` multiplies the old rows' weights first. Standard errors and intervals allow for it.
        """
        from downslope.results.updating import with_rows

        return Fit(with_rows(self._fitted, data, weights, decay))

    def save(self, path: PathOrFile, predict_only: bool = False) -> None:
        """Write the model as JSON, to a path or an open file, for `load`. It holds no rows.

        With `predict_only` it is far smaller, and has no errors, intervals or updates.
        """
        from downslope.results.storage.files import write_model

        write_model(self._fitted, path, predict_only=predict_only)


def fitted_of(fit: object, needed_by: str) -> Fitted:
    """For the rest of the package."""
    if not isinstance(fit, Fit):
        raise DataError(f"{needed_by} needs a Fit, from ds.fit; got {type(fit).__name__}.")
    return fit._fitted
