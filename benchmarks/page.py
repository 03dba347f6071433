"""The performance page's tables. Each follows a mark, `<!-- races: name -->`, and a row stands in only one."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TABLE = re.compile(r"<!-- races: (\w+) -->\n\n(?:\|.*\n)*")
HEADLINES = [
    "fit 5M x 10",
    "fit 1M x 100",
    "formula 3M rows, 10 numbers and a category",
    "errors 1M x 20, clustered",
    "descent 1M x 100, 5 epochs by row",
    "lasso, 500k x 100, choice",
    "panel, 2M rows, three factors",
    "quantile 0.5, 1M x 10",
    "groups, 5M x 3 in 100k",
    "windows of 250, 1M x 10",
    "predict one record by formula",
    "process, first fit ever, 1M x 10",
]


def line(cells):
    return f"| {' | '.join(cells)} |\n"


def table(rows):
    return "| Work | downslope | Fastest peer | Ratio | Notes |\n|---|--:|---|--:|---|\n" + "".join(map(line, rows))


def ratio(cells):
    return float(cells[3].removesuffix("x"))


def with_row(text, cells, sections):
    """The page with this row in place of any of its name. `sections` gives every race's, in their order."""
    lines = [own for found in TABLE.finditer(text) for own in found[0].splitlines()[4:]]
    rows = {(own := row[2:-2].split(" | "))[0]: own for row in lines} | {cells[0]: cells}

    def home(name):
        is_against_ourselves = re.search(", (our|itself) ", rows[name][2])
        if ratio(rows[name]) < 1 and not is_against_ourselves:
            return "behind"
        return "headlines" if name in HEADLINES else sections[name]

    def rewritten(found):
        names = HEADLINES if found[1] == "headlines" else sections
        own = [rows[name] for name in names if name in rows and home(name) == found[1]]
        return f"<!-- races: {found[1]} -->\n\n" + table(sorted(own, key=ratio) if found[1] == "behind" else own)

    return TABLE.sub(rewritten, text)


def write_table(name, lines):
    """In place of the table that follows the mark `<!-- table: name -->`."""
    mark = f"<!-- table: {name} -->\n\n"
    PAGE.write_text(
        re.sub(rf"{mark}(\|.*\n)*", lambda _: mark + "".join(f"{own}\n" for own in lines), PAGE.read_text())
    )
