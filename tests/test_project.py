"""The layers, the documents and the package, as a maintainer and a new user meet them."""

import ast
import graphlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from oracles import ROOT

import downslope as ds

LAYERS = [
    *("errors structs text digits progress output options", "linalg", "tables", "design", "descent", "estimators"),
    *("inference", "present", "results", "spec choosing fitting groups", "plot", "cli sklearn torch"),
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports_by_module():
    """Wherever they stand: at the top, in a function, or only for types."""
    source = ROOT / "src"
    paths = {".".join(path.relative_to(source).with_suffix("").parts): path for path in source.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                found[name] |= {module if module in paths else node.module for module in inner}
    return {name: imported & set(paths) for name, imported in found.items()}


def test_imports_point_one_way():
    def level(module):
        return LEVELS.get([*module.split("."), ""][1], LEVELS["cli"])  # the package's own names are the last layer

    for module, imported in imports_by_module().items():
        assert [name for name in imported if level(name) > level(module)] == [], module


def test_no_files_import_each_other():
    imports = imports_by_module()
    assert sorted(graphlib.TopologicalSorter(imports).static_order()) == sorted(imports)


def test_a_fit_shows_only_documented_names():
    reference, fit = (ROOT / "docs" / "reference.md").read_text(), ds.fit([1, 2, 3], [1, 2, 4])
    for model in (fit, ds.Model([1.0])):
        assert [name for name in dir(model) if name[0] != "_" and not re.search(f"`{name}[`(]", reference)] == []
    with pytest.raises(AttributeError):
        fit.n = 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, tmp_path):
    """`python` and `sh` blocks are run; `console` blocks install things or take minutes."""
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, command in (("python", [sys.executable]), ("sh", ["bash", "-e"])):
        (script := tmp_path / "script").write_text("\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)))
        done = subprocess.run([*command, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_the_readme_shows_what_the_demo_prints(shell):
    formula = re.search(r"penguins.csv '(.*)'", (ROOT / "Makefile").read_text())[1]
    assert shell("fit", ROOT / "examples" / "penguins.csv", formula) in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "pictures", "words", "times"),
    [("tutorial", 10, "47.1248390774", 3), ("better_descent", 8, "stopped early 14.7, at the bottom 22.9", 1)],
)
def test_the_tutorials_run(name, pictures, words, times, tmp_path):
    shutil.copy(ROOT / "examples" / "lecture.csv", tmp_path)
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= pictures
    assert "".join(output.get("text", "") for output in outputs).count(words) == times


def test_the_readme_picture_can_be_made(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "readme_picture.py", tmp_path / "picture.png"], check=True)
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_puts_each_row_in_one_table():
    page = runpy.run_path(str(ROOT / "benchmarks" / "page.py"))
    text = "".join(f"<!-- races: {name} -->\n\n\n" for name in ("headlines", "behind", "arrays"))
    sections = dict.fromkeys(["fit 5M x 10", "small"], "arrays")
    for name, ratio in [("fit 5M x 10", "3.00x"), ("small", "0.50x")]:
        text = page["with_row"](text, [name, "1 ms", "2 ms, peer", ratio, ""], sections)
    assert [part.count(" ms |") for part in text.split("<!--")[1:]] == [1, 1, 0]
    text = page["with_row"](text, ["small", "1 ms", "2 ms, peer", "2.00x", ""], sections)
    assert [part.count(" ms |") for part in text.split("<!--")[1:]] == [1, 0, 1]
