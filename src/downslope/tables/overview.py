"""What each column of a table holds, as it would be read: for `downslope columns`."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import polars as pl
from msgspec import field

from downslope.structs import Mutable
from downslope.tables.cleaning import count_present
from downslope.tables.detection import spelt
from downslope.tables.names import folded
from downslope.tables.reader import Reader
from downslope.tables.source import Source
from downslope.tables.table import Batch, key

MOST_LEVELS = 5000  # that are counted


class Contents(Mutable):
    missing: int = 0
    low: Any = None
    high: Any = None
    levels: Counter[str] | None = field(default_factory=Counter)  # None if there are too many

    def merge(self, other: Contents) -> Contents:
        ends = [end for end in (self.low, self.high, other.low, other.high) if end is not None]
        levels = None if self.levels is None or other.levels is None else self.levels + other.levels
        is_counted = levels is not None and len(levels) <= MOST_LEVELS
        return Contents(
            self.missing + other.missing,
            min(ends, default=None),
            max(ends, default=None),
            levels if is_counted else None,
        )


class Column(NamedTuple):
    name: str  # as a formula needs it
    kind: str  # number, date, text or empty; or "unusable", with a problem
    contents: Contents
    problem: str = ""


class Overview(NamedTuple):
    name: str
    rows: int
    header_line: int | None
    quirks: list[str]
    problems: list[str]  # of the table as a whole
    columns: list[Column]


def overview_of(source: Source) -> Overview:
    table, problems = source.open([]), dict[str, str]()
    uses = Counter(table.columns)
    names = [name for name in table.columns if name.strip() and uses[name] == 1]
    reader = Reader(source, table, dict.fromkeys(names, "any"), for_fitting=False, problems=problems)
    task = partial(_contents, names=names)
    count, found = reader.settle(lambda: reader.parts(keep=False).reduce(task, _merged)) or (0, {})
    columns = []
    for position, name in enumerate(table.columns):
        if name not in names:
            lack = "has the name of another" if name.strip() else "has no name"
            columns.append(
                Column(
                    f"({position + 1})",
                    "unusable",
                    Contents(),
                    f"Column {position + 1} {lack}. To use it, name all the columns with names=[...].",
                )
            )
            continue
        contents, declared = found.get(name, Contents()), table.declared_levels(name) or []
        if contents.levels:
            order = declared if set(contents.levels) <= set(declared) else sorted(contents.levels)
            contents.levels = Counter({level: contents.levels[level] for level in order if level in contents.levels})
        written = f"`{name}`" if folded(name) == "pi" else spelt(name)
        columns.append(
            Column(written, "unusable" if name in problems else reader.kinds[name], contents, problems.get(name, ""))
        )
    return Overview(
        table.name, count, table.header_line, reader.quirks(), [table.no_header] * bool(table.no_header), columns
    )


def _contents(batch: Batch, names: list[str]) -> tuple[int, dict[str, Contents]]:
    return batch.length, {name: _contents_of(batch.frame[key(name)], is_whole=name in batch.sums) for name in names}


def _contents_of(column: pl.Series, *, is_whole: bool) -> Contents:
    missing = 0 if is_whole else len(column) - count_present(column)
    if column.dtype not in (pl.String, pl.Enum):
        present = column.fill_nan(None) if missing and column.dtype.is_float() else column
        return Contents(missing, present.min(), present.max())
    counts = column.drop_nulls().alias("level").value_counts()
    return Contents(missing, levels=Counter(dict(counts.rows())) if len(counts) <= MOST_LEVELS else None)


def _merged(
    first: tuple[int, dict[str, Contents]], second: tuple[int, dict[str, Contents]]
) -> tuple[int, dict[str, Contents]]:
    return first[0] + second[0], {name: own.merge(second[1][name]) for name, own in first[1].items()}
