"""A lag by row order is checked against a calendar of two columns, and its error suggests a remedy that works."""

import numpy as np
import pandas as pd
import pytest

import downslope as ds

FORMULA = "y ~ lag(x, by=firm) | firm"


def make_monthly_panel(first_month=1):
    """Five firms by 36 months, where y is twice the firm's previous x. Years start in `first_month`."""
    rng, periods = np.random.default_rng(0), np.tile(np.arange(36), 5)
    table = pd.DataFrame({"firm": np.arange(5).repeat(36), "year": 2020 + periods // 12, "x": rng.normal(size=180)})
    table["month"] = (periods + first_month - 1) % 12 + 1
    return table.assign(y=2 * table.groupby("firm").x.shift())


@pytest.mark.parametrize("first_month", [1, 7])
@pytest.mark.parametrize("effects", ["", " + month", " + year + month"])
def test_sorted_monthly_panel_is_accepted(first_month, effects):
    assert ds.fit(FORMULA + effects, make_monthly_panel(first_month)).coef[0] == pytest.approx(2)


@pytest.mark.parametrize("effects", ["", " + month", " + year + month"])
@pytest.mark.parametrize("defect", ["reversed", "shuffled", "gaps", "months_descending"])
def test_disordered_monthly_panel_is_rejected(defect, effects):
    table = make_monthly_panel()
    table = {
        "reversed": table[::-1],
        "shuffled": table.sample(frac=1, random_state=0),
        "gaps": table.sample(frac=0.8, random_state=0).sort_index(),
        "months_descending": table.sort_values(["firm", "year", "month"], ascending=[True, True, False]),
    }[defect]
    with pytest.raises(ds.DataError, match="counts the periods of year and month, and name it in time="):
        ds.fit(FORMULA + effects, table)


def test_biennial_panel_error_names_the_spacing():
    table = make_monthly_panel().query("year == 2020").drop(index=3)
    table = table.assign(year=2000 + 2 * table.month).drop(columns="month")
    with pytest.raises(ds.DataError, match="time=year with k=2"):
        ds.fit(FORMULA + " + year", table)
    assert ds.fit("y ~ lag(x, k=2, by=firm, time=year) | firm + year", table).coef[0] == pytest.approx(2)


def test_single_series_error_names_its_date_column():
    table = make_monthly_panel().query("firm == 0").drop(columns=["year", "month"])
    table = table.assign(day=pd.date_range("2024-01-01", periods=36), holiday=np.arange(36) % 7 == 0)
    with pytest.raises(ds.DataError, match="time=day"):
        ds.fit("y ~ lag(x) | holiday", table)
