"""A model at work: records, unseen levels, daily updates, and its files."""

import collections
import datetime
import gzip
import io
import pickle
import subprocess
import sys
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close, planted

import downslope as ds

FORMULAS = [
    "y ~ x + g",
    "log(z) ~ x * g + C(k) + I(x^2 / 3) + sqrt(w) + scale(w):h",
    "y ~ poly(x, 2) + bs(z, 4) + cut(w, [0, 1, 2, 9]) + lower(h)",
    "y ~ when + C(month(when)) + weekday(when) + hour(when) + dayofyear(when) + I(when > '2024-03-01')",
    "y ~ I((g == 'a') | (gap > 0)) + I(~(x < 0) & (h != 'u')) + I(g == g2) + flag",
    "y ~ gap + C(quarter_start)",
    "y + z ~ x | site + g^h + quarter_start",
    "y ~ lag(x, 2, by=g) + diff(z) + lag(h)",
    "y ~ x + C(site):C(k)",
]


@pytest.fixture(scope="module")
def table(survey):
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(240) * 1777, "min")
    more = {"when": when, "quarter_start": when.to_period("Q").start_time, "flag": survey.z > 4}
    return survey.assign(**more, gap=survey.x.shift().where(survey.z > 2), g2=np.roll(survey.g, 1))


@pytest.mark.filterwarnings("ignore:.*cannot be estimated")
@pytest.mark.parametrize("formula", FORMULAS)
def test_records_predict_as_a_table_does(table, formula):
    fit = ds.fit(formula, table)
    expected = fit.predict(table)
    as_text = [
        {name.upper(): "" if pd.isna(cell) else f" {cell}" for name, cell in row.items()}
        for row in table.to_dict("records")
    ]
    for records in (table.to_dict("records"), list(table.itertuples()), pl.from_pandas(table).to_dicts(), as_text):
        assert pickle.loads(pickle.dumps(fit)).predict(records) == pytest.approx(expected, rel=1e-12, nan_ok=True)
    for row in () if "lag" in formula else (0, 17, 239):
        for record in (table.iloc[row], table.iloc[row].to_dict()):
            assert fit.predict(record) == pytest.approx(expected[row : row + 1], rel=1e-12, nan_ok=True)


def test_date_parts_against_pythons_own():
    rng = np.random.default_rng(0)
    times = [datetime.datetime(1890, 1, 1) + datetime.timedelta(hours=int(k)) for k in rng.integers(0, 2e6, 300)]
    times += [datetime.datetime(1969, 12, 20) + datetime.timedelta(hours=k) for k in range(600)]
    parts = {"year": "%Y", "month": "%m", "day": "%d", "weekday": "%u", "hour": "%H", "dayofyear": "%j"}
    for part, code in parts.items():
        for own in (times, times[300:]):
            fit = ds.fit(f"y ~ {part}(t)", {"t": own, "y": [int(time.strftime(code)) for time in own]})
            assert [fit.intercept, *fit.coef, fit.rmse] == pytest.approx([0, 1, 0], abs=1e-9)


def test_a_record_by_hand():
    fit = ds.fit("y ~ x + g", {"x": [0, 1, 0, 1], "g": ["a", "a", "NA", "NA"], "y": [1, 3, 11, 13]})
    assert fit.predict({"x": Decimal("2.5"), "g": "NA", "tags": [1, 2]}) == pytest.approx([16])
    assert fit.predict(collections.OrderedDict(x=np.array(1), g=np.str_("a"))) == pytest.approx([3])
    assert fit.predict([{"x": 1, "g": "a"}, {"g": "a"}, {"x": "NA", "g": "a"}]) == pytest.approx(
        [3, np.nan, np.nan], nan_ok=True
    )
    assert fit.predict([]).shape == (0,)
    assert fit.evaluate([{"x": 1, "g": "a", "y": 5}]).mae == pytest.approx(2)
    for record, message in [
        ({"x": 1}, "no column 'g'"),
        ({"x": "1,5", "g": "a"}, "column 'x': give a plain number"),
        ({"x": [1], "g": "a"}, "column 'x': give a plain number"),
        ({"x": 1, "g": "c"}, "never saw"),
        ({"x": np.inf, "g": "a"}, "infinite"),
        ([{"x": 1, "g": "a"}, 4], "Row 1 is a int"),
    ]:
        with pytest.raises(ds.DataError, match=message):
            fit.predict(record)


def test_a_record_is_read_as_the_models_file_was(tmp_path):
    (tmp_path / "t.csv").write_text("d;x;y\n13.01.2024;1,5;1\n02.03.2024;-99;2\n20.03.2024;2,5;4\n01.04.2024;0,5;3\n")
    fit = ds.fit("y ~ d + x", ds.read(tmp_path / "t.csv", missing=[-99]))
    assert fit.predict([{"d": "01.04.2024", "x": "0,5"}, {"d": "2024-01-13", "x": -99.0}]) == pytest.approx(
        [3, np.nan], nan_ok=True
    )
    with pytest.raises(ds.DataError, match="plain number"):
        fit.predict({"d": "2024-01-13", "x": "1.500"})


def test_records_after_a_fit_of_arrays(survey):
    for names in (["x", "z"], ["x"]):
        fit = ds.fit(survey[names], survey.y)
        for new in (survey.iloc[3], survey.iloc[3].to_dict(), [survey.iloc[3].to_dict()], survey[names].iloc[3]):
            assert fit.predict(new) == pytest.approx(fit.predict(survey)[3:4])
    assert len(fit.predict(survey.x)) == 240


FORKING = """
import os, signal, sys, pickle, downslope as ds
records = pickle.load(open("records", "rb"))
if sys.argv[1] == "polars":
    ds.fit("y ~ x + g", records * 200)
models = [ds.load(name) for name in sorted(os.listdir()) if name.endswith(".json")]
before = [repr((model.predict(records[5]), model.predict(records * 99, errors="nan").sum())) for model in models]
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(30)
after = [repr((model.predict(records[5]), model.predict(records * 99, errors="nan").sum())) for model in models]
assert len(models[0].interval(records[0])) == 1
os._exit(before != after)
"""


@pytest.mark.parametrize("first", ["nothing", "polars"])
def test_records_after_a_fork(table, first, tmp_path):
    models = [ds.fit(formula, table) for formula in FORMULAS]
    models += [ds.fit_by("y ~ x", table, by="g"), ds.fit(table[["x", "k"]], table.y)]
    for number, model in enumerate(models):
        model.save(tmp_path / f"{number:02}.json")
    (tmp_path / "records").write_bytes(pickle.dumps(table.to_dict("records")))
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKING, first], cwd=tmp_path, check=True, timeout=100)


@pytest.mark.filterwarnings("error")
def test_errors_nan(survey, tmp_path):
    fit = ds.fit("y ~ log(z) + cut(w, [0, 2, 4]) + C(k) | g", survey)
    new = survey[:8].copy()
    new.loc[0, "z"], new.loc[1, "w"], new.loc[2, "k"], new.loc[3, "g"], new.loc[4, "z"] = 0, 9, 5, "new", np.inf
    new.loc[5, "z"] = np.nan
    new.to_csv(tmp_path / "new.csv", index=False)
    for rows in (new, new.to_dict("records"), tmp_path / "new.csv", dd.from_pandas(new, npartitions=3)):
        assert fit.predict(rows, errors="nan") == pytest.approx([np.nan] * 6 + [*fit.predict(new[6:])], nan_ok=True)
        with pytest.raises(ds.DataError):
            fit.predict(rows)
    assert ds.Model([2.0]).predict([1, np.inf], errors="nan") == pytest.approx([2, np.nan], nan_ok=True)
    with pytest.raises(ds.DataError, match="errors must be one of"):
        fit.predict(new, errors="ignore")


def test_scoring_in_the_shell(tmp_path):
    ds.fit("y ~ x + g", {"x": [0, 1, 0, 1], "g": [*"aabb"], "y": [1, 3, 11, 13]}).save(tmp_path / "m.json")
    lines = [
        "x,g,count,share,zip,id,note",
        "1,a,3,0.5,007,12345678901234567890,=1",
        "2,c,NA,1e-3,120,1,",
        ",b,-4,2,5,2,x",
    ]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    command = [sys.executable, "-m", "downslope", "predict", "m.json", "t.csv", "-o"]
    refused = subprocess.run([*command, "out.csv"], cwd=tmp_path, capture_output=True, text=True)
    assert "errors is --errors" in refused.stderr
    assert not (tmp_path / "out.csv").exists()
    for name in ("out.parquet", "out.tsv.gz"):
        done = subprocess.run(
            [*command, name, "--errors", "nan"], cwd=tmp_path, capture_output=True, text=True, check=True
        )
        assert "No prediction for 1 row" in done.stderr
    found = pl.read_parquet(tmp_path / "out.parquet")
    assert found["count", "share", "zip"].rows() == [(3, 0.5, "007"), (None, 0.001, "120"), (-4, 2.0, "5")]
    assert (found["count"].dtype, found["id"][0]) == (pl.Int64, "12345678901234567890")
    assert found["prediction"].to_list() == [pytest.approx(3), None, None]
    assert gzip.decompress((tmp_path / "out.tsv.gz").read_bytes()).decode().splitlines()[1].split("\t")[6] == "'=1"


def test_lazy_predictions(survey):
    frame, fit = dd.from_pandas(survey, npartitions=4), ds.fit("y ~ x + g", survey)
    assert isinstance(fit.predict(frame), np.ndarray)
    some = frame[frame.z > 8.9]  # with an empty partition
    assert_close(some.assign(p=fit.predict(some, lazy=True)).compute().p, fit.predict(survey[survey.z > 8.9]))
    both = ds.fit("y + z ~ x", survey)
    assert_close(both.predict(frame, lazy=True)["z"].compute(), both.predict(survey)[:, 1])
    X, y = planted(50, 4)
    for target in (y, np.column_stack([y, -y])):
        lazy = ds.fit(X, target).predict(da.from_array(X, chunks=(7, 3)), lazy=True)
        assert lazy.shape == target.shape
        assert_close(lazy.compute(), ds.fit(X, target).predict(X))
    for model, new in ((fit, survey), (ds.fit("y ~ lag(x)", survey), frame)):
        with pytest.raises(ds.DataError, match="lazy is for"):
            model.predict(new, lazy=True)


def days_of_flights(seed, days, each):
    rng, n = np.random.default_rng(seed), days * each
    day, order = np.arange(n) // each, rng.permutation(40)
    table = pd.DataFrame({"day": day, "x": rng.normal(5, 1, n), "stamp": 1.7e9 + 3600.0 * np.arange(n)})
    table["dest"] = [f"d{order[k]:02}" for k in rng.integers(0, 1 + day * 39 // days)]
    table["gate"] = rng.integers(-day * 3 // days, 2)
    table["region"] = table.dest.str[1]  # which dest explains
    table["y"] = table.x + table.dest.str[2].astype(int) + table.gate + rng.normal(size=n)
    return table


@pytest.mark.parametrize("formula", ["y ~ x + stamp + dest + region + C(gate)", "y ~ x * region + region:C(gate)"])
def test_a_year_of_daily_updates(formula):
    table = days_of_flights(0, 365, 12)
    fit = ds.fit(formula, table[table.day == 0])
    for day in range(1, 365):
        fit = fit.with_rows(table[table.day == day])
    whole = ds.fit(formula, table)
    assert (fit.names, fit.aliased, fit.n) == (whole.names, whole.aliased, whole.n)
    assert fit.predict(table) == pytest.approx(whole.predict(table), abs=1e-9)
    assert fit.std_errors == pytest.approx(whole.std_errors, rel=1e-9, nan_ok=True)


@given(
    seed=st.integers(0, 10**6),
    formula=st.sampled_from(
        [
            "x * dest",
            "region:C(gate) + x:dest",
            "dest + x - 1",
            "x:region - 1",
            "region * C(gate) * x",
            "C(gate, ref=0) * x",
        ]
    ),
    options=st.sampled_from([{}, {"l2": 0.1}, {"l2": ds.Scaled(0.1)}, {"l1": 0.02, "l2": 0.01, "bounds": (-1, 1)}]),
    decay=st.sampled_from([1.0, 0.8]),
)
@settings(max_examples=30)
def test_updates_are_one_fit(seed, formula, options, decay):
    table = days_of_flights(seed, 5, 30)
    fit = ds.fit(f"y ~ {formula}", table[table.day == 0], **options)
    for day in range(1, 5):
        fit.save(file := io.BytesIO())
        fit = ds.load(io.BytesIO(file.getvalue())).with_rows(table[table.day == day], decay=decay)
    whole = ds.fit(f"y ~ {formula}", table, weights=decay ** (4 - table.day), **options)
    assert (fit.names, fit.aliased) == (whole.names, whole.aliased)
    assert fit.coef == pytest.approx(whole.coef, rel=1e-8, abs=1e-9)
    if decay == 1:  # test_decay.py has the standard errors after decay
        assert [*fit.std_errors, fit.aic] == pytest.approx([*whole.std_errors, whole.aic], rel=1e-8, nan_ok=True)


def test_updates_without_rows_and_with_typos(survey, tmp_path):
    fit = ds.fit("y ~ x + g", survey)
    (tmp_path / "empty.csv").write_text("x,g,y\n")
    for empty in (survey[:0], [], tmp_path / "empty.csv", survey[:3].assign(x=np.nan), pl.from_pandas(survey).clear()):
        same = fit.with_rows(empty)
        assert_close([*same.coef, same.n], [*fit.coef, 240])
    assert fit.with_rows(survey[:3].assign(x=np.nan)).n_dropped == 3
    twice = fit.with_rows(survey[:0], decay=0.5).with_rows(survey[:9], decay=0.5)
    assert_close(twice.coef, fit.with_rows(survey[:9], decay=0.25).coef)
    assert any("decay" in note for note in twice.notes)
    assert ds.fit(*planted(9, 2)).with_rows(np.empty((0, 2)), np.empty(0)).n == 9
    with pytest.raises(ds.DataError, match="Row 0.*'A' and 'a' differ only"):
        fit.with_rows({"x": 1, "g": "A", "y": 2})
    for decay in (0, 1.5, "half"):
        with pytest.raises(ds.DataError, match="decay"):
            fit.with_rows(survey, decay=decay)


def test_levels_keep_an_order_of_their_own(survey):
    ordered = survey.assign(g=pd.Categorical(survey.g, ["c", "a", "b"]))
    first = ds.fit("y ~ g", ordered[ordered.g != "a"])
    assert first.with_rows(ordered[ordered.g == "a"]).names == ["g[T.a]", "g[T.b]"]
    assert first.with_rows(survey[survey.g == "a"]).names == ["g[T.b]", "g[T.a]"]


def test_updates_in_the_shell(shell, tmp_path):
    table = days_of_flights(1, 5, 30)
    for day, rows in table.groupby("day"):
        rows.to_csv(tmp_path / f"{day}.csv", index=False)
    shell("fit", "0.csv", "y ~ x + dest", "--save", "m.json")
    assert "30 rows added" in shell("update", "m.json", "1.csv")
    before = (tmp_path / "m.json").read_bytes()
    (tmp_path / "bad.csv").write_text("x,dest,y\n1,d01,many\n")
    assert "many" in shell("update", "m.json", "bad.csv", status=2)
    shell("update", "m.json", "2.csv", "--decay", "0.5", "-o", "other.json")
    assert (tmp_path / "m.json").read_bytes() == before
    command = [sys.executable, "-m", "downslope", "update", "m.json"]
    assert [run.wait() for run in [subprocess.Popen([*command, f"{day}.csv"], cwd=tmp_path) for day in (2, 3, 4)]] == [
        0
    ] * 3
    assert_close(ds.load(tmp_path / "m.json").predict(table), ds.fit("y ~ x + dest", table).predict(table), 1e-10)
    shell("fit", "0.csv", "y ~ x", "--save", "small.json", "--predict-only")
    assert "predict_only" in shell("update", "small.json", "1.csv", status=2)


@pytest.mark.parametrize("l2", [0.0, 0.1])
def test_a_wide_model_is_saved_compactly(l2):
    X, y = planted(2100, 1900)
    X[:, 7] = X[:, 3]
    fit, whole, bare = ds.fit(X, y, l2=l2), io.BytesIO(), io.BytesIO()
    fit.save(whole)
    fit.save(bare, predict_only=True)
    assert len(whole.getvalue()) < 25e6
    assert len(bare.getvalue()) < 3e5
    loaded, small = (ds.load(io.BytesIO(file.getvalue())) for file in (whole, bare))
    assert loaded.std_errors == pytest.approx(fit.std_errors, rel=1e-12, nan_ok=True)
    assert (small.predict(X) == fit.predict(X)).all()
    assert small.r2 == fit.r2
    with pytest.raises(ds.DataError, match="predict_only"):
        small.interval(X)


def test_open_files(survey, tmp_path):
    fit = ds.fit("y ~ x + g", survey, se="hc1")
    for opener, kind in ((open, ""), (open, "b"), (gzip.open, "b"), (gzip.open, "t")):
        with opener(tmp_path / "m", f"w{kind}") as file:
            fit.save(file)
        with opener(tmp_path / "m", f"r{kind}") as file:
            assert str(ds.load(file)) == str(fit)
            assert not file.closed
    with pytest.raises(ds.DataError, match="closed"):
        fit.save(file)
    with pytest.raises(ds.DataError, match="not a downslope model"):
        ds.load(io.BytesIO(b"x,y"))


def test_an_integer_beyond_float64_is_infinite():
    fit = ds.fit("y ~ x", {"x": [1, 2, 4], "y": [1, 3, 4]})
    assert np.isnan(fit.predict({"x": 10**400}, errors="nan")).all()
    with pytest.raises(ds.DataError, match="infinite"):
        fit.predict({"x": "1" + "0" * 400})
