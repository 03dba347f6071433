import json
import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import FIXTURES, FLATS, assert_close, planted

import downslope as ds
from downslope.results.storage.checksum import append_checksum

FORMULA = "log(y) ~ poly(z, 2) + scale(x) * g + C(k, ref=6) + I(2 * z)"
OPTIONS = [
    {},
    {"weights": "w", "se": "hc3"},
    {"cluster": "site", "holdout": 0.2},
    {"l2": "auto"},
    {"solver": ds.Descent(learning_rate=0.001, epochs=5), "holdout": 0.2, "split": "last"},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_loaded_model_is_the_saved_one(survey, tmp_path, options):
    fit = ds.fit(FORMULA, survey, **options)
    fit.save(tmp_path / "model.json")
    for copy in (ds.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert str(copy) == str(fit)
        assert copy.table().equals(fit.table())
        assert copy.predict(survey.iloc[[5], ::-1]).tolist() == [fit.predict(survey)[5]]
        if np.isfinite(fit.sigma):
            assert_close(copy.interval(survey), fit.interval(survey), 1e-14)
            assert_close(copy.influence(survey), fit.influence(survey), 1e-9)
        if fit.history:
            assert np.array_equal(copy.history.coef, fit.history.coef)


def test_array_models_of_every_shape(tmp_path):
    X, Y = planted(30, 3, targets=2)
    wide = scipy.sparse.random_array((30, 3000), density=0.01, random_state=0)
    for x, y, l2 in [
        (X, Y, 0),
        (X[:, :0], Y[:, 0], 0),
        (X[:1], Y[:1], 0),
        (np.tile(X, 50), Y, 1),
        (wide, Y, 1),
        (X * 0, Y, 0),
    ]:
        fit = ds.fit(x, y, l2=l2)
        fit.save(tmp_path / "model.json")
        assert np.array_equal(ds.load(tmp_path / "model.json").predict(x), fit.predict(x))
        assert str(ds.load(tmp_path / "model.json")) == str(fit)


def test_a_loaded_model_takes_more_rows(survey, tmp_path):
    ds.fit("y ~ x * g", survey[:100], weights="w").save(tmp_path / "model.json")
    grown, whole = ds.load(tmp_path / "model.json").with_rows(survey[100:]), ds.fit("y ~ x * g", survey, weights="w")
    assert_close(grown.table()[:, 1:], whole.table()[:, 1:])
    assert str(grown) == str(whole)


def test_the_file_holds_no_rows_or_paths(tmp_path):
    ds.fit("price ~ area + district", FLATS).save(tmp_path / "model.json")
    text = (tmp_path / "model.json").read_text()
    assert not any(cell in text for cell in ("137962.89", "278209.63", str(FLATS.parent)))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_version_opens(version):
    loaded = ds.load(FIXTURES / f"model-v{version}.json")
    fit = ds.fit(
        json.loads((FIXTURES / "model-v1.json").read_text())["encoding"]["formula"],
        FLATS,
        weights="rooms",
        se="hc3",
        holdout=0.2,
        solver=ds.Descent(),
    )
    assert_close(loaded.table()[:, 1:], fit.table()[:, 1:], 1e-8)
    assert_close(loaded.interval(FLATS), fit.interval(FLATS))
    assert_close([loaded.holdout.rmse, loaded.history.loss[1]], [fit.holdout.rmse, fit.history.loss[1]])
    assert loaded.influence(FLATS)["row"].equals(fit.influence(FLATS)["row"])


RELEASED = FIXTURES / "released"
RELEASED_NAMES = [
    f"{path.parent.name}/{path.stem}" for path in sorted(RELEASED.glob("*/*.json")) if path.stem != "expected"
]


@pytest.mark.parametrize("name", RELEASED_NAMES)
def test_released_files_give_their_frozen_answers(name, tmp_path):
    path = RELEASED / f"{name}.json"
    loaded, expected = ds.load(path), json.loads(path.with_stem("expected").read_text())[path.stem]
    loaded.save(tmp_path / "again.json")
    new, names = expected.pop("new"), expected.pop("names", None)
    for fit in (loaded, ds.load(tmp_path / "again.json")):
        answers = {
            "n": lambda fit: fit.n,
            "intercept": lambda fit: fit.intercept,
            "coef": lambda fit: fit.coef[:20],
            "std_error": lambda fit: fit.table()["std_error"],
            "loss": lambda fit: fit.history.loss,
            "predict": lambda fit: fit.predict(new),
            "confidence_low": lambda fit: fit.interval(new, "confidence")["low"],
        }
        for key, value in expected.items():
            assert_close(answers[key](fit), value, 1e-12, 1e-10 * (key == "confidence_low"))  # SciPy's quantile
        assert names is None or names == fit.names
        assert str(fit) == str(loaded)


def test_files_that_are_not_models(tmp_path):
    text = (FIXTURES / "model-v1.json").read_text()
    for content, message in [
        (text[:900], "cut short"),
        ('{"coef": [1]}', "not a downslope model"),
        (FLATS.read_text(), "not a downslope model"),
        ('{"a":' * 200_000, "not a downslope model"),
        (text.replace('"version": 1', '"version": 4'), "Upgrade"),
        (text.replace('"log(price)"', '"__import__(price)"'), "no function"),
    ]:
        (tmp_path / "model.json").write_text(content)
        with pytest.raises(ds.DataError, match=message):
            ds.load(tmp_path / "model.json")


JUNK = st.sampled_from(
    [None, True, -1, 0, 2, 10**400, 1e308, -0.5, "", "x", "C(area)", "date", "text", [], [[]], ["a"], [1], {}]
)


@settings(max_examples=2400)
@given(st.sampled_from(["model-v1.json", "model-v2.json", "model-v3.json"]), st.data())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_models_raise_only_our_errors(tmp_path_factory, name, data):
    document = holder = json.loads((FIXTURES / name).read_text())
    checksum = document.pop("checksum", None)
    while True:
        place = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[place], dict | list) and holder[place] and data.draw(st.integers(0, 3))):
            break
        holder = holder[place]
    holder[place] = data.draw(JUNK)
    if data.draw(st.integers(0, 5)) == 5:
        del holder[place]
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    content = json.dumps(document).encode()
    path.write_bytes(append_checksum(content) if checksum else content)
    try:
        model = ds.load(path)
        assert str(model)
        assert len(model.interval(FLATS)) == 40
    except ds.DownslopeError as error:
        assert str(error)


def test_saving_is_atomic_and_spares_the_input(tmp_path, monkeypatch):
    table = tmp_path / "flats.csv"
    table.write_text(FLATS.read_text())
    (tmp_path / "link.json").symlink_to(table)
    fit = ds.fit("price ~ area", table)
    with pytest.raises(ds.DataError, match="is an input"):
        fit.save(tmp_path / "link.json")
    (tmp_path / "model.json").write_text("before")

    def full_disk(path, *_, **__):
        path.write_text("{")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full_disk)
    with pytest.raises(ds.DataError, match="No space"):
        fit.save(tmp_path / "model.json")
    assert (tmp_path / "model.json").read_text() == "before"
    assert len(list(tmp_path.iterdir())) == 3
