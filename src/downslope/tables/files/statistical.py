"""Stata, SPSS and SAS files, through pyreadstat. Their own missing codes are missing, and value labels are levels."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from downslope.errors import DataError
from downslope.tables.cleaning import Reading
from downslope.tables.columns import column_of
from downslope.tables.dialect import Dialect
from downslope.tables.files.stata import records_in
from downslope.tables.files.temporal_formats import PERIODS_PER_YEAR, Unit, convert_temporal, find_unit
from downslope.tables.frames import polars_table
from downslope.tables.table import Batch, Request, Table
from downslope.text import printable


class StatisticalTable(Table):
    """The columns in use are read whole."""

    in_memory = True

    def __init__(
        self,
        path: str,
        name: str,
        kind: str,
        reader: str,
        given: Dialect,
        missing: tuple[str | float, ...],
        origin: str,
    ) -> None:
        """`reader` names pyreadstat's function. `origin` is `path`, or the archive that it was extracted from."""
        try:
            import pyreadstat
        except ImportError:
            raise DataError(
                f"{name} is a {kind} file, which needs the readstat extra. Run `pip install pyreadstat`."
            ) from None
        self.name, self._path, self._kind, self._reader, self._missing = (
            name,
            path,
            kind,
            getattr(pyreadstat, reader),
            missing,
        )
        self._options: dict[str, Any] = {"output_format": "dict", "row_limit": given.rows or 0}
        self._options["disable_datetime_conversion"] = True  # pyreadstat converts only some display formats
        self._options |= {"encoding": given.encoding} if given.encoding and reader != "read_por" else {}
        about = self._read(metadataonly=True)[1]
        self.columns, self._labels = about.column_names, about.variable_value_labels
        if reader == "read_sas7bdat":  # its labels are in a catalogue beside it
            stem = Path(origin).name.removesuffix(".gz").removesuffix(".zip")
            catalogues = [Path(origin).with_name(f"{own}.sas7bcat") for own in (Path(stem).stem, "formats")]
            if catalogue := next(filter(Path.is_file, catalogues), None):
                formats = self._call(pyreadstat.read_sas7bcat, catalogue, output_format="dict")[1].value_labels
                self._labels = {
                    column: formats[own] for column, own in about.variable_to_label.items() if own in formats
                }
        self._values: dict[str, pl.Series] = {}  # as stored
        self._times: dict[str, pl.Series] = {}
        program = kind.split()[0]
        self._units = {column: find_unit(program, text) for column, text in about.original_variable_types.items()}
        is_stata = reader == "read_dta" and len(set(self.columns)) == len(self.columns) > 0
        count = min(about.number_rows or 0, given.rows or sys.maxsize)
        self._records = records_in(path, self.columns, count) if is_stata else None

    def _read(self, **options: Any) -> Any:
        return self._call(self._reader, self._path, **self._options, **options)

    def _call(self, reader: Any, path: Any, **options: Any) -> Any:
        from pyreadstat import PyreadstatError, ReadstatError

        try:
            return reader(path, **options)
        except (PyreadstatError, ReadstatError, UnicodeError, OverflowError) as error:
            hint = (
                ' Give its encoding, such as encoding="cp1252".'
                if "encod" in str(error) or "codec" in str(error)
                else ""
            )
            raise DataError(
                f"Cannot read {self.name} as a {self._kind} file: {str(error).rstrip('.')}.{hint}"
            ) from None

    def _load(self, names: list[str]) -> None:
        names, records = [name for name in dict.fromkeys(names) if name not in self._values], self._records
        loaded = records.columns(list(filter(records.holds_numbers, names))) if records else {}
        if remaining := [name for name in names if name not in loaded]:
            cells = self._read(usecols=remaining)[0]
            loaded |= {name: _series(cells[name], name) for name in remaining}
        for name, values in loaded.items():
            self._values[name] = values
            if not values.dtype.is_numeric():
                self._units.pop(name, None)

    def _get_unit(self, name: str) -> Unit | None:
        return self._units.get(self.columns[self.positions([name])[0]])

    def get_period_unit(self, name: str) -> Unit | None:
        return unit if (unit := self._get_unit(name)) in PERIODS_PER_YEAR else None

    def applies_missing(self, name: str) -> bool:
        return self._get_unit(name) not in (None, *PERIODS_PER_YEAR)

    def _convert_times(self, name: str, unit: Unit, *, is_used: bool) -> pl.Series:
        """`missing` refers to the stored numbers. An unused column with a value out of range keeps those numbers."""
        if name not in self._times:
            stored = Reading(name, "number", missing=self._missing).clean(self._values[name])
            try:
                self._times[name] = convert_temporal(stored, unit, self.name)
            except DataError:
                if is_used:
                    raise
                return self._values[name]
        return self._times[name]

    def _labelled(self, name: str) -> pl.Series:
        """As its labels in the order of their codes, if every value has one. Otherwise it is a scale, or a number."""
        values, labels = self._values[name], dict(sorted(self._labels.get(name, {}).items(), key=_by_code))
        is_time = self._units.get(name) not in (None, *PERIODS_PER_YEAR)
        if is_time or not (labels and (values.dtype.is_numeric() or values.dtype == pl.String)):
            return values
        is_text = values.dtype == pl.String
        codes = (
            values.replace("", None)
            if is_text
            else Reading(name, "number", missing=self._missing).clean(values.cast(pl.Float64)).fill_nan(None)
        )
        labels = {
            code if is_text else float(code): label
            for code, label in labels.items()
            if isinstance(code, str) == is_text and (is_text or not _repeats_code(label, code))
        }
        used_codes = set(codes.drop_nulls().unique())
        if not (used_codes and used_codes <= set(labels)):
            if not is_text and used_codes & set(labels):
                self.add_quirk(f"{printable(name)} as numbers, although some of its values have labels")
            return values
        uses = Counter(labels.values())
        names = [
            label if uses[label] == 1 and label.strip() else f"{label} ({code!s})".replace(".0)", ")")
            for code, label in labels.items()
        ]
        return codes.replace_strict(list(labels), names, default=None, return_dtype=pl.Enum(names))

    def batches(self, request: Request) -> Iterator[Batch]:
        used = dict(zip(request.names, (self.columns[position] for position in self.positions(request.names))))
        names = self.columns if request.everything else list(dict.fromkeys(used.values())) or self.columns[:1]
        self._load(names)
        coded = {own for name, own in used.items() if name in request.numbers}
        columns = {name: self._values[name] if name in coded else self._labelled(name) for name in names}
        calendar_columns = {own for name, own in used.items() if name in request.local}
        for name in names:  # a period stays a number, as in I(t >= 735), unless a calendar date is requested
            if (unit := self._units.get(name)) and (unit not in PERIODS_PER_YEAR or name in calendar_columns):
                columns[name] = self._convert_times(name, unit, is_used=name in used.values())
        table = polars_table(pl.DataFrame(columns))
        table.name = self.name
        return table.batches(request)

    def declared_levels(self, name: str) -> list[str] | None:
        self._load([own := self.columns[self.positions([name])[0]]])
        return dtype.categories.to_list() if isinstance(dtype := self._labelled(own).dtype, pl.Enum) else None


def _series(cells: list[Any], name: str) -> pl.Series:
    """A column has one type here, so its first cell spares a look at the others'."""
    if type(next((cell for cell in cells if cell is not None), None)) is float:
        return pl.Series(name, cells, pl.Float64)
    return column_of(cells, f"Column {name!r}").values.alias(name)


def _repeats_code(label: str, code: float) -> bool:
    try:
        return float(label.replace(",", ".")) == code
    except ValueError:
        return False


def _by_code(pair: tuple[Any, str]) -> tuple[bool, Any]:
    return isinstance(pair[0], str), pair[0]
