"""Residuals and gradients to about 90 bits, from ordinary matrix products.

Each operand is cut into slices of 20 bits on a common grid. Products of the leading slices, and sums of up
to 4,096 of them, are then exact in float64, in whatever order BLAS adds them (Ozaki's scheme).
"""

import numpy as np

from downslope.linalg.matrices import Array

LONGEST_SUM = 4096
Pair = tuple[Array, Array]  # a value as the sum of a leading and a trailing part


def two_sum(a: Array, b: Array) -> Pair:
    """a + b, and its rounding error."""
    total = a + b
    b_kept = total - a
    return total, (a - (total - b_kept)) + (b - b_kept)


def add(a: Pair, b: Pair) -> Pair:
    total, error = two_sum(a[0], b[0])
    return total, error + (a[1] + b[1])


def scale_by(weights: Array, value: Pair) -> Pair:
    """weights * value, by cutting both into halves whose products are exact."""
    (w_high, w_low), (v_high, v_low) = split_significand(weights), split_significand(value[0])
    return w_high * v_high, w_high * v_low + w_low * value[0] + weights * value[1]


def split_significand(a: Array) -> Pair:
    """Veltkamp's split into two parts of 26 bits."""
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


def power_of_two_above(values: Array) -> Array:
    return np.ldexp(1.0, np.frexp(values)[1])


def slices(a: Array, bound: Array | float = 1.0) -> tuple[Array, Array, Array]:
    """Three parts that add up to `a`, whose entries are at most `bound`, a power of two."""
    coarse, fine = bound * (1.5 * 2.0**32), bound * (1.5 * 2.0**12)
    first = (a + coarse) - coarse
    rest = a - first
    second = (rest + fine) - fine
    rest -= second
    return first, second, rest


def product(sliced: tuple[Array, Array, Array], vectors: Pair) -> Pair:
    """A sliced matrix times some column vectors."""
    a1, a2, a3 = sliced
    v1, v2, v3 = slices(vectors[0], power_of_two_above(np.abs(vectors[0]).max(axis=0)))
    v3 += vectors[1]
    total, error = two_sum(a1 @ v1, a1 @ v2 + a2 @ v1)
    return two_sum(total, error + (a1 @ v3 + a2 @ (v2 + v3) + a3 @ (vectors[0] + vectors[1])))
