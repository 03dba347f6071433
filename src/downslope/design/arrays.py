"""Rows from (X, y), in memory or in Dask."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from downslope.design.dataset import Dataset, Encoding
from downslope.errors import DataError
from downslope.linalg.kernels.tiles import kernels_can_read
from downslope.linalg.matrices import Array, Columns, Labels, Matrix, as_ndarray, is_sparse, is_tensor, times
from downslope.linalg.parts import Parts, Watched
from downslope.linalg.rows import (
    COMPILE_FROM_CELLS,
    COPY_CELLS,
    Block,
    NoRowsError,
    Rows,
    require_finite,
    worth_compiling,
)
from downslope.structs import Frozen
from downslope.tables.coercion import as_matrix, as_weights
from downslope.tables.forking import require_polars_workers
from downslope.tables.libraries import evaluated, library_of, shared_labels
from downslope.tables.names import find_columns, folded
from downslope.tables.records import cells_of, records_of
from downslope.tables.totals import COLUMNS, Ledger, RowText, may_end_in_total
from downslope.text import counted, row_name

if TYPE_CHECKING:
    from downslope.design.labels import LabelIndex, Seen
    from downslope.tables.dask_parts import Partition

CLUSTERS = ("cluster", "the second cluster")
PART_CELLS = 1 << 22  # 32 MB: few merges, and yet a part for each thread
TENSOR_PART_CELLS = 1 << 24  # a GPU needs larger ones to be busy
TALL_PART = 64  # rows for each column, at which merging a part's products is a small share of forming them
SPLIT_FROM_CELLS = 1 << 19  # below it, waking a second thread costs more than it saves


class ArrayEncoding(Frozen, Encoding, eq=False):
    """Columns as they come: matched by name where both sides have names, otherwise by position."""

    width: int
    given_names: list[str] | None
    targets: list[str]
    flat: bool

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return self.given_names or [f"x{column}" for column in range(self.width)]

    @property
    def has_names(self) -> bool:
        return self.given_names is not None

    def name_of(self, column: int) -> str:
        if column < self.width:
            return f"Column {self.names[column]!r} of X" if self.given_names else f"Column {column} of X"
        return "y" if self.flat else f"Column {column - self.width} of y"

    def inputs(self, new: Any, *, lenient: bool = False) -> Rows:
        rows = _dataset(self._select(new), None, None, None, self).rows
        return rows.where(_is_finite) if lenient else rows

    def labelled(
        self, data: tuple[Any, ...], weights: Any = None, cluster: Any = None, *, skip_unseen: bool = False
    ) -> Dataset:
        if len(data) != 2 or data[1] is None:
            raise DataError("This model was not fitted with a formula, so it takes two arguments: X, y.")
        y = _by_name(data[1], self.targets) if _has_columns(data[1], self.targets) else data[1]
        return _dataset(self._select(data[0]), y, weights, cluster, self)

    def _select(self, x: Any) -> Any:
        if self.given_names is None or type(x) is np.ndarray:
            return x
        # A series of numbers by position is the one column of many rows.
        is_column = (
            self.width == 1
            and library_of(x) == "pandas"
            and (x.index.dtype.kind != "O" or self.names[0] not in x.index)
        )
        if not is_column and (records := records_of(x)):
            return cells_of(records, self.given_names)
        columns = _column_names(x)
        is_numbered = columns == list(range(len(columns or ())))  # as pandas does where there are no names
        if columns is None or columns == self.given_names or (is_numbered and not any(map(str.isdecimal, self.names))):
            return x
        return _by_name(x, self.given_names)


@np.errstate(invalid="ignore")
def _is_finite(block: Block) -> Array:
    return np.isfinite(times(block.x, np.zeros((block.x.shape[1], 1)))[:, 0])


def _column_names(frame: Any) -> list[Any] | None:
    if isinstance(frame, Mapping):
        return list(frame)
    if hasattr(frame, "collect_schema"):
        return frame.collect_schema().names()
    if hasattr(frame, "column_names") or (library_of(frame) in ("pandas", "dask") and frame.ndim == 2):
        names = getattr(frame, "column_names", None) or getattr(frame, "columns", None)
        return None if names is None else list(names)
    return None


def _has_columns(frame: Any, names: list[str]) -> bool:
    return {folded(str(column)) for column in _column_names(frame) or ()} == set(map(folded, names))


def _by_name(frame: Any, names: list[str]) -> Any:
    columns = _column_names(frame) or []
    positions = find_columns(names, list(map(str, columns)), "the new data")
    if isinstance(frame, Mapping):
        return {columns[k]: frame[columns[k]] for k in positions}
    if library_of(frame) == "polars":
        return evaluated(frame)[:, positions]
    return frame.select(positions) if library_of(frame) == "pyarrow" else frame.iloc[:, positions]


def array_dataset(x: Any, y: Any, weights: Any, cluster: Any) -> Dataset:
    if y is None:
        raise DataError("y is missing. Call fit(X, y), or fit(formula, table).")
    return _dataset(x, y, weights, cluster, None)


def _dataset(x: Any, y: Any, weights: Any, cluster: Any, encoding: ArrayEncoding | None) -> Dataset:
    """`y` is None for rows to predict."""
    ways, labels = _ways(cluster), None
    inputs = {"X": x, "y": y, "weights": weights} | dict(zip(CLUSTERS, ways))
    if not set(map(type, inputs.values())) <= {np.ndarray, type(None)}:
        if library_of(x) == "dask":
            return _dask_dataset(inputs, encoding)
        inputs = {name: evaluated(value) for name, value in inputs.items()}
        (x, y, weights, *ways), labels = inputs.values(), shared_labels(inputs)
    block, encoding = _block(x, y, weights, encoding)
    count = len(block)
    if count == 0 and y is not None:
        raise NoRowsError("X and y have no rows.")
    has_text_labels = labels is not None and labels.dtype.kind in "OU"
    if y is not None and (has_text_labels or may_end_in_total(block.y[:, 0])) and (ledger := _ledger(block)):
        ledger.refuse_totals(partial(_describe, labels=labels))
    numbered = [_cluster_numbers(way, count) for way in ways]
    block.cluster, block.second_cluster, *_ = [*(numbers for numbers, _ in numbered), None, None]
    has_zeros = block.w is not None and not block.w.all()
    if block.w is not None and has_zeros and not block.w.any():
        raise NoRowsError("The weights are all zero, which leaves no rows. At least one must be above zero.")
    sparse, columns = is_sparse(block.x), encoding.width + block.y.shape[1]
    parts = _cut(block, block.x.nnz + count if sparse else count * columns)
    dense = not (sparse or is_tensor(block.x))
    convert = dense and y is not None and worth_compiling(count, columns)
    to_blocks = partial(_blocks, encoding=encoding, convert=convert, has_zeros=has_zeros)
    shape = encoding.width, block.y.shape[1], count
    rows = Rows(
        Parts(lambda: parts),
        to_blocks,
        *shape,
        encoding.name_of,
        sparse=sparse,
        quick_to_read=dense,
        labels=labels,
        clusters=tuple(number for _, number in numbered),
    )
    rows.known.whole = None if has_zeros else block
    return Dataset(encoding, rows, weighted=weights is not None)


def _block(
    x: Any, y: Any, weights: Any, encoding: ArrayEncoding | None, first_row: int = 0
) -> tuple[Block, ArrayEncoding]:
    matrix, names, _ = as_matrix(x, "X")
    count, width = matrix.shape
    targets, target_names, flat = (np.empty((count, 0)), None, True) if y is None else as_matrix(y, "y")
    targets = as_ndarray(targets)
    if len(targets) != count:
        raise DataError(f"X has {counted(count, 'row')} but y has {len(targets):,}. They must pair up one to one.")
    if encoding is None:
        if targets.shape[1] == 0:
            raise DataError("y has no columns.")
        if names and len(set(names)) < width:
            raise DataError(f"X has two columns named {max(names, key=names.count)!r}. Rename one.")
        target_names = target_names or (["y"] if flat else [f"y{k}" for k in range(targets.shape[1])])
        encoding = ArrayEncoding(width, names, target_names, flat)
    elif width != encoding.width:
        hint = " For one row, pass a list of one list: [[...]]." if (count, width) == (encoding.width, 1) else ""
        raise DataError(f"The model has {counted(encoding.width, 'column')} but X has {width:,}.{hint}")
    elif y is not None and targets.shape[1] != len(encoding.targets):
        raise DataError(f"The model has {counted(len(encoding.targets), 'target')} but y has {targets.shape[1]}.")
    if (targets.dtype != np.float64 and count < COMPILE_FROM_CELLS) or targets.itemsize > 8:
        targets = targets.astype(np.float64)
    if isinstance(matrix, np.ndarray) and matrix.itemsize > 8:
        matrix = matrix.astype(np.float64)
    w = None if weights is None else as_weights(weights, count, first_row)
    return Block(matrix, targets, w, range(first_row, first_row + count)), encoding


def _ways(cluster: Any) -> list[Any]:
    if cluster is None:
        return []
    from downslope.design.clusters import ways_of

    require_polars_workers("cluster=")
    return ways_of(cluster, may_name=False)


def _cluster_numbers(cluster: Any, count: int) -> tuple[Array, int]:
    from downslope.design.clusters import cluster_labels, numbered

    labels = cluster_labels(cluster)
    if len(labels) != count:
        raise DataError(f"cluster must be one label a row ({count:,} rows); it has {len(labels):,}.")
    return numbered(labels)


def _ledger(block: Block, file_start: int = 0) -> Ledger | None:
    """None for rows that no spreadsheet made."""
    if is_sparse(block.x) or is_tensor(block.x):
        return None
    columns = block.x.columns if isinstance(block.x, Columns) else block.x.T
    return Ledger.of([*block.y.T[:1], *columns[:COLUMNS]], int(block.row[0]), file_start)


def _describe(numbers: Sequence[int], labels: Labels | None = None) -> Iterator[RowText]:
    for number in numbers:
        label = number if labels is None else labels[number]
        yield RowText(number, f"Row {row_name(number, label)}", [label])


def _cut(block: Block, cells: int) -> list[Block]:
    """Equal parts: an even number, each large enough that merging its products is a small cost."""
    if cells < SPLIT_FROM_CELLS or (len(block) <= block.x.shape[1] and not is_sparse(block.x)):
        return [block] if len(block) else []
    width = 0 if is_sparse(block.x) else block.x.shape[1]
    most = TENSOR_PART_CELLS if is_tensor(block.x) else max(PART_CELLS, TALL_PART * min(width**2, PART_CELLS))
    count = min(len(block), 2 * -(-cells // (2 * most)))
    edges = [len(block) * k // count for k in range(count + 1)]
    return [block.take(slice(start, stop)) for start, stop in pairwise(edges)]


def _blocks(part: Block, encoding: ArrayEncoding, *, convert: bool, has_zeros: bool) -> Iterator[Block]:
    convert = convert and not is_sparse(part.x) and not kernels_can_read(part)
    if not (convert or has_zeros):
        yield part
        return
    for piece in part.pieces(max(COPY_CELLS, 2 * encoding.width**2)):
        if convert:
            piece = replace(piece, x=_readable(piece.x), y=piece.y.astype(np.float64))
        if has_zeros and piece.w is not None:
            if piece.y.shape[1] and len(unused := np.flatnonzero(piece.w == 0)):
                require_finite(piece.take(unused), encoding.name_of)
            yield from piece.where(lambda block: np.asarray(block.w) > 0)
        else:
            yield piece


def _readable(x: Matrix) -> Matrix:
    if isinstance(x, Columns):
        return Columns([np.require(column, np.float64, ["C", "A"]) for column in x.columns], x.shape[0])
    return x.astype(np.float64)


def _dask_dataset(inputs: dict[str, Any], encoding: ArrayEncoding | None) -> Dataset:
    from downslope.tables.dask_parts import aligned_parts, empty_like

    x, y, weights, *ways = inputs.values()
    partitions, count = aligned_parts(inputs)
    encoding = _block(empty_like(x), None if y is None else empty_like(y), None, encoding)[1]
    clusters = [seen.index() for seen in partitions.reduce(_partition_clusters, _merge_clusters)] if ways else []
    parts = partitions.map(partial(_partition_block, encoding=encoding, clusters=clusters))
    if y is not None and hasattr(x, "iloc"):
        parts = Watched(parts.map(_with_ledger), Ledger.merge, lambda ledger: ledger.refuse_totals(_describe))
    targets = 0 if y is None else len(encoding.targets)
    to_blocks = partial(_partition_blocks, encoding=encoding, convert=worth_compiling(count, encoding.width + targets))
    rows = Rows(parts, to_blocks, encoding.width, targets, count, encoding.name_of, in_memory=False, quick_to_read=True)
    return Dataset(encoding, replace(rows, clusters=tuple(map(len, clusters))), weighted=weights is not None)


def _partition_clusters(partition: Partition) -> list[Seen] | None:
    from downslope.design.clusters import cluster_labels
    from downslope.design.labels import Seen

    ways = partition.pieces[3:]
    return [Seen.of([cluster_labels(way, partition.start)]) for way in ways] if len(ways[0]) else None


def _merge_clusters(first: list[Seen], second: list[Seen]) -> list[Seen]:
    return [mine.merge(theirs) for mine, theirs in zip(first, second)]


def _partition_block(partition: Partition, encoding: ArrayEncoding, clusters: list[LabelIndex]) -> Block:
    x, y, weights, *ways = partition.pieces
    shared_labels({"X": x, "y": y, "weights": weights} | dict(zip(CLUSTERS, ways)))
    block = _block(x, y, weights, encoding, partition.start)[0]
    if clusters and len(block):
        from downslope.design.clusters import cluster_labels

        numbers = [index.numbers_of([cluster_labels(way)]) for index, way in zip(clusters, ways)]
        block.cluster, block.second_cluster = [*numbers, None][:2]
    return block


def _with_ledger(block: Block) -> tuple[Block, Ledger | None]:
    return block, _ledger(block, int(block.row[0])) if len(block) else None


def _partition_blocks(block: Block, encoding: ArrayEncoding, *, convert: bool) -> Iterator[Block]:
    if len(block):
        yield from _blocks(block, encoding, convert=convert, has_zeros=block.w is not None)
