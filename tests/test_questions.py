"""Claims, analysis of variance, means, pairs and slopes."""

import itertools
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import PENGUINS, assert_close, assert_like_r, parameters, planted, r_answers
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.multitest import multipletests

import downslope as ds
from downslope.inference.multiplicity import range_quantile, range_tail

ERRORS = [{}, {"se": "HC3", "weights": "w"}, {"cluster": "site"}]


def wald(fit, weights, values=0.0):
    weights = np.atleast_2d(weights)
    gaps = weights @ parameters(fit)[-weights.shape[1] :] - values
    return gaps @ np.linalg.solve(weights @ fit.cov @ weights.T, gaps) / len(gaps)


def by_predicting(fit, measure):
    """A measure of predictions, and its error by the delta method, from nudging each parameter of a copy."""

    def at(change):
        copy = pickle.loads(pickle.dumps(fit))
        line = copy._predictor.line
        line.coef, line.intercept = line.coef + change[1:, None], line.intercept + change[0]
        return measure(copy)

    steps = np.diag(np.asarray(fit.std_errors) * 1e-3)
    gradient = np.array([(at(step) - at(-step)) / (2 * step.sum()) for step in steps])
    return measure(fit), np.sqrt(gradient @ fit.cov @ gradient)


@pytest.mark.parametrize("read", [lambda path: path, pd.read_csv], ids=["file", "pandas"])
@pytest.mark.parametrize("answer", r_answers("questions"))
def test_like_r(answer, read):
    assert_like_r(answer, read)


@pytest.mark.parametrize("options", ERRORS)
def test_claims(survey, options):
    fit = ds.fit("y ~ x + I(z^2) + g + x:h", survey, **options)
    assert fit.names == ["x", "I(z ** 2)", "g[T.b]", "g[T.c]", "x:h[T.v]"]
    cases = {
        ("x + 2 * I(z^2) = 1", "g[T.b] = `g[T.c]`"): ([[0, 1, 2, 0, 0, 0], [0, 0, 0, 1, -1, 0]], [1, 0]),
        ("-(Intercept - 3) / 2 == x:h[T.v] * 2^2 - 1e-1",): ([[-0.5, 0, 0, 0, 0, -4]], [-1.6]),
        ("g",): (np.eye(6)[3:5], [0, 0]),
        ("g[T.b] = g[T.c] = 0",): (np.eye(6)[3:5], [0, 0]),
        ("h:x, X - 1",): (np.eye(6)[[5, 1]], [0, 1]),
        ("x = 1", "2 * x = 2"): (np.eye(6)[[1]], [1]),
    }
    for claims, (weights, values) in cases.items():
        test, f, df = fit.test(*claims), wald(fit, weights, values), 24 if "cluster" in options else fit.df_resid
        assert test.df == (len(values), df)
        assert_close([test.f_statistic, test.p_value], [f, scipy.stats.f.sf(f, len(values), df)], 1e-9)
    table = fit.test("x + 2 * I(z^2) = 1").table()
    assert_close(
        [table["estimate"][0], table["t"][0] ** 2], [fit.coef @ [1, 2, 0, 0, 0] - 1, wald(fit, [0, 1, 2, 0, 0, 0], 1)]
    )
    assert "Together: F(1, " in str(fit.test("x = 1"))


def test_every_name_in_the_table_can_be_claimed(survey):
    table = survey.rename(columns={"x": "a - b", "w": "2015"}).replace({"b": "x y]z", "c": "c=d"})
    fit = ds.fit("y ~ `a - b` * g + `2015` + cut(z, [0, 3, 9]) + log(`2015`)", table)
    for name, t in fit.table()["term", "t"].rows():
        assert_close(fit.test(f"{name if '`' in name else f'`{name}`'} = 0").f_statistic, t**2, 1e-9)
    assert fit.test("cut(z, [0, 3, 9])[T.(3, 9]] = g[T.c=d]").df[0] == 1


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        (["x +"], "cannot be parsed"),
        (["x > 0"], "only equalities"),
        (["__import__('os').system('ls')"], "no coefficient"),
        (["x * z = 1"], "not linear"),
        (["x / z = 1"], "not linear"),
        (["x^2 = 1"], "not linear"),
        (["exp(x) = 1"], "not linear"),
        (["z = 1"], "not estimable"),
        (["I(2 * z)"], "not estimable"),
        (["g = 1"], r"Its coefficients are g\[T.b\]"),
        (["xx = 1"], "Did you mean `x`"),
        (["1 = 2"], "says nothing"),
        (["x / 0 = 2"], "divides by zero"),
        (["x = 1", "x = 2"], "contradicts"),
        (["(" * 500 + "x" + ")" * 500], "deep"),
        ([], "at least one"),
        ([3], "is text"),
    ],
)
def test_bad_claims(survey, claims, message):
    with pytest.raises(ds.DataError, match=message):
        ds.fit("y ~ x + z + I(2 * z) + g", survey).test(*claims)


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*"xzg+-*/^()=,`[]: .1e", "T.b", "1e999", "log("]), max_size=9) | st.text())
def test_junk_claims_raise_only_our_errors(parts):
    fit = ds.fit(pd.DataFrame(planted(9, 2)[0], columns=["x", "z"]), np.arange(9) % 4)
    try:
        assert 0 <= fit.test("".join(parts)).p_value <= 1
    except ds.DataError as error:
        assert str(error)


def test_what_dependent_columns_leave_estimable(survey):
    fit, plain = ds.fit("y ~ x + z + I(2 * z)", survey), ds.fit("y ~ x + z", survey)
    assert_close(fit.test("z + 2 * I(2 * z) = 0.1", "x = 1").f_statistic, plain.test("z = 0.1", "x = 1").f_statistic)
    assert_close(fit.slopes("z", survey)["estimate", "std_error"], [[plain.coef["z"], plain.std_errors["z"]]])
    table = survey[(survey.g != "a") | (survey.h != "v")]
    holed = ds.fit("y ~ g * h", table)
    assert_close(
        holed.means("g", table, by="h")["estimate"].to_numpy(),
        table.groupby(["h", "g"]).y.mean().unstack().to_numpy().ravel(),
    )
    assert holed.pairs("g", table)["p_value"].is_null().to_list() == [True, True, False]
    assert holed.test("g:h").df[0] == 1


def test_claims_on_time_stamps_keep_their_digits():
    x, y = planted(200, 1)
    far, near = ds.fit(x * 1024 // 1 + 2.0**45, y), ds.fit(x * 1024 // 1, y)
    assert_close(far.test("Intercept = 3, x0 = 0").f_statistic, near.test("Intercept = 3, x0 = 0").f_statistic, 1e-4)


@pytest.mark.parametrize("right", ["x * g + h + z", "g * h * x", "g / x + h"])
def test_anova_of_one_fit_matches_dropping_each_term(survey, right):
    table = ds.anova(ds.fit(f"y ~ {right}", survey, weights="w"))
    terms = table["term"].to_list()
    for term, df, sum_sq, f, _ in table.rows():
        rest = [other for other in terms if not set(term.split(":")) <= set(other.split(":"))]
        without, within = (
            smf.wls(f"y ~ {' + '.join(['1', *own])}", survey, weights=survey.w).fit() for own in (rest, [*rest, term])
        )
        assert_close([df, sum_sq], [without.df_resid - within.df_resid, without.ssr - within.ssr], 1e-9)
        assert_close(f, sum_sq / df / smf.wls(f"y ~ {right}", survey, weights=survey.w).fit().scale, 1e-9)


def test_a_chain_of_models(survey):
    formulas = ["y ~ x", "y ~ x + g", "y ~ x * g + z"]
    found, expected = (
        ds.anova(*(ds.fit(f, survey) for f in formulas)),
        anova_lm(*(smf.ols(f, survey).fit() for f in formulas)),
    )
    assert found.columns == ["model", "df_resid", "sse", "df", "sum_sq", "f_statistic", "p_value"]
    assert_close(found[1:, 1:6], expected.iloc[1:, :5], 1e-9)
    assert_close(
        found["p_value"][1:], scipy.stats.f.sf(found["f_statistic"][1:], found["df"][1:], found["df_resid"][-1])
    )


@pytest.mark.parametrize("options", ERRORS[1:])
@pytest.mark.parametrize(
    ("smaller", "larger", "same", "claims"),
    [
        ("x", "x + g + z", "x + g + z", ["g", "z"]),
        ("z", "poly(z, 3)", "z + I(z^2) + I(z^3)", ["I(z^2)", "I(z^3)"]),
        ("k + x", "C(k) + x", "k + I(k == 10) + x", ["I(k == 10)"]),
        ("I(x + z)", "x + z", "x + z", ["x = z"]),
        ("C(g, ref='b')", "0 + g:h", "g * h", ["h", "g:h"]),
        ("0 + x", "x + z", "x + z", ["Intercept", "z"]),
        ("I(g == 'a')", "g", "g", ["g[T.b] = g[T.c]"]),
    ],
)
def test_nested_fits_under_robust_errors(survey, options, smaller, larger, same, claims):
    found = ds.anova(*(ds.fit(f"y ~ {right}", survey, **options) for right in (smaller, larger)))
    expected = ds.fit(f"y ~ {same}", survey, **options).test(*claims)
    assert found.df == expected.df
    assert_close(found[:2], [expected.f_statistic, expected.p_value], 1e-7)


def test_which_new_terms_nest(survey):
    def anova(smaller, larger):
        return ds.anova(ds.fit(f"y ~ {smaller}", survey), ds.fit(f"y ~ {larger}", survey))

    for pair in [
        ("z", "ns(z, 4)"),
        ("ns(z, 2)", "ns(z, 4)"),
        ("poly(z, 3)", "bs(z, 5)"),
        ("I(z > 3)", "cut(z, [0, 3, 6, 9])"),
    ]:
        assert anova(*pair).df[0] > 0
    for pair in [("ns(z, 3)", "ns(z, 4)"), ("I(z > 4)", "cut(z, [0, 3, 6, 9])"), ("z", "cut(z, [0, 3, 6, 9])")]:
        with pytest.raises(ds.DataError, match="special case"):
            anova(*pair)


@pytest.mark.parametrize("options", ERRORS)
@pytest.mark.parametrize("scale", ["model", "response"])
def test_means_are_averaged_predictions(survey, options, scale):
    fit = ds.fit("log(y) ~ g * h + C(k):x + log(z) + I(g == 'b'):z", survey, **options)
    found = fit.means("g", survey, by="h", at={"x": [0, 1.5]}, scale=scale)
    assert found.select("h", "g").rows() == list(itertools.product("uv", "abc"))
    for h, g, estimate, error, *_ in found.rows():
        grid = pd.DataFrame(itertools.product([g], [h], [4, 6, 10], [0, 1.5], [survey.z.mean()]), columns=[*"ghkxz"])
        back = np.exp if scale == "response" else float
        assert_close(
            [estimate, error],
            by_predicting(fit, lambda model, grid=grid, back=back: back(model.predict(grid).mean())),
            1e-7,
        )


def test_means_of_numbers_bins_and_dates(survey):
    table = survey.assign(treated=(survey.h == "v") * 1, day=pd.date_range("2024-01-01", periods=len(survey)))
    fit = ds.fit("y ~ treated + cut(z, [0, 4, 9]) + x + day", table)
    assert_close(fit.pairs("treated", table)["estimate", "std_error"], [[fit.coef[0], fit.std_errors[1]]])
    assert fit.means("z", table)["z"].to_list() == ["[0, 4]", "(4, 9]"]
    assert_close(fit.pairs("z", table, at={"z": [1, 5]})["estimate"], fit.coef[1:2])
    assert_close(
        fit.pairs("day", table, at={"day": ["2024-01-01", pd.Timestamp("2024-01-11")]})["estimate"], 10 * fit.coef[-1:]
    )
    assert_close(fit.means("x", table)["x"], [table.x.mean()])
    for call, message in [
        (lambda: fit.pairs("x", table), "no pairs"),
        (lambda: fit.means("zz", table), "no column 'zz'"),
        (lambda: fit.means("x", table, by="x"), "twice"),
        (lambda: fit.means("x", table, at={"day": 3}), "must be a date"),
        (lambda: fit.pairs("z", table, adjust="fdr"), "adjust must be"),
        (lambda: ds.fit("y ~ I(x > 0)", table).slopes("x", table), "has no slope"),
    ]:
        with pytest.raises(ds.DataError, match=message):
            call()


@pytest.mark.parametrize("df", [1, 3, 24, 54, 5000, 10**7])
@pytest.mark.parametrize("count", [3, 8, 300])
def test_the_studentized_range_against_scipy(count, df):
    q = np.array([0.0, 0.7, 2.5, 4.4, 6.3, 11.0])
    slack = 3e-6 if df > 10**5 else 1e-9  # from there, SciPy takes df as infinite
    assert_close(range_tail(q, count, df), scipy.stats.studentized_range.sf(q, count, df), 0, slack)
    assert_close(scipy.stats.studentized_range.cdf(range_quantile(0.95, count, df), count, df), 0.95, 0, slack)


def test_other_adjustments_and_scales(survey):
    fit = ds.fit("log(y) ~ g + C(k)", survey)
    raw = fit.pairs(["g", "k"], survey, adjust="none")
    for method in ("holm", "bonferroni"):
        assert_close(
            fit.pairs(["g", "k"], survey, adjust=method)["p_value"], multipletests(raw["p_value"], method=method)[1]
        )
    logs, ratios = (fit.pairs("g", survey, scale=scale) for scale in ("model", "response"))
    assert (logs["contrast"].to_list(), ratios["contrast"][0]) == (["b - a", "c - a", "c - b"], "b / a")
    assert_close(
        ratios["estimate", "conf_low", "conf_high"], np.exp(logs["estimate", "conf_low", "conf_high"].to_numpy())
    )
    roots, new = ds.fit("sqrt(y) ~ g", survey), {"g": ["a", "b"]}
    expected = by_predicting(roots, lambda model: np.diff(model.predict(new, scale="response"))[0])
    assert_close(roots.pairs("g", survey, scale="response").row(0)[1:3], expected, 1e-7)


@pytest.mark.parametrize("scale", ["model", "response"])
@pytest.mark.parametrize(
    "right",
    [
        "z * g + I(z^2) + x",
        "ns(z, 3):h + log(z):x",
        "poly(log(z), 2) + bs(z, 4):x",
        "I(sqrt(z) / (1 + z) - 2^z) + scale(z):z + sin(z)",
    ],
)
def test_slopes_are_averaged_derivatives(survey, right, scale):
    fit = ds.fit(f"log(y) ~ {right}", survey, se="hc1")
    found = fit.slopes("z", survey, by="k", scale=scale)
    assert found["k"].to_list() == [4, 6, 10]
    for k, _, estimate, error, *_ in found.rows():
        rows = survey[survey.k == k]

        def slope(model, rows=rows):
            above, below = (model.predict(rows.assign(z=rows.z + step), scale=scale) for step in (1e-4, -1e-4))
            return (above - below).mean() / 2e-4

        assert_close([estimate, error], by_predicting(fit, slope), 1e-5)


@pytest.mark.parametrize("scale", ["model", "response"])
@pytest.mark.parametrize("right", ["C(g, ref='b') * h", "C(g, ref='b') * x + h"])
def test_a_categorys_slope_is_the_change_from_its_baseline(survey, right, scale):
    fit = ds.fit(f"log10(y) ~ {right}", survey)
    found = fit.slopes("g", survey, scale=scale)
    assert found["contrast"].to_list() == ["a - b", "c - b"]
    for level, row in zip("ac", found.rows()):

        def change(model, level=level):
            return (model.predict(survey.assign(g=level), scale) - model.predict(survey.assign(g="b"), scale)).mean()

        assert_close(row[2:4], by_predicting(fit, change), 1e-7)


@pytest.mark.parametrize("clustered", [False, True])
def test_pairs_hold_their_familys_error_rate_and_slopes_cover(clustered):
    rng, n, draws = np.random.default_rng(0), 600, 3000
    table = {"g": rng.choice(list("abcde"), n, p=[0.3, 0.2, 0.2, 0.2, 0.1]), "site": np.arange(n) % 100}
    table["x"] = rng.normal(size=100)[table["site"]] + rng.normal(size=n)
    noise = rng.normal(size=(n, draws)) + clustered * rng.normal(size=(100, draws))[table["site"]]
    table |= {f"y{k}": table["x"] + 0.5 * table["x"] ** 2 + column for k, column in enumerate(noise.T)}
    fit = ds.fit(
        f"{' + '.join(f'y{k}' for k in range(draws))} ~ g + poly(x, 2)", table, cluster="site" if clustered else None
    )
    pairs, slopes, truth = fit.pairs("g", table), fit.slopes("x", table), 1 + table["x"].mean()
    alarms = pairs.group_by("target").agg((pl.col("p_value") < 0.05).any())["p_value"].mean()
    assert ((pairs["p_value"] < 0.05) == (pairs["conf_low"] * pairs["conf_high"] > 0)).all()
    # Three standard errors are 0.012. Clustered errors run a little small with 100 clusters.
    assert_close(
        [alarms, ((slopes["conf_low"] > truth) | (slopes["conf_high"] < truth)).mean()],
        [0.05, 0.05],
        0,
        0.012 + 0.008 * clustered,
    )


def test_through_every_door(survey, tmp_path, monkeypatch):
    import dask.dataframe as dd

    def answers(fit, data):
        frames = [
            fit.means("g", data, by="h"),
            fit.pairs("g", data),
            fit.slopes(["x", "g"], data, by="k"),
            fit.test("g").table(),
        ]
        return np.vstack([frame["estimate", "std_error"] for frame in frames])

    table, formula = (
        survey.assign(w=survey.w * (survey.index % 9 > 0), x=survey.x.where(survey.index != 3)),
        "y ~ g * x + h + I(x^2)",
    )
    used = table.dropna().query("w > 0")
    expected = answers(ds.fit(formula, used, weights="w"), used)
    table.to_csv(tmp_path / "t.csv", index=False)
    monkeypatch.setattr("downslope.design.formula_encoding.KEPT_CELLS", 0)
    for data in (table, tmp_path / "t.csv", dd.from_pandas(table, 4)):
        ds.fit(formula, data, weights="w", solver=ds.Descent(tol=1e-13)).save(tmp_path / "model.json")
        assert_close(answers(ds.load(tmp_path / "model.json"), data), expected, 1e-8)
    by_array = ds.fit(formula, table, weights=table.w.to_numpy())
    with pytest.raises(ds.DataError, match="Pass weights"):
        by_array.slopes("x", table)
    assert_close(
        by_array.slopes("x", table, weights=table.w.to_numpy())["estimate"], by_array.slopes("x", used)["estimate"]
    )
    held = ds.fit(formula, used, holdout=0.25, split="last")
    assert_close(answers(held, used), answers(ds.fit(formula, used[: held.n]), used[: held.n]), 1e-8)


def test_arrays_several_targets_and_penalties(survey):
    X, Y = planted(50, 2, targets=2)
    fit = ds.fit(X, Y)
    assert_close(fit.slopes("x1", X)["estimate"], fit.coef["x1"])
    assert_close(fit.means("x0", X)["estimate"], Y.mean(axis=0))
    assert_close(fit.test("x0 = x1").f_statistic[1], ds.fit(X, Y[:, 1]).test("x0 = x1").f_statistic)
    assert_close(ds.anova(fit)["f_statistic"], fit.table().filter(pl.col("term") != "Intercept")["t"] ** 2)
    ridge = ds.fit("y ~ g + x", survey, l2=0.1)
    assert_close(ridge.pairs("g", survey)["estimate"][:2], ridge.coef[:2])
    assert ridge.pairs("g", survey)["p_value"].null_count() == 3
    for call in (lambda: ridge.test("x = 0"), lambda: ds.anova(ridge)):
        with pytest.raises(ds.DataError, match="penalty"):
            call()


def test_scores_on_the_responses_scale(survey):
    fit = ds.fit("log(y) ~ x + g", survey)
    errors, scores = survey.y - fit.predict(survey, scale="response"), fit.evaluate(survey, scale="response")
    assert_close([scores.mae, scores.r2], [errors.abs().mean(), 1 - (errors**2).mean() / survey.y.var(ddof=0)])


def test_values_by_name_are_still_arrays(survey):
    fit = ds.fit("y ~ x + z + g", survey)
    assert (fit.coef["z"], fit.std_errors["Intercept"], fit.vif["x"]) == (fit.coef[1], fit.std_errors[0], fit.vif[0])
    assert fit.coef.to_dict() == dict(zip(fit.names, fit.coef))
    assert str(fit.vif).splitlines()[2].split()[0] == "g[T.b]"
    assert (type(fit.coef * 2), type(fit.coef[:2]), type(fit.coef.sum())) == (np.ndarray, np.ndarray, np.float64)
    assert str(fit.coef) == str(np.array(fit.coef))
    assert pd.Series(fit.vif, fit.names)["x"] == pl.Series(fit.vif)[0]
    with pytest.raises(KeyError, match="only x, z"):
        fit.coef["Intercept"]


def test_from_the_shell(shell):
    formula = "log(body_mass_g) ~ species * sex + flipper_length_mm"
    flags = ["--se=HC3", "--anova", "--test=species", "--test=flipper_length_mm = 0.01", "--means=species | sex"]
    flags += ["--pairs=species", "--at=flipper_length_mm=190,200", "--scale=response", "--folds=3", "--split=last"]
    found, fit = json.loads(shell("fit", PENGUINS, formula, *flags, "--json")), ds.fit(formula, PENGUINS, se="hc3")
    options = {"at": {"flipper_length_mm": [190, 200]}, "scale": "response"}
    assert found["anova"] == ds.anova(fit).to_dicts()
    assert found["test"]["p_value"] == fit.test("species", "flipper_length_mm = 0.01").p_value
    assert found["means"] == fit.means("species", PENGUINS, by="sex", **options).to_dicts()
    assert found["pairs"] == fit.pairs("species", PENGUINS, **options).to_dicts()
    text = shell("fit", PENGUINS, formula, *flags)
    assert all(words in text for words in ("Analysis of variance", "Together: F(3, 326)", "Gentoo / Adelie", "3 folds"))
    assert "male - female" in shell("fit", PENGUINS, formula, "--slopes", "sex | island")
    assert "not linear" in shell("fit", PENGUINS, formula, "--test", "flipper_length_mm^2 = 1", status=2)


@pytest.mark.parametrize("scale", ["model", "response"])
@pytest.mark.parametrize("left", ["y", "log(y)", "sqrt(y)"])
@pytest.mark.parametrize("right", ["g + log(z) + h * x", "g * h + poly(x, 2)", "g * log(z) + x", "g + x + I(2 * x)"])
def test_pairs_are_differences_of_means_whatever_cancels(survey, left, right, scale):
    fit = ds.fit(f"{left} ~ {right}", survey)
    means = fit.means("g", survey, scale=scale)["estimate"].to_numpy()
    compared = np.divide if (left, scale) == ("log(y)", "response") else np.subtract
    assert_close(fit.pairs("g", survey, scale=scale)["estimate"], compared(means[[1, 2, 2]], means[[0, 0, 1]]), 1e-9)
