"""Bounded, lasso and elastic-net fits are optimal on hostile data."""

import numpy as np
import pytest
import scipy.sparse
from exact_optima import get_seeds, make_hostile_problem, solve_lasso_program
from scipy.optimize import nnls

import downslope as ds

PENALTY_OPTIONS = [
    {"bounds": (0, None)},
    {"l1": 0.01},
    {"bounds": (-0.5, 2)},
    {"l1": 1e-9},
    {"l1": 0.1, "l2": 0.01},
    {"l1": 0.05, "exempt": [0], "bounds": (None, 1.5)},
    {"bounds": (0, None), "l2": 1e-6},
]


def assert_exact_optimum(X, y, coef, intercept_value, weights=None, intercept=True, **options):
    """Every fitted value, those of the lightest rows included, equals that of the exact optimum."""
    column_count = X.shape[1]
    is_penalized = np.append([0] * intercept, ~np.isin(np.arange(column_count), options.get("exempt", [])))
    penalties = np.outer([options.get("l1", 0.0), options.get("l2", 0.0)], is_penalized)
    low, high = options.get("bounds", (None, None))
    bounds = np.array([[-np.inf if low is None else low], [np.inf if high is None else high]]).repeat(column_count, 1)
    assert ((bounds[0] <= coef) & (coef <= bounds[1])).all()
    bounds = np.hstack([np.array([[-np.inf], [np.inf]])[:, : int(intercept)], bounds])
    design, actual = (
        np.column_stack([np.ones((len(y), int(intercept))), X]),
        np.append([intercept_value] * intercept, coef),
    )
    expected = solve_lasso_program(
        design, y, np.ones(len(y)) if weights is None else weights, penalties, bounds, actual
    )
    magnitudes = np.abs(design) @ np.abs(expected)
    assert (np.abs(design @ (actual - expected)) <= 1e-6 * (1 + np.abs(design @ expected)) + 1e-10 * magnitudes).all()


@pytest.mark.parametrize("seed", get_seeds(140))
def test_penalized_fit_equals_exact_optimum(seed):
    X, y, options = make_hostile_problem(seed)
    options |= PENALTY_OPTIONS[seed % len(PENALTY_OPTIONS)]
    fit = ds.fit(X, y, **options)
    assert fit.converged
    if np.isfinite(fit.std_errors).any():  # no bound is active
        np.testing.assert_array_equal(
            fit.coef, ds.fit(X, y, weights=options["weights"], intercept=options["intercept"]).coef
        )
        return
    assert_exact_optimum(X, y, np.asarray(fit.coef), fit.intercept, **options)


@pytest.mark.parametrize("seed", get_seeds(20))
def test_path_equals_exact_optimum(seed):
    X, y, options = make_hostile_problem(seed)
    path = ds.path(scipy.sparse.csr_array(X) if seed % 2 else X, y, [1e-6, 1.0, 0.01], **options)
    for l1, coef, intercept in zip(path.l1, np.asarray(path.coef), path.intercept):
        assert_exact_optimum(X, y, coef, intercept, l1=l1, **options)


@pytest.mark.parametrize("seed", get_seeds(20))
def test_cross_validated_fit_is_optimal_at_its_penalty(seed):
    X, y, options = make_hostile_problem(seed, (20, 60, 200))
    fit = ds.fit(X, y, l1="auto", bounds=(0, None) if seed % 2 else None, **options)
    expected = ds.fit(X, y, l1=fit.l1, bounds=(0, None) if seed % 2 else None, **options)
    np.testing.assert_allclose(fit.predict(X), expected.predict(X), rtol=1e-7, atol=1e-7)


def make_weighted_one_hot(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = int(rng.choice([4, 6, 8, 20])), int(rng.choice([10, 30, 60]))
    X, y = np.eye(column_count)[rng.integers(0, column_count, row_count)], rng.normal(size=row_count)
    exponent = int(rng.choice([0, 1, 3, 6]))
    return X, y, 10 ** rng.uniform(-exponent, exponent, row_count)


@pytest.mark.parametrize("seed", [1685, 953, 492, *get_seeds(30)])
def test_bounded_fit_on_weighted_one_hot_columns_is_optimal(seed):
    """With an intercept, nonnegative indicators can fit each level's weighted mean.

    SciPy's `nnls` is no reference on these singular designs: for seed 1685 it reports a residual norm of 0.18, below
    the unconstrained minimum of 0.46, for coefficients of 1e16 whose actual residual norm is 2.1.
    """
    X, y, weights = make_weighted_one_hot(seed)
    fit, same_level = ds.fit(X, y, weights=weights, bounds=(0, None)), X @ X.T
    np.testing.assert_allclose(X @ fit.coef + fit.intercept, same_level @ (weights * y) / (same_level @ weights), 1e-7)


def test_bounded_fit_on_four_rows_terminates():
    X, y = np.eye(30)[[3, 5, 17, 27]], np.array([-0.7, 1.1, -1.4, -0.9])
    fit = ds.fit(X, y, weights=[1e2, 1e8, 1, 1e8], bounds=(0, None))
    np.testing.assert_allclose(X @ fit.coef + fit.intercept, y, 1e-9)


@pytest.mark.parametrize("shape", [(30, 200), (150, 60), (3000, 40)], ids=str)
@pytest.mark.parametrize("seed", get_seeds(3))
def test_nonnegative_fit_equals_nnls(shape, seed):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.random(shape), rng.normal(size=shape[0]) + 1, 10 ** rng.uniform(-6, 6, shape[0])
    fit, roots = ds.fit(X, y, weights=weights, bounds=(0, None), intercept=False), np.sqrt(weights)
    np.testing.assert_allclose(X @ fit.coef, X @ nnls(X * roots[:, None], y * roots, maxiter=10_000)[0], atol=1e-6)


def test_fit_too_large_to_refine_raises_where_an_outlier_swamps_the_penalty():
    X = scipy.sparse.eye_array(5000, format="csr")
    y = np.random.default_rng(0).normal(size=5000)
    expected = np.sign(y) * np.maximum(np.abs(y) - 0.25, 0)
    np.testing.assert_allclose(ds.fit(X, y, l1=1e-4, intercept=False).coef, expected, atol=1e-9)
    with pytest.raises(ds.ConvergenceError, match="outliers"):
        ds.fit(X, np.append(1e15, y[1:]), l1=1e-4, intercept=False)
