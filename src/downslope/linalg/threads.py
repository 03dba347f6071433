"""An ordered map over threads, each with single-threaded BLAS."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from threadpoolctl import LibController


MAX_THREADS = 16  # by then memory's speed is the limit


class _Workers:
    """The pool, and a hold that keeps BLAS to one thread while a task runs.

    OpenBLAS's own limit is process-wide, so the first task in sets it and the last one out restores it. MKL's
    and OpenMP's belong to a thread, so each task sets and restores its own.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._shared: list[LibController] = []
        self._per_thread: list[LibController] = []
        self._former_limits: list[int] = []
        self._modules_seen = 0
        self._pool: ThreadPoolExecutor | None = None

    def submit[Result](self, task: Callable[[], Result]) -> Callable[[], Result]:
        """Start the task on the pool, and return a function that waits for its result.

        Once the main thread has ended, executors accept no work, and that function runs the task itself.
        """
        with self._lock:
            if self._pool is None:
                from concurrent.futures import ThreadPoolExecutor

                self._pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="downslope")
        try:
            return self._pool.submit(task).result
        except RuntimeError as error:
            if "shutdown" not in str(error):  # after any other failure the task is queued, and must not run twice
                raise
            return task

    @contextmanager
    def hold(self) -> Iterator[int]:
        """Gives the number of threads that the caller had allowed BLAS."""
        with self._lock:
            if self._users == 0:
                self._find_libraries()
                self._former_limits = _swap_limits(self._shared, repeat(1))
            self._users += 1
            per_thread = self._per_thread
        own_limits = _swap_limits(per_thread, repeat(1))
        try:
            yield max(self._former_limits + own_limits, default=os.cpu_count() or 1)
        finally:
            _swap_limits(per_thread, own_limits)
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    _swap_limits(self._shared, self._former_limits)

    def _find_libraries(self) -> None:
        if self._modules_seen == len(sys.modules):  # only an import can bring another BLAS
            return
        from threadpoolctl import ThreadpoolController

        libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._per_thread = [library for library in libraries if _limit_is_per_thread(library)]
        self._shared = [library for library in libraries if not _limit_is_per_thread(library)]
        self._modules_seen = len(sys.modules)


def _limit_is_per_thread(library: LibController) -> bool:
    if library.internal_api == "openblas":
        return library.threading_layer == "openmp"
    return library.internal_api == "mkl"


def _swap_limits(libraries: list[LibController], limits: Iterable[int]) -> list[int]:
    """Set the limits, and return the former ones."""
    former = [library.get_num_threads() or 1 for library in libraries]
    for library, limit in zip(libraries, limits):
        library.set_num_threads(limit)
        if library.internal_api == "openblas":  # or threadpoolctl would ignore every other thread from now on
            library.clear_controlling_thread()
    return former


workers = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers.reset)


def thread_map[Item, Result](task: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`. Only one item a thread is in hand at a time, so memory stays bounded."""
    remaining = iter(items)
    try:
        first = deque(islice(remaining, 2))
        if len(first) < 2:
            yield from map(task, first)
            return
        with workers.hold() as allowed:  # whoever limited BLAS, as OMP_NUM_THREADS or joblib does, meant us too
            count = min(allowed, MAX_THREADS)
        running: deque[Callable[[], Result]] = deque()
        for item in chain((first.popleft() for _ in range(2)), remaining):
            oldest = [running.popleft()()] if len(running) >= count else []
            running.append(workers.submit(partial(_with_one_blas_thread, task, item)))
            yield from oldest
        while running:
            yield running.popleft()()
    finally:
        if isinstance(remaining, Generator):  # on an error, let go of its file and progress bar now
            remaining.close()


def _with_one_blas_thread[Item, Result](task: Callable[[Item], Result], item: Item) -> Result:
    with workers.hold():
        return task(item)
