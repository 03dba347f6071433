"""The absorbed factors of a design, and the keys of its groups: their labels in some rows, and each row's level."""

import numpy as np
import polars as pl

from downslope.design.dataset import Level
from downslope.design.formula import Term
from downslope.design.inputs import UNSEEN_ADVICE, Inputs, UnseenLevelError
from downslope.design.labels import LabelIndex
from downslope.design.matrix import Design
from downslope.design.usable import Key, RowFilter, UsableRows
from downslope.design.variables import Variable
from downslope.linalg.matrices import Array
from downslope.tables.table import Batch, key
from downslope.text import quoted


def factor_name(factor: Term) -> str:
    return "^".join(variable.label for variable in factor)


def key_of(factor: Term) -> Key:
    return tuple(variable.source for variable in factor)


def labels_of(design: Design, factor: Term, rows: UsableRows) -> list[pl.Series]:
    return [_labels(design, variable, rows) for variable in factor]


def _labels(design: Design, variable: Variable, rows: UsableRows) -> pl.Series:
    if variable.edges:
        labels, codes = design.labels(variable, rows)
        return pl.Series(labels).gather(codes)
    if variable.column is None:
        return pl.Series(design.numbers(variable.tree, variable.label, rows))
    column = rows.frame[key(variable.column)]
    return column.cast(pl.String).str.to_lowercase() if variable.lower else column


def level_numbers(design: Design, rows: Inputs, *, refuse_unseen: bool = True) -> list[Array]:
    """For each factor, each row's position among its levels; -1 for one that was never seen."""
    pairs = zip(design.absorbed, design.indexes)
    return [_numbers(design, factor, index, rows, refuse_unseen=refuse_unseen) for factor, index in pairs]


def rows_with_keys(design: Design, batch: Batch) -> UsableRows:
    """Whatever else they lack."""
    return RowFilter.for_variables(design.by, design.kinds)(batch)


def group_numbers(design: Design, rows: Inputs) -> Array | None:
    index = design.by_index
    return None if index is None else _numbers(design, design.by, index, rows, refuse_unseen=True)


def _numbers(design: Design, factor: Term, index: LabelIndex, rows: Inputs, *, refuse_unseen: bool) -> Array:
    if isinstance(rows, UsableRows):
        numbers = index.numbers_of(labels_of(design, factor, rows))
    else:
        labels = _plain_labels(design, factor, rows)
        numbers = np.array([index.places.get(label, index.unlisted_number) for label in labels], np.int32)
    if refuse_unseen and numbers.min() < 0:
        row = numbers.argmin(axis=0, keepdims=True)
        label = "^".join(str(part).removesuffix(".0") for part in _plain_labels(design, factor, rows.take(row))[0])
        raise UnseenLevelError.of(
            numbers < 0,
            f"{rows.place(int(row[0]))}: {factor_name(factor)} has the level {quoted(label)}, which the model never "
            f"saw. {UNSEEN_ADVICE}",
        )
    return numbers


def _plain_labels(design: Design, factor: Term, rows: Inputs) -> list[tuple[Level, ...]]:
    parts = [design.labels(variable, rows) for variable in factor]
    return list(zip(*([labels[code] for code in codes.tolist()] for labels, codes in parts)))


def side_by_side(design: Design, numbers: list[Array]) -> Array | None:
    """As a Block has them."""
    if not numbers:
        return None
    levels, start = np.empty((len(numbers[0]), len(numbers)), np.int32), 0
    for column, own, index in zip(levels.T, numbers, design.indexes):
        np.add(own, start, out=column)
        start += len(index)
    return levels
