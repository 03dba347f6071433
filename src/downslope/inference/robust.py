"""Sandwich estimators: the covariance of the whitened parameters, from one more pass over the rows."""

import math
from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.errors import DataError
from downslope.inference.clustered import cluster_squares, sparse_cluster_squares
from downslope.inference.whitened import Whitener, WhiteTile, squares_of
from downslope.linalg.kernels.tiles import SHORTEST_TILE
from downslope.linalg.matrices import Array
from downslope.linalg.parts import merge_all
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Block, Rows
from downslope.linalg.system import FULL_LEVERAGE, System
from downslope.structs import Frozen, Mutable

MAX_LAGS = 5_000  # joining two stretches takes their square
TILE_LAGS = 8  # a tile is this many times the lags, so that its ends are a small part of it
EIGENVALUE_TOLERANCE = 1e-12  # relative to the largest; a negative eigenvalue within it is rounding error


class Sandwich(Frozen, eq=False):
    kind: str  # "hc0" to "hc3", "hac", "cluster" or "kernel"
    count: int  # lags or clusters
    cov: Array  # (targets, parameters, parameters), in units of the mean squared error
    blind: Array  # whitened rows of leverage 1: along these, the variance is unknown
    blind_rows: list[int]
    ways: tuple[int, ...] = ()  # with two ways of clustering, the clusters of each; `count` is the fewer

    def between(self, bread: Array | None) -> Sandwich:
        """And symmetric to the last digit, since a model file keeps one triangle."""
        cov = self.cov if bread is None else bread @ self.cov @ bread
        return replace(self, cov=np.triu(cov) + np.triu(cov, 1).mT)

    @property
    def is_indefinite(self) -> bool:
        """Whether some linear combination has a negative variance, which only two-way clustering allows."""
        if not (self.ways and np.isfinite(self.cov).all()):
            return False
        eigenvalues = np.linalg.eigvalsh(self.cov)
        tolerance = EIGENVALUE_TOLERANCE * np.abs(eigenvalues).max(axis=1, keepdims=True, initial=0.0)
        return bool((eigenvalues < -tolerance).any())

    @property
    def clusters(self) -> str:
        return " and ".join(f"{count:,}" for count in self.ways or [self.count])

    @property
    def label(self) -> str:
        if self.kind == "cluster":
            return f"CR1 errors, {self.clusters} clusters"
        if self.kind == "kernel":
            return "kernel errors"
        return f"Newey-West errors, {self.count} lags" if self.kind == "hac" else f"{self.kind.upper()} errors"


def sandwich(rows: Rows, system: System, line: Line, kind: str, lags: int | None, absorbed: int = 0) -> Sandwich:
    """`absorbed` counts the effects that take degrees of freedom."""
    if kind == "hac":
        rows.parts.require_fixed_order('se="hac"')
    runs = [
        _sandwich(rows.of_targets(run), system.of_targets(run), line.of_targets(run), kind, lags, absorbed)
        for run in rows.target_runs()
    ]
    return replace(runs[0], cov=np.concatenate([run.cov for run in runs]))


def _sandwich(rows: Rows, system: System, line: Line, kind: str, lags: int | None, absorbed: int) -> Sandwich:
    whiten, n = Whitener(system, line), system.factor.mass.n
    df, no_rows = max(n - whiten.size - absorbed, 1), np.empty((0, whiten.size))
    if kind == "cluster":
        sums = sparse_cluster_squares(rows, system, line) if rows.sparse else cluster_squares(rows, whiten)
        covs, counts = zip(*sums)
        if (count := min(counts)) < 2:
            raise DataError("Clustered errors need at least two clusters, and the rows are all in one.")
        correction = count / (count - 1) * (n - 1) / df
        if len(covs) == 1:
            return Sandwich(kind, count, covs[0] * correction, no_rows, [])
        # The difference can be indefinite. Clipping its eigenvalues would make every variance depend on column units.
        return Sandwich(kind, count, (covs[0] + covs[1] - covs[2]) * correction, no_rows, [], counts[:2])
    if kind == "hac":
        lags = min(n - 1, math.floor(4 * (n / 100) ** (2 / 9))) if lags is None else int(lags)
        if lags >= min(n, MAX_LAGS + 1):
            raise DataError(f"lags must be fewer than the {n:,} rows, and at most {MAX_LAGS:,}; got {lags:,}.")
        stretch = rows.reduce(partial(_block_stretch, whiten=whiten, lags=lags), _Stretch.merge)
        return Sandwich(kind, lags, stretch.cov, no_rows, [])
    power = {"hc2": 0.5, "hc3": 1.0}.get(kind, 0.0)
    cov, blind, blind_rows = rows.reduce(partial(_block_squares, whiten=whiten, power=power), _merge_squares)
    return Sandwich(kind, 0, cov * (n / df if kind == "hc1" else 1.0), blind, blind_rows)


_Squares = tuple[Array, Array, list[int]]


def _block_squares(block: Block, whiten: Whitener, power: float) -> _Squares:
    def squares(tile: WhiteTile) -> _Squares:
        full = np.empty(0, dtype=np.intp)
        if power:
            leverage = tile.leverage()
            full = np.flatnonzero(leverage > FULL_LEVERAGE)
            leverage[full] = 0.0  # their residuals are zero
            tile = tile._replace(errors=tile.errors / (1 - leverage) ** power)
        return squares_of(tile.scores()), tile.x[:, full].T, [int(block.row[tile.rows.start + k]) for k in full]

    return merge_all(_merge_squares, map(squares, whiten(block)))


def _merge_squares(first: _Squares, second: _Squares) -> _Squares:
    return first[0] + second[0], np.vstack([first[1], second[1]]), first[2] + second[2]


class _Stretch(Mutable):
    """Newey-West's sum over consecutive rows, with the scores at each end that can still find partners."""

    lags: int
    cov: Array
    head: Array
    tail: Array

    def merge(self, later: _Stretch) -> _Stretch:
        gaps = np.arange(self.tail.shape[-1], 0, -1)[:, None] + np.arange(later.head.shape[-1])
        across = self.tail @ np.maximum(1 - gaps / (self.lags + 1), 0.0) @ later.head.mT
        head = np.concatenate([self.head, later.head], axis=-1)[..., : self.lags]
        tail = np.concatenate([self.tail, later.tail], axis=-1)
        return _Stretch(self.lags, self.cov + later.cov + across + across.mT, head, _last(tail, self.lags))


def _last(scores: Array, count: int) -> Array:
    return scores[..., max(0, scores.shape[-1] - count) :].copy()


def _block_stretch(block: Block, whiten: Whitener, lags: int) -> _Stretch:
    def stretch(tile: WhiteTile) -> _Stretch:
        # Bartlett's weights count the windows of lags + 1 rows that two rows share.
        scores = tile.scores()
        running = np.cumsum(np.pad(scores, ((0, 0), (0, 0), (lags + 1, lags))), axis=-1)
        windows = running[..., lags + 1 :] - running[..., : -lags - 1]
        return _Stretch(lags, squares_of(windows) / (lags + 1), scores[..., :lags].copy(), _last(scores, lags))

    return merge_all(
        _Stretch.merge, map(stretch, whiten(block, TILE_LAGS * lags if TILE_LAGS * lags > SHORTEST_TILE else 0))
    )
