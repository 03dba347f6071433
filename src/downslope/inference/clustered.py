"""The sums of the scores within clusters, and the sum of their squares."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from downslope.inference.whitened import Whitener, squares_of
from downslope.linalg.effects import Effects
from downslope.linalg.kernels.tiles import NO_WEIGHTS
from downslope.linalg.matrices import Array, aligned_zeros, or_one, renumbered
from downslope.linalg.parts import merge_all
from downslope.linalg.refinement import Line
from downslope.linalg.rows import COPY_CELLS, Block, Rows
from downslope.linalg.system import System


class _Run(NamedTuple):
    clusters: Array  # their numbers, each once
    sums: Any  # a row for each; an array, or a sparse matrix


_Runs = list[list[_Run]]  # for each of `_ways`


def _ways(block: Block) -> list[Array]:
    """Each row's cluster; with two ways, its two clusters and then their pair."""
    assert block.cluster is not None
    if (second := block.second_cluster) is None:
        return [block.cluster]
    return [block.cluster, second, block.cluster.astype(np.int64) << 32 | second]


def _merge(join: Callable[[list[_Run]], _Run], first: _Runs, second: _Runs) -> _Runs:
    """Runs are added up only once they outgrow the first, so that the work stays linear."""
    return [
        [join(runs)] if sum(len(run.clusters) for run in runs) > 2 * len(runs[0].clusters) else runs
        for runs in map(operator.add, first, second)
    ]


def cluster_squares(rows: Rows, whiten: Whitener) -> list[tuple[Array, int]]:
    """For each of `_ways`: the sum by target, in whitened coordinates, and the number of clusters."""
    if rows.compiled and not rows.parts.remote and len(rows.clusters) == 1:
        totals = [_in_one_table(rows, whiten)]
    else:
        totals = list(map(_joined, rows.reduce(partial(_block_runs, whiten=whiten), partial(_merge, _joined))))
    return [(squares_of(sums.T.reshape(rows.targets, whiten.size, len(sums))), len(own)) for own, sums in totals]


def _in_one_table(rows: Rows, whiten: Whitener) -> _Run:
    """With many clusters, runs take several times as long to join."""
    from downslope.linalg.kernels.lanes import LANES
    from downslope.linalg.kernels.levels import add_by_level

    size = rows.targets * whiten.size
    table = aligned_zeros((size // LANES + 1, rows.clusters[0], LANES))
    for tiles in rows.each(lambda block: [(_ways(block)[0][own.rows], own.scores()) for own in whiten(block)]):
        for clusters, scores in tiles:
            add_by_level(table, clusters[:, None], scores.reshape(size, len(clusters)), NO_WEIGHTS)
    sums = table.transpose(1, 0, 2).reshape(rows.clusters[0], -1)
    present = np.flatnonzero(sums[:, size])
    return _Run(present, sums[:, :size])  # the others' are zeros


def _block_runs(block: Block, whiten: Whitener) -> _Runs:
    def runs_of(piece: Block) -> _Runs:
        scores = np.concatenate([tile.scores() for tile in whiten(piece)], axis=-1).reshape(-1, len(piece))
        return [[_summed(clusters, scores)] for clusters in _ways(piece)]

    step = math.ceil(COPY_CELLS / max(whiten.size, 1) / block.y.shape[1])
    pieces = (block.take(slice(start, start + step)) for start in range(0, len(block), step))
    return merge_all(partial(_merge, _joined), map(runs_of, pieces))


def _summed(numbers: Array, scores: Array) -> _Run:
    clusters, positions = renumbered(numbers)
    return _Run(clusters, np.array([np.bincount(positions, row) for row in scores]).reshape(-1, len(clusters)).T)


def _joined(runs: list[_Run]) -> _Run:
    if len(runs) == 1:
        return runs[0]
    clusters, positions = renumbered(np.concatenate([run.clusters for run in runs]))
    sums = np.zeros((len(clusters), runs[0].sums.shape[1]))
    for run, own in zip(runs, np.split(positions, np.cumsum([len(run.clusters) for run in runs]))):
        sums[own] += run.sums
    return _Run(clusters, sums)


def sparse_cluster_squares(rows: Rows, system: System, line: Line) -> list[tuple[Array, int]]:
    """The same for sparse rows. Their sums are sparse too, so they are whitened last, a few clusters at a time."""
    factor, width = system.factor, rows.width
    origin, offset = factor.shift
    # A column whose mean exceeds its spread is mostly filled, and would lose digits if it were centred afterwards.
    shift = np.where(np.abs(factor.centre[:width]) > system.scale, origin[:width], 0.0)
    whitening = system.whitening()[:, [*range(width), -1]] / factor.mass.weight
    whitening[:, -1] -= whitening[:, :-1] @ (origin[:width] - shift)
    level = offset[width:] - (origin[:width] - shift + offset[:width]) @ line.coef
    task = partial(_sparse_run, shift=shift, y_origin=origin[width:], line=Line(line.coef, level, line.residual))
    totals = map(_sparse_joined, rows.reduce(task, partial(_merge, _sparse_joined)))
    return [_sparse_squares(total, whitening, rows.targets) for total in totals]


def _sparse_squares(total: _Run, whitening: Array, targets: int) -> tuple[Array, int]:
    (clusters, sums), width = total, whitening.shape[1] - 1
    cov, step = np.zeros((targets, len(whitening), len(whitening))), math.ceil(COPY_CELLS / len(whitening))
    to_white = np.ascontiguousarray(whitening.T)
    for target in range(targets):
        own = sums[:, target * (width + 1) : (target + 1) * (width + 1)]
        for start in range(0, len(clusters), step):
            white = own[start : start + step] @ to_white
            cov[target] += white.T @ white
    return cov, len(clusters)


def _sparse_run(block: Block, shift: Array, y_origin: Array, line: Line) -> _Runs:
    from scipy import sparse

    ones = sparse.csr_array(np.ones((len(block), 1)))
    x = sparse.hstack([block.x - ones @ sparse.csr_array(shift[None]), ones], format="csr")
    errors = (block.y - y_origin - x @ np.vstack([line.coef, line.intercept])) / or_one(line.residual)
    errors = errors if block.w is None else errors * block.w[:, None]
    scores = sparse.hstack([sparse.diags_array(column) @ x for column in errors.T], format="csr")
    return [[_sparse_joined([_Run(clusters, scores)])] for clusters in _ways(block)]


def _sparse_joined(runs: list[_Run]) -> _Run:
    from scipy import sparse

    clusters, positions = renumbered(np.concatenate([run.clusters for run in runs]))
    adder = sparse.csr_array((np.ones(len(positions)), (positions, np.arange(len(positions)))))
    return _Run(clusters, adder @ sparse.vstack([run.sums for run in runs], format="csr"))


def effects_beside_clusters(rows: Rows, effects: Effects, are_nested: list[bool]) -> int:
    """The parameters that count against clustered errors: a constant, and the factors not nested in a cluster.

    `are_nested` says which factors are known to be.
    """
    doubtful = [(factor, way) for factor, is_nested in enumerate(are_nested) if not is_nested for way in (0, 1)]
    cluster_of = np.full((2, len(effects.rows)), -1, np.int32)
    for block in rows.in_pieces().where(effects.were_fitted) if doubtful else ():
        assert block.levels is not None
        ways = [block.cluster, block.second_cluster]
        doubtful = [(k, way) for k, way in doubtful if _is_nested(block.levels[:, k], ways[way], cluster_of[way])]
        if not doubtful:
            break
    nested = {factor for factor, _ in doubtful}
    return 1 + sum(count - 1 for k, count in enumerate(effects.counts()) if not (are_nested[k] or k in nested))


def _is_nested(levels: Array, clusters: Array | None, cluster_of: Array) -> bool:
    """So far. `cluster_of` remembers each level's cluster."""
    if clusters is None:
        return False
    before, cluster_of[levels] = cluster_of[levels], clusters
    return bool((cluster_of[levels] == clusters).all() and ((before == clusters) | (before < 0)).all())
