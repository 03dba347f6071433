"""The factor: a small triangle that has the same squared error as the rows, for every line."""

import math
from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.linalg.kernels.tiles import fill
from downslope.linalg.matrices import CACHED_CELLS, SQUARABLE, Array, column_norms, is_wide, or_one, upper_triangle
from downslope.linalg.moments import Mass, Moments, with_unit_weights
from downslope.linalg.parts import merge_all
from downslope.linalg.penalty import Scaled
from downslope.linalg.rows import MANY_TARGETS, TARGET_RUN, Block, Rows
from downslope.structs import Mutable

SMALLEST_PIVOT = 1e-8  # a squared share of a column; below it, cross products cannot tell it from zero
TALL = 8  # times a factor's rows: a piece for which merging is a small part of the work
CONSTANT = 1e-14  # a column that varies by less than this share of its size varies only by rounding


class Factor(Mutable):
    """For each target, the weighted mean squared error of the line (coef, intercept) is

        |root @ coef - projection|^2 + residual^2 + (x_centre @ coef + intercept - y_centre)^2.

    The centre is the mean, or zero in a model without an intercept.
    """

    mass: Mass
    intercept: bool
    root: Array  # (at most columns, columns)
    projection: Array  # (len(root), targets)
    residual: Array  # (targets,)
    is_triangle: bool = True  # whether the root is zero below the diagonal; a few wide rows are their own root

    @property
    def centre(self) -> Array:
        """Of [x, y]."""
        return self.mass.mean if self.intercept else np.zeros(len(self.mass.origin))

    @property
    def shift(self) -> tuple[Array, Array]:
        return self.mass.shift(intercept=self.intercept)

    def scales(self) -> Array:
        """Each column's standard deviation, or 1 where it is constant."""
        return deviations(column_norms(self.root), self.mass.mean[: self.root.shape[1]], intercept=self.intercept)

    def spread(self) -> Array:
        """Each target's root mean square about the centre."""
        return np.hypot(column_norms(self.projection), self.residual)

    def penalty(self, l2: float, scales: Array | None = None) -> Array | None:
        """The multiplier of each squared coefficient. `scales` stand in for its own."""
        if not l2:
            return None
        if not isinstance(l2, Scaled):
            return np.full(self.root.shape[1], float(l2))
        return float(l2) * (self.scales() if scales is None else scales) ** 2

    def of_targets(self, which: slice) -> Factor:
        width, mass = self.root.shape[1], self.mass
        origin, offset = (np.append(values[:width], values[width:][which]) for values in (mass.origin, mass.offset))
        mass = replace(mass, origin=origin, offset=offset)
        return replace(self, mass=mass, projection=self.projection[:, which], residual=self.residual[which])

    def triangular(self) -> Factor:
        if self.is_triangle:
            return self
        rows = np.hstack([self.root, self.projection])
        return triangulate(rows, self.root.shape[1], self.mass, intercept=self.intercept)

    @property
    def free_rows(self) -> int:
        """The most columns that its rows can tell apart."""
        return self.mass.n - 1 if self.intercept else self.mass.n

    def for_tiles(self, mix: Array) -> Array:
        """The matrix that turns a tile into the combinations (centred [x, y]) @ mix, a row for each."""
        return np.vstack([mix, -self.shift[1] @ mix]).T

    def intercept_for(self, coef: Array) -> Array:
        """The best intercept to go with `coef`."""
        centre, width = self.centre, len(coef)
        return centre[width:] - centre[:width] @ coef

    def level_error(self, coef: Array, intercept: Array) -> Array:
        return intercept - self.intercept_for(coef)

    def rms_error(self, coef: Array, intercept: Array) -> Array:
        parts = [
            self.root @ coef - self.projection,
            self.residual[None],
            self.level_error(coef, intercept)[None],
        ]
        return column_norms(np.concatenate(parts))

    def merge(self, other: Factor) -> Factor:
        mass, mine, theirs, gap = self.mass.merge(other.mass)
        a, b = math.sqrt(mine), math.sqrt(theirs)
        stack = [a * np.hstack([self.root, self.projection]), b * np.hstack([other.root, other.projection])]
        if self.intercept:
            stack.append(gap[None])
        merged = triangulate(np.vstack(stack), self.root.shape[1], mass, intercept=self.intercept)
        merged.residual = np.hypot(merged.residual, np.hypot(a * self.residual, b * other.residual))
        return merged


def deviations(sizes: Array, mean: Array, *, intercept: bool) -> Array:
    """As `Factor.scales`, from the columns' root mean squares about the centre."""
    if intercept:
        return np.where(sizes > CONSTANT * np.abs(mean), sizes, 1.0)
    varying = 1 - (mean / or_one(sizes)) ** 2
    return or_one(np.where(varying > CONSTANT, sizes * np.sqrt(np.abs(varying)), 0.0))


def error_mix(coef: Array) -> Array:
    """The combinations of [x, y] that are y - x @ coef."""
    return np.vstack([-coef, np.eye(coef.shape[1])])


def triangulate(rows: Array, width: int, mass: Mass, *, intercept: bool) -> Factor:
    """The factor of some centred, weighted rows of [x, y], by Householder reflections."""
    if rows.shape[1] - width > MANY_TARGETS:  # a triangle of them all would be of their number squared
        rotation, root = np.linalg.qr(rows[:, :width])
        targets, step = rows[:, width:], max(TARGET_RUN, CACHED_CELLS // len(rows))
        projection = rotation.T @ targets
        runs = (slice(start, start + step) for start in range(0, targets.shape[1], step))  # each stays in the cache
        left = [column_norms(targets[:, run] - rotation @ projection[:, run]) for run in runs]
        return Factor(mass, intercept, root, projection, np.concatenate(left))
    triangle = upper_triangle(rows)
    below = column_norms(triangle[width:, width:])
    return Factor(mass, intercept, triangle[:width, :width], triangle[:width, width:], below)


def factor_by_reflection(rows: Rows, *, intercept: bool) -> Factor:
    """Several times slower than cross products, but it does not square the condition number."""
    return rows.reduce(partial(reflect_block, intercept=intercept), Factor.merge)


@np.errstate(over="ignore", invalid="ignore")
def reflect_block(block: Block, *, intercept: bool) -> Factor:
    size = block.x.shape[1] + block.y.shape[1]
    height = size if block.y.shape[1] <= MANY_TARGETS else block.x.shape[1] + TALL  # of a factor that is merged
    pieces = block.pieces(max(CACHED_CELLS, TALL * height * size), dense=True)
    return merge_all(Factor.merge, (_reflect_piece(piece, intercept=intercept) for piece in pieces))


def _reflect_piece(block: Block, *, intercept: bool) -> Factor:
    if block.w is not None:  # reflections are accurate only if the heavy rows come first
        block = block.take(np.argsort(-block.w, kind="stable"))
    block, unit, log_weight = with_unit_weights(block)
    width, size = block.x.shape[1], block.x.shape[1] + block.y.shape[1]
    origin = fill(block, slice(1), np.zeros(size), np.empty((size + 1, 1)))[:-1, 0]
    origin = origin if intercept else np.zeros(size)
    tile = np.empty((len(block), size + 1)).T if len(block) < size else np.empty((size + 1, len(block)))
    fill(block, slice(None), origin, tile)
    weight = float(tile[-1] @ tile[-1])
    tile *= 1 / math.sqrt(weight)
    offset = tile[:-1] @ tile[-1]
    if intercept:
        tile[:-1] -= offset[:, None] * (tile[-1, 0] if block.w is None else tile[-1])
    mass = Mass(len(block), weight * unit, log_weight, origin, offset)
    if is_wide(len(block), width):
        return Factor(mass, intercept, tile[:width].T, tile[width:-1].T, np.zeros(size - width), is_triangle=False)
    return triangulate(tile[:-1].T, width, mass, intercept=intercept)


def factor_of_moments(moments: Moments, width: int, *, intercept: bool) -> Factor | None:
    """The factor by Cholesky's method, or None if the cross products overflowed or underflowed.

    A column that seems to be a combination of earlier ones gets no row: only the rows can confirm that.
    """
    products = moments.products(intercept=intercept)
    squares = products.diagonal()
    if not all(SQUARABLE**-2 < square < SQUARABLE**2 or square == 0 for square in squares.tolist()):
        return None
    try:
        triangle = np.linalg.cholesky(products).T
        if np.count_nonzero(triangle.diagonal()[:width] ** 2 < SMALLEST_PIVOT * squares[:width]):
            triangle = _staircase(products, width)
        else:
            residual = column_norms(triangle[width:, width:])
            return Factor(moments.mass, intercept, triangle[:width, :width], triangle[:width, width:], residual)
    except np.linalg.LinAlgError:
        triangle = _staircase(products, width)
    projection = triangle[:, width:]
    residual = np.sqrt(np.maximum(squares[width:] - (projection * projection).sum(axis=0), 0.0))
    return Factor(moments.mass, intercept, triangle[:, :width], projection, residual)


def _staircase(products: Array, width: int) -> Array:
    """Cholesky's first `width` rows, passing over the columns that have no pivot."""
    steps = np.zeros((width, len(products)))
    rank = 0
    for column in range(width):
        row = products[column, column:] - steps[:rank, column] @ steps[:rank, column:]
        if row[0] > SMALLEST_PIVOT * products[column, column]:
            steps[rank, column:] = row / math.sqrt(row[0])
            rank += 1
    return steps[:rank]


def rough_factor(moments: Moments, width: int, *, intercept: bool) -> Factor:
    """A factor of any rank that is as good as the cross products: enough to compare errors by."""
    products = moments.products(intercept=intercept)
    scale = or_one(np.sqrt(np.maximum(products.diagonal(), 0.0)))
    values, vectors = np.linalg.eigh(products / scale / scale[:, None])
    rows = np.sqrt(np.maximum(values, 0.0))[:, None] * vectors.T * scale
    return triangulate(rows, width, moments.mass, intercept=intercept)
