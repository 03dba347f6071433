"""`fit_by` and `rolling`: many fits of one model, to groups of rows and to windows of them."""

from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.choosing import choose, require_plain
from downslope.design.arrays import array_dataset
from downslope.design.dataset import Dataset
from downslope.design.fitted_levels import LevelCodes
from downslope.design.formula_encoding import FormulaEncoding
from downslope.design.groups import NO_ROWS, Grouping, collect_group_levels, dataset_of, without_keys
from downslope.design.learning import Learnt, learn_table
from downslope.errors import DataError, DownslopeError, FormulaError, require_count, warn
from downslope.estimators.estimator import Estimator
from downslope.estimators.least_squares import LeastSquares
from downslope.fitting import fit_dataset, problem_of
from downslope.linalg.stack import penalised
from downslope.options import WINDOW, given
from downslope.progress import Progress
from downslope.results.fit import fitted_of
from downslope.results.fitted import Fitted
from downslope.results.groups.fits import GroupFits
from downslope.results.groups.members import Grouped, beside, keys_of
from downslope.results.groups.separate import separately
from downslope.results.groups.stacked import Stacked
from downslope.results.tables import as_frame
from downslope.spec import Spec
from downslope.text import counted, listed, with_intercept

ALL_AT_ONCE = frozenset({"intercept", "weights", "l2", "seed"})
WIDEST_STACK = 100  # columns; beyond it, BLAS on each group's rows is quicker


def fit_by(formula: str, data: Any, /, by: Any, **options: Any) -> GroupFits:
    """Fit the formula to each group of a table's rows: `fit_by("sales ~ price", table, by="store")`.

    `by` is a column, a call such as "year(day)", or a list of those. `options` are those of `fit`, and each result
    is what `fit` gives on that group's rows, with the whole table's levels. Least squares and ridge take all the
    groups at once. Anything else goes group by group, with the table in memory.
    """
    spec = Spec.of(options)
    if not isinstance(formula, str):
        raise DataError('fit_by takes a formula and a table, as in fit_by("y ~ x", table, by="store").')
    estimator, keys = choose(spec, formula), _names(by)
    learnt = learn_table(formula, data, spec.weights, spec.cluster, intercept=bool(spec.intercept), by=keys)
    problem, encoding = problem_of(spec, learnt.dataset.split(None)), learnt.encoding
    is_plain = isinstance(estimator, LeastSquares) and ALL_AT_ONCE.issuperset(given(spec)) and not spec.chooses_penalty
    if is_plain and not (encoding.learns_scales or problem.alias_order or len(encoding.names) > WIDEST_STACK):
        return GroupFits(_all_at_once(spec, learnt))
    return GroupFits(_one_by_one(spec, estimator, learnt))


def _names(by: Any) -> list[str]:
    names = list(by) if isinstance(by, list | tuple) else [by]
    if not (names and all(isinstance(name, str) for name in names)):
        raise DataError(f"by takes the name of a column, or a list of names; got {type(by).__name__}.")
    return names


def _all_at_once(spec: Spec, learnt: Learnt) -> Grouped:
    from downslope.linalg.by_group import fit_stack

    data, encoding = learnt.dataset, learnt.encoding
    stack = fit_stack(data.rows, len(encoding.design.by_index or ()), intercept=encoding.allows_intercept)
    l2: Any = spec.l2
    stack = penalised(stack, l2, intercept=encoding.allows_intercept) if l2 else stack
    missing = Grouping.of(learnt).missing() if data.provenance.n_dropped else {}
    return Grouped(encoding, data.provenance, Stacked(stack, without_keys(encoding), missing, l2, data.weighted))


def _one_by_one(spec: Spec, estimator: Estimator, learnt: Learnt) -> Grouped:
    learnt.dataset.rows.require_finite()  # a bad value is reported with its place, and not as a group without a fit
    if spec.holdout is not None or spec.chooses_penalty or spec.se == "hac" or spec.solver is not None:
        learnt.batches.require_fixed_order("a fit with these options")
    plain, count = without_keys(learnt.encoding), len(learnt.encoding.design.by_index or ())
    members: list[Fitted | str] = [NO_ROWS] * count
    unfitted, errors, fitted_levels = {}, [], LevelCodes()
    level_count = sum(len(levels.values) for levels in plain.design.levels.values())
    with Progress("Fitting groups") as progress:
        for group, batch, row_filter in Grouping.of(learnt).each():
            try:
                data = dataset_of(plain, batch, row_filter)
                members[group] = fitted = fitted_of(fit_dataset(spec, estimator, data)[0], "fit_by")
                if len(fitted_levels) < level_count:
                    fitted_levels |= collect_group_levels(
                        FormulaEncoding.of(fitted.encoding).design,
                        batch,
                        row_filter,
                        fitted.sampling.holdout,
                        fitted.estimate.line.effects,
                    )
            except DownslopeError as error:
                usable = row_filter(batch)
                members[group], unfitted[group] = (
                    str(error) if len(usable) else NO_ROWS,
                    (len(usable), usable.incomplete),
                )
                errors += [error] if len(usable) else []
            if progress.due():
                progress.show(group / count, f"{group:,} of {count:,}")
    if len(unfitted) == count:
        raise errors[0]
    if errors:
        warn(f"No fit for {counted(len(errors), 'group')}, as statistics() notes. For the first: {errors[0]}")
    encoding = learnt.encoding
    if len(fitted_levels) < level_count:
        encoding = encoding.mark_unfitted_levels(fitted_levels)
        members = [
            own if isinstance(own, str) else replace(own, encoding=own.encoding.mark_unfitted_levels(fitted_levels))
            for own in members
        ]
    return separately(encoding, learnt.dataset.provenance, members, unfitted)


def rolling(
    X_or_formula: Any,
    y_or_data: Any = None,
    /,
    window: int | None = WINDOW,
    min_rows: int | None = None,
    by: Any = None,
    **options: Any,
) -> pl.DataFrame:
    """For each row, least squares on the `window` rows that end at it; with `window=None`, on all the rows so far.

    The columns are n, each term, se_ and each term, and r2. Rows with a missing value stay in their windows, but
    are not fitted or counted in n. A row is null until its window is full, or with `min_rows`, while n is under
    that. With `by`, as in `fit_by`, a window holds only its own group's rows, and the keys come first.
    `options` are `fit`'s intercept and weights.
    """
    from downslope.linalg.windows import Windows, fit_windows

    spec = Spec.of(options)
    _refuse_for_rolling(spec, X_or_formula, window, min_rows, by)
    groups, keys = None, []
    if isinstance(X_or_formula, str):
        names = [] if by is None else _names(by)
        learnt = learn_table(X_or_formula, y_or_data, spec.weights, None, intercept=bool(spec.intercept), by=names)
        _refuse_bases(learnt)
        data = learnt.dataset
        if names:
            groups = Grouping.of(learnt).groups_by_row()
            places = pl.Series(np.tile(groups, data.rows.targets)).cast(pl.UInt32, strict=False)
            keys = [key.gather(places) for key in keys_of(learnt.encoding)]
    else:
        data = array_dataset(X_or_formula, y_or_data, spec.weights, None)
    problem = problem_of(spec, data.split(None))
    least = data.rows.width + problem.intercept if window is None and min_rows is None else min_rows
    found = fit_windows(data.rows, Windows(window, least, groups), problem.alias_order, intercept=problem.intercept)
    table = beside(keys, _windows_table(data, *found, intercept=problem.intercept))
    if window is not None and min_rows is None and np.isnan(found[0]).all():
        warn(f"No window of {window:,} rows is ever full, so nothing was fitted. Give a shorter window, or min_rows.")
    return table


def _refuse_for_rolling(spec: Spec, X_or_formula: Any, window: Any, min_rows: Any, by: Any) -> None:
    if refused := [name for name in given(spec) if name not in ("intercept", "weights")]:
        raise DataError(f"{listed(refused)} cannot be used in rolling, which is least squares with classical errors.")
    require_plain(X_or_formula, "rolling")
    for name, count in (("window", window), ("min_rows", min_rows)):
        if count is not None:
            require_count(name, count, 1)
    if window is not None and min_rows is not None and min_rows > window:
        raise DataError(f"min_rows is {min_rows:,}, but a window has only {window:,} rows. Give at most that.")
    if by is not None and not isinstance(X_or_formula, str):
        raise DataError('by names a column, which needs a formula: rolling("y ~ x", table, by="store").')


def _refuse_bases(learnt: Learnt) -> None:
    for label in learnt.encoding.design.learnt:
        raise FormulaError(
            f"{label} cannot be used in rolling, since it would learn from rows outside the window. Write the term "
            "with fixed numbers, as in I((x - 5) / 2) or poly(x, 2, raw=True)."
        )


def _windows_table(data: Dataset, n: Any, estimates: Any, errors: Any, r2: Any, *, intercept: bool) -> pl.DataFrame:
    terms = with_intercept(data.encoding.names)
    taken = {"n", "r2", *(() if data.encoding.flat else ["target"]), *(f"se_{name}" for name in terms)}
    names = [f"`{name}`" if name in taken else name for name in terms]
    places = range(0 if intercept else 1, len(names))
    values = {names[k]: estimates[:, k].T for k in places} | {f"se_{names[k]}": errors[:, k].T for k in places}
    counts = pl.Series(n, nan_to_null=True).cast(pl.Int64)
    return as_frame(data.encoding, {"n": counts}, values | {"r2": r2.T})
