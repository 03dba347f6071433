"""`fit` and `cross_validate`: Spec, estimator, rows, Estimate, covariance, Fit."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from downslope.choosing import choose, require_plain
from downslope.design.arrays import array_dataset
from downslope.design.dataset import Dataset, Split
from downslope.design.split import Folds, ForwardFolds, Holdout
from downslope.errors import DataError, require_count, require_number, warn
from downslope.estimators.estimate import Estimate
from downslope.estimators.estimator import Estimator, Problem
from downslope.estimators.least_squares import penalty_folds
from downslope.inference.errors import with_errors
from downslope.inference.scores import Scores, score
from downslope.linalg.folds import FoldScores
from downslope.linalg.matrices import Array
from downslope.linalg.path import Path
from downslope.linalg.penalty import Scaled
from downslope.linalg.rows import NoRowsError, Rows
from downslope.options import documented, given
from downslope.results.fit import Fit, fitted_of
from downslope.results.fitted import Fitted, Sampling
from downslope.results.model import model_of, start_on
from downslope.results.paths import PenaltyPath
from downslope.results.tables import as_frame
from downslope.spec import Spec
from downslope.text import counted, listed

if TYPE_CHECKING:
    import polars as pl


def fit(X_or_formula: Any, y_or_data: Any = None, /, **options: Any) -> Fit:
    """Fit a line: `fit(X, y)` with arrays, or `fit("price ~ area + district", table)`.

    It minimises sum(w * residual^2) / sum(w) + l2 * |coef|^2 + l1 * sum(|coef|), unless `loss` is another.
    """
    spec = Spec.of(options)
    estimator = choose(spec, X_or_formula)
    return fit_dataset(spec, estimator, dataset_for(spec, X_or_formula, y_or_data))[0]


def fit_dataset(spec: Spec, estimator: Estimator, data: Dataset) -> tuple[Fit, Rows]:
    """The Fit, and the rows that it was fitted on."""
    holdout = _holdout(spec, data.rows.count)
    if holdout is not None:
        _require_shared_levels(spec, data)
    split = data.split(holdout)
    estimate, working = estimator.estimate_for_errors(problem_of(spec, split))
    estimate, robust = with_errors(
        estimate, working, split, "cluster" if spec.cluster is not None else spec.se, spec.lags
    )
    sampling = Sampling(data.weighted, spec.cluster is not None, holdout)
    encoding, effects = split.encoding, estimate.line.effects
    if effects and effects.singles and data.mark_singleton_levels:
        encoding = data.mark_singleton_levels(encoding, holdout, effects)
    result = Fit(Fitted(estimate, encoding, data.provenance, sampling, robust, _scores(estimate, split)))
    if estimate.failure is not None:
        _raise_failure(result, estimate)
    return result, fitted_of(result, "fit").in_fitted_levels(split.fitted)


def dataset_for(spec: Spec, X_or_formula: Any, y_or_data: Any) -> Dataset:
    if not isinstance(X_or_formula, str):
        return array_dataset(X_or_formula, y_or_data, spec.weights, spec.cluster)
    from downslope.design.learning import learn_table

    is_known = spec.chooses_penalty and spec.cluster is None and spec.holdout is None
    folds = penalty_folds(spec.seed) if is_known else None
    given = X_or_formula, y_or_data, spec.weights, spec.cluster
    return learn_table(*given, intercept=bool(spec.intercept), folds=folds).dataset


def _holdout(spec: Spec, count: int) -> Holdout | None:
    if spec.holdout is None:
        return None
    first_row = count - round(count * spec.holdout) if spec.split == "last" else None
    return Holdout(float(spec.holdout), int(spec.seed), first_row)


def _require_shared_levels(spec: Spec, data: Dataset) -> None:
    if spec.split == "random" and (
        factors := list(compress(data.encoding.roles().absorbed, data.encoding.nested_by_name(1)))
    ):
        raise DataError(
            f"Random splits keep each cluster whole, so no held-out row would have an effect for its {factors[0]}. "
            'Leave out cluster, or hold out the last rows with split="last".'
        )


def problem_of(spec: Spec, split: Split) -> Problem:
    intercept = bool(spec.intercept) and split.encoding.allows_intercept
    roles = split.encoding.roles()
    if not (split.fitted.width or intercept or roles.absorbed):
        raise DataError("There is nothing to fit: no columns and no intercept.")
    problem = Problem(split.fitted, intercept, split.held_out, split.encoding.alias_order(), roles=roles)
    if spec.bounds is not None or spec.exempt:
        from downslope.results.limits import limits_on

        return problem._replace(limits=limits_on(split.encoding, spec.bounds, spec.exempt))
    if spec.solver is None:
        return problem
    start = None if spec.solver.start is None else start_on(spec.solver.start, split.encoding, intercept=intercept)
    return problem._replace(start=start, as_model=partial(model_of, split.encoding))


def _scores(estimate: Estimate, split: Split) -> Scores | None:
    if split.held_out is None or estimate.failure is not None:
        return None
    scores = score(split.held_out, estimate.line, estimate.dependences, flat=split.encoding.flat)
    return replace(scores, skipped=scores.skipped + split.unseen)


def path(X_or_formula: Any, y_or_data: Any = None, /, l1: Any = None, **options: Any) -> PenaltyPath:
    """The lasso at many penalties: a list of them, or 100 Scaled ones falling from the least that keeps no column.

    `options` are `fit`'s intercept, weights, l2, exempt and bounds.
    """
    from downslope.linalg.lasso.costs import Limits, Watch
    from downslope.linalg.lasso.paths import Source, falling_penalties, solve_path

    spec, (penalties, scaled) = Spec.of(options), (None, True) if l1 is None else _listed_penalties(l1)
    refused = [name for name in given(spec) if name not in ("intercept", "weights", "l2", "exempt", "bounds", "seed")]
    if refused or isinstance(spec.l2, str):
        raise DataError(
            f"{listed(refused) or f'l2={spec.l2!r}'} cannot be used in a path. For errors, fit with l1='auto'."
        )
    require_plain(X_or_formula, "a path")
    data = dataset_for(spec, X_or_formula, y_or_data)
    problem, rows = problem_of(spec, data.split(None)), data.rows
    source = Source(rows, problem.intercept)
    bowl, limits = source.bowl(), problem.limits or Limits.none(rows.width)
    if penalties is None:
        penalties = falling_penalties(bowl, limits, spec.l2, source.last_share)
    with Watch(len(penalties) * rows.targets) as watch:
        lines = solve_path(bowl, limits, penalties, spec.l2, watch, source.make_refiner(), scaled=scaled)
    return PenaltyPath(Path("l1", penalties, scaled, *lines), data.encoding, 0.0, spec.l2)


def _listed_penalties(l1: Any) -> tuple[Array, bool]:
    """And whether they are Scaled."""
    penalties = list(l1) if isinstance(l1, Iterable) and not isinstance(l1, str) else [l1]
    for penalty in penalties:
        require_number("Each l1 of a path", penalty, zero=True)
    kinds = {isinstance(penalty, Scaled) for penalty in penalties if penalty}
    if not penalties:
        raise DataError("A path needs at least one l1. Leave it out for 100 of them.")
    if len(kinds) > 1:
        raise DataError("A path's penalties must be all Scaled or all plain numbers.")
    return np.array(penalties, np.float64), True in kinds


def cross_validate(X_or_formula: Any, y_or_data: Any = None, /, folds: int = 5, **options: Any) -> pl.DataFrame:
    """Score each fold on a fit to the others: fold, n, mse, rmse, r2. `options` are those of `fit`.

    After those, a Huber or quantile fit has its own `loss`.
    With `split="last"` the folds are stretches of rows in order, and each is scored on a fit to those before it.
    With several targets there is a row for each target and fold.
    """
    require_count("folds", folds, 2)
    spec = Spec.of(options)
    estimator = choose(spec, X_or_formula, "scores")
    return score_folds(spec, estimator, dataset_for(spec, X_or_formula, y_or_data), folds)


def score_folds(spec: Spec, estimator: Estimator, data: Dataset, count: int) -> pl.DataFrame:
    _require_shared_levels(spec, data)
    folds, encoding = _folds(spec, data, count), data.encoding
    quick = {} if encoding.learns_scales else estimator.fold_scores(problem_of(spec, data.split(None)), folds)
    scores = [quick.get(fold) or _refit(spec, estimator, data, folds.holdout(fold)) for fold in range(count)]
    n, mse, r2, skipped = (np.array(column) for column in list(zip(*scores))[:4])
    if skipped.any():
        warn(f"{counted(skipped.sum(), 'row')} skipped, which the fit to the other folds cannot estimate.")
    columns = {"mse": mse, "rmse": np.sqrt(mse), "r2": r2}
    if spec.loss != "squared":
        columns["loss"] = np.array(
            [own.mse if own.loss is None else own.loss for own in scores]
        )  # NaN for an empty fold
    return as_frame(encoding, {"fold": np.arange(count), "n": n}, columns)


def _folds(spec: Spec, data: Dataset, count: int) -> Folds | ForwardFolds:
    if spec.split == "last":
        data.rows.parts.require_fixed_order('split="last"')
        if count >= data.rows.count:
            raise DataError(f"With split='last', folds must be fewer than the {data.rows.count:,} rows.")
        return ForwardFolds(count, data.rows.count)
    if count > (units := next(iter(data.rows.clusters), data.rows.count)):
        raise DataError(
            f"folds must be at most the number of {'clusters' if data.rows.clusters else 'rows'}, {units:,}."
        )
    return Folds(count, spec.seed)


def _refit(spec: Spec, estimator: Estimator, data: Dataset, holdout: Holdout) -> FoldScores:
    try:
        split = data.split(holdout)
    except NoRowsError:  # a fold whose rows are all missing, weightless or of unseen levels
        return FoldScores(0, np.full(data.rows.targets, np.nan), np.full(data.rows.targets, np.nan))
    estimate = estimator.estimate(problem_of(spec, split))
    if (scores := _scores(estimate, split)) is None:
        _raise_failure(Fit(Fitted(estimate, split.encoding, data.provenance, Sampling(data.weighted))), estimate)
    loss = None if scores.loss is None else np.atleast_1d(scores.loss)
    return FoldScores(scores.n, np.atleast_1d(scores.mse), np.atleast_1d(scores.r2), scores.skipped, loss)


def _raise_failure(so_far: Fit, estimate: Estimate) -> NoReturn:
    assert estimate.failure is not None
    estimate.failure.fit, estimate.failure.history = so_far, so_far.history
    raise estimate.failure


def _show_options_in_help() -> None:
    data, options = inspect.signature(fit), inspect.signature(Spec).parameters.values()
    vars(fit)["__signature__"] = data.replace(parameters=[*list(data.parameters.values())[:-1], *options])
    fit.__doc__ = f"{fit.__doc__}{documented(Spec)}"


_show_options_in_help()
