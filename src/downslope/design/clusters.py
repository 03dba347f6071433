"""The `cluster` option: one way or two, each a column's name, a pair such as state^year, or a label for each row."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from downslope.design.labels import Seen
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.tables.cleaning import Reading, kind_of
from downslope.tables.columns import column_of
from downslope.tables.libraries import library_of
from downslope.tables.names import folded
from downslope.text import quoted, split_at_commas

FEW_NAMES = 5  # so short a list of different texts names columns, where there is a table


class CombinedFactor(str):
    """A way such as "state^year": each combination of its columns' values is one cluster."""


def get_way_columns(way: str) -> list[str]:
    return [name.strip().strip("`") for name in way.split("^")] if isinstance(way, CombinedFactor) else [way]


def resolve_cluster(cluster: Any, columns: Sequence[str]) -> Any:
    """Read "firm,year" and "firm + year" as two ways, and "state^year" as one, unless the text is among `columns`."""
    if cluster is None:
        return None
    known = set(map(folded, columns))
    if isinstance(cluster, str) and folded(cluster) not in known:
        cluster = names if len(names := split_at_commas(cluster.replace("+", ","))) > 1 else cluster

    def resolve_way(way: Any) -> Any:
        if not isinstance(way, str) or "^" not in way or folded(way) in known:
            return way
        if not all(get_way_columns(factor := CombinedFactor(way))):
            raise DataError(f"cluster needs a column on each side of ^, as in state^year; got {quoted(way)}.")
        return factor

    is_pair = isinstance(cluster, list | tuple) and len(cluster) == 2 and all(isinstance(way, str) for way in cluster)
    if is_pair and folded(cluster[0]) == folded(cluster[1]) in known:
        raise DataError(f"cluster names the column {quoted(cluster[0])} twice. Name it once, or name two columns.")
    ways = list(map(resolve_way, ways_of(cluster, may_name=True)))
    return ways if any(isinstance(way, CombinedFactor) for way in ways) else cluster


def ways_of(cluster: Any, *, may_name: bool) -> list[Any]:
    """None, one or two. Two come as a list, or as the columns of a frame or array."""
    if cluster is None or isinstance(cluster, str):
        return [] if cluster is None else [cluster]
    ways = [cluster]
    if isinstance(cluster, list | tuple) and len(cluster) <= FEW_NAMES:
        names = [way for way in cluster if isinstance(way, str)]
        are_labels = names and (not may_name or len(set(names)) < len(names))
        ways = ways if are_labels or not all(hasattr(way, "__len__") for way in cluster) else list(cluster)
    elif (
        library_of(cluster) in ("pandas", "polars", "dask")
        and hasattr(type(cluster), "columns")
        and getattr(cluster, "ndim", 2) == 2
    ):
        ways = [cluster] if isinstance(cluster, pl.LazyFrame) else [cluster[name] for name in cluster.columns]
    elif getattr(cluster, "ndim", 1) == 2 and cluster.shape[1] == 2:
        ways = [cluster[:, 0], cluster[:, 1]]
    if not 0 < len(ways) <= 2:
        raise DataError(f"cluster takes one column, or a list of two; got {len(ways)}.")
    return ways


def cluster_labels(cluster: Any, first_row: int = 0) -> pl.Series:
    """Labels that were given beside the data, cleaned as a table's column of them would be."""
    if isinstance(cluster, str):
        raise DataError(f"cluster={cluster!r} names a column, which needs a formula. With (X, y), pass the values.")
    labels = column_of(cluster, "cluster").values
    if (kind := kind_of(labels.dtype)) is None:
        raise DataError(f"cluster must be one label a row, but its type is {labels.dtype}.")
    labels = Reading("cluster", kind, usual_marks=False).clean(labels)
    absent = (labels.fill_nan(None) if labels.dtype.is_float() else labels).is_null()
    if absent.any():
        row = first_row + (absent.arg_max() or 0)
        raise DataError(f"cluster has a missing value in row {row}. Give every row a cluster.")
    return labels


def numbered(labels: pl.Series) -> tuple[Array, int]:
    """Each row's cluster, counted from 0 in the order of the labels, and how many there are."""
    index = Seen.of([labels]).index()
    return index.numbers_of([labels]), len(index)
