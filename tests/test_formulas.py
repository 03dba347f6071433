import datetime
import re
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from formulaic import model_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import FLATS, assert_close

import downslope as ds
from downslope.fitting import dataset_for
from downslope.linalg.matrices import as_ndarray
from downslope.spec import Spec

VARIABLES = ["x", "z", "g", "h", "C(k)", "np.log(z)", "I(x ** 2)", "poly(z, 2)", "poly(x, 2, raw=True)", "scale(x)"]
TERMS = st.recursive(
    st.sampled_from(VARIABLES),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+:*"), inner)
        | st.builds("{} {} {}".format, inner, st.sampled_from("++::*-"), inner)
    ),
    max_leaves=6,
)


def design(formula, table):
    data = dataset_for(Spec(), formula, table)
    matrix = np.vstack([as_ndarray(block.x) for block in data.rows])
    ones = np.ones((len(matrix), int(data.encoding.allows_intercept)))
    return ["Intercept"] * ones.shape[1] + data.encoding.names, np.hstack([ones, matrix])


def assert_like_formulaic(right, table):
    names, matrix = design(f"y ~ {right}", table)
    expected = model_matrix(f"y ~ {right}", table).rhs
    assert names == list(expected.columns)
    assert_close(matrix, expected, 1e-10, 1e-12)


@settings(max_examples=300)
@given(st.sampled_from(["", "0 + ", "1 + ", "-1 + "]), TERMS)
def test_random_formulas_match_formulaic(survey, start, terms):
    try:
        assert_like_formulaic(start + terms, survey)
    except ds.FormulaError as error:  # formulaic takes x * x for x, which no one means
        name = re.match("(.+) crossed with itself", str(error))[1]
        assert terms.count(name) > 1


@pytest.mark.parametrize(
    "right",
    ["0 + g + h", "x:g", "g:h", "0 + g:h", "g:h:C(k)", "x - 1", ".", ". - g + x:h", "C(site) * g + x:C(site)", "1"],
)
def test_chosen_formulas_match_formulaic(survey, right):
    assert_like_formulaic(right, survey)


def test_column_types_match_formulaic(survey):
    table = survey.assign(flag=survey.x > 0, half=survey.k / 4, digits=survey.k.astype(str))
    table["size"] = pd.Categorical(survey.g.map({"a": "small", "b": "large", "c": "mid"}), ["small", "mid", "large"])
    assert_like_formulaic("flag + C(flag) + C(half) + size + digits", table)


def test_a_wide_category_is_fitted_sparsely():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": rng.integers(0, 150, 3000).astype(str), "t": 1.7e9 + rng.uniform(0, 1e4, 3000)})
    table["y"] = table.t / 1e3 + rng.normal(size=3000)
    fit, dense = ds.fit("y ~ t + C(g)", table, se="hc1"), design("y ~ t + C(g)", table)[1][:, 1:]
    assert dataset_for(Spec(), "y ~ t + C(g)", table).rows.sparse
    assert_close(fit.table()[:, 1:3], ds.fit(dense, table.y, se="hc1").table()[:, 1:3], 1e-9, 1e-12)
    assert_close(fit.predict(table), dense @ fit.coef + fit.intercept)


def test_functions():
    days = [datetime.date(2024, 2, 28), datetime.date(2023, 12, 31)]
    table = pl.DataFrame(
        {"y": [1, 2], "class": pl.Series([50_000, 2], dtype=pl.Int32), "a.b": [0.5, 2], "d": days, "^a$": [3, 4]}
    )
    formula = "y ~ 0 + I(class^2) + I(-a.b^2 + 1) + log1p(a.b) + sin(pi * a.b) + sqrt(abs(-`^a$`)) + I(a.b > 1) + d"
    assert_close(
        design(formula + " + year(d) + month(d) + weekday(d)", table)[1].T,
        [
            [2.5e9, 4],
            [0.75, -3],
            np.log([1.5, 3]),
            [1, 0],
            [3**0.5, 2],
            [0, 1],
            [19781, 19722],
            [2024, 2023],
            [2, 12],
            [3, 7],
        ],
        atol=1e-15,
    )


def test_baselines_and_lower(survey):
    assert ds.fit('y ~ C(g, ref="b") + C(k, ref=10)', survey).names == [
        "C(g, ref='b')[T.a]",
        "C(g, ref='b')[T.c]",
        "C(k, ref=10)[T.4]",
        "C(k, ref=10)[T.6]",
    ]
    shouted = survey.assign(g=np.where(survey.x > 0, survey.g.str.upper(), survey.g))
    assert_close(ds.fit("y ~ lower(g)", shouted).coef, ds.fit("y ~ g", survey).coef)
    assert len(ds.fit("y ~ C(g)", shouted).coef) == 5


def test_the_dot_leaves_out_what_is_no_predictor(survey):
    table = survey[["y", "x", "w", "site"]].assign(**{"Unnamed: 0": range(len(survey)), "nothing": np.nan, "gap": None})
    assert ds.fit("y ~ .", table, weights="w", cluster="site").names == ["x"]
    assert ds.fit("y ~ . - w - site - Z", table.assign(z=np.where(survey.x > 0, 1, np.nan))).n == len(survey)
    with pytest.raises(ds.FormulaError, match="`- id`"):
        ds.fit("y ~ .", survey.assign(id=[f"p{k}" for k in range(len(survey))]))


def test_missing_values_are_counted_by_column(survey):
    table = survey.copy()
    table.loc[:4, "x"], table.loc[3:5, "g"], table.loc[2, "h"] = np.nan, None, "only here"
    fit = ds.fit("y ~ x + g + h", table)
    assert (fit.n, fit.n_dropped) == (234, 6)
    assert "x (5), g (3)" in str(fit)
    assert_close(fit.coef, ds.fit("y ~ x + g + h", survey[6:]).coef)
    assert np.isnan(fit.predict(table)).nonzero()[0].tolist() == list(range(6))
    assert fit.interval(table)["low"].null_count() == np.isnan(fit.residuals(table)).sum() == 6


def test_predictions_use_what_was_learnt(survey):
    fit = ds.fit("log(y) ~ poly(z, 3) + scale(x) * g + C(k)", survey)
    everyone = fit.predict(survey)
    assert_close(np.log(survey.y) - everyone, fit.residuals(survey), 0, 1e-14)
    assert fit.predict(survey.iloc[[7], ::-1].rename(columns=str.upper)).tolist() == [everyone[7]]
    assert_close(fit.predict(survey, scale="response"), np.exp(everyone))
    assert_close(fit.interval(survey, scale="response"), np.exp(fit.interval(survey).to_numpy()))
    assert "log scale" in str(fit)
    assert fit.predict(survey[:0]).shape == (0,)
    with pytest.raises(ds.DataError, match="Row 2: g has the level 'new'"):
        fit.predict(survey.assign(g=np.where(survey.index == 2, "new", survey.g)))
    with pytest.raises(ds.DataError, match="no column 'k'"):
        fit.predict(survey.drop(columns="k"))
    assert "g[T.new]" in fit.with_rows(survey.assign(g="new")).names


def test_frames_as_x_match_by_name(survey):
    fit = ds.fit(survey[["x", "z"]], survey.y)
    assert fit.names == ["x", "z"]
    assert fit.predict({"z": [2.0], "x": [1.0]}) == fit.predict(pd.DataFrame({"x": [1.0], "z": [2.0]}))
    numbered = pd.DataFrame(survey[["x", "z"]].to_numpy())
    assert_close(ds.fit(numbered, survey.y).predict(numbered[[1, 0]]), fit.predict(survey))
    assert np.array_equal(fit.predict(survey[["z", "g", "x"]]), fit.predict(survey[["x", "z"]]))


def test_several_responses(survey):
    assert_close(ds.fit("y + log(z) ~ x + g", survey).coef[1], ds.fit("log(z) ~ x + g", survey).coef)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("price ~ aera", "Did you mean 'area'"),
        ("price ~ . - aera", "Did you mean 'area'"),
        ("price ~ area^2", r"I\(x\^2\)"),
        ("price ~ area / rooms", "ratio"),
        ("price ~  + rooms", "single quotes"),
        ("price ~ log() + rooms", "single quotes"),
        (" ~ rooms", "single quotes"),
        ("price ~ floor area", "backticks"),
        ("price area", "one ~"),
        ("price ~ price", "both sides"),
        ("price ~ lg(area)", r"Did you mean log\("),
        ("price ~ factor(rooms)", r"C\(\)"),
        ("price ~ C(district, ref='Moon')", "no level 'Moon'"),
        ("price ~ poly(rooms, 9)", "10 different values"),
        ("price ~ I(__import__('os').system('ls'))", "cannot be used"),
        ("price ~ eval(area)", "no function"),
        ("price ~ I([area for area in rooms])", "cannot be used"),
        ("C(price) ~ area", "left side"),
    ],
)
def test_formula_errors(formula, message):
    with pytest.raises(ds.FormulaError, match=message):
        ds.fit(formula, FLATS)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("price ~ log(rooms - 1)", r"line 2: log\(rooms - 1\) has no finite value where rooms = 1"),
        ("price ~ log(district)", "'Harbour' is not a number"),
        ("district ~ area", "'Harbour' is not a number"),
        ("price ~ year(area)", "not a date"),
    ],
)
def test_columns_that_do_not_suit_the_formula(formula, message):
    with pytest.raises(ds.DataError, match=message):
        ds.fit(formula, FLATS)


@pytest.mark.parametrize(
    "right",
    [
        "area + " * 20_000 + "rooms",
        "(" * 5000 + "area" + ")" * 5000,
        "I(" * 5000 + "area" + ")" * 5000,
        "I(" + "-" * 50_000 + "area)",
        "I(" + "area+" * 9000 + "1)",
        " * ".join(f"I(area + {k})" for k in range(40)),
        "C(area):C(price):C(sold)",
        "poly(area, 1000000)",
    ],
    ids=range(8),
)
def test_limits_are_refused_quickly(right):
    start = time.process_time()
    with pytest.raises(ds.FormulaError):
        ds.fit(f"rooms ~ {right}".replace("+ rooms", "+ sold"), FLATS)
    assert time.process_time() - start < 10


WORDS = [*"+-*:^/~(),.=`'\"019 \\\n[]<!é", "**", "1e999", "_0", "True", "ref=", "raw=", *VARIABLES, "y", "pi"]
WORDS += [
    f"{name}(" for name in ("C", "I", "log", "poly", "scale", "lower", "year", "np.exp", "bs", "ns", "cut", "diff")
]
WORDS += ["&", "|", "==", "'a'", "[0, 9]", "knots=", "by=", "inf", ", 4)"]


@settings(max_examples=1500)
@given(
    st.sampled_from(["", "y ~ ", "y ~ I(", "y ~ C(g,"]),
    st.lists(st.sampled_from(WORDS), max_size=7) | st.text(),
    st.booleans(),
)
def test_junk_formulas_raise_only_our_errors(survey, start, words, close):
    try:
        fit = ds.fit(start + "".join(words) + ")" * close, survey[:40])
    except ds.DownslopeError as error:
        assert str(error)
    else:
        assert fit.n == 40
