"""Means, their pairs, and average slopes: a fit's answers in the data's own terms."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from downslope.design.changes import Changes, Response, inner_slopes, merge_sums
from downslope.design.effect_terms import EffectDesign, add_effect_terms
from downslope.design.factors import Factor, find_factor, held_at, is_in_model, names_in, profiles
from downslope.design.formula_encoding import FormulaEncoding
from downslope.design.grid import Grid, places_on_grid, reference_grid, require_room
from downslope.design.inverses import UNCHANGED, Inverse, undone
from downslope.design.matrix import Design
from downslope.errors import DataError, require_choice, require_number, warn
from downslope.estimators.estimate import Unavailable
from downslope.inference.combinations import Combinations, Measured, measure, values_of
from downslope.inference.multiplicity import ADJUSTMENTS, adjusted
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Rows
from downslope.results.effect_contrasts import is_absorbed, measure_contrasts, needs_absorption_check
from downslope.results.fitted import Fitted
from downslope.results.tables import as_frame, tested
from downslope.text import as_label, counted, listed

INTERVAL = ("estimate", "std_error", "conf_low", "conf_high")


class Question(NamedTuple):
    """What all three are asked with."""

    name: Any
    data: Any
    by: Any = None
    at: Mapping[str, Any] | None = None
    level: float = 0.95
    scale: str = "model"
    weights: Any = None
    cluster: Any = None


def means(fitted: Fitted, question: Question) -> pl.DataFrame:
    fitted.require_no_effects("means")
    design, grid, inverses = _grid(fitted, question)
    on_model = tested(fitted, measure(_means_of(grid), fitted.estimate, fitted.covariance), question.level)
    _warn_of_nulls(on_model["estimate"], "mean", grid.keys)
    columns = {name: undone(inverses, on_model[name]) for name in INTERVAL}
    slopes = np.column_stack([inverse.slope(own) for inverse, own in zip(inverses, on_model["estimate"].T)])
    return _frame(fitted, _keys(design, grid.keys), columns | {"std_error": on_model["std_error"] * slopes})


def pairs(fitted: Fitted, question: Question, adjust: str) -> pl.DataFrame:
    adjust = adjust.lower() if isinstance(adjust, str) else adjust
    require_choice("adjust", adjust, ADJUSTMENTS)
    design, grid, inverses = _grid(fitted, question, for_differences=True)
    by, compared = grid.keys[: len(names_in(question.by))], grid.keys[len(names_in(question.by)) :]
    labels = [" ".join(map(as_label, mix)) for mix in zip(*_keys(design, compared))]
    if len(labels) < 2:
        raise DataError(
            f"{compared[0].name} has one value here, so there are no pairs. Give at={{{compared[0].name!r}: [a, b]}}."
        )
    families = len(grid.columns) // len(labels)
    require_room(len(grid.columns) * (len(labels) - 1) // 2, grid.columns.shape[1])
    later, earlier = np.tri(len(labels), k=-1, dtype=bool).nonzero()
    starts = np.repeat(np.arange(families) * len(labels), len(later))
    first, second = starts + np.tile(later, families), starts + np.tile(earlier, families)
    differences = _differences(fitted, design, _means_of(grid), first, second, inverses)
    _warn_of_nulls(differences.estimate, "contrast", compared)
    for factor, indices in zip(grid.keys, places_on_grid(grid.keys)):
        if factor in compared and needs_absorption_check(design, factor):
            is_changed = indices[first] != indices[second]
            _mask_absorbed(fitted, design, factor, _rows(fitted, question, []), differences, is_changed)
    columns = tested(fitted, differences, question.level)
    known = np.ones(len(grid.columns), dtype=bool)
    if not fitted.estimate.line.effects:
        known = ~np.isnan(values_of(_means_of(grid), fitted.estimate)[:, 0])
    _adjust(fitted, columns, known.reshape(families, -1).sum(axis=1), question.level, adjust)
    for target, inverse in enumerate(inverses):
        if inverse.is_power:  # the difference of logarithms becomes a ratio
            columns["std_error"][:, target] *= inverse.slope(columns["estimate"][:, target])
            for name in ("estimate", "conf_low", "conf_high"):
                columns[name][:, target] = inverse.value(columns[name][:, target])
    keys = [column[np.arange(families).repeat(len(later))] for column in _keys(design, by)]
    frame = _frame(fitted, keys, {name: columns[name] for name in (*INTERVAL, "p_value")})
    signs = ["/" if inverse.is_power else "-" for inverse in inverses]
    contrasts = [f"{labels[a]} {sign} {labels[b]}" for sign in signs for a, b in [*zip(later, earlier)] * families]
    return frame.insert_column(frame.width - 5, pl.Series("contrast", contrasts))


def slopes(fitted: Fitted, question: Question) -> pl.DataFrame:
    design, inverses = _design_of(fitted), _inverses(fitted, question)
    if not (names := names_in(question.name)):
        raise DataError("slopes needs the name of a predictor.")
    outside = [name for name in names_in(question.by) if not is_in_model(design, name)]
    by = [Factor(name) if name in outside else find_factor(design, name) for name in names_in(question.by)]
    rows = _rows(fitted, question, [factor.name for factor in by if factor.variable is None])
    designs = [add_effect_terms(design, fitted.estimate.line.effects, [name]) for name in names]
    changes = [Changes(own, _with_changes(own, find_factor(own, name), rows), by) for own, name in zip(designs, names)]
    frame = pl.concat([_slopes_of(fitted, own, rows, inverses, question.level) for own in changes])
    return frame if frame["contrast"].count() else frame.drop("contrast")


def _design_of(fitted: Fitted) -> Design:
    return FormulaEncoding.of(fitted.encoding).design


def _inverses(fitted: Fitted, question: Question) -> list[Inverse]:
    require_number("level", question.level, below=1)
    inverses = fitted.predictor.inverses(question.scale)
    if any(inverse is not UNCHANGED for inverse in inverses):
        fitted.require_no_effects("answers on the response's scale")
    return inverses


def _rows(fitted: Fitted, question: Question, grouping: list[str]) -> Rows:
    """The fitted ones among the data's. Averages are not weighted, so weights matter only where they are zero."""
    encoding = replace(FormulaEncoding.of(fitted.encoding), also=dict.fromkeys(grouping, "label"), bare=True)
    data = question.data
    if not isinstance(fitted.encoding, FormulaEncoding) and isinstance(data, np.ndarray | list):
        if (x := np.asarray(data).reshape(len(data), -1)).shape[1] != len(encoding.names):
            raise DataError(f"The model has {len(encoding.names):,} columns, but X has {x.shape[1]:,}.")
        data = dict(zip(encoding.names, x.T))
    lacks_weights = fitted.sampling.weighted and question.weights is None and encoding.weights is None
    sampling = fitted.sampling._replace(weighted=fitted.sampling.weighted and not lacks_weights)
    rows = replace(fitted, encoding=encoding, sampling=sampling).rows_again((data,), question.weights, question.cluster)
    if lacks_weights and rows.reduce(len, int.__add__) != fitted.estimate.mass.n:
        fitted.rows_again((data,))  # which asks for them
    return rows


def _grid(fitted: Fitted, question: Question, *, for_differences: bool = False) -> tuple[Design, Grid, list[Inverse]]:
    design = add_effect_terms(_design_of(fitted), fitted.estimate.line.effects, names_in(question.name))
    inverses = _inverses(fitted, question)
    if not (question.at is None or isinstance(question.at, Mapping)):
        raise DataError(f'at must be a dict, such as {{"age": [30, 60]}}; got {question.at!r}.')
    keys = [find_factor(design, name) for name in (*names_in(question.by), *names_in(question.name))]
    if not names_in(question.name) or len({factor.name for factor in keys}) < len(keys):
        raise DataError("Name at least one predictor, and none twice, as the name and in by.")
    held = [held_at(design, name, values) for name, values in (question.at or {}).items()]
    is_linear = all(inverse is UNCHANGED or inverse.is_power for inverse in inverses)
    others_cancel = for_differences and is_linear and fitted.estimate.dependences is None
    terms = [term for term in design.terms if not others_cancel or any(key.enters(term) for key in keys)]
    load_rows = cache(partial(_rows, fitted, question, []))

    def load_fitted_rows() -> Rows | None:
        """Nested factors alias some columns, unless a penalty or the fixed effects hide that."""
        estimate = fitted.estimate
        is_penalized = bool(estimate.l1 or estimate.l2) and question.data is not None
        if not (estimate.aliased.any() or is_penalized or isinstance(design, EffectDesign)):
            return None
        return load_rows() if load_rows().reduce(len, int.__add__) == estimate.mass.n else None

    return design, reference_grid(design, load_rows, keys, held, terms, load_fitted_rows), inverses


def _warn_of_nulls(estimates: Array, noun: str, factors: Sequence[Factor]) -> None:
    if null_count := int(np.isnan(estimates[:, 0]).sum()):
        warn(
            f"{listed([factor.name for factor in factors])}: null for {counted(null_count, noun)} that the data does "
            "not identify, because of aliased columns, fixed effects, or levels that never occur together. See the "
            "fit's notes, or choose levels with at= or by=."
        )


def _mask_absorbed(
    fitted: Fitted, design: Design, factor: Factor, rows: Rows, contrasts: Measured, is_changed: Array
) -> None:
    """In place, set to NaN the `contrasts` that change `factor`, if the fixed effects absorb its main effect."""
    if not np.isnan(contrasts.estimate[is_changed]).all() and is_absorbed(fitted, design, factor, rows):
        contrasts.estimate[is_changed] = contrasts.error[is_changed] = np.nan
        warn(
            f"The fixed effects absorb {factor.name} in these rows, so its contrasts and slopes are not identified, "
            "and are null. Its interactions are identified: use table() or test()."
        )


def _means_of(grid: Grid) -> Combinations:
    return Combinations(grid.columns, np.ones(len(grid.columns)))


def _keys(design: Design, factors: list[Factor]) -> list[pl.Series]:
    return [factor.shown(design)[places] for factor, places in zip(factors, places_on_grid(factors))]


def _frame(fitted: Fitted, keys: list[pl.Series], columns: dict[str, Array]) -> pl.DataFrame:
    """A predictor that is called as one of our columns gets an underscore."""
    taken = {*columns, "contrast", *([] if fitted.encoding.flat else ["target"])}
    return as_frame(fitted.encoding, {key.name + "_" * (key.name in taken): key for key in keys}, columns)


def _differences(
    fitted: Fitted, design: Design, means: Combinations, first: Array, second: Array, inverses: list[Inverse]
) -> Measured:
    """On the model's scale, except where there are no ratios to turn them into."""
    found = measure_contrasts(fitted, design, means.take(first).minus(means.take(second)))
    for target, inverse in enumerate(inverses):
        if not (inverse is UNCHANGED or inverse.is_power):
            own = values_of(means, fitted.estimate)[:, target]
            gradients, values = means.times(inverse.slope(own)), inverse.value(own)
            error = measure(
                gradients.take(first).minus(gradients.take(second)), fitted.estimate, fitted.covariance
            ).error
            found.estimate[:, target], found.error[:, target] = values[first] - values[second], error[:, target]
    return found


def _adjust(fitted: Fitted, columns: dict[str, Array], sizes: Array, level: float, method: str) -> None:
    """In place. A family is the pairs of one target within one `by` group, and has so many means."""
    if isinstance(fitted.covariance, Unavailable):
        return
    for rows, size in zip(np.split(np.arange(len(columns["t"])), len(sizes)), sizes.tolist()):
        for target in range(columns["t"].shape[1]):
            estimate, error, t = (columns[name][rows, target] for name in ("estimate", "std_error", "t"))
            columns["p_value"][rows, target], reach = adjusted(t, fitted.covariance.df, size, level, method)
            columns["conf_low"][rows, target], columns["conf_high"][rows, target] = (
                estimate - reach * error,
                estimate + reach * error,
            )


def _with_changes(design: Design, factor: Factor, rows: Rows) -> Factor:
    """With the values that it changes between, the baseline first; or with none, for a derivative."""
    if factor.variable is not None:
        levels = design.levels[factor.variable.source]
        values = sorted(levels.values, key=lambda value: value != levels.values[levels.baseline])
    else:
        distinct = profiles(rows, [factor.name])[factor.name].distinct
        if inner_slopes(design, factor.name) and distinct != {0.0, 1.0}:
            return factor
        values = sorted(distinct or ()) if design.kinds[factor.name] == "text" or len(distinct or ()) == 2 else []
    if len(values) < 2:
        raise DataError(
            f"{factor.name} has no slope: the model has it only in steps, or at one level. Compare values of it with "
            f"pairs({factor.name!r}, data, at={{{factor.name!r}: [a, b]}})."
        )
    return replace(factor, values=tuple(values))


def _slopes_of(fitted: Fitted, changes: Changes, rows: Rows, inverses: list[Inverse], level: float) -> pl.DataFrame:
    labels, gradients, _ = _averaged(changes, rows)
    found, line = measure_contrasts(fitted, changes.design, gradients), fitted.estimate.line
    for target, inverse in enumerate(inverses):
        if inverse is not UNCHANGED:  # by the delta method
            response = Response(inverse, line.coef[:, target], line.intercept[target])
            _, gradients, values = _averaged(replace(changes, response=response), rows)
            linear, error = measure(gradients, fitted.estimate, fitted.covariance)
            found.estimate[:, target], found.error[:, target] = values + 0 * linear[:, target], error[:, target]
    _warn_of_nulls(found.estimate, "slope", [changes.factor])
    if needs_absorption_check(changes.design, changes.factor):
        _mask_absorbed(fitted, changes.design, changes.factor, rows, found, np.ones(len(found.estimate), dtype=bool))
    shown = list(map(as_label, changes.factor.shown(changes.design))) if changes.factor.values else []
    contrasts: list[str | None] = [f"{value} - {shown[0]}" for value in shown[1:]] or [None]
    groups = np.arange(len(labels)).repeat(len(contrasts))
    keys = [pl.Series(factor.name, own, strict=False)[groups] for factor, own in zip(changes.by, zip(*labels))]
    columns = tested(fitted, found, level)
    frame = _frame(fitted, keys, {name: columns[name] for name in (*INTERVAL, "p_value")})
    term = pl.Series("term_" if "term" in frame.columns else "term", [changes.factor.name] * len(frame))
    contrast = pl.Series("contrast", contrasts * (len(frame) // len(contrasts)), pl.String)
    frame.insert_column(frame.width - 5, term)
    return frame.insert_column(frame.width - 5, contrast)


def _averaged(changes: Changes, rows: Rows) -> tuple[list[tuple[Any, ...]], Combinations, Array]:
    """The groups in order, and for each and each change, its gradient and its value on the response's scale."""
    sums = rows.reduce(changes, merge_sums)
    orders = [{value: place for place, value in enumerate(factor.values)} for factor in changes.by]
    labels = sorted(sums, key=lambda mix: [order.get(label, label) for order, label in zip(orders, mix)])
    totals = np.concatenate([sums[mix] for mix in labels])
    averages = totals / totals[:, -1:]
    return labels, Combinations(averages[:, :-3], averages[:, -3]), averages[:, -2]
