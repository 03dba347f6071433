"""Huber and quantile fits through every door, and what is refused with them."""

import json
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracles import assert_close, parameters, planted
from sklearn.utils.estimator_checks import check_estimator

import downslope as ds
from downslope.design.split import Folds
from downslope.sklearn import Regressor

X, y = planted(6000, 3)
y = y + np.random.default_rng(1).standard_t(2, 6000)
TABLE = pd.DataFrame(X, columns=list("abc")).assign(y=y, w=1 + np.cos(y) ** 2, site=np.arange(6000) % 50)
TABLE["g"] = np.array(list("uvw"))[TABLE.site % 3]
FORMULA = "y ~ a + b + c"
SEVERAL_LINES = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
each_loss = pytest.mark.parametrize("loss", ["huber", ds.Quantile(0.8)], ids=str)


def own_loss(fit, residuals, w):
    if isinstance(fit.loss, ds.Quantile):
        return np.average(np.maximum(fit.loss.q * residuals, (fit.loss.q - 1) * residuals), weights=w)
    sizes, reach = np.abs(residuals) * np.sqrt(w), fit.loss.k * fit.statistics["scale"]
    return np.where(sizes <= reach, sizes**2, 2 * reach * sizes - reach**2).sum() / w.sum()


@each_loss
@pytest.mark.parametrize("clustered", [False, True])
def test_every_door_gives_one_answer(loss, clustered, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.SAMPLE_BYTES", 20_000)
    monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", 0)
    monkeypatch.setattr("downslope.design.formula_encoding.KEPT_CELLS", 0)
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    given = {"loss": loss, "weights": TABLE.w.to_numpy(), "cluster": TABLE.site.to_numpy() if clustered else None}
    named, lazy = {"loss": loss, "weights": "w", "cluster": "site" if clustered else None}, dd.from_pandas(TABLE, 4)
    (expected := ds.fit(X, y, **given)).save(tmp_path / "model.json")
    for fit in (
        *(ds.fit(FORMULA, data, **named) for data in (TABLE, tmp_path / "t.csv", lazy, lazy.shuffle("site"))),
        ds.fit(da.from_array(X, (1700, -1)), da.from_array(y, 1700), **given),
        ds.fit(scipy.sparse.csr_array(X), y, **given),
        pickle.loads(pickle.dumps(expected)),
        loaded := ds.load(tmp_path / "model.json"),
    ):
        assert_close([parameters(fit), fit.std_errors], [parameters(expected), expected.std_errors], 1e-8)
        assert fit.statistics == pytest.approx(expected.statistics)
    assert (str(loaded), loaded.loss, loaded.evaluate(X, y).loss) == (
        str(expected),
        expected.loss,
        expected.evaluate(X, y).loss,
    )
    assert_close(Regressor(loss=loss).fit(X, y, TABLE.w).coef_, expected.coef)


@each_loss
def test_a_long_source_keeps_few_rows(loss, monkeypatch):
    from downslope.linalg.robust import search

    kept, sketch = [], search._sketch
    monkeypatch.setattr(search, "KEPT_CELLS", 30_000)
    monkeypatch.setattr(search, "_sketch", lambda *given: kept.append(found := sketch(*given)) or found)
    X, y = planted(2_000_000, 2)
    fit = ds.fit(X, y, loss=loss)
    assert len(kept) <= 4 and max(len(own.residuals) for own in kept) < 15_000
    monkeypatch.undo()
    assert_close(fit.coef, ds.fit(X, y, loss=loss).coef)


@each_loss
def test_several_targets_and_aliased_columns(loss):
    table = TABLE.assign(z=np.exp(TABLE.a) + TABLE.w, twin=TABLE.a - TABLE.b)
    fit = ds.fit("y + z ~ a + b + twin + g", table, loss=loss, cluster=["site", "g"])
    assert fit.aliased == ["twin"]
    for target in "yz":
        alone = ds.fit(f"{target} ~ a + b + g", table, loss=loss, cluster=["site", "g"]).table()
        assert_close(fit.table().filter(target=target).drop_nulls()[:, 2], alone.drop_nulls()[:, 1], 1e-8)
    with pytest.warns(UserWarning, match="cannot be estimated"):
        assert np.isnan(fit.predict(table[:1].assign(twin=9))).all()


@each_loss
def test_scores_have_the_fit_s_own_loss(loss, tmp_path):
    w = TABLE.w.to_numpy()
    fit = ds.fit(X, y, weights=w, loss=loss, holdout=0.25, split="last")
    assert_close(fit.coef, ds.fit(X[:4500], y[:4500], weights=w[:4500], loss=loss).coef)
    fit.save(tmp_path / "model.json")
    assert_close(ds.load(tmp_path / "model.json").holdout.loss, own_loss(fit, fit.residuals(X, y)[4500:], w[4500:]))
    held = Folds(3, 0).of(np.arange(6000), None) == 1
    refit = ds.fit(X[~held], y[~held], weights=w[~held], loss=loss)
    assert_close(
        ds.cross_validate(X, y, 3, weights=w, loss=loss)[1, "loss"],
        own_loss(refit, refit.residuals(X, y)[held], w[held]),
    )
    assert ds.fit(X, y).evaluate(X, y).loss is None and "loss" not in ds.cross_validate(X, y).columns


@each_loss
def test_questions_use_the_fit_s_errors(loss):
    fit = ds.fit("y ~ a + g", TABLE, loss=loss)
    coef, cov = parameters(fit), fit.cov
    assert_close(fit.test("g").f_statistic, coef[2:] @ np.linalg.solve(cov[2:, 2:], coef[2:]) / 2)
    assert_close(fit.f_statistic, coef[1:] @ np.linalg.solve(cov[1:, 1:], coef[1:]) / 3)
    row = np.array([1, TABLE.a.mean(), 1, 0])
    assert_close(fit.means("g", TABLE).row(1)[1:3], [row @ coef, (row @ cov @ row) ** 0.5])
    assert_close(fit.slopes("a", TABLE).row(0)[1:3], [coef[1], fit.std_errors[1]])
    assert_close(fit.interval({"a": [row[1]], "g": ["v"]}, "confidence").row(0)[1:], fit.means("g", TABLE).row(1)[3:])


def test_the_summary_is_in_each_loss_s_terms():
    huber, median = (ds.fit(X[:201], y[:201], loss=loss, holdout=None) for loss in ("huber", "median"))
    assert f"{huber.statistics['rows_down_weighted']:.0f} rows down-weighted" in str(huber) and "scale 1." in str(huber)
    assert_close(median.statistics["share_below"], np.mean(median.residuals(X[:201], y[:201]) < -1e-9))
    assert "share below the line 0.4" in str(median) and "kernel errors" in str(median)
    for fit in (huber, median):
        assert np.isnan([fit.r2, fit.adj_r2, fit.sigma, fit.rmse, fit.aic, fit.bic]).all()
        assert not any(word in str(fit) for word in ("R2", "sigma", "RMSE", "AIC", "least squares"))
    table = str(ds.table([huber, median]))
    assert (
        all(words in table for words in ("Huber (k = 1.345)", "median", "Scale", "Share below")) and "R2" not in table
    )


def test_the_pictures(tmp_path):
    x, fits = X[:, 0], [ds.fit(X[:, 0], y, loss=ds.Quantile(q)) for q in (0.9, 0.1, 0.5)]
    ax = ds.plot.fan(fits, x, y).axes[0]
    for line, fit in zip(ax.lines, [fits[1], fits[2], fits[0]], strict=True):
        assert_close(line.get_ydata(), fit.predict(line.get_xdata()))
    huber = ds.fit(x, y, loss="huber")
    line = ds.plot.compare({"Plain": ds.fit(x, y), "Huber": huber}, x, y).axes[1].lines[0]
    assert_close(line.get_ydata(), huber.predict(line.get_xdata()))
    for fit in (huber, fits[0]):
        assert "The fit" in ds.report(fit, x, y, path=tmp_path / "report.html").read_text()
    with pytest.raises(ds.DataError, match="list of quantile fits"):
        ds.plot.fan([huber], x, y)


@each_loss
def test_regressor_shares_twin_columns(loss):
    assert_close(Regressor(loss=loss).fit(X[:, [0, 0]], y).coef_, ds.fit(X[:, 0], y, loss=loss).coef[0] / 2)


def test_an_influential_row_suggests_huber():
    x, spoilt = X[:30, 0], X[:30, 0] + y[:30] / 50 + 40 * (np.arange(30) == 3)
    assert any('loss="huber"' in finding for finding in ds.fit(x, spoilt).check(x, spoilt))


def test_the_shell(shell, tmp_path):
    TABLE[:500].to_csv(tmp_path / "t.csv", index=False)
    for text, loss in (("Huber", "huber"), ("huber(k=2)", ds.Huber(2)), ("Quantile(0.9)", ds.Quantile(0.9))):
        printed, fit = (
            json.loads(shell("fit", "t.csv", FORMULA, "--loss", text, "--json")),
            ds.fit(X[:500], y[:500], loss=loss),
        )
        assert_close([term["std_error"] for term in printed["terms"]], fit.std_errors, 1e-8)
        assert printed["r2"] is None and {name: printed[name] for name in fit.statistics} == pytest.approx(
            fit.statistics
        )
    assert "RMSE         loss" in shell("fit", "t.csv", FORMULA, "--loss", "median", "--folds", 3)
    for kind, flags in (("fan", ["--quantile", 0.2, "--quantile", 0.7]), ("compare", [])):
        shell("plot", kind, "t.csv", "y ~ a", *flags, "-o", f"{kind}.svg")
        assert (tmp_path / f"{kind}.svg").stat().st_size
    assert "below 1" in shell("fit", "t.csv", FORMULA, "--loss", "quantile(90)", status=2)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_s_own_checks():
    check_estimator(
        Regressor(loss="median"), expected_failed_checks=dict.fromkeys(SEVERAL_LINES, "several are optimal")
    )


@each_loss
@pytest.mark.parametrize(
    "options", [{"l1": 1}, {"l2": "auto"}, {"bounds": (0, 1)}, {"se": "hc3"}, {"solver": ds.Descent()}], ids=str
)
def test_other_options_are_refused_by_name(loss, options):
    with pytest.raises(ds.DataError, match=f"{next(iter(options))}.* cannot be used here"):
        ds.fit(X, y, loss=loss, **options)


@each_loss
def test_what_such_a_fit_lacks_is_named(loss):
    fit = ds.fit(X, y, loss=loss)
    for call, words in [
        *((lambda f=f: f(X, y), "not the squared one") for f in (fit.check, fit.influence)),
        (lambda: fit.with_rows(X, y), "Huber or quantile loss"),
        (lambda: fit.interval(X), "no prediction interval"),
        (lambda: ds.fit("y ~ a | site", TABLE, loss=loss), "loss cannot be used here"),
        (lambda: ds.fit("y ~ 1 | a ~ b", TABLE, loss=loss), "loss cannot be used here"),
        (lambda: ds.fit(scipy.sparse.eye_array(3000), y[:3000], loss=loss), "loss cannot be used here"),
        (lambda: ds.path(X, y, loss=loss), "loss cannot be used in a path"),
        (lambda: ds.fit(X, y, loss="absolute"), '"median"'),
        (lambda: ds.Quantile(1), "below 1"),
        (lambda: ds.Huber(0), "above 0"),
    ]:
        with pytest.raises(ds.DataError, match=words):
            call()
    assert not hasattr(Regressor(loss=loss), "partial_fit")
