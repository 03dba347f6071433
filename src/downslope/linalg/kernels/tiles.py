"""Tiles: cache-sized float64 copies of a block, shifted, weighted and transposed.

A tile has a row for each column of [x, y], holding sqrt(w) * (value - origin), then a row of sqrt(w).
"""

from collections.abc import Iterator

import numpy as np

from downslope.linalg.matrices import Array, Columns, aligned_zeros, as_ndarray, take_rows
from downslope.linalg.rows import Block

TILE_CELLS = 1 << 17  # 1 MB, to stay in the cache
SHORTEST_TILE = 256  # rows, below which BLAS is slow
NO_WEIGHTS = np.empty(0)
_KERNEL_TYPES = (np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.bool_))


def fill(block: Block, rows: slice, origin: Array, tile: Array) -> Array:
    x, width = block.x, block.x.shape[1]
    if isinstance(x, Columns):
        for column, shift, target in zip(x.columns, origin, tile):
            np.subtract(column[rows], shift, out=target)
    else:
        np.subtract(as_ndarray(take_rows(x, rows)).T, origin[:width, None], out=tile[:width])
    np.subtract(block.y[rows].T, origin[width:, None], out=tile[width:-1])
    if block.w is None:
        tile[-1] = 1.0
    else:
        tile[:-1] *= np.sqrt(block.w[rows], out=tile[-1])
    return tile


def tiles(block: Block, origin: Array, length: int = 0) -> Iterator[Array]:
    """The block's rows in order, `length` at a time. Each tile overwrites the one before."""
    size, total = len(origin) + 1, len(block)
    length = min(total, length or max(SHORTEST_TILE, TILE_CELLS // size))
    layout = quick_layout(block)
    if layout is None:
        buffer = np.empty((size, length))
    else:
        from downslope.linalg.kernels.compiled import load_runs

        buffer, weights = aligned_tile(size, length), kernel_weights(block)
    for start in range(0, total, length):
        count = min(length, total - start)
        if layout is None:
            fill(block, slice(start, start + count), origin, buffer[:, :count])
        else:
            load_runs(layout, origin, weights, start, count, buffer)
        yield buffer[:, :count]


def tiles_by_rows(block: Block, origin: Array, dtype: type[np.floating], size: int) -> Iterator[Array]:
    """Likewise, but in memory as the rows of a C-ordered block are, which spares transposing them.

    Zeros pad each to `size` rows.
    """
    buffer = np.zeros((min(len(block), 2 * SHORTEST_TILE), size), dtype)
    if block.x.dtype == dtype and (origin.astype(dtype) == origin).all():
        origin = origin.astype(dtype)
    for start in range(0, len(block), len(buffer)):
        tile = buffer[: len(block) - start].T
        fill(block, slice(start, start + len(buffer)), origin, tile[: len(origin) + 1])
        yield tile


def aligned_tile(size: int, length: int) -> Array:
    """Zeros whose rows start on cache lines, an odd number of lines apart so as not to evict each other."""
    return aligned_zeros((size, (-(-length // 8) | 1) * 8))


def kernel_weights(block: Block) -> Array:
    return NO_WEIGHTS if block.w is None else np.require(block.w, requirements=["C", "W", "A"])


def _arrays(block: Block) -> list[Array]:
    return [*block.x.columns, block.y] if isinstance(block.x, Columns) else [block.x, block.y]


def kernels_can_read(block: Block) -> bool:
    return all(
        isinstance(a, np.ndarray) and a.dtype in _KERNEL_TYPES and a.flags.aligned and a.strides[0] > 0
        for a in _arrays(block)
    )


def quick_layout(block: Block) -> Array | None:
    """Its layout, if the kernels are the quickest way through it just now."""
    if not block.compiled:
        return None
    from downslope.linalg.kernels.readiness import kernels_are_ready

    return layout_of(block) if kernels_are_ready() else None


def layout_of(block: Block) -> Array | None:
    """Where the kernels find the block's columns, or None if they cannot read them."""
    if not kernels_can_read(block):
        return None
    arrays = _arrays(block)
    counts = [array.shape[1] if array.ndim == 2 else 1 for array in arrays]
    layout = np.array([(a.ctypes.data, a.strides[0], a.itemsize) for a in arrays], np.intp).repeat(counts, axis=0)
    start = 0
    for array, count in zip(arrays, counts):
        if count > 1:
            layout[start : start + count, 0] += np.arange(count) * array.strides[1]
        start += count
    return layout
