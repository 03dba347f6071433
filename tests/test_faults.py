"""Inputs that invite a wrong answer under default settings.

Each is one example of a kind. `right_or_refused` marks those where a clear refusal is acceptable too.
"""

import datetime as dt
import subprocess
import sys
from contextlib import suppress
from functools import partial

import dask.dataframe as dd
import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from oracles import REFERENCE, needs_reference
from pytest import approx

import downslope as ds

MODELS = REFERENCE / "models"
right_or_refused = partial(suppress, ds.DownslopeError)
refused = partial(pytest.raises, ds.DownslopeError)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def line(rng):
    x = rng.normal(size=3000)
    return pd.DataFrame(
        {"x": x, "z": rng.normal(size=3000), "k": rng.integers(0, 50, 3000), "y": 2 * x + rng.normal(size=3000) / 100}
    )


def slope(*arguments, **options):
    return ds.fit(*arguments, **options).coef[0]


TWO = approx(2, abs=0.01)


# Rows lost, doubled or paired wrongly


def test_dask_reads_every_parquet_file(line, tmp_path):
    dd.from_pandas(line.assign(a=1.5, b=2.5), 12).to_parquet(tmp_path)
    assert ds.fit("y ~ x", dd.read_parquet(tmp_path)).n == 3000


@pytest.mark.parametrize("move", ["set_index", "shuffle", "sort_values"])
def test_dask_keeps_x_beside_its_y(line, move):
    moved = getattr(dd.from_pandas(line, 8), move)("k")
    assert [slope(moved[["x"]], moved.y) for _ in range(5)] == [TWO] * 5


def test_a_source_whose_order_changes_does_not_leak_its_holdout(rng):
    noise = pd.DataFrame(rng.normal(size=(400, 151)), columns=["y", *(f"x{k}" for k in range(150))])
    left = dd.from_pandas(noise.assign(k=rng.integers(0, 50, 400)), 8)
    merged = left.merge(dd.from_pandas(pd.DataFrame({"k": range(50)}), 4), on="k")
    with right_or_refused():  # an honest error is near 2.4
        assert np.mean([ds.fit("y ~ . - k", merged, holdout=0.3, seed=seed).holdout.mse for seed in range(10)]) > 2.05


def test_two_lazy_frames_from_one_query(line):
    query = pl.LazyFrame(line.to_dict("list")).group_by("z").agg(pl.col("x", "y").mean())
    with right_or_refused():
        assert slope(query.select("x"), query.select("y")) == TWO


def test_pandas_inputs_with_different_indexes(line):
    with refused():
        ds.fit(line.x.drop(3), line.y.drop(2990))


def test_a_dict_of_series_in_different_orders(line):
    with right_or_refused():
        assert slope("y ~ x", {"x": line.x.sort_values(), "y": line.y}) == TWO


def test_columns_named_by_integers_are_matched_by_name(rng):
    X = pd.DataFrame(rng.normal(size=(50, 3)))
    y = X @ [1, 10, 100]
    assert ds.fit(X[[2, 0, 1]], y).evaluate(X, y).r2 == approx(1)


def test_a_file_that_two_globs_match(line, tmp_path):
    line.to_csv(tmp_path / "a.csv", index=False)
    with right_or_refused():
        assert ds.fit("y ~ x", [f"{tmp_path}/*.csv", f"{tmp_path}/a*.csv"]).n == 3000


def test_a_glob_of_files_as_pandas_saves_them(line, tmp_path):
    for name in "ab":
        line.to_csv(tmp_path / f"{name}.csv")
    assert ds.fit("y ~ x", f"{tmp_path}/*.csv").n == 6000


def test_hive_partitions_are_columns(line, tmp_path):
    line.assign(shop=np.where(line.k < 25, "north", "south")).to_parquet(tmp_path, partition_cols=["shop"])
    (tmp_path / "_SUCCESS").touch()
    assert "shop[T.south]" in ds.fit("y ~ .", f"{tmp_path}/**/*.parquet").names


@pytest.mark.parametrize("rows, label, door", [(100, "Total", "frame"), (25_000, "All", "csv"), (25_000, "", "csv")])
def test_a_totals_row_at_any_length(rows, label, door, rng, tmp_path):
    table = pd.DataFrame({"item": "a", "x": rng.uniform(1, 10, rows).round(2)}).eval("y = 100 - 3 * x")
    table.loc[rows] = label, table.x.sum(), table.y.sum()
    table.to_csv(tmp_path / "t.csv", index=False)
    with refused(match="total"):
        ds.fit("y ~ x", table if door == "frame" else tmp_path / "t.csv")


# Values changed on the way in


def test_a_list_that_starts_with_a_numpy_integer(line):
    assert ds.fit("y ~ x", line).predict({"x": [np.int64(1), 2.75]}) == approx([2, 5.5], abs=0.01)


def test_a_masked_array_in_a_dict(line):
    x = np.ma.masked_equal(np.r_[-9999, line.x[1:]], -9999)
    assert slope("y ~ x", {"x": x, "y": line.y.to_numpy()}) == TWO


def test_nan_among_labels_is_missing(line):
    assert ds.fit("y ~ g", {"g": [np.nan, "a", "b"] * 1000, "y": line.y.to_numpy()}).n == 2000


def test_the_baseline_of_a_series_in_a_dict(line):
    table = {"g": pd.Series(list("fedcba") * 500), "y": line.y}
    assert all("g[T.a]" not in ds.fit("y ~ g", table).names for _ in range(8))


def test_long_identifiers_stay_apart(line):
    ids = pd.array(1_400_000_000_000_000_000 + line.k.to_numpy() * 50, dtype="Int64")
    ids[0] = pd.NA
    assert ds.fit("y ~ x", line.assign(k=ids), cluster="k").std_errors == approx(
        ds.fit("y ~ x", line[1:], cluster="k").std_errors
    )


def test_a_categorical_of_integers_is_not_a_number(line):
    with right_or_refused():
        assert len(ds.fit(line[["k"]].astype("category"), line.y).coef) == 49


@pytest.mark.parametrize("zone", ["+09:00", "CET", dateutil.tz.gettz("Asia/Tokyo")], ids=["offset", "CET", "dateutil"])
def test_weekdays_are_local_in_any_zone(zone):
    when = pd.date_range("2024-01-01", periods=200, freq="17h", tz="UTC").tz_convert(zone)
    assert slope("y ~ I(weekday(d) > 5)", pd.DataFrame({"d": when, "y": 10.0 * (when.day_of_week >= 5)})) == approx(10)


def test_a_model_remembers_how_its_file_was_read(tmp_path):
    (tmp_path / "a.tsv").write_text("area\tprice\n950,5\t95,2\n1.200\t121,0\n1.450,5\t144,9\n2.000\t200,5\n800\t79,9\n")
    (tmp_path / "b.tsv").write_text("id\tarea\na\t1.500\nb\t900\n")
    fit = ds.fit("price ~ area", ds.read(tmp_path / "a.tsv", decimal=","))
    with right_or_refused():
        assert fit.predict(tmp_path / "b.tsv") == approx([150, 90], abs=1)


def test_a_hidden_sheet_is_passed_over(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        old, new = book.add_worksheet(), book.add_worksheet()
        new.activate(), old.hide()
        for sheet, factor in (old, -1), (new, 2):
            sheet.write_column(0, 0, ["x", *range(9)]), sheet.write_column(0, 1, ["y", *(factor * k for k in range(9))])
    assert slope("y ~ x", tmp_path / "t.xlsx") == TWO


def test_a_duration_in_a_workbook_is_not_a_date_in_1899(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet, style = book.add_worksheet(), book.add_format({"num_format": "[h]:mm:ss"})
        sheet.write_row(0, 0, ["took", "hours"])
        for row in range(1, 20):
            sheet.write_datetime(row, 0, dt.timedelta(hours=3 * row), style), sheet.write(row, 1, 3 * row)
    assert ds.fit("hours ~ took", tmp_path / "t.xlsx").intercept == approx(0, abs=1e-6)


# Another question answered than the one asked


@needs_reference
@pytest.mark.parametrize("dose", ["C(dose)", "C(dose, ref=2)"])
def test_a_main_effect_does_not_depend_on_the_baseline(dose):
    tests = ds.fit(f"len ~ supp * {dose}", MODELS / "ToothGrowth.csv").term_tests()
    assert tests["f_statistic"].to_list() == approx([15.57198, 91.99996, 4.10699], rel=1e-5)


@pytest.mark.parametrize("formula", ["y ~ a * b", "y ~ a:b", "y ~ 0 + a:b"])
def test_levels_that_never_met_have_no_prediction(formula, rng):
    table = {"a": list("AAAABBBB") * 10, "b": list("uuvvuuuu") * 10, "y": 100 + rng.normal(size=80)}
    with pytest.warns(UserWarning):
        assert np.isnan(ds.fit(formula, table).predict({"a": ["B", "A"], "b": ["v", "v"]})).tolist() == [True, False]


@pytest.mark.filterwarnings("ignore:1 row cannot be estimated")
def test_a_column_that_never_varied_has_no_interval_elsewhere(line):
    bounds = ds.fit("y ~ x + dose", line.assign(dose=5.0)).interval({"x": [0, 0], "dose": [5, 500]})
    assert bounds["low"].is_null().to_list() == [False, True]


@needs_reference
def test_the_note_names_every_term_of_a_dependence():
    notes = " ".join(ds.fit("lwage ~ black + union + C(nr)", MODELS / "wagepan.csv").notes)
    assert "black" in notes and "union" not in notes


def test_errors_that_are_only_rounding_are_null(line):
    assert ds.fit("y ~ C(g)", line.assign(g=line.k % 3), cluster="g").table()["p_value"].is_null().all()


def test_the_reference_level_is_the_one_left_out(line):
    panel = line.assign(unit=line.k, period=np.arange(3000) % 4, treated=1.0 * (line.k < 20))
    assert ["[1]" in name for name in ds.fit("y ~ C(unit) + C(period) + treated:C(period, ref=1)", panel).aliased] in (
        [],
        [True],
    )


def test_anova_refuses_models_that_are_not_nested(line):
    with refused():
        ds.anova(ds.fit("y ~ z", line), ds.fit("y ~ x + k", line))


def test_a_chosen_penalty_can_be_given_back(rng):
    X = rng.normal(size=(60, 20)) / 50
    y = 50 * X[:, 0] + rng.normal(size=60)
    chosen = ds.fit(X, y, l2="auto")
    assert ds.fit(X, y, l2=chosen.l2).coef == approx(chosen.coef)


@pytest.mark.parametrize("formula", ["y ~ x-z", "y ~ x + x*x"])
def test_a_formula_that_surely_means_something_else(formula, line):
    with refused():
        ds.fit(formula, line.assign(**{"x-z": line.x - line.z}))


def test_a_finding_names_the_pandas_label(line):
    table = line[2900:].copy()
    table.loc[2950, ["x", "y"]] = 9.0, -40.0
    assert "2950" in " ".join(ds.fit("y ~ x", table).check(table)).replace(",", "")


def test_the_estimator_does_not_score_an_unknown_level_as_the_last():
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    from downslope.sklearn import Regressor

    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Regressor()).fit(
        [[k] for k in "aabbzz"], [10, 10, 20, 20, 90, 90]
    )
    assert model.predict([["new"]]) == approx([40])


def test_the_estimators_result_keeps_its_column_names(line, tmp_path):
    from downslope.sklearn import Regressor

    Regressor().fit(line[["x", "z"]], line.y).result_.save(tmp_path / "m.json")
    assert ds.load(tmp_path / "m.json").names == ["x", "z"]


# Faults around the fit


def test_a_full_disk_behind_standard_output(line, tmp_path):
    line.to_csv(tmp_path / "t.csv")
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "downslope", "fit", tmp_path / "t.csv", "y ~ x"], stdout=full, stderr=subprocess.PIPE
        )
    assert done.returncode and b"Traceback" not in done.stderr


def test_a_label_cannot_reverse_the_summary(line):
    assert "\u202e" not in repr(ds.fit("y ~ g", line.assign(g=["a", "b\u202ec"] * 1500)))
