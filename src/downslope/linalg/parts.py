"""Parts: a sequence that can be replayed, with a map and an ordered merge over it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import TypeVar, cast

from downslope.linalg.passes import Passes
from downslope.linalg.threads import thread_map

Part = TypeVar("Part")
Result = TypeVar("Result")
Merge = Callable[[Result, Result], Result]


class Parts[Part]:
    """These work by threads. Dask's parts override `map` and `reduce`."""

    remote = False  # whether they may lie on other machines

    def __init__(self, replay: Callable[[], Iterable[Part]], passes: Passes | None = None) -> None:
        self._replay = replay
        self.passes = passes  # None where the parts are in memory, and so cannot change

    def __iter__(self) -> Iterator[Part]:
        return iter(self._replay())

    def map(self, task: Callable[[Part], Result]) -> Parts[Result]:
        return Parts(lambda: thread_map(task, self._replay()), self.passes)

    def reduce(self, task: Callable[[Part], Result | None], merge: Merge[Result]) -> Result:
        """Merge the task's results in order, as `merge_all` does."""
        parts = self._replay()
        return merge_all(
            merge, map(task, parts) if type(parts) is list and len(parts) == 1 else thread_map(task, parts)
        )

    @contextmanager
    def begun(self) -> Iterator[tuple[Part, Parts[Part]]]:
        """The first part, and all of them for the one pass that has thus begun."""
        with closing(part for part in self) as remaining:  # on an error, let go of a file and its progress bar now
            first = next(remaining)
            yield first, Parts(lambda: chain([first], remaining), self.passes)

    def require_fixed_order(self, needed_by: str) -> None:
        if self.passes is not None:
            self.passes.require_fixed_order(needed_by)


class Watched[Part, Summary](Parts[Part]):
    """Parts that each come with a summary. After every complete pass, `check` gets the merge of the summaries."""

    def __init__(
        self, pairs: Parts[tuple[Part, Summary | None]], merge: Merge[Summary], check: Callable[[Summary], None]
    ) -> None:
        self._pairs, self._merge, self._check, self.passes = pairs, merge, check, pairs.passes
        self.remote = pairs.remote

    def __iter__(self) -> Iterator[Part]:
        total = None
        for part, summary in self._pairs:
            total = merge_all(self._merge, (total, summary))
            yield part
        if total is not None:
            self._check(total)

    def map(self, task: Callable[[Part], Result]) -> Parts[Result]:
        return Watched(self._pairs.map(partial(_on_first, task)), self._merge, self._check)

    def reduce(self, task: Callable[[Part], Result | None], merge: Merge[Result]) -> Result:
        both = self._pairs.reduce(partial(_on_first, task), partial(_merge_pairs, merge, self._merge))
        result, total = both or (None, None)
        if total is not None:
            self._check(total)
        return cast(Result, result)


def _on_first[Part, Result, Summary](
    task: Callable[[Part], Result], pair: tuple[Part, Summary]
) -> tuple[Result, Summary]:
    return task(pair[0]), pair[1]


def _merge_pairs[Result, Summary](
    merge_first: Merge[Result], merge_second: Merge[Summary], a: tuple[Result, Summary], b: tuple[Result, Summary]
) -> tuple[Result, Summary]:
    return merge_all(merge_first, (a[0], b[0])), merge_all(merge_second, (a[1], b[1]))


def merge_all[Result](merge: Merge[Result], results: Iterable[Result | None]) -> Result:
    """None stands for no result, and is returned if there is none at all."""
    total = None
    for result in results:
        if result is not None:
            total = result if total is None else merge(total, result)
    return cast(Result, total)
