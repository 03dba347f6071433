"""Choosing l1, l2 or both by cross-validation."""

from collections.abc import Sequence

import numpy as np

from downslope.linalg.folds import PENALTIES as RIDGES
from downslope.linalg.folds import FoldOf
from downslope.linalg.lasso.bowl import Bowl
from downslope.linalg.lasso.costs import Limits, Watch
from downslope.linalg.lasso.paths import Fold, Lines, Source, falling_penalties, solve_path
from downslope.linalg.matrices import Array
from downslope.linalg.path import Path, chosen_by, pooled
from downslope.linalg.penalty import Scaled
from downslope.linalg.threads import thread_map

MIXES = (1.0, 0.1, 0.01, 0.001)  # scaled ridges, each tried with every l1
STILL_FALLING = 0.998  # of the error, at the last step; then a path goes on by so many penalties
FURTHER, MOST_PENALTIES = 10, 300
LONE_RIDGES = RIDGES[8:81:3]  # beside a fixed l1 each takes a solve of its own, so these are fewer: 1000 to 1e-6


def choose_penalties(
    source: Source, limits: Limits, l1: float | str, l2: float | str, fold_of: FoldOf
) -> tuple[float, float, Path]:
    """Each is a number, "auto" or "1se". The path is that of l1 if that is chosen, at the chosen l2."""
    ridges = list(map(Scaled, MIXES if isinstance(l1, str) else LONE_RIDGES)) if isinstance(l2, str) else [l2]
    search = _Search(source.folds(fold_of), source.bowl(), limits, ridges, isinstance(l1, str | Scaled))
    if isinstance(l1, str):
        search.run(lassos := falling_penalties(search.whole, limits, ridges[-1], source.last_share))
        while search.is_still_falling() and len(lassos) < MOST_PENALTIES:
            lassos = falling_penalties(search.whole, limits, ridges[-1], source.last_share, len(lassos) + FURTHER)
            search.run(lassos[-FURTHER:])
    else:
        search.run(lassos := np.array([l1], float))
    mse, mse_se = search.errors()
    row, place = (int(index) for index in np.unravel_index(mse.argmin(), mse.shape))
    if isinstance(l2, str):
        row = chosen_by(l2, mse[:, place], mse_se[:, place])
    coef, intercept = search.lines(lassos, [ridges[row]] if isinstance(l1, str) else ridges)
    if not isinstance(l1, str):
        return l1, ridges[row], Path("l2", np.array(ridges), True, coef, intercept, mse[:, 0], mse_se[:, 0], row)
    path = Path("l1", lassos, True, coef, intercept, mse[row], mse_se[row], chosen_by(l1, mse[row], mse_se[row]))
    return path.penalty(), ridges[row], path


class _Search:
    """The folds' errors at each ridge, for more and more values of l1."""

    def __init__(self, folds: list[Fold], whole: Bowl, limits: Limits, ridges: Sequence[float], scaled: bool) -> None:
        self.whole, self._folds, self._limits, self._ridges, self._scaled = whole, folds, limits, ridges, scaled
        self._errors: list[Array] = []
        self._lines: list[Lines] = []  # on all the rows: with one ridge they can be solved beside the folds'

    def _solve(self, bowl: Bowl, lassos: Array, ridge: float, watch: Watch) -> Lines:
        return solve_path(bowl, self._limits, lassos, ridge, watch, None, scaled=self._scaled)

    def run(self, lassos: Array) -> None:
        def errors_of(fold: Fold | None) -> Array | None:
            if fold is None:
                self._lines.append(self._solve(self.whole, lassos, self._ridges[0], watch))
                return None
            training = fold.training()
            return np.array([fold.errors(self._solve(training, lassos, ridge, watch)) for ridge in self._ridges])

        jobs = [*([None] if len(self._ridges) == 1 else []), *self._folds]
        with Watch(len(jobs) * len(self._ridges) * len(lassos) * self.whole.units.targets) as watch:
            self._errors.append(np.array([found for found in thread_map(errors_of, jobs) if found is not None]))

    def errors(self) -> tuple[Array, Array]:
        """Their mean and its standard error, each (ridges, lassos)."""
        return pooled(np.concatenate(self._errors, axis=2), np.array([fold.weight for fold in self._folds]))

    def is_still_falling(self) -> bool:
        mse = self.errors()[0]
        return bool(mse[:, -1].min() < STILL_FALLING * mse[:, :-1].min())

    def lines(self, lassos: Array, ridges: Sequence[float]) -> Lines:
        with Watch(len(lassos) * len(ridges) * self.whole.units.targets) as watch:
            found = self._lines or [self._solve(self.whole, lassos, ridge, watch) for ridge in ridges]
        return found[0] if len(found) == 1 else Lines(*map(np.concatenate, zip(*found)))
