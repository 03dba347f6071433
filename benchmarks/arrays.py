"""Fits and predictions on arrays and frames of numbers."""

import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds
import torch
from sklearn.linear_model import LinearRegression, Ridge

import downslope as ds
from benchmarks.harness import Race, Timed, problem, race, size, time_in_environment
from benchmarks.outside import prepare_intelex_fit, prepare_intelex_prediction
from downslope.sklearn import Regressor


def with_errors(X, y, **options):
    fit = ds.fit(X, y, **options)
    assert fit.std_errors.size
    return fit.coef


def peers_for(X, y, weights=None, l2=0.0):
    """polars-ds gets its frame ready-made, and without the singularity test that fails it on 50 columns."""
    peers = {"Ridge": lambda: Ridge(l2 * len(y), solver="cholesky").fit(X, y, weights).coef_}
    if weights is None and not l2:
        peers |= time_in_environment("intelex", prepare_intelex_fit, X, y)
    if X.shape[1] <= 100 and y.ndim == 1 and weights is None:  # its weights fail under Polars 2
        frame = pl.DataFrame(np.asarray(X), orient="row")
        names, options = frame.columns, {"target": "y", "add_bias": True, "l2_reg": l2 * len(y), "singular_x_tol": 0.0}
        frame = frame.with_columns(y=np.asarray(y))
        peers["polars-ds"] = lambda: frame.select(pds.lin_reg(*names, **options)).item().to_numpy()[:-1]
    return peers


def plain(n, p, goal):
    X, y = problem(n, p)
    return Race(lambda: with_errors(X, y), peers_for(X, y), {"*": goal}, shape=(n, p) if n * p >= 10**7 else None)


for n, p, goal in [
    *[(10**7, 1, 2), (5 * 10**6, 10, 2), (10**6, 100, 2), (10**5, 1000, 1.25)],
    *[(100, 1, 1), (1000, 5, 1), (10**4, 10, 1), (30_000, 7, 1)],
    *[(10**6, 1, 2), (10**5, 10, 2), (20_000, 50, 2), (10**4, 100, 2), (3 * 10**6, 3, 2), (2 * 10**6, 31, 2)],
    *[(700_000, 77, 2), (300_000, 250, 1), (150, 2, 1), (8000, 12, 1), (200_000, 6, 2)],
]:
    race(f"fit {size(n)} x {p}", n, p, goal)(plain)


@race("fit 10M x 100", 10**7, 100)
@race("fit 50M x 10", 5 * 10**7, 10)
def tenfold(n, p):
    """Only the peer that needs no copy of the data, for which there would be no room."""
    X, y = problem(n, p)
    peers = time_in_environment("intelex", prepare_intelex_fit, X, y, with_memory=True)
    return Race(lambda: with_errors(X, y), peers, {"*": 2}, shape=(n, p), with_memory=True)


def select_coefficients(run, selection):
    return run._replace(answer=run.answer[selection]) if isinstance(run, Timed) else lambda: run()[selection]


def varied(kind, n=10**6, p=20):
    X, y = problem(n, p, seed=1, noise=1e-6 if kind == "R2 near 1" else 1.0)
    rng, options = np.random.default_rng(2), {}
    if kind.startswith("correlation"):
        X = rng.normal(size=(n, 1)) + np.sqrt(1 - float(kind.split()[1])) * X
    elif kind == "dummy trap":
        X[:, -4:] = np.eye(4)[rng.integers(0, 4, n)]
    elif kind == "weights":
        options = {"weights": rng.uniform(0.5, 2, n)}
    elif kind == "ridge":
        options = {"l2": 0.1}
    elif kind == "4 targets":
        y = y[:, None] + rng.normal(size=(n, 4))
    forms = {"Fortran order": np.asfortranarray, "float32": np.float32, "integers": lambda X: (10 * X).astype(int)}
    X = (forms | {"pandas": pd.DataFrame, "Polars": pl.DataFrame}).get(kind, np.asarray)(X)
    y = y.astype(np.float32) if kind == "float32" else y
    compared = slice(-4 if kind == "dummy trap" else None)  # each library spreads the indicators its own way
    at_its_best = np.ascontiguousarray(X, y.dtype)
    peers = {name: select_coefficients(run, compared) for name, run in peers_for(at_its_best, y, **options).items()}
    return Race(lambda: with_errors(X, y, **options)[compared], peers, {"*": 2}, 1e-3 if kind == "float32" else 1e-6)


for kind in (
    "Fortran order",
    "float32",
    "integers",
    "pandas",
    "Polars",
    "weights",
    "ridge",
    "4 targets",
    "correlation 0.999",
    "correlation 0.999999",
    "R2 near 1",
    "dummy trap",
):
    race(f"fit 1M x 20, {kind}", kind)(varied)


@race("fit 900k x 16, twins 1e-7 apart", 1e-7)
@race("fit 900k x 16, twins 1e-4 apart", 1e-4)
def twins(gap):
    X, y = problem(900_000, 16)
    y -= X[:, 5]
    X[:, 5] = X[:, 2] + gap * X[:, 5]
    return Race(lambda: with_errors(X, y), peers_for(X, y), {"*": 0.7}, may_differ=True)


@race("fit 300 x 6,000, ridge")
def wide():
    X, y = problem(300, 6000)
    return Race(lambda: ds.fit(X, y, l2=0.1).coef, peers_for(X, y, l2=0.1), {"*": 1.2})


@race("Regressor.fit 80k x 700, float32", 80_000, 700, 1.1, np.float32)
@race("Regressor.fit 90k x 1,100", 90_000, 1100, 2)
@race("Regressor.fit 1M x 20", 10**6, 20, 2)
@race("Regressor.fit 1k x 5", 1000, 5, 1)
def estimator(n, p, goal, dtype=np.float64):
    X, y = (values.astype(dtype, copy=False) for values in problem(n, p))
    peers = {name: run for name, run in peers_for(X, y).items() if name != "polars-ds"}
    return Race(lambda: Regressor().fit(X, y).coef_, peers, {"*": goal}, 1e-10 if dtype == np.float64 else 1e-3)


@race("predict 2M x 20", 2 * 10**6, 20)
@race("predict 100 x 3", 100, 3)
def predictions(n, p):
    X, y = problem(n, p)
    fit, model = ds.fit(X, y), LinearRegression().fit(X, y)
    peers = time_in_environment("intelex", prepare_intelex_prediction, X, y, "predict")
    return Race(lambda: fit.predict(X), {"scikit-learn": lambda: model.predict(X)} | peers)


@race("residuals 2M x 20")
def residuals():
    X, y = problem(2 * 10**6, 20)
    fit, peers = ds.fit(X, y), time_in_environment("intelex", prepare_intelex_prediction, X, y, "residuals")
    return Race(lambda: fit.residuals(X, y), peers)


@race("evaluate 2M x 20")
def scores():
    X, y = problem(2 * 10**6, 20)
    fit, peers = ds.fit(X, y), time_in_environment("intelex", prepare_intelex_prediction, X, y, "evaluate")
    return Race(lambda: ((found := fit.evaluate(X, y)).r2, found.mae), peers)


if torch.cuda.is_available():

    @race("fit 20M x 100, CUDA tensor")
    def on_the_gpu():
        X = torch.randn(20_000_000, 100, dtype=torch.float64, device="cuda")
        y = X.sum(dim=1) + torch.randn_like(X[:, 0])
        peers = {"torch.linalg.lstsq": lambda: torch.linalg.lstsq(X, y[:, None]).solution.cpu().numpy()}
        return Race(lambda: with_errors(X, y, intercept=False), peers, {"*": 2})
