"""Between spaces, columns that the header does not name, where setting them apart as remarks would mislead."""

import re
from itertools import pairwise

from downslope.tables.files.gaps import spans_in
from downslope.tables.files.layout import PROFILED, REMARKS, VALUE, Layout, look_of
from downslope.text import quoted

_PREFIXED = re.compile(r"[kMGcmµμun]?(V|A|Wh?|g|m|[lL]|s|Hz|Pa|J|N|B|mol|Ω)")
_OTHER_UNITS = {"lb": "g", "lbs": "g", "oz": "g", "mi": "m", "ft": "m", "min": "s", "h": "s", "hr": "s"}
_OTHER_UNITS |= {"°C": "K", "°F": "K"}


def doubt_about(layout: Layout) -> str | None:
    """What is wrong, and what to do."""
    if layout.header is None or layout.given_names is not None:
        return None
    if names := _names_with_spaces(layout.header.text.expandtabs(), layout):
        return (
            "some names seem to hold spaces, and the rows end in a column without a name. "
            f"Give names={[*names, REMARKS]}; or if each word is a name, line them up."
        )
    units = Units(layout)
    return next(filter(None, (units.doubt_about(line.cells) for line in layout.body if not line.is_comment)), None)


def _names_with_spaces(header: str, layout: Layout) -> list[str] | None:
    """The header's names, if wide gaps part them, each stands over its column, and more cells follow in every row."""
    names = list(re.finditer(r"\S+( \S+)*", header))
    if not 1 < len(names) < layout.width or header.lstrip().startswith("#"):
        return None
    rows = [spans_in(line.text) for line in layout.body[:PROFILED] if layout.profile.is_row(line)]
    for spans in rows:
        are_under = all(start < name.end() and name.start() < end for name, (start, end) in zip(names, spans))
        if not (are_under and len(spans) > len(names) and spans[len(names)][0] > names[-1].end()):
            return None
    return [name[0] for name in names] if rows else None


class Units:
    """Those that follow a column's numbers in the first rows, where these are too long."""

    def __init__(self, layout: Layout) -> None:
        self._width, self._usual = layout.width, dict[tuple[int, str], str]()
        for line in reversed(layout.body) if layout.header is not None and layout.given_names is None else ():
            self._usual |= {} if line.is_comment else self._in(line.cells)

    def doubt_about(self, cells: list[str]) -> str | None:
        """If the row has another unit of the same quantity."""
        for place, unit in self._in(cells).items() if self._usual else ():
            if (usual := self._usual.get(place, unit)) != unit:
                return (
                    f"the rows have numbers in both {quoted(usual)} and {quoted(unit)}. Convert them to one unit, and "
                    "leave it out; if these are no units, give their column a name."
                )
        return None

    def _in(self, cells: list[str]) -> dict[tuple[int, str], str]:
        """By column and quantity."""
        units, column = {}, 0
        for before, cell in pairwise(cells[:PROFILED]) if len(cells) > self._width else ():
            base = found[1] if (found := _PREFIXED.fullmatch(cell)) else _OTHER_UNITS.get(cell)
            if not (base and look_of(before) == VALUE):
                column += 1
            elif column < self._width:
                units[column, base] = cell
        return units
