"""Least squares on every window of rows, with a stretch of windows in each lane.

A stretch starts at a usable row, which is the origin, and is at most one window long. So each of its windows is
some rows before that one and some from it on, and the two parts' sums are added. Nothing is ever subtracted.
"""

import numpy as np

from downslope.linalg.kernels.compiling import strict_kernel
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.kernels.pairs import get, like, put, where_above
from downslope.linalg.kernels.small_fits import solve
from downslope.linalg.matrices import Array


@strict_kernel
def find_stretches(weights: Array, edges: Array, window: int, longest: int, out: Array) -> int:
    """Rows of `out`: a stretch's start, its length, and how many rows of its group come before it."""
    count = 0
    for group in range(len(edges) - 1):
        start, end = edges[group], edges[group + 1]
        while start < end:
            if weights[start] == 0:
                start += 1
                continue
            following = min(start + longest, end)
            while following < end and weights[following] == 0 and following > start:
                following -= 1
            if following == start:
                following = start + longest
                while following < end and weights[following] == 0:
                    following += 1
            out[count, 0], out[count, 1], out[count, 2] = start, min(following - start, window), start - edges[group]
            start, count = following, count + 1
    return count


@strict_kernel
def _add_row(
    cells: Array, stretches: Array, step: int, origin: Array, row: Array, sums: Array, to: int, to_what: int
) -> None:
    """The sums from row `to` become those from row `to_what`, with each stretch's row `step` from its start.

    The first rows of `sums` are room for that row.
    """
    size = len(origin)
    for lane in range(LANES):
        is_inside = -stretches[lane, 2] <= step < stretches[lane, 1]
        source = np.uintp(stretches[lane, 0] + (step if is_inside else 0))
        for column in range(size):
            row[column, lane] = cells[column, source]
        row[0, lane] *= is_inside
    weight = get(row, 0)
    put(sums, 0, 1.0)
    for j in range(1, size):
        put(sums, j, like(sums, get(row, j)) - get(origin, j))
    at = 0
    for j in range(size):
        factor = get(sums, j) * weight
        for i in range(j + 1):
            put(sums, to + at, get(sums, to_what + at) + factor * get(sums, i))
            at += 1
    put(sums, to + at, get(sums, to_what + at) + where_above(weight, 0.0, 1.0, 0.0))


@strict_kernel
def roll(
    cells: Array,
    stretches: Array,
    window: int,
    terms: int,
    intercept: bool,
    sums: Array,
    total: Array,
    work: Array,
    results: Array,
    out: Array,
    doubtful: Array,
) -> None:
    """`cells` has a row of weights, and one for each column of [x, y]. `out` has one for each result but the last.

    `doubtful` gets, for each stretch, how many windows there are up to the last one in doubt.
    The sums of the earlier rows are kept only every few windows, as many as `results` has room for. `sums` has room
    for a row, and for those: the later rows', a few windows', and one for every few.
    """
    size, height, fields = len(cells), len(total), len(out) + 1
    few = len(results) // fields
    origin, row, sizes = np.zeros((size, LANES)), np.zeros((size, LANES)), np.zeros((2 * size, LANES))
    later, recent, kept = size, size + height, size + (few + 1) * height
    for first in range(0, len(stretches), LANES):
        own, steps, back = stretches[first : first + LANES], 0, 0
        for lane in range(LANES):
            steps, back = max(steps, own[lane, 1]), max(back, min(own[lane, 2], window - 1))
            for column in range(1, size):
                origin[column, lane] = cells[column, own[lane, 0]] if intercept else 0.0
        runs, depth = -(-steps // few), 0
        for run in range(runs - 1, -1, -1):
            at = kept + run * height
            for k in range(height):
                put(sums, at + k, get(sums, at + height + k) if run < runs - 1 else like(sums, 0.0))
            while depth < min(window - 1 - (run + 1) * few, back):
                depth += 1
                _add_row(cells, own, -depth, origin, row, sums, at, at)
        for k in range(height):
            put(sums, later + k, 0.0)
        for run in range(runs):
            before = kept + run * height
            for t in range(few - 1, -1, -1):
                depth = window - 1 - run * few - t
                _add_row(cells, own, -depth if depth > 0 else steps, origin, row, sums, recent + t * height, before)
                before = recent + t * height
            for t in range(min(few, steps - run * few)):
                _add_row(cells, own, run * few + t, origin, row, sums, later, later)
                for k in range(height):
                    put(total, k, get(sums, later + k) + get(sums, recent + t * height + k))
                solve(total, origin, terms, intercept, work, sizes, results, t * fields)
            _write(results, own, run * few, out, doubtful[first : first + LANES])


@strict_kernel
def _write(results: Array, stretches: Array, step: int, out: Array, doubtful: Array) -> None:
    fields = len(out) + 1
    for lane in range(LANES):
        start, count = stretches[lane, 0] + step, min(len(results) // fields, stretches[lane, 1] - step)
        for field in range(len(out)):
            for t in range(count):
                out[field, np.uintp(start + t)] = results[np.uintp(t * fields + field), lane]
        for t in range(count):
            if results[t * fields + fields - 1, lane]:
                doubtful[lane] = step + t + 1
