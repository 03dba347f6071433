"""Each group's sums about its own first row, gathered in one pass over the rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from downslope.linalg.kernels import compiled
from downslope.linalg.kernels.groups import RUN, add_rows, add_stretches
from downslope.linalg.kernels.lanes import LANES
from downslope.linalg.kernels.tiles import aligned_tile, kernel_weights, kernels_can_read, layout_of
from downslope.linalg.matrices import Array, as_ndarray, long_stretches
from downslope.linalg.rows import Block, Rows
from downslope.linalg.small_fits import Shape, require_range, table_of
from downslope.linalg.threads import thread_map, workers

SHARE_FROM_ROWS = 1 << 14
WAITING_CELLS = 1 << 24  # that are added at a time, so that the threads seldom wait for each other
MOST_PARTS = 8  # each looks at every row's group


class GroupSums(NamedTuple):
    """By group. The sums are as the kernel of `small_fits` takes them, with a float or a pair along the last axis."""

    origin: Array  # of [1, x, y]
    sums: Array
    log_weight: Array


class _Ready(NamedTuple):
    """For the kernels."""

    block: Block
    layout: Array | None
    edges: Array | None  # of its stretches of one group, if they are long


def height_of(shape: Shape) -> int:
    """A group's rows in the kernel's table."""
    return -(-shape.size // LANES) + sum(i // LANES + 1 for i in range(shape.size))


def gather_by_group(rows: Rows, count: int, shape: Shape) -> GroupSums:
    if rows.parts.remote:
        return rows.reduce(partial(_sums_of_block, count=count, shape=shape, name_of=rows.name_of), _merged)
    return _gather(rows, count, shape, None)


def gather_in_pairs(rows: Rows, chosen: Array, count: int, shape: Shape) -> GroupSums:
    """For some of the groups, in twice the precision."""
    slots = np.full(count, -1, np.int32)
    slots[chosen] = np.arange(len(chosen))
    return _gather(rows, len(chosen), shape, slots)


def _gather(rows: Rows, count: int, shape: Shape, slots: Array | None) -> GroupSums:
    table = table_of(count * height_of(shape), paired=slots is not None)
    waiting: list[_Ready] = []
    for blocks in rows.each(partial(_readable, slots=slots)):
        if blocks and not waiting and slots is None:
            require_range(blocks[0].block, rows.name_of)
        waiting += blocks
        if sum(len(ready.block) for ready in waiting) * shape.size >= WAITING_CELLS:
            _add_all(table, shape, waiting)
            waiting = []
    _add_all(table, shape, waiting)
    return _as_sums(table, shape)


def _readable(block: Block, slots: Array | None) -> list[_Ready]:
    assert block.group is not None
    if slots is not None:
        groups = slots[block.group]
        block = replace(block, group=groups, inputs=None)
        block = block if groups.min() >= 0 else block.take(np.flatnonzero(groups >= 0))
    blocks = [block] if len(block) else []
    if blocks and not kernels_can_read(block):
        blocks = [
            replace(own, x=np.array(as_ndarray(own.x), np.float64, order="C"), y=own.y.copy())
            for own in block.pieces(dense=True)
        ]
    return [_Ready(own, layout_of(own), long_stretches(np.asarray(own.group))) for own in blocks]


def _add_all(table: Array, shape: Shape, blocks: list[_Ready]) -> None:
    """Each thread has its own groups, so their sums do not depend on the threads."""
    parts = 1
    if sum(len(ready.block) for ready in blocks) >= SHARE_FROM_ROWS:
        with workers.hold() as allowed:
            parts = min(1 << allowed.bit_length() - 1, MOST_PARTS)

    def add_part(part: int) -> None:
        for ready in blocks:
            _add(table, shape, ready, part, parts)

    list(thread_map(add_part, range(parts)))


def _add(table: Array, shape: Shape, ready: _Ready, part: int, parts: int) -> None:
    block, layout, edges = ready
    groups, paired = np.require(block.group, np.int32, ["C", "W"]), table.ndim == 3
    given = table, height_of(shape), layout, kernel_weights(block), groups, shape.intercept, part, parts
    if edges is None or paired:
        add_rows(*given, table_of(2 * RUN * -(-shape.size // LANES), paired=paired))
    else:
        add_stretches(*given, edges, aligned_tile(-(-shape.size // 3) * 3, compiled.RUN))


def _as_sums(table: Array, shape: Shape) -> GroupSums:
    runs, height = -(-shape.size // LANES), height_of(shape)
    table = table.reshape(len(table) // height, height, -1, LANES)
    # For each run of lanes, where its product with column 0 would be.
    starts = runs + np.cumsum([0, *(shape.size - (v + 1) * LANES for v in range(runs))])
    later, earlier = shape.pairs
    sums = table[:, np.append(starts[earlier // LANES] + later, runs), :, np.append(earlier % LANES, 1)]
    origin = table[:, :runs, 0].reshape(len(table), -1)[:, : shape.size].copy()
    return GroupSums(origin, sums.transpose(1, 0, 2), table[:, runs, 0, 2].copy())


def _sums_of_block(block: Block, count: int, shape: Shape, name_of: Callable[[int], str]) -> GroupSums:
    require_range(block, name_of)
    table = table_of(count * height_of(shape), paired=False)
    for own in _readable(block, None):
        _add(table, shape, own, 0, 1)
    return _as_sums(table, shape)


@np.errstate(over="ignore", invalid="ignore")
def _merged(first: GroupSums, second: GroupSums) -> GroupSums:
    """About the first's origins, where it has any rows."""
    origin = np.where(first.sums[:, -1] > 0, first.origin, second.origin)
    later, earlier = np.tril_indices(origin.shape[1])
    move, sums = second.origin - origin, second.sums[:, :, 0].copy()
    totals = sums[:, :-1][:, earlier == 0]
    moved = totals + move * sums[:, :1]
    sums[:, :-1] += move[:, later] * moved[:, earlier] + totals[:, later] * move[:, earlier]
    return GroupSums(origin, first.sums + sums[:, :, None], first.log_weight + second.log_weight)
