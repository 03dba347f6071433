"""Solving with an upper triangle's first `count` rows, in place, in Numba."""

import numpy as np

from downslope.linalg.kernels.compiling import kernel
from downslope.linalg.matrices import Array


@kernel
def solve_transposed(upper: Array, count: int, vector: Array) -> None:
    for i in range(count):
        if vector[i] != 0:
            share = vector[i] = vector[i] / upper[i, i]
            row, rest = upper[i, i + 1 : count], vector[i + 1 : count]
            for j in range(len(row)):
                rest[j] -= share * row[j]


@kernel
def solve_upper(upper: Array, count: int, vector: Array) -> None:
    for i in range(count - 1, -1, -1):
        row, rest, total = upper[i, i + 1 : count], vector[i + 1 : count], 0.0
        for j in range(len(row)):
            total += row[j] * rest[j]
        vector[i] = (vector[i] - total) / upper[i, i]


@kernel
def factorise(matrix: Array, least: float) -> None:
    """Its upper triangle becomes Cholesky's. No pivot's square is under that share of the diagonal."""
    for j in range(len(matrix)):
        column = matrix[j]
        solve_transposed(matrix, j, column)
        left = column[j]
        for i in range(j):
            left -= column[i] * column[i]
            matrix[i, j] = column[i]
        column[j] = np.sqrt(max(left, least * column[j]))


@kernel
def solved(upper: Array, vector: Array) -> Array:
    """With the matrix that `factorise` was given."""
    solve_transposed(upper, len(vector), vector)
    solve_upper(upper, len(vector), vector)
    return vector
