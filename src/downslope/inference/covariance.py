"""Covariance: errors and Wald tests for any combinations of the parameters, classical or robust."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from downslope.inference.robust import Sandwich
from downslope.linalg.dependence import NEGLIGIBLE, clear_combinations
from downslope.linalg.matrices import Array, column_norms, or_one
from downslope.linalg.system import System
from downslope.structs import Frozen

BLIND = 1e-7  # the least part of a direction along a row of leverage 1 that is more than rounding
SUM_ROUNDING = 1e-13  # of the largest variance, in any other that is computed beside it
LINE_ROUNDING = 1e-13  # of the fitted values' spread, in the residuals


class FTest(NamedTuple):
    """By target. NaN where there is no test."""

    f_statistic: Array
    df: int  # the numerator's
    p_value: Array
    sum_sq: Array  # what the tested directions explain, where that is known


class Covariance(Frozen, eq=False):
    """Any estimate is a direction in whitened coordinates, times the whitened parameters.

    Their classical covariance is a multiple of the identity, so no large terms are left to cancel.
    """

    system: System
    residual: Array  # root mean square, by target
    df_resid: int
    sandwich: Sandwich | None

    @property
    def df(self) -> int:
        """For t, and the denominator of F."""
        return self.sandwich.count - 1 if self.sandwich and self.sandwich.kind == "cluster" else self.df_resid

    @cached_property
    def directions(self) -> Array:
        return self.system.directions()

    @cached_property
    def row_whitening(self) -> Array:
        """The matrix that turns a tile of rows without targets into their predictions' directions."""
        return self.system.whitening()[:, [*range(len(self.system.kept)), -1]]

    def errors(self, directions: Array) -> Array:
        """The standard error of each direction's estimate: (directions, targets)."""
        lengths = column_norms(directions)
        if self.sandwich is None:
            return lengths[:, None] * (self.residual / self.df_resid**0.5)
        units = directions / or_one(lengths)
        variances = np.einsum("tij,ij->jt", self.sandwich.cov @ units, units)
        variances[self._blind(units)] = np.nan
        return np.sqrt(np.where(variances > self._rounding, variances, np.nan)) * lengths[:, None] * self.residual

    @cached_property
    @np.errstate(all="ignore")
    def _rounding(self) -> Array:
        """By target, the robust variance that rounding alone gives, as where each cluster has its own parameter."""
        assert self.sandwich is not None
        largest = np.abs(self.sandwich.cov.diagonal(axis1=1, axis2=2)).max(axis=1, initial=1 / self.df_resid)
        line_error = LINE_ROUNDING * column_norms(self.system.white_coef) / self.residual
        return SUM_ROUNDING * largest + line_error**2

    def _blind(self, units: Array) -> Array:
        assert self.sandwich is not None
        return np.any(np.abs(self.sandwich.blind @ units) > BLIND, axis=0)

    @np.errstate(over="ignore")
    def matrix(self) -> Array:
        """(targets, parameters, parameters)"""
        cov = self._compute_matrix(self.directions * self.residual[:, None, None])
        is_null = ~self.directions.any(axis=0) | np.isnan(self.errors(self.directions)).T
        cov[is_null[:, :, None] | is_null[:, None, :]] = np.nan
        return cov

    def _compute_matrix(self, scaled_directions: Array) -> Array:
        if self.sandwich is None:
            return scaled_directions.mT @ (scaled_directions / self.df_resid)
        return scaled_directions.mT @ (self.sandwich.cov @ scaled_directions)

    def directions_of(self, columns: Array, level: Array) -> Array:
        """For the combinations `columns @ coef + level * intercept`."""
        whitener, factor = self.system.whitener, self.system.factor
        if not factor.intercept:
            return (columns @ whitener).T
        return np.vstack([((columns - np.outer(level, factor.centre[: len(whitener)])) @ whitener).T, level])

    def term_basis(self, columns: Sequence[int], relatives: Sequence[int] = ()) -> tuple[Array, int]:
        """Orthonormal directions for these columns and their relatives, of which the last few are the columns' own."""
        basis = self._claims([*columns, *relatives])
        if not relatives:
            return basis, basis.shape[1]
        others = self._claims(relatives)  # turn it, so that the claims about the relatives come first
        return basis @ np.linalg.qr(basis.T @ others, mode="complete")[0], basis.shape[1] - others.shape[1]

    def joint_f(self, directions: Array, differences: Array) -> Array:
        """F for the claim that independent combinations, whose estimates are `differences`, are all zero."""
        lengths = column_norms(directions)
        basis, triangle = np.linalg.qr(directions / lengths)
        return self.f_along(basis, np.linalg.solve(triangle.T, differences / lengths[:, None]), len(lengths))

    @np.errstate(divide="ignore", invalid="ignore")
    def f_along(self, basis: Array, effects: Array, count: int) -> Array:
        """F for the last `count` of some orthonormal directions, given the others; NaN where there is none."""
        unknown, effects = np.full(len(self.residual), np.nan), effects / self.residual
        if not count or (basis.shape[1] > self.df and self.df != self.df_resid):
            return unknown
        if self.sandwich is None:
            return (effects[-count:] ** 2).sum(axis=0) * self.df_resid / count
        basis = np.pad(basis, ((0, self.sandwich.cov.shape[1] - len(basis)), (0, 0)))  # for the intercept
        if self._blind(basis).any():
            return unknown
        cov = basis.T @ self.sandwich.cov @ basis
        known = np.linalg.eigvalsh(cov)[:, 0] > self._rounding
        # Each of these is what an effect adds to those before it, in its own standard errors.
        scores = np.linalg.solve(np.linalg.cholesky(cov[known]), effects.T[known, :, None])
        unknown[known] = (scores[:, -count:, 0] ** 2).mean(axis=1)
        return unknown

    def _claims(self, columns: Sequence[int]) -> Array:
        """Orthonormal directions, for all that the data can tell about these columns and no others."""
        system, inside = self.system, np.zeros(len(self.system.kept), dtype=bool)
        inside[list(columns)] = True
        if inside.all():
            return np.eye(len(system.white_coef))
        tested, outside = inside & system.kept, ~inside[~system.kept]
        directions = system.whitener[tested].T * system.scale[tested]
        if outside.any() and tested.any():  # a kept column's coefficient also stands for the aliased ones made of it
            shares = clear_combinations(system)[inside[system.kept]][:, outside] * system.scale[tested, None]
            vectors, values, _ = np.linalg.svd(shares / or_one(column_norms(shares)))
            directions = directions @ vectors[:, np.count_nonzero(values > NEGLIGIBLE) :]
        return np.linalg.qr(directions)[0]


def t_tail(t: Array, df: float | Array) -> Array:
    """Two-sided."""
    from scipy.special import stdtr

    return 2 * stdtr(df, -np.abs(t))


def t_quantile(level: float, df: float | Array) -> Any:
    from scipy.special import stdtrit

    if not isinstance(df, np.ndarray):
        return -float(stdtrit(df, (1 - level) / 2))
    distinct, places = np.unique(df, return_inverse=True)
    return -stdtrit(distinct, (1 - level) / 2)[places]


def f_tail(f: Array, count: int | Array, df: int | Array) -> Array:
    from scipy.special import fdtrc

    return fdtrc(count, df, f)
