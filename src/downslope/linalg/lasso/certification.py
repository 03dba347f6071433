"""Whether a solution from the Gram matrix is accurate, and iterative refinement on the rows where it may not be.

The Gram matrix gives each gradient to about 1e-14 of the response's spread. An outlier inflates that spread, and uneven
weights or near collinearity amplify the error, so the error is judged against each coefficient's own penalty or size.
"""

from functools import cached_property

import numpy as np

from downslope.errors import ConvergenceError
from downslope.linalg.exact import MAX_FACTOR_SIZE, compress
from downslope.linalg.factor import Factor
from downslope.linalg.lasso.bowl import Bowl, units_of
from downslope.linalg.lasso.costs import Costs, Limits
from downslope.linalg.matrices import EPS, Array, invert_upper, or_one
from downslope.linalg.refinement import compute_extended_gradient
from downslope.linalg.rows import Rows
from downslope.structs import Mutable

ACCURACY = 1e-7  # of each coefficient's penalty gradient, or else of its value
MAX_START_ERROR = 1e-10  # a solution with more may have drifted along a null direction, and is not refined but replaced
UNREFINED_ACCURACY = 1e-4  # of the median penalty gradient or coefficient, where refinement would take too much memory
MAX_REFINED_ELEMENTS = 1 << 24  # of a dense factor that is formed only for refinement
MAX_REFINEMENT_STEPS = 20
SETTLED_STEP, MAX_FINAL_STEP = 1e-12, 1e-9  # relative to each coefficient, and to all of them


def certify_path(bowl: Bowl, target: int, costs: Costs, penalties: Array, path: Array, errors: Array) -> Array:
    """Flag the accurate rows of `path`, given the largest error in each one's optimality conditions.

    Where the error is negligible beside a coefficient's penalty, the solution is exact for a negligibly different
    penalty. The other coefficients need a bound on their errors, which strong convexity gives.
    """
    movable = np.flatnonzero(costs.low < costs.high)
    thresholds, previous_columns, inverse_curvature = ACCURACY * costs.unit_cost[movable], movable[:0], np.inf
    is_certified = errors <= penalties * thresholds.min() if len(movable) else np.ones(len(errors), bool)
    for index in np.flatnonzero(~is_certified):
        if not np.array_equal(columns := movable[errors[index] > penalties[index] * thresholds], previous_columns):
            previous_columns, inverse_curvature = columns, _bound_inverse_curvature(bowl, costs.ridge, columns)
        subset, values = costs.take(columns), path[index, columns]
        margins = np.abs(values)
        is_held = (values == subset.low) | (values == subset.high) | (values == 0)
        if inverse_curvature < np.inf and is_held.any():
            gradient = bowl.pulls(target, path[index])[columns]
            margins[is_held] = -subset.compute_violations(values, gradient, penalties[index])[is_held]
        is_certified[index] = errors[index] * inverse_curvature <= ACCURACY * margins.min()
    return is_certified


def _bound_inverse_curvature(bowl: Bowl, ridge: Array, columns: Array) -> float:
    """At least the inverse of the least eigenvalue of these columns' Hessian."""
    if (gram := bowl.compute_gram(columns)) is None:
        return 1 / least if (least := ridge[columns].min()) else np.inf
    try:
        inverse = invert_upper(np.linalg.cholesky(gram + np.diag(ridge[columns]), upper=True))
    except np.linalg.LinAlgError:
        return np.inf
    return float(np.vdot(inverse, inverse))


def compute_median_size(costs: Costs, l1: float, values: Array) -> float:
    """The larger of the median penalty gradient and the median coefficient, zeros aside."""
    sizes = [float(np.median(np.abs(part[part != 0]))) for part in (l1 * costs.unit_cost, values) if part.any()]
    return max(sizes, default=1.0)


def validate_unrefined_solution(l1: float, relative_error: float) -> None:
    if relative_error > UNREFINED_ACCURACY:
        raise ConvergenceError(
            f"The fit at l1={l1:g} cannot be certified: rounding errors of the response's largest values exceed the "
            "penalty and most coefficients. Correct or transform the response's outliers, or increase l1."
        )


class Refiner(Mutable):
    """Without `rows`, as after an update, the gradient comes from the factor."""

    rows: Rows | None
    intercept: bool
    known_factor: Factor | None = None
    is_last_resort: bool = False  # for a large sparse X with even weights: only where errors show beside typical values

    @cached_property
    def factor(self) -> Factor:
        return self.known_factor or compress(self._require_rows(), intercept=self.intercept)[0]

    def _require_rows(self) -> Rows:
        assert self.rows is not None
        return self.rows

    def fits_in_memory(self, *, has_ridge: bool) -> bool:
        if self.known_factor is not None:
            height, width = self.known_factor.root.shape
        else:
            height, width = min((rows := self._require_rows()).count, rows.width), rows.width
        if has_ridge and height < width:
            return (height + width) * width <= MAX_REFINED_ELEMENTS
        return self.known_factor is not None or (height * width <= MAX_REFINED_ELEMENTS and height <= MAX_FACTOR_SIZE)

    def refine(
        self, target: int, limits: Limits, l1: float, l2: float, coef: Array, *, scaled: bool
    ) -> tuple[Array, float]:
        """The optimal coefficients and intercept, from `coef`. Each step solves the problem anew about the last."""
        from downslope.linalg.lasso.qr_active_set import QrActiveSet

        factor = self.factor.of_targets(slice(target, target + 1))
        units, width = units_of(factor), len(coef)
        costs, sizes, spread = units.costs(0, limits, l2, scaled=scaled), or_one(units.size[:width]), units.size[width]
        damping, centre = np.sqrt(costs.ridge) * sizes, factor.centre
        matrix = np.vstack([factor.root, np.diag(damping)]) if damping.any() else factor.root
        low, high = (np.where(costs.low < costs.high, end, np.clip(0.0, *limits[:2])) for end in limits[:2])
        magnitudes, l1_costs = np.hypot(sizes, centre[:width]), l1 * costs.unit_cost * sizes * or_one(spread)
        solver = QrActiveSet(matrix, magnitudes, l1_costs, low, high, np.clip(coef, low, high))
        intercept, previous_size = float(factor.intercept_for(solver.values[:, None])[0]), np.inf
        for _ in range(MAX_REFINEMENT_STEPS):
            coef, total_size = solver.values, spread + abs(centre[width]) + magnitudes @ np.abs(solver.values)
            gradient, mean_residual, precision = self._compute_gradient(factor, target, coef, intercept)
            step = solver.solve(gradient - damping**2 * coef, precision * total_size * sizes)
            intercept += mean_residual - centre[:width] @ step
            size = float(magnitudes @ np.abs(step))
            is_settled = (np.abs(step) <= SETTLED_STEP * np.abs(solver.values)).all()
            if is_settled or previous_size / 10 < size <= MAX_FINAL_STEP * total_size or size <= precision * total_size:
                return solver.values, intercept
            previous_size = size
        raise ConvergenceError(
            f"The fit did not converge in {MAX_REFINEMENT_STEPS} refinement steps at l1={l1:g} and l2={l2:g}, because "
            "columns are nearly collinear or weights very uneven. Add a small l2, such as ds.Scaled(1e-8)."
        )

    def _compute_gradient(
        self, factor: Factor, target: int, coef: Array, intercept: float
    ) -> tuple[Array, float, float]:
        """Half the negative gradient about the centre, the mean residual, and their relative precision."""
        if self.rows is None:
            return (factor.projection[:, 0] - factor.root @ coef) @ factor.root, 0.0, 4 * EPS
        rows = self.rows.of_targets(slice(target, target + 1))
        return *compute_extended_gradient(rows, factor, coef, intercept), 2.0**-80
