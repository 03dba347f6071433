"""Typical magnitudes of the data, against which each parameter's error is judged by itself.

A norm over all the coefficients is dominated by one outlier, and hides a column whose rows have small weights.
"""

import numpy as np

from downslope.linalg.factor import Factor
from downslope.linalg.matrices import Array, column_norms, or_one
from downslope.linalg.rows import Block, Rows
from downslope.structs import Frozen

COMPONENT_SLACK = 1e4  # one parameter's relative error may be this many times `tol`


class Magnitudes(Frozen):
    response: Array  # by target: the geometric mean of the nonzero deviations, ignoring weights
    least_weight: float
    greatest_weight: float


def measure_magnitudes(rows: Rows) -> Magnitudes:
    sums, least_weight, greatest_weight = rows.reduce(_sum_logarithms, _merge_sums)
    log_sums, counts = sums
    # About the median, or about zero if that is less: where all rows but an outlier are tied, only it deviates.
    response = np.exp(np.where(counts > 0, log_sums / np.maximum(counts, 1), np.inf).min(axis=0))
    return Magnitudes(np.where(np.isfinite(response), response, 1.0), least_weight, greatest_weight)


def _sum_logarithms(block: Block) -> tuple[Array, float, float]:
    y = np.asarray(block.y, np.float64)
    deviations = np.abs([y, y - np.median(y, axis=0)])
    is_nonzero = deviations > 0
    sums = np.array([np.log(np.where(is_nonzero, deviations, 1.0)).sum(axis=1), is_nonzero.sum(axis=1)])
    return (sums, 1.0, 1.0) if block.w is None else (sums, float(block.w.min()), float(block.w.max()))


def _merge_sums(first: tuple[Array, float, float], second: tuple[Array, float, float]) -> tuple[Array, float, float]:
    return first[0] + second[0], min(first[1], second[1]), max(first[2], second[2])


def compute_floors(rows: Rows, factor: Factor) -> Array:
    """By parameter, with the intercept last: the typical response over a bound on the column's largest deviation."""
    magnitudes = measure_magnitudes(rows)
    extents = column_norms(factor.root) * np.sqrt(factor.mass.weight / magnitudes.least_weight)
    return magnitudes.response / np.append(or_one(extents), 1.0)[:, None]


class ColumnSizes(Frozen):
    """Of each sparse column's nonzero values, ignoring weights; 1 if it has none."""

    typical: Array  # the geometric mean
    largest: Array


def measure_columns(rows: Rows) -> ColumnSizes:
    log_sums, counts, largest = rows.reduce(_sum_column_logarithms, _merge_column_sums)
    return ColumnSizes(np.exp(log_sums / or_one(counts)), or_one(largest))


def _sum_column_logarithms(block: Block) -> Array:
    sums = np.zeros((3, width := block.x.shape[1]))
    for piece in block.pieces():
        values, indices = np.abs(piece.x.data, dtype=np.float64), piece.x.indices
        if not values.all():
            values, indices = values[values != 0], indices[values != 0]
        sums[0] += np.bincount(indices, np.log(values), width)
        sums[1] += np.bincount(indices, minlength=width)
        np.fmax.at(sums[2], indices, values)
    return sums


def _merge_column_sums(first: Array, second: Array) -> Array:
    return np.vstack([first[:2] + second[:2], np.maximum(first[2], second[2])])


def compute_component_distance(errors: Array, parameters: Array, floors: Array | float = 0.0) -> Array:
    """By target, the largest relative error of a parameter, in the units of `tol`.

    A parameter smaller than its floor is judged relative to the floor: the value that moves a prediction by at most the
    typical response.
    """
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratios = np.where(errors == 0, 0.0, np.abs(errors) / np.maximum(np.abs(parameters), floors))
    return ratios.max(axis=0, initial=0.0) / COMPONENT_SLACK
