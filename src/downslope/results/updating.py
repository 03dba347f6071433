"""A fit with more rows, from its factor and theirs."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from downslope.design.dataset import UNKNOWN, Encoding
from downslope.errors import DataError, require_number
from downslope.estimators.estimate import Unavailable
from downslope.estimators.least_squares import on_factor
from downslope.inference.decay import apply_decay
from downslope.linalg.exact import solve_exactly
from downslope.linalg.factor import Factor
from downslope.linalg.lasso.costs import Limits
from downslope.linalg.rows import NoRowsError
from downslope.linalg.updates import MIN_DECAY, DecayMoments, faded, limit_decay, merge_factors, tidied
from downslope.results.fitted import Fitted
from downslope.text import counted, listed


def with_rows(fitted: Fitted, data: tuple[Any, ...], weights: Any, decay: float) -> Fitted:
    require_number("decay", decay)
    if decay > 1:
        raise DataError(f"decay multiplies the old rows' weights, and must be above 0 and at most 1; got {decay!r}.")
    factor, moments = _decay_old_rows(fitted, decay)
    encoding, source = fitted.encoding, UNKNOWN
    sampling = fitted.sampling._replace(clustered=False, faded=fitted.sampling.faded or decay < 1)
    try:
        added, recoding = encoding.with_more(data, fitted.weights_again(weights))
        encoding, source = added.encoding, added.provenance
        added_factor = solve_exactly(added.rows, intercept=factor.intercept).system.factor
    except NoRowsError:  # a period without rows still decays the old ones
        if decay < 1 and source.n_dropped:
            raise DataError(
                f"The update has no usable row: {counted(source.n_dropped, 'row')} dropped for missing values, in "
                f"{listed(list(source.missing))}. Correct the input; or, to apply decay={decay!r} without new rows, "
                "give a table with no rows."
            ) from None
    else:
        may_be_recoded = np.array([inputs is None for inputs in encoding.sources()], dtype=bool)
        moments = moments and moments.add_rows(added_factor, recoding)
        factor = tidied(merge_factors(factor, added_factor, recoding), may_be_recoded, moments)
        sampling = sampling._replace(weighted=added.weighted)
    l2, selection = fitted.estimate.l2, fitted.estimate.selection
    if selection is None:
        estimate = on_factor(factor, l2, encoding.alias_order())
    else:
        from downslope.estimators.lasso import lasso_on_factor

        selection = selection._replace(limits=_limits_on(encoding, fitted.encoding, selection.limits))
        estimate = lasso_on_factor(factor, selection, l2, encoding.alias_order())
    estimate = apply_decay(estimate, moments) if sampling.faded else estimate
    return Fitted(estimate, encoding, fitted.provenance.with_rows(source), sampling, decay=moments)


def _decay_old_rows(fitted: Fitted, decay: float) -> tuple[Factor, DecayMoments | None]:
    factor, moments = _mergeable(fitted), fitted.decay
    if decay == 1:
        return factor, moments
    if not (fitted.sampling.faded or fitted.estimate.l1 or fitted.estimate.l2):  # a penalized fit has no inference
        moments = DecayMoments.from_factor(factor)
    decay = limit_decay(factor, max(decay, MIN_DECAY / (moments.latest if moments else 1.0)))
    return faded(factor, decay), moments and replace(moments, latest=moments.latest * decay)


def _mergeable(fitted: Fitted) -> Factor:
    factor = fitted.estimate.mergeable
    if fitted.sampling.holdout:
        factor = Unavailable("a holdout, since the new rows would change the split")
    elif fitted.encoding.has_lags:
        factor = Unavailable("lead, lag or diff, which need the last of the old rows")
    elif fitted.sandwich and factor:
        factor = Unavailable("robust or clustered errors (se, cluster), which need the old rows")
    if isinstance(factor, Unavailable):
        raise DataError(f"with_rows cannot follow {factor.reason}. Fit again on all the rows.")
    return factor


def _limits_on(encoding: Encoding, old: Encoding, limits: Limits) -> Limits:
    """A new level's column has the bounds and the exemption that all of its term had."""
    if encoding.names == old.names:
        return limits
    found, places = Limits.none(len(encoding.names)), dict(zip(old.names, range(len(old.names))))
    for before, now in zip(old.term_columns(), encoding.term_columns()):
        for own, given in zip(found, limits):
            if len(shared := np.unique(given[before.columns] if before.columns else given)) == 1:
                own[now.columns] = shared[0]
            for column in now.columns:
                own[column] = given[places[name]] if (name := encoding.names[column]) in places else own[column]
    return found
