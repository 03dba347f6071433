"""The lasso: a path of 100 penalties, a five-fold choice among them, and one penalty."""

from functools import cache

import celer
import numpy as np
import scipy.sparse
import skglm
from sklearn.linear_model import Lasso, LassoCV, LinearRegression, lasso_path

import downslope as ds
from benchmarks.harness import Race, in_r, problem, race, size, time_in_environment, within
from benchmarks.lasso_work import ONE_PENALTY, lasso_problem, objectives
from benchmarks.outside import prepare_adelie
from benchmarks.processes import FORMULA, csv_of

GOALS = {  # path, choice, one
    (500_000, 100, False): (2, 15, 2),
    (20_000, 1000, False): (1.1, 4, 1),
    (500, 20_000, False): (2, 2, 1),
    (100_000, 100_000, True): (1, 2, 1),
}
PATIENCE = {False: 8, True: 30}  # seconds, for dense and sparse; some peer takes under half of that
GLMNET = """
library(glmnet)
X <- if (!exists("starts")) matrix(cells, shape[1]) else Matrix::sparseMatrix(rows + 1, p=starts, x=cells, dims=shape)
run <- function() {call}(X, y, lambda = l1 / 2, standardize = FALSE{more})
answer <- function(fit) {answer}
"""
GLMNET_OBJECTIVES = "sapply(seq_along(fit$lambda), function(k) { b <- fit$beta[, k]; r <- y - as.vector(X %*% b)"
GLMNET_OBJECTIVES += "; mean((r - mean(r))^2) + l1[k] * sum(abs(b)) })"


@cache
def work(n, p, sparse):
    X, y = lasso_problem(n, p, sparse)
    return X, y, np.asarray(ds.path(X, y).l1)


def by_rows(X):
    """Our best input; the peers' is by columns."""
    return X.tocsr() if scipy.sparse.issparse(X) else X


def others(shape, kind, penalties):
    """Those that run in other processes. They give their objectives, or for a choice its penalty."""
    X, y, _ = work(*shape)
    arrays = {"cells": X.data, "rows": X.indices, "starts": X.indptr} if shape[2] else {"cells": X.T}
    choice = {"call": "cv.glmnet", "more": ", nfolds = 5", "answer": "2 * fit$lambda.min"}
    script = GLMNET.format(
        **choice if kind == "choice" else {"call": "glmnet", "more": "", "answer": GLMNET_OBJECTIVES}
    )
    peers = in_r("glmnet", script, **arrays, y=y, l1=penalties, shape=X.shape)
    return peers | time_in_environment("adelie", prepare_adelie, X, y, kind, penalties)


def objective_gaps(X, y, penalties):
    def remark(answers):
        ours = objectives(X, y, penalties, answers.pop("ours"))
        theirs = [
            found if isinstance(found, list) else objectives(X, y, penalties, found) for found in answers.values()
        ]
        lead = min((found / ours[: len(found)] - 1).min() for found in theirs)
        return "no objective is lower" if lead > -1e-13 else f"**a peer's objective is lower, by {-lead:.0e}**"

    return remark


@race("lasso, sparse 100k x 100k, 100 penalties to 1e-3", (100_000, 100_000, True), 1, 1e-3)
def whole_path(shape, goal, last_share=None):
    X, y, penalties = work(*shape)
    penalties = penalties[0] * np.geomspace(1, last_share, 100) if last_share else penalties
    alphas, own = penalties / 2, by_rows(X)

    def scikit_learn():
        if not scipy.sparse.issparse(X):
            return lasso_path(X, y - y.mean(), alphas=alphas)[1].T
        means = {"X_offset": np.ravel(X.mean(axis=0)), "X_scale": np.ones(X.shape[1])}
        return lasso_path(X, y - y.mean(), alphas=alphas, **means)[1].T

    peers = {"scikit-learn": scikit_learn, "skglm": lambda: skglm.Lasso().path(X, y, alphas)[1][:-1].T}
    peers["celer"] = lambda: celer.celer_path(X, y - y.mean(), "lasso", alphas=alphas, tol=1e-4)[1].T
    peers = within(PATIENCE[shape[2]], peers) | others(shape, "path", penalties)
    return Race(
        lambda: ds.path(own, y, penalties if last_share else None).coef,
        peers,
        {"*": goal},
        remark=objective_gaps(X, y, penalties),
    )


def choice(shape, goal):
    X, y, _ = work(*shape)
    penalties = np.asarray(ds.fit(own := by_rows(X), y, l1="auto").path.l1)
    # skglm has no such choice for the lasso, and celer's does not run with this scikit-learn.
    peers = {"LassoCV": lambda: 2 * LassoCV(alphas=penalties / 2, cv=5, n_jobs=-1).fit(X, y).alpha_}

    def remark(answers):
        ours, *theirs = (float(np.ravel(penalty)[0]) for penalty in answers.values())
        return f"chose {ours:.2g}; peers {min(theirs):.2g} to {max(theirs):.2g}"

    peers = within(PATIENCE[shape[2]], peers) | others(shape, "choice", penalties)
    return Race(lambda: ds.fit(own, y, l1="auto").l1, peers, {"*": goal}, remark=remark)


def one_penalty(shape, goal):
    X, y, penalties = work(*shape)
    l1, own = penalties[:1] * ONE_PENALTY, by_rows(X)
    models = {"scikit-learn": Lasso(l1[0] / 2), "celer": celer.Lasso(l1[0] / 2), "skglm": skglm.Lasso(l1[0] / 2)}
    if X.shape[0] > X.shape[1]:
        models["scikit-learn, precomputed"] = Lasso(l1[0] / 2, precompute=True)
    peers = {name: lambda model=model: model.fit(X, y).coef_ for name, model in models.items()}
    peers = within(PATIENCE[shape[2]], peers) | others(shape, "one", l1)
    return Race(lambda: ds.fit(own, y, l1=l1[0]).coef, peers, {"*": goal}, remark=objective_gaps(X, y, l1))


for shape, goals in GOALS.items():
    title = f"{'sparse ' if shape[2] else ''}{size(shape[0])} x {size(shape[1])}"
    for words, build, goal in zip(("100 penalties", "choice", "one penalty"), (whole_path, choice, one_penalty), goals):
        race(f"lasso, {title}, {words}", shape, goal)(build)


@race("nonnegative least squares, 200k x 50, weights over 12 orders", 12)
@race("nonnegative least squares, 200k x 50", 0)
def build_nonnegative_fit(weight_orders):
    X, y = problem(200_000, 50)
    weights = 10 ** np.random.default_rng(1).uniform(0, weight_orders, len(y)) if weight_orders else None
    peers = {"scikit-learn": lambda: LinearRegression(positive=True).fit(X, y, weights).coef_}
    return Race(lambda: ds.fit(X, y, weights=weights, bounds=(0, None)).coef, peers, {"*": 2})


@race("lasso, choice on a 10M-row CSV")
def long_file():
    table = csv_of(10**7)
    plain = {"our plain fit": lambda: ds.fit(FORMULA, table).coef}
    return Race(lambda: ds.fit(FORMULA, table, l1="auto").coef, plain, {"*": 1 / 1.5}, tolerance=1e-2)
