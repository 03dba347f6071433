"""The two stages of a fit with instruments, and their tests, from the factor of all the columns."""

import numpy as np
from msgspec.structs import replace

from downslope.linalg.factor import Factor, triangulate
from downslope.linalg.matrices import Array, column_norms
from downslope.linalg.refinement import Line
from downslope.linalg.system import ALIAS_TOLERANCE, System, system_of


class Stages:
    """The factor's columns are the exogenous regressors, the instruments, and the `count` instrumented regressors.

    Attributes:
        columns: The regressors' positions among them.
        first: Least squares of the instrumented regressors on the rest.
        structural: Least squares on the regressors.
        second: The same, on what the instruments predict of them.
    """

    def __init__(self, factor: Factor, sizes: Array, exogenous: int, count: int, order: list[int] | None) -> None:
        width = factor.root.shape[1]
        self._factor, self._sizes, self._exogenous, self._z = factor, sizes, exogenous, np.arange(width - count)
        self._own, self._targets = np.arange(width - count, width), width + np.arange(len(factor.residual))
        self.columns = np.append(np.arange(exogenous), self._own)
        # These few rows have the cross products of the real ones, for any one target.
        self._rows = np.block([[factor.root, factor.projection], [np.zeros((1, width)), factor.residual[None]]])
        z_order = order and [*(k for k in order if k < exogenous), *range(exogenous, width - count)]
        self.first = self._system(self._rows, self._z, self._own, z_order)
        self._basis = np.linalg.qr(self._rows[:, self._z[self.first.kept]])[0]  # the exogenous columns' comes first
        self.structural = self._system(self._rows, self.columns, self._targets, order)
        projected = np.vstack([self._basis.T @ self._rows, np.zeros(self._rows.shape[1])])
        self.second = self._system(projected, self.columns, self._targets, order)

    def _system(self, rows: Array, columns: Array, targets: Array, order: list[int] | None) -> System:
        both, mass = np.append(columns, targets), self._factor.mass
        mass = replace(mass, origin=mass.origin[both], offset=mass.offset[both])
        factor = triangulate(rows[:, both], len(columns), mass, intercept=self._factor.intercept)
        return system_of(factor, None, order, self._sizes[columns])

    def line(self) -> Line:
        """Its residuals are those of the regressors themselves."""
        return Line.on(self.structural.factor, self.second.optimum())

    def first_stage(self) -> tuple[Array, Array]:
        """The instrumented columns' slopes on z, and the centre of z and of those columns."""
        return self.first.optimum(), self.first.factor.centre

    @np.errstate(all="ignore")
    def tests(self, constants: int, perfect: Array) -> tuple[Array, Array]:
        """As `InstrumentTests` has them. `constants` counts the intercept, or the absorbed effects."""
        rows, basis, n = self._rows, self._basis, self._factor.mass.n - constants
        kept, given = self.second.kept[self._exogenous :], int(self.first.kept[: self._exogenous].sum())
        excluded, left = basis.shape[1] - given, rows[:, self._own] - basis @ (basis.T @ rows[:, self._own])
        is_left = kept & (column_norms(left) > ALIAS_TOLERANCE * self._sizes[self._own])
        gains = column_norms(basis[:, given:].T @ rows[:, self._own]) / np.where(is_left, column_norms(left), 0.0)
        first_df = excluded, n - basis.shape[1]
        first = np.where(kept, gains**2 * first_df[1] / excluded, np.nan)

        y, regressors = rows[:, self._targets], rows[:, self.columns[self.second.kept]]
        augmented, triangle = np.linalg.qr(np.hstack([regressors, left[:, is_left]]))
        pivots = np.abs(triangle.diagonal()[regressors.shape[1] :])
        added = regressors.shape[1] + np.flatnonzero(pivots > 1e-10 * column_norms(left[:, is_left])[: len(pivots)])
        augmented = augmented[:, np.append(np.arange(regressors.shape[1]), added)]
        hausman_df, effects = (len(added), n - augmented.shape[1]), augmented.T @ y
        gain = column_norms(effects[regressors.shape[1] :]) / column_norms(y - augmented @ effects)
        hausman = gain**2 * hausman_df[1] / np.float64(len(added))

        errors, spare = y - rows[:, self.columns] @ self.line().coef, excluded - int(kept.sum())
        sargan = self._factor.mass.n * (column_norms(basis.T @ errors) / column_norms(errors)) ** 2
        statistics = np.vstack(
            [np.repeat(first[:, None], y.shape[1], axis=1), np.where(perfect, np.nan, [hausman, sargan])]
        )
        df = np.maximum([*[first_df] * len(first), hausman_df, (spare, 1)], 0)
        statistics[(df == 0).any(axis=1)] = np.nan
        return statistics, df
