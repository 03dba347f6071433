import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracles import FLATS, planted

import downslope as ds

X, y = planted(20, 3)


@pytest.mark.parametrize("n", [20, 200_000])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"l2": "auto"}, {"holdout": 0.5}, {"solver": ds.Descent()}])
def test_non_finite_cells_are_located(n, bad, options):
    X, y = planted(n, 3)
    for row in (n - 3, n - 4):
        spoilt = X.copy()
        spoilt[row, 2] = bad
        with pytest.raises(ds.DataError, match=f"Column 2 of X .* row {row}"):
            ds.fit(spoilt, y, **options)
    with pytest.raises(ds.DataError, match=f"Column 'c' of X .* row {row}"):
        ds.fit(pd.DataFrame(spoilt, columns=list("abc")), y, **options)
    with pytest.raises(ds.DataError, match=f"Column 2 of X .* row {row}"):
        ds.fit(scipy.sparse.csr_array(spoilt), y, **options)
    with pytest.raises(ds.DataError, match="y .* row 7"):
        ds.fit(X, np.where(np.arange(n) == 7, bad, y), **options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, y[:-1]), {}, "20 rows but y has 19"),
        ((X[:0], y[:0]), {}, "no rows"),
        ((X[None], y), {}, "dimensions"),
        ((3.0, 4.0), {}, "dimensions"),
        ((X,), {}, "y is missing"),
        (([[1, 2], [3]], [1, 2]), {}, "same number in each row"),
        (([["a"], ["b"]], [1, 2]), {}, "row 0, column 0 is 'a'"),
        ((X + 1j, y), {}, "complex"),
        ((np.ma.masked_greater(X, 1), y), {}, "NaN"),
        ((pd.DataFrame({"g": ["a", "b"]}), [1, 2]), {}, "'g'.*formula"),
        ((pd.DataFrame(X).sort_values(0), pd.Series(y)), {}, "different orders"),
        ((pd.DataFrame(X, columns=list("aab")), y), {}, "two columns named 'a'"),
        ((X[:, :0], y), {"intercept": False}, "nothing to fit"),
        ((X, y), {"weights": -np.arange(20)}, "negative, but row 1"),
        ((X, y), {"weights": np.zeros(20)}, "all zero"),
        ((X, y), {"weights": [np.nan] * 20}, "finite"),
        ((X, y), {"weights": np.ones(5)}, "one number a row"),
        ((X, y), {"weights": "w"}, "needs a formula"),
        ((X, y), {"l2": -1}, "l2"),
        ((X, y), {"l2": np.nan}, "l2"),
        ((X, y), {"l2": "best"}, "auto"),
        ((X, y), {"intercept": "no"}, "True or False"),
        ((X, y), {"solver": "sgd"}, "Descent"),
        ((X, y), {"se": "robust"}, "hc3"),
        ((X, y), {"se": "hc3", "l2": 1}, "penalty"),
        ((X, y), {"cluster": np.arange(20), "l2": 1}, "penalty"),
        ((X, y), {"cluster": np.arange(20), "se": "hac"}, "cluster"),
        ((X, y), {"cluster": np.zeros(20)}, "two clusters"),
        ((X, y), {"cluster": [None, *range(19)]}, "row 0"),
        ((X, y), {"lags": 2}, "hac"),
        ((X, y), {"se": "hac", "lags": 20}, "fewer than"),
        ((X, y), {"holdout": 1.0}, "holdout"),
        ((X, y), {"holdout": 0.001, "split": "last"}, "0 to score"),
        ((X, y), {"split": "last"}, "holdout"),
        ((X, y), {"seed": -1}, "seed"),
        (("price ~ area", "nowhere.csv"), {}, "no file nowhere.csv"),
        (("price ~ area", X), {}, "named columns"),
        (("price ~ area", FLATS), {"weights": np.ones(41)}, "41 values"),
        (("price ~ area", FLATS), {"weights": "wt"}, "no column 'wt'"),
        ((FLATS, "price ~ area"), {}, "fit\\(X, y\\)"),
    ],
)
def test_fit_refuses(arguments, options, message):
    with pytest.raises(ds.DataError, match=message):
        ds.fit(*arguments, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": 0}, "learning_rate"),
        ({"learning_rate": "fast"}, "learning_rate"),
        ({"epochs": 2.5}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"tol": -1}, "tol"),
        ({"tol": 0}, "epochs or patience"),
        ({"reduction": "max"}, "reduction"),
        ({"engine": "jax", "learning_rate": 1}, "engine"),
        ({"engine": "torch"}, "need a learning_rate"),
        ({"device": "tpu", "learning_rate": 1}, "device"),
        ({"device": "cuda", "learning_rate": 1}, "CUDA"),
        ({"batch_size": 4, "learning_rate": 0.1}, "never settle"),
    ],
)
def test_descent_refuses(settings, message):
    with pytest.raises(ds.DataError, match=message):
        ds.Descent(**settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": 0.2}, "holdout"),
        ({"se": "hc1"}, "robust"),
        ({"l2": "auto"}, "auto"),
        ({"solver": ds.Descent(learning_rate=0.1, epochs=2)}, "learning_rate"),
        ({"weights": np.ones(20)}, "weights"),
    ],
)
def test_with_rows_refuses(options, message):
    with pytest.raises(ds.DataError, match=message):
        ds.fit(X, y, **options).with_rows(X, y)


def test_a_model_refuses_other_shapes():
    fit = ds.fit(X, y)
    with pytest.raises(ds.DataError, match="3 columns but X has 1. For one row"):
        fit.predict(X[0])
    with pytest.raises(ds.DataError, match="infinity in row 0"):
        fit.predict([[1, np.inf, 1]])
    with pytest.raises(ds.DataError, match="X, y"):
        fit.evaluate(X)
    with pytest.raises(ds.DataError, match="NaN"):
        fit.residuals(X, y * np.nan)
    with pytest.raises(ds.DataError, match="finite"):
        ds.Model([np.nan])


def test_too_large_a_dense_fit_is_refused_before_any_work():
    with pytest.raises(ds.DataError, match="at most 10,000"):
        ds.fit(np.broadcast_to(1.0, (20_000, 20_000)), np.ones(20_000))
