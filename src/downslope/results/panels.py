"""The tables of a fit with absorbed effects or instruments."""

import numpy as np
import polars as pl

from downslope.design.formula_encoding import FormulaEncoding
from downslope.errors import DataError
from downslope.estimators.estimate import required
from downslope.inference.covariance import f_tail
from downslope.results.fitted import Fitted
from downslope.results.tables import as_frame


def effects_table(fitted: Fitted) -> pl.DataFrame:
    effects, encoding = fitted.estimate.line.effects, fitted.encoding
    if effects is None or not isinstance(encoding, FormulaEncoding):
        raise DataError("This fit has no absorbed effects. Name the factors after a |, as in y ~ x | firm + year.")
    places = np.flatnonzero(effects.rows)
    labels = {
        "factor": pl.Series(encoding.roles().absorbed).gather(np.searchsorted(effects.edges, places, "right") - 1),
        "level": pl.concat([index.texts() for index in encoding.design.indexes]).gather(places),
        "n": effects.rows[places],
    }
    return as_frame(encoding, labels, {"effect": effects.values[places]}).select(pl.exclude("n"), "n")


def instrument_table(fitted: Fitted) -> pl.DataFrame:
    from scipy.special import chdtrc

    statistics, df = required(fitted.estimate.instrument_tests, "instrument tests")
    names = [*(f"First stage: {name}" for name in fitted.encoding.roles().instrumented), "Wu-Hausman", "Sargan"]
    p = np.vstack([f_tail(statistics[:-1], df[:-1, :1], df[:-1, 1:]), chdtrc(df[-1, 0], statistics[-1])])
    frame = as_frame(fitted.encoding, {"test": names, "df": df[:, 0]}, {"statistic": statistics, "p_value": p})
    return frame.select(pl.exclude("df", "p_value"), "df", "p_value")
