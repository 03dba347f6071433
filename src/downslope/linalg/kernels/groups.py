"""Adding rows to their groups' sums.

A group has `height` rows of a table. With the columns [1, x - origin, y - origin] in runs of LANES, they are its
origin, which is its first row; its weight, count and sum of log weights; and for each run, the run's products
with each column from its own first on, but for the column of ones.

Each thread takes the groups that leave `part` over `parts`, a power of two. `layout` is as in `compiled`.
"""

import numpy as np
from numba import carray

from downslope.linalg.kernels.compiled import cross_products
from downslope.linalg.kernels.compiling import CACHE_LINE_BYTES, inlined, kernel, pointer, prefetch, strict_kernel
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.kernels.pairs import get, like, put, spread
from downslope.linalg.matrices import Array

RUN = 128  # rows that are turned from columns into lanes at a time
AHEAD = 16  # rows, by which a group's sums are fetched early
CACHED_BYTES = 1 << 21


@inlined
def _copy(source: Array, step: int, chosen: Array, count: int, run: Array, column: int) -> None:
    stride = step * source.itemsize
    ahead = np.intp(source.ctypes.data) + 2 * RUN * stride
    for k in range(np.uintp(count)):
        run[k, np.uintp(column)] = source[chosen[k] * np.uintp(step)]
        prefetch(ahead + np.intp(chosen[k]) * stride)  # which also stops a vectorised scatter, several times slower


@strict_kernel
def _load(layout: Array, chosen: Array, count: int, run: Array) -> None:
    for column in range(len(layout)):
        first, stride, size = pointer(layout[column, 0]), layout[column, 1], layout[column, 2]
        if size == 8:
            _copy(carray(first, 1, np.float64), stride >> 3, chosen, count, run, column + 1)
        elif size == 4:
            _copy(carray(first, 1, np.float32), stride >> 2, chosen, count, run, column + 1)
        else:
            _copy(carray(first, 1, np.uint8), stride, chosen, count, run, column + 1)


@strict_kernel
def add_rows(
    table: Array,
    height: int,
    layout: Array,
    weights: Array,
    groups: Array,
    centred: bool,
    part: int,
    parts: int,
    shifted: Array,
) -> None:
    """In the precision of the table. `shifted` is room for RUN rows, twice."""
    size, runs, address = len(layout) + 1, len(shifted) // (2 * RUN), table.ctypes.data
    chosen, starts = np.empty(RUN + 1, np.uintp), np.zeros(RUN + AHEAD, np.intp)
    run, tally = np.ones((RUN, runs * LANES)), np.ones((RUN, LANES))
    lanes, cells, step = run.reshape(-1, LANES), table.reshape(-1), table.strides[0]
    lines = height * step // CACHE_LINE_BYTES if table.nbytes > CACHED_BYTES else 0
    weighted, row = RUN * runs if len(weights) else 0, np.uintp(0)
    tally[:, 2] = 0.0
    while row < len(groups):
        count = np.uintp(0)
        while count < RUN and row < len(groups):
            chosen[count], starts[count] = row, groups[row] * height
            count += np.uintp(groups[row] & (parts - 1) == part)
            row += np.uintp(1)
        _load(layout, chosen, count, run)
        for k in range(np.intp(count)):
            for number in range(lines):
                prefetch(address + starts[np.uintp(k + AHEAD)] * step + number * CACHE_LINE_BYTES)
            at = starts[np.uintp(k)]
            if centred and cells[np.uintp((at + runs) * (step >> 3) + 1)] == 0:
                for v in range(runs):
                    put(table, at + v, get(lanes, k * runs + v))
                cells[at * (step >> 3)] = 0.0
            for v in range(runs):
                put(shifted, k * runs + v, like(table, get(lanes, k * runs + v)) - get(table, at + v))
            if weighted:
                weight = weights[chosen[k]]
                tally[k, 0], tally[k, 2] = weight, np.log(weight)
                for v in range(runs):
                    put(shifted, weighted + k * runs + v, get(shifted, k * runs + v) * weight)
            put(table, at + runs, get(table, at + runs) + get(tally, k))
        for k in range(np.intp(count)):
            at = starts[np.uintp(k)] + runs
            for v in range(runs):
                values = get(shifted, weighted + k * runs + v)
                for i in range(max(1, v * LANES), size):
                    at += 1
                    put(table, at, get(table, at) + spread(shifted, k * runs + (i >> 3), i & 7) * values)


@kernel
def add_stretches(
    table: Array,
    height: int,
    layout: Array,
    weights: Array,
    groups: Array,
    centred: bool,
    part: int,
    parts: int,
    edges: Array,
    tile: Array,
) -> None:
    """In float64, for rows that come in long stretches of one group each. `tile` is as `cross_products` takes it."""
    width, runs = len(layout), -(-(len(layout) + 1) // LANES)
    own, origin, first = layout.copy(), np.zeros(width), np.zeros((1, width + 1))
    products, chosen, no_mix = np.zeros((len(tile), len(tile))), np.zeros(1, np.uintp), np.empty((0, len(tile)))
    for k in range(len(edges) - 1):
        start, stop = edges[k], edges[k + 1]
        if groups[start] & (parts - 1) != part:
            continue
        at, is_new = groups[start] * height, centred and table[groups[start] * height + runs, 1] == 0
        chosen[0] = start
        _load(layout, chosen, np.uintp(1), first)
        for j in range(1, width + 1):
            table[at + j // LANES, j % LANES] = first[0, j] if is_new else table[at + j // LANES, j % LANES]
            origin[j - 1], own[j - 1, 0] = (
                table[at + j // LANES, j % LANES],
                layout[j - 1, 0] + start * layout[j - 1, 1],
            )
        products[:] = 0.0
        cross_products(own, origin, weights[start:stop], stop - start, no_mix, tile, products)
        at += runs
        table[at, 0] += products[width, width]  # there, the column of ones is the last
        table[at, 1] += stop - start
        for weight in weights[start:stop]:
            table[at, 2] += np.log(weight)
        for v in range(runs):
            for i in range(max(1, v * LANES), width + 1):
                at += 1
                for j in range(v * LANES, min(i + 1, (v + 1) * LANES)):
                    table[at, j % LANES] += products[i - 1, j - 1 if j else width]
