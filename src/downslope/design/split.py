"""Hold-outs and folds, drawn from the seed and a row's number alone, so that chunks change nothing."""

import numpy as np

from downslope.linalg.matrices import Array
from downslope.linalg.rows import Block
from downslope.structs import Frozen


class Folds(Frozen):
    """Each run of `count` rows, or clusters, is dealt out to the folds from a random start."""

    count: int
    seed: int
    forward = False

    def holdout(self, fold: int) -> Holdout:
        return Holdout(fold=(self, fold))

    def of(self, numbers: Array, cluster: Array | None) -> Array:
        units = numbers if cluster is None else cluster
        runs = units // self.count
        first, last = int(runs.min()), int(runs.max())
        if last - first < len(units):  # each run's start is drawn once
            return (units + _draw(np.arange(first, last + 1), self.seed)[runs - first]) % self.count
        return (units + _draw(runs, self.seed)) % self.count

    def __call__(self, block: Block) -> Array:
        return self.of(block.numbers, block.cluster)


class ForwardFolds(Frozen):
    """Equal stretches at the end of the rows, each scored by a fit to all before it. The rest is at least as long."""

    count: int
    rows: int
    forward = True

    def _first_rows(self) -> Array:
        return self.rows - self.rows // (self.count + 1) * np.arange(self.count, -1, -1)

    def holdout(self, fold: int) -> Holdout:
        first, stop = self._first_rows()[fold : fold + 2].tolist()
        return Holdout(first_row=first, stop_row=stop)

    def __call__(self, block: Block) -> Array:
        """From 1; the rows that are only ever fitted are 0."""
        return np.searchsorted(self._first_rows(), block.numbers, "right")


class Holdout(Frozen):
    """The rows that are scored and not fitted: a random fraction, those from `first_row` on, or one fold."""

    fraction: float = 0.0
    seed: int = 0
    first_row: int | None = None
    fold: tuple[Folds, int] | None = None
    stop_row: int | None = None  # rows from here on are neither

    def of(self, numbers: Array, cluster: Array | None) -> Array:
        if self.fold is not None:
            return self.fold[0].of(numbers, cluster) == self.fold[1]
        if self.first_row is not None:
            return (numbers >= self.first_row) & (self.stop_row is None or numbers < self.stop_row)
        # One is drawn from each stretch of 1 / share, so the count is what was asked for, give or take one.
        units, share = numbers if cluster is None else cluster, min(self.fraction, 1 - self.fraction)
        stretch = np.floor((units + 0.5) * share).astype(np.int64)
        start, stop = (np.ceil(edge / share - 0.5).astype(np.int64) for edge in (stretch, stretch + 1))
        drawn = units == start + _draw(stretch, self.seed) % np.maximum(stop - start, 1)
        return drawn if share == self.fraction else ~drawn

    def held(self, block: Block) -> Array:
        return self.of(block.numbers, block.cluster)

    def fitted(self, block: Block) -> Array:
        return self.leaves(block.numbers, block.cluster)

    def leaves(self, numbers: Array, cluster: Array | None) -> Array:
        """Which rows are fitted."""
        return ~self.of(numbers, cluster) if self.first_row is None else numbers < self.first_row


def _draw(keys: Array, seed: int) -> Array:
    """A random whole number for each key, by the SplitMix64 mixer."""
    offset = np.random.SeedSequence(int(seed)).generate_state(1, np.uint64)
    bits = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + offset
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return (bits >> np.uint64(33)).astype(np.int64)
