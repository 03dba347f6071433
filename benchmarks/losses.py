"""Huber and quantile fits, with standard errors, on heavy-tailed noise."""

import numpy as np
from sklearn.linear_model import HuberRegressor
from statsmodels.api import QuantReg, add_constant

import downslope as ds
from benchmarks.harness import Race, in_r, race, size

IN_R = """
library({package})
X <- matrix(cells, ncol = {width})
run <- function() {call}
answer <- function(found) found$coefficients[, 1]
"""
GOALS = {(10**6, 10): 5, (100_000, 30): 3, (200, 3): 1}


def heavy_tailed(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X @ rng.normal(size=p) + 2 + rng.standard_t(3, n)


def ours(X, y, loss):
    fit = ds.fit(X, y, loss=loss)
    assert np.isfinite(fit.std_errors).all()
    return np.append(fit.intercept, fit.coef)


def huber(shape, goal):
    """HuberRegressor has another scale and no errors, and rlm stops at four digits."""
    X, y = heavy_tailed(*shape)
    script = IN_R.format(package="MASS", width=shape[1] + 1, call="summary(rlm(X, y))")
    peers = {"HuberRegressor": lambda: np.append((fit := HuberRegressor().fit(X, y)).intercept_, fit.coef_)}
    peers |= in_r("MASS", script, cells=np.vstack([np.ones(len(y)), X.T]), y=y)
    return Race(lambda: ours(X, y, "huber"), peers, {"*": goal}, tolerance=0.05)


def quantile(shape, goal, q):
    X, y = heavy_tailed(*shape)
    call = f'summary(rq(y ~ X, {q}, method = "{"pfn" if shape[0] > 1000 else "br"}"), se = "ker")'
    peers = in_r("quantreg", IN_R.format(package="quantreg", width=shape[1], call=call), cells=X.T, y=y)
    peers = peers or {"statsmodels": lambda: QuantReg(y, add_constant(X)).fit(q).params}
    return Race(lambda: ours(X, y, ds.Quantile(q)), peers, {"*": goal}, tolerance=1e-4)


for shape, goal in GOALS.items():
    title = f"{size(shape[0])} x {shape[1]}"
    race(f"Huber, {title}", shape, goal)(huber)
    race(f"quantile 0.5, {title}", shape, goal, 0.5)(quantile)
    race(f"quantile 0.9, {title}", shape, goal, 0.9)(quantile)
