"""Coordinate descent and conjugate gradients on sparse columns, in Numba.

The columns have length 1 once they are centred, which is never done: `means` are their parts along the column of ones.
`residual` leaves those parts out, and `shift` is their sum.
"""

import numpy as np

from downslope.linalg.kernels.compiling import kernel
from downslope.linalg.matrices import Array

Sparse = tuple[Array, Array, Array, Array]  # each column's start; rows; values; means


@kernel
def sweep(x: Sparse, costs: Array, columns: Array, u: Array, residual: Array, shift: float) -> tuple[float, float]:
    """Give each column in turn its best coefficient. Returns the shift, and the largest pull that was unbalanced.

    The rows of `costs` are the cost of a unit, the ridge, and the bounds.
    """
    starts, rows, values, means = x
    largest = 0.0
    for j in columns:
        pull = shift * means[j] + u[j]
        for k in range(starts[j], starts[j + 1]):
            pull += values[k] * residual[rows[k]]
        best = np.sign(pull) * max(abs(pull) - costs[0, j], 0.0) / (1 + costs[1, j])
        best = min(max(best, costs[2, j]), costs[3, j])
        change = best - u[j]
        if change != 0:
            u[j], shift, largest = best, shift + change * means[j], max(largest, abs(change) * (1 + costs[1, j]))
            for k in range(starts[j], starts[j + 1]):
                residual[rows[k]] -= change * values[k]
    return shift, largest


@kernel
def combine(x: Sparse, columns: Array, amounts: Array, out: Array) -> float:
    """Set `out` to this mix of the columns, and return its shift."""
    starts, rows, values, means = x
    out[:] = 0.0
    shift = 0.0
    for place, j in enumerate(columns):
        amount = amounts[place]
        shift += amount * means[j]
        for k in range(starts[j], starts[j + 1]):
            out[rows[k]] += amount * values[k]
    return shift


@kernel
def products(x: Sparse, columns: Array, vector: Array, shift: float) -> Array:
    starts, rows, values, means = x
    out = np.empty(len(columns))
    for place, j in enumerate(columns):
        total = shift * means[j]
        for k in range(starts[j], starts[j + 1]):
            total += values[k] * vector[rows[k]]
        out[place] = total
    return out
