"""Tables with time stamps, constant stretches and a vast value, for groups and windows."""

import numpy as np
import polars as pl
import pytest

FORMULAS = ["y ~ a", "y ~ a + t + c", "y ~ c + g + t", "y ~ a + g", "y ~ g + c - 1", "y ~ t + a - 1"]


def awkward_table(seed, n, formula=""):
    """A vast x that is alone in its level has a condition number of 1e24, so beside levels it is y that is vast."""
    rng = np.random.default_rng(seed)
    a, t = rng.normal(size=n), 1.7e9 + np.cumsum(rng.integers(1, 90, n)).astype(float)
    c, g = np.repeat(rng.choice([0.0, 0.1, 7.3], n), 25)[:n], rng.choice(["p", "q", "r"], n)
    g[:3] = "p", "q", "r"
    y = 3 + a + (t - t[0]) / 500 + c + rng.normal(size=n) * rng.choice([1, 1e-4])
    [y if "g" in formula else a, y, np.empty(n)][seed % 3][rng.integers(n)] = 1e12
    return pl.DataFrame({"a": a, "t": t, "c": c, "g": g, "y": y, "w": 10 ** rng.uniform(-2, 2, n)})


def assert_same_terms(estimates, errors, fit):
    """To 1e-9, of an estimate or of its standard error; where there is none, of what it would take to move y."""
    estimates, errors, table = np.array(estimates, float), np.array(errors, float), fit.table()
    expected, their_errors = table["estimate"].to_numpy(), table["std_error"].to_numpy()
    assert np.isnan(estimates).tolist() == np.isnan(expected).tolist()
    scale = (
        np.fmax(np.abs(expected), their_errors)
        if fit.df_resid
        else np.abs(expected) + 1e-3 * np.nanmax(np.abs(expected))
    )
    assert not (np.abs(estimates - expected) > 1e-9 * scale).any()
    assert errors == pytest.approx(their_errors, rel=1e-9, abs=0, nan_ok=True)
