"""Writing files so that nothing is ever lost."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from downslope.errors import DataError

PathLike = str | os.PathLike[str]
PathOrFile = PathLike | IO[Any]


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike]) -> None:
    for source in inputs:
        if os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise DataError(f"{output} is an input, and writing to it would overwrite it. Choose another name.")


@contextmanager
def tidy_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into an exit that cleans up, unless the program handles them itself."""
    taken = []
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
        taken = [ending for ending in endings if signal.getsignal(ending) == signal.SIG_DFL]
    for ending in taken:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))  # the status that a shell would report
    try:
        yield
    finally:
        for ending in taken:
            signal.signal(ending, signal.SIG_DFL)


@contextmanager
def held(path: Path) -> Iterator[None]:
    """From reading a file until it is replaced, so that of two updates at once, the second waits for the first."""
    from filelock import FileLock

    target = path.expanduser().resolve()
    with FileLock(target.with_name(f".{target.name}.lock")) if target.is_file() else nullcontext():
        yield


@contextmanager
def atomic(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Give a path to write to, which replaces `path` only if the writing succeeds."""
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"The output must be a path; got {type(path).__name__}.")
    given = Path(path).expanduser()
    refuse_overwrite(given, inputs)
    if given.exists() and not given.is_file():
        raise DataError(f"Cannot write {path}: it is a folder or a device. Give a file's name.")
    target = given.resolve()
    draft = target.with_name(f".{os.urandom(6).hex()}{given.suffix}")
    with tidy_on_termination():
        try:
            draft.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, draft)
            yield draft
            draft.replace(target)
        except OSError as error:
            raise DataError(f"Cannot write {path}: {error.strerror or error}.") from error
        finally:
            if draft.exists():
                draft.unlink()
