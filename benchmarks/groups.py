"""Fits by group and on windows, with standard errors, which the peers do not compute; and a model at work."""

import numpy as np
import polars_ds as pds

import downslope as ds
from benchmarks.group_work import grouped_frame, last_coefficients, names_of
from benchmarks.harness import Race, in_r, race, time_in_environment
from benchmarks.outside import prepare_polars_ols

RECORD = """
data <- data.frame(y, a, b, g = factor(letters[g + 1]))
fit <- lm(y ~ a + b + g, data)
new <- data.frame(a = 0.5, b = 1.5, g = "c")
run <- function() predict(fit, new)
answer <- function(found) found
"""


def time_polars_ols(frame, names, window):
    columns = {column.name: column.to_numpy() for column in frame}
    return time_in_environment("polars-ols", prepare_polars_ols, columns, names, window)


@race("groups, 5M x 10 in 500, R2 near 1", 5 * 10**6, 10, 500, "exact", 1)
@race("groups, 5M x 10 in 500, sorted", 5 * 10**6, 10, 500, "sorted", 1.5)
@race("groups, 5M x 10 in 500", 5 * 10**6, 10, 500, "shuffled", 1.5)
@race("groups, 5M x 3 in 100k", 5 * 10**6, 3, 100_000, "shuffled", 4)
@race("groups, 2k x 3 in 20", 2000, 3, 20, "shuffled", 1)
def groups(n, p, count, kind, goal):
    frame, names = grouped_frame(n, p, count, kind), names_of(p)

    def ours():
        table = ds.fit_by(f"y ~ {' + '.join(names)}", frame, by="g").table()
        return table["estimate"].tail(p).to_numpy()

    def by_polars_ds():
        found = frame.group_by("g").agg(
            pds.lin_reg(*names, target="y", add_bias=True, singular_x_tol=0.0).alias("coef")
        )
        return last_coefficients(found.sort("g"))[:p]

    peers = {"polars-ds": by_polars_ds} | time_polars_ols(frame, names, None)
    return Race(ours, peers, {"*": goal})


@race("windows, expanding, 1M x 10", 10**6, 10, None, 1)
@race("windows of 250, 1M x 10", 10**6, 10, 250, 3)
@race("windows of 250, 1M x 3", 10**6, 3, 250, 3)
@race("windows of 60, 2k x 3", 2000, 3, 60, 1)
def windows(n, p, window, goal):
    frame, names = grouped_frame(n, p, 1, "sorted"), names_of(p)

    def by_polars_ds():
        if window is None:
            fits = pds.recursive_lin_reg(*names, target="y", start_with=50, add_bias=True)
        else:
            fits = pds.rolling_lin_reg(*names, target="y", window_size=window, add_bias=True)
        return frame.select(fits.struct.field("coeffs")).item(-1, 0).to_numpy()[:p]

    peers = {"polars-ds": by_polars_ds} | time_polars_ols(frame, names, window or n)
    return Race(lambda: ds.rolling(f"y ~ {' + '.join(names)}", frame, window)[names].row(-1), peers, {"*": goal}, 1e-5)


@race("predict one record by formula")
def record():
    rng = np.random.default_rng(0)
    a, b, y, g = *rng.normal(size=(3, 1000)), rng.integers(0, 5, 1000)
    table = {"y": y, "a": a, "b": b, "g": np.array(list("abcde"))[g]}
    fit, peers = ds.fit("y ~ a + b + g", table), in_r("stats", RECORD, y=y, a=a, b=b, g=g)
    peers = peers or {"a one-row table": lambda: fit.predict({"a": [0.5], "b": [1.5], "g": ["c"]})}
    return Race(lambda: fit.predict({"a": 0.5, "b": 1.5, "g": "c"}), peers, {"*": 4})
