"""Conjugate gradients on sparse rows themselves, for data too wide for a factor."""

import operator
from functools import partial
from typing import Literal

import numpy as np

from downslope.descent.gauge import LEAST_EFFECT
from downslope.descent.loop import Method, Observation
from downslope.descent.magnitudes import ColumnSizes, compute_component_distance, measure_magnitudes
from downslope.descent.settings import DEFAULT_TOL, NEAR_ENOUGH
from downslope.errors import DataError
from downslope.linalg.factor import CONSTANT
from downslope.linalg.matrices import EPS, Array, column_norms, or_one
from downslope.linalg.moments import Mass
from downslope.linalg.penalty import Scaled
from downslope.linalg.rows import Block, Rows

ROUNDING = 1e-14  # of a gradient, relative to the terms that it sums
EXTENDED_ROUNDING = 4 * float(np.finfo(np.longdouble).eps)  # likewise, of the gradient that starts a round
CANCELLED = 1e-6  # a difference under this share of its terms has too few digits left
STALE = 1.05  # times the steps at the last measure of the curvature
VISIBLE_RATIO = 1e-4  # of rows' sizes: down to it, the steps reveal every direction that the rows determine
MAX_ROUNDS = 12


class RowGradients(Method):
    """Columns are centred implicitly, so nothing is made dense.

    Scaling them by the Hessian's diagonal saves steps. Without it, the walk stays within the span of the rows.

    The recurrences drift from the true gradient, so their verdict only ends a round. The gradient is then computed
    on all the rows. Either it bounds the error within `tol`, or the next round solves for a correction from that
    gradient in extended precision (iterative refinement), and a correction within `tol` is the certificate.
    """

    max_epochs = 100_000

    def __init__(
        self,
        rows: Rows,
        l2: float,
        held_out: Rows | None,
        columns: ColumnSizes,
        *,
        intercept: bool,
        tol: float = DEFAULT_TOL,
        scaled: bool = True,
        singular: bool = True,
        prior: Array | float = 0.0,
    ) -> None:
        """`singular` is whether the Hessian may be. The penalty is on the coefficients' distance from `prior`."""
        self._rows, self._held_out, self._intercept, self._prior = rows, held_out, intercept, prior
        self._tol, self._singular = tol, singular
        with np.errstate(all="ignore"):
            totals = rows.reduce(_totals, operator.add)
            n, weight, log_weight = totals[-3:]
            mean = totals[:-3] / weight
            centre = mean if intercept else np.zeros(len(mean))
            squares = rows.reduce(partial(_squares, centre=centre), operator.add) / weight
        if not np.isfinite(squares).all():
            rows.require_finite()
            raise DataError("The values are too large to square in float64. Change their unit.")
        self.mass = Mass(int(n), float(weight), float(log_weight), mean, np.zeros(len(mean)))
        self.x_centre, y_centre = np.split(centre, [rows.width])
        self.spread = np.sqrt(squares[rows.width :])
        varies = squares[: rows.width, None] > (CONSTANT * self.x_centre[:, None]) ** 2
        variances = (squares if intercept else squares - mean**2)[: rows.width, None]
        variances = np.where(varies & (variances > CONSTANT * squares[: rows.width, None]), variances, 1.0)
        self._l2 = float(l2) * variances if isinstance(l2, Scaled) else l2
        diagonal = squares[: rows.width, None] + self._l2 if scaled else np.ones((rows.width, 1))
        self._preconditioner = np.where(varies, 1 / or_one(diagonal), 0.0)
        self._units = np.sqrt(diagonal)

        magnitudes = measure_magnitudes(rows)
        self._floors = magnitudes.response / np.append(columns.largest, 1.0)[:, None]
        # The most that each parameter can be off, for an error of norm 1 in the scaled coefficients.
        self._reach = np.sqrt(np.vstack([self._preconditioner, self.x_centre**2 @ self._preconditioner]))
        # Rows that are far smaller than others, by weight or beside an outlier, can hide a direction from the steps.
        ratio = magnitudes.least_weight / magnitudes.greatest_weight * np.min(columns.typical / columns.largest) ** 2
        self._curvature_discount = max(min(1.0, ratio / VISIBLE_RATIO), EPS**2)
        self._penalty_curvature = float(np.min(self._l2 * self._preconditioner, where=varies, initial=1.0))
        self._unit_norm = float(np.sqrt(np.vdot(self._preconditioner, squares[: rows.width])))

        self._parameters = np.vstack([np.zeros((rows.width, rows.targets)), y_centre])  # the intercept last
        self._loss = float(squares[rows.width :].sum())
        self._steepest, self._curvatures = np.zeros(rows.targets), np.ones(rows.targets)
        self._round, self._distance = 1, 1.0
        self._at_rest: Literal["converged", "stuck"] | None = None
        self._start_round(np.float64)
        self.keep()

    @property
    def may_miss_directions(self) -> bool:
        """Whether the Hessian may curve, in some direction, by less than its products' rounding."""
        return self._curvature_discount < 1 and self._penalty_curvature < VISIBLE_RATIO**2

    def _start_round(self, dtype: type[np.floating]) -> None:
        coef = self._parameters[:-1]
        task = partial(_residual_sums, parameters=self._parameters.astype(dtype))
        sums = self._rows.reduce(task, operator.add) / self.mass.weight
        gradient = sums[:-2] - self.x_centre[:, None] * sums[-2] + self._l2 * (coef - self._prior)
        self._start, self._correction = self._parameters, np.zeros(self._parameters.shape)
        self._correction[-1] = -sums[-2] * self._intercept
        self._parameters = self._start + self._correction
        self._downhill = -gradient.astype(np.float64)
        self._direction = self._downhill * self._preconditioner
        self._square = (self._downhill * self._direction).sum(axis=0)
        # Steps below this would follow rounding into directions that no row can see.
        rounding = EXTENDED_ROUNDING * self._unit_norm * np.sqrt(sums[-1].astype(np.float64)) * self._singular
        self._least_gradient = np.maximum(rounding, EPS * np.sqrt(self._square))
        self._square = np.where(np.sqrt(self._square) > self._least_gradient, self._square, 0.0)
        self._lengths: list[Array] = []
        self._turns: list[Array] = []
        self._curvatures_at = 0

    def _multiply_by_hessian(self, coef: Array) -> Array:
        sums = self._rows.reduce(partial(_gradient_sums, coef=coef, level=-self.x_centre @ coef), operator.add)
        return (sums[:-1] - self.x_centre[:, None] * sums[-1]) / self.mass.weight + self._l2 * coef

    def step(self, epoch: int) -> None:
        if self._at_rest:
            return
        bent = self._multiply_by_hessian(self._direction)
        curvature = (self._direction * bent).sum(axis=0)
        length = np.where(curvature > 0, self._square / or_one(curvature), 0.0)
        self._correction[:-1] += (change := length * self._direction)
        self._correction[-1] -= self.x_centre @ change
        self._parameters = self._start + self._correction
        self._loss = max(0.0, self._loss - float(length @ self._square))
        self._downhill -= length * bent
        scaled = self._downhill * self._preconditioner
        square = (self._downhill * scaled).sum(axis=0)
        self._steepest = np.maximum(self._steepest, np.where(length > 0, 1 / or_one(length), 0.0))
        floor = ROUNDING * self._steepest * column_norms(self._correction[:-1] * self._units)
        square = np.where((np.sqrt(square) > np.maximum(floor, self._least_gradient)) & (length > 0), square, 0.0)
        turn = square / or_one(self._square)
        self._direction, self._square = scaled + turn * self._direction, square
        self._lengths.append(length)
        self._turns.append(turn)

    def observe(self) -> Observation:
        if self._lengths and not self._at_rest:
            distances = self._bound_distances()
            # Measuring the curvature at every step would take their number squared. It only ever falls.
            if len(self._lengths) > STALE * self._curvatures_at or distances.max() <= self._tol:
                self._update_curvatures()
                distances = self._bound_distances()
            self._distance = min(float(distances.max()), 1.0)
            if self._distance <= self._tol:
                self._verify()
        held = None
        if self._held_out is not None:
            held = float(mean_squared_error(self._held_out, self._parameters[:-1], self._parameters[-1]).sum())
        return Observation(self._loss, self._distance, held, self._at_rest)

    def _verify(self) -> None:
        """End the round, and judge its result by the true gradient or by how little the round changed."""
        is_correction, change = self._round > 1, np.ones(self._rows.targets)
        if is_correction:
            change = self._measure(self._correction, column_norms(self._correction[:-1] * self._units))
        self._update_curvatures()
        for dtype in (np.longdouble,) if is_correction else (np.float64, np.longdouble):
            self._start_round(dtype)  # float64 is quicker, and its gradient usually bounds the error
            self._distance = float(np.minimum(self._bound_distances(), np.minimum(change, 1.0)).max())
            if self._distance <= self._tol:
                break
        self._round += 1
        if self._distance <= self._tol or self._round > MAX_ROUNDS:
            self._at_rest = "converged" if self._distance <= max(self._tol, NEAR_ENOUGH) else "stuck"

    def _bound_distances(self) -> Array:
        """By target: the error is at most the gradient over the least curvature."""
        curvatures = np.maximum(self._curvatures * self._curvature_discount, self._penalty_curvature)
        bounds = np.sqrt(self._square) / curvatures
        return self._measure(self._reach * bounds, bounds)

    def _measure(self, errors: Array, norms: Array) -> Array:
        """By target, the greater of the distances in norm and parameter by parameter."""
        sizes = np.maximum(column_norms(self._parameters[:-1] * self._units), LEAST_EFFECT * self.spread)
        return np.maximum(norms / or_one(sizes), compute_component_distance(errors, self._parameters, self._floors))

    def _update_curvatures(self) -> None:
        """The round's steps define Lanczos's tridiagonal, whose eigenvalues approach the Hessian's."""
        from scipy.linalg import eigvalsh_tridiagonal

        if self._curvatures_at == len(self._lengths):
            return
        self._curvatures_at = len(self._lengths)
        for target, (lengths, turns) in enumerate(zip(np.transpose(self._lengths), np.transpose(self._turns))):
            if count := np.count_nonzero(lengths):
                lengths, turns = lengths[:count], turns[: count - 1]
                diagonal = 1 / lengths + np.append(0.0, turns / lengths[:-1])
                least = eigvalsh_tridiagonal(diagonal, np.sqrt(turns) / lengths[:-1], select="i", select_range=(0, 0))
                self._curvatures[target] = min(self._curvatures[target], max(float(least[0]), EPS))

    def keep(self) -> None:
        self.coef, self.intercept = self._parameters[:-1], self._parameters[-1]


def _weights(block: Block) -> Array:
    return np.ones(len(block)) if block.w is None else block.w


def _totals(block: Block) -> Array:
    w = _weights(block)
    return np.concatenate([block.transposed @ w, w @ block.y, [len(block), w.sum(), np.log(w).sum()]])


def _squares(block: Block, centre: Array) -> Array:
    """Weighted sums of (value - centre)^2. A stored value replaces a zero's centre^2 by its own square."""
    x, w, width = block.x, _weights(block), block.x.shape[1]
    changes = type(x)((x.data * (x.data - 2 * centre[x.indices]), x.indices, x.indptr), shape=x.shape)
    sums = changes.T @ w + centre[:width] ** 2 * w.sum()
    for column in np.flatnonzero(sums < CANCELLED * centre[:width] ** 2 * w.sum()):  # that cancelled: go directly
        sums[column] = w @ (x[:, [column]].toarray()[:, 0] - centre[column]) ** 2
    return np.append(sums, w @ (block.y - centre[width:]) ** 2)


def _gradient_sums(block: Block, coef: Array, level: Array) -> Array:
    errors = block.predicted(coef, level)
    if block.w is not None:
        errors *= block.w[:, None]
    return np.concatenate([block.transposed @ errors, errors.sum(axis=0, keepdims=True)])


def _residual_sums(block: Block, parameters: Array) -> Array:
    """The weighted sums of the errors times each column, times 1 and times themselves, in the parameters' precision."""
    sums = np.zeros((len(parameters) + 1, parameters.shape[1]), parameters.dtype)
    for piece in block.pieces():  # SciPy copies the values into that precision
        errors = piece.x @ parameters[:-1] + (parameters[-1] - piece.y)
        weighted = errors * _weights(piece)[:, None]
        sums += np.vstack([piece.transposed @ weighted, weighted.sum(axis=0), (weighted * errors).sum(axis=0)])
    return sums


def mean_squared_error(rows: Rows, coef: Array, level: Array) -> Array:
    def sums(block: Block) -> Array:
        w = _weights(block)
        return np.append(w @ (block.y - block.predicted(coef, level)) ** 2, w.sum())

    totals = rows.reduce(sums, operator.add)
    return totals[:-1] / totals[-1]
