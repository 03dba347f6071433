"""For more kept columns than a factor can hold: coordinate descent finds them, and conjugate gradients finish."""

from functools import partial

import numpy as np

from downslope.errors import ConvergenceError
from downslope.linalg.kernels.sweeps import combine, products, sweep
from downslope.linalg.lasso.bowl import Solutions
from downslope.linalg.lasso.columns import HeldColumns
from downslope.linalg.lasso.costs import Costs, Watch
from downslope.linalg.matrices import Array
from downslope.linalg.threads import thread_map

EXACT, ROUGH = 1e-10, 1e-3  # of the typical cost: by how much a pull may be out of balance
ROUNDING = 2e-14  # of the target's size, below which none can be measured
QUICK = 0.5  # while each sweep shrinks the imbalance by this, sweeps are the cheaper
CONJUGATE_GAIN, MOST_CONJUGATE_STEPS = 1e-2, 400
MOST_ROUNDS = 2000
CHAINS = 2  # a long path is walked by so many, each taking every other penalty


def descend_path(
    columns: HeldColumns,
    target: int,
    costs: Costs,
    penalties: Array,
    start: Array,
    watch: Watch,
    found: Solutions,
    *,
    rough: bool,
) -> None:
    """Fills in `found` for each penalty."""
    chains = 1 if rough else min(CHAINS, len(penalties))  # rough paths are folds', which already share the cores
    walk = partial(_walk, columns.sparse, columns.targets[target], costs, start, watch, ROUGH if rough else EXACT)
    list(thread_map(lambda first: walk(*(part[first::chains] for part in (penalties, *found))), range(chains)))


def _walk(
    x: tuple[Array, Array, Array, Array],
    y: Array,
    costs: Costs,
    start: Array,
    watch: Watch,
    share: float,
    penalties: Array,
    found: Array,
    violations: Array,
) -> None:
    state = _Descent(x, y, costs, watch)
    typical = float(np.median(costs.unit_cost[costs.low < costs.high])) if (costs.low < costs.high).any() else 0.0
    for number, l1 in enumerate(penalties):
        guess = found[number - 1] if number else start
        if number > 1 and penalties[number - 2] > penalties[number - 1]:  # the path is straight between changes
            trend = (penalties[number - 1] - l1) / (penalties[number - 2] - penalties[number - 1])
            ahead = guess + min(trend, 2.0) * (guess - found[number - 2])
            guess = np.clip(np.where(ahead * guess > 0, ahead, 0.0), costs.low, costs.high)
        violations[number] = max(share * min(l1 * typical or 1, 1e-2), ROUNDING)
        found[number] = state.solved(l1, guess, violations[number])
        watch.tick(1)


class _Descent:
    def __init__(self, x: tuple[Array, Array, Array, Array], y: Array, costs: Costs, watch: Watch) -> None:
        self._x, self._y, self._watch = x, y, watch
        self._unit_cost, self._costs = costs.unit_cost, np.array(costs)
        self._movable = np.flatnonzero(costs.low < costs.high)
        self._work = np.empty(len(y))

    def solved(self, l1: float, guess: Array, tolerance: float) -> Array:
        self._costs[0], self._u = l1 * self._unit_cost, guess.copy()
        self._measure()
        for _ in range(MOST_ROUNDS):
            if (imbalance := self._sweep(self._movable)) <= tolerance:
                return self._u
            kept, before = self._movable[self._u[self._movable] != 0], np.inf
            while tolerance / 2 < imbalance < QUICK * before:
                before, imbalance = imbalance, self._sweep(kept)
            if imbalance > tolerance / 2:
                self._conjugate(max(CONJUGATE_GAIN * imbalance, tolerance / 3))
        raise ConvergenceError(
            f"Coordinate descent did not converge in {MOST_ROUNDS:,} iterations at l1={l1:g} (KKT violation "
            f"{imbalance:.0e}, tolerance {tolerance:.0e}). Increase l1, or add a small l2."
        )

    def _measure(self) -> None:
        kept = np.flatnonzero(self._u)
        self._shift = combine(self._x, kept, self._u[kept], self._work)
        self._residual = self._y - self._work

    def _sweep(self, columns: Array) -> float:
        self._watch.tick()
        self._shift, imbalance = sweep(self._x, self._costs, columns, self._u, self._residual, self._shift)
        return float(imbalance)

    def _curvature(self, columns: Array, ridge: Array, step: Array) -> Array:
        self._watch.tick()
        shift = combine(self._x, columns, step, self._work)
        return products(self._x, columns, self._work, -shift) + ridge * step

    def _conjugate(self, goal: float) -> None:
        """On the coefficients at neither zero nor a bound; then as far that way as helps, within their segments."""
        free = np.flatnonzero((self._u != 0) & (self._u > self._costs[2]) & (self._u < self._costs[3]))
        costs, u = Costs(*self._costs[:, free]), self._u[free]
        cost, ridge = costs[:2]
        low = np.where((cost > 0) & (u > 0), np.maximum(costs.low, 0), costs.low)
        high = np.where((cost > 0) & (u < 0), np.minimum(costs.high, 0), costs.high)
        first = products(self._x, free, self._residual, self._shift) - ridge * u - cost * np.sign(u)
        pull, step, direction, square = first.copy(), np.zeros(len(free)), 0.0, 1.0
        for count in range(MOST_CONJUGATE_STEPS):
            if np.abs(pull).max(initial=0.0) <= goal:
                break
            square, earlier = pull @ (scaled := pull / (1 + ridge)), square
            direction = scaled + square / earlier * direction
            bent = self._curvature(free, ridge, direction)
            length = square / max(direction @ bent, ROUNDING * square)
            step += length * direction
            pull -= length * bent
            if count % 8 == 7 and _is_far_outside(u, step, low, high):
                break
        for _ in range(30):
            moved = np.clip(u + step, low, high)
            change = moved - u
            if np.array_equal(moved, u + step) or change @ (first - self._curvature(free, ridge, change) / 2) > 0:
                self._u[free] = moved
                return self._measure()
            step /= 4


def _is_far_outside(u: Array, step: Array, low: Array, high: Array) -> bool:
    """Then the free coefficients are the wrong ones, and more steps on them would be wasted."""
    outside = u + step - np.clip(u + step, low, high)
    return bool(outside @ outside > 0.01 * (step @ step))
