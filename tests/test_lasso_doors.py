"""Choosing penalties, and the lasso and bounds through every door."""

import json
import pickle
import signal
import subprocess
import sys
import time

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from lasso_problems import assert_optimal, correlated, word_counts
from oracles import assert_close, parameters
from sklearn.utils.estimator_checks import check_estimator

import downslope as ds
from downslope.estimators.least_squares import penalty_folds
from downslope.sklearn import Regressor

X, y = correlated(300, 8, kept=3)
W = np.random.default_rng(1).uniform(0.2, 3, 300)
TABLE = pd.DataFrame(X, columns=list("abcdefgh")).assign(y=y, w=W)
FORMULA = "y ~ " + " + ".join("abcdefgh")
CHOICES = [
    {"l1": 0.3},
    {"l1": ds.Scaled(0.3), "l2": 0.1, "exempt": [1]},
    {"bounds": (0, 2)},
    {"l1": "auto"},
    {"l1": "1se", "l2": "auto", "bounds": (-1, None)},
    {"l1": 0.2, "l2": "1se"},
    {"l2": "1se"},
    {"l2": "auto", "exempt": [0]},
]


def errors_by_refitting(X, y, w, settings):
    folds = penalty_folds(0).of(np.arange(len(y)), None)
    errors = np.array(
        [
            [
                ds.fit(X[folds != k], y[folds != k], weights=w[folds != k], **options)
                .evaluate(X[folds == k], y[folds == k], weights=w[folds == k])
                .mse
                for options in settings
            ]
            for k in range(5)
        ]
    )
    shares = np.bincount(folds, w) / w.sum()
    return shares @ errors, np.sqrt(shares @ (errors - shares @ errors) ** 2 / 4)


@pytest.mark.parametrize("shape", [(300, 8), (40, 70)])
@pytest.mark.parametrize("kind", ["l1", "l2"])
@pytest.mark.parametrize("other", [0.0, 0.05])
def test_the_choice_is_that_of_a_loop_over_folds(shape, kind, other):
    (X, y), w, fixed = correlated(*shape), W[: shape[0]], {"l2" if kind == "l1" else "l1": other}
    best, simple = (ds.fit(X, y, weights=w, **fixed, **{kind: rule}) for rule in ("auto", "1se"))
    path, penalties = best.path, getattr(best.path, kind)
    mse, mse_se = errors_by_refitting(X, y, w, [fixed | {kind: penalty} for penalty in penalties[::6]])
    assert_close([path.mse[::6], path.mse_se[::6]], [mse, mse_se], 1e-6)
    least = path.mse.argmin()
    assert getattr(best, kind) == penalties[least] == penalties[path.chosen]
    assert getattr(simple, kind) == penalties[path.mse <= path.mse[least] + path.mse_se[least]].max()
    assert_close(path.coef[least], best.coef, 1e-8)


@pytest.mark.parametrize("options", CHOICES, ids=str)
def test_a_printed_penalty_gives_the_same_fit(options):
    fit = ds.fit(X, y, **options)
    given = {name: eval(repr(getattr(fit, name)), vars(ds)) for name in ("l1", "l2")}
    assert_close(parameters(ds.fit(X, y, **options | given)), parameters(fit), 1e-12)
    assert all(repr(given[name]) in str(fit) for name in given if isinstance(options.get(name), str))


def test_a_wide_choice_goes_on_to_weaker_penalties():
    X, _ = correlated(80, 200)
    y = X[:, 3] * 1000 + X[:, 50] + 0.01 * np.random.default_rng(0).normal(size=80)
    assert ds.fit(X, y, l1="auto").coef[50] > 0.5


def test_a_tall_choice_goes_on_too():
    assert_close(ds.fit(X[:, :3], X[:, :3] @ [1e5, 1, 1] + W / 100, l1="auto").coef, [1e5, 1, 1], 0.01)


def test_ends_of_bounds_are_not_misread():
    high = pd.Series({"b": 9, "a": -0.5})
    assert ds.fit(TABLE[["a", "b"]], y, bounds=(None, high)).coef["a"] == -0.5
    assert ds.fit(X[:, :2], y, bounds=([5, None], [6, None])).coef[0] == 5
    with pytest.raises(ds.DataError, match="could be each column's"):
        ds.fit(X[:, :2], y, bounds=[(0, 5), (0, 5)])


def test_twins_are_shared_only_by_the_elastic_net():
    twins = np.column_stack([X[:, 0], X[:, 0]])
    assert np.count_nonzero(ds.fit(twins, X[:, 0], l1=0.1).coef) == 1
    assert_close(*ds.fit(twins, X[:, 0], l1="auto", l2="auto").coef, 1e-9)


@pytest.mark.parametrize("options", CHOICES, ids=str)
def test_every_door_gives_one_answer(options, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.SAMPLE_BYTES", 2000)
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    expected = ds.fit(X, y, weights=W, **options)
    expected.save(tmp_path / "model.json")
    fits = [
        *(
            ds.fit(FORMULA, data, weights="w", **options)
            for data in (TABLE, tmp_path / "t.csv", dd.from_pandas(TABLE, 4))
        ),
        ds.fit(da.from_array(X, (70, -1)), da.from_array(y, 70), weights=W, **options),
        ds.fit(scipy.sparse.csr_array(X), y, weights=W, **options),
        Regressor(**options).fit(X, y, W).result_,
        pickle.loads(pickle.dumps(expected)),
        loaded := ds.load(tmp_path / "model.json"),
    ]
    for fit in fits:
        assert_close(
            [fit.l1, fit.l2, fit.r2, *parameters(fit)],
            [expected.l1, expected.l2, expected.r2, *parameters(expected)],
            1e-8,
        )
        assert np.isnan(fit.std_errors).all()
    assert (str(loaded), repr(loaded.l1), repr(loaded.path)) == (str(expected), repr(expected.l1), repr(expected.path))
    if expected.path:
        assert_close(loaded.path.coef, expected.path.coef)
        assert_close(loaded.path.mse_se, expected.path.mse_se)


def test_a_long_file_is_read_once_for_a_choice(tmp_path, monkeypatch):
    from downslope.linalg.rows import Rows

    monkeypatch.setattr("downslope.tables.files.text.SAMPLE_BYTES", 2000)
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    monkeypatch.setattr(Rows, "reduce", lambda *_: pytest.fail("a pass beyond the first"))
    assert ds.fit(FORMULA, tmp_path / "t.csv", l1="auto").n == 300


@pytest.mark.parametrize("shape", [(300, 8), (30, 70)])
def test_several_targets_are_fitted_as_each_alone(shape):
    X, y = correlated(*shape)
    Y = np.column_stack([y, X[:, 0] - 3 * y[::-1]])
    fit = ds.fit(X, Y, l1="auto")
    assert fit.path.coef.shape == (100, 2, shape[1])
    for target in (0, 1):
        assert_close(fit.coef[target], ds.fit(X, Y[:, target], l1=fit.l1).coef, 1e-8)
        assert_close(ds.path(X, Y[:, target], fit.path.l1).coef, fit.path.coef[:, target], 1e-7, 1e-10)


@pytest.mark.parametrize("options", CHOICES[:4], ids=str)
def test_held_out_rows_are_not_fitted(options):
    fit = ds.fit(X, y, holdout=0.2, split="last", **options)
    alone = ds.fit(X[:240], y[:240], **options | {"l1": fit.l1})
    assert_close([*fit.coef, fit.holdout.mse], [*alone.coef, alone.evaluate(X[240:], y[240:]).mse], 1e-9)
    assert ds.cross_validate(X, y, **options)["r2"].min() > 0.3


@pytest.mark.parametrize("options", [*CHOICES[:3], {"bounds": (-50, 50)}], ids=str)
@pytest.mark.parametrize("first", [4, 100])
def test_more_rows_at_a_fixed_penalty(options, first, tmp_path):
    ds.fit(X[:first], y[:first], **options).save(tmp_path / "model.json")
    expected = ds.fit(X, y, **options)
    grown = ds.load(tmp_path / "model.json").with_rows(X[first:], y[first:])
    chunked = Regressor(**options).partial_fit(X[:first], y[:first]).partial_fit(X[first:], y[first:])
    for fit in (grown, chunked.result_):
        assert_close([parameters(fit), fit.std_errors], [parameters(expected), expected.std_errors], 1e-9)


def test_a_wide_sparse_choice_is_optimal_and_saves_small(tmp_path):
    X, y = word_counts(2500, 6000)
    assert_optimal(fit := ds.fit(X, y, l1="1se"), X, y)
    fit.save(tmp_path / "model.json")
    assert (tmp_path / "model.json").stat().st_size < 5e6
    assert_close(ds.load(tmp_path / "model.json").predict(X), fit.predict(X))


def test_names_of_terms_and_coefficients(survey):
    fit = ds.fit("y ~ x + z + g + h", survey, l1=100, exempt="g", bounds={"g[T.b]": (None, 0.25), "z": (-3, -0.1)})
    assert [name for name, value in fit.coef.to_dict().items() if value] == ["z", "g[T.b]", "g[T.c]"]
    assert (fit.coef["z"], fit.coef["g[T.b]"]) == (-0.1, 0.25)
    assert {"Without a penalty: g[T.b], g[T.c].", "At a bound: z, g[T.b]."} <= set(fit.notes)


def test_bounds_that_are_not_reached_keep_the_errors():
    for options in ({}, {"se": "hc3"}):
        assert ds.fit(X, y, bounds=(-50, 50), **options).table().equals(ds.fit(X, y, **options).table())


def test_the_summary_lists_what_was_kept():
    fit = ds.fit(FORMULA, TABLE, l1=1.5)
    lines, kept = str(fit).splitlines(), [name for name, value in fit.coef.to_dict().items() if value]
    assert [line.split()[0] for line in lines[4 : 5 + len(kept)]] == ["Intercept", *kept]
    assert lines[3].split() == ["estimate"]
    assert f"Kept {len(kept)} of 8 columns; {8 - len(kept)} at zero" in lines
    assert fit.table()["p_value"].null_count() == 9


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bounds": (1, 0)}, "bounds of a cross"),
        ({"bounds": {"b": (0, 1), 1: (2, 3)}}, "bounds of b cross"),
        ({"bounds": {"zz": (0, 1)}}, "no coefficient or term 'zz'"),
        ({"bounds": {"Intercept": (0, 1)}}, "intercept cannot be bounded"),
        ({"bounds": {8: (0, 1)}}, "no column 8"),
        ({"bounds": 0}, r"\(low, high\)"),
        ({"bounds": {"a": 1}}, "bounds of 'a' must be"),
        ({"l1": [1, 2]}, "ds.path"),
        ({"bounds": (np.nan, 1)}, r"\(low, high\)"),
        ({"bounds": ([0, 1], 1)}, "each of the 8 columns"),
        ({"l1": 1, "exempt": ["zz"]}, "exempt: there is no"),
        ({"exempt": ["a"]}, "needs l1 or l2"),
        ({"l1": -1}, "l1"),
        ({"l1": "best"}, "auto"),
        ({"l1": 1, "se": "hc1"}, "no sound meaning"),
        ({"l1": 1, "solver": ds.Descent()}, "not by descent"),
        ({"bounds": (0, 1), "solver": ds.Descent()}, "not by descent"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ds.DataError, match=words):
        ds.fit(FORMULA, TABLE, **options)


def test_what_a_lasso_lacks_is_named():
    fit = ds.fit(X, y, l1="auto")
    for call, words in [
        (lambda: fit.with_rows(X, y), "chosen on the old rows"),
        (lambda: fit.interval(X), "penalty"),
        (lambda: fit.check(X, y), "l1"),
        (lambda: ds.anova(fit), "penalty"),
        (lambda: ds.path(X, y, holdout=0.2), "holdout cannot be used in a path"),
        (lambda: ds.path(X, y, [1, ds.Scaled(1)]), "all Scaled or all plain"),
        (lambda: ds.plot.path(ds.fit(X, y, l1=1)), "no penalty was chosen"),
    ]:
        with pytest.raises(ds.DataError, match=words):
            call()


def test_the_picture_marks_the_choice(tmp_path):
    fit = ds.fit(FORMULA, TABLE, l1="1se")
    left, right = ds.plot.path(fit).axes
    assert_close(right.lines[0].get_xydata(), np.column_stack([fit.path.l1, fit.path.mse]))
    assert {tuple(line.get_ydata()) for line in left.lines} >= {tuple(c) for c in fit.path.coef.T if c.any()}
    assert [ax.lines[-1].get_xdata()[0] for ax in (left, right)] == [fit.l1] * 2
    assert len(ds.plot.path(ds.path(X, y)).axes) == 1
    assert "The choice of penalty" in ds.report(fit, TABLE, path=tmp_path / "report.html").read_text()


def test_the_shell(shell, tmp_path):
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    flags = ("--l1", "1se", "--exempt", "a, b", "--bounds", "c=0:, d=-1e-2:.5")
    printed = json.loads(shell("fit", "t.csv", FORMULA, *flags, "--json", "--save", "m.json"))
    fit = ds.fit(FORMULA, TABLE, l1="1se", exempt=["a", "b"], bounds={"c": (0, None), "d": (-0.01, 0.5)})
    assert_close([printed["l1"], *(term["estimate"] for term in printed["terms"])], [fit.l1, *parameters(fit)])
    assert_close(float(shell("predict", "m.json", "t.csv").splitlines()[1].split(",")[-1]), fit.predict(TABLE)[0])
    path = json.loads(shell("path", "t.csv", FORMULA, "--l1", "0.5", "--l1", "0.1", "--bounds", "0:"))
    assert_close(path["coef"], ds.path(X, y, [0.5, 0.1], bounds=(0, None)).coef)
    shell("plot", "path", "t.csv", FORMULA, "-o", "path.svg")
    assert (tmp_path / "path.svg").stat().st_size
    assert "LOW:HIGH" in shell("fit", "t.csv", FORMULA, "--bounds", "positive", status=2)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_s_own_checks():
    check_estimator(Regressor(l1=0.01))


@pytest.mark.parametrize("call", ["ds.path(X, y, np.geomspace(1, 1e-6, 3000))", "ds.fit(X, y, l1='auto', l2='auto')"])
def test_ctrl_c_stops_a_long_path(call):
    script = f"""
import numpy as np, downslope as ds
rng = np.random.default_rng(0)
X, y = rng.normal(size=(2500, 3000)), rng.normal(size=2500)
ds.path(X[:9], y[:9])
print(flush=True)
{call}
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.7)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=20)[1]


def test_a_long_path_shows_progress(monkeypatch):
    shown = []
    monkeypatch.setattr("downslope.progress.Progress.due", lambda _: True)
    monkeypatch.setattr("downslope.progress.Progress.show", lambda _, share, words: shown.append((share, words)))
    ds.fit(X, y, l1="auto")
    assert (1.0, "600 of 600 penalties") in shown
