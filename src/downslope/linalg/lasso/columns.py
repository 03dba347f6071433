"""Rows held in memory, dense or sparse, read as columns that are weighted, centred and of length 1, without a copy."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import numpy as np

from downslope.linalg.factor import Factor
from downslope.linalg.kernels.columns import add_products, add_sums, copy_standardised
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.lasso.bowl import units_of
from downslope.linalg.lasso.costs import Units
from downslope.linalg.matrices import Array, Matrix, aligned_zeros, as_ndarray, is_sparse
from downslope.linalg.threads import MAX_THREADS, thread_map

PART_CELLS, SPLIT_FROM_CELLS = 1 << 24, 1 << 20
FEW = 16  # one column in so many is quicker to copy than all are to read
REMOTE = 1e-5  # a variance under this share of the mean's square has lost too many digits


class HeldColumns:
    def __init__(self, x: Matrix, y: Array, shares: Array, units: Units, left_in: Array) -> None:
        """`shares` weigh the rows. `left_in` is the part of the centre that is still in x; y has none."""
        self.x, self.units, self._roots, self._left_in = x, units, np.sqrt(shares), left_in
        self._inverse = units.inverse[: units.width]
        self.targets = np.ascontiguousarray((y * self._roots[:, None] * units.inverse[units.width :]).T)
        self._first_pulls: dict[int, Array] = {}

    @classmethod
    def of_factor(cls, factor: Factor) -> HeldColumns:
        ones, zeros = np.ones(len(factor.root)), np.zeros(factor.root.shape[1])
        return cls(np.ascontiguousarray(factor.root), factor.projection, ones, units_of(factor), zeros)

    @classmethod
    @np.errstate(all="ignore")
    def of_rows(cls, x: Matrix, y: Array, w: Array | None, *, intercept: bool) -> HeldColumns:
        """`x` is a contiguous float64 array, or CSC. A weight may be zero."""
        shares = np.full(len(y), 1 / len(y)) if w is None else w / w.max() / (w / w.max()).sum()
        y_mean = y[shares.argmax()] + np.einsum("i,ij->j", shares, y - y[shares.argmax()])
        y = y - y_mean if intercept else y
        mean, squares, products = _sums(x, shares, weighted := shares * y[:, 0])
        left_in = mean if intercept else np.zeros(len(mean))
        if len(far := np.flatnonzero(squares - left_in**2 < REMOTE * left_in**2)):
            x, taken = _nearer(x, far, int(shares.argmax()))
            left_in, squares, products = _sums(x, shares, weighted)
            mean = taken + left_in
        sizes = np.sqrt(np.append(np.maximum(squares - left_in**2, 0.0), np.einsum("i,ij,ij->j", shares, y, y)))
        columns = cls(x, y, shares, units := Units(len(mean), np.append(mean, y_mean), sizes, intercept), left_in)
        columns._first_pulls[0] = (products - weighted.sum() * left_in) * columns._inverse * units.inverse[len(mean)]
        return columns

    def first_pulls(self, target: int) -> Array:
        """The columns' products with that target."""
        if target not in self._first_pulls:
            self._first_pulls[target] = self.products(self.targets[[target]])[0]
        return self._first_pulls[target]

    def copy_into(self, out: Array, slots: Array, columns: Array) -> None:
        """These columns, as rows of `out`."""
        x, own = (as_ndarray(self.x[:, columns]), np.arange(len(columns))) if is_sparse(self.x) else (self.x, columns)
        copy_standardised(x, own, self._left_in[columns], self._inverse[columns], self._roots, out, slots)

    def products(self, residuals: Array) -> Array:
        """Of every column with each row of these, which are at most LANES."""
        weighted = residuals * self._roots
        found = weighted @ self.x if is_sparse(self.x) else _dense_products(self.x, weighted)
        return (found - np.outer(weighted.sum(axis=1), self._left_in)) * self._inverse

    def combined(self, u: Array) -> Array:
        """The mix of the columns for each row of coefficients."""
        coef, used = u * self._inverse, np.flatnonzero(u.any(axis=0))
        mixed = self.x[:, used] @ coef.T[used] if FEW * len(used) < u.shape[1] else self.x @ coef.T
        return (mixed.T - np.einsum("ij,j->i", coef, self._left_in)[:, None]) * self._roots

    @cached_property
    def sparse(self) -> tuple[Array, Array, Array, Array]:
        """As the kernels of `sweeps` take them."""
        from scipy.sparse import csc_array

        x = csc_array(self.x)
        values = x.data * self._roots[x.indices] * np.repeat(self._inverse, np.diff(x.indptr))
        x = csc_array((values, x.indices.copy(), x.indptr.copy()), shape=x.shape)
        x.eliminate_zeros()  # those of held-out rows
        return x.indptr.astype(np.uint64), x.indices.astype(np.uint32), x.data, self._left_in * self._inverse


def _by_columns(task: Callable[[int, int], object], x: Array, width: int) -> None:
    """On runs of the first `width` columns, each starting at a multiple of eight."""
    count = min(2 * -(-x.size // (2 * PART_CELLS)), MAX_THREADS) if x.size > SPLIT_FROM_CELLS else 1
    edges = [*(width // 8 * k // count * 8 for k in range(count)), width]
    list(thread_map(lambda ends: task(*ends), pairwise(edges)))


def _dense_products(x: Array, vectors: Array) -> Array:
    if len(vectors) == 1:  # for which BLAS makes no copy
        return (vectors[0] @ x)[None]
    padded, out, whole = aligned_zeros((len(x), LANES)), aligned_zeros((x.shape[1], LANES)), x.shape[1] // 4 * 4
    padded[:, : len(vectors)] = vectors.T
    _by_columns(lambda first, last: add_products(x, first, last, padded, out), x, whole)
    out[whole:] = x[:, whole:].T @ padded
    return np.ascontiguousarray(out[:, : len(vectors)].T)


def _sums(x: Matrix, shares: Array, y: Array) -> Array:
    """Each column's mean, its mean square, and its product with y."""
    if is_sparse(x):
        return np.array([shares @ x, shares @ type(x)((x.data**2, x.indices, x.indptr), shape=x.shape), y @ x])
    out = np.zeros((3, x.shape[1]))
    _by_columns(lambda first, last: add_sums(x, first, last, shares, y, out), x, x.shape[1])
    return out


def _nearer(x: Matrix, far: Array, row: int) -> tuple[Matrix, Array]:
    """A copy with one row's values taken off the columns that are far from zero, and what was taken."""
    taken = np.zeros(x.shape[1])
    taken[far] = as_ndarray(x[[row]][:, far])[0]
    if not is_sparse(x):
        return x - taken, taken
    return (x - type(x)(np.ones((x.shape[0], 1))) @ type(x)(taken[None])).tocsc(), taken
