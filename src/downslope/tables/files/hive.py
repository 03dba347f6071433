"""Hive partitions: a folder named `shop=north` gives that value to the rows of the files below it."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from downslope.errors import DataError
from downslope.tables.names import folded
from downslope.text import printable

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}|-?[1-8][0-9]{18}")


def folder_columns(paths: Sequence[str], wanted: frozenset[str], own: list[str], *, typed: bool) -> list[pl.Series]:
    """A value for each file, of the keys that are wanted or that tell the files apart, unless the files hold them."""
    by_file, taken = list(map(_keys, paths)), set(map(folded, own))
    columns = []
    for name in dict.fromkeys(name for keys in by_file for name in keys if folded(name) not in taken):
        for path, keys in zip(paths, by_file):
            if name not in keys:
                raise DataError(
                    f"{printable(path)} is in no folder named {printable(name)}=..., as the other files are. "
                    "Leave it out, or move it into one."
                )
        values = [None if keys[name] == _NULL else keys[name] for keys in by_file]
        if folded(name) in wanted or len(set(values)) > 1:
            whole = typed and all(value is None or _PLAIN_INTEGER.fullmatch(value) for value in values)
            columns.append(pl.Series(name, values, pl.String).cast(pl.Int64 if whole else pl.String))
    return columns


def _keys(path: str) -> dict[str, str]:
    parts = [folder.partition("=") for folder in Path(path).parent.parts]
    return {unquote(name): unquote(value) for name, equals, value in parts if name and equals}
