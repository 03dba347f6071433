"""Inference after `decay`, against dense matrix algebra and by simulation."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from oracles import FIXTURES, assert_close

import downslope as ds


def reload_model(fit, **options):
    fit.save(buffer := io.BytesIO(), **options)
    return ds.load(io.BytesIO(buffer.getvalue()))


def make_batches(seed, batch_count=5, batch_size=24):
    """Level "a", the final baseline, first appears in batch 2, and level "d" in batch 3."""
    rng, row_count = np.random.default_rng(seed), batch_count * batch_size
    table = pd.DataFrame({"batch": np.arange(batch_count).repeat(batch_size), "x": rng.normal(3, 1, row_count)})
    table["g"] = [rng.choice(list("bcad"[: min(max(batch + 1, 2), 4)])) for batch in table.batch]
    table["z"], table["w"] = rng.normal(size=row_count), rng.uniform(0.1, 9, row_count)
    return table.assign(y=table.x + (table.g == "b") + rng.normal(size=row_count) / np.sqrt(table.w))


def compute_expected(X, y, precisions, decay_factors):
    """Return the parameters, their covariance, sigma and Satterthwaite's df, from the n by n residual operator."""
    X, y = X * np.sqrt(precisions)[:, None], y * np.sqrt(precisions)
    root = np.sqrt(decay_factors)
    operator = np.linalg.pinv(X * root[:, None]) * root
    residual_operator = root[:, None] * (np.eye(len(y)) - X @ operator)
    quadratic_form = residual_operator.T @ residual_operator
    variance = y @ quadratic_form @ y / np.trace(quadratic_form)
    df = np.trace(quadratic_form) ** 2 / (quadratic_form**2).sum()
    return operator @ y, variance * operator @ operator.T, variance**0.5, round(df)


def update_in_batches(formula, table, decays, *, reload=False, **options):
    fit = ds.fit(formula, table[table.batch == 0], **options)
    for batch, decay in enumerate(decays, 1):
        fit = (reload_model(fit) if reload else fit).with_rows(table[table.batch == batch], decay=decay)
    return reload_model(fit) if reload else fit


def compute_decay_factors(table, decays):
    return np.append(np.cumprod(decays[::-1])[::-1], 1.0)[table.batch]


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"weights": "w", "bounds": (-50, 50)}])
@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x * g", "y ~ x + g - 1", "y ~ x:g - 1", "y ~ 1"])
def test_inference_matches_dense_algebra(formula, options, reload):
    table, decays = make_batches(0), [1.0, 0.6, 0.9, 0.3]
    fit = update_in_batches(formula, table, decays, reload=reload, **options)
    indicators = pd.get_dummies(table.g).to_numpy(float)
    ones, x = np.ones((len(table), 1)), table[["x"]].to_numpy()
    X = np.hstack(
        {
            "y ~ x + g": [ones, x, indicators[:, 1:]],
            "y ~ x * g": [ones, x, indicators[:, 1:], x * indicators[:, 1:]],
            "y ~ x + g - 1": [x, indicators],
            "y ~ x:g - 1": [x * indicators],
            "y ~ 1": [ones],
        }[formula]
    )
    precisions = table.w.to_numpy() if options else np.ones(len(table))
    parameters, cov, sigma, df = compute_expected(X, table.y, precisions, compute_decay_factors(table, decays))
    assert_close(fit.table()["estimate"], parameters, 1e-9)
    assert_close(fit.cov, cov, 1e-8, 1e-14)
    assert_close(fit.sigma, sigma)
    assert f"{df} df" in str(fit)
    errors = np.sqrt(cov.diagonal())
    assert_close(fit.table()["p_value"], 2 * scipy.stats.t.sf(np.abs(parameters) / errors, df), 1e-6)
    for kind, noise in (("confidence", 0), ("prediction", sigma**2 / precisions)):
        half_width = scipy.stats.t.ppf(0.975, df) * np.sqrt((X @ cov * X).sum(axis=1) + noise)
        assert_close(fit.interval(table, kind)["high"], X @ parameters + half_width, 1e-8)
    if slope_count := len(fit.names):
        slopes = slice(-slope_count, None)
        expected_f = parameters[slopes] @ np.linalg.solve(cov[slopes, slopes], parameters[slopes]) / slope_count
        assert_close(fit.f_statistic, expected_f, 1e-8)
    assert np.isnan([fit.aic, fit.bic]).all()


def test_anova_and_adjusted_r2():
    table, decays = make_batches(1), [0.5] * 4
    null, smaller, larger = (update_in_batches(f"y ~ {terms}", table, decays) for terms in ("1", "x", "x + g"))
    expected = larger.test("g")
    assert_close(ds.anova(smaller, larger)[:2], [expected.f_statistic, expected.p_value])
    assert ds.anova(smaller, larger).df == expected.df
    assert_close(ds.anova(null, smaller, larger)["f_statistic"][2], expected.f_statistic)
    assert_close(ds.anova(larger)["f_statistic"][1], expected.f_statistic)
    assert_close(larger.adj_r2, 1 - (larger.sigma / null.sigma) ** 2)
    with pytest.raises(ds.DataError, match="same decay"):
        ds.anova(ds.fit("y ~ x", table, weights=compute_decay_factors(table, decays)), larger)


def test_aliased_columns_several_targets_and_large_offsets():
    table, decays = make_batches(2), [0.7] * 4
    expected = [update_in_batches(f"{target} ~ x + g", table, decays) for target in ("y", "z")]
    shifted = table.assign(x=table.x * 1e6 + 1e12)
    fit = update_in_batches("y + z ~ x + g + I(2 * x)", shifted, decays, reload=True)
    assert_close(fit.table()["t"].to_numpy().reshape(2, -1)[:, 1:-1], [own.table()["t"][1:] for own in expected], 1e-7)
    assert_close(fit.sigma, [own.sigma for own in expected], 1e-8)
    assert np.isnan(fit.std_errors[:, -1]).all()


def test_decay_without_new_rows_changes_no_inference():
    table = make_batches(3)
    original = ds.fit("y ~ x + g", table)
    decayed = reload_model(original.with_rows(table[:0], decay=0.1)).with_rows(table[:0], decay=1e-300)
    assert_close(decayed.table()[:, 1:], original.table()[:, 1:], 1e-9)
    assert_close([decayed.sigma, decayed.adj_r2], [original.sigma, original.adj_r2])
    in_two_steps = original.with_rows(table[:0], decay=0.5).with_rows(table[:30], decay=0.4)
    assert_close(in_two_steps.table()[:, 1:], original.with_rows(table[:30], decay=0.2).table()[:, 1:], 1e-9)


@pytest.mark.parametrize(
    ("absent_level", "decay", "update_count"), [("a", 0.1, 25), ("a", 0.7, 130), ("c", 0.1, 25), ("c", 1e-8, 90)]
)
@pytest.mark.filterwarnings("ignore:g. null for 1 mean")
def test_level_that_stops_appearing_keeps_its_mean_or_is_null(absent_level, decay, update_count):
    """Its rows all decay alike, so its mean stays theirs until rounding (for the baseline) or underflow loses it."""
    rng = np.random.default_rng(0)
    first = pd.DataFrame({"g": list("abc") * 10, "y": rng.normal(size=30)})
    fit, later = ds.fit("y ~ g", first), first[first.g != absent_level]
    for update in range(1, update_count + 1):
        fit = fit.with_rows(later.assign(y=rng.normal(size=20)), decay=decay)
        means = fit.means("g", first)
        _, estimate, error, *_ = means.row("abc".index(absent_level))
        assert means.filter(g="b")["std_error"].null_count() == 0
        if estimate is None:
            assert fit.aliased
            assert decay**update < (1e-9 if absent_level == "a" else 1e-270)
        else:
            assert_close([estimate, error], [first.y[first.g == absent_level].mean(), fit.sigma / 10**0.5], 1e-5, 1e-5)
    fit = fit.with_rows(first.assign(y=first.y + 5), decay=decay)
    assert_close(fit.predict({"g": absent_level}), first.y[first.g == absent_level].mean() + 5, 1e-9)


def test_numeric_column_that_becomes_constant_keeps_its_slope_or_is_aliased():
    rng = np.random.default_rng(0)
    first = pd.DataFrame({"x": [0.0, 1.0] * 10, "z": rng.normal(size=20), "y": rng.normal(size=20)})
    fit = ds.fit("y ~ x", first)
    for _ in range(35):
        fit = fit.with_rows(first.assign(x=1.0, y=rng.normal(size=20)), decay=0.1)
        assert fit.aliased or fit.intercept == pytest.approx(first.y[first.x == 0].mean(), abs=0.01)
    assert fit.aliased


def test_too_few_effective_rows_give_null_until_more_arrive():
    table = make_batches(4)
    fit = reload_model(ds.fit("y ~ x", table).with_rows(table[:2], decay=1e-12))
    assert np.isnan([fit.sigma, *fit.std_errors]).all()
    assert any("no more effective rows than parameters" in note for note in fit.notes)
    assert_close(fit.with_rows(table[2:50]).table()[:, 1:], ds.fit("y ~ x", table[:50]).table()[:, 1:], 1e-7)


def test_intervals_have_nominal_coverage():
    """Each of 4,000 targets is one replication, so a coverage of 95% has a standard error of 0.0035."""
    rng, target_count = np.random.default_rng(0), 4000
    for batch_size, decay in ((20, 0.7), (4, 0.6), (1, 0.9)):
        X, precisions = rng.normal(size=(10 + 30 * batch_size, 2)), rng.uniform(0.2, 5, 10 + 30 * batch_size)
        Y = X[:, :1] + 2 * rng.normal(size=(len(X), target_count)) / np.sqrt(precisions)[:, None]
        fit = ds.fit(X[:10], Y[:10], weights=precisions[:10])
        for start in range(10, len(X), batch_size):
            rows = slice(start, start + batch_size)
            fit = fit.with_rows(X[rows], Y[rows], weights=precisions[rows], decay=decay)
        assert np.mean(fit.sigma**2) == pytest.approx(4, rel=0.025)
        assert (fit.table().filter(term="x1")["p_value"] > 0.05).mean() == pytest.approx(0.95, abs=0.014)
        for kind, actual in (("confidence", 1.5), ("prediction", 1.5 + 2 * rng.normal(size=target_count))):
            low, high = fit.interval([[1.5, -1.0]], kind, weights=1.0)["low", "high"].to_numpy().T
            assert np.mean((low < actual) & (actual < high)) == pytest.approx(0.95, abs=0.014)


def test_prediction_interval_after_decay_covers_stationary_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 20))
    y = x + rng.normal(size=(40, 20))
    fit = ds.fit(x[0], y[0])
    for batch_x, batch_y in zip(x[1:], y[1:], strict=True):
        fit = fit.with_rows(batch_x, batch_y, decay=0.7)
    X, decay_factors = np.column_stack([np.ones(800), x.ravel()]), 0.7 ** np.arange(39, -1, -1).repeat(20)
    _, cov, sigma, df = compute_expected(X, y.ravel(), np.ones(800), decay_factors)
    interval = fit.interval(np.array([0.0]))
    half_width = (interval["high"] - interval["low"])[0] / 2
    assert half_width == pytest.approx(scipy.stats.t.ppf(0.975, df) * (sigma**2 + cov[0, 0]) ** 0.5)
    assert half_width == pytest.approx(1.96, rel=0.3)


def test_update_with_only_missing_rows_does_not_decay_the_model(shell, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    model_path = tmp_path / "model.json"
    ds.fit("y ~ x", {"x": x, "y": y}).save(model_path)
    (tmp_path / "new.csv").write_text("x,y\n,1\n,2\n,3\n")
    expected = model_path.read_bytes()
    message = shell("update", "model.json", "new.csv", "--decay", "0.01", status=2)
    assert "3 rows dropped for missing values, in x" in message
    assert model_path.read_bytes() == expected


def test_command_line_updates_match_python(shell, tmp_path):
    table = make_batches(5)
    for batch, rows in table.groupby("batch"):
        rows.to_csv(tmp_path / f"{batch}.csv", index=False)
    shell("fit", "0.csv", "y ~ x + g", "--weights", "w", "--save", "model.json")
    for batch in range(1, 5):
        shell("update", "model.json", f"{batch}.csv", "--decay", "0.5")
    expected = update_in_batches("y ~ x + g", table, [0.5] * 4, weights="w")
    assert_close(ds.load(tmp_path / "model.json").table()[:, 1:], expected.table()[:, 1:], 1e-8)
    assert reload_model(expected, predict_only=True).sigma == expected.sigma


def test_row_diagnostics_raise_after_decay(tmp_path):
    table = make_batches(6)
    fit = update_in_batches("y ~ x", table, [0.999] * 4)
    with pytest.raises(ds.DataError, match="after decay has no measures of influence"):
        fit.influence(table)
    with pytest.raises(ds.DataError, match="after decay has no diagnostics"):
        ds.plot.diagnostics(fit, table)
    assert fit.check(table) == ds.fit("y ~ x", table).check(table)
    assert "by decay" in ds.report(fit, table, path=tmp_path / "report.html").read_text()


def test_released_file_has_no_standard_errors_after_decay():
    loaded = ds.load(FIXTURES / "released" / "v2" / "updated.json")
    columns = {"a": [0.0, 1.0], "y": [20.0, 22.0], "g": ["p", "q"], "z": [1.0, 2.0], "floor area": [50.0, 60.0]}
    for fit in (loaded, reload_model(loaded), loaded.with_rows(columns), loaded.with_rows(columns, decay=0.5)):
        assert np.isnan([*fit.std_errors, fit.sigma, fit.adj_r2, fit.aic, fit.f_statistic]).all()
        assert sum("saved after decay by an earlier release" in note for note in fit.notes) == 1
        with pytest.raises(ds.DataError, match="no intervals.*after decay"):
            fit.interval(columns)
