"""Corrections to a solution from one more look at the rows, in float64 or in extended precision."""

import math
import operator
from functools import partial

import numpy as np

from downslope.linalg import extended
from downslope.linalg.effects import Effects
from downslope.linalg.extended import Pair
from downslope.linalg.factor import Factor, error_mix, factor_of_moments
from downslope.linalg.kernels.products import mixed_products, mixed_squares
from downslope.linalg.kernels.tiles import fill, kernel_weights, quick_layout
from downslope.linalg.matrices import CACHED_CELLS, EPS, Array, column_norms, invert_upper, or_one
from downslope.linalg.moments import Moments
from downslope.linalg.parts import merge_all
from downslope.linalg.robust.own_loss import OwnLoss
from downslope.linalg.rows import Block, Rows
from downslope.linalg.system import System, system_of
from downslope.structs import Mutable

MAX_STEPS = 8  # each gains at least two digits
LAST_STEP, LAST_GAIN = 1e-9, 1e-6  # relative: the step after these would be below float64's rounding
FACTOR_ROUNDING = 100 * EPS  # a generous one
LEAST_ROWS = 32  # in a piece, however wide, for its products to run at speed
KERNEL_TARGETS = 16  # with more, BLAS on slices is quicker than the kernel in pairs
PADDING = 1e-13  # of each square, so that every column has a pivot
INFLATED = 30  # the variance inflation factor from which a column is measured again
SHARP_ENOUGH = 1e3  # the condition number that the remade columns may have
REMOTE = 100  # a mean this many standard deviations from zero is taken off first


class Line(Mutable):
    coef: Array  # (columns, targets)
    intercept: Array  # (targets,)
    residual: Array  # the root mean squared error, for each target
    effects: Effects | None = None  # of absorbed factors
    loss: OwnLoss | None = None  # if it is not the squared one

    def of_targets(self, which: slice) -> Line:
        effects, loss = self.effects and self.effects.of_targets(which), self.loss and self.loss.of_targets(which)
        return Line(self.coef[:, which], self.intercept[which], self.residual[which], effects, loss)

    def predict(self, block: Block) -> Array:
        return block.predicted(self.coef, self.intercept if self.effects is None else self.effects.of(block))

    @classmethod
    def on(cls, factor: Factor, coef: Array) -> Line:
        """With the best intercept, and the error that the factor gives."""
        intercept = factor.intercept_for(coef)
        return cls(coef, intercept, factor.rms_error(coef, intercept))

    @classmethod
    def joined(cls, lines: list[Line]) -> Line:
        if len(lines) == 1:
            return lines[0]
        coef, intercept, residual = map(np.hstack, zip(*((own.coef, own.intercept, own.residual) for own in lines)))
        return cls(coef, intercept, residual)


def combination_step(rows: Rows, system: System, mix: Array, units: Array) -> Line:
    """Regress each combination [x, y] @ mix on x, in float64. The line's intercept is at the centre.

    `units` are about the combinations' sizes, and keep the squares within range.
    """
    factor, width = system.factor, rows.width
    origin, offset = factor.shift
    mix = mix / units
    near_zero = bool((np.abs(origin) <= REMOTE * np.append(system.scale, column_norms(factor.projection))).all())
    task = partial(mixed_products, origin=origin, mix=factor.for_tiles(mix), near_zero=near_zero)
    sums = rows.reduce(task, operator.add) / factor.mass.weight
    gradient = sums[:width] - offset[:width, None] * sums[-2]
    if system.penalty is not None:
        gradient += system.penalty[:, None] * mix[:width]
    white = system.whitener.T @ gradient
    level = sums[-2] if factor.intercept else 0 * sums[-2]
    left = np.sqrt(np.maximum(sums[-1] - (white * white).sum(axis=0) - level * level, 0.0))
    return Line(system.whitener @ white * units, level * units, left * units)


def sharpen(rows: Rows, moments: Moments, *, intercept: bool) -> Factor | None:
    """A factor as good as reflections would give, from rough cross products and one more pass (CholeskyQR2).

    The pass replaces y, and each column that others nearly make up, by what the earlier columns leave of it. The cross
    products of those lose nothing.
    """
    width, products = rows.width, moments.products(intercept=intercept)
    padded = products + np.diag(PADDING * products.diagonal())
    try:
        rough = np.linalg.cholesky(padded[:width, :width]).T
    except np.linalg.LinAlgError:
        return None
    whitener = invert_upper(rough)
    weak = np.flatnonzero(column_norms(whitener.T) ** 2 * products.diagonal()[:width] > INFLATED)
    coef, basis = whitener @ (whitener.T @ products[:width, width:]), np.eye(len(products))
    basis[:width, weak], basis[:width, width:] = whitener[:, weak] * rough.diagonal()[weak], -coef
    remade = np.append(weak, np.arange(width, len(products)))
    origin, offset = moments.mass.shift(intercept=intercept)
    mix = np.vstack([basis[:, remade], -offset @ basis[:, remade]]).T
    sums = rows.reduce(partial(mixed_squares, origin=origin, mix=mix), operator.add) / moments.mass.weight
    size, sharp = len(products), products.copy()
    sharp[:, remade] = sums[:size] - offset[:, None] * sums[size]
    sharp[remade] = sharp[:, remade].T
    sharp[np.ix_(remade, remade)] = sums[size + 1 :]
    found = factor_of_moments(Moments(moments.mass, sharp), width, intercept=True)
    if found is None or len(found.root) < width or system_of(found).condition > SHARP_ENOUGH:
        return None
    root = found.root @ invert_upper(basis[:width, :width])
    return Factor(moments.mass, intercept, root, root @ coef + found.projection, found.residual)


def refine(rows: Rows, system: System, line: Line, spread: Array) -> Line:
    """One step in float64, which repairs what squaring the condition number cost."""
    step = combination_step(rows, system, error_mix(line.coef), or_one(spread))
    coef, residual = line.coef + step.coef, (step if system.penalty is None else line).residual
    return Line(coef, system.factor.intercept_for(coef) + step.intercept, residual)


def refine_extended(rows: Rows, system: System, line: Line, spread: Array, close_enough: float = 0.0) -> Line:
    """Steps in extended precision, until the line is the rounded exact solution.

    With a factor as good as reflections give, they may end once each parameter should be `close_enough`.
    """
    factor, width = system.factor, rows.width
    scales, centre, origin = np.concatenate([system.scale, spread]), factor.centre, None
    if np.count_nonzero(np.abs(centre) > REMOTE * scales):  # the bits are better spent on the deviations
        origin, centre = factor.shift
    # All is scaled by powers of two, which is exact, so that nothing can overflow. Last is the column of ones.
    units = extended.power_of_two_above(np.concatenate([np.hypot(scales, centre), [0.5]]))
    x_units, y_units = units[:width, None], units[width:-1]
    whitener, x_centre = system.whitener * x_units, centre[:width, None] / x_units
    coef = line.coef * (x_units / y_units)
    level = centre[width:] / y_units - (x_centre * coef).sum(axis=0)
    start = np.concatenate([-coef, np.eye(rows.targets), -level[None]])
    mix, last_gain = (start, np.zeros(start.shape)), np.inf
    last_step = close_enough and _step_that_leaves(close_enough, system, line) / y_units
    weight_unit = math.ldexp(1.0, math.frexp(factor.mass.weight)[1])
    for _ in range(MAX_STEPS):
        task = partial(_extended_sums, origin=origin, units=units, mix=mix, weight_unit=weight_unit)
        high, low = rows.reduce(task, extended.add)
        sums = (high + low) * (weight_unit / factor.mass.weight)
        level = sums[-2] if factor.intercept else 0 * sums[-2]
        gradient = sums[:width] - x_centre * level
        if system.penalty is not None:
            gradient += system.penalty[:, None] / x_units / x_units * mix[0][:width]
        white = whitener.T @ gradient
        step = np.zeros(start.shape)
        step[:width] = whitener @ white
        step[-1] = level - (x_centre * step[:width]).sum(axis=0)
        mix = extended.two_sum(mix[0], mix[1] - step)
        sizes, gain = np.abs(mix[0]), (white * white).sum(axis=0) + level * level
        floor = 2.0**-84 * sizes.sum(axis=0)  # of this arithmetic
        settled = (np.abs(step) <= LAST_STEP * sizes + floor).all(axis=0) & (gain <= LAST_GAIN * sums[-1] + floor**2)
        if (settled | (gain < last_step**2) | (gain > last_gain / 4)).all():
            break
        last_gain = gain
    squares = sums[-1] - (gain if system.penalty is None else 0.0)
    residual = np.sqrt(np.where(squares > floor**2, squares, 0.0))
    noise = np.where(residual == 0, floor, 0.0)  # in a perfect fit, a zero is exactly zero
    solved = np.where(sizes > noise, -mix[0], 0.0)
    if origin is not None:
        solved[-1] = _intercept_at_zero(np.append(origin / units[:-1], -1.0), mix, noise)
    return Line(solved[:width] * (y_units / x_units), solved[-1] * y_units, residual * y_units)


def compute_extended_gradient(rows: Rows, factor: Factor, coef: Array, intercept: float) -> tuple[Array, float]:
    """For one target: the means of each centered column times the residual, and of the residual."""
    sizes = np.hypot(np.append(column_norms(factor.root), factor.spread()), factor.centre)
    units = extended.power_of_two_above(np.append(sizes, 0.5))
    weight_unit = math.ldexp(1.0, math.frexp(factor.mass.weight)[1])
    mix = (np.append(-coef, [1.0, -intercept]) * (units / units[-2]))[:, None]
    task = partial(_extended_sums, origin=None, units=units, mix=(mix, 0 * mix), weight_unit=weight_unit)
    sums = np.add(*rows.reduce(task, extended.add))[:-1, 0] * (weight_unit / factor.mass.weight) * units * units[-2]
    mean_residual = float(sums[-1]) if factor.intercept else 0.0
    return sums[:-2] - factor.centre[:-1] * mean_residual, mean_residual


def _step_that_leaves(error: float, system: System, line: Line) -> Array:
    """By target, in whitened terms. Of any step, about the factor's own relative error is left to take."""
    values = np.vstack([line.intercept, line.coef]) if system.factor.intercept else line.coef
    lengths = column_norms(system.directions())
    whitened = np.abs(values[lengths > 0]) / lengths[lengths > 0, None]
    return error * whitened.min(axis=0, initial=np.inf) / (FACTOR_ROUNDING * math.sqrt(system.condition))


def _intercept_at_zero(origin: Array, mix: Pair, floor: Array) -> Array:
    bound = extended.power_of_two_above(np.abs(origin).max())
    intercept = extended.product(extended.slices(origin[None] / bound), mix)[0][0]
    return np.where(np.abs(intercept) > floor, intercept * bound, 0.0)


def _extended_sums(block: Block, origin: Array | None, units: Array, mix: Pair, weight_unit: float) -> Pair:
    """As mixed_products."""
    if len(mix[0][0]) <= KERNEL_TARGETS and (layout := quick_layout(block)) is not None:
        from downslope.linalg.kernels.residuals import residual_products

        weights, shift = kernel_weights(block), np.zeros(len(units)) if origin is None else np.append(origin, 0.0)
        high, low = residual_products(layout, weights / weight_unit, len(block), shift, units, mix)
        share = 1.0 if len(weights) else 1 / weight_unit
        return merge_all(extended.add, zip(high * share, low * share))
    cells = min(CACHED_CELLS, extended.LONGEST_SUM * (len(units) - 1))
    pieces = block.pieces(max(cells, LEAST_ROWS * len(units)), dense=True)
    return merge_all(extended.add, (_extended_piece(piece, origin, units, mix, weight_unit) for piece in pieces))


def _extended_piece(block: Block, origin: Array | None, units: Array, mix: Pair, weight_unit: float) -> Pair:
    size, unweighted = len(units), Block(block.x, block.y, None, block.row)
    tile, lost = fill(unweighted, slice(None), np.zeros(size - 1), np.empty((size, len(block)))), None
    if origin is not None:
        tile, lost = extended.two_sum(tile, -np.append(origin, 0.0)[:, None])
    largest = np.abs(tile).max(axis=1)[:, None]
    bounds = extended.power_of_two_above(largest)
    ratio = np.where(largest > 0, bounds, 0.0) / units[:, None]
    a1, a2, a3 = extended.slices(tile / bounds)
    if lost is not None:
        a3 += lost / bounds
    residuals = extended.product((a1.T, a2.T, a3.T), (mix[0] * ratio, mix[1] * ratio))
    if block.w is None:
        weighted = residuals[0] / weight_unit, residuals[1] / weight_unit
    else:
        weighted = extended.two_sum(*extended.scale_by(block.w[:, None] / weight_unit, residuals))
    high, low = extended.product((a1, a2, a3), weighted)
    squares = (weighted[0] * residuals[0]).sum(axis=0)[None]
    return np.concatenate([high * ratio, squares]), np.concatenate([low * ratio, 0 * squares])


def rounding_level(system: System, coef: Array, spread: Array) -> Array:
    """The residual that rounding the data to float64 could cause by itself."""
    centre, width = system.factor.centre, len(coef)
    sizes = np.hypot(column_norms(system.factor.root), centre[:width])
    return 4 * EPS * (np.hypot(spread, centre[width:]) + sizes @ np.abs(coef))
