"""Comparisons of float32 values, B-splines outside their knots, and clusters that combine columns."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_close

import downslope as ds


def make_float32_table():
    x = np.array([0.05, 0.1, 0.3, 0.4] * 10, np.float32)
    return pd.DataFrame({"x": x, "y": 5.0 * (x < 0.2) + 0.01 * np.random.default_rng(0).normal(size=40)})


def make_cluster_panel():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"firm": np.arange(30).repeat(8), "year": np.tile(np.arange(8), 30)})
    table["state"], table["x"] = "s" + (table.firm // 5).astype(str), rng.normal(size=240)
    return table.assign(y=0.15 * table.x + rng.normal(size=240), pair=table.firm // 5 * 8 + table.year)


@pytest.mark.parametrize("term", ["I(x <= 0.1)", "I(x == 0.3)", "I(0.1 < x)", "cut(x, [0.05, 0.1, 0.3, 0.4])"])
def test_float32_record_prediction_equals_table_prediction(term, tmp_path):
    table = make_float32_table()
    decimal = table.assign(x=[0.05, 0.1, 0.3, 0.4] * 10)
    expected = ds.fit(f"y ~ {term}", decimal).predict(decimal)
    ds.fit(f"y ~ {term}", table).save(tmp_path / "model.json")
    fit = ds.load(tmp_path / "model.json")
    for new in (table, decimal, table.astype(float), table.to_dict("records"), [{"x": x} for x in table.x.to_numpy()]):
        assert_close(fit.predict(new), expected)
    assert_close([fit.predict(table.iloc[row])[0] for row in range(4)], expected[:4])


@pytest.mark.parametrize("condition", ["abs(x) <= 0.1", "-x >= -0.1", "x <= 1 / 10", "I(x + 0) <= 0.1"])
def test_float32_comparison_is_unchanged_by_abs(condition):
    assert ds.fit(f"y ~ I({condition})", make_float32_table()).coef[0] == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize(
    ("constant", "value"), [(0.999999999, 1.0), (1700000100, 1700000128.0), (0.1, np.nextafter(0.1, 1))]
)
def test_other_float64_comparisons_are_exact(constant, value):
    assert_close(ds.fit(f"y ~ I(x > {constant})", {"x": [0, 0, value, value], "y": [0, 0, 1, 1]}).coef, [1])


def test_bs_prediction_outside_boundary_knots_warns():
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    table, outside = {"x": x, "y": y, "g": np.arange(100) % 2}, {"x": [0.0, 20.0], "y": [0, 0], "g": [0, 1]}
    with warnings.catch_warnings(action="error"):
        fit, by_group = ds.fit("y ~ bs(x, 6)", table), ds.fit_by("y ~ bs(x, 6)", table, by="g")
        fit.predict(table), by_group.predict(table), fit.evaluate(table), fit.predict({"x": x.astype(np.float32)})
        ds.fit("y ~ ns(x, 3)", table).predict(outside), ds.cross_validate("y ~ bs(x, 6)", table)
    for call in (fit.predict, fit.interval, fit.evaluate, by_group.predict, lambda _: fit.predict({"x": -20})):
        with pytest.warns(UserWarning, match=r"outside the boundary knots of bs\(x, 6\).*ns\(\)"):
            call(outside)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | state^year", "y ~ x | firm + year", "y ~ x | state"])
def test_cluster_accepts_factor_pair_or_names_remedy(formula):
    import dask.dataframe as dd

    table = make_cluster_panel()
    for cluster, expected in [
        ("state^year", "pair"),
        ("`year` ^ state", "pair"),
        (["firm", "state^year"], ["firm", "pair"]),
        ("state^year + firm", ["pair", "firm"]),
    ]:
        assert_close(
            ds.fit(formula, table, cluster=cluster).std_errors, ds.fit(formula, table, cluster=expected).std_errors
        )
    for source in (pl.from_pandas(table).lazy(), dd.from_pandas(table, 3)):
        assert_close(
            ds.fit(formula, source, cluster="state^year").std_errors, ds.fit(formula, table, cluster="pair").std_errors
        )


def test_cluster_pair_in_saved_models_groups_and_the_command_line(shell, tmp_path):
    table = make_cluster_panel().assign(half=lambda t: t.firm % 2)
    table.to_csv(tmp_path / "t.csv", index=False)
    shell("fit", "t.csv", "y ~ x", "--cluster", "state^year", "--holdout", "0.25", "--save", "model.json")
    loaded, expected = ds.load(tmp_path / "model.json"), ds.fit("y ~ x", table, cluster="pair", holdout=0.25)
    assert_close(loaded.std_errors, expected.std_errors)
    assert_close(loaded.influence(table)["leverage"], expected.influence(table)["leverage"])
    by_pair, by_column = (ds.fit_by("y ~ x", table, by="half", cluster=name) for name in ("state^year", "pair"))
    assert_close(by_pair.table()["std_error"], by_column.table()["std_error"])


def test_cluster_pair_names():
    table = make_cluster_panel()
    named = ds.fit("y ~ x", table.assign(**{"state^year": table.firm}), cluster="state^year")
    assert_close(named.std_errors, ds.fit("y ~ x", table, cluster="firm").std_errors)
    assert ds.fit("y ~ x", table.assign(year=table.year.mask(table.index == 3)), cluster="state^year").n == 239
    for cluster, message in [("state^yaer", "Did you mean 'year'"), ("state^", "each side")]:
        with pytest.raises(ds.DataError, match=message):
            ds.fit("y ~ x", table, cluster=cluster)
