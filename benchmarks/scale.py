"""Dask, sparse data and fits in chunks."""

import dask.array as da
import numpy as np
import scipy.sparse
from dask_ml.linear_model import LinearRegression as DaskRegression
from sklearn.linear_model import LinearRegression, Ridge

import downslope as ds
from benchmarks.harness import Race, difference, problem, race, time_in_environment
from benchmarks.outside import prepare_intelex_chunks, prepare_intelex_update
from downslope.sklearn import Regressor


@race("Dask 2M x 20")
def dask_arrays():
    X, y = problem(2 * 10**6, 20)
    design = da.from_array(np.column_stack([X, np.ones(len(y))]), chunks=(250_000, -1))
    X, y = da.from_array(X, chunks=(250_000, -1)), da.from_array(y, chunks=250_000)
    peers = {
        "dask lstsq": lambda: da.linalg.lstsq(design, y)[0].compute()[:-1],
        "dask-ml": lambda: DaskRegression().fit(X, y).coef_,
    }
    return Race(lambda: ds.fit(X, y).coef, peers, {"dask lstsq": 3, "dask-ml": 10})


def word_counts(n, p):
    rng = np.random.default_rng(0)
    words = rng.choice(p, n * 20, p=(shares := 1 / np.arange(1, p + 1)) / shares.sum()).astype(np.int32)
    X = scipy.sparse.csr_array((np.ones(len(words)), words, np.arange(n + 1, dtype=np.int32) * 20), shape=(n, p))
    X.sum_duplicates()
    return X, X @ rng.normal(size=p) + rng.normal(size=n)


@race("sparse 300k x 100k word counts, ridge")
def wide_ridge():
    X, y = word_counts(n := 300_000, 100_000)

    def errors(answers):
        exact = Ridge(1.0, solver="sparse_cg", tol=1e-16, max_iter=6000).fit(X, y).coef_
        return "error {:.0e}; theirs {:.0e}".format(*(difference(exact, coef) for coef in answers.values()))

    return Race(
        lambda: ds.fit(X, y, l2=1 / n).coef, {"Ridge": lambda: Ridge(1.0).fit(X, y).coef_}, {"*": 5}, remark=errors
    )


@race("Regressor.fit, sparse 4k x 9k word counts")
def shortest_coefficients():
    X, y = word_counts(4000, 9000)

    def errors(answers):
        exact = LinearRegression(tol=1e-15).fit(X, y).coef_
        gaps = (difference(exact, coef) for coef in answers.values())
        return "error {:.0e}; theirs {:.0e}, or {:.0e} at that tol".format(*gaps)

    peers = {"scikit-learn": lambda: LinearRegression().fit(X, y).coef_}
    peers["scikit-learn at `tol=1e-14`"] = lambda: LinearRegression(tol=1e-14).fit(X, y).coef_
    return Race(lambda: Regressor().fit(X, y).coef_, peers, dict.fromkeys(peers, 1), remark=errors)


@race("fit 200 x 5, 50,000 targets")
def many_targets():
    X, y = problem(200, 5)[0], np.random.default_rng(1).normal(size=(200, 50_000))
    return Race(lambda: ds.fit(X, y).coef, {"Ridge": lambda: Ridge(0).fit(X, y).coef_})


@race("sparse 1M x 300, ridge")
def narrow_sparse():
    X = scipy.sparse.random_array((10**6, 300), density=0.02, format="csr", rng=0)
    y = X @ np.arange(300) + np.random.default_rng(0).normal(size=10**6)
    return Race(lambda: ds.fit(X, y, l2=1e-6).coef, {"Ridge": lambda: Ridge(1.0).fit(X, y).coef_}, tolerance=1e-3)


@race("partial_fit 20 x 50k x 20")
def in_chunks():
    X, y = problem(10**6, 20)

    def feed(model):
        for chunk in zip(np.split(X, 20), np.split(y, 20)):
            model.partial_fit(*chunk)
        return model.coef_

    return Race(lambda: feed(Regressor()), time_in_environment("intelex", prepare_intelex_chunks, X, y, 20))


@race("with_rows 1M x 20", 10**6)
@race("with_rows 100 x 20", 100)
def more_rows(n):
    X, y = problem(1000 + n, 20)
    old, new = (X[:1000], y[:1000]), (X[1000:], y[1000:])
    fit, peers = ds.fit(*old), time_in_environment("intelex", prepare_intelex_update, old, new)
    return Race(lambda: fit.with_rows(*new).coef, peers)
