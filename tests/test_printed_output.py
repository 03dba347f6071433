"""No number is cut off in a printed report or in the terminal summary."""

import re
import shutil
import subprocess
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from oracles import ROOT

import downslope as ds

LONG_NAME = "average_household_disposable_income_before_housing_costs_in_thousands_of_euros_2019_to_2024"
FIND_CLIPPED_ELEMENTS = """() => [...document.querySelectorAll('body *')]
    .filter(e => e.getBoundingClientRect().right > innerWidth + 1 || e.scrollWidth > e.clientWidth + 1)
    .map(e => e.outerHTML.slice(0, 80))"""
LIST_NUMERIC_ROWS = """() => [...document.querySelectorAll('tbody tr')]
    .map(row => [...row.cells].filter(cell => cell.style.textAlign != 'left' && cell.colSpan == 1))
    .map(cells => cells.map(cell => cell.textContent).filter(Boolean)).filter(cells => cells.length)"""


def make_wide_table(scale):
    """Long names, and coefficients with as many digits as the summary shows."""
    generator = np.random.default_rng(0)
    a, b, noise = generator.normal(size=(3, 300))
    table = {LONG_NAME: a, "b": 1e9 * b, "g": generator.choice([f"{LONG_NAME}_{k}" for k in range(3)], 300)}
    return table | {"y": scale * (-1234.5 * a - b + 1e-3 * noise), f"{LONG_NAME}_next": -1e12 * (a + noise)}


def make_report(kind, path):
    if kind == "penguins":
        table = ROOT / "examples" / "penguins.csv"
        return ds.report(ds.fit("body_mass_g ~ flipper_length_mm + species * sex", table), table, path=path)
    table = make_wide_table(1e-7)
    return ds.report(ds.fit(f"y + {LONG_NAME}_next ~ {LONG_NAME} * g + b", table), table, path=path)


@pytest.mark.skipif(shutil.which("pdftotext") is None, reason="pdftotext is not installed")
@pytest.mark.parametrize("kind", ["penguins", "long_names_and_two_targets"])
def test_a_report_printed_on_a4_has_every_column_whole(kind, browser, tmp_path):
    page = browser.new_page(viewport={"width": 680, "height": 1009})  # A4 less the margins, in CSS pixels
    page.goto(make_report(kind, tmp_path / "report.html").as_uri())
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", "-raw", tmp_path / "report.pdf", "-"], text=True)
    printed_text = " ".join(text.split()) + " "
    rows = Counter(" ".join(cells) + " " for cells in page.evaluate(LIST_NUMERIC_ROWS))
    assert len(rows) >= 11
    assert [row for row, count in rows.items() if printed_text.count(row) < count] == []
    page.emulate_media(media="print")
    assert page.evaluate(FIND_CLIPPED_ELEMENTS) == []
    assert page.evaluate("[...document.images].every(image => image.height <= innerHeight)")


@pytest.mark.parametrize("scale", [1e-140, 1e-20, 1e-7, 1e-3, 1, 1e4, 1e7, 1e9, 1e30, 1e140])
def test_the_terminal_summary_rounds_and_never_truncates_a_number(scale):
    fit = ds.fit(f"y ~ {LONG_NAME} + b", make_wide_table(scale))
    number = r"<?-?\d[\d.]*(?:e[-+]\d+)?"
    rows = re.findall(" +".join([f"({number})"] * 6) + " *$", str(fit), re.MULTILINE)
    expected_rows = fit.table()["estimate", "std_error", "t", "p_value", "conf_low", "conf_high"].rows()
    assert max(map(len, str(fit).splitlines())) <= 80
    for cells, expected_row in zip(rows, expected_rows, strict=True):
        for cell, expected in zip(cells, expected_row):
            if not cell.startswith("<"):
                last_digit = 10.0 ** Decimal(cell).as_tuple().exponent
                assert abs(float(cell) - expected) <= 0.5001 * last_digit
