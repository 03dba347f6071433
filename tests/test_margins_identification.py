"""Means, contrasts and coefficients are the right value, or null with the reason where the data has none."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_close

import downslope as ds

NO_ERRORS = "include fixed effects have null standard errors"


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"unit": np.arange(12).repeat(24), "period": np.tile(np.arange(6), 48)})
    table["x"], table["state"] = rng.normal(size=288), np.array(list("abc"))[table.unit % 3]
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1000, 288), "D")
    table["treated"], table["age"] = table.unit % 2, 20 + 3 * table.unit + table.period
    table["flag"] = rng.random(288) < 0.3
    table["y"] = table.unit + table.period**2 + table.x * (1 + table.treated) + table.day.dt.year + rng.normal(size=288)
    return table.sample(frac=0.9, random_state=0)


@pytest.mark.parametrize("method", ["pairs", "slopes"])
def test_contrast_of_absorbed_factor_includes_its_effects(method):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=100), np.arange(100) % 4
    table = {"x": x, "g": g, "y": 10 * g + x + 0.1 * rng.normal(size=100)}
    with pytest.warns(UserWarning, match=NO_ERRORS):
        result = getattr(ds.fit("y ~ x + C(g):x | g", table), method)("g", table)
    assert result["estimate"][0] == pytest.approx(10, abs=0.2)
    assert result["std_error"].null_count() == result["p_value"].null_count() == len(result)


@pytest.mark.parametrize("method", ["pairs", "slopes"])
@pytest.mark.parametrize(
    ("formula", "dummy_formula", "name"),
    [
        ("x | state", "x + state", "state"),
        ("1 | state + period", "state + C(period)", "period"),
        ("x:state | period + state", "x:state + C(period) + state", "state"),
        ("state + x | state", "state + x", "state"),
        ("x:period | unit + period", "x:period + C(unit) + C(period)", "period"),
        ("x | state^period", "x + state * C(period)", "state"),
        ("x | state^period + unit", "x + state * C(period) + C(unit)", "period"),
        ("x | year(day) + unit + period", "x + C(year(day)) + C(unit) + C(period)", "day"),
        ("x:C(year(day)) | year(day)", "x:C(year(day)) + C(year(day))", "day"),
        ("x:C(year(day)) | C(year(day))", "x:C(year(day)) + C(year(day))", "day"),
        ("unit | cut(x, [-9, -1, 1, 9])", "unit + cut(x, [-9, -1, 1, 9])", "x"),
        ("x:flag | flag", "x:flag + C(flag)", "flag"),
        ("x | lower(state)", "x + lower(state)", "state"),
    ],
)
def test_contrasts_of_fixed_effects_match_dummies(panel, formula, dummy_formula, name, method):
    expected = getattr(ds.fit(f"y ~ {dummy_formula}", panel), method)(name, panel)
    saved = io.StringIO()
    ds.fit(f"y ~ {formula}", panel).save(saved)
    with pytest.warns(UserWarning, match=NO_ERRORS):
        actual = getattr(ds.load(io.StringIO(saved.getvalue())), method)(name, panel)
    assert actual["contrast"].to_list() == expected["contrast"].to_list()
    assert expected["estimate"].null_count() == 0
    assert_close(actual["estimate"], expected["estimate"], 1e-8)


@pytest.mark.filterwarnings(f"ignore:.*{NO_ERRORS}")
def test_contrasts_leave_out_singleton_levels(panel):
    table, saved = pd.concat([panel, panel[:1].assign(unit=-1)]), io.StringIO()
    (fit := ds.fit("y + age ~ x | unit + period", table)).save(saved)
    expected = ds.fit("y + age ~ x + C(unit) + C(period)", panel).slopes("unit", panel)
    for model in (fit, ds.load(io.StringIO(saved.getvalue()))):
        assert_close(model.slopes("unit", table)["estimate"], expected["estimate"], 1e-8)


def test_contrast_within_one_level_of_a_computed_fixed_effect_keeps_its_error(panel):
    at = {"day": ["2020-02-01", "2020-09-01", "2021-03-01"]}
    expected = ds.fit("y ~ day + C(year(day))", panel).pairs("day", panel, at=at)
    with pytest.warns(UserWarning, match=NO_ERRORS):
        actual = ds.fit("y ~ day | year(day)", panel).pairs("day", panel, at=at)
    assert_close(actual["estimate"], expected["estimate"], 1e-8)
    assert actual["std_error"].to_list() == [pytest.approx(expected["std_error"][0]), None, None]


@pytest.mark.filterwarnings(f"ignore:.*{NO_ERRORS}")
@pytest.mark.parametrize("factors", ["unit + state", "unit + state + period"])
def test_contrast_between_disconnected_levels_is_null(panel, factors):
    with pytest.warns(UserWarning, match="does not identify"):
        result = ds.fit(f"y ~ x | {factors}", panel).slopes("unit", panel)
    assert result["estimate"].is_not_null().to_list() == [unit % 3 == 0 for unit in range(1, 12)]


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("x:treated | unit", "treated"),
        ("x:state | unit + period", "state"),
        ("x * treated | unit", "treated"),
        ("I(age**2) | unit + period", "age"),
        ("x:I(state == 'a') | unit", "state"),
    ],
)
def test_contrast_of_variable_that_the_effects_absorb_is_null(panel, formula, name):
    fit = ds.fit(f"y ~ {formula}", panel)
    for compute in (fit.slopes, lambda *data: fit.pairs(*data, at={"age": [30, 40]} if name == "age" else None)):
        with pytest.warns(UserWarning, match=f"{name}.*not identif"):
            result = compute(name, panel)
        assert result["estimate"].null_count() == result["p_value"].null_count() == len(result)


def test_slope_of_variable_that_the_effects_do_not_absorb(panel):
    fit, expected = (ds.fit(f"y ~ x:state + exp(x) {end}", panel) for end in ("| unit", "+ C(unit)"))
    for rows in (panel, panel[:1], panel.drop_duplicates("unit")):
        assert_close(*(own.slopes("x", rows)["estimate", "std_error"] for own in (fit, expected)), 1e-9)


def test_means_treat_boolean_column_as_emmeans_does():
    flag = np.arange(100) % 10 == 0
    y = 10 * flag + 0.01 * np.random.default_rng(0).normal(size=100)
    table = {"flag": flag, "g": np.array(["a", "b"]).repeat(50), "y": y}
    assert ds.fit("y ~ g + flag", table).means("g", table)["estimate"][0] == pytest.approx(5, abs=0.05)


def test_boolean_column_is_a_two_level_factor_in_every_input_format(panel, tmp_path):
    expected = ds.fit("y ~ state * C(flag)", panel).means("state", panel)[:, 1:]
    panel.to_csv(path := tmp_path / "panel.csv", index=False)
    for data in (panel, pl.from_pandas(panel).lazy(), path, panel.astype({"flag": "boolean"})):
        assert_close(ds.fit("y ~ state * flag", data).means("state", data)[:, 1:], expected, 1e-9)


def make_stores():
    rng = np.random.default_rng(4)
    table = pd.DataFrame({"store": rng.choice(list("abcdefg"), 140), "y": rng.normal(size=140)})
    table["region"] = np.where(table.store < "c", "east", "west")
    table["city"] = table.store.map(dict(zip("abcdefg", "pqrrrss")))
    table["number"] = table.store.map(dict(zip("abcdefg", "1212345")))
    return table.assign(is_west=table.region == "west", offer=rng.choice(["no", "yes"], 140))


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("region / store", "region"),
        ("region / number", "region"),
        ("region + store", "region"),
        ("region:store", "region"),
        ("store + is_west", "is_west"),
    ],
)
def test_means_of_nesting_factor_are_estimated_or_diagnosed(formula, name):
    """The expected means weigh each region's own stores equally, as emmeans does."""
    table = make_stores()
    fit, stores = ds.fit(f"y ~ {formula}", table), table.groupby(["region", "store"]).y
    expected = stores.mean().groupby("region").mean()
    errors = fit.sigma * np.sqrt((1 / stores.size()).groupby("region").sum()) / [2, 5]
    assert_close(fit.means(name, table)["estimate", "std_error"], np.column_stack([expected, errors]), 1e-9)
    assert_close(fit.pairs(name, table)["estimate"], np.diff(expected), 1e-9)


def test_means_of_nested_and_crossed_factors():
    table = make_stores()
    cells = table.groupby(["offer", "region", "city", "store"]).y.mean()
    regions = cells.groupby(["offer", "region", "city"]).mean().groupby(["offer", "region"]).mean()
    fit = ds.fit("y ~ offer * (region / city / store)", table)
    assert_close(fit.means("region", table, by="offer")["estimate"], regions, 1e-9)
    assert_close(fit.means("offer", table)["estimate"], regions.groupby("offer").mean(), 1e-9)
    assert_close(fit.means("store", table)["estimate"], cells.groupby("store").mean(), 1e-9)
    chosen = fit.means("region", table, at={"store": ["a", "c"], "offer": "no"})
    assert_close(chosen["estimate"], cells["no"].droplevel([0, 1])[["a", "c"]], 1e-9)
    with pytest.warns(UserWarning, match="null for 7 means"):
        fit.means("store", table, by="region")


def make_staggered_panel():
    unit, period = np.arange(60).repeat(8), np.tile(np.arange(8), 60)
    since, rng = period - (3 + unit % 3), np.random.default_rng(0)
    y = 0.3 * period + 2 * (since >= 0) + 0.05 * rng.normal(size=480)
    table = pd.DataFrame({"unit": unit, "period": period, "since": since, "y": y, "x": rng.normal(size=480)})
    return table.assign(one=1, **{f"d{lag + 5}": since == lag for lag in range(-5, 5)})


@pytest.mark.parametrize(
    "terms",
    [
        "C(since, ref=-1) | unit + period",
        "C(since) | unit + period",
        "one:C(since, ref=-1) | unit + period",
        "C(since, ref=-1) + C(unit) + C(period)",
        "d0 + d1 + d2 + d3 + d5 + d6 + d7 + d8 + d9 | unit + period",
    ],
)
def test_staggered_event_study_omits_non_estimable_coefficients(terms):
    table = make_staggered_panel()
    fit = ds.fit(f"y ~ x + {terms}", table, cluster="unit")
    coefficients = fit.table()
    event = coefficients.filter(pl.col("term").str.contains(r"since|^d\d"))
    assert event.drop("term").null_count().row(0) == (len(event),) * 6
    assert coefficients.filter(term="x")["p_value"].null_count() == 0
    is_null = coefficients["estimate"].is_null().to_list()
    assert np.isnan(fit.std_errors).tolist() == np.isnan(fit.cov.diagonal()).tolist() == is_null
    assert any(note.startswith("Not identified") for note in fit.notes)
    assert "***" not in str(ds.table(fit, keep=event["term"].to_list())).split("Rows")[0]


def test_staggered_event_study_keeps_what_is_identified():
    table = make_staggered_panel()
    fit = ds.fit("y ~ C(since, ref=-1) | unit + period", table, cluster="unit")
    first, second = "`C(since, ref=-1)[T.-2]`", "`C(since, ref=-1)[T.0]`"
    assert fit.test(f"{first} + {second}").table()["estimate"][0] == pytest.approx(2, abs=0.05)
    with pytest.raises(ds.DataError, match="not estimable"):
        fit.test(f"{second} = 0")
    estimates = next(line for line in ds.plot.coefficients(fit).axes[0].lines if line.get_marker() == "o")
    assert np.isfinite(estimates.get_ydata()).sum() == 1  # the reference
    with_controls = ds.fit(
        "y ~ C(since, ref=-1) | unit + period", table.assign(since=table.since.where(table.unit > 9, -1))
    )
    assert with_controls.table()["p_value"].null_count() == 0


def test_staggered_event_study_by_group_omits_non_estimable_coefficients():
    table = make_staggered_panel().assign(half=lambda table: table.unit // 30, cohort=lambda table: table.unit % 3)
    fits = ds.fit_by("y ~ x + C(since) + C(cohort) + C(period)", table, "half")
    assert fits.table().drop_nulls()["term"].to_list() == fits[0].table().drop_nulls()["term"].to_list() * 2
    assert fits.table().filter(pl.col("term").str.contains("since"))["p_value"].count() == 0
