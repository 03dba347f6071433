"""Checking that every pass over a source sees the rows that the first one did."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
from msgspec import field

from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.structs import Frozen

# A query that adds numbers up in another order may change their last digits, and has still given the same rows.
FLOAT64_SLACK, FLOAT32_SLACK = 1e-10, 1e-6
PLACES = 4099  # a prime, so that no usual length of a chunk is a multiple
_PLACE_WEIGHTS = np.cos(np.arange(PLACES) ** 2)  # as good as random
KEEP_IT = "Evaluate it once, with .collect(), .persist() or .compute(), or save it as Parquet, and pass that."


class Mark(Frozen):
    """A fingerprint of some rows. Marks add up, however the rows were cut."""

    rows: int = 0
    sums: Mapping[str, Array] = field(default_factory=dict)  # by column: plain, weighted by place, and their slack

    def __add__(self, other: Mark) -> Mark:
        names = {*self.sums, *other.sums}
        return Mark(self.rows + other.rows, {n: self.sums.get(n, 0.0) + other.sums.get(n, np.zeros(3)) for n in names})

    def same_rows(self, other: Mark) -> bool:
        return self.rows == other.rows and self._agrees(other, 0)

    def same_order(self, other: Mark) -> bool:
        return self.same_rows(other) and self._agrees(other, 1)

    @np.errstate(invalid="ignore")
    def _agrees(self, other: Mark, which: int) -> bool:
        shared = [(sums, other.sums[name]) for name, sums in self.sums.items() if name in other.sums]
        return not any(abs(mine[which] - theirs[which]) > mine[2] for mine, theirs in shared)


@np.errstate(over="ignore", invalid="ignore")
def mark_of(columns: Mapping[str, Array], rows: int, start: int = 0) -> Mark:
    """`start` is the first row's number."""
    places, sums = np.roll(_PLACE_WEIGHTS, -start), {}
    for name, column in columns.items():
        values = column.astype(np.float64, copy=False)
        if not np.isfinite(squares := values @ values):
            values = np.where(np.isfinite(values), values, 0.0)
            squares = values @ values
        rest = rows % PLACES
        by_place = values[: rows - rest].reshape(-1, PLACES).sum(axis=0)
        by_place[:rest] += values[rows - rest :]
        slack = FLOAT32_SLACK if column.dtype == np.float32 else FLOAT64_SLACK
        sums[name] = np.array([by_place.sum(), by_place @ places, slack * np.sqrt(rows * squares)])
    return Mark(rows, sums)


class Passes:
    """What the passes over one source have seen."""

    def __init__(self, name: str, find_order_hazard: Callable[[], str | None] = lambda: None) -> None:
        """`find_order_hazard` names the operation that leaves the row order undefined. It can take a pass."""
        self._name, self._find_order_hazard = name, cache(find_order_hazard)
        self._first: Mark | None = None
        self._order_has_changed = False
        self._order_needed_by = ""

    def record(self, mark: Mark) -> None:
        """At the end of each complete pass."""
        first = self._first = self._first or mark
        if not first.same_rows(mark):
            raise other_rows(self._name, first.rows, mark.rows)
        if not first.same_order(mark):
            self._order_has_changed = True
            if self._order_needed_by:
                raise no_fixed_order(self._name, self._order_needed_by)

    def has_fixed_order(self) -> bool:
        return not (self._order_has_changed or self._find_order_hazard())

    def require_fixed_order(self, needed_by: str) -> None:
        """Now, and in every later pass."""
        if not self.has_fixed_order():
            raise no_fixed_order(self._name, needed_by, self._find_order_hazard())
        self._order_needed_by = needed_by


def other_rows(name: str, first: int, now: int) -> DataError:
    counts = "" if first == now else f" ({first:,}, then {now:,})"
    return DataError(f"{name} gave other rows when it was read again{counts}. {KEEP_IT}")


def no_fixed_order(name: str, needed_by: str, hazard: str | None = None) -> DataError:
    cause = f", because of {hazard}" if hazard else ""
    return DataError(
        f"{name} can give its rows in another order each time{cause}, and {needed_by} depends on their order. {KEEP_IT}"
    )
