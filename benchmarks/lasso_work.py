"""The lasso's problems and objective, for us and for peers in other environments. It imports nothing of ours."""

import numpy as np
import scipy.sparse

ONE_PENALTY = 1 / 20  # of the penalty that keeps nothing


def lasso_problem(n, p, sparse):
    """Columns of standard deviation 1, so that scaled and plain penalties agree. Neighbours are correlated 0.7."""
    rng = np.random.default_rng(0)
    if sparse:
        words = rng.choice(p, n * 20, p=(shares := 1 / np.arange(1, p + 1)) / shares.sum()).astype(np.int32)
        X = scipy.sparse.csr_matrix((np.ones(len(words)), words, np.arange(n + 1, dtype=np.int32) * 20), shape=(n, p))
        X.sum_duplicates()
        signal = X @ (rng.normal(size=p) * (rng.random(p) < 0.1))
        spread = np.sqrt(np.ravel(X.power(2).mean(axis=0)) - np.ravel(X.mean(axis=0)) ** 2)
        X.data /= spread[X.indices]
        return X.tocsc(), signal + rng.normal(size=n)
    X = rng.normal(size=(p, n)).T
    for column in range(1, p):
        X[:, column] = 0.7 * X[:, column - 1] + np.sqrt(0.51) * X[:, column]
    X -= X.mean(axis=0)
    X /= X.std(axis=0)
    signal = X[:, rng.choice(p, 20, replace=False)] @ rng.normal(size=20)
    return X, signal + signal.std() / 2 * rng.normal(size=n)


def objectives(X, y, penalties, coef):
    """For each row of coefficients, with its best intercept."""
    coef = np.atleast_2d(coef.toarray() if scipy.sparse.issparse(coef) else coef)
    return np.array([(y - X @ row).var() + l1 * np.abs(row).sum() for l1, row in zip(penalties, coef)])
