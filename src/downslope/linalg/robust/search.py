"""The way to a robust line: fit a sample, then keep only the rows near a change of side, and sum up the others."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from downslope.errors import ConvergenceError, DataError
from downslope.linalg.matrices import Array
from downslope.linalg.robust.frame import Frame, Point, Tile, compute_residuals

KEPT_CELLS, FEWEST_KEPT = 1 << 21, 150  # of the rows in hand, which are no fewer than so many for each parameter
CERTAIN_ROWS = 200_000  # a flaw that shows in such a sample is believed
MOST_ROUNDS = 40
NO_RESPONSES = np.empty(0)
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, whatever period the rows have


class Sketch(NamedTuple):
    x: Array  # (parameters, kept rows)
    residuals: Array
    roots: Array
    observations: Array  # as in a Tile
    times: Array | None  # how many rows each stands for; None for itself alone
    frozen: Any  # the loss's sums over the rows whose side is taken as certain; None if there are none

    @property
    def total(self) -> float:
        return float(len(self.residuals) if self.times is None else self.times.sum())


class Step(NamedTuple):
    """The optimum of a sketch."""

    point: Point
    is_unique: bool = True
    basis_responses: Array = NO_RESPONSES  # of the rows that a quantile fit interpolates
    max_basis_leverage: float = 0.0


class Loss[Outcome](ABC):
    """It holds no rows, since its methods go to where those are."""

    doubtful: float  # rows that could change side, for each that does when a sample's line is corrected

    @abstractmethod
    def distances(self, residuals: Array, roots: Array, leverage: Array, point: Point) -> Array:
        """How far the parameters must move for each row to change side."""

    @abstractmethod
    def freeze(self, tile: Tile, is_frozen: Array, point: Point) -> Any:
        """Sums over the frozen rows, which merge by `+`."""

    @abstractmethod
    def solve(self, frame: Frame, sketch: Sketch, point: Point) -> Step | None:
        """None if the sketch has no optimum."""

    @abstractmethod
    def checked(self, frame: Frame, sketch: Sketch, step: Step, old: Point) -> Outcome | None:
        """Statistics of all the rows at `step.point`, or None unless that is their optimum. `old` is the sketch's."""

    def least_sample(self, size: int) -> float:
        return FEWEST_KEPT * size

    def flaw(self, point: Point) -> DataError | None:
        """What makes it no answer, even if it is the optimum."""
        return None


def optimum[Outcome](frame: Frame, loss: Loss[Outcome], point: Point) -> tuple[Point, Outcome]:
    """Each round reads the rows once, and once more where it may have ended."""
    n, size = frame.n, max(frame.size, 1)
    room: float = max(KEPT_CELLS // size, FEWEST_KEPT * size)
    count = max(min((size * n * n) ** (1 / 3), room), loss.least_sample(size))
    wanted, reach, share = float(n), math.inf, 1.0 if 3 * count > n else count / n
    start, caution = point, 1.0
    for _ in range(MOST_ROUNDS):
        sketch = _sketch(frame, loss, point, reach, share)
        if reach == math.inf:
            sample = sketch
        if (step := loss.solve(frame, sketch, point)) is None:
            if sketch.times is None and reach == math.inf:
                break
            wanted, share, caution = 3 * wanted, min(3 * share, 1.0), 3 * caution
            if reach == math.inf:
                continue
        else:
            old, point = point, step.point
            if (flaw := loss.flaw(point)) is not None:
                if reach == math.inf and (sketch.times is None or len(sketch.times) > CERTAIN_ROWS / 2):
                    raise flaw
                point, reach, share = start, math.inf, min(CERTAIN_ROWS / n, 1.0)
                continue
            if sketch.times is None and (outcome := loss.checked(frame, sketch, step, old)) is not None:
                return point, outcome
            doubt = loss.doubtful * sketch.total * math.sqrt(size / len(sketch.residuals))
            caution *= 2 if sketch.times is None else 1
            wanted = 2 * wanted if sketch.times is None else caution * max(doubt, FEWEST_KEPT * size / 4)
        residuals = compute_residuals(sample.observations, sample.roots, point)
        reach, count = _reach_for(
            wanted, sample, loss.distances(residuals, sample.roots, compute_leverage(sample.x), point)
        )
        if count > max(room, sketch.total / 2):  # as where many rows tie: thinning gains nothing
            room *= 4
        share = min(room / count, 1.0)
    raise ConvergenceError(
        "The fit did not converge: its optimality conditions could not be met in float64. This happens where a few "
        "values of a predictor dwarf the others, or columns are nearly collinear. Take logarithms of skewed columns, "
        "or drop a collinear one."
    )


def compute_leverage(x: Array) -> Array:
    return np.einsum("ij,ij->j", x, x)


def _reach_for(wanted: float, sample: Sketch, distances: Array) -> tuple[float, float]:
    """The distance within which about so many rows lie; and how many do, which with ties is more."""
    order = np.argsort(distances)
    counts = np.arange(1.0, len(order) + 1) if sample.times is None else np.cumsum(sample.times[order])
    place = max(int(np.searchsorted(counts, wanted)), 30)
    if place >= len(order) / 2:
        return math.inf, sample.total
    reach = float(distances[order[place]])
    return reach, float(counts[np.count_nonzero(distances <= reach) - 1])


def _sketch(frame: Frame, loss: Loss[Any], point: Point, reach: float, share: float) -> Sketch:
    parts, frozen = frame.reduce(partial(_sort_out, loss, point, reach, share, frame.n), _merge, point)
    arrays = parts[0] if len(parts) == 1 else [np.concatenate(pieces, -1) for pieces in zip(*parts)]
    x, residuals, roots, observations, times = arrays
    return Sketch(x, residuals, roots, observations, times if share < 1 else None, frozen)


_Sorted = tuple[list[tuple[Array, ...]], Any]


def _sort_out(loss: Loss[Any], point: Point, reach: float, share: float, n: int, tile: Tile) -> _Sorted:
    """A `share` of the rows within reach is kept; and more of those that have much leverage or weight."""
    x, residuals, roots, numbers, observations = tile
    if reach == math.inf and share == 1:
        return [(x, residuals, roots, observations.copy(), roots[:0])], None
    leverage, kept = compute_leverage(x), np.arange(len(roots))
    frozen = None
    if reach < math.inf:
        is_frozen = loss.distances(residuals, roots, leverage, point) > reach
        kept, frozen = np.flatnonzero(~is_frozen), loss.freeze(tile, is_frozen, point)
    times = roots[:0]
    if share < 1:
        chances = share * np.maximum(np.maximum(leverage[kept] / max(len(x), 1), roots[kept] ** 2) * n, 1.0)
        draws = (numbers.start + kept if isinstance(numbers, range) else numbers[kept]) * GOLDEN
        drawn = np.flatnonzero(draws - np.floor(draws) < chances)
        kept, times = kept[drawn], np.maximum(1 / chances[drawn], 1.0)
    return [(x.take(kept, axis=1), residuals[kept], roots[kept], observations.take(kept, axis=1), times)], frozen


def _merge(first: _Sorted, second: _Sorted) -> _Sorted:
    return first[0] + second[0], None if first[1] is None else first[1] + second[1]
