"""Two-stage least squares and two-way clusters, against plain matrix algebra."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close
from panel_problems import by_hand, panel, without_singles

import downslope as ds
from downslope.digits import significant

ERRORS = [{}, {"se": "hc1"}, {"cluster": "worker"}, {"cluster": ["worker", "firm"]}]


@settings(max_examples=100)
@given(
    st.integers(0, 10**6),
    st.sampled_from([[], ["worker"], ["worker", "firm"]]),
    st.sampled_from([None, "w"]),
    st.sampled_from(ERRORS),
    st.booleans(),
)
def test_random_fits(seed, factors, weights, errors, both):
    table = panel(seed, islands=2)
    given, instrumented = ("x", "price + z") if both else ("x + z", "price")
    formula = " | ".join(filter(None, [f"y ~ {given}", " + ".join(factors), f"{instrumented} ~ cost + tax"]))
    regressors, instruments = (f"{given} + {more}".split(" + ") for more in (instrumented, "cost + tax"))
    fit = ds.fit(formula, table, weights=weights, **errors)
    expected = by_hand(table, regressors, factors, weights, instruments=instruments, **errors)
    assert fit.names == regressors
    assert_close(fit.table()["estimate"], expected["coef"], 1e-8)
    assert_close(fit.std_errors, expected["errors"], 1e-7)
    assert_close(
        fit.residuals(table.loc[expected["residuals"].index].drop(columns="cost")), expected["residuals"], 0, 1e-6
    )


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("effects", [False, True])
def test_the_tests_are_those_of_their_regressions(weights, effects):
    table, more = without_singles(panel(0), ["worker"]), " + C(worker)" * effects
    fit = ds.fit(f"y ~ x {'| worker' * effects} | price ~ cost + tax", table, weights=weights)
    first = ds.fit(f"price ~ x + cost + tax{more}", table, weights=weights)
    table = table.assign(v=first.residuals(table), e=fit.residuals(table))
    tests = first.test("cost", "tax"), ds.fit(f"y ~ x + price + v{more}", table, weights=weights).test("v")
    sargan = len(table) * ds.fit(f"e ~ x + cost + tax{more}", table, weights=weights).r2
    found = fit.instrument_tests()
    assert found.columns == ["test", "statistic", "df", "p_value"]
    assert found[:, ::2].rows() == [("First stage: price", 2), ("Wu-Hausman", 1), ("Sargan", 1)]
    assert_close(found["statistic"], [*(test.f_statistic for test in tests), sargan], 1e-9)
    assert_close(found["p_value"], [*(test.p_value for test in tests), scipy.stats.chi2.sf(sargan, 1)], 1e-8)


def test_with_no_instrument_to_spare_there_is_no_sargan():
    assert ds.fit("y ~ 1 | price ~ cost", panel(0)).instrument_tests().row(-1) == ("Sargan", None, 0, None)


def test_weak_instruments_are_warned_of():
    table = panel(0).assign(noise=np.random.default_rng(9).normal(size=300))
    assert "Weak instruments for price" in str(ds.fit("y ~ x | price ~ noise", table))
    assert "Weak" not in str(ds.fit("y ~ x | price ~ cost", table))


@pytest.mark.parametrize("effects", ["", "| year"])
def test_instruments_that_are_weak_only_among_clusters(effects):
    table = panel(0, 4000).assign(policy=lambda t: np.cos(t.state), price=lambda t: t.u + t.state % 3)
    first = ds.fit(f"price ~ z + policy {effects}", table, cluster="state").test("policy").f_statistic
    fit = ds.fit(f"y ~ z {effects} | price ~ policy", table, cluster="state")
    assert fit.instrument_tests()[0, "statistic"] > 10 > first
    assert f"for price ({significant(first, 3)})." in fit.notes[0]


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x | price + z ~ cost",
        "y ~ x | C(firm) ~ cost + tax",
        "y ~ x | price ~ I(2 * x + 1)",
        "y ~ x | price + z ~ cost + I(cost - x)",
        "y ~ x | worker | price ~ state",
    ],
)
def test_too_few_instruments(formula):
    with pytest.raises(ds.DataError, match="too few instruments"):
        ds.fit(formula, panel(0))


def test_terms_of_any_kind_in_each_part():
    table = panel(1, 900).assign(g=lambda t: np.where(t.cost > 0, "high", "low"), many=np.arange(900) % 90)
    table = table.assign(low=table.g == "low", px=table.price * table.x, cx=table.cost * table.x, c2=table.cost**2)
    table = table.join(many := pd.get_dummies(table.many, prefix="m", drop_first=True))
    fit = ds.fit("y + z ~ C(many) + x | price + price:x ~ g + poly(cost, 2) + cost:x", table, se="hc1")
    expected = by_hand(
        table, [*many, "x", "price", "px"], se="hc1", instruments=[*many, "x", "low", "cost", "c2", "cx"]
    )
    assert_close([fit.table()["estimate"][:93], fit.std_errors[0]], [expected["coef"], expected["errors"]], 1e-8)
    assert fit.instrument_tests().height == 8


def test_dependent_columns_are_set_aside():
    table, plain = panel(2), ds.fit("y ~ x | worker | price ~ cost", panel(2))
    fit = ds.fit("y ~ x + state + I(2 * x) | worker | price + I(price + x) ~ cost + I(-cost) + worker", table)
    assert fit.aliased == ["state", "I(2 * x)", "I(price + x)"]
    assert_close(fit.table().drop_nulls()[:, 1:], plain.table()[:, 1:], 1e-8)
    assert_close(fit.instrument_tests().drop_nulls()[:, 1:], plain.instrument_tests().drop_nulls()[:, 1:], 1e-8)


def test_an_instrument_that_is_the_regressor_gives_least_squares():
    table = panel(3).assign(same=lambda t: t.price, year=lambda t: t.year + 1e6)
    for options in ({}, {"se": "hac"}, {"intercept": False}):
        fit, plain = (ds.fit(f, table, **options) for f in ("y ~ year | price ~ same", "y ~ year + price"))
        assert_close(fit.table()[:, 1:3], plain.table()[:, 1:3], 1e-9)
    assert fit.instrument_tests()["statistic"].to_list() == [np.inf, None, None]
    assert_close(fit.interval(table), plain.interval(table), 1e-8)


@given(st.integers(0, 10**6), st.sampled_from([None, "w"]))
def test_two_way_clusters_of_a_plain_fit(seed, weights):
    table = panel(seed)
    fit = ds.fit("y ~ x + z", table, weights=weights, cluster=["worker", "year"])
    assert_close(fit.std_errors, by_hand(table, ["x", "z"], (), weights, cluster=["worker", "year"])["errors"], 1e-9)
    assert fit.test("x").df == (1, 5)


def test_two_ways_in_every_form():
    table, ways = panel(0), ["worker", "firm"]
    X, lazy, expected = table[["x", "z"]], dd.from_pandas(table, 3), ds.fit("y ~ x + z", table, cluster=ways)
    forms = [
        table[ways],
        table[ways].to_numpy(),
        [table.worker, table.firm.astype(str)],
        (list(table.worker), table.firm),
    ]
    fits = [ds.fit(*data, cluster=form) for form in forms for data in ((X, table.y), ("y ~ x + z", table))]
    fits += [ds.fit("y ~ x + z", table, cluster=form) for form in (("firm", "worker"), ["worker", table.firm])]
    fits += [
        ds.fit(lazy[["x", "z"]], lazy.y, cluster=[lazy.worker, lazy.firm]),
        ds.fit("y ~ x + z", lazy, cluster=ways),
    ]
    fits += [ds.fit(scipy.sparse.csr_array(X), table.y, cluster=table[ways])]
    fits += [ds.fit("y ~ x + z", table, cluster=ways, solver=ds.Descent())]
    for fit in fits:
        assert_close(fit.cov, expected.cov, 1e-7)
    assert_close(*(ds.fit("y ~ x", table, cluster=one).cov for one in ("firm", ["firm"])))
    assert "2 clusters" in str(ds.fit("y ~ x", table[:4], cluster=["a", "a", "b", "b"]))
    with pytest.raises(ds.DataError, match="one column, or a list of two; got 3"):
        ds.fit("y ~ x", table, cluster=[*ways, "year"])
