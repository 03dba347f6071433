"""Passes over some columns of a dense matrix in either order, in Numba. BLAS would first copy it, or read it twice."""

import numpy as np

from downslope.linalg.kernels.compiling import kernel
from downslope.linalg.kernels.lanes import load, plus, store
from downslope.linalg.matrices import Array

ROWS_AT_ONCE = 16  # of a matrix that lies by rows: as many streams as a processor prefetches


@kernel
def add_products(x: Array, first: int, last: int, vectors: Array, out: Array) -> None:
    """out += x.T @ vectors, which have LANES columns. From first to last is a multiple of four."""
    step = ROWS_AT_ONCE if x.strides[0] > x.strides[1] else len(x)
    for start in range(0, len(x), step):
        for j in range(np.uintp(first), np.uintp(last), np.uintp(4)):
            k, m, n = j + np.uintp(1), j + np.uintp(2), j + np.uintp(3)
            a, b, c, d = load(out, j), load(out, k), load(out, m), load(out, n)
            for i in range(np.uintp(start), np.uintp(min(start + step, len(x)))):
                row = load(vectors, i)
                a, b, c, d = plus(a, x[i, j], row), plus(b, x[i, k], row), plus(c, x[i, m], row), plus(d, x[i, n], row)
            store(out, j, a)
            store(out, k, b)
            store(out, m, c)
            store(out, n, d)


@kernel
def add_sums(x: Array, first: int, last: int, shares: Array, y: Array, out: Array) -> None:
    """To the rows of `out`: shares @ x, shares @ x^2 and y @ x."""
    if x.strides[0] > x.strides[1]:
        sums, squares, products = out[0, first:last], out[1, first:last], out[2, first:last]
        for i in range(len(x)):
            row, share, target = x[i, first:last], shares[i], y[i]
            for j in range(len(row)):
                sums[j] += share * row[j]
                squares[j] += share * row[j] * row[j]
                products[j] += target * row[j]
        return
    for j in range(first, last):
        column, total, square, product = x[:, j], 0.0, 0.0, 0.0
        for i in range(len(column)):
            total += shares[i] * column[i]
            square += shares[i] * column[i] * column[i]
            product += y[i] * column[i]
        out[0, j], out[1, j], out[2, j] = total, square, product


@kernel
def copy_standardised(
    x: Array, columns: Array, centres: Array, scales: Array, roots: Array, out: Array, slots: Array
) -> None:
    """Each column into the row of `out` at its slot, less its centre, times its scale and the rows' roots."""
    step = 8 * ROWS_AT_ONCE if x.strides[0] > x.strides[1] else len(x)
    for start in range(0, len(x), step):
        factors = roots[start : start + step]
        for k, j in enumerate(columns):
            values, row, centre, scale = (
                x[start : start + step, j],
                out[slots[k], start : start + step],
                centres[k],
                scales[k],
            )
            for i in range(len(values)):
                row[i] = (values[i] - centre) * scale * factors[i]
