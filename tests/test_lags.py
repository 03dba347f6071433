"""Lags, leads and differences by time, and the validation of row order where there is no time=."""

import itertools
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import REFERENCE, assert_close, needs_reference, parameters

import downslope as ds

KEYS = "by=firm, time=year"


def make_lag_panel(firm_count=60, year_count=5, seed=0):
    """Return a balanced panel, sorted by firm, where y is 2 times the firm's x of the previous year."""
    rng, row_count = np.random.default_rng(seed), firm_count * year_count
    table = pd.DataFrame({"firm": np.arange(firm_count).repeat(year_count)})
    table["year"] = np.tile(2001 + np.arange(year_count), firm_count)
    table["x"] = rng.normal(size=row_count) + np.repeat(3 * rng.normal(size=firm_count), year_count)
    table["y"] = 2 * table.groupby("firm").x.shift().fillna(table.x) + 0.3 * rng.normal(size=row_count)
    return table


def make_unbalanced_panel(seed=0):
    return make_lag_panel(25, 10, seed).sample(frac=0.8, random_state=seed).reset_index(drop=True)


def merge_lag(table, values, offset, by=("firm",), time="year"):
    """Return `values` at `time - offset`, by a pandas merge."""
    keys = table[[*by, time]].copy()
    if keys[time].dtype.kind == "M":
        keys[time] = keys[time].rank(method="dense")
    source = keys.assign(value=values).dropna(subset=keys.columns)
    return keys.merge(source.assign(**{time: source[time] + offset}), how="left").value.to_numpy()


def evaluate_term(term, training, new):
    """Return the term's values on `new`, recovered from the predictions of a one-term fit."""
    fit = ds.fit(f"y ~ 0 + {term}", training)
    return fit.predict(new) / fit.coef[0]


def make_series():
    x = np.random.default_rng(2).normal(size=61)
    return pd.DataFrame({"day": pd.date_range("2024-03-01", periods=60), "x": x[1:], "y": 2 * x[:-1]})


@pytest.mark.parametrize("seed", range(18))
def test_lags_match_a_merge_on_unbalanced_shuffled_panels(seed):
    rng, table = np.random.default_rng(seed), make_unbalanced_panel(seed)
    table["firm"] = [table.firm * 10**12, "f" + table.firm.astype(str), table.firm / 2][seed % 3]
    years = [
        table.year,
        table.year - 2005.0,
        table.year + 1000 * pd.factorize(table.firm)[0],  # too sparse for a lookup table
        pd.to_datetime((table.year - 2000) ** 2, unit="D"),
        table.year.mask(table.year == 2004, 1900),
        table.year.astype("Int16"),
    ]
    table["year"] = years[seed // 3]
    for name in ("firm", "year", "x") if seed % 3 else ():
        table[name] = table[name].mask(rng.random(len(table)) < 0.03)
    lag = merge_lag(table, table.x, 1)
    expected = {
        f"lag(x, {KEYS})": lag,
        f"lead(x, 3, {KEYS})": merge_lag(table, table.x, -3),
        f"diff(abs(x), k=2, {KEYS})": table.x.abs() - merge_lag(table, table.x.abs(), 2),
        f"lag(lag(x, {KEYS}), {KEYS})": merge_lag(table, lag, 1),
        f"lead(diff(x, {KEYS}), {KEYS})": merge_lag(table, table.x - lag, -1),
    }
    for term, values in expected.items():
        for new in (table, table.to_dict("records")):
            assert_close(evaluate_term(term, table, new), values, 1e-12, 1e-12)


def test_row_order_leads_and_units_of_two_columns(monkeypatch):
    monkeypatch.setattr("downslope.tables.table.SAMPLE_ROWS", 23)
    monkeypatch.setattr("downslope.tables.table.BATCH_ROWS", 23)
    table = make_unbalanced_panel().assign(a=lambda t: t.firm // 5, b=lambda t: (t.firm % 5).astype(str) + "b")
    by_firm = table.groupby("firm").x
    expected = {
        "lead(x)": table.x.shift(-1),
        "lead(x, 2, by=firm)": by_firm.shift(-2),
        "lag(lead(x))": table.x.shift(-1).shift(),
        "lag(x, 2, by=a^b)": by_firm.shift(2),
        "lag(x, by=a^b, time=year)": merge_lag(table, table.x, 1),
        f"lag(lag(x), {KEYS})": merge_lag(table, table.x.shift(), 1),
    }
    for term, values in expected.items():
        for new in (table, pl.from_pandas(table).lazy(), table.to_dict("records")):
            assert_close(evaluate_term(term, table, new), values, 1e-12)


def test_time_as_labels_and_empty_input(tmp_path):
    table = make_unbalanced_panel()
    expected, quarters = merge_lag(table, table.x, 1), pd.PeriodIndex.from_ordinals(table.year - 2000, freq="Q")
    for year in (
        table.year.astype("category"),
        table.year.astype(str),
        quarters,
        quarters.astype(str),
        table.year * 1.0,
        table.year.astype(str) + "-06-30",
    ):
        (labelled := table.assign(year=year)).to_csv(path := tmp_path / "t.csv", index=False)
        for training, new in itertools.product((labelled, path), (labelled, path, labelled.to_dict("records"))):
            assert_close(evaluate_term(f"lag(x, {KEYS})", training, new), expected)
    for new in ([], table[:0]):
        assert not len(evaluate_term(f"lag(x, {KEYS})", table, new))


@needs_reference
def test_lag_and_lead_match_fixest():
    answers = json.loads((REFERENCE / "extended" / "answers.json").read_text())
    (answer,) = [answer for answer in answers if answer["table"] == "Grunfeld_gaps.csv"]
    formula = f"inv ~ lag(value, {KEYS}) + lead(value, {KEYS}) | firm"
    assert formula in answer["call"]
    table = ds.fit(formula, REFERENCE / "extended" / answer["table"], cluster="firm").table()
    for name, expected in answer["expected"].items():
        assert_close(table[name], expected, answer["rtol"])


@pytest.mark.parametrize("kept_bytes", [0, 1 << 27])
def test_lags_by_time_through_every_source(tmp_path, monkeypatch, kept_bytes):
    import dask.dataframe as dd

    for name in ("SAMPLE_ROWS", "BATCH_ROWS"):
        monkeypatch.setattr(f"downslope.tables.table.{name}", 37)
    monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 2000)
    monkeypatch.setattr("downslope.tables.lags.MAX_KEPT_BYTES", kept_bytes)
    monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", kept_bytes)
    table = make_unbalanced_panel().assign(firm=lambda t: "f" + t.firm.astype(str))
    table["year"], table["g"] = pd.to_datetime(table.year.astype(str)), np.where(table.x > 0, "up", "down")
    merged = table.assign(a=merge_lag(table, table.x, 1), b=merge_lag(table, table.g, -1))
    expected = ds.fit("y ~ a + b", merged, se="hc1")
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet")
    formula, lazy = f"y ~ lag(x, {KEYS}) + lead(g, {KEYS})", pl.from_pandas(table).lazy()
    files = [tmp_path / "t.csv", tmp_path / "t.parquet"]
    for source in (*files, lazy, dd.from_pandas(table, 4), table.set_index(["firm", "year"])):
        fit = ds.fit(formula, source, se="hc1")
        assert_close([*parameters(fit), *fit.std_errors], [*parameters(expected), *expected.std_errors])
        fit.save(tmp_path / "model.json")
        assert_close(ds.load(tmp_path / "model.json").predict(source), expected.predict(merged))
    assert_close(pickle.loads(pickle.dumps(fit)).predict(table.to_dict("records")), expected.predict(merged))
    assert_close(ds.fit(formula, lazy.unique(), se="hc1").std_errors, expected.std_errors)


def test_lags_by_time_on_the_command_line(shell, tmp_path):
    table, formula = make_unbalanced_panel(), f"y ~ lag(x, {KEYS}) | firm"
    table.to_csv(tmp_path / "t.csv", index=False)
    shell("fit", "t.csv", formula, "--save", "model.json")
    shell("predict", "model.json", "t.csv", "-o", "out.csv")
    merged = table.assign(a=merge_lag(table, table.x, 1))
    assert_close(pd.read_csv(tmp_path / "out.csv").prediction, ds.fit("y ~ a | firm", merged).predict(merged))


def test_lags_by_time_with_other_features():
    table = make_unbalanced_panel().assign(sector=lambda t: t.firm % 2)
    term, merged = f"lag(x, {KEYS})", table.assign(a=merge_lag(table, table.x, 1))
    for compute in (
        lambda name, data: ds.fit(f"y ~ poly({name}, 2)", data, holdout=0.3).coef,
        lambda name, data: ds.cross_validate(f"y ~ {name}", data)["mse"],
        lambda name, data: ds.fit_by(f"y ~ {name}", data, by="sector").table()["estimate"],
        lambda name, data: ds.fit_by(f"y ~ {name}", data, by="sector", se="hc1").predict(data),
        lambda name, data: ds.rolling(f"y ~ {name}", data, 30, by="sector")[name],
        lambda name, data: ds.fit(f"y ~ {name} + I({name}^2)", data).slopes(name, data)["estimate"],
        lambda name, data: ds.fit(f"y ~ {name}", data).interval(data)["low"],
        lambda name, data: ds.plot.line(ds.fit(f"y ~ {name}", data), data).axes[0].lines[0].get_ydata(),
    ):
        assert_close(compute(term, table), compute("a", merged))
    with pytest.raises(ds.FormulaError, match=r"other groups' rows.*by=sector\^firm"):
        ds.fit_by("y ~ lead(x, time=year)", table, by=["sector", "firm"])


def test_the_repeated_hour_of_daylight_saving_time_is_in_order():
    table = make_series().assign(day=pd.date_range("2024-11-02 12:00", periods=60, freq="30min", tz="US/Eastern"))
    for term in ("lag(x)", "lag(x, time=day)"):
        fit = ds.fit(f"y ~ {term} + hour(day)", table)
        for new in (table, table.to_dict("records")):
            assert_close(fit.predict(new)[1:], table.y[1:], 1e-9)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("lag(x, time=year)", r"Several rows have year = 2001.*by="),
        ("lag(x, by=sector, time=year)", r"sector = 0, year = 2001.*by=a\^b"),
        ("lag(x, by=firm, time=half)", "integers or dates, but it has 1000.5"),
        ("lag(x, by=firm, time=label)", "time=label must hold integers or dates, but it has 'spring'"),
        ("lag(x, by=firm, time=yaer)", "Did you mean 'year'"),
        ("lag(x, by=year, time=year)", "different columns"),
        ("lag(x, time=log(year))", "time is a column"),
        ("lead(x, -1)", "whole number from 1"),
    ],
)
def test_invalid_keys_are_named(term, message):
    table = make_lag_panel().assign(sector=lambda t: t.firm % 2, half=lambda t: t.year / 2, label="spring")
    with pytest.raises(ds.DownslopeError, match=message):
        ds.fit(f"y ~ {term}", table)


def test_lag_respects_or_refuses_a_descending_datetime_index():
    table = make_series().set_index("day").rename_axis(None).assign(other=pd.Timestamp("2020-01-01"))[::-1]
    with pytest.raises(ds.DataError, match="index runs backwards.*time=index"):
        ds.fit("y ~ lag(x)", table)
    with pytest.raises(ds.DataError, match="runs backwards"):
        ds.fit("y ~ lag(x)", {"x": table.x, "y": table.y})
    assert_close(ds.fit("y ~ lag(x, time=index)", table).coef, [2])


def test_lag_is_diagnosed_when_date_column_decreases(tmp_path):
    make_series()[::-1].to_csv(tmp_path / "prices.csv", index=False)
    with pytest.raises(ds.DataError, match="line 3: day runs backwards.*time=day"):
        ds.fit("y ~ lag(x) + day", tmp_path / "prices.csv")
    assert ds.fit("y ~ lag(x, time=day) + day", tmp_path / "prices.csv").coef[0] == pytest.approx(2)


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y", "%d%b%Y"])
def test_the_only_date_column_is_checked_in_every_source(tmp_path, date_format):
    import dask.dataframe as dd
    import pyarrow as pa

    ascending = make_series().assign(day=pd.date_range("2020-01-01", periods=60, freq="MS"), code="A-17")

    def make_sources(table):
        table.to_csv(tmp_path / "t.csv", index=False, date_format=date_format)
        typed = [table, pl.from_pandas(table).lazy(), pa.table(table), dd.from_pandas(table.reset_index(drop=True), 3)]
        return [tmp_path / "t.csv", table.assign(day=table.day.dt.strftime(date_format))] + (
            [*typed, table.to_dict("records")] if date_format == "%Y-%m-%d" else []
        )

    for source in make_sources(ascending):
        assert_close((fit := ds.fit("y ~ lag(x)", source)).predict(source)[1:], ascending.y[1:])
    for source in make_sources(ascending[::-1]):
        for call in (fit.predict, fit.evaluate, lambda table: ds.fit("y ~ diff(x)", table)):
            with pytest.raises(ds.DataError, match="day runs backwards.*time=day"):
                call(source)


def test_dates_that_do_not_contradict_the_row_order():
    table = make_series()
    two_dates = table.assign(born=table.day.to_numpy()[::-1])
    unreadable = table.assign(day=[*table.day.astype(str)[:-1], "soon"], items=[[1]] * 60)
    for data in (two_dates, unreadable, table.assign(day=table.day.dt.to_period("M").dt.start_time)):
        assert_close(ds.fit("y ~ lag(x)", data).coef, [2])


def test_lag_does_not_cross_units_of_an_absorbed_factor():
    table = make_lag_panel(30, 4)
    for data in (table, table.sort_values(["year", "firm"])):
        for formula in ("y ~ lag(x) | firm + year", "y ~ lead(x) | firm", "diff(y) ~ x | firm"):
            with pytest.raises(ds.DataError, match="cross units.*by=firm"):
                ds.fit(formula, data)
        assert ds.fit("y ~ lag(x, by=firm) | firm + year", data).n == 90


def test_lag_without_by_is_diagnosed_with_absorbed_effects():
    table = make_lag_panel().assign(sector=lambda t: t.firm // 10)
    for formula in (
        "y ~ lag(x) | firm + year",
        "y ~ lag(x) | year",
        "y ~ lag(x, by=sector) | firm + year",
        "y ~ lag(x, by=year) | firm + year",
    ):
        with pytest.raises(ds.DataError, match="by="):
            ds.fit(formula, table)


PERIODS = {
    "year": lambda year: year,
    "jahr": lambda year: year,
    "wave": lambda year: "w" + (year - 1993).astype(str),
    "when": lambda year: pd.to_datetime(year.astype(str)),
    "period": lambda year: (year - 2001 + 10) // 12 * 100 + (year - 2001 + 10) % 12 + 202001,
    "biennial": lambda year: 2.0 * year,
    "month": lambda year: (year - 2001 + 9) % 12 + 1,
}


def recode_period(table, name):
    return table.drop(columns="year").assign(**{name: PERIODS[name](table.year)})


@pytest.mark.parametrize("name", PERIODS)
def test_lag_is_diagnosed_when_absorbed_year_decreases(name):
    table = recode_period(make_lag_panel(), name)
    for data in (table[::-1], table.sample(frac=1, random_state=0)):
        with pytest.raises(ds.DataError, match=f"time={name}"):
            ds.fit(f"y ~ lag(x, by=firm) | firm + {name}", data)


@pytest.mark.parametrize("name", PERIODS)
def test_lag_is_diagnosed_when_absorbed_year_has_gaps(name):
    table = make_lag_panel()[np.random.default_rng(2).random(300) > 0.2]
    with pytest.raises(ds.DataError, match=f"time={name}"):
        ds.fit(f"y ~ lag(x, by=firm) | firm + {name}", recode_period(table, name))
    assert ds.fit(f"y ~ lag(x, {KEYS}) | firm + year", table).coef[0] == pytest.approx(2, abs=0.1)


def test_gaps_that_only_the_values_or_other_columns_show():
    table = make_lag_panel().assign(sector=lambda t: t.firm % 3, day=lambda t: pd.to_datetime(t.year.astype(str)))
    for formula, data in [
        ("firm + year", table[table.year != 2003].drop(columns="day")),
        ("firm + sector^year", table.drop(7)),
        ("firm", table.drop(7).drop(columns="day")),
        ("firm", table.drop(7).drop(columns="year")),
        ("firm + year(day)", table.drop(7).drop(columns="year")),
    ]:
        with pytest.raises(ds.DataError, match="gap.*time="):
            ds.fit(f"y ~ lag(x, by=firm) | {formula}", data)
    fit = ds.fit("y ~ lag(x, by=firm) | firm + year", table)
    for new in (table.drop(7), table.drop(7).to_dict("records")):
        with pytest.raises(ds.DataError, match="gap.*time=year"):
            fit.predict(new)


@pytest.mark.parametrize("name", PERIODS)
def test_valid_panels_raise_nothing(name):
    rng, table = np.random.default_rng(0), make_lag_panel()
    table = table[(table.year - 2001 >= table.firm % 2) & (2005 - table.year >= table.firm % 3 // 2)]  # entry and exit
    table = table.assign(sector=table.firm % 4, auditor=rng.integers(0, 12, len(table)))
    table["manager"] = 2 * table.firm + (table.year > 2002)
    for data in (table, table.sort_values(["year", "firm"]), table.sample(frac=1, random_state=0).sort_values("year")):
        merged = recode_period(data.assign(a=merge_lag(data, data.x, 1)), name)
        for effects in ("firm", name, f"firm + sector^{name}", f"firm + auditor + {name}"):
            fit = ds.fit(f"y ~ lag(x, by=firm) | {effects}", merged)
            assert_close(fit.coef, ds.fit(f"y ~ a | {effects}", merged).coef)
    assert ds.fit("y ~ lag(x, by=firm) | manager + year", table).coef[0] == pytest.approx(2, abs=0.1)


def test_seasonal_effects_and_irregular_events_raise_nothing():
    table = make_series().assign(weekday=lambda t: t.day.dt.day_of_week, month=lambda t: t.day.dt.month)
    for effects in ("weekday + month", "weekday(day)"):
        assert_close(ds.fit(f"y ~ lag(x) | {effects}", table).coef, [2])
    table["user"] = np.random.default_rng(0).integers(0, 6, 60)
    assert ds.fit("y ~ lag(x, by=user) | user", table.drop(columns="weekday")).n == 54
