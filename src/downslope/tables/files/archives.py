"""A zip archive of one file, or a gzipped binary file, extracted to a temporary directory."""

import gzip
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO

from downslope.errors import DataError
from downslope.text import counted, listed, quoted

_WORKBOOK_ENTRIES = {"[content_types].xml", "xl/workbook.xml", "mimetype"}


def list_archive_files(path: str) -> list[str] | None:
    """Return the files in a zip archive, without macOS metadata. None for a workbook, or a damaged archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        return None
    if _WORKBOOK_ENTRIES.intersection(map(str.lower, names)):
        return None
    return [name for name in names if not (name.endswith(("/", ".DS_Store")) or name.startswith("__MACOSX/"))]


def read_gzip_start(path: str, name: str, size: int) -> bytes:
    with _translate_errors(name), gzip.open(path) as stream:
        return stream.read(size)


def extract_gzip(path: str, name: str, directory: str) -> str:
    """Return the path of the decompressed copy."""
    with _translate_errors(name), gzip.open(path) as stream:
        return _copy_stream(stream, os.path.basename(path).removesuffix(".gz"), directory)  # type: ignore[arg-type]


def extract_only_file(path: str, name: str, members: list[str], directory: str) -> str:
    """Return the path of the extracted copy."""
    if not members:
        raise DataError(f"{name} is an empty zip archive. Give an archive that contains one table.")
    if len(members) > 1:
        contents = f" ({listed([quoted(member) for member in members], 5)})"
        raise DataError(
            f"{name} is a zip archive of {counted(len(members), 'file')}{contents}, and only an archive of one file "
            "is read directly. Unpack it."
        )
    with _translate_errors(name), zipfile.ZipFile(path) as archive, archive.open(members[0]) as stream:
        return _copy_stream(stream, members[0], directory)


def _copy_stream(stream: IO[bytes], original_name: str, directory: str) -> str:
    """Only the suffix of `original_name` is kept, since it identifies some formats."""
    copy_path = os.path.join(directory, "table" + PurePosixPath(original_name).suffix)
    with open(copy_path, "wb") as copy:
        shutil.copyfileobj(stream, copy)
    return copy_path


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:  # RuntimeError: encrypted
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error
