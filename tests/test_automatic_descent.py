"""Descent without a rate, judged by the point that it reaches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from oracles import (
    HARD,
    REFERENCE,
    assert_close,
    hard_case,
    needs_reference,
    nist,
    parameters,
    planted,
    rational_fit,
    rational_wide_ridge,
)

import downslope as ds
from downslope.estimators import by_descent


def distance(coef, best, X):
    return np.linalg.norm((coef - best) * X.std(axis=0)) / np.linalg.norm(best * X.std(axis=0))


def correlated(n=400, p=30):
    X, y = planted(n, p)
    return X.cumsum(axis=1), y


@pytest.mark.parametrize("batch", [None, 1, 32])
@pytest.mark.parametrize("tol", [0.5, 1e-2, 1e-4])
def test_a_loose_tol_leaves_the_line_about_that_far_off(tol, batch):
    X, y = correlated(p=60)
    fit = ds.fit(X, y, solver=ds.Descent(tol=tol, batch_size=batch))
    best = np.linalg.lstsq(np.column_stack([X, np.ones(len(y))]), y)[0][:-1]
    assert fit.converged
    assert tol / 30 < distance(fit.coef, best, X) <= tol
    assert_close(fit.history.distance, distance(fit.coef, best, X), 1e-6)
    assert np.array_equal(fit.coef, fit.history.coef[-1])
    assert_close([fit.history.loss[-1], fit.rmse**2], np.mean((X @ fit.coef + fit.intercept - y) ** 2))
    assert np.isnan(fit.std_errors).all()
    assert "lower tol" in str(fit)


@pytest.mark.parametrize("rate", [None, 0.1])
def test_standard_errors_need_a_distance_under_1e_8(rate):
    X, y = planted(200, 30)
    near, far = (ds.fit(X, y, solver=ds.Descent(learning_rate=rate, tol=tol)) for tol in (9e-9, 1e-6))
    assert_close(near.std_errors, ds.fit(X, y).std_errors, 1e-12)
    assert far.converged
    assert np.isnan(far.std_errors).all()


@pytest.mark.parametrize("settings", [{}, {"batch_size": 16}, {"learning_rate": 0.001}])
def test_the_optimum_enters_no_step(settings, monkeypatch):
    X, y = correlated(p=5)
    solver = ds.Descent(tol=0, epochs=40, **settings)
    honest, solve = ds.fit(X, y, solver=solver), by_descent.solve_on_rows

    def misleading(*arguments, **options):
        found = solve(*arguments, **options)
        found.system.factor.projection, found.system.white_coef = found.system.factor.projection + 1, None
        return found._replace(line=replace(found.line, coef=found.line.coef + 1))

    monkeypatch.setattr(by_descent, "solve_on_rows", misleading)
    misled = ds.fit(X, y, solver=solver)
    assert misled.history.distance > 0.1
    assert np.array_equal(misled.history.coef, honest.history.coef)
    assert np.array_equal(misled.coef, honest.coef)


@pytest.mark.parametrize("batch", [None, 32])
@pytest.mark.parametrize("kind", ["heavy", "sorted", "correlated"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_it_really_gets_there(batch, kind, shuffle):
    rng = np.random.default_rng(3)
    X = rng.standard_cauchy((3000, 6)) if kind == "heavy" else rng.normal(size=(3000, 6))
    X = np.sort(X, axis=0) if kind == "sorted" else X[:, :1] + 1e-5 * X if kind == "correlated" else X
    y = X @ np.arange(1, 7) + rng.normal(size=3000)
    fit, exact = ds.fit(X, y, solver=ds.Descent(batch_size=batch, shuffle=shuffle)), ds.fit(X, y)
    assert distance(fit.coef, exact.coef, X) <= 1e-10
    assert_close(fit.std_errors, exact.std_errors)
    assert 1 < fit.history.epochs < (120 if batch else 14)
    assert np.all(np.diff(fit.history.loss) <= 1e-9 * fit.history.loss[:-1])


@pytest.mark.parametrize("batch", [None, 1, 32])
@pytest.mark.parametrize("name", HARD)
def test_hard_cases_with_nothing_to_tune(name, batch):
    (X, y, options), expected = hard_case(name), HARD[name]
    fit = ds.fit(X, y, solver=ds.Descent(batch_size=batch), **options)
    assert (fit.converged, fit.aliased) == (True, expected["aliased"])
    assert_close(parameters(fit), [expected["intercept"], *(expected["coef"].get(n, 0.0) for n in fit.names)], 1e-8)


@needs_reference
@pytest.mark.parametrize("batch", [None, 4])
def test_nist_at_the_default_tol(batch):
    for path in (REFERENCE / "nist").glob("*.dat"):
        X, y, intercept, _ = nist(path)
        fit = ds.fit(X, y, intercept=intercept, solver=ds.Descent(batch_size=batch))
        assert distance(fit.coef, rational_fit(X, y, intercept=intercept)[intercept:], X) <= 1e-10


@given(st.integers(0, 10**6), st.integers(1, 5), st.booleans(), st.sampled_from([0.0, 0.5]), st.sampled_from([None, 3]))
def test_from_any_start_in_any_units(seed, p, weighted, l2, batch):
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(40, 1)) + rng.normal(size=(40, p)) * 10.0 ** rng.integers(-5, 1)
    X, y = (Z + 10.0 ** rng.integers(0, 5, p)) * 10.0 ** rng.integers(-3, 9, p), Z.sum(axis=1) + rng.normal(size=40)
    weights, start = rng.uniform(0.1, 9, 40) if weighted else None, ds.Model(rng.normal(size=p), rng.normal())
    fit = ds.fit(X, y, weights=weights, l2=l2, solver=ds.Descent(batch_size=batch, start=start))
    assert np.array_equal(fit.history.coef[0], start.coef)
    assert np.abs((fit.coef - rational_fit(X, y, weights, l2=l2)[1:]) * X.std(axis=0)).max() <= 1e-9 * max(
        y.std(), np.abs(fit.coef * X.std(axis=0)).max()
    )


@pytest.mark.parametrize("batch", [None, 4])
def test_a_start_that_uses_aliased_or_unseen_directions(batch):
    X, y = planted(50, 2)
    twins = np.column_stack([X, X[:, 0]])
    fit = ds.fit(twins, y, solver=ds.Descent(batch_size=batch, start=ds.Model([1, 2, 3], 4)))
    assert_close(fit.coef, [*ds.fit(X, y).coef, 0], 1e-9)
    X, y = planted(8, 300)
    fit = ds.fit(X, y, l2=0.3, solver=ds.Descent(batch_size=batch, start=ds.Model(np.ones(300))))
    assert distance(fit.coef, rational_wide_ridge(X, y, 0.3), X) < 1e-9


def test_a_perfect_fit_is_named_as_one():
    X, _ = correlated(p=8)
    assert "perfect" in str(ds.fit(X, X.sum(axis=1), solver=ds.Descent(batch_size=8))).lower()
