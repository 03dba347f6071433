"""Fixed effects on hostile data, against dense dummies solved with 120 decimal digits.

DOWNSLOPE_PROPERTY_CASES sets the number of random cases.
"""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from exact_optima import get_seeds
from panel_problems import dummies, movers, without_singles

import downslope as ds

CASE_COUNT = len(get_seeds(120))
EPS = np.finfo(float).eps
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be estimated")


def make_levels(rng, row_count, factor_count):
    """Return each factor's codes, for one of several ways in which levels are connected."""
    structure = rng.choice(["crossed", "rare", "disconnected", "chain", "nested", "additive"])
    level_counts = rng.integers(2, [14, 9, 6, 4][:factor_count])
    exponent = 3 if structure == "rare" else 1
    codes = [(count * rng.random(row_count) ** exponent).astype(int) for count in level_counts]
    if factor_count > 1 and structure == "disconnected":
        for index in range(1, rng.integers(2, factor_count + 1)):
            codes[index] = codes[index] % 3 + 3 * (codes[0] % 3)
    if factor_count > 1 and structure == "chain":
        codes[1] = codes[0] + (rng.random(row_count) < 0.2)
    if factor_count > 2 and structure == "nested":
        codes[2] = codes[1] % 3 + 3 * (codes[0] % 3)
    if factor_count > 2 and structure == "additive":  # as age, period and cohort
        codes[2] = codes[0] % 4 + codes[1]
    return [codes[index] for index in rng.permutation(factor_count)]


def make_case(seed):
    """Return the table, the factors' names, and whether `x` is instrumented by `z`."""
    rng = np.random.default_rng(seed)
    row_count, factor_count = int(rng.integers(60, 130)), int(rng.integers(1, 5))
    factors = list("abcd"[:factor_count])
    table = pd.DataFrame(dict(zip(factors, make_levels(rng, row_count, factor_count))))
    effects = sum(rng.normal(size=40)[table[factor]] for factor in factors)
    table["z"], table["v"] = rng.normal(size=row_count) + effects, rng.normal(size=row_count)
    table["x"] = table.z + 0.5 * rng.normal(size=row_count)
    table["y"] = 2 * table.x - table.v + effects + rng.normal(size=row_count)
    if rng.random() < 0.3:
        table[["x", "y", "z", "v"]] = table[["x", "y", "z", "v"]].round()
    exponents = {
        "equal": np.zeros(row_count),
        "mild": rng.uniform(-1.5, 1.5, row_count),
        "uniform": rng.uniform(-6, 6, row_count),
        "two_point": rng.choice([-6, 6], row_count, p=[0.3, 0.7]),
        "by_level": rng.uniform(-6, 6, 40)[table[factors[-1]]],
        "weak_links": np.where(table[factors[0]] % 2 == table[factors[-1]] % 2, 6, -6) + rng.random(row_count) / 9,
    }
    table["w"] = 10.0 ** exponents[rng.choice(list(exponents))]
    outlier_kind, column = rng.choice(["none", "row", "level"]), rng.choice(["y", "y", "v"])
    magnitude, row = 10.0 ** rng.choice([3, 6, 9, 12]), rng.integers(row_count)
    if outlier_kind == "row":
        table.loc[row, column] += magnitude
    if outlier_kind == "level":
        factor = rng.choice(factors)
        table.loc[table[factor] == table[factor][row], column] += magnitude
    return table, factors, bool(rng.random() < 0.25)


def find_independent_columns(matrix):
    """Return the indices of the first linearly independent columns of an integer matrix, in exact arithmetic."""
    gram = np.vectorize(Fraction, otypes=[object])((matrix.T @ matrix).astype(int).astype(object))
    indices = []
    for index in range(len(gram)):
        if gram[index, index]:
            indices.append(index)
            gram[index:, index:] -= np.outer(gram[index:, index] / gram[index, index], gram[index, index:])
    return indices


def solve_exactly(matrix, right_side):
    """Gauss-Jordan elimination of a positive definite matrix of Decimals."""
    work = np.hstack([matrix, right_side])
    for index in range(len(work)):
        pivot_row = work[index] / work[index, index]
        work = work - np.outer(work[:, index], pivot_row)
        work[index] = pivot_row
    return work[:, len(work) :]


def compute_expected(table, factors, is_instrumented):
    to_decimal = np.vectorize(Decimal, otypes=[object])
    indicators = dummies(table, factors)
    independent = find_independent_columns(indicators)
    with localcontext(prec=120):
        design, weights = to_decimal(indicators[:, independent]), to_decimal(table[["w"]].to_numpy())
        columns = to_decimal(table[["v", "x", "z", "y"]].to_numpy())
        column_effects = solve_exactly(design.T @ (weights * design), design.T @ (weights * columns))
        demeaned = columns - design @ column_effects
        regressors, response = demeaned[:, :2], demeaned[:, 3:]
        projected = regressors
        if is_instrumented:
            z = demeaned[:, [0, 2]]
            projected = z @ solve_exactly(z.T @ (weights * z), z.T @ (weights * regressors))
        bread = solve_exactly(projected.T @ (weights * projected), to_decimal(np.eye(2)))
        coef = bread @ projected.T @ (weights * response)
        residuals, df_resid = response - regressors @ coef, len(table) - len(independent) - 2
        influence = (weights * residuals * projected) @ bread
        effects = np.zeros(indicators.shape[1])
        effects[independent] = (column_effects[:, 3:] - column_effects[:, :2] @ coef)[:, 0]
        return {
            "rank": len(independent) + 2,
            "coef": coef[:, 0].astype(float),
            "effects": effects,
            "predictions": (columns[:, 3:] - residuals)[:, 0].astype(float),
            "classical": np.sqrt((bread.diagonal() * (weights * residuals**2).sum() / df_resid).astype(float)),
            "hc0": np.sqrt((influence**2).sum(axis=0).astype(float)),
        }


def compute_effect_sums(fit, table, factors):
    effects = fit.effects()
    by_factor = {factor: dict(effects.filter(factor=factor).select("level", "effect").rows()) for factor in factors}
    return sum(table[factor].astype(str).map(by_factor[factor]).to_numpy() for factor in factors)


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_fit_matches_dense_dummies(seed):
    table, factors, is_instrumented = make_case(seed)
    fitted_rows = without_singles(table, factors)
    expected = compute_expected(fitted_rows, factors, is_instrumented)
    absorbed = " + ".join(factors)
    formula = f"y ~ v | {absorbed} | x ~ z" if is_instrumented else f"y ~ v + x | {absorbed}"
    fit = ds.fit(formula, table, weights="w")
    assert (fit.n, fit.rank, fit.aliased) == (len(fitted_rows), expected["rank"], [])
    coef_tolerance = 1e-7 * (np.abs(expected["coef"]) + expected["classical"])
    assert (np.abs(fit.coef - expected["coef"]) <= coef_tolerance).all()
    np.testing.assert_allclose(fit.std_errors, expected["classical"], rtol=1e-6)
    # An effect is a float64, which cannot be nearer than its own rounding and that of the coefficients.
    terms = np.abs(fitted_rows[["v", "x"]].to_numpy() * expected["coef"])
    rounding = 100 * EPS * max(np.abs(expected["effects"]).max(), terms.max())
    tolerance = 1e-6 * (1 + np.median(np.abs(fitted_rows.y - expected["predictions"]))) + rounding
    coef_error = fit.coef - expected["coef"]
    tolerance += 10 * (np.abs(fitted_rows[["v", "x"]].to_numpy()).max(axis=0) * np.abs(coef_error)).sum()
    assert np.abs(fit.predict(fitted_rows) - expected["predictions"]).max() <= tolerance
    expected_sums = dummies(fitted_rows, factors) @ expected["effects"]
    assert np.abs(compute_effect_sums(fit, fitted_rows, factors) - expected_sums).max() <= tolerance
    robust = ds.fit(formula, table, weights="w", se="hc0").std_errors
    is_available = ~np.isnan(robust)  # null where the variance is below the rounding of the largest one
    assert is_available.all() or (expected["hc0"] / expected["classical"])[~is_available].max() < 1e-4
    np.testing.assert_allclose(robust[is_available], expected["hc0"][is_available], rtol=1e-4)


@pytest.mark.parametrize("factors", [["worker", "firm"], ["worker", "firm", "year"]])
@pytest.mark.parametrize("is_factorized", [True, False])
def test_sparse_panel_with_uneven_weights_recovers_planted_effects(factors, is_factorized, monkeypatch):
    """Each cell has two rows of equal weight with opposite errors, so the optimum is the planted model."""
    if not is_factorized:
        monkeypatch.setattr("downslope.linalg.panels.reduced.MOST_WORK", -1)
    rng, table = np.random.default_rng(0), movers(0, 4000, 900, share=0.2, reach=800)
    table["w"], table["x"] = 10 ** rng.uniform(-6, 6, len(table)), (table.x * 64).round()
    signal = 2 * table.x + sum(rng.integers(-99, 99, 4000)[table[factor]] for factor in factors)
    errors = rng.integers(1, 9, len(table))
    doubled = pd.concat([table.assign(y=signal + errors), table.assign(y=signal - errors)])
    fit = ds.fit(f"y ~ x | {' + '.join(factors)}", doubled, weights="w")
    np.testing.assert_allclose(fit.predict(table), signal, rtol=0, atol=1e-6)


def test_outlier_does_not_affect_another_component():
    table = without_singles(movers(0, 600, 60, share=0.2), ["worker", "firm"])
    other = table.assign(worker=table.worker + 1000, firm=table.firm + 1000, y=table.y.where(table.index != 7, 1e12))
    fit, expected = (ds.fit("y ~ 1 | worker + firm", data) for data in (pd.concat([table, other]), table))
    np.testing.assert_allclose(fit.predict(table), expected.predict(table), rtol=0, atol=1e-8)


@pytest.mark.parametrize("factors", ["worker", "worker + firm"])
@pytest.mark.parametrize("column", ["x", "y"])
def test_outlying_level_does_not_hide_the_variation_within_levels(factors, column):
    table = movers(0, 100, 10, share=0.3)
    table[["x", "y"]] = (table[["x", "y"]] * 64).round() / 2**12  # so that adding 1e12 is exact
    shifted = table.assign(**{column: table[column] + 1e12 * (table.worker == 7)})
    actual, expected = (ds.fit(f"y ~ x | {factors}", data).table()[:, 1:].to_numpy() for data in (shifted, table))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


def make_trade_panel(country_count, year_count):
    index = pd.MultiIndex.from_product([range(country_count), range(country_count), range(year_count)])
    table = index.to_frame(index=False, name=["source", "target", "year"]).query("source != target")
    rng = np.random.default_rng(0)
    return table.assign(x=rng.normal(size=len(table)), y=rng.normal(size=len(table)))


def test_rank_of_three_way_gravity_model_is_exact():
    table, formula = make_trade_panel(12, 5), "y ~ x | source^year + target^year + source^target"
    fit, shuffled = ds.fit(formula, table), ds.fit(formula, table.sample(frac=1, random_state=0))
    assert fit.rank == 1 + 2 * 12 * 5 + 12 * 11 - (2 * 12 + 5 - 1)
    np.testing.assert_allclose(shuffled.effects()["effect"], fit.effects()["effect"], rtol=0, atol=1e-9)
    assert not fit.notes


def test_uncounted_redundancies_have_a_note(monkeypatch):
    monkeypatch.setattr("downslope.linalg.panels.null_space.MAX_VECTORS", 8)
    fit = ds.fit("y ~ x | source^year + target^year + source^target", make_trade_panel(12, 5))
    assert any("df_resid is a lower bound" in note for note in fit.notes)


def test_uncertified_effects_raise(monkeypatch):
    monkeypatch.setattr("downslope.linalg.panels.reduced.TOLERANCE", 10.0)
    with pytest.raises(ds.ConvergenceError, match="times the tolerance"):
        ds.fit("y ~ x | worker + firm", movers(0, 600, 60, share=0.2))
