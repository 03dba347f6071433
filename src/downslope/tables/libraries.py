"""Telling other libraries' objects apart without importing any, and keeping their rows together."""

from collections.abc import Mapping
from typing import Any

from downslope.errors import DataError
from downslope.linalg.matrices import Array, Labels
from downslope.linalg.passes import no_fixed_order
from downslope.text import quoted


def library_of(value: object) -> str:
    for kind in type(value).__mro__:
        if (name := kind.__module__.partition(".")[0]) in ("numpy", "pandas", "polars", "pyarrow", "dask"):
            return name
    return ""


def tensor_values(tensor: Any) -> Array:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).to_dense().numpy()


def evaluated(value: Any) -> Any:
    """A lazy input's values, where its rows are to be paired with others by position. Anything else as it is."""
    library = library_of(value)
    if library == "dask":
        from downslope.tables import dask_order

        if hazard := dask_order.find_order_hazard(value):
            raise no_fixed_order("A Dask collection", "pairing them with other values", hazard)
        return value.compute()
    if library == "polars" and hasattr(type(value), "collect"):
        from downslope.tables import query_order

        if hazard := query_order.find_order_hazard(value):
            raise no_fixed_order("A LazyFrame", "pairing them with other values", hazard)
        return value.collect()
    return value


def row_labels(value: Any) -> Labels | None:
    """The pandas index of a frame, a series or a dict of series; None where rows have no labels."""
    if isinstance(value, Mapping):
        return shared_labels({f"column {quoted(name)}": column for name, column in value.items()})
    return value.index if hasattr(value, "iloc") and library_of(value) == "pandas" else None


def shared_labels(inputs: Mapping[str, object]) -> Labels | None:
    """The row labels of those inputs that have any. Rows are paired by position, so they must all be the same."""
    first, first_name = None, ""
    for name, value in inputs.items():
        if (labels := row_labels(value)) is None:
            continue
        if first is None:
            first, first_name = labels, name
        require_same_labels(first, first_name, labels, name)
    return first


def require_same_labels(first: Labels, first_name: str, second: Labels, second_name: str) -> None:
    if first.equals(second) or (first.dtype != second.dtype and first.tolist() == second.tolist()):
        return
    if len(first) != len(second):
        difference = f"have different indexes, of {len(first):,} and {len(second):,} rows"
    elif first.isin(second).all() and second.isin(first).all():
        difference = "have the same index in different orders"
    else:
        only = [*first[~first.isin(second)][:1], *second[~second.isin(first)][:1]][0]
        difference = f"have different indexes (only one has the label {quoted(only)})"
    raise DataError(
        f"The rows of {first_name} and {second_name} may not belong together: they {difference}. Take both from one "
        "frame, or align them with .loc. To pair them by position, pass one of them as .to_numpy()."
    )
