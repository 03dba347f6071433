"""Model files hold no input row and no label of a dropped row, and a checksum covers their contents."""

import io
import json
import re
import subprocess
import sys
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from oracles import FIXTURES, assert_close
from saved_models import NUMERIC_COLUMNS, extract_numbers, find_input_values, make_table, save_as_text

import downslope as ds
from downslope.results.storage.checksum import append_checksum
from downslope.sklearn import Regressor

TABLE = make_table()
COMPLETE = TABLE.dropna()
ONE_ROW_STEPS = ds.Descent(learning_rate=1e-5, epochs=2, batch_size=1, record="step")
COVARIANCES = [{"se": se} for se in ("hc0", "hc1", "hc2", "hc3", "hac")]
CLUSTERS = [{"cluster": "firm"}, {"cluster": ["firm", "year"]}]
MODELS = [
    *(("y ~ x + z + g", options) for options in [{}, {"weights": "w"}, {"holdout": 0.2}, *COVARIANCES, *CLUSTERS]),
    *(("y ~ x + z", {"l2": l2}) for l2 in (0.1, "auto")),
    *(("y ~ x + z", {"l1": l1}) for l1 in (0.1, "auto")),
    ("y ~ x + z", {"bounds": (0, 0.5)}),
    *(("y ~ x + z", {"loss": loss, **options}) for loss in ("huber", ds.Quantile(0.3)) for options in [{}, *CLUSTERS]),
    *(("y ~ x + z", {"solver": solver}) for solver in (ds.Descent(), ONE_ROW_STEPS)),
    ("y + y2 ~ x + z - 1", {}),
    ("y ~ x + z + I(x + z)", {}),  # aliased
    ("y ~ x + z + I(x + z / 1e7)", {}),
    ("y ~ x + I(x + z / 1e7)", {}),  # ill-conditioned
    ("y ~ poly(x, 9, raw=True)", {}),  # Householder QR
    ("y ~ poly(x, 2) + scale(z)", {}),
    *(("y ~ x + z | firm + year", options) for options in [{}, {"l2": 0.1}, {"holdout": 0.2}, *CLUSTERS]),
    ("y ~ x + z + year | firm^shop + year", {}),
    ("y ~ x + z", {"cluster": "firm^year"}),
    ("y ~ x + lag(z, by=shop, time=period) + diff(cost, by=shop, time=period)", {}),
    ("y ~ z | x ~ cost", {"se": "hc1"}),
    ("y ~ z | firm | x ~ cost", {}),
]


def load_from_text(text):
    return ds.load(io.StringIO(text))


def assert_no_input_row(model, values=TABLE[NUMERIC_COLUMNS]):
    for predict_only in (False, True):
        text = save_as_text(model, predict_only=predict_only)
        assert find_input_values(text, values).tolist() == []
        assert "secret" not in text
        assert '"steps":{' not in text


@pytest.mark.parametrize(("formula", "options"), MODELS, ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_saved_model_contains_no_input_row(formula, options):
    for model in (ds.fit(formula, TABLE, **options), ds.fit_by(formula, TABLE, by="shop", **options)):
        assert_no_input_row(model)
        for predict_only in (False, True):
            loaded = load_from_text(save_as_text(model, predict_only=predict_only))
            assert_close(loaded.predict(TABLE, errors="nan"), model.predict(TABLE, errors="nan"), 1e-12)


@pytest.mark.parametrize("row_count", [120, 50_000])
def test_no_interface_saves_an_input_row(row_count, tmp_path):
    """50,000 rows take the Numba kernels."""
    table = make_table(row_count)
    table.to_csv(tmp_path / "table.csv", index=False)
    sources = [table, pl.from_pandas(table).lazy(), tmp_path / "table.csv", dd.from_pandas(table, 3)]
    models = [ds.fit(formula, source) for source in sources for formula in ("y ~ x + z + cost", "y ~ x + z | firm")]
    models += [ds.fit_by("y ~ x + z + cost", source, by="shop") for source in sources]
    X, y = table.dropna()[["x", "z", "cost"]].to_numpy(), table.dropna().y.to_numpy()
    for matrix in (X, np.ascontiguousarray(X), X.astype(np.float32), scipy.sparse.csr_array(X)):
        models += [ds.fit(matrix, y), ds.fit(matrix, y, l1=0.1), ds.fit(matrix, y, loss="huber")]
    models.append(Regressor().partial_fit(X[:1], y[:1]).partial_fit(X[1:], y[1:]).result_)
    for model in models:
        assert_no_input_row(model, np.append(table[NUMERIC_COLUMNS], X.astype(np.float32)))


@pytest.mark.parametrize("options", [{}, {"l2": 0.1}, {"l1": 0.1}, {"intercept": False, "l2": 0.1}])
def test_wide_small_and_updated_models_contain_no_input_row(options):
    data = np.random.default_rng(0).normal(50, 10, (9, 41))
    for row_count, column_count in ((9, 40), (2, 40), (3, 2)):
        assert_no_input_row(ds.fit(data[:row_count, :column_count], data[:row_count, -1], **options), data)
    for decay in (1.0, 0.8):
        fit = ds.fit(data[:1, :2], data[:1, -1], **options)
        for row in data[1:]:
            fit = fit.with_rows(row[None, :2], row[-1:], decay=decay)
        assert_no_input_row(fit, data)


@pytest.mark.parametrize("predict_only", [False, True])
def test_saved_group_model_contains_no_input_row(predict_only):
    rng = np.random.default_rng(0)
    salary = np.round(rng.normal(60000.0, 10000.0, 1000), 2)
    table = {"dept": np.array(["hr", "it"]).repeat(500), "age": rng.integers(20, 65, 1000), "salary": salary}
    text = save_as_text(ds.fit_by("salary ~ age", table, by="dept"), predict_only=predict_only)
    assert find_input_values(text, salary).tolist() == []
    arrays = json.loads(text)["stacked"]["arrays"]
    if predict_only:
        assert "origin" not in arrays
    else:
        assert_close(extract_numbers(arrays["origin"]), pd.DataFrame(table).groupby("dept").mean().to_numpy().ravel())


@pytest.mark.parametrize("options", [{}, {"se": "hc1"}])
def test_predict_only_keeps_of_tiny_groups_only_what_prediction_needs(options):
    table = COMPLETE[:6].assign(shop=list("abbccc"))
    fits = ds.fit_by("y ~ x", table, by="shop", **options)
    with pytest.warns(UserWarning, match="omits the fit of 1 group"):
        text = save_as_text(fits, predict_only=True)
    assert find_input_values(text, table[["x", "y"]]).tolist() == []
    assert find_input_values(text, table[1:].groupby("shop")[["x", "y"]].mean()).tolist() == []


def test_only_splines_and_pure_quantiles_keep_order_statistics():
    text = save_as_text(ds.fit("y ~ ns(x, 3) + z", TABLE))
    knots = json.loads(text)["encoding"]["splines"]["ns(x, 3)"]["knots"]
    assert {TABLE.x.min(), TABLE.x.max()} <= set(find_input_values(text, TABLE[NUMERIC_COLUMNS])) <= set(knots)
    median = save_as_text(ds.fit("y ~ 1", TABLE[:101], loss=ds.Quantile(0.5)))
    assert find_input_values(median, TABLE[NUMERIC_COLUMNS]).tolist() == [TABLE.y[:101].median()]


@pytest.mark.parametrize("formula", ["y ~ x + z + g", "y ~ x + I(2 * x) + g + z", "y ~ x + z + g - 1"])
def test_row_of_leverage_one_is_saved_as_the_coefficient_that_depends_on_it(formula):
    fit = ds.fit(formula, TABLE, se="hc3")
    text = save_as_text(fit)
    (direction,), loaded = json.loads(text)["sandwich"]["blind_coef"], load_from_text(text)
    assert [name for name, value in zip(fit.names, direction) if abs(value) > 1e-12] == [
        name for name in fit.names if "rare" in name
    ]
    assert str(loaded) == str(fit)
    assert_close(loaded.interval(COMPLETE, "confidence"), fit.interval(COMPLETE, "confidence"), 1e-12)
    assert loaded.interval(COMPLETE, "confidence")["low"].null_count() == 1


@pytest.mark.parametrize(
    "convert_label", [str, lambda k: k * 10**9, lambda k: k + 2**63, float, lambda k: np.datetime64(k, "D")]
)
def test_levels_without_a_fitted_row_lose_their_labels(convert_label):
    firms = np.where(TABLE.index < 100, TABLE.index % 12, TABLE.index // 2 + 7000)
    firms[[3, 4]] = 6000, 6001
    table = TABLE.assign(firm=np.array([convert_label(int(firm)) for firm in firms]))
    fit = ds.fit("y ~ x + z | firm + year", table, holdout=0.1, split="last")
    text = save_as_text(fit)
    saved, loaded = json.loads(text)["encoding"]["absorbed"][0], load_from_text(text)
    assert (len(saved["labels"][0]), saved["unlisted"]) == (fit.effects().filter(factor="firm").height, 1)
    assert save_as_text(loaded) == text
    assert str(loaded) == str(fit)
    assert loaded.effects().equals(fit.effects())
    assert_close(loaded.slopes("x", table)[:, 1:], fit.slopes("x", table)[:, 1:])
    for new in (table, table.dropna().to_dict("records")):
        with pytest.warns(UserWarning, match="14 rows cannot be estimated"):
            assert_close(loaded.predict(new), fit.predict(new))
    with pytest.raises(ds.DataError, match="year has the level '9'"):
        loaded.predict(table.assign(year=9))


@pytest.mark.parametrize("options", [{}, {"cluster": "firm"}])
@pytest.mark.parametrize("predict_only", [False, True])
def test_groups_without_a_fit_lose_their_keys(options, predict_only):
    table = TABLE.assign(z=TABLE.z.mask(TABLE.shop == "shop1", 1.0))
    table.loc[30, ["y", "shop"]] = np.nan, "a secret"
    fits = ds.fit_by("y ~ x + z", table, by="shop", **options)
    text = save_as_text(fits, predict_only=predict_only)
    loaded = load_from_text(save_as_text(load_from_text(text), predict_only=predict_only))
    assert "secret" not in text
    assert list(loaded) == list(fits)
    expected = [("shop0", 58, 0), ("shop1", 60, 0), (None, 0, 1), (None, 0, 1)]
    assert loaded.statistics()["shop", "n", "n_dropped"].rows() == expected
    assert "No fit for 2 groups" in str(loaded)
    new = COMPLETE.assign(z=np.where(COMPLETE.index % 3, 1.0, 2.0))
    with pytest.warns(UserWarning, match="21 rows cannot be estimated"):
        assert_close(loaded.predict(pd.concat([new, table[30:31]])), fits.predict(pd.concat([new, table[30:31]])))


@pytest.mark.parametrize("predict_only", [False, True])
@pytest.mark.parametrize("formula", ["y ~ x + z | firm + year", "y ~ x + I(year * 1000) + g | firm^shop + year"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_contrasts_of_fixed_effects_survive_saving(formula, predict_only):
    fit = ds.fit(formula, TABLE)
    loaded = load_from_text(save_as_text(fit, predict_only=predict_only))
    for method, name in (("pairs", "year"), ("pairs", "firm"), ("slopes", "firm"), ("slopes", "x")):
        actual, expected = (getattr(model, method)(name, TABLE)["estimate"].drop_nulls() for model in (loaded, fit))
        assert_close(actual, expected, 1e-9)


FORK_SOURCE = """
import os, signal, sys, downslope as ds
for path in sys.argv[1:]:
    ds.load(path).predict({"x": 1, "firm": "secret1", "shop": "secret4"})
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(30)
os._exit(ds.load(sys.argv[1]).predict("table.csv").shape != (120,))
"""


def test_loading_unlisted_labels_leaves_polars_usable_after_a_fork(tmp_path):
    ds.fit("y ~ x | firm", TABLE).save(tmp_path / "effects.json")
    ds.fit_by("y ~ x", TABLE, by="shop").save(tmp_path / "groups.json")
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    command = [sys.executable, "-W", "ignore", "-c", FORK_SOURCE, "effects.json", "groups.json"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=100)


@pytest.mark.parametrize("name", ["groups", "groups-separate", "fixed-effects", "householder", "leverage", "steps"])
def test_saving_a_version_2_file_removes_what_it_should_not_hold(name):
    """These files were written by the last release of version 2, from `make_table()`."""
    text = (FIXTURES / "version_2" / f"{name}.json").read_text()
    assert len(find_input_values(text, TABLE[NUMERIC_COLUMNS])) or re.search(r'secret|"blind":\[\[|"steps":\{', text)
    original = load_from_text(text)
    assert_no_input_row(original)
    loaded = load_from_text(new_text := save_as_text(original))
    assert '"blind"' not in new_text
    assert_close(loaded.table()["std_error"].drop_nulls(), original.table()["std_error"].drop_nulls(), 1e-12)
    with warnings.catch_warnings(action="ignore"):
        assert_close(loaded.predict(COMPLETE), original.predict(COMPLETE), 1e-12)


@pytest.mark.parametrize("name", ["clipped", "clipped-groups"])
def test_version_2_file_with_clipped_eigenvalues_has_no_standard_errors(name):
    original = ds.load(FIXTURES / "version_2" / f"{name}.json")
    for model in (original, load_from_text(save_as_text(original))):
        fit, rows = (model, COMPLETE) if name == "clipped" else (model["shop0"], COMPLETE[COMPLETE.shop == "shop0"])
        assert_close(fit.coef, ds.fit("y ~ x + z + C(year)", rows).coef)
        assert np.isnan([*fit.std_errors, fit.f_statistic]).all()
        assert any("clipped the negative eigenvalues" in note for note in fit.notes)
        with pytest.raises(ds.DataError, match="no tests.*Fit again"):
            fit.test("x")
        with pytest.raises(ds.DataError, match="clustered errors"):
            fit.with_rows(rows)


def test_load_refuses_one_changed_base64_character():
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    text = save_as_text(ds.fit_by("y ~ x", {"x": x, "y": y, "g": np.arange(40) % 2}, by="g"))
    encoded = json.loads(text)["stacked"]["arrays"]["estimates"]
    damaged = encoded[:9] + ("A" if encoded[9] != "A" else "B") + encoded[10:]
    with pytest.raises(ds.DataError, match="checksum does not match"):
        load_from_text(text.replace(encoded, damaged))


def test_load_detects_any_changed_digit_and_a_missing_checksum():
    text = save_as_text(ds.fit("y ~ x + g", TABLE, se="hc1"))
    for match in re.finditer(r"[1-8]", text):
        damaged = f"{text[: match.start()]}{int(match[0]) + 1}{text[match.end() :]}"
        if json.loads(damaged) != json.loads(text):  # a 17th digit may round to the same float
            with pytest.raises(ds.DataError):
                load_from_text(damaged)
    for damaged in (text.replace('"version":3', '"version":2'), text.replace('"checksum"', '"checksun"')):
        with pytest.raises(ds.DataError, match="checksum does not match"):
            load_from_text(damaged)


def test_checksum_survives_reformatting():
    fit = ds.fit("y ~ x | firm", TABLE.assign(firm=TABLE.firm + "é"))
    document = json.loads(save_as_text(fit))
    text = re.sub(r"(?<=\d)\.0(?=,?\n)", "", json.dumps(document, indent=2, sort_keys=True)).replace("\n", "\r\n")
    assert str(load_from_text(text)) == str(fit)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("decay", lambda file: file.update(decay=None)),
        ("decay", lambda file: file["decay"]["factors"][0].update(mass=None)),
        ("decay", lambda file: file["decay"].update(latest=0)),
        ("leverage", lambda file: file["sandwich"].update(blind_coef=None)),
        ("effects", lambda file: file["encoding"]["absorbed"][0].update(unlisted=0)),
        ("groups", lambda file: file["encoding"]["by"].update(unlisted=10**12)),
        ("groups", lambda file: file["stacked"]["arrays"].pop("root")),
    ],
)
def test_inconsistent_fields_are_rejected_despite_a_valid_checksum(name, damage):
    model = {
        "decay": lambda: ds.fit("y ~ x", TABLE).with_rows(TABLE, decay=0.5),
        "leverage": lambda: ds.fit("y ~ g", TABLE, se="hc3"),
        "effects": lambda: ds.fit("y ~ x | firm", TABLE),
        "groups": lambda: ds.fit_by("y ~ x", TABLE, by="shop"),
    }[name]()
    damage(document := json.loads(save_as_text(model)))
    del document["checksum"]
    with pytest.raises(ds.DataError, match=r"damaged: (?!its checksum)"):
        ds.load(io.BytesIO(append_checksum(json.dumps(document).encode())))
