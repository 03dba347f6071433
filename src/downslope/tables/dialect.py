"""The ways that a file is read: as the user gave them, or as a model remembers them of its own file."""

import codecs
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Literal

from downslope.errors import DataError, require_choice, require_count
from downslope.structs import Frozen
from downslope.text import listed

UTF_8 = "utf-8-sig"  # with or without a byte order mark


class Dialect(Frozen):
    """None where nothing is known."""

    missing: tuple[str | float, ...] = ()
    sheet: str | int | None = None
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    date_order: str | None = None  # only ever found, not given: "day first", "month first" or "year first"
    encoding: str | None = None
    units: tuple[tuple[str, str], ...] = ()  # only ever found: by column, the one that its cells had
    na_labels: tuple[str, ...] = ()  # the columns in which NA is a label
    na_missing: tuple[str, ...] = ()  # only ever found: the text columns in which NA was missing
    # These are about one file's lines, so no model remembers them.
    header: int | Literal[False] | None = None
    names: tuple[str, ...] | None = None
    skip: frozenset[int] = frozenset()
    rows: int | None = None

    def __post_init__(self) -> None:
        separator, pattern = self.separator, self.date_format
        if separator is not None and not (isinstance(separator, str) and re.fullmatch(r"[\t !#-/:-~]", separator)):
            raise DataError(f"separator must be one character, such as ',' or ';'; got {separator!r}.")
        if self.decimal is not None:
            require_choice("decimal", self.decimal, (".", ","))
        if pattern is not None and not (isinstance(pattern, str) and "%" in pattern):
            raise DataError(f'date_format must be a pattern such as "%d/%m/%Y"; got {pattern!r}.')
        if self.header is not None and self.header is not False:
            if isinstance(self.header, bool) or not (isinstance(self.header, Integral) and self.header > 0):
                raise DataError(
                    f"header must be the header's line number, counted from 1, or False; got {self.header!r}."
                )
            if self.header in self.skip:
                raise DataError(f"Line {self.header} is both the header and in skip. Take it out of skip.")
        if self.rows is not None:
            require_count("rows", self.rows, 1)
        try:
            "".encode(self.codec)
        except LookupError, TypeError, ValueError:
            raise DataError(f"encoding {self.encoding!r} is not known. Try 'utf-8', 'cp1252' or 'utf-16'.") from None

    def refuse_all_but(self, allowed: Sequence[str], table: str) -> None:
        """Of the options that only some kinds of table take."""
        if self.sheet is not None and "sheet" not in allowed:
            raise DataError(f"sheet was given, but {table} is not a workbook.")
        given = {"header": self.header, "names": self.names, "skip": self.skip or None, "rows": self.rows}
        if refused := [name for name, value in given.items() if value is not None and name not in allowed]:
            raise DataError(
                f"{listed(refused)} cannot be used with {table}, which has its own names and rows. Leave that out."
            )

    @property
    def codec(self) -> str:
        name = codecs.lookup("utf-8" if self.encoding is None else self.encoding).name
        return UTF_8 if name == "utf-8" else name
