"""Writing and reading a model file, of any version."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import msgspec

from downslope.errors import DataError, require_flag
from downslope.output import PathOrFile, atomic
from downslope.results.fitted import Fitted
from downslope.results.storage import schema
from downslope.results.storage.checking import require
from downslope.results.storage.checksum import append_checksum, validate_checksum
from downslope.results.storage.reading import read_model
from downslope.results.storage.writing import model_file

OPENING = 4096  # characters that show whether a file can be JSON, before all of a large table is read


def write_model(fitted: Fitted, path: PathOrFile, *, predict_only: bool = False) -> None:
    require_flag("predict_only", predict_only)
    write_fields(model_file(fitted, predict_only=predict_only), path, fitted.provenance.paths)


def write_fields(fields: msgspec.Struct, path: PathOrFile, inputs: Iterable[str]) -> None:
    content = append_checksum(msgspec.json.encode(fields, enc_hook=lambda array: array.tolist())) + b"\n"
    if hasattr(path, "write"):
        with _explained("write", path):
            path.write(content.decode() if hasattr(path, "encoding") else content)
        return
    with atomic(path, inputs) as draft:
        draft.write_bytes(content)


def read_fields(path: PathOrFile) -> tuple[schema.Header, str]:
    """And all the text, once the header shows that this release can read it."""
    if not (isinstance(path, str | os.PathLike) or hasattr(path, "read")):
        raise DataError(f"load takes the path of a model file, or an open file; got {type(path).__name__}.")
    try:
        with _explained("read", path):
            if hasattr(path, "read"):
                text = _text_of(io.BytesIO(own.encode() if isinstance(own := path.read(), str) else own))
            else:
                text = _text_of(open(os.path.expanduser(path), "rb"))  # noqa: SIM115
        header = msgspec.json.decode(text, type=schema.Header)
    except DataError:
        raise
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DataError(f"{_name(path)} is not a downslope model, or is cut short or damaged: {error}.") from None
    if header.format not in (schema.FORMAT, schema.GROUPS_FORMAT):
        raise DataError(f"{_name(path)} is not a downslope model. Give a file written by Fit.save or --save.")
    if isinstance(header.version, int) and header.version > schema.VERSION:
        newer = f"version {header.version}, newer than this release's {schema.VERSION}"
        raise DataError(f"{_name(path)} has model format {newer}. Upgrade downslope.")
    if header.version == schema.VERSION or header.checksum is not None:
        with naming_damage(path):
            validate_checksum(text)
    return header, text


def _text_of(file: IO[bytes]) -> str:
    with io.TextIOWrapper(file, "utf-8-sig") as stream:
        opening = stream.read(OPENING)
        return opening + stream.read() if opening.lstrip().startswith("{") else "{}"


def fitted_in(header: schema.Header, text: str) -> Fitted:
    if header.version == 1:
        from downslope.results.storage import version_1

        return version_1.migrated(msgspec.json.decode(text, type=version_1.ModelFile))
    if header.version == 2:
        from downslope.results.storage import version_2

        return version_2.migrate_model(msgspec.json.decode(text, type=version_2.ModelFile))
    require("version", header.version == schema.VERSION)
    return read_model(msgspec.json.decode(text, type=schema.ModelFile))


@contextmanager
def naming_damage(path: PathOrFile) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        reason = str(error).rstrip(".")
        raise DataError(f"The model in {_name(path)} is damaged: {reason}. Fit and save it again.") from None


@contextmanager
def _explained(verb: str, path: PathOrFile) -> Iterator[None]:
    try:
        if getattr(path, "closed", False):
            raise OSError("it is closed")
        yield
    except OSError as error:
        raise DataError(f"Cannot {verb} {_name(path)}: {error.strerror or error}.") from error


def _name(path: Any) -> str:
    return str(path if isinstance(path, str | os.PathLike) else getattr(path, "name", "the file"))
