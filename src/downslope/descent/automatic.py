"""What the two methods without a rate share: they move the coefficients, and the intercept follows."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain

import numpy as np

from downslope.descent.objective import Objective
from downslope.descent.walk import Mover, Trail
from downslope.linalg.matrices import EPS, Array, column_norms

MAX_NEWTON_STEPS = 20  # each gains at least a digit


class Automatic(Mover):
    def __init__(self, objective: Objective, start: Array) -> None:
        self.objective, self.parameters = objective, start.copy()
        self.coef = objective.within_reach(start[:, :-1].T) if start.any() else start[:, :-1].T
        self._epochs: Iterator[Array] | None = None

    @abstractmethod
    def own_steps(self, trail: Trail) -> Iterator[Array]:
        """The coefficients after each epoch, until rounding stalls the method."""

    def advance(self, epoch: int, trail: Trail) -> None:
        self._epochs = self._epochs or chain(self.own_steps(trail), self._newton_steps())
        if (coef := next(self._epochs, None)) is not None:
            self.coef, self.parameters = coef, self.with_intercept(coef.T)
        elif not self.at_rest:
            line = self.objective.corrected_on_rows(self.coef)
            self.parameters, self.at_rest = np.column_stack([line.coef.T, line.intercept]), True
        trail.add(self.parameters)

    def _newton_steps(self) -> Iterator[Array]:
        """Columns too nearly dependent for the method's own steps are finished by steps with the whole curvature."""
        objective, last_size = self.objective, np.full(self.coef.shape[1], np.inf)
        coef, scale = objective.within_reach(self.coef), objective.system.scale[:, None]
        for _ in range(MAX_NEWTON_STEPS):
            step = objective.system.whitener @ objective.white_gradient(coef)
            size = column_norms(step * scale)
            if not (size < last_size / 10).any():
                return
            yield (coef := coef - step)
            last_size = np.where(size > EPS * column_norms(coef * scale), np.minimum(size, last_size), 0.0)

    def with_intercept(self, coef: Array) -> Array:
        """The best one for each row of coefficients."""
        intercept = self.objective.y_centre - coef @ self.objective.x_centre
        return np.concatenate([coef, intercept[..., None]], axis=-1)
