"""The forms that a block's predictors take, none of which copies the user's data."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# A 2-D ndarray, Columns, a SciPy CSR array or a CUDA tensor. All slice by rows and have a shape.
Matrix = Any
Labels = Any  # a pandas Index; pandas is optional
PerTarget = Any  # a float for one target given as a vector, and otherwise an array

EPS = 2.0**-52
CACHED_CELLS = 1 << 16  # 512 kB, which stay in a core's own cache
FEW_CELLS = 2048  # up to here, hypot's care costs less than checking for overflow
SQUARABLE = 1e140  # values from its inverse up to it can be squared and summed
SMALL_TRIANGLE = 48  # columns, up to which a general inverse is as quick
WIDE = 100  # columns, from which solving within fewer rows repays its own steps
LONG_STRETCH = 64  # equal values, from which they are better taken as one
SPARSE_NUMBERS = 8  # times their count; a table of all numbers up to there is quicker than sorting


class Columns:
    """A matrix whose columns lie apart in memory, as a data frame's do."""

    def __init__(self, columns: Sequence[Array], length: int) -> None:
        self.columns = columns
        self.shape = (length, len(columns))

    def __getitem__(self, rows: slice | Array) -> Columns:
        length = len(range(self.shape[0])[rows] if isinstance(rows, slice) else rows)
        return Columns([column[rows] for column in self.columns], length)

    def __matmul__(self, coef: Array) -> Array:
        # Column by column, so that a row's result does not depend on the rows around it.
        if 0 < self.shape[0] * coef.size < FEW_CELLS:
            return np.add.accumulate(as_ndarray(self).T[:, :, None] * coef[:, None])[-1]
        total = np.zeros((coef.shape[1], self.shape[0]))
        step = CACHED_CELLS // 2  # a column and the total
        for start in range(0, self.shape[0], step):
            part = total[:, start : start + step]
            for column, factors in zip(self.columns, coef[:, :, None]):
                part += factors * column[start : start + step]
        return total.T


def is_sparse(x: Matrix) -> bool:
    return hasattr(x, "tocsr")


def is_tensor(x: Matrix) -> bool:
    return hasattr(x, "detach")


def as_ndarray(x: Matrix) -> Array:
    """Any Matrix as a 2-D array in main memory; a view where it can be."""
    if isinstance(x, np.ndarray):
        return x
    if isinstance(x, Columns):
        return np.array(x.columns, dtype=np.float64).reshape(x.shape[::-1]).T
    return x.toarray() if is_sparse(x) else x.double().cpu().numpy()


def take_rows(x: Matrix, rows: slice | Array) -> Matrix:
    """`rows` is a slice or an array of positions."""
    if isinstance(x, np.ndarray) and x.flags.c_contiguous and not isinstance(rows, slice):
        return x.take(rows, axis=0)  # several times faster than indexing
    if is_sparse(x) and isinstance(rows, slice) and rows.step is None:
        start, stop, _ = rows.indices(x.shape[0])
        first, last = x.indptr[start], x.indptr[stop]
        view = type(x)((stop - start, x.shape[1]), dtype=x.dtype)  # slicing and the constructor would copy
        view.data, view.indices = x.data[first:last], x.indices[first:last]
        view.indptr = x.indptr[start : stop + 1] - first
        return view
    return x[rows]


def sparse_transpose(x: Matrix) -> Matrix:
    """A view, where `x.T` would copy rows that are a small part of a larger matrix."""
    from scipy.sparse import csc_array

    view = csc_array(x.shape[::-1], dtype=x.dtype)
    view.data, view.indices, view.indptr = x.data, x.indices, x.indptr
    return view


def times(x: Matrix, coef: Array) -> Array:
    """x @ coef, in float64 whatever x holds."""
    if is_tensor(x):
        x = x.double()
        return (x @ x.new_tensor(coef.copy())).cpu().numpy()
    if not isinstance(x, np.ndarray):
        return x @ coef
    if x.shape[1] == 1:
        return x * coef
    if x.dtype == np.float64:
        return x @ coef
    out = np.empty((len(x), coef.shape[1]))
    step = 1 + CACHED_CELLS // (x.shape[1] + 1)
    for start in range(0, len(x), step):
        np.matmul(x[start : start + step].astype(np.float64), coef, out=out[start : start + step])
    return out


def column_norms(a: Array) -> Array:
    """Euclidean norms that neither overflow nor underflow."""
    if a.size < FEW_CELLS:
        return np.hypot.reduce(a, axis=0, initial=0.0)
    norms = np.sqrt(np.einsum("ij,ij->j", a, a))  # which never warns of overflow
    for j in (~((norms > 1 / SQUARABLE) & (norms < SQUARABLE))).nonzero()[0]:
        norms[j] = np.hypot.reduce(a[:, j], initial=0.0) if a[:, j].any() else 0.0
    return norms


def aligned_zeros(shape: tuple[int, ...]) -> Array:
    """Starting on a cache line."""
    raw = np.zeros(math.prod(shape) + 8)
    skip = -raw.ctypes.data // 8 % 8
    return raw[skip : skip + len(raw) - 8].reshape(shape)


def or_one(scales: Array) -> Array:
    """Scales that are safe to divide by."""
    return scales + (scales == 0)


def renumbered(numbers: Array) -> tuple[Array, Array]:
    """The distinct whole numbers in order, and each one's position among them; without sorting, if they are small."""
    if len(numbers) and numbers.min() >= 0 and numbers.max() < SPARSE_NUMBERS * len(numbers):
        seen = np.bincount(numbers) > 0
        return np.flatnonzero(seen), (np.cumsum(seen) - 1)[numbers]
    return np.unique(numbers, return_inverse=True)


def long_stretches(values: Array) -> Array | None:
    """The edges of the stretches of equal values, if those are long, as in a table sorted by them."""
    first = values[: 8 * LONG_STRETCH]
    if len(values) < 8 * LONG_STRETCH or np.count_nonzero(first[1:] != first[:-1]) > 16:
        return None
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.concatenate([[0], changes, [len(values)]]) if len(changes) * LONG_STRETCH <= len(values) else None


def positions_by_number(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct number in order, with its positions."""
    order = np.argsort(numbers, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(numbers[order])) + 1).tolist(), len(order)] if len(order) else []
    return ((int(numbers[order[start]]), order[start:stop]) for start, stop in pairwise(edges))


def is_wide(rows: int, columns: int) -> bool:
    return columns > max(2 * rows, WIDE)


def upper_triangle(rows: Array) -> Array:
    """R of the QR decomposition."""
    if is_wide(*rows.shape):  # the first columns decide the rotation, and one product applies it
        rotation, triangle = np.linalg.qr(rows[:, : len(rows)])
        return np.hstack([triangle, rotation.T @ rows[:, len(rows) :]])
    return np.asarray(np.linalg.qr(rows, mode="r"))


def invert_upper(triangle: Array) -> Array:
    """The inverse of an upper triangle, at a sixth of the arithmetic of a general inverse."""
    size = len(triangle)
    if size <= 1:
        return 1 / triangle
    if size <= SMALL_TRIANGLE:
        return np.linalg.inv(triangle)
    half = size // 2
    inverse = np.zeros((size, size))
    top = inverse[:half, :half] = invert_upper(triangle[:half, :half])
    bottom = inverse[half:, half:] = invert_upper(triangle[half:, half:])
    inverse[:half, half:] = -(top @ triangle[:half, half:]) @ bottom
    return inverse
