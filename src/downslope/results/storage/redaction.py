"""Removes from a fit what its model file must not hold: input rows, and the labels of rows that were not fitted."""

import dataclasses
from functools import reduce
from itertools import count, pairwise
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from downslope.descent.history import History
from downslope.design.arrays import ArrayEncoding
from downslope.design.dataset import Encoding, Level
from downslope.estimators.estimate import Description, Estimate, Unavailable, without_errors
from downslope.results.fitted import ONLY_PREDICTS, Fitted

if TYPE_CHECKING:
    from downslope.design.matrix import Design


def redact_fit(fitted: Fitted, *, predict_only: bool) -> Fitted:
    estimate, encoding = remove_unfitted_levels(fitted.estimate, fitted.encoding)
    description = fitted.estimate.description
    if not isinstance(encoding, ArrayEncoding):
        from downslope.design.formula_encoding import FormulaEncoding

        assert isinstance(encoding, FormulaEncoding)
        if (design := replace_unfitted_labels(encoding.design)) is not encoding.design:
            description = _rename_columns(description, encoding.design, design)
            encoding = replace(encoding, design=design)
    if isinstance(estimate.history, History):  # the difference of two steps on one-row batches is that row
        estimate = replace(estimate, history=dataclasses.replace(estimate.history, steps=None))
    fitted = replace(fitted, estimate=replace(estimate, describe=description.of), encoding=encoding)
    fitted = _keep_only_prediction(fitted) if predict_only else fitted
    return replace(fitted, estimate=_recentre_dependences(fitted.estimate))


def replace_unfitted_labels(design: Design) -> Design:
    """Give a placeholder to each level of a categorical term that has no fitted row. Its columns remain."""
    if not any(levels.unfitted for levels in design.levels.values()):
        return design
    redacted = dict(design.levels)
    for variable in filter(design.is_category, design.learning):
        levels = design.levels[variable.source]
        if not levels.unfitted or variable.edges or isinstance(levels.values[0], bool):  # those labels are not data
            continue
        is_date = design.kinds.get(variable.column or "") == "date"
        candidates = (_create_placeholder(levels.values[0], number, is_date=is_date) for number in count(1))
        placeholders = dict(zip(levels.unfitted, (own for own in candidates if own not in levels.places)))
        values = tuple(placeholders.get(index, value) for index, value in enumerate(levels.values))
        rows = tuple(0 if index in placeholders else own for index, own in enumerate(levels.rows))
        redacted[variable.source] = replace(levels, values=values, rows=rows, unfitted=(), unlisted=levels.unfitted)
    return replace(design, levels=redacted)


def _rename_columns(description: Description, old: Design, new: Design) -> Description:
    """A description names the instruments and the instrumented columns."""
    pairs = zip(old.names + old.first_stage.names, new.names + new.first_stage.names)
    renamed = [(before, after) for before, after in pairs if before != after]

    def rename_in_line(line: str) -> str:
        return reduce(lambda text, pair: text.replace(*pair), renamed, line)

    about, notes = (tuple(map(rename_in_line, lines)) for lines in (description.about, description.notes))
    return description._replace(about=about, notes=notes)


def _create_placeholder(example: Level, number: int, *, is_date: bool) -> Level:
    """It has the type of the column, since means and plots put the levels into one."""
    if is_date:
        return str(np.datetime64("1000-01-01") + np.timedelta64(number - 1, "D"))
    return f"(unlisted {number})" if isinstance(example, str) else type(example)(-999_999_000 - number)


def _recentre_dependences(estimate: Estimate) -> Estimate:
    """With fixed effects, `centre` holds input values. Move it to the mean, and the difference into `by_level`."""
    effects, dependences = estimate.line.effects, estimate.dependences
    if effects is None or dependences is None or dependences.by_level is None:
        return estimate
    centre, by_level = estimate.mass.mean[: len(dependences.centre)], dependences.by_level.copy()
    by_level[: effects.edges[1]] += (dependences.centre - centre) @ dependences.directions
    return replace(estimate, dependences=replace(dependences, centre=centre, by_level=by_level))


def remove_unfitted_levels(estimate: Estimate, encoding: Encoding) -> tuple[Estimate, Encoding]:
    """Merge each fixed effect's levels that have no fitted row into one last level without a label."""
    effects, dependences = estimate.line.effects, estimate.dependences
    if effects is None or effects.rows.all():
        return estimate, encoding
    from downslope.design.formula_encoding import FormulaEncoding

    assert isinstance(encoding, FormulaEncoding)
    indexes, level_indices = [], []
    for index, (start, stop) in zip(encoding.design.indexes, pairwise(effects.edges)):
        is_fitted = effects.rows[start:stop] > 0
        listed, unlisted = np.flatnonzero(is_fitted), np.flatnonzero(~is_fitted)[:1]
        indexes.append(index.select_levels(listed, len(unlisted)))
        level_indices += [start + listed, start + unlisted]
    kept, edges = np.concatenate(level_indices), np.cumsum([0, *map(len, indexes)])
    effects = replace(effects, edges=edges, values=effects.values[kept], rows=effects.rows[kept])
    if dependences is not None and dependences.by_level is not None:
        dependences = replace(dependences, by_level=dependences.by_level[kept])
    estimate = replace(estimate, line=replace(estimate.line, effects=effects), dependences=dependences)
    return estimate, replace(encoding, design=replace(encoding.design, indexes=tuple(indexes)))


def _keep_only_prediction(fitted: Fitted) -> Fitted:
    """Remove the means and cross products, which determine the rows where those are few, and all that needs them."""
    description, zeros = fitted.estimate.description, np.zeros_like(fitted.estimate.mass.origin)
    notes = (*description.notes, without_errors(ONLY_PREDICTS.reason)) if fitted.covariance else description.notes
    estimate = replace(
        fitted.estimate,
        mass=replace(fitted.estimate.mass, origin=zeros, offset=zeros),
        system=ONLY_PREDICTS,
        curvature=ONLY_PREDICTS,
        mergeable=Unavailable("saving with predict_only"),
        history=ONLY_PREDICTS,
        path=ONLY_PREDICTS,
        describe=description._replace(notes=notes).of,
    )
    return replace(fitted, estimate=estimate, sandwich=None, decay=None)
