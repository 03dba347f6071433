"""Find the row of the same unit that lies a given number of periods away. NumPy only, so records can use it too."""

from collections.abc import Sequence

import numpy as np

from downslope.linalg.matrices import Array

DENSE_SLOTS_PER_ROW = 8  # up to this, a lookup table replaces sorting


def encode_integers(values: Array) -> tuple[Array, Array]:
    """Return the sorted distinct values, and each value's index among them."""
    if not len(values) or (span := int(values.max()) - (low := int(values.min()))) > DENSE_SLOTS_PER_ROW * len(values):
        return np.unique(values, return_inverse=True)
    is_present = np.zeros(span + 1, bool)
    is_present[offsets := values - low] = True
    return np.flatnonzero(is_present) + low, (np.cumsum(is_present) - 1).take(offsets)


def combine_codes(columns: Sequence[Array], row_count: int) -> Array:
    """Return one code for each combination of the columns' codes, and -1 where any is -1 (missing)."""
    combined = columns[0] if columns else np.zeros(row_count, np.int64)
    for codes in columns[1:]:
        pairs = encode_integers(combined * (codes.max(initial=0) + 1) + codes)[1]
        combined = np.where((combined < 0) | (codes < 0), -1, pairs)
    return combined


def number_within_units(units: Array) -> Array:
    """Return the number of earlier rows with the same unit code."""
    counts, numbers = np.bincount(codes := units + 1), np.empty(len(units), np.int64)
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")  # a radix sort, up to 16 bits
    numbers[order] = np.arange(len(units)) - np.repeat(np.cumsum(counts) - counts, counts)
    return numbers


class PanelIndex:
    """Rows by (unit, period). A unit code of -1 leaves a row out."""

    def __init__(self, units: Array, periods: Array, period_values: Array | None = None) -> None:
        """`periods` index the sorted integers `period_values`; without those, they are the time themselves."""
        self._row_count, self._rows = len(units), np.flatnonzero(units >= 0)
        if len(self._rows) < len(units):
            units, periods = units[self._rows], periods[self._rows]
        self._values = np.arange(periods.max(initial=0) + 1) if period_values is None else period_values
        self._periods, self._keys = periods, units * len(self._values) + periods
        self._slots: Array | None = None
        if (slot_count := (int(units.max(initial=0)) + 1) * len(self._values)) <= DENSE_SLOTS_PER_ROW * len(units):
            self._slots = np.full(slot_count, -1)
            self._slots[self._keys] = self._rows
        else:
            order = np.argsort(self._keys)
            self._rows, self._periods, self._keys = self._rows[order], periods[order], self._keys[order]

    def find_duplicate_row(self) -> int | None:
        """Return a row whose (unit, period) another row has too."""
        if self._slots is None:
            duplicates = self._rows[1:][self._keys[1:] == self._keys[:-1]]
        else:
            duplicates = self._rows[self._slots.take(self._keys) != self._rows]
        return int(duplicates.min()) if len(duplicates) else None

    def find_source_rows(self, offset: int) -> Array:
        """Return for each row the row of its unit at `time - offset`, or -1 if there is none."""
        sources = np.full(self._row_count, -1)
        if not len(self._rows):
            return sources
        shifted = self._values - offset
        targets = np.minimum(np.searchsorted(self._values, shifted), len(shifted) - 1)
        steps = np.where(self._values[targets] == shifted, targets - np.arange(len(shifted)), 0).take(self._periods)
        keys = self._keys + steps
        if self._slots is None:
            positions = np.minimum(np.searchsorted(self._keys, keys), len(keys) - 1)
            found = np.where(self._keys[positions] == keys, self._rows[positions], -1)
        else:
            found = self._slots.take(keys)
        sources[self._rows] = np.where(steps == 0, -1, found)
        return sources
