"""Awkward lasso problems, and the conditions of their optimum, worked from the rows alone."""

import numpy as np
import scipy.sparse

import downslope as ds

QUIRKS = ("twins", "opposites", "constant", "units", "dummies", "sums", "far", "exact", "correlated")


def correlated(n, p, seed=0, kept=5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    for column in range(1, p):
        X[:, column] += 0.7 * X[:, column - 1]
    coef = np.zeros(p)
    coef[rng.choice(p, min(kept, p), replace=False)] = rng.choice([-2.0, 1.0, 3.0], min(kept, p))
    return X, X @ coef + 4 + rng.normal(size=n)


def awkward(seed, n, p, quirks):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))

    def some():
        return rng.integers(0, p, 1 + p // 4)

    if "correlated" in quirks:
        X += 10 * rng.normal(size=(n, 1))
    if "dummies" in quirks:
        X[:, : min(p, 4)] = rng.integers(0, 4, (n, 1)) == np.arange(min(p, 4))
    if "sums" in quirks:
        X[:, some()] = X[:, some()] + X[:, some()]
    if "twins" in quirks:
        X[:, some()] = X[:, some()]
    if "opposites" in quirks:
        X[:, some()] = -X[:, some()]
    y = X[:, some()].sum(axis=1) + 2 + rng.normal(size=n) * ("exact" not in quirks)
    if "constant" in quirks:
        X[:, some()] = rng.choice([0.0, 0.1, 7.0])
    if "far" in quirks:
        X[:, some()] += 1000
    if "units" in quirks:
        X *= 10.0 ** rng.integers(-4, 5, p)
    return X, y


def word_counts(n, p, seed=0):
    rng = np.random.default_rng(seed)
    words = (p * rng.random(20 * n) ** 3).astype(int)
    X = scipy.sparse.csr_array((np.ones(20 * n), (np.repeat(np.arange(n), 20), words)), shape=(n, p))
    return X, X @ (rng.normal(size=p) * (rng.random(p) < 0.05)) + rng.normal(size=n)


def imbalance(X, y, coef, level, l1=0.0, l2=0.0, weights=None, exempt=(), bounds=None, intercept=True):
    """The most by which a move of one coefficient could lower the objective, for columns and a target of size 1."""
    w = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    coef, mean = np.asarray(coef), w @ X
    if scipy.sparse.issparse(X):
        spread, centred = np.sqrt(np.maximum(w @ X.power(2) - mean**2, 0)), None
    else:
        centred = X - X[0] - w @ (X - X[0])
        spread = np.sqrt(w @ centred**2)
    size = spread if intercept else np.hypot(spread, mean)
    residual, y_size = y - level - X @ coef, np.sqrt(w @ (y - intercept * (w @ y)) ** 2) or 1.0
    pull = 2 * (w * residual) @ (centred if intercept and centred is not None else X)
    spread, penalised = np.where(spread > 0, spread, 1), ~np.isin(np.arange(len(coef)), exempt)
    cost = penalised * l1 * (spread if isinstance(l1, ds.Scaled) else 1)
    pull -= 2 * penalised * l2 * (spread**2 if isinstance(l2, ds.Scaled) else 1) * coef
    low, high = (-np.inf, np.inf) if bounds is None else bounds
    assert ((low <= coef) & (coef <= high)).all()
    up = np.where(coef < high, pull - np.where(coef >= 0, cost, -cost), 0)
    down = np.where(coef > low, np.where(coef > 0, cost, -cost) - pull, 0)
    by_column = np.maximum(np.maximum(up, down), 0) / np.where(size > 0, size, 1)
    return max(by_column.max(), abs(w @ residual) if intercept else 0) / y_size


def assert_optimal(fit, X, y, tolerance=1e-9, **options):
    options |= {"l1": fit.l1, "l2": fit.l2}
    assert imbalance(X, y, fit.coef, fit.intercept, **options) < tolerance
