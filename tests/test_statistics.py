import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
import statsmodels.api as sm
from formulaic import model_matrix
from oracles import REFERENCE, assert_close, needs_reference, planted
from sklearn import metrics
from statsmodels.stats.outliers_influence import variance_inflation_factor

import downslope as ds

ERRORS = {
    "classical": ({}, {}),
    **{kind: ({"se": kind}, {"cov_type": kind.upper()}) for kind in ("hc0", "hc1", "hc2", "hc3")},
    "hac": ({"se": "hac", "lags": 3}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}}),
    "cluster": ({"cluster": "site"}, {"cov_type": "cluster"}),
}


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("right", ["x + z", "0 + x + z", "x * g + h", "x + I(2 * x) + z + g"])
def test_agreement_with_statsmodels(survey, kind, weights, right):
    ours, theirs = ERRORS[kind]
    fit = ds.fit(f"y ~ {right}", survey, weights=weights, **ours)
    design = pd.DataFrame(model_matrix(right, survey)).drop(columns=fit.aliased)
    w = survey.w if weights else np.ones(len(survey))
    groups = {"cov_kwds": {"groups": survey.site}} if kind == "cluster" else {}
    peer = sm.WLS(survey.y, design, w).fit(use_t=True, **theirs, **groups)
    table = fit.table(0.9).drop_nulls()
    assert table["term"].to_list() == list(design)
    expected = np.column_stack([peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int(0.1)])
    assert_close(table[:, 1:], expected, 1e-9)
    kept = ~np.isnan(fit.cov.diagonal())
    assert_close(fit.cov[kept][:, kept], peer.cov_params(), 1e-9, 1e-15)
    assert_close(
        [fit.r2, fit.adj_r2, fit.sigma, fit.f_statistic, fit.f_pvalue, fit.df_resid],
        [peer.rsquared, peer.rsquared_adj, peer.scale**0.5, peer.fvalue, peer.f_pvalue, peer.df_resid],
        1e-9,
    )
    assert_close([fit.aic, fit.bic], [peer.aic + 2, peer.bic + np.log(fit.n)], 1e-9)  # R counts sigma too
    new = peer.get_prediction(design[:9], weights=w[:9])
    new.dist_args = (24,) if kind == "cluster" else new.dist_args  # statsmodels forgets the clusters here
    for name, observed in (("confidence", False), ("prediction", True)):
        assert_close(fit.interval(survey[:9], name, 0.8)["low", "high"], new.conf_int(observed, 0.2), 1e-9)
    members = [set(re.sub(r"\[.*?\]", "", name).split(":")) for name in design]
    for term, df, f, p in fit.term_tests().rows():  # car's Type II: the term and its relatives, less those alone
        own, relatives = (
            np.array([test(set(term.split(":")), m) for m in members]) for test in (set.__eq__, set.__lt__)
        )
        wald = [
            peer.wald_test(np.eye(len(members))[tested], use_f=False, scalar=True).statistic if tested.any() else 0
            for tested in (own | relatives, relatives)
        ]
        expected = (wald[0] - wald[1]) / own.sum()
        df_resid = 24 if kind == "cluster" else peer.df_resid
        assert_close([df, f, p], [own.sum(), expected, scipy.stats.f.sf(expected, df, df_resid)], 1e-9)


@pytest.mark.parametrize("kind", ["hc3", "hac", "cluster"])
def test_robust_errors_across_blocks_and_targets(kind):
    X, Y = planted(140_000, 3, targets=2)
    groups = np.random.default_rng(0).integers(0, 30_000, len(X)) * 1000
    ours, theirs = ERRORS[kind]
    fit = ds.fit(X, Y, **({"cluster": groups} if kind == "cluster" else ours))
    extra = {"cov_kwds": {"groups": groups}} if kind == "cluster" else {}
    assert_close(fit.std_errors[1], sm.OLS(Y[:, 1], sm.add_constant(X)).fit(**theirs, **extra).bse, 1e-9)
    assert fit.table()["target"].to_list() == ["y0"] * 4 + ["y1"] * 4


def test_lags_by_rule(survey):
    assert_close(ds.fit("y ~ x", survey, se="hac").cov, ds.fit("y ~ x", survey, se="hac", lags=4).cov)


@needs_reference
@pytest.mark.parametrize(
    ("options", "plain", "weighted"),
    [
        ({}, [0.0001024, 2.669698], [0.00009984, 2.4918295]),
        ({"se": "hc1"}, [0.00018388, 4.3123302], [0.00017632, 4.0902569]),
        ({"se": "hc2"}, [0.00021652, 4.8093019], None),
        ({"se": "hc3"}, [0.00027562, 5.8084222], None),
        ({"cluster": "cyl"}, [0.00034882, 14.922475], [0.00031337, 13.155473]),
    ],
)
def test_stata(options, plain, weighted):
    cars = pl.read_csv(REFERENCE / "tables" / "mtcars.csv", infer_schema_length=None)
    for weights, expected in ((None, plain), (cars["drat"] / 5, weighted)):
        if expected:
            assert_close(
                ds.fit("mpg ~ hp", cars, weights=weights, **options).cov.diagonal()[::-1], expected, 2e-7, 5e-9
            )


def test_a_zero_weight_removes_the_row(survey):
    table = survey.assign(w=survey.w * (survey.g != "c"))
    for options in ({}, {"se": "hc1"}, {"cluster": "site"}):
        fit, without = (ds.fit("y ~ x + g", rows, weights="w", **options) for rows in (table, table[table.w > 0]))
        assert_close(fit.table()[:, 1:], without.table()[:, 1:])
        assert_close([fit.n, fit.aic, fit.bic], [without.n, without.aic, without.bic])


def test_a_row_of_leverage_one(survey):
    table = survey.copy()
    table.loc[17, "g"] = "lone"
    fit = ds.fit("y ~ x + g", table, se="hc3")
    assert fit.table()["std_error"].is_null().to_list() == [False] * 4 + [True]
    assert_close(fit.std_errors[:4], ds.fit("y ~ x + g", table.drop(17), se="hc3").std_errors)
    assert any("row 17" in note for note in fit.notes)
    assert np.isnan(fit.f_statistic)
    assert fit.influence(table).row(17, named=True)["studentized"] is None


@pytest.mark.parametrize("weights", [None, "w"])
def test_influence(survey, weights):
    table = survey.copy()
    table.loc[3, "x"] = np.nan
    found, used = ds.fit("y ~ x + g", table, weights=weights).influence(table), table.dropna()
    roots = np.sqrt(used.w.to_numpy()) if weights else np.ones(len(used))
    peer = sm.OLS(used.y * roots, model_matrix("x + g", used).to_numpy() * roots[:, None]).fit().get_influence()
    assert found["row"].to_list() == list(used.index)
    assert_close(found["residual"], peer.resid / roots, 1e-9)
    expected = np.column_stack([peer.hat_matrix_diag, peer.resid_studentized_external, peer.cooks_distance[0]])
    assert_close(found["leverage", "studentized", "cooks_distance"], expected, 1e-9)
    with pytest.raises(ds.DataError, match="very rows"):
        ds.fit("y ~ x", survey[:100]).influence(survey[100:200])


def test_variance_inflation():
    X, y = planted(100, 3)
    X[:, 0] += 3 * X[:, 1]
    assert_close(ds.fit(X, y).vif, [variance_inflation_factor(sm.add_constant(X), k) for k in (1, 2, 3)])


def test_anova(survey):
    small, large = ds.fit("y ~ x", survey), ds.fit("y ~ x + g", survey)
    peers = [sm.OLS(survey.y, model_matrix(right, survey).to_numpy()).fit() for right in ("x + g", "x")]
    test = ds.anova(small, large)
    assert_close([test.f_statistic, test.p_value, test.df[0]], peers[0].compare_f_test(peers[1]), 1e-9)
    with pytest.raises(ds.DataError, match="different rows"):
        ds.anova(ds.fit("y ~ x", survey[:-1]), ds.fit("y ~ x + g", survey[1:]))
    with pytest.raises(ds.DataError, match="smaller fit first"):
        ds.anova(large, small)


def test_a_weighted_prediction_interval_needs_weights():
    X, y = planted(40, 2)
    w = np.linspace(1, 3, 40)
    with pytest.raises(ds.DataError, match="new rows' weights"):
        ds.fit(X, y, weights=w).interval(X)
    one, other = (ds.fit(X, y, weights=w * unit).interval(X[:3], weights=2 * unit) for unit in (1, 81))
    assert_close(one, other)


def test_intervals_cover_at_their_level():
    rng = np.random.default_rng(0)
    X, new, truth = rng.normal(size=(15, 2)), np.array([[2.0, -1.0]]), np.array([1.0, 2.0])
    draws = 4000
    fit = ds.fit(X, (X @ truth)[:, None] + rng.normal(size=(15, draws)))
    table = fit.table().filter(term="x1")
    covered = [(table["conf_low"] < 2) & (table["conf_high"] > 2)]
    for kind, value in (("confidence", 0.0), ("prediction", pl.Series(rng.normal(size=draws)))):
        band = fit.interval(new, kind)
        covered.append((band["low"] < value) & (band["high"] > value))
    assert_close([hits.mean() for hits in covered], [0.95] * 3, 0, 0.011)  # three standard errors


def test_no_inference_under_a_penalty():
    X, y = planted(40, 2)
    fit = ds.fit(X, y, l2=0.1)
    assert fit.table().null_count().row(0) == (0, 0, 3, 3, 3, 3, 3)
    assert np.isnan([fit.f_pvalue, fit.aic, *fit.cov.ravel()]).all()
    with pytest.raises(ds.DataError, match="penalty"):
        fit.interval(X)


def test_scores_of_a_guess():
    X, y = planted(300_000, 2)
    model = ds.Model([1.0, -0.5], 2.0)
    guess = X @ [1.0, -0.5] + 2
    scores = model.evaluate(X, y)
    assert_close(model.residuals(X, y), y - guess, 0, 1e-14)
    assert_close(
        [scores.n, scores.sse, scores.rmse**2, scores.mae, scores.r2, scores.correlation],
        [
            len(y),
            ((y - guess) ** 2).sum(),
            metrics.mean_squared_error(y, guess),
            metrics.mean_absolute_error(y, guess),
            metrics.r2_score(y, guess),
            np.corrcoef(y, guess)[0, 1],
        ],
    )
