"""A factor made ready to solve: aliased columns set aside, or a penalty added."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from downslope.linalg.factor import Factor
from downslope.linalg.matrices import EPS, SQUARABLE, Array, column_norms, invert_upper, is_wide, or_one, upper_triangle

ALIAS_TOLERANCE = 64 * EPS  # a looser one, such as R's 1e-7, would drop a real column of NIST's Filip
SPREAD_OF_ROWS = 1e-3  # the least ratio of eigenvalues at which the rows' cross products keep 13 digits
FULL_LEVERAGE = 1 - 1e-8  # above this, a row's leverage is 1 but for rounding
SLACK = 1e-9  # rounding in a sum of variance inflation factors
POWER_STEPS = 6  # enough for an order of magnitude
NEARLY_SINGULAR = 1e12  # the condition number from which one step by the whitener falls short
SOUND_RIDGE = 1e3  # the condition number up to which a ridge on wide rows needs only their cross products
LOW_CONDITION = 1e2  # a bound up to here leads to the same steps as the true number would


@dataclass
class System:
    """With H the objective's half-Hessian on the kept columns, whitener.T @ H @ whitener is the identity.

    The optimum is whitener @ white_coef. Aliased columns have rows of zeros in the whitener.
    """

    factor: Factor
    penalty: Array | None  # the multiplier of each squared coefficient
    kept: Array  # a flag for each column
    whitener: Array  # (columns, rank)
    white_coef: Array  # (rank, targets)
    scale: Array  # the square roots of H's diagonal
    order: list[int] | None = None  # in which the columns were taken, if not their own

    def optimum(self) -> Array:
        return self.whitener @ self.white_coef

    def on(self, factor: Factor, white_coef: Array | None = None) -> System:
        """With another factor of the same columns."""
        white_coef = self.white_coef if white_coef is None else white_coef
        return System(factor, self.penalty, self.kept, self.whitener, white_coef, self.scale, self.order)

    def whitening(self) -> Array:
        """The matrix that turns a tile into the whitened rows: the rank's worth, then the intercept's."""
        (width, rank), offset = self.whitener.shape, self.factor.shift[1]
        matrix = np.zeros((rank + 1 if self.factor.intercept else rank, len(offset) + 1))
        matrix[:rank, :width] = self.whitener.T
        matrix[:rank, -1] = -offset[:width] @ self.whitener
        matrix[rank:, -1] = 1.0
        return matrix

    def directions(self) -> Array:
        """Each parameter, the intercept first, as a column of multiples of the whitened ones."""
        if not self.factor.intercept:
            return self.whitener.T
        width, rank = self.whitener.shape
        directions = np.zeros((rank + 1, width + 1))
        directions[:-1, 0], directions[-1, 0] = -self.factor.centre[:width] @ self.whitener, 1.0
        directions[:-1, 1:] = self.whitener.T
        return directions

    def signs(self) -> Array:
        """Without a penalty, those of the pivots."""
        order = [column for column in self.order or range(len(self.kept)) if self.kept[column]]
        return np.sign(self.whitener[order, np.arange(len(order))]).astype(np.int64)

    def of_targets(self, which: slice) -> System:
        if len(self.factor.residual[which]) == len(self.factor.residual):
            return self
        return self.on(self.factor.of_targets(which), self.white_coef[:, which])

    @cached_property
    def combinations(self) -> Array:
        """For each aliased column, the multiples of the kept ones that it equals, about the centre."""
        root, found = self.factor.root, np.zeros((len(self.kept), np.count_nonzero(~self.kept)))
        white = root @ self.whitener
        for _ in range(1 if self.condition < NEARLY_SINGULAR else 4):
            found += self.whitener @ (white.T @ (root[:, ~self.kept] - root @ found))
        return found[self.kept]

    @cached_property
    def condition(self) -> float:
        """The condition number of the columns' correlation matrix: a bound if that is low, or an estimate."""
        rank = self.whitener.shape[1]
        if rank <= 1:
            return 1.0
        inverse = self.whitener * self.scale[:, None]
        # The eigenvalues add up to the rank, and their inverses to the variance inflation factors. So
        # v + 1/v - 2, which is never negative, adds up to `excess`, and that bounds the extreme two.
        excess = float(np.vdot(inverse, inverse)) - rank
        is_sound = -SLACK < excess < LOW_CONDITION  # with more columns than rows, it can be negative
        if is_sound and (bound := math.exp(2 * math.acosh(1 + abs(excess) / 4))) <= LOW_CONDITION:
            return bound
        scaled = self.factor.root / or_one(self.scale)
        return max(_largest_eigenvalue(scaled), 1.0) * _largest_eigenvalue(inverse.T)


def system_of(
    factor: Factor, penalty: Array | None = None, order: list[int] | None = None, sizes: Array | None = None
) -> System:
    """Of columns that depend on each other, the last in `order` is set aside.

    `sizes` are what each column's rounding is a share of, if it was computed from something larger.
    """
    if penalty is not None:
        return _penalised(factor, penalty)
    factor = factor.triangular()
    root, width = factor.root, factor.root.shape[1]
    scale = column_norms(root)
    sizes = np.hypot(scale, factor.centre[:width]) if sizes is None else sizes
    if len(root) == width <= factor.free_rows:
        pivots = np.abs(root.diagonal())
        if np.count_nonzero(pivots > ALIAS_TOLERANCE * sizes) == width:
            inverse = invert_upper(root)
            # The rule of _drop_aliased, for all columns at once.
            if np.count_nonzero(sizes @ np.abs(inverse) < 1 / ALIAS_TOLERANCE) == width:
                return System(factor, None, pivots > 0, inverse, factor.projection, scale)
    return _in_order(factor, order, scale, sizes)


def system_keeping(factor: Factor, kept: Array, order: list[int] | None) -> System:
    """What `system_of` gave without a penalty, made again with the columns that it kept."""
    scale = column_norms(factor.root)
    if order is None and kept.all():
        return System(factor, None, kept, invert_upper(factor.root[: len(kept)]), factor.projection, scale)
    return _in_order(factor, order, scale, kept)


def _in_order(factor: Factor, order: list[int] | None, scale: Array, sizes: Array) -> System:
    if order is None:
        return _drop_aliased(factor, scale, sizes)
    width, back = len(order), np.argsort(order)
    triangle = upper_triangle(np.hstack([factor.root[:, order], factor.projection]))
    reordered = replace(factor, root=triangle[:, :width], projection=triangle[:, width:])
    found = _drop_aliased(reordered, scale[order], sizes[order])
    return System(factor, None, found.kept[back], found.whitener[back], found.white_coef, scale, order)


def _drop_aliased(factor: Factor, scale: Array, sizes: Array) -> System:
    """Go through the columns in order, keeping those that add more than rounding error to the earlier ones.

    That error grows with the columns' uncentred sizes and with the combination, as in `end - start`.
    In place of `sizes`, flags may say which are kept.
    """
    width = len(scale)
    work = np.hstack([factor.root, factor.projection])
    most = min(len(work), factor.free_rows)
    inverse = np.zeros((most, most))
    kept: list[int] = []
    for column in range(width):
        rank = len(kept)
        if rank == most:
            break
        combination = inverse[:rank, :rank] @ work[:rank, column]
        below = work[rank : column + 1, column:]
        remainder = column_norms(below[:, :1])[0]
        rounding = ALIAS_TOLERANCE * (sizes[column] + np.abs(combination) @ sizes[kept])
        if not (sizes[column] and remainder if sizes.dtype == bool else remainder > rounding):
            continue
        if below[1:, 0].any():
            mirror = below[:, 0] / remainder
            mirror[0] += math.copysign(1.0, mirror[0])
            below -= (mirror / abs(mirror[0]))[:, None] * (mirror @ below)
        inverse[:rank, rank] = -combination / below[0, 0]
        inverse[rank, rank] = 1 / below[0, 0]
        kept.append(column)
    rank = len(kept)
    whitener, flags = np.zeros((width, rank)), np.zeros(width, dtype=bool)
    # The inverse that grew by columns serves the rule above, but near singularity Newton steps by it diverge.
    whitener[kept], flags[kept] = invert_upper(np.triu(work[:rank, kept])), True
    return System(factor, None, flags, whitener, work[:rank, width:], scale)


def _penalised(factor: Factor, penalty: Array) -> System:
    if is_wide(*factor.root.shape):
        return _WithinTheRows(factor, penalty)
    damping = np.sqrt(penalty)
    whitener, white_coef = _damped_triangle(factor.root, factor.projection, damping)
    scale = np.hypot(column_norms(factor.root), damping)
    return System(factor, penalty, np.ones(len(penalty), dtype=bool), whitener, white_coef, scale)


class _WithinTheRows(System):
    """With many more columns than rows, a ridge's optimum lies in the span of the rows, so it is solved there.

    The whitener takes longer than the optimum, and is made only if it is asked for.
    """

    def __init__(self, factor: Factor, penalty: Array) -> None:
        self.factor, self.penalty, self.kept = factor, penalty, np.ones(len(penalty), dtype=bool)
        self._damping, norms = np.sqrt(penalty), column_norms(factor.root)
        self.scale, self._sizes = np.hypot(norms, self._damping), norms / self._damping
        self._count = min(len(factor.root), factor.free_rows)  # centring leaves one eigenvalue at zero
        self._products = None
        if self._count and all(SQUARABLE**-0.4 < own.max() < SQUARABLE**0.4 for own in (norms, self._sizes)):
            is_even = penalty.min() == penalty.max()
            rows = factor.root if is_even else factor.root / self._damping
            self._products = rows @ rows.T / (penalty[0] if is_even else 1.0)  # its square is taken too

    @cached_property
    def _own_condition(self) -> float:
        """Of the system among the rows."""
        if self._products is None:
            return math.inf
        if (bound := 1 + math.sqrt(_largest_eigenvalue(self._products))) <= SOUND_RIDGE:
            return bound
        values = np.linalg.eigvalsh(self._products)
        return float((1 + values[-1]) / (1 + values[-self._count])) if values[-1] < 1 / math.sqrt(EPS) else math.inf

    @cached_property
    def condition(self) -> float:
        return self._own_condition if self._own_condition <= SOUND_RIDGE else self.on(self.factor).condition

    def optimum(self) -> Array:
        if self._products is None or self._own_condition > SOUND_RIDGE:
            return super().optimum()
        shares = np.linalg.solve(self._products + np.eye(len(self._products)), self.factor.projection)
        return self.factor.root.T @ shares / self._damping[:, None] ** 2

    @cached_property
    def whitener(self) -> Array:  # type: ignore[override]
        return self._whitened[0]

    @cached_property
    def white_coef(self) -> Array:  # type: ignore[override]
        return self._whitened[1]

    @cached_property
    def _whitened(self) -> tuple[Array, Array]:
        damping, projection = self._damping, self.factor.projection
        scaled = self.factor.root / damping
        if self._products is not None:
            values, vectors = np.linalg.eigh(self._products)
            values, vectors = values[-self._count :], vectors[:, -self._count :]
            if values[0] > SPREAD_OF_ROWS * values[-1]:
                whitener = scaled.T @ (vectors / np.sqrt(values * (values + 1))) / damping[:, None]
                return whitener, np.sqrt(values / (values + 1))[:, None] * (vectors.T @ projection)
        order = np.argsort(-self._sizes)
        basis, triangle = np.linalg.qr(scaled.T[order])
        inverse, white_coef = _damped_triangle(triangle.T, projection, np.ones(len(scaled)))
        return (basis @ inverse)[np.argsort(order)] / damping[:, None], white_coef


def _damped_triangle(root: Array, projection: Array, damping: Array) -> tuple[Array, Array]:
    """Ridge is least squares with one more row for each column."""
    width = len(damping)
    stack = np.zeros((len(root) + width, width + projection.shape[1]))
    stack[: len(root), :width], stack[: len(root), width:] = root, projection
    np.fill_diagonal(stack[len(root) :], damping)
    # Reflections are accurate only if the heavy rows come first.
    unit_rows = stack[:, :width] / np.hypot(column_norms(root), damping)
    triangle = upper_triangle(stack[np.argsort(-np.abs(unit_rows).max(axis=1, initial=0.0))])
    return invert_upper(triangle[:width, :width]), triangle[:width, width:]


def _largest_eigenvalue(a: Array) -> float:
    """Of a.T @ a, by a few power iterations."""
    vector = np.cos(2.4 * np.arange(a.shape[1])) + 0.5
    value = 0.0
    for _ in range(POWER_STEPS):
        vector = (a @ vector) @ a
        value = math.sqrt(vector @ vector)
        if value == 0:
            break
        vector /= value
    return value
