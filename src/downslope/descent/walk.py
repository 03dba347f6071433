"""A line on its way down: who moves it, and the record of where it has been."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from downslope.descent.gauge import Gauge
from downslope.descent.history import History, Steps, require_room
from downslope.descent.loop import Method, Observation, Run
from downslope.descent.settings import DEFAULT_TOL, NEAR_ENOUGH, Descent
from downslope.linalg.matrices import Array
from downslope.linalg.refinement import Line

NO_TRAIL = np.empty((0, 0, 0))


class Trail:
    """The parameters after every update, if they are wanted."""

    def __init__(self, shape: tuple[int, ...], *, wanted: bool) -> None:
        self.wanted, self._shape, self._count = wanted, shape, 0
        self._runs = [np.empty((0, *shape))]

    def room_for(self, updates: int) -> Array:
        """An array to write them into, which is empty if they are not wanted."""
        if not self.wanted:
            return NO_TRAIL
        self._count += updates
        require_room(self._count, math.prod(self._shape))
        self._runs.append(np.empty((updates, *self._shape)))
        return self._runs[-1]

    def add(self, parameters: Array) -> None:
        if self.wanted:
            self.room_for(1)[0] = parameters

    def joined(self) -> Array:
        return np.concatenate(self._runs)


class Mover(ABC):
    """Takes the steps. It is given an Objective and never a Gauge, so it cannot know the optimum."""

    parameters: Array  # (targets, columns + 1), the intercept last
    max_epochs: int
    at_rest = False  # whether rounding allows no further step

    @abstractmethod
    def advance(self, epoch: int, trail: Trail) -> None:
        """One epoch."""

    def blew_up(self, seen: list[Observation]) -> bool:
        return False

    def hopeless(self, seen: list[Observation], tol: float, first_epoch: int) -> bool:
        """Distances before `first_epoch` are not comparable with the later ones."""
        return False


class Walk(Method):
    def __init__(self, mover: Mover, gauge: Gauge, as_model: Callable[[Line], Any] | None, settings: Descent) -> None:
        self._mover, self._gauge, self._as_model = mover, gauge, as_model
        self.max_epochs = mover.max_epochs
        self._path: list[Array] = []
        self._trail = Trail(mover.parameters.shape, wanted=settings.record == "step")
        self._tol = settings.tol or DEFAULT_TOL
        self._first_near_epoch = 0  # from which the distance includes each parameter's own error

    def step(self, epoch: int) -> None:
        self._mover.advance(epoch, self._trail)

    def observe(self) -> Observation:
        self._path.append(now := self._mover.parameters.copy())
        seen = self._gauge.observe(now[:, :-1].T, now[:, -1])
        if self._mover.at_rest:  # it has been corrected on the rows as the optimum has, which is no more accurate
            return seen._replace(at_rest="converged" if seen.distance < NEAR_ENOUGH else "stuck")
        if seen.distance <= self._tol:
            self._first_near_epoch = self._first_near_epoch or len(self._path) - 1
            if (distance := self._gauge.measure_components(now[:, :-1].T, now[:, -1], self._tol)) > self._tol:
                return seen._replace(distance=distance)
        return seen

    def keep(self) -> None:
        """The path has every epoch already."""

    def model(self) -> Any:
        assert self._as_model is not None
        return self._as_model(self.line_at(-1))

    def blew_up(self, seen: list[Observation]) -> bool:
        return self._mover.blew_up(seen)

    def hopeless(self, seen: list[Observation], tol: float) -> bool:
        return self._mover.hopeless(seen, tol, self._first_near_epoch)

    def line_at(self, epoch: int) -> Line:
        return self._gauge.line(self._path[epoch][:, :-1].T.copy(), self._path[epoch][:, -1].copy())

    def history(self, run: Run, reduction: str) -> History:
        path, steps = np.array(self._path), None
        if self._trail.wanted:
            lines = self._trail.joined()
            steps = Steps(self._gauge.losses(lines), lines[..., :-1], lines[..., -1])
        optimum = self._gauge.least_loss()
        return run.history(
            coef=path[..., :-1], intercept=path[..., -1], optimum=optimum, reduction=reduction, steps=steps
        )
