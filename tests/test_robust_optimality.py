"""Quantile and Huber fits are optimal on hostile data."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from exact_optima import get_seeds, invert_exactly, make_hostile_problem, solve_quantile_program, to_fractions
from scipy.interpolate import BSpline
from scipy.optimize import linprog

import downslope as ds


@pytest.fixture
def limit_kept_rows(monkeypatch):
    """Make small problems take the path of large ones, which samples the rows and freezes most of them."""
    monkeypatch.setattr("downslope.linalg.robust.search.KEPT_CELLS", 0)
    monkeypatch.setattr("downslope.linalg.robust.search.FEWEST_KEPT", 20)


def extract_problem(fit, X, weights, intercept):
    """Return the design without aliased columns, its coefficients and the weights."""
    is_kept = np.array([name not in fit.aliased for name in fit.names])
    design = np.column_stack([np.ones((len(X), int(intercept))), X[:, is_kept]])
    coefficients = np.append([fit.intercept] * intercept, np.asarray(fit.coef)[is_kept])
    return design, coefficients, np.ones(len(X)) if weights is None else weights


def assert_quantile_optimum(seed, row_counts):
    (X, y, options), q = make_hostile_problem(seed, row_counts), (0.5, 0.5, 0.9, 0.25, 0.999, 0.01)[seed % 6]
    fit = ds.fit(X, y, loss=ds.Quantile(q), **options)
    design, coefficients, weights = extract_problem(fit, X, **options)
    if not len(coefficients):
        return
    fitted, magnitudes = design @ coefficients, np.abs(design) @ np.abs(coefficients) + 1
    expected = solve_quantile_program(design, y, weights, q, np.argsort(np.abs(y - fitted) / magnitudes))
    assert fit.converged
    assert (np.abs(fitted - expected) <= 1e-12 * magnitudes).all()


@pytest.mark.parametrize("seed", get_seeds(120))
def test_quantile_fit_equals_exact_linear_program(seed):
    assert_quantile_optimum(seed, (4, 8, 20, 60, 200))


@pytest.mark.parametrize("seed", get_seeds(15))
def test_subsampled_quantile_fit_equals_exact_linear_program(seed, limit_kept_rows):
    assert_quantile_optimum(seed, (400, 1200))


def assert_huber_equations(seed, row_counts):
    """Least squares on the clipped residuals moves no fitted value, and the scale is that of the residuals."""
    X, y, options = make_hostile_problem(seed, row_counts)
    try:
        fit = ds.fit(X, y, loss="huber", **options)
    except ds.DataError as error:
        assert "scale of a Huber fit would be zero" in str(error)
        return
    design, coefficients, weights = extract_problem(fit, X, **options)
    roots, scale = np.sqrt(weights), fit.statistics["scale"]
    residuals = roots * (to_fractions(y) - to_fractions(design) @ to_fractions(coefficients)).astype(float)
    rounding = 1e-14 * roots * (np.abs(design) @ np.abs(coefficients) + np.abs(y) + 1)
    if scale == 0:
        assert (np.abs(residuals) <= 100 * rounding).all()
        return
    low, high = (np.median(np.abs(residuals) + sign * rounding) / 0.6745 for sign in (-1, 1))
    assert low * (1 - 1e-9) <= scale <= high * (1 + 1e-9)
    weighted = to_fractions(design) * to_fractions(roots)[:, None]
    gradient = to_fractions(np.clip(residuals, -1.345 * scale, 1.345 * scale)) @ weighted
    changes = (weighted @ (invert_exactly(weighted.T @ weighted) @ gradient)).astype(float)
    uncertain = np.minimum(rounding, 2.69 * scale)[np.abs(residuals) <= 1.345 * scale + rounding]
    assert np.linalg.norm(changes) <= 1e-9 * scale * len(y) ** 0.5 + np.linalg.norm(uncertain)


@pytest.mark.parametrize("seed", get_seeds(120))
def test_huber_fit_solves_its_equations(seed):
    assert_huber_equations(seed, (8, 20, 60, 200))


@pytest.mark.parametrize("seed", get_seeds(15))
def test_subsampled_huber_fit_solves_its_equations(seed, limit_kept_rows):
    assert_huber_equations(seed, (400, 1200))


def assert_level_quantiles(table, quantile, weights=None):
    """The fit of y ~ C(g) must equal the weighted quantile of y within each level."""
    fit = ds.fit("y ~ C(g)", table, loss=ds.Quantile(quantile), weights=weights)
    row_weights = np.ones(len(table["y"])) if weights is None else weights
    for level in np.unique(table["g"]):
        mask = table["g"] == level
        expected = np.quantile(table["y"][mask], quantile - 1e-13, weights=row_weights[mask], method="inverted_cdf")
        tolerance = 1e-14 * abs(fit.intercept)
        assert fit.predict({"g": int(level)})[0] == pytest.approx(expected, rel=1e-14, abs=tolerance)


@pytest.mark.parametrize(
    ("seed", "outlier", "quantile", "weight_orders"), [(21, 1e9, 0.9, 0), (4, 1e6, 0.5, 4), (0, 1e9, 0.5, 4)]
)
def test_quantile_fit_is_optimal_with_one_outlier(seed, outlier, quantile, weight_orders):
    rng = np.random.default_rng(seed)
    g, y = np.minimum(rng.geometric(0.5, 2001), 5), rng.normal(size=2001)
    weights = 10 ** rng.uniform(0, weight_orders, 2001) if weight_orders else None
    y[0] = outlier
    assert_level_quantiles({"y": y, "g": g}, quantile, weights)


@pytest.mark.parametrize("seed", get_seeds(20))
def test_large_one_way_fit_equals_weighted_quantiles(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([2000, 30_000])
    g = rng.permutation(12)[np.minimum(rng.geometric(rng.choice([0.2, 0.6]), row_count), 12) - 1]
    y = [rng.normal(size=row_count), rng.poisson(3, row_count) * 1.0, np.exp(5 * rng.normal(size=row_count))][seed % 3]
    y[rng.integers(0, row_count, 3)] = 10 ** rng.uniform(0, 12, 3)
    weights = [None, 10 ** rng.uniform(-6, 6, row_count), 10 ** rng.uniform(-6, 6, 12)[g]][rng.integers(3)]
    assert_level_quantiles({"y": y, "g": g}, rng.choice([0.5, 0.9, 0.999, 0.1]), weights)


@pytest.mark.parametrize("seed", [2, 9])
def test_median_fit_converges_on_gaussian_data_with_200_levels(seed):
    rng = np.random.default_rng(seed)
    _, y, g = rng.normal(size=2000), rng.normal(size=2000), rng.integers(0, 200, 2000)
    fit = ds.fit("y ~ C(g)", {"y": y, "g": g}, loss="median")
    expected = pd.Series(y).groupby(g).transform("quantile", 0.5, interpolation="lower")
    np.testing.assert_allclose(fit.predict({"g": g}), expected, atol=1e-14)


def test_quantile_fit_does_not_raise_linalg_error():
    rng = np.random.default_rng(1234)
    row_count = int(rng.choice([20, 200, 2000]))
    g = np.minimum(rng.geometric(0.5, row_count), 5)
    exponent = int(rng.choice([0, 2, 5]))
    weights = 10 ** rng.uniform(-exponent, exponent, row_count)
    quantile = float(rng.choice([0.5, 0.9, 0.999]))
    rng.standard_cauchy(row_count), rng.normal(size=row_count)  # Advance the generator to the failing draw.
    assert_level_quantiles({"y": np.exp(5 * rng.normal(size=row_count)), "g": g}, quantile, weights)


@pytest.mark.parametrize("loss", ["huber", "median"])
@pytest.mark.parametrize("row_count", [301, 30_001])
@pytest.mark.parametrize("outlier", [1e12, 1e20, 1e100])
def test_outlier_alone_in_its_level_changes_no_other_coefficient(loss, row_count, outlier):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=row_count), np.arange(row_count) == 7])
    y = X[:, 0] + rng.normal(size=row_count)
    expected, actual = (ds.fit(X, np.where(X[:, 1], value, y), loss=loss) for value in (5.0, outlier))
    np.testing.assert_allclose([actual.intercept, actual.coef[0]], [expected.intercept, expected.coef[0]], rtol=1e-9)
    if loss == "huber" or outlier <= 1e12:  # beyond that, a sandwich variance counts as rounding error, and is null
        np.testing.assert_allclose(actual.std_errors, expected.std_errors, rtol=1e-9)
        assert list(np.isnan(actual.std_errors)) == [False, False, loss == "median"]


@pytest.mark.parametrize("seed", range(10))
def test_one_of_several_optimal_quantile_fits_does_not_depend_on_row_order(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"a": np.arange(48) % 4, "b": np.arange(48) // 12, "y": rng.normal(size=48).round(seed % 3)})
    expected, actual = (ds.fit("y ~ C(a) + C(b)", rows, loss="median") for rows in (table, table.iloc[::-1]))
    np.testing.assert_allclose(actual.predict(table), expected.predict(table), atol=1e-14)


def test_huber_fit_notes_a_flat_direction():
    x = np.arange(40) < 2
    y = np.append([0.0, 100.0], np.random.default_rng(0).normal(size=38))
    assert any("same loss" in note for note in ds.fit(x, y, loss="huber").notes)
    assert ds.fit(~x[1:], y[1:], loss="huber").notes == []


@pytest.mark.parametrize("is_continuous", [False, True])
def test_median_fit_on_counts_has_no_kernel_standard_errors(is_continuous):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=400) if is_continuous else np.arange(400) % 2 * 1.0
        fit = ds.fit(x, rng.poisson(4.67, 400), loss="median")
        assert fit.table()["p_value"][1] is None
        assert any("heavy ties" in note for note in fit.notes)


def test_median_fit_on_finely_rounded_response_has_standard_errors():
    rng = np.random.default_rng(0)
    assert np.isfinite(ds.fit(np.arange(400) % 2, rng.normal(size=400).round(2), loss="median").std_errors).all()


@pytest.mark.parametrize("kind", ["four_orders", "lognormal", "half_negligible"])
def test_quantile_intervals_cover_under_uneven_weights(kind):
    """With the kernel on weighted residuals, as in quantreg, these cover 60% or less."""
    covered = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        x, y, normal = rng.normal(size=(3, 400))
        weights = {"four_orders": 10 ** rng.uniform(0, 4, 400), "lognormal": np.exp(2 * normal)}.get(
            kind, np.where(np.arange(400) % 2, 1, 1e-9)
        )
        low, high = ds.fit(x, y, weights=weights, loss="median").table().row(1)[-2:]
        covered += [] if low is None else [low < 0 < high]
    assert len(covered) >= 180
    assert np.mean(covered) >= 0.93


def test_extreme_quantile_intervals_cover_or_are_null():
    covered_count = 0
    for seed in range(200):
        x, y = np.random.default_rng(seed).normal(size=(2, 6000))
        low, high = ds.fit(x, y, loss=ds.Quantile(0.99)).table().row(1)[-2:]
        covered_count += low < 0 < high
    assert covered_count >= 180
    fit = ds.fit(x[:400], y[:400], loss=ds.Quantile(0.99))
    assert np.isnan(fit.std_errors).all()
    assert any("only about 4 rows lie beyond this quantile" in note for note in fit.notes)


def solve_with_highs(X, y, q):
    """Return the least mean check loss, from the dual linear program on orthonormal columns."""
    design = np.linalg.qr(np.column_stack([np.ones(len(y)), X - X.mean(axis=0)]))[0]
    result = linprog(-y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(q - 1, q), method="highs-ds")
    return -result.fun / len(y)


def make_degenerate_problem(kind, seed):
    rng = np.random.default_rng(seed)
    if kind == "decimal_ties":  # 0.1 + 0.2 - 0.3 is not zero
        X = (rng.normal(size=(200, 3)) > 0) * 1.0
        return X, (X[:, 0] + rng.normal(size=200)).round(1)
    x = rng.uniform(0, 1, 2000)
    if kind == "zero_inflated_spline":
        knots = np.concatenate([[0] * 3, np.linspace(0, 1, 79), [1] * 3])
        return BSpline.design_matrix(x, knots, 3).toarray()[:, 1:], np.maximum(
            3 * np.sin(9 * x) + rng.normal(size=2000), 0
        )
    if kind == "raw_quartic":
        return (1950 + 75 * x).round()[:, None] ** np.arange(1, 5), np.sin(4 * x) + rng.normal(size=2000)
    return x[:, None] + 1e-6 * rng.normal(size=(2000, 20)), x + rng.normal(size=2000)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("decimal_ties", 150),
        *product(["decimal_ties", "zero_inflated_spline", "raw_quartic", "collinear"], get_seeds(4)),
    ],
)
def test_degenerate_median_fit_equals_highs(kind, seed):
    X, y = make_degenerate_problem(kind, seed)
    fit = ds.fit(X, y, loss="median")
    assert np.abs(fit.residuals(X, y)).mean() / 2 == pytest.approx(solve_with_highs(X, y, 0.5), rel=1e-7)
