"""No answer rather than an arbitrary one: dependences, term tests, nesting and rounding."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.formula.api as smf
from formulaic import model_matrix
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, planted
from statsmodels.stats.anova import anova_lm

import downslope as ds


def unknown_rows(fit, new):
    """Which rows have no prediction. Any come with exactly one warning, from the caller's line."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        unknown = np.isnan(fit.predict(new))
    assert [(w.category, w.filename) for w in caught] == [(UserWarning, __file__)] * bool(unknown.any())
    return unknown.tolist()


@given(st.integers(0, 10**6), st.integers(1, 9), st.sampled_from([8, 60, 3000]), st.booleans())
def test_a_row_is_estimable_if_it_keeps_every_dependence(seed, extra, n, intercept):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-6, 7, 4 + extra)
    mix = np.hstack([np.eye(4), rng.integers(-2, 3, (4, extra))])[:, rng.permutation(4 + extra)] * units
    origin = rng.choice([0, 1e4]) * units * intercept
    X, new = (
        rng.normal(size=(n, 4)) @ mix + origin,
        rng.normal(size=(6, 4)) * [[1], [1], [1e6], [1], [1], [1]] @ mix + origin,
    )
    y = rng.normal(size=n)
    fit = ds.fit(X, y, intercept=intercept)
    broken = int(rng.choice(fit.aliased)[1:])
    new[4:, broken] += 1e-3 * units[broken]
    assert not any(unknown_rows(fit, X))
    assert unknown_rows(fit, new) == [False] * 4 + [True] * 2
    assert_close(fit.predict(new[:4]), ds.fit(X[:, ::-1], y, intercept=intercept).predict(new[:4, ::-1]), 1e-6, 1e-8)


def test_rounding_breaks_no_dependence():
    rng = np.random.default_rng(0)
    start, length = 1.7e9 + rng.uniform(0, 1e7, 300), rng.uniform(0, 900, 300)
    X = np.column_stack([start, start + length, length, length * 1.8 + 32])
    fit = ds.fit(X[:200], rng.normal(size=200))
    assert not any(unknown_rows(fit, X) + unknown_rows(fit, X.astype(np.float32)))
    assert unknown_rows(fit, np.add(X[:2], [[0, 0, 0, 0.01], [0, 0.01, 0, 0]])) == [True, True]


@pytest.fixture
def gap(survey):
    """Levels c and v never meet."""
    return survey[(survey.g != "c") | (survey.h != "v")]


@pytest.mark.parametrize(
    "options", [{}, {"se": "hc1"}, {"solver": ds.Descent()}, {"solver": ds.Descent(learning_rate=0.3)}]
)
def test_every_result_by_row_knows_what_it_cannot_estimate(survey, gap, options, tmp_path):
    ds.fit("y ~ g * h", gap, **options).save(tmp_path / "model.json")
    fit, outside = ds.load(tmp_path / "model.json"), (~survey.index.isin(gap.index)).tolist()
    assert unknown_rows(fit, survey) == outside
    with pytest.warns(UserWarning, match=f"{sum(outside)} rows cannot be estimated"):
        assert np.isnan(fit.residuals(survey)).tolist() == outside
    scores = fit.evaluate(survey)
    assert (scores.n, scores.skipped) == (len(gap), sum(outside))
    assert_close(scores.mse, (gap.y - gap.groupby(["g", "h"]).y.transform("mean")).pow(2).mean())
    assert np.isnan(fit.evaluate(survey[outside]).mse)
    assert not any(unknown_rows(ds.fit("y ~ g * h", gap, l2=0.1), survey))


def test_held_out_rows_that_cannot_be_estimated_are_counted(survey, gap):
    table = pd.concat([gap, survey.drop(gap.index)[:1]])
    fit = ds.fit("y ~ g * h", table, holdout=0.1, split="last")
    assert (fit.holdout.skipped, fit.n + fit.holdout.n) == (1, len(gap))
    with pytest.warns(UserWarning, match="1 row skipped"):
        assert ds.cross_validate("y ~ g * h", table)["n"].sum() == len(gap)


def test_the_shell_counts_them_once(survey, gap, tmp_path):
    ds.fit("y ~ g * h", gap).save(tmp_path / "model.json")
    survey.to_csv(tmp_path / "new.csv", index=False)
    command = [sys.executable, "-m", "downslope", "predict", "model.json", "new.csv", "--interval", "confidence"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.count(",,,\n") == len(survey) - len(gap)
    assert done.stderr.startswith(f"downslope: {len(survey) - len(gap)} rows cannot") and done.stderr.count("\n") == 1


def test_no_line_is_drawn_that_the_fit_cannot_estimate(survey):
    table = survey.assign(twice=2 * survey.x)
    with pytest.raises(ds.DataError, match="depend on each other"):
        ds.plot.line(ds.fit("y ~ x + twice", table), table, x="x")
    assert ds.plot.scatter("y ~ x + twice", table).axes[0].collections


def test_more_columns_than_rows_predict_only_what_they_saw():
    dense, y = planted(30, 200)
    sparse = scipy.sparse.random_array((30, 3000), density=0.02, format="csr", random_state=np.random.default_rng(0))
    for X in (dense, sparse):
        fit = ds.fit(X[:20], y[:20])
        assert unknown_rows(fit, X) == [False] * 20 + [True] * 10
        assert_close(fit.predict((X[:10] + X[10:20]) / 2), (y[:10] + y[10:20]) / 2, 1e-7)


def test_a_wide_sparse_model_keeps_its_dependences(tmp_path):
    rng = np.random.default_rng(0)
    levels = np.column_stack([rng.integers(0, 1100, 20_000), 1100 + rng.integers(0, 1100, 20_000)])
    X = scipy.sparse.csr_array((np.ones(levels.size), levels.ravel(), 2 * np.arange(20_001)))
    ds.fit(X, rng.normal(size=20_000)).save(tmp_path / "model.json")
    new = np.zeros((2, 2200))
    new[0, [5, 2000]] = new[1, 5] = 1
    assert unknown_rows(ds.load(tmp_path / "model.json"), new) == [False, True]


@pytest.mark.parametrize("right", ["g * h * C(k)", "g * x + h", "g + g:h", "g * h + h * C(k)"])
def test_term_tests_are_type_2(survey, right):
    expected = anova_lm(smf.ols(f"y ~ {right}", survey).fit(), typ=2)
    for term, df, f, p in ds.fit(f"y ~ {right}", survey).term_tests().rows():
        assert_close([df, f, p], expected.loc[term, ["df", "F", "PR(>F)"]], 1e-9)


@pytest.mark.parametrize("g", ["g", "C(g, ref='c')"])
def test_term_tests_with_an_empty_cell_compare_models(gap, g):
    def squares(right):
        return np.linalg.lstsq(design := model_matrix(right, gap).to_numpy(), gap.y)[0] @ design.T - gap.y

    sums = {right: squares(right).pow(2).sum() for right in ("g", "h", "g + h", "g * h")}
    noise = sums["g * h"] / (len(gap) - 5)
    gains = [(sums["h"] - sums["g + h"]) / 2, sums["g"] - sums["g + h"], sums["g + h"] - sums["g * h"]]
    tests = ds.fit(f"y ~ {g} * h", gap).term_tests()
    assert tests["df"].to_list() == [2, 1, 1]
    assert_close(tests["f_statistic"], np.array(gains) / noise, 1e-9)


def test_a_term_within_another_has_no_test(survey):
    fit = ds.fit("y ~ region + C(site)", survey.assign(region=np.where(survey.site < 9, "east", "west")))
    assert fit.term_tests()["df"].to_list() == [0, 23]
    assert "arbitrary: region, C(site)." in " ".join(fit.notes)


def test_the_reference_level_is_zero_after_more_rows_too(survey):
    table = survey.assign(treated=1.0 * (survey.site < 9))
    formula = "y ~ C(site) + C(k) + treated:C(k, ref=6)"
    fit = ds.fit(formula, table[:200]).with_rows(table[200:])
    assert fit.aliased == ["treated:C(k, ref=6)[6]"]
    explicit = ds.fit("y ~ C(site) + C(k) + I(treated * (k == 4)) + I(treated * (k == 10))", table)
    assert_close(fit.table().drop_nulls()[-2:, 1:], explicit.table()[-2:, 1:], 1e-9)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_term_that_rests_on_one_cluster_or_row_has_no_error(survey, offset):
    table = survey.assign(y=survey.y + offset, lone=np.where(survey.index == 7, "a", "b"))
    fit = ds.fit("y ~ g", table, cluster="g")
    assert np.isnan([*fit.std_errors, fit.f_pvalue]).all()
    assert "rest on a single cluster" in str(fit)
    assert np.isnan(ds.fit("y ~ lone", table, se="hc1").std_errors).tolist() == [True, False]
    assert not np.isnan(ds.fit("y ~ x + g", table, cluster="site").std_errors).any()


@pytest.mark.parametrize(
    ("smaller", "larger", "nested"),
    [
        ("x", "poly(x, 3)", True),
        ("poly(x, 2)", "poly(x, 3)", True),
        ("scale(z)", "z + g", True),
        ("I(x + z)", "x + z", True),
        ("k", "C(k)", True),
        ("I(k > 5)", "C(k)", True),
        ("g", "C(g, ref='b') * x", True),
        ("g", "0 + g + x", True),
        ("g + h", "g:h", True),
        ("1", "0 + g", True),
        ("0 + x", "x + z", True),
        ("log(z)", "z + g", False),
        ("I(z > 5)", "z + g", False),
        ("x:z", "x + z + g", False),
        ("C(k)", "k + g + x", False),
        ("x", "0 + x + z + I(x * z) + w", False),
        ("h", "g + x", False),
        ("I(site > 10)", "I(site > 12) + x", False),
        ("I(site >= 10)", "I(site > 10) + x", False),
        ("I(k == 6)", "k + x", False),
        ("I(x > 0)", "x + z", False),
        ("abs(x)", "x + z", False),
        ("poly(z, 2):w", "w:z + w:I(z^2) + x", False),
        ("C(I(site > 3))", "I(site > 3) + x", True),
        ("I(site + 2000)", "poly(site, 6)", True),
        ("log(z)", "poly(log(z), 3)", True),
    ],
)
def test_anova_takes_only_nested_models(survey, smaller, larger, nested):
    table = survey.assign(y=survey.y + 50 * survey.z * (not nested))
    fits = [ds.fit(f"y ~ {right}", table) for right in (smaller, larger)]
    if not nested:
        with pytest.raises(ds.DataError, match="special case"):
            ds.anova(*fits)
        return
    sums = [fit.evaluate(table).sse for fit in fits]
    test = ds.anova(*fits)
    assert_close(test.f_statistic, (sums[0] - sums[1]) / test.df[0] / (sums[1] / test.df[1]), 1e-8)


def test_anova_of_arrays_looks_at_the_columns():
    X, y = planted(60, 4)
    assert ds.anova(ds.fit(X[:, [2]], y), ds.fit(X[:, 1:], y)).df == (2, 56)
    with pytest.raises(ds.DataError, match="special case"):
        ds.anova(ds.fit(X[:, [0]], y + 9 * X[:, 1]), ds.fit(X[:, 1:], y + 9 * X[:, 1]))


@pytest.mark.parametrize("degree", [19, 20, 26, 45])
@pytest.mark.parametrize("ends", [(0, 10), (1, 2), (1990, 2020)])
def test_more_powers_than_float64_can_tell_apart(degree, ends):
    x = np.linspace(*ends, 200)
    X = x[:, None] ** np.arange(1, degree + 1)
    y = np.sin(np.linspace(0, 10, 200)) + 0.1 * np.random.default_rng(0).normal(size=200)
    fit = ds.fit(X, y)
    assert_close(np.mean((y - fit.predict(X)) ** 2), fit.rmse**2, 0.02)
    assert 0.08 < fit.rmse < 0.25


def test_unidentified_wide_sparse_coefficients_are_null():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((12_000, 2100), density=0.003, format="csr", rng=rng)
    X = scipy.sparse.hstack([X, X[:, [5]]], format="csr")
    table = ds.fit(X, rng.normal(size=12_000)).table()
    assert table.filter(table["estimate"].is_null())["term"].to_list() == ["x5", "x2100"]
