"""Names in a LaTeX table compile with pdfLaTeX and no package."""

import shutil
import subprocess
import unicodedata

import pytest

import downslope as ds
from downslope.present.latex import escape_latex

FIT = ds.fit([1, 2, 3, 4], [1, 2, 4, 4])
needs_pdflatex = pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not installed")


def compile_latex(body, directory):
    (directory / "table.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "table.tex"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", timeout=100)
    assert result.returncode == 0, result.stdout[-1000:]
    assert "Missing character" not in (directory / "table.log").read_text(errors="replace")


@needs_pdflatex
@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("CO\u2082", r"CO\textsubscript{2}"),
        ("D\u0105browa", r"D\UseTextAccent{T1}{\k}{a}browa"),
        ("\u03bf", "$o$"),
        ("e\u0301", "\u00e9"),
        ("\u03ac", r"$\acute{\alpha}$"),
    ],
    ids=ascii,
)
def test_latin_and_greek_titles_compile_with_pdflatex(title, expected, tmp_path):
    tabular = ds.table({title: FIT}).to_latex()
    assert expected in tabular
    compile_latex(tabular, tmp_path)


@needs_pdflatex
def test_every_latin_and_greek_character_compiles(tmp_path):
    prefixes = ("LATIN ", "GREEK ", "SUPERSCRIPT ", "SUBSCRIPT ")
    titles = [chr(code) for code in range(0x10000) if unicodedata.name(chr(code), "").startswith(prefixes)]
    titles += [*map(chr, range(0xA1, 0x100)), *"≤≥≠≈∞√∑„€"]
    titles += [base + chr(code) for base in ("x", "\u03b2", "%", "") for code in range(0x300, 0x370)]
    tables = (ds.table(dict.fromkeys(titles[start : start + 20], FIT)) for start in range(0, len(titles), 20))
    compile_latex("\n".join(table.to_latex() for table in tables), tmp_path)


def test_other_scripts_are_left_to_the_document():
    assert escape_latex("цена 価格") == "цена 価格"
