"""One summary for each fold, in one pass, and what follows from them: errors, and the best penalty."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

import numpy as np

from downslope.errors import DataError
from downslope.linalg.exact import MAX_FACTOR_SIZE, products_suffice, solve_system, suits_products
from downslope.linalg.factor import Factor, error_mix, factor_of_moments, reflect_block, rough_factor
from downslope.linalg.kernels.products import prepare
from downslope.linalg.matrices import Array, or_one
from downslope.linalg.moments import Moments, moments_of
from downslope.linalg.parts import merge_all
from downslope.linalg.path import Path, chosen_by, pooled
from downslope.linalg.rows import COPY_CELLS, Block, Rows
from downslope.linalg.system import system_of

# On scaled columns, and of three digits, so that a summary prints the very penalty that was chosen.
PENALTIES = np.array([float(f"{l2:.3g}") for l2 in np.logspace(4, -10, 113)])


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self: ...


class FoldOf(Protocol):
    """Each row's fold. A forward one is scored by a fit to the earlier ones only, so they count from 1."""

    @property
    def forward(self) -> bool: ...

    def __call__(self, block: Block) -> Array: ...


class FoldScores(NamedTuple):
    n: int
    mse: Array
    r2: Array
    skipped: int = 0
    loss: Array | None = None


def _by_fold[Summary: Mergeable](
    rows: Rows, fold_of: FoldOf, summarise: Callable[[Block], Summary]
) -> dict[int, Summary]:
    """Each fold that has rows, in order."""
    task = partial(_block_by_fold, fold_of=fold_of, summarise=summarise)
    return dict(sorted(rows.reduce(task, _merge_by_fold).items()))


class FoldMoments(NamedTuple):
    fold_of: FoldOf
    parts: dict[int, Moments]

    @classmethod
    def of(cls, fold_of: FoldOf, block: Block) -> FoldMoments:
        return cls(fold_of, _block_by_fold(block, fold_of, moments_of))

    def merge(self, other: FoldMoments) -> FoldMoments:
        return FoldMoments(self.fold_of, _merge_by_fold(self.parts, other.parts))


def fold_moments(rows: Rows, fold_of: FoldOf) -> dict[int, Moments]:
    """In order."""
    if rows.known.folds is None or rows.known.folds.fold_of != fold_of:
        if rows.compiled:
            prepare(rows.width + rows.targets)
        rows.known.folds = rows.reduce(partial(FoldMoments.of, fold_of), FoldMoments.merge)
    return dict(sorted(rows.known.folds.parts.items()))


def moments_for_choosing(rows: Rows, fold_of: FoldOf) -> list[Moments]:
    """Each fold's. The fit at the chosen penalty then needs no pass."""
    parts = list(fold_moments(rows, fold_of).values())
    rows.known.moments = rows.known.moments or merge_all(Moments.merge, parts)
    return parts


def require_folds(count: int) -> None:
    if count < 2:
        raise DataError("Choosing a penalty cross-validates, which needs at least two rows (or clusters).")


def _block_by_fold[Summary: Mergeable](
    block: Block, fold_of: FoldOf, summarise: Callable[[Block], Summary]
) -> dict[int, Summary]:
    def by_fold(piece: Block) -> dict[int, Summary]:
        folds = fold_of(piece)
        present = np.flatnonzero(np.bincount(folds)).tolist()
        return {fold: summarise(piece.take(np.flatnonzero(folds == fold))) for fold in present}

    return merge_all(_merge_by_fold, map(by_fold, block.pieces(max(COPY_CELLS, 8 * block.x.shape[1] ** 2))))


def _merge_by_fold[Summary: Mergeable](first: dict[int, Summary], second: dict[int, Summary]) -> dict[int, Summary]:
    return first | {fold: first[fold].merge(part) if fold in first else part for fold, part in second.items()}


def all_but_each[Summary: Mergeable](
    parts: list[Summary], merge: Callable[[Summary, Summary], Summary]
) -> list[Summary]:
    """For each part, the merge of all the others: by merging, since subtracting would lose digits."""
    before = [None, *accumulate(parts[:-1], merge)]
    after = [*reversed(list(accumulate(parts[:0:-1], merge))), None]
    return [merge_all(merge, pair) for pair in zip(before, after)]


def ridge_path(rows: Rows, fold_of: FoldOf, rule: str, *, intercept: bool) -> Path:
    """Every l2 of PENALTIES, the strongest first, with its cross-validated error; and the one that the rule picks."""
    require_folds(len(factors := _fold_factors(rows, fold_of, intercept=intercept)))
    trainings, whole = all_but_each(factors, Factor.merge), merge_all(Factor.merge, factors)
    errors = np.array([_errors(training, held) for training, held in zip(trainings, factors)])
    mse, mse_se = pooled(errors, np.array([held.mass.weight for held in factors]))
    coef = _ridge_coef(whole).T.reshape(len(PENALTIES), rows.targets, rows.width)
    level = whole.centre[rows.width :] - coef @ whole.centre[: rows.width]
    return Path("l2", PENALTIES, True, coef, level, mse, mse_se, chosen_by(rule, mse, mse_se))


def _fold_factors(rows: Rows, fold_of: FoldOf, *, intercept: bool) -> list[Factor]:
    if not suits_products(rows):
        rows.require_finite()
        return list(_by_fold(rows, fold_of, partial(reflect_block, intercept=intercept)).values())
    parts = moments_for_choosing(rows, fold_of)
    if not np.isfinite(rows.known.moments.products(intercept=intercept)).all():
        rows.require_finite()
        raise DataError("Choosing l2 needs values below 1e150. Change the columns' units.")
    return [rough_factor(part, rows.width, intercept=intercept) for part in parts]


def _ridge_coef(training: Factor) -> Array:
    """At every penalty, from one decomposition: (columns, penalties * targets)."""
    spreads = training.scales()
    left, values, right = np.linalg.svd(training.root / spreads, full_matrices=False)
    shrunk = (values / (values**2 + PENALTIES[:, None])).T[:, :, None] * (left.T @ training.projection)[:, None]
    return right.T @ shrunk.reshape(len(values), -1) / spreads[:, None]


def _errors(training: Factor, held: Factor) -> Array:
    """The held-out mean squared error at every penalty."""
    coef = _ridge_coef(training)
    width, shape = len(coef), (len(PENALTIES), training.projection.shape[1])
    misfit = (held.root @ coef).reshape(-1, *shape) - held.projection[:, None]
    gap = held.centre - training.centre
    level = (gap[:width] @ coef).reshape(shape) - gap[width:]
    return (misfit**2).sum(axis=(0, 2)) + (level**2).sum(axis=1) + (held.residual**2).sum()


def fold_errors(rows: Rows, l2: float, fold_of: FoldOf, *, intercept: bool) -> dict[int, FoldScores]:
    """Each fold's scores, from one pass.

    A fold is left out, to be refitted in full, unless cross products alone give its answer.
    """
    if not suits_products(rows) or rows.width > MAX_FACTOR_SIZE:
        return {}
    parts, found = fold_moments(rows, fold_of), {}
    if len(parts) < 2:
        return {}
    if fold_of.forward:
        scored = {fold - 1: held for fold, held in list(parts.items())[1:]}
        trainings = list(accumulate(parts.values(), Moments.merge))
    else:
        scored, trainings = parts, all_but_each(list(parts.values()), Moments.merge)
    for (fold, held), training in zip(scored.items(), trainings):
        factor = factor_of_moments(training, rows.width, intercept=intercept)
        if factor is None or not (system := system_of(factor)).kept.all() or not np.isfinite(held.cov).all():
            continue
        if not products_suffice(solution := solve_system(system)):
            continue
        coef = (solve_system(system_of(factor, factor.penalty(l2))) if l2 else solution).line.coef
        mix = error_mix(coef)
        origin, offset = factor.shift
        bias = ((held.mass.origin - origin) + (held.mass.offset - offset)) @ mix
        mse = np.maximum(((held.cov @ mix) * mix).sum(axis=0), 0.0) + bias**2
        variance = held.cov.diagonal()[rows.width :]
        found[fold] = FoldScores(held.mass.n, mse, np.where(variance > 0, 1 - mse / or_one(variance), np.nan))
    return found
