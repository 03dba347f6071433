"""A table in groups: each row's group, what each group lacks, and each group's rows as a Dataset of their own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.design.absorbed import group_numbers, key_of, rows_with_keys
from downslope.design.blocks import LabelledBlocks
from downslope.design.dataset import Dataset, Provenance
from downslope.design.fitted_levels import LevelCodes, collect_fitted_levels
from downslope.design.formula_encoding import FormulaEncoding, only, with_indexes
from downslope.design.learning import Learnt, fitted_rows, with_bases
from downslope.design.matrix import Design
from downslope.design.split import Holdout
from downslope.design.survey import survey_of
from downslope.design.usable import RowFilter, UsableRows
from downslope.linalg.effects import Effects
from downslope.linalg.matrices import Array, positions_by_number
from downslope.linalg.parts import Parts
from downslope.linalg.rows import NoRowsError, Rows
from downslope.structs import Frozen
from downslope.tables.table import Batch

NO_ROWS = "No rows are left to fit."
INCOMPLETE = ""  # beside the columns' names, for the rows that lack any of them


class Grouping(Frozen, eq=False):
    encoding: FormulaEncoding
    batches: Parts[Batch]
    row_filter: RowFilter

    @classmethod
    def of(cls, learnt: Learnt) -> Grouping:
        return cls(learnt.encoding, learnt.batches, learnt.row_filter)

    def groups_by_row(self) -> Array:
        """-1 for a row without a key."""
        return np.concatenate(list(self.batches.map(partial(_groups_in, design=self.encoding.design))))

    def missing(self) -> dict[str, Array]:
        """By column and group, the rows that were dropped for the lack of it."""
        task = partial(_missing_in, design=self.encoding.design, row_filter=self.row_filter)
        return self.batches.reduce(task, lambda a, b: {name: a.get(name, 0) + b.get(name, 0) for name in a | b})

    def each(self) -> Iterator[tuple[int, Batch, RowFilter]]:
        """Every group that has rows, with those as one batch. All are held in memory."""
        pairs = list(self.batches.map(partial(_with_groups, design=self.encoding.design)))
        frame, groups = pl.concat([own for own, _ in pairs], how="vertical_relaxed"), [own for _, own in pairs]
        given: Any = self.row_filter
        for number, positions in positions_by_number(np.concatenate(groups)):
            weights, *ways = (
                own if isinstance(own, str | None) else own[positions] for own in (given.weights, *given.ways)
            )
            if number >= 0:
                row_filter = replace(given, weights=weights, ways=tuple(ways), labels=None)
                yield number, Batch(frame[positions], len(positions)), row_filter


def _groups_in(batch: Batch, design: Design) -> Array:
    groups, rows = np.full(batch.length, -1, np.int32), rows_with_keys(design, batch)
    if len(rows) and (numbers := group_numbers(design, rows)) is not None:
        groups[slice(None) if isinstance(rows.row, range) else rows.row - batch.start] = numbers
    return groups


def _with_groups(batch: Batch, design: Design) -> tuple[pl.DataFrame, Array]:
    """Each batch has Enums of its own, which could not be joined."""
    columns = [column.cast(pl.String) if column.dtype == pl.Enum else column for column in batch.frame]
    return pl.DataFrame(columns), _groups_in(batch, design)


def _missing_in(batch: Batch, design: Design, row_filter: RowFilter) -> dict[str, Array]:
    rows = rows_with_keys(design, batch)
    if not (len(rows) and (absent := row_filter.absent(rows))):
        return {}
    absent[INCOMPLETE], groups = np.logical_or.reduce(list(absent.values())), group_numbers(design, rows)
    assert groups is not None and design.by_index is not None
    return {name: np.bincount(groups[flags], minlength=len(design.by_index)) for name, flags in absent.items()}


def without_keys(encoding: FormulaEncoding) -> FormulaEncoding:
    """For one group. Its levels are the whole table's, whose counts would mislead."""
    levels = {source: replace(own, rows=()) for source, own in encoding.design.levels.items()}
    return replace(encoding, design=replace(encoding.design, levels=levels, by=(), by_index=None), members=())


def collect_group_levels(
    design: Design, batch: Batch, row_filter: RowFilter, holdout: Holdout | None, effects: Effects | None
) -> LevelCodes:
    """Return the levels of categorical terms in the fitted rows of one group."""
    select: Callable[[Batch], UsableRows] = row_filter
    if holdout is not None:
        select = partial(fitted_rows, with_indexes(row_filter, survey_of(row_filter(batch), design, [])), holdout)
    return collect_fitted_levels(design, Parts(lambda: [batch]), select, effects)


def dataset_of(plain: FormulaEncoding, batch: Batch, row_filter: RowFilter, holdout: Holdout | None = None) -> Dataset:
    """Of one group, whose encoding is `without_keys`. Its bases are learnt from the rows that are not held out."""
    design = replace(plain.design, learnt={}, indexes=())
    survey = survey_of(row_filter(batch), design, [])
    if not survey.used:
        raise NoRowsError(NO_ROWS)
    row_filter = with_indexes(row_filter, survey)
    select = row_filter if holdout is None else partial(fitted_rows, row_filter, holdout)
    design = with_bases(design, Parts(lambda: [batch]), select)
    design = replace(design, indexes=tuple(survey.indexes[key_of(factor)] for factor in design.absorbed))
    blocks = list(LabelledBlocks(row_filter, design, holdout is not None, False, bool(design.instruments), None)(batch))
    encoding = replace(plain, design=design)
    rows = Rows(
        Parts(lambda: blocks),
        only,
        len(encoding.names),
        len(encoding.targets),
        batch.length,
        [*encoding.names, *encoding.targets].__getitem__,
        sparse=design.sparse,
        quick_to_read=not design.sparse,
        clusters=tuple(map(len, row_filter.indexes)),
    )
    return Dataset(
        encoding,
        rows,
        Provenance(n_dropped=survey.incomplete, missing=dict(survey.missing)),
        weighted=row_filter.weights is not None,
        relearn=partial(dataset_of, plain, batch, row_filter) if design.learnt else None,
    )
