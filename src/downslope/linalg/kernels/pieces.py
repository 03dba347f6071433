"""Piecewise cubics and the like, in Numba."""

import numpy as np

from downslope.linalg.kernels.compiling import kernel
from downslope.linalg.matrices import Array


@kernel
def evaluate_pieces(coefficients: Array, breaks: Array, x: Array, out: Array) -> None:
    """As SciPy's PPoly, but with a row of `out` for each function. `coefficients` is (pieces, functions, powers)."""
    pieces, functions, powers = coefficients.shape
    for row in range(len(x)):
        count = 0
        for k in range(1, pieces):  # counting has no branch to guess wrongly
            count += x[row] >= breaks[k]
        piece = np.uintp(count)
        offset = x[row] - breaks[piece]
        for function in range(functions):
            total = 0.0
            for power in range(powers):
                total = total * offset + coefficients[piece, function, power]
            out[function, row] = total
