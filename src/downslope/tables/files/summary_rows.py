"""The option that leaves out a totals row together with its kind: the block that it is in, and the other subtotals."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, takewhile

from downslope.tables.dialect import Dialect
from downslope.tables.files.layout import Line
from downslope.tables.files.odd_rows import has_gap_between, skipping
from downslope.tables.table import Place
from downslope.tables.totals import BLOCK_ROWS, SUMMARY_LABELS, TOTAL_WORD

LONGEST_NAME = 3  # Max, Min and n could be cases


def without_summaries(
    place: Place, nearby: Sequence[Line], given: Dialect, lines_with: Callable[[str], Iterable[Line]]
) -> str:
    lines = [line for line in nearby if not line.is_comment]
    at = next((k for k, line in enumerate(lines) if line.number == place.line), None)
    if at is None:
        return ""
    column = next((k for k, cell in enumerate(lines[at].cells) if _is_summary(cell)), 0)

    def label(line: Line) -> str:
        return "".join(line.cells[column : column + 1]).strip()

    gaps = [k for k, pair in enumerate(pairwise(lines), 1) if has_gap_between(*pair, given)]
    first = at - len(list(takewhile(_is_summary, map(label, reversed(lines[:at])))))
    first = max((k for k in gaps if first <= k <= at), default=first)
    while (
        first < at and first not in gaps and len(label(lines[first])) <= LONGEST_NAME and label(lines[first]).istitle()
    ):
        first += 1
    end = at + 1 + len(list(takewhile(_is_summary, map(label, lines[at + 1 :]))))
    word, kind = _kind_of_total(label(lines[at]))
    totals = [line for line in lines_with(word) if _kind_of_total(label(line))[1] == kind] if word else []
    is_alone = all(line.number == place.line for line in totals)
    if is_alone and gaps == [first] and len(lines) - first <= BLOCK_ROWS:
        end = len(lines)  # set apart at the end, whatever the other labels are
    if is_alone and end == len(lines) and end - first > 1 and place.row > at - first:
        return f"rows={place.row - (at - first)}"
    return skipping([*lines[first:end], *totals], given)


def _is_summary(cell: str) -> bool:
    return any(re.search(label, cell) for label in SUMMARY_LABELS)


def _kind_of_total(label: str) -> tuple[str, str]:
    """Its word, and a pattern that "North total" shares with "South total", but "Total" not with "Total knee"."""
    if not (found := re.search(TOTAL_WORD, label := label.lower().rstrip(":"))):
        return "", ""
    return found[0], "*" * (found.start() > 0) + found[0] + "*" * (found.end() < len(label))
