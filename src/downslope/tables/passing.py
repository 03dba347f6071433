"""The types of a text file's columns that no model reads, for passing them on to a format that has types.

A column becomes numbers only if that loses nothing, so 007 and a 20-digit identifier stay text.
"""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from downslope.linalg.parts import Parts
from downslope.tables.cleaning import tidy
from downslope.tables.spellings import MISSING_AMONG_NUMBERS, Numbers
from downslope.tables.table import SAMPLE_ROWS, Batch

EMPTY, WHOLE, REAL, TEXT = range(4)  # each holds those before it
_WHOLE, _LIKE_A_CODE = r"^-?(0|[1-9][0-9]*)$", r"^[-+]?0[0-9]|^[-+]?[0-9]{16,}$|^\+[0-9]+$"


class Passing(NamedTuple):
    decimal: str
    marks: tuple[str, ...]  # the user's, for missing

    def kinds(self, batches: Parts[Batch], positions: Iterable[int]) -> dict[int, int]:
        """The batches have their cells."""
        wanted = list(positions)
        found = batches.reduce(
            lambda batch: [self._kind(batch.cells.to_series(k)) for k in wanted] if batch.cells is not None else None,
            lambda first, second: list(map(max, first, second)),
        )
        return dict(zip(wanted, found or []))

    def typed(self, cells: pl.Series, kind: int) -> pl.Series:
        if kind not in (WHOLE, REAL):
            return cells
        return self._tidy(cells).cast(pl.Int64) if kind == WHOLE else Numbers(self.decimal).parse(self._tidy(cells))

    def _tidy(self, cells: pl.Series) -> pl.Series:
        return tidy(cells, (*MISSING_AMONG_NUMBERS, *self.marks))

    def _kind(self, cells: pl.Series) -> int:
        if len(cells) > SAMPLE_ROWS and self._kind(cells[:SAMPLE_ROWS]) == TEXT:
            return TEXT
        if not len(text := self._tidy(cells).drop_nulls()):
            return EMPTY
        if not text.cast(pl.Int64, strict=False).has_nulls() and text.str.contains(_WHOLE).all():
            return WHOLE
        if text.str.contains(_LIKE_A_CODE).any() or Numbers(self.decimal).parse(text).has_nulls():
            return TEXT
        # With the other mark, as in 1,250, it could be a thousand times off.
        return TEXT if text.str.contains("," if self.decimal == "." else ".", literal=True).any() else REAL
