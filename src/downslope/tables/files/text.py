"""A text file, perhaps gzipped: its first lines, some lines by number, or all of it in chunks."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import BinaryIO, TextIO

import numpy as np

from downslope.errors import DataError
from downslope.progress import Progress
from downslope.structs import Frozen

CHUNK_BYTES = 1 << 22
WIDE, LONGEST_CHUNK = 150, 4  # each column in use takes some Python in each chunk, so with many the chunks are longer
SAMPLE_BYTES = 1 << 16
CACHED_BYTES = 1 << 17
MAX_LINE_BYTES = 1 << 24


class TextFile(Frozen):
    """Lines are numbered from 1, and those in `skip` come as empty ones."""

    path: str
    name: str
    encoding: str
    zipped: bool
    skip: frozenset[int]

    def lines_after(self, count: int, size: int, *, quotes: bool = True) -> str:
        """About so many characters."""
        with self._open() as (stream, _):
            return next(self._texts(stream, count, size, quotes=quotes), "")

    def chunks(self, after: int, *, sample: bool, quotes: bool = True, columns: int = 1) -> Iterator[str]:
        """From after so many lines. With `quotes`, none ends within a quoted cell."""
        with self._open() as (stream, raw), Progress(f"Reading {self.name}") as progress:
            total = os.fstat(raw.fileno()).st_size
            size = SAMPLE_BYTES if sample else CHUNK_BYTES * min(1 + columns // WIDE, LONGEST_CHUNK)
            for text in self._texts(stream, after, size, quotes=quotes):
                yield text
                if progress.due():
                    progress.show(raw.tell() / total, f"{raw.tell() / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    def _texts(self, stream: TextIO, after: int, size: int, *, quotes: bool) -> Iterator[str]:
        for _ in range(after):
            if not self._line(stream):
                return
        done, last_skipped = after, max(self.skip, default=0)
        while text := stream.read(size):
            text += self._line(stream)
            if done < last_skipped:
                text = "\n".join("" if k in self.skip else line for k, line in enumerate(text.split("\n"), done + 1))
                done += text.count("\n")
            more, length, is_open = [], 0, quotes and '"' in text and count_in(text, '"') % 2
            while is_open and length < MAX_LINE_BYTES and (line := self._line(stream)):  # a line break inside quotes
                done += 1
                more.append("\n" if done in self.skip else line)
                length, is_open = length + len(line), more[-1].count('"') % 2 == 0
            yield "".join([text, *more])

    def _line(self, stream: TextIO) -> str:
        line = stream.readline(MAX_LINE_BYTES)
        if len(line) >= MAX_LINE_BYTES:
            raise DataError(f"{self.name} has a line of over {MAX_LINE_BYTES >> 20} MB. Is it a table?")
        return line

    @contextmanager
    def _open(self) -> Iterator[tuple[TextIO, BinaryIO]]:
        """The text, and the file beneath it."""
        try:
            with open(self.path, "rb") as raw:
                stream = io.TextIOWrapper(gzip.GzipFile(fileobj=raw) if self.zipped else raw, self.encoding)
                try:
                    yield stream, raw
                except UnicodeError as error:
                    raise self._undecodable(error, stream) from None
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"Cannot read {self.name}: {getattr(error, 'strerror', None) or error}.") from error

    def _undecodable(self, error: UnicodeError, stream: TextIO) -> DataError:
        chunk, start = getattr(error, "object", b""), getattr(error, "start", 0)
        position = stream.buffer.tell() - len(chunk) + start if chunk else 0
        stream.buffer.seek(0)
        line = next((line for line, end in enumerate(accumulate(map(len, stream.buffer)), 1) if end > position), 1)
        return DataError(
            f"{self.name}, line {line}: the bytes near {chunk[max(0, start - 10) : start + 10]!r} are not "
            f'{stream.encoding.removesuffix("-sig")} text. Give the file\'s encoding, such as encoding="cp1252" or '
            'encoding="utf-16", or save it as UTF-8.'
        )


def count_in(text: str | bytes, character: str) -> int:
    """Of an ASCII character. It is several times as fast as their own `count`, if it keeps to the cache."""
    runs = (text[start : start + CACHED_BYTES] for start in range(0, len(text), CACHED_BYTES))
    codes = (np.frombuffer(run.encode() if isinstance(run, str) else run, np.uint8) for run in runs)
    return sum(int(np.count_nonzero(own == ord(character))) for own in codes)
