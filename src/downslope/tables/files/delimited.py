"""CSV and its relatives: the separator from the first lines, then the rows in chunks."""

import csv
import os
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from downslope.errors import DataError
from downslope.linalg.threads import thread_map
from downslope.tables.dialect import Dialect
from downslope.tables.files.by_hand import TypedByHand
from downslope.tables.files.chunks import BadLine, Shape, parse_chunk, split_lines
from downslope.tables.files.layout import PROFILED, Layout, Line, find_layout
from downslope.tables.files.text import TextFile
from downslope.tables.files.unnamed import doubt_about
from downslope.tables.table import Batch, Place, Request, select

HEADER_SEARCH_ROWS = 500
HEADER_SEARCH_CHARACTERS = 1 << 18
SEPARATORS = {",": "", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_NUMBERS_APART = re.compile(r"\d {2,}[-+.]?\d")


class DelimitedTable(TypedByHand):
    separator: str
    _last_used: int | None = None  # from the first request, since later passes may ask for only some of its columns

    def __init__(self, file: TextFile, wanted: frozenset[str], given: Dialect, likely: str | None) -> None:
        """`likely` is one more separator to consider."""
        before = given.header - 1 if given.header else 0
        text = file.lines_after(before, HEADER_SEARCH_CHARACTERS)
        declared = re.match(r'"?sep=(.)"?[;,]*\n', text, re.IGNORECASE)
        known = [own for own in dict.fromkeys([*SEPARATORS, likely or ","]) if own in text or own in ",;"]
        known += [" "] * ("\t" in known and " " not in known)
        only = given.separator or (declared and declared[1])
        layouts: dict[str, Layout] = {}
        for separator in [only] if only else known:
            is_found = any(own.matches and len(own.own_names) > 1 for own in layouts.values())
            if separator == ";" and ";" not in text and layouts and (is_found or "," not in text):
                continue  # it would make one column, of a table that has been found or as the comma did
            if layout := find_layout(_lines_in(text, before, separator), wanted, given, spaced=separator == " "):
                layouts[separator] = layout
                if layout.matches == len(wanted) > 1 and _evenness(layout, given.rows) == 1:
                    break
        if not layouts:
            lack = (
                f"has no header on line {given.header}: that line is blank"
                if given.header
                else "is empty: it has no header and no rows"
            )
            raise DataError(f"{file.name} {lack}.")
        self._file, self.separator = file, _best_of(layouts, given.rows)
        super().__init__(file.name, layouts[self.separator], wanted, given)
        if self.separator == " " and (doubt := doubt_about(self._layout)):
            raise DataError(f"{file.name}, line {self.header_line}: {doubt}")
        self.rough_rows = min(os.path.getsize(file.path) * text.count("\n") // len(text), given.rows or 2**62)
        if marks := SEPARATORS.get(self.separator, repr(self.separator)):
            self.quirks = (f"{marks} between cells", *self.quirks)

    def _lines(self, first: int, last: int) -> list[Line]:
        lines = _lines_in(self._file.lines_after(first - 1, HEADER_SEARCH_CHARACTERS), first - 1, self.separator)
        return [line for line in lines if line.number <= last]

    def _lines_with(self, word: str) -> Iterator[Line]:
        before, word = self._layout.start, word.lower()
        for text in self._file.chunks(before, sample=False):
            for number, line in enumerate(text.split("\n") if word in text.lower() else (), before):
                if word in line.lower():
                    yield from _lines_in(line, number, self.separator)
            before += text.count("\n")

    def _batches(self, request: Request) -> Iterator[Batch]:
        positions = self.positions(request.names)
        # Between spaces, a mark must stay, to tell it from a cell that is lacking.
        marks = {name: mark for name, mark in request.floats.items() if not (mark and self.separator == " ")}
        as_text = {position for position, name in zip(positions, request.names) if name not in marks}
        floats = {k: marks[name] for k, name in zip(positions, request.names) if k not in as_text}
        if self._last_used is None:
            self._last_used = max(positions, default=0)
        shape = Shape(self.separator, self.columns, self._layout, request.decimal, max([self._last_used, *positions]))
        parse = partial(parse_chunk, shape=shape, floats=floats)
        texts = self._file.chunks(self._layout.start, sample=request.sample, columns=len(positions))
        line, start, blank, most = self._layout.start + 1, 0, 0, self._given.rows
        for chunk in map(parse, texts) if request.sample else thread_map(parse, texts):
            cells, lines = chunk.cells, chunk.lines
            lines = range(line, line + len(lines)) if isinstance(lines, range) else lines + line
            if self._given.skip and cells.width == 1:  # there, an empty line is a missing value
                kept = ~np.isin(lines, list(self._given.skip))
                cells, lines = cells.filter(kept), np.asarray(lines)[kept]
            if is_last := most is not None and start + len(cells) >= most:
                cells, lines = cells[: most - start], lines[: most - start]
            elif chunk.bad is not None:
                raise self._refusal(chunk.bad, Place.of_line(self.name, line + chunk.bad.offset, start + len(cells)))
            used = select([cells.to_series(position) for position in positions], request.names)
            yield Batch(used, len(cells), start, self.name, lines, cells)
            end = int(lines[-1]) + 1 if is_last else line + chunk.line_count
            blank += int(np.sum(chunk.skipped < end - line)) - sum(
                line <= own < end for own in self._given.skip if cells.width > 1
            )
            line, start = end, start + len(cells)
            self.quirks = tuple(dict.fromkeys(self.quirks + chunk.quirks))
            if is_last:
                break
        self.blank_rows = max(blank, 0)

    def _refusal(self, bad: BadLine, place: Place) -> DataError:
        return DataError(f"{place}: {(bad.may_be_no_row and self.advice(place)) or bad}")


def _lines_in(text: str, before: int, separator: str) -> list[Line]:
    """The first few hundred. `before` lines come before this text."""
    lines: list[Line] = []
    texts = text.split("\n", 4 * HEADER_SEARCH_ROWS)[: 4 * HEADER_SEARCH_ROWS]
    try:
        for first, last, cells in split_lines(text, separator, strict=False):
            if any(map(str.strip, cells)):
                lines.append(Line(before + first + 1, before + last, cells, texts[first] if first < len(texts) else ""))
            if len(lines) == HEADER_SEARCH_ROWS:
                break
    except csv.Error:
        pass  # the lines so far may hold the header, and the fault is reported when its line is parsed
    return lines


def _best_of(layouts: dict[str, Layout], rows: int | None) -> str:
    return max(layouts, key=lambda own: _score(layouts[own], own, rows)) if len(layouts) > 1 else next(iter(layouts))


def _evenness(layout: Layout, rows: int | None) -> float:
    """The share of rows that have a cell for each name."""
    body = layout.body[:rows]
    return sum(len(line.cells) == layout.width for line in body) / (len(body) or 1)


def _score(layout: Layout, separator: str, rows: int | None) -> tuple[object, ...]:
    """How well the separator suits the file."""
    names, body = layout.own_names, layout.body[:rows]
    splits_rows = layout.profile.width > 1 and 2 * sum(len(line.cells) > 1 for line in body) >= len(body)
    is_plausible = layout.matches > 0 or (len(names) > 1 and separator not in " \t" and splits_rows)
    lumps = separator == "\t" and bool(body) and all(_NUMBERS_APART.search(line.text) for line in body[:PROFILED])
    unnamed = names[1:].count("") if separator == "\t" else 0  # as where runs of tabs line the columns up
    return (
        layout.matches,
        is_plausible,
        layout.matches > 0 or len(names) > 1,
        round(_evenness(layout, rows), 1),
        not lumps,
        -unnamed,
        separator != " ",
        len(names),
    )
