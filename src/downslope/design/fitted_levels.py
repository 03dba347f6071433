"""Which levels of a categorical term have a fitted row. A model file must not hold the labels of the others."""

from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.design.absorbed import level_numbers, side_by_side
from downslope.design.matrix import Design
from downslope.design.usable import UsableRows
from downslope.linalg.effects import Effects
from downslope.linalg.parts import Parts
from downslope.tables.table import Batch

LevelCodes = set[tuple[str, int]]  # a variable's source, and the index of one of its levels


def collect_fitted_levels(
    design: Design, batches: Parts[Batch], select: Callable[[Batch], UsableRows], effects: Effects | None
) -> LevelCodes:
    """Return the levels in the rows of `select`, apart from the singletons of `effects`."""
    level_row_counts = effects.rows if effects is not None and effects.singles else None
    return batches.reduce(partial(_collect_in_batch, design, select, level_row_counts), set.union)


def _collect_in_batch(
    design: Design, select: Callable[[Batch], UsableRows], level_row_counts: np.ndarray | None, batch: Batch
) -> LevelCodes:
    if len(rows := select(batch)) and level_row_counts is not None:
        rows = rows.where(level_row_counts[side_by_side(design, level_numbers(design, rows))].all(axis=1))
    categories = filter(design.is_category, design.learning) if len(rows) else ()
    return {(own.source, code) for own in categories for code in np.unique(design.codes(own, rows)).tolist()}


def mark_unfitted_levels(design: Design, fitted: LevelCodes) -> Design:
    levels = {
        source: replace(own, unfitted=tuple(code for code in range(len(own.values)) if (source, code) not in fitted))
        for source, own in design.levels.items()
    }
    return replace(design, levels=levels) if any(own.unfitted for own in levels.values()) else design
