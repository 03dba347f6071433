"""One search by BFGS, on NumPy vectors.

Its line search asks only for Wolfe's weak conditions. An exact one would land on a function's kinks and stick there;
this one steps across them, and so BFGS learns them as very sharp valleys.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from downslope.linalg.matrices import Array

DENSE_LIMIT = 200  # parameters, up to which the inverse Hessian is kept whole
MEMORY = 30  # steps that stand for it beyond that
MAX_TRIALS = 80  # of a step's length
SUFFICIENT_FALL, FLATTER = 1e-4, 0.9  # Wolfe's, as shares of the first slope


class Point(NamedTuple):
    position: Array
    loss: float
    gradient: Array

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(np.isfinite(self.gradient).all())


class Search:
    def __init__(self, evaluate: Callable[[Array], Point], start: Point, inverse: Array | None, noise: float) -> None:
        """`inverse` is a first guess at the inverse Hessian. `noise` is the share of a loss that may be rounding."""
        self.here, self._evaluate, self._inverse, self._noise = start, evaluate, inverse, noise
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=MEMORY)

    def step(self) -> bool:
        """Whether it found anywhere to go."""
        if (there := self._line_search(-self._scaled(self.here.gradient))) is None:
            return False
        move, change = there.position - self.here.position, there.gradient - self.here.gradient
        if 0 < move @ change < math.inf and change @ change > 0:
            self._learn(move, change)
        self.here = there
        return True

    def _scaled(self, gradient: Array) -> Array:
        """The inverse Hessian times it."""
        if self._inverse is not None:
            return self._inverse @ gradient
        if not self._pairs:
            return gradient / (np.abs(gradient).max() or 1.0)
        shares = []
        for move, change in reversed(self._pairs):
            shares.append(move @ gradient / (move @ change))
            gradient = gradient - shares[-1] * change
        move, change = self._pairs[-1]
        scaled = gradient * (move @ change / (change @ change))
        for (move, change), share in zip(self._pairs, reversed(shares)):
            scaled += (share - change @ scaled / (move @ change)) * move
        return scaled

    def _learn(self, move: Array, change: Array) -> None:
        if len(move) > DENSE_LIMIT:
            self._pairs.append((move, change))
            return
        bend = move @ change
        inverse = np.eye(len(move)) * (bend / (change @ change)) if self._inverse is None else self._inverse
        expected = inverse @ change
        half = np.outer(move / bend, (1 + change @ expected / bend) / 2 * move - expected)
        self._inverse = inverse + (half + half.T)

    def _line_search(self, direction: Array) -> Point | None:
        here, slope = self.here, self.here.gradient @ direction
        too_short, too_long, length, found = 0.0, math.inf, 1.0, None
        for _ in range(MAX_TRIALS if slope < 0 else 0):
            if np.array_equal(position := here.position + length * direction, (found or here).position):
                break
            there = self._evaluate(position)
            rise, new_slope = there.loss - here.loss, there.gradient @ direction
            # Near the bottom a fall is lost in rounding, but the slopes still show it.
            is_level = rise <= self._noise * abs(here.loss) and new_slope <= -FLATTER * slope
            if not (there.is_finite and (rise <= SUFFICIENT_FALL * length * slope or is_level)):
                too_long = length
            elif new_slope < FLATTER * slope:
                too_short, found = length, there
            else:
                return there
            if too_long == math.inf:
                length *= 4
            elif too_short:
                length = (too_short + too_long) / 2
            else:  # to the bottom of a parabola, within reason
                share = -slope * length / (2 * (rise - slope * length))
                length *= min(share, 0.5) if share > 0.1 else 0.1
        return found
