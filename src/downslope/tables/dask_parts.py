"""Dask's partitions as Parts: each is reduced where it lives, and the results merge in a tree."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np
from dask.delayed import Delayed

from downslope.errors import DataError
from downslope.linalg.matrices import Array, as_ndarray
from downslope.linalg.parts import Merge, Part, Parts, Result, Watched, merge_all
from downslope.linalg.passes import Mark, Passes, mark_of, no_fixed_order, other_rows
from downslope.linalg.threads import workers
from downslope.tables.coercion import as_matrix
from downslope.tables.dask_order import find_order_hazard, from_one_evaluation
from downslope.tables.libraries import evaluated, library_of

Pieces = tuple[Any, ...]  # of one partition: arrays, frames or series, or the tasks that give them

FAN_IN = 8  # results a merge: few tasks, and yet none holds much


class DaskParts(Parts[Part]):
    """It runs on the user's client if there is one, and otherwise on Dask's threads."""

    remote = True

    def __init__(self, partitions: list[Pieces], load: Callable[[Pieces], Part], passes: Passes | None) -> None:
        self._partitions, self._load, self.passes = partitions, load, passes

    def __iter__(self) -> Iterator[Part]:
        return (self._call(lambda part: part, partition).compute() for partition in self._partitions)

    def map(self, task: Callable[[Part], Result]) -> DaskParts[Result]:
        return DaskParts(self._partitions, partial(_then, self._load, task), self.passes)

    def reduce(self, task: Callable[[Part], Result | None], merge: Merge[Result]) -> Result:
        level = [self._call(task, partition) for partition in self._partitions]
        while len(level) > 1:
            groups = (level[start : start + FAN_IN] for start in range(0, len(level), FAN_IN))
            level = [dask.delayed(partial(_merge, merge), name="merge", pure=False)(*group) for group in groups]
        return level[0].compute() if level else merge_all(merge, [])

    def _call(self, task: Callable[[Part], object], partition: Pieces) -> Delayed:
        return dask.delayed(partial(_run, self._load, task), pure=False)(*partition)


def _run(load: Callable[[Pieces], Part], task: Callable[[Part], Result], *partition: object) -> Result:
    with workers.hold():  # Dask's own threads already fill the cores
        return task(load(partition))


def _then(first: Callable[[Pieces], Part], second: Callable[[Part], Result], part: Pieces) -> Result:
    return second(first(part))


def _merge(merge: Merge[Result], *results: Result) -> Result:
    return merge_all(merge, results)


class Partition(NamedTuple):
    start: int  # its first row's number
    pieces: Pieces  # each input's rows; None for an input that was not given


def aligned_parts(inputs: dict[str, Any]) -> tuple[Parts[Partition], int]:
    """The inputs' rows side by side, cut as the first is, which is a Dask collection; and how many there are."""
    given = {name: value for name, value in inputs.items() if value is not None}
    lazy = {name: value for name, value in given.items() if library_of(value) == "dask"}
    first = next(iter(lazy.values()))
    together = lazy if from_one_evaluation(list(lazy.values())) else dict([next(iter(lazy.items()))])
    passes = Passes(f"The Dask {'array' if _is_array(first) else 'frame'}", partial(find_order_hazard, first))
    partitions, lengths = _partitions(list(together.values()), list(together), passes)
    apart = {name: value for name, value in given.items() if name not in together}
    for name, value in apart.items():
        passes.require_fixed_order(f"pairing them with {name}")
        if name in lazy and (hazard := find_order_hazard(value)):
            raise no_fixed_order(name, f"pairing them with {next(iter(lazy))}", hazard)
    others = [_cut_into(value, name, lengths) for name, value in apart.items()]
    load = partial(_loaded, wanted=list(inputs), present=[*together, *apart])
    parts = DaskParts(list(zip(accumulate(lengths, initial=0), lengths, partitions, *others)), load, passes)
    return Watched(parts, operator.add, passes.record), sum(lengths)


def by_partition(task: Callable[[Any], Array], rows: Any, columns: list[str] | None) -> Any:
    """A collection like `rows` of the task's floats for each partition: one for each row, or with `columns` a row."""
    if not _is_array(rows):
        return rows.map_partitions(each := partial(_with_index, task, columns=columns), meta=each(rows._meta))
    rows = (rows if rows.ndim == 2 else rows[:, None]).rechunk({1: -1})
    if columns is None:
        return rows.map_blocks(task, drop_axis=1, meta=np.empty(0))
    return rows.map_blocks(task, chunks=(rows.chunks[0], (len(columns),)), meta=np.empty((0, 0)))


def _with_index(task: Callable[[Any], Array], frame: Any, columns: list[str] | None) -> Any:
    import pandas as pd

    values = task(frame) if len(frame) else np.empty(0 if columns is None else (0, len(columns)))
    return (
        pd.Series(values, frame.index, name="prediction")
        if columns is None
        else pd.DataFrame(values, frame.index, columns)
    )


def empty_like(value: Any) -> Any:
    """No rows of it, with its columns and types."""
    if _is_array(value):
        return np.empty((0, *value.shape[1:]), value.dtype)
    return value._meta if library_of(value) == "dask" else _sliced(_sliceable(value, "y"), 0, 0)


def _is_array(value: object) -> bool:
    return isinstance(value, dask.array.Array)


def _partitions(collections: list[Any], names: list[str], passes: Passes | None) -> tuple[list[Any], tuple[int, ...]]:
    """One graph that gives each partition's piece of every collection, and the partitions' lengths.

    Dask optimises each graph by itself, so two from one frame can differ in their partitions and their order.
    """
    first, *rest = collections
    if _is_array(first):
        lengths = (first := _with_known_chunks(first)).chunks[0]
        arrays = [_rechunked(array, name, lengths) for array, name in zip([first, *rest], names)]
        pieces = [array.to_delayed(optimize_graph=False).ravel() for array in dask.optimize(*arrays)]
        return list(zip(*pieces)), lengths
    options = {"meta": (None, object), "enforce_metadata": False, "align_dataframes": False}
    partitions = first.map_partitions(_side_by_side, *rest, **options).to_delayed()
    marks = dask.compute(*(dask.delayed(_mark, pure=False)(partition) for partition in partitions))
    if passes is not None:
        passes.record(sum(marks, Mark()))
    return partitions, tuple(mark.rows for mark in marks)


def _side_by_side(*pieces: Any) -> Pieces:
    return pieces


def _with_known_chunks(array: dask.array.Array) -> dask.array.Array:
    return array.copy().compute_chunk_sizes() if np.isnan(array.size) else array


def _rechunked(array: dask.array.Array, name: str, lengths: tuple[int, ...]) -> dask.array.Array:
    array = _with_known_chunks(array)
    if array.ndim not in (1, 2) or len(array) != sum(lengths):
        raise DataError(f"{name} must have {sum(lengths):,} rows and one or two dimensions; it is {array.shape}.")
    return array.rechunk((lengths, *array.shape[1:]))


def _cut_into(value: Any, name: str, lengths: tuple[int, ...]) -> list[Delayed]:
    """An input's rows in pieces of these lengths, with their labels."""
    if _is_array(value):
        return list(_rechunked(value, name, lengths).to_delayed().ravel())
    spans = list(pairwise(accumulate(lengths, initial=0)))
    if library_of(value) != "dask":
        value = _sliceable(value, name)
        _require_length(name, len(value), sum(lengths))
        return [dask.delayed(_sliced(value, *span), traverse=False, pure=False) for span in spans]
    partitions, own = _partitions([value], [name], None)
    _require_length(name, sum(own), sum(lengths))
    edges, pieces = list(accumulate(own, initial=0)), []
    for start, stop in spans:
        first = min(bisect_right(edges, start), len(own)) - 1
        last = max(bisect_left(edges, stop), first + 1)
        joined = dask.delayed(_joined, pure=False)
        pieces.append(joined(start - edges[first], stop - edges[first], *partitions[first:last]))
    return pieces


def _require_length(name: str, length: int, wanted: int) -> None:
    if length != wanted:
        raise DataError(f"{name} must have {wanted:,} rows, one for each row of X; it has {length:,}.")


def _sliceable(value: Any, name: str) -> Any:
    if isinstance(value, str):
        raise DataError(f"{name}={value!r} names a column, which needs a formula. With (X, y), pass the values.")
    value = evaluated(value)
    if library_of(value) in ("pandas", "polars") or name == "cluster":
        return value
    matrix, _, flat = as_matrix(value, name)
    return as_ndarray(matrix)[:, 0] if flat else as_ndarray(matrix)


def _sliced(value: Any, start: int, stop: int) -> Any:
    return getattr(value, "iloc", value)[start:stop]


def _joined(start: int, stop: int, *partitions: tuple[Any]) -> Any:
    import pandas as pd

    return pd.concat([piece for (piece,) in partitions]).iloc[start:stop]


def _loaded(values: Pieces, wanted: list[str], present: list[str]) -> tuple[Partition, Mark | None]:
    start, length, together, *apart = values
    pieces = dict(zip(present, [*together, *apart]))
    for piece in pieces.values():
        if (found := piece.shape[0] if hasattr(piece, "shape") else len(piece)) != length:
            raise other_rows("A Dask partition", length, found)
    return Partition(start, tuple(map(pieces.get, wanted))), _mark(together)


def _mark(pieces: Pieces) -> Mark:
    """Of a frame, every column of numbers. Of arrays, only the last one's first column, to spare a look at X."""
    if not hasattr(pieces[0], "iloc"):
        last = pieces[-1]
        if not (isinstance(last, np.ndarray) and last.size and last.dtype.kind in "fiub"):
            return Mark(last.shape[0])
        return mark_of({"": np.asarray(last if last.ndim == 1 else last[:, 0])}, len(last))
    from pandas.util import hash_pandas_object

    series = [column for piece in pieces for _, column in (piece.items() if piece.ndim == 2 else [("", piece)])]
    numbers = [
        s.to_numpy(None if s.dtype == np.float32 else np.float64, na_value=np.nan)
        for s in series
        if s.dtype.kind in "fiub"
    ]
    columns = numbers or [hash_pandas_object(s, index=False).to_numpy() for s in series[:1]]
    return mark_of({str(k): column for k, column in enumerate(columns)}, len(pieces[0]))
