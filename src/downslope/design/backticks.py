"""Where a formula fails since a column's name in it needs backticks, saying so."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from downslope.design.calls import NAME, PI, STRING
from downslope.design.formula import MAX_LENGTH, parse
from downslope.errors import ColumnError, DownslopeError, FormulaError
from downslope.tables.names import folded
from downslope.tables.source import Source
from downslope.text import listed, printable, quoted


@contextmanager
def hinting_at_backticks(text: str, source: Source) -> Iterator[None]:
    try:
        yield
    except FormulaError as error:
        names, corrected = _corrected(text, source) if len(text) <= MAX_LENGTH else ([], "")
        if not names:
            raise
        what = "is a column's name, which needs" if len(names) == 1 else "are columns' names, which need"
        kind = ColumnError if isinstance(error, ColumnError) else FormulaError
        raise kind(f"{listed(list(map(quoted, names)))} {what} backticks. Write '{printable(corrected)}'.") from None


def _corrected(text: str, source: Source) -> tuple[list[str], str]:
    """The odd names in the text, and the text with those in backticks, if it can then be read."""
    try:
        pieces = {piece.strip(" `") for marks in ("~+", "~+*:|(),") for piece in re.split(f"[{marks}]", text)}
        columns = source.open(filter(None, pieces)).columns
        odd = [
            name
            for name in columns
            if name.strip() and "`" not in name and _needs_backticks(name) and folded(name) in folded(text)
        ]
        if not odd:
            return [], text
        spellings = "|".join(r"\s+".join(map(re.escape, name.split())) for name in sorted(odd, key=len, reverse=True))
        found: dict[str, Any] = {}

        def in_backticks(match: re.Match[str]) -> str:
            is_argument = text[: match.start()].count("(") > text[: match.start()].count(")")
            if not match["odd"] or (
                is_argument and match[0].isdigit() and not text[: match.start()].rstrip().endswith("(")
            ):
                return match[0]
            found[match[0]] = None
            return f"`{match[0]}`"

        corrected = re.sub(rf"(?i)`[^`]*`|(?<![\w.])(?P<odd>{spellings})(?![\w.])|{STRING}", in_backticks, text)
        source.open(names := parse(corrected).names).positions(names)
    except DownslopeError:
        return [], text
    return list(found), corrected


def _needs_backticks(name: str) -> bool:
    return not re.fullmatch(NAME, name.strip()) or folded(name) in PI
