"""Input that could give a wrong result without notice: dates as numbers, short rows, two-digit years, year order."""

import datetime
import io
import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import downslope as ds
from downslope.design import learning
from downslope.errors import DataError, FormulaError
from downslope.tables.query_order import find_order_hazard

RNG = np.random.default_rng(0)
START = pd.Timestamp("2003-01-01") + pd.to_timedelta(RNG.integers(0, 1500, 60), "D")
DATED = pd.DataFrame({"day": START, "end": START + pd.to_timedelta(RNG.integers(0, 60, 60), "D")}).assign(
    y=RNG.normal(size=60), cohort=RNG.integers(2003, 2007, 60)
)


def reload_model(model, **options):
    model.save(buffer := io.StringIO(), **options)
    return ds.load(io.StringIO(buffer.getvalue())), buffer.getvalue()


@pytest.mark.parametrize(
    "term",
    [
        *("I(day >= 2005)", "I(2005 < day)", "I(day == 2005)", "I(day + 7 > 2005)", "I(day >= cohort)"),
        *("I(day == cohort)", "I(day - 2005 > 0)", "I((day + end) / 2 > 2005)", "I(lag(day, time=end) > 2005)"),
        *("I((y > 0) & (day > 2005))", "I(day - 2005)", "I(((day - 2005) / 10)^2)", "I(2024 - day)"),
        *("log(cohort - day)", "cut(day, [-inf, 2005, inf])", "bs(day, knots=[2005])", "cohort | I(day > 2005)"),
    ],
)
def test_date_is_not_mistaken_for_a_year(term):
    with pytest.raises(FormulaError, match=r"days since 1970.*year\(day\)"):
        ds.fit(f"y ~ {term}", DATED.drop_duplicates("end"))


DAYS = (DATED.day - pd.Timestamp("1970-01-01")).dt.days
LENGTHS = (DATED.end - DATED.day).dt.days


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(end - day > 30)", LENGTHS > 30),
        ("I(end > day + 30)", LENGTHS > 30),
        ("I(abs(day - end) <= 30)", LENGTHS <= 30),
        ("I(2000 - day + end)", LENGTHS + 2000),
        ("I(end - day - cohort)", LENGTHS - DATED.cohort),
        ("I(year(day) >= 2005)", DATED.day >= "2005"),
        ("I(day >= '2005-01-01')", DATED.day >= "2005"),
        ("I(day - 7)", DAYS - 7),
        ("I(day / 365.25 + 1970 > 2005)", DAYS / 365.25 > 35),
        ("I(scale(day) > 0)", DAYS.mean() < DAYS),
    ],
)
def test_meaningful_date_arithmetic_is_accepted(term, expected):
    slope = np.polyfit(expected.astype(float), DATED.y, 1)[0]
    assert_allclose(ds.fit(f"y ~ {term}", DATED).coef, [slope], rtol=1e-8)


def test_saved_model_that_compares_a_date_with_a_number_still_loads(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(learning, "validate_date_arithmetic", lambda *_: None)
        fit = ds.fit("y ~ I(day >= 12800)", DATED)
    assert_allclose(reload_model(fit)[0].predict(DATED), fit.predict(DATED))


def write_rows(path, header, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header.split(), *rows]))
    return path


def create_rows(row_count, means=(0, 0, 0, 0)):
    return (np.random.default_rng(1).normal(size=(row_count, len(means))) + means).round(4).tolist()


@pytest.mark.parametrize(("row_count", "index"), [(5, 2), (100, 0), (100, 99), (150_000, 149_999)])
@pytest.mark.parametrize("omitted", [0, 1, 2])
def test_isolated_short_row_is_ambiguous(row_count, index, omitted, tmp_path):
    rows = create_rows(row_count)
    del rows[index][omitted]
    path = write_rows(tmp_path / "a.csv", "y x z w", rows)
    with pytest.raises(DataError, match=rf"line {index + 2}\b.*3 cells.*4 columns.*empty one or NA"):
        ds.fit("y ~ x", path)
    assert ds.fit("y ~ x + w", path).n == row_count - 1
    assert ds.fit("y ~ x", pl.read_csv(path)).n == row_count


@pytest.mark.parametrize("label", ["plain", '"a, b"', '"a\nb, c"', ' "padded, b"'])
def test_shift_is_found_among_trimmed_rows(label, tmp_path):
    rows = [[label, *row] for row in create_rows(200, (0, 50, 900, 10))]
    trimmed = [row[:-1] if index % 3 == 0 else row for index, row in enumerate(rows)]
    expected = np.polyfit([row[2] for row in rows], [row[1] for row in rows], 1)[0]
    assert_allclose(ds.fit("y ~ x", write_rows(tmp_path / "a.csv", "name y x z w", trimmed)).coef, [expected])
    trimmed[100] = [*rows[100][:2], *rows[100][3:]]
    with pytest.raises(DataError, match=rf"line {102 + 100 * label.count('\n')}\b.*'x' belongs to 'z'"):
        ds.fit("y ~ x", write_rows(tmp_path / "a.csv", "name y x z w", trimmed))


def test_shifted_label_is_found_among_trimmed_rows(tmp_path):
    rows = [[y, "ab"[k % 2], "uvw"[k % 3], "pq"[k % 4 > 1]] for k, (y, *_) in enumerate(create_rows(90))]
    rows = [row[:3] if k % 5 == 0 else row for k, row in enumerate(rows)]
    assert ds.fit("y ~ g", write_rows(tmp_path / "a.csv", "y g h i", rows)).n == 90
    del rows[41][1]
    with pytest.raises(DataError, match=r"line 43\b"):
        ds.fit("y ~ g", write_rows(tmp_path / "a.csv", "y g h i", rows))


@pytest.mark.parametrize("seed", range(10))
def test_trimmed_files_are_read(seed, tmp_path):
    rng = np.random.default_rng(seed)
    values = rng.lognormal(size=(row_count := int(rng.integers(60, 400)), 8)).round(3)
    rows = [row[:length] for row, length in zip(values.tolist(), rng.integers(2, 9, row_count))]
    fit = ds.fit("y ~ x", write_rows(tmp_path / "a.csv", "y x a b c d e f", rows))
    assert_allclose(fit.coef, np.polyfit(values[:, 1], values[:, 0], 1)[:1])
    note_count = int(rng.choice([0, 1, 20, row_count - 1]))
    rows = [[*row[:2], "ab"[k % 2], *[f"note {k}"] * (k < note_count)] for k, row in enumerate(values.tolist())]
    assert ds.fit("y ~ x + g", write_rows(tmp_path / "a.csv", "y x g notes", rows)).n == row_count


def write_births(path, years, pattern):
    dates = [datetime.datetime(year, 1 + k % 12, 13 + k % 15, 14, 30) for k, year in enumerate(years)]
    rows = [[year + date.month / 12, f'"{date:{pattern}}"'] for year, date in zip(years, dates)]
    return write_rows(path, "y born", rows), dates


@pytest.mark.parametrize("pattern", ["%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%B %d, %y", "%m/%d/%y %I:%M %p"])
@pytest.mark.parametrize("years", [[1938, 1975, 1995, 2004], [1950, 1968, 1969, 1980], [1932, 1935, 1941, 1944]])
def test_ambiguous_century_is_an_error_whose_remedy_works(years, pattern, tmp_path):
    path, dates = write_births(tmp_path / "a.csv", years, pattern)
    with pytest.raises(DataError, match="either century") as error:
        ds.fit("y ~ year(born)", path)
    past, future = re.findall(r'"(%[^"]*)"', str(error.value))
    fit = reload_model(ds.fit("y ~ year(born)", ds.read(path, date_format=past)))[0]
    expected = fit.intercept + fit.coef * np.array(years)
    assert_allclose(fit.coef, np.polyfit(years, pl.read_csv(path)["y"], 1)[:1])
    assert_allclose(fit.predict(path), expected)
    assert_allclose(fit.predict({"born": f"{dates[0]:{pattern}}"}), expected[0])
    later_years = [year + 100 * (year < 1969) for year in years]
    assert_allclose(fit.predict(ds.read(path, date_format=future)), fit.intercept + fit.coef * np.array(later_years))
    with pytest.raises(DataError, match="either century"):
        ds.fit("y ~ born", ds.read(path, date_format=pattern))


@pytest.mark.parametrize("date_format", [None, "%m/%d/%y"])
def test_two_digit_years_from_1969_to_2029_are_read(date_format, tmp_path):
    path, _ = write_births(tmp_path / "a.csv", years := [1969, 1999, 2000, 2029], "%m/%d/%y")
    fit = ds.fit("y ~ year(born)", ds.read(path, date_format=date_format))
    assert_allclose(fit.coef, np.polyfit(years, pl.read_csv(path)["y"], 1)[:1])


def test_ambiguous_century_is_found_late_and_does_not_change_the_field_order(tmp_path):
    rows = [[k % 7, f"1/{13 + k % 9}/95"] for k in range(200_000)]
    with pytest.raises(DataError, match=r"line 200002.*either century"):
        ds.fit("y ~ born", write_rows(tmp_path / "a.csv", "y born", [*rows, [1, "1/31/38"]]))
    with pytest.raises(DataError, match="date_format"):
        ds.fit("y ~ born", write_rows(tmp_path / "a.csv", "y born", [[k, f"{13 + k}/01/30"] for k in range(9)]))


def create_series(years, name="year"):
    rng = np.random.default_rng(2)
    return pd.DataFrame({name: years, "x": rng.normal(size=len(years)), "y": rng.normal(size=len(years))})


@pytest.mark.parametrize(
    ("name", "periods"),
    [
        ("year", np.arange(2000, 2012)),
        ("Fiscal_Year", np.arange(1960, 2020, 5)),
        ("when", pd.period_range("2000", periods=12, freq="Y")),
        ("when", pd.period_range("2000", periods=12, freq="Q")),
    ],
)
def test_lag_rejects_years_that_run_backwards_or_restart(name, periods, tmp_path):
    table = create_series(periods, name)
    fit = ds.fit("y ~ lag(x)", table)
    for call in (lambda rows: ds.fit("y ~ lag(x)", rows), fit.predict):
        with pytest.raises(DataError, match=f"{name} runs backwards.*time={name}"):
            call(table[::-1])
    if name != "Fiscal_Year":  # its years are five apart
        assert_allclose(ds.fit(f"y ~ lag(x, time={name})", table[::-1]).coef, fit.coef)
    panel = pd.concat([table.assign(firm="a"), table.assign(firm="b")], ignore_index=True)
    with pytest.raises(DataError, match=f"{name} restarts.*by="):
        ds.fit("y ~ lag(x)", panel)
    assert ds.fit("y ~ lag(x, by=firm)", panel).n == 22
    with pytest.raises(DataError, match="runs backwards"):
        ds.fit("y ~ lag(x, by=firm)", panel[::-1])
    if name == "year":
        table[::-1].to_csv(tmp_path / "a.csv", index=False)
        for rows in (tmp_path / "a.csv", table[::-1].to_dict("records")):
            with pytest.raises(DataError, match="runs backwards"):
                fit.predict(rows)


def test_lag_accepts_year_columns_that_do_not_contradict_it():
    rng = np.random.default_rng(3)
    for year_count in (2, 3, 4, 10):  # model years, in order of sale
        for row_count in (12, 30, 300):
            assert ds.fit("y ~ lag(x)", create_series(2000 + rng.integers(0, year_count, row_count))).n == row_count - 1
    stacked = create_series(np.tile(np.arange(2000, 2010), 3))
    assert ds.fit("y ~ lag(x)", stacked.assign(y=stacked.y.where(stacked.year > 2000))).n == 27
    assert ds.fit("y ~ lag(x)", stacked.assign(t=np.arange(30))).n == 29
    assert ds.fit("y ~ lag(x)", create_series(np.tile(np.arange(12), 3), "period")).n == 35


def test_means_and_pairs_warn_outside_the_knots():
    table = create_series(np.arange(50))
    fit = ds.fit("y ~ bs(x, 4)", table)
    fit.means("x", table, at={"x": [0.0, 1.0]})
    for question in (fit.means, fit.pairs):
        with pytest.warns(UserWarning, match="boundary knots"):
            question("x", table, at={"x": [0.0, 9.0]})


def create_groups():
    rng = np.random.default_rng(4)
    columns = {"shop": np.repeat(list("abc"), 20), "firm": np.arange(60) // 4, "g": np.tile(["m", "n"], 30)}
    return pd.DataFrame(columns | {name: rng.normal(size=60) + 5 for name in ("x", "z", "y")})


@pytest.mark.parametrize("predict_only", [False, True])
@pytest.mark.parametrize(
    ("formula", "options", "changes"),
    [
        ("y ~ x + g | firm", {}, {"firm": 99}),
        ("y ~ x + g", {"holdout": 0.2, "split": "last"}, {}),
        ("y ~ poly(x, 2) + g", {}, {"shop": "d"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_group_file_has_no_level_without_a_fitted_row(formula, options, changes, predict_only):
    table = create_groups()
    table.loc[59, ["g", *changes]] = ["secret", *changes.values()]
    fits = ds.fit_by(formula, table, by="shop", **options)
    loaded, text = reload_model(fits, predict_only=predict_only)
    assert "secret" not in text
    assert "secret" not in reload_model(fits["a"])[1]
    assert_allclose(loaded.predict(table), fits.predict(table))
    assert json.loads(reload_model(loaded)[1])["encoding"] == json.loads(text)["encoding"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_saved_reason_for_an_unfitted_group_quotes_no_row():
    table = create_groups()
    table.loc[40:, "x"] = 7.654321
    fits = ds.fit_by("y ~ poly(x, 2)", table, by="shop")
    loaded, text = reload_model(fits)
    assert fits.statistics()["note"][2] not in text
    assert "not saved" in loaded.statistics()["note"][2]


@pytest.mark.parametrize("options", [{}, {"se": "hc1"}])
@pytest.mark.parametrize("predict_only", [False, True])
def test_groups_whose_fit_reveals_their_rows_are_not_saved(options, predict_only):
    table = create_groups()
    table.loc[:2, "shop"] = ["alone", "pair", "pair"]
    fits = ds.fit_by("y ~ x + z", table, by="shop", **options)
    with pytest.warns(UserWarning, match=f"omits the fit of {1 + predict_only} group"):
        loaded, text = reload_model(fits, predict_only=predict_only)
    assert "alone" not in text
    assert ("pair" in text) != predict_only
    expected = np.where(np.arange(60) < 1 + 2 * predict_only, np.nan, fits.predict(table))
    with pytest.warns(UserWarning, match="no prediction"):
        assert_allclose(loaded.predict(table), expected)
    with pytest.raises(DataError, match="cannot be saved"):
        reload_model(ds.fit_by("y ~ x + z", table[:2], by="shop"), predict_only=predict_only)


def test_keys_of_an_in_memory_source_are_checked_without_serializing_it(monkeypatch):
    source = pl.LazyFrame({"k": [3, 1, 2, 4], "tied": [1, 1, 2, 3], "x": [1.0, 2.0, 3.0, 4.0]})
    assert find_order_hazard(source.with_columns(k="tied").sort("k"))
    assert find_order_hazard(source.select("x", k=pl.col("k") // 2).sort("k"))
    assert find_order_hazard(source.filter(pl.col("x") > 1).sort("tied")) is None
    monkeypatch.delattr(pl.LazyFrame, "serialize")
    assert find_order_hazard(source.filter(pl.col("x") > 1).with_columns(z=pl.col("x") * 2).sort("k").drop("k")) is None
    assert find_order_hazard(source.join(source, on="k", maintain_order="left")) is None
    assert find_order_hazard(source.sort("tied"))


@pytest.mark.parametrize("label", ["plain", '"a, b"'])
def test_short_row_that_ends_in_an_empty_cell_is_checked(label, tmp_path):
    rows = [[label, *row[:3], row[3] if k % 2 else ""] for k, row in enumerate(create_rows(50))]
    assert ds.fit("y ~ x", write_rows(tmp_path / "a.csv", "name y x z w", rows)).n == 50
    del rows[10][2]
    with pytest.raises(DataError, match=r"line 12\b"):
        ds.fit("y ~ x", write_rows(tmp_path / "a.csv", "name y x z w", rows))
