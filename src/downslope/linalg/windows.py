"""Least squares on the window that ends at each row."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.kernels.windows import find_stretches, roll
from downslope.linalg.matrices import CACHED_CELLS, Array, as_ndarray
from downslope.linalg.rows import Block, Rows, require_finite
from downslope.linalg.small_fits import WIDEST_RANGE, Shape, out_of_range, require_range, table_of
from downslope.linalg.threads import thread_map

MOST_COLUMNS = 200
STRETCHES = 16  # at the least, where windows are long, so that lanes and threads are all busy
FEWEST_KEPT = 16  # windows whose earlier rows' sums are held at once
TASK_ROWS = 1 << 16


class Windows(NamedTuple):
    length: int | None  # None for all the rows so far
    least: int | None  # usable rows; None for any, once the window has its full length
    groups: Array | None  # each row's; -1 for none


def fit_windows(rows: Rows, windows: Windows, order: list[int] | None, *, intercept: bool) -> tuple[Array, ...]:
    """n, and then as `Shape.split`, with a value for each row along the last axis. NaN where there is none."""
    if rows.width > MOST_COLUMNS:
        raise DataError(f"rolling takes at most {MOST_COLUMNS} columns, and these are {rows.width:,}.")
    rows.parts.require_fixed_order("rolling")
    shape, cells, by_group = Shape(rows.width, rows.targets, intercept), _cells_of(rows), None
    if order is not None:
        cells[1 : rows.width + 1] = cells[1:][order]
    edges = np.array([0, rows.count])
    if windows.groups is not None:
        numbers = windows.groups + 1
        by_group = np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")
        cells, edges = _reordered(cells, by_group), np.cumsum(np.bincount(numbers))
    results = _results(cells, edges, windows, shape)
    if by_group is not None:
        back = np.empty_like(by_group)
        back[by_group] = np.arange(len(back))
        results = _reordered(results, back)
    estimates, errors, r2 = shape.split(results)
    if order is not None:
        estimates, errors = (own[:, np.append(0, np.argsort(order) + 1)] for own in (estimates, errors))
    return results[0], estimates, errors, r2


def _reordered(table: Array, columns: Array) -> Array:
    """In place."""

    def reorder(row: Array) -> None:
        row[:] = row.take(columns)

    list(thread_map(reorder, table))
    return table


def _cells_of(rows: Rows) -> Array:
    """A row of weights, which are zero for the rows in no block, and then one for each column of [x, y]."""
    cells = np.zeros((1 + rows.width + rows.targets, rows.count))

    def store(block: Block) -> None:
        for piece in replace(block, inputs=None).pieces(CACHED_CELLS * 4, dense=True):
            at = slice(piece.row.start, piece.row.stop) if isinstance(piece.row, range) else piece.row
            columns = getattr(piece.x, "columns", None) or as_ndarray(piece.x).T
            for target, values in zip(cells, [1.0 if piece.w is None else piece.w, *columns, *piece.y.T]):
                target[at] = values
            if not -WIDEST_RANGE < cells[:, at].min() <= cells[:, at].max() < WIDEST_RANGE:
                require_finite(piece, rows.name_of)
                raise out_of_range()
        require_range(block, rows.name_of)

    list(map(store, rows) if rows.parts.remote else rows.each(store))
    return cells


def _results(cells: Array, edges: Array, windows: Windows, shape: Shape) -> Array:
    count = cells.shape[1]
    length = min(windows.length or count, count)
    longest = min(length, -(-count // STRETCHES))
    stretches = np.empty((2 * (count // longest + len(edges)), 3), np.int64)
    stretches = stretches[: find_stretches(cells[0], edges, length, longest, stretches)]
    out = np.zeros((shape.fields - 1, count))
    doubtful = _roll(cells, stretches, length, shape, out, paired=False)
    shown = out[0] >= (windows.least or 1)
    if windows.least is None:
        places = np.arange(count) - np.repeat(np.append(0, edges[:-1]), np.diff(edges, prepend=0))
        shown &= places >= (windows.length or 1) - 1
    stretches[:, 1] = doubtful
    is_wanted = np.append(0, np.cumsum(shown))
    again = stretches[is_wanted[stretches[:, 0] + doubtful] > is_wanted[stretches[:, 0]]]
    _roll(cells, again, length, shape, out, paired=True)
    out[:, np.flatnonzero(~shown)] = np.nan
    return out


def _roll(cells: Array, stretches: Array, length: int, shape: Shape, out: Array, *, paired: bool) -> Array:
    """For each stretch, its windows up to the last one in doubt."""
    order = np.argsort(-stretches[:, 1], kind="stable")  # the lanes go in step
    padded = np.zeros((-(-len(order) // LANES) * LANES, 3), np.int64)
    padded[: len(order)] = stretches[order]
    doubtful = np.zeros(len(padded), np.int64)
    tasks = np.flatnonzero(np.diff(np.cumsum(padded[::LANES, 1]) * LANES // TASK_ROWS, prepend=-1)) * LANES
    parts = [slice(start, stop) for start, stop in zip(tasks, [*tasks[1:], None])]
    list(thread_map(partial(_roll_part, cells, padded, length, shape, out, doubtful, paired=paired), parts))
    return doubtful[np.argsort(order)]


def _roll_part(
    cells: Array, stretches: Array, length: int, shape: Shape, out: Array, doubtful: Array, part: slice, *, paired: bool
) -> None:
    steps, height = int(stretches[part][0, 1]), shape.products + 1
    few = max(min(FEWEST_KEPT, steps), math.isqrt(steps))
    sums = table_of(shape.size + (2 + few + steps // few) * height, paired=paired)
    total, work = table_of(height, paired=paired), table_of(2 * shape.products, paired=paired)
    room = sums, total, work, table_of(few * shape.fields, paired=False)
    roll(cells, stretches[part], length, shape.width + 1, shape.intercept, *room, out, doubtful[part])
