"""Fits by group, against `fit` on each group's rows and against exact arithmetic."""

import datetime
import io
import json
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from awkward_tables import FORMULAS, assert_same_terms, awkward_table
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close

import downslope as ds

STATISTICS = ("r2", "adj_r2", "sigma", "rmse", "f_statistic", "aic", "bic")


def with_all_levels(fits, rows, formula, **options):
    """`fit` on these rows, with the whole table's columns."""
    design = {"a": rows["a"], "t": rows["t"], "c": rows["c"], "g[T.q]": rows["g"] == "q", "g[T.r]": rows["g"] == "r"}
    design |= {
        "g[p]": rows["g"] == "p",
        "g[q]": design["g[T.q]"],
        "g[r]": design["g[T.r]"],
    }
    names = [name for name in fits.table()["term"].unique(maintain_order=True) if name != "Intercept"]
    return ds.fit({name: design[name] for name in names}, rows["y"], intercept="- 1" not in formula, **options)


@given(seed=st.integers(0, 10**6), formula=st.sampled_from(FORMULAS), weighted=st.booleans(), ordered=st.booleans())
@settings(max_examples=30)
def test_each_group_is_a_fit_to_its_rows(seed, formula, weighted, ordered):
    table = awkward_table(seed, 900 if ordered else 260, formula)
    sizes = [600, 1, 2, 3, 4, 90, 200] if ordered else [1, 2, 3, 4, 5, 6, 9, 30, 200]
    keys = np.repeat(np.arange(len(sizes)), sizes)
    table = table.with_columns(key=keys if ordered else np.random.default_rng(seed).permutation(keys))
    fits = ds.fit_by(formula, table, by="key", weights="w" if weighted else None)
    terms, statistics = fits.table(), fits.statistics()
    for key in range(len(sizes)):
        rows = table.filter(key=key)
        alone = with_all_levels(fits, rows, formula, weights=rows["w"] if weighted else None)
        for found in (terms.filter(key=key), fits[key].table()):
            assert_same_terms(found["estimate"], found["std_error"], alone)
        own = statistics.row(key, named=True)
        assert (own["n"], own["df_resid"]) == (alone.n, alone.df_resid)
        for name in STATISTICS if alone.df_resid and alone.r2 < 1 - 1e-12 else ():
            found = np.nan if own[name] is None else own[name]
            assert found == pytest.approx(getattr(alone, name), rel=1e-9, abs=1e-9, nan_ok=True), name


@pytest.fixture(scope="module")
def shops():
    rng, n = np.random.default_rng(3), 600
    table = pd.DataFrame({"x": rng.normal(size=n), "z": rng.uniform(1, 5, n), "w": rng.uniform(0.5, 2, n)})
    table["shop"], table["g"] = rng.choice(["A", "B", "NA"], n), rng.choice(["u", "v"], n)
    table["till"], table["day"] = rng.integers(0, 9, n), pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(n), "D")
    table["y"] = 9 + table.x * table.shop.map({"A": 1, "B": 2, "NA": -1}) + (table.g == "v") + rng.normal(size=n)
    table["cost"] = table.x + rng.normal(size=n)
    table.loc[::50, "x"] = np.nan
    return table


CASES = [
    ("y ~ x + g", {}),
    ("y + z ~ x + g", {"weights": "w"}),
    ("y ~ x * g", {"l2": 0.3, "weights": "w"}),
    ("y ~ x + z", {"l2": ds.Scaled(0.3), "intercept": False}),
    ("y ~ 1", {}),
    ("y ~ x + g", {"se": "hc3"}),
    ("y ~ x + g", {"se": "hac", "lags": 2}),
    ("y ~ x + g", {"cluster": "till"}),
    ("y ~ x + z", {"l1": "auto"}),
    ("y ~ x + z", {"l2": "auto"}),
    ("y ~ x + z", {"bounds": (0, None)}),
    ("y ~ x + g", {"loss": "huber"}),
    ("y ~ x", {"loss": "median", "weights": "w"}),
    ("y ~ x + scale(z)", {"holdout": 0.25}),
    ("y ~ x + bs(z, 4)", {}),
    ("y ~ x | till", {"cluster": "till"}),
    ("y ~ z | x ~ cost", {}),
    ("y ~ x + lag(z, by=shop)", {}),
    ("y ~ x + C(g, ref='u') - 1", {}),
    ("y ~ x", {"solver": ds.Descent(learning_rate=0.1, epochs=5)}),
]


@pytest.mark.parametrize(("formula", "options"), CASES)
def test_every_option_in_tables_predictions_and_files(shops, formula, options):
    fits, files = ds.fit_by(formula, shops, by="shop", **options), [io.BytesIO(), io.StringIO()]
    fits.save(files[0])
    fits.save(files[1], predict_only=True)
    whole, bare = (ds.load(type(file)(file.getvalue())) for file in files)
    assert list(fits) == list(whole) == ["A", "B", "NA"]
    for shop, rows in shops.groupby("shop"):
        alone = ds.fit(formula, rows, **options)
        for each in (fits, whole):
            for table in (each.table().filter(shop=shop).drop("shop"), each[shop].table()):
                assert table["term"].equals(alone.table()["term"])
                assert table[:, -6:].to_numpy() == pytest.approx(
                    alone.table()[:, -6:].to_numpy(), rel=1e-8, nan_ok=True
                )
            assert (each[shop].n, each[shop].n_dropped) == (alone.n, alone.n_dropped)
        for each in (fits, whole, bare):
            assert each.predict(shops)[rows.index] == pytest.approx(alone.predict(rows), nan_ok=True)
            assert each[shop].predict(rows) == pytest.approx(alone.predict(rows), nan_ok=True)
            assert each.predict(rows.to_dict("records")) == pytest.approx(alone.predict(rows), nan_ok=True)
    assert fits.statistics().equals(whole.statistics())
    assert "by shop: 3 groups" in str(whole)


@pytest.mark.parametrize("options", [{"weights": "w"}, {"se": "hc1"}])
@pytest.mark.parametrize("door", ["csv", "parquet", "lazy", "dask"])
def test_every_door(shops, door, options, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 4000)
    table = shops.assign(shop=shops.shop.replace("NA", "C"), twin=shops.x + 1e-5 * shops.z)
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet")
    sources = {"lazy": pl.from_pandas(table).lazy(), "dask": dd.from_pandas(table, npartitions=11)}
    for formula in ("y ~ x + g", "y ~ x + twin"):
        found = ds.fit_by(formula, sources.get(door, tmp_path / f"t.{door}"), by=["shop", "till"], **options)
        expected = ds.fit_by(formula, table, by=["shop", "till"], **options)
        assert found.table()[:, :3].equals(expected.table()[:, :3])
        assert found.table()[:, 3:].to_numpy() == pytest.approx(
            expected.table()[:, 3:].to_numpy(), rel=1e-8, nan_ok=True
        )
        assert found.statistics()[:, :5].equals(expected.statistics()[:, :5])


@pytest.mark.parametrize("width", [6, 7, 8, 17, 101])
@pytest.mark.parametrize("ordered", [False, True])
def test_any_width_with_threads(width, ordered):
    rng, n = np.random.default_rng(width), 20_000
    X, keys = rng.normal(3, size=(n, width)), rng.integers(0, 5, n)
    table = pl.DataFrame(X.astype(np.float32)).with_columns(
        y=X.sum(axis=1) + rng.normal(size=n), w=rng.uniform(1, 2, n)
    )
    table = table.with_columns(key=np.sort(keys) if ordered else keys)
    fits = ds.fit_by("y ~ .", table, by="key", weights="w")
    for key in range(5):
        alone = ds.fit("y ~ . - key", table.filter(key=key), weights="w")
        assert_close([fits[key].coef, fits[key].std_errors[1:]], [alone.coef, alone.std_errors[1:]], 1e-10)
        assert fits[key].aic == pytest.approx(alone.aic)


def test_a_line_by_hand():
    table = {"k": ["a", "b", "a", "b", "a", "b"], "x": [0, 0, 1, 1, 2, 2], "y": [0, 5, 2, 4, 1, 3]}
    found = ds.fit_by("y ~ x", table, by="k").table()
    assert found.columns == ["k", "term", "estimate", "std_error", "t", "p_value", "conf_low", "conf_high"]
    assert found["estimate"].to_list() == pytest.approx([0.5, 0.5, 5, -1])
    assert found["std_error"].to_list() == pytest.approx([1.25**0.5, 0.75**0.5, 0, 0])
    assert found["t"].null_count() == 2


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}])
def test_small_and_empty_groups_stop_nothing(options):
    table = {"k": [*"aaaaabc", None], "x": [0, 1, 2, 3, 5, 1, None, 1], "y": [0, 2, 1, 4, 5, 7, 1, 1]}
    with warnings.catch_warnings(action="ignore"):
        fits = ds.fit_by("y ~ x", table, by="k", **options)
    statistics = fits.statistics()
    assert statistics["k", "n", "n_dropped"].rows() == [("a", 5, 0), ("b", 1, 0), ("c", 0, 1)]
    assert statistics["note"][2] == "No rows are left to fit."
    assert fits.table()["std_error"].is_null().to_list() == [False, False, True, True, True, True]
    assert "c" not in fits
    with pytest.raises(KeyError, match="Group c has no fit"):
        fits["c"]
    with pytest.warns(UserWarning, match="2 rows cannot be estimated"):
        assert np.isnan(fits.predict({"k": ["a", "b", "c"], "x": [9, 9, 9]})).tolist() == [False, True, True]


def test_a_group_predicts_only_what_it_can_estimate():
    table = {"k": [*"aaaabbbb"], "g": [*"ppqqqqrr"], "y": [1, 3, 5, 7, 0, 2, 10, 12]}
    fits, file = ds.fit_by("y ~ g", table, by="k"), io.BytesIO()
    fits.save(file, predict_only=True)
    for each in (fits, ds.load(io.BytesIO(file.getvalue()))):
        with pytest.warns(UserWarning, match="2 rows"):
            found = each.predict({"k": [*"aaabbb"], "g": [*"pqrpqr"]})
        assert found == pytest.approx([2, 6, np.nan, np.nan, 1, 11], nan_ok=True)
    with pytest.raises(ds.DataError, match="k has the level 'z'"):
        fits.predict({"k": "z", "g": "p"})
    assert np.isnan(fits.predict({"k": "z", "g": "p"}, errors="nan")).all()


def test_keys_of_any_kind(shops):
    table = shops.assign(t=shops.day.dt.to_period("Q").dt.start_time, flag=shops.z > 3)
    fits = ds.fit_by("y ~ x", table, by=["t", "flag"])
    assert fits.table().schema["`t`"] == pl.Date
    rows = table[(table.t == "2024-04-01") & table.flag]
    for key in (datetime.date(2024, 4, 1), "2024-04-01", pd.Timestamp("2024-04-01")):
        assert_close(fits[key, True].coef, ds.fit("y ~ x", rows).coef)
    assert all(fits[key].n for key in fits)
    by_year = ds.fit_by("y ~ x", table, by="year(day)")
    assert list(by_year) == [2024, 2025]
    assert_close(by_year[2025].coef, ds.fit("y ~ x", table[table.day >= "2025"]).coef)
    with pytest.raises(KeyError, match="no group 1999.*2024, 2025"):
        by_year[1999]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ lag(x)", {}, r"other groups' rows.*lag\(x, by=shop\)"),
        ("y ~ x", {"by": "shopp"}, "Did you mean 'shop'"),
        ("y ~ x", {"by": [1]}, "by takes the name"),
        ("y ~ x", {"by": "scale(z)"}, "by takes columns"),
        ("y ~ log(x)", {"loss": "huber"}, r"Row \d+: log\(x\) has no finite"),
        ("y ~ x", {"bounds": {"q": (0, 1)}}, "no coefficient or term 'q'"),
        ("y ~ I(x * 1e-170)", {}, "Change its unit"),
        ("y ~ I(x * 1e170)", {}, "Change its unit"),
    ],
)
def test_refusals(shops, formula, options, message):
    with pytest.raises(ds.DownslopeError, match=message):
        ds.fit_by(formula, shops, **{"by": "shop"} | options)


def test_a_mistyped_key_is_no_new_group(shops):
    table = shops.assign(shop=shops.shop.mask(shops.index == 7, "b"))
    with pytest.raises(ds.DataError, match="differ only in letter case"):
        ds.fit_by("y ~ x", table, by="shop")
    assert list(ds.fit_by("y ~ x", table, by="lower(shop)")) == ["a", "b", "na"]


def test_damaged_files(shops):
    ds.fit_by("y ~ x", shops, by="shop").save(file := io.StringIO())
    for change in (lambda d: d["stacked"]["arrays"].pop("root"), lambda d: d["encoding"].pop("by")):
        change(content := json.loads(file.getvalue()))
        with pytest.raises(ds.DataError, match="damaged"):
            ds.load(io.StringIO(json.dumps(content)))


def test_the_shell(shops, shell, tmp_path):
    table = shops.assign(shop=shops.shop.replace("NA", "C"))
    table.to_csv(tmp_path / "t.csv", index=False)
    fits, command = ds.fit_by("y ~ x", table, by=["shop", "g"]), ["fit", "t.csv", "y ~ x", "--by", "shop,g"]
    assert "6 groups, 588 rows used" in shell(*command, "--save", "m.json", "-o", "terms.parquet")
    assert_close(pl.read_parquet(tmp_path / "terms.parquet")["estimate"], fits.table()["estimate"])
    assert_close([row["r2"] for row in json.loads(shell(*command, "--json"))["statistics"]], fits.statistics()["r2"])
    predicted = pl.read_csv(shell("predict", "m.json", "t.csv").encode())["prediction"].to_numpy()
    assert predicted == pytest.approx(fits.predict(table), nan_ok=True)
    assert "--anova cannot be used with --by" in shell(*command, "--anova", status=2)
    assert "by groups" in shell("predict", "m.json", "t.csv", "--interval", "confidence", status=2)
    assert "by groups" in shell("update", "m.json", "t.csv", status=2)


def test_keys_a_nanosecond_apart_are_two_groups():
    keys = pd.to_datetime(["2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000002"] * 3)
    table = pd.DataFrame({"k": keys, "x": [1, 1, 2, 2, 3, 3], "y": [2, 3, 4, 6, 6, 9.0]})
    assert_close(ds.fit_by("y ~ x", table, by="k").table()["estimate"][1::2], [2, 3], 1e-12)


def test_a_month_is_found_as_the_file_spelt_it(tmp_path):
    (path := tmp_path / "months.csv").write_text(
        "k,x,y\n2024-01,1,2\n2024-01,2,4\n2024-01,3,6\n2024-02,1,1\n2024-02,2,2\n2024-02,3,3\n"
    )
    fits = ds.fit_by("y ~ x", path, by="k")
    assert_close(fits["2024-01"].coef, [2], 1e-12)
    assert_close(fits.predict([{"k": "2024-01", "x": 5}, {"k": pd.Period("2024-02"), "x": 5}]), [10, 5], 1e-12)
