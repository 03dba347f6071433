"""Whether a Dask collection gives its rows in the same order each time, and whether two share one order.

No shuffle method has a fixed order. Some gather rows as they arrive, and the others depend on the partitioning, which
the optimizer changes with the selected columns and for `compute()`.
"""

import re
from typing import Any

import dask.array

_SHUFFLE_TASK = re.compile(r"(disk|task|simple)shuffle|zpartd|shuffle-transfer|hash-join|broadcastjoin")
_ORDER_INDEPENDENT_AGGREGATES = frozenset(
    ("count", "max", "mean", "median", "min", "nunique", "prod", "size", "std", "sum", "valuecounts", "var")
)


def find_order_hazard(collection: Any) -> str | None:
    """Return the operation after which the row order is not guaranteed, or None if there is none."""
    if isinstance(collection, dask.array.Array):
        return "a shuffle, merge or sort" if _find_shuffle_tasks(collection) else None
    return None if _is_ordered(collection.expr, {}) else "a shuffle, a merge, a groupby or a sort with ties"


def from_one_evaluation(collections: list[Any]) -> bool:
    """Whether these are columns of the same rows, so that computed together they pair up in any order."""
    arrays = [collection for collection in collections if isinstance(collection, dask.array.Array)]
    if arrays:
        return len(arrays) == len(collections) and len(set(map(_find_shuffle_tasks, arrays))) == 1
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return are_co_aligned(*(collection.expr for collection in collections))


def _find_shuffle_tasks(array: dask.array.Array) -> frozenset[str]:
    names = {str(key[0] if isinstance(key, tuple) else key) for key in array.dask}
    return frozenset(filter(_SHUFFLE_TASK.search, names))


def _is_ordered(node: Any, cache: dict[str, bool]) -> bool:
    """Whether `node` has no shuffle, or is a sort on unique keys followed only by steps that keep the order."""
    from dask.dataframe.dask_expr._expr import Blockwise
    from dask.dataframe.dask_expr._repartition import Repartition
    from dask.dataframe.dask_expr._shuffle import SetIndex, SortValues

    if node._name not in cache:
        if isinstance(node, SetIndex | SortValues):
            cache[node._name] = _has_fixed_rows(node.frame, cache) and not _has_ties(node)
        elif isinstance(node, Blockwise | Repartition):
            cache[node._name] = all(_is_ordered(source, cache) for source in node.dependencies())
        else:
            cache[node._name] = not _contains_shuffle(node)
    return cache[node._name]


def _contains_shuffle(node: Any) -> bool:
    from dask.dataframe.dask_expr._merge import Merge
    from dask.dataframe.dask_expr._shuffle import BaseSetIndexSortValues, ShuffleBase

    for step in node.walk():
        if isinstance(step, BaseSetIndexSortValues):
            return True
        # Only a lookup in a single partition keeps the left order, whatever the left partitioning.
        if isinstance(step, Merge) and not (step.right.npartitions == 1 and step.how in ("inner", "left", "leftsemi")):
            return True
    return any(isinstance(step, ShuffleBase) for step in node.lower_completely().walk())


def _has_fixed_rows(node: Any, cache: dict[str, bool]) -> bool:
    """Whether every evaluation gives the same rows, in any order."""
    pending, visited = [node], set()
    while pending:
        if (step := pending.pop())._name in visited:
            continue
        visited.add(step._name)
        if _is_order_independent(step):
            pending += step.dependencies()
        elif not _is_ordered(step, cache):
            return False
    return True


def _is_order_independent(node: Any) -> bool:
    from dask.dataframe.dask_expr import _concat, _expr, _groupby, _merge, _reductions, _repartition, _shuffle

    if isinstance(node, _groupby.GroupbyAggregation):
        specs = node.arg.values() if isinstance(node.arg, dict) else [node.arg]
        functions = [function for spec in specs for function in (spec if isinstance(spec, list) else [spec])]
        return all(isinstance(function, str) and function in _ORDER_INDEPENDENT_AGGREGATES for function in functions)
    if isinstance(node, _reductions.DropDuplicates):
        return node.subset is None
    row_wise = _expr.Elemwise, _expr.Filter, _expr.DropnaFrame, _expr.DropnaSeries, _expr.Query
    rearranging = _concat.Concat, _merge.Merge, _repartition.Repartition, _shuffle.ShuffleBase
    return (
        isinstance(node, (*row_wise, *rearranging, _shuffle.BaseSetIndexSortValues))
        or type(node).__name__.lower() in _ORDER_INDEPENDENT_AGGREGATES
    )


def _has_ties(sort: Any) -> bool:
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr._shuffle import SortValues

    ordered = new_collection(sort)
    keys = ordered[sort.by] if isinstance(sort, SortValues) else ordered.index
    return bool(keys.map_partitions(_has_duplicates, meta=(None, bool)).compute().any())


def _has_duplicates(keys: Any) -> bool:
    return bool(keys.duplicated().any())
