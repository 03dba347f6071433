"""Detects a process that was forked after Polars started its threads, where Polars would wait for them forever."""

import os
import sys
from contextlib import suppress

from downslope.errors import DownslopeError

_POLARS_WORKER_PREFIXES = (b"async-executor-", *(b"polars-%d" % digit for digit in range(10)))
_TASK_DIRECTORY = "/proc/self/task"  # Linux only; other systems do not fork by default

_had_workers_at_fork = False
_has_lost_workers = False


def _has_polars_workers() -> bool:
    """Importing Polars starts no worker, and neither does every operation."""
    with suppress(OSError):
        for thread_id in os.listdir(_TASK_DIRECTORY) if "polars" in sys.modules else ():
            with suppress(OSError), open(f"{_TASK_DIRECTORY}/{thread_id}/comm", "rb") as file:
                if file.read().startswith(_POLARS_WORKER_PREFIXES):
                    return True
    return False


def _record_workers() -> None:
    global _had_workers_at_fork
    _had_workers_at_fork = _has_polars_workers()


def _record_lost_workers() -> None:
    global _has_lost_workers
    _has_lost_workers |= _had_workers_at_fork


def install_fork_hooks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_record_workers, after_in_child=_record_lost_workers)


def require_polars_workers(operation: str) -> None:
    if _has_lost_workers:
        raise DownslopeError(
            f"{operation} needs Polars, which deadlocks in this process: it was forked after Polars had started its "
            "threads. Start worker processes with multiprocessing.get_context('spawn') or 'forkserver'."
        )
