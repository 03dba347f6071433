"""Numba kernels of the simplex method in `robust.simplex`. A matrix has one column for each observation."""

import numpy as np

from downslope.linalg import extended
from downslope.linalg.kernels.compiling import inlined, strict_kernel
from downslope.linalg.matrices import EPS, Array

ACCUMULATOR_COUNT = 32  # independent partial sums, so that the inner loop vectorizes
MAX_REFINEMENT_STEPS = 40  # each gains up to 16 digits, and entries may differ by 280 orders of magnitude
MAX_STALLED_STEPS = 2

_two_sum, _split = inlined(extended.two_sum), inlined(extended.split_significand)


@inlined
def _add_product(high: float, low: float, first: float, second: float) -> tuple[float, float]:
    """The double-double `high + low`, plus `first * second` by Dekker's exact product."""
    product, (first_high, first_low), (second_high, second_low) = first * second, _split(first), _split(second)
    product_error = (first_high * second_high - product) + first_high * second_low + first_low * second_high
    total, sum_error = _two_sum(high, product)
    return total, low + (sum_error + (product_error + first_low * second_low))


@strict_kernel
def multiply_extended(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """`matrix @ vector` in double-double arithmetic, as its high and low parts."""
    high, low = np.empty(len(matrix)), np.empty(len(matrix))
    partial_high, partial_low = np.empty(ACCUMULATOR_COUNT), np.empty(ACCUMULATOR_COUNT)
    for row in range(len(matrix)):
        for i in range(ACCUMULATOR_COUNT):
            partial_high[i] = partial_low[i] = 0.0
        for start in range(0, len(vector), ACCUMULATOR_COUNT):
            entries, factors = matrix[row, start : start + ACCUMULATOR_COUNT], vector[start:]
            for i in range(len(entries)):
                partial_high[i], partial_low[i] = _add_product(partial_high[i], partial_low[i], entries[i], factors[i])
        total = error = 0.0
        for i in range(min(ACCUMULATOR_COUNT, len(vector))):
            total, sum_error = _two_sum(total, partial_high[i])
            error += sum_error + partial_low[i]
        high[row], low[row] = _two_sum(total, error)
    return high, low


@strict_kernel
def solve_refined(matrix: Array, inverse: Array, right_high: Array, right_low: Array) -> tuple[Array, Array, Array]:
    """Solve `matrix @ x = right_high + right_low` by iterative refinement with double-double residuals.

    Returns the high and low parts of x, and a bound on each entry's error. An entry within that bound is zero.
    """
    size, least_norm, stall_count = len(matrix), np.inf, 0
    high, low, errors, residuals = np.zeros(size), np.zeros(size), np.zeros(size), np.empty(size)
    for _ in range(MAX_REFINEMENT_STEPS):
        product_high, product_low = multiply_extended(matrix, high)
        for i in range(size):
            correction = right_low[i] - product_low[i]
            for j in range(size):
                correction -= matrix[i, j] * low[j]
            residuals[i] = (right_high[i] - product_high[i]) + correction
        norm = 0.0
        for i in range(size):
            step = errors[i] = 0.0
            for j in range(size):
                step += inverse[i, j] * residuals[j]
                errors[i] += 2 * abs(inverse[i, j] * residuals[j])
            total, sum_error = _two_sum(high[i], step)
            high[i], low[i] = _two_sum(total, sum_error + low[i])
            if abs(high[i]) <= abs(step) * EPS**0.75:  # the step cancels an error in an entry that is zero
                high[i] = low[i] = 0.0
            if errors[i] > EPS**1.75 * abs(high[i]):
                norm += errors[i]
        stall_count += not norm < least_norm / 2
        if not norm > 0 or stall_count == MAX_STALLED_STEPS:
            break
        least_norm = min(norm, least_norm)
    for i in range(size):
        if abs(high[i]) <= errors[i]:
            high[i] = low[i] = 0.0
    return high, low, errors


@strict_kernel
def combine_rows(matrix: Array, multipliers: Array, tolerance: float) -> Array:
    """`multipliers @ matrix`, with zero where a sum is within `tolerance` of the sum of its terms' magnitudes.

    An observation's result does not depend on the other observations in `matrix`.
    """
    sums, magnitudes = np.zeros(matrix.shape[1]), np.zeros(matrix.shape[1])
    for row in range(len(matrix)):
        entries, multiplier = matrix[row], multipliers[row]
        for i in range(len(sums) if multiplier else 0):
            sums[i] += multiplier * entries[i]
            magnitudes[i] += abs(multiplier * entries[i])
    for i in range(len(sums)):
        sums[i] = 0.0 if abs(sums[i]) <= tolerance * magnitudes[i] else sums[i]
    return sums


@strict_kernel
def select_basis(design: Array, candidates: Array, scales: Array, tolerance: float) -> Array:
    """The first linearly independent `candidates`, by Gaussian elimination; at most one for each row of `design`.

    A pivot must exceed `tolerance` times the magnitude of its terms. `scales` only choose among the pivots.
    """
    size, count = len(design), 0
    basis, null_space, magnitudes = np.empty(size, np.intp), np.zeros((size, size)), np.zeros((size, size))
    observation, products = np.empty(size), np.empty(size)
    for j in range(size):
        null_space[j, j] = magnitudes[j, j] = 1 / scales[j]
    for candidate in candidates:
        if count == size:
            break
        for j in range(size):
            observation[j] = design[j, candidate]
        pivot, last = -1, size - count - 1
        for k in range(last + 1):
            product = magnitude = 0.0
            for j in range(size):
                product += null_space[k, j] * observation[j]
                magnitude += magnitudes[k, j] * abs(observation[j])
            products[k] = product if abs(product) > tolerance * magnitude else 0.0
            if products[k] and (pivot < 0 or abs(product) > abs(products[pivot])):
                pivot = k
        if pivot >= 0:
            for k in range(last + 1):
                ratio = products[k] / products[pivot]
                for j in range(size if ratio and k != pivot else 0):
                    null_space[k, j] -= ratio * null_space[pivot, j]
                    magnitudes[k, j] = max(magnitudes[k, j], abs(ratio) * magnitudes[pivot, j])
            for j in range(size):
                null_space[pivot, j], magnitudes[pivot, j] = null_space[last, j], magnitudes[last, j]
            basis[count] = candidate
            count += 1
    return basis[:count]
