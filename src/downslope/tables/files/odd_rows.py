"""Lines that are no rows: units, more headers, another table, notes. Each has an option to get past it."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from downslope.tables.dialect import Dialect
from downslope.tables.files.layout import WORD, Layout, Line, header_cells, look_of
from downslope.tables.names import folded
from downslope.tables.table import Advice, Place
from downslope.text import counted, listed, quoted

_RDB_FORMAT = re.compile(r"\d+[sdn]")  # a column's width and type, under the header of a USGS file
FOOTER_LINES = 20


def advice_on(
    place: Place,
    nearby: Sequence[Line],
    layout: Layout,
    given: Dialect,
    wanted: frozenset[str],
    lines_with: Callable[[str], Iterable[Line]],
) -> Advice | None:
    """For the line at that place, among those `nearby`. None if it looks like a row."""
    lines = [line for line in nearby if line.number > layout.start and not line.is_comment]
    at = next((k for k, line in enumerate(lines) if line.number <= place.line <= line.last), None)
    if at is None or not (layout.profile.looks or place.row == 0):
        return None
    footer = _footer(lines, layout, given)

    def is_odd(line: Line) -> bool:
        return not layout.profile.is_row(line) or _repeats_header(line, layout) or line in footer

    if not is_odd(lines[at]):
        return None
    first = at - len(list(takewhile(is_odd, reversed(lines[:at]))))
    odd = list(takewhile(is_odd, lines[first:]))
    is_end = first + len(odd) == len(lines)
    if not (is_end or any(_has_words(line, layout) for line in odd)):
        return None
    if (rows := place.row - (at - first)) <= 0:
        return _under_the_header(odd, layout, given, wanted) if layout.profile.looks else None
    has_gap = first > 0 and has_gap_between(lines[first - 1], odd[0], given)
    if all(_repeats_header(line, layout) for line in odd):
        word = max(" ".join(odd[0].cells).replace('"', " ").split(), key=len)
        option = skipping([*odd, *(line for line in lines_with(word) if _repeats_header(line, layout))], given)
        if not has_gap:
            return Advice("the header is repeated here.", "To read on past it", option)
        choice = f"If the same table goes on, give {option}. If a second table starts, to read only the first"
        return Advice("the header is repeated here, after a blank line.", choice, f"rows={rows}")
    return _among_the_rows(odd, rows, layout, given, has_gap=has_gap, is_end=is_end)


def _footer(lines: list[Line], layout: Layout, given: Dialect) -> list[Line]:
    """The lines after the last gap, if each starts with a word where the rows have a value."""
    gap = next((k for k in range(len(lines) - 1, 0, -1) if has_gap_between(lines[k - 1], lines[k], given)), 0)
    are_labelled = 0 in layout.profile.looks and all(look_of(line.cells[0]) == WORD for line in lines[gap:])
    return lines[gap:] if gap and are_labelled and len(lines) - gap <= FOOTER_LINES else []


def _has_words(line: Line, layout: Layout) -> bool:
    """Rather than only marks, or values such as <0.5."""
    is_sentence = len(line.cells) == 1 < layout.width and bool(re.search(r"[^\W\d]{4}", line.cells[0]))
    are_formats = all(map(_RDB_FORMAT.fullmatch, line.cells))
    return is_sentence or are_formats or bool(layout.profile.count(line.cells)[1]) or _repeats_header(line, layout)


def _under_the_header(odd: list[Line], layout: Layout, given: Dialect, wanted: frozenset[str]) -> Advice:
    if all(len(line.cells) == 1 < layout.width for line in odd):
        return Advice(f"{_shown(odd[0])} looks like a title, not data.", "To leave it out", skipping(odd, given))
    if layout.header is None:
        return Advice(f"{_shown(odd[0])} looks like a header.", "To read it as one", f"header={odd[0].number}")
    places = {folded(name): place for place, name in enumerate(layout.own_names)}
    for line in reversed(odd) if given.header is None and given.names is None else ():
        names = map(folded, header_cells(line.cells))
        if any(name in wanted and places.get(name) != place for place, name in enumerate(names)):
            both = f"lines {layout.header.number} and {line.number}"
            found = f"the headers are stacked: {both} both have names in use, in different columns."
            return Advice(found, "To go by the lower one", f"header={line.number}")
    if len(odd) == 1:
        found = f"{_shown(odd[0])} looks like a row of units or a second header, not data."
    else:
        found = f"the header is stacked on {len(odd)} more rows of headings or units, such as {_shown(odd[0])}."
    return Advice(found, f"To leave {'it' if len(odd) == 1 else 'them'} out", skipping(odd, given))


def _among_the_rows(
    odd: list[Line], rows: int, layout: Layout, given: Dialect, *, has_gap: bool, is_end: bool
) -> Advice | None:
    counts, first_only = (
        [layout.profile.count(line.cells) for line in odd],
        f"To read only the {counted(rows, 'row')} above",
    )
    are_repeats = [_repeats_header(line, layout) for line in odd]
    if any(values for values, _ in counts) and not (has_gap or are_repeats[0]):
        return None  # rows with many marks for missing
    are_headers = [is_repeat or len(set(words)) > 1 for (_, words), is_repeat in zip(counts, are_repeats)]
    is_title = sum(map(bool, map(str.strip, odd[0].cells))) == 1 < layout.width or len(odd[0].cells) != layout.width
    if is_end and (has_gap or is_title or any(are_headers)):
        note = odd[are_repeats.index(False)]
        return Advice(f"{_shown(note)} looks like a note below the table.", first_only, f"rows={rows}")
    if has_gap or any(are_repeats) or (any(are_headers) and len(odd) <= 3):
        header = next((line for line, is_header in zip(odd, are_headers) if is_header), odd[-1])
        return Advice(
            f"a second table seems to start at line {odd[0].number}, headed {_shown(header)}.",
            first_only,
            f"rows={rows}",
        )
    if is_title:
        return Advice(
            f"{_shown(odd[0])} looks like a heading between the rows.", "To leave it out", skipping(odd[:1], given)
        )
    return None


def has_gap_between(line: Line, later: Line, given: Dialect) -> bool:
    return later.number > line.last + 1 and later.number - 1 not in given.skip


def _repeats_header(line: Line, layout: Layout) -> bool:
    return layout.header is not None and _filled(line) == _filled(layout.header)


def _filled(line: Line) -> list[str]:
    return [folded(cell) for cell in line.cells if cell.strip()]


def _shown(line: Line) -> str:
    return quoted(listed([cell.strip() for cell in line.cells if cell.strip()], 4))


def skipping(lines: Iterable[Line], given: Dialect) -> str:
    """With those that are skipped already, so that it can be given as it stands."""
    numbers = given.skip.union(*(range(line.number, line.last + 1) for line in lines))
    return f"skip={sorted(numbers)}"
