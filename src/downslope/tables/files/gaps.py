"""Blank cells between spaces, where the words of a note move up and make the count of cells come out right."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, zip_longest

import polars as pl

from downslope.tables.files.layout import PROFILED, WORD, Layout, look_of
from downslope.tables.spellings import MISSING_AMONG_NUMBERS

_GAP_AND_CELL = re.compile(r'( *)("[^"]*"|\S+)')


def words_among_values(cells: pl.DataFrame, layout: Layout) -> Iterator[tuple[int, int]]:
    """The row and column of each word in a column of values that text would move into."""
    looks = layout.profile.looks
    for k in looks:
        if k < layout.width and (k + 1 not in looks or k + 1 == layout.width) and cells.dtypes[k] == pl.String:
            column = cells.to_series(k)
            odd = ~column.str.contains(r"^\W{0,3}\d")
            if odd.any():
                yield from ((row, k) for row in (odd & ~column.is_in(list(MISSING_AMONG_NUMBERS))).arg_true())


def widest_gaps(layout: Layout) -> list[int]:
    """Before each cell, in the first rows that have no word among their values."""
    rows = [line for line in layout.body[:PROFILED] if layout.profile.is_row(line)]
    gaps = ([len(gap) for gap, _ in _split(line.text)] for line in rows if not layout.profile.count(line.cells)[1])
    return [max(own) for own in zip_longest(*gaps, fillvalue=0)]


def value_after_a_blank(text: str, count: int, widest: list[int]) -> str | None:
    """Among the first `count` cells. A lone word may be a mark for missing, so it takes a gap with room for a cell."""
    for (gap, cell), usual in zip(_split(text)[:count], widest):
        if len(gap) > usual + (max(widest) > 1) and look_of(cell) != WORD:
            return cell
    return None


def _split(text: str) -> list[tuple[str, str]]:
    return _GAP_AND_CELL.findall(text.expandtabs())


class Places:
    """Where the cells of the first rows stand: of those without a remark, if there are any."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @cached_property
    def _usual(self) -> list[tuple[int, int]]:
        """For each column, the widest gap before it and its furthest end."""
        layout = self._layout
        rows = [spans_in(line.text) for line in layout.body[:PROFILED] if layout.profile.is_row(line)]
        plain = [spans for spans in rows if len(spans) == layout.width]
        # Where all have remarks, one of these could itself have a blank, so the middle one stands for them.
        rank = -1 if plain else len(rows) // 2
        gaps = zip(*([start - end for (_, end), (start, _) in pairwise([(0, 0), *spans])] for spans in plain or rows))
        ends = zip(*([end for _, end in spans[: layout.width]] for spans in plain or rows))
        return [(sorted(gap)[rank], sorted(end)[rank]) for gap, end in zip(gaps, ends)]

    def value_out_of_place(self, text: str) -> str | None:
        """In a row with a remark, which may begin with a number: a cell beyond its column, after too wide a gap."""
        is_aligned = any(gap > 1 for gap, _ in self._usual)
        for found, (gap, end) in zip(_GAP_AND_CELL.finditer(text.expandtabs()), self._usual):
            if len(found[1]) > gap + is_aligned and (found.start(2) > end or not is_aligned):
                return found[2]
        return None


def spans_in(text: str) -> list[tuple[int, int]]:
    return [found.span(2) for found in _GAP_AND_CELL.finditer(text.expandtabs())]
