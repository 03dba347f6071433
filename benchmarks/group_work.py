"""The data of the races by group and on windows. It imports nothing of ours."""

import numpy as np
import polars as pl


def names_of(p):
    return [f"x{k}" for k in range(p)]


def grouped_frame(n, p, count, kind):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(p, n)), rng.integers(0, count, n)
    y = rng.normal(size=p) @ X + 2 + rng.normal(size=n) * (1e-3 if kind == "exact" else 1)
    frame = pl.DataFrame(dict(zip(names_of(p), X)) | {"y": y, "g": groups})
    return frame.sort("g") if kind == "sorted" else frame


def last_coefficients(table):
    last = table["coef"][-1]
    return np.array(list(last.values() if isinstance(last, dict) else last))
