"""Rows for mini-batches: windows that can be read in any order, and the order of an epoch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from downslope.linalg.kernels.tiles import NO_WEIGHTS
from downslope.linalg.matrices import Array, as_ndarray
from downslope.linalg.moments import Mass
from downslope.linalg.rows import Block, Rows

WINDOW_CELLS = 1 << 23  # what a streamed or sparse source holds, and shuffles, at a time
RUN_CELLS = 1 << 23  # between two chances for Ctrl-C


class Window(NamedTuple):
    """C-ordered arrays. The weights average 1 over all rows; none (an empty array) means all are 1."""

    x: Array
    y: Array
    w: Array


class BatchLoss(NamedTuple):
    """multiplier * (mean(w * (x @ coef + intercept - y)^2) + penalty @ coef^2), summed over targets."""

    multiplier: float
    penalty: Array
    intercept: bool


def plain_window(block: Block, mass: Mass) -> Window:
    x = as_ndarray(block.x)
    w = NO_WEIGHTS if block.w is None else block.w / mass.weight * mass.n
    dtype = np.float32 if x.dtype == np.float32 else np.float64
    return Window(np.ascontiguousarray(x, dtype), np.ascontiguousarray(block.y, np.float64), w)


class Windows:
    """The n rows, in windows of whole batches. Rows that fit in one window are read only once."""

    def __init__(self, rows: Rows, n: int, batch_size: int, convert: Callable[[Block], Window]) -> None:
        self._rows, self._n, self._convert = rows, n, convert
        batches = max(1, WINDOW_CELLS // (rows.width + rows.targets) // batch_size)
        self._length = n if rows.in_memory and not rows.sparse else min(n, batches * batch_size)
        self._only: Window | None = None

    def __iter__(self) -> Iterator[Window]:
        if self._length < self._n:
            return self._read()
        if self._only is None:
            whole = self._rows.known.whole
            (self._only,) = self._read() if whole is None or self._rows.sparse else [self._convert(whole)]
        return iter([self._only])

    def _read(self) -> Iterator[Window]:
        window, filled, left = None, 0, self._n
        for block in self._rows:
            for piece in block.pieces(dense=True):
                part, used = self._convert(piece), 0
                while used < len(piece) and left:  # more rows than before are refused as the pass ends
                    if window is None:
                        length = min(self._length, left)
                        window = Window(*(np.empty((length if len(a) else 0, *a.shape[1:])) for a in part))
                    count = min(len(piece) - used, len(window.x) - filled)
                    for target, source in zip(window, part):
                        target[filled : filled + count] = source[used : used + count]
                    used, filled, left = used + count, filled + count, left - count
                    if filled == len(window.x):
                        yield window
                        window, filled = None, 0


def epoch_order(length: int, shuffler: np.random.Generator | None) -> Array:
    return np.arange(length) if shuffler is None else shuffler.permutation(length)


def runs_of(order: Array, batch_size: int, parameters: int) -> Iterator[Array]:
    """The order in runs of whole batches, short enough for compiled code to hand control back promptly."""
    step = batch_size * max(1, RUN_CELLS // parameters // batch_size)
    return (order[start : start + step] for start in range(0, len(order), step))
