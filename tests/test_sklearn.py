import warnings

import numpy as np
import pytest
import scipy.sparse
from oracles import assert_close, parameters, planted
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import downslope as ds
from downslope.sklearn import Regressor


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("regressor", [Regressor(), Regressor(l2=0.01), Regressor(solver="descent")], ids=repr)
def test_the_estimator_contract(regressor):
    results = check_estimator(regressor)
    assert {result["status"] for result in results} <= {"passed", "skipped"}


def test_grid_search_with_two_jobs():
    X, y = planted(60, 30, noise=5.0)
    ours = GridSearchCV(make_pipeline(StandardScaler(), Regressor()), {"regressor__l2": [0.01, 1.0]}, n_jobs=2)
    peer = GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": [0.48, 48.0]})
    assert_close(ours.fit(X, y).cv_results_["mean_test_score"], peer.fit(X, y).cv_results_["mean_test_score"])


def test_partial_fit_is_exact(survey):
    X, Y = survey[["x", "z"]], survey[["y", "k"]]
    regressor = Regressor(l2=0.1)
    for rows in (slice(1), slice(1, 2), slice(2, None)):
        regressor.partial_fit(X[rows], Y[rows], survey.w[rows])
    assert_close(regressor.coef_, Ridge(0.1 * survey.w.sum()).fit(X, Y, survey.w).coef_)
    assert regressor.result_.names == list(regressor.feature_names_in_) == ["x", "z"]


def test_partial_fit_sees_a_change_in_the_middle_of_long_bounds():
    X, low = np.random.default_rng(0).normal(size=(8, 1001)), np.full(1001, -1.0)
    regressor = Regressor(l1=0.1, bounds=(low, None)).partial_fit(X, X[:, 0]).partial_fit(X, X[:, 0])
    low[500] = 0.5
    with pytest.raises(ds.DataError, match="cannot change"):
        regressor.partial_fit(X, X[:, 0])


@pytest.mark.parametrize(
    "change",
    [{"l1": 0.1}, {"l2": 0.2}, {"l2": ds.Scaled(0.1)}, {"exempt": 0}, {"bounds": (0, None)}, {"fit_intercept": False}],
    ids=str,
)
def test_partial_fit_refuses_another_objective(change):
    X = np.random.default_rng(0).normal(size=(8, 3))
    regressor = Regressor(l2=0.1).partial_fit(X, X[:, 0]).partial_fit(X, X[:, 0])
    with pytest.raises(ds.DataError, match="cannot change"):
        regressor.set_params(**change).partial_fit(X, X[:, 0])


@pytest.mark.parametrize(
    ("shared", "unit", "l2"), [(0, 1, 0), (0, 1, 0.1), (1.5, 1, 0), (100, 1, 0), (0, 1e-22, 0), (0, 1e25, 0)]
)
def test_the_float32_shortcut_keeps_the_digits(shared, unit, l2):
    X, y = planted(5000, 420)
    X = (X + shared * X[:, :1] + 50) * unit
    regressor, exact = Regressor(l2).fit(X, y), parameters(ds.fit(X, y, l2=l2))
    assert np.linalg.norm(regressor.coef_ - exact[1:]) <= 1e-12 * np.linalg.norm(exact[1:])
    assert_close(regressor.intercept_, exact[0], 1e-11)
    if not shared and unit == 1:
        with pytest.raises(ds.DataError, match="no intervals: .*float32.*Use ds.fit"):
            regressor.result_.interval(X)


def dependent_columns(kind):
    rng = np.random.default_rng(0)
    if kind == "wide":
        return planted(40, 90, targets=2)
    X, y = planted(200, 3)
    if kind == "twins":
        return np.column_stack([X, 3 * X[:, 0] - X[:, 1], np.full(200, 7.0)]), y
    return np.column_stack([1e4 * X, np.eye(5)[rng.integers(0, 4, 200)]]), y


@pytest.mark.parametrize("kind", ["wide", "twins", "indicators"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("solver", ["exact", "descent"])
def test_dependent_columns_predict_as_linear_regression_does(kind, intercept, solver):
    X, y = dependent_columns(kind)
    w, new = np.linspace(1, 2, len(X)), np.random.default_rng(1).normal(size=(9, X.shape[1]))
    ours, peer = Regressor(fit_intercept=intercept, solver=solver), LinearRegression(fit_intercept=intercept)
    assert_close(ours.fit(X, y, w).predict(new), peer.fit(X, y, w).predict(new), 1e-8, 1e-9)
    assert_close(ours.coef_, peer.coef_, 1e-8, 1e-9)


@pytest.mark.parametrize(("n", "p", "longest"), [(500, 8700, 30), (900, 2300, 12), (2600, 2100, 6)])
def test_word_counts_get_the_coefficients_of_least_length(n, p, longest):
    rng = np.random.default_rng(0)
    lengths, shares = rng.integers(1, longest, n), 1 / np.arange(1, p + 1)
    words = rng.choice(p, lengths.sum(), p=shares / shares.sum())
    X = scipy.sparse.csr_array((np.ones(len(words)), words, np.append(0, lengths.cumsum())), shape=(n, p))
    y, dense = X @ rng.normal(size=p) + rng.normal(size=n), X.toarray()
    used, expected = dense.any(axis=0), np.zeros(p)
    expected[used] = np.linalg.lstsq(dense[:, used] - dense[:, used].mean(axis=0), y - y.mean(), rcond=1e-10)[0]
    assert_close(Regressor().fit(X, y).coef_, expected, 0, 1e-6)


def test_warnings_and_iterations():
    X, y = planted(60, 3)
    with pytest.warns(ConvergenceWarning, match="stopped after 3 epochs"):
        assert Regressor(solver="descent", learning_rate=0.01, epochs=3).fit(X, y).n_iter_ == 3
    with pytest.warns(ConvergenceWarning, match="cannot reach"):
        Regressor(solver="descent", learning_rate=1e-9).fit(X, y)
    with pytest.warns(UserWarning, match="learning_rate, epochs: only used with solver='descent'"):
        assert Regressor(learning_rate=0.01, epochs=3).fit(X, y).n_iter_ == 1
    with warnings.catch_warnings(action="error"):
        Regressor(solver="descent", learning_rate=0.02, patience=2, holdout=0.3).fit(*planted(60, 35, noise=6.0))
        assert Regressor(solver="descent").fit(X, y).n_iter_ == 3


def test_rows_with_other_labels_are_refused(survey):
    with pytest.raises(ds.DataError, match="different orders"):
        Regressor().fit(survey[["x"]].sort_values("x"), survey.y)


@pytest.mark.parametrize("weight", [2.0, 3, np.float32(0.5), np.array(2.0)], ids=repr)
def test_regressor_accepts_scalar_sample_weight(weight):
    X, y = np.arange(6.0)[:, None], np.array([1.0, 3, 4, 7, 9, 10])
    assert Regressor().fit(X, y, sample_weight=weight).coef_ == pytest.approx(np.polyfit(X[:, 0], y, 1)[:1])
    merged = Regressor().partial_fit(X[:3], y[:3]).partial_fit(X[3:], y[3:], sample_weight=weight)
    assert merged.coef_ == pytest.approx(np.polyfit(X[:, 0], y, 1, w=np.sqrt([1, 1, 1, weight, weight, weight]))[:1])
