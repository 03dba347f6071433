"""Records: rows that each map names to values, as dicts, named tuples and the rows of a pandas frame do."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from downslope.errors import DataError
from downslope.tables.libraries import library_of
from downslope.tables.names import find_columns, folded

Record = Mapping[Any, Any]


def is_scalar(value: object) -> bool:
    return (
        isinstance(value, str | bytes)
        or not (hasattr(value, "__len__") or hasattr(value, "__iter__"))
        or (getattr(value, "ndim", None) == 0)
    )


def records_of(new: Any) -> list[Record] | None:
    """None if it is neither one record nor a list of them."""
    if (record := _as_record(new)) is not None:
        is_table = isinstance(new, Mapping) and not any(map(is_scalar, record.values()))
        return None if is_table else [record]
    if not (isinstance(new, list | tuple) and new and _as_record(new[0]) is not None):
        return None
    records = [each if type(each) is dict else _as_record(each) for each in new]
    for number, record in enumerate(records):
        if record is None:
            raise DataError(
                f"Row {number} is a {type(new[number]).__name__}, but the first is a record. Give records only."
            )
    return records  # type: ignore[return-value]


def _as_record(value: Any) -> Record | None:
    if isinstance(value, Mapping):
        return value
    if hasattr(type(value), "_asdict"):
        return value._asdict()
    if hasattr(type(value), "iloc") and value.ndim == 1 and library_of(value) == "pandas":
        return dict(zip(value.index.tolist(), value.values))
    return None


def names_in(records: Sequence[Record]) -> list[Any]:
    return list(dict.fromkeys(name for record in records for name in record))


def cells_of(records: Sequence[Record], names: Iterable[str]) -> dict[str, list[Any]]:
    """By name. A value that only some records lack is missing in those."""
    try:
        return {name: [record[name] for record in records] for name in names}
    except KeyError:
        own, cells = names_in(records), {}
    for name in names:
        spellings = [key for key in own if folded(str(key)) == folded(name)]
        if not spellings or any(sum(key in record for key in spellings) > 1 for record in records):
            spellings = [own[find_columns([name], list(map(str, own)), "the record" + "s" * (len(records) > 1))[0]]]
        cells[name] = [next((record[key] for key in spellings if key in record), None) for record in records]
    return cells
