"""Finding the totals rows that spreadsheets have, which would otherwise be fitted as one huge case.

The numbers raise a suspicion. Unless they leave no doubt, the row's label must then confirm it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import product, repeat
from typing import NamedTuple

import numpy as np

from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.structs import Frozen
from downslope.text import quoted

_TOTAL = "(grand |sub-? ?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|gesamtsumme)"
TOTAL_WORD = rf"(?i)^\s*{_TOTAL}\b|\btotal:?\s*$"
_SUM_LABEL = rf"{TOTAL_WORD}|^\s*(all|overall)\W*$"
_TOTAL_ALONE = rf"(?i)^\s*{_TOTAL}\W*$"
_MEAN_LABEL = r"(?i)^\s*(average|mean|avg|mittelwert|durchschnitt)\W*$"
_MEDIAN_LABEL = r"(?i)^\s*(median\W*|50%\s*)$"
_COUNT_LABEL = r"(?i)^\s*(n|count|obs|observations|anzahl)\W*$"
_LEAST_LABEL, _MOST_LABEL = r"^\s*(?i:min(imum)?)\W*$", r"^\s*(?i:max(imum)?)\W*$"
_NO_NAME = r"^(?!\s*(Max|Min)\s*$)"
_DEVIATION_LABEL = r"(?i)^\s*(sd|std|st(d|andard)?\.? ?dev(iation)?)\W*$"

_OTHER_LABEL = (
    r"(?i)^\s*(sem?|st(d|andard)?\.? ?err(or)?|var(iance)?|cv|range|mode|iqr|q[13]|[27]5%|skew(ness)?|kurt(osis)?)\W*$"
)
SUMMARY_LABELS = (
    _SUM_LABEL,
    _MEAN_LABEL,
    _DEVIATION_LABEL,
    _MEDIAN_LABEL,
    _COUNT_LABEL,
    _LEAST_LABEL,
    _MOST_LABEL,
    _OTHER_LABEL,
)

COLUMNS = 6  # more would add time, and no evidence
TOP_ROWS = 20_000  # searched for a first subtotal
COMPARED_ROWS = 500  # searched for other rows with a suspect's label
END_ROWS = 4  # at each end: a total, an average and a remark or two
BLOCK_ROWS = 12  # of statistics under a table
BOTTOM_ROWS = BLOCK_ROWS + 1
LEAST_ROWS = 5  # fewer small numbers add up to the next by chance
LEAST_STEPS = 12  # and so do small counts, whose sum is only a few of their steps
EXACT = 1e-5  # a sum in float32, or of numbers that were rounded afterwards
SHOWN_WHOLE = 1e4  # from here, a sum may be shown without its decimals and still be unmistakable
ROUNDED = 1e-2  # a sum shown to few digits
OUTDATED = 0.75  # a row called just "Total" is one from this share of the sum, as after rows were added or removed
SMALL_ENDS = 3.1  # a total is a third of the whole at the least, which is below subtotals
FAR_BEYOND = 5  # times every other row, for a sum in one column to be enough
LEAST_TIE_PROBABILITY = 0.01  # below it, a row labelled Max that ties every maximum is no coincidence
QUICKLY_SUMMED = 1 << 16  # rows


class RowText(NamedTuple):
    number: int
    place: str
    cells: Sequence[object]
    leaving_out: Callable[[], str] = str  # gives the option that does, if there is one
    add_quirk: Callable[[str], object] = str  # reports an ambiguity in the fit's notes


class Suspect(NamedTuple):
    number: int
    label: str | None  # a pattern that one of its cells must match; None if the numbers are proof enough
    followers: tuple[int, ...] = ()  # the rows that could be the next subtotal
    needs_company: bool = False  # a person called Max may tie for the most, so a second such row must be found
    note_only: bool = False  # it has no such company


class Stretch(Frozen):
    """Consecutive rows: their sums, and the rows at each end. NaN is missing."""

    start: int
    count: int
    sums: Array
    top: Array
    bottom: Array
    peak: tuple[float, int]  # the first column's largest magnitude, and its row number; not searched in `top`

    def merge(self, later: Stretch) -> Stretch:
        top = self.top if self.count >= TOP_ROWS else np.vstack([self.top, later.top])[:TOP_ROWS]
        bottom = np.vstack([self.bottom, later.bottom])[-BOTTOM_ROWS:]
        peak = max(self.peak, later.peak)
        return Stretch(self.start, self.count + later.count, self.sums + later.sums, top, bottom, peak)


class Ledger(Frozen):
    """All the rows so far, those of the latest file, and the suspects in the files before it."""

    whole: Stretch
    file: Stretch
    file_start: int
    suspects: tuple[Suspect, ...] = ()

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def of(
        cls, columns: Sequence[Array], start: int = 0, file_start: int = 0, sums: Sequence[float | None] = ()
    ) -> Ledger | None:
        """`sums` are those that are known already."""
        if not (columns and len(columns[0])):
            return None

        def rows(which: slice) -> Array:
            return np.array([column[which] for column in columns[:COLUMNS]], np.float64).T

        top = rows(slice(max(0, TOP_ROWS - (start - file_start))))
        totals = [
            _sum(column) if known is None else known for column, known in zip(columns[:COLUMNS], sums or repeat(None))
        ]
        peak = _find_peak(columns[0], totals[0], start) if start + len(columns[0]) > TOP_ROWS else (0.0, start)
        stretch = Stretch(start, len(columns[0]), np.array(totals), top, rows(slice(-BOTTOM_ROWS, None)), peak)
        return cls(stretch, stretch, file_start)

    @np.errstate(over="ignore", invalid="ignore")
    def merge(self, later: Ledger) -> Ledger:
        whole, suspects = self.whole.merge(later.whole), self.suspects + later.suspects
        if later.file_start == self.file_start:
            return Ledger(whole, self.file.merge(later.file), self.file_start, suspects)
        return Ledger(whole, later.file, later.file_start, (*suspects, *_suspects(self.file)))

    def refuse_totals(self, describe: Callable[[Sequence[int]], Iterable[RowText]]) -> None:
        suspects = {*self.suspects, *_suspects(self.file)}
        if self.whole.count > self.file.count:
            suspects.update(_suspects(self.whole))
        numbers = {suspect.number for suspect in suspects}
        first_rows = cache(lambda: list(describe(range(min(self.whole.count, COMPARED_ROWS)))))
        labelled: dict[int, DataError] = {}
        for row in describe(sorted(numbers)) if suspects else ():
            own = [suspect for suspect in suspects if suspect.number == row.number]
            for (column, cell), suspect in product(enumerate(map(str, row.cells)), own):
                if suspect.label and re.search(suspect.label, cell):
                    # A label that ordinary rows have too, such as "Average" health, is a level.
                    alike = [other.number for other in first_rows() if str(other.cells[column]) == cell]
                    if next((n for n in alike if n not in numbers), None) in (None, *suspect.followers):
                        if suspect.needs_company:
                            row.add_quirk(f"a row labelled {cell.strip()!r} kept, although it could be a summary row")
                        if suspect.note_only:
                            continue
                        labelled[row.number] = _refusal(row, f"the row labelled {quoted(cell)}", "rename it")
                        if len(labelled) > 1 or not suspect.needs_company:
                            raise labelled[min(labelled)]
            if any(suspect.label is None for suspect in own):
                raise _refusal(row, "this row, the sum of the others,", "move it away from the table's end")


def _sum(column: Array) -> float:
    total = column.sum(dtype=np.float64)
    return total if np.isfinite(total) else np.nansum(column, dtype=np.float64)


def _find_peak(column: Array, total: float, start: int) -> tuple[float, int]:
    """Return the magnitude and row number of the extreme that has the sign of `total`."""
    find_extreme = np.argmin if total < 0 else np.argmax
    if np.isnan(column[index := int(find_extreme(column))]):
        index = int(find_extreme(np.nan_to_num(column)))
    return abs(float(np.nan_to_num(column[index]))), start + index


def may_end_in_total(y: Array) -> bool:
    """A look at one column, which spares nearly all arrays the rest."""
    first, last = float(y[0]), float(y[-1])
    if len(y) > QUICKLY_SUMMED and max(abs(first), abs(last)) <= 2 * float(
        np.abs(y[1 : -1 : len(y) // 64], dtype=float).max()
    ):
        return False
    half = float(np.einsum("i->", y, dtype=np.float64)) / 2  # which, unlike sum, never warns of overflow
    return min(abs(first - half), abs(last - half)) <= ROUNDED * abs(half)


@np.errstate(all="ignore")
def _suspects(rows: Stretch) -> list[Suspect]:
    if rows.count < 3:
        return []
    top = np.where(np.isnan(rows.top), 0.0, rows.top)
    ends = np.abs(top[:END_ROWS]).sum(axis=0) + np.fmax(np.abs(rows.bottom[-END_ROWS:]), 0.0).sum(axis=0)
    ends_are_small = (np.abs(rows.sums) > SMALL_ENDS * ends).all()
    found = [*([] if ends_are_small else _sums_at_the_ends(rows, top)), *_sum_in_the_middle(rows, top)]
    sums = (Suspect(rows.start + int(position), label) for position, label in found)
    return [
        *sums,
        *(_statistics(rows, top) if rows.count <= TOP_ROWS else _find_summaries_in_long_table(rows)),
        *_subtotals(rows, top),
    ]


def _sums_at_the_ends(rows: Stretch, top: Array) -> Iterator[tuple[int, str | None]]:
    """Each row near an end, against the sum of the rows that are left without it and without up to a few more."""
    reach = min(END_ROWS, rows.count - 2)
    first, last = rows.top[:reach], rows.bottom[::-1][:reach]
    ends = np.concatenate([first, last])
    above, below = np.tri(reach + 1, reach, -1) @ np.where(np.isfinite(ends), ends, 0.0).reshape(2, reach, -1)
    cut_above, cut_below = np.indices((reach + 1, reach + 1)).reshape(2, -1)
    rests, counts = rows.sums - above[cut_above] - below[cut_below], rows.count - cut_above - cut_below
    depth = np.arange(reach)[:, None]
    is_outside = np.concatenate([depth < cut_above, depth < cut_below]) & (counts >= 2)
    positions = [*range(reach), *range(rows.count - 1, rows.count - 1 - reach, -1)]
    shares = ends[:, None] / rests
    worth_a_look = is_outside & (_near_a_total(shares).any(axis=2) | (shares >= OUTDATED).all(axis=2))
    for end, cut in np.argwhere(worth_a_look):
        others = top[cut_above[cut] : rows.count - cut_below[cut]]
        for label in _labels_that_confirm(ends[end], rests[cut], counts[cut], others):
            if label or not _doubles(first if end < reach else last):
                yield positions[end], label


def _sum_in_the_middle(rows: Stretch, top: Array) -> Iterator[tuple[int, str]]:
    """Sorting a table can leave its total anywhere."""
    position = int(np.argmin(np.abs(2 * top[:, 0] - rows.sums[0])))
    if abs(2 * top[position, 0] / rows.sums[0] - 1) <= EXACT:
        others = np.delete(top, position, axis=0)
        if _labels_that_confirm(rows.top[position], rows.sums - top[position], rows.count - 1, others):
            yield position, _SUM_LABEL


def _labels_that_confirm(row: Array, sums: Array, count: int, others: Array) -> list[str | None]:
    """`sums` are of `count` other rows, and `others` are the first of those."""
    if np.isnan(row).any():  # it will be left out anyway
        return []
    compared = (row != 0) | (sums != 0)
    row, sums, others = row[compared], sums[compared], others[:, compared]
    largest = np.abs(others).max(axis=0)
    shares = row / sums
    stands_out = np.abs(row) > largest
    labels: list[str | None] = []
    if (_near_a_total(shares) & stands_out).any() or (len(row) and (np.abs(shares - 1) <= ROUNDED).all()):
        labels.append(_SUM_LABEL)
    if stands_out.any() and (shares >= OUTDATED).all():
        labels.append(_TOTAL_ALONE)
    shown_whole = (row == np.round(row)) & (np.abs(row) >= SHOWN_WHOLE) & (np.abs(row - sums) <= 0.5)
    exact = (np.abs(shares - 1) <= EXACT) | shown_whole
    in_most_columns = exact.sum() >= 2 and 2 * exact.sum() > len(row)
    beside_averages = (exact | (np.abs(shares * count - 1) <= ROUNDED)).all()
    far_beyond = (exact & (np.abs(row) > FAR_BEYOND * largest)).any()
    if count >= LEAST_ROWS and (in_most_columns or (beside_averages and far_beyond)):
        telling = exact & stands_out & (np.abs(row) >= LEAST_STEPS * _finest_step(others))
        labels += [None] if telling.any() else []
    return labels


def _near_a_total(shares: Array) -> Array:
    """Below subtotals, the rest add up to twice the total."""
    return (np.abs(shares - 1) <= ROUNDED) | (np.abs(2 * shares - 1) <= ROUNDED)


def _finest_step(rows: Array) -> Array:
    steps = np.diff(np.sort(rows, axis=0), axis=0)
    return np.nan_to_num(np.where(steps > 0, steps, np.inf).min(axis=0), posinf=0.0)


def _doubles(end: Array) -> bool:
    """In 1, 2, 4, 8 and so on, each row is the sum of those before it, and none is a total."""
    return len(end) > 2 and bool(np.allclose(end[:2], 2 * end[1:3], rtol=ROUNDED, atol=0))


def _subtotals(rows: Stretch, top: Array) -> Iterator[Suspect]:
    """The first subtotal is the sum of two or more rows above it, or stands first and is the sum of some below."""

    def sums_since(first: int) -> list[int]:
        if not _agree(rows.top[first + 1 :, :1], np.cumsum(top[first:-1, :1], axis=0)).any():  # a quick look first
            return []
        return (first + 1 + np.flatnonzero(_agree(rows.top[first + 1 :], np.cumsum(top[first:-1], axis=0)))).tolist()

    for position in [position for position in sums_since(0) if position > 1][:END_ROWS]:
        followers = [rows.start + later for later in sums_since(position + 1) if later > position + 2]
        yield Suspect(rows.start + position, TOTAL_WORD, tuple(followers))
    for length in np.flatnonzero(_agree(rows.top[0, :1], np.cumsum(top[1:, :1], axis=0)[1:]))[:END_ROWS] + 2:
        if _agree(rows.top[0], top[1 : length + 1].sum(axis=0)):
            yield Suspect(rows.start, TOTAL_WORD, (rows.start + int(length) + 1,))


def _statistics(rows: Stretch, filled: Array) -> Iterator[Suspect]:
    """Each of the last rows of a short table, against the statistics of the rows above any that could start a block."""
    top, depth = rows.top, min(BLOCK_ROWS, rows.count - 2)
    first, present = rows.count - depth, ~np.isnan(rows.top)
    last = top[first:, None]  # by row, by the start of the block, by column

    def above(cells: Array, fold: np.ufunc = np.add) -> Array:
        return fold.accumulate(np.concatenate([fold.reduce(cells[:first], keepdims=True), cells[first:-1]]))

    counts, centred = above(present), (filled - filled[0]) * present
    means = above(filled) / counts
    deviations = np.sqrt((above(centred**2) - above(centred) ** 2 / counts) / (counts - 1))
    plain = np.array([counts, above(top, np.fmin), above(top, np.fmax)])
    is_count, is_least, is_most = (np.abs(last - plain[:, None]) <= EXACT * np.abs(last)).all(axis=-1)
    agreeing = {
        _MEAN_LABEL: _agree(last, means, ROUNDED),
        _DEVIATION_LABEL: _agree(last, deviations, ROUNDED + 1 / rows.count),  # over n or over n - 1
        _COUNT_LABEL: is_count,
        _LEAST_LABEL: is_least,
        _MOST_LABEL: is_most,
    }
    if rows.count <= COMPARED_ROWS:
        lower, higher = (above(beyond(top.T[:, None], last.T.swapaxes(1, 2)).T) for beyond in (np.less, np.greater))
        is_median = (2 * np.maximum(lower, higher) <= counts[:, None]) & present[first:]
        agreeing[_MEDIAN_LABEL] = is_median.all(axis=-1).T
    labels, found = list(agreeing), []
    for kind, position in np.argwhere(np.tril(np.array(list(agreeing.values()))).any(axis=-1)).tolist():
        row = first + position
        may_tie = labels[kind] in (_LEAST_LABEL, _MOST_LABEL) and _may_tie(top[row], top[:row])
        found.append(Suspect(rows.start + row, labels[kind], needs_company=may_tie))
    yield from (Suspect(own.number, f"{_NO_NAME}{own.label}") for own in found if own.needs_company)
    is_alone = len({own.label for own in found}) == 1
    yield from (own._replace(note_only=is_alone and own.needs_company) for own in found)
    if _agree(top[0], (rows.sums - filled[0]) / counts[-1], ROUNDED):
        yield Suspect(rows.start, _MEAN_LABEL)


def _may_tie(row: Array, rows: Array) -> bool:
    """Whether a real case could well equal the extreme of every column, as on a scale from 1 to 5."""
    if np.isclose(rows, row, rtol=EXACT, atol=0).mean(axis=0).prod() < LEAST_TIE_PROBABILITY:
        return False
    spans = np.fmax.reduce(rows) - np.fmin.reduce(rows)
    return len(row) < 2 or bool((row == np.round(row)).all() and (spans < LEAST_STEPS).all())


def _find_summaries_in_long_table(rows: Stretch) -> Iterator[Suspect]:
    """Among so many rows, only a summary far outside the data changes the fit: a sum, a count or a deviation."""
    last_rows, first_number = rows.bottom[1:], rows.start + rows.count - BLOCK_ROWS
    is_count = ((last_rows < rows.count) & (last_rows >= rows.count - BLOCK_ROWS)).all(axis=1)
    yield from (Suspect(first_number + int(index), _COUNT_LABEL) for index in np.flatnonzero(is_count))
    columns = np.hstack([rows.top.T, rows.bottom[:1].T])  # with a late row, in case a column has a trend
    low, high = np.fmin.reduce(columns, axis=1), np.fmax.reduce(columns, axis=1)
    is_outlier = ((last_rows < 2 * low - high) | (last_rows > 2 * high - low)).any(axis=1)
    yield from (Suspect(first_number + int(k), label) for k in np.flatnonzero(is_outlier) for label in SUMMARY_LABELS)
    if abs(2 * rows.peak[0] / np.abs(rows.sums[0]) - 1) <= EXACT:
        yield Suspect(rows.peak[1], _SUM_LABEL)


def _agree(row: Array, expected: Array, tolerance: float = ROUNDED / 10) -> Array:
    return (np.abs(row - expected) <= tolerance * np.abs(expected)).all(axis=-1) & (expected != 0).any(axis=-1)


def _refusal(row: RowText, which: str, remedy: str) -> DataError:
    removal = "Delete it and any like it" + (f", or give {option}" if (option := row.leaving_out()) else "")
    return DataError(
        f"{row.place}: {which} looks like a totals row, and would distort the fit. {removal}; "
        f"if it is a real case, {remedy}."
    )
