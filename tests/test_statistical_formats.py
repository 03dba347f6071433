"""Dates, durations and value labels in Stata, SAS, SPSS and Excel files do not depend on how they are displayed."""

import datetime

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xlsxwriter
from oracles import assert_close

import downslope as ds

ROW_COUNT = 40
ROW_INDICES = np.arange(float(ROW_COUNT))
RESPONSE = 2 * ROW_INDICES + np.random.default_rng(0).normal(size=ROW_COUNT)
DATES = pd.date_range("1955-03-01", periods=ROW_COUNT, freq="611D")
TIMES = DATES + pd.to_timedelta(3601.25 * ROW_INDICES, unit="s")
DAY_SECONDS = 86_400


def count_seconds(times, epoch="1960-01-01"):
    return np.array([(time - datetime.datetime.fromisoformat(epoch)).total_seconds() for time in times.to_pydatetime()])


def assert_reads_as(write_file, display_format, stored, expected_days, tmp_path):
    """Compare every value, through the residuals of a model whose prediction is zero."""
    path = tmp_path / "table"
    frame = pd.DataFrame({"t": [*stored, np.nan], "x": 1.0})
    write_file(frame, path, variable_format={"t": display_format})
    model = ds.fit("y ~ I(t)", {"t": expected_days, "y": (days := convert_to_days(expected_days))})
    assert_close(model.predict(path), [*days, np.nan], 0, 1e-7)


def convert_to_days(values):
    values = pd.Series(values)
    return ((values if values.dtype.kind == "m" else values - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()


@pytest.mark.parametrize("display_format", ["%td", "%d", "%tdDD/NN/CCYY", "%tdMon_DD,_CCYY", "%dD_m_Y", "%-td", "%-d"])
def test_stata_dates_do_not_depend_on_the_display_format(display_format, tmp_path):
    assert_reads_as(pyreadstat.write_dta, display_format, count_seconds(DATES) / DAY_SECONDS, DATES, tmp_path)


@pytest.mark.parametrize("display_format", ["%tc", "%-tc", "%tcHH:MM", "%tcDDmonCCYY_HH:MM:SS"])
def test_stata_datetimes_do_not_depend_on_the_display_format(display_format, tmp_path):
    assert_reads_as(pyreadstat.write_dta, display_format, 1000 * count_seconds(TIMES), TIMES, tmp_path)


def test_stata_leap_seconds_are_removed(tmp_path):
    times = pd.to_datetime(["1972-06-30 23:59:59", "1972-07-01 00:00:00", "2006-11-02 07:33:00", "2020-01-01 00:00:00"])
    assert_reads_as(pyreadstat.write_dta, "%tC", 1000 * (count_seconds(times) + [0, 1, 23, 27]), times, tmp_path)  # noqa: RUF005


@pytest.mark.parametrize("display_format", ["%tw", "%tm", "%-tmCCYY!mNN", "%tq", "%th"])
def test_stata_periods_are_numbers_and_calendar_dates(display_format, tmp_path):
    periods = pd.DataFrame({"t": np.arange(-70, 200, 7)})
    dates = {
        "w": [pd.Timestamp(1960 + k // 52, 1, 1) + pd.Timedelta(weeks=k % 52) for k in periods.t],
        "m": [pd.Timestamp("1960") + pd.DateOffset(months=k) for k in periods.t],
        "q": [pd.Timestamp("1960") + pd.DateOffset(months=3 * k) for k in periods.t],
        "h": [pd.Timestamp("1960") + pd.DateOffset(months=6 * k) for k in periods.t],
    }[display_format.lstrip("%-")[1]]
    dates = pd.DatetimeIndex(dates)
    frame = periods.assign(y=2 * periods.t + 5 * dates.year - 3 * dates.day_of_year, x=2.0 * periods.t)
    pyreadstat.write_dta(frame, path := tmp_path / "periods.dta", variable_format={"t": display_format})
    assert_close(ds.fit("x ~ t", path).coef, [2])
    dated_model = ds.fit("y ~ year(t) + dayofyear(t)", frame.assign(t=dates))
    assert_close(dated_model.predict(path), dated_model.predict({"t": dates}))
    assert_close(ds.fit("y ~ year(t) + dayofyear(t)", path).coef, dated_model.coef)


@pytest.mark.parametrize(
    ("formula", "plain_formula"),
    [
        ("y ~ I(t >= 735)", "y ~ I(t >= 735)"),
        ("y ~ lag(y, time=t)", "y ~ lag(y, time=t)"),
        ("y ~ t + C(month(t))", "y ~ t + C(m)"),
        ("y ~ I(t >= 735) + lag(x, time=t) + month(t)", "y ~ I(t >= 735) + lag(x, time=t) + m"),
        ("y ~ t + I(t >= '2021-04-01') + I('2020-03-01' == t)", "y ~ t + I(t >= 735) + I(t == 722)"),
        ("y ~ I((month(t) > 6) & (t > 730))", "y ~ I((m > 6) & (t > 730))"),
        ("y ~ t + cut(t, ['2019-01-01', '2021-04-01', '2030-01-01'])", "y ~ t + cut(t, [0, 735, 999])"),
        ("y ~ t + month(lag(t))", "y ~ t + lag(m)"),
        ("y ~ t + lag(x) | month(t)", "y ~ t + lag(x, time=t) | m"),
    ],
)
def test_stata_months_are_dates_only_in_calendar_terms(formula, plain_formula, tmp_path):
    months = 720 + (np.delete(np.arange(ROW_COUNT + 3.0), [5, 6, 20]) if "time=" in formula else ROW_INDICES)
    frame = pd.DataFrame({"t": months, "x": np.sin(ROW_INDICES), "y": RESPONSE})
    pyreadstat.write_dta(frame, path := tmp_path / "months.dta", variable_format={"t": "%tm"})
    fit, expected = ds.fit(formula, path), ds.fit(plain_formula, frame.assign(m=months % 12 + 1))
    assert fit.n == expected.n
    assert_close(fit.coef, expected.coef)
    fit.save(tmp_path / "model.json")
    for model in (fit, ds.load(tmp_path / "model.json")):
        for table in (path, frame, frame.to_dict("records")):
            assert_close(model.predict(table), expected.predict(frame.assign(m=months % 12 + 1)))


@pytest.mark.parametrize("display_format", ["%tm", "%ty"])
def test_row_order_lag_rejects_reversed_stata_periods(display_format, tmp_path):
    frame = pd.DataFrame({"t": 2000 - ROW_INDICES, "y": RESPONSE})
    pyreadstat.write_dta(frame, path := tmp_path / "periods.dta", variable_format={"t": display_format})
    with pytest.raises(ds.DataError, match=r"t runs backwards.*time=t"):
        ds.fit("y ~ lag(y)", path)


def test_out_of_range_period_is_rejected_in_calendar_terms(tmp_path):
    frame = pd.DataFrame({"t": [*(720 + ROW_INDICES[1:]), 99_999_999], "y": RESPONSE})
    pyreadstat.write_dta(frame, path := tmp_path / "months.dta", variable_format={"t": "%tm"})
    with pytest.raises(ds.DataError, match="outside the years 1 to 9999"):
        ds.fit("y ~ month(t)", path)
    assert ds.fit("y ~ month(t)", ds.read(path, missing=[99_999_999])).n == ROW_COUNT - 1


@pytest.mark.parametrize("code", [-9, 9, 999_999_999_999_999])
@pytest.mark.parametrize(
    ("write_file", "display_format", "day_length"),
    [
        (pyreadstat.write_dta, "%td", 1),
        (pyreadstat.write_dta, "%tc", 1000 * DAY_SECONDS),
        (pyreadstat.write_sav, "DATE11", DAY_SECONDS),
        (pyreadstat.write_sav, "MTIME8", DAY_SECONDS),
        (pyreadstat.write_xport, "DATE9.", 1),
        (pyreadstat.write_xport, "TOD8.", DAY_SECONDS),
    ],
)
def test_missing_applies_to_stored_numbers(write_file, display_format, day_length, code, tmp_path):
    """A duration of 9 days is not the code 9, which is stored as 9 seconds."""
    days = ROW_INDICES + 100 * (day_length == 1)
    frame = pd.DataFrame({"t": [*(day_length * days), code], "x": [*days, 0], "y": [*RESPONSE, 0]})
    write_file(frame, path := tmp_path / "table", variable_format={"t": display_format})
    fit = ds.fit("y ~ t", ds.read(path, missing=[code]))
    assert fit.n == ROW_COUNT
    assert_close(fit.coef, np.polyfit(days, RESPONSE, 1)[:1])
    assert np.isnan(fit.predict(path)).tolist() == [False] * ROW_COUNT + [True]


def test_stata_years_are_numbers_and_calendar_dates(tmp_path):
    frame = pd.DataFrame({"t": 1990 + ROW_INDICES, "y": RESPONSE})
    pyreadstat.write_dta(frame, path := tmp_path / "years.dta", variable_format={"t": "%ty"})
    for formula in ("y ~ t", "y ~ I(t - 2000)", "y ~ I(year(t) - 2000)"):
        assert_close(ds.fit(formula, path).predict(path), np.polyval(np.polyfit(frame.t, RESPONSE, 1), frame.t))
        assert_close(ds.fit(formula, path).coef, np.polyfit(frame.t, RESPONSE, 1)[:1])


@pytest.mark.parametrize(
    "display_format",
    "DATE9. WORDDATE. MONNAME3. YEAR4. YYQ6. MMDDYYS10. WEEKDATX. JULIAN7. E8601DA10. EURDFDD. NLDATE. DAY2.".split(),  # noqa: SIM905
)
def test_sas_dates_do_not_depend_on_the_display_format(display_format, tmp_path):
    assert_reads_as(pyreadstat.write_xport, display_format, count_seconds(DATES) / DAY_SECONDS, DATES, tmp_path)


@pytest.mark.parametrize("display_format", ["DATETIME20.", "DTDATE9.", "DTYEAR4.", "E8601DZ26.", "NLDATM.", "TOD8."])
def test_sas_datetimes_do_not_depend_on_the_display_format(display_format, tmp_path):
    assert_reads_as(pyreadstat.write_xport, display_format, count_seconds(TIMES), TIMES, tmp_path)


def test_sas_monname_format_is_read_as_date(tmp_path):
    frame = pd.DataFrame({"period": count_seconds(DATES) / DAY_SECONDS, "y": DATES.month * 2.0})
    pyreadstat.write_xport(frame, tmp_path / "sales.xpt", variable_format={"period": "MONNAME3."})
    assert ds.fit("y ~ month(period)", tmp_path / "sales.xpt").coef[0] == pytest.approx(2)


@pytest.mark.parametrize("display_format", ["DATE11", "ADATE10", "QYR8", "MOYR8", "WKYR10", "DATETIME23.2", "YMDHMS19"])
def test_spss_dates_do_not_depend_on_the_display_format(display_format, tmp_path):
    assert_reads_as(pyreadstat.write_sav, display_format, count_seconds(TIMES, "1582-10-14"), TIMES, tmp_path)


@pytest.mark.parametrize(
    ("write_file", "display_format"),
    [(pyreadstat.write_sav, name) for name in ("DTIME13", "TIME8", "MTIME8")]
    + [(pyreadstat.write_xport, name) for name in ("TIME8.", "HHMM5.", "HOUR2.", "MMSS8.", "TOD8.")],
)
def test_durations_over_24_hours_are_numeric(write_file, display_format, tmp_path):
    seconds = 7200 * (ROW_INDICES - 3)
    assert_reads_as(write_file, display_format, seconds, pd.to_timedelta(seconds, unit="s"), tmp_path)
    assert list(ds.fit("x ~ t", tmp_path / "table").names) == ["t"]


@pytest.mark.parametrize(
    ("write_file", "display_format"),
    [(pyreadstat.write_sav, "MONTH3"), (pyreadstat.write_xport, "DOLLAR8."), (pyreadstat.write_dta, "%tg")],
)
def test_other_formats_are_numbers(write_file, display_format, tmp_path):
    write_file(pd.DataFrame({"t": [1.0, 2, 6]}), tmp_path / "table", variable_format={"t": display_format})
    assert ds.fit("t ~ 1", tmp_path / "table").intercept == pytest.approx(3)


def test_out_of_range_date_is_rejected(tmp_path):
    pyreadstat.write_xport(pd.DataFrame({"t": [1.0, 2e9]}), tmp_path / "t.xpt", variable_format={"t": "DATE9."})
    with pytest.raises(ds.DataError, match=r"row 1, column 't': 2e\+09 is out of range"):
        ds.fit("t ~ 1", tmp_path / "t.xpt")


@pytest.mark.parametrize("extra_labels", [{0.0: "No answer"}, {19.0: "19 or more"}])
def test_spss_column_with_labels_equal_to_codes_is_numeric(extra_labels, tmp_path):
    years = np.tile([8.0, 12, 15, 16, 19], 8)
    labels = {code: f"{code:.0f}" for code in years.tolist()} | extra_labels
    path = tmp_path / "staff.sav"
    pyreadstat.write_sav(pd.DataFrame({"years": years, "y": RESPONSE}), path, variable_value_labels={"years": labels})
    fit = ds.fit("y ~ years", path)
    assert_close(fit.coef, np.polyfit(years, RESPONSE, 1)[:1])
    assert ("some of its values have labels" in " ".join(fit.notes)) == (19 in extra_labels)


def write_workbook(path, values, number_format, *, date_1904):
    with xlsxwriter.Workbook(path, {"date_1904": date_1904}) as workbook:
        workbook.add_worksheet("empty")
        sheet = workbook.add_worksheet()
        sheet.write_column(2, 1, ["y", *RESPONSE])
        sheet.write_column(2, 2, ["t", *values], workbook.add_format({"num_format": number_format}))


@pytest.mark.parametrize("year", [1900, 1904])
@pytest.mark.parametrize(("number_format", "step"), [("yyyy-mm-dd", 1), (14, 1), (22, 1.25), ("d-mmm h:mm", 1.25)])
def test_dates_in_1904_are_dates_in_a_1904_workbook(number_format, step, year, tmp_path):
    dates = [datetime.datetime(year, 3, 1) + datetime.timedelta(step * index) for index in range(ROW_COUNT)]
    write_workbook(path := tmp_path / "dates.xlsx", dates, number_format, date_1904=year == 1904)
    assert_close(ds.fit("y ~ t", path).intercept, ds.fit("y ~ t", {"y": RESPONSE, "t": dates}).intercept)


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize(("number_format", "step"), [("h:mm", 1), (21, 0.3), ("[h]:mm", 1), ('d "days" h:mm', 0.3)])
def test_workbook_durations_over_24_hours_are_numeric(number_format, step, date_1904, tmp_path):
    write_workbook(path := tmp_path / "laps.xlsx", step * ROW_INDICES, number_format, date_1904=date_1904)
    assert_close(ds.fit("y ~ t", path).intercept, np.polyfit(ROW_INDICES, RESPONSE, 1)[1], 1e-6)
