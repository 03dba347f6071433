"""Crossing, nesting, comparisons, splines, bins, date parts, lags and the pandas index."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, assert_like_r, parameters, r_answers
from scipy.interpolate import BSpline, CubicSpline
from test_formulas import assert_like_formulaic, design

import downslope as ds
from downslope.linalg import ranks
from downslope.linalg.parts import Parts


@pytest.fixture(scope="module")
def series():
    rng, n = np.random.default_rng(1), 400
    table = pd.DataFrame(
        {"x": rng.lognormal(size=n), "y": rng.normal(size=n).cumsum(), "g": rng.choice(list("abc"), n)}
    )
    table["firm"], table["day"] = rng.integers(0, 30, n), pd.date_range("2023-11-30", periods=n, freq="7h")
    table.loc[[5, 90, 91], "x"], table.loc[17, "g"] = np.nan, None
    return table


@pytest.fixture
def doors(series, tmp_path, monkeypatch):
    """The same rows, in pieces of several sizes."""
    import dask.dataframe as dd

    monkeypatch.setattr("downslope.tables.table.SAMPLE_ROWS", 23)
    monkeypatch.setattr("downslope.tables.table.BATCH_ROWS", 23)
    monkeypatch.setattr("downslope.linalg.ranks.KEPT_VALUES", 64)
    for k, start in enumerate(range(0, len(series), 57)):
        series[start : start + 57].to_csv(tmp_path / f"part{k}.csv", index=False)
    series.to_parquet(tmp_path / "all.parquet")
    return [
        series,
        tmp_path / "part*.csv",
        tmp_path / "all.parquet",
        pl.from_pandas(series).lazy(),
        dd.from_pandas(series, 5),
    ]


@pytest.mark.parametrize("read", [lambda path: path, pd.read_csv], ids=["file", "pandas"])
@pytest.mark.parametrize("answer", r_answers("formulas"))
def test_like_r(answer, read):
    assert_like_r(answer, read)


@pytest.mark.parametrize(
    "right",
    [
        "(x + z + g)**2",
        "(x + g + h + C(k))**3",
        "g / x",
        "g / h / z",
        "(g + h) / x",
        "g / (x + z)",
        "x * g / h",
        "z + (g + x:h)**2",
    ],
)
def test_crossing_and_nesting_match_formulaic(survey, right):
    assert_like_formulaic(right, survey)
    assert design(f"y ~ {right.replace('**', '^')}", survey)[0] == design(f"y ~ {right}", survey)[0]


def test_comparisons(series):
    table = series.dropna().assign(other=lambda t: t.g.shift(fill_value="a"), flag=lambda t: t.y > 0)
    conditions = {
        'g == "a"': table.g == "a",
        "'b' != g & x > 1 | ~flag": ((table.g != "b") & (table.x > 1)) | ~table.flag,
        '!(g == "c") && (x < 1 || y < 0)': (table.g != "c") & ((table.x < 1) | (table.y < 0)),
        'day >= "2024-01-05"': table.day >= "2024-01-05",
        '"5 Jan 2024 14:00" > day': table.day < "2024-01-05 14:00",
        'day == "2023-11-30 07:00"': table.day == "2023-11-30 07:00",
        "g == other": table.g == table.other,
        '(g == "a") * x': (table.g == "a") * table.x,
    }
    for condition, expected in conditions.items():
        names, matrix = design(f"y ~ I({condition})", table)
        assert_close(matrix[:, 1], expected)
        assert design(f"y ~ {names[1]}", table)[0] == names
    zoned = table.assign(day=table.day.dt.tz_localize("Asia/Tokyo"))
    assert_close(design('y ~ I(day >= "2024-01-05")', zoned)[1][:, 1], conditions['day >= "2024-01-05"'])


def test_a_condition_can_hold_without_one_of_its_columns():
    table = pd.DataFrame(
        {"g": [None, None, "a", "a", "b", "a", "b"], "x": [0, 2, np.nan, 2, np.nan, 0, 3], "y": range(7)}
    )
    fit = ds.fit("y ~ I(g == 'a' & x > 1)", table)
    assert (fit.n, "in g (1), x (1)" in str(fit)) == (5, True)
    assert_close(fit.predict(table), [3.75, np.nan, np.nan, 3, 3.75, 3.75, 3.75])
    assert ds.fit("y ~ I(g == 'a' & x > 1) + x", table).n == 4
    assert_close(fit.means("g", table)["estimate"], [3, 3.75])
    assert all(ds.plot.line(fit, table, x=x).axes[0].lines for x in "gx")
    with pytest.raises(ds.DataError, match="no finite value"):
        ds.fit("y ~ I(log(x - 1) > 0)", table)


def test_date_parts_and_bins(series):
    table = series.dropna()
    found = design("y ~ 0 + hour(day) + quarter(day) + dayofyear(day) + day(day)", table)[1]
    assert_close(found.T, [table.day.dt.hour, table.day.dt.quarter, table.day.dt.day_of_year, table.day.dt.day])
    assert_close(design("y ~ hour(d)", {"y": [1], "d": [datetime.date(2024, 1, 1)]})[1], [[1, 0]])
    names, found = design("y ~ 0 + cut(firm, [0, 5, 10, 100, inf])", table)
    assert [name.partition("])")[2] for name in names] == ["[[0, 5]]", "[(5, 10]]", "[(10, 100]]"]
    assert_close(found, pd.get_dummies(pd.cut(table.firm, [0, 5, 10, 100], include_lowest=True)))
    found = design(
        'y ~ C(cut(day, ["2023-01-01", "2024-01-05", "2025-01-01"]), ref="(2024-01-05, 2025-01-01]")', table
    )[1]
    assert_close(found[:, 1], table.day <= "2024-01-05")


@pytest.mark.parametrize(("call", "degree"), [("bs(x, 3)", 3), ("bs(x, df=7)", 3), ("bs(x, 4, degree=1)", 1)])
def test_b_splines_have_knots_at_quantiles(series, call, degree):
    table = series.dropna()
    found = design(f"y ~ {call}", table)[1][:, 1:]
    knots = np.quantile(table.x, np.linspace(0, 1, found.shape[1] - degree + 2))
    assert_close(
        found, BSpline.design_matrix(table.x, np.pad(knots, degree, "edge"), degree).toarray()[:, 1:], 0, 1e-12
    )


@pytest.mark.parametrize("n", [50, 140_000])
@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1.7e9, 1e3)])
def test_a_natural_spline_recovers_one_and_is_straight_beyond(n, origin, unit):
    x = np.random.default_rng(0).lognormal(size=n)
    knots = np.quantile(x, [0, 0.25, 0.5, 0.75, 1])
    curve = CubicSpline(knots, [1, -2, 3, 0, 5], bc_type="natural")
    fit = ds.fit("y ~ ns(x, 4)", {"x": origin + unit * x, "y": curve(x)})
    new = np.array([knots[0] - 2, *np.linspace(knots[0], knots[-1], 9), knots[-1] + 3])
    ends = new.clip(knots[0], knots[-1])
    assert_close(fit.predict({"x": origin + unit * new}), curve(ends) + (new - ends) * curve(ends, 1), 1e-7, 1e-7)
    given_knots = ds.fit(f"y ~ ns(x, knots={knots[1:-1].tolist()})", {"x": x, "y": curve(x)})
    assert_close(given_knots.coef, fit.coef, 1e-7)


def test_a_spline_of_a_column_with_many_zeros():
    x = np.append(np.zeros(60), np.arange(1.0, 61))
    fit = ds.fit("y ~ ns(x, 3)", {"x": x, "y": np.sqrt(x)})
    assert (fit.aliased, fit.r2 > 0.99) == ([], True)


@given(
    st.integers(0, 10**6),
    st.sampled_from(["normal", "ties", "sorted", "waves"]),
    st.integers(1, 3000),
    st.integers(40, 500),
)
def test_quantiles_are_exact_however_the_values_are_cut(seed, kind, n, piece):
    rng = np.random.default_rng(seed)
    values = {"ties": rng.poisson(0.7, n) * 1.0, "waves": np.arange(n) % 16 + rng.random(n)}.get(
        kind, rng.normal(size=n)
    )
    values, shares = np.sort(values) if kind == "sorted" else values, np.linspace(0, 1, rng.integers(2, 7))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "KEPT_VALUES", 256)
        found = ranks.quantiles(Parts(lambda: np.split(values, range(piece, n, piece))), np.asarray, shares)
    assert_close(found, np.quantile(values, shares), 0, 1e-13)


LAGS = {
    "y ~ lag(y) + lag(x, 3)": lambda t: (t.y, t.y.shift(), t.x.shift(3)),
    "diff(y) ~ diff(log(x), k=2) + lag(diff(y))": lambda t: (t.y.diff(), np.log(t.x).diff(2), t.y.diff().shift()),
    "y ~ lag(x, by=firm) + diff(x, 2, by=g)": lambda t: (t.y, t.groupby("firm").x.shift(), t.groupby("g").x.diff(2)),
    "y ~ lag(lag(x, by=firm)) + I(lag(g) == 'a')": lambda t: (
        t.y,
        t.groupby("firm").x.shift().shift(),
        (t.g.shift() == "a").astype(float).where(t.g.shift().notna()),
    ),
    "y ~ lag(g)": lambda t: (t.y, *((t.g.shift() == v).astype(float).where(t.g.shift().notna()) for v in "bc")),
}


@pytest.mark.parametrize("formula", LAGS)
def test_lags_match_pandas_through_every_door(series, doors, formula, tmp_path):
    columns = pd.concat(LAGS[formula](series), axis=1, ignore_index=True)
    complete = columns.dropna().to_numpy()
    expected = ds.fit(complete[:, 1:], complete[:, 0])
    for door in doors:
        fit = ds.fit(formula, door)
        assert (fit.n, fit.n_dropped) == (len(complete), len(series) - len(complete))
        assert_close(parameters(fit), parameters(expected))
        fit.save(tmp_path / "model.json")
        assert_close(ds.load(tmp_path / "model.json").predict(door), expected.predict(columns.to_numpy()[:, 1:]))
    with pytest.raises(ds.DataError, match="lag or diff"):
        fit.with_rows(series)


def test_knots_and_lags_survive_chunks_saving_and_the_shell(series, doors, shell, tmp_path):
    formula = "y ~ ns(x, 4) + bs(lag(x), 5):I(g == 'a') + cut(firm, [0, 9, 29])"
    fits = [ds.fit(formula, door) for door in doors]
    for fit in fits[1:]:
        assert_close(fit.coef, fits[0].coef, 1e-9)
    shell("fit", "part*.csv", formula, "--save", "model.json")
    shell("predict", "model.json", "part*.csv", "-o", "out.parquet")
    assert_close(pl.read_parquet(tmp_path / "out.parquet")["prediction"].to_numpy(), fits[0].predict(series), 1e-9)
    assert_close(ds.load(tmp_path / "model.json").predict(series[100:104])[1:], fits[0].predict(series)[101:104], 1e-9)


def test_held_out_rows_teach_no_knots(series):
    table = series.dropna()
    assert_close(
        ds.fit("y ~ ns(x, 3)", table, holdout=0.25, split="last").coef, ds.fit("y ~ ns(x, 3)", table[:297]).coef
    )


def test_a_pandas_index_by_its_name(series):
    import dask.dataframe as dd

    formula, indexed = "y ~ day + C(quarter(day))", series.set_index("day")
    expected = ds.fit(formula, series)
    for table in (indexed, series.set_index(["firm", "day"]), dd.from_pandas(indexed, 3), indexed.to_period("h")):
        assert_close(ds.fit(formula, table).predict(table), expected.predict(series))
    assert_close(ds.fit("y ~ index", indexed.rename_axis(None)).coef, ds.fit("y ~ day", series).coef)
    assert ds.fit("y ~ .", indexed[["x", "y"]]).names == ["x"]


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ poly(x, 2) + lag(y)"])
def test_folds_that_only_look_forward(series, formula):
    from sklearn.model_selection import TimeSeriesSplit

    found, table = ds.cross_validate(formula, series, folds=6, split="last"), series.assign(before=series.y.shift())
    for row, (past, future) in zip(found.rows(named=True), TimeSeriesSplit(6).split(series), strict=True):
        scores = ds.fit(formula.replace("lag(y)", "before"), table.iloc[past]).evaluate(table.iloc[future])
        assert_close([row["n"], row["mse"], row["r2"]], [scores.n, scores.mse, scores.r2], 1e-9)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ('I(g == "A")', "No row of g has the label 'A'. It has a, b, c"),
        ('I(x == "1")', "leave out the quotes"),
        ('I(day > "01/02/2024")', "2024-01-31"),
        ('I(g > "a")', "no order"),
        ("I(x > 1 and y > 1)", "& \\| ~"),
        ("I(0 < x < 1)", "single comparisons"),
        ("I(g == x)", "compares text"),
        ("x > 1", "inside I"),
        ("x / firm", "ratio"),
        ("(x)^2", "I\\(x\\^2\\)"),
        ("bs(x, 2)", "from 3 to"),
        ("ns(x)", "either df"),
        ("ns(x, knots=[1, 900])", "strictly between"),
        ("ns(I(x > 99), 3)", "too many of the values are equal"),
        ("log(bs(x, 4))", "whole term"),
        ("cut(x, [3, 1])", "rising order"),
        ("cut(x, 3)", "cut\\(x, edges"),
        ("cut(x, [0, 2])", "Row \\d+: x = .* is outside the edges"),
        ("lag(x, 0)", "whole number from 1"),
        ("lag(x, by=frim)", "Did you mean 'firm'"),
        ("lag(scale(x))", "outside"),
        ("diff(" * 40 + "x" + ")" * 40, "too many differences"),
        ("I(" + "x & " * 5000 + "x)", "deep"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(series, right, message):
    with pytest.raises((ds.FormulaError, ds.DataError), match=message):
        ds.fit(f"y ~ {right}", series)


def test_a_lag_needs_an_order(series):
    with pytest.raises(ds.DataError, match=r"lag\(x\) depends on their order"):
        ds.fit("y ~ lag(x)", pl.from_pandas(series).lazy().unique())
