"""Least squares for every group at once."""

from functools import partial

import numpy as np
from msgspec.structs import astuple

from downslope.errors import DataError
from downslope.linalg.group_sums import GroupSums, gather_by_group, gather_in_pairs, height_of
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.kernels.small_fits import solve_each
from downslope.linalg.matrices import CACHED_CELLS, EPS, Array, or_one
from downslope.linalg.rows import Rows
from downslope.linalg.small_fits import WIDEST_RANGE, Shape, out_of_range, table_of
from downslope.linalg.stack import Stack
from downslope.linalg.threads import thread_map

MOST_SUMS = 1 << 29  # 4 GB


def fit_stack(rows: Rows, count: int, *, intercept: bool) -> Stack:
    """The rows are read again, in twice the precision, only for groups that are ill-conditioned."""
    shape = Shape(rows.width, rows.targets, intercept)
    if count * height_of(shape) * LANES > MOST_SUMS:
        raise DataError(
            f"{count:,} groups of {rows.width:,} columns need over {MOST_SUMS >> 27} GB of sums, which is the limit. "
            "Fit some of the groups at a time, or use fewer columns."
        )
    sums = gather_by_group(rows, count, shape)
    if not np.abs(sums.sums).max() < WIDEST_RANGE**3.5:
        raise out_of_range()
    stack, doubtful = _solved(sums, shape)
    if len(doubtful):
        stack.set(doubtful, _solved(gather_in_pairs(rows, doubtful, count, shape), shape)[0])
    return stack


def _solved(sums: GroupSums, shape: Shape) -> tuple[Stack, Array]:
    """With the groups that are in doubt."""
    step = LANES * (1 + CACHED_CELLS // (4 * shape.products))
    runs = [GroupSums(*(own[start : start + step] for own in sums)) for start in range(0, len(sums.origin), step)]
    stacks, doubts = zip(*thread_map(partial(_solved_run, shape=shape), runs))
    arrays = map(np.concatenate, zip(*map(astuple, stacks)))
    return Stack(*arrays), np.flatnonzero(np.concatenate(doubts))


def _in_lanes(by_group: Array) -> Array:
    padded = np.zeros((-(-len(by_group) // LANES) * LANES, *by_group.shape[1:]))
    padded[: len(by_group)] = by_group
    return np.ascontiguousarray(np.moveaxis(padded.reshape(-1, LANES, *by_group.shape[1:]), 1, -1))


def _by_field(table: Array, count: int) -> Array:
    """As floats, with the group along the last axis."""
    floats = table[:, :, 0] if table.ndim == 4 else table
    return floats.transpose(1, 0, 2).reshape(table.shape[1], -1)[:, :count]


@np.errstate(divide="ignore", invalid="ignore")
def _solved_run(run: GroupSums, shape: Shape) -> tuple[Stack, Array]:
    count, paired, width, terms = len(run.origin), run.sums.shape[2] == 2, shape.width, shape.width + 1
    sums = _in_lanes(run.sums if paired else run.sums[:, :, 0])
    work, out = table_of(len(sums), 2 * shape.products, paired=paired), table_of(len(sums), shape.fields, paired=False)
    solve_each(sums, _in_lanes(run.origin), terms, shape.intercept, work, table_of(2 * shape.size, paired=False), out)
    results, multiples = _by_field(out, count), np.zeros((shape.size, shape.size, count))
    later, earlier = shape.pairs
    multiples[earlier, later] = _by_field(work[:, : shape.products], count)
    weight, diagonal = or_one(run.sums[:, 0, 0]), np.arange(1, terms)
    kept, residual = multiples[diagonal, diagonal] > 0, np.sqrt(multiples.diagonal().T[terms:] / weight)
    pivots = np.where(kept, (multiples[diagonal, diagonal] * weight) ** -0.5, 0.0)
    multiples[diagonal, diagonal] = 1.0
    triangle = multiples[1:terms, 1:] * pivots[:, None]
    squares, offset = (triangle * triangle).sum(axis=0), run.sums[:, np.flatnonzero(earlier == 0)[1:], 0].T / weight
    estimates, errors, _ = shape.split(results)
    estimates, spread = np.where(np.isnan(estimates), 0.0, estimates), np.sqrt(squares[width:] + residual**2)
    centre = (run.origin.T[1:] + offset) * shape.intercept
    sizes = (np.sqrt(squares[:width] + centre[:width] ** 2) * np.abs(estimates[:, 1:])).sum(axis=1)
    stack = Stack(
        n=results[0].astype(np.int64),
        weight=run.sums[:, 0, 0],
        log_weight=run.log_weight,
        origin=run.origin[:, 1:],
        offset=offset.T,
        kept=kept.T,
        estimates=estimates.T,
        errors=errors.T,
        rmse=residual.T,
        spread=spread.T,
        rounding=4 * EPS * (np.hypot(spread, centre[width:]) + sizes).T,
        explained=squares[width:].T,
        root=triangle[:, :width].transpose(2, 0, 1),
        projection=triangle[:, width:].transpose(2, 0, 1),
        residual=residual.T,
    )
    return stack, results[-1]
