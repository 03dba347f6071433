"""A Stata file's columns of numbers, taken from its records, since pyreadstat makes a Python object of each cell."""

import os
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
import polars as pl

RUN_BYTES = 1 << 20
_NUMBERS = ("i1", "i2", "i4", "f4", "f8")
_OLD_TYPES = dict(zip(range(251, 256), _NUMBERS))  # any other code is the length of a text
_NEW_TYPES = dict(zip(range(65530, 65525, -1), _NUMBERS)) | {32768: "S8"}
_FIRST_MISSING = dict(zip(_NUMBERS, (101, 32741, 2147483621, 2.0**127, 2.0**1023)))  # the code for `.`; .a to .z follow
_MAP = b"</header><map>"


class Records(NamedTuple):
    path: str
    start: int
    length: int
    record: np.dtype  # with the columns' names

    def holds_numbers(self, name: str) -> bool:
        return self.record[name].kind != "S"

    def columns(self, names: list[str]) -> dict[str, pl.Series]:
        types = {name: self.record[name].str[1:] for name in names}
        values = {name: np.empty(self.length, np.int64 if types[name][0] == "i" else np.float64) for name in names}
        step = 1 + RUN_BYTES // self.record.itemsize
        for first in range(0, self.length if names else 0, step):
            offset = self.start + first * self.record.itemsize
            run = np.fromfile(self.path, self.record, min(step, self.length - first), offset=offset)
            for name in names:
                values[name][first : first + step] = run[name]
        return {
            name: pl.Series(name, own).scatter(np.flatnonzero(own >= _FIRST_MISSING[types[name]]), None)
            for name, own in values.items()
        }


def records_in(path: str, names: list[str], count: int) -> Records | None:
    """The first `count`, of a file whose header pyreadstat has read. None if it is cut short, or older than Stata 8."""
    with open(path, "rb") as file:
        head = file.read(1024)
        order: Literal["big", "little"] = "big" if head[1] == 1 or b"<byteorder>MSF" in head[:60] else "little"
        if head.startswith(b"<stata_dta>") and _MAP in head:
            start, types = _new_layout(file, head.index(_MAP) + len(_MAP), len(names), order)
        elif 113 <= head[0] <= 115:
            start, types = _old_layout(file, head[0], len(names), order)
        else:
            return None
    record = np.dtype(list(zip(names, types))).newbyteorder(order)
    return Records(path, start, count, record) if start + count * record.itemsize <= os.path.getsize(path) else None


def _new_layout(file: BinaryIO, map_start: int, width: int, order: Literal["big", "little"]) -> tuple[int, list[str]]:
    """From Stata 13, a map says where each section starts."""
    file.seek(map_start)
    sections = [int.from_bytes(file.read(8), order) for _ in range(10)]
    file.seek(sections[2] + len("<variable_types>"))
    codes = [int.from_bytes(file.read(2), order) for _ in range(width)]
    return sections[9] + len("<data>"), [_NEW_TYPES.get(code, f"S{code}") for code in codes]


def _old_layout(file: BinaryIO, version: int, width: int, order: Literal["big", "little"]) -> tuple[int, list[str]]:
    """The records follow the header, the columns' descriptions and a chain of notes."""
    file.seek(109)
    types = [_OLD_TYPES.get(code, f"S{code}") for code in file.read(width)]
    name, sorting, display, label = 33, 2, 12 if version == 113 else 49, 81
    file.seek(width * (name + sorting + display + name + label) + sorting, os.SEEK_CUR)
    while any(note := file.read(5)):
        file.seek(int.from_bytes(note[1:], order), os.SEEK_CUR)
    return file.tell(), types
