"""One target's rows in whitened coordinates, about any line."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from downslope.linalg.kernels.products import prepare
from downslope.linalg.kernels.tiles import tiles
from downslope.linalg.matrices import EPS, Array, column_norms, or_one
from downslope.linalg.parts import Merge, merge_all
from downslope.linalg.rows import Block, Rows
from downslope.linalg.system import System

ROUNDING = 1e-13  # of a line's values: a residual within this is zero
ROW_ROUNDING = 8 * EPS  # bounds the error of one residual, relative to the magnitude of its terms
UNEVEN_ROUNDING = 1e3  # the ratio of the rows' root mean square magnitude to their median, from which it is uneven
SAMPLE_ROWS = 1000


class Point(NamedTuple):
    mix: Array  # turns a tile's observations into their residuals
    rounding: float  # of those, in the target's units
    scale: float = 0.0  # Huber's, in a Tile's units
    has_uneven_rounding: bool = False  # whether some rows' errors far exceed `rounding`, as where a level is an outlier


class Tile(NamedTuple):
    """In `x` and `residuals`, every row is multiplied by its root. Over all rows, x @ x.T is I, less any penalty."""

    x: Array  # (parameters, rows); or none of them, where they are not wanted
    residuals: Array
    roots: Array  # of each row's share of the weight
    numbers: range | Array  # in the source
    observations: Array  # [X - origin, y, 1], transposed and unweighted. The next tile overwrites it.


class Frame:
    def __init__(self, rows: Rows, system: System) -> None:
        """Both are of one target."""
        self.rows, self.system, self.n = rows, system, system.factor.mass.n
        shift, deviations = system.factor.shift[0][: rows.width], column_norms(system.factor.root)
        origin = _round_origin(system.factor.centre[: rows.width], deviations)
        # An outlier would drag y's mean far from the other rows, so y is taken as it is.
        self._origin, self.whitening = np.append(origin, 0.0), system.whitening()
        self.whitening[:, -1] += self.whitening[:, : rows.width] @ (origin - shift)
        self.sizes, self.size = np.append(deviations, [0.0, 1.0]), len(self.whitening)
        self.parameter_indices = np.flatnonzero(np.append(system.kept, [False, system.factor.intercept]))
        prepare(self.size + 1)
        # A line of zeros has no size of its own to judge rounding by. The target's smaller values give one.
        y = next(iter(rows)).y[:, 0]
        sizes = np.sort(np.abs(y[:: 1 + len(y) // SAMPLE_ROWS].astype(np.float64)))
        sizes = sizes[sizes > 0]
        self.response_scale = float(sizes[len(sizes) // 10] if len(sizes) else 1e-3 * system.factor.spread()[0])

    def point_at(self, coef: Array, intercept: float) -> Point:
        mix = np.append(-coef, [1.0, -intercept - self._origin[:-1] @ coef])
        return Point(mix, ROUNDING * (float(self.sizes @ np.abs(mix)) + self.response_scale))

    def calibrate_rounding(self, point: Point, observations: Array, roots: Array) -> Point:
        """With the rounding of the median row among these, which no outlier can inflate."""
        sample = slice(None, None, 1 + len(roots) // SAMPLE_ROWS)
        magnitudes = (np.abs(point.mix) @ np.abs(observations[:, sample]) + self.response_scale) * roots[sample]
        magnitudes.partition(middle := len(magnitudes) // 2)
        rounding = ROUNDING * float(magnitudes[middle]) * math.sqrt(self.n)
        is_uneven = ROUNDING * float(self.sizes @ np.abs(point.mix)) > UNEVEN_ROUNDING * rounding
        return Point(point.mix, rounding, point.scale, is_uneven)

    def passes_through_all_rows(self, point: Point) -> bool:
        return not self.reduce(
            partial(_count_inexact_rows, point, self.response_scale), operator.add, point, with_x=False
        )

    def line_at(self, point: Point) -> tuple[Array, float]:
        coef = 0.0 - point.mix[:-2]
        return coef, 0.0 - point.mix[-1] - self._origin[:-1] @ coef

    def reduce[Result](
        self, task: Callable[[Tile], Result], merge: Merge[Result], point: Point, *, with_x: bool = True
    ) -> Result:
        return self.rows.reduce(partial(_on_tiles, self.reader(point, with_x=with_x), task, merge), merge)

    def reader(self, point: Point, *, with_x: bool) -> Callable[[Block], Iterator[Tile]]:
        unit = self.system.factor.mass.weight**-0.5
        matrix = np.vstack([self.whitening[: None if with_x else 0], point.mix]) * unit
        return partial(_tiles, self._origin, matrix, point, unit)


def compute_residuals(observations: Array, roots: Array, point: Point) -> Array:
    """In a Tile's units. Under uneven rounding, one that is only rounding error is zero."""
    residuals = point.mix @ observations * roots
    if point.has_uneven_rounding:
        residuals[np.abs(residuals) <= compute_residual_errors(observations, roots, point)] = 0.0
    return residuals


def compute_residual_errors(observations: Array, roots: Array, point: Point) -> Array:
    return ROW_ROUNDING * np.abs(point.mix) @ np.abs(observations) * roots


def _count_inexact_rows(point: Point, least_magnitude: float, tile: Tile) -> int:
    magnitudes = (np.abs(point.mix) @ np.abs(tile.observations) + least_magnitude) * tile.roots
    return int(np.count_nonzero(np.abs(tile.residuals) > ROUNDING * magnitudes))


def _round_origin(means: Array, deviations: Array) -> Array:
    """Zero, or a number of few bits near a mean that is far from it, so that subtracting is nearly always exact.

    An indicator keeps its zeros, which isolate the other levels from an outlier's coefficient.
    """
    steps = np.ldexp(2.0, np.frexp(or_one(deviations))[1])
    origin = np.round(means / steps) * steps
    return np.where((np.abs(origin) > 2 * steps) & (origin != 1), origin, 0.0)


def _tiles(origin: Array, matrix: Array, point: Point, unit: float, block: Block) -> Iterator[Tile]:
    start = 0
    for observations in tiles(block if block.w is None else replace(block, w=None), origin):
        both, own = matrix @ observations, slice(start, start := start + observations.shape[1])
        if block.w is not None:
            both *= (roots := np.sqrt(block.w[own], dtype=np.float64))
        roots = (observations[-1] if block.w is None else roots) * unit
        residuals = compute_residuals(observations, roots, point) if point.has_uneven_rounding else both[-1]
        yield Tile(both[:-1], residuals, roots, block.row[own], observations)


def _on_tiles[Result](
    reader: Callable[[Block], Iterator[Tile]], task: Callable[[Tile], Result], merge: Merge[Result], block: Block
) -> Result:
    return merge_all(merge, map(task, reader(block)))
