"""Matching the names that users type to a table's columns."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from downslope.errors import ColumnError
from downslope.text import listed, quoted


def folded(name: str) -> str:
    """A name without its padding, letter case and way of storing accents."""
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


def find_columns(names: Sequence[str], columns: Sequence[str], where: str) -> list[int]:
    """Each name's position. An exact match wins; failing that, padding and letter case are ignored."""
    places = dict(zip(columns, count()))
    if len(places) == len(columns) and all(name in places for name in names):
        return [places[name] for name in names]
    alike = defaultdict(list)
    for position, column in enumerate(columns):
        alike[folded(column)].append(position)
    positions = []
    for name in names:
        found = alike.get(folded(name), [])
        found = [position for position in found if columns[position] == name] or found
        if not found:
            raise ColumnError(f"There is no column {quoted(name)} in {where}. {_suggestion(name, columns)}")
        if len(found) > 1:
            spellings = " and ".join(quoted(columns[position]) for position in found[:3])
            raise ColumnError(f"{quoted(name)} could be any of the columns {spellings} in {where}. Rename one.")
        positions.append(found[0])
    return positions


def _suggestion(name: str, columns: Sequence[str]) -> str:
    from difflib import get_close_matches

    by_fold = {folded(column)[:200]: column for column in columns}
    close = get_close_matches(folded(name)[:200], by_fold, n=1)
    close = close or [fold for fold in by_fold if folded(name) in fold.replace("-", " ").split()]
    if not close:
        return f"Its columns are {listed([quoted(column) for column in columns], 12)}."
    column = by_fold[close[0]]
    backticks = "" if column.isidentifier() else f" In a formula, write it in backticks: `{listed([column])}`."
    return f"Did you mean {quoted(column)}?{backticks}"
