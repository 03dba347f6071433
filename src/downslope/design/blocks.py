"""From clean rows to Blocks, by a learnt design."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from downslope.design.absorbed import group_numbers, level_numbers, side_by_side
from downslope.design.inputs import Inputs, RowError
from downslope.design.matrix import Design
from downslope.design.usable import RowFilter, UsableRows
from downslope.linalg.matrices import Array, Columns, positions_by_number
from downslope.linalg.rows import Block
from downslope.structs import Frozen
from downslope.tables.table import Batch

Numbers = tuple[Array | None, ...]  # a block's levels, group, cluster and second cluster


class InputBlocks(Frozen):
    """For rows to predict."""

    row_filter: RowFilter
    design: Design
    lenient: bool = False  # whether a row that has no columns is left out, and is no error
    members: Sequence[Design | None] = ()  # by group, where each has learnt its own; None for one without a fit

    def __call__(self, batch: Batch) -> list[Block]:
        return self.of(UsableRows.of_batch(batch))[0]

    def of(self, rows: Inputs) -> tuple[list[Block], int]:
        """With the count of rows that were left out for being `lenient`."""
        refused = 0
        while len(rows):
            try:
                if absent := self.row_filter.absent(rows):
                    rows = rows.where(~np.logical_or.reduce(list(absent.values())))
                blocks, more = self._complete(rows) if len(rows) else ([], 0)
                return blocks, refused + more
            except RowError as error:
                if not self.lenient:
                    raise
                rows, refused = rows.where(~error.flags), refused + int(error.flags.sum())
        return [], refused

    def _complete(self, rows: Inputs) -> tuple[list[Block], int]:
        design, group = self.design, group_numbers(self.design, rows)
        if group is None or not self.members:
            design.warn_if_extrapolating(rows)
            levels = side_by_side(design, level_numbers(design, rows)) if design.absorbed else None
            return [Block(design.matrix(rows), np.empty((len(rows), 0)), None, rows.row, levels=levels, group=group)], 0
        blocks, refused = [], 0
        for number, positions in positions_by_number(group):
            if member := self.members[number]:
                own, more = InputBlocks(RowFilter(()), member, self.lenient).of(rows.take(positions))
                blocks += [replace(block, group=np.full(len(block), number)) for block in own]
                refused += more
            else:
                none = np.empty((len(positions), 0))
                blocks.append(Block(none, none, None, rows.row_numbers(positions), group=group[positions]))
        return blocks, refused


class LabelledBlocks(Frozen):
    row_filter: RowFilter
    design: Design
    skip_unseen: bool
    bare: bool  # without columns
    with_z: bool
    remembered: dict[int, Numbers] | None  # by each batch's first row, where the table is in memory anyway
    checks_extrapolation: bool = False

    def __call__(self, batch: Batch) -> Iterator[Block]:
        rows, design = self.row_filter(batch), self.design
        if not len(rows := self._seen(rows) if self.skip_unseen else rows):
            return
        if self.checks_extrapolation:
            design.warn_if_extrapolating(rows)
        levels, group, cluster, second = self._numbers(rows)
        x, inputs = (
            Columns([], len(rows)) if self.bare else design.matrix(rows),
            rows.frame if rows.frame.width else None,
        )
        z = design.first_stage.matrix(rows) if self.with_z else None
        y = design.targets(rows)
        yield Block(x, y, rows.w, rows.row, cluster, inputs, second_cluster=second, levels=levels, z=z, group=group)

    def _seen(self, rows: UsableRows) -> UsableRows:
        design = self.design
        for variable in [*design.categories, *(design.first_stage.categories if self.with_z else ())]:
            rows = rows.where(design.codes(variable, rows, refuse_unseen=False) >= 0) if len(rows) else rows
        if design.absorbed and len(rows):
            return rows.where(np.min(level_numbers(design, rows, refuse_unseen=False), axis=0) >= 0)
        return rows

    def _numbers(self, rows: UsableRows) -> Numbers:
        remembered = {} if self.remembered is None else self.remembered
        if rows.batch.start not in remembered:
            levels = level_numbers(self.design, rows)
            clusters = self.row_filter.cluster_numbers(rows, dict(zip(self.design.indexes, levels)))
            cluster, second, *_ = [*clusters, None, None]
            group = group_numbers(self.design, rows)
            remembered[rows.batch.start] = side_by_side(self.design, levels), group, cluster, second
        return remembered[rows.batch.start]
