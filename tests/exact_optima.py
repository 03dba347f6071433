"""Hostile regression problems, and their optima in rational arithmetic."""

import os
from fractions import Fraction

import numpy as np

FEATURES = ("outliers", "weights", "light_level", "ties", "rare_levels", "integer_grid", "leverage", "offset", "sorted")

to_fractions = np.vectorize(Fraction, otypes=[object])


def get_seeds(default_count):
    """Set DOWNSLOPE_PROPERTY_CASES for a longer run."""
    return range(int(os.environ.get("DOWNSLOPE_PROPERTY_CASES", default_count)))


def make_hostile_problem(seed, row_counts=(4, 8, 20, 60, 200)):
    """Return X, y and the options `weights` and `intercept`. X holds numbers, and may hold a factor's indicators."""
    rng = np.random.default_rng(seed)
    features = {name for name in FEATURES if rng.random() < (0.5 if name in FEATURES[:2] else 0.25)}
    row_count, column_count, level_count = rng.choice(row_counts), rng.integers(0, 4), rng.choice([1, 1, 2, 5, 8])
    shape = row_count, max(column_count, int(level_count == 1))
    numbers = rng.integers(0, 3, shape) * rng.choice([1, 0.1]) if "integer_grid" in features else rng.normal(size=shape)
    levels = rng.integers(0, level_count, row_count)
    if "rare_levels" in features:
        levels = rng.permutation(level_count)[np.minimum(rng.geometric(0.8, row_count), level_count) - 1]
    y = numbers.sum(axis=1) + levels + rng.standard_t(2, row_count)
    if "ties" in features:
        y = y.round(rng.integers(0, 2))
    if "outliers" in features:
        count = rng.integers(1, 2 + row_count // 20)
        y[rng.integers(0, row_count, count)] = rng.choice([-1, 1], count) * 10 ** rng.uniform(3, 12, count)
    if "leverage" in features:
        numbers[rng.integers(0, row_count)] *= 10 ** rng.uniform(2, 6)
    intercept = rng.random() < 0.85
    if "offset" in features and intercept:
        numbers = numbers + 10.0 ** rng.integers(2, 7)
    weights = 10 ** rng.uniform(-6, 6, row_count) if "weights" in features else None
    if "light_level" in features:
        weights = rng.uniform(1, 2, row_count) * np.where(levels == rng.integers(0, level_count), 1e-12, 1)
    order = np.argsort(y) if "sorted" in features else np.arange(row_count)
    X = np.column_stack([numbers, np.eye(level_count)[levels][:, int(intercept) :]])
    return X[order], y[order], {"weights": None if weights is None else weights[order], "intercept": bool(intercept)}


def invert_exactly(matrix):
    size = len(matrix)
    work = np.hstack([matrix, to_fractions(np.eye(size))])
    for index in range(size):
        pivot = next(row for row in range(index, size) if work[row, index])
        work[[index, pivot]] = work[[pivot, index]]
        work[index] /= work[index, index]
        for row in range(size):
            if row != index and work[row, index]:
                work[row] -= work[row, index] * work[index]
    return work[:, size:]


def select_independent_rows(matrix, order):
    selected, reduced = [], []
    for index in order:
        row = matrix[index].copy()
        for pivot, earlier in reduced:
            row -= row[pivot] / earlier[pivot] * earlier
        if any(row):
            selected.append(index)
            reduced.append((np.flatnonzero(row)[0], row))
        if len(selected) == matrix.shape[1]:
            break
    return selected


def solve_quantile_program(design, y, weights, q, start_order):
    """Return the fitted values at an optimal vertex, reached by the simplex method from the rows in `start_order`.

    An edge counts as flat if the loss falls by under 1e-9 of the weight of the row that leaves the basis.
    """
    design, weights, q = to_fractions(design), to_fractions(weights), Fraction(q)
    y = to_fractions(y) + to_fractions(np.random.default_rng(0).random(len(y))) / 2**200  # no ties, so no cycling
    basis = select_independent_rows(design, start_order)
    for _ in range(1000):
        inverse = invert_exactly(design[basis])
        residuals = y - design @ (inverse @ y[basis])
        duals = weights * np.where(residuals > 0, q, np.where(residuals < 0, q - 1, 0))
        basis_duals = -(duals @ design) @ inverse / weights[basis]
        violations = np.maximum(basis_duals - q, q - 1 - basis_duals)
        if violations[leaving := violations.argmax()] <= 1e-9:
            return (y - residuals).astype(float)
        rates = design @ inverse[:, leaving] * (-1 if basis_duals[leaving] > q else 1)
        slope = -violations[leaving] * weights[basis[leaving]]
        for index in sorted(np.flatnonzero(rates * residuals > 0), key=lambda row: residuals[row] / rates[row]):
            if (slope := slope + weights[index] * abs(rates[index])) >= 0:
                basis[leaving] = index
                break
    raise AssertionError("The reference simplex method did not terminate.")


def solve_lasso_program(design, y, weights, penalties, bounds, start):
    """Return optimal coefficients, reached from `start` by an active-set method in rational arithmetic.

    `penalties` are l1 and l2 for each column, and `bounds` the lower and upper limits. A proximal term of 2**-80 times
    each column's square keeps the coefficients near `start` in directions where the objective is flat to rounding.
    """
    design, y, weights, start = map(to_fractions, (design, y, weights, start))
    (l1, l2), weighted = to_fractions(penalties), design.T * (weights / weights.sum())
    proximal = ((weighted @ design).diagonal() + Fraction(1, 2**200)) / 2**80
    hessian, linear = weighted @ design + np.diag(l2 + proximal), weighted @ y + proximal * start
    values, (low, high) = start.copy(), np.clip(bounds, -1e300, 1e300)
    signs = {index: np.sign(value) for index, value in enumerate(start) if value and low[index] < value < high[index]}
    for _ in range(500):
        free = list(signs)
        imbalance = (linear - hessian @ values)[free] - l1[free] / 2 * np.array(list(signs.values()), object)
        if any(imbalance):
            step, length, blocked = invert_exactly(hessian[np.ix_(free, free)]) @ imbalance, 1, None
            for index, change in zip(free, step):
                end = Fraction(high[index] if change > 0 else low[index])
                end = 0 if l1[index] and change * signs[index] < 0 < change * end else end
                if change and (end - values[index]) / change <= length:
                    length, blocked = (end - values[index]) / change, index
            values[free] += length * step
            signs.pop(blocked, None)
            continue
        gradient, costs = linear - hessian @ values, l1 / 2
        upward = (gradient - np.where(values >= 0, costs, -costs)) * (values < high)
        downward = (np.where(values > 0, costs, -costs) - gradient) * (values > low)
        violations = np.maximum(upward, downward)
        if violations[worst := violations.argmax()] <= 0:
            return values.astype(float)
        signs[worst] = np.sign(values[worst]) or (1 if upward[worst] > 0 else -1)
    raise AssertionError("The reference active-set method did not terminate.")
