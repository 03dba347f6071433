"""Whatever users pass as X, y or weights becomes a Matrix or a vector, without a copy where possible."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from downslope.errors import DataError
from downslope.linalg.matrices import Array, Columns, Matrix, as_ndarray, is_sparse, is_tensor
from downslope.tables.libraries import evaluated, library_of, tensor_values
from downslope.text import quoted


def as_matrix(value: Any, label: str) -> tuple[Matrix, list[str] | None, bool]:
    """The matrix, its column names if it has any, and whether it was given as a vector."""
    if type(value) is not np.ndarray:
        value = evaluated(value)
        if (columns := named_columns(value)) is not None:
            return _from_columns(value, columns, label)
        if library_of(value) in ("pandas", "polars", "pyarrow"):
            name = getattr(value, "name", None)
            return _column_numbers(value, label)[:, None], [name] if name and isinstance(name, str) else None, True
        if is_sparse(value):
            return _as_csr(value, label), None, value.ndim == 1
        if is_tensor(value) and _stays_on_its_device(value):
            sys.modules["torch"].cuda.synchronize(value.device)  # our threads read it on other streams
            return value.detach(), None, False
    array = as_numbers(value, label)
    if array.ndim not in (1, 2):
        raise DataError(f"{label} must have one or two dimensions (rows, columns); its shape is {array.shape}.")
    return (array[:, None], None, True) if array.ndim == 1 else (array, None, False)


def named_columns(value: Any) -> list[tuple[str, Any]] | None:
    """Those of a dict, or of a frame in memory. None for anything else."""
    if isinstance(value, Mapping) or (library_of(value) == "pandas" and value.ndim == 2):
        return [(str(name), column) for name, column in value.items()]
    if hasattr(value, "column_names"):  # Arrow
        return list(zip(value.column_names, value.columns))
    return [(column.name, column) for column in value.get_columns()] if hasattr(value, "get_columns") else None


def _from_columns(frame: Any, columns: list[tuple[str, Any]], label: str) -> tuple[Matrix, list[str], bool]:
    numbers = [_column_numbers(column, f"Column {quoted(name)} of {label}") for name, column in columns]
    if isinstance(frame, Mapping) and len(set(map(len, numbers))) != 1:
        raise DataError(f"The columns of {label} must be lists of one length.")
    return Columns(numbers, len(numbers[0] if numbers else frame)), [name for name, _ in columns], False


def _stays_on_its_device(tensor: Any) -> bool:
    """Only CUDA is sure to have float64: Apple's GPU has none, so its tensors are copied to main memory."""
    return tensor.is_cuda and tensor.ndim == 2 and not (tensor.is_complex() or tensor.is_sparse or tensor.is_sparse_csr)


def as_numbers(value: Any, label: str) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value
    if value is None or isinstance(value, str | os.PathLike):
        raise DataError(
            f"{label} must hold numbers; got {quoted(value)}. Call fit(X, y) with arrays, or "
            'fit("y ~ x", table) with a file or frame.'
        )
    try:
        array = _as_array(value)
    except (ValueError, RuntimeError, TypeError) as error:
        raise DataError(f"{label} is not a table of numbers, with the same number in each row: {error}") from None
    if array.dtype.kind == "c":
        raise DataError(f"{label} holds complex numbers. Fit the real and imaginary parts as separate columns.")
    if array.dtype.kind in "fiub" and not np.any(getattr(array, "mask", False)):
        return np.asarray(array)
    if array.ndim < 2 or not array.size:
        return _column_numbers(array.ravel(), label).reshape(array.shape)
    columns = enumerate(array.reshape(len(array), -1).T)
    return np.array([_column_numbers(column, label, f", column {k}") for k, column in columns]).T.reshape(array.shape)


def _as_array(value: Any) -> Array:
    if is_tensor(value):
        return tensor_values(value)
    if hasattr(value, "recordmask"):  # a masked array, told without loading that part of NumPy
        return value
    if isinstance(value, list | tuple) and any(hasattr(kind, "recordmask") for kind in set(map(type, value))):
        return np.ma.stack(value)  # np.asarray would drop the masks
    array = np.asarray(value)
    return np.asarray(value, object) if array.dtype.kind in "SU" else array  # or numbers beside text would be text


def _column_numbers(values: Any, label: str, place: str = "") -> Array:
    """Plain numbers as they are, which spares loading Polars; all else as a table's column is read."""
    plain = values
    if isinstance(getattr(values, "dtype", None), np.dtype) and library_of(values) == "pandas":
        plain = values.values
    elif isinstance(values, list) and set(map(type, values)) <= {float, int}:
        plain = np.array(values)
    if type(plain) is np.ndarray and plain.ndim == 1 and plain.dtype.kind in "fiub":
        return plain
    from downslope.tables.cleaning import first_true, kind_of
    from downslope.tables.columns import as_float64, column_of

    column = column_of(values, label).values
    kind = kind_of(column.dtype)
    if kind == "number" and not column.has_nulls() and column.dtype.to_python() in (float, bool):
        return column.to_numpy()
    if not column.count():
        return np.full(len(column), np.nan)
    if kind in ("number", "date"):
        return as_float64(column)
    row = column.is_not_null().arg_max()
    if kind == "text":  # name a cell that could not pass for a number, if there is one
        row = first_true(column.is_not_null() & column.cast(str).cast(float, strict=False).is_null()) or row
    raise DataError(
        f"{label} must hold numbers, but row {row}{place} is {quoted(column[row or 0])}, a label. For text and "
        'categories, use a formula: fit("y ~ x + group", table).'
    )


def _as_csr(value: Any, label: str) -> Matrix:
    from scipy.sparse import csr_array

    if value.dtype.kind not in "fiub":
        raise DataError(f"{label} must hold real numbers; its type is {value.dtype}.")
    matrix = csr_array(value.reshape((-1, 1)) if value.ndim == 1 else value, dtype=np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()  # SciPy would otherwise tidy the user's own arrays in place
        matrix.sum_duplicates()
    return matrix


def as_weights(value: Any, length: int | None = None, first_row: int = 0) -> Array:
    if isinstance(value, str):
        raise DataError(f"weights={value!r} names a column, which needs a formula. With (X, y), pass the values.")
    matrix = as_matrix(value, "weights")[0]
    if matrix.shape[1] != 1 or length not in (None, matrix.shape[0]):
        raise DataError(f"weights must be one number a row ({length} rows); their shape is {np.shape(value)}.")
    weights = as_ndarray(matrix)[:, 0].astype(np.float64, copy=False)
    if len(weights) and not (weights.min() >= 0 and weights.max() < np.inf):
        row = np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[0]
        raise DataError(f"weights must be finite and not negative, but row {first_row + row} has {weights[row]}.")
    return weights
