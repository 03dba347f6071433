"""Numba kernels for the pass over the rows.

They read columns by address, so that one compiled version serves every order, stride and data frame.
`layout` has a row for each column: its address, its stride in bytes and its item size (8 for float64,
4 for float32, 1 for bool).
"""

import numpy as np
from numba import carray

from downslope.linalg.kernels.compiling import CACHE_LINE_BYTES, inlined, kernel, pointer, prefetch
from downslope.linalg.kernels.turning import SIDE, turn
from downslope.linalg.matrices import Array

RUN = 192  # rows that are transposed at a time, to stay in the nearest cache


@inlined
def _shift(source: Array, step: int, origin: float, target: Array) -> None:
    if step == 1:  # its own loop, so that it is vectorised
        for row in range(len(target)):
            target[row] = source[row] - origin
    else:
        for row in range(len(target)):
            target[row] = source[np.uintp(row * step)] - origin


@inlined
def _side_by_side(layout: Array) -> int:
    """How many of the first columns are floats that lie next to each other in each row, if enough for a square."""
    count, stride, size = 0, layout[0, 1], layout[0, 2]
    for k in range(len(layout)):
        is_next = (layout[k, 0] == layout[0, 0] + k * size) & (layout[k, 1] == stride) & (layout[k, 2] == size)
        count += is_next & (count == k)
    return count * (count >= SIDE) * (size > 1)


@inlined
def _turn_squares(source: int, stride: int, size: int, count: int, origin: int, target: int, apart: int) -> None:
    """A few columns of so many rows, by addresses and bytes."""
    for row in range(0, count, SIDE):
        if size == 8:
            turn(np.float64, source + row * stride, stride, origin, target + 8 * row, apart)
        else:
            turn(np.float32, source + row * stride, stride, origin, target + 8 * row, apart)


@kernel
def load(layout: Array, origin: Array, weights: Array, start: int, count: int, tile: Array, at: int) -> None:
    """Put `count` rows from `start` into the tile's columns from `at`: shifted, times sqrt(weight).

    The tile's row after the data holds sqrt(weight) itself. Empty `weights` stand for ones.
    """
    roots = tile[len(layout), at : at + count]
    if len(weights):
        given = weights[start : start + count]
        for row in range(count):
            roots[row] = np.sqrt(given[row])
    else:
        roots[:] = 1.0
    turned, apart = _side_by_side(layout) * (count % SIDE == 0), tile.strides[0]
    shifts, corner = np.intp(origin.ctypes.data), np.intp(tile.ctypes.data) + 8 * at
    for square in range(0, turned, SIDE):
        column = min(square, turned - SIDE)  # the last overlaps the one before
        source = layout[column, 0] + start * layout[0, 1]
        _turn_squares(source, layout[0, 1], layout[0, 2], count, shifts + 8 * column, corner + column * apart, apart)
    for column in range(turned, len(layout)):
        stride, size = layout[column, 1], layout[column, 2]
        first, step = pointer(layout[column, 0] + start * stride), stride // size
        target = tile[column, at : at + count]
        if size == 8:
            _shift(carray(first, 1, np.float64), step, origin[column], target)
        elif size == 4:
            _shift(carray(first, 1, np.float32), step, origin[column], target)
        else:
            _shift(carray(first, 1, np.uint8), step, origin[column], target)
    for column in range(len(layout) if len(weights) else 0):
        target = tile[column, at : at + count]
        for row in range(count):
            target[row] *= roots[row]


@kernel
def load_runs(layout: Array, origin: Array, weights: Array, start: int, count: int, tile: Array) -> None:
    for at in range(0, count, RUN):
        load(layout, origin, weights, start + at, min(RUN, count - at), tile, at)


@inlined
def _add_nine_products(tile: Array, count: int, i: int, j: int, out: Array) -> None:
    """Nine sums and six operands fill the vector registers without spilling."""
    i0, i1, i2 = np.uintp(i), np.uintp(i + 1), np.uintp(i + 2)  # unsigned: no checks for negative indices
    j0, j1, j2 = np.uintp(j), np.uintp(j + 1), np.uintp(j + 2)
    au = av = aw = bu = bv = bw = cu = cv = cw = 0.0
    for row in range(count):
        a, b, c, u, v, w = tile[i0, row], tile[i1, row], tile[i2, row], tile[j0, row], tile[j1, row], tile[j2, row]
        au, av, aw = au + a * u, av + a * v, aw + a * w
        bu, bv, bw = bu + b * u, bv + b * v, bw + b * w
        cu, cv, cw = cu + c * u, cv + c * v, cw + c * w
    out[i0, j0], out[i0, j1], out[i0, j2] = out[i0, j0] + au, out[i0, j1] + av, out[i0, j2] + aw
    out[i1, j0], out[i1, j1], out[i1, j2] = out[i1, j0] + bu, out[i1, j1] + bv, out[i1, j2] + bw
    out[i2, j0], out[i2, j1], out[i2, j2] = out[i2, j0] + cu, out[i2, j1] + cv, out[i2, j2] + cw


@kernel
def cross_products(
    layout: Array, origin: Array, weights: Array, length: int, mix: Array, tile: Array, out: Array
) -> None:
    """Add the upper triangle of tile @ tile.T to `out`, for every run of rows.

    If `mix` has rows, mix @ tile goes into the tile's last rows, and only their products are formed. The
    tile's rows, and the mix's rows and columns, number a multiple of three.
    """
    size = len(out)
    first = size - len(mix) if len(mix) else 0
    steps = (size // 3 * (size // 3 + 1) - first // 3 * (first // 3 + 1)) // 2
    # The next run is fetched a little at each step, so that memory and arithmetic overlap.
    streams = 1 if layout[0, 1] > layout[0, 2] else len(layout)
    lines = RUN * min(layout[0, 1], 8 * size) // CACHE_LINE_BYTES
    lines_a_step = streams * lines // steps + 1
    for start in range(0, length, RUN):
        count = min(RUN, length - start)
        load(layout, origin, weights, start, count, tile, 0)
        _mix_rows(mix, tile, count, first)
        stream = line = 0
        for i in range(0, size, 3):
            for j in range(max(i, first), size, 3):
                wanted = lines_a_step
                while wanted > 0 and stream < streams:
                    ahead = layout[stream, 0] + (start + RUN) * layout[stream, 1]
                    stop = min(lines, line + wanted)
                    for k in range(line, stop):
                        prefetch(ahead + k * CACHE_LINE_BYTES)
                    wanted -= stop - line
                    stream, line = (stream + 1, 0) if stop >= lines else (stream, stop)
                _add_nine_products(tile, count, i, j, out)
    for i in range(size):
        for j in range(i):
            out[i, j] = out[j, i]


@inlined
def _add_nine_multiples(mix: Array, tile: Array, count: int, k: int, i: int, first: int) -> None:
    au, av, aw = mix[k, i], mix[k, i + 1], mix[k, i + 2]
    bu, bv, bw = mix[k + 1, i], mix[k + 1, i + 1], mix[k + 1, i + 2]
    cu, cv, cw = mix[k + 2, i], mix[k + 2, i + 1], mix[k + 2, i + 2]
    a, b, c = np.uintp(first + k), np.uintp(first + k + 1), np.uintp(first + k + 2)
    i0, i1, i2 = np.uintp(i), np.uintp(i + 1), np.uintp(i + 2)
    for row in range(count if au or av or aw or bu or bv or bw or cu or cv or cw else 0):  # a mix is often a triangle
        u, v, w = tile[i0, row], tile[i1, row], tile[i2, row]
        tile[a, row] += au * u + av * v + aw * w
        tile[b, row] += bu * u + bv * v + bw * w
        tile[c, row] += cu * u + cv * v + cw * w


@inlined
def _mix_rows(mix: Array, tile: Array, count: int, first: int) -> None:
    tile[first : first + len(mix)] = 0.0
    for k in range(0, len(mix), 3):
        for i in range(0, first, 3):
            _add_nine_multiples(mix, tile, count, k, i, first)


@kernel
def sparse_products(
    starts: Array, indices: Array, data: Array, y: Array, weights: Array, origin: Array, dense: Array, out: Array
) -> None:
    """The same for CSR rows. Only the `dense` columns, which end with y and the ones, are shifted."""
    width, count = len(origin) - y.shape[1], len(dense)
    slots, blank = np.full(len(out), -1), np.ones(count)
    for slot in range(count):
        slots[dense[slot]] = slot
        blank[slot] = -origin[dense[slot]] if slot < count - 1 else 1.0
    with_dense, values = np.zeros((len(out), count)), np.empty(count)
    for row in range(len(y)):
        weight = weights[row] if len(weights) else 1.0
        for slot in range(count):
            values[slot] = blank[slot]
        for target in range(y.shape[1]):
            values[slots[width + target]] += y[row, target]
        for k in range(starts[row], starts[row + 1]):
            if slots[indices[k]] >= 0:
                values[slots[indices[k]]] += data[k]
        for k in range(starts[row], starts[row + 1]):
            column, value = np.uintp(indices[k]), weight * data[k]
            if slots[column] < 0:
                for slot in range(count):
                    with_dense[column, slot] += value * values[slot]
                for other in range(starts[row], starts[row + 1]):
                    out[column, np.uintp(indices[other])] += value * data[other]
        for first in range(count):
            column, value = np.uintp(dense[first]), weight * values[first]
            for slot in range(count):
                with_dense[column, slot] += value * values[slot]
    for i in range(len(out)):
        for slot in range(count):
            out[i, dense[slot]] = out[dense[slot], i] = with_dense[i, slot]
