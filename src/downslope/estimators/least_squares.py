"""Least squares and ridge, solved exactly on the factor."""

from typing import Literal

from downslope.design.split import Folds
from downslope.estimators.estimate import NO_PATH, Estimate, Unavailable
from downslope.estimators.estimator import Estimator, Problem
from downslope.estimators.squared_loss import with_factor
from downslope.linalg.exact import Solution, solve_exactly, solve_system
from downslope.linalg.factor import Factor
from downslope.linalg.folds import FoldOf, FoldScores, fold_errors, ridge_path
from downslope.linalg.path import Path
from downslope.linalg.rows import Rows
from downslope.linalg.system import system_of

PENALTY_FOLDS = 5
Penalty = float | Literal["auto", "1se"]


def penalty_folds(seed: int) -> Folds:
    """From another seed, so that they do not line up with a cross-validation's."""
    return Folds(PENALTY_FOLDS, seed + 1)


class LeastSquares(Estimator):
    l2: Penalty = 0.0
    seed: int = 0

    supports = frozenset({"l2", "l2='auto'", "l2='1se'", "se", "se='hc2'", "se='hc3'", "se='hac'", "cluster"})
    limit = "the exact least squares solver has no such option"

    def estimate(self, problem: Problem) -> Estimate:
        l2, path = self.penalty(problem)
        return with_factor(self.solve(problem, l2), l2, path=path)

    def working_rows(self, rows: Rows, estimate: Estimate) -> Rows:
        return rows

    def penalty(self, problem: Problem) -> tuple[float, Path | Unavailable]:
        if not isinstance(self.l2, str):
            return self.l2, NO_PATH
        path = ridge_path(problem.rows, penalty_folds(self.seed), self.l2, intercept=problem.intercept)
        return path.penalty(), path

    def solve(self, problem: Problem, l2: float) -> Solution:
        return solve_exactly(problem.rows, l2, problem.alias_order, intercept=problem.intercept)

    def fold_scores(self, problem: Problem, fold_of: FoldOf) -> dict[int, FoldScores]:
        return (
            {} if isinstance(self.l2, str) else fold_errors(problem.rows, self.l2, fold_of, intercept=problem.intercept)
        )


def on_factor(factor: Factor, l2: float, alias_order: list[int] | None) -> Estimate:
    """The optimum of rows that only their factor remembers."""
    return with_factor(solve_system(system_of(factor, factor.penalty(l2), alias_order)), l2)
