"""Rolling fits, against `fit` on each window's rows."""

from fractions import Fraction

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from awkward_tables import FORMULAS, assert_same_terms, awkward_table
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close, planted, rational_fit

import downslope as ds


def terms_of(windows):
    return [name for name in windows.columns if f"se_{name}" in windows.columns]


@given(
    seed=st.integers(0, 10**6),
    formula=st.sampled_from(FORMULAS),
    window=st.sampled_from([1, 3, 7, 20, 45, 500, None]),
    weighted=st.booleans(),
    grouped=st.booleans(),
    gaps=st.sampled_from([0, 0.1, 0.7]),
)
@settings(max_examples=30)
def test_each_window_is_a_fit_to_its_rows(seed, formula, window, weighted, grouped, gaps):
    table, rng = awkward_table(seed, n := 130, formula), np.random.default_rng(seed)
    is_gap = (rng.random(n) < gaps) & (np.arange(n) > 2)
    table = table.with_columns(y=table["y"].set(pl.Series(is_gap), None), key=rng.integers(0, 3 if grouped else 1, n))
    found = ds.rolling(formula, table, window, 1, "key" if grouped else None, weights="w" if weighted else None)
    table, terms = table.with_row_index(), terms_of(found)
    columns = {f"g[{mark}{level}]": pl.col("g") == level for level in "pqr" for mark in ("", "T.")}
    table = table.with_columns(**columns)
    for end, row in enumerate(found.iter_rows(named=True)):
        rows = table[: end + 1].filter(key=table["key"][end]).tail(window or n).drop_nulls()
        assert row["n"] == (len(rows) or None)
        if len(rows):
            names = [name for name in terms if name != "Intercept"]
            alone = ds.fit(rows[names], rows["y"], intercept=names != terms, weights=rows["w"] if weighted else None)
            assert_same_terms([row[name] for name in terms], [row[f"se_{name}"] for name in terms], alone)
            assert np.array(row["r2"], float) == pytest.approx(alone.r2, abs=1e-9, nan_ok=True)


def test_a_product_with_time_stamps_against_exact_arithmetic():
    """Here the standard errors of `fit` have only eight digits, so it is no judge."""
    table = awkward_table(2, 40)
    found, X = ds.rolling("y ~ a * t", table, 7), np.column_stack([table["a"], table["t"], table["a"] * table["t"]])
    for end in range(6, 40, 3):
        x, y = X[end - 6 : end + 1], table["y"][end - 6 : end + 1].to_numpy()
        assert found.row(end)[1:5] == pytest.approx(rational_fit(x, y), rel=1e-12)
        rest, unexplained = (squared_residuals(*own) for own in ((x[:, :2], x[:, 2]), (x, y)))
        assert found["se_a:t"][end] == pytest.approx(float(unexplained / 3 / rest) ** 0.5, rel=1e-12)


def squared_residuals(X, y):
    columns = [[Fraction(v) for v in column] for column in (np.ones(len(y)), *X.T, y)]
    while len(columns) > 1:
        first, columns = np.array(columns[0]), np.array(columns[1:])
        columns = columns - np.outer(columns @ first / (first @ first), first)
    return columns[0] @ columns[0]


def test_a_vast_value_leaves_no_trace():
    X, y = planted(3000, 3)
    spoilt_X, spoilt_y = X.copy(), y.copy()
    spoilt_X[1000, 1], spoilt_y[1010] = 1e12, -1e12
    clean, spoilt = ds.rolling(X, y, 250), ds.rolling(spoilt_X, spoilt_y, 250)
    assert_close(spoilt[1260:].to_numpy(), clean[1260:].to_numpy(), 1e-12)
    assert abs(spoilt["Intercept"][1259]) > 1e8


@pytest.mark.parametrize("window", [250, 40_000, None])
def test_many_rows_with_threads(window):
    X, y = planted(150_000, 9)
    found = ds.rolling(X, y, window)
    assert found["n"].null_count() == (window or 10) - 1
    for end in (50_000, 65_535, 65_536, 99_999, 149_999):
        start = 0 if window is None else end + 1 - window
        alone = ds.fit(X[start : end + 1], y[start : end + 1])
        assert_close(found.row(end)[1:], [alone.intercept, *alone.coef, *alone.std_errors, alone.r2], 1e-10)


def test_the_table_by_hand():
    table = {"n": [0, 1, 2, None, 4, 5], "y": [0, 2, 1, 9, 5, 7]}
    found = ds.rolling("y ~ n", table, window=3)
    assert found.columns == ["n", "Intercept", "`n`", "se_Intercept", "se_`n`", "r2"]
    assert found["n"].to_list() == [None, None, 3, 2, 2, 2]
    assert found.row(2) == pytest.approx((3, 0.5, 0.5, 1.25**0.5, 0.75**0.5, 0.25))
    assert found.row(5) == pytest.approx((2, -3, 2, None, None, 1))
    assert ds.rolling("y ~ n", table, window=3, min_rows=3)["n"].to_list() == [None, None, 3, None, None, None]
    assert ds.rolling("y ~ n", table, window=None)["n"].to_list() == [None, 2, 3, 3, 4, 5]
    keyed = ds.rolling("y ~ 1", table | {"k": ["a", None, "b", "a", "b", "a"]}, 2, by="k")
    assert keyed["k", "Intercept"].rows() == [("a", None), (None, None), ("b", None), ("a", 4.5), ("b", 3), ("a", 8)]


def test_several_targets_and_a_named_reference(survey):
    formula = "y + z ~ x + x:C(g, ref='a') - x + I(2 * x)"
    found, alone = ds.rolling(formula, survey, 50), ds.fit(formula, survey[-50:]).table()
    for target in ("y", "z"):
        last = found.filter(target=target)[-1, terms_of(found)].to_numpy()[0]
        assert last == pytest.approx(alone.filter(target=target)["estimate"].to_numpy(), nan_ok=True)


def test_every_door(survey, shell, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 2000)
    survey.assign(day=np.datetime64("2024-01-01") + np.arange(240)).to_csv(tmp_path / "t.csv", index=False)
    expected = ds.rolling(formula := "y ~ x + lag(z, by=h)", survey, 30, by="h", weights="w")
    shell(
        "rolling", "t.csv", formula, "--window=30", "--by=h", "--weights=w", "--x=day", "-o", "w.csv.gz", "--plot=w.png"
    )
    written = pl.read_csv(tmp_path / "w.csv.gz")
    assert written["day"][-1] == "2024-08-27"
    assert (tmp_path / "w.png").read_bytes().startswith(b"\x89PNG")
    sources = [tmp_path / "t.csv", dd.from_pandas(survey, npartitions=7), pl.from_pandas(survey).lazy()]
    for found in [written.drop("day"), *(ds.rolling(formula, own, 30, by="h", weights="w") for own in sources)]:
        assert found[:, :2].equals(expected[:, :2])
        assert found[:, 2:].to_numpy() == pytest.approx(expected[:, 2:].to_numpy(), nan_ok=True)
    assert shell("rolling", "t.csv", "y ~ x", "--expanding").splitlines()[-1].startswith("240,")


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [
        ("y ~ x", {"l2": 1}, "l2 cannot be used in rolling"),
        ("y ~ x", {"se": "hc1"}, "se cannot be used"),
        ("y ~ x | g", {}, "Absorbed effects"),
        ("y ~ scale(x)", {}, "outside the window"),
        ("y ~ x", {"window": 0}, "window must be a whole number"),
        ("y ~ x", {"window": 5, "min_rows": 6}, "at most that"),
        ("y ~ diff(x)", {"by": "g"}, "other groups' rows"),
        ([1.0, np.nan, 2.0], {}, "missing value"),
        ([1.0, 3.0, 2.0], {"by": "g"}, "needs a formula"),
    ],
)
def test_refusals(survey, first, options, message):
    with pytest.raises(ds.DownslopeError, match=message):
        ds.rolling(first, survey if isinstance(first, str) else [1, 2, 4], **options)


def test_the_picture(survey):
    windows = ds.rolling("y ~ x + z", survey, 40, by="h")
    figure = ds.plot.rolling(windows, x=survey.index.to_numpy() * 2.0, terms=["x", "z"])
    assert [ax.get_ylabel() for ax in figure.axes] == ["x", "z"]
    x, y = figure.axes[1].lines[1].get_data()
    assert x.tolist() == (2.0 * survey.index[survey.h == "v"]).tolist()
    assert y == pytest.approx(windows.filter(h="v")["z"].to_numpy(), nan_ok=True)
    many = ds.rolling(*planted(20_000, 1), 50)
    drawn = ds.plot.rolling(many, terms="x0").axes[0].lines[0].get_ydata()
    assert (len(drawn), np.nanmax(drawn)) == (2000, many["x0"].max())
    with pytest.raises(ds.DataError, match="for each of the 240 rows"):
        ds.plot.rolling(windows, x="day")


def test_a_window_that_is_never_full_is_pointed_out():
    with pytest.warns(UserWarning, match="No window of 250 rows is ever full"):
        assert ds.rolling(*planted(20, 2))["r2"].null_count() == 20
