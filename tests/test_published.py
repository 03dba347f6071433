"""Files in the forms of published ones. Each gives the right fit, at once or by doing what its message says."""

import ast
import datetime
import gzip
import json
import re
import shlex
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from oracles import FIXTURES, assert_close

import downslope as ds

FOLDER = FIXTURES / "published"
X, Y = [1, 2, 3, 5, 8, 9], [2.5, 3.0, 5.5, 6.0, 9.5, 12.0]


def followed(formula, path, names=None):
    """The fit after giving every option that each message offers, and the messages."""
    options, messages = {}, []
    for _ in range(4):
        try:
            return ds.fit(formula, ds.read(path, **options)), " ".join(messages)
        except ds.DownslopeError as error:
            messages.append(message := str(error))
        offered = re.findall(r"\b(header|names|skip|rows|missing)=(False|\d+|\[.*?\])", message)
        options |= {name: names if value == "[...]" else ast.literal_eval(value) for name, value in offered}
        if written := re.search(r"backticks\. Write '(.*)'", message):
            formula = written[1]
        assert offered or written, message
    raise AssertionError(messages)


def assert_line(fit, x, y):
    assert fit.n == len(x)
    assert_close([*fit.coef, fit.intercept], np.polyfit(x, y, 1), 1e-9)


YEARS, TMAX = range(2001, 2006), [7.1, 7.9, 6.8, 8.4, 8.8]
UNITS = [line.split(",") for line in (FOLDER / "units.csv").read_text().splitlines()[1:]]
PUBLISHED = {
    "two_tables.csv": ("SMB ~ `Mkt-RF`", "second table", [1, -2, 3, 0.5, -1, 2], [0.6, -0.9, 1.4, 0.3, -0.6, 1.1]),
    "stacked_header.xlsx": ("Ratio ~ Date", "stacked", range(2001, 2007), [10, 13.1, 14.2, 17.3, 18.4, 21.5]),
    "no_header.csv": ("y ~ x", "no header", range(1, 7), [3.1, 4.9, 7.2, 8.8, 11.1, 13], ["x", "y"]),
    "no_header_question.csv": (
        "y ~ x",
        "no header",
        np.arange(1.5, 9),
        [3.1, 4.9, 7.2, 8.8, 11.1, 13, 15.2, 16.8],
        [*"xzy"],
    ),
    "comment_header.txt": (
        "average ~ date",
        "no header",
        [2001.04, 2001.12, 2001.21, 2001.29],
        [371.2, 371.9, 372.5, 373.4],
        ["year", "month", "date", "average"],
    ),
    "units_row.csv": ("volts ~ time", "row of units", range(4), [0.1, 2.1, 3.9, 6.2]),
    "units_row_spaces.txt": ("tmax ~ yyyy", "row of units", YEARS, TMAX),
    "survey_three_headers.csv": ("Q2 ~ Q1", "stacked", [21, 34, 45, 29, 52], [5, 3, 2.5, 4, 1]),
    "trailing_word.txt": ("tmax ~ yyyy", "", YEARS, TMAX),
    "spaces_and_tab.data": ("mpg ~ hp", "", [110, 70, 180, 140], [21, 30.5, 15, 18.5]),
    "units.csv": ("price ~ change", "", [float(row[1][:-1]) / 100 for row in UNITS], [float(row[2]) for row in UNITS]),
    "units_few_rows.csv": ("price ~ engine", "", [1200, 1500, 1000, 1800, 1400], [4.5, 6.1, 3.2, 8, 5.2]),
    "course.dta": ("wage ~ educ", "", [8, 10, 14, 12, 17], [3.1, 4.5, 6.2, 5, 8.8]),
    "hyphen_response.csv": ("J-D ~ Year", "backticks", range(2001, 2005), [0.5, 0.6, 0.58, 0.7]),
    "year_names.csv": ("2015 ~ 1960", "backticks", [10, 20, 35, 50], [25, 47, 90, 118]),
}


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir()))
def test_each_file_by_its_message(name):
    formula, cause, x, y, *names = PUBLISHED[name]
    fit, messages = followed(formula, FOLDER / name, *names)
    assert_line(fit, x, y)
    assert cause in messages
    assert bool(cause) == bool(messages)
    assert "missing=" not in messages


@pytest.mark.parametrize("name", ["two_tables.csv", "stacked_header.xlsx", "survey_three_headers.csv", "no_header.csv"])
def test_the_shell_says_which_flags(name, shell):
    formula, _, x, y, *names = PUBLISHED[name]
    hint = shell("fit", FOLDER / name, formula, status=2).partition("(Here,")[2].removesuffix(".)\n")
    flags = shlex.split(" ".join(re.findall(r"--no-header|--\w+ \S+", hint))) + [
        "--names",
        *map(",".join, names),
    ] * len(names)
    found = json.loads(shell("fit", FOLDER / name, formula, "--json", *flags))
    assert_close([term["estimate"] for term in found["terms"]], np.polyfit(x, y, 1)[::-1], 1e-9)


def rows_of(separator=",", x=X, y=Y):
    return [separator.join([f"r{k}", str(a), str(b)]) for k, (a, b) in enumerate(zip(x, y))]


def with_lines(*parts):
    return "\n".join(line for part in parts for line in ([part] if isinstance(part, str) else part)) + "\n"


HEAD, ROWS, OTHERS = "id,x,y", rows_of(), rows_of(",", [7, 1, 4], [-50, 80, 3])
FORMS = {
    "units": (with_lines(HEAD, ",m,m", ROWS), "row of units"),
    "units that start with digits": (with_lines(HEAD, "name,1/s,kg", ROWS), "row of units"),
    "units after a blank line": (with_lines("A title", HEAD, "", ",(cm),[%]", ROWS), "row of units"),
    "a header with line breaks under it": (with_lines(HEAD, 'who,"how\nfar",how long', ROWS), "second header"),
    "a rule under the header": (with_lines("id x y", "-- --- ---", rows_of(" ")), "second header"),
    "a second table": (with_lines(HEAD, ROWS, "", HEAD, OTHERS), "second table"),
    "a second table of other columns": (
        with_lines(HEAD, ROWS, "", "a,b,c,d", [f"{row},1" for row in OTHERS]),
        "second table",
    ),
    "a second table at once": (with_lines(HEAD, ROWS, "id,low,high", OTHERS), "second table"),
    "a second table in spaces": (
        with_lines("id x y", rows_of(" "), "", "Annual figures", "id x y", "a 1 2"),
        "second table",
    ),
    "a repeated header": (with_lines(HEAD, ROWS[:2], HEAD, ROWS[2:4], HEAD, ROWS[4:]), "repeated"),
    "a note below": (with_lines("x,y", [row[3:] for row in ROWS], "", "Source: the office"), "note below"),
    "a note with commas": (with_lines(HEAD, ROWS, "Made by us, for you, in May, at home"), "note below"),
    "a note in spaces": (with_lines("id x y", rows_of(" "), "All rights are reserved"), "note below"),
    "a heading between rows": (
        with_lines("x,y", [r[3:] for r in ROWS[:3]], "Europe", [r[3:] for r in ROWS[3:]]),
        "heading",
    ),
    "a total": (with_lines(HEAD, ROWS, f"Total,{sum(X)},{sum(Y)}"), "totals row"),
    "a total in a column in use": (with_lines("x,y", [row[3:] for row in ROWS], f"Total,{sum(Y)}"), "totals row"),
    "remarks": (with_lines(HEAD, ROWS[:3], f"{ROWS[3]},checked twice, by hand", ROWS[4:]), "remark"),
    "remarks in spaces": (with_lines("id x y", [f"{row}  # a b" for row in rows_of(" ")]), ""),
    "words in the last column": (
        with_lines("x y name", [f"{a} {b} old{' van' * (a == 5)}" for a, b in zip(X, Y)]),
        "last column",
    ),
    "a name with a space": (with_lines("Run no  x  y", rows_of("  ")), "names=['Run no', 'x', 'y']"),
    "a name with a space, between single spaces": (with_lines("Run no x y", rows_of(" ")), "names=[...]"),
    "a unit in a name": (with_lines("id [a b] x y", rows_of(" ")), ""),
    "a unit in a name, and remarks": (with_lines("id (no)  x  y", [f"{row}  ok" for row in rows_of("  ")]), ""),
    "a column in brackets": (with_lines("x (SE) y id", [f"{a} (0.1) {b} r" for a, b in zip(X, Y)]), ""),
    "R's row names": (with_lines('"x" "y" "g"', [f'"{k + 1}" {X[k]} {Y[k]} "a"' for k in range(6)]), ""),
    "USGS formats": (with_lines("# USGS", "id\tx\ty", "5s\t14n\t14n", rows_of("\t")), "second header"),
    "a title that starts like a value": (
        with_lines("|1x3 Cross validator", [f"{a}, {b}, r" for a, b in zip(X, Y)]),
        "title",
        ["x", "y", "id"],
    ),
    "results below": (with_lines("x,y", [row[3:] for row in ROWS], "", "slope,1.98", "intercept,0.1"), "note below"),
    "spaces, then a tab": (with_lines([f'{a}   {b}\t"old van"' for a, b in zip(X, Y)]), "no header", ["x", "y", "id"]),
    "a repeated header, and notes": (
        with_lines(HEAD, ROWS[:3], HEAD, ROWS[3:], HEAD, "", "To get degrees,divide,by,100", "As in,it is,so"),
        "repeated",
    ),
    "runs of tabs": (
        with_lines("id\t\tx\ty", [row.replace("\t", "\t\t", k % 2) for k, row in enumerate(rows_of("\t"))]),
        "",
    ),
    "spaces and tabs": (with_lines(" id\t x  y ", [f"\t{row} \t" for row in rows_of(" \t ")]), ""),
    "two marks for missing": (with_lines(HEAD, ROWS[:3], "a,none,none", "b,4,unknown", ROWS[3:]), "missing="),
    "no header": (with_lines(ROWS), "no header"),
    "no header under a title": (with_lines("Readings of May", "# by hand", rows_of(";")), "no header"),
    "no header, in spaces": (with_lines(rows_of("  ")), "no header"),
    "no header and a gap at first": (with_lines("a,?,?", ROWS), "no header"),
    "a vast cell": (with_lines(HEAD, '"' + "long, long\n" * 60_000 + '"' + ROWS[0][2:], ROWS[1:], "# the end"), ""),
}


@pytest.mark.parametrize("small_chunks", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_other_forms(form, small_chunks, tmp_path, monkeypatch):
    if small_chunks:
        monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 20)
        monkeypatch.setattr("downslope.tables.files.text.SAMPLE_BYTES", 20)
    (tmp_path / "t.txt").write_text(FORMS[form][0])
    fit, messages = followed("y ~ x", tmp_path / "t.txt", *FORMS[form][2:] or [["id", "x", "y"]])
    assert_line(fit, X, Y)
    assert FORMS[form][1] in messages
    assert ("missing=" in messages) == (FORMS[form][1] == "missing=")


@pytest.mark.parametrize(
    "form", ["units", "a second table", "a repeated header", "a total", "no header", "a note below"]
)
def test_the_same_in_a_workbook(form, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"strings_to_numbers": True}) as book:
        sheet = book.add_worksheet()
        for number, line in enumerate(FORMS[form][0].splitlines(), 1):
            sheet.write_row(number, 0, line.split(","))
    fit, messages = followed("y ~ x", tmp_path / "t.xlsx", ["id", "x", "y"])
    assert_line(fit, X, Y)
    assert FORMS[form][1] in messages


def test_a_second_table_far_down(tmp_path):
    x = np.arange(400_000) % 977
    lines = [
        "# made today",
        "1990,2020",
        *(f"{a},{2 * a + 1}" for a in x),
        "",
        "Yearly",
        "1990,2020",
        "5,900",
        "7,-900",
    ]
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(with_lines(lines).encode(), 1))
    fit, messages = followed("2020 ~ 1990", tmp_path / "t.csv.gz")
    assert [fit.n, *fit.coef, fit.intercept] == pytest.approx([400_000, 2, 1])
    assert "second table" in messages
    assert ds.fit("`2020` ~ `1990`", ds.read(tmp_path / "t.csv.gz", header=400_005)).coef == pytest.approx([-900])


def test_a_second_header_of_numbers(tmp_path):
    (tmp_path / "t.csv").write_text(with_lines("id,1960,2015", ROWS, "", "id,1960,2015", OTHERS))
    assert_line(followed("2015 ~ 1960", tmp_path / "t.csv")[0], X, Y)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (with_lines(HEAD, ROWS, "a,7.1*,3", ROWS), "'7.1\\*' is not a number. Correct the cell"),
        (with_lines(HEAD, "a,<0.5,3", ROWS), "'<0.5' is not a number. Correct the cell"),
        (with_lines(HEAD, ROWS, "a,1,256,133"), "4 cells"),
        (with_lines("x,y,town", "1,2,Ayr", "2,5,Ayr", "3,256,133,Ely", "4,5,Ely"), "4 cells"),
        (with_lines("id x y", rows_of(" "), "New York 4 5", rows_of(" ")), "4 cells"),
    ],
)
def test_no_option_is_offered_that_would_lose_or_move_a_value(text, cause, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ds.DataError, match=cause) as caught:
        ds.fit("y ~ x", tmp_path / "t.csv")
    assert not re.search(r"\w=", str(caught.value))
    with pytest.raises(ds.DataError, match=cause):
        ds.fit("y ~ x", ds.read(tmp_path / "t.csv", names=[*re.split("[ ,]", text.partition("\n")[0]), "remarks"]))


def offered(path, formula="y ~ x"):
    """Each option in the message, where it gives a choice."""
    with pytest.raises(ds.DataError) as caught:
        ds.fit(formula, path)
    found = re.findall(r"\b(names|skip|rows|missing)=(\d+|\[.*?\])", str(caught.value))
    return [ds.read(path, **{name: ast.literal_eval(value)}) for name, value in found]


@pytest.mark.parametrize(
    ("head", "row"),
    [("x,y", "{},{},{}"), ("x  y", "{}  {}  {}"), ("x y g", "{} {} {} ok"), ('"x","y"', '"{}","{}","{}"')],
)
@pytest.mark.parametrize("first", [0, 1])
def test_a_header_that_lacks_a_name(head, row, first, tmp_path):
    numbers = range(first, first + 6)
    (tmp_path / "t.txt").write_text(with_lines(head, map(row.format, numbers, X, Y)))
    as_row_names, as_data = offered(tmp_path / "t.txt")
    assert_line(ds.fit("y ~ x", as_row_names), X, Y)
    assert_line(ds.fit("y ~ x", as_data), numbers, X)


def test_units_in_names_between_spaces(tmp_path):
    (tmp_path / "t.txt").write_text(with_lines("id   Time (s)   Temp (deg C)", rows_of("  ")))
    assert_line(ds.fit("`Temp (deg C)` ~ `Time (s)`", tmp_path / "t.txt"), X, Y)
    with pytest.raises(ds.DownslopeError, match=re.escape("`Time (s)`")):
        ds.fit("Time ~ 1", tmp_path / "t.txt")


@pytest.mark.parametrize(
    ("head", "row", "odd"),
    [
        ("x  y     z   note", "{}  {:<4}  50  ok", "4  {:<4}  60  probe failed"),
        ("x  y     z", "{}  {:<4}  50", "4  {:<4}  60  failed"),
        ("x y z note", "{} {} 50 ok", "4 {} 60 probe failed"),
    ],
)
def test_a_blank_cell_between_spaces(head, row, odd, tmp_path):
    rows, path = list(map(row.format, X, Y)), tmp_path / "t.txt"
    path.write_text(with_lines(head, rows[:2], odd.format(""), rows[2:]))
    with pytest.raises(ds.DataError, match="line 4: a cell seems to be blank before '60'.*NA"):
        ds.fit("y ~ x", path)
    path.write_text(with_lines(head, rows[:2], odd.format("NA").replace("probe failed", "failed"), rows[2:]))
    assert_line(ds.fit("y ~ x", path), X, Y)
    path.write_text(with_lines(head, rows[0], rows[1].replace("50", "Ice"), rows[2:]))
    assert_line(ds.fit("y ~ x", path), X, Y)


SUMMARIES = {
    **dict.fromkeys(["Mean", "mean"], np.mean),
    **dict.fromkeys(["n", "N", "Count"], len),
    **{"SD": lambda v: np.std(v, ddof=1), "Median": np.median, "Min": min, "Max": max, "Total": sum},
    **{"Range": np.ptp, "Odd one": lambda v: v[0] / 7},
}


@pytest.mark.parametrize("gap", [[""], []])
@pytest.mark.parametrize(
    "block",
    [
        "Mean,SD,n",
        "Mean,Min,Max",
        "Median,N,Mean",
        "Min,Max,Count",
        "Min,Max",
        "Range,SD,Total",
        "Median",
        "Count",
        "Mean,Odd one",
    ],
)
def test_a_block_of_summary_rows(block, gap, tmp_path):
    rows = [f"{name},{SUMMARIES[name](X):.4g},{SUMMARIES[name](Y):.4g}" for name in block.split(",")]
    (tmp_path / "t.csv").write_text(with_lines(HEAD, ROWS, [""] if "Odd" in block else gap, rows))
    fit, messages = followed("y ~ x", tmp_path / "t.csv")
    assert_line(fit, X, Y)
    assert ("rows=6" in messages) == (len(rows) > 1)
    with pytest.raises(ds.DataError, match="totals row"):
        ds.fit("y ~ x", pd.read_csv(tmp_path / "t.csv"))


def test_the_count_under_a_long_table():
    x = np.arange(30_000) % 7
    with pytest.raises(ds.DataError, match="labelled 'N'"):
        ds.fit("y ~ x", {"id": ["a"] * len(x) + ["N"], "x": [*x, len(x)], "y": [*x, len(x)]})


@pytest.mark.parametrize("last", [["Max,9,12"], ["Max,10,13.5"], ["Min,1,2", "Max,9,12"], ["Min,4,4", "Max,7,3"]])
def test_people_called_max_and_min(last, tmp_path):
    (tmp_path / "t.csv").write_text(with_lines(HEAD, ROWS, last))
    assert ds.fit("y ~ x", tmp_path / "t.csv").n == 6 + len(last)
    x, y = np.array([row.split(",")[1:] for row in ROWS + last], float).T
    (tmp_path / "t.csv").write_text(with_lines(HEAD, ROWS, last, f"Total,{x.sum()},{y.sum()}"))
    assert_line(followed("y ~ x", tmp_path / "t.csv")[0], x, y)


@pytest.mark.parametrize("labels", [["Subtotal"] * 2, ["North total", "South total"]])
def test_every_subtotal_is_left_out(labels, tmp_path):
    first, second = (f"{label},{sum(X[k : k + 3])},{sum(Y[k : k + 3])}" for label, k in zip(labels, (0, 3)))
    (tmp_path / "t.csv").write_text(with_lines(HEAD, ROWS[:3], first, "", ROWS[3:], second))
    assert_line(followed("y ~ x", tmp_path / "t.csv")[0], X, Y)


@pytest.mark.parametrize("separator", ", ")
def test_a_header_that_comes_again_after_blank_lines(separator, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 200)
    head, rows = HEAD.replace(",", separator), rows_of(separator)
    (tmp_path / "t.txt").write_text(with_lines(*[head, rows, ""] * 40))
    whole, first = offered(tmp_path / "t.txt")
    assert_line(ds.fit("y ~ x", whole), X * 40, Y * 40)
    assert_line(ds.fit("y ~ x", first), X, Y)


def test_several_files(tmp_path):
    for name, rows in (("a", ROWS[:3]), ("b", ROWS[3:])):
        (tmp_path / f"{name}.csv").write_text(with_lines(HEAD, ",m,kg", rows))
    assert_line(followed("y ~ x", tmp_path / "*.csv")[0], X, Y)
    assert_line(ds.fit("y ~ x", ds.read(tmp_path / "*.csv", skip=[2], rows=4)), X[:4], Y[:4])
    (tmp_path / "b.csv").write_text(with_lines(HEAD, ROWS[3:]))
    with pytest.raises(ds.DataError, match=r"a.csv, line 2.*units.*correct this one\.$"):
        ds.fit("y ~ x", tmp_path / "*.csv")


@given(
    st.integers(0, 3),
    st.sets(st.integers(0, 11), max_size=4),
    st.integers(3, 14),
    st.sampled_from(",;\t "),
    st.sampled_from([None, "number", False]),
)
def test_the_options_against_a_plain_loop(tmp_path_factory, titles, skipped, most, separator, header):
    x, y = np.arange(12.0), np.arange(12.0) ** 2
    head = [] if header is False else [separator.join("pqr")]
    lines = [*["Title"] * titles, *head, *rows_of(separator, x, y)]
    first = titles + len(head) + 1
    lines = ['junk " of , all ; kinds' if number - first in skipped else line for number, line in enumerate(lines, 1)]
    (path := tmp_path_factory.mktemp("t") / "t.txt").write_text(with_lines(lines))
    options = {"header": first - 1 if header else header, "skip": [first + k for k in skipped], "rows": most}
    kept = [k for k in range(12) if k not in skipped][:most]
    assert_line(ds.fit("y ~ x", ds.read(path, names=["id", "x", "y"], **options)), x[kept], y[kept])


def test_a_model_remembers_no_line_numbers(tmp_path, shell):
    (tmp_path / "t.csv").write_text(with_lines(HEAD, ",m,kg", ROWS))
    (tmp_path / "new.csv").write_text(with_lines(HEAD, ROWS))
    shell("fit", "t.csv", "y ~ x", "--skip", "2-3", "--rows", "4", "--header", "1", "--save", "m.json")
    assert_line(ds.load(tmp_path / "m.json"), X[1:5], Y[1:5])
    assert len(shell("predict", "m.json", "new.csv").splitlines()) == 7
    assert shell("predict", "m.json", "t.csv", "--skip=2", "--names", "a,x,b").startswith("a,x,b,prediction\nr0,1,2.5,")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"header": 0}, "counted from 1"),
        ({"header": True}, "counted from 1"),
        ({"header": 99}, "no header on line 99"),
        ({"header": False, "names": [*"ixy"]}, "looks like a header.*header=1"),
        ({"skip": 2}, r"such as \[2\]"),
        ({"skip": [0]}, "counted from 1"),
        ({"skip": range(1, 10**12)}, "at most 1,000,000"),
        ({"rows": 0}, "rows must be"),
        ({"names": "x,y"}, "list of texts"),
        ({"names": ["x", "y"]}, "2 names, but the rows of t.csv have 3 cells"),
        ({"names": ["n", "id", "x", "y"]}, "4 names"),
    ],
)
def test_bad_options(options, message, tmp_path):
    (tmp_path / "t.csv").write_text(with_lines(HEAD, ROWS))
    with pytest.raises(ds.DataError, match=message):
        ds.fit("y ~ x", ds.read(tmp_path / "t.csv", **options))


def test_options_of_tables_with_types(tmp_path):
    pl.DataFrame({"x": X, "y": Y}).write_parquet(tmp_path / "t.parquet")
    assert_line(ds.fit("y ~ x", ds.read(tmp_path / "t.parquet", rows=4)), X[:4], Y[:4])
    for table in (tmp_path / "t.parquet", {"x": X, "y": Y}):
        with pytest.raises(ds.DataError, match="skip cannot be used with"):
            ds.fit("y ~ x", ds.read(table, skip=[2]))


@pytest.mark.parametrize(
    ("pattern", "factor"),
    [
        ("{} kg", 1),
        ("{}km/h", 1),
        ("{} m²", 1),
        ("{}\u00a0%", 0.01),
        ("{},0%", 0.01),
        ("{}°C", 1),
        ("-{} days", -1),
        ("{}.0 m2", 1),
    ],
)
def test_a_shared_unit(pattern, factor, tmp_path):
    cells = [pattern.format(x).replace("1 days", "1 day") for x in X]
    (tmp_path / "t.csv").write_text(with_lines("x;y", [f"{x};{int(2 * y)}" for x, y in zip(cells, Y)], "NA;3"))
    fit = ds.fit("y ~ x", tmp_path / "t.csv")
    assert_line(fit, np.multiply(X, factor), np.multiply(Y, 2))
    assert "x in " in fit.notes[0]
    fit.save(tmp_path / "m.json")
    for new in ({"x": cells[2:3]}, {"x": cells[2]}, {"x": 3 * factor}):
        assert ds.load(tmp_path / "m.json").predict(new) == pytest.approx(fit.predict(tmp_path / "t.csv")[2:3])
    for new in ({"x": ["3 lb"]}, {"x": "3 lb"}):
        with pytest.raises(ds.DataError, match="fitted in|plain number"):
            fit.predict(new)


@pytest.mark.parametrize(
    "cells", [["1 kg", "2 kg", "300 g"], ["64GB", "1TB", "32GB"], ["5%", "7%", "0.09"], ["5 mW", "7 MW", "8 MW"]]
)
def test_mixed_units_are_refused(cells):
    with pytest.raises(ds.DataError, match="Mixed units") as caught:
        ds.fit("y ~ x", {"x": cells * 2, "y": Y})
    assert "missing=" not in str(caught.value)
    assert len(ds.fit("y ~ C(x)", {"x": cells * 2, "y": Y}).names) == 2


@pytest.mark.parametrize(
    "cells",
    [
        ["1st", "2nd", "3rd"],
        ["4th", "5th", "6th"],
        ["1A", "1B", "2A"],
        ["1 year", "2 year", "Monthly"],
        ["01X", "02X", "03X"],
        ["9am", "10am", "11am"],
    ],
)
def test_labels_that_start_with_digits_stay_labels(cells):
    assert len(ds.fit("y ~ x", {"x": cells * 2, "y": Y}).names) == 2


def test_units_far_down(tmp_path):
    x = np.arange(30_000) % 50
    (tmp_path / "t.csv").write_text(with_lines("x,y", [",1"] * 30_000, [f"{a} kg,{a}" for a in x]))
    assert ds.fit("y ~ x", tmp_path / "t.csv").coef == pytest.approx([1])
    (tmp_path / "t.csv").write_text(with_lines("x,y", [f"{a} kg,{a}" for a in x], "5 lb,2"))
    with pytest.raises(ds.DataError, match="line 30002.*Mixed units"):
        ds.fit("y ~ x", tmp_path / "t.csv")


@pytest.mark.parametrize("form", ["plain", "python", "gzip"])
def test_json_lines(form, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.text.CHUNK_BYTES", 150)
    records = [{"y": y, "car": {"x": x if x < 8 else float(x)}, "tags": [x]} for x, y in zip(X, Y)]
    records += [{"y": 1, "car": {"x": float("nan")} if form == "python" else None, "late": "NA"}]
    text = (
        ("\ufeff" + "\r\n\r\n".join(map(json.dumps, records)))
        if form == "python"
        else with_lines(map(json.dumps, records))
    )
    (path := tmp_path / "t.jsonl").write_bytes(gzip.compress(text.encode()) if form == "gzip" else text.encode())
    assert_line(fit := ds.fit("y ~ car.x", path), X, Y)
    assert fit.n_dropped == 1
    assert ds.fit("y ~ C(late)", path).n == 1
    assert_line(ds.fit("y ~ car.x", ds.read(path, rows=3)), X[:3], Y[:3])


@pytest.mark.parametrize("kept", [0, 1 << 20])
@pytest.mark.parametrize("last", [{"y": 9.5}, {"x": "9"}, {"id": 7}, {"id": None}, {"z": 1}, {"y": 2**53 + 1}])
def test_json_lines_that_differ_from_the_first(last, kept, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.json_lines.KEPT_BYTES", kept)
    records = [{"id": "a", "x": x, "y": x * x} for x in X]
    records[-1] |= last
    (path := tmp_path / "t.jsonl").write_text(with_lines(map(json.dumps, records)))
    assert_line(ds.fit("y ~ I(x)", path), X, [record["y"] for record in records])
    assert all(ds.fit(f"x ~ C({name})" if name != "x" else "y ~ C(x)", path).n for name in records[-1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": 1, "y": 2}\n{"x": 2, "y":\n', "line 2 is not one whole JSON object"),
        ('{\n  "x": [1, 2]\n}', "only JSON Lines"),
        ('{"x": 1, "y": 2}\n\n{"x": 2, "y": 3}\n{"x": "many", "y": 2}', "line 4, column 'x': 'many'"),
        ('{"x":' * 200_000 + "1" + "}" * 200_000, "JSON"),
    ],
    ids=range(4),
)
def test_bad_json_lines(text, message, tmp_path):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(ds.DataError, match=message):
        ds.fit("y ~ x", tmp_path / "t.json")


@pytest.mark.parametrize("kind", ["dta", "sav", "zsav"])
def test_labels_and_missing_codes(kind, tmp_path):
    table = pd.DataFrame(
        {"y": [1.0, 2, 4, 5, 7, 8, 3], "size": [3.0, 3, 1, 1, 2, 2, 9], "age": [20.0, 30, 25, 45, 31, 50, 60]}
    )
    table["day"] = [datetime.date(2024, 1, k) for k in (1, 5, 9, 2, 3, 8, 4)]
    labels = {"size": {1: "small", 2: "medium", 3: "large"}, "age": {60: "60 or more"}}
    if kind == "dta":
        table["size"] = table["size"].astype(object).replace(9.0, "a")
        labels["size"]["a"] = "refused"
        pyreadstat.write_dta(
            table, path := tmp_path / "t", variable_value_labels=labels, missing_user_values={"size": ["a"]}
        )
    else:
        labels["size"][9] = "refused"
        pyreadstat.write_sav(
            table,
            path := tmp_path / "t",
            variable_value_labels=labels,
            missing_ranges={"size": [9]},
            compress=kind == "zsav",
        )
    fit = ds.fit("y ~ size", path)
    assert fit.coef.to_dict() == pytest.approx({"size[T.medium]": 3, "size[T.large]": -3})
    assert fit.n_dropped == 1
    assert fit.predict(path) == pytest.approx([1.5, 1.5, 4.5, 4.5, 7.5, 7.5, np.nan], nan_ok=True)
    assert_line(ds.fit("y ~ age", path), table.age, table.y)
    assert_line(ds.fit("size ~ y", path), table.y[:6], [3, 3, 1, 1, 2, 2])
    assert_close(ds.fit("y ~ day", path).coef, ds.fit("y ~ day", table).coef)
    assert ds.fit("y ~ size", ds.read(path, missing=[3], rows=5)).n == 3


@pytest.mark.parametrize("byteorder", ["<", ">"])
@pytest.mark.parametrize("version", [114, 117, 118, 119])
def test_every_stata_type_beside_text(version, byteorder, tmp_path, monkeypatch):
    monkeypatch.setattr("downslope.tables.files.stata.RUN_BYTES", 500)
    rng, n = np.random.default_rng(0), 60
    table = pd.DataFrame({"note": ["a long remark " * 5] * n, "g": rng.choice(["u", "vw"], n), "y": rng.normal(size=n)})
    for k, (dtype, most) in enumerate([("Int8", 100), ("Int16", 32740), ("Int32", 2147483620), ("Float32", 2**20)]):
        table[f"x{k}"] = pd.array(rng.integers(-most, most, n), dtype)
        table.loc[[k, k + 5], f"x{k}"] = [pd.NA, most]
    table.loc[20, "y"] = np.nan
    options = {"convert_strl": ["note"]} if version > 114 and byteorder == "<" else {}  # pandas 2 cannot
    table.to_stata(path := tmp_path / "t.dta", version=version, byteorder=byteorder, write_index=False, **options)
    formula = "y ~ x0 + x1 + x2 + x3 + g"
    fit = ds.fit(formula, path)
    assert fit.n_dropped == 5
    assert_close(fit.coef, ds.fit(formula, table).coef, 1e-12)
    assert_close(ds.fit(formula, ds.read(path, rows=41)).coef, ds.fit(formula, table[:41]).coef, 1e-12)


def test_a_stata_file_that_is_cut_short(tmp_path):
    pd.DataFrame({"x": np.arange(500.0), "y": 1.0}).to_stata(path := tmp_path / "t.dta", version=114)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ds.DataError, match="as a Stata file"):
        ds.fit("y ~ x", path)


@pytest.mark.parametrize("writer", [pyreadstat.write_xport, pyreadstat.write_por])
def test_transport_files(writer, tmp_path):
    writer(pd.DataFrame({"x": [*X, np.nan], "y": [*Y, 1]}), path := tmp_path / f"t.{writer.__name__[-3:]}")
    assert_line(ds.fit("y ~ x", path), X, Y)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(ds.DataError, match="Stata file.*pip install pyreadstat"):
        ds.fit("wage ~ educ", FOLDER / "course.dta")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.rds", gzip.compress(b"X\n\0\0", mtime=0), "an R data file"),
        ("t", b"SQLite format 3\0", "SQLite"),
        ("t.nc", b"\x89HDF\r\n", "HDF5"),
        ("t.xls", b"<html><table>", "HTML"),
        ("t.json", b'[{"x": 1}]', "a JSON file"),
        ("t.pkl", b"\x80\x04\x95", "pickle"),
        ("t.csv.xz", b"\xfd7zXZ\0", "xz.*Unpack"),
        ("t.dta", b"<stata_dta><header>", "as a Stata file"),
        ("t.sas7bdat", bytes(12) + b"\xc2\xea\x81\x60", "as a SAS file"),
    ],
)
def test_other_formats_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ds.DataError, match=message):
        ds.fit("y ~ x", tmp_path / name)


@pytest.mark.parametrize(
    ("formula", "corrected"),
    [
        ("y ~ floor area + poly(x, 2)", "y ~ `floor area` + poly(x, 2)"),
        ("y ~ size (m2) * x", "y ~ `size (m2)` * x"),
        ("log(2) ~ x | a-b", "log(`2`) ~ x | `a-b`"),
        ("y ~ a-b", "y ~ `a-b`"),
        ("y ~ log(pi)", "y ~ log(`pi`)"),
    ],
)
def test_the_hint_is_backticks(formula, corrected):
    table = dict.fromkeys(["y", "floor area", "size (m2)", "2", "a-b", "pi"], Y) | {"x": X}
    with pytest.raises(ds.FormulaError, match=re.escape(f"backticks. Write '{corrected}'")):
        ds.fit(formula, table)


def test_columns_called_intercept_and_pi():
    table = {"Intercept": X, "Pi": [3, 1, 4, 1, 5, 9], "y": Y}
    fit, plain = ds.fit("y ~ Intercept + pi", table), ds.fit("y ~ a + b", {"a": X, "b": table["Pi"], "y": Y})
    assert fit.table()["term"].to_list() == ["(Intercept)", "Intercept", "pi"]
    assert [fit.coef["Intercept"], fit.std_errors["Intercept"]] == [plain.coef["a"], plain.std_errors["a"]]
    for ours, theirs in (("Intercept = 1", "a = 1"), ("`(Intercept)` = 1", "Intercept = 1"), ("pi = 1", "b = 1")):
        assert fit.test(ours).f_statistic == plain.test(theirs).f_statistic
    lines = [line.split() for line in str(ds.table([fit, plain])).splitlines() if "Intercept" in line]
    assert [(line[0], len(line)) for line in lines] == [("(Intercept)", 3), ("Intercept", 2)]
    assert ds.rolling("y ~ Intercept", table, 4).columns[1:3] == ["(Intercept)", "Intercept"]
    assert ds.plot.surface(ds.fit("y ~ Intercept", table)).axes[0].get_xlabel() == "slope of Intercept"
    with pytest.raises(ds.FormulaError, match="pi"):
        ds.fit("y ~ I(pi * Intercept)", table)


def test_the_columns_command(shell, tmp_path):
    lines = [
        "Report",
        "sold on;floor area;town;share;;odd;pi",
        "31.01.2024;52,5 m2;Ayr;1%;a;1;",
        "02.02.2024;NA;\x1b[2JEly;2%;b;2;",
        "03.02.2024;70 m2;Ayr;4%;c;x;",
    ]
    (tmp_path / "t.csv").write_text(with_lines(lines))
    found = json.loads(shell("columns", "t.csv", "--json"))
    assert (found["rows"], found["header_line"]) == (3, 2)
    assert [list(column.values()) for column in found["columns"][:4]] == [
        ["`sold on`", "date", 0, "2024-01-31 00:00:00", "2024-02-03 00:00:00", None],
        ["`floor area`", "number", 1, 52.5, 70, None],
        ["town", "text", 0, None, None, {"\x1b[2JEly": 1, "Ayr": 2}],
        ["share", "number", 0, 0.01, 0.04, None],
    ]
    assert [column["type"] for column in found["columns"][4:]] == ["unusable", "unusable", "empty"]
    text = shell("columns", "t.csv")
    assert all(words in text for words in ("52.5 to 70", "semicolons", "line 5, column 'odd'", "`pi`"))
    assert "\x1b" not in text
    assert "has no header" in shell("columns", FOLDER / "no_header.csv")
    assert "--skip 2" in " ".join(shell("columns", FOLDER / "units_row.csv").split())


@pytest.mark.parametrize(
    ("lines", "flags", "header", "status"),
    [
        (
            [
                "Oxford",
                "Location: 450900E 207200N, Lat 51.761 Lon -1.262, 63 metres",
                "Estimated data has a * after it.",
                " id x y",
                "  degC mm",
                *rows_of("  "),
            ],
            "--skip 5",
            4,
            2,
        ),
        (
            ['"TOA5","CR1000","1234","Std.27","555"', '"id","x","y"', '"TS","Deg C","%"', '"","Avg","Smp"', *ROWS],
            "--skip 3,4",
            2,
            0,
        ),
        (["This file was made by us", "", "     x   y", *rows_of("  ")], "--names unnamed,x,y", 3, 2),
        (['"x" "y"', *(f'"{k + 1}" {X[k]} {Y[k]}' for k in range(6))], "", 1, 0),
    ],
    ids=["Met Office", "TOA5", "Fama-French", "R"],
)
def test_the_columns_command_finds_the_header_without_a_formula(lines, flags, header, status, shell, tmp_path):
    (tmp_path / "t.txt").write_text(with_lines(lines))
    assert flags in " ".join(shell("columns", "t.txt", status=status).split())
    found = json.loads(shell("columns", "t.txt", "--json", *flags.split()))
    assert [(own["name"], own["high"]) for own in found["columns"][1:]] == [("x", 9), ("y", 12)]
    assert (found["header_line"], found["rows"]) == (header, 6)


def test_a_name_of_two_words_beside_remarks_in_every_row(tmp_path):
    rows = [f"{x:6} {y:10}    ok" for x, y in zip(X, Y)]
    (path := tmp_path / "t.txt").write_text(with_lines("body mass     age", rows))
    with pytest.raises(ds.DataError, match="line 1: some names seem to hold spaces"):
        ds.fit("mass ~ body", path)
    assert_line(followed("age ~ `body mass`", path)[0], X, Y)
    path.write_text(with_lines("Sepal.Length Sepal.Width  Species", [f"{x:12} {y:11}   setosa" for x, y in zip(X, Y)]))
    assert_line(ds.fit("`Sepal.Width` ~ `Sepal.Length`", path), X, Y)


@pytest.mark.parametrize("note", ["", " fine"])
@pytest.mark.parametrize(
    ("form", "odd"),
    [
        ("{:3} {:5} {:5}", "  4         2.5   2 samples lost"),
        ("{:3} {:5} {:5}", "  4   6.0         2 samples lost"),
        ("{:<5} {:<6} {:<6}", "4            2.5    2 samples lost"),
        ("{} {} {}", "4  2.5 2 samples lost"),
    ],
)
def test_a_blank_cell_before_a_remark_that_starts_with_a_number(form, odd, note, tmp_path):
    head, rows = form.format(*"xyz"), [form.format(x, y, 1.5) + note for x, y in zip(X, Y)]
    (path := tmp_path / "t.txt").write_text(with_lines(head, rows[:3], odd, rows[3:]))
    with pytest.raises(ds.DataError, match="line 5: a cell seems to be blank"):
        ds.fit("y ~ x", path)
    path.write_text(with_lines(head, rows, form.format(4, 6, 2) + " two samples lost"))
    assert_line(ds.fit("y ~ x", path), [*X, 4], [*Y, 6])


@pytest.mark.parametrize("units", [("mV", "V"), ("kg", "lb"), ("s", "min"), ("°C", "°F")])
@pytest.mark.parametrize("form", ["{x} {y} {unit}", "{x} {unit} {y}"])
def test_mixed_units_between_spaces(units, form, tmp_path):
    rows = [form.format(x=x, y=y, unit=units[x > 3]) for x, y in zip(X, Y)]
    (path := tmp_path / "t.txt").write_text(with_lines("x y", rows), "utf-8")
    with pytest.raises(ds.DataError, match=f"both '{units[0]}' and '{units[1]}'"):
        ds.fit("y ~ x", path)


@pytest.mark.parametrize("remarks", ["sml", "AB", ["V"], ["late 5 min", "late 2 h"]])
def test_short_remarks_that_are_no_mixed_units(remarks, tmp_path):
    rows = [f"{x} {y} {remarks[x % len(remarks)]}" for x, y in zip(X, Y)]
    (path := tmp_path / "t.txt").write_text(with_lines("x y", rows))
    assert_line(ds.fit("y ~ x", path), X, Y)


@pytest.mark.parametrize(("last", "unit"), [("Maximum", 1), ("MAX", 1), ("min:", 1), ("Max", 10), ("Min", 10)])
def test_a_lone_row_of_whole_extremes(last, unit, tmp_path):
    x, y, extreme = np.array([1, 5, 2, 3]) * unit, np.array([3, 2, 5, 4]) * unit, max if "a" in last.lower() else min
    rows = [f"{name},{a},{b}" for name, a, b in zip("abcd", x, y)]
    (path := tmp_path / "t.csv").write_text(with_lines(HEAD, rows, f"{last},{extreme(x)},{extreme(y)}"))
    assert_line(followed("y ~ x", path)[0], x, y)


@given(st.lists(st.lists(st.sampled_from([" ", "  ", "\t", " \t "]), min_size=4, max_size=4), min_size=6, max_size=6))
def test_any_runs_of_spaces_around_cells(tmp_path, gaps):
    rows = [f"{a[1:]}{x}{b}g{x % 2}{c}{y}{d[1:]}" for (a, b, c, d), x, y in zip(gaps, X, Y)]
    (path := tmp_path / "t.txt").write_text(with_lines("x g y", rows))
    expected = ds.fit("y ~ x + g", {"x": X, "y": Y, "g": [f"g{x % 2}" for x in X]}).coef
    assert ds.fit("y ~ x + g", ds.read(path, separator=" ")).coef.to_dict() == pytest.approx(expected.to_dict())


def test_absorbed_labels_that_differ_in_their_spaces():
    table = {"g": ["New York", "New York", "New  York", "b", "b", "b"], "x": X, "y": Y}
    with pytest.raises(ds.DataError, match="differ only in how they were typed"):
        ds.fit("y ~ x | g", table)


def test_a_blank_cell_before_a_remark_is_not_hidden_by_a_footer(tmp_path):
    (path := tmp_path / "t.txt").write_text(with_lines("x y", "1 2", "2 5", " 4 2 samples lost", "5 9", "", "End"))
    with pytest.raises(ds.DataError, match="line 4: a cell seems to be blank"):
        ds.fit("y ~ x", ds.read(path, rows=4))


def test_another_unit_far_down_between_spaces(tmp_path):
    (path := tmp_path / "t.txt").write_text(with_lines("x y", [f"{3 * k} {k % 7} mV" for k in range(600)], "5 1.02 V"))
    with pytest.raises(ds.DataError, match="line 602: .* both 'mV' and 'V'"):
        ds.fit("y ~ x", path)
