"""Fitted: the frozen parts of a fit, put together once. A Fit is its public face."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from downslope.design.dataset import Encoding, Provenance
from downslope.design.split import Holdout
from downslope.errors import DataError
from downslope.estimators.estimate import Curvature, Estimate, Unavailable, required
from downslope.estimators.estimator import Problem
from downslope.estimators.least_squares import LeastSquares
from downslope.inference.checks import Finding, findings
from downslope.inference.covariance import Covariance, FTest, f_tail
from downslope.inference.decay import build_decay_covariance
from downslope.inference.robust import Sandwich
from downslope.inference.scores import Scores
from downslope.linalg.dependence import dependences_of
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Rows
from downslope.linalg.updates import DecayMoments
from downslope.results.identification import find_unidentified
from downslope.results.predictor import Predictor
from downslope.structs import Frozen
from downslope.text import with_intercept

ONLY_PREDICTS = Unavailable("it was saved with predict_only")


class Sampling(NamedTuple):
    """What it takes to find the fitted rows again, in the same data."""

    weighted: bool = False
    clustered: bool = False
    holdout: Holdout | None = None
    faded: bool = False  # whether an update has multiplied some rows' weights


class Fitted(Frozen, eq=False):
    estimate: Estimate
    encoding: Encoding
    provenance: Provenance
    sampling: Sampling
    sandwich: Sandwich | None = None  # None for classical errors
    held_out: Scores | None = None
    decay: DecayMoments | None = None  # after decay, unless the fit can have no standard errors

    @property
    def predictor(self) -> Predictor:
        return Predictor(self.encoding, self.estimate.line, self.estimate.dependences)

    @cached_property
    def covariance(self) -> Covariance | Unavailable:
        curvature = self.estimate.curvature
        if isinstance(curvature, Unavailable):
            return curvature
        if self.decay is not None:
            return build_decay_covariance(self.estimate, self.decay)
        return Covariance(curvature.system, curvature.residual, self.estimate.df_resid, self.sandwich)

    @property
    def terms(self) -> list[str]:
        """The parameters' names, the intercept first."""
        return with_intercept(self.encoding.names) if self.estimate.intercept else self.encoding.names

    @property
    def aliased(self) -> list[str]:
        return list(compress(self.encoding.names, self.estimate.aliased))

    @property
    def method(self) -> str:
        label = self.estimate.description.label
        return f"weighted {label}" if self.sampling.weighted else label

    @cached_property
    def is_unidentified(self) -> Array:
        """For each term, whether it is not aliased itself, but depends on an arbitrary choice of aliased column."""
        return find_unidentified(self.estimate, self.encoding)

    @cached_property
    def is_null(self) -> Array:
        """For each term, whether it is aliased or unidentified."""
        flags = self.is_unidentified.copy()
        flags[int(self.estimate.intercept) :] |= self.estimate.aliased
        return flags

    def std_errors(self) -> Array:
        """(terms, targets); NaN where there is none."""
        if isinstance(self.covariance, Unavailable):
            return np.full((len(self.terms), len(self.encoding.targets)), np.nan)
        errors = self.covariance.errors(self.covariance.directions)
        errors[self.is_null] = np.nan
        return errors

    def f_test(self, columns: Sequence[int], relatives: Sequence[int] = ()) -> FTest:
        """For what these columns add to all but their relatives."""
        if isinstance(self.covariance, Unavailable):
            none = np.full(len(self.encoding.targets), np.nan)
            return FTest(none, 0, none, none)
        basis, count = self.covariance.term_basis(columns, relatives)
        effects = basis.T @ self.covariance.system.white_coef
        with np.errstate(over="ignore"):
            explained = (effects[len(effects) - count :] ** 2).sum(axis=0) * self.estimate.mass.weight
        test = self.f_test_of(self.covariance.f_along(basis, effects, count), count)
        return test._replace(sum_sq=explained) if self.estimate.system else test

    def f_test_of(self, f: Array, count: int) -> FTest:
        f = np.where(self.estimate.description.perfect, np.nan, f)
        return FTest(f, count, f_tail(f, count, required(self.covariance, "tests").df), np.full(len(f), np.nan))

    def overall_test(self) -> FTest:
        return self.f_test(range(len(self.estimate.aliased)))

    def rows_again(self, data: tuple[Any, ...], weights: Any = None, cluster: Any = None) -> Rows:
        """The data's rows as the fit saw them: weighted, and without those held out."""
        holdout = self.sampling.holdout
        by_cluster = holdout is not None and holdout.first_row is None and self.sampling.clustered
        cluster = _again("cluster", cluster, self.encoding.cluster or None) if by_cluster else None
        encoding = self.encoding
        for name in encoding.instrument_inputs():  # a row without one was not fitted
            encoding = encoding.with_column(name)
        rows = encoding.labelled(data, self.weights_again(weights), cluster, skip_unseen=holdout is not None).rows
        if holdout is not None and not by_cluster:
            rows.parts.require_fixed_order("telling which were held out")
        return self.in_fitted_levels(rows if holdout is None else rows.where(holdout.fitted))

    def in_fitted_levels(self, rows: Rows) -> Rows:
        effects = self.estimate.line.effects
        return rows.where(effects.were_fitted) if effects and effects.singles else rows

    @property
    def n_dropped(self) -> int:
        effects = self.estimate.line.effects
        return self.provenance.n_dropped + (effects.singles if effects else 0)

    @cached_property
    def references(self) -> Array:
        """Flags for the columns that the user chose to set aside beside absorbed effects, as in an event study."""
        aliased = self.estimate.aliased
        return np.logical_and(aliased, self.encoding.reference_flags() if self.estimate.line.effects else False)

    def with_references_at_zero(self) -> Estimate:
        """For claims, whose truth then does not depend on a choice of ours."""
        if not (self.references.any() and isinstance(curvature := self.estimate.curvature, Curvature)):
            return self.estimate
        return replace(self.estimate, dependences=dependences_of(curvature.system, pinned=self.references))

    def require_no_effects(self, what: str) -> None:
        if self.estimate.line.effects:
            raise DataError(
                f"A fit with absorbed effects has no {what}, since the effects have no errors. Use pairs or slopes on "
                "the model's scale, or write the factors as C(...) terms."
            )

    def validate_no_decay(self, what: str) -> None:
        if self.sampling.faded:
            raise DataError(
                f"A fit after decay has no {what}, since it does not record each row's decay factor. Use check or "
                "residuals, or fit the rows again without decay."
            )

    def weights_again(self, given: Any) -> Any:
        return _again("weights", given, self.encoding.weights) if self.sampling.weighted else given

    def check(self, rows: Rows, *, are_own: bool) -> list[Finding]:
        """The checks judge the model's form, so they look at its exact, unpenalised least squares fit to these rows."""
        exact = self.estimate
        required(exact.system, "checks")
        is_least_squares = exact.mergeable and not (exact.l2 or exact.history)
        if not (are_own and is_least_squares):
            exact = LeastSquares().estimate(Problem(rows, exact.intercept, None, self.encoding.alias_order()))
        se = self.sandwich.kind if self.sandwich else "classical"
        return findings(exact, self.encoding, rows, se, penalised=bool(self.estimate.l2))


def _again(option: str, given: Any, column: object) -> Any:
    if given is None and column is None:
        raise DataError(f"The fit was given {option} as an array, and keeps no rows. Pass {option}=... here too.")
    return column if given is None else given
