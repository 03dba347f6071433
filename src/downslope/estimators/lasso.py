"""The lasso and the elastic net, with bounds and exemptions."""

from contextlib import suppress
from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.estimators.estimate import (
    NO_DESCENT,
    NO_PATH,
    Description,
    Estimate,
    Selection,
    Unavailable,
    without_errors,
)
from downslope.estimators.estimator import Estimator, Problem
from downslope.estimators.least_squares import LeastSquares, Penalty, on_factor, penalty_folds
from downslope.estimators.squared_loss import CHOSEN, statistics_of
from downslope.linalg.exact import MAX_FACTOR_SIZE, MAX_SPARSE_FACTOR, compress
from downslope.linalg.factor import Factor
from downslope.linalg.lasso.bowl import Bowl
from downslope.linalg.lasso.certification import Refiner
from downslope.linalg.lasso.choice import choose_penalties
from downslope.linalg.lasso.costs import Limits, Watch
from downslope.linalg.lasso.paths import Source, bowl_of_factor, solve_path
from downslope.linalg.lasso.working_set import ManyColumns, TooManyColumns
from downslope.linalg.matrices import Array, column_norms
from downslope.linalg.moments import Mass
from downslope.linalg.path import Path
from downslope.linalg.penalty import Scaled, in_short
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Rows

MANY_COLUMNS, CHEAP_FACTOR = 400, 2e9  # beyond both, the second in multiplications, a working set saves time
UNLIKE_TARGETS = 3  # times, in their spreads
NO_FACTOR = Unavailable(
    "a fit to a large array of many columns, which kept no factor of them all. Begin with fewer rows, or with a formula"
)
NOT_THE_LEAST = Unavailable("l1, bounds or exempt hold it away from the least squared error")


class Lasso(Estimator):
    l1: Penalty
    l2: Penalty
    seed: int
    for_updates: bool = False  # whether the factor is wanted whatever it costs

    supports = LeastSquares.supports | {"l1", "l1='auto'", "l1='1se'", "exempt", "bounds"}
    limit = "l1, bounds and exempt are solved exactly, and not by descent"

    def estimate(self, problem: Problem) -> Estimate:
        rows, limits = problem.rows, problem.limits or Limits.none(problem.rows.width)
        source = Source(rows, problem.intercept)
        if isinstance(self.l1, str) or isinstance(self.l2, str):
            l1, l2, path = choose_penalties(source, limits, self.l1, self.l2, penalty_folds(self.seed))
            estimate = self._at(problem, source, Selection(l1, limits), l2, path)
            path.coef[path.chosen], path.intercept[path.chosen] = estimate.line.coef.T, estimate.line.intercept
            return replace(estimate, path=path, mergeable=Unavailable(CHOSEN))
        return self._at(problem, source, Selection(self.l1, limits), self.l2, NO_PATH)

    def working_rows(self, rows: Rows, estimate: Estimate) -> Rows:
        return rows

    def _at(
        self, problem: Problem, source: Source, selection: Selection, l2: float, path: Path | Unavailable
    ) -> Estimate:
        rows = problem.rows
        shorter, cells = min(rows.count, rows.width), rows.count * rows.width
        has_no_factor = shorter > MAX_FACTOR_SIZE or (rows.sparse and rows.width > MAX_SPARSE_FACTOR)
        is_dear = rows.width >= MANY_COLUMNS and cells * shorter > CHEAP_FACTOR and not self.for_updates
        if has_no_factor or (source.is_held and (is_dear or path)):
            return _on_rows(source, selection, l2, None)
        if is_dear and selection.l1 and rows.known.whole is not None and rows.known.moments is None and not rows.sparse:
            with suppress(TooManyColumns):
                return _on_rows(source, selection, l2, rows.width // 3)
        if selection.l1 or selection.limits.exempt.any():
            return _on_factor(compress(rows, intercept=problem.intercept)[0], selection, l2, rows)
        return _unless_bounded(LeastSquares(l2).estimate(problem), selection, rows)


def lasso_on_factor(factor: Factor, selection: Selection, l2: float, alias_order: list[int] | None) -> Estimate:
    if not (selection.l1 or selection.limits.exempt.any()):
        return _unless_bounded(on_factor(factor, l2, alias_order), selection, None)
    return _on_factor(factor, selection, l2, None)


def _unless_bounded(free: Estimate, selection: Selection, rows: Rows | None) -> Estimate:
    """Bounds that the least squares line keeps to change nothing, and leave it its errors."""
    low, high = selection.limits.low[:, None], selection.limits.high[:, None]
    if (((low < free.line.coef) & (free.line.coef < high)) | (free.aliased[:, None] & (low <= 0) & (high >= 0))).all():
        return replace(free, selection=selection)
    assert isinstance(free.mergeable, Factor)
    bounded = _on_factor(free.mergeable, selection, free.l2, rows)
    return replace(bounded, dependences=free.dependences) if free.df_resid else bounded


def _on_factor(factor: Factor, selection: Selection, l2: float, rows: Rows | None) -> Estimate:
    coef, intercept = _solved(bowl_of_factor(factor), selection, l2, Refiner(rows, factor.intercept, factor))
    line = replace(Line.on(factor, coef), intercept=intercept)
    return _estimate(line, factor.mass, factor.spread(), selection, l2, factor, intercept=factor.intercept)


def _on_rows(source: Source, selection: Selection, l2: float, most_columns: int | None) -> Estimate:
    columns = source.all_columns
    coef, intercept = _solved(ManyColumns(columns, most_columns), selection, l2, source.make_refiner())
    sizes, spread = np.split(columns.units.size, [len(coef)])
    residual = column_norms((columns.targets * spread[:, None] - columns.combined(coef.T * sizes)).T)
    return _estimate(
        Line(coef, intercept, residual), source.mass(), spread, selection, l2, NO_FACTOR, intercept=source.intercept
    )


def _solved(bowl: Bowl, selection: Selection, l2: float, refiner: Refiner) -> tuple[Array, Array]:
    (l1, limits), scaled = selection, isinstance(selection.l1, Scaled)
    with Watch(bowl.units.targets) as watch:
        coef, intercept = solve_path(bowl, limits, np.array([float(l1)]), l2, watch, refiner, scaled=scaled)
    return np.ascontiguousarray(coef[0].T), intercept[0]


def _estimate(
    line: Line,
    mass: Mass,
    spread: Array,
    selection: Selection,
    l2: float,
    mergeable: Factor | Unavailable,
    *,
    intercept: bool,
) -> Estimate:
    cause = "a penalty biases the estimates" if selection.l1 or l2 else "a coefficient is held at a bound"
    if not (selection.l1 or l2 or selection.limits.reached_by(line.coef).any()):
        cause = "bounds or exempt were given, and least squares alone has no single answer within them"
    return Estimate(
        line=line,
        mass=mass,
        intercept=intercept,
        spread=spread,
        rank=int(np.count_nonzero(line.coef.any(axis=1))) + intercept,
        aliased=np.zeros(len(line.coef), dtype=bool),
        l2=l2,
        dependences=None,
        system=NOT_THE_LEAST,
        curvature=Unavailable(cause),
        mergeable=mergeable,
        history=NO_DESCENT,
        converged=True,
        describe=partial(_describe, cause),
        selection=selection,
    )


def _describe(cause: str, estimate: Estimate) -> Description:
    l1, l2 = estimate.l1, estimate.l2
    kind = "elastic net" if l1 and l2 else "lasso" if l1 else "ridge" if l2 else "least squares"
    details = [f"{name} = {in_short(value)}" for name, value in (("l1", l1), ("l2", l2)) if value]
    details += ["cross-validated"] if estimate.path else []
    assert estimate.selection is not None
    label = f"{kind} ({', '.join(details)})" if details else kind
    label += ", bounded" if np.isfinite(estimate.selection.limits[:2]).any() else ""
    perfect = np.zeros(len(estimate.spread), dtype=bool)
    notes: tuple[str, ...] = (without_errors(cause),)
    if estimate.path and estimate.spread.max() > UNLIKE_TARGETS * estimate.spread.min():
        notes += ("The targets share one penalty, which suits the largest. Fit them apart, or give them like units.",)
    return Description(label, (), statistics_of(estimate), notes, perfect)
