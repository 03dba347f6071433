"""Automatic mini-batch descent: variance-reduced steps (SVRG) on whitened rows."""

from collections.abc import Iterator

import numpy as np

from downslope.descent.automatic import MAX_NEWTON_STEPS, Automatic
from downslope.descent.batches import BatchLoss, Window, Windows, epoch_order
from downslope.descent.compiled_steps import CompiledSteps
from downslope.descent.objective import Objective
from downslope.descent.rules import Rule
from downslope.descent.walk import NO_TRAIL, Trail
from downslope.linalg.kernels.tiles import NO_WEIGHTS, tiles
from downslope.linalg.matrices import EPS, Array, column_norms, or_one
from downslope.linalg.rows import Block

MAX_OWN_EPOCHS = 1000  # after which Newton steps finish
EPOCH_REACH = 8.0  # the most that an epoch's steps add up to: more would add only noise
ROUNDING = 8 * EPS  # of a gradient, relative to the terms that it sums


class VarianceReduced(Automatic):
    """A batch estimates only how the gradient has changed since the epoch began; the factor gives the rest.

    The noise therefore shrinks with the error, and the steps settle.
    """

    max_epochs = MAX_OWN_EPOCHS + MAX_NEWTON_STEPS + 1

    def __init__(
        self, objective: Objective, start: Array, batch_size: int, shuffler: np.random.Generator | None
    ) -> None:
        super().__init__(objective, start)
        self._batch_size, self._shuffler = batch_size, shuffler
        system, mass = objective.system, objective.factor.mass
        # Turn the whitened coordinates so that the penalty, too, acts on each by itself.
        penalty, self._turn = np.linalg.eigh(system.whitener.T @ (objective.penalty[:, None] * system.whitener))
        self._loss = BatchLoss(1.0, penalty, intercept=False)
        self._whitening = self._turn.T @ system.whitening()[: len(self._turn)] * np.sqrt(mass.n / mass.weight)
        self._windows = Windows(objective.rows, mass.n, batch_size, self._whiten)
        steepest = max(float(np.einsum("ij,ij->i", window.x, window.x).max()) for window in self._windows)
        # Set by the row of largest leverage: the mean would diverge on heavy tails.
        self._rate = min(1 / (1 + steepest / batch_size), EPOCH_REACH * batch_size / mass.n) / 2

    def _whiten(self, block: Block) -> Window:
        x, filled = np.empty((len(block), len(self._turn))), 0
        for tile in tiles(block, self.objective.factor.shift[0]):
            np.matmul(tile.T, self._whitening.T, out=x[filled : filled + tile.shape[1]])
            filled += tile.shape[1]
        return Window(x, np.empty((0, 0)), NO_WEIGHTS)

    def own_steps(self, trail: Trail) -> Iterator[Array]:
        objective = self.objective
        for _ in range(MAX_OWN_EPOCHS):
            white = objective.white_gradient(self.coef)
            terms = objective.system.scale @ np.abs(self.coef) + column_norms(objective.factor.projection)
            if (column_norms(white) <= ROUNDING * terms).all():
                return
            yield self._epoch(white, trail)

    def _epoch(self, white: Array, trail: Trail) -> Array:
        gradient = np.zeros((white.shape[1], len(white) + 1))  # the kernel's parameters end with an intercept
        gradient[:, :-1] = (white / self.objective.unit).T @ self._turn
        move = self._pass_over_rows(gradient, trail)
        length = -(gradient * move).sum(axis=1) / or_one((move * move).sum(axis=1))  # an exact line search
        # Rows in a misleading order can steer an epoch badly. Smaller steps follow the full gradient more closely.
        if (length**2 * (move * move).sum(axis=1) < 0.5 * (gradient * gradient).sum(axis=1)).any():
            self._rate /= 2
        return self._after(move * length[:, None]).T

    def _pass_over_rows(self, gradient: Array, trail: Trail) -> Array:
        move, size = np.zeros(gradient.shape), self._batch_size
        steps = CompiledSteps(self._loss, Rule(), move, drift=2 * gradient)
        for window in self._windows:
            # A last, short batch would be noisier than the rate allows, and the full gradient has its rows.
            order = epoch_order(len(window.x), self._shuffler)[: len(window.x) // size * size]
            room = trail.room_for(len(order) // size)
            moves = np.empty((len(room), *move.shape)) if trail.wanted else NO_TRAIL
            steps.step_through(window, order, size, self._rate, moves)
            if trail.wanted:
                room[:] = self.with_intercept(self._after(moves))
        return move

    def _after(self, move: Array) -> Array:
        """The coefficients, a row for each target, after a move in whitened coordinates."""
        objective = self.objective
        return self.coef.T + move[..., :-1] @ self._turn.T @ objective.system.whitener.T * objective.unit[:, None]
