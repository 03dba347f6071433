"""Models side by side, in each markup."""

import json
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from oracles import PENGUINS, planted

import downslope as ds

ODD = [
    "a_b & 5% #1",
    "$x^2$ {y}~",
    r"\input{x} |z|",
    "[1]<b>*c*</b>",
    '*`q` --- "r"',
    "\u03b2 \u00e9\u2264",
    "![i](j)&amp;",
]


class Cells(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(page)

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def odd():
    X, y = planted(40, len(ODD))
    return ds.table(
        {ODD[3]: ds.fit(pd.DataFrame(X, columns=ODD), pd.Series(y, name=ODD[1])), ODD[0]: ds.fit(X, y, l2=1)}
    )


def test_the_numbers_are_the_fits():
    short = ds.fit("body_mass_g ~ sex", PENGUINS)
    long = ds.fit("body_mass_g ~ flipper_length_mm + species + sex", PENGUINS, se="hc1")
    lines = [
        line.split()
        for line in str(ds.table({"Short": short, "Long": long}, keep=["sex", "flipper_length_mm"])).splitlines()
    ]
    assert lines[3] == ["sex[T.male]", *(f"{fit.coef['sex[T.male]']:.1f}***" for fit in (short, long))]
    assert lines[4] == [f"({fit.std_errors['sex[T.male]']:.1f})" for fit in (short, long)]
    assert lines[5] == ["flipper_length_mm", f"{long.coef[0]:.2f}***"]
    assert lines[8:12] == [
        ["Rows", "333", "333"],
        ["R2", f"{short.r2:.3f}", f"{long.r2:.3f}"],
        ["Adjusted", "R2", f"{short.adj_r2:.3f}", f"{long.adj_r2:.3f}"],
        ["Errors", "classical", "HC1"],
    ]
    dropped = str(ds.table([short, long], drop=["species", "Intercept"], digits=0, stars=False))
    assert not any(word in dropped for word in ("Gentoo", "Intercept", "*", "530."))
    with pytest.raises(ds.DataError, match="no coefficient or term 'sexx'"):
        ds.table([short], keep="sexx")


def test_an_interaction_has_one_row_however_it_is_written(survey):
    assert str(ds.table([ds.fit("y ~ x * z", survey), ds.fit("y ~ z * x", survey)])).count(":") == 1


def test_several_targets_and_aliased_columns():
    X, Y = planted(30, 2, targets=2)
    lines = [line.split() for line in str(ds.table(ds.fit(np.c_[X, X[:, 0]], Y))).splitlines()]
    assert (lines[1], lines[9]) == (["y0", "y1"], ["x2", "aliased", "aliased"])


def test_names_stay_text_in_markdown_and_html(odd):
    for page in (odd.to_html(), MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(odd.to_markdown())):
        cells = Cells(page)
        assert cells.tags <= {"table", "caption", "thead", "tbody", "tr", "th", "td", "sup", "p"}
        assert set(ODD) <= set(cells.texts)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_compiles(odd, tmp_path):
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{odd.to_latex()}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert r"\textbackslash{}input\{x\}" in odd.to_latex()


def test_from_the_shell(shell):
    formulas = ["body_mass_g ~ sex", "body_mass_g ~ sex + species", "body_mass_g ~ sex * species"]
    fits = [ds.fit(formula, PENGUINS) for formula in formulas]
    text = shell("fit", PENGUINS, *formulas, "--anova")
    assert all(words in text for words in (str(ds.table(fits)), "11 rows dropped", "Each model against the one before"))
    assert shell("fit", PENGUINS, *formulas, "--table", "latex") == ds.table(fits).to_latex()
    assert json.loads(shell("fit", PENGUINS, *formulas, "--anova", "--json"))["anova"] == ds.anova(*fits).to_dicts()
    assert "one model" in shell("fit", PENGUINS, *formulas, "--save", "m.json", status=2)
    assert "single quotes" in shell("fit", PENGUINS, "body_mass_g", "~", "sex", status=2)
    many = "body_mass_g ~ C(flipper_length_mm)"
    assert (
        "more: fit.table()" in shell("fit", PENGUINS, many),
        "more:" in shell("fit", PENGUINS, many, "--all-rows"),
    ) == (True, False)
