"""The joint test of some claims about a fit's coefficients."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from downslope.estimators.estimate import required
from downslope.inference.claims import Claim, ClaimError, parse_claims
from downslope.inference.combinations import Combinations, Measured, estimable, measure
from downslope.inference.covariance import FTest
from downslope.inference.scores import per_target
from downslope.linalg.matrices import Array, PerTarget, column_norms, or_one
from downslope.present import listings
from downslope.present.summary import f_text
from downslope.results.fitted import Fitted
from downslope.results.selection import names_of
from downslope.results.tables import as_frame, tested
from downslope.text import listed, printable, quoted

if TYPE_CHECKING:
    import polars as pl

MOST_CLAIMS = 10_000
REPEATED = 1e-10  # of a claim: with no more than this left by the earlier ones, it follows from them


@dataclass(frozen=True, repr=False, eq=False)
class Hypothesis:
    """Made by `Fit.test`. With several targets, the statistic and its p-value are arrays."""

    _fitted: Fitted
    _claims: list[str]
    _differences: Measured
    _test: FTest

    @property
    def f_statistic(self) -> PerTarget:
        return per_target(self._test.f_statistic, flat=self._fitted.encoding.flat)

    @property
    def p_value(self) -> PerTarget:
        return per_target(self._test.p_value, flat=self._fitted.encoding.flat)

    @property
    def df(self) -> tuple[int, int]:
        """The number of independent claims, and the fit's own degrees of freedom."""
        return self._test.df, required(self._fitted.covariance, "tests").df

    def table(self, level: float = 0.95) -> pl.DataFrame:
        """Each claim by itself, as its left side minus its right: claim, then the columns of `Fit.table`."""
        return as_frame(self._fitted.encoding, {"claim": self._claims}, tested(self._fitted, self._differences, level))

    def __repr__(self) -> str:
        encoding, lines = self._fitted.encoding, [listings.as_text(self.table())]
        for target, name in enumerate(encoding.targets):
            verdict = f_text(self._test, self.df[1], target) or "no test, since the fit's errors cannot tell"
            lines.append(f"Together{'' if encoding.flat else f', for {printable(name)}'}: {verdict}")
        return "\n".join(lines)


def hypothesis(fitted: Fitted, texts: tuple[Any, ...]) -> Hypothesis:
    covariance, claims = required(fitted.covariance, "tests"), _claims(fitted, texts)
    weights, values = np.array([claim.weights for claim in claims]), np.array([claim.value for claim in claims])
    combinations = Combinations(weights[:, 1:], weights[:, 0])
    estimates, errors = measure(combinations, estimate := fitted.with_references_at_zero(), covariance)
    differences = Measured(estimates - values[:, None], errors)
    if all(claim.term for claim in claims):  # as far as the data can tell, which with an empty cell is not all
        test = fitted.f_test(sorted({column for claim in claims if claim.term for column in claim.term.columns}))
        if not test.df:
            raise _not_estimable(fitted, claims[0])
    else:
        if not (known := estimable(combinations, estimate)).all():
            raise _not_estimable(fitted, claims[int(known.argmin())])
        own = _independent(claims, weights[:, np.append(True, ~fitted.estimate.aliased)], values)
        f = covariance.joint_f(covariance.directions_of(*combinations.take(own)), differences.estimate[own])
        test = fitted.f_test_of(f, len(own))
    return Hypothesis(fitted, [claim.text for claim in claims], differences, test)


def _claims(fitted: Fitted, texts: tuple[Any, ...]) -> list[Claim]:
    names = names_of(fitted)
    claims: list[Claim] = []
    for text in texts[0] if len(texts) == 1 and isinstance(texts[0], list | tuple) else texts:
        if len(claims := claims + parse_claims(text, names)) > MOST_CLAIMS:
            raise ClaimError(f"There are over {MOST_CLAIMS:,} claims, which is the limit.")
    if not claims:
        raise ClaimError('test needs at least one claim, such as "a + 2 * b = 1".')
    return claims


def _not_estimable(fitted: Fitted, claim: Claim) -> ClaimError:
    return ClaimError(
        f"The claim {quoted(claim.text)} is not estimable: its truth depends on which column is set aside as aliased "
        f"({listed(fitted.aliased)}). Make a claim that holds either way, or fit without that column."
    )


def _independent(claims: list[Claim], weights: Array, values: Array) -> list[int]:
    """Those that do not follow from earlier ones."""
    weights = weights / or_one(column_norms(weights))
    sizes = or_one(column_norms(weights.T))
    rows, values = weights / sizes[:, None], values / sizes
    kept: list[int] = []
    basis, implied = np.zeros((min(rows.shape), rows.shape[1])), np.zeros(min(rows.shape))
    for number, (row, value) in enumerate(zip(rows, values)):
        shares = basis[: len(kept)] @ row
        row, gap = row - shares @ basis[: len(kept)], value - shares @ implied[: len(kept)]
        if (left := np.linalg.norm(row)) > REPEATED and len(kept) < len(basis):
            basis[len(kept)], implied[len(kept)] = row / left, gap / left
            kept.append(number)
        elif abs(gap) > REPEATED * (abs(value) + np.abs(implied).max()):
            raise ClaimError(f"The claim {quoted(claims[number].text)} contradicts those before it. Leave one out.")
    return kept
