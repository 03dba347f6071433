"""JSON Lines: an object on each line. The keys of objects within are joined by points, as in `user.age`."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from downslope.errors import DataError
from downslope.linalg.threads import thread_map
from downslope.tables.cleaning import LAST_EXACT_INTEGER
from downslope.tables.columns import column_of
from downslope.tables.files.text import TextFile, count_in
from downslope.tables.table import Batch, Request, Table, select

MAX_COLUMNS = 10_000
MAX_DEPTH = 100
# Internally, this precedes each key of a path. So {"a.b": 1} differs from {"a": {"b": 1}}, and no name is a pattern.
KEY_PREFIX = "\x1f"
KEPT_BYTES = 64 << 20  # so small a table is not parsed twice


class JsonLinesTable(Table):
    def __init__(self, file: TextFile, rows: int | None, among: int) -> None:
        """A key may first come on any line, so this reads them all. The file is one `among` so many."""
        self.name, self._file, self._schema, count = file.name, file, dict[str, pl.DataType](), 0
        self._most = rows or math.inf
        kept, size = [], 0.0
        for frame, lines in self._frames(sample=False):
            kept.append((frame, lines))
            if (size := size + frame.estimated_size()) > KEPT_BYTES / among:
                kept.clear()
            for name, dtype in frame.schema.items():
                self._schema[name] = _for_both(self._schema.get(name, dtype), dtype)
            if len(self._schema) > MAX_COLUMNS:
                raise DataError(
                    f"{self.name} has over {MAX_COLUMNS:,} different keys, which is the limit. Is it a table?"
                )
            if (count := count + len(frame)) >= self._most:
                break
        # Where even the numbers are quoted, quotes do not mark labels, so the cells are read as in a CSV file.
        self.typed = any(dtype.is_numeric() for dtype in self._schema.values())
        self._paths, self._kept = list(self._schema), kept
        self.columns = [path[1:].replace(KEY_PREFIX, ".") for path in self._paths]

    def _frames(self, *, sample: bool) -> Iterator[tuple[pl.DataFrame, Any]]:
        """Each with its rows' line numbers."""

        def numbered() -> Iterator[tuple[str, range]]:
            first = 1
            for text in self._file.chunks(0, sample=sample, quotes=False):
                ends = count_in(text, "\n")
                yield text, range(first, first + ends + (not text.endswith("\n")))
                first += ends

        return (map if sample else thread_map)(lambda chunk: self._parsed(*chunk), numbered())

    def _parsed(self, text: str, numbers: range) -> tuple[pl.DataFrame, Any]:
        if text.endswith("\n\n"):
            text = text.rstrip("\n")
            numbers = numbers[: count_in(text, "\n") + 1]
        if (frame := _by_polars(text.encode(), len(numbers))) is not None:
            return pl.DataFrame([part for column in frame for part in _flat(column, "")]), numbers
        lines = [(number, line) for number, line in zip(numbers, text.split("\n")) if line.strip()]
        records = [dict(self._pairs(self._object(*line), "", 0)) for line in lines]
        names = list(dict.fromkeys(name for record in records for name in record))[: MAX_COLUMNS + 1]
        columns = [column_of([record.get(name) for record in records], name).values.alias(name) for name in names]
        return pl.DataFrame(columns), np.array([number for number, _ in lines], np.int64)

    def _object(self, number: int, line: str) -> dict[str, Any]:
        try:
            if isinstance(found := json.loads(line), dict):
                return found
        except ValueError, RecursionError:
            pass
        raise DataError(
            f"{self.name}, line {number} is not one whole JSON object. Of JSON, only JSON Lines is read, with an "
            "object on each line. Correct the line, or convert the file."
        )

    def _pairs(self, record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        if depth > MAX_DEPTH:
            raise DataError(f"{self.name} has objects nested more than {MAX_DEPTH} deep, which is the limit.")
        for name, value in record.items():
            if isinstance(value, dict):
                yield from self._pairs(value, prefix + KEY_PREFIX + name, depth + 1)
            else:
                yield prefix + KEY_PREFIX + name, json.dumps(value) if isinstance(value, list) else value

    def batches(self, request: Request) -> Iterator[Batch]:
        positions, start = self.positions(request.names), 0
        for frame, lines in self._frames(sample=True) if request.sample else self._kept or self._frames(sample=False):

            def column(name: str, frame: pl.DataFrame = frame, count: int = len(lines)) -> pl.Series:
                own = frame[name] if name in frame.columns else pl.Series(name).clear(count)
                return own.cast(self._schema[name], strict=False)  # which only rows past the last wanted one can fail

            used = select([column(self._paths[position]) for position in positions], request.names)
            cells = pl.DataFrame(list(map(column, self._paths))) if request.everything else None
            yield Batch(used, len(lines), start, self.name, lines, cells)
            if (start := start + len(lines)) >= self._most:
                return


def _by_polars(data: bytes, lines: int) -> pl.DataFrame | None:
    """None unless each line gives a row."""
    is_flat = b"[" not in data and count_in(data, "{") <= lines
    # Its reader would overflow the stack on a line of many thousands of brackets.
    if not is_flat and any(line.count(b"{") + line.count(b"[") > MAX_DEPTH for line in data.split(b"\n")):
        return None
    try:
        frame = _like_the_first_line(data, lines) if is_flat else None
        frame = pl.read_ndjson(data, infer_schema_length=None) if frame is None else frame
    except pl.exceptions.PolarsError, pl.exceptions.PanicException:
        return None  # Python's reader takes NaN and mixed types, or says which line is at fault
    return frame if len(frame) == lines else None


def _like_the_first_line(data: bytes, lines: int) -> pl.DataFrame | None:
    """Inferring the types takes twice as long as reading. If every colon is one of these keys', there is no other."""
    first = pl.read_ndjson(data[: data.find(b"\n") + 1 or None]).schema
    if not set(first.values()) <= {pl.Int64(), pl.Float64(), pl.String()} or count_in(data, ":") != lines * len(first):
        return None
    try:
        frame = pl.read_ndjson(
            data, schema={name: pl.String if own == pl.String else pl.Float64 for name, own in first.items()}
        )
    except pl.exceptions.PolarsError:
        return None
    columns = []
    for column, own in zip(frame, first.values()):
        if column.has_nulls() or (own == pl.Int64 and np.abs(column.to_numpy()).max() >= LAST_EXACT_INTEGER):
            return None
        columns.append(column.cast(own) if own == pl.Int64 and not (column.to_numpy() % 1).any() else column)
    return pl.DataFrame(columns)


def _flat(column: pl.Series, parent_path: str) -> list[pl.Series]:
    """A list stays its JSON text."""
    column = column.alias(parent_path + KEY_PREFIX + column.name)
    if isinstance(column.dtype, pl.Struct):
        return [part for field in column.struct.unnest() for part in _flat(field, column.name)]
    if isinstance(column.dtype, pl.List):
        text = column.alias("v").to_frame().to_struct().struct.json_encode().str.slice(5).str.head(-1)
        return [text.set(column.is_null(), None).alias(column.name)]
    return [column]


def _for_both(first: pl.DataType, second: pl.DataType) -> pl.DataType:
    if first == second or pl.Null in (first, second):
        return second if first == pl.Null else first
    return pl.String() if pl.String in (first, second) else pl.Float64()
