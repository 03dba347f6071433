"""Paths of penalties on any Rows, and their cross-validated errors."""

import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from downslope.errors import ConvergenceError, DataError
from downslope.linalg.exact import MAX_FACTOR_SIZE, MAX_SPARSE_FACTOR, suits_products
from downslope.linalg.factor import Factor
from downslope.linalg.folds import FoldOf, all_but_each, moments_for_choosing, require_folds
from downslope.linalg.lasso.bowl import Bowl, Products
from downslope.linalg.lasso.certification import (
    ACCURACY,
    MAX_START_ERROR,
    Refiner,
    certify_path,
    compute_median_size,
    validate_unrefined_solution,
)
from downslope.linalg.lasso.columns import HeldColumns
from downslope.linalg.lasso.costs import Limits, Watch
from downslope.linalg.lasso.working_set import ManyColumns
from downslope.linalg.matrices import EPS, Array, Matrix, as_ndarray, is_sparse, take_rows
from downslope.linalg.moments import Mass, Moments, gather
from downslope.linalg.rows import Block, Rows
from downslope.structs import Mutable

PENALTIES = 100
EVEN_WEIGHTS = 1e4  # the ratio of the largest weight to the least
ENDLESS = 1e150  # a penalty that keeps every coefficient at rest


class Lines(NamedTuple):
    coef: Array  # (penalties, targets, columns)
    intercept: Array  # (penalties, targets)


class Fold(NamedTuple):
    training: Callable[[], Bowl]
    errors: Callable[[Lines], Array]  # each penalty's mean squared error on the held-out rows, summed over targets
    weight: float


def solve_path(
    bowl: Bowl, limits: Limits, l1: Array, l2: float, watch: Watch, refiner: Refiner | None, *, scaled: bool
) -> Lines:
    """`scaled` is about l1, which may come in any order. Without a `refiner`, three digits will do, as for a fold."""
    units, order = bowl.units, np.argsort(-l1, kind="stable")
    can_refine = refiner is not None and refiner.fits_in_memory(has_ridge=bool(l2))
    coefficients, uncertified = [], set()
    for target in range(units.targets):
        costs = units.costs(target, limits, l2, scaled=scaled)
        try:
            values, violations = bowl.path(target, costs, l1[order], watch, rough=refiner is None)
        except ConvergenceError:
            if not can_refine:
                raise
            values, violations = np.tile(costs.rest(), (len(l1), 1)), np.full(len(l1), np.inf)
        if (np.diff(order) < 0).any():
            values, violations = values[np.argsort(order)], violations[np.argsort(order)]
        if refiner is not None:
            errors = violations + 4 * EPS * (1 + np.array([np.abs(row).sum() for row in values]))
            for index in np.flatnonzero(~certify_path(bowl, target, costs, l1, values, errors)):
                relative_error = errors[index] / compute_median_size(costs, l1[index], values[index])
                if can_refine and not (refiner.is_last_resort and relative_error <= ACCURACY):
                    uncertified.add((index, target))
                    values[index] = values[index] if errors[index] <= MAX_START_ERROR else costs.rest()
                else:
                    validate_unrefined_solution(l1[index], relative_error)
        coefficients.append(units.coefficients(values, target, limits))
    coef = coefficients[0][:, None] if units.targets == 1 else np.stack(coefficients, axis=1)
    lines = Lines(coef, units.centre[units.width :] - coef @ units.centre[: units.width])
    if can_refine:  # an intercept may also be the small difference of large means
        rounding = EPS * np.array([np.abs(rows) @ np.abs(units.centre[: units.width]) for rows in coef])
        uncertified |= set(zip(*np.nonzero(100 * rounding > ACCURACY * np.abs(lines.intercept))))
    for index, target in uncertified:
        assert refiner is not None
        watch.tick()
        refined = refiner.refine(target, limits, l1[index], l2, coef[index, target], scaled=scaled)
        coef[index, target], lines.intercept[index, target] = refined
    return lines


def falling_penalties(bowl: Bowl, limits: Limits, l2: float, last_share: float, count: int = PENALTIES) -> Array:
    """Scaled ones, from the least that keeps every penalised coefficient at rest. The later have three digits."""
    units, first = bowl.units, 0.0
    for target in range(units.targets):
        costs = units.costs(target, limits, l2, scaled=True)
        with Watch(1) as watch:
            u = bowl.path(target, costs, np.array([ENDLESS]), watch).values[0] if limits.exempt.any() else costs.rest()
        pull, penalised = bowl.pulls(target, u) - costs.ridge * u, ~limits.exempt
        away = costs._replace(low=np.where(u > 0, 0, costs.low - u), high=np.where(u < 0, 0, costs.high - u))
        outward = away.outward(pull)
        first = max(first, float((outward[penalised] / costs.unit_cost[penalised]).max(initial=0.0)))
    penalties = (first or 1.0) * last_share ** (np.arange(count) / (PENALTIES - 1))
    return np.array([penalties[0], *(float(f"{l1:.3g}") for l1 in penalties[1:])])


def bowl_of_factor(factor: Factor) -> Bowl:
    is_wide = factor.mass.n <= factor.root.shape[1]
    return ManyColumns(HeldColumns.of_factor(factor)) if is_wide else Products.of_factor(factor)


class Source(Mutable):
    """Rows, summed up by their cross products if there are more of them than columns, and else held in memory."""

    rows: Rows
    intercept: bool

    @property
    def is_held(self) -> bool:
        widest = MAX_SPARSE_FACTOR if self.rows.sparse else MAX_FACTOR_SIZE
        return not suits_products(self.rows) or self.rows.width > widest

    @property
    def last_share(self) -> float:
        """Of a path's first penalty, as in glmnet. With few rows a weak penalty is dear, and seldom chosen."""
        return 1e-2 if self.rows.count <= self.rows.width else 1e-4

    @cached_property
    def held(self) -> Block:
        """All the rows, with x as a float64 array or CSC."""
        whole = None if self.rows.filters else self.rows.known.whole
        blocks = [whole] if whole is not None else self.rows.reduce(lambda block: [block], operator.add)
        y, w, row, cluster = (
            None if parts[0] is None else np.concatenate(parts)
            for parts in zip(*((block.y, block.w, block.numbers, block.cluster) for block in blocks))
        )
        assert y is not None and row is not None
        return Block(_stacked([block.x for block in blocks]), y.astype(np.float64, copy=False), w, row, cluster)

    def columns(self, w: Array | None) -> HeldColumns:
        try:
            return HeldColumns.of_rows(self.held.x, self.held.y, w, intercept=self.intercept)
        except DataError:
            self.rows.require_finite()
            raise

    @cached_property
    def all_columns(self) -> HeldColumns:
        return self.columns(self.held.w)

    def mass(self) -> Mass:
        """Of the held rows."""
        n, w, mean = len(self.held), self.held.w, self.all_columns.units.mean
        weight, log_weight = (float(n), 0.0) if w is None else (float(w.sum()), float(np.log(w).sum()))
        return Mass(n, weight, log_weight, mean, np.zeros(len(mean)))

    def make_refiner(self) -> Refiner:
        is_large_sparse = self.rows.sparse and self.rows.width > MAX_SPARSE_FACTOR
        weights = self.held.w if is_large_sparse else None
        has_even_weights = weights is None or weights.max() <= EVEN_WEIGHTS * weights.min()
        return Refiner(self.rows, self.intercept, is_last_resort=is_large_sparse and has_even_weights)

    def bowl(self) -> Bowl:
        return ManyColumns(self.all_columns) if self.is_held else self._products(gather(self.rows))

    def _products(self, moments: Moments) -> Products:
        if not np.isfinite(moments.cov.diagonal()).all():
            self.rows.require_finite()
        return Products.of_moments(moments, self.rows.width, intercept=self.intercept)

    def folds(self, fold_of: FoldOf) -> list[Fold]:
        if not self.is_held:
            require_folds(len(parts := moments_for_choosing(self.rows, fold_of)))
            return [
                Fold(partial(self._products, training), partial(_errors_by_moments, held), held.mass.weight)
                for training, held in zip(all_but_each(parts, Moments.merge), parts)
            ]
        numbers, w = fold_of(self.held), np.ones(len(self.held)) if self.held.w is None else self.held.w
        require_folds(len(present := np.unique(numbers)))
        return [
            Fold(
                partial(self._without, w * (numbers != fold)),
                partial(self._errors_on, np.flatnonzero(numbers == fold), w),
                float(w[numbers == fold].sum()),
            )
            for fold in present
        ]

    def _without(self, w: Array) -> Bowl:
        return ManyColumns(self.columns(w))

    def _errors_on(self, rows: Array, w: Array, lines: Lines) -> Array:
        used = np.flatnonzero(lines.coef.any(axis=(0, 1)))
        x, total = take_rows(self.held.x[:, used], rows), np.zeros(len(lines.coef))
        for target, y in enumerate(self.held.y[rows].T):
            total += w[rows] @ (x @ lines.coef[:, target, used].T + lines.intercept[:, target] - y[:, None]) ** 2
        return total / w[rows].sum()


def _stacked(parts: list[Matrix]) -> Matrix:
    if is_sparse(parts[0]):
        from scipy.sparse import csc_array, vstack

        x = csc_array(parts[0] if len(parts) == 1 else vstack(parts), dtype=np.float64)
        if not x.has_canonical_format:
            x = x.copy()  # it may share the user's arrays
            x.sum_duplicates()
        return x
    x = as_ndarray(parts[0]) if len(parts) == 1 else np.vstack(list(map(as_ndarray, parts)))
    return x.astype(np.float64, copy=False) if x.flags.forc else np.ascontiguousarray(x, np.float64)


def _errors_by_moments(held: Moments, lines: Lines) -> Array:
    coef, mean, width = lines.coef, held.mass.mean, lines.coef.shape[2]
    bias = lines.intercept + coef @ mean[:width] - mean[width:]
    explained = (2 * held.cov[width:, :width] - np.tensordot(coef, held.cov[:width, :width], 1)) * coef
    return (np.maximum(held.cov.diagonal()[width:] - explained.sum(axis=2), 0.0) + bias**2).sum(axis=1)
