import re

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, planted
from sklearn.linear_model import Ridge, RidgeCV

import downslope as ds
from downslope.design.split import Folds, Holdout


@given(st.integers(2, 3000), st.floats(0.01, 0.99), st.integers(0, 2**70), st.integers(2, 12))
def test_splits_have_the_sizes_asked_for(n, fraction, seed, count):
    numbers = np.arange(n)
    held, folds = Holdout(fraction, seed).of(numbers, None), Folds(count, seed).of(numbers, None)
    assert abs(held.sum() - fraction * n) <= 1.5
    assert np.ptp(np.bincount(folds, minlength=count)) <= 1
    assert np.array_equal(Holdout(fraction, seed).of(numbers[1::7], None), held[1::7])
    assert np.array_equal(Folds(count, seed).of(numbers[1::17], None), folds[1::17])


def test_held_out_rows_are_never_fitted(survey):
    fit = ds.fit("y ~ poly(x, 2) + g", survey, holdout=0.25, seed=3)
    fitted = fit.influence(survey)["row"].to_list()
    alone = ds.fit("y ~ poly(x, 2) + g", survey.loc[fitted])
    assert (fit.n, fit.holdout.n) == (180, 60)
    assert_close(fit.table()[:, 1:], alone.table()[:, 1:])
    assert_close(fit.holdout.mae, alone.evaluate(survey.drop(fitted)).mae)
    arrays = ds.fit(survey[["x"]], survey.y, holdout=0.25, seed=3)
    assert arrays.influence(survey[["x"]], survey.y)["row"].to_list() == fitted


def test_clusters_are_held_out_whole(survey):
    fitted = ds.fit("y ~ x", survey, holdout=0.2, cluster="site").influence(survey)["row"].to_list()
    assert len(set(survey.site[fitted])) == 20
    assert not set(survey.site[fitted]) & set(survey.site.drop(fitted))


def test_a_level_only_in_the_holdout_is_skipped(survey):
    table = survey.copy()
    table.loc[238:, "g"] = "late"
    fit = ds.fit("y ~ x + g", table, holdout=0.1, split="last")
    assert (fit.n, fit.holdout.n, fit.holdout.skipped) == (216, 22, 2)
    assert fit.names == ["x", "g[T.b]", "g[T.c]"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "w"},
        {"l2": 0.3},
        {"l2": ds.Scaled(0.3)},
        {"intercept": False},
        {"solver": ds.Descent(learning_rate=0.01, epochs=5)},
    ],
)
@pytest.mark.filterwarnings("ignore:1 row skipped")
@pytest.mark.parametrize("right", ["x + g", "scale(z) + x", "x + I(x + 1e-7 * z)", "x + rare"])
def test_cross_validation_equals_refitting(survey, options, right):
    table = survey.assign(rare=np.where(survey.index == 9, "a", survey.h))
    found = ds.cross_validate(f"y ~ {right}", table, folds=4, seed=2, **options)
    folds = Folds(4, 2).of(np.arange(len(table)), None)
    for fold, n, mse, rmse, r2 in found.rows():
        train, test = table[folds != fold], table[folds == fold]
        test = test[test.rare.isin(train.rare)] if "rare" in right else test
        scores = ds.fit(f"y ~ {right}", train, **options).evaluate(test, weights=options.get("weights"))
        assert_close([n, mse, rmse, r2], [scores.n, scores.mse, scores.rmse, scores.r2], 1e-8)


def test_leave_one_out_is_press():
    X, y = planted(25, 2)
    rows = ds.fit(X, y).influence(X, y)
    assert_close(
        ds.cross_validate(X, y, folds=25)["mse"].sort(), ((rows["residual"] / (1 - rows["leverage"])) ** 2).sort()
    )


@pytest.mark.parametrize(("n", "p", "noise"), [(80, 40, 8.0), (40, 150, 3.0), (2000, 5, 0.1)])
def test_the_chosen_penalty(n, p, noise):
    X, y = planted(n + 5000, p, noise=noise)
    units = 10.0 ** np.linspace(-4, 4, p)
    fit, rescaled = ds.fit(X[:n], y[:n], l2="auto"), ds.fit(X[:n] * units, y[:n], l2="auto")
    assert_close(rescaled.coef * units, fit.coef, 1e-7)
    spread = X[:n].std(axis=0)
    assert_close(fit.coef * spread, Ridge(alpha=fit.l2 * n).fit(X[:n] / spread, y[:n]).coef_, 1e-7)
    peer = RidgeCV(np.logspace(-6, 6, 49)).fit(X[:n] / spread, y[:n])
    assert fit.evaluate(X[n:], y[n:]).mse < 1.08 * ((peer.predict(X[n:] / spread) - y[n:]) ** 2).mean()
    assert_close(ds.fit(X[:n], y[:n], l2="auto", solver=ds.Descent(tol=1e-14)).coef, fit.coef)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("door", ["arrays", "more rows", "descent", "wide sparse"])
def test_a_scaled_penalty_acts_on_standardised_columns(intercept, door):
    X, y = planted(80, 4)
    X, w = (X + 2) * [1e-3, 1, 50, 1e4], np.linspace(1, 3, 80)
    spread = np.sqrt(np.cov(X.T, aweights=w, bias=True).diagonal())
    expected = Ridge(0.3 * w.sum(), fit_intercept=intercept).fit(X / spread, y, w).coef_ / spread
    options = {"l2": ds.Scaled(0.3), "intercept": intercept, "solver": ds.Descent() if door == "descent" else None}
    if door == "more rows":
        fit = ds.fit(X[:9], y[:9], weights=w[:9], **options).with_rows(X[9:], y[9:], weights=w[9:])
    else:
        X = scipy.sparse.csr_array(np.pad(X, ((0, 0), (0, 2500)))) if door == "wide sparse" else X
        fit = ds.fit(X, y, weights=w, **options)
    assert_close(fit.coef[:4], expected, 1e-8)
    assert repr(fit.l2) == "Scaled(0.3)"


def test_a_chosen_penalty_can_be_typed_back(survey, shell, tmp_path):
    survey.to_csv(tmp_path / "t.csv", index=False)
    chosen = shell("fit", "t.csv", "y ~ x + z + w", "--l2", "auto", "--save", "auto.json")
    shell("fit", "t.csv", "y ~ x + z + w", "--l2", re.search(r"Scaled\(.*?\)", chosen)[0], "--save", "typed.json")
    first, second = (ds.load(tmp_path / name) for name in ("auto.json", "typed.json"))
    assert_close(first.coef, second.coef, 1e-13)
    assert {type(first.l2), type(second.l2), type(first.l2 * 2), type(round(first.l2 / 2, 5))} == {ds.Scaled}
