"""Where the table is among the first lines of a text file or a sheet: its header, its rows and their names."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from downslope.errors import DataError
from downslope.structs import Frozen
from downslope.tables.dialect import Dialect
from downslope.tables.names import folded
from downslope.tables.spellings import MISSING_AMONG_NUMBERS
from downslope.text import counted

TIED_ROWS = 100  # ranking them takes time, and titles are never that long
PROFILED = 60  # rows, and columns, that show what a row looks like
REMARKS = "remarks"  # the name that lets a row run on past the last column
EMPTY, VALUE, DECORATED, WORD = range(4)  # what a cell looks like: 5 and 2024-01-31 are values, and $5 is decorated
_VALUE = re.compile(r"[-+]?[\d.,:/ -]*\d\.?([eE][-+]?\d+)?")
_DECORATED = re.compile(r"\W{0,3}\d")
_EDGE = "\uffff"  # which is no character
_BRACKET_AFTER_SPACE = re.compile(r"\s[(\[]")
_PROSE = re.compile(r"\s(the|of|and|for|with|each|this|these|are|were|was|against|versus)\s")
_GROUPS = r"[1-9]\d{0,2}(\%s\d{3})+"


class Line(NamedTuple):
    """One that is not blank. A quoted cell can carry it on to a later number."""

    number: int
    last: int
    cells: list[str]
    text: str = ""  # as it is written, in a text file

    @property
    def is_comment(self) -> bool:
        return self.cells[0] == "#" or self.cells[0].startswith("# ")


def look_of(cell: str) -> int:
    if (cell := cell.strip()) in MISSING_AMONG_NUMBERS:
        return EMPTY
    return VALUE if _VALUE.fullmatch(cell) else DECORATED if _DECORATED.match(cell) else WORD


class Profile(Frozen):
    """What the rows of a table look like."""

    width: int  # their usual number of cells
    looks: dict[int, int]  # by position, for the columns that hold values

    @classmethod
    def of(cls, lines: Sequence[Line]) -> Profile:
        rows = [line.cells for line in lines if not line.is_comment][:PROFILED]
        looks = [list(map(look_of, cells[:PROFILED])) for cells in rows]
        valued = [(len(cells), own) for cells, own in zip(rows, looks) if VALUE in own or DECORATED in own]
        widths = Counter([width for width, _ in valued] or map(len, rows))
        width = max(widths, key=widths.__getitem__, default=0)
        columns = map(Counter, zip(*(own for own_width, own in valued if own_width == width)))
        found = {
            k: max(VALUE, DECORATED, key=n.__getitem__)
            for k, n in enumerate(columns)
            if n[VALUE] + n[DECORATED] >= max(n[WORD], 1)
        }
        return cls(width, found)

    def count(self, cells: Sequence[str]) -> tuple[int, list[str]]:
        """In the columns of values: how many cells are values, and the words."""
        looks = [(look_of(cells[k]), usual, cells[k].strip()) for k, usual in self.looks.items() if k < len(cells)]
        return sum(look in (VALUE, usual) for look, usual, _ in looks), [
            cell for look, _, cell in looks if look == WORD
        ]

    def is_whole(self, cells: Sequence[str]) -> bool:
        """Whether the columns of values hold no word, and the others no value."""
        others = (cell for k, cell in enumerate(cells[:PROFILED]) if k not in self.looks)
        return not self.count(cells)[1] and VALUE not in map(look_of, others)

    def may_be_row(self, line: Line) -> bool:
        """With any value, or with only marks for missing."""
        values, words = self.count(line.cells)
        has_marks = not words and any(line.cells[k].strip() for k in self.looks if k < len(line.cells))
        return not line.is_comment and (values > 0 or has_marks)

    def is_row(self, line: Line) -> bool:
        values, words = self.count(line.cells)
        return not line.is_comment and values > 0 and values >= len(words)


class Layout(Frozen):
    header: Line | None
    own_names: list[str]  # the header's, or made up from positions
    given_names: tuple[str, ...] | None
    above: list[Line]  # titles and comments
    body: list[Line]
    matches: int  # how many of the wanted names the header has
    spaced: bool = False

    @cached_property
    def profile(self) -> Profile:
        return Profile.of(self.body)

    @cached_property
    def may_number_rows(self) -> bool:
        """Whether a first column without a name could be a count of the rows, as R and pandas print one."""
        rows = [line for line in self.body[:PROFILED] if self.profile.is_row(line)]
        return self.given_names is None and any(_are_numbered(rows, self.width, first) for first in (0, 1))

    @property
    def start(self) -> int:
        """How many lines come before the rows."""
        return self.header.last if self.header else self.body[0].number - 1 if self.body else self.above[-1].last

    @property
    def width(self) -> int:
        """The cells of a row. Given names can complete a header that has too few."""
        if self.given_names is None or self.header is None:
            return len(self.own_names)
        may_be_short = self.own_names[-1] and not (self.spaced and self.body)
        needed = max(len(self.own_names) if may_be_short else 0, self.profile.width)
        return len(self.given_names) if needed < len(self.given_names) <= len(self.own_names) else needed

    def names(self, where: str) -> list[str]:
        """There is one more than `width` if rows may end in a remark."""
        if self.given_names is None:
            return self.own_names
        names, width = list(self.given_names), self.width
        is_longer = any(any(line.cells[width:]) for line in self.body if not line.is_comment)
        has_remarks = len(names) == width + 1 and (is_longer or names[-1] == REMARKS or names[:-1] == self.own_names)
        if len(names) != width and not has_remarks:
            raise DataError(
                f"names has {counted(len(names), 'name')}, but the rows of {where} have {counted(width, 'cell')}. "
                "Name every column, in order."
            )
        return names


def find_layout(lines: list[Line], wanted: frozenset[str], given: Dialect, *, spaced: bool = False) -> Layout | None:
    """`wanted` are the (folded) names that the table should have. None if there is no table."""
    if not lines:
        return None
    matches = [0 if spaced and _is_prose(line) else _matches(line, wanted, spaced=spaced) for line in lines]
    if given.header:
        index = next((k for k, line in enumerate(lines) if line.number <= given.header <= line.last), None)
        return None if index is None else _with_header(lines, index, matches[index], given, spaced=spaced)
    most = max(matches)
    if given.header is None and most > (given.names is not None):  # one name alone could be a row's label
        index = _most_like_a_header(lines, [k for k, count in enumerate(matches) if count == most])
        found = _with_header(lines, index, matches[index], given, spaced=spaced)
        if not (lines[index].is_comment and found.body) or found.profile.width <= len(found.own_names):
            return found
    return _by_looks(lines, given, spaced=spaced, is_blind=not wanted)


def _by_looks(lines: list[Line], given: Dialect, *, spaced: bool, is_blind: bool) -> Layout:
    """Where no names show the way, the rows begin at the first line that has values. `is_blind` if none are wanted."""
    profile = Profile.of(lines)
    titles = _titles_above_a_header(lines, profile)
    first = next((k for k in range(titles, len(lines)) if profile.may_be_row(lines[k])), len(lines))
    first += _are_years(lines[first : first + 2])
    least = 1 if first == len(lines) else profile.width - 1 + (spaced or profile.width <= 2)
    counts = [len(_names_in(line, spaced=spaced)) for line in lines[:first]]
    headers = [k for k, n in enumerate(counts) if n == profile.width or (n >= least and not lines[k].is_comment)]
    headers = [k for k in headers if not (spaced and _is_remote_comment(lines[k:first], counts[k:]))]
    headers = headers[
        next((at for at, k in enumerate(headers) if counts[k] == profile.width and not lines[k].is_comment), 0) :
    ]
    if is_blind and spaced and given.header is None and counts[-1:] == [profile.width - 1] and profile.width > 2:
        short = lines[first - 1]  # a header whose first column has no name, unless it is units right under another
        if not short.is_comment and all(lines[k].last + 1 < short.number for k in headers):
            headers = [first - 1]
    if given.header is False:
        first = next((k for k in headers if not lines[k].is_comment), first)  # which is then refused as no row
    elif headers:
        index = headers[-1] if given.names is not None and first < len(lines) else _most_like_a_header(lines, headers)
        return _with_header(lines, index, 0, given, spaced=spaced)
    names = [f"column_{k + 1}" for k in range(profile.width)]
    return Layout(None, names, given.names, lines[:first], lines[first:], 0, spaced)


def _is_prose(line: Line) -> bool:
    """Whether it is a comment in sentences, whose words could match the column names or their count by chance."""
    return line.is_comment and bool(_PROSE.search(line.text))


def _is_remote_comment(lines: list[Line], cell_counts: list[int]) -> bool:
    """Whether the first line is a comment that is prose, or is separated from the rows by text of another width."""
    later_counts = {count for line, count in zip(lines, cell_counts) if any(map(str.isalnum, line.text))}
    return lines[0].is_comment and (_is_prose(lines[0]) or len(later_counts) > 1)


def _titles_above_a_header(lines: list[Line], profile: Profile) -> int:
    """How many there are. They may hold values, as a station's number, but are not as wide as the table."""
    for k, line in enumerate(lines[:PROFILED]):
        if len(line.cells) == profile.width and not line.is_comment:
            return 0 if profile.may_be_row(line) else k
        if profile.is_row(line) and not profile.count(line.cells)[1]:
            break
    return 0


def _with_header(lines: list[Line], index: int, matches: int, given: Dialect, *, spaced: bool) -> Layout:
    body = lines[index + 1 :]
    names = _names_in(lines[index], body[0].cells if body else (), spaced=spaced)
    if _are_numbered(body, len(names), 1) and all(map(_is_quoted_as_by_r, body)):
        names.insert(0, "")
    return Layout(lines[index], names, given.names, lines[:index], body, matches, spaced)


def _are_numbered(rows: list[Line], names: int, first: int) -> bool:
    """Whether each has one cell more than there are names, and starts with its number."""
    return len(rows) > 1 and all(
        len(row.cells) == names + 1 and row.cells[-1] and row.cells[0] == str(k) for k, row in enumerate(rows, first)
    )


def _is_quoted_as_by_r(row: Line) -> bool:
    """R quotes a row's name and no number. Without that, the name that is lacking could as well be the last."""
    return row.text.startswith('"') and any(map(str.isalnum, "".join(row.text.split('"')[::2])))


def _names_in(line: Line, row: Sequence[str] = (), *, spaced: bool) -> list[str]:
    """Between spaces, words in brackets belong to the name before them, unless the `row` has brackets there too."""
    cells = header_cells(line.cells, spaced=spaced)
    if not (spaced and _BRACKET_AFTER_SPACE.search(line.text)):
        return cells
    names = cells[:1]
    for cell in cells[1:]:
        is_open = any(
            names[-1].count(left) > names[-1].count(right) and right in line.text for left, right in ("()", "[]")
        )
        has_column = len(names) < len(row) and row[len(names)].startswith(("(", "["))
        if is_open or (cell.startswith(("(", "[")) and not has_column and not names[-1].endswith((")", "]"))):
            names[-1] += f" {cell}"
        else:
            names.append(cell)
    return names


def _are_years(lines: list[Line]) -> bool:
    """Whether the first line's values are years in order, as in a header, and the next one's are not."""
    values = [[cell.strip() for cell in line.cells if look_of(cell) == VALUE] for line in lines]
    are_years = [len(own) > 1 and all(re.fullmatch(r"(18|19|20)\d\d", cell) for cell in own) for own in values]
    return are_years == [True, False] and values[0] in (sorted(set(values[0])), sorted(set(values[0]), reverse=True))


def _matches(line: Line, wanted: frozenset[str], *, spaced: bool) -> int:
    """The cells are folded as one text, which is several times as quick."""
    joined = _names_in(line, spaced=True) if spaced and _BRACKET_AFTER_SPACE.search(line.text) else []
    text = folded(_EDGE.join(["", *line.cells, *joined]).replace(f"{_EDGE}# ", _EDGE))
    return len(wanted.intersection(text.replace(f" {_EDGE}", _EDGE).replace(f"{_EDGE} ", _EDGE).split(_EDGE)[1:]))


def _most_like_a_header(lines: list[Line], tied: list[int]) -> int:
    """One that is no comment, then the one with the most words, then the first."""

    def rank(index: int) -> tuple[bool, int, int]:
        cells = [cell for cell in header_cells(lines[index].cells) if cell]
        words = {cell for cell in cells if not _VALUE.fullmatch(cell)}
        return bool(cells) and not lines[index].is_comment, len(words), -index

    return tied[0] if len(tied) == 1 else max(tied[:TIED_ROWS], key=rank)


def header_cells(row: Sequence[str], *, spaced: bool = False) -> list[str]:
    """Names without padding, or the `# ` that some programs put before the header."""
    cells = [" ".join(cell.split()) for cell in row]
    if len(cells) > 1 and cells[0] == "#" and spaced:
        return cells[1:]
    if cells and cells[0].startswith("# ") and not cells[0].startswith("# of "):
        cells[0] = cells[0][2:]
    return cells


def decimal_mark(rows: Sequence[Sequence[str]]) -> str | None:
    """The mark that most cells show beyond doubt: 1,5 and 1.234,567 do, 1,234 does not."""
    text = "\n".join(cell.strip() for row in rows[:200] for cell in row[:200])
    if "," not in text and not re.search(r"\.\d{3}\.", text):  # nothing speaks for the comma, so one cell settles it
        return "." if re.search(_beyond_doubt(".", ","), text) else None
    points, commas = (len(re.findall(_beyond_doubt(*marks), text)) for marks in (".,", ",."))
    return None if points == commas else "." if points > commas else ","


def _beyond_doubt(mark: str, other: str) -> str:
    plain = rf"\d*\{mark}(\d{{1,2}}|\d{{4,}})|(0|\d{{4,}})\{mark}\d+"
    return rf"(?m)^-?({plain}|{_GROUPS % other}\{mark}\d+|{_GROUPS % other}\{other}\d{{3}})$"
