"""The one way in for a column: whatever holds its values becomes a Polars series, with null or NaN for missing."""

import datetime
import sys
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from downslope.errors import DataError
from downslope.linalg.matrices import Array, is_tensor
from downslope.tables.cleaning import QUICK_LABELS
from downslope.tables.libraries import evaluated, library_of, tensor_values
from downslope.tables.spellings import as_unmistakable_text
from downslope.text import quoted

DAY_MILLISECONDS, DAY_MICROSECONDS = 86_400e3, 86_400e6
_PLAIN_TYPES = {str: pl.String, float: pl.Float64, bool: pl.Boolean}
_MISSING_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")


class Column(NamedTuple):
    values: pl.Series
    levels: list[str] | None = None  # for a categorical type, its labels in their own order; [] if they have none


def column_of(values: Any, name: str, *, local: bool = False) -> Column:
    """With `local`, a time in a zone is as on the wall there; otherwise it is the instant."""
    values = evaluated(values)
    library = library_of(values)
    if isinstance(values, pl.Series):
        if values.dtype == pl.Object:
            return Column(_from_objects(values.to_list(), name, local=local))
        return Column(values, declared_levels(values.dtype))
    if library == "pandas" and values.ndim == 1:
        return _from_pandas(
            values if hasattr(values, "iloc") else sys.modules["pandas"].Series(values), name, local=local
        )
    if library == "pyarrow" and hasattr(values, "type"):
        return _from_arrow(values, local=local)
    if isinstance(values, list | tuple):
        return Column(_from_objects(values, name, local=local))
    return Column(_from_numpy(tensor_values(values) if is_tensor(values) else np.asanyarray(values), name, local=local))


def declared_levels(dtype: pl.DataType) -> list[str] | None:
    if isinstance(dtype, pl.Enum):
        return dtype.categories.to_list()
    return [] if dtype == pl.Categorical else None


def as_times(dates: pl.Series) -> Array:
    """NumPy's, in microseconds. A time in a zone is the instant."""
    return dates.to_numpy().astype("M8[us]", copy=False)


def days_since_1970(times: Array) -> Array:
    return np.where(np.isnat(times), np.nan, times.view(np.int64) / DAY_MICROSECONDS)


def as_dates(days: Array) -> pl.Series:
    return pl.Series((days * DAY_MICROSECONDS).round().astype("datetime64[us]"))


def as_float64(values: pl.Series) -> Array:
    """Numbers, flags, dates or durations. The last two count days, and what is missing is NaN."""
    if values.dtype == pl.Float64:
        return values.to_numpy()
    if values.dtype in (pl.Date, pl.Datetime):
        return days_since_1970(as_times(values))
    if values.dtype == pl.Duration:
        values = values.dt.total_days(fractional=True)
    return values.cast(pl.Float64).to_numpy()


def _from_numpy(values: Array, name: str, *, local: bool) -> pl.Series:
    if values.dtype.kind in "cV" or values.ndim != 1:
        raise DataError(f"{name} must be one column of real numbers, dates or text, such as a list.")
    if values.dtype.kind in "OT":
        return _from_objects(values.tolist(), name, local=local)  # which gives None for what is masked
    if type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray):
        return _from_numpy(values.data, name, local=local).set(pl.Series(np.ma.getmaskarray(values)), None)
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] not in ("ms", "us", "ns"):
        values = values.astype(f"{values.dtype.kind}8[us]")
    if values.dtype.kind == "f" and values.itemsize not in (4, 8):
        values = values.astype(np.float64)
    return pl.Series(values.astype(values.dtype.newbyteorder("="), copy=False))


def _from_pandas(series: Any, name: str, *, local: bool) -> Column:
    """Without pyarrow, which Polars's own conversion needs for text."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return Column(_from_numpy(series.to_numpy(), name, local=local))
    if dtype.name == "category":
        labels = list(map(str, dtype.categories))
        return Column(_from_codes(labels, series.array.codes), labels)
    if hasattr(dtype, "pyarrow_dtype"):
        return _from_arrow(series.array.__arrow_array__(), local=local)
    if dtype.name.startswith("Sparse"):
        return _from_pandas(series.sparse.to_dense(), name, local=local)
    if getattr(dtype, "tz", None) is not None:
        return _from_pandas(series.dt.tz_localize(None) if local else series.dt.tz_convert(None), name, local=local)
    if dtype.kind in "fiub":  # nullable
        filled = series.to_numpy(dtype.numpy_dtype, na_value=0)
        return Column(_from_numpy(np.ma.array(filled, mask=series.isna().to_numpy()), name, local=local))
    if sys.modules["pandas"].api.types.infer_dtype(series) == "string":  # far quicker than cell by cell
        codes, labels = series.factorize()
        return Column(_from_codes(labels.tolist(), codes))
    return Column(_from_numpy(series.to_numpy(), name, local=local))


def _from_arrow(array: Any, *, local: bool) -> Column:
    import pyarrow as pa
    import pyarrow.compute

    if pa.types.is_dictionary(array.type):
        array = pa.chunked_array(array if isinstance(array, pa.ChunkedArray) else [array]).combine_chunks()
        labels = list(map(str, array.dictionary.to_pylist()))
        codes = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return Column(_from_codes(labels, codes), labels if array.type.ordered else [])
    if getattr(array.type, "tz", None):  # Polars does not know every zone, such as +05:30
        array = pyarrow.compute.local_timestamp(array) if local else array.cast(pa.timestamp(array.type.unit))
    return Column(pl.Series(array))


def _from_codes(labels: list[str], codes: Array) -> pl.Series:
    """The code for missing is -1, which no unsigned type holds."""
    places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
    if len(places) < len(labels):  # as 1 and "1"
        codes = np.array([*map(places.get, labels), -1])[codes]
    enum = pl.Enum(distinct := list(places))
    if len(codes) <= QUICK_LABELS:
        return pl.Series([None if code < 0 else distinct[code] for code in codes.tolist()], dtype=pl.String).cast(enum)
    return pl.Series(codes).cast(_code_type(len(places)), strict=False).cat.to(enum)


@lru_cache(64)
def _code_type(count: int) -> pl.DataType:
    return pl.Series(dtype=pl.Enum(list(map(str, range(count))))).to_physical().dtype


def _from_objects(cells: Sequence[Any], name: str, *, local: bool) -> pl.Series:
    """The type comes from all the cells, whichever stands first."""
    types = set(map(type, cells)) - {type(None)}
    if len(types) == 1 and (dtype := _PLAIN_TYPES.get(next(iter(types)))):
        return pl.Series(cells, dtype=dtype)
    if not types <= {int}:
        cells = list(map(plain_cell, cells))
    types = set(map(type, cells)) - {type(None)}

    def all_are(*kinds: type) -> bool:
        return all(issubclass(found, kinds) for found in types)

    if not types or types == {bool}:
        return pl.Series(cells, dtype=pl.Boolean if types else pl.Null)
    if types == {int}:
        return _from_integers(cells)
    if all_are(Real):
        return pl.Series([None if cell is None else float(cell) for cell in cells], dtype=pl.Float64)
    if all_are(datetime.date):
        return _from_dates(cells, name, local=local)
    if all_are(datetime.timedelta) or all_are(datetime.time):
        return pl.Series(cells, dtype=pl.Time if all_are(datetime.time) else pl.Duration("us"))
    if any(issubclass(found, list | dict | set | np.ndarray | complex) for found in types):
        odd = next(cell for cell in cells if isinstance(cell, list | dict | set | np.ndarray | complex))
        raise DataError(f"{name} holds lists or other objects, such as {quoted(odd)}, not real numbers or text.")
    return _as_text(cells)


def plain_cell(cell: Any) -> Any:
    """As one of Python's own types; None if it is missing."""
    if type(cell).__name__ in _MISSING_TYPES:
        return None
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return cell.astype(f"{cell.dtype.kind}8[us]").item()
    if isinstance(cell, np.generic) or getattr(cell, "ndim", None) == 0:
        cell = cell.item()
    if isinstance(cell, Decimal):
        cell = int(cell) if cell.is_finite() and cell == cell.to_integral_value() else float(cell)
    return None if isinstance(cell, float) and cell != cell else cell


def _from_integers(cells: Sequence[int | None]) -> pl.Series:
    """Exactly, since long ones are most likely identifiers."""
    bits = max(cell.bit_length() for cell in cells if cell is not None)
    if bits >= 128:
        return _as_text(cells)
    return pl.Series(cells, dtype=pl.Int64 if bits < 64 else pl.Int128)


def _from_dates(cells: Sequence[datetime.date | None], name: str, *, local: bool) -> pl.Series:
    if len({getattr(cell, "tzinfo", None) is None for cell in cells if cell is not None}) > 1:
        raise DataError(f"{name} has times with a zone and times without. Give a zone to all of them, or to none.")

    def without_zone(cell: datetime.date | None) -> datetime.datetime | None:
        if not isinstance(cell, datetime.datetime):
            return None if cell is None else datetime.datetime.combine(cell, datetime.time())
        return (cell if local or cell.tzinfo is None else cell.astimezone(datetime.UTC)).replace(tzinfo=None)

    return pl.Series(list(map(without_zone, cells)), dtype=pl.Datetime("us"))


def _as_text(cells: Sequence[object]) -> pl.Series:
    """Cells of mixed types are read later as a file's would be."""
    text = pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
    floats = [k for k, cell in enumerate(cells) if isinstance(cell, float)]
    return text.scatter(floats, as_unmistakable_text(pl.Series([cells[k] for k in floats]))) if floats else text
