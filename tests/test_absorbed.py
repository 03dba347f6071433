"""Absorbed effects give what dummies give."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close, assert_like_r, r_answers
from panel_problems import by_hand, dummies, movers, panel, without_singles
from scipy.sparse.linalg import spsolve

import downslope as ds

FACTORS = [["worker"], ["worker", "firm"], ["firm", "worker"], ["year", "firm"], ["worker", "year", "firm"]]
ERRORS = [{}, {"se": "hc0"}, {"se": "hc1"}, *({"cluster": c} for c in ("worker", "state", "year", ["state", "firm"]))]
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be estimated")


@pytest.mark.parametrize("answer", r_answers("panels"))
def test_fixest_s_answers(answer):
    assert_like_r(answer)


@settings(max_examples=200)
@given(
    st.integers(0, 10**6),
    st.sampled_from(FACTORS),
    st.sampled_from([(300, 40), (200, 70)]),
    st.sampled_from([1, 3]),
    st.sampled_from([None, "w"]),
    st.sampled_from(ERRORS),
    st.booleans(),
)
def test_random_panels_match_dummies(seed, factors, size, islands, weights, errors, is_faint):
    table = panel(seed, *size, islands=islands)
    table[["x", "z", "y"]] = (table[["x", "z", "y"]] * 2**20).round() / 2**20  # so that the sums below are exact
    expected = by_hand(table, ["x", "z"], factors, weights, **errors)
    for name in ("x", "y") if is_faint else ():
        table[name] += sum(np.round(2e6 * np.sin(table[factor] * ord(name))) for factor in factors)
    fit = ds.fit(f"y ~ x + z | {' + '.join(factors)}", table, weights=weights, **errors)
    assert (fit.n, fit.n_dropped, fit.test("x").df[1]) == (expected["n"], size[0] - expected["n"], expected["df"])
    assert_close(fit.coef, expected["coef"], 1e-9)
    assert_close(fit.std_errors, expected["errors"], 1e-9, 1e-7 * isinstance(errors.get("cluster"), list))
    assert_close(fit.residuals(table), expected["residuals"].reindex(table.index), 0, 1e-7 if is_faint else 1e-9)


def test_the_statistics_are_those_of_dummies():
    table = without_singles(panel(0), ["worker", "firm"])
    fit, full = (ds.fit(f, table, weights="w") for f in ("y ~ x | worker + firm", "y ~ x + C(worker) + C(firm)"))
    for name in ("r2", "adj_r2", "sigma", "rmse", "aic", "bic", "rank", "df_resid"):
        assert_close(getattr(fit, name), getattr(full, name))
    alone = ds.fit("y ~ 1 | worker + firm", table, weights="w")
    assert_close([fit.within_r2, fit.f_statistic], [1 - (fit.rmse / alone.rmse) ** 2, full.test("x").f_statistic])
    assert_close(alone.predict(table), ds.fit("y ~ C(worker) + C(firm)", table, weights="w").predict(table), 1e-9)
    assert (fit.table()["term"].to_list(), fit.intercept) == (["x"], 0)
    assert np.isnan(full.within_r2)


@pytest.mark.parametrize("islands", [1, 3])
def test_effects_add_up_to_the_predictions(islands):
    table = without_singles(panel(1, islands=islands), ["worker", "firm"])
    fit = ds.fit("y ~ x | worker + firm", table)
    effects, total = fit.effects(), fit.coef[0] * table.x
    assert effects.columns == ["factor", "level", "effect", "n"]
    for (factor,), own in effects.group_by("factor"):
        total = total + table[factor].astype(str).map(dict(zip(own["level"], own["effect"])))
        assert dict(zip(own["level"], own["n"])) == table[factor].astype(str).value_counts().to_dict()
    assert_close(total, fit.predict(table))
    assert effects.filter(factor="firm", effect=0)["level"].to_list() == ["0", "8", "16"][:islands]


def test_lone_rows_are_dropped_in_turn():
    chain = pd.DataFrame({"worker": np.arange(1, 2001) // 2 + 100, "firm": np.arange(2000) // 2 + 7})
    table = pd.concat([core := without_singles(panel(2), ["worker", "firm"]), chain.assign(x=1e9, y=-1e12)])
    fit, expected = ds.fit("y ~ x | worker + firm", table), ds.fit("y ~ x | worker + firm", core)
    assert (fit.n, fit.n_dropped) == (len(core), 2000)
    assert_close([*fit.coef, *fit.std_errors, fit.r2], [*expected.coef, *expected.std_errors, expected.r2])
    assert "2,000 rows dropped, as alone in a level of an absorbed factor." in fit.notes
    with pytest.warns(UserWarning, match="2,000 rows cannot be estimated"):
        assert np.isnan(fit.predict(table)[len(core) :]).all()
    assert fit.evaluate(table).skipped == 2000
    with pytest.raises(ds.DataError, match="each is alone in a level"):
        ds.fit("y ~ x | z", core)


@pytest.mark.parametrize("factors", ["worker + year", "year + firm + worker"])
def test_what_the_effects_explain_is_aliased_and_named(factors):
    table = panel(3).assign(born=lambda t: 1950 + t.worker * 0.37, age=lambda t: t.year - t.born, one=0.1)
    table["both"] = table.age - 3 * table.x
    fit, expected = (ds.fit(f"y ~ {terms} | {factors}", table) for terms in ("born + x + age + one + both", "x"))
    assert fit.aliased == ["born", "age", "one", "both"]
    assert_close(
        [fit.coef["x"], fit.std_errors["x"], fit.df_resid], [*expected.coef, *expected.std_errors, expected.df_resid]
    )
    assert any("absorbed effects" in note and "born, age, one, both" in note for note in fit.notes)
    assert_close(fit.predict(table), expected.predict(table), 0, 1e-9)
    assert np.isnan(fit.predict(table.assign(age=table.age + 0.01))).all()


def test_levels_that_never_met_have_no_prediction():
    table = without_singles(panel(4, 600, islands=2), ["worker", "firm"]).assign(cohort=lambda t: t.worker % 4)
    new = pd.DataFrame({"x": 0.0, "worker": 0, "firm": [*range(16)], "year": 2001})
    for factors in ("worker + firm", "year + worker + firm"):
        assert np.isnan(ds.fit(f"y ~ x | {factors}", table).predict(new)).tolist() == [False] * 8 + [True] * 8
    fit = ds.fit("y ~ x | age + year + cohort", table.assign(age=table.year - 2000 - table.cohort))
    assert np.isnan(fit.predict(new[:2].assign(cohort=1, age=[0, 1]))).tolist() == [False, True]
    with pytest.raises(ds.DataError, match="Row 0: cohort has the level '9', which the model never saw"):
        fit.predict(new.assign(cohort=9, age=0))


def sparse_slope(table, factors):
    codes = [pd.factorize(table[factor])[0] for factor in factors]
    parts = [scipy.sparse.csr_array((np.ones(len(c)), (np.arange(len(c)), c))) for c in codes]
    D, left = scipy.sparse.hstack(parts).tocsc(), table[["x", "y"]].to_numpy()
    for _ in range(3):
        left = left - D @ spsolve(D.T @ D + 1e-9 * scipy.sparse.eye_array(D.shape[1]), D.T @ left, "MMD_AT_PLUS_A")
    return left[:, 0] @ left[:, 1] / (left[:, 0] @ left[:, 0])


@pytest.mark.parametrize("limit", [None, "MOST_WORK", "MOST_PAIRS"])
@pytest.mark.parametrize("factors", [["worker", "firm"], ["worker", "firm", "year"]])
def test_poorly_connected_panels_by_each_method(limit, factors, monkeypatch):
    if limit:
        monkeypatch.setattr(f"downslope.linalg.panels.reduced.{limit}", -1e12)
    for table in (movers(0, 6000, 400), movers(1, 3000, 500).assign(firm=np.arange(12_000) % 499)):
        assert_close(ds.fit(f"y ~ x | {' + '.join(factors)}", table).coef, sparse_slope(table, factors), 1e-10)


def test_a_solve_that_has_not_converged_is_an_error(monkeypatch):
    monkeypatch.setattr("downslope.linalg.panels.reduced.MOST_WORK", -1)
    monkeypatch.setattr("downslope.linalg.panels.reduced.MOST_STEPS", 20)
    with pytest.raises(ds.ConvergenceError, match="did not converge"):
        ds.fit("y ~ x | worker + firm", movers(0, 6000, 400))


def test_rounding_in_long_sums_stops_nothing():
    rng, n = np.random.default_rng(0), 1_500_000
    table = pd.DataFrame({name: rng.integers(0, count, n) for name, count in (("a", 5), ("b", 3), ("c", 2))})
    table = table.assign(x=0.1 * (rng.random(n) < 0.3 + table.b / 9), trend=0.1 * table.b + 0.7 * table.c, w=0.3)
    table["y"] = table.x + table.trend + 0.3 * (rng.random(n) < 0.5)
    fit, full = (ds.fit(f, table, weights="w") for f in ("y ~ x + trend | a + b + c", "y ~ x + C(a) + C(b) + C(c)"))
    assert fit.aliased == ["trend"]
    assert_close([fit.coef["x"], fit.std_errors["x"]], [full.coef["x"], full.std_errors["x"]])


def test_cells_gathered_in_many_steps(monkeypatch):
    table, formula = panel(5, 5000, 900), "y ~ x | firm + worker + year"
    expected = ds.fit(formula, table, weights="w", cluster="state")
    monkeypatch.setattr("downslope.linalg.panels.cells.WAITING_ROWS", 10)
    monkeypatch.setattr("downslope.tables.table.BATCH_ROWS", 10)
    monkeypatch.setattr("downslope.linalg.panels.reduced.SPLIT_FROM_CELLS", 10)
    assert_close(ds.fit(formula, table, weights="w", cluster="state").table()[:, 1:], expected.table()[:, 1:], 1e-8)


@pytest.mark.parametrize("count", [4, 5, 6, 7, 8, 15, 70])
def test_any_number_of_columns_and_several_targets(count):
    table = panel(6, 900).assign(g=np.arange(900) % (count + 1))
    table = table.join(pd.get_dummies(table.g, prefix="g"))
    factors, fit = ["worker", "firm", "year"], ds.fit("y + z ~ C(g) | worker + firm + year", table, cluster="worker")
    for row, target in enumerate("yz"):
        expected = by_hand(table, [f"g_{k + 1}" for k in range(count)], factors, cluster="worker", y=target)
        assert_close([fit.coef[row], fit.std_errors[row]], [expected["coef"], expected["errors"]], 1e-9)
        assert_close(fit.residuals(table)[:, row], expected["residuals"].reindex(table.index), 0, 1e-9)


@pytest.mark.parametrize("l2", [0.3, ds.Scaled(0.3)])
def test_a_ridge_leaves_the_effects_free(l2):
    table = without_singles(panel(7), ["worker", "firm"])
    X = np.column_stack([table.x, table.z, dummies(table, ["worker", "firm"])])
    variances = np.cov(X[:, :2].T, aweights=table.w, bias=True).diagonal() if isinstance(l2, ds.Scaled) else 1
    root = np.sqrt(table.w / table.w.sum()).to_numpy()
    stack = np.vstack([X * root[:, None], np.sqrt(0.3 * variances)[..., None] * np.eye(2, X.shape[1])])
    expected = np.linalg.lstsq(stack, np.append(table.y * root, [0, 0]))[0]
    fit = ds.fit("y ~ x + z | worker + firm", table, weights="w", l2=l2)
    assert_close([*fit.coef, *fit.predict(table)], [*expected[:2], *X @ expected], 1e-9)


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_units_and_offsets_change_nothing(unit):
    table = panel(8).round(3)
    expected = ds.fit("y ~ x | worker + firm", table)
    assert_close(ds.fit("y ~ x | worker + firm", table.assign(x=table.x * unit)).coef * unit, expected.coef)
    assert_close(ds.fit("y ~ x | worker + firm", table.assign(w=unit), weights="w").std_errors, expected.std_errors)
    assert_close(
        ds.fit("y ~ x | worker + firm", table.assign(x=(table.x * 1000).round() + 1e11)).coef * 1000, expected.coef
    )
    with pytest.raises(ds.DataError, match="Change the columns' units"):
        ds.fit("y ~ x | worker", table.assign(x=table.x * unit**2))


def test_a_perfect_fit_has_no_p_values():
    table = panel(9).assign(y=lambda t: 0.1 * t.x + np.sin(t.worker) + t.firm)
    assert ds.fit("y ~ x | worker + firm", table).table()["p_value"].to_list() == [None]
    assert np.isnan(ds.fit("y ~ x | worker", table.assign(y=table.worker * 0.1)).within_r2)
    square = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "x": [1, 2, 4, 9.0], "y": [3, 1, 4, 1.0]})
    assert "No standard errors" in str(ds.fit("y ~ x | a + b", square))
