"""The one pass that gathers what the residual checks need."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from downslope.inference.whitened import Whitener, WhiteTile, deletion_effects
from downslope.linalg.kernels.tiles import tiles
from downslope.linalg.matrices import Array, or_one
from downslope.linalg.parts import merge_all
from downslope.linalg.rows import Block
from downslope.structs import Mutable

WORST_ROWS = 5  # that a finding names
LEAST_ROOM = 1e-3  # of 1 - leverage, lest a row that the line must pass through be blown up


class Ends(NamedTuple):
    """For each column: its least value and the next, with how often each occurs."""

    value: Array
    times: Array
    next_value: Array
    next_times: Array

    @classmethod
    def of(cls, values: Array, counts: Array | None = None) -> Ends:
        least = values.min(axis=1)
        at_least = values == least[:, None]
        following = np.where(at_least, np.inf, values).min(axis=1)
        tallies = [mask if counts is None else mask * counts for mask in (at_least, values == following[:, None])]
        return cls(least, tallies[0].sum(axis=1), following, tallies[1].sum(axis=1))

    def merge(self, other: Ends) -> Ends:
        values = np.column_stack([self.value, self.next_value, other.value, other.next_value])
        return Ends.of(values, np.column_stack([self.times, self.next_times, other.times, other.next_times]))


class Evidence(Mutable):
    """For one target. Probes are functions of a row that healthy residuals are unrelated to."""

    sums: dict[str, Array]
    worst: Array  # rows of (Cook's distance, studentized residual, row number)
    low: Ends
    high: Ends  # of the negated values

    def merge(self, other: Evidence) -> Evidence:
        sums = {name: total + other.sums[name] for name, total in self.sums.items()}
        worst = np.vstack([self.worst, other.worst])
        return Evidence(
            sums,
            worst[np.argsort(-worst[:, 0])[:WORST_ROWS]],
            self.low.merge(other.low),
            self.high.merge(other.high),
        )


class Examiner(Mutable):
    """For rows with one target."""

    whiten: Whitener
    white_coef: Array  # of length 1, so that fitted values come out standardised
    numeric: list[int]  # columns of x, probed by their values and their squares
    indicators: list[int]  # probed by their values
    mean: Array  # of [x, y]
    spread: Array  # of x
    weight: float
    df: int
    suspect_from: float  # the studentized residual from which a row is listed

    def __call__(self, block: Block) -> Evidence:
        raw = tiles(replace(block, w=None), np.zeros(len(self.mean)))
        return merge_all(Evidence.merge, (self._examine(block, *pair) for pair in zip(self.whiten(block), raw)))

    def _examine(self, block: Block, tile: WhiteTile, raw: Array) -> Evidence:
        errors, leverage = tile.errors[0], tile.leverage()
        roots = np.sqrt((np.ones(len(errors)) if block.w is None else block.w[tile.rows]) / self.weight)
        fitted = self.white_coef @ tile.x[: len(self.white_coef)] / roots
        columns, count = self.numeric + self.indicators, len(self.numeric)
        # In order: the curves (fitted^3, fitted^2, each number squared), then fitted and each column.
        probes = np.empty((3 + count + len(columns), len(errors)))
        probes[1], probes[2 + count] = fitted * fitted, fitted
        probes[0] = probes[1] * fitted
        probes[3 + count :] = (raw[columns] - self.mean[columns, None]) / or_one(self.spread[columns, None])
        np.square(probes[3 + count : 3 + 2 * count], out=probes[2 : 2 + count])
        curves = probes[: 2 + count] * roots
        sizes = np.abs(errors) / np.sqrt(np.maximum(1 - leverage, LEAST_ROOM))
        sums = {
            "curve_on_x": tile.x @ curves.T,
            "curve_squares": np.einsum("ij,ij->i", curves, curves),
            "curve_errors": curves @ errors,
            "probes": probes.sum(axis=1),
            "probe_squares": np.einsum("ij,ij->i", probes, probes),
            "probe_sizes": probes @ sizes,
            "sizes": np.array([sizes.sum(), sizes @ sizes]),
            "neighbours": np.array([errors[1:] @ errors[:-1], np.einsum("ij,ij->", tile.x[:, 1:], tile.x[:, :-1])]),
        }
        studentized, cooks = deletion_effects(leverage, errors, self.df, len(tile.x))
        far = np.flatnonzero(np.abs(studentized) > self.suspect_from)
        far = far[np.argsort(-cooks[far])[:WORST_ROWS]]
        worst = np.column_stack([cooks[far], studentized[far], [block.row[tile.rows.start + k] for k in far]])
        values = raw[[*self.numeric, len(self.spread)]]
        return Evidence(sums, worst, Ends.of(values), Ends.of(-values))
