"""Baselines that run in an environment of their own. This module must run on Python 3.12 without downslope.

Each `prepare_` function takes the benchmark's own data, converts it to the baseline's best input, and returns the
call to time and a function from that call's result to the numbers to compare. See `harness.time_in_environment`.
"""

import os
from copy import deepcopy

import numpy as np

from benchmarks.lasso_work import objectives

WAGES = "y ~ educ * exper + I(exper ** 2) + region * sex"


def get_coefficients(model):
    return model.coef_


def prepare_intelex_fit(X, y):
    from sklearnex.linear_model import LinearRegression

    return lambda: LinearRegression().fit(X, y), get_coefficients


def prepare_intelex_prediction(X, y, kind):
    from sklearn.metrics import mean_absolute_error, r2_score
    from sklearnex.linear_model import LinearRegression

    model = LinearRegression().fit(X, y)

    def compute_scores():
        predicted = model.predict(X)
        return r2_score(y, predicted), mean_absolute_error(y, predicted)

    calls = {"predict": lambda: model.predict(X), "residuals": lambda: y - model.predict(X), "evaluate": compute_scores}
    return calls[kind], np.asarray


def prepare_intelex_chunks(X, y, chunk_count):
    from sklearnex.linear_model import IncrementalLinearRegression

    def fit_chunks():
        model = IncrementalLinearRegression()
        for chunk in zip(np.split(X, chunk_count), np.split(y, chunk_count)):
            model.partial_fit(*chunk)
        return model.coef_

    return fit_chunks, np.asarray


def prepare_intelex_update(old, new):
    from sklearnex.linear_model import IncrementalLinearRegression

    model = IncrementalLinearRegression().partial_fit(*old)
    copies = [deepcopy(model) for _ in range(1000)]  # it changes in place, and copying it is not timed
    return lambda: copies.pop().partial_fit(*new).coef_, np.asarray


def prepare_marginaleffects(columns, kind):
    import marginaleffects
    import pandas as pd
    import polars as pl
    import statsmodels.formula.api as smf

    fit = smf.ols(WAGES, pd.DataFrame(columns).astype({"region": "category", "sex": "category"})).fit()

    def compute_means():
        grid = marginaleffects.datagrid(model=fit, grid_type="balanced")
        return marginaleffects.avg_predictions(fit, newdata=grid, by="region").sort(pl.col("region").cast(pl.String))

    call = compute_means if kind == "means" else lambda: marginaleffects.avg_slopes(fit, variables="exper")
    return call, lambda result: result.select("estimate", "std_error").to_numpy()


def prepare_adelie(X, y, kind, penalties):
    import adelie

    settings = {"n_threads": os.cpu_count(), "early_exit": False}
    wrap_matrix = adelie.matrix.dense if isinstance(X, np.ndarray) else adelie.matrix.sparse
    matrix = wrap_matrix(X, method="naive", n_threads=os.cpu_count())
    if kind == "choice":
        settings |= {"n_folds": 5, "lmda_path_size": len(penalties), "min_ratio": penalties[-1] / penalties[0]}
        return (
            lambda: adelie.cv_grpnet(matrix, adelie.glm.gaussian(y), seed=0, **settings),
            lambda result: [2 * result.lmdas[result.best_idx]],
        )
    settings |= {"lmda_path": penalties / 2, "progress_bar": False}
    return (
        lambda: adelie.grpnet(matrix, adelie.glm.gaussian(y), **settings),
        lambda fit: objectives(X, y, penalties, fit.betas).tolist(),
    )


def prepare_polars_ols(columns, names, window):
    """By the groups in `g` if `window` is None."""
    import polars as pl
    import polars_ols  # noqa: F401  (it adds `least_squares` to expressions)

    from benchmarks.group_work import last_coefficients

    frame, target, width = pl.DataFrame(columns), pl.col("y").least_squares, len(names)
    if frame["g"].is_sorted():
        frame = frame.set_sorted("g")
    options = {"add_intercept": True, "mode": "coefficients"}
    if window is None:
        fits = target.ols(*names, solve_method="chol", **options).alias("coef")
        return lambda: frame.group_by("g").agg(fits), lambda result: last_coefficients(result.sort("g"))[:width]
    fits = target.rolling_ols(*names, window_size=window, min_periods=min(window, 250), **options).alias("coef")
    return lambda: frame.select(fits), lambda result: last_coefficients(result)[:width]
