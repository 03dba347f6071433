"""What each coefficient costs and where it may lie, in units that give every column and the target a size of 1."""

import threading
from typing import NamedTuple

import numpy as np

from downslope.errors import DataError
from downslope.linalg.factor import CONSTANT, deviations
from downslope.linalg.matrices import Array, or_one
from downslope.linalg.penalty import Scaled
from downslope.progress import Progress
from downslope.structs import Frozen


class Limits(NamedTuple):
    """By column."""

    low: Array
    high: Array
    exempt: Array  # flags, for no penalty

    @classmethod
    def none(cls, width: int) -> Limits:
        return cls(np.full(width, -np.inf), np.full(width, np.inf), np.zeros(width, dtype=bool))

    def reached_by(self, coef: Array) -> Array:
        """For each column, whether some target's coefficient is at a bound."""
        return ((coef == self.low[:, None]) | (coef == self.high[:, None])).any(axis=1)


class Costs(NamedTuple):
    """Half the objective adds l1 * unit_cost * |u| + ridge * u^2 / 2 for each coefficient u."""

    unit_cost: Array
    ridge: Array
    low: Array
    high: Array

    def rest(self) -> Array:
        """The coefficients nearest zero."""
        return np.clip(0.0, self.low, self.high)

    def take(self, columns: Array) -> Costs:
        return Costs(*(part[columns] for part in self))

    def compute_violations(self, values: Array, pulls: Array, l1: float | Array) -> Array:
        """Each coefficient's violation of the optimality conditions. At the optimum, none is positive."""
        gradient = pulls - self.ridge * values
        return np.maximum(*compute_descent_rates(values, gradient, l1 * self.unit_cost, self.low, self.high))

    def outward(self, pull: Array) -> Array:
        """For coefficients at zero, how hard they are pulled in a direction that is open to them."""
        found, closed = np.abs(pull), np.flatnonzero((self.low >= 0) | (self.high <= 0))
        found[..., closed] *= np.where(pull[..., closed] > 0, self.high[closed] > 0, self.low[closed] < 0)
        return found


def compute_descent_rates(values: Array, gradient: Array, costs: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """How fast the objective falls as each coefficient moves up, and down; -inf where a bound is in the way.

    `gradient` is the smooth part's negative gradient, and `costs` multiply the absolute values.
    """
    upward = np.where(values < high, gradient - np.where(values >= 0, costs, -costs), -np.inf)
    downward = np.where(values > low, np.where(values > 0, costs, -costs) - gradient, -np.inf)
    return upward, downward


class Units(Frozen):
    """Arrays over the columns and then the targets."""

    width: int
    mean: Array
    size: Array  # the root mean square about the centre, which is zero without an intercept
    intercept: bool

    def __post_init__(self) -> None:
        if not np.isfinite(self.size**2).all():
            raise DataError("l1, bounds and exempt need values between 1e-150 and 1e150. Change the columns' units.")

    @property
    def targets(self) -> int:
        return len(self.mean) - self.width

    @property
    def centre(self) -> Array:
        return self.mean if self.intercept else np.zeros(len(self.mean))

    @property
    def inverse(self) -> Array:
        """Of the sizes; zero for what varies only by rounding."""
        return np.where(self.size > CONSTANT * np.abs(self.centre), 1 / or_one(self.size), 0.0)

    def _per_unit(self, target: int) -> Array:
        """The coefficient that a standardised one of 1 stands for."""
        return or_one(self.size[self.width + target]) / or_one(self.size[: self.width])

    def costs(self, target: int, limits: Limits, l2: float, *, scaled: bool) -> Costs:
        """`scaled` is about l1."""
        size, per_unit = or_one(self.size[: self.width]), self._per_unit(target)
        spread = deviations(self.size[: self.width], self.mean[: self.width], intercept=self.intercept)
        unit_cost = ~limits.exempt * (spread if scaled else 1.0) / (2 * size * or_one(self.size[self.width + target]))
        ridge = ~limits.exempt * float(l2) * ((spread if isinstance(l2, Scaled) else 1.0) / size) ** 2
        varies, rest = self.inverse[: self.width] > 0, np.clip(0.0, limits.low, limits.high)
        return Costs(unit_cost, ridge, *(np.where(varies, end, rest) / per_unit for end in (limits.low, limits.high)))

    def coefficients(self, u: Array, target: int, limits: Limits) -> Array:
        """In place of the rows of `u`. Those at a bound are at it exactly."""
        per_unit = self._per_unit(target)
        ends = [(end, u == end / per_unit) for end in (limits.low, limits.high) if np.isfinite(end).any()]
        u *= per_unit
        for end, is_reached in ends:
            np.copyto(u, end, where=is_reached)
        return np.clip(u, limits.low, limits.high, out=u) if ends else u


class Watch(Progress):
    """Counts solved penalties from any thread. Once the block is left, as by Ctrl-C, the threads stop too."""

    def __init__(self, total: int) -> None:
        super().__init__("Solving")
        self._total, self._done, self._lock, self._is_over = total, 0, threading.Lock(), False

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_over = True
            super().__exit__()

    def tick(self, solved: int = 0) -> None:
        with self._lock:
            if self._is_over:
                raise InterruptedError
            self._done += solved
            if self.due():
                self.show(min(self._done / self._total, 1.0), f"{self._done:,} of {self._total:,} penalties")
