"""Random panels, and their answers from dummies and plain matrix algebra."""

import numpy as np
import pandas as pd


def panel(seed, n=300, workers=40, firms=8, islands=1):
    """Unbalanced. Each worker stays on one island of firms."""
    rng = np.random.default_rng(seed)
    worker = (workers * rng.random(n) ** 1.5).astype(int)
    table = pd.DataFrame({"worker": worker, "firm": rng.integers(0, firms, n) + firms * (worker % islands)})
    table["year"], table["state"] = rng.integers(2000, 2006, n), worker % 11
    table["w"], table["u"] = rng.uniform(0.1, 5, n), rng.normal(size=n)
    ability, pay = rng.normal(size=workers)[worker], rng.normal(size=firms * islands)[table.firm]
    for name in ("x", "z", "cost", "tax"):
        table[name] = rng.normal(size=n) + ability - pay
    table["price"] = table.cost - 0.5 * table.tax + table.u + rng.normal(size=n)
    table["y"] = 2 * table.x - table.z + table.price + 3 * ability + pay + table.year % 3 + table.u * (1 + table.w)
    return table


def without_singles(table, factors):
    while factors and (lone := np.any([~table.duplicated(f, keep=False) for f in factors], axis=0)).any():
        table = table[~lone]
    return table


def dummies(table, factors):
    parts = [pd.get_dummies(table[factor]).to_numpy(float) for factor in factors]
    return np.hstack(parts) if parts else np.empty((len(table), 0))


def left_by(others, columns):
    """Twice, so that what is left keeps its digits."""
    for _ in range(2):
        columns = columns - others @ np.linalg.lstsq(others, columns, rcond=1e-11)[0]
    return columns


def cluster_sum(scores, labels):
    sums = pd.DataFrame(scores).groupby(labels).sum().to_numpy()
    return sums.T @ sums


def by_hand(table, regressors, factors=(), weights=None, se=None, cluster=None, instruments=None, y="y"):
    """Estimates and errors. Without factors the intercept comes first. `instruments` include exogenous regressors."""
    table = without_singles(table, factors)
    n, root = len(table), np.sqrt(table[weights].to_numpy() if weights else np.ones(len(table)))[:, None]
    D, ones = dummies(table, factors) * root, [] if factors else [root]
    X, Z, y = (
        np.hstack([*own, table[names].to_numpy(float) * root])
        for own, names in [(ones, regressors), (ones, instruments or regressors), ([], [y])]
    )
    X, Z, y = (left_by(D, part) if factors else part for part in (X, Z, y))
    projected = X - left_by(Z, X) if instruments else X
    bread = np.linalg.inv(projected.T @ projected)
    coef = np.linalg.lstsq(projected, y)[0]
    residual, df = y - X @ coef, n - X.shape[1] - (np.linalg.matrix_rank(D) if factors else 0)
    scores, cov = projected * residual, bread * (residual**2).sum() / df
    if se:
        cov = bread @ scores.T @ scores @ bread * (n / df if se == "hc1" else 1)
    if cluster:
        ways = [cluster] if isinstance(cluster, str) else cluster
        labels = [table[way].to_numpy() for way in ways]
        meat = sum(cluster_sum(scores, own) for own in labels) - (cluster_sum(scores, labels) if len(ways) > 1 else 0)
        apart = [f for f in factors if all(table.groupby(f)[way].nunique().max() > 1 for way in ways)]
        k = X.shape[1] + (1 + sum(table[f].nunique() - 1 for f in apart) if factors else 0)
        count = min(table[way].nunique() for way in ways)
        cov, df = bread @ meat @ bread * count / (count - 1) * (n - 1) / (n - k), count - 1
    errors = np.sqrt(np.where(np.diag(cov) < 0, np.nan, np.diag(cov)))
    return {
        "n": n,
        "df": df,
        "coef": coef[:, 0],
        "errors": errors,
        "residuals": pd.Series((residual / root)[:, 0], table.index),
    }


def movers(seed, workers, firms, years=4, share=0.03, reach=2):
    """Few move, and only to a firm nearby."""
    rng = np.random.default_rng(seed)
    steps = rng.integers(1, reach + 1, (workers, years)) * (rng.random((workers, years)) < share)
    firm = (rng.integers(0, firms, (workers, 1)) + steps.cumsum(axis=1)).ravel() % firms
    table = pd.DataFrame({"worker": np.arange(workers).repeat(years), "firm": firm})
    table["year"], table["x"] = np.tile(np.arange(years), workers), rng.normal(size=len(firm)) + np.sin(firm)
    return table.assign(y=table.x + np.cos(firm / 9) + table.worker % 5 + rng.normal(size=len(firm)))
