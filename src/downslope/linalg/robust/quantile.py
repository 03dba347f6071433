"""The check loss of quantile regression, for `search`."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from downslope.linalg import extended
from downslope.linalg.kernels.simplex import combine_rows, multiply_extended
from downslope.linalg.matrices import EPS, Array, or_one
from downslope.linalg.robust.frame import Frame, Point, Tile
from downslope.linalg.robust.interior_point import approximate_optimum, compute_typical_size
from downslope.linalg.robust.search import FEWEST_KEPT, Loss, Sketch, Step, compute_leverage
from downslope.linalg.robust.simplex import QuantileProgram, compute_dual_bounds, make_perturbation, solve_program
from downslope.structs import Frozen

TAIL_ROWS = 5  # for each parameter, that a sample has beyond the line
# The interior point method breaks ties as the simplex method does, but by finite amounts.
RESPONSE_PERTURBATION = 1e-6  # times a typical residual
RANK_PERTURBATION = 1e-2  # q is lowered by this many rows
TIE_TOLERANCE = 64 * EPS  # a residual within this fraction of its terms' magnitude is zero


class Fitted(NamedTuple):
    """Residuals here are multiplied by their share of the weight, as in the loss."""

    loss: float
    below: float  # the weight's share that is strictly below the line
    tied: int  # the rows on it
    squares: float  # the mean squared error
    deviation: float  # of the residuals
    effective_row_count: float  # Kish's, from the weights
    residuals: list[tuple[Array, Array]]  # unweighted, with their weights; empty unless the rows are in memory
    step: Step


class FrozenGradient(Frozen):
    """`observations @ duals`, as a double-double."""

    value: extended.Pair

    def __add__(self, other: FrozenGradient) -> FrozenGradient:
        return FrozenGradient(extended.add(self.value, other.value))


class CheckLoss(Frozen, Loss[Fitted]):
    q: float

    @property
    def doubtful(self) -> float:  # type: ignore[override]
        return 4.4 * math.sqrt(4 * self.q * (1 - self.q))

    def least_sample(self, size: int) -> float:
        return size * max(FEWEST_KEPT, TAIL_ROWS / min(self.q, 1 - self.q))

    @np.errstate(divide="ignore", invalid="ignore")
    def distances(self, residuals: Array, roots: Array, leverage: Array, point: Point) -> Array:
        return np.maximum(np.abs(residuals) - point.rounding * roots, 0.0) / np.sqrt(leverage + 1e-300)

    def freeze(self, tile: Tile, is_frozen: Array, point: Point) -> FrozenGradient:
        observations, (lower, upper) = np.ascontiguousarray(tile.observations), compute_dual_bounds(1.0, self.q)
        is_below = combine_rows(observations, point.mix, TIE_TOLERANCE) < 0
        duals = np.array([0.0, 0.0, upper, lower]).take(2 * is_frozen.view(np.int8) + is_below) * tile.roots**2
        return FrozenGradient(multiply_extended(observations, duals))

    def solve(self, frame: Frame, sketch: Sketch, point: Point) -> Step | None:
        indices, row_count = frame.parameter_indices, len(sketch.roots)
        if row_count < max(frame.size, 1):
            return None
        high, low = np.zeros((2, len(point.mix))) if sketch.frozen is None else sketch.frozen.value
        factors = sketch.roots if sketch.times is None else sketch.roots * sketch.times
        perturbation = make_perturbation(row_count)
        if (distances := self._estimate_distances(frame, sketch, factors, perturbation, high + low)) is None:
            return None
        observations, gradient = sketch.observations[[*indices, -2]], (high[indices], low[indices])
        weights, scales = factors * sketch.roots, frame.sizes[indices]
        program = QuantileProgram(observations, weights, self.q, gradient, scales, perturbation, frame.response_scale)
        vertex = solve_program(program, np.argsort(distances))
        if (vertex := vertex or solve_program(program, _rank_by_pivoted_qr(sketch.x, distances))) is None:
            return None
        mix = np.zeros(len(point.mix))
        mix[indices], mix[-2] = -vertex.coefficients, 1.0
        point = frame.calibrate_rounding(Point(mix, 0.0), sketch.observations, sketch.roots)
        leverage = float(compute_leverage(sketch.x[:, vertex.basis]).max(initial=0.0))
        return Step(point, vertex.is_unique, observations[-1, vertex.basis], leverage)

    def _estimate_distances(
        self, frame: Frame, sketch: Sketch, factors: Array, perturbation: Array, gradient: Array
    ) -> Array | None:
        """Each row's distance from the sketch's approximate optimum, or None if it seems to have none."""
        residuals, response = sketch.residuals / sketch.roots, sketch.observations[-2]
        residuals[np.abs(residuals) <= TIE_TOLERANCE * frame.response_scale] = 0.0
        typical_size = compute_typical_size(residuals)
        if (response_size := compute_typical_size(response)) < typical_size:  # an outlier has dragged the fit away
            residuals, typical_size = response, response_size
        residuals = (residuals + RESPONSE_PERTURBATION * typical_size * perturbation) * sketch.roots
        q = self.q - min(RANK_PERTURBATION / len(residuals), self.q / 100)
        step = approximate_optimum(sketch.x * factors, residuals * factors, q, frame.whitening @ gradient)
        return None if step is None else np.abs(residuals - step @ sketch.x) / sketch.roots

    def checked(self, frame: Frame, sketch: Sketch, step: Step, old: Point) -> Fitted | None:
        """The sketch's duals certify the optimum of all the rows, unless a row outside the sketch changed side."""
        old_mix = None if sketch.frozen is None else old.mix
        task = partial(_sums, self.q, old_mix, step.point.mix, frame.rows.in_memory)
        sums, residuals = frame.reduce(task, add_pairs, step.point, with_x=False)
        crossing_count, loss, below, tied, squares, total, weighted_squares, weight_squares = sums.tolist()
        if crossing_count and crossing_count > _count_crossings(sketch.observations, old_mix, step.point.mix)[0]:
            return None
        deviation = math.sqrt(max(weighted_squares - total**2 / frame.n, 0.0) / max(frame.n - 1, 1))
        return Fitted(loss, below, int(tied), squares, deviation, 1 / weight_squares, residuals, step)


def _rank_by_pivoted_qr(x: Array, distances: Array) -> Array:
    """Rows near the fit that are also well conditioned. The nearest alone can be nearly singular, as with splines."""
    from scipy.linalg import qr

    offset = np.sort(distances)[min(3 * len(x), len(distances) - 1)] or 1.0
    lengths = or_one(np.sqrt(compute_leverage(x)))
    return qr(x / (lengths * (1 + np.minimum(distances / offset, 100))), mode="r", pivoting=True)[1].astype(np.intp)


def _count_crossings(observations: Array, old_mix: Array | None, new_mix: Array) -> tuple[int, Array]:
    """The number of rows that changed side, and the new residuals. A row on the new fit is on either side."""
    observations = np.ascontiguousarray(observations)
    residuals = combine_rows(observations, new_mix, TIE_TOLERANCE)
    if old_mix is None:
        return 0, residuals
    was_below = combine_rows(observations, old_mix, TIE_TOLERANCE) < 0
    return int(np.count_nonzero((was_below != (residuals < 0)) & (residuals != 0))), residuals


def _sums(q: float, old_mix: Array | None, new_mix: Array, keeps: bool, tile: Tile) -> tuple[Array, list[Any]]:
    (crossing_count, residuals), weights = _count_crossings(tile.observations, old_mix, new_mix), tile.roots**2
    weighted, is_below = residuals * weights, residuals < 0
    loss, tied = weighted @ (q - is_below), np.count_nonzero(residuals == 0)
    sums = [crossing_count, loss, weights @ is_below, tied, weighted @ residuals, weighted.sum(), weighted @ weighted]
    return np.array([*sums, weights @ weights]), [(residuals, weights)] * keeps


def add_pairs(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    return first[0] + second[0], first[1] + second[1]
