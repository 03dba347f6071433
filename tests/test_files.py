import datetime
import gzip
import json
import subprocess
import sys
import urllib.parse
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import FIXTURES, FLATS, FLATS_FORMULA, REFERENCE, assert_close, needs_reference, parameters

import downslope as ds

MESSY = FIXTURES / "messy"
CLEAN = [175162.7187, 2108.07485, 3589.924713, 18863.20716, 32181.35612, -7.741103733]
ONE_MISSING = [205754.2036, 2104.112432, 3720.304204, 19498.50346, 31931.41333, -9.268592688]
TEXT = FLATS.read_text()
HEADER, *ROWS = (line.split(",") for line in TEXT.splitlines())


def table_text(separator=",", header=HEADER, **changes):
    rows = [[changes.get(name, str)(cell) for name, cell in zip(HEADER, row)] for row in ROWS]
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def dated(pattern, separator=","):
    return table_text(separator, sold=lambda cell: datetime.date.fromisoformat(cell).strftime(pattern))


def priced(marks, separator=";", prefix=""):
    swap = str.maketrans(",.", marks)
    return table_text(
        separator, price=lambda c: f'"{prefix}{float(c):,.2f}"'.translate(swap), area=lambda c: c.translate(swap)
    )


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture(params=["one chunk", "many chunks"])
def chunks(request, monkeypatch):
    """Small chunks make a small file take every path that a long one does."""
    if request.param == "many chunks":
        monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 200)
        monkeypatch.setattr("downslope.tables.files.text.SAMPLE_BYTES", 60)
        monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", 0)
        monkeypatch.setattr("downslope.design.formula_encoding.KEPT_CELLS", 0)


@pytest.mark.parametrize(
    "path", [FLATS, *sorted(MESSY.glob("same-*")), *sorted(MESSY.glob("one-*"))], ids=lambda p: p.name
)
def test_messy_files(path, chunks):
    fit, missing = ds.fit(FLATS_FORMULA, path), path.name.startswith("one")
    assert_close(parameters(fit), ONE_MISSING if missing else CLEAN, 1e-9)
    assert fit.names == ["area", "rooms", "district[T.Old Town]", "district[T.Riverside]", "sold"]
    assert (fit.n, fit.n_dropped, "area (1)" in str(fit)) == (40 - missing, missing, missing)
    assert_close(ds.fit("price ~ area", path, holdout=0.2).holdout.n, 8, 0, missing)


@pytest.mark.parametrize(
    ("name", "formula", "message"),
    [
        ("text-in-number", FLATS_FORMULA, "line 6, column 'area': 'about 100.3'"),
        ("ambiguous-dates", FLATS_FORMULA, "line 3, column 'sold': '06/02/2024'.*date_format"),
        ("total-row", FLATS_FORMULA, "line 42.*'Total'.*totals row"),
        ("total-row", "price ~ area", "line 42.*'Total'.*totals row"),
        ("label-case", FLATS_FORMULA, r"line 6.*'OLD TOWN' and 'Old Town'.*lower\(district\).*C\(district\)"),
        ("header-only", FLATS_FORMULA, "no rows"),
    ],
)
def test_messy_refusals(name, formula, message, chunks):
    with pytest.raises(ds.DataError, match=message):
        ds.fit(formula, MESSY / f"refuse-{name}.csv")


SAME = {
    "bars": table_text("|"),
    "spaces": table_text("  ", district=lambda cell: f'"{cell}"'),
    "sep line": "sep=;\n" + table_text(";"),
    "old line ends": TEXT.replace("\n", "\r"),
    "no last line end": TEXT.strip(),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "trailing separators in the body": TEXT.replace("\n", ",\n").replace("price,", "price"),
    "quotes after spaces": table_text(", ", district=lambda cell: f'"{cell}"'),
    "padding after numbers": table_text(area=lambda cell: f"{cell}  "),
    "export details": "Exported,2024-05-01\nRows,40\nprice,in euros\n\n" + TEXT,
    "commented header": "# " + TEXT,
    "comment between rows": TEXT.replace("\n2024-05-01", "\n# checked, twice\n2024-05-01", 1),
    "code fence": f"```csv\n{TEXT}```\n",
    "inch marks": table_text(header=[*HEADER, "pipe"], price=lambda cell: f'{cell},5" wide'),
    "line breaks in a note": table_text(header=[*HEADER, "note"], price=lambda cell: f'{cell},"two\nlines"'),
    "decomposed accents": TEXT.replace("Harbour", "H\u00e2rbour").replace("\u00e2", "a\u0302", 3),
    "thousands points": priced(".,"),
    "thousands spaces": priced("\u00a0,"),
    "thousands apostrophes": priced("'."),
    "dollars": priced(",.", ",", "$"),
    "savetxt": "# " + table_text(" ", district=lambda cell: f'"{cell}"'),
    "numbered rows": ",".join(HEADER) + "".join(f'\n"{k + 1}",{",".join(row)}' for k, row in enumerate(ROWS)),
    "gzip": gzip.compress(TEXT.encode()),
    **{
        pattern: dated(pattern, "\t")
        for pattern in (
            *(
                "%d/%m/%Y",
                "%m/%d/%Y",
                "%d.%m.%y",
                "%m/%d/%y",
                "%d/%m/%y",
                "%Y/%m/%d",
                "%d %b %Y",
                "%d-%b-%y",
                "%B %d, %Y",
                "%A, %B %d, %Y",
                "%d%b%Y",
            ),
            *(
                "%a, %d %B %Y",
                "%Y-%m-%d %H:%M:%S",
                "%Y-%m-%dT%H:%M:%SZ",
                "%Y-%m-%dT02:00:00+02:00",
                "%m/%d/%Y 12:00 AM",
            ),
        )
    },
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_to_save_the_table(name, write, chunks):
    fit = ds.fit(FLATS_FORMULA, write(SAME[name]))
    assert (fit.n, fit.n_dropped) == (40, 0)
    assert_close(parameters(fit), CLEAN, 1e-9)


REFUSED = {
    "unquoted comma": (TEXT.replace("256133.65", "256,133.65"), "line 6: the row has 6 cells"),
    "open quote": (TEXT.replace("256133.65", '"256133.65'), "line 6: a quotation mark"),
    "wrong encoding": (TEXT.replace("Old Town", "Münster").encode("cp1252"), "line 5: .*nster.*encoding"),
    "utf-16": (TEXT.encode("utf-16"), "utf-16"),
    "units row": (TEXT.replace("\n", "\n,,m2,,EUR\n", 1), r"line 2: .*units.*skip=\[2\]"),
    "dash": (TEXT.replace("100.3", "-"), r"line 6.*missing=\['-'\]"),
    "infinity": (TEXT.replace("100.3", "inf"), "line 6, column 'area'.*infinite"),
    "mixed date orders": (dated("%d/%m/%Y").replace("22/04", "04/22", 1), "line 5, column 'sold'"),
    "year first or last": (dated("%y/%m/%d"), "date_format"),
    "final point": (TEXT.replace("Old Town", "Old Town.", 1), "'Old Town.' and 'Old Town'"),
    "two columns alike": (TEXT.replace("rooms", "area", 1), "could be any"),
    "after line breaks": (SAME["line breaks in a note"].replace("100.3", "big"), "line 10, column 'area'"),
    "ditto marks": (TEXT.replace("Harbour", '"', 2), "line 2: a quotation mark"),
    "pushed cell": (TEXT.replace("\n", ",\n").replace("price,", "price,note").replace("256133", "256,133"), "line 6"),
    "gap between spaces": (SAME["spaces"].replace("100.3", ""), "line 6.*NA"),
    "row behind a hash": (TEXT.replace("\n2024-05-01", "\n# 2024-05-01", 1), "line 6.*comment or a row"),
    "either century": (dated("%m/%d/%y").replace("05/01/24", "05/01/55", 1), "line 6.*century"),
    "unknown spelling": (table_text(area=lambda cell: f"R$ {cell}"), "area"),
    "bzip2": (b"BZh91AY&SY", "Unpack"),
    "empty": ("", "empty"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-40], "Cannot read"),
    "broken workbook": (b"PK\x03\x04junk", "workbook"),
    "broken parquet": (b"PAR1\x15junk", "Cannot read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_ambiguous_or_broken_is_named(name, write, chunks):
    with pytest.raises(ds.DataError, match=REFUSED[name][1]):
        ds.fit(FLATS_FORMULA, write(REFUSED[name][0]))


@pytest.mark.parametrize(
    "text",
    [
        TEXT + ",,4739.90,124.00,11916717.25\n",
        TEXT + ",Grand total,4740,,11916717\n\n",
        TEXT + ",Average,118.5,3.1,297918\n",
        TEXT.replace("\n", "\n,Total,4739.90,124.00,11916717.25\n", 1),
        TEXT.replace("\n2024-04-22", "\n,Harbour total,280.6,4,663295.60\n2024-04-22", 1),
    ],
    ids=["unlabelled", "rounded", "mean", "on top", "subtotal"],
)
def test_totals_rows(text, write):
    with pytest.raises(ds.DataError, match="totals row"):
        ds.fit("price ~ area", write(text))


def test_numbers_with_units_never_become_a_category(write):
    assert str(ds.fit(FLATS_FORMULA, write(table_text(area="{} m2".format))).coef) == str(
        ds.fit(FLATS_FORMULA, FLATS).coef
    )
    with pytest.raises(ds.DataError, match="line 2, column 'area': .*52.0.* is a number with a unit"):
        ds.fit(FLATS_FORMULA, write(table_text(area="EUR {}".format)))


def test_total_and_none_can_be_levels(write):
    fit = ds.fit(FLATS_FORMULA, write(TEXT.replace("Old Town", "Total").replace("Riverside", "None")))
    assert (fit.n, fit.names[2:4]) == (40, ["district[T.None]", "district[T.Total]"])


def test_options_settle_what_is_ambiguous(write):
    path = write("x;y\n1.234;2\n2.500;4\n7.125;9\n")
    with pytest.raises(ds.DataError, match="line 2, column 'x'.*decimal="):
        ds.fit("y ~ x", path)
    point, comma = (ds.fit("y ~ x", ds.read(path, decimal=mark)).coef for mark in ".,")
    assert_close(point, 1000 * comma)
    assert_close(ds.fit("y ~ x", write("x;y\n1.234;2,0\n2.500;4,0\n7.125;9,0\n")).coef, comma)
    for source in (
        ds.read(write(dated("%Y%m%d"), "a.csv"), date_format="%Y%m%d"),
        ds.read(write(dated("%y/%m/%d"), "b.csv"), date_format="%y/%m/%d"),
        ds.read(write(TEXT.encode("utf-16"), "c.csv"), encoding="utf-16"),
        ds.read(write(table_text("~"), "d[1].csv"), separator="~"),
    ):
        assert_close(parameters(ds.fit(FLATS_FORMULA, source)), CLEAN, 1e-9)


@pytest.mark.parametrize(
    ("cell", "missing"), [("-200.0", [-200]), ("-2e2", ["-200"]), ("tbd", "tbd"), ("n/a", ()), ("NaN", ())]
)
def test_marks_for_missing(cell, missing, write):
    fit = ds.fit(FLATS_FORMULA, ds.read(write(TEXT.replace("100.3", cell)), missing=missing))
    assert_close(parameters(fit), ONE_MISSING, 1e-9)


def test_types_do_not_rest_on_the_first_rows(write):
    n = 30_000
    x = np.append(np.arange(n - 1) % 7, 1.5)
    y = np.random.default_rng(0).normal(size=n)
    late = np.where(np.arange(n) < n - 500, "", np.arange(n) % 11)
    code = np.where(np.arange(n) < 9000, np.arange(n) % 2, np.array(["a", "b"])[np.arange(n) % 2])
    path = write("x,y,late,code\n" + "".join(f"{a:g},{b},{c},{d}\n" for a, b, c, d in zip(x, y, late, code)))
    assert_close(ds.fit("y ~ x", path).coef, ds.fit(x, y).coef)
    assert_close(ds.fit("y ~ late", path).coef, ds.fit(np.arange(n)[-500:] % 11, y[-500:]).coef)
    assert ds.fit("y ~ code", path).names == ["code[T.1]", "code[T.a]", "code[T.b]"]
    with pytest.raises(ds.DataError, match=f"line {n + 1}, column 'x': 'oops'"):
        ds.fit("y ~ x", write(path.read_text().replace("\n1.5,", "\noops,")))


def test_long_identifiers_stay_apart(write):
    path = write("y,x,id\n" + "".join(f"{k * k % 7},{k},{10**18 + k % 4}\n" for k in range(20)))
    assert "4 clusters" in str(ds.fit("y ~ x", path, cluster="id"))


def test_a_single_column_keeps_its_rows(write):
    fit = ds.fit("price ~ area", FLATS)
    assert_close(fit.predict(write("area\n50,5\n\n70\n\n")), fit.predict({"area": [50.5, None, 70]}))


def test_every_kind_of_table(tmp_path):
    frame = pl.read_csv(FLATS, try_parse_dates=True)
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ipc(tmp_path / "a.arrow")
    frame.write_ipc_stream(tmp_path / "a.arrows")
    frame.write_excel(tmp_path / "a.xlsx")
    pandas = pd.read_csv(FLATS)
    tables = [*tmp_path.iterdir(), frame, frame.lazy(), frame.to_arrow(), frame.to_dict(as_series=False), pandas]
    tables += [
        frame.to_pandas(),
        pandas.astype(object),
        pandas.convert_dtypes(),
        frame.cast({"district": pl.Categorical}),
    ]
    tables += [
        frame.to_pandas(use_pyarrow_extension_array=True),
        pandas.assign(sold=pd.to_datetime(pandas.sold, utc=True)),
    ]
    expected = ds.fit(FLATS_FORMULA, FLATS)
    for table in tables:
        assert_close(parameters(ds.fit(FLATS_FORMULA, table)), CLEAN, 1e-9)
        assert_close(expected.predict(table), expected.predict(FLATS))


def test_numbers_read_as_text_by_pandas():
    table = pd.read_csv(MESSY / "one-missing-question-mark.csv")
    assert_close(parameters(ds.fit(FLATS_FORMULA, table)), ONE_MISSING, 1e-9)
    with pytest.raises(ds.DataError, match=r"stored as text.*I\(size\)"):
        ds.fit("price ~ size", table.assign(size=(table.price // 100).astype(int).astype(str)))


def test_pandas_without_pyarrow():
    code = f"""
import sys; sys.modules["pyarrow"] = None
import downslope as ds, pandas as pd
print(ds.fit({FLATS_FORMULA!r}, pd.read_csv({str(FLATS)!r})).intercept)
"""
    assert_close(subprocess.check_output([sys.executable, "-c", code]), CLEAN[0], 1e-9)


def test_a_workbook_as_people_lay_it_out(tmp_path):
    x = np.random.default_rng(0).normal(size=30) * 1e-7
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        book.add_worksheet("Notes").write("A1", "Read me")
        for title, stray in (("Data", "n/a"), ("Bad", "oops")):
            sheet = book.add_worksheet(title)
            sheet.write("B2", "Results")
            sheet.write_row("B4", ["X ", "Y"])
            sheet.write_column("B5", [*x, stray])
            sheet.write_column("C5", [*x**2, 1])
    fit = ds.fit("y ~ x", tmp_path / "book.xlsx")
    assert_close(fit.coef, ds.fit(x, x**2).coef, 1e-13)
    assert "'Data'" in str(fit)
    with pytest.raises(ds.DataError, match="line 35, column 'x': 'oops'"):
        ds.fit("y ~ x", ds.read(tmp_path / "book.xlsx", sheet="bad"))
    with pytest.raises(ds.DataError, match="Notes, Data, Bad"):
        ds.fit("y ~ x", ds.read(tmp_path / "book.xlsx", sheet="Other"))


def matches_as_printed(value, printed):
    mantissa, _, exponent = printed.partition("e")
    return abs(value - float(printed)) <= 0.5001 * 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))


@needs_reference
def test_published_fits():
    for entry in json.loads((REFERENCE / "published.json").read_text()):
        fit = ds.fit(entry["formula"], REFERENCE / "tables" / entry["table"])
        for row, printed in zip(fit.table().rows(named=True), entry["coefficients"], strict=True):
            assert matches_as_printed(row["estimate"], printed["estimate"]), row
            assert matches_as_printed(row["std_error"], printed["se"]), row
        for name in {"sigma", "r2", "adj_r2", "f", "df_resid"} & set(entry):
            assert matches_as_printed(getattr(fit, "f_statistic" if name == "f" else name), entry[name])


@needs_reference
def test_reference_tables():
    tables = REFERENCE / "tables"
    with pytest.raises(ds.FormulaError, match="- name"):
        ds.fit("mpg ~ .", tables / "Auto.csv")
    auto = ds.fit("mpg ~ . - name", tables / "Auto.csv")
    assert (auto.n, round(auto.r2, 3)) == (392, 0.821)
    assert ds.fit("Sales ~ .", tables / "Advertising.csv").names == ["TV", "Radio", "Newspaper"]
    path = tables / "Real estate valuation data set.xlsx"
    homes = pl.read_excel(path, infer_schema_length=None)
    assert_close(ds.fit("`Y house price of unit area` ~ . - No", path).coef, ds.fit(homes[:, 1:-1], homes[:, -1]).coef)
    co2 = pd.read_csv(tables / "co2_mm_mlo.csv", comment="#")
    assert ds.fit("average ~ sdev", ds.read(tables / "co2_mm_mlo.csv", missing=[-9.99])).n == (co2.sdev > -9).sum()
    assert len(ds.fit("cnt ~ dteday + C(season) + C(weekday(dteday))", tables / "day.csv").coef) == 10


@pytest.mark.parametrize(
    "text",
    [
        'x,y,tags\n1.125,1,"1,2"\n2.375,2,"3,4"\n5.125,5,"5,6"\n',
        'x,y\n1.125,1\n2.375,2\n"3,5",3\n5.125,5\n',
        "x\ty\n1.125\t1,5\n2.375\t2,5\n5.125\t5,5\n",
    ],
)
def test_a_point_is_not_lightly_taken_for_a_thousands_mark(text, write):
    with pytest.raises(ds.DataError, match="line 2, column 'x'.*decimal="):
        ds.fit("y ~ x", write(text))


def test_real_numbers_are_never_read_again_as_text(tmp_path):
    x, y = [1.125, 2.125, "3,5", 4.125], [1, 2, 3, 5]
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        for k, column in enumerate([["x", *x], ["y", *y], ["z", 1.125, 2.125, 3.5, 4.125], ["tags", *["1,2"] * 4]]):
            sheet.write_column(0, k, column)
    expected = ds.fit([1.125, 2.125, 3.5, 4.125], y).coef
    assert_close(ds.fit("y ~ z", tmp_path / "book.xlsx").coef, expected)
    assert_close(ds.fit("y ~ x", ds.read(tmp_path / "book.xlsx", decimal=",")).coef, expected)
    for table in (tmp_path / "book.xlsx", pd.DataFrame({"x": x, "y": y})):
        with pytest.raises(ds.DataError, match="'3,5' is not a number"):
            ds.fit("y ~ x", table)


def test_files_saved_in_different_ways_are_not_mixed(write):
    with pytest.raises(ds.DataError, match="differ in format"):
        ds.fit("y ~ x", [write("x,y\n1.125,1\n2.125,2\n", "a.csv"), write("x;y\n4,5;4\n5,5;5\n", "b.csv")])


@pytest.mark.parametrize("pattern", [None, "%Y-%m-%d %H:%M:%S%z"])
def test_the_calendar_is_the_local_one(tmp_path, pattern):
    table = pd.DataFrame(
        {"d": pd.date_range("2024-01-01", periods=21, tz="Asia/Tokyo"), "y": [9.0, 0, 0, 0, 0, 0, 0] * 3}
    )
    table.to_csv(tmp_path / "days.csv", index=False)
    for source in (table, ds.read(tmp_path / "days.csv", date_format=pattern)):
        fit = ds.fit("y ~ C(weekday(d))", source)
        assert_close([fit.intercept, *fit.predict(table)], [9, *table.y], 0, 1e-12)
        assert np.isnan(fit.predict(pd.DataFrame({"d": [np.nan]}))).all()
    assert_close(ds.fit("d ~ 1", tmp_path / "days.csv").intercept, 19733 - 9 / 24)


def test_codes_that_differ_as_text_stay_apart(write):
    rows = "x,y\n1.1,1\n1.10,5\n1.2,3\n1.1,2\n"
    assert ds.fit("y ~ C(x)", write(rows)).names == ["C(x)[T.1.10]", "C(x)[T.1.2]"]
    assert ds.fit("y ~ C(x)", write("x,y\n4,1\n4.0,2\n10,3\n6,1\n")).names == ["C(x)[T.6]", "C(x)[T.10]"]


def test_a_model_remembers_the_codes_for_missing(write, tmp_path):
    path = write(TEXT.replace("100.3", "-200"))
    ds.fit(FLATS_FORMULA, ds.read(path, missing=[-200])).save(tmp_path / "model.json")
    assert np.isnan(ds.load(tmp_path / "model.json").predict(path)).nonzero()[0].tolist() == [4]


def test_sparse_pandas_columns(survey):
    table = pd.get_dummies(survey.g, sparse=True).assign(y=survey.y)
    assert_close(ds.fit("y ~ b + c", table).coef, ds.fit("y ~ g", survey).coef)


PIECES = [*',;\t"\n\r #-.?0', "\x00", "é", "NA", "Total", "1e400", "2024-13-01", "sep=", "price", "true", "$", "9" * 30]


@settings(max_examples=400)
@given(
    st.sampled_from(list(SAME)),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 9), st.sampled_from(PIECES)), max_size=4),
)
def test_damaged_files_raise_only_our_errors(tmp_path_factory, name, edits):
    data = SAME[name] if name == "gzip" else SAME[name][:400].rpartition("\n")[0].encode()
    for start, length, piece in edits:
        data = data[:start] + piece.encode() + data[start + length :]
    (path := tmp_path_factory.getbasetemp() / "damaged.csv").write_bytes(data)
    try:
        fit = ds.fit("price ~ .", path)
    except ds.DownslopeError as error:
        assert str(error)
    else:
        assert fit.evaluate(path).n == fit.n
        assert str(fit)


def test_a_cell_that_starts_with_a_hash_is_no_comment(write):
    with pytest.raises(ds.DataError, match="line 3: the row has 4 cells"):
        ds.fit("y ~ x", write("order,x,y\n#1,1,2\n#2,1,000,5\n#3,3,7\n#4,4,8\n"))


@pytest.mark.parametrize(
    ("fitted", "options", "new", "expected"),
    [
        ("x;y\n1,5;1,5\n2.000;2.000\n3;3\n", {}, "id;x\na;1.500\n", 1500),
        ("x\ty\n1,5\t1,5\n2\t2\n3\t3\n", {}, "x\n1.500\n", "decimal="),
        ("x\ty\n1,5\t1,5\n2\t2\n3\t3\n", {"decimal": ","}, "x,z\n1.500,2.5\n", 1.5),
        ("x\ty\n1,5\t1,5\n2\t2\n3\t3\n", {"decimal": ","}, "id\tx\na\t1.5\n", 1.5),
        ("x\ty\n1,5\t1,5\n2\t2\n3\t3\n", {"decimal": ","}, "id,x\na,1.500\n", "decimal="),
        ("x;y\n1.125;1.125\n2.250;2.250\n3;3\n", {"decimal": "."}, "id;x\na;1.500\n", 1.5),
        ("x~y\n1~1\n2~2\n4~4\n", {"separator": "~"}, "id~x\na~7\n", 7),
        ("x~y\n1~1\n2~2\n4~4\n", {"separator": "~"}, "id,x\na,7\n", 7),
        ("x,y\n01/01/1970,0\n02/01/1970,1\n04/01/1970,3\n", {"date_format": "%d/%m/%Y"}, "x\n01/02/1970\n", 31),
        ("x,y\n01/01/1970,0\n02/01/1970,1\n04/01/1970,3\n", {"date_format": "%d/%m/%Y"}, "x\n1970-02-01\n", 31),
        ("x,y\n01/01/1970,0\n02/01/1970,1\n14/01/1970,13\n", {}, "id,x\na,01/02/1970\n", 31),
        ("x,y\n01/01/1970,0\n02/01/1970,1\n14/01/1970,13\n", {}, "id,x\na,01/20/1970\n", 19),
        ("x,y\n01/01/1970,0\n02/01/1970,1\n", {"date_format": "%d/%m/%Y"}, "x\n01/02/1970\n01/13/1970\n", "line 3"),
        ("x,y\n19700101,0\n19700102,1\n19700104,3\n", {"date_format": "%Y%m%d"}, "id,x\na,19700201\n", 31),
        ("x,y\né,1\né,1\nb,2\n", {"encoding": "cp1252"}, "x\né\n", 1),
        ("x,y\né,1\né,1\nb,2\n", {"encoding": "utf-16"}, "x\né\n", 1),
    ],
)
def test_a_model_remembers_how_its_file_was_read(fitted, options, new, expected, write, tmp_path):
    encoding = options.get("encoding", "utf-8")
    ds.fit("y ~ x", ds.read(write(fitted.encode(encoding)), **options)).save(tmp_path / "model.json")
    model, path = ds.load(tmp_path / "model.json"), write(new.encode(encoding), "new.csv")
    if isinstance(expected, str):
        with pytest.raises(ds.DataError, match=expected):
            model.predict(path)
    else:
        assert_close(model.predict(path), [expected], 1e-9)


def test_a_remembered_encoding_is_named_and_can_be_overruled(write):
    fit = ds.fit("y ~ x", ds.read(write("x,y\né,1\né,1\nb,2\n".encode("cp1252")), encoding="cp1252"))
    with pytest.raises(ds.DataError, match="encoding='cp1252', as in the fit"):
        fit.predict(path := write("x\né\n", "new.csv"))
    assert_close(fit.predict(ds.read(path, encoding="utf-8")), [1])


def test_a_level_that_looks_missing_stays_a_level(write):
    fit = ds.fit("y ~ region", {"region": ["NA", "NA", "EU", "EU"], "y": [1, 3, 7, 9]})
    assert_close(fit.predict(write("id,region\n1,NA\n2,\n3,n/a\n")), [2, np.nan, np.nan])


def test_seasons_are_not_taken_for_months(write):
    path = write("season,y\n" + "".join(f"{year}-{(year + 1) % 100:02},{year % 3}\n" for year in range(2003, 2011)))
    with pytest.raises(ds.DataError, match=r"month or a season.*C\(season\)"):
        ds.fit("y ~ season", path)
    assert ds.fit("y ~ season", ds.read(path, date_format="%Y-%m")).names == ["season"]


def test_a_model_remembers_its_sheet(tmp_path):
    for name, titles in {"both": ["old", "new"], "other": ["Sheet1"]}.items():
        with xlsxwriter.Workbook(tmp_path / f"{name}.xlsx") as book:
            for k, title in enumerate(titles):
                sheet = book.add_worksheet(title)
                (
                    sheet.write_column("A1", ["x", 1 + k, 2 + k, 4 + k]),
                    sheet.write_column("B1", ["y", 1 + k, 2 + k, 4 + k]),
                )
    fit = ds.fit("y ~ x", ds.read(tmp_path / "both.xlsx", sheet="new"))
    assert_close([fit.predict(tmp_path / "both.xlsx"), fit.predict(tmp_path / "other.xlsx")], [[2, 3, 5], [1, 2, 4]])


@pytest.mark.parametrize("from_1904", [False, True])
@pytest.mark.parametrize(("style", "unit"), [("h:mm", 1 / 24), ("mm:ss", 1 / 1440), ("[h]:mm", 2), ("[h]:mm", 400)])
def test_durations_and_times_of_day_count_days(tmp_path, style, unit, from_1904):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"date_1904": from_1904}) as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "Laps")
        sheet.write_row("B2", ["took", "y", "day"])
        sheet.write_column("B3", [k * unit for k in range(1, 20)], book.add_format({"num_format": style}))
        sheet.write_column("C3", range(1, 20))
        sheet.write_column("D3", range(401, 420), book.add_format({"num_format": "yyyy-mm-dd"}))
    assert_close(parameters(ds.fit("y ~ took", tmp_path / "t.xlsx")), [0, 1 / unit], 1e-9, 1e-9)
    assert ds.fit("year(day) ~ 1", tmp_path / "t.xlsx").intercept == (1905 if from_1904 else 1901)


@pytest.mark.parametrize("error", ["#SPILL!", "#CALC!", "#DIV/0!"])
def test_error_cells_are_missing(error, tmp_path, write):
    pl.read_csv(FLATS).write_excel(tmp_path / "clean.xlsx")
    with zipfile.ZipFile(tmp_path / "clean.xlsx") as clean, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as book:
        for part in clean.namelist():
            book.writestr(part, clean.read(part).replace(b"><v>100.3<", f' t="e"><v>{error}<'.encode()))
    for path in (tmp_path / "t.xlsx", write(TEXT.replace("100.3", error))):
        assert_close(parameters(ds.fit(FLATS_FORMULA, path)), ONE_MISSING, 1e-9)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_hive_folders_are_columns(survey, suffix, tmp_path, shell):
    root = tmp_path / "run=7"
    for (g, k), part in survey.assign(g=survey.g + "/é").groupby(["g", "k"]):
        (folder := root / f"g={urllib.parse.quote(g, safe='')}" / f"k={k}").mkdir(parents=True)
        getattr(part[["x", "y"]], f"to_{suffix}")(folder / f"part.{suffix}", index=False)
    (root / "_SUCCESS").touch()
    fit = ds.fit("y ~ .", root / "**" / "*")
    assert fit.names == ["x", "g[T.b/é]", "g[T.c/é]", "k"]
    assert_close(fit.coef, ds.fit("y ~ x + g + k", survey).coef)
    fit.save(tmp_path / "model.json")
    assert shell("predict", "model.json", folder / f"part.{suffix}").splitlines()[1].split(",")[2:4] == ["c/é", "10"]
    getattr(survey[["x", "y"]], f"to_{suffix}")(root / f"stray.{suffix}", index=False)
    with pytest.raises(ds.DataError, match="stray.* in no folder named g="):
        ds.fit("y ~ .", root / "**" / "*")


@pytest.mark.parametrize("odd", [" 7,5 ", "1.007,5", "NA", "-9,9"])
def test_one_odd_cell_far_down_a_long_file_of_commas_and_repeated_dates(odd, tmp_path):
    rng, n = np.random.default_rng(0), 9000
    x, y, day = rng.integers(0, 999, n) / 8, rng.normal(size=n).round(4), rng.integers(13, 29, n)
    lines = [f"{a};{b}".replace(".", ",") + f";{d}.01.2024;{d % 3}" for a, b, d in zip(x, y, day)]
    lines[-5] = f"{odd};{lines[-5].partition(';')[2]}"
    x[-5] = {" 7,5 ": 7.5, "1.007,5": 1007.5}.get(odd, np.nan)
    (path := tmp_path / "t.csv").write_text("\n".join(["x;y;day;k", *lines]))
    fit = ds.fit("y ~ x + day + C(k)", ds.read(path, missing=[odd] * (odd == "-9,9")))
    assert_close(fit.coef, ds.fit("y ~ x + day + C(k)", {"x": x, "y": y, "day": day, "k": day % 3}).coef, 1e-8)


def test_a_long_file_with_a_space_after_each_comma(tmp_path):
    rng, n = np.random.default_rng(0), 9000
    table = {"y": rng.normal(size=n), "g": rng.choice(["a", "b"], n), "x": rng.normal(size=n)}
    lines = [", ".join(map(str, row)) for row in zip(*table.values())]
    (path := tmp_path / "t.csv").write_text("\n".join(["y, g, x", *lines, "1, a, NA", '2, "b", ']))
    assert_close(ds.fit("y ~ g + x", path).coef, ds.fit("y ~ g + x", table).coef)


@pytest.mark.parametrize("mark", ["NA", "?", ".", "#N/A"])
def test_a_row_of_marks_is_dropped_and_a_blank_one_is_skipped(mark, write, chunks):
    x, y = np.random.default_rng(0).normal(size=(2, 60)).round(4)
    lines = [f"{a},{b}" for a, b in zip(x, y)]
    lines[1], lines[20], lines[21], lines[59] = f"{mark},{mark}", f"{mark},", ",", f"{mark},{mark}"
    fit, used = ds.fit("y ~ x", write("\n".join(["x,y", *lines]))), np.delete(np.arange(60), [1, 20, 21, 59])
    assert (fit.n, fit.n_dropped, "1 blank row" in str(fit)) == (56, 3, True)
    assert_close(parameters(fit), np.polyfit(x[used], y[used], 1)[::-1])


@pytest.mark.parametrize("group", [7, 400, 1001, 2500, 10_000])
def test_parquet_in_row_groups_of_any_length(group, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.table.BATCH_ROWS", 1000)
    x, y = np.random.default_rng(0).normal(size=(2, 5003))
    pl.DataFrame({"x": x, "y": y}).write_parquet(path := tmp_path / "t.parquet", row_group_size=group)
    fit, (slope, level) = ds.fit("y ~ x", path), np.polyfit(x, y, 1)
    assert_close(parameters(fit), [level, slope])
    assert_close(fit.predict(path), level + slope * x)


@pytest.mark.parametrize("scale", [1, 500])
@pytest.mark.parametrize("odd", ["later", True, datetime.date(2024, 5, 1)])
def test_an_odd_cell_among_durations_spoils_only_its_column(odd, scale, tmp_path):
    days, y = np.arange(1, 21) / 8 * scale, np.random.default_rng(0).normal(size=20)
    with xlsxwriter.Workbook(path := tmp_path / "t.xlsx", {"default_date_format": "yyyy-mm-dd"}) as book:
        sheet, hours = book.add_worksheet(), book.add_format({"num_format": "[h]:mm"})
        sheet.write_row(0, 2, ["y", "spent", "waited", "born"])
        sheet.write_column(1, 2, y.tolist())
        sheet.write_column(1, 3, days.tolist(), hours)
        sheet.write_column(1, 4, days.tolist(), hours)
        sheet.write_column(1, 5, [datetime.date(1930 + k, 1, 1) for k in range(20)])
        sheet.write(7, 4, odd)
    assert_close(parameters(ds.fit("y ~ spent", path)), np.polyfit(days, y, 1)[::-1])
    assert_close(parameters(ds.fit("y ~ I(year(born) - 1930)", path)), np.polyfit(np.arange(20), y, 1)[::-1])
    with pytest.raises(ds.DataError, match="line 8.*'waited'"):
        ds.fit("y ~ waited", path)


@pytest.mark.parametrize("titles", [0, 2])
def test_a_workbook_tells_numbers_from_what_looks_like_them(titles, tmp_path):
    rng = np.random.default_rng(0)
    tiny, y = rng.normal(size=30) * 1e-12, rng.normal(size=30)
    columns = {
        "tiny": tiny.tolist(),
        "empty": [None] * 30,
        "gappy": ["NA", *(1.125 + np.arange(29)).tolist()],
        "code": ["007", "07", 7] * 10,
        "flag": [True, False] * 15,
        "y": y.tolist(),
    }
    with xlsxwriter.Workbook(path := tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["A title"] * titles)
        for position, (name, cells) in enumerate(columns.items()):
            sheet.write_column(titles, position, [name, *cells])
    design = np.column_stack([np.ones(30), tiny * 1e12, 0.125 + np.arange(30), columns["flag"]])[1:]
    expected = np.linalg.lstsq(design, y[1:])[0] * [1, 1e12, 1, 1]
    assert_close(parameters(ds.fit("y ~ tiny + gappy + flag", path)) / expected, np.ones(4))
    assert len(ds.fit("y ~ lower(code)", path).names) == 2
    shown = subprocess.run([sys.executable, "-m", "downslope", "columns", path], capture_output=True, check=True)
    assert not shown.stderr
