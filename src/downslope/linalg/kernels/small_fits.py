"""Least squares for a problem in each lane, from its sums, in the precision of the tables that hold them.

The columns are [1, x - origin, y - origin]. `sums` has their weighted products, (i, j) at j * (j + 1) / 2 + i
for i <= j, and then the count of rows. `linalg/small_fits` names the results.
"""

import numpy as np

from downslope.linalg.kernels.compiling import inlined, strict_kernel
from downslope.linalg.kernels.pairs import get, like, magnitude, put, root, where_above
from downslope.linalg.matrices import Array
from downslope.linalg.system import ALIAS_TOLERANCE

PAIR_ROUNDING = 2.0**-100
MOST_LOSS = 1e7  # of float64's digits, by long sums and by cancellation: it leaves an error of about 2e-10
SAME_WAY = 300  # rows, for each one whose rounding may go the same way, as when one value is added again and again


@inlined
def place(i: int, j: int) -> int:
    return (j * (j + 1) >> 1) + i


@strict_kernel
def solve(
    sums: Array, origin: Array, terms: int, intercept: bool, work: Array, sizes: Array, out: Array, first: int
) -> None:
    """The results go into `out` from row `first`. `terms` counts the column of ones, and x.

    In `work` and in the order of `sums`, it leaves each column's multiples of what the earlier ones added, with
    one over its own remainder in the diagonal's place; and after those, its multiples of the columns themselves.
    """
    size = len(origin)
    combos, weight, n = place(0, size), magnitude(get(sums, 0)), magnitude(get(sums, place(0, size)))
    zero, loss = n * 0.0, (root(n) + n * (1 / SAME_WAY)) * (1 / MOST_LOSS)
    rank = doubt = zero
    for j in range(size):
        own, known = place(0, j), min(j, terms)
        left, shift = get(sums, own + j), get(origin, j)
        reach, about_centre = magnitude(left), left
        for k in range(known):
            product = get(sums, own + k)
            for i in range(k):
                product = product - get(work, place(i, k)) * get(sums, own + i)
            multiple = product * get(work, place(k, k))
            put(sums, own + k, product)
            put(work, own + k, multiple)
            left = left - product * multiple
            about_centre = left if k == 0 else about_centre
        rounding = root(magnitude(reach + shift * (like(sizes, get(sums, own)) * 2.0 + shift * weight))) if j else zero
        put(sizes, j, rounding)
        put(sizes, size + j, reach)
        for i in range(known):
            multiple = get(work, own + i)
            for k in range(i + 1, known):
                multiple = multiple - get(work, own + k) * get(work, combos + place(i, k))
            put(work, combos + own + i, multiple)
            share = magnitude(multiple)
            rounding, reach = rounding + share * get(sizes, i), reach + share * share * get(sizes, size + i)
        doubt = where_above(reach * loss, left, 1.0, doubt)
        if j < terms:
            least = rounding * rounding * ALIAS_TOLERANCE**2 + reach * PAIR_ROUNDING if j or intercept else weight
            put(work, own + j, where_above(left, least, 1.0 / left, 0.0))
            rank = where_above(left, least, rank + 1.0, rank)
            continue
        left = where_above(left, reach * PAIR_ROUNDING, left, 0.0)
        at = first + 1 + (j - terms) * (2 * terms + 1)
        level = get(work, combos + own) + shift
        for i in range(1, terms):
            coef = get(work, combos + own + i)
            level = level - coef * get(origin, i)
            put(out, at + i, where_above(get(work, place(i, i)), 0.0, coef, np.nan))
        put(out, at, level)
        put(out, at + 2 * terms, where_above(about_centre, 0.0, 1.0 - left / about_centre, np.nan))
        put(work, own + j, left)
    _errors(origin, terms, where_above(n, rank, n - rank, np.nan), work, out, first)
    put(out, first, n)
    put(out, first + 1 + (size - terms) * (2 * terms + 1), doubt)


@inlined
def _errors(origin: Array, terms: int, df: Array, work: Array, out: Array, first: int) -> None:
    size = len(origin)
    combos = place(0, size)
    for i in range(terms):
        variance = magnitude(get(work, place(i, i)))
        for k in range(i + 1, terms):
            multiple = get(work, combos + place(i, k))
            if i == 0:  # the intercept is at zero, not at the origin
                multiple = multiple + get(origin, k)
                for other in range(1, k):
                    multiple = multiple - get(work, combos + place(other, k)) * get(origin, other)
            share = magnitude(multiple)
            variance = variance + share * share * magnitude(get(work, place(k, k)))
        variance = where_above(get(work, place(i, i)), 0.0, variance / df, np.nan)
        for j in range(terms, size):
            at = first + 1 + (j - terms) * (2 * terms + 1)
            put(out, at + terms + i, root(variance * magnitude(get(work, place(j, j)))))


@strict_kernel
def solve_each(sums: Array, origin: Array, terms: int, intercept: bool, work: Array, sizes: Array, out: Array) -> None:
    """Each table but `sizes` has one more axis in front."""
    for k in range(len(sums)):
        solve(sums[k], origin[k], terms, intercept, work[k], sizes, out[k], np.intp(0))
