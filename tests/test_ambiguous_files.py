"""Files whose header, labels, dates or summary rows could be misread, and files inside archives."""

import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from oracles import assert_close

import downslope as ds

TABLE = pd.DataFrame({"x": [1.0, 2, 3, 4], "y": [2.0, 4, 6, 9]})
SLOPE = [2.3]


@pytest.mark.parametrize(
    "unused_fields", [{"a.b": 1, "a": {"b": 2}}, {"^a.*$": [1]}, {"^a.*$": 1, "*": 2}, {"*": {"^b$": [1], "": 2}}]
)
@pytest.mark.parametrize("last_line", ["", '{"x": NaN}\n'], ids=["polars_parser", "python_parser"])
def test_unused_json_keys_raise_no_internal_error(unused_fields, last_line, tmp_path):
    lines = [json.dumps(record | unused_fields) + "\n" for record in TABLE.to_dict("records")]
    (path := tmp_path / "rows.jsonl").write_text("".join(lines) + last_line)
    assert_close(ds.fit("y ~ x", path).coef, SLOPE)
    if "a.b" in unused_fields:
        with pytest.raises(ds.DataError, match="could be any"):
            ds.fit("y ~ a.b", path)


@pytest.mark.parametrize(
    "comments",
    [
        "# Readings from the north station\n# Please cite us\n#\n#     tide   water\n# hour  phase  level\n",
        "# Readings North Station Pier Four\n# hour  phase  level\n",
        "# water level at each phase\n",
    ],
)
def test_comment_prose_is_not_reported_as_header(comments, tmp_path):
    rows = "".join(f"{hour} {hour / 12:.3f} {hour * 0.4 + hour % 3:.1f} 1 0\n" for hour in range(20))
    (path := tmp_path / "tide.txt").write_text(comments + rows)
    with pytest.raises(ds.DataError, match=r"has no header.*names="):
        ds.fit("water ~ phase", path)
    assert ds.fit("water ~ phase", ds.read(path, names=["hour", "phase", "water", "a", "b"])).n == 20


def test_names_option_keeps_separator_of_first_attempt(tmp_path):
    cost = [2 * index + index % 3 for index in range(12)]
    rows = "".join(f'{cost[index]}.0   {index}   7{index % 2}\t"model {index}"\n' for index in range(12))
    (path := tmp_path / "vans.data").write_text("cost  load  build year\tvan name\n" + rows)
    with pytest.raises(ds.DataError, match="names="):
        ds.fit("cost ~ load", path)
    fit = ds.fit("cost ~ payload", ds.read(path, names=["cost", "payload", "year", "van"]))
    assert_close(fit.coef, np.polyfit(range(12), cost, 1)[:1])


@pytest.mark.parametrize("suffix", ["xpt", "dta", "por", "parquet"])
def test_gzipped_sas_file_is_read_or_not_reported_as_encoding_error(suffix, tmp_path):
    writers = {"xpt": pyreadstat.write_xport, "dta": pyreadstat.write_dta, "por": pyreadstat.write_por}
    writers.get(suffix, pd.DataFrame.to_parquet)(TABLE, path := tmp_path / f"rows.{suffix}")
    (compressed := tmp_path / f"rows.{suffix}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert_close(ds.fit("y ~ x", compressed, se="hc1").coef, SLOPE)


def test_zipped_csv_is_read_or_not_reported_as_workbook(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "rows.csv.zip", "w") as archive:
        archive.writestr("data/rows.csv", TABLE.to_csv(index=False))
        archive.writestr("__MACOSX/data/._rows.csv", "metadata")
    assert_close(ds.fit("y ~ x", path).coef, SLOPE)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("other.csv", "x,y\n")
    with pytest.raises(ds.DataError, match=r"zip archive of 2 files.*other\.csv.*Unpack"):
        ds.fit("y ~ x", path)


def make_regions(labels, repeats=30):
    generator, count = np.random.default_rng(0), len(labels) * repeats
    return pd.DataFrame(
        {"region": labels * repeats, "x": generator.normal(size=count), "y": generator.normal(size=count)}
    )


@pytest.mark.parametrize("quoting", [0, 2], ids=["unquoted", "quoted"])
@pytest.mark.parametrize("labels", [["EU", "NA", "APAC"], ["EMEA", "NA", "Asia"], ["ZA", "NA", "US", "BW"]])
def test_csv_label_na_is_kept_or_named_in_a_note(labels, quoting, tmp_path):
    table = make_regions(labels)
    table.to_csv(path := tmp_path / "sales.csv", index=False, quoting=quoting)
    for formula, options in (("y ~ x + region", {}), ("y ~ x | region", {}), ("y ~ x", {"cluster": "region"})):
        fit, expected = ds.fit(formula, path, **options), ds.fit(formula, table, **options)
        assert_close(fit.table()[:, 1:3], expected.table()[:, 1:3])
        assert_close(fit.predict(path), expected.predict(table))
        assert "NA in region as a label" in " ".join(fit.notes)
    assert sorted(ds.fit_by("y ~ x", path, by="region")) == sorted(labels)
    assert ds.fit("y ~ x + region", ds.read(path, missing=["NA"])).n == len(table) - 30


@pytest.mark.parametrize("labels", [["NA", "EU", "APAC"], ["Other", "EU", "APAC", "NA"], ["EU", " NA", "APAC"]])
def test_na_label_does_not_depend_on_chunks(labels, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 2000)
    monkeypatch.setattr("downslope.tables.files.text.SAMPLE_BYTES", 2000)
    table = make_regions(labels, 200).assign(region=np.repeat(labels, 200))
    table.loc[5, "region"] = None
    table.to_csv(path := tmp_path / "sales.csv", index=False)
    assert_close(ds.fit("y ~ x + region", path).coef, ds.fit("y ~ x + region", table).coef)


@pytest.mark.parametrize(
    "labels",
    [["male", "female"], ["M", "F"], ["YES", "NO"], ["AM", "PM"], ["CC", "CG", "GG"], ["CA", "NY", "TX", "DE"]],
)
def test_na_beside_other_labels_is_missing(labels, tmp_path):
    make_regions([*labels, "NA"]).to_csv(path := tmp_path / "survey.csv", index=False)
    fit = ds.fit("y ~ x + region", path)
    assert fit.n_dropped == 30
    assert ("NA in region as missing" in " ".join(fit.notes)) == (labels[0].isupper() and len(labels[0]) > 1)


def test_single_max_summary_row_is_refused_or_noted():
    names = [f"store{index}" for index in range(12)] + ["Max"]
    with pytest.raises(ds.DataError, match="labelled 'Max'"):
        ds.fit("y ~ x", {"name": names, "x": [*range(1, 13), 12], "y": [9, 11, 8, 7, 8, 6, 5, 6, 3, 4, 2, 1, 11]})
    ratings = {"name": names, "x": [1, 3, 5] * 4 + [5], "y": [2, 5, 4, 5] * 3 + [5]}
    fit = ds.fit("y ~ x", ratings)
    assert fit.n == 13 and "labelled 'Max' kept" in " ".join(fit.notes)


@pytest.mark.parametrize("label", ["SD", "Subtotal", "Total"])
def test_summary_rows_in_a_long_table_are_rejected(label):
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"x": generator.normal(2000, 5, 50_000), "y": generator.normal(100, 5, 50_000)})
    assert ds.fit("y ~ x", table.assign(item="a")).n == 50_000
    summaries = {
        "SD": {50_000: table.std()},
        "Subtotal": {25_000: table[:25_000].sum(), 50_000: table[25_000:].sum()},
        "Total": {30_000: table.sum()},
    }[label]
    table["item"] = "a"
    for index, values in summaries.items():
        table.loc[index - 0.5] = [*values, label]
    with pytest.raises(ds.DataError, match=f"labelled '{label}'"):
        ds.fit("y ~ x", table.sort_index().reset_index(drop=True))


@pytest.mark.parametrize("pattern", ["%Y%m%d", "%Y%m"])
def test_dates_without_separators_are_not_read_as_numbers(pattern, tmp_path):
    dates = pd.date_range("2023-09-01", periods=8, freq="MS")
    table = pd.DataFrame({"day": dates.strftime(pattern), "y": (dates - dates[0]).days})
    table.to_csv(path := tmp_path / "days.csv", index=False)
    for formula in ("y ~ day", "y ~ I(day - 1)"):
        with pytest.raises(ds.DataError, match=f'line 2.*date_format="{pattern}"'):
            ds.fit(formula, path)
    assert_close(ds.fit("y ~ day", ds.read(path, date_format=pattern)).coef, [1])
    numeric_fit = ds.fit("y ~ day", ds.read(path, decimal="."))
    assert_close(numeric_fit.coef, np.polyfit(table.day.astype(int), table.y, 1)[:1], 1e-6)
    assert len(numeric_fit.predict(path)) == len(ds.fit("y ~ C(day)", path).names) + 1


def test_json_with_only_quoted_numbers_is_numeric(tmp_path):
    TABLE.astype(int).astype(str).to_json(path := tmp_path / "rows.jsonl", orient="records", lines=True)
    assert_close(ds.fit("y ~ x", path).coef, SLOPE)


@pytest.mark.parametrize("first_line", ["# exported today", "// exported today", "```json"])
def test_comment_above_json_lines_is_reported_by_line(first_line, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(f"{first_line}\n{TABLE.to_json(orient='records', lines=True)}")
    with pytest.raises(ds.DataError, match="line 1 is not one whole JSON object"):
        ds.fit("y ~ x", path)
    assert_close(ds.fit("y ~ x", ds.read(path, skip=[1])).coef, SLOPE)
