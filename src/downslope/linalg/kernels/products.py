"""A block's cross products, tile @ tile.T, by whichever means is fastest for its form."""

import ctypes
import operator
from functools import cache
from typing import Any

import numpy as np

from downslope.linalg.kernels.tiles import (
    SHORTEST_TILE,
    aligned_tile,
    kernel_weights,
    quick_layout,
    tiles,
    tiles_by_rows,
)
from downslope.linalg.matrices import Array, is_sparse, is_tensor
from downslope.linalg.parts import merge_all
from downslope.linalg.rows import Block

KERNEL_WIDTH = 200  # BLAS overtakes the kernel at about this many columns
KERNEL_MIXES = 6  # combinations of more columns than that, up to which the kernel is still the quicker
BLAS_STEP = 8  # columns; BLAS is a tenth quicker on a multiple of it
FEW_FOR_KERNEL = 1 << 16  # cells
DENSE_CELLS = 1 << 20  # sparse blocks up to this size are not worth loading Numba for


def cross_products(block: Block, origin: Array, *, single: bool = False) -> Array:
    """`single` allows float32 arithmetic, where it is faster."""
    if is_sparse(block.x) and len(block) * len(origin) > DENSE_CELLS:
        return _sparse_products(block, origin)
    if is_tensor(block.x):
        return _device_products(block, origin)
    if block.compiled and len(origin) > KERNEL_WIDTH:
        return _blas_products(block, origin, np.float32 if single else np.float64)
    if (layout := quick_layout(block)) is not None:
        return _kernel_products(block, layout, origin, np.empty((0, len(origin) + 1)))
    return merge_all(operator.add, (tile @ tile.T for tile in tiles(block, origin)))


def weighted_products(x: Array, weights: Array) -> Array:
    """(x * weights) @ x.T, for float64 rows. Weights may be zero."""
    if x.size < FEW_FOR_KERNEL or len(x) < 2:
        return (x * weights) @ x.T
    block = Block(x[:-1].T, x[-1:].T, weights.astype(np.float64, copy=False), range(len(weights)), compiled=True)
    return cross_products(block, np.zeros(len(x)))[:-1, :-1]


def mixed_products(block: Block, origin: Array, mix: Array, *, near_zero: bool) -> Array:
    """With r = mix @ tile, the rows of tile @ r.T and then a row of r's sums of squares.

    `near_zero` says that the origin is near enough to zero to be taken off afterwards.
    """
    if is_sparse(block.x) and near_zero:
        width, w = block.x.shape[1], 1.0 if block.w is None else block.w[:, None]
        mixed = block.x @ mix[:, :width].T + block.y @ mix[:, width:-1].T + (mix[:, -1] - mix[:, :-1] @ origin)
        weighted = mixed * w
        sums = np.vstack([block.x.T @ weighted, block.y.T @ weighted]) - origin[:, None] * weighted.sum(axis=0)
        return np.vstack([sums, weighted.sum(axis=0), (weighted * mixed).sum(axis=0)])
    sums, size = mixed_squares(block, origin, mix), len(origin) + 1
    return np.vstack([sums[:size], sums[size:].diagonal()])


def mixed_squares(block: Block, origin: Array, mix: Array) -> Array:
    """With r = mix @ tile, the rows of tile @ r.T and then those of r @ r.T."""
    if len(mix) <= max(KERNEL_MIXES, KERNEL_WIDTH - len(origin)) and (layout := quick_layout(block)) is not None:
        return _kernel_products(block, layout, origin, mix)
    size = len(origin) + 1
    sums = np.zeros((size + len(mix), len(mix)))
    for tile in tiles(block, origin):
        mixed = mix @ tile
        sums[:size] += tile @ mixed.T
        sums[size:] += mixed @ mixed.T
    return sums


def _kernel_products(block: Block, layout: Array, origin: Array, mix: Array) -> Array:
    from downslope.linalg.kernels import compiled

    size, count = len(origin) + 1, len(mix)
    first, more = -(-size // 3) * 3, -(-count // 3) * 3
    padded = np.zeros((more, first))
    padded[:count, :size] = mix
    out, tile = np.zeros((first + more, first + more)), aligned_tile(first + more, compiled.RUN)
    compiled.cross_products(layout, origin, kernel_weights(block), len(block), padded, tile, out)
    if not count:
        return out[:size, :size]
    return np.vstack([out[:size], out[first : first + count]])[:, first : first + count]


def prepare(width: int) -> None:
    """Load SciPy's BLAS, if it will be needed, while its threads can still be limited."""
    if width > KERNEL_WIDTH:
        _syrk("d")


@cache
def _syrk(precision: str) -> Any:
    """BLAS's rank-k update through ctypes: unlike SciPy's wrapper, that releases the GIL."""
    from numba.extending import get_cython_function_address

    address = get_cython_function_address("scipy.linalg.cython_blas", f"{precision}syrk")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 10)(address)


def _blas_products(block: Block, origin: Array, dtype: type[np.floating]) -> Array:
    by_rows, used = isinstance(block.x, np.ndarray) and block.x.flags.c_contiguous, len(origin) + 1
    size = -(-used // BLAS_STEP) * BLAS_STEP if by_rows else used
    out, one = np.zeros((size, size), dtype), np.ones(1, dtype)
    syrk = _syrk("d" if dtype == np.float64 else "s")
    for tile in tiles_by_rows(block, origin, dtype, size) if by_rows else tiles(block, origin, length=SHORTEST_TILE):
        tile = tile.astype(dtype, copy=False)
        n, k, stride = (ctypes.byref(ctypes.c_int(v)) for v in (*tile.shape, max(tile.strides) // tile.itemsize))
        syrk(b"L", b"N" if by_rows else b"T", n, k, one.ctypes, tile.ctypes, stride, one.ctypes, out.ctypes, n)
    for start in range(0, size, 64):  # mirror the triangle, in strips that fit the cache
        stop = start + 64
        out[stop:, start:stop] = out[start:stop, stop:].T
        out[start:stop, start:stop] += np.triu(out[start:stop, start:stop], 1).T
    return out[:used, :used].astype(np.float64, copy=False)


def _sparse_products(block: Block, origin: Array) -> Array:
    from downslope.linalg.kernels import compiled

    x, size = block.x, len(origin) + 1
    dense = np.concatenate([np.flatnonzero(origin[: x.shape[1]]), np.arange(x.shape[1], size)])
    out, y = np.zeros((size, size)), np.array(block.y, np.float64, order="C")
    compiled.sparse_products(x.indptr, x.indices, x.data, y, kernel_weights(block), origin, dense, out)
    return out


def _device_products(block: Block, origin: Array) -> Array:
    """A tensor is multiplied where it lives, in float64; only the products come back."""
    import torch

    def on_device(values: Array) -> torch.Tensor:  # through a copy, since a tensor cannot be a reversed view
        return torch.from_numpy(np.array(values, np.float64, order="C")).to(block.x.device)

    width = block.x.shape[1]
    tile = torch.ones((len(block), len(origin) + 1), dtype=torch.float64, device=block.x.device)
    tile[:, :width], tile[:, width:-1] = block.x, on_device(block.y)
    tile[:, :-1] -= on_device(origin)
    if block.w is not None:
        tile *= on_device(block.w).sqrt()[:, None]
    return (tile.T @ tile).cpu().numpy()
