"""The exact solver for columns whose cross products are at hand. Each solution starts from the last."""

import numpy as np

from downslope.errors import ConvergenceError
from downslope.linalg.kernels import active
from downslope.linalg.kernels.active import COST, LINEAR, ORIGIN, PULL, RIDGE, VALUE
from downslope.linalg.lasso.costs import Costs, Watch
from downslope.linalg.matrices import EPS, Array

ROUND_CELLS = 1 << 27  # of cross products, read between two chances for Ctrl-C
ROUNDS_A_COLUMN = 50  # far more than any problem has needed


class ActiveSet:
    """Columns stand in slots. There is room for `len(gram)`, of which the first `size` are in use."""

    def __init__(self, gram: Array) -> None:
        self.gram, self.size, self._count = gram, 0, 0
        self._state, self._unit_cost = np.zeros((9, len(gram))), np.zeros(len(gram))
        self._upper, self._free = np.empty((len(gram) + 1, len(gram) + 1)), np.zeros(len(gram) + 1, np.intp)

    @property
    def values(self) -> Array:
        return self._state[VALUE, : self.size]

    def idle(self) -> Array:
        """Flags for the slots that could take another column."""
        flags = self.values == 0
        flags[self._free[: self._count]] = False
        return flags

    def with_room(self, room: int) -> ActiveSet:
        larger, size, count = ActiveSet(np.empty((room, room))), self.size, self._count
        larger.size, larger._count, larger._free[:count] = size, count, self._free[:count]
        larger.gram[:size, :size], larger._upper[:count, :count] = self.gram[:size, :size], self._upper[:count, :count]
        larger._state[:, :size], larger._unit_cost[:size] = self._state[:, :size], self._unit_cost[:size]
        return larger

    def fill(self, slots: Array, linear: Array, costs: Costs) -> None:
        """With these columns' products with the target, and their costs. They start nearest zero."""
        self._state[RIDGE:VALUE, slots], self._state[VALUE, slots] = costs[1:], costs.rest()
        self._state[LINEAR, slots], self._unit_cost[slots] = linear, costs.unit_cost
        self.size = max(self.size, int(slots.max(initial=-1)) + 1)

    def solve(self, l1: float, watch: Watch) -> Array:
        self._state[COST], rounds = l1 * self._unit_cost, max(1, min(1000, ROUND_CELLS // (self.size + 1) ** 2))
        if not self.size:
            return self.values
        for _ in range(1 + ROUNDS_A_COLUMN * self.size // rounds):
            self._count, done = active.settle(
                self.gram, self._state, self.size, self._upper, self._free, self._count, rounds
            )
            if not np.abs(self.values).max() < 1 / EPS:  # only rounding error gives standardized values so large
                break
            if done:
                return self.values.copy()
            watch.tick()
        raise ConvergenceError(
            f"The active-set method did not converge at l1={l1:g}, because columns are nearly collinear or weights "
            "very uneven. Add a small l2, such as ds.Scaled(1e-8)."
        )

    def start_again_from(self, pull: Array) -> None:
        """With a more accurate gradient at the present values than the cross products give."""
        self._state[ORIGIN, : self.size], self._state[LINEAR, : self.size] = self.values, pull
        self._state[PULL, : self.size] = pull - self._state[RIDGE, : self.size] * self.values
