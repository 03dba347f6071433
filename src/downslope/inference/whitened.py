"""Rows in the fit's whitened coordinates, from which leverages, robust errors and checks all follow."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from downslope.linalg.factor import error_mix
from downslope.linalg.kernels.tiles import tiles
from downslope.linalg.matrices import Array, or_one
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block
from downslope.linalg.system import FULL_LEVERAGE, System


class WhiteTile(NamedTuple):
    """Over all the fitted rows, x @ x.T is the identity, and each row of `errors` has length 1."""

    rows: slice  # within the block
    x: Array  # (parameters, rows)
    errors: Array  # (targets, rows)

    def leverage(self) -> Array:
        return np.einsum("ij,ij->j", self.x, self.x)

    def scores(self) -> Array:
        """(targets, parameters, rows)"""
        return self.x * self.errors[:, None]


def squares_of(scores: Array) -> Array:
    """For each target, the sum of its scores' outer products."""
    return np.array([one @ one.T for one in scores])


class Whitener:
    def __init__(self, system: System, line: Line) -> None:
        factor = system.factor
        self._origin = factor.shift[0]
        to_errors = factor.for_tiles(error_mix(line.coef)) / or_one(line.residual)[:, None]
        self._matrix = np.vstack([system.whitening(), to_errors]) / math.sqrt(factor.mass.weight)
        self.size = len(self._matrix) - len(to_errors)

    def __call__(self, block: Block, length: int = 0) -> Iterator[WhiteTile]:
        start = 0
        for tile in tiles(block, self._origin, length):
            both, stop = self._matrix @ tile, start + tile.shape[1]
            yield WhiteTile(slice(start, stop), both[: self.size], both[self.size :])
            start = stop


@np.errstate(divide="ignore", invalid="ignore")
def deletion_effects(leverage: Array, errors: Array, df: int, rank: int) -> tuple[Array, Array]:
    """The residual studentized by the fit without its row, and Cook's distance. `errors` has length 1."""
    room = np.where(leverage > FULL_LEVERAGE, np.nan, 1 - leverage)
    share = np.minimum(errors * errors / room, 1.0)  # of the sum of squares, that deleting the row would remove
    studentized = np.copysign(np.sqrt(share * ((df - 1) or np.nan) / (1 - share)), errors)
    return studentized, share * (leverage / room) * (df / (rank or 1))
