"""The kernel for residuals and their products with the columns, in twice the precision."""

import numpy as np

from downslope.linalg.kernels.compiled import RUN, load
from downslope.linalg.kernels.compiling import prefetch, strict_kernel
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.kernels.pairs import get, like, plus_product, put
from downslope.linalg.matrices import Array, aligned_zeros

STRIPS = RUN // LANES


def residual_products(
    layout: Array, weights: Array, length: int, origin: Array, units: Array, mix: tuple[Array, Array]
) -> Array:
    """With t = ([x, y, 1] - origin) / units and r = t @ mix: the sums of w * t * r, then of w * r * r.

    The result is (2, LANES, columns + 1, targets): for each lane, a leading and a trailing part.
    """
    size, targets = mix[0].shape
    in_lanes, sums = aligned_zeros((targets * size, 2, LANES)), aligned_zeros((targets * (size + 1), 2, LANES))
    in_lanes[:] = np.stack([part.T.ravel() for part in mix], axis=1)[..., None]
    room = aligned_zeros((size + 1, RUN)), aligned_zeros((size, 2, LANES))
    add_residuals(layout, weights, length, origin / units, 1 / units, in_lanes, *room, sums)
    return sums.reshape(targets, size + 1, 2, LANES).transpose(2, 3, 1, 0)


@strict_kernel
def add_residuals(
    layout: Array,
    weights: Array,
    length: int,
    origin: Array,
    scales: Array,
    mix: Array,
    tile: Array,
    strip: Array,
    sums: Array,
) -> None:
    """The tile's last row is for the weights."""
    size, cells, zeros = len(origin), tile.reshape(-1, LANES), np.zeros(len(origin))
    for start in range(0, length, RUN):
        count = min(RUN, length - start)
        load(layout, zeros, zeros[:0], start, count, tile, 0)
        for row in range(RUN):
            tile[size, row] = 0.0 if row >= count else weights[start + row] if len(weights) else 1.0
        for k in range(STRIPS):
            for column in range(size - 1):  # on a slant, which meets each line of the next run in either order
                prefetch(layout[column, 0] + (start + RUN + k * LANES + column % LANES) * layout[column, 1])
            for column in range(size):
                value = like(strip, get(cells, column * STRIPS + k) * scales[column])
                put(strip, column, value - origin[column] if origin[column] else value)
            for target in range(len(mix) // size):
                residual, first = like(strip, 0.0), target * (size + 1)
                for column in range(size):
                    residual = plus_product(residual, get(strip, column), get(mix, target * size + column))
                residual = residual + 0.0
                weighted = residual * get(cells, size * STRIPS + k)
                for column in range(size):
                    put(sums, first + column, plus_product(get(sums, first + column), get(strip, column), weighted))
                put(sums, first + size, plus_product(get(sums, first + size), residual, weighted))
        for row in range(len(sums)):
            put(sums, row, get(sums, row) + 0.0)
