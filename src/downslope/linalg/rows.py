"""Rows: the data as blocks that can be read again, with a map-and-merge over them."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.linalg.matrices import Array, Labels, Matrix, as_ndarray, is_sparse, sparse_transpose, take_rows, times
from downslope.linalg.parts import Merge, Part, Parts, Result, merge_all
from downslope.structs import Frozen, Mutable

if TYPE_CHECKING:
    import polars as pl

ToBlocks = Callable[[Part], Iterable["Block"]]

COPY_CELLS = 1 << 20  # the most cells of a block that are copied at once
PIECE_CELLS = 1 << 19  # of a block that is made and then read, so that it stays in the cache
COMPILE_FROM_CELLS = 1 << 17  # smaller inputs are not worth the half second that Numba takes to load
MANY_TARGETS = 512  # the most that are worked on together, since some steps take their number squared
TARGET_RUN = 64  # how many of more than that are taken at a time


class Block(Mutable):
    """Some rows. Weights, where there are any, are above zero."""

    x: Matrix
    y: Array  # (rows, targets)
    w: Array | None
    row: range | Array  # each row's number in its source
    cluster: Array | None = None  # each row's cluster, numbered from 0
    inputs: pl.DataFrame | None = None  # the table's own columns, which a formula turned into x
    compiled: bool = False  # whether the Numba kernels are worth loading, as its Rows decide
    second_cluster: Array | None = None  # for two-way errors; splits follow the first
    levels: Array | None = None  # (rows, absorbed factors), numbered through all the factors' levels
    z: Matrix | None = None  # the columns that are not instrumented, then the instruments
    group: Array | None = None  # each row's, where each has a line of its own

    def __len__(self) -> int:
        return len(self.y)

    @property
    def numbers(self) -> Array:
        row = self.row
        return np.arange(row.start, row.stop, row.step) if isinstance(row, range) else row

    @cached_property
    def transposed(self) -> Matrix:
        """Of a sparse x. SciPy takes as long to make it as to multiply by a small one."""
        return sparse_transpose(self.x)

    def take(self, rows: slice | Array) -> Block:
        return Block(
            take_rows(self.x, rows),
            take_rows(self.y, rows),
            None if self.w is None else self.w[rows],
            self.row[rows] if isinstance(rows, slice) else self.numbers[rows],
            None if self.cluster is None else self.cluster[rows],
            None if self.inputs is None else self.inputs[rows],
            self.compiled,
            None if self.second_cluster is None else self.second_cluster[rows],
            None if self.levels is None else take_rows(self.levels, rows),
            None if self.z is None else take_rows(self.z, rows),
            None if self.group is None else self.group[rows],
        )

    def pieces(self, cells: int = COPY_CELLS, *, dense: bool = False) -> Iterator[Block]:
        """Runs of rows small enough to copy, or with `dense` to copy into a dense array."""
        width = self.x.nnz // len(self) if is_sparse(self.x) and not dense else self.x.shape[1]
        step = max(1, cells // (width + self.y.shape[1] or 1))
        if len(self) <= step:
            return iter([self])
        return (self.take(slice(start, start + step)) for start in range(0, len(self), step))

    def where(self, keep: Callable[[Block], Array]) -> Iterator[Block]:
        for piece in self.pieces():
            positions = np.flatnonzero(keep(piece))
            if len(positions):
                yield piece if len(positions) == len(piece) else piece.take(positions)

    def predicted(self, coef: Array, intercept: Array) -> Array:
        return times(self.x, coef) + intercept


class Known(Mutable):
    """What is known of some very rows, and saves work on them."""

    moments: Any = None  # their Moments, if an earlier pass has gathered them
    folds: Any = None  # likewise, their FoldMoments
    whole: Block | None = None  # all of them at once, if that takes no copy


def worth_compiling(count: int, columns: int) -> bool:
    return count * columns >= COMPILE_FROM_CELLS


class Rows(Frozen, eq=False):
    parts: Parts[Any]
    to_blocks: ToBlocks[Any]  # takes what `parts` gives
    width: int
    targets: int
    count: int  # rows in the source, used or not
    name_of: Callable[[int], str]  # a column of [x, y], for messages
    in_memory: bool = True
    sparse: bool = False
    quick_to_read: bool = False  # dense arrays; reading a file takes far longer than the kernels could save
    labels: Labels | None = None
    clusters: tuple[int, ...] = ()  # for each way of clustering, how many there are numbers for
    filters: tuple[Callable[[Block], Array], ...] = ()

    @cached_property
    def known(self) -> Known:
        """It is no field, so no derived Rows can inherit it."""
        return Known()

    @property
    def compiled(self) -> bool:
        return self.quick_to_read and worth_compiling(self.count, self.width + self.targets)

    def __iter__(self) -> Iterator[Block]:
        return chain.from_iterable(map(self._reader(), self.parts))

    def _reader(self) -> ToBlocks[Any]:
        return partial(_blocks, self.to_blocks, self.filters, compiled=self.compiled)

    def reduce(self, task: Callable[[Block], Result], merge: Merge[Result]) -> Result:
        total = self._reduce(task, merge)
        if total is None:
            raise NoRowsError("There are no rows to use: give at least one, with a weight above zero.")
        return total

    def _reduce(self, task: Callable[[Block], Result | None], merge: Merge[Result]) -> Result:
        return self.parts.reduce(partial(_reduce_part, self._reader(), task, merge), merge)

    def each(self, task: Callable[[Block], Result]) -> Iterator[Result]:
        """In order and on this machine, for adding into a table that is too large to make for each block."""
        return chain.from_iterable(self.each_part(task))

    def each_part(self, task: Callable[[Block], Result]) -> Parts[list[Result]]:
        return self.parts.map(partial(_results, self._reader(), task))

    def in_pieces(self, change: Callable[[Block], Block] | None = None, width: int | None = None) -> Rows:
        """The same rows in blocks small enough to copy densely, each after `change`, which gives them dense."""
        width = self.width if width is None else width
        step = max(PIECE_CELLS // (width + self.targets), 2 * width)
        to_blocks = partial(_pieces_changed, self._reader(), change, step)
        return replace(self, to_blocks=to_blocks, filters=(), width=width, sparse=self.sparse and not change)

    def where(self, keep: Callable[[Block], Array]) -> Rows:
        """`keep` may look at x, the levels and the rows' numbers, but not at y or the weights."""
        return replace(self, filters=(*self.filters, keep))

    def map(self, change: Callable[[Block], Block], targets: int) -> Rows:
        """The same rows with other targets or weights. This comes before any filter, which then copies less."""
        to_blocks = partial(_blocks_changed, self.to_blocks, change)
        return replace(self, to_blocks=to_blocks, targets=targets)

    def of_targets(self, which: slice) -> Rows:
        count = len(range(self.targets)[which])
        return self if count == self.targets else self.map(partial(_with_targets, which), count)

    def target_runs(self) -> list[slice]:
        step = MANY_TARGETS if self.targets <= MANY_TARGETS else TARGET_RUN
        return [slice(start, start + step) for start in range(0, self.targets, step)]

    def by_row(self, task: Callable[[Block], Array], columns: int) -> Array:
        """The task's values for every row of the source; NaN for rows that are in no block."""
        self.parts.require_fixed_order("a result for each row")
        whole = self.known.whole
        if whole is not None and self.count * self.width <= COPY_CELLS:
            return task(replace(whole, compiled=True) if self.compiled else whole)
        out = np.empty((self.count, columns)) if whole is not None else np.full((self.count, columns), np.nan)

        def store(row: range | Array, values: Array) -> None:
            out[slice(row.start, row.stop) if isinstance(row, range) else row] = values

        def store_now(block: Block) -> None:
            store(block.row, task(block))

        # Only threads can write into `out` themselves.
        each = store_now if self.in_memory else partial(_with_numbers, task)
        for found in self._reduce(each, operator.add) or []:
            store(*found)
        return out

    def has_fixed_order(self) -> bool:
        return self.parts.passes is None or self.parts.passes.has_fixed_order()

    def require_finite(self) -> None:
        self.reduce(partial(require_finite, name_of=self.name_of), lambda first, _: first)


class NoRowsError(DataError):
    pass


def require_finite(block: Block, name_of: Callable[[int], str]) -> bool:
    for piece in block.pieces():
        if is_sparse(piece.x) and np.isfinite(piece.x.data).all() and np.isfinite(piece.y).all():
            continue
        for run in piece.pieces(dense=True):
            cells = np.hstack([as_ndarray(run.x), run.y])
            if len(places := np.argwhere(~np.isfinite(cells))):
                row, column = places[0]
                found = "a missing value (NaN)" if np.isnan(cells[row, column]) else "infinity"
                raise DataError(
                    f"{name_of(column)} has {found} in row {run.row[row]}. Remove or fill that row; "
                    "a formula call leaves out rows with missing values."
                )
    return True


def _with_numbers(task: Callable[[Block], Array], block: Block) -> list[tuple[range | Array, Array]]:
    return [(block.row, task(block))]


def _reduce_part(
    to_blocks: ToBlocks[Part],
    task: Callable[[Block], Result | None],
    merge: Merge[Result],
    part: Part,
) -> Result:
    return merge_all(merge, map(task, to_blocks(part)))


def _blocks_changed(to_blocks: ToBlocks[Part], change: Callable[[Block], Block], part: Part) -> Iterator[Block]:
    return map(change, to_blocks(part))


def _results(to_blocks: ToBlocks[Part], task: Callable[[Block], Result], part: Part) -> list[Result]:
    return list(map(task, to_blocks(part)))


def _pieces_changed(
    to_blocks: ToBlocks[Part], change: Callable[[Block], Block] | None, step: int, part: Part
) -> Iterator[Block]:
    for block in to_blocks(part):
        for start in range(0, len(block), step):
            piece = block.take(slice(start, start + step)) if len(block) > step else block
            yield piece if change is None else change(piece)


def _with_targets(which: slice, block: Block) -> Block:
    return replace(block, y=block.y[:, which])


def _blocks(
    to_blocks: ToBlocks[Part],
    filters: tuple[Callable[[Block], Array], ...],
    part: Part,
    *,
    compiled: bool,
) -> Iterable[Block]:
    blocks = to_blocks(part)
    if compiled:
        blocks = (replace(block, compiled=True) for block in blocks)
    for keep in filters:
        blocks = chain.from_iterable(map(partial(Block.where, keep=keep), blocks))
    return blocks
