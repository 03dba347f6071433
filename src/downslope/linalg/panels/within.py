"""Within: a panel's rows with the effects of its levels taken out of every column."""

import math
from functools import partial
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from downslope.errors import ConvergenceError, DataError
from downslope.linalg.dependence import NEGLIGIBLE, Dependences
from downslope.linalg.effects import Effects, in_fitted_levels
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.kernels.levels import add_by_level, add_residuals_by_level, subtract_by_level
from downslope.linalg.kernels.tiles import NO_WEIGHTS, fill, kernel_weights, tiles
from downslope.linalg.matrices import EPS, SQUARABLE, Array, aligned_zeros, column_norms, or_one
from downslope.linalg.moments import SAMPLE_ROWS, Moments, moments_of
from downslope.linalg.panels.cells import Cells
from downslope.linalg.panels.null_space import Redundancies, has_extra_redundancies
from downslope.linalg.panels.reduced import ReducedSystem
from downslope.linalg.rows import Block, NoRowsError, Rows
from downslope.linalg.system import ALIAS_TOLERANCE

MOST_CELLS = 500_000_000  # of the table by level: 4 GB
FAINT = 1e-3  # of a column's size: where the effects and other columns leave less, the effects are refined
ROUNDING = 16  # times that of a column itself, once effects have been subtracted
REFINED_ROUNDING = 2  # likewise after refinement, which subtracts exactly: the alias rule of a fit with dummies
PROBE_SIZE = 1e6  # so that a millionth of it breaks a dependence
TOLERANCE = 1e-8  # of a column's typical residual: the largest mean residual that any level may have
SUM_ROUNDING = 16 * EPS  # of the terms of a level's mean
DOUBLE_DOUBLE_ROUNDING = 1e-28  # of the largest effect times the total weight
NEGLIGIBLE_EFFECT = 1e-18  # of the largest effect: a mean residual that no float64 result can show
EVEN_RATIO = 100  # of the largest weight to the smallest; above it, a probe measures how the weights amplify errors
STIFF_RATIO = 1e4  # above this one, corrections multiply by the system in double-double
MAX_REFINEMENTS = 12


class Within:
    """Arrays run over the columns of [x, y].

    Attributes:
        rows: Without those that were alone in a level.
        raw: The moments of the same rows before the effects were taken out.
        sizes: What the rounding in each column is a share of.
    """

    _table: Array  # (groups, levels, LANES): the sums by level, and then the effects
    _origin: Array
    _min_weight: float
    _max_weight: float

    def __init__(self, rows: Rows, level_counts: tuple[int, ...]) -> None:
        self._edges, self._size = np.cumsum([0, *level_counts]), rows.width + rows.targets
        if self._edges[-1] * (self._size + LANES) > MOST_CELLS:
            raise DataError(
                f"{self._edges[-1]:,} absorbed levels with {self._size:,} columns are too many: their product may be "
                f"up to {MOST_CELLS:,}. Absorb the larger categories too, or use fewer columns."
            )
        self._singles = 0
        self._absorb(replace(rows, quick_to_read=True))

    def _absorb(self, rows: Rows) -> None:
        cells = Cells(self._edges)
        norms = self._sum_by_level(rows, cells)
        weights, counts = (self._column(self._size + k).copy() for k in (0, 1))
        cells.sort(counts)
        self._counts, kept = cells.without_singles(counts)
        self._components, singles = (
            cells.components(self._counts, kept),
            int((counts - self._counts)[cells.owned].sum()),
        )
        if not self._counts.any():
            raise NoRowsError(
                "No rows are left to fit, since each is alone in a level of an absorbed factor. After | come factors "
                "that group the rows, as in y ~ x | firm + year; for instruments, write y ~ x | price ~ cost."
            )
        # Lone rows are fitted exactly, and change no other effect. So their sums may stay in.
        weight_ratio, self._singles = self._max_weight / self._min_weight, self._singles + singles
        system = ReducedSystem(cells, weights, is_stiff=weight_ratio > STIFF_RATIO)
        has_probe = len(self._edges) > 3 or (len(self._edges) == 3 and weight_ratio > EVEN_RATIO)
        errors = self._solve(system, norms, weights[cells.rest], cells.owned if has_probe else None)
        fitted = rows.where(partial(in_fitted_levels, self._counts == 0)) if singles else rows
        left, sizes = self._demean(fitted, [self._table], ROUNDING), norms / math.sqrt(weights[cells.owned].sum())
        tolerances = self._compute_tolerances(left)
        is_certified = (errors + SUM_ROUNDING * sizes <= tolerances).all() and (
            not has_probe or cells.compute_max_fitted(self._column(self._size)) <= TOLERANCE
        )
        if not is_certified or self._is_faint(left, sizes):
            if singles:  # their values may be what hides the rest
                del cells, system
                return self._absorb(fitted)
            self._refine(fitted, system, cells, weights, tolerances)
        self._count_redundancies(cells, kept)

    def _compute_tolerances(self, left: Moments) -> Array:
        """For a level's mean residual, by column. A column that the effects explain is judged by its own spread."""
        residual_sizes = np.sqrt(np.abs(left.cov.diagonal()))
        sizes = np.where(residual_sizes > ALIAS_TOLERANCE * self.sizes, residual_sizes, self.spreads)
        return TOLERANCE * np.minimum(sizes, self._robust_spreads)

    def _refine(self, rows: Rows, system: ReducedSystem, cells: Cells, weights: Array, tolerances: Array) -> None:
        """Iterative refinement, with the effects and the rows' residuals in double-double.

        It ends when each level's weighted sum of residuals is no more than `tolerances` give at the smallest weight.
        """
        for number, origin in enumerate(self._origin):
            self._column(number)[: self._edges[1]] += origin
        self._origin, high, low = np.zeros(self._size), self._table, aligned_zeros(self._table.shape)
        tolerances = np.append(tolerances, np.full(high.size // len(weights) - self._size, TOLERANCE)).reshape(
            -1, LANES
        )
        total_weight, level_weights = weights[cells.owned].sum(), weights[:, None]
        for refinement in range(MAX_REFINEMENTS):
            max_violation, sums = 0.0, self._sum_residuals(rows, high, low)
            for group, tolerance in enumerate(tolerances):
                size = np.abs(high[group]).max(axis=0)
                rounding = np.minimum(
                    DOUBLE_DOUBLE_ROUNDING * size * total_weight,
                    np.maximum(tolerance, NEGLIGIBLE_EFFECT * size) * level_weights,
                )
                limits = np.maximum(tolerance * self._min_weight * self._counts[:, None], rounding)
                targets = DOUBLE_DOUBLE_ROUNDING / 1000 * size * math.sqrt(total_weight)
                if refinement:  # the first goes further than `limits`, for the rule on aliased columns
                    is_fitted = self._counts > 0
                    targets = np.maximum(
                        targets, (limits[is_fitted] / level_weights[is_fitted] ** 0.5).min(axis=0) / 10
                    )
                correction, residuals = system.solve_correction(sums[group], targets)
                _add_correction(high[group], low[group], correction, len(self._edges))
                errors = SUM_ROUNDING * np.abs(correction).max(axis=0) * level_weights
                errors[cells.rest] += np.abs(residuals)
                max_violation = np.maximum(max_violation, (errors / or_one(limits)).max())
            if max_violation <= 1:
                self._demean(rows, [high, low], REFINED_ROUNDING)
                self._table = high + low
                return
        raise ConvergenceError(
            f"The fixed effects did not converge in {MAX_REFINEMENTS} refinements: a level's sum of residuals is "
            f"{max_violation:.1e} times the tolerance, with weights from {self._min_weight:.1e} to "
            f"{self._max_weight:.1e}. Drop the rows whose weight is below 1e-12 of the largest, or absorb "
            "fewer or coarser factors."
        )

    def _sum_residuals(self, rows: Rows, high: Array, low: Array) -> Array:
        sums = aligned_zeros((*high.shape[:2], 2, LANES))
        for block in rows.in_pieces().each(lambda block: block):
            columns = _copy_columns(block, self._origin)
            add_residuals_by_level(sums, high, low, block.levels, columns, kernel_weights(block))
        return sums

    def _count_redundancies(self, cells: Cells, kept: Array) -> None:
        self._redundancies = None
        if len(self._edges) <= 3 or self._components is None:
            return
        if has_extra_redundancies(self._column(self._size), self._edges, self._counts, self._components):
            self._components = components = cells.components(self._counts, kept, with_owner=True)
            assert components is not None
            self._redundancies = Redundancies(cells, self._counts, components)

    def _column(self, number: int) -> Array:
        return self._table[number // LANES, :, number % LANES]

    def _sum_by_level(self, rows: Rows, cells: Cells) -> Array:
        """Fill the table with the sums about the origin, then the weight and the row count. Return the column norms."""
        self._table = aligned_zeros(((self._size + 1) // LANES + 1, self._edges[-1], LANES))
        norms, counts = np.zeros(self._size), self._column(self._size + 1)
        self._min_weight, self._max_weight = math.inf, 0.0
        for index, block in enumerate(rows.each(lambda block: block)):
            assert block.levels is not None
            if not index:
                self._origin, self._robust_spreads = _estimate_location_and_scale(block)
            start = 0
            for tile in tiles(block, self._origin):
                add_by_level(
                    self._table,
                    block.levels[start : (start := start + tile.shape[1])],
                    tile,
                    NO_WEIGHTS if block.w is None else tile[-1],
                )
                norms = np.hypot(norms, column_norms(tile[:-1].T))
            cells.add(block.levels, block.w, counts)
            self._min_weight = min(self._min_weight, 1.0 if block.w is None else float(block.w.min()))
            self._max_weight = max(self._max_weight, 1.0 if block.w is None else float(block.w.max()))
        if not ((norms == 0) | ((norms > 1 / SQUARABLE) & (norms < SQUARABLE))).all():
            rows.require_finite()
            raise DataError("Absorbed effects need values between 1e-140 and 1e140. Change the columns' units.")
        return norms

    def _solve(self, system: ReducedSystem, norms: Array, rest_weights: Array, probe_owners: slice | None) -> Array:
        """Turn the table's sums into effects. Return each column's largest mean residual in any level.

        With `probe_owners`, the column after the last becomes the probe: a random null vector of the effects. It is
        the solution for a column of ones from a random start, less the exact one, so it shows the solver's own error.
        """
        table, has_probe = self._table, probe_owners is not None
        sizes = np.append(norms, np.zeros(len(table) * LANES - self._size)).reshape(-1, LANES)
        last, lane = divmod(self._size, LANES)
        table[last, :, lane + has_probe :], table[last + 1 :] = 0.0, 0.0
        errors = []
        for group in range(last + 1):
            residual = system.solve(table[group], sizes[group], lane if has_probe and group == last else None)
            errors.append((np.abs(residual) / or_one(rest_weights)[:, None]).max(axis=0, initial=0.0))
        if probe_owners is not None:
            self._column(self._size)[probe_owners] -= 1.0
        return np.concatenate(errors)[: self._size]

    def _demean(self, rows: Rows, tables: list[Array], rounding: float) -> Moments:
        demeaned = partial(_demeaned, tables=tables, origin=self._origin)
        self.raw, left = rows.in_pieces().reduce(partial(_both_moments, demeaned), _merge_both)
        self.rows = rows.in_pieces(demeaned)
        self.rows.known.moments = left
        self.spreads = np.sqrt(np.maximum(self.raw.cov.diagonal(), 0.0))
        self.sizes = rounding * np.hypot(self.spreads, self.raw.mass.mean)
        return left

    def _is_faint(self, left: Moments, solved_sizes: Array) -> bool:
        real = np.sqrt(np.abs(left.cov.diagonal())) > ALIAS_TOLERANCE * self.sizes
        sizes = or_one(solved_sizes[real])
        shares = left.cov[np.ix_(real, real)] / sizes / sizes[:, None]
        return bool(real.any() and np.linalg.eigvalsh(shares)[0] < FAINT**2)

    @property
    def rank(self) -> int:
        redundant = 0
        if self._components is not None:
            outside_pair = len(self._edges) - 3 if self._redundancies is None else self._redundancies.count
            redundant = self._components.number + outside_pair
        return int(np.count_nonzero(self._counts)) - redundant

    @property
    def is_rank_exact(self) -> bool:
        """If not, `rank` is an upper bound."""
        return self._redundancies is None or self._redundancies.is_complete

    def _mixed(self, mix: Array) -> Array:
        """By level, the effects of the combinations ([x, y] - origin) @ mix."""
        padded = np.zeros((len(self._table) * LANES, mix.shape[1]))
        padded[: self._size] = mix
        total = self._table[0] @ padded[:LANES]
        for group in range(1, len(self._table)):
            total += self._table[group] @ padded[group * LANES : (group + 1) * LANES]
        total[self._counts == 0] = np.nan
        return total

    def effects(self, mix: Array) -> Effects:
        """Those of the combinations [x, y] @ mix. The first fitted level of each later factor has none."""
        values, spans = self._mixed(mix), [slice(low, high) for low, high in pairwise(self._edges)]
        values[spans[0]] += self._origin @ mix
        if self._redundancies is not None:
            self._redundancies.normalize(values)
        if (parts := self._components) is not None and parts.number > 1:  # in each component
            earlier, later = (spans[factor] for factor in parts.factors)
            fitted = np.flatnonzero(self._counts[later])
            names, firsts = np.unique(parts.of_level[later][fitted], return_index=True)
            references = np.zeros((parts.of_level.max() + 1, mix.shape[1]))
            references[names] = values[later][fitted[firsts]]
            values[later] -= references[parts.of_level[later]]
            values[earlier] += references[parts.of_level[earlier]]
        for span in spans[1:]:
            reference = values[span][(self._counts[span] > 0).argmax()].copy()
            values[span] -= reference
            values[spans[0]] += reference
        return Effects(self._edges, values, self._counts, self.raw.mass.mean @ mix, self.rank, self._singles)

    @property
    def slack(self) -> Array:
        """By how much the effects' own errors may move a new row's value."""
        return NEGLIGIBLE * self.spreads + ALIAS_TOLERANCE * self.sizes

    def dependences(self, among: Dependences | None, columns: Array) -> Dependences:
        """Those `among` these columns once the effects are out, and those among the levels themselves."""
        directions = np.empty((len(columns), 0)) if among is None else among.directions
        mix = np.zeros((self._size, directions.shape[1]))
        mix[columns] = directions
        by_level = [self._mixed(mix), self._of_levels()[:, None]]
        by_level += [PROBE_SIZE * self._column(self._size)[:, None]] if len(self._edges) > 3 else []
        table = np.hstack(by_level)
        return Dependences(
            self._origin[columns], np.pad(directions, ((0, 0), (0, table.shape[1] - mix.shape[1]))), table
        )

    def _of_levels(self) -> Array:
        """Numbers whose sum is zero over levels of one component, and NaN with a level that was not fitted."""
        numbers = np.zeros(len(self._counts))
        if (parts := self._components) is not None:
            for factor, sign in zip(parts.factors, (2, -2)):
                own = slice(self._edges[factor], self._edges[factor + 1])
                numbers[own] = sign * parts.of_level[own]
        return np.where(self._counts > 0, numbers, np.nan)


def _estimate_location_and_scale(block: Block) -> tuple[Array, Array]:
    """Each column's median and median nonzero deviation in a sample; infinity where there is no such deviation.

    The medians are values that occur, so that subtracting them from a constant column leaves zeros.
    """
    sample = block.take(np.arange(0, len(block), 1 + len(block) // SAMPLE_ROWS))
    columns = _copy_columns(sample, np.zeros(block.x.shape[1] + block.y.shape[1]))
    medians = np.sort(columns, axis=1)[:, len(sample) // 2]
    with np.errstate(invalid="ignore", over="ignore"):  # non-finite values are reported after the pass
        deviations = np.abs(columns - medians[:, None])
    deviations[deviations == 0] = np.inf
    middles = np.maximum(np.isfinite(deviations).sum(axis=1) - 1, 0) // 2
    return medians, np.sort(deviations, axis=1)[np.arange(len(columns)), middles]


def _add_correction(high: Array, low: Array, correction: Array, term_count: int) -> None:
    """In place. `high` is rounded to a grid on which sums of `term_count` effects are exact; `low` has the rest."""
    total = high + (low + correction)
    unit = np.spacing(np.abs(total).max(axis=0) * term_count)
    rounded = np.round(total / unit) * unit
    low[:] = (high - rounded + low) + correction
    high[:] = rounded


def _copy_columns(block: Block, origin: Array) -> Array:
    return fill(replace(block, w=None), slice(None), origin, np.empty((len(origin) + 1, len(block))))[:-1]


def _demeaned(block: Block, tables: list[Array], origin: Array) -> Block:
    columns = _copy_columns(block, origin)
    for table in tables:
        subtract_by_level(table, block.levels, columns)
    return replace(block, x=columns[: block.x.shape[1]].T, y=columns[block.x.shape[1] :].T)


def _both_moments(demeaned: partial[Block], block: Block) -> tuple[Moments, Moments]:
    return moments_of(block), moments_of(demeaned(block))


def _merge_both(first: tuple[Moments, Moments], second: tuple[Moments, Moments]) -> tuple[Moments, Moments]:
    return first[0].merge(second[0]), first[1].merge(second[1])
