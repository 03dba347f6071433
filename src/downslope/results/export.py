"""A file's rows with their predictions, written a batch at a time."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.design.formula_encoding import FormulaEncoding, beside
from downslope.design.usable import UsableRows
from downslope.errors import DataError, require_choice, warn
from downslope.linalg.matrices import Array
from downslope.linalg.parts import Parts
from downslope.results.fitted import Fitted
from downslope.results.intervals import NO_WEIGHTS_ADVICE, Bands, require_positive
from downslope.results.predictor import Predictor, warn_of_unknown
from downslope.results.table_files import separator_of, write_frames
from downslope.tables.passing import Passing
from downslope.tables.reader import clean_batch
from downslope.tables.source import Source
from downslope.tables.table import Batch, key
from downslope.text import counted


class Wanted(NamedTuple):
    """As the flags of these names give them."""

    interval: str | None
    level: float
    weights: str | None
    scale: str
    errors: str


class Predictions:
    def __init__(self, predictor: Predictor, fitted: Fitted | None, source: Source, wanted: Wanted) -> None:
        """`fitted` is None for the fits of groups."""
        encoding, interval = predictor.encoding, wanted.interval
        require_choice("--errors", wanted.errors, ("raise", "nan"))
        self._encoding = FormulaEncoding.of(encoding)
        self._weights = (wanted.weights or encoding.weights) if interval == "prediction" else None
        self._predictor, self._back, self._bands = predictor, predictor.back_transform(wanted.scale), None
        if interval is not None:
            require_choice("--interval", interval, ("prediction", "confidence"))
            if fitted is None:
                raise DataError("--interval cannot be used with a fit by groups. In Python, call fits[key].interval.")
            if interval == "prediction" and fitted.sampling.weighted and self._weights is None:
                raise DataError(NO_WEIGHTS_ADVICE)
            self._bands = Bands(fitted, interval, wanted.level, wanted.scale)
        self._to_blocks = self._encoding.input_blocks(lenient=wanted.errors == "nan")
        self._reader = self._encoding.reader(source, self._encoding.design.needed, beside(self._weights, None))
        table, decimal = self._reader.table, self._reader.dialect().decimal
        self._passing = Passing(decimal or table.decimal or ".", tuple(map(str, source.missing)))
        suffixes = [""] if encoding.flat else [f"_{target}" for target in encoding.targets]
        added = [
            measure + suffix for measure in ["prediction", "low", "high"][: 3 if interval else 1] for suffix in suffixes
        ]
        if taken := set(added) & set(table.columns):
            raise DataError(f"{table.name} already has a column {min(taken)!r}. Rename or remove it.")
        self._names = [*table.columns, *added]
        self._counts: dict[int, tuple[int, int]] = {}  # by each batch's first row: those not estimable, and refused

    def write(self, output: Path | None) -> None:
        reader, is_text = self._reader, separator_of(output) is not None
        if output is None or not is_text:  # it cannot be begun again, so any fault is found first
            reader.settle(lambda: reader.parts().reduce(lambda batch: len(self._values(batch)), max))
        if is_text:
            reader.settle(lambda: write_frames(self._names, self._frames(None), output, self._read_as_numbers()))
        else:
            write_frames(self._names, self._frames(self._other_kinds()), output)
        unknown, refused = map(sum, zip((0, 0), *self._counts.values()))
        warn_of_unknown(unknown)
        if refused:
            warn(f"No prediction for {counted(refused, 'row')}, with a level never seen or a value such as log(0).")

    def _read_as_numbers(self) -> list[int]:
        readings = self._reader.readings.items()
        plain = [name for name, reading in readings if reading.kind == "number" and not reading.missing]
        return self._reader.table.positions(plain)

    def _with_cells(self) -> Parts[Batch]:
        return self._reader.table.parts(replace(self._reader.request(), everything=True))

    def _other_kinds(self) -> dict[int, int]:
        table = self._reader.table
        others = set(range(len(table.columns))).difference(table.positions(list(self._reader.readings)))
        return self._passing.kinds(self._with_cells(), others) if others and not table.typed else {}

    def _frames(self, kinds: dict[int, int] | None) -> Parts[pl.DataFrame]:
        """With the `kinds` of the columns that the model does not read, numbers and its dates come as such."""
        clean = self._with_cells().map(partial(clean_batch, readings=self._reader.readings))
        return self._reader.lagged(clean).map(partial(self._frame, kinds=kinds))

    def _frame(self, clean: Batch, kinds: dict[int, int] | None) -> pl.DataFrame:
        assert clean.cells is not None
        table, readings, columns = self._reader.table, self._reader.readings, clean.cells.get_columns()
        if kinds is not None and not table.typed:
            for name, position in zip(readings, table.positions(list(readings))):
                columns[position] = columns[position] if readings[name].kind == "text" else clean.frame[key(name)]
            for position, kind in kinds.items():
                columns[position] = self._passing.typed(columns[position], kind)
        columns += [pl.Series(column, nan_to_null=True) for column in self._values(clean).T]
        return pl.DataFrame([column.alias(str(k)) for k, column in enumerate(columns)])

    def _values(self, batch: Batch) -> Array:
        blocks, refused = self._to_blocks.of(UsableRows.of_batch(batch))
        rows = self._encoding.rows_of([replace(own, row=own.numbers - batch.start) for own in blocks], batch.length)
        if self._bands is None:
            values, unknown = self._predictor.predict(rows)
            values = self._back(values)
        else:
            weights = None
            if self._weights is not None:
                weights = require_positive(batch.frame[key(self._weights)].cast(pl.Float64).to_numpy(), batch.place)
            columns, unknown = self._bands.of(rows, weights)
            values = np.concatenate([own.T for own in columns.values()]).T
        self._counts[batch.start] = unknown, refused
        return values
