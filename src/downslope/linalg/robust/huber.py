"""Huber's loss for `search`, with a scale that is the median size of its own residuals."""

import math
import operator
from bisect import bisect_left
from functools import partial
from typing import NamedTuple

import numpy as np

from downslope.errors import DataError
from downslope.linalg.kernels.products import weighted_products
from downslope.linalg.matrices import Array
from downslope.linalg.robust.frame import Frame, Point, Tile, compute_residual_errors, compute_residuals
from downslope.linalg.robust.search import Loss, Sketch, Step, compute_leverage
from downslope.structs import Frozen

MEDIAN_SIZE = 0.6745  # of a standard normal value, as MASS rounds it
SOLVED, CHECKED = 1e-13, 1e-11  # relative, in the equations: on a sketch, and then on the rows
MOST_STEPS = 2000
MAX_RESTARTS = 40
LONG_STEP = 100  # scales, from which a step costs the residuals digits
DAMPED_STEPS = 30  # after so many, each Newton step has an exact line search
FLAT = 1e-13  # of a direction's curvature with every row inside
LEAST_DAMPING, STEEPEST = 1e-8, 100


class Fitted(NamedTuple):
    """In a Tile's units."""

    inside: int  # the rows that keep their whole weight
    clipped_squares: float
    squares: float
    is_unique: bool


_Solution = tuple[Array, float, bool]  # the whitened step, the scale, and whether no other step is as good


class HuberLoss(Frozen, Loss[Fitted]):
    k: float
    n: int
    whitener: Array  # (columns, parameters)
    penalty: Array | None  # the multiplier of each squared coefficient

    doubtful = 9.0

    def distances(self, residuals: Array, roots: Array, leverage: Array, point: Point) -> Array:
        """From the threshold, or from the median. The scale moves those too."""
        sizes = np.abs(residuals)
        gaps = np.minimum(np.abs(sizes - self.k * point.scale), np.abs(sizes - MEDIAN_SIZE * point.scale))
        return gaps / np.sqrt(leverage + (1 + self.k**2) / self.n)

    def freeze(self, tile: Tile, is_frozen: Array, point: Point) -> Array:
        """The products of those inside; then their pull, that of those outside at a threshold of 1, and a count."""
        x, residuals = tile[:2]
        sizes, sums = np.abs(residuals), np.zeros((len(x) + 3, len(x) + 1))
        is_inside = sizes <= self.k * point.scale
        flags = is_inside & is_frozen
        sums[:-3, :-1], sums[-3, :-1] = weighted_products(x, flags), x @ (residuals * flags)
        sums[-2, :-1] = x @ (np.sign(residuals) * (is_frozen & ~is_inside))
        sums[-1, -1] = np.count_nonzero(is_frozen & (sizes < MEDIAN_SIZE * point.scale))
        return sums

    def _penalty_pull(self, point: Point) -> Array | float:
        return 0.0 if self.penalty is None else (self.penalty * point.mix[:-2]) @ self.whitener

    def solve(self, frame: Frame, sketch: Sketch, point: Point) -> Step | None:
        """After a long step the residuals are computed anew and solved again, for as long as the steps shrink."""
        point, previous_length = frame.calibrate_rounding(point, sketch.observations, sketch.roots), math.inf
        for restart in range(MAX_RESTARTS):
            if sketch.frozen is None and (restart or point.has_uneven_rounding):
                sketch = sketch._replace(residuals=compute_residuals(sketch.observations, sketch.roots, point))
            if (solution := self._solve_from(sketch, point)) is None:
                return None
            (step, scale, is_unique), previous_rounding = solution, point.rounding
            moved = Point(point.mix - step @ frame.whitening, 0.0, scale)
            point, length = frame.calibrate_rounding(moved, sketch.observations, sketch.roots), math.hypot(*step)
            is_long = LONG_STEP * scale * math.sqrt(self.n) < length < previous_length / 2
            if sketch.frozen is not None or not (is_long or point.rounding < previous_rounding / 10):
                break
            previous_length = length
        return Step(point, is_unique)

    def _solve_from(self, sketch: Sketch, point: Point) -> _Solution | None:
        frozen = np.zeros((len(sketch.x) + 3, len(sketch.x) + 1)) if sketch.frozen is None else sketch.frozen.copy()
        frozen[-3, :-1] += self._penalty_pull(point)
        if self.penalty is not None:
            frozen[:-3, :-1] += self.whitener.T * self.penalty @ self.whitener
        total = sketch.total if sketch.frozen is None else self.n
        noise = point.rounding / math.sqrt(self.n)
        return _Equations(sketch, frozen, self.k, total).solved(point.scale if point.scale > noise else 0.0, noise)

    def flaw(self, point: Point) -> DataError | None:
        if point.scale > point.rounding / math.sqrt(self.n):
            return None
        return DataError(
            "Half the rows or more lie exactly on one line, so the scale of a Huber fit would be zero. "
            'For that line, use loss="median".'
        )

    def checked(self, frame: Frame, sketch: Sketch, step: Step, old: Point) -> Fitted | None:
        """Both estimating equations, relative to the clipped residuals and to each row's own rounding error."""
        point = step.point
        sums = frame.reduce(partial(_compute_sums, self.k, self.n, point), _merge, point)
        gradient, (inside, clipped_squares, squares, error_squares), counts, gaps = sums
        tolerance = CHECKED * math.sqrt(clipped_squares) + math.sqrt(error_squares)
        if not math.hypot(*gradient + self._penalty_pull(point)) <= tolerance:
            return None
        # With an even count, the median is midway between the nearest sizes on each side.
        if not ((2 * counts < self.n) | ((2 * counts == self.n) & (gaps[0] <= gaps[1]))).all():
            return None
        return Fitted(int(inside), clipped_squares, squares, step.is_unique)


def curvature_at(frame: Frame, point: Point, k: float) -> Array:
    """The products of the rows that keep their whole weight."""
    return frame.reduce(partial(_inside_products, k * point.scale), operator.add, point)


def _inside_products(threshold: float, tile: Tile) -> Array:
    return weighted_products(tile.x, np.abs(tile.residuals) <= threshold)


class _Sums(NamedTuple):
    """`counts` and `gaps` test that the median size is not below, and then not above, what the scale implies."""

    gradient: Array
    totals: Array  # the rows inside the threshold; clipped and whole squares; squared rounding errors
    counts: Array  # of the sizes that lie on that side, beyond their rounding error
    gaps: Array  # to the nearest of those sizes, and to the nearest of the others


def _compute_sums(k: float, row_count: int, point: Point, tile: Tile) -> _Sums:
    residuals, threshold, median = tile.residuals, k * point.scale, MEDIAN_SIZE * point.scale
    sizes, clipped = np.abs(residuals), np.minimum(np.maximum(residuals, -threshold), threshold)
    errors = compute_residual_errors(tile.observations, tile.roots, point)
    if point.has_uneven_rounding:  # leverage bounds a row's exact residual, however large its terms are
        has_no_residual = (residuals == 0) & (compute_leverage(tile.x) > 1 - FLAT)
        np.minimum(errors, math.sqrt(FLAT * row_count) * threshold, out=errors, where=has_no_residual)
    margins = np.array([sizes - median, median - sizes]) + (errors + CHECKED * median)
    with np.errstate(divide="ignore", over="ignore"):
        reciprocals = 1 / margins  # the extremes are the margins nearest zero
        gaps = 1 / np.array([np.abs(reciprocals.min(axis=1, initial=0.0)), reciprocals.max(axis=1, initial=0.0)])
    gradient_errors = np.minimum(errors, threshold) * (sizes - errors <= threshold)
    totals = [np.count_nonzero(sizes <= threshold), clipped @ clipped, residuals @ residuals]
    counts = np.array([np.count_nonzero(side < 0) for side in margins])
    return _Sums(tile.x @ clipped, np.array([*totals, gradient_errors @ gradient_errors]), counts, gaps)


def _merge(first: _Sums, second: _Sums) -> _Sums:
    return _Sums._make([*map(operator.add, first[:-1], second[:-1]), np.minimum(first.gaps, second.gaps)])


class _Equations:
    """Of a sketch. At a fixed scale the loss is convex. The scale is a root of a function with straight pieces."""

    def __init__(self, sketch: Sketch, frozen: Array, k: float, total: float) -> None:
        self._x, self._times, self._k, self._total = sketch.x, sketch.times, k, total
        self._counted = sketch.x if sketch.times is None else sketch.x * sketch.times
        self._curvature, self._pull, self._outer_pull = frozen[:-3, :-1], frozen[-3, :-1], frozen[-2, :-1]
        self._frozen_sides, self._under = self._outer_pull, frozen[-1, -1]
        self._step, self._residuals, self._damping = np.zeros(len(sketch.x)), sketch.residuals, LEAST_DAMPING
        self._all = weighted_products(
            sketch.x, np.ones(len(sketch.residuals)) if sketch.times is None else sketch.times
        )
        self._sides = np.zeros(len(sketch.residuals))  # 1 or -1 for the rows outside
        self._outside = np.zeros(self._all.shape)  # their products

    @np.errstate(all="ignore")
    def solved(self, scale: float, noise: float) -> _Solution | None:
        """From `scale`, or if that is zero from the residuals' own, as rlm starts."""
        low, high = 0.0, math.inf
        if not scale and (middle := self._middle_rows()) is not None:
            scale = float(np.abs(self._residuals[middle]).mean()) / MEDIAN_SIZE
        for _ in range(MOST_STEPS):
            if scale <= noise:
                return self._step, 0.0, True
            if (by_threshold := self._settle(self._k * scale)) is None or (middle := self._middle_rows()) is None:
                return None
            if math.hypot(*by_threshold) > STEEPEST * math.sqrt(self._total):  # along a level with no row inside
                by_threshold = 0 * by_threshold
            own = self._residuals[middle]
            gap = float(np.abs(own).sum()) / (2 * MEDIAN_SIZE) - scale
            low, high = (scale, high) if gap > 0 else (low, scale)
            if abs(gap) <= 10 * SOLVED * scale or high - low <= SOLVED * scale:
                return self._step, scale, self._is_strictly_convex()
            slope = -float(by_threshold @ self._x[:, middle] @ np.sign(own)) * self._k / (2 * MEDIAN_SIZE)
            following = scale + gap / max(1 - slope, 0.01)
            following = min(max(following, min(scale / 4, scale + gap)), max(2 * scale, scale + gap))
            following = following if low < following < high else (low + high) / 2
            self._move(by_threshold * (self._k * (following - scale)))
            scale = following
        return None

    def _is_strictly_convex(self) -> bool:
        """False if some direction moves only rows outside the threshold, so that the loss is flat along it."""
        try:
            np.linalg.cholesky((self._all + self._curvature) * (1 - FLAT) - self._outside)
        except np.linalg.LinAlgError:
            return False
        return True

    def _move(self, change: Array) -> None:
        self._step, self._residuals = self._step + change, self._residuals - change @ self._x

    def _middle_rows(self) -> Array | None:
        """The two whose sizes have the median between them; None if that is not among the kept rows."""
        sizes = np.abs(self._residuals)
        if self._times is not None:
            order = np.argsort(sizes)
            place = int(np.searchsorted(np.cumsum(self._times[order]), self._total / 2 - self._under))
            return order[[place, place]] if 0 < place < len(order) else None
        ranks = [int((self._total - 1) // 2 - self._under), int(self._total // 2 - self._under)]
        return np.argpartition(sizes, ranks)[ranks] if ranks[0] >= 0 and ranks[1] < len(sizes) else None

    def _clipped(self, threshold: float) -> Array:
        """The residuals, once the sums over the rows outside have followed any that changed side."""
        clipped = np.minimum(np.maximum(self._residuals, -threshold), threshold)
        sides = np.sign(self._residuals - clipped)
        if len(changed := (sides != self._sides).nonzero()[0]):
            counted, before, now = self._counted.take(changed, axis=1), self._sides[changed], sides[changed]
            self._outside = self._outside + counted * (now * now - before * before) @ self._x.take(changed, axis=1).T
            self._outer_pull, self._sides = self._outer_pull + counted @ (now - before), sides
        return clipped

    def _settle(self, threshold: float) -> Array | None:
        """Newton steps, with some curvature from the rows outside if they overshoot. Gives the slope by threshold."""
        tolerance = SOLVED * threshold * math.sqrt(self._total) * min(1.0, 1 / self._k)
        fixed, whole = self._pull + threshold * self._frozen_sides, self._all + self._curvature
        # With frozen rows, a slow solve suggests that there is no minimum, and keeping more rows is quicker.
        for iteration in range(2 * DAMPED_STEPS if self._frozen_sides.any() else MOST_STEPS):
            clipped = self._clipped(threshold)
            self._damping = self._damping if iteration < DAMPED_STEPS else LEAST_DAMPING
            pull = self._counted @ clipped + fixed - self._curvature @ self._step
            try:
                inverse = np.linalg.inv(whole - (1 - self._damping) * self._outside)
            except np.linalg.LinAlgError:
                return None
            if math.hypot(*pull) <= tolerance + 1e-15 * math.hypot(*self._step):
                return inverse @ self._outer_pull
            if iteration >= DAMPED_STEPS:
                if (length := self._search_line(change := inverse @ pull, threshold, fixed)) is None:
                    return None
                self._move(length * change)
                continue
            after = self._residuals - (change := inverse @ pull) @ self._x
            then = np.minimum(np.maximum(after, -threshold), threshold)
            moved = then - clipped if self._times is None else (then - clipped) * self._times
            # How far the loss lies above its tangent. Far outliers add nothing to this, and so no rounding.
            if not math.isfinite(
                rise := moved @ (after - (then + clipped) / 2) + change @ self._curvature @ change / 2
            ):
                return None
            if rise < 0.9 * (pull @ change) or self._damping >= 1:
                self._step, self._residuals = self._step + change, after
                self._damping = max(self._damping / 100, LEAST_DAMPING)
            else:
                self._damping = min(self._damping * 10, 1.0)
        return None

    def _search_line(self, direction: Array, threshold: float, frozen_gradient: Array) -> float | None:
        """The step length that minimizes the loss, or None if it is unbounded.

        The derivative is piecewise linear, with a knot wherever a row reaches the threshold.
        """
        rates, curved = direction @ self._x, self._curvature @ direction
        weighted_rates, curvature = direction @ self._counted, direction @ curved
        frozen_slope = direction @ frozen_gradient - self._step @ curved

        def compute_slope(length: float) -> float:
            clipped = np.clip(self._residuals - length * rates, -threshold, threshold)
            return float(length * curvature - frozen_slope - weighted_rates @ clipped)

        knots = (self._residuals + np.array([[-threshold], [threshold]])) / rates
        knots = np.unique(np.append(knots[(knots > 0) & (knots < np.inf)], [0.0, 1.0]))
        index = min(bisect_left(knots, 0.0, lo=1, key=compute_slope), len(knots) - 1)
        low, high = knots[index - 1 : index + 1]
        low_slope, high_slope = compute_slope(low), compute_slope(high)
        return low - low_slope * (high - low) / (high_slope - low_slope) if high_slope > low_slope else None
