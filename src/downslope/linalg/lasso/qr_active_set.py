"""An active-set method on a QR factorization, for problems whose Gram matrix loses too many digits.

It solves for a step from a point whose gradient is known accurately, so its tolerances shrink with that step.
"""

import numpy as np
from scipy.linalg import cho_solve, qr, qr_delete, solve_triangular

from downslope.errors import ConvergenceError
from downslope.linalg.lasso.costs import compute_descent_rates
from downslope.linalg.matrices import EPS, Array, column_norms, or_one
from downslope.linalg.system import ALIAS_TOLERANCE

MAX_ITERATIONS_PER_COLUMN = 20
COST_TOLERANCE = 1e-12  # a violation within this fraction of the penalty's gradient is rounding error
INITIAL_PIVOT = 1e-8  # of a column's norm; a column with less joins the free set only if it must


class QrActiveSet:
    """Minimizes `|matrix @ step|² / 2 - gradient @ step + costs @ |start + step|` between `low` and `high`.

    A free coefficient moves within one segment, on which its absolute value is linear. `magnitudes` are the columns'
    uncentered norms, which set the level of their rounding errors.
    """

    def __init__(self, matrix: Array, magnitudes: Array, costs: Array, low: Array, high: Array, start: Array) -> None:
        self._matrix, self._magnitudes, self._costs, self._low, self._high = matrix, magnitudes, costs, low, high
        self._norms, self._signs, self.values = or_one(column_norms(matrix)), np.sign(start), start.copy()
        self._free = np.flatnonzero((start != 0) & (low < start) & (start < high))
        q, r, order = qr(matrix[:, self._free] / self._norms[self._free], mode="economic", pivoting=True)
        rank = np.count_nonzero(np.abs(r.diagonal()) > INITIAL_PIVOT)
        self._free = self._free[order[:rank]]
        self._q, self._r = q[:, :rank], r[:rank, :rank] * self._norms[self._free]

    def solve(self, gradient: Array, gradient_error: Array) -> Array:
        """Update `values`, at which the smooth part has the negative `gradient`. Returns the step, less rounded."""
        self._start, self._step = self.values.copy(), np.zeros(len(self.values))
        imbalance = self._compute_imbalance(gradient)
        for _ in range(MAX_ITERATIONS_PER_COLUMN * (len(gradient) + 5)):
            self._minimize_free(imbalance)
            fitted = self._matrix @ self._step
            current = gradient - fitted @ self._matrix
            # The gradient as it would be after an exact step on the free coefficients.
            projected = solve_triangular(self._r, self._compute_imbalance(current), trans="T")
            current -= self._q @ projected @ self._matrix
            rounding = 16 * EPS * (np.abs(gradient) + self._norms * float(column_norms(fitted[:, None])[0]))
            if (entering := self._free_one_column(current, rounding + gradient_error)) is None:
                return self._step
            imbalance = entering
        raise ConvergenceError(
            "The active-set method did not converge, because columns are nearly collinear or weights very uneven. "
            "Add a small l2, such as ds.Scaled(1e-8)."
        )

    def _compute_imbalance(self, gradient: Array) -> Array:
        costs = self._costs[self._free]
        imbalance = gradient[self._free] - costs * self._signs[self._free]
        return np.where(np.abs(imbalance) > 4 * EPS * costs, imbalance, 0.0)

    def _minimize_free(self, imbalance: Array) -> None:
        """Newton steps on the free coefficients. Each but the last removes one that reaches the end of its segment."""
        for _ in range(len(self._free)):
            length, is_blocked = self._move(self._free, cho_solve((self._r, False), imbalance), 1.0)
            imbalance = (1 - length) * imbalance[~is_blocked]
            self._remove_columns(is_blocked)
            if length == 1 or not len(self._free):
                return

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def _move(self, columns: Array, direction: Array, max_length: float) -> tuple[float, Array]:
        """Until a coefficient reaches the end of its segment. Returns the length, and flags for those that did."""
        ends = np.where(direction > 0, self._high[columns], self._low[columns])
        ends[(self._costs[columns] > 0) & (direction * self._signs[columns] < 0) & (np.sign(direction) * ends > 0)] = 0
        distances = (ends - self._start[columns]) - self._step[columns]
        limits = np.where(direction != 0, np.maximum(distances / direction, 0.0), np.inf)
        length = min(float(limits.min()), max_length)
        is_blocked = limits <= length
        self._step[columns] += np.where(is_blocked, distances, length * direction)
        moved = np.clip(self._start[columns] + self._step[columns], self._low[columns], self._high[columns])
        self.values[columns] = np.where(is_blocked, ends, moved)
        return length, is_blocked

    def _remove_columns(self, is_removed: Array) -> None:
        for index in np.flatnonzero(is_removed)[::-1]:
            q, r = qr_delete(self._q, self._r, index, which="col")
            self._q, self._r = q[:, : r.shape[1]], r[: r.shape[1]]
        self._free = self._free[~is_removed]

    def _free_one_column(self, gradient: Array, tolerances: Array) -> Array | None:
        """Act on the worst violation of the optimality conditions. Returns the new imbalance, or None if none is."""
        values, costs = self.values, self._costs
        upward, downward = compute_descent_rates(values, gradient, costs, self._low, self._high)
        violations = np.maximum(upward, downward)
        violations[self._free] = 0.0
        candidates = np.flatnonzero(violations > tolerances + COST_TOLERANCE * costs)
        for column in candidates[np.argsort(-violations[candidates] / self._norms[candidates])]:
            direction = 1.0 if upward[column] > downward[column] else -1.0
            self._signs[column] = np.sign(values[column]) or direction
            projection, remainder = np.zeros(len(self._free)), self._matrix[:, column]
            for _ in range(2):  # Gram-Schmidt, with one reorthogonalization
                projection += (correction := remainder @ self._q)
                remainder = remainder - self._q @ correction
            combination, norm = solve_triangular(self._r, projection), float(column_norms(remainder[:, None])[0])
            if norm > ALIAS_TOLERANCE * (self._magnitudes[column] + np.abs(combination) @ self._magnitudes[self._free]):
                self._q, self._free = np.column_stack([self._q, remainder / norm]), np.append(self._free, column)
                self._r = np.block([[self._r, projection[:, None]], [np.zeros(len(projection)), norm]])
                return np.append(np.zeros(len(projection)), direction * violations[column])
            if self._exchange_collinear_column(column, direction, combination):
                return np.zeros(len(self._free))
        return None

    def _exchange_collinear_column(self, column: int, direction: float, combination: Array) -> bool:
        """Move along the null direction, where only the penalty changes, if that lowers it."""
        columns = np.append(self._free, column)
        is_real = np.abs(combination) * self._norms[self._free] > ALIAS_TOLERANCE * self._norms[column]
        null_direction = direction * np.append(-combination * is_real, 1.0)
        slopes = self._costs[columns] * self._signs[columns] * null_direction
        if not slopes.sum() < -1e3 * COST_TOLERANCE * np.abs(slopes).sum():
            return False
        self._remove_columns(self._move(columns, null_direction, np.inf)[1][:-1])
        return True
