"""One chunk of a delimited file becomes a frame of cells.

Polars parses it. Only a chunk that breaks the CSV standard (stray quotes, comments, rows that are too
long) goes to Python's slower reader, which can also say on which line the trouble is.
"""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from downslope.linalg.matrices import Array
from downslope.tables.cleaning import all_start_from
from downslope.tables.files.gaps import Places, value_after_a_blank, widest_gaps, words_among_values
from downslope.tables.files.layout import PROFILED, REMARKS, VALUE, WORD, Layout, look_of
from downslope.tables.files.short_rows import count_cells, find_shifted_row
from downslope.tables.files.text import CACHED_BYTES, MAX_LINE_BYTES, count_in
from downslope.tables.files.unnamed import Units
from downslope.text import quoted

_COMMENT = re.compile(r"(?m)^(?:#\s|```)")
_NUMBER = re.compile(r"\s*-?[\d.,]+\s*")
_WRITE_NA = "Between spaces, a missing value must be written NA; if none is missing, close the gap."
_NONE = np.empty(0, np.int64)

csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))  # it has no setting for one reader


class Shape(NamedTuple):
    separator: str  # a space stands for any run of spaces and tabs
    names: list[str]  # with one more than the layout's width, the last takes whatever follows a row
    layout: Layout
    decimal: str = "."
    last_used: int = 0  # the index of the last column in use


class BadLine(NamedTuple):
    offset: int  # lines from the chunk's first
    problem: str
    may_be_no_row: bool = False

    def __str__(self) -> str:
        return self.problem


class Chunk(NamedTuple):
    cells: pl.DataFrame
    lines: range | Array  # each row's offset from the chunk's first line
    line_count: int
    skipped: Array = _NONE  # the offsets of blank rows and comments
    bad: BadLine | None = None  # the rows are those before it
    quirks: tuple[str, ...] = ()

    def up_to(self, bad: BadLine) -> Chunk:
        count = int(np.searchsorted(self.lines, bad.offset))
        return self._replace(cells=self.cells[:count], lines=self.lines[:count], bad=bad)


def parse_chunk(text: str, shape: Shape, floats: dict[int, str]) -> Chunk:
    """Columns in `floats` are numbers if they can be. Each may have a mark for missing."""
    chunk = _parse_quickly(text, shape, floats) or _parse_slowly(text, shape)
    bad = None if isinstance(chunk.lines, range) or '"' not in text else _swallowed_rows(text, chunk, shape.separator)
    chunk = chunk if bad is None else chunk.up_to(bad)
    if shape.separator == " ":
        bad = _moved_cells(text, chunk, shape.layout)
    else:
        bad = _find_omitted_cell(text, chunk, shape, floats.get(shape.layout.width - 1, ""))
    return chunk if bad is None else chunk.up_to(bad)


def _find_omitted_cell(text: str, chunk: Chunk, shape: Shape, last_mark: str) -> BadLine | None:
    width = shape.layout.width
    cells = chunk.cells if chunk.cells.width == width else chunk.cells[:, :width]
    if (cell_counts := count_cells(text, cells, chunk.lines, shape.separator, last_mark)) is None:
        return None
    if (found := find_shifted_row(cells, cell_counts, shape.layout, shape.last_used)) is None:
        return None
    row, column, shift = found
    offset = int(chunk.lines[row])
    line, name, other_name = text.split("\n", offset + 1)[offset], shape.names[column], shape.names[column + shift]
    problem = (
        f"the row has {cell_counts[row]} cells but the table has {width} columns: {quoted(line)}. If it omits an "
        f"earlier cell, the value under {quoted(name)} belongs to {quoted(other_name)}. Write each missing cell as an "
        "empty one or NA; or if short rows only lack their last cells, pass polars.read_csv(path), which pads them."
    )
    return BadLine(offset, problem, may_be_no_row=True)


def _moved_cells(text: str, chunk: Chunk, layout: Layout) -> BadLine | None:
    if not (words := sorted(words_among_values(chunk.cells, layout))):
        return None
    lines, widest = text.split("\n"), widest_gaps(layout)
    for row, column in words:
        if value := value_after_a_blank(lines[offset := int(chunk.lines[row])], column, widest):
            problem = (
                f"a cell seems to be blank before {quoted(value)}, since {quoted(chunk.cells[row, column])} falls in a "
                f"column of numbers. {_WRITE_NA}"
            )
            return BadLine(offset, problem, may_be_no_row=True)
    return None


def _parse_quickly(text: str, shape: Shape, floats: dict[int, str]) -> Chunk | None:
    spaced, width = shape.separator == " ", shape.layout.width
    if ("#" in text or "`" in text) and _COMMENT.search(text):
        return None
    count = width + spaced  # one more, for what follows a row: spaces, or a remark
    data = f"{shape.separator.join(map(str, range(count)))}\n{text}".encode()
    if b'"' in data and (spaced or _pads_a_quote(data, shape.separator)):
        return None
    if (cells := _cells_in(_with_tabs(data) if spaced else data, shape, floats)) is None:
        return None
    quirks: tuple[str, ...] | None = ()
    if spaced:
        cells = cells.with_columns(pl.col(pl.String).str.strip_chars_start(" ").replace("", None))
        quirks = _on_remarks(text, cells.drop_in_place(str(width)), shape)
    chunk = without_blanks(cells, *_line_offsets(cells, data))
    if len(chunk.skipped) and any(floats.values()):  # a row of marks is not blank
        return _parse_quickly(text, shape, {position: "" for position, mark in floats.items() if not mark})
    if quirks is None or (spaced and chunk.cells.to_series(-1).has_nulls()):  # a row is too long or too short
        return None
    if len(shape.names) > width:
        return chunk._replace(cells=chunk.cells.with_columns(pl.lit(None, pl.String).alias(str(width))))
    return chunk._replace(quirks=quirks)


def _cells_in(data: bytes, shape: Shape, floats: dict[int, str]) -> pl.DataFrame | None:
    spaced, width = shape.separator == " ", shape.layout.width
    has_commas = shape.decimal == ","
    may_be_thousands = has_commas and b"." in data  # Polars would take that for a decimal mark too
    for numeric in [floats, {}] if floats and not may_be_thousands else [{}]:
        marks = {str(position): mark for position, mark in numeric.items() if mark and position < width}
        schema = {str(k): pl.Float64 if k in numeric and k < width else pl.String for k in range(width + spaced)}
        with suppress(pl.exceptions.PolarsError):
            separator = "\t" if spaced else shape.separator
            return pl.read_csv(
                data,
                separator=separator,
                schema=schema,
                null_values=marks or None,
                truncate_ragged_lines=spaced,
                decimal_comma=has_commas,
            )
    return None


def _pads_a_quote(data: bytes, separator: str) -> bool:
    """Whether a separator and a space come before one, which Polars would then take for part of the cell."""
    text = np.frombuffer(data, np.uint8)
    runs = (text[start : start + CACHED_BYTES + 2] for start in range(0, len(text), CACHED_BYTES))
    return any(((run[:-2] == ord(separator)) & (run[1:-1] == ord(" ")) & (run[2:] == ord('"'))).any() for run in runs)


def _on_remarks(text: str, beyond: pl.Series, shape: Shape) -> tuple[str, ...] | None:
    """The quirks, if all that is `beyond` the rows' last cells can be left out. Only those rows are read slowly."""
    if not beyond.count():
        return ()
    if len(shape.names) > shape.layout.width:
        return None
    lines = text.split("\n")
    longer = _parse_slowly("".join(f"{lines[row]}\n" for row in beyond.is_not_null().arg_true()), shape)
    return None if longer.bad else longer.quirks


def _with_tabs(data: bytes) -> bytes:
    """The space right after each cell becomes a tab. The others stay, as padding before the next cell."""
    text = np.frombuffer(data.replace(b"\t", b" "), np.uint8)
    marked = np.empty_like(text)
    marked[0] = text[0]
    for start in range(1, len(text), CACHED_BYTES):
        run = text[start - 1 : start + CACHED_BYTES]
        is_space = run == ord(" ")
        ends_cell = is_space[1:] & ~is_space[:-1] & (run[:-1] != ord("\n"))
        marked[start : start + CACHED_BYTES] = run[1:] - ends_cell.view(np.uint8) * np.uint8(ord(" ") - ord("\t"))
    return marked.tobytes()


def _line_offsets(cells: pl.DataFrame, data: bytes) -> tuple[range | Array, int]:
    if b'"' not in data or count_in(data, "\n") - data.endswith(b"\n") == cells.height:
        return range(cells.height), cells.height
    breaks = pl.sum_horizontal(pl.col(pl.String).str.count_matches("\n", literal=True))
    spans = cells.select(breaks).to_series().to_numpy().astype(np.int64) + 1
    return np.cumsum(spans) - spans, int(spans.sum())


def _swallowed_rows(text: str, chunk: Chunk, separator: str) -> BadLine | None:
    """Two stray quotes, such as ditto marks, pair up and make one cell of all the rows between them."""
    firsts = np.asarray(chunk.lines)
    spans = np.diff(firsts, append=chunk.line_count)
    lines = text.split("\n") if (spans > 1).any() else []
    for first, span in zip(firsts[spans > 1].tolist(), spans[spans > 1].tolist()):
        rows = [line.split(separator.strip(" ") or None) for line in lines[first : first + span] if line.strip()]
        shapes = {tuple(bool(_NUMBER.fullmatch(cell)) for cell in row) for row in rows}
        opens_quote = len(rows) > 1 and lines[first].count('"') % 2
        if opens_quote and len(shapes) == 1 and len(shape := shapes.pop()) == chunk.cells.width and any(shape):
            return BadLine(first, "a quotation mark makes one cell of the rows below. Remove it, or double it.")
    return None


def split_lines(text: str, separator: str, *, strict: bool) -> Iterator[tuple[int, int, list[str]]]:
    """For each row: how many lines come before it, how many up to its end, and its cells."""
    lines: Iterator[str] = io.StringIO(text, newline="\n")
    if separator == " ":
        lines = (line.replace("\t", " ").rstrip(" \n") + "\n" for line in lines)
    reader, before = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 0
    for cells in reader:
        yield before, reader.line_num, cells
        before = reader.line_num


def _parse_slowly(text: str, shape: Shape) -> Chunk:
    width, size = shape.layout.width, len(shape.names)
    rows, lines, end, bad = [], [], 0, None
    try:
        for first, end, row in split_lines(text, shape.separator, strict=True):  # noqa: B007
            rows.append([] if len(row) != width and row and _COMMENT.match(f"{row[0]} ") else row)
            lines.append(first)
    except csv.Error:
        problem = "a quotation mark opens a cell, and none closes it just before a separator or the line's end."
        bad = BadLine(end, f"{problem} Close it there, or double it.")
    faults = _odd_row(rows, lines, shape), _false_remark(text, rows, lines, shape), bad
    bad = min(filter(None, faults), key=lambda own: own.offset, default=None)  # `rows` may end before a later one
    quirks = ("remarks after the last column left out",) * (size == width and any(any(row[width:]) for row in rows))
    padded = [
        [*row[:width], *[""] * (width - len(row)), shape.separator.join(row[width:]) or None][:size] for row in rows
    ]
    cells = pl.DataFrame(padded, schema={str(k): pl.String for k in range(size)}, orient="row")
    chunk = without_blanks(cells, np.array(lines, dtype=np.int64), end)
    return chunk._replace(quirks=quirks) if bad is None else chunk.up_to(bad)


def _odd_row(rows: list[list[str]], lines: list[int], shape: Shape) -> BadLine | None:
    separator, width = shape.separator, shape.layout.width
    filled = [(line, row) for line, row in zip(lines, rows) if any(map(str.strip, row))]
    # Where the last column can be empty, an empty cell after it may have been pushed there.
    may_be_pushed = any(len(row) == width and not row[-1].strip() for _, row in filled) and separator != " "
    mostly_comments = 2 * sum(row[0].startswith("#") for _, row in filled) > len(filled)
    for line, row in filled:
        is_long = len(row) > width and (may_be_pushed or any(map(str.strip, row[width:])))
        if is_long or (separator == " " and len(row) < width):
            remedy = _for_long(row, shape) if is_long else _for_short(row, shape.layout)
            if remedy:
                found = (
                    f"the row has {len(row)} cells but the table has {width} columns: {quoted(separator.join(row))}."
                )
                return BadLine(line, f"{found} {remedy}", may_be_no_row=True)
        if row[0].startswith("# ") and not mostly_comments:
            return BadLine(line, f"{quoted(separator.join(row))} could be a comment or a row. Delete it, or its #.")
    return None


def _false_remark(text: str, rows: list[list[str]], lines: list[int], shape: Shape) -> BadLine | None:
    """Between spaces, the first row whose remark cannot just be left out."""
    width = shape.layout.width
    if shape.separator != " " or not (remarked := [(line, row) for line, row in zip(lines, rows) if len(row) > width]):
        return None
    texts, places, units = text.split("\n"), Places(shape.layout), Units(shape.layout)
    for line, row in remarked:
        if value := places.value_out_of_place(texts[line]):
            problem = f"a cell seems to be blank before {quoted(value)}, so that a remark fills the row. {_WRITE_NA}"
            return BadLine(line, problem)
        if doubt := units.doubt_about(row):
            return BadLine(line, doubt)
    return None


def _for_short(row: list[str], layout: Layout) -> str:
    """The remedy for a row with too few cells between spaces."""
    remedy = "Between spaces, a missing value must be written NA."
    if (
        layout.header is None
        or layout.given_names
        or any(len(line.cells) >= layout.width and layout.profile.is_row(line) for line in layout.body)
    ):
        return remedy
    names = re.split(r"\s{2,}|\t", layout.header.text.lstrip("# ").strip())
    return (
        f"If names hold spaces, give names={names if len(names) == len(row) else '[...]'}, one for each cell. {remedy}"
    )


def _for_long(row: list[str], shape: Shape) -> str:
    """The remedy for a row with too many cells; none if it ends in a remark that can be set apart."""
    layout, width, quotes = shape.layout, shape.layout.width, f"quotes around any cell that holds {shape.separator!r}"
    ends_in_value = width - 1 in layout.profile.looks or (width > PROFILED and look_of(row[width - 1]) == VALUE)
    is_usual = layout.profile.width == len(row) and not layout.given_names
    if is_usual and (look_of(row[-1]) != WORD or layout.may_number_rows):
        if len(row) == width + 1 and layout.header:
            split = "" if shape.separator == " " else f"Put {quotes}. Otherwise a name is lacking. "
            return (
                f"Most rows have as many. {split}If the first column has no name, as with R's row names, give "
                f"names={['unnamed', *shape.names]}; if the last has none, give names={[*shape.names, 'unnamed']}."
            )
        return f"Most rows have as many. Put {quotes}; or if headings are lacking, give names=[...] for all."
    # A separator within an earlier cell would have pushed a value past the end, or into a column of text.
    is_remark = look_of(row[width]) == WORD and layout.profile.is_whole(row[:width])
    if not is_remark:
        return f"Put {quotes}, or correct the line."
    if len(shape.names) > width or (shape.separator == " " and ends_in_value):
        return ""
    with_remarks = f"names={[*shape.names, REMARKS]}"
    if not ends_in_value:
        return f"Put {quotes}. If the last column is not in use, give {with_remarks}."
    return f"It ends in a remark. To set such remarks apart, give {with_remarks}."


def without_blanks(cells: pl.DataFrame, lines: range | Array, line_count: int) -> Chunk:
    if any(not column.has_nulls() and (column.dtype != pl.String or all_start_from(column, "!")) for column in cells):
        return Chunk(cells, lines, line_count)
    blank = np.arange(cells.height)
    for column in sorted(cells, key=lambda column: column.dtype == pl.String):
        left = column if len(blank) == cells.height else column.gather(blank)
        empty = left.str.strip_chars().fill_null("") == "" if left.dtype == pl.String else left.is_null()
        if not len(blank := blank[empty.to_numpy()]):
            return Chunk(cells, lines, line_count)
    if cells.width == 1:  # here a blank line is a missing value, except at the end
        blank = blank[blank == np.arange(cells.height - len(blank), cells.height)]
    keep = np.ones(cells.height, dtype=bool)
    keep[blank] = False
    return Chunk(cells.filter(keep), np.asarray(lines)[keep], line_count, np.asarray(lines)[blank])
