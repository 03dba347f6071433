"""Whether NA is a label is decided once, in the fit, and holds for new files."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_close

import downslope as ds

ROW_COUNT = 60


def create_table(labels):
    generator = np.random.default_rng(0)
    columns = {name: generator.normal(size=ROW_COUNT) for name in "xy"}
    return pd.DataFrame({"g": np.resize(np.array(labels, object), ROW_COUNT)} | columns)


def write_csv(table, path):
    table.to_csv(path, index=False, na_rep="NA")
    return path


@pytest.mark.parametrize("source", ["file", "frame", "option"])
@pytest.mark.parametrize("term", ["g", 'I(g == "NA")', 'I(g == "EU")', "lower(g)", "lag(x, by=g)", "1 | g"])
def test_fitted_na_label_stays_a_label(term, source, tmp_path):
    table = create_table(["EU", "APAC" if source == "file" else "US", "NA"])
    path = write_csv(table, tmp_path / "all.csv")
    data = {"file": path, "frame": table, "option": ds.read(path, na_labels=["G"])}[source]
    fit, only_na = ds.fit(f"y ~ x + {term}", data), table[table.g == "NA"]
    expected = ds.fit(f"y ~ x + {term}", table).predict(only_na)
    assert np.isfinite(expected[1:]).all()
    fit.save(tmp_path / "model.json")
    for model in (fit, ds.load(tmp_path / "model.json")):
        assert_close(model.predict(write_csv(only_na, tmp_path / "new.csv")), expected)


@pytest.mark.parametrize("term", ["g", 'I(g == "EU")', "lower(g)"])
def test_fitted_missing_na_stays_missing(term, tmp_path):
    table = create_table(["EU", "APAC", "US", None])
    fit = ds.fit(f"y ~ x + {term}", write_csv(table, tmp_path / "all.csv"))
    path = write_csv(new := table[table.g != "US"], tmp_path / "new.csv")
    fit.save(tmp_path / "model.json")
    for model in (fit, ds.load(tmp_path / "model.json")):
        assert np.isnan(model.predict(path)).tolist() == new.g.isna().tolist()
        assert model.with_rows(path).n_dropped == 2 * fit.n_dropped == 30


@pytest.mark.parametrize("term", ["g", "lower(g)", 'I(g == "EU")'])
def test_update_with_only_na_rows_adds_the_label(term, tmp_path):
    table = create_table(["EU", "APAC", "NA"])
    old_path = write_csv(table[table.g != "NA"], tmp_path / "old.csv")
    new_path = write_csv(table[table.g == "NA"], tmp_path / "new.csv")
    updated = ds.fit(f"y ~ x + {term}", old_path).with_rows(new_path)
    assert_close(updated.predict(new_path), ds.fit(f"y ~ x + {term}", table).predict(table[table.g == "NA"]))
    assert updated.n == ROW_COUNT


@pytest.mark.parametrize(
    "labels",
    [
        ["AL", "AR", "AZ", "CA", "CO", "DE"],
        ["US", "UK", "DE"],
        ["EU", "non-EU"],
        ["EU", "Other"],
        ["EU", "Canada"],
        ["EMEA", "APAC", "AMER"],
        ["Africa", "Asia", "Europe", "America", "Oceania"],
        ["Europe", "Other"],
    ],
)
def test_ambiguous_na_is_missing_with_a_remedy(labels, tmp_path):
    table = create_table([*labels, None])
    fit = ds.fit("y ~ x + g", path := write_csv(table, tmp_path / "table.csv"))
    assert fit.n == table.g.count()
    assert "NA in g as missing (if it is a label, give na_labels=['g'])" in " ".join(fit.notes)
    assert_close(ds.fit("y ~ x + g", ds.read(path, na_labels=["g"])).coef, ds.fit("y ~ x + g", table.fillna("NA")).coef)


def test_invalid_na_labels_are_rejected(tmp_path):
    path = write_csv(create_table(["a", "NA"]), tmp_path / "table.csv")
    for options, message in (
        ({"na_labels": ["region"]}, "region"),
        ({"na_labels": True}, "list of column names"),
        ({"na_labels": "g", "missing": "NA"}, "contradicts"),
    ):
        with pytest.raises(ds.DataError, match=message):
            ds.fit("y ~ x + g", ds.read(path, **options))
    with pytest.raises(ds.FormulaError, match=r"give na_labels=\['g'\]"):
        ds.fit('y ~ I(g == "NA")', path)
