"""Which format a file is in, by its first bytes or its name, and its Table."""

import os
import re
import shutil
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import polars as pl
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.tables.dialect import UTF_8, Dialect
from downslope.tables.files.delimited import DelimitedTable
from downslope.tables.files.text import TextFile
from downslope.tables.frames import LazyTable
from downslope.tables.table import Table


class File(NamedTuple):
    path: str
    name: str  # to show


class ScratchDirectory:
    """A temporary directory that is removed with its last reference, or at exit, and without a ResourceWarning."""

    def __init__(self) -> None:
        import tempfile

        self.name = tempfile.mkdtemp(prefix="downslope-")
        weakref.finalize(self, _remove_directory, self.name, os.getpid())


def _remove_directory(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must leave its parent's files
        shutil.rmtree(path, ignore_errors=True)


class Format(NamedTuple):
    name: str
    start: bytes = b"(?!)"  # a pattern for its first bytes
    suffixes: tuple[str, ...] = ()

    def fits(self, start: bytes, path: str) -> bool:
        return bool(re.match(self.start, start, re.DOTALL)) or path.lower().endswith(self.suffixes)


_STATISTICAL = {  # by pyreadstat's function
    "read_dta": Format("Stata", rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01\x00"),
    "read_sav": Format("SPSS", rb"\$FL[23]"),
    "read_por": Format("SPSS portable", rb".{40}ASCII SPSS PORT FILE", (".por",)),
    "read_sas7bdat": Format("SAS", rb"\x00{12}\xc2\xea\x81\x60"),
    "read_xport": Format("SAS transport", rb"HEADER RECORD\*{7}LIB"),
}
_PACKED = (
    Format("bzip2", rb"BZh[1-9]1AY"),
    Format("xz", rb"\xfd7zXZ"),
    Format("Zstandard", rb"\x28\xb5\x2f\xfd"),
    Format("7-Zip", rb"7z\xbc\xaf"),
    Format("RAR", rb"Rar!\x1a"),
    Format("tar", rb".{257}ustar", (".tar.gz", ".tgz")),
)
_NOT_READ = (
    Format("an R data", rb"RD[XAB][23]\n", (".rds", ".rdata", ".rda")),
    Format("an SQLite", rb"SQLite format 3\x00"),
    Format("a DuckDB", rb".{8}DUCK\x40"),
    Format("an Access", rb"\x00\x01\x00\x00Standard (Jet|ACE)"),
    Format("a MATLAB", rb"MATLAB \d\.\d MAT"),
    Format("an HDF5 or NetCDF", rb"\x89HDF|CDF[\x01\x02\x05]"),
    Format("a NumPy", rb"\x93NUMPY", (".npz",)),
    Format("a pickle", rb"\x80[\x02-\x05]"),
    Format("an ORC", suffixes=(".orc",)),
    Format("an Avro", rb"Obj\x01"),
    Format("an early Feather", rb"FEA1"),
    Format("a dBase", suffixes=(".dbf",)),
    Format("a PDF", rb"%PDF-"),
    Format("a Word", suffixes=(".docx", ".doc")),
    Format("an Apple Numbers", suffixes=(".numbers",)),
    Format("an ARFF", suffixes=(".arff",)),
    Format("an HTML or XML", rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|table)"),
    Format("a JSON", rb"(\xef\xbb\xbf)?\s*\[\s*[{\[]"),
)


_ZIP, _EMPTY_ZIP, _GZIP = b"PK\x03\x04", b"PK\x05\x06", b"\x1f\x8b"
_WORKBOOK = Format("Excel", rb"PK\x03\x04|\xd0\xcf\x11\xe0")
_PARQUET = Format("Parquet", rb"PAR1\x15", (".parquet",))
_ARROW, _ARROW_STREAM = Format("Arrow", rb"ARROW1"), Format("Arrow stream", rb"\xff{4}")
_NOT_STREAMED = (*_STATISTICAL.values(), *_PACKED, *_NOT_READ, _WORKBOOK, _PARQUET, _ARROW, _ARROW_STREAM)
_JSON_LINES_START = re.compile(r'(\s*(#|//|```).*\n)*\s*\{\s*["}]')  # its reader reports any comment by line
SIGNATURE_BYTES = 512


def open_table(file: File, wanted: frozenset[str], given: Dialect, remembered: Dialect, among: int) -> Table:
    """The file is one `among` so many, which share the memory."""
    start = _read_signature(file)
    if not (extract := _find_extractor(file, start)):
        return _open_by_format(file, start, file.path, wanted, given, remembered, among)
    directory = ScratchDirectory()
    copy = File(extract(directory.name), file.name)
    table = _open_by_format(copy, _read_signature(copy), file.path, wanted, given, remembered, among)
    table.temporary_directory = directory
    return table


def _read_signature(file: File) -> bytes:
    """Raise DataError for a format that is not supported."""
    path, name = file
    try:
        with open(path, "rb") as stream:
            start = stream.read(SIGNATURE_BYTES)
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror}.") from error
    for packed in (own for own in _PACKED if own.fits(start, path)):
        raise DataError(f"{name} is packed with {packed.name}, and only gzip and zip can be read directly. Unpack it.")
    for other in (own for own in _NOT_READ if own.fits(start, path)):
        raise DataError(
            f"{name} is {other.name} file, which is not read. Save it as CSV or Parquet, or pass a data frame."
        )
    return start


def _find_extractor(file: File, start: bytes) -> Callable[[str], str] | None:
    """Return a function that extracts the file into a directory. Gzipped text needs none, since it is streamed."""
    if not start.startswith((_ZIP, _EMPTY_ZIP, _GZIP)):
        return None
    from downslope.tables.files import archives

    if not start.startswith(_GZIP):
        members = archives.list_archive_files(file.path)
        return None if members is None else partial(archives.extract_only_file, *file, members)
    inner_start = archives.read_gzip_start(*file, SIGNATURE_BYTES)
    is_binary = any(own.fits(inner_start, file.path.removesuffix(".gz")) for own in _NOT_STREAMED)
    return partial(archives.extract_gzip, *file) if is_binary else None


def _open_by_format(
    file: File, start: bytes, origin: str, wanted: frozenset[str], given: Dialect, remembered: Dialect, among: int
) -> Table:
    """`origin` is the path that the user gave."""
    path, name = file
    if _WORKBOOK.fits(start, path):
        from downslope.tables.files.excel import excel_table

        given.refuse_all_but(("sheet", "header", "names", "skip", "rows"), name)
        return excel_table(path, name, wanted, given, remembered)
    if (table := _typed_table(file, start, origin, given, remembered)) is not None:
        given.refuse_all_but(("rows",), name)
        return table
    if given.encoding is None and remembered.codec != UTF_8:  # so that any message about the file says so
        given, name = (
            replace(given, encoding=remembered.encoding),
            f"{name} (encoding={remembered.encoding!r}, as in the fit)",
        )
    text = TextFile(path, name, given.codec, start.startswith(_GZIP), given.skip)
    if _JSON_LINES_START.match(text.lines_after(0, 512, quotes=False)):
        from downslope.tables.files.json_lines import JsonLinesTable

        given.refuse_all_but(("skip", "rows"), name)
        return JsonLinesTable(text, given.rows, among)
    given.refuse_all_but(("header", "names", "skip", "rows"), name)
    return DelimitedTable(text, wanted, given, remembered.separator)


def _typed_table(file: File, start: bytes, origin: str, given: Dialect, remembered: Dialect) -> Table | None:
    path, name = file
    if _PARQUET.fits(start, path):
        return LazyTable(pl.scan_parquet(path, glob=False), name)
    if _ARROW.fits(start, path):
        return LazyTable(pl.scan_ipc(path, glob=False), name)
    if _ARROW_STREAM.fits(start, path):  # which cannot be scanned
        stream = pl.defer(lambda: pl.read_ipc_stream(path), schema=lambda: pl.read_ipc_stream(path, n_rows=0).schema)
        return LazyTable(stream, name)
    for reader, kind in _STATISTICAL.items():
        if kind.fits(start, path):
            from downslope.tables.files.statistical import StatisticalTable

            return StatisticalTable(path, name, kind.name, reader, given, given.missing + remembered.missing, origin)
    return None
