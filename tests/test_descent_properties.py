"""Descent and the wide sparse solver against exact arithmetic, on seeded hostile data.

DOWNSLOPE_PROPERTY_CASES sets the number of cases for each solver.
"""

import decimal
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse
from exact_optima import get_seeds

import downslope as ds
from downslope.sklearn import Regressor
from downslope.torch import minimize

CASE_COUNT = len(get_seeds(40))
TOLERANCE = 1e-5  # of each parameter's size, or of 1: the data's typical values are near 1


class Case(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    l2: float
    intercept: bool
    has_extreme_row: bool = False  # in several columns at once, which takes the condition number past 1e16


def make_case(seed):
    """Full-rank data with any mixture of rare levels, ties, outliers and uneven weights."""
    generator = np.random.default_rng(seed)
    row_count, width = int(generator.choice([25, 60, 200, 700], p=[0.3, 0.4, 0.25, 0.05])), generator.integers(1, 6)
    X = generator.normal(size=(row_count, width))
    if generator.random() < 0.3:  # ties
        X = X.round()
    if generator.random() < 0.3:
        X *= generator.random(X.shape) < 0.5
    X[-width:] += 3 * np.eye(width)
    level_sizes = generator.integers(1, 4, generator.integers(0, 4))
    levels = np.repeat(np.arange(len(level_sizes)), level_sizes)
    X = np.hstack([X, np.zeros((row_count, len(level_sizes)))])
    X[np.arange(len(levels)), width + levels] = 1
    y = 2 + X @ (generator.normal(size=X.shape[1]) * (generator.random(X.shape[1]) < 0.8))
    y += generator.choice([0, 1e-3, 1, 1]) * generator.normal(size=row_count)
    if generator.random() < 0.3:
        y = y.round()
    outlier = generator.choice([-1, 1]) * 10.0 ** generator.integers(3, 13)
    row = 0 if generator.random() < 0.5 else generator.integers(row_count)  # row 0 is in a rare level, if there is one
    match outlier_kind := generator.integers(5):
        case 0 | 1:
            y[row] = outlier
        case 2:
            X[row, 0] = outlier
        case 3:
            X[row, :width] *= outlier
    weights = [
        None,
        10 ** generator.uniform(-6, 6, row_count),
        np.where(np.arange(row_count) < len(levels), 1e-12, 1.0),
        np.where(generator.random(row_count) < 0.05, 1e12, 1.0),
    ][generator.integers(4)]
    weights = None if weights is None else weights * 10.0 ** generator.integers(-9, 10)
    return Case(
        X, y, weights, float(generator.choice([0, 0, 1e-6, 0.1])), bool(generator.random() < 0.8), outlier_kind == 3
    )


def solve_in_decimal(case):
    """The coefficients and then the intercept, by Gauss-Jordan elimination on the normal equations to 120 digits."""
    to_decimal = np.vectorize(Decimal, otypes=[object])
    row_count, width = case.X.shape
    with decimal.localcontext(prec=120):
        design = to_decimal(np.column_stack([case.X, np.ones((row_count, int(case.intercept))), case.y]))
        weights = to_decimal(np.ones(row_count) if case.weights is None else case.weights)
        system = (design[:, :-1].T * weights) @ design / weights.sum()
        system[range(width), range(width)] += Decimal(case.l2)
        for pivot in range(len(system)):
            row = system[pivot] / system[pivot, pivot]
            system -= np.outer(system[:, pivot], row)
            system[pivot] = row
    return np.append(system[:, -1].astype(float), [0.0] * (not case.intercept))


def fit_case(case, solver=None, convert=np.asarray):
    return ds.fit(convert(case.X), case.y, weights=case.weights, l2=case.l2, intercept=case.intercept, solver=solver)


def assert_optimal(fit, case):
    assert fit.converged
    actual = np.append(fit.coef, fit.intercept)
    np.testing.assert_allclose(actual, solve_in_decimal(case), rtol=TOLERANCE, atol=TOLERANCE)


@pytest.fixture
def sparse_solver(monkeypatch):
    """Send sparse data of any width to the solver for wide data."""
    monkeypatch.setattr("downslope.choosing.MAX_SPARSE_FACTOR", 0)


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_full_batch_descent_reaches_the_optimum(seed):
    assert_optimal(fit_case(case := make_case(seed), ds.Descent()), case)


@pytest.mark.parametrize("seed", range(10**6, 10**6 + CASE_COUNT))
def test_mini_batch_descent_reaches_the_optimum(seed):
    assert_optimal(fit_case(case := make_case(seed), ds.Descent(batch_size=[1, 4, 16][seed % 3])), case)


@pytest.mark.parametrize("seed", range(2 * 10**6, 2 * 10**6 + CASE_COUNT))
def test_the_sparse_solver_reaches_the_optimum(seed, sparse_solver):
    assert_optimal(fit := fit_case(case := make_case(seed), convert=scipy.sparse.csr_array), case)
    assert fit.history is not None or case.has_extreme_row  # only then may it fall back on a factor


def make_extreme_row_case():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(50, 3))
    y = X @ [1, 2, 3] + generator.normal(size=50)
    X[0] *= 1e10
    return Case(X, y, None, 0.0, True, True)


@pytest.mark.parametrize("l2", [0.0, 0.1])
def test_the_sparse_solver_raises_or_falls_back_where_it_cannot_certify(l2, sparse_solver):
    case = make_extreme_row_case()._replace(l2=l2)
    assert_optimal(fit_case(case, convert=scipy.sparse.csr_array), case)
    with pytest.raises(ds.ConvergenceError):
        fit_case(case, ds.Descent(), scipy.sparse.csr_array)
    assert not fit_case(case, ds.Descent(epochs=500), scipy.sparse.csr_array).converged


@pytest.mark.parametrize("seed", range(max(2, CASE_COUNT // 50)))
@pytest.mark.parametrize("intercept", [False, True])
def test_wide_one_hot_data_gives_each_level_its_weighted_mean(seed, intercept):
    """At full width, with two targets. With an intercept the columns are dependent."""
    generator = np.random.default_rng(seed)
    levels = np.append(np.arange(2500), generator.integers(100, 2500, 6000))
    X = scipy.sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)))
    y, weights = generator.normal(size=(len(levels), 2)), 10 ** generator.uniform(-6, 6, len(levels))
    y[0, 0] = 1e9 if intercept else 1e12  # the intercept takes a share of it, whose rounding reaches every level
    means = np.column_stack([np.bincount(levels, weights * column) / np.bincount(levels, weights) for column in y.T])
    fit = ds.fit(X, y, weights=weights, intercept=intercept)
    assert fit.history.converged
    np.testing.assert_allclose(fit.predict(X), means[levels], rtol=TOLERANCE, atol=TOLERANCE)


def make_isolated_outlier(row_count, width):
    """The first column indicates the outlier's row, so the other coefficients are those of the other rows."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(row_count, width))
    X[:, 0] = np.arange(row_count) == 0
    y = X.sum(axis=1) + generator.normal(size=row_count)
    y[0] = 1e12
    return X, y, np.linalg.lstsq(np.column_stack([X[1:, 1:], np.ones(row_count - 1)]), y[1:])[0][:-1]


def test_a_fixed_rate_converges_in_every_coefficient_or_raises():
    X, y, expected = make_isolated_outlier(50, 3)
    with pytest.raises(ds.ConvergenceError):
        ds.fit(X, y, solver=ds.Descent(learning_rate=0.3))
    y[0] = 1e8
    assert ds.fit(X, y, solver=ds.Descent(learning_rate=0.3)).coef[1:] == pytest.approx(expected, rel=2e-6)


def test_mixed_precision_is_not_swamped_by_an_outlier():
    X, y, expected = make_isolated_outlier(4100, 400)
    assert Regressor().fit(X, y).coef_[1:] == pytest.approx(expected, rel=1e-9)


def test_minimize_at_a_rate_is_not_swamped_by_a_large_parameter():
    result = minimize(
        lambda a, b: (a - 1e12) ** 2 + 0.1 * (b - 1) ** 2, {"a": 0.0, "b": 0.0}, solver=ds.Descent(learning_rate=0.4)
    )
    assert result.history.converged
    assert result.params["b"] == pytest.approx(1, rel=2e-6)


def test_minimize_finds_an_inflection_point_among_many_parameters():
    with pytest.raises(ds.DivergenceError, match="no minimum"):
        minimize(lambda a: a[70] ** 3 + (a[:70] ** 2).sum(), {"a": np.ones(71)})
