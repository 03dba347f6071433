"""Whether a CSV row with too few cells lacks its last ones, or omits an earlier one and so shifts the rest.

Each cell of such a row is compared with its own column and with the columns to its right, as the longer rows have them.
"""

from typing import NamedTuple, Self

import numpy as np
import polars as pl

from downslope.linalg.matrices import Array
from downslope.tables.files.layout import DECORATED, EMPTY, VALUE, WORD, Layout
from downslope.tables.files.text import CACHED_BYTES, count_in
from downslope.tables.spellings import MISSING_AMONG_NUMBERS

MAX_SHIFT = 3  # omitted cells in a row
MAX_REFERENCE_ROWS = 200
MIN_LOOK_CELLS = 3
MIN_RANGE_VALUES = 8  # fewer do not show a column's range or its labels
MIN_TRIMMED_ROWS, MIN_TRIMMED_SHARE = 3, 0.05  # of rows that end at or before a column, in a file that is trimmed


def count_cells(text: str, cells: pl.DataFrame, lines: range | Array, separator: str, mark: str) -> Array | None:
    """Return each row's cell count as written, or None if no row is short.

    `lines` are the rows' line offsets, and `mark` is the missing value that was parsed as null in the last column.
    """
    last, width, has_quotes = cells.to_series(-1), cells.width, '"' in text
    if width < 3 or (isinstance(lines, range) and not last.has_nulls()):  # the slow parser pads with "", not null
        return None
    is_candidate = _flag_blank_cells(last)
    if isinstance(lines, range) and not has_quotes:
        if count_in(text, separator) == cells.height * (width - 1):
            return None
    elif isinstance(lines, range) and _count_line_endings(text, separator + mark) == last.null_count():
        # A short row can end like that too, but then it has no value in the column before.
        is_candidate &= _flag_blank_cells(cells.to_series(-2), mark)
    if not len(rows := is_candidate.arg_true().to_numpy()):
        return None
    characters = np.frombuffer(text.encode() + b"\n", np.uint8)
    line_starts = np.append(0, np.flatnonzero(characters == ord("\n")) + 1)
    separators_before = np.searchsorted(np.flatnonzero(characters == separator.encode()[-1]), line_starts)
    first_lines = rows + lines.start if isinstance(lines, range) else lines[rows]
    quoted_separators, quoted_newlines = (
        _count_in_cells(cells[rows], character) if has_quotes else 0 for character in (separator, "\n")
    )
    counts = np.full(cells.height, width)
    written = separators_before[first_lines + 1 + quoted_newlines] - separators_before[first_lines]
    counts[rows] = np.minimum(written - quoted_separators + 1, width)
    return counts if counts.min() < width else None


def _flag_blank_cells(column: pl.Series, mark: str = "") -> pl.Series:
    return column.is_null() | (column == mark) if column.dtype == pl.String else column.is_null()


def _count_line_endings(text: str, ending: str) -> int:
    count, size = 0, len(ending)
    for start in range(0, len(text), CACHED_BYTES):
        run = np.frombuffer(text[start : start + CACHED_BYTES + size].encode("ascii", "replace"), np.uint8)
        matches = run[size:] == ord("\n")
        for offset, character in enumerate(ending):
            matches &= run[offset : offset + len(matches)] == ord(character)
        count += int(np.count_nonzero(matches))
    return count


def _count_in_cells(cells: pl.DataFrame, character: str) -> Array | int:
    columns = [column for column in cells if column.dtype == pl.String]
    return sum(column.str.count_matches(character, literal=True).fill_null(0).to_numpy() for column in columns)


class _Cells(NamedTuple):
    """Arrays of rows by columns."""

    looks: Array  # VALUE is a plain number here, and DECORATED is any other text that starts with one
    numbers: Array
    hashes: Array

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> Self:
        text = pl.concat([column.cast(pl.String).alias("") for column in frame]).str.strip_chars().fill_null("")
        numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).to_numpy()
        cases = text.is_in(MISSING_AMONG_NUMBERS), np.isfinite(numbers), text.str.contains(r"^\W{0,3}\d")
        looks = np.select(list(map(np.asarray, cases)), [EMPTY, VALUE, DECORATED], WORD)
        arrays = looks, np.where(looks == VALUE, numbers, np.nan), text.hash().to_numpy()
        return cls(*(array.reshape(frame.width, frame.height).T for array in arrays))

    def select(self, rows: Array | slice, columns: slice = slice(None)) -> _Cells:
        return _Cells(*(array[rows, columns] for array in self))


class _Match(NamedTuple):
    """How cells compare with the reference rows of the columns that they are put in."""

    has_look: Array  # whether the column has any cell of that look
    is_known_label: Array
    has_cells: Array  # by column: whether it has enough to show which looks it lacks
    is_categorical: Array  # by column: whether its labels repeat
    distance: Array  # of a number from the column's range
    is_plausible_number: Array
    low: Array  # by column; infinite where there are too few numbers
    high: Array

    @classmethod
    @np.errstate(invalid="ignore", over="ignore")
    def compute(cls, cells: _Cells, reference: _Cells) -> Self:
        has_look = np.zeros((reference.looks.shape[1], WORD + 1), bool)
        columns = np.arange(len(has_look))
        has_look[columns, reference.looks] = True
        is_known, is_categorical = np.zeros(cells.looks.shape, bool), np.zeros(len(columns), bool)
        for column in np.flatnonzero(has_look[:, DECORATED] | has_look[:, WORD]):
            labels = reference.hashes[reference.looks[:, column] > VALUE, column]
            is_known[:, column] = np.isin(cells.hashes[:, column], labels)
            is_categorical[column] = len(labels) >= max(MIN_RANGE_VALUES, 3 * len(np.unique(labels)))
        has_range = (reference.looks == VALUE).sum(axis=0) >= MIN_RANGE_VALUES
        low = np.where(has_range, np.fmin.reduce(reference.numbers), -np.inf)
        high = np.where(has_range, np.fmax.reduce(reference.numbers), np.inf)
        distance = np.maximum(np.maximum(low - cells.numbers, cells.numbers - high), 0)
        is_plausible = distance <= 2 * (high - low)
        has_cells = (reference.looks != EMPTY).sum(axis=0) >= MIN_LOOK_CELLS
        found = has_look[columns, cells.looks], is_known, has_cells, is_categorical
        return cls(*found, distance, is_plausible, low, high)


def find_shifted_row(
    cells: pl.DataFrame, cell_counts: Array, layout: Layout, last_used: int
) -> tuple[int, int, int] | None:
    """Return the first row whose columns in use may be shifted, the column of a doubtful cell, and the shift."""
    head = [line.cells[: cells.width] for line in layout.body if not line.is_comment]
    head_counts = np.array(list(map(len, head)))
    padded = [[*row, *[""] * (cells.width - len(row))] for row in head]
    head_frame = pl.DataFrame(padded, schema=dict.fromkeys(cells.columns, pl.String), orient="row")
    sources = [(_Cells.from_frame(cells), cell_counts), (_Cells.from_frame(head_frame), head_counts)]
    found = []
    for count in np.unique(cell_counts[(cell_counts > 1) & (cell_counts < cells.width)]).tolist():
        source, source_counts = max(sources, key=lambda pair: np.sum(pair[1] > count))
        if not len(longer := np.flatnonzero(source_counts > count)):
            continue
        reference = source.select(np.random.default_rng(0).permutation(longer)[:MAX_REFERENCE_ROWS])
        short = sources[0][0].select(rows := np.flatnonzero(cell_counts == count), slice(count))
        is_trimmed = any(
            np.sum((counts > 1) & (counts <= count)) >= max(MIN_TRIMMED_ROWS, MIN_TRIMMED_SHARE * len(counts))
            for _, counts in sources
        )
        # A row that lacks a column in use is dropped under either reading.
        needs_evidence = is_trimmed or last_used >= count
        own = _Match.compute(short, reference.select(slice(None), slice(count)))
        for shift in range(1, min(MAX_SHIFT, cells.width - count) + 1):
            shifted = _Match.compute(short, reference.select(slice(None), slice(shift, count + shift)))
            is_doubtful = _flag_doubtful_cells(short, own, shifted, last_used, needs_evidence=needs_evidence)
            found += [(int(rows[row]), int(column), shift) for row, column in np.argwhere(is_doubtful)[:1]]
    return min(found, default=None)


def _flag_doubtful_cells(cells: _Cells, own: _Match, shifted: _Match, last_used: int, *, needs_evidence: bool) -> Array:
    """Flag the cells from which the rest of the row fits the shifted columns, where that changes a column in use."""
    is_empty, is_number = cells.looks == EMPTY, cells.looks == VALUE
    is_plausible = np.where(is_number, shifted.is_plausible_number, shifted.is_known_label | ~own.is_known_label)
    fits = is_empty | (shifted.has_look & is_plausible)
    rest_fits = np.logical_and.accumulate(fits[:, ::-1], axis=1)[:, ::-1] & ~is_empty
    are_disjoint = (shifted.low > own.high) | (shifted.high < own.low)
    is_other_label = own.is_categorical & shifted.is_known_label & ~own.is_known_label
    is_misplaced = np.where(is_number, are_disjoint & (shifted.distance < own.distance), is_other_label)
    is_misplaced |= ~own.has_look & own.has_cells
    # The omitted cell can be anywhere before a misplaced one, as long as the cells between fit too.
    has_evidence = np.logical_or.accumulate((is_misplaced & rest_fits)[:, ::-1], axis=1)[:, ::-1]
    is_doubtful = rest_fits & has_evidence if needs_evidence else rest_fits
    is_doubtful[:, last_used + 1 :] = False
    return is_doubtful
