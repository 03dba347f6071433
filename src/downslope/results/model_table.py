"""`table`: the cells of models side by side."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from downslope.digits import decimals_for, fixed, shared_decimals, significant
from downslope.errors import DataError, require_count, require_flag
from downslope.linalg.matrices import Array
from downslope.present.side_by_side import STARS, Cell, ModelTable
from downslope.results.fit import fitted_of
from downslope.results.fitted import Fitted
from downslope.results.selection import selected
from downslope.results.tables import coefficient_columns
from downslope.text import listed, printable, with_intercept

STATISTICS = {"r2": "R2", "adj_r2": "Adjusted R2", "within_r2": "Within R2", "share_below": "Share below"}
SIZES = {"scale": "Scale", "check_loss": "Check loss"}  # in the response's units


class _Column(NamedTuple):
    title: str
    fitted: Fitted
    target: int
    numbers: dict[str, Array]
    places: dict[tuple[str, ...], int]  # by `_parts` of a name

    @property
    def response(self) -> str:
        return self.fitted.encoding.targets[self.target]


def _parts(name: str, mark: str = ":") -> tuple[str, ...]:
    """So that a:b and b:a share a row."""
    return tuple(sorted(name.split(mark)))


def table(
    models: Any, keep: Any = None, drop: Any = None, *, digits: int | None = None, stars: bool = True
) -> ModelTable:
    """Fits side by side: `table([a, b])` or `table({"Short": a, "Long": b})`.

    Args:
        keep: The only rows to show, in this order: names of coefficients, or of terms for all of theirs.
        drop: Rows to leave out, named likewise.
        digits: Decimals for every estimate. By default each row has three digits of its standard errors.
        stars: Whether to mark p < 0.05, 0.01 and 0.001.
    """
    if digits is not None:
        require_count("digits", digits, 0)
    require_flag("stars", stars)
    columns = _columns(models)
    fits = [column.fitted for column in columns]
    wanted = [name for terms in _terms_of(fits) for name in terms] if keep is None else selected(fits, keep, "keep")
    dropped = set() if drop is None else set(map(_parts, selected(fits, drop, "drop")))
    names = {_parts(name): name for name in wanted if _parts(name) not in dropped}.values()
    head = [_row("", [column.title for column in columns])]
    head.append(_row("", [column.response for column in columns]))
    body = [row for name in names for row in _coefficient_rows(name, columns, digits, stars=stars)]
    notes = ["Standard errors in brackets."]
    notes += [", ".join(f"{'*' * (k + 1)} p < {p}" for k, p in enumerate(STARS))] if stars else []
    return ModelTable(head, body, _foot(columns), " ".join(notes) if any(fitted.covariance for fitted in fits) else "")


def _terms_of(fits: list[Fitted]) -> list[list[str]]:
    """With one name for the constant in all."""
    constant = with_intercept([name for fitted in fits for name in fitted.encoding.names])[0]
    return [[constant] * fitted.estimate.intercept + fitted.encoding.names for fitted in fits]


def _columns(models: Any) -> list[_Column]:
    """One for each target of each fit."""
    fits = list(
        models.values() if isinstance(models, Mapping) else models if isinstance(models, list | tuple) else [models]
    )
    if not fits:
        raise DataError("table needs at least one fit.")
    titles = list(map(str, models)) if isinstance(models, Mapping) else [f"({k + 1})" for k in range(len(fits))]
    columns, fits = [], [fitted_of(fit, "table") for fit in fits]
    for title, fitted, terms in zip(titles, fits, _terms_of(fits)):
        numbers, places = coefficient_columns(fitted, 0.95), {_parts(name): place for place, name in enumerate(terms)}
        columns += [_Column(title, fitted, k, numbers, places) for k in range(len(fitted.encoding.targets))]
    return columns


def _row(label: str, texts: list[str]) -> list[Cell]:
    return [Cell(printable(text)) for text in (label, *texts)]


def _coefficient_rows(name: str, columns: list[_Column], digits: int | None, *, stars: bool) -> list[list[Cell]]:
    found = {
        k: [
            float(own.numbers[part][own.places[_parts(name)], own.target])
            for part in ("estimate", "std_error", "p_value")
        ]
        for k, own in enumerate(columns)
        if _parts(name) in own.places
    }
    needed = {
        k: decimals_for(error, 3) for k, (_, error, p) in found.items() if 0 < error < math.inf and not math.isnan(p)
    }
    estimates, errors = _row(name, [""] * len(columns)), _row("", [""] * len(columns))
    for k, (estimate, error, p) in found.items():
        if math.isnan(estimate):
            estimates[k + 1] = Cell(_set_aside_as(columns[k], name))
        elif k not in needed:
            estimates[k + 1] = Cell(significant(estimate) if digits is None else f"{estimate:.{digits}f}")
        else:  # columns of one response and a like size share their decimals
            finest = max(own for other, own in needed.items() if columns[other].response == columns[k].response)
            decimals = digits if digits is not None else shared_decimals(needed[k], finest)
            shown = [fixed(value, decimals) if digits is None else f"{value:.{digits}f}" for value in (estimate, error)]
            estimates[k + 1] = Cell(shown[0], sum(p < bound for bound in STARS) if stars else 0)
            errors[k + 1] = Cell(f"({shown[1]})")
    return [estimates, errors] if needed else [estimates]


def _set_aside_as(column: _Column, name: str) -> str:
    place = column.places[_parts(name)] - column.fitted.estimate.intercept
    return "reference" if column.fitted.references[place] else "aliased"


def _foot(columns: list[_Column]) -> list[list[Cell]]:
    roles = [column.fitted.encoding.roles() for column in columns]
    factors = {_parts(name, "^"): name for own in roles for name in own.absorbed}
    rows = [
        _row(f"{name} effects", ["yes" if parts in [_parts(f, "^") for f in own.absorbed] else "no" for own in roles])
        for parts, name in factors.items()
    ]
    rows.append(_row("Instrumented", [listed(own.instrumented, 3) for own in roles]))
    rows.append(_row("Rows", [f"{column.fitted.estimate.mass.n:,}" for column in columns]))
    for name, label in STATISTICS.items():
        rows.append(
            _row(label, [fixed(column.fitted.estimate.statistic(name)[column.target], 3) for column in columns])
        )
    for name, label in SIZES.items():
        sizes = [column.fitted.estimate.statistic(name)[column.target] for column in columns]
        rows.append(_row(label, ["" if math.isnan(size) else significant(size) for size in sizes]))
    rows.append(_row("Errors", [_errors(column.fitted) for column in columns]))
    if set(methods := [column.fitted.method for column in columns]) != {"least squares"}:
        rows.append(_row("Method", methods))
    return [row for row in rows if any(cell.text for cell in row[1:])]


def _errors(fitted: Fitted) -> str:
    if fitted.sandwich is None:
        return "classical" if fitted.covariance else ""
    if fitted.sandwich.kind == "cluster" and fitted.encoding.cluster:
        return f"by {' and '.join(fitted.encoding.cluster)} ({fitted.sandwich.clusters})"
    return fitted.sandwich.label.replace(" errors", "")
