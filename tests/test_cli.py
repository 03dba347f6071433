import io
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from oracles import FIXTURES, FLATS, FLATS_FORMULA, LECTURE, PENGUINS, REFERENCE, assert_close, needs_reference

import downslope as ds


def test_json(shell):
    found = json.loads(shell("fit", LECTURE, "y ~ x", "--json", "--learning-rate", 0.1, "--epochs", 50))
    assert_close([row["estimate"] for row in found["terms"]], [2.3264433961431727, 47.12483907744531], 0, 1e-12)
    assert (found["n"], found["converged"], found["aic"], found["aliased"], found["findings"]) == (
        100,
        False,
        None,
        [],
        [],
    )


def test_flags_reach_the_fit(shell):
    flags = ["--weights", "rooms", "--se", "hac", "--lags", 2, "--no-intercept", "--missing", "-200", "--missing", "52"]
    found = json.loads(shell("fit", "-", "price ~ area", "--json", "--folds", 3, *flags, stdin=FLATS.read_text()))
    source, options = ds.read(FLATS, missing=[52]), {"weights": "rooms", "intercept": False}
    assert found["terms"] == ds.fit("price ~ area", source, se="hac", lags=2, **options).table().to_dicts()
    assert found["folds"] == ds.cross_validate("price ~ area", source, 3, **options).to_dicts()


def test_summary_with_findings_and_folds(shell):
    text = shell("fit", PENGUINS, "body_mass_g ~ bill_depth_mm", "--folds", 4, "--l2", "auto")
    assert all(words in text for words in ("Cross-validation, 4 folds", "autocorrelation", "ridge"))


@needs_reference
def test_mtcars(shell):
    assert "-5.344" in shell("fit", REFERENCE / "tables" / "mtcars.csv", "mpg ~ wt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "nowhere.csv", "y ~ x"], "no file"),
        (["fit", FLATS, "price ~ aera"], "Did you mean"),
        (["fit", FLATS, "price ~ area", "--l2", "much"], "--l2"),
        (["fit", FLATS, "price ~ area", "--epochs", "few"], "--epochs"),
        (["fit", FLATS, "price ~ area", "--learning-rate", 1], "--learning-rate"),
        (["fit", FLATS, "price ~ area", "--save", FLATS], "is an input"),
        (["fit", FLATS, "price ~ area", "--save", "no/such.json"], "no folder"),
        (["fit", FIXTURES / "messy" / "refuse-ambiguous-dates.csv", FLATS_FORMULA], "--date-format"),
        (["predict", FLATS, FLATS], "not a downslope model"),
        (["predict", FIXTURES / "model-v1.json", PENGUINS], "no column"),
        (["plot", "pie", FLATS, "price ~ area", "--output", "a.png"], "one of"),
        (["plot", "line", FLATS, "price ~ area", "--output", "a.doc"], ".png"),
    ],
)
def test_mistakes_exit_with_2(shell, arguments, message):
    assert message in shell(*arguments, status=2)


def test_predict(shell, tmp_path):
    shell("fit", FLATS, "log(price) ~ area + district + sold", "--weights", "rooms", "--save", "model.json")
    new = (
        'zip,=note,AREA,district,sold,rooms\n00123,=1+1,50.0,Harbour,31/01/2025,2\n-4,"@a,b",?,Old Town,01/02/2025,3\n'
    )
    (tmp_path / "new.csv").write_text(new)
    flags = ["--interval", "prediction", "--scale", "response"]
    written = pl.read_csv(io.StringIO(shell("predict", "model.json", "new.csv", *flags)), infer_schema=False)
    assert written.columns == ["zip", "'=note", "AREA", "district", "sold", "rooms", "prediction", "low", "high"]
    assert written[:, :3].rows() == [("00123", "'=1+1", "50.0"), ("-4", "'@a,b", "?")]
    expected = ds.load(tmp_path / "model.json").interval(tmp_path / "new.csv", scale="response")
    assert_close(written[:, -3:].cast(float), expected)
    shell("predict", "model.json", "new.csv", "--output", "out.parquet", *flags)
    assert pl.read_parquet(tmp_path / "out.parquet").row(0)[:3] == ("00123", "=1+1", 50.0)
    assert pl.read_parquet(tmp_path / "out.parquet")[:, -3:].equals(expected)
    assert "is an input" in shell("predict", "model.json", "new.csv", "--output", "new.csv", status=2)
    (tmp_path / "new.csv").write_text(new.replace("Harbour", "Moon"))
    assert "line 2" in shell("predict", "model.json", "new.csv", "--output", "out.csv", status=2)
    assert not (tmp_path / "out.csv").exists()


def test_predict_streams_for_a_model_of_arrays(shell, tmp_path):
    table = pl.DataFrame(np.random.default_rng(0).normal(size=(300_000, 4)), schema=list("abyz"))
    fit = ds.fit(table["b", "a"], table["y", "z"])
    fit.save(tmp_path / "model.json")
    table.write_parquet(tmp_path / "new.parquet")
    shell("predict", "model.json", "new.parquet", "-o", "out.csv")
    assert_close(pl.read_csv(tmp_path / "out.csv")["prediction_y", "prediction_z"], fit.predict(table), 1e-12)


def test_checks_are_left_out_above_a_million_rows(shell, tmp_path):
    x = np.linspace(0, 1, 1_000_001)
    pl.DataFrame({"x": x, "y": x**2}).write_parquet(tmp_path / "long.parquet")
    found = json.loads(shell("fit", "long.parquet", "y ~ x", "--json"))
    assert found["findings"] is None
    assert "--check" in found["notes"][0]
    assert "curve with x" in shell("fit", "long.parquet", "y ~ x", "--check")


@pytest.mark.parametrize(
    ("kind", "more", "magic"),
    [
        ("scatter", ["-o", "a.png"], b"\x89PNG"),
        ("squares", ["-o", "a.svg", "--x", "rooms"], b"<?xml"),
        ("loss", ["-o", "a.pdf", "--learning-rate", 1], b"%PDF"),
        ("surface", ["-o", "a.png", "--x", "area,rooms"], b"\x89PNG"),
        ("animate", ["-o", "a.gif"], b"GIF"),
    ],
)
def test_plot(shell, tmp_path, kind, more, magic):
    shell("plot", kind, FLATS, "price ~ area + rooms", *more)
    assert (tmp_path / more[1]).read_bytes().startswith(magic)


def test_names_come_out_as_typed_but_cannot_steer_the_terminal(shell, tmp_path):
    text = FLATS.read_text().replace("area", "[red]<b>$a_b$").replace("Riverside", "\x1b[2Jriver")
    (tmp_path / "odd.csv").write_text(text)
    shown = shell("fit", "odd.csv", "price ~ .", "--report", "report.html")
    assert "[red]<b>$a_b$" in shown
    assert "\x1b" not in shown
    assert "[red]&lt;b&gt;$a_b$" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import sys; sys.argv = ['', 'fit', '--help']; from downslope.cli import main; main()", "numpy polars scipy"),
        ("import downslope as ds; ds.fit([1, 2, 3], [1, 2, 4])", "numba polars scipy matplotlib"),
        (
            f"import downslope as ds; str(ds.fit('price ~ .', {str(FLATS)!r}))",
            "numba pandas matplotlib torch scipy.stats",
        ),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, absent):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    loaded = subprocess.run([sys.executable, "-c", report + code], capture_output=True, text=True, check=True).stderr
    assert not set(absent.split()) & set(loaded.split())


def test_parts_of_numpy_are_put_off_and_still_work():
    code = f"""
import sys, numpy
from downslope.cli import app
app(["fit", {str(FLATS)!r}, "price ~ ."], standalone_mode=False)
assert "scipy.special" in sys.modules and not {{"numpy.f2py", "numpy.testing", "numpy.polynomial"}} & set(sys.modules)
from numpy import polynomial
assert polynomial.Polynomial([1, 2])(3) == 7 and numpy.polynomial is sys.modules["numpy.polynomial"]
"""
    subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)


def test_the_copy_of_standard_input_is_removed(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert "standard input" in shell("fit", "-", "price ~ aera", stdin=FLATS.read_text(), status=2)
    assert not list(tmp_path.iterdir())


def test_a_signed_word_among_numbers_is_no_formula(shell, tmp_path):
    ds.fit("price ~ area", FLATS).save(tmp_path / "model.json")
    (tmp_path / "new.csv").write_text("area,limit\n50,-inf\n60,-2\n")
    assert [line.split(",")[1] for line in shell("predict", "model.json", "new.csv").split()] == [
        "limit",
        "'-inf",
        "-2",
    ]
