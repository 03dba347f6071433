"""The exact solver: cross products where they suffice, and more work only where digits would be lost."""

import math
from typing import NamedTuple

import numpy as np

from downslope.errors import DataError
from downslope.linalg.factor import Factor, factor_by_reflection, factor_of_moments
from downslope.linalg.matrices import EPS, Array, column_norms, or_one
from downslope.linalg.moments import SAMPLE_ROWS, Moments, gather
from downslope.linalg.refinement import Line, combination_step, refine, refine_extended, rounding_level, sharpen
from downslope.linalg.rows import MANY_TARGETS, Rows
from downslope.linalg.system import ALIAS_TOLERANCE, System, system_of

MAX_FACTOR_SIZE = 10_000  # 800 MB
MAX_SPARSE_FACTOR = 2_000  # columns; a wider factor of sparse data takes longer than solving on its rows
SMALL_CELLS = 4096  # up to here, the last digit costs next to nothing
WELL_CONDITIONED = 1e3  # the condition number up to which cross products need no repair
PRODUCTS_LIMIT = 1e6  # the condition number beyond which cross products cannot be repaired
SMALL_CONDITION = 1e2  # from here, small inputs take reflections, which then cost less than repairs
MOST_CANCELLATION = 1e6  # of the residual's square, by the terms that it is the difference of
SMALL_ERROR, LARGE_ERROR = 1e-14, 1e-13  # what a small and a large input's coefficients may be off by
LONG_CELLS, LONG_ERROR = 10**6, 1e-11  # above so many cells, extended precision is not worth the digits beyond
USUAL_ROUNDING = 0.2  # of EPS: the root mean square over many roundings
MOST_AMPLIFICATION = 10  # of rounding; beyond it, no bound on the error could meet SMALL_ERROR
LEAST_RESIDUAL = 0.03  # of y's spread; below it, sigma itself loses digits to cancellation
FAINT = 1e-10  # a residual under this share of y has few digits left in float64
CLEARLY_LEFT = 1e-11  # a share of a column's square that is more than the cross products' rounding
CLEARLY_APART = 1e-9  # and a share of its size that is more than their error in a row
TINY_UNIT = 1e-200  # in which even the smallest float has a square


class Solution(NamedTuple):
    line: Line
    system: System
    spread: Array  # each target's root mean square about the centre

    def of_targets(self, which: slice) -> Solution:
        return Solution(self.line.of_targets(which), self.system.of_targets(which), self.spread[which])


def solve_exactly(rows: Rows, l2: float = 0.0, order: list[int] | None = None, *, intercept: bool) -> Solution:
    """Of columns that depend on each other, the last in `order` is set aside."""
    system, squared = system_of_rows(rows, l2, order, intercept=intercept)
    return solve_on_rows(rows, system, squared=squared)


def system_of_rows(rows: Rows, l2: float, order: list[int] | None, *, intercept: bool) -> tuple[System, bool]:
    """With `squared`: whether its factor is only as good as cross products."""
    factor, squared, system = compress(rows, intercept=intercept)
    if system is None or l2 or (order is not None and not system.kept.all()):
        system = system_of(factor, factor.penalty(l2), order)
    return system, squared


def solve_on_rows(rows: Rows, system: System, *, squared: bool) -> Solution:
    """This corrects the system's factor too, to be as good as the line for later merges."""
    rough, factor = solve_system(system), system.factor
    line = polished(rows, rough, squared=squared)
    if system.penalty is None:
        factor.projection, factor.residual = factor.root @ line.coef, line.residual
    return Solution(line, system, rough.spread)


def polished(rows: Rows, rough: Solution, *, squared: bool) -> Line:
    """A line that is as good as the factor allows, after Newton steps on the rows if the factor lost digits."""
    if rows.targets <= MANY_TARGETS or products_suffice(rough):
        return _polished_run(rows, rough, squared=squared)
    runs = rows.target_runs()
    return Line.joined([_polished_run(rows.of_targets(run), rough.of_targets(run), squared=squared) for run in runs])


def _polished_run(rows: Rows, solution: Solution, *, squared: bool) -> Line:
    line, system, spread = solution
    if _is_small(rows):
        if _every_digit_right(solution, system.condition if squared else math.sqrt(system.condition)):
            return line
    elif products_suffice(solution) or (not squared and _is_long(rows) and _factor_suffices(solution)):
        return line
    elif squared or not _needs_extended(solution):
        line = refine(rows, system, line, spread)
        if not _needs_extended(Solution(line, system, spread)):
            return line
    return refine_extended(rows, system, line, spread, LONG_ERROR if _is_long(rows) and not squared else 0.0)


def solve_system(system: System) -> Solution:
    """The optimum, as well as the factor alone gives it."""
    factor = system.factor
    coef = system.optimum()
    determined = system.penalty is None and len(system.white_coef) == len(factor.root)
    line = Line(coef, factor.intercept_for(coef), factor.residual) if determined else Line.on(factor, coef)
    return Solution(line, system, factor.spread())


def compress(rows: Rows, *, intercept: bool) -> tuple[Factor, bool, System | None]:
    """The factor; whether it is only as good as cross products; and its system, if judging it took one."""
    if min(rows.count, rows.width) > MAX_FACTOR_SIZE:
        raise DataError(
            f"X has {rows.width:,} columns and {rows.count:,} rows; a dense fit takes at most "
            f"{MAX_FACTOR_SIZE:,} of one or the other. If it is mostly zeros, pass a SciPy sparse matrix."
        )
    if suits_products(rows) and (found := _from_products(rows, gather(rows), intercept=intercept)):
        return found
    with np.errstate(over="ignore", invalid="ignore"):
        factor = factor_by_reflection(rows, intercept=intercept)
    parts = factor.root, factor.projection, factor.residual, factor.mass.offset, factor.mass.weight
    if not all(np.isfinite(part).all() for part in parts):
        rows.require_finite()
        raise DataError("The values or weights are too large for float64 (above 1e307). Change their unit.")
    return factor, False, None


def suits_products(rows: Rows) -> bool:
    """Whether the cross products of all of [x, y] are of a size that the job needs."""
    return rows.count > rows.width and rows.targets <= MANY_TARGETS


def _from_products(rows: Rows, moments: Moments, *, intercept: bool) -> tuple[Factor, bool, System | None] | None:
    factor = factor_of_moments(moments, rows.width, intercept=intercept)
    if factor is None or factor.mass.weight == math.inf:
        return None
    system = system_of(factor)
    condition = system.condition
    if np.count_nonzero(moments.cov.diagonal()[rows.width :]) < rows.targets:
        return None  # a constant target, or one whose squares underflowed
    complete = len(factor.root) == rows.width
    if _is_small(rows):
        return (factor, True, system) if complete and condition <= SMALL_CONDITION else None
    if condition <= PRODUCTS_LIMIT and (complete or _confirm_aliased(rows, system, moments)):
        return factor, True, system
    sharper = sharpen(rows, moments, intercept=intercept)
    return (sharper, False, system) if sharper is not None and (system := system_of(sharper)).kept.all() else None


def _confirm_aliased(rows: Rows, system: System, moments: Moments) -> bool:
    """Measure, on the rows, what is left of the columns that had no pivot, and write it into the factor."""
    factor = system.factor
    aside = np.flatnonzero(~system.kept)
    if len(system.white_coef) < len(factor.root):
        return False
    combination = system.whitener @ factor.root[:, aside]
    mix = np.zeros((rows.width + rows.targets, len(aside)))
    mix[: rows.width] = -combination
    mix[aside, np.arange(len(aside))] = 1.0
    sizes = np.hypot(system.scale, factor.centre[: rows.width])
    unexplained = moments.products(intercept=factor.intercept).diagonal()[aside] - system.scale[aside] ** 2
    if (unexplained > CLEARLY_LEFT * (sizes[aside] + sizes @ np.abs(combination)) ** 2).any():
        return False  # the cross products show that already
    if (whole := rows.known.whole) is not None and whole.w is None:  # and so may a few rows
        few = whole.take(slice(None, None, 1 + len(whole) // SAMPLE_ROWS))
        gaps = few.predicted(mix[: rows.width], -factor.centre @ mix)
        if (np.abs(gaps) > CLEARLY_APART * (sizes[aside] + sizes @ np.abs(combination))).any():
            return False
    # An empty column is measured in tiny units, in case its squares only underflowed.
    step = combination_step(rows, system, mix, np.where(sizes[aside] > 0, sizes[aside], TINY_UNIT))
    combination += step.coef
    columns = factor.root @ combination
    later = np.arange(len(columns))[:, None] >= np.cumsum(system.kept)[aside]
    left = np.hypot(step.residual, column_norms(np.where(later, columns, 0.0)))
    factor.root[:, aside] = np.where(later, 0.0, columns)
    return bool((left <= ALIAS_TOLERANCE * (sizes[aside] + sizes @ np.abs(combination))).all())


def _is_small(rows: Rows) -> bool:
    return rows.count * (rows.width + rows.targets) <= SMALL_CELLS


def _is_long(rows: Rows) -> bool:
    return rows.count * rows.width > LONG_CELLS


def _standardised(solution: Solution) -> tuple[Array, Array]:
    """For each target, the size of the standardised coefficients, and sqrt(1 - R^2)."""
    spread = or_one(solution.spread)
    size = column_norms(solution.line.coef * solution.system.scale[:, None]) / spread
    return size, solution.line.residual / spread


def products_suffice(solution: Solution) -> bool:
    size, unexplained = _standardised(solution)
    return solution.system.condition <= WELL_CONDITIONED and not np.count_nonzero(
        1 + size * size > MOST_CANCELLATION * unexplained**2
    )


def _error_from_noise(solution: Solution) -> float:
    """The coefficients' relative error that comes of rounding the columns against the residuals."""
    size, unexplained = _standardised(solution)
    noise = unexplained / np.maximum(size * math.sqrt(solution.system.factor.mass.n), 1.0)
    return float(EPS * solution.system.condition * noise.max())


def _factor_suffices(solution: Solution) -> bool:
    """For a long input, whose factor is as good as reflections give."""
    error = max(EPS * math.sqrt(solution.system.condition), _error_from_noise(solution))
    return USUAL_ROUNDING * error <= LONG_ERROR and not _is_faint(solution).any()


def _is_faint(solution: Solution) -> Array:
    """For each target, whether rounding would show in sigma."""
    size, unexplained = _standardised(solution)
    return unexplained < FAINT * (1 + size)


def _needs_extended(solution: Solution) -> bool:
    """Whether a step in float64 would leave too large an error."""
    if solution.system.condition > PRODUCTS_LIMIT or _error_from_noise(solution) > LARGE_ERROR:
        return True
    if not np.count_nonzero(faint := _is_faint(solution)):
        return False
    rounding = rounding_level(solution.system, solution.line.coef, solution.spread)
    return bool((faint & (solution.line.residual > rounding)).any())  # unless sigma is only rounding


def _every_digit_right(solution: Solution, amplification: float) -> bool:
    """Whether each coefficient, and the intercept, is sure to be within SMALL_ERROR of its size or of the noise."""
    system, line = solution.system, solution.line
    if amplification > MOST_AMPLIFICATION or np.count_nonzero(system.kept) < len(system.kept):
        return False
    scales, centre = system.scale.tolist(), system.factor.centre.tolist()
    remoteness = sum(abs(mean) / scale for mean, scale in zip(centre, scales))
    targets = zip(line.coef.T.tolist(), line.intercept.tolist(), line.residual.tolist(), solution.spread.tolist())
    for (coef, intercept, residual, spread), level in zip(targets, centre[len(scales) :]):
        effects = [abs(value) * scale for value, scale in zip(coef, scales)]
        error = EPS * amplification * (spread + math.hypot(*effects))
        level_error = EPS * (abs(level) + spread) + error * remoteness if system.factor.intercept else 0.0
        if error > SMALL_ERROR * max(min(effects, default=spread), residual):
            return False
        if level_error > SMALL_ERROR * max(abs(intercept), residual) or residual < LEAST_RESIDUAL * spread:
            return False
    return True
