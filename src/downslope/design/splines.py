"""`bs` and `ns`: B-splines and natural cubic splines, with R's knots and columns."""

import math
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from downslope.design.bases import Basis, Use
from downslope.errors import FormulaError
from downslope.linalg.matrices import Array
from downslope.linalg.parts import Parts
from downslope.linalg.ranks import quantiles
from downslope.tables.table import Batch

COMPILE_FROM_ROWS = 1 << 14


class Shape(NamedTuple):
    degree: int
    natural: bool  # straight beyond the outer knots
    knots: tuple[float, ...]  # the inner ones, if they were given


class Spline(Basis):
    knots: tuple[float, ...]  # the least value, the inner knots, the greatest
    degree: int
    natural: bool

    @classmethod
    def learn(cls, use: Use, parts: Parts[Batch], values_of: Callable[[Batch], Array]) -> Self:
        """The inner knots stand at evenly spaced quantiles."""
        degree, natural, given = use.shape
        count = 0 if given else use.size - (1 if natural else degree)
        if (knots := quantiles(parts, values_of, np.linspace(0, 1, count + 2))) is None:
            raise use.no_rows()
        low, *inner, high = knots.tolist()
        if given and not low < given[0] <= given[-1] < high:
            raise FormulaError(f"{use.label}: the knots must lie strictly between the least value and the greatest.")
        if low == high or (inner and (inner[-1] == low or inner[0] == high)):
            raise FormulaError(f"{use.label}: too many of the values are equal to place its knots. Give knots=[...].")
        return cls((low, *(given or _off_the_ends(np.array(inner), low, high)), high), degree, natural)

    @property
    def size(self) -> int:
        return len(self.knots) - 2 + (1 if self.natural else self.degree)

    def columns(self, x: Array) -> list[Array]:
        return self._values(self._pieces, x)

    def slopes(self, x: Array) -> list[Array]:
        return [column / (self.knots[-1] - self.knots[0]) for column in self._values(self._pieces.derivative(), x)]

    def _values(self, pieces: Any, x: Array) -> list[Array]:
        x = (x - self.knots[0]) / (self.knots[-1] - self.knots[0])
        if len(x) < COMPILE_FROM_ROWS or "numba" not in sys.modules:  # loading it takes longer than this
            return list(pieces(x).T.copy())
        from downslope.linalg.kernels.pieces import evaluate_pieces

        evaluate_pieces(pieces.c.transpose(1, 2, 0).copy(), pieces.x, x, out := np.empty((self.size, len(x))))
        return list(out)

    @cached_property
    def _pieces(self) -> Any:
        """The columns as polynomials between the knots, on a scale from 0 to 1."""
        from scipy.interpolate import BSpline, PPoly

        knots, degree = (np.array(self.knots) - self.knots[0]) / (self.knots[-1] - self.knots[0]), self.degree
        padded, breaks = np.pad(knots, degree, "edge"), np.unique(knots)
        mix = np.eye(len(padded) - degree - 1)[:, 1:]  # the intercept stands for the first
        if self.natural:  # those mixtures that do not bend at the ends
            mix = mix @ np.linalg.qr(BSpline(padded, mix, degree)([0, 1], 2).T, mode="complete")[0][:, 2:]
        spline = BSpline(padded, mix, degree)
        pieces = np.array([spline(breaks, power) / math.factorial(power) for power in range(degree, -1, -1)])
        if not self.natural:
            return PPoly(pieces[:, :-1], breaks)
        pieces = np.concatenate([pieces[:, :1], pieces], axis=1)  # with a straight piece beyond each end
        pieces[:-2, [0, -1]] = 0.0
        pieces[-1, 0] -= pieces[-2, 0]
        return PPoly(pieces, [-1.0, *breaks, 2.0])


def _off_the_ends(inner: Array, low: float, high: float) -> list[float]:
    """Where many values are equal, a knot can fall on an end. R moves it an eighth of the way to the next."""
    if low in inner:
        inner[inner == low] += (inner[inner > low][0] - low) / 8
    if high in inner:
        inner[inner == high] -= (high - inner[inner < high][-1]) / 8
    return list(inner.tolist())
