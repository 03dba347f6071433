"""Checks on a model file's fields. Each failure is a ValueError that names one."""

import math

import numpy as np

from downslope.linalg.matrices import Array
from downslope.results.storage.schema import Triangle


def require(name: str, condition: object) -> None:
    if not condition:
        raise ValueError(f"{name!r} is missing or not as it should be.")


def array(name: str, values: object, *shape: int | None) -> Array:
    """None in `shape` allows any length."""
    found = np.array(values, dtype=np.float64)
    if found.shape == (0,):
        found = found.reshape([0, *(size or 0 for size in shape[1:])])
    require(name, found.ndim == len(shape) and all(size in (None, own) for size, own in zip(shape, found.shape)))
    return found


def unpacked(name: str, packed: bytes, *shape: int) -> Array:
    require(name, len(packed) == 8 * math.prod(shape))
    return np.frombuffer(packed, "<f8").astype(np.float64).reshape(shape)


def triangle(name: str, saved: Triangle | list[list[float]], width: int) -> Array:
    if not isinstance(saved, Triangle):
        return array(name, saved, None, width)
    require(name, saved.rows <= width)
    values = unpacked(name, saved.upper, saved.rows * (2 * width - saved.rows + 1) // 2)
    require(name, np.isfinite(values).all())
    found = np.zeros((saved.rows, width))
    found[~np.tri(saved.rows, width, -1, bool)] = values
    return found
